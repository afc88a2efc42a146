"""Groups failed pods by what went wrong, so that many failures read as a few reasons."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from afterpod.causes import Cause
from afterpod.history.messages import verdict_message
from afterpod.query.why.culprits import Findings, has_failed
from afterpod.query.why.diagnoses import DiagnosisAnswer, is_explained_by_log
from afterpod.records import Part
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun


class Failure(NamedTuple):
    """A pod that failed or is stuck, or a workload that got none."""

    namespace: str
    name: str  # of the pod, or else KIND/NAME
    uid: str | None
    node: str | None
    cause: Cause
    message: str
    exit_code: int | None
    diagnosis: DiagnosisAnswer | None
    is_cleanup: bool = False  # it was deleted because another pod had failed


class FailureGroup(Part, kw_only=True):
    count: int
    cause: Cause  # of the example
    signature: str | None = None  # if the pods share an error in their logs
    message: str  # the example's error, or else how it ended
    namespace: str
    example: str  # a target for `why`
    uid: str | None = None  # of the example
    uids: list[str] = []  # noqa: RUF012
    is_consequence: bool = False  # they lost a peer or were cleaned up, so this is no reason


def exit_code_of(pod: ArchivedPod) -> int | None:
    return pod.verdict.exit.exit_code if pod.verdict.exit else None


def was_cleaned_up(pod: ArchivedPod) -> bool:
    """Whether its Job deleted it because the Job had failed."""
    stop = pod.verdict.stop
    return pod.cause == "deleted" and bool(stop and stop.job_reason)


def failure_of(
    pod: ArchivedPod, diagnosis: DiagnosisAnswer | None = None, is_cleanup: bool = False
) -> Failure:
    return Failure(
        pod.namespace,
        pod.name,
        pod.uid,
        pod.node,
        pod.cause or pod.trouble or "unknown",
        verdict_message(pod.verdict),
        exit_code_of(pod),
        diagnosis,
        is_cleanup,
    )


def failures_of(run: WorkloadRun, findings: Findings) -> list[Failure]:
    """The run's failed pods, each attempt's first failure before the others."""
    firsts = {pod.attempt: pod for pod in findings.firsts}
    failed = [p for p in run.pods if has_failed(p) and p not in findings.verdict.cleaned_up]
    failed.sort(key=lambda pod: (pod not in findings.firsts, pod.verdict.time))

    def is_cleanup(pod: ArchivedPod) -> bool:
        first = firsts.get(pod.attempt, pod)
        has_own_failure = first.cause != "deleted" or first in findings.diagnoses
        return pod.cause == "deleted" and pod is not first and has_own_failure

    return [failure_of(pod, findings.answer_for(pod), is_cleanup(pod)) for pod in failed]


def _error(failure: Failure) -> DiagnosisAnswer | None:
    return failure.diagnosis if is_explained_by_log(failure.cause) else None


def is_consequence(failure: Failure) -> bool:
    error = _error(failure)
    return error.blames_peer if error else failure.is_cleanup


def reason_of(failure: Failure) -> Hashable:
    """What the failures of one group have in common."""
    if error := _error(failure):
        return "lost a peer" if error.blames_peer else error.signature
    code = failure.exit_code if failure.cause == "error" else None
    return failure.cause, code, failure.is_cleanup


def group_failures(failures: Iterable[Failure]) -> list[FailureGroup]:
    """List the groups, largest first and consequences last. Each one's example is its first."""
    by_reason = defaultdict(list)
    for failure in failures:
        by_reason[reason_of(failure)].append(failure)
    groups = []
    for members in by_reason.values():
        example, error = members[0], _error(members[0])
        groups.append(
            FailureGroup(
                count=len(members),
                cause=example.cause,
                signature=error.signature if error else None,
                message=error.line if error else example.message,
                namespace=example.namespace,
                example=example.name,
                uid=example.uid,
                uids=[member.uid for member in members if member.uid],
                is_consequence=is_consequence(example),
            )
        )
    if all(group.is_consequence for group in groups):  # a lost peer is then all that is known
        for group in groups:
            group.is_consequence = group.signature is None
    return sorted(groups, key=lambda group: (group.is_consequence, -group.count))
