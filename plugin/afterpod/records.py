"""The record kinds, and `KINDS`, the table of how each is treated. docs/format.md describes them.

Times are the text of `times.to_text`, so they compare as strings. A field at its default is left
out of the JSON.
"""

import re
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from afterpod.causes import Blame, Cause

CLUSTER = "_cluster"  # the `namespace` of cluster-scoped records
OTHER = "_other"  # the `namespace` of log lines that name no valid one

# The reasons of gaps that one module writes and another acts on.
READER_STARTED = "reader-started"
UNPROVEN = "unproven"  # completeness is unknown: it does not mean that lines are missing
EXCLUDED = "excluded"
UNSENT = "unsent"

# A pod's terminationGracePeriodSeconds, unless it sets one.
DEFAULT_GRACE_SECONDS = 30

# The two sets of files in a namespace's folder: log lines, and all other records.
Family = Literal["logs", "events"]

# What the status of a workload's owner means. docs/systems.md explains each.
OwnerState = Literal[
    "pending", "running", "suspended", "restarting",
    "succeeded", "failed", "crashed", "gave-up", "timed-out", "refused", "aborted",
    "blocked", "queued", "admitted", "preempted", "evicted", "requeued", "deactivated",
]  # fmt: skip
# What a line of a log says about a job's result. `status` stands for the exit status in the line.
ResultKind = Literal["status", "succeeded", "error", "deadline", "deleted", "unfinished", "unknown"]

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
DESTINATION_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


def is_namespace(name: str) -> bool:
    return _NAMESPACE.fullmatch(name) is not None


def folder_of(namespace: str) -> str:
    """The folder for a namespace. Input reaches a path only through this check."""
    return namespace if namespace == CLUSTER or is_namespace(namespace) else OTHER


