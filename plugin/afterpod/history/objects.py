"""The parts of Kubernetes objects that afterpod reads, and label selectors over them.

What is not declared here is skipped while decoding, so environment values, commands and arguments
are decoded only by `kept_specs`. Go writes null for empty values, hence all the None.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import msgspec
from msgspec import field


class _ApiStruct(msgspec.Struct, kw_only=True, rename="camel", gc=False):
    pass


class ObjectReference(_ApiStruct, kw_only=True):
    api_version: str | None = None
    kind: str = ""
    namespace: str | None = None
    name: str = ""
    uid: str | None = None
    field_path: str | None = None
    controller: bool | None = None


class ManagedFields(_ApiStruct, kw_only=True):
    time: str | None = None


class Metadata(_ApiStruct, kw_only=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    owner_references: list[ObjectReference] | None = None
    managed_fields: list[ManagedFields] | None = None

    @property
    def owner(self) -> ObjectReference | None:
        owners = self.owner_references or []
        return next((owner for owner in owners if owner.controller), owners[0] if owners else None)


class Condition(_ApiStruct, kw_only=True):
    type: str = ""
    status: str = ""
    reason: str | None = None
    message: str | None = None
    last_transition_time: str | None = None


class ResourceRequirements(_ApiStruct, kw_only=True):
    requests: dict[str, str | int | float] | None = None
    limits: dict[str, str | int | float] | None = None


class ProbeSpec(_ApiStruct, kw_only=True):
    failure_threshold: int = 3
    period_seconds: int = 10
    termination_grace_period_seconds: int | None = None


class ExitCodes(_ApiStruct, kw_only=True):
    operator: str = "In"
    values: list[int] | None = None


class RestartRuleSpec(_ApiStruct, kw_only=True):
    action: str = ""
    exit_codes: ExitCodes | None = None


class ContainerSpec(_ApiStruct, kw_only=True):
    name: str
    image: str | None = None
    resources: ResourceRequirements | None = None
    restart_policy: str | None = None
    restart_policy_rules: list[RestartRuleSpec] | None = None
    liveness_probe: ProbeSpec | None = None
    startup_probe: ProbeSpec | None = None


class PodSpec(_ApiStruct, kw_only=True):
    node_name: str | None = None
    hostname: str | None = None
    restart_policy: str | None = None
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int | None = None
    resources: ResourceRequirements | None = None
    init_containers: list[ContainerSpec] | None = None
    containers: list[ContainerSpec] | None = None
    ephemeral_containers: list[ContainerSpec] | None = None


class StateDetail(_ApiStruct, kw_only=True):
    reason: str | None = None
    message: str | None = None
    exit_code: int | None = None
    started_at: str | None = None
    finished_at: str | None = None
    container_id: str | None = field(default=None, name="containerID")


class ContainerState(_ApiStruct, kw_only=True):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(_ApiStruct, kw_only=True):
    name: str
    state: ContainerState = field(default_factory=ContainerState)
    last_state: ContainerState = field(default_factory=ContainerState)
    restart_count: int = 0
    resources: ResourceRequirements | None = None
    image_id: str | None = field(default=None, name="imageID")
    container_id: str | None = field(default=None, name="containerID")


class PodAddress(_ApiStruct, kw_only=True):
    ip: str = ""


class PodStatus(_ApiStruct, kw_only=True):
    phase: str = "Pending"
    reason: str | None = None
    message: str | None = None
    conditions: list[Condition] | None = None
    pod_ip: str | None = field(default=None, name="podIP")
    pod_ips: list[PodAddress] | None = field(default=None, name="podIPs")
    resources: ResourceRequirements | None = None
    resize: str | None = None  # before 1.33, in place of a condition
    init_container_statuses: list[ContainerStatus] | None = None
    container_statuses: list[ContainerStatus] | None = None
    ephemeral_container_statuses: list[ContainerStatus] | None = None

    @property
    def all_containers(self) -> list[ContainerStatus]:
        return [
            *(self.init_container_statuses or ()),
            *(self.container_statuses or ()),
            *(self.ephemeral_container_statuses or ()),
        ]

    def condition(self, name: str, status: str) -> Condition | None:
        return next(
            (c for c in self.conditions or () if (c.type, c.status) == (name, status)), None
        )


class PodObject(_ApiStruct, kw_only=True):
    metadata: Metadata
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)
    # Its JSON, which the watch adds in case the pod asks for its spec to be kept.
    source: msgspec.Raw = field(default_factory=msgspec.Raw, name="afterpod/source")


class PodTemplate(_ApiStruct, kw_only=True):
    metadata: Metadata = field(default_factory=Metadata)


class JobSpec(_ApiStruct, kw_only=True):
    active_deadline_seconds: int | None = None
    template: PodTemplate = field(default_factory=PodTemplate)


class JobStatus(_ApiStruct, kw_only=True):
    conditions: list[Condition] | None = None


class JobObject(_ApiStruct, kw_only=True):
    metadata: Metadata
    spec: JobSpec = field(default_factory=JobSpec)
    status: JobStatus = field(default_factory=JobStatus)


class OwnerObject(_ApiStruct, kw_only=True):
    """An `OwnerKind`. Only the fields of its status that its row names get decoded."""

    api_version: str = ""
    kind: str = ""
    metadata: Metadata
    status: dict[str, msgspec.Raw] | None = None


class EventSource(_ApiStruct, kw_only=True):
    component: str | None = None
    host: str | None = None


class EventSeries(_ApiStruct, kw_only=True):
    count: int | None = None
    last_observed_time: str | None = None


class EventObject(_ApiStruct, kw_only=True):
    """Both Event APIs, which name the same things differently."""

    metadata: Metadata
    type: str | None = None
    reason: str | None = None
    event_time: str | None = None
    series: EventSeries | None = None
    # v1
    involved_object: ObjectReference | None = None
    message: str | None = None
    count: int | None = None
    first_timestamp: str | None = None
    last_timestamp: str | None = None
    source: EventSource | None = None
    reporting_component: str | None = None
    # events.k8s.io/v1
    regarding: ObjectReference | None = None
    note: str | None = None
    deprecated_count: int | None = None
    deprecated_first_timestamp: str | None = None
    deprecated_last_timestamp: str | None = None
    deprecated_source: EventSource | None = None
    reporting_controller: str | None = None


WatchedObject = PodObject | JobObject | OwnerObject | EventObject

TYPES: dict[tuple[str, str], type[WatchedObject]] = {
    ("v1", "Pod"): PodObject,
    ("batch/v1", "Job"): JobObject,
    ("v1", "Event"): EventObject,
    ("events.k8s.io/v1", "Event"): EventObject,
    ("events.k8s.io/v1beta1", "Event"): EventObject,
}


def version_of(metadata: Metadata) -> int:
    """The resourceVersion as a number, or 0 where it is none."""
    return int(metadata.resource_version) if metadata.resource_version.isdecimal() else 0


_REQUIREMENT = re.compile(
    r"\s*(?P<absent>!)?\s*(?P<key>[\w./-]+)\s*"
    r"(?:(?P<operator>==?|!=)\s*(?P<value>[\w.-]*)|\s(?P<set>in|notin)\s*\((?P<values>[^()]*)\))?\s*"
)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(]*\))")


class _Requirement(NamedTuple):
    key: str
    values: frozenset[str] | None  # None: any value
    wanted: bool


@dataclass(frozen=True)
class Selector:
    """A label selector, as `kubectl -l` takes it."""

    requirements: tuple[_Requirement, ...] = ()

    @classmethod
    @lru_cache
    def parse(cls, text: str) -> Self:
        requirements = []
        for part in _COMMA_OUTSIDE_BRACKETS.split(text) if text.strip() else ():
            match = _REQUIREMENT.fullmatch(part)
            listed = match and (match["value"] if match["operator"] else match["values"])
            if not match or (match["absent"] and listed is not None):
                raise ValueError(f"{part!r} is not a selector such as app=web or 'tier in (a,b)'")
            values = None if listed is None else frozenset(map(str.strip, listed.split(",")))
            negated = match["absent"] or match["operator"] == "!=" or match["set"] == "notin"
            requirements.append(_Requirement(match["key"], values, not negated))
        return cls(tuple(requirements))

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def matches(self, labels: Mapping[str, str] | None) -> bool:
        labels = labels or {}
        return all(
            (key in labels and (values is None or labels[key] in values)) == wanted
            for key, values, wanted in self.requirements
        )
