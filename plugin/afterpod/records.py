"""The record kinds: the one vocabulary that all parts share. docs/format.md describes them.

Times are the text of `times.to_text`, so they compare as strings. A field at its default is left
out of the JSON.
"""

import re
from typing import Any, ClassVar, Literal

import msgspec

CLUSTER = "_cluster"  # stands in for the namespace of what belongs to none
OTHER = "_other"  # and of what names no valid one

# The reasons of gaps that a log reader writes and a query acts on.
READER_STARTED = "reader-started"
UNPROVEN = "unproven"  # it does not say that something is missing
EXCLUDED = "excluded"

Cause = Literal[
    "succeeded",
    "error",
    "oom-killed",
    "probe-failed",
    "killed",
    "start-error",
    "image-pull",
    "config-error",
    "mount-failed",
    "unschedulable",
    "not-admitted",
    "evicted",
    "preempted",
    "node-lost",
    "deadline",
    "deleted",
    "never-created",
    "unknown",
]

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def is_namespace(name: str) -> bool:
    return _NAMESPACE.fullmatch(name) is not None


def folder_of(namespace: str) -> str:
    """The only way from a name that someone sent to a name on disk."""
    return namespace if namespace == CLUSTER or is_namespace(namespace) else OTHER


class Part(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A map inside a record."""


class Reference(Part, kw_only=True):
    kind: str
    name: str
    uid: str | None = None
    api_version: str | None = None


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
    requests: dict[str, str] | None = None
    limits: dict[str, str] | None = None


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
    """The hot path writes these as bytes, in `loglines`; the class serves readers."""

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
    # At first sight only:
    created: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    owners: list[Reference] | None = None
    role: str | None = None
    index: int | None = None
    attempt: int | None = None
    restart_policy: str | None = None
    deadline_seconds: int | None = None
    static_uid: str | None = None  # what a static pod's log folder has in place of the uid
    cluster_load: dict[str, int] | None = None  # pods by phase, while this one cannot be placed


class Exit(Record, kw_only=True):
    KIND = "exit"
    container: str
    restart: int
    container_id: str | None = None
    exit_code: int | None = None
    reason: str | None = None
    cause: Cause | None = None
    termination_message: str | None = None
    started: str | None = None
    finished: str | None = None


class End(Record, kw_only=True):
    KIND = "end"
    phase: str
    cause: Cause
    containers: list[Container] = []
    labels: dict[str, str] | None = None


class Job(Record, kw_only=True):
    KIND = "job"
    object: Reference
    owners: list[Reference] | None = None
    condition: str  # Kubernetes' own, or Created or Deleted
    status: str | None = None  # only when it is not "True"
    reason: str | None = None
    labels: dict[str, str] | None = None  # with Created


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


class Gap(Record, kw_only=True):
    KIND = "gap"
    reason: str
    from_: str | None = msgspec.field(default=None, name="from")
    to: str | None = None
    container: str | None = None
    restart: int | None = None
    files: Literal["logs", "events"] | None = None  # which ones, where files were deleted
    pods: list[str] | None = None  # where it concerns several


KINDS: dict[str, type[Record]] = {
    kind.KIND: kind for kind in (Log, Event, Pod, Exit, End, Job, Audit, Seal, Gap)
}


class _Kind(msgspec.Struct):
    kind: str


_decode_kind = msgspec.json.Decoder(_Kind).decode
_DECODERS = {name: msgspec.json.Decoder(kind) for name, kind in KINDS.items()}
_decode_common_fields = msgspec.json.Decoder(Record)
encode_lines = msgspec.json.Encoder().encode_lines


def decode_line(line: bytes) -> Record:
    """Raises ValueError. A kind from a later version gives a plain `Record`."""
    return _DECODERS.get(_decode_kind(line).kind, _decode_common_fields).decode(line)
