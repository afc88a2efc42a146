"""How a run ended as a whole. Single pods are judged by `history.causes`."""

import re
from typing import NamedTuple

from afterpod.history.messages import quoted
from afterpod.query.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS, ArchivedPod
from afterpod.query.workload_runs import WorkloadRun
from afterpod.records import Audit, Cause, Event, Job, Record
from afterpod.runtime import times

# The name is taken, which says nothing against the pod.
ALREADY_EXISTS = 409
_REFUSALS = frozenset({"FailedCreate", "FailedCreatePod"})
# What Kubeflow, JobSet and Argo report on the owner. Their objects are not watched.
_OWNER_SUCCEEDED = re.compile(r"\w*JobSucceeded|AllJobsCompleted|WorkflowSucceeded")
_OWNER_FAILED = re.compile(r"\w*JobFailed|ReachedMaxRestarts|FailedJobs|WorkflowFailed")
_SUCCESS = ("Complete", "SuccessCriteriaMet")
_FAILURE = ("Failed", "FailureTarget")


class WorkloadVerdict(NamedTuple):
    cause: Cause | None  # None while it is unfinished
    message: str
    first_failure: ArchivedPod | None = None
    focus: ArchivedPod | None = None  # the pod to look at
    trouble: Cause | None = None  # of what is unfinished
    may_resume: bool = False  # a controller that is not watched could still make new pods


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def is_refusal(record: Record) -> bool:
    if isinstance(record, Audit):
        return (
            record.verb == "create" and (record.code or 0) >= 400 and record.code != ALREADY_EXISTS
        )
    return isinstance(record, Event) and record.reason in _REFUSALS


def message_of(pod: ArchivedPod) -> str:
    user = pod.deleted_by if pod.cause == "deleted" else None
    return pod.verdict.message + (f"; {user} deleted it" if user else "")


def first_of(run: WorkloadRun, pods: list[ArchivedPod]) -> ArchivedPod | None:
    def moment(pod: ArchivedPod) -> tuple[str, int]:
        return pod.verdict.time[:19], run.catalog.order_of(pod.telling_record)

    return min(pods, key=moment) if pods else None


def _about(run: WorkloadRun, pod: ArchivedPod) -> str:
    if run.is_pod:
        return message_of(pod)
    message = message_of(pod)
    if message.startswith(("the pod ", f"pod {pod.name} ")):
        return message.replace("the pod", f"pod {pod.name}", 1)
    return f"pod {pod.name}: {message}"


class _Controller(NamedTuple):
    """What the owners say."""

    has_succeeded: bool = False
    failure: Record | None = None
    is_live: bool = False
    is_final: bool = False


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
        {r.condition: r for r in run.catalog.jobs[uid] if r.status is None}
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


def _place(pod: ArchivedPod) -> tuple[object, ...]:
    return pod.workload, pod.role, pod.index


def _is_same_replica(one: ArchivedPod, other: ArchivedPod) -> bool:
    has_place = one.role is not None or one.index is not None
    return one.name == other.name or (has_place and _place(one) == _place(other))


def _was_made_good(failed: ArchivedPod, run: WorkloadRun, winners: list[ArchivedPod]) -> bool:
    """Whether a later pod did its work, or it was only cleared away after the work was done."""
    if failed.attempt is not None and any(
        (pod.attempt or 0) > failed.attempt for pod in run.pods if _is_same_replica(pod, failed)
    ):
        return True
    since = times.shifted(failed.verdict.time, -CLOCK_SLACK_SECONDS)
    for winner in winners:
        is_same_place = run.is_pod or _place(winner) == _place(failed)
        is_later = winner.created > failed.created and winner.created >= since
        if is_same_place and is_later:
            return True
        is_leader = failed.role and not winner.index and winner.attempt == failed.attempt
        if failed.cause == "deleted" and is_leader:
            delay = times.seconds_between(winner.verdict.time, failed.verdict.time)
            if 0 <= delay <= TRAILING_SECONDS:
                return True
    return False


def _success(run: WorkloadRun, failed: list[ArchivedPod]) -> WorkloadVerdict:
    winners = [pod for pod in run.pods if pod.cause == "succeeded"]
    done = min((pod.verdict.time for pod in winners), default="9")
    cleared = [pod for pod in failed if pod.cause == "deleted" and pod.verdict.time >= done]
    setbacks = [pod for pod in failed if pod not in cleared]
    first = first_of(run, setbacks)
    if len(winners) == 1:
        message = _about(run, winners[0])
    else:
        message = (
            f"{plural(len(winners), 'pod')} succeeded" if winners else "its owner reports success"
        )
    if first:
        message = (
            f"on a retry, after {plural(len(setbacks), 'pod')} had failed "
            f"(first {first.name}: {first.cause}); {message}"
        )
    if cleared:
        message += f"; {plural(len(cleared), 'other pod')} then got deleted"
    return WorkloadVerdict("succeeded", message, first, winners[-1] if winners else None)


