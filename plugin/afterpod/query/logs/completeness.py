"""Checks whether a pod's logs are complete: each container run needs a seal and all its lines."""

from typing import Literal, NamedTuple

from afterpod.history import reasons
from afterpod.query.archives import Archives
from afterpod.query.logs.line_counts import LineCount, RunKey, count_lines
from afterpod.query.logs.selection import Selection
from afterpod.records import READER_STARTED, UNPROVEN, Gap, Seal
from afterpod.runs.pods import TRAILING_SECONDS, ArchivedPod, ContainerRun
from afterpod.runs.record_set import RecordSet
from afterpod.runtime import times

Status = Literal["complete", "incomplete", "unverified", "none"]

NOT_ABOUT_LINES = frozenset({"pod-vanished", "watch-expired", "state-lost", READER_STARTED})
# Anyone in a namespace can write an Event with any count. This is a month of a crash loop.
MAX_STARTS = 10_000


class Completeness(NamedTuple):
    status: Status
    detail: str
    is_final: bool = False  # waiting will not change it


def _runs_in_events(pod: ArchivedPod) -> set[ContainerRun]:
    """Find runs from Started Events. A force-deleted pod's status may never show its last run."""
    if len(pod.uids) > 1:  # a static pod's Events keep counting across its re-creations
        return set()
    return {
        (event.container, min(event.count, MAX_STARTS) - 1)
        for event in pod.events
        if event.reason == "Started" and event.container and event.uid and event.count > 0
        if not event.message.startswith("(combined")  # several containers' Events, merged
    }


def runs_of(pod: ArchivedPod) -> set[ContainerRun]:
    """List the runs that can have printed something. A restart count implies earlier runs."""
    known = [*pod.exits, *pod.seals, *_runs_in_events(pod)]
    known += [(name, restart or 0) for name, restart in pod.line_runs if name]
    for record in filter(None, (*pod.states, pod.end)):
        for status in record.containers:
            # Without an id, the status counts a run that has yet to start.
            known.append((status.name, (status.restart or 0) - (not status.id)))
    latest = dict(sorted(known))
    implied = {(name, run) for name, restart in latest.items() for run in range(restart + 1)}
    return implied - {run for run, e in pod.exits.items() if e.reason in reasons.START_FAILURES}


def _gaps(pod: ArchivedPod, record_set: RecordSet) -> list[Gap]:
    own = [record for record in pod.others if isinstance(record, Gap) and not record.pods]
    if shared := record_set.shared_gaps.get((pod.namespace, pod.name), []):
        last = times.shifted(pod.last_active, TRAILING_SECONDS) if pod.last_active else "9"
        shared = [g for g in shared if (g.from_ or "0") <= last and (g.to or "9") >= pod.created]
    return [g for g in (*own, *shared) if g.reason not in NOT_ABOUT_LINES and g.files != "events"]


def lasting_gap(pod: ArchivedPod, record_set: RecordSet) -> Gap | None:
    """Find a gap that rules out `complete`, whatever arrives later."""
    for gap in _gaps(pod, record_set):
        is_sealed_anyway = gap.reason == UNPROVEN and (gap.container, gap.restart) in pod.seals
        if not gap.pods and not is_sealed_anyway:
            return gap
    return None


def losses(pods: list[ArchivedPod], record_set: RecordSet) -> list[Gap]:
    return [gap for pod in pods for gap in _gaps(pod, record_set) if gap.reason != UNPROVEN]


def _run_name(run: ContainerRun) -> str:
    return f"container {run[0]}" + (f" (run {run[1] + 1})" if run[1] else "")


def check(
    archives: Archives, record_set: RecordSet, pods: list[ArchivedPod]
) -> dict[ArchivedPod, Completeness]:
    # A container can start and be removed between two statuses, so `none` needs a count too.
    to_count = [pod for pod in pods if pod.seals or not runs_of(pod)]
    seals: dict[RunKey, Seal] = {
        (pod.uid, *run): seal for pod in to_count for run, seal in pod.seals.items()
    }
    counts = count_lines(Selection(archives, record_set, to_count), seals)
    with_lines = {uid for uid, _, _ in counts}
    harmed = {path.parent.name for path in archives.damaged | archives.unreadable}
    return {
        pod: _judge(
            pod, _gaps(pod, record_set), counts, pod.uid in with_lines, pod.namespace in harmed
        )
        for pod in pods
    }


