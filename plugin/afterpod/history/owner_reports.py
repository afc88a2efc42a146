"""What a controller says about a workload, read from a `job` record or from an Event."""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from afterpod.causes import Cause
from afterpod.history.reasons import SEARCHED_CHARACTERS
from afterpod.history.systems import NO_SYSTEM, OWNER_KINDS, SYSTEMS
from afterpod.history.systems.definitions import System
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
    "deactivated": "evicted",
}
# A queue says these of a workload, and `blocked` is a refusal that a controller will try again.
# They never say whether it has ended.
QUEUE_STATES: frozenset[OwnerState] = frozenset(
    {"queued", "admitted", "preempted", "evicted", "requeued", "blocked"}
)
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

_EVENTS = [(*row, system) for system in SYSTEMS for row in system.events.items()]
_BY_OWNER = {owner.kind: system for system in SYSTEMS for owner in system.owners}
_REFINEMENTS = [row for system in SYSTEMS for row in system.refinements]
_QUEUES = {kind.kind.partition("/")[2] for kind in OWNER_KINDS if kind.is_queue}
PARTS = {kind.kind.partition("/")[2] for kind in OWNER_KINDS if kind.part_of}

_CONFLICT = re.compile("already exists|Operation cannot be fulfilled")
_DENIAL = re.compile("forbidden|is invalid|denied|exceeded")
_CREATED_POD = re.compile(r"(?:Created|Deleted) pod: (\S+)")


class OwnerReport(NamedTuple):
    state: OwnerState
    record: Job | Event
    system: System  # whose row it matched

    @property
    def time(self) -> str:
        return self.record.time

    @property
    def is_final(self) -> bool:
        return self.state in ENDINGS

    @property
    def is_command(self) -> bool:
        """Whether a user asked for it, and not a policy."""
        return self.record.reason in self.system.commands

    @property
    def is_of_queue(self) -> bool:
        """A queue reports on an object of its own, and on the job that it stops."""
        return self.record.object.kind in _QUEUES or self.record.reason in self.system.queue_events

    @property
    def is_refusal(self) -> bool:
        """A conflict is none: it only shows that the controller's cache was behind."""
        if self.state == "blocked":
            return not _CONFLICT.search(self.record.message)
        return self.state == "refused" and self.is_of_part(self.record.workload_uid)

    @property
    def is_denial(self) -> bool:
        """Whether it is a refusal that will not pass by itself, as a timeout would."""
        return self.is_refusal and bool(_DENIAL.search(self.record.message))

    def is_of_part(self, run_uid: str | None) -> bool:
        """Whether it is about one of the objects that the run's own owner has created."""
        return self.record.object.kind in PARTS and self.record.object.uid != run_uid

    @property
    def is_of_batch_job(self) -> bool:
        subject = self.record.object
        is_batch = subject.kind == "Job" and subject.api_version in (None, "batch/v1")
        return is_batch and not (self.system.kinds or (self.is_of_queue and self.is_final))

    @property
    def first_failed_job(self) -> str | None:
        pattern = self.system.failed_child
        match = re.search(pattern, self.record.message) if pattern else None
        return match[1] if match else None


def refined(state: OwnerState, reason: str | None, message: str | None) -> OwnerState:
    """Tells apart the endings that share a state, by the controller's reason and message."""
    text = f"{reason or ''}: {message or ''}"[:SEARCHED_CHARACTERS]
    found = (
        finer for was, pattern, finer in _REFINEMENTS if was == state and re.match(pattern, text)
    )
    finer = next(found, None)
    return refined(finer, reason, message) if finer else state


@cache
def _any_event() -> re.Pattern[str]:
    """Most Events mean nothing, which one match shows."""
    return re.compile("|".join(row[0] for row in _EVENTS))


def report_of(record: Record) -> OwnerReport | None:
    """What the record says about a workload's state, if anything."""
    if isinstance(record, Job):
        state, message, system = record.state, record.message, NO_SYSTEM
        if version := record.object.api_version:
            system = _BY_OWNER.get(f"{version.partition('/')[0]}/{record.object.kind}", system)
        else:
            state, message = _BATCH_CONDITIONS.get((record.condition, record.status)), ""
        # An earlier release told fewer states apart.
        return state and OwnerReport(refined(state, record.reason, message), record, system)
    if isinstance(record, Event) and record.object.kind not in ("Pod", "Node"):
        text = f"{record.object.kind} {record.reason}: {record.message}"
        for pattern, state, system in _EVENTS if _any_event().match(text) else ():
            if re.match(pattern, text):
                return OwnerReport(refined(state, record.reason, record.message), record, system)
    return None


def reports_in(records: Iterable[Record]) -> list[OwnerReport]:
    """The reports, oldest first. Within a second, they keep the order that they were seen in."""
    return sorted(filter(None, map(report_of, records)), key=lambda report: report.time[:19])


def created_pod_of(record: Record) -> str | None:
    """The name of the pod that an owner has created. The Event of its deletion says so too."""
    match = _CREATED_POD.search(record.message) if isinstance(record, Event) else None
    return match[1] if match else None
