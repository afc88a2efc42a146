"""Which workload a pod belongs to, named as a user would type it.

The first row of `systems` that gives a kind and a name wins. A row sees the pod alone, so a node's
writer agrees with the cluster's. `workload_rules` defines the syntax of the rows.
"""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from afterpod.history import results
from afterpod.history.objects import (
    TYPES,
    JobObject,
    Metadata,
    ObjectReference,
    OwnerObject,
    WatchedObject,
)
from afterpod.history.systems import OWNER_KINDS, SYSTEMS, kubernetes
from afterpod.history.systems.definitions import OwnerKind
from afterpod.history.workload_rules import Membership, WorkloadRule, parse_rule, rule_from
from afterpod.records import Reference, ResultRule
from afterpod.runtime.settings import regular_expression, setting

_Parsed = TypeVar("_Parsed", OwnerKind, ResultRule)
_RULES = tuple(rule_from(row) for system in SYSTEMS for row in system.workloads)
_DEPLOYMENT = rule_from(kubernetes.SERVICES.workloads[0])


def _parsed(text: str, row_type: type[_Parsed], example: str) -> _Parsed:
    """Parses a user's row. Raises ValueError with a message for the user."""
    try:
        row = json.loads(text)
        parsed = msgspec.convert(row, row_type)
        if unknown := row.keys() - row_type.__struct_fields__:
            raise ValueError(f"unknown field `{min(unknown)}`")
    except ValueError as error:
        raise ValueError(f"{text!r} is not {example}: {error}") from None
    return parsed


def parse_owner_kind(text: str) -> OwnerKind:
    example = 'an owner such as {"kind": "example.com/Sweep", "states": {"Done": "succeeded"}}'
    kind = _parsed(text, OwnerKind, example)
    for pattern in (*kind.states, kind.ignore or ""):
        regular_expression(pattern)
    return kind


def parse_result_rule(text: str) -> ResultRule:
    example = 'a result rule such as {"workload": "job/etl-.*", "lines": {"^Done": "succeeded"}}'
    results.check(rule := _parsed(text, ResultRule, example))
    return rule


@dataclass(frozen=True)
class WorkloadSettings:
    workloads: tuple[WorkloadRule, ...] = setting(
        (),
        "A rule that recognises a workload, tried before the built-in ones. Easiest as a list "
        "in the config file.",
        "JSON",
        parse_rule,
    )
    owners: tuple[OwnerKind, ...] = setting(
        (),
        "A kind of custom resource whose status is its workload's verdict. Easiest as a list in "
        "the config file.",
        "JSON",
        parse_owner_kind,
    )
    results: tuple[ResultRule, ...] = setting(
        (),
        "Pods whose exit code proves nothing, and the log lines that give their job's result. "
        "Easiest as a list in the config file.",
        "JSON",
        parse_result_rule,
    )


def _type_of(reference: ObjectReference) -> str:
    group = (reference.api_version or "").rpartition("/")[0]
    if not reference.api_version and reference.kind == "Job":
        group = "batch"
    return f"{group}/{reference.kind}"


def deployment_behind(pod: Metadata, workload: str | None) -> Reference | None:
    """The pod's Deployment, if its workload is another. That keeps the Deployment a target."""
    found = pod.owner and _DEPLOYMENT.apply(pod, pod.owner, _type_of(pod.owner))
    if not (found and found.workload) or found.workload == workload:
        return None
    return Reference(kind="Deployment", name=found.workload.partition("/")[2])


class Workloads:
    def __init__(self, settings: WorkloadSettings | None = None) -> None:
        settings = settings or WorkloadSettings()
        self._rules = (*settings.workloads, *_RULES)
        # By GROUP/Kind. A user's row replaces the built-in one.
        self.owner_kinds = {row.kind: row for row in (*OWNER_KINDS, *settings.owners)}
        self.result_rules = settings.results

    def owner_kind(self, api_version: str, kind: str) -> OwnerKind | None:
        return self.owner_kinds.get(f"{api_version.rpartition('/')[0]}/{kind}")

    def convert(self, api_version: str, kind: str, content: dict[str, Any]) -> WatchedObject | None:
        """Converts a saved object, if it is of a kind that is read. Raises ValidationError."""
        if known := TYPES.get((api_version, kind)):
            converted: WatchedObject = msgspec.convert(content, known)
            return converted
        if not self.owner_kind(api_version, kind):
            return None
        typed = {**content, "apiVersion": api_version, "kind": kind}
        return msgspec.json.decode(msgspec.json.encode(typed), type=OwnerObject)

    def of_pod(self, pod: Metadata) -> Membership:
        owner = pod.owner
        owner_type = _type_of(owner) if owner else ""
        for rule in self._rules:
            if membership := rule.apply(pod, owner, owner_type):
                return membership
        return Membership()

    def of_job(self, job: JobObject) -> Membership:
        """The workload that the Job's pods will have."""
        owner = ObjectReference(
            api_version="batch/v1", kind="Job", name=job.metadata.name, uid=job.metadata.uid
        )
        return self._of_pods_under(owner, job.spec.template.metadata)

    def of_object(self, reference: ObjectReference) -> Membership:
        """For an Event about something that is known only by this reference."""
        return self._of_pods_under(reference, Metadata())

    def _of_pods_under(self, owner: ObjectReference, template: Metadata) -> Membership:
        pod = Metadata(
            labels=template.labels, annotations=template.annotations, owner_references=[owner]
        )
        return Membership(*self.of_pod(pod)[:2])
