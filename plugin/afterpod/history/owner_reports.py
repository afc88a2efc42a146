"""What a controller says about a workload, read from a `job` record or from an Event."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from afterpod.causes import Cause
from afterpod.records import Event, Job, OwnerState, Record

# The states that end a run, with the cause of each where no pod explains it.
ENDINGS: dict[OwnerState, Cause] = {
    "succeeded": "succeeded",
    "failed": "unknown",
    "crashed": "error",
    "gave-up": "unknown",
    "timed-out": "deadline",
    "refused": "never-created",
    "aborted": "deleted",
}
# A queue says these of a workload. They never say whether it has ended.
QUEUE_STATES: frozenset[OwnerState] = frozenset({"queued", "admitted", "preempted", "evicted"})
# Our own conditions, besides those of the object.
CREATED, DELETED, WATCHED = "Created", "Deleted", "Watched"

_BATCH_CONDITIONS: dict[tuple[str, str | None], OwnerState] = {
    (CREATED, None): "running",
    ("Suspended", None): "suspended",
    ("Suspended", "False"): "running",
    ("SuccessCriteriaMet", None): "succeeded",
    ("Complete", None): "succeeded",
    ("FailureTarget", None): "failed",
    ("Failed", None): "failed",
}

# Patterns for `Kind Reason: message`, matched from its start. The first match wins.
_EVENTS: tuple[tuple[str, OwnerState], ...] = (
    # batch/v1 Jobs
    ("Job Completed:", "succeeded"),
    ("Job (BackoffLimitExceeded|DeadlineExceeded|PodFailurePolicy):", "failed"),
    ("Job (MaxFailedIndexesExceeded|FailedIndexes):", "failed"),
    ("\\w*Job Suspended:", "suspended"),
    ("\\w*Job Resumed:", "running"),
    # Volcano
    ("Job (ExecuteAction|CommandIssued): .* (Abort|Terminate)Job", "aborted"),
    ("Job (ExecuteAction|CommandIssued): .* CompleteJob", "succeeded"),
    ("Job (ExecuteAction|CommandIssued): .* (Restart|Resume)Job", "restarting"),
    ("PodGroup Unschedulable: (?![^;]*pod group is not ready[^;]*$)", "queued"),
    ("PodGroup Scheduled:", "admitted"),
    # Kueue, which also reports on the job that it manages
    ("Workload (Pending|Inadmissible):", "queued"),
    ("Workload (QuotaReserved|Admitted):|\\w+ Started: Admitted by", "admitted"),
    ("Workload (EvictedDueTo\\w+|Preempted):", "evicted"),
    ("\\w*Job\\w* Stopped: (Not admitted|No matching Workload|Workload is deleted)", "suspended"),
    ("\\w*Job\\w* Stopped:", "evicted"),
    # Kubeflow
    ("\\w+ \\w*JobSucceeded:", "succeeded"),
    ("\\w+ \\w*JobFailed:", "failed"),
    ("\\w+ \\w*JobSuspended:", "suspended"),
    ("\\w+ \\w*JobResumed:", "running"),
    ("\\w+ (\\w*JobFailedValidation|Invalid\\w+JobSpec|TrainingRuntimeNotSupported):", "refused"),
    # JobSet
    ("JobSet AllJobsCompleted:", "succeeded"),
    ("JobSet (ReachedMaxRestarts|FailedJobs|FailJobSetFailurePolicyAction):", "failed"),
    ("JobSet (Restarting|RestartJobSet\\w+):", "restarting"),
    ("JobSet SuspendedJobs:", "suspended"),
    ("JobSet ResumeJobs:", "running"),
    # Argo. Its WorkflowTimedOut is about one pass of the controller, and ends nothing.
    ("Workflow WorkflowSucceeded:", "succeeded"),
    ("Workflow WorkflowFailed:", "failed"),
    ("Workflow WorkflowRunning:", "running"),
    # LeaderWorkerSet
    ("LeaderWorkerSet RecreateGroup\\w*:", "restarting"),
    # The Spark operator
    ("SparkApplication SparkApplicationCompleted:", "succeeded"),
    ("SparkApplication SparkApplicationFailed:", "failed"),
    ("SparkApplication SparkApplicationSubmissionFailed:", "restarting"),
    ("SparkApplication SparkApplicationSubmitted:", "running"),
    ("SparkApplication SparkApplicationPendingRerun:", "restarting"),
)  # fmt: skip
_ANY_EVENT = "|".join(pattern for pattern, _ in _EVENTS)

# Controllers give one state for several endings. Patterns for `Reason: message`, from its start.
_REFINEMENTS: tuple[tuple[tuple[OwnerState, ...], str, OwnerState], ...] = (
    (("failed", "crashed"), "\\w*DeadlineExceeded:", "timed-out"),
    (("failed",), ".*(longer than specified deadline|exceeded its deadline)", "timed-out"),
    (("failed",), "\\w*: Max duration limit exceeded", "timed-out"),
    (("failed",), "BackoffLimitExceeded:|.*reached the specified backoff limit", "gave-up"),
    (("failed",), "\\w*: Stopped with strategy", "aborted"),
    (("failed",), "AppFailed:", "crashed"),
    (("failed",), "\\w*(FailedValidation|NotSupported):|Invalid\\w+Spec:", "refused"),
    (("failed",), ".*(invalid spec|failed to run spark-submit|\" is forbidden: )", "refused"),
    (("evicted",), "\\w*Preempted:|\\w*: Preempted", "preempted"),
)  # fmt: skip

_FIRST_FAILED_JOB = re.compile(r"\(first failed job: (\S+)\)")
_GO_STATUS_MESSAGE = re.compile(r'Status:"Failure", Message:"((?:[^"\\]|\\.)*)"')
_GO_ESCAPE = re.compile(r'\\(["\\])')
_CREATED_POD = re.compile(r"(?:Created|Deleted) pod: (\S+)")
_CREATED_RAY_CLUSTER = re.compile(r"Created (?:RayCluster|cluster) (?:\S+/)?(\S+)")


class OwnerReport(NamedTuple):
    state: OwnerState
    record: Job | Event

    @property
    def time(self) -> str:
        return self.record.time

    @property
    def is_final(self) -> bool:
        return self.state in ENDINGS

    @property
    def is_command(self) -> bool:
        """Whether a user asked for it, and not a policy."""
        return self.record.reason == "CommandIssued"

    @property
    def is_of_batch_job(self) -> bool:
        subject = self.record.object
        is_volcano = self.record.reason in ("ExecuteAction", "CommandIssued")
        return (
            subject.kind == "Job" and subject.api_version in (None, "batch/v1") and not is_volcano
        )

    @property
    def first_failed_job(self) -> str | None:
        """The child Job that a failed JobSet names."""
        match = _FIRST_FAILED_JOB.search(self.record.message)
        return match[1] if match else None


def refined(state: OwnerState, reason: str | None, message: str | None) -> OwnerState:
    """Tells apart the endings that share a state, by the controller's reason and message."""
    text = f"{reason or ''}: {message or ''}"
    for states, pattern, finer in _REFINEMENTS:
        if state in states and re.match(pattern, text):
            return finer
    return state


