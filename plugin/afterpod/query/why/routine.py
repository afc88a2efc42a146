"""Marks the timeline entries that every pod has, so that a short answer can leave them out."""

from afterpod.query.why.timeline import TimelineRow
from afterpod.records import READER_STARTED, UNPROVEN, Event, Exit, Gap, Job, Pod
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun

# The reasons of Normal Events, Job conditions and changes of a pod's state.
_ROUTINE = frozenset({
    "Pending", "Pulling", "Pulled", "Created", "Started", "Succeeded", "Completed",
    "SuccessCriteriaMet", "AddedInterface", "SuccessfulAttachVolume", "SuccessfulCreate",
    "SuccessfulCreatePod", "SuccessfulCreateService", "SuccessfulDelete", "SuccessfulDeletePod",
    "SuccessfulDeleteService", "ExitedWithCode",
})  # fmt: skip
_JOB_FAILURES = ("FailureTarget", "Failed")


def _is_no_loss(gap: Gap, pod: ArchivedPod | None) -> bool:
    """A reader's start loses nothing by itself, and a seal settles a doubt about its run."""
    is_sealed = pod is not None and (gap.container, gap.restart) in pod.seals
    return gap.reason == READER_STARTED or (gap.reason == UNPROVEN and is_sealed)


def _is_routine_for(pod: ArchivedPod, row: TimelineRow) -> bool:
    reason, record = row.entry.reason, row.record
    if reason == "Scheduled":
        return not any(state.unscheduled for state in pod.states) and not any(
            event.reason == "FailedScheduling" for event in pod.events
        )
    if isinstance(record, Exit):
        is_init = any(c.name == record.container and c.type == "init" for c in pod.containers)
        return is_init and record.exit_code == 0
    if isinstance(record, Event):
        return reason == "Killing" and record.message.startswith("Stopping container")
    if not isinstance(record, Pod):
        return False
    if reason == "Deleting":
        return bool(pod.ended) and not (pod.verdict.stop or pod.verdict.later_stop)
    return (reason == "Gone" and not record.vanished) or (
        reason == "Failed" and not row.quote and bool(pod.exits)
    )


def mark_routine(rows: list[TimelineRow], run: WorkloadRun) -> None:
    pods = {pod.uid: pod for pod in run.pods if pod.uid}
    # A Job reports its failure three times: in two conditions, and in an Event. Show the last
    # condition, unless it says only that the pods failed.
    failures = {
        (row.record.object.uid, row.record.reason): row
        for reason in _JOB_FAILURES
        for row in rows
        if isinstance(row.record, Job) and row.entry.reason == reason
    }
    has_failed_pod = any(pod.has_failed and pod.cause != "deleted" for pod in run.pods)
    ended_jobs = set()
    for row in rows:
        entry, record = row.entry, row.record
        pod = pods.get(entry.uid or "")
        if isinstance(record, Gap):
            entry.routine = _is_no_loss(record, pod)
            entry.warning = not entry.routine and record.reason != UNPROVEN
        elif entry.reason in _ROUTINE and not entry.warning:
            entry.routine = True
        elif pod:
            entry.routine = _is_routine_for(pod, row)
        elif isinstance(record, Job | Event):
            is_cleanup = entry.reason == "Deleted" and record.object.uid in ended_jobs
            is_report = isinstance(record, Event) or entry.reason in _JOB_FAILURES
            is_repeat = failures.get((record.object.uid, record.reason), row) is not row
            is_plain = has_failed_pod and record.reason == "BackoffLimitExceeded"
            entry.routine = is_cleanup or (is_report and (is_repeat or is_plain))
            if isinstance(record, Job) and entry.reason in (*_JOB_FAILURES, "Complete"):
                ended_jobs.add(record.object.uid)
    # The last thing that a pending pod did is what it is waiting for.
    for uid, row in {row.entry.uid: row for row in rows}.items():
        if (pod := pods.get(uid or "")) and pod.is_live and pod.phase == "Pending":
            row.entry.routine = False
