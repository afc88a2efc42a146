"""Says when a run's verdict is final, for `wait` and for the `outcome` record alike."""

from afterpod.history.results import LATE_LINES_SECONDS
from afterpod.records import Event
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import WorkloadVerdict
from afterpod.runtime import times

# The watch of owners can be ahead of the watch of pods, and an `end` comes within 5 s.
LATE_PODS_SECONDS = 10
# A controller deletes the other pods when one fails, and the culprit can be among them.
TERMINATION_SECONDS = 45


def is_still_refused(run: WorkloadRun, verdict: WorkloadVerdict) -> bool:
    """Whether an owner whose status is unknown reports a refusal, which it will try again."""
    is_retried = any(isinstance(record, Event) for record in run.records)
    return verdict.cause == "never-created" and verdict.may_resume and is_retried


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
