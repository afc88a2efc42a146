"""What the samples of a container run say about its memory: how it grew, and how much it needs."""

import math
from itertools import pairwise
from typing import Literal

from afterpod.records import Memory, Part
from afterpod.runs.pods import ArchivedPod
from afterpod.runtime import times
from afterpod.runtime.settings import size, size_text

# Samples that stop earlier than this before a run's end say nothing about that end.
MAX_UNSEEN_SECONDS = 5
# A run with fewer points is too short to show a trend, or what it needs.
MIN_POINTS = 8
# A jump takes this share of the limit within the last tenth of the run.
JUMP_SHARE = 0.25
# In a climb, each quarter of the run adds at least this share of the limit.
CLIMB_SHARE = 0.05
HEADROOM = 1.25


class MemoryUse(Part, kw_only=True):
    restart: int
    working_set_bytes: int  # the highest sample
    cache_bytes: int | None = None
    limit_bytes: int | None = None
    curve: tuple[tuple[int, int], ...]
    killed_at: int | None = None  # the second of its first OOM kill
    growth: Literal["climbed", "jumped"] | None = None  # before that kill
    suggested_limit: str | None = None


def _level(curve: tuple[tuple[int, int], ...], second: float) -> tuple[int, int]:
    """The last point up to a second, or else the first."""
    return max((point for point in curve if point[0] <= second), default=curve[0])


def _growth(use: MemoryUse, killed_at: int) -> Literal["climbed", "jumped"] | None:
    (first, _), (last, latest) = use.curve[0], use.curve[-1]
    if killed_at - last > MAX_UNSEEN_SECONDS:
        return None
    top = use.limit_bytes or latest
    levels = [_level(use.curve, first + (last - first) * part / 4)[1] for part in range(5)]
    rises = [after - before for before, after in pairwise(levels)]
    rest = top - _level(use.curve, killed_at * 0.9)[1]
    # The first quarter includes the program's start.
    is_steady = min(rises) >= top * CLIMB_SHARE and max(rest, *rises[1:]) <= 3 * min(rises)
    if is_steady and len(use.curve) >= MIN_POINTS:
        return "climbed"
    # A run that only began to allocate, and went on at that rate, did not jump either.
    is_sudden = rest >= max(top * JUMP_SHARE, 3 * max(rises[1:3]))
    return "jumped" if use.limit_bytes and is_sudden and len(use.curve) > 1 else None


def _limit_bytes(pod: ArchivedPod, record: Memory) -> int | None:
    """The container's own limit, unless the pod's may have come first."""
    exited = pod.exits.get((record.container, record.restart))
    spec = next((c for c in pod.containers if c.name == record.container), None)
    limits = (exited and exited.limits) or (spec and spec.limits) or {}
    try:
        return None if pod.verdict.memory and pod.verdict.memory.of_pod else size(limits["memory"])
    except (KeyError, ValueError):
        return None


def _whole_run(pod: ArchivedPod, container: str) -> tuple[int, float] | None:
    """The bytes and seconds that a container needed, if it succeeded and all of it was sampled."""
    run = max((run for run in pod.exits if run[0] == container), default=None)
    record, exited = (pod.memory.get(run), pod.exits[run]) if run else (None, None)
    if not (record and exited and exited.started and exited.finished):
        return None
    if exited.cause != "succeeded" or exited.reason == "OOMKilled" or record.oom_kills:
        return None
    seconds, curve = times.seconds_between(exited.started, exited.finished), record.curve
    if len(curve) < MIN_POINTS or seconds - curve[-1][0] > MAX_UNSEEN_SECONDS:
        return None
    if curve[0][0] > max(MAX_UNSEEN_SECONDS, seconds / 10):
        return None
    # The kernel's own peak catches a spike between two samples.
    unsampled = (record.peak_bytes or 0) - (record.cache_bytes or 0)
    return max(record.working_set_bytes or 0, unsampled), seconds


def _need(use: MemoryUse, whole_run: tuple[int, float] | None) -> float | None:
    """An OOM kill shows only that the limit was too low, so it takes a whole run to say more."""
    if whole_run is None or use.killed_at is None:
        return whole_run and whole_run[0]
    needed, seconds = whole_run
    if use.growth == "climbed" and seconds > use.killed_at:
        return max(needed, use.curve[-1][1] + _rate(use) * (seconds - use.curve[-1][0]))
    return needed if use.limit_bytes and needed > use.limit_bytes else None


def _rounded_up(count: float) -> str:
    mib = math.ceil(count / (32 << 20)) * 32
    return f"{mib}Mi" if mib < 4096 else f"{math.ceil(mib / 1024)}Gi"


def _rate(use: MemoryUse) -> float:
    (first, start), (last, end) = _level(use.curve, use.curve[-1][0] / 4), use.curve[-1]
    return (end - start) / max(last - first, 1)


def memory_use(
    pod: ArchivedPod, container: str, restart: int, good: ArchivedPod | None
) -> MemoryUse | None:
    """`good` is the pod of the last success. A record from before curves were kept gives None."""
    record = pod.memory.get((container, restart))
    if not (record and record.curve and record.working_set_bytes):
        return None
    use = MemoryUse(
        restart=restart,
        working_set_bytes=record.working_set_bytes,
        cache_bytes=record.cache_bytes,
        limit_bytes=_limit_bytes(pod, record),
        curve=record.curve,
    )
    exited = pod.exits.get((container, restart))
    kills = [exited.finished] if exited and exited.reason == "OOMKilled" else []
    kills += [
        each.time
        for each in pod.others
        if isinstance(each, Memory) and (each.container, each.restart) == (container, restart)
        if each.oom_kills
    ]
    statuses = (c for state in pod.states for c in state.containers if c.name == container)
    started = next((c.started for c in statuses if c.restart == restart and c.started), None)
    if started and (killed := min(filter(None, kills), default=None)):
        use.killed_at = max(round(times.seconds_between(started, killed)), use.curve[-1][0])
        use.growth = _growth(use, use.killed_at)
    reference = good if use.killed_at is not None else pod
    if need := reference and _need(use, _whole_run(reference, container)):
        use.suggested_limit = _rounded_up(need * HEADROOM)
    return use


def growth_note(container: str, use: MemoryUse, killed_at: int) -> str:
    """Say how the working set grew before an OOM kill."""
    second, level = use.curve[-1]
    if use.growth == "climbed":
        return (
            f"The memory of container {container} climbed steadily to {size_text(level)}, by "
            f"{size_text(_rate(use) * 60)} a minute. If that is a leak, a higher limit only delays "
            "the kill."
        )
    if use.growth == "jumped":
        second, level = _level(use.curve, killed_at * 0.9)
    before = times.duration_text(max(killed_at - second, 1))
    seen = f"Container {container} used {size_text(level)} about {before} before the OOM kill"
    if use.growth == "jumped":
        return f"{seen}, so its memory jumped to the limit, unless the node itself ran out."
    return f"{seen}."


def limit_advice(container: str, use: MemoryUse) -> str | None:
    if not use.suggested_limit:
        return None
    basis = "its growth and the length" if use.growth == "climbed" else "the memory use"
    return f"Going by {basis} of its last success, try {use.suggested_limit} for {container}."
