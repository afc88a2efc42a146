"""Judges a run of a workload as a whole. `history.pod_verdict` judges the single pods.

A verdict holds facts only: `sentences` turns it into a message.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from afterpod.causes import Cause
from afterpod.query.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS, ArchivedPod
from afterpod.query.workload_runs import WorkloadRun
from afterpod.records import Audit, Event, Job, Record
from afterpod.runtime import times

# The name is in use, which says nothing about the pod.
ALREADY_EXISTS = 409
_REFUSALS = frozenset({"FailedCreate", "FailedCreatePod"})
# The Events of Kubeflow, JobSet and Argo about the owner. Their objects are not watched.
_OWNER_SUCCEEDED = re.compile(r"\w*JobSucceeded|AllJobsCompleted|WorkflowSucceeded")
_OWNER_FAILED = re.compile(r"\w*JobFailed|ReachedMaxRestarts|FailedJobs|WorkflowFailed")
_SUCCESS = ("Complete", "SuccessCriteriaMet")
_FAILURE = ("Failed", "FailureTarget")

# What a verdict rests on.
Basis = Literal[
    "success",
    "pod",  # the verdict of the pod in `focus`
    "refusal",  # `report` says why no pod could be created
    "owner-failure",  # `report` says that it failed, and no failed pod was seen
    "deletion",  # before any pod was seen
    "pods-unfinished",
    "no-status",  # its pods are known only by their lines or Events
    "between-pods",
    "no-pods",  # `report` is its latest record
]


class WorkloadVerdict(NamedTuple):
    cause: Cause | None  # None while it is unfinished
    basis: Basis
    first_failure: ArchivedPod | None = None
    focus: ArchivedPod | None = None  # the pod to look at
    trouble: Cause | None = None  # while it is unfinished
    report: Record | None = None
    failed: Sequence[ArchivedPod] = ()
    succeeded: Sequence[ArchivedPod] = ()
    cleaned_up: Sequence[ArchivedPod] = ()  # deleted after the work was done
    unfinished: Sequence[ArchivedPod] = ()
    may_resume: bool = False  # a controller that is not watched could still create pods


def is_refusal(record: Record) -> bool:
    if isinstance(record, Audit):
        return (
            record.verb == "create" and (record.code or 0) >= 400 and record.code != ALREADY_EXISTS
        )
    return isinstance(record, Event) and record.reason in _REFUSALS


def first_to_fail(run: WorkloadRun, pods: list[ArchivedPod]) -> ArchivedPod | None:
    """The pod with the earliest verdict. Within a second, the order of the records decides."""

    def moment(pod: ArchivedPod) -> tuple[str, int]:
        return pod.verdict.time[:19], run.record_set.order_of(pod.decisive_record)

    return min(pods, key=moment) if pods else None


class _Controller(NamedTuple):
    """What the workload's owners report."""

    has_succeeded: bool = False
    failure: Event | Job | None = None
    is_live: bool = False
    is_final: bool = False  # no controller above them can start the workload again


def _controller(run: WorkloadRun) -> _Controller:
    if run.is_pod or run.is_narrowed:
        return _Controller(is_final=True)
    for event in reversed([record for record in run.records if isinstance(record, Event)]):
        if _OWNER_SUCCEEDED.fullmatch(event.reason or ""):
            return _Controller(has_succeeded=True, is_final=True)
        if _OWNER_FAILED.fullmatch(event.reason or ""):
            return _Controller(failure=event, is_final=True)
    records = [record for record in run.records if isinstance(record, Job)]
    created = sorted((r for r in records if r.condition == "Created"), key=lambda r: r.time)
    latest = {record.object.name: record.object.uid for record in (*records, *created)}
    jobs = [
        {r.condition: r for r in run.record_set.jobs[uid] if r.status is None}
        for uid in latest.values()
    ]
    uids = [pod.uid for pod in run.pods]  # a workload can be one bare pod
    failures = [job[condition] for job in jobs for condition in _FAILURE if condition in job]
    return _Controller(
        has_succeeded=bool(jobs) and all(not job.keys().isdisjoint(_SUCCESS) for job in jobs),
        failure=next(iter(failures), None),
        is_live=any(job.keys().isdisjoint((*_SUCCESS, *_FAILURE, "Deleted")) for job in jobs),
        is_final=run.uid is not None and set(latest.values() or uids) == {run.uid},
    )


def _replica(pod: ArchivedPod) -> tuple[object, ...]:
    return pod.workload, pod.role, pod.index


def _is_same_replica(one: ArchivedPod, other: ArchivedPod) -> bool:
    has_replica = one.role is not None or one.index is not None
    return one.name == other.name or (has_replica and _replica(one) == _replica(other))


