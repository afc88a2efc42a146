"""Says when a run's verdict is final or it is stuck, for `wait` and the writer's records alike."""

from afterpod.history.results import LATE_LINES_SECONDS
from afterpod.records import Event
from afterpod.runs.crash_loops import had_recovered
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import WorkloadVerdict, is_refusal
from afterpod.runtime import times

# The watch of owners can be ahead of the watch of pods, and an `end` comes within 5 s.
LATE_PODS_SECONDS = 10
# A controller deletes the other pods when one fails, and the culprit can be among them.
TERMINATION_SECONDS = 45


def is_still_refused(run: WorkloadRun, verdict: WorkloadVerdict) -> bool:
    """Whether an owner whose status is unknown reports a refusal, which it will try again."""
    is_retried = any(isinstance(record, Event) for record in run.records)
    return verdict.cause == "never-created" and verdict.may_resume and is_retried


def _trouble_began(pod: ArchivedPod) -> str:
    """When a pod got stuck. A crash loop begins with its first crash after a long run."""
    began = pod.verdict.time
    runs = (e for key, e in sorted(pod.exits.items()) if key[0] == pod.verdict.container)
    for exited in reversed(list(runs)):
        began = min(began, exited.finished or exited.time)
        if had_recovered(exited):
            break
    return began


def stuck_pods(run: WorkloadRun) -> list[ArchivedPod]:
    return [pod for pod in run.pods if pod.trouble]


def stuck_since(run: WorkloadRun, verdict: WorkloadVerdict) -> str | None:
    """Since when it cannot start or cannot finish. A place in a queue does not count."""
    began = list(map(_trouble_began, stuck_pods(run)))
    if verdict.trouble == "never-created" or is_still_refused(run, verdict):
        newest = run.pods[-1].created if run.pods else ""
        refusals = (r for r in run.records if is_refusal(r) and r.time >= newest)
        began += [getattr(r, "first_time", None) or r.time for r in refusals]
        return min(began, default=times.now())
    return min(began, default=None) if verdict.cause is None else None


def end_of(run: WorkloadRun, verdict: WorkloadVerdict) -> str:
    moments = [pod.ended for pod in run.pods if pod.ended]
    if ending := verdict.owner.ending:  # a pod can linger for days after that
        latest = times.shifted(ending.time, TERMINATION_SECONDS)
        moments = [ending.time, *(moment for moment in moments if moment <= latest)]
    return max(moments or [record.time for record in run.records] or [run.began])


def settling_seconds(
    run: WorkloadRun, verdict: WorkloadVerdict, retry_seconds: float, awaits_log: bool
) -> float | None:
    """How long after its end a run's last records can still arrive. None if it has not ended.

    `retry_seconds` is allowed for another attempt, where the owner's state is unknown.
    """
    if verdict.cause is None or is_still_refused(run, verdict):
        return None
    unended = [pod for pod in run.pods if pod.is_watched and not pod.end]
    lacks_pods = bool(run.unseen_pods) or not (run.pods or verdict.cause == "never-created")
    is_terminating = verdict.cause != "succeeded" and any(
        state.deleting for pod in unended for state in pod.states[-1:]
    )
    return max(
        LATE_PODS_SECONDS * (lacks_pods or bool(unended)),
        TERMINATION_SECONDS * is_terminating,
        LATE_LINES_SECONDS * awaits_log,
        retry_seconds * verdict.may_resume,
    )