class Part(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """The base of records and of the maps inside them."""


class Reference(Part, kw_only=True):
    kind: str
    name: str
    uid: str | None = None
    api_version: str | None = None


class Probe(Part, kw_only=True):
    """When a liveness or startup probe has its container killed. The defaults are Kubernetes'."""

    failure_threshold: int = 3
    period_seconds: int = 10
    grace_seconds: int | None = None  # in place of the pod's


class RestartRule(Part, kw_only=True):
    """One of a container's `restartPolicyRules`."""

    action: str
    operator: str = "In"
    exit_codes: list[int] = []

    def matches(self, exit_code: int | None) -> bool:
        return exit_code is None or (exit_code in self.exit_codes) == (self.operator == "In")


class Container(Part, kw_only=True):
    name: str
    type: Literal["main", "init", "sidecar", "ephemeral"] = "main"
    state: Literal["waiting", "running", "terminated"] | None = None
    id: str | None = None  # without the runtime's prefix
    restart: int | None = None  # the run that `id` names
    reason: str | None = None
    message: str | None = None
    exit_code: int | None = None
    started: str | None = None
    finished: str | None = None
    image: str | None = None
    image_digest: str | None = None  # of what the runtime really ran
    requests: dict[str, str] | None = None
    limits: dict[str, str] | None = None
    restart_policy: str | None = None  # in place of the pod's
    restart_rules: list[RestartRule] | None = None
    liveness_probe: Probe | None = None
    startup_probe: Probe | None = None


class ResultRule(Part, kw_only=True):
    """Where a pod's log has its job's result. The keys are those of `results` in a config file."""

    name: str = "job"  # what sentences call the work
    # Patterns for the pod's names, and a label selector. All that are given must match.
    workload: str | None = None
    pod: str | None = None
    container: str | None = None
    label: str | None = None
    lines: dict[str, ResultKind] | list[dict[str, ResultKind]]  # by pattern
    tail: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1000  # the lines that are searched
    deletes_pod: bool = False  # the system deletes the running pod when the job is over
    timeout: str | None = None  # the annotation that has the job's time limit
    owner: str | None = None  # a kind of owner whose ending stands in for a missing line


class Record(Part, kw_only=True):
    KIND: ClassVar[str] = ""

    time: str
    kind: str = ""
    namespace: str
    pod: str | None = None
    uid: str | None = None
    node: str | None = None
    workload: str | None = None
    workload_uid: str | None = None
    cluster: str | None = None
    message: str

    def __post_init__(self) -> None:
        self.kind = self.kind or self.KIND


class Log(Record, kw_only=True):
    """A log line. The class is for reading: `loglines` writes these directly as bytes."""

    KIND = "log"
    container: str | None = None
    restart: int | None = None
    container_id: str | None = None  # only while the pod is not known, to find it later
    tag: str | None = None  # only where there is no pod
    stream: str | None = None
    partial: bool = False
    fields: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None


class Event(Record, kw_only=True):
    KIND = "event"
    object: Reference
    container: str | None = None
    type: str | None = None
    reason: str | None = None
    count: int
    first_time: str | None = None
    source: str | None = None
    event_uid: str


class Pod(Record, kw_only=True):
    KIND = "pod"
    phase: str
    reason: str | None = None
    status_message: str | None = None
    unscheduled: str | None = None  # the reason of a false PodScheduled condition
    unscheduled_message: str | None = None
    disruption: str | None = None
    disruption_message: str | None = None
    disruption_time: str | None = None
    deleting: bool = False
    deletion_time: str | None = None  # when it was asked for
    gone: bool = False
    vanished: bool = False  # found gone: the rest of the record is what was last seen
    containers: list[Container] = []
    ips: list[str] | None = None  # by which other pods' errors name this one
    node_not_ready: str | None = None  # since when the control plane has said so
    # Of the whole pod. Like a container's, they are repeated only after a resize.
    requests: dict[str, str] | None = None
    limits: dict[str, str] | None = None
    # At first sight only:
    created: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    notify: list[str] | None = None  # the destinations that `afterpod/notify` names
    owners: list[Reference] | None = None
    role: str | None = None
    index: int | None = None
    attempt: int | None = None
    hostname: str | None = None  # only if it is not the pod's name
    restart_policy: str | None = None
    deadline_seconds: int | None = None
    grace_seconds: int | None = None  # only if it is not the default
    static_uid: str | None = None  # what a static pod's log folder has in place of the uid
    result_rule: ResultRule | None = None  # only if it is from the config file
    cluster_load: dict[str, int] | None = None  # pods by phase, while this one cannot be placed

    @property
    def significant_fields(self) -> Hashable:
        """What must change for a pod's status to be worth another record."""
        reasons = self.reason, self.unscheduled, self.disruption
        containers = tuple((c.name, c.state, c.id, c.restart, c.reason) for c in self.containers)
        parts: list[Pod | Container] = [] if self.created else [self, *self.containers]
        resized = tuple(repr((p.requests, p.limits)) for p in parts if p.requests or p.limits)
        place = self.node, self.node_not_ready
        return self.phase, place, reasons, self.deleting, self.gone, containers, resized

    def may_restart(self, name: str, exit_code: int | None = None) -> bool:
        """Whether kubelet restarts a container after this exit code, or by default after any.

        Only a pod's first record can tell.
        """
        container = next((c for c in self.containers if c.name == name), Container(name=name))
        rules = container.restart_rules or []
        if exit_code is None:
            rules = rules + [
                rule
                for other in self.containers
                for rule in other.restart_rules or ()
                if rule.action == "RestartAllContainers"
            ]
        if container.type == "sidecar" or any(rule.matches(exit_code) for rule in rules):
            return True
        policy = container.restart_policy or self.restart_policy
        return policy == "Always" or (policy != "Never" and exit_code != 0)


class Exit(Record, kw_only=True):
    KIND = "exit"
    container: str
    restart: int
    container_id: str | None = None
    exit_code: int | None = None
    reason: str | None = None
    cause: Cause | None = None
    termination_message: str | None = None
    limits: dict[str, str] | None = None  # only if the container had been resized
    started: str | None = None
    finished: str | None = None


class End(Record, kw_only=True):
    KIND = "end"
    phase: str
    cause: Cause
    containers: list[Container] = []
    labels: dict[str, str] | None = None


class Diagnosis(Record, kw_only=True):
    """The error that ended a pod. `message` is its line, and `time` is when that was printed."""

    KIND = "diagnosis"
    container: str | None = None
    restart: int | None = None
    excerpt: list[str] = []
    signature: str
    rank: int | None = None  # of the process that printed it
    peer: dict[str, Any] | None = None  # the fields of `diagnosis.peers.Peer`
    is_final: bool = False  # the log was proven complete. Otherwise a later record can correct it


class Conclusion(Record, kw_only=True):
    """What the writer concluded about a workload's run or a bare pod. No verdict rests on these.

    `pod`, `uid`, `node` and `exit_code` are those of the pod to look at.
    """

    blame: Blame | None = None
    retryable: bool | None = None
    exit_code: int | None = None
    diagnosis: dict[str, Any] | None = None  # as in `why -o json`
    notify: list[str] | None = None  # of its pods and owners


class Outcome(Conclusion, kw_only=True):
    KIND = "outcome"
    cause: Cause
    first_failure: str | None = None  # a pod's uid
    pod_counts: dict[str, int]  # by cause, and `unfinished`
    started: str
    ended: str
    gpu_seconds: int = 0  # its GPU requests, times how long its containers ran
    corrects: Cause | None = None  # the cause in the earlier record that this one replaces
    cancelled: bool = False  # it was deleted or aborted, and had not failed
    is_unconfirmed: bool = False  # only a log can say how it ended, and the archive lacks the line
    # By pod uid, what the logs said:
    task_results: dict[str, ResultKind] = {}
    task_statuses: dict[str, int] = {}


class Stuck(Conclusion, kw_only=True):
    KIND = "stuck"
    trouble: Cause
    since: str
    stuck_pods: int


class Job(Record, kw_only=True):
    """The status of a batch Job or, with `object.api_version`, of another owner of pods."""

    KIND = "job"
    object: Reference
    owners: list[Reference] | None = None
    condition: str  # Kubernetes' own, or Created or Deleted
    status: str | None = None  # only when it is not "True"
    reason: str | None = None
    labels: dict[str, str] | None = None  # with Created
    notify: list[str] | None = None  # with Created
    deadline_seconds: int | None = None  # with Created, and when it is exceeded
    state: OwnerState | None = None  # not for a batch Job, whose conditions are well known
    ray_cluster: str | None = None  # of a RayJob


class Audit(Record, kw_only=True):
    KIND = "audit"
    object: Reference | None = None
    verb: str
    user: str | None = None
    code: int | None = None
    reason: str | None = None
    audit_id: str | None = None


class Seal(Record, kw_only=True):
    KIND = "seal"
    container: str
    restart: int
    lines: int  # the run's `log` records
    checksum: int | None = None  # of their times: see `loglines.checksum_of`
    via: tuple[str, ...] = ()  # set if another afterpod read the log


class Memory(Record, kw_only=True):
    """The counters of a container run's cgroup, from the run's start until `time`."""

    KIND = "memory"
    container: str
    restart: int
    oom_kills: int = 0  # of any of its processes
    peak_bytes: int | None = None  # with the page cache
    working_set_bytes: int | None = None  # the highest sample, without the page cache
    cache_bytes: int | None = None  # the highest sample of the page cache
    # Seconds since the run's start and the working set then, up to its first OOM kill.
    curve: tuple[tuple[int, int], ...] = ()


class Spec(Record, kw_only=True):
    """A pod's manifest. Only a reader who may `get pods` is shown it: see `Access.specs`."""

    KIND = "spec"
    manifest: dict[str, Any]
    masked: list[str] = []  # the places in it that had a credential


class Gap(Record, kw_only=True):
    KIND = "gap"
    reason: str
    from_: str | None = msgspec.field(default=None, name="from")
    to: str | None = None
    container: str | None = None
    restart: int | None = None
    files: Family | None = None  # set if the gap is due to deleted files
    pods: list[str] | None = None  # pod names, if it concerns several


class Kind(NamedTuple):
    """How the writer, the outputs, the relay and the queries treat one kind of record.

    Every kind is indexed alike, by whichever fields of `index.IndexedFields` it has.
    """

    type: type[Record]
    # What two writers' records of one fact have in common, so that a query shows the fact once.
    identity: Callable[[Any], Hashable]
    family: Family = "events"
    sent_by_default: bool = True  # without --emit-kinds
    # It says how complete a log is, so the receiver must get the log's lines first.
    sent_after_logs: bool = False
    # The rest is for records that arrive from another afterpod.
    time_fields: tuple[str, ...] = ()  # besides `time`, also in `containers`: these are normalised
    quoting_fields: tuple[str, ...] = ()  # besides `message`: --redact applies to these
    is_accepted: Callable[[Any], bool] | None = None  # None accepts all


def _job_identity(job: Job) -> Hashable:
    """A deletion is dated when it is seen, which differs between writers."""
    when = None if job.condition == "Deleted" else job.time
    # A queue changes a condition's message, but not its time.
    detail = job.message if job.state else None
    return job.object.uid, job.condition, job.status, when, detail


def _outcome_identity(outcome: Outcome) -> Hashable:
    correction = outcome.corrects and (outcome.cause, (outcome.diagnosis or {}).get("time"))
    return outcome.workload, outcome.workload_uid, outcome.uid, outcome.time, correction


def _audit_identity(audit: Audit) -> Hashable:
    return (audit.audit_id, audit.time) if audit.audit_id else _SAME_MESSAGE(audit)


def _concerns_receiver(gap: Gap) -> bool:
    """Files that the sender deleted after it had sent them are no gap for the receiver."""
    return gap.files is None or gap.reason == UNSENT


_SAME_MESSAGE = attrgetter("time", "uid", "pod", "message")
_SAME_CONTAINER_RUN = attrgetter("uid", "container", "restart")
_RUN_TIMES = ("started", "finished")

# To add a kind, write its class above and its row here.
KINDS: dict[str, Kind] = {
    kind.type.KIND: kind
    for kind in (
        Kind(
            Log,
            _SAME_MESSAGE,
            family="logs",
            sent_by_default=False,
            quoting_fields=("fields", "metadata"),
        ),
        Kind(Event, attrgetter("event_uid", "count"), time_fields=("first_time",)),
        Kind(
            Pod,
            attrgetter("uid", "time", "created", "vanished", "significant_fields"),
            time_fields=(
                "created",
                "deletion_time",
                "disruption_time",
                "node_not_ready",
                *_RUN_TIMES,
            ),
        ),
        Kind(
            Exit,
            _SAME_CONTAINER_RUN,
            time_fields=_RUN_TIMES,
            quoting_fields=("termination_message",),
        ),
        Kind(End, attrgetter("uid"), time_fields=_RUN_TIMES),
        Kind(
            Diagnosis,
            attrgetter("uid", "container", "restart", "time", "signature"),
            quoting_fields=("excerpt", "peer"),
        ),
        Kind(Memory, attrgetter("uid", "container", "restart", "oom_kills", "peak_bytes", "curve")),
        Kind(Spec, attrgetter("uid"), sent_by_default=False, quoting_fields=("manifest",)),
        Kind(
            Outcome,
            _outcome_identity,
            time_fields=("started", "ended"),
            quoting_fields=("diagnosis",),
        ),
        Kind(
            Stuck,
            attrgetter("workload", "workload_uid", "uid", "since"),
            time_fields=("since",),
            quoting_fields=("diagnosis",),
        ),
        Kind(Job, _job_identity),
        Kind(Audit, _audit_identity),
        Kind(Seal, _SAME_CONTAINER_RUN, sent_after_logs=True),
        Kind(
            Gap,
            attrgetter("time", "uid", "container", "restart", "message"),
            sent_after_logs=True,
            time_fields=("from", "to"),
            is_accepted=_concerns_receiver,
        ),
    )
}
_LATER_KIND = Kind(Record, _SAME_MESSAGE)


def kind_of(record: Record) -> Kind:
    """The record's row of `KINDS`, or the defaults for a kind from a later version."""
    return KINDS.get(record.kind, _LATER_KIND)


class _KindField(msgspec.Struct):
    kind: str


_decode_kind = msgspec.json.Decoder(_KindField).decode
_DECODERS = {name: msgspec.json.Decoder(kind.type) for name, kind in KINDS.items()}
_decode_common_fields = msgspec.json.Decoder(Record)
# Where a line that afterpod wrote has its kind: the time before it has a fixed width.
_KIND_PLACE = slice(41, 53)
_LIKELY_DECODERS = {f'"kind":"{name}"'.encode()[:12]: each for name, each in _DECODERS.items()}
encode_lines = msgspec.json.Encoder().encode_lines


def decode_line(line: bytes) -> Record:
    """Decode one line, or raise ValueError. A kind from a later version gives a plain `Record`."""
    if likely := _LIKELY_DECODERS.get(line[_KIND_PLACE]):  # which saves decoding it twice
        try:
            record = likely.decode(line)
        except ValueError:
            pass
        else:
            if record.kind == record.KIND:
                return record
    return _DECODERS.get(_decode_kind(line).kind, _decode_common_fields).decode(line)