def _was_recovered(failed: ArchivedPod, run: WorkloadRun, succeeded: list[ArchivedPod]) -> bool:
    """Whether a later pod did its work, or it was only cleaned up after the work was done."""
    if failed.attempt is not None and any(
        (pod.attempt or 0) > failed.attempt for pod in run.pods if _is_same_replica(pod, failed)
    ):
        return True
    since = times.shifted(failed.verdict.time, -CLOCK_SLACK_SECONDS)
    for success in succeeded:
        is_same_replica = run.is_pod or _replica(success) == _replica(failed)
        is_later = success.created > failed.created and success.created >= since
        if is_same_replica and is_later:
            return True
        is_leader = failed.role and not success.index and success.attempt == failed.attempt
        if failed.cause == "deleted" and is_leader:
            delay = times.seconds_between(success.verdict.time, failed.verdict.time)
            if 0 <= delay <= TRAILING_SECONDS:
                return True
    return False


def _success(run: WorkloadRun, failed: list[ArchivedPod]) -> WorkloadVerdict:
    succeeded = [pod for pod in run.pods if pod.cause == "succeeded"]
    done = min((pod.verdict.time for pod in succeeded), default="9")
    cleaned_up = [pod for pod in failed if pod.cause == "deleted" and pod.verdict.time >= done]
    retried = [pod for pod in failed if pod not in cleaned_up]
    return WorkloadVerdict(
        "succeeded",
        "success",
        first_failure=first_to_fail(run, retried),
        focus=succeeded[-1] if succeeded else None,
        failed=retried,
        succeeded=succeeded,
        cleaned_up=cleaned_up,
    )


def _best_refusal(refusals: list[Record]) -> Record:
    """The latest refusal, from the audit log if it has one."""
    return next((r for r in reversed(refusals) if isinstance(r, Audit)), refusals[-1])


def _unfinished(
    run: WorkloadRun, failed: list[ArchivedPod], refusals: list[Record]
) -> WorkloadVerdict:
    live = [pod for pod in run.pods if not pod.ended]
    first = first_to_fail(run, failed)
    troubled = first_to_fail(run, [pod for pod in live if pod.trouble])
    focus = troubled or first or (live[-1] if live else None)
    verdict = WorkloadVerdict(None, "pod", first, focus, failed=failed, unfinished=live)
    if troubled:
        return verdict._replace(trouble=troubled.trouble)
    if live:
        has_status = len(live) == 1 or any(pod.is_watched for pod in live)
        return verdict._replace(basis="pods-unfinished" if has_status else "no-status")
    if refusals:
        report = _best_refusal(refusals)
        return verdict._replace(basis="refusal", trouble="never-created", report=report)
    if run.pods:
        return verdict._replace(basis="between-pods")
    return verdict._replace(basis="no-pods", report=run.records[-1])


def _has_ended(run: WorkloadRun, controller: _Controller, refusals: list[Record]) -> bool:
    if controller.is_live:
        return False
    if controller.failure and (not run.pods or any(pod.has_failed for pod in run.pods)):
        return True
    if not run.pods:
        is_deleted = any(isinstance(r, Job) and r.condition == "Deleted" for r in run.records)
        return bool(refusals) or is_deleted
    # A pod that is known only by its lines does not keep the run open, unless it is the newest.
    return run.pods[-1].is_watched and not any(pod.is_live for pod in run.pods)


def judge_workload(run: WorkloadRun) -> WorkloadVerdict:
    """Judges a run by what its owners report, and by its pods where they report nothing."""
    controller = _controller(run)
    failed = [pod for pod in run.pods if pod.has_failed]
    real_failures = [pod for pod in failed if not pod.was_replaced]
    succeeded = [pod for pod in run.pods if pod.cause == "succeeded"]
    newest = run.pods[-1].created if run.pods else "0"
    refusals = [record for record in run.records if is_refusal(record) and record.time >= newest]
    if not (controller.has_succeeded or _has_ended(run, controller, refusals)):
        return _unfinished(run, real_failures, refusals)
    # One of several Jobs can fail and be retried. The target's own failure is final.
    is_final_failure = controller.failure and (controller.is_final or not failed)
    if controller.has_succeeded or (
        succeeded
        and not (refusals or is_final_failure)
        and all(_was_recovered(pod, run, succeeded) for pod in failed)
    ):
        verdict = _success(run, failed)
    else:
        verdict = _failure(run, real_failures or failed[-1:], refusals, controller)
    return verdict._replace(may_resume=not controller.is_final)


def _failure(
    run: WorkloadRun, failed: list[ArchivedPod], refusals: list[Record], controller: _Controller
) -> WorkloadVerdict:
    if first := first_to_fail(run, failed):
        return WorkloadVerdict(first.cause, "pod", first, first, failed=failed)
    if refusals:
        return WorkloadVerdict("never-created", "refusal", report=_best_refusal(refusals))
    if report := controller.failure:
        cause: Cause = "deadline" if report.reason == "DeadlineExceeded" else "unknown"
        return WorkloadVerdict(cause, "owner-failure", report=report)
    return WorkloadVerdict("deleted", "deletion")
