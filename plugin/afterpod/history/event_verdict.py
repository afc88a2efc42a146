"""Judges a pod that is known only from its Events, as in a saved `kubectl get events`."""

from collections.abc import Iterable
from typing import NamedTuple

from afterpod.history import reasons
from afterpod.history.evidence import Evidence, Stop, whole_second
from afterpod.history.exit_verdict import Verdict
from afterpod.history.node_events import NOTICE_SECONDS
from afterpod.history.pod_verdict import judge
from afterpod.history.stops import evidence_of
from afterpod.records import Container, Event, Pod, Record
from afterpod.runtime import times


class EventVerdict(NamedTuple):
    verdict: Verdict
    ended: str | None  # None if no Event shows the pod's end


def node_of(record: Record) -> str | None:
    """The node of a record's pod. The scheduler's Event names it only in its message."""
    is_binding = isinstance(record, Event) and record.reason == "Scheduled"
    match = reasons.ASSIGNED_NODE.search(record.message) if is_binding else None
    return record.node or (match[1] if match else None)


def _ending(events: list[Event]) -> Event | None:
    """The first Event that shows the pod being ended."""
    for at, event in enumerate(events):
        later = events[at + 1 :]
        if reasons.REFUSALS.fullmatch(event.reason or ""):
            return event
        if reasons.meaning_of(event, reasons.STOP_EVENTS) and not any(
            reasons.CALLED_OFF.match(f"{each.reason}: {each.message}") for each in later
        ):
            return event
    return None


def _state(events: list[Event], ending: Event | None) -> Pod:
    """The status that the Events imply, so that the usual rules can judge it."""
    last = events[-1]
    started = {event.container for event in events if event.reason == "Started"}
    names = dict.fromkeys(event.container for event in events if event.container)
    state = Pod(
        time=whole_second((ending.first_time or ending.time) if ending else last.time),
        namespace=last.namespace,
        pod=last.pod,
        node=next(filter(None, map(node_of, events)), None),
        message="",
        phase="Unknown",
        created=whole_second(min(event.first_time or event.time for event in events)),
        containers=[Container(name=name, id=name if name in started else None) for name in names],
    )
    if ending and reasons.REFUSALS.fullmatch(ending.reason or ""):
        state.phase, state.reason, state.status_message = "Failed", ending.reason, ending.message
    elif ending:
        state.deleting, state.deletion_time = True, whole_second(ending.time)
    return state


def _failing_container(events: list[Event]) -> Verdict | None:
    """The latest failure of a container that had started, which only kubelet's reaction shows."""
    found: Verdict | None = None
    for event in events:
        meaning = reasons.meaning_of(event, reasons.FAILED_RUN_EVENTS)
        if not (meaning and event.container):
            continue
        is_explained = found and found.container == event.container
        if not (is_explained and meaning.subcause == "crash-loop"):
            quote = None if meaning.subcause == "crash-loop" else event.message
            spec = Container(name=event.container)
            found = Verdict(meaning.cause, event.time, meaning.subcause, quote, spec)
    return found


def _ended_from_outside(events: list[Event], evidence: Evidence) -> EventVerdict | None:
    """An ending that only the Events of the pod's node or owner explain."""
    started = max((e.time for e in events if e.reason == "Started"), default=evidence.created)
    since_start = [event for event in events if event.time >= started]
    stopping = next((e for e in since_start if reasons.is_plain_killing(e)), None)
    if stopping:
        notice = evidence.node.notice(stopping.time, started, NOTICE_SECONDS)
        state = _state(events, stopping)
        if notice and notice[1].cause == "node-lost":
            stop = Stop(*notice[1], state.time, 0, False, notice[0].message, node=state.node)
            return EventVerdict(
                Verdict(stop.cause, state.time, stop.subcause, stop=stop), state.time
            )
    # A node that is only not ready can come back with the pod still running.
    elif unready := [event for event in since_start if event.reason == "NodeNotReady"]:
        stopping = evidence.node.removal(started, times.shifted(unready[-1].time, NOTICE_SECONDS))
    if not stopping:
        return None
    context = [*evidence.jobs, *evidence.owner_events, *evidence.node.events]
    verdict = judge(evidence_of([_state(events, stopping), *events, *context]))
    # Kubelet also stops the sidecars of a pod that has finished.
    is_explained = verdict.stop and verdict.cause != "deleted"
    return EventVerdict(verdict, stopping.time) if is_explained else None


def judge_events(records: Iterable[Record]) -> EventVerdict | None:
    """Returns None if the Events show no failure.

    `records` are the pod's own, and those of its node and its owners.
    """
    records = list(records)
    events = [r for r in records if isinstance(r, Event) and r.object.kind == "Pod"]
    if not events:
        return None
    events.sort(key=lambda event: event.time[:19])
    ending = _ending(events)
    state = _state(events, ending)
    evidence = evidence_of([state, *records])
    if not ending and (found := _ended_from_outside(events, evidence)):
        return found._replace(verdict=found.verdict._replace(is_from_events=True))
    verdict: Verdict | None = judge(evidence)
    if not (verdict and verdict.cause):
        verdict = _failing_container(events)
    if verdict is None:
        return None
    return EventVerdict(verdict._replace(is_from_events=True), ending.time if ending else None)
