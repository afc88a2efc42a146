"""Which workload a pod belongs to, named as a user would type it.

The first row of `systems` that gives a kind and a name wins. A row sees the pod alone, so a node's
writer agrees with the cluster's. `workload_rules` defines the syntax of the rows.
"""

import difflib
import json
from collections.abc import Callable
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
from afterpod.history.workload_rules import Membership, WorkloadRule
from afterpod.records import Reference, ResultRule
from afterpod.runtime.settings import regular_expression, setting

_RULES = [msgspec.convert(row, WorkloadRule) for system in SYSTEMS for row in system.workloads]
_DEPLOYMENT = msgspec.convert(kubernetes.SERVICES.workloads[0], WorkloadRule)
_Row = TypeVar("_Row", WorkloadRule, OwnerKind, ResultRule)


def _parser(
    row_type: type[_Row], check: Callable[[_Row], object], example: str
) -> Callable[[str], _Row]:
    def parse(text: str) -> _Row:
        try:
            parsed = msgspec.json.decode(text, type=row_type)
            for key in json.loads(text).keys() - (keys := row_type.__struct_fields__):
                near = difflib.get_close_matches(key, keys, 1) or keys
                raise ValueError(f"unknown field `{key}`; did you mean {' or '.join(near)}?")
            check(parsed)
        except ValueError as error:
            raise ValueError(f"{text!r} is not {example}: {error}") from None
        return parsed

    return parse


parse_rule = _parser(
    WorkloadRule,
    lambda rule: rule.compiled,
    'a workload rule such as {"kind": "sweep", "name": "label:example.com/sweep"}',
)
parse_owner_kind = _parser(
    OwnerKind,
    lambda kind: [regular_expression(each) for each in (*kind.states, kind.ignore or "")],
    'an owner such as {"kind": "example.com/Sweep", "states": {"Done": "succeeded"}}',
)
parse_result_rule = _parser(
    ResultRule,
    results.check,
    'a result rule such as {"workload": "job/etl-.*", "lines": {"^Done": "succeeded"}}',
)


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
        owner = ObjectReference(
            api_version="batch/v1", kind="Job", name=job.metadata.name, uid=job.metadata.uid
        )
        return self.of_object(owner, job.spec.template.metadata)

    def of_object(self, owner: ObjectReference, template: Metadata | None = None) -> Membership:
        """The workload that its pods will have."""
        template = template or Metadata()
        pod = Metadata(
            labels=template.labels, annotations=template.annotations, owner_references=[owner]
        )
        return Membership(*self.of_pod(pod)[:2])