def _is_all_here(seal: Seal, count: LineCount, has_losses: bool) -> bool:
    if seal.checksum is not None:
        return (count.distinct, count.checksum) == (seal.lines, seal.checksum)
    # The first release's seals have no checksum. But a writer commits what it reads itself
    # exactly once, so unless something was lost, such repeats were printed.
    is_exact = not seal.via and not has_losses
    with_repeats = {count.distinct + count.possibly_printed, count.distinct + count.repeats}
    return count.distinct >= seal.lines or (is_exact and with_repeats == {seal.lines})


def _shortfall(run: ContainerRun, seal: Seal, count: LineCount) -> Completeness:
    detail = f"{_run_name(run)} wrote {seal.lines:,} log records, and {count.distinct:,} are here"
    if count.distinct >= seal.lines:
        return Completeness("unverified", f"{detail}, but some are from another collector")
    if not count.repeats:
        return Completeness("incomplete", detail)
    if count.distinct + count.possibly_printed < seal.lines:
        return Completeness("incomplete", f"{detail}, besides {count.repeats:,} copies")
    doubt = f"{count.repeats:,} more are identical to others, and may be copies"
    return Completeness("unverified", f"{detail}; {doubt}")


def _judge(
    pod: ArchivedPod,
    gaps: list[Gap],
    counts: dict[RunKey, LineCount],
    has_lines: bool,
    is_near_damage: bool,
) -> Completeness:
    runs, seals = runs_of(pod), pod.seals
    unsealed = sorted(runs - seals.keys())
    short = [
        _shortfall(run, seal, counts[pod.uid, *run])
        for run, seal in seals.items()
        if not _is_all_here(seal, counts[pod.uid, *run], bool(gaps) or is_near_damage)
    ]
    # Where files were deleted, another archive may still hold all the lines.
    is_all_here = not unsealed and not short and bool(seals or not has_lines)
    for gap in gaps:
        if gap.reason != UNPROVEN and not (gap.pods and is_all_here):
            return Completeness("incomplete", gap.message, is_final=True)
    if short:
        return min(short, key=lambda found: found.status != "incomplete")
    for gap in gaps:
        if gap.reason == UNPROVEN and (gap.container, gap.restart) not in seals:
            return Completeness("unverified", gap.message, is_final=True)
    doubt = _doubt_about_runs(pod, runs)
    if not runs and not has_lines and not doubt:
        return Completeness(
            "none", "no container ever ran" if pod.ended else "no container has run"
        )
    if pod.is_live:
        return Completeness("unverified", "the pod has not ended")
    if not seals and (runs or has_lines):
        return Completeness("unverified", "no log reader has confirmed that every line is here")
    if unsealed:
        return Completeness(
            "unverified", f"the log of {_run_name(unsealed[0])} is not confirmed as read to its end"
        )
    if doubt:
        return Completeness("unverified", doubt, is_final=pod.is_watched)
    lines = sum(seal.lines for seal in seals.values())
    return Completeness(
        "complete", f"every container's log was read to its end ({lines:,} records)"
    )


def _doubt_about_runs(pod: ArchivedPod, runs: set[ContainerRun]) -> str | None:
    if not pod.is_watched:
        return "the pod's status is not archived, so its containers are unknown"
    if not pod.states or not pod.states[-1].vanished or reasons.is_over(pod.states[-2:][0]):
        return None
    ran = {name for name, _ in runs}
    first = pod.first
    if not first or any(c.name not in ran or first.may_restart(c.name) for c in pod.containers):
        return "the pod was deleted while afterpod was not watching, and may have had more runs"
    return None