def report_of(record: Record) -> OwnerReport | None:
    """What the record says about a workload's state, if anything."""
    if isinstance(record, Job):
        if record.object.api_version:
            return OwnerReport(record.state, record) if record.state else None
        state = _BATCH_CONDITIONS.get((record.condition, record.status))
        return OwnerReport(refined(state, record.reason, None), record) if state else None
    if isinstance(record, Event) and record.object.kind not in ("Pod", "Node"):
        text = f"{record.object.kind} {record.reason}: {record.message}"
        for pattern, state in _EVENTS if re.match(_ANY_EVENT, text) else ():
            if re.match(pattern, text):
                return OwnerReport(refined(state, record.reason, record.message), record)
    return None


def reports_in(records: Iterable[Record]) -> list[OwnerReport]:
    """The reports, oldest first. Within a second, they keep the order that they were seen in."""
    return sorted(filter(None, map(report_of, records)), key=lambda report: report.time[:19])


def readable_refusal(message: str) -> str | None:
    """Takes the API server's sentences out of the Go dump that Volcano reports a refusal in."""
    found = sorted({_GO_ESCAPE.sub(r"\1", text) for text in _GO_STATUS_MESSAGE.findall(message)})
    return f"Error creating: {'; '.join(found)}" if found else None


def created_pod_of(record: Record) -> str | None:
    """The name of the pod that an owner has created. The Event of its deletion says so too."""
    match = _CREATED_POD.search(record.message) if isinstance(record, Event) else None
    return match[1] if match else None


def ray_cluster_of(record: Record) -> str | None:
    """The workload of the RayCluster that a RayJob's record names. Its pods name no RayJob."""
    name = record.ray_cluster if isinstance(record, Job) else None
    if isinstance(record, Event) and record.object.kind == "RayJob":
        match = _CREATED_RAY_CLUSTER.fullmatch(record.message)
        name = match[1] if match else None
    return f"raycluster/{name}" if name else None