def _refused(refusals: list[Record]) -> str:
    said = next((r for r in reversed(refusals) if isinstance(r, Audit)), refusals[-1])
    if isinstance(said, Audit):
        return said.message
    return f"no pod could be created{quoted(said.message.removeprefix('Error creating: '))}"


def _unfinished(
    run: WorkloadRun, failed: list[ArchivedPod], refusals: list[Record]
) -> WorkloadVerdict:
    live = [pod for pod in run.pods if not pod.ended]
    first = first_of(run, failed)
    troubled = first_of(run, [pod for pod in live if pod.is_troubled])
    trouble: Cause | None = troubled.verdict.cause if troubled else None
    if troubled or len(live) == 1:
        message = _about(run, troubled or live[0])
    elif refusals and not live:
        trouble, message = "never-created", _refused(refusals)
    elif any(pod.is_watched for pod in live):
        running = sum(pod.phase == "Running" for pod in live)
        message = f"{running} of {plural(len(live), 'unfinished pod')} running"
    elif live:
        message = "the archive has no status of its pods, so nothing says how or whether they ended"
    elif run.pods:
        message = "no pod is running, and its Job has not ended"
    else:
        lack = "the archive has no status of this pod" if run.is_pod else "it has no pod so far"
        message = f"{lack}; the latest word{quoted(run.records[-1].message)}"
    if first:
        message += (
            f"; {plural(len(failed), 'pod')} failed so far (first {first.name}: {first.cause})"
        )
    return WorkloadVerdict(
        None, message, first, troubled or first or (live[-1] if live else None), trouble
    )


def _has_ended(run: WorkloadRun, controller: _Controller, refusals: list[Record]) -> bool:
    if controller.is_live:
        return False
    if controller.failure and (not run.pods or any(pod.has_failed for pod in run.pods)):
        return True
    if not run.pods:
        return bool(refusals) or any(map(_is_deletion, run.records))
    # A pod that is known only by its lines holds nothing up, unless it is the latest word.
    return run.pods[-1].is_watched and not any(pod.is_live for pod in run.pods)


def judge_workload(run: WorkloadRun) -> WorkloadVerdict:
    controller = _controller(run)
    failed = [pod for pod in run.pods if pod.has_failed]
    setbacks = [pod for pod in failed if not pod.was_rolled]
    winners = [pod for pod in run.pods if pod.cause == "succeeded"]
    newest = run.pods[-1].created if run.pods else "0"
    refusals = [record for record in run.records if is_refusal(record) and record.time >= newest]
    if not (controller.has_succeeded or _has_ended(run, controller, refusals)):
        return _unfinished(run, setbacks, refusals)
    # One of several Jobs can fail and be made good. The target's own verdict cannot.
    is_condemned = controller.failure and (controller.is_final or not failed)
    if controller.has_succeeded or (
        winners
        and not (refusals or is_condemned)
        and all(_was_made_good(pod, run, winners) for pod in failed)
    ):
        outcome = _success(run, failed)
    else:
        outcome = _failure(run, setbacks or failed[-1:], refusals, controller)
    return outcome._replace(may_resume=not controller.is_final)


def _is_deletion(record: Record) -> bool:
    return isinstance(record, Job) and record.condition == "Deleted"


def _failure(
    run: WorkloadRun, failed: list[ArchivedPod], refusals: list[Record], controller: _Controller
) -> WorkloadVerdict:
    if first := first_of(run, failed):
        message = _about(run, first)
        if len(failed) > 1 and run.is_pod:
            message = f"the first of {len(failed)} failures under this name: {message}"
        elif len(run.pods) > 1 and not run.is_pod:
            message = f"pod {first.name} failed first: {message_of(first)}"
        return WorkloadVerdict(first.cause, message, first, first)
    if refusals:
        return WorkloadVerdict("never-created", _refused(refusals))
    if told := controller.failure:
        is_late = getattr(told, "reason", None) == "DeadlineExceeded"
        return WorkloadVerdict(
            "deadline" if is_late else "unknown", f"{told.message}; no failed pod was seen"
        )
    return WorkloadVerdict("deleted", "it was deleted, and no pod of it was seen")
