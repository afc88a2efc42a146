"""What the pod history says of container runs, and the records that are written about them."""

from typing import Any

from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.records import EXCLUDED, UNPROVEN, Gap, Seal
from afterpod.runtime import metrics, times
from afterpod.sources.cluster.tracker import Tracker
from afterpod.sources.node.proof import Flaw, RunStatus


def seconds(text: str | None) -> float | None:
    return times.from_text(text) / times.SECOND if text else None


def finish_of(story: TrackedPod, origin: Origin) -> str | None:
    run = origin.container, origin.restart
    return next((e.finished for e in story.exits if (e.container, e.restart) == run), None)


def status_of(story: TrackedPod | None, origin: Origin, finished: str | None) -> RunStatus:
    if story is None:
        return RunStatus(finished=seconds(finished))
    run = origin.container, origin.restart
    starts = [e.started for e in story.exits if (e.container, e.restart) == run]
    starts += [c.started for c in story.last.containers if (c.name, c.restart) == run]
    return RunStatus(
        started=seconds(next(filter(None, starts), None)),
        finished=seconds(finished),
        deleted=seconds(story.last.deletion_time),
        is_over=(origin.restart or 0) < ended_runs(story).get(origin.container or "", 0)
        or story.last.gone
        or story.last.phase in ("Succeeded", "Failed"),
    )


def ended_runs(story: TrackedPod, or_running: bool = False) -> dict[str, int]:
    """How many runs of each container are over."""
    counts: dict[str, int] = {}
    for container in story.last.containers:
        is_counted = container.state == "running" and (or_running or story.last.gone)
        counts[container.name] = (container.restart or 0) + is_counted
    for run in story.exits:
        counts[run.container] = max(counts.get(run.container, 0), run.restart + 1)
    return counts


def _about(tracker: Tracker, origin: Origin) -> dict[str, Any]:
    identity = tracker.history.identities.by_uid.get(origin.uid or "")
    names = ("namespace", "pod", "uid", "node", "workload", "cluster", "container", "restart")
    return {name: getattr(origin, name) for name in names} | {
        "workload_uid": identity and identity.workload_uid
    }


def _log_of(origin: Origin) -> str:
    run = f" (run {origin.restart + 1})" if origin.restart else ""
    return f"the log of container {origin.container}{run}"


def seal(tracker: Tracker, origin: Origin, lines: int, last_time: str | None) -> Seal:
    return Seal(
        time=max(times.now(), last_time or ""),
        message=f"{_log_of(origin)} is complete: {lines} line{'s' * (lines != 1)}",
        lines=lines,
        **_about(tracker, origin),
    )


def gap(
    tracker: Tracker, origin: Origin, flaw: Flaw, since: str | None = None, to: str | None = None
) -> Gap:
    verdicts = {UNPROVEN: "cannot be proven complete", EXCLUDED: "is not archived whole"}
    message = f"{_log_of(origin)} {verdicts.get(flaw.reason, 'is incomplete')}: {flaw.message}"
    if flaw.reason not in verdicts:
        metrics.dropped(flaw.reason, f"pod {origin.namespace}/{origin.pod}: {message}")
    now = times.now()
    return Gap(
        time=now,
        message=message,
        reason=flaw.reason,
        from_=since,
        to=to or now,
        **_about(tracker, origin),
    )
