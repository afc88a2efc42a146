"""Judges a pod that is known only from its Events, as in a saved `kubectl get events`."""

from collections.abc import Iterable
from typing import NamedTuple

from afterpod.history import reasons
from afterpod.history.evidence import Evidence
from afterpod.history.pod_verdict import Verdict, judge
from afterpod.history.stops import whole_second
from afterpod.records import Container, Event, Pod, Record


class EventVerdict(NamedTuple):
    verdict: Verdict
    ended: str | None  # None if no Event shows the pod's end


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
    placed = (reasons.ASSIGNED_NODE.search(e.message) for e in events if e.reason == "Scheduled")
    nodes = [*(event.node for event in events), *(match[1] for match in placed if match)]
    state = Pod(
        time=whole_second((ending.first_time or ending.time) if ending else last.time),
        namespace=last.namespace,
        pod=last.pod,
        node=next(filter(None, nodes), None),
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
    verdict: Verdict | None = judge(Evidence([state, *records]))
    if not (verdict and verdict.cause):
        verdict = _failing_container(events)
    if verdict is None:
        return None
    return EventVerdict(verdict._replace(is_from_events=True), ending.time if ending else None)
