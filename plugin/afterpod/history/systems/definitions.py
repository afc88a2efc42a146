"""What can be known about a system that runs pods. docs/systems.md explains each part."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from afterpod.causes import Cause, Subcause
from afterpod.records import OwnerState, Record, ResultRule

UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
COMPLETION_INDEX = "annotation:batch.kubernetes.io/job-completion-index"
SUSPENSION: dict[str, OwnerState] = {"Suspended": "suspended", "Suspended=False": "running"}

# In the syntax of `workload_rules`.
WorkloadRow = dict[str, Any]
_GroupKind = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9][a-z0-9.-]*/[A-Z][A-Za-z0-9]*$")]


class Meaning(NamedTuple):
    cause: Cause
    subcause: Subcause | None = None


class EventPattern(NamedTuple):
    reason: str | None  # None matches any
    message: str  # a regular expression to search for
    meaning: Meaning


class OwnerKind(msgspec.Struct, frozen=True, kw_only=True):
    """A custom resource whose status is recorded. Paths are relative to `.status`."""

    kind: _GroupKind
    # By a pattern for the phase, a true condition's type, or `TYPE=False`. The first match wins.
    states: dict[str, OwnerState] = {}
    initial: OwnerState | None = None  # until it has a status
    phase: str | None = None  # several paths, joined by `/`, give values joined in the same way
    reason: str | None = None
    message: str | None = None
    time: str | None = None
    ended: str | None = None  # once this has a value, it is not restarted
    ignore: str | None = None  # a pattern for the messages of conditions that mean nothing
    refusals: str | None = None  # a map of parts, whose `message` can give the condition Refused
    ray_cluster: str | None = None  # the name of the RayCluster that holds its pods
    is_queue: bool = False  # it queues another object, and belongs to that object's workload
    part_of: str | None = None  # a kind of owner that outranks it, and whose workload it joins

    def state_of(self, status: str) -> OwnerState | None:
        return next((v for key, v in self.states.items() if re.fullmatch(key, status)), None)


class System(NamedTuple):
    """Patterns for names must match the whole name."""

    # The kinds of the workloads that the rules for pods and runs apply to.
    kinds: Sequence[str] = ()
    aliases: Mapping[str, str] = {}  # other names for those kinds
    workloads: Sequence[WorkloadRow] = ()
    name_parts: Mapping[str, str] = {}  # kinds of target that go by a part of the pods' names
    hints: Mapping[str, str] = {}  # for a target that is not found, by a pattern for it

    owners: Sequence[OwnerKind] = ()
    # By a pattern for the start of an Event's `Kind Reason: message`. The first match wins.
    events: Mapping[str, OwnerState] = {}
    # Controllers give one state to several endings: a state, a pattern for the start of
    # `Reason: message`, and what it really is.
    refinements: Sequence[tuple[OwnerState, str, OwnerState]] = ()
    reworded: Callable[[str | None, str], str | None] | None = None  # given a reason and a message
    commands: Sequence[str] = ()  # the reasons of Events for what a user, and no policy, asked for
    queue_events: Sequence[str] = ()  # the reasons of its queue's Events on the job itself
    queue_stops: Mapping[OwnerState, Meaning] = {}  # what its queue's reports mean for the pods
    failed_child: str = ""  # a pattern whose group is the Job that an ending names
    has_groups: bool = False  # a report is about one group of pods, and names one of them
    namesake: str = ""  # a kind of owner that makes one of its own name, whose uid the runs have
    advice: Mapping[str, str] = {}  # for a run that waits, by a pattern for its queue's reason
    adopter: str | None = None  # a kind of owner whose Jobs or pods, and theirs, are all one run
    # The workload that an owner's record says it has made, whose pods do not name that owner.
    child_workload: Callable[[Record], str | None] | None = None

    pod_events: Sequence[EventPattern] = ()  # that say why it stopped a pod
    # A pod's condition that says so too, and the meanings by the start of `Reason: message`.
    disruption: str = ""
    disruptions: Mapping[str, Meaning] = {}
    gang_wait: str = ""  # a pattern for a pod's obstacle that is only the rest of its gang

    results: Sequence[ResultRule] = ()
    helpers: str = ""  # a pattern for its own containers, whose failure the user's outranks
    # The containers whose ending it ignores, given all the names and those that got a signal.
    sidecars: Callable[[set[str], set[str]], set[str]] = lambda names, signalled: set()
    steps: str = ""  # a pattern for containers that run in turn, and are skipped after a failure
    step_results: str = ""  # a pattern for their termination message, whose group is a reason
    exit_reasons: Mapping[str, Meaning] = {}  # what those reasons mean
    deletion: Literal["airflow-deletion"] | None = None  # how to word that of a running pod

    is_service: bool = False  # it runs until it is deleted, and its pods get replaced
    leader: str | None = None  # the role whose latest pod's ending is the run's
    chiefs: Sequence[str] = ()  # roles whose success, or else worker 0's, ends the run
    elastic_role: str | None = None  # such pods are added and deleted as the work needs them
    retries_roles: bool = False  # only each role's last attempt can be to blame
    has_no_owner: bool = False  # so those last attempts also decide
    # Patterns for the leader's log. With them, it is to blame itself unless one is found.
    workers_lost: str | None = None
    worker_crashed: str | None = None


def labels(*keys: str) -> list[str]:
    return [f"label:{key}" for key in keys]


def labels_or_annotations(*keys: str) -> list[str]:
    """For systems that set a label, an annotation or both, depending on their version."""
    return [f"{place}:{key}" for key in keys for place in ("label", "annotation")]


def named_by_owner(kind: str, owner: str) -> WorkloadRow:
    """A row for the records about an owner whose pods know its name, but not its uid."""
    return {"kind": kind, "owner": f".*/{owner}", "name": "owner-name"}
