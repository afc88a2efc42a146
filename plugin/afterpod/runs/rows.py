"""The one summary of a pod and the one of a run, as the run table keeps them."""

from typing import Literal, NamedTuple

from afterpod.causes import Blame, Cause
from afterpod.records import Part

OPEN = "9"  # sorts after every time, for what has not ended
# A row's place in the order of every list: its creation, namespace, name and uid.
ListPosition = tuple[str, str, str, str]
State = Literal["succeeded", "failed", "cancelled", "running", "pending"]


def state_of(cause: Cause | None, blame: Blame | None, phase: str | None) -> State | None:
    """None if the archive has no status that says."""
    if cause is None:
        return "running" if phase == "Running" else "pending" if phase else None
    if cause == "succeeded":
        return "succeeded"
    return "cancelled" if blame == "cancelled" else "failed"


class DiagnosisAnswer(Part, kw_only=True):
    line: str
    excerpt: list[str]
    pod: str | None = None
    uid: str | None = None
    container: str | None = None
    restart: int | None = None
    time: str
    signature: str
    blames_peer: bool = False  # it only reports a dead or silent pod of the same job


class Row(Part, kw_only=True):
    """One line of `ls`: a pod, or a run whose failure or wait no pod shows."""

    namespace: str
    pod: str | None = None
    uid: str | None = None
    cluster: str | None = None
    node: str | None = None
    workload: str | None = None
    workload_uid: str | None = None  # tells the runs of one name apart
    attempt: int | None = None
    role: str | None = None
    index: int | None = None
    phase: str | None = None
    cause: Cause | None = None
    trouble: Cause | None = None
    blame: Blame | None = None
    retryable: bool | None = None
    subcause: str | None = None  # tells apart the groups of one cause
    message: str
    diagnosis: DiagnosisAnswer | None = None
    exit_code: int | None = None
    has_failed: bool = False  # `--failed` selects it
    is_cleanup: bool = False  # it was deleted because another pod had failed
    cron_job: str | None = None
    restarts: int = 0
    created: str
    ended: str | None = None
    labels: dict[str, str] | None = None

    @property
    def position(self) -> ListPosition:
        return self.created, self.namespace, self.pod or self.workload or "", self.uid or ""

    @property
    def status(self) -> str:
        return self.cause or self.trouble or "unfinished"

    @property
    def state(self) -> State | None:
        return state_of(self.cause, self.blame, self.phase if self.pod else "Pending")

    @property
    def series(self) -> str:
        """The name under which the same work runs again."""
        return f"cronjob/{self.cron_job}" if self.cron_job else self.workload or self.pod or ""


class PodEntry(NamedTuple):
    """A row of the table `pods`. Each field is a column, and `row` is stored as one value."""

    created: str
    name: str
    uid: str
    last: str  # when it ended or, without a status, was last heard of
    cluster: str | None
    node: str | None
    status: str
    state: State | None
    blame: Blame | None
    series: str
    has_failed: bool
    is_pod: bool
    is_watched: bool
    needs_log: bool  # its log has not been searched for the error
    row: Row


class RunEntry(NamedTuple):
    """A row of the table `runs`. A bare pod is a run, and so is each replica of a service."""

    name: str  # KIND/NAME, or the pod's
    uid: str | None
    series: str
    is_pod: bool
    cluster: str | None
    began: str
    last: str
    cause: Cause | None
    trouble: Cause | None
    pods: int
    state: State | None
    blame: Blame | None
    labels: str  # of its pods and its owner, as JSON
    node: str | None  # of the pod to look at
    # If it failed, the error in its log, or else its cause:
    signature: str | None
    error: str | None
    by_node: str | None  # if it had several nodes, each one's `RequestedTime` as JSON
    # Its `RequestedTime`:
    gpu_seconds: float
    cpu_seconds: float
    gpus: float
    cpus: float


class UnitEntry(NamedTuple):
    """What is judged together: a workload's run, or the bare pods or replicas of one name."""

    name: str
    uid: str | None
    first: str  # the times between which all its records lie
    last: str
    reads_logs: bool  # more lines can change its rows


class Unit(NamedTuple):
    entry: UnitEntry
    names: set[str]  # of its workloads and pods
    uids: set[str]  # of its owners and pods
    runs: list[RunEntry]
    pods: list[PodEntry]
