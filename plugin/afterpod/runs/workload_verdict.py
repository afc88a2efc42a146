"""Judges a run of a workload as a whole. `history.pod_verdict` judges the single pods.

The owner's word comes first (`owner_view`), then the pods that count in its system
(`system_rules`). A verdict holds facts only: `sentences` turns it into a message.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from afterpod.causes import Cause
from afterpod.history import reasons, results
from afterpod.history.owner_reports import ENDINGS, OwnerReport, report_of
from afterpod.history.systems.definitions import System
from afterpod.records import Audit, Record
from afterpod.runs import system_rules
from afterpod.runs.owner_view import OwnerView, view_of
from afterpod.runs.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS, ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runtime import times

# The name is in use, which says nothing about the pod.
ALREADY_EXISTS = 409
# A controller deletes its pods this close to its report of a suspension, before or after.
SUSPENSION_SECONDS = 15

# What a verdict rests on.
Basis = Literal[
    "success",
    "pod",  # the verdict of the pod in `focus`
    "refusal",  # `report` says why no pod could be created
    "owner-failure",  # `report` says how it ended, and no pod explains that
    "unconfirmed",  # its Job completed, as it always does, and no pod was seen
    "deletion",  # before any pod was seen
    "waiting",  # it is suspended or queued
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
    cleaned_up: Sequence[ArchivedPod] = ()  # deleted after the work was done, or when not needed
    suspended: Sequence[ArchivedPod] = ()  # deleted for a suspension, which is no failure
    unfinished: Sequence[ArchivedPod] = ()
    may_resume: bool = False  # a controller that is not watched could still create pods
    was_retried: bool = False  # it succeeded, and later pods did the failed ones' work
    owner: OwnerView = OwnerView()

    @property
    def is_unconfirmed(self) -> bool:
        """Whether only a log that is not in the archive can say if it failed."""
        is_of_pod = self.basis == "pod" and self.focus and self.focus.verdict.is_unconfirmed
        return self.cause == "unknown" and bool(is_of_pod or self.basis == "unconfirmed")


def is_refusal(record: Record) -> bool:
    if isinstance(record, Audit):
        return (
            record.verb == "create" and (record.code or 0) >= 400 and record.code != ALREADY_EXISTS
        )
    report = report_of(record)
    return report is not None and report.is_refusal


def first_to_fail(run: WorkloadRun, pods: list[ArchivedPod]) -> ArchivedPod | None:
    """The pod with the earliest verdict. Within a second, the order of the records decides."""

    def moment(pod: ArchivedPod) -> tuple[str, int]:
        return pod.verdict.time[:19], run.record_set.order_of(pod.decisive_record)

    return min(pods, key=moment) if pods else None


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


def _was_paused(pod: ArchivedPod, owner: OwnerView) -> bool:
    """Whether it was deleted because its workload was suspended, or lost its place in a queue."""
    return bool(pod.verdict.stop and pod.verdict.stop.is_deletion) and any(
        abs(times.seconds_between(report.time, pod.verdict.time)) <= SUSPENSION_SECONDS
        and pod.created < report.time
        for report in owner.reports
        if report.state in ("suspended", "preempted", "evicted")
    )


def _was_scaled_down(pod: ArchivedPod, system: System) -> bool:
    return pod.cause == "deleted" and pod.role is not None and pod.role == system.elastic_role


def _without_gang_waiters(pods: list[ArchivedPod]) -> list[ArchivedPod]:
    """Leaves out the pods that only wait for the rest of their gang, if any other remains."""
    waits = reasons.WAITS_FOR_GANG.search
    return [pod for pod in pods if not waits(pod.verdict.quote or "")] or pods


def _success(
    run: WorkloadRun, failed: list[ArchivedPod], owner: OwnerView, system: System
) -> WorkloadVerdict:
    succeeded = [pod for pod in run.pods if pod.cause == "succeeded"]
    moments = [pod.verdict.time for pod in succeeded]
    moments += [times.shifted(owner.ending.time, -CLOCK_SLACK_SECONDS)] if owner.ending else []
    done = min(moments, default="9")

    def was_cleaned_up(pod: ArchivedPod) -> bool:
        if pod.cause == "deleted":
            return pod.verdict.time >= done or _was_scaled_down(pod, system)
        stop = pod.verdict.later_stop  # a spare pod can still have been waiting for a node
        return pod.cause == "unschedulable" and stop is not None and (stop.time or "") >= done

    cleaned_up = {pod: None for pod in failed if was_cleaned_up(pod)}
    others = [pod for pod in failed if pod not in cleaned_up]
    deciding = [pod for pod in system_rules.deciding(run.pods, system) if pod.cause == "succeeded"]
    return WorkloadVerdict(
        "succeeded",
        "success",
        first_failure=first_to_fail(run, others),
        focus=(deciding or succeeded)[-1] if succeeded else None,
        failed=others,
        succeeded=succeeded,
        cleaned_up=list(cleaned_up),
        was_retried=all(_was_recovered(pod, run, succeeded) for pod in others),
    )


def _best_refusal(refusals: list[Record]) -> Record:
    """The latest refusal, from the audit log if it has one."""
    return next((r for r in reversed(refusals) if isinstance(r, Audit)), refusals[-1])


def _unfinished(
    run: WorkloadRun,
    failed: list[ArchivedPod],
    refusals: list[Record],
    owner: OwnerView,
    system: System,
) -> WorkloadVerdict:
    live = [pod for pod in run.pods if not pod.ended]
    first = first_to_fail(run, failed)
    troubled = first_to_fail(run, _without_gang_waiters([pod for pod in live if pod.trouble]))
    focus = troubled or first or (live[-1] if live else None)
    verdict = WorkloadVerdict(None, "pod", first, focus, failed=failed, unfinished=live)
    placed = [pod for pod in live if (pod.node or pod.trouble) and not _is_deleting(pod)]
    if (owner.hold or owner.queue) and not (placed or refusals):
        causes = (report.state for report in owner.queue)
        trouble = next((each for each in causes if each == "preempted" or each == "evicted"), None)
        return verdict._replace(basis="waiting", trouble=trouble)
    if troubled:
        return verdict._replace(trouble=troubled.trouble)
    # A batch Job goes on with the pods that it has, but the other systems need all of theirs.
    went_on = max((r.time for r in owner.reports if r.state == "running"), default="")
    is_denied = any(report.is_denial and report.time > went_on for report in owner.reports)
    if live and not (system.owners and refusals and is_denied):
        has_status = len(live) == 1 or any(pod.is_watched for pod in live)
        return verdict._replace(basis="pods-unfinished" if has_status else "no-status")
    if refusals:
        report = _best_refusal(refusals)
        return verdict._replace(basis="refusal", trouble="never-created", report=report)
    if run.pods:
        return verdict._replace(basis="between-pods")
    return verdict._replace(basis="no-pods", report=run.records[-1])


def _is_deleting(pod: ArchivedPod) -> bool:
    return any(state.deleting for state in pod.states[-1:])


def _has_ended(run: WorkloadRun, owner: OwnerView, refusals: list[Record]) -> bool:
    if owner.is_live:
        return False
    # A batch Job fails before its pods are seen to end, and they say more.
    if owner.ending and (
        owner.ending.state == "succeeded"
        or not (owner.ending.is_of_batch_job and any(pod.is_watched for pod in run.pods))
        or any(pod.has_failed for pod in run.pods)
    ):
        return True
    if not run.pods:
        return bool(refusals) or owner.is_deleted
    # A pod that is known only by its lines does not keep the run open, unless it is the newest.
    is_known = run.pods[-1].is_watched or run.pods[-1].ended is not None
    return is_known and not any(pod.is_live for pod in run.pods)


def _outcome(
    run: WorkloadRun, refusals: list[Record], owner: OwnerView, system: System
) -> Literal["success", "failure", "unfinished"]:
    ending = owner.ending
    # A Job cannot tell whether the system that runs in it has failed.
    is_up_to_pods = not owner.is_live and (not ending or (ending.is_of_batch_job and system.leader))
    if is_up_to_pods and not refusals and run.pods and run.pods[-1].is_watched:
        deciding = system_rules.deciding([pod for pod in run.pods if pod.is_watched], system)
        if any(pod.is_live for pod in deciding):
            return "unfinished"
        if deciding:
            return "failure" if any(pod.has_failed for pod in deciding) else "success"
    if not _has_ended(run, owner, refusals):
        return "unfinished"
    failed = [pod for pod in run.pods if pod.has_failed]
    succeeded = [pod for pod in run.pods if pod.cause == "succeeded"]
    is_complete = ending is not None and ending.state == "succeeded"
    hidden = [pod for pod in failed if pod.verdict.task]
    if (is_complete and not run.pods and results.rule_of_workload(run.title)) or not all(
        _was_recovered(pod, run, succeeded) for pod in hidden
    ):
        return "failure"
    # One of several Jobs can fail and be retried. The target's own failure is final.
    is_final_failure = owner.ending and (owner.is_final or not failed)
    if is_complete or (
        succeeded
        and not (refusals or is_final_failure)
        and all(_was_recovered(pod, run, succeeded) for pod in failed)
    ):
        return "success"
    return "failure"


def judge_workload(run: WorkloadRun) -> WorkloadVerdict:
    """Judges a run by what its owners report, and by its pods where they report nothing."""
    owner, system = view_of(run), system_rules.system_of(run)
    newest = run.pods[-1].created if run.pods else "0"
    refusals = [record for record in run.records if is_refusal(record) and record.time >= newest]
    ended = [pod for pod in run.pods if pod.has_failed]
    suspended = {pod: None for pod in ended if pod.cause == "deleted" and _was_paused(pod, owner)}
    failed = [pod for pod in ended if pod not in suspended]
    real = [pod for pod in failed if not (pod.was_replaced or _was_scaled_down(pod, system))]
    match _outcome(run, refusals, owner, system):
        case "unfinished":
            verdict = _unfinished(run, real, refusals, owner, system)
        case "success":
            verdict = _success(run, failed, owner, system)
        case "failure":
            verdict = _failure(run, real or ended[-1:], refusals, owner, system)
    may_resume = verdict.cause is not None and not owner.is_final
    return verdict._replace(owner=owner, suspended=list(suspended), may_resume=may_resume)


def _follows_from(ending: OwnerReport, pod: ArchivedPod) -> bool:
    """Whether the pod failed only because its owner ended the run."""
    if ending.state in ("timed-out", "aborted"):
        # Argo signals its pods, and does not delete them.
        exited = pod.verdict.exit if pod.cause in ("error", "killed") else None
        return pod.cause == "deleted" or (exited is not None and exited.exit_code in (137, 143))
    return pod.cause == "deleted" and (ending.state != "failed" or pod.verdict.time > ending.time)


def _suspects(
    run: WorkloadRun, failed: list[ArchivedPod], owner: OwnerView, system: System
) -> list[ArchivedPod]:
    """Narrows the failed pods down to those that can have caused the run's failure."""
    ending = owner.ending
    if owner.command:
        return []
    if ending and not ending.is_of_batch_job:
        failed = [pod for pod in failed if not _follows_from(ending, pod)]
    if ending and ending.is_of_queue:  # what it had done to earlier pods did not end the run
        failed = [
            p for p in failed if not (p.cause in ("preempted", "evicted") and _was_paused(p, owner))
        ]
    job = ending.first_failed_job if ending else None
    for preferred in (
        set(system_rules.suspects(run, system)),
        {pod for pod in failed if any(each.name == job for each in pod.owners)},
        {pod for pod in failed if not _was_paused(pod, owner)},
        {pod for pod in failed if not pod.verdict.is_unconfirmed},
    ):
        failed = [pod for pod in failed if pod in preferred] or failed
    return _without_gang_waiters(failed)


def _failure(
    run: WorkloadRun,
    failed: list[ArchivedPod],
    refusals: list[Record],
    owner: OwnerView,
    system: System,
) -> WorkloadVerdict:
    if first := first_to_fail(run, system_rules.out_of_memory(run, system)):
        return WorkloadVerdict("oom-killed", "pod", first, first, failed=failed)
    if first := first_to_fail(run, _suspects(run, failed, owner, system)):
        return WorkloadVerdict(first.cause, "pod", first, first, failed=failed)
    if refusals and not owner.command:
        return WorkloadVerdict("never-created", "refusal", report=_best_refusal(refusals))
    if owner.ending and owner.ending.state == "succeeded":
        return WorkloadVerdict("unknown", "unconfirmed")
    if ending := owner.ending:
        focus = run.pods[0] if run.pods else None
        cause = ENDINGS[ending.state]
        return WorkloadVerdict(cause, "owner-failure", focus=focus, report=ending.record)
    return WorkloadVerdict("deleted", "deletion")
