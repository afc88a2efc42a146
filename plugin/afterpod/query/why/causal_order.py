"""Orders a timeline so that nothing comes before what caused it.

Most times are in whole seconds and come from several clocks, and a saved list has its objects in
any order. So each pod's steps are put in the order in which Kubernetes takes them.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from afterpod.history import reasons
from afterpod.history.node_events import NOTICES
from afterpod.records import Event, Exit, Job, Pod, Record
from afterpod.runs.pods import ArchivedPod


class Step(NamedTuple):
    time: str
    order: int  # of its record in the archive
    reason: str
    record: Record
    pod: ArchivedPod | None
    container: str | None


class _Stage(IntEnum):
    CREATED = auto()
    QUEUED = auto()
    SCHEDULED = auto()
    PREPARING = auto()
    STARTING = auto()
    EXITED = auto()
    DISRUPTED = auto()
    DELETING = auto()
    KILLING = auto()
    KILLED = auto()
    OVER = auto()
    CLEANED_UP = auto()
    GONE = auto()


_STAGES = {
    "Pending": _Stage.CREATED,
    **dict.fromkeys(("SchedulingGated", "Unschedulable", "FailedScheduling"), _Stage.QUEUED),
    "Scheduled": _Stage.SCHEDULED,
    **dict.fromkeys(
        ("SuccessfulAttachVolume", "FailedAttachVolume", "FailedMount", "NetworkNotReady",
         "FailedCreatePodSandBox", "AddedInterface"),
        _Stage.PREPARING,
    ),
    "Unhealthy": _Stage.EXITED,
    "Disruption": _Stage.DISRUPTED,
    "Killing": _Stage.KILLING,
    "Gone": _Stage.GONE,
}  # fmt: skip
# What kubelet does for one container after another. The last is an init container's.
_STARTING = ("Pulling", "Pulled", "Created", "Started", "FailedPostStartHook", "Exited")
# What a Job reports because its pods have ended.
_JOB_RESULTS = ("Complete", "Completed", "SuccessCriteriaMet", "BackoffLimitExceeded")
# What an owner reports as the reason to delete its pods.
_DELETION_REASONS = ("DeadlineExceeded", "Stopped", "Suspended", "Preempted")

_Rank = tuple[int, ...]
_Position = tuple[str, float, _Rank]  # the second, the order within it, and the rank on a tie


def _rank(step: Step, pod: ArchivedPod) -> _Rank | None:
    record = step.record
    if isinstance(record, Exit) and pod.states:
        if (evidence := pod.evidence) and (
            evidence.events_during(record, "Killing") or not evidence.ended_before_stop(record)
        ):
            return (_Stage.KILLED,)
        if not any((c.name, c.type) == (step.container, "init") for c in pod.containers):
            return (_Stage.EXITED,)
    if step.reason in _STARTING:
        names = [container.name for container in pod.containers]
        place = names.index(step.container) if step.container in names else 0
        return _Stage.STARTING, place, _STARTING.index(step.reason)
    if isinstance(record, Pod) and step.reason in ("Succeeded", "Failed"):
        return (_Stage.OVER,)
    if isinstance(record, Pod) and step.reason == "Deleting":
        was_over = any(reasons.is_over(state) and not state.deleting for state in pod.states)
        return (_Stage.CLEANED_UP if was_over else _Stage.DELETING,)
    if isinstance(record, Event) and reasons.meaning_of(record, reasons.STOP_EVENTS):
        return (_Stage.DISRUPTED,)
    return (_STAGES[step.reason],) if step.reason in _STAGES else None


def _order_pod(
    pod: ArchivedPod, numbers: list[int], steps: Sequence[Step], positions: list[_Position]
) -> None:
    """Moves each of a pod's steps ahead of those of its second that must follow it."""
    ranks: dict[int, _Rank] = {}
    seen = set()
    for number in sorted(numbers, key=positions.__getitem__):
        step = steps[number]
        key = step.reason, step.container
        # A step that comes again belongs to a later run of its container.
        if (key not in seen or step.reason == "Exited") and (rank := _rank(step, pod)):
            ranks[number] = rank
        seen.add(key)
    earliest: dict[str, _Position] = {}  # by second, of the steps of a later rank
    for number in sorted(ranks, key=lambda each: (ranks[each], positions[each]), reverse=True):
        own, rank = positions[number], ranks[number]
        # These come first even where the node's clock is behind the control plane's.
        is_first = rank[0] in (_Stage.CREATED, _Stage.SCHEDULED)
        bound = min(earliest.values(), default=own) if is_first else earliest.get(own[0], own)
        second, order, _ = min(own, bound)
        earliest[second] = positions[number] = second, order, rank


def _position_of_other(
    step: Step, position: _Position, last_ends: dict[str, float], first_deletions: dict[str, float]
) -> _Position:
    """Where a step of a node or an owner belongs among the pods' steps of its second."""
    second, order, _ = position
    record = step.record
    if isinstance(record, Job) and record.condition == "Created":
        return second, -1, (1, step.order)
    if isinstance(record, Event) and record.object.kind == "Node":
        is_notice = record.reason == "Rebooted" or reasons.meaning_of(record, NOTICES)
        return (second, -1, (0, step.order)) if is_notice else position
    reason = record.reason if isinstance(record, Job | Event) else None
    is_result = step.reason in _JOB_RESULTS or reason in _JOB_RESULTS
    if is_result and order < last_ends.get(second, -1):
        return second, last_ends[second] + 0.25, (step.order,)
    is_cause = step.reason in _DELETION_REASONS or reason in _DELETION_REASONS
    if is_cause and order > first_deletions.get(second, order):
        return second, first_deletions[second] - 0.25, (step.order,)
    return position


def causal_positions(steps: Sequence[Step]) -> list[_Position]:
    """A sort key for each step. Steps that do not depend on each other keep the order seen."""
    positions: list[_Position] = [(step.time[:19], step.order, ()) for step in steps]
    by_pod: dict[ArchivedPod | None, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        by_pod[step.pod].append(number)
    last_ends: dict[str, float] = {}  # by second, of the pods that ended by themselves
    first_deletions: dict[str, float] = {}
    for pod, numbers in by_pod.items():
        if pod is None:
            continue
        _order_pod(pod, numbers, steps, positions)
        for second, order, rank in (positions[number] for number in numbers):
            if rank == (_Stage.OVER,) and not pod.verdict.stop:
                last_ends[second] = max(order, last_ends.get(second, order))
            elif rank == (_Stage.DELETING,):
                first_deletions[second] = min(order, first_deletions.get(second, order))
    for number in by_pod.get(None, ()):
        positions[number] = _position_of_other(
            steps[number], positions[number], last_ends, first_deletions
        )
    return positions
