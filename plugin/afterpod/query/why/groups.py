"""Groups failed pods by what went wrong, so that many failures read as a few reasons."""

from collections import defaultdict
from collections.abc import Hashable

from afterpod.causes import Blame, Cause
from afterpod.query.summaries import failed_pods, fault_of_pod, pod_row
from afterpod.query.why.culprits import Findings
from afterpod.query.why.diagnoses import is_explained_by_log
from afterpod.records import Part
from afterpod.runs.rows import DiagnosisAnswer, Row
from afterpod.runs.workload_runs import WorkloadRun


class FailureGroup(Part, kw_only=True):
    count: int
    cause: Cause  # of the example
    blame: Blame | None = None  # likewise
    retryable: bool | None = None
    signature: str | None = None  # if the pods share an error in their logs
    message: str  # the example's error, or else how it ended
    namespace: str
    example: str  # a target for `why`
    uid: str | None = None  # of the example
    uids: list[str] = []  # noqa: RUF012
    is_consequence: bool = False  # another pod of their run failed, so this is no reason
    has_variants: bool = False  # the others ended alike, but not with the details of `message`


def failures_of(run: WorkloadRun, findings: Findings) -> list[Row]:
    """The run's failed pods, each attempt's first failure before the others."""
    firsts = {pod.attempt: pod for pod in findings.firsts}
    failed = failed_pods(run, findings.verdict)
    failed.sort(key=lambda pod: (pod not in findings.firsts, pod.verdict.time))
    rows = list(map(pod_row, failed))
    for pod, row in zip(failed, rows, strict=True):
        first = firsts.get(pod.attempt, pod)
        has_own_failure = first.cause != "deleted" or first in findings.diagnoses
        row.is_cleanup = pod.cause == "deleted" and pod is not first and has_own_failure
        row.diagnosis = findings.answer_for(pod)
        if fault := fault_of_pod(pod, row.diagnosis, findings.verdict):
            row.blame, row.retryable = fault
    return rows


def _error(failure: Row) -> DiagnosisAnswer | None:
    return failure.diagnosis if is_explained_by_log(failure.cause or failure.trouble) else None


def points_elsewhere(failure: Row) -> bool:
    """Whether it only lost a peer, or was cleaned up."""
    error = _error(failure)
    return error.blames_peer if error else failure.is_cleanup


def reason_of(failure: Row) -> Hashable:
    """What the failures of one group have in common."""
    if error := _error(failure):
        return error.signature
    code = failure.exit_code if failure.status == "error" else None
    return failure.status, failure.subcause, code, failure.is_cleanup


def _run_of(row: Row) -> Hashable:
    return row.cluster, row.namespace, row.workload_uid or row.workload or row.uid or row.pod


def grouped(failures: list[Row]) -> list[tuple[FailureGroup, list[Row]]]:
    """List the groups with their members, largest first and consequences last.

    A lost peer is a consequence only if another pod of the same run has a failure of its own.
    """
    explained = {_run_of(row) for row in failures if not points_elsewhere(row)}
    by_reason: dict[tuple[bool, Hashable], list[Row]] = defaultdict(list)
    for row in failures:
        if points_elsewhere(row) and (_error(row) is None or _run_of(row) in explained):
            by_reason[True, _error(row) is None].append(row)
        else:
            by_reason[False, reason_of(row)].append(row)
    groups = []
    for (is_consequence, _), members in by_reason.items():
        example, error = members[0], _error(members[0])
        group = FailureGroup(
            count=len(members),
            cause=example.cause or example.trouble or "unknown",
            blame=example.blame,
            retryable=example.retryable,
            signature=error.signature if error else None,
            message=error.line if error else example.message,
            namespace=example.namespace,
            example=example.pod or example.workload or "",
            uid=example.uid,
            uids=[member.uid for member in members if member.uid],
            is_consequence=is_consequence,
            has_variants=not error and any(each.message != example.message for each in members),
        )
        groups.append((group, members))
    return sorted(groups, key=lambda pair: (pair[0].is_consequence, -pair[0].count))


def group_failures(failures: list[Row]) -> list[FailureGroup]:
    return [group for group, _ in grouped(failures)]
