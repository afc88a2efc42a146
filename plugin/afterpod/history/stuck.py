"""Finds what keeps a pod's containers from starting, in its statuses and its Events."""

from collections.abc import Iterator

from afterpod.history import reasons
from afterpod.history.evidence import Evidence
from afterpod.history.exit_verdict import Verdict
from afterpod.history.systems.definitions import Meaning
from afterpod.records import Container, Event


def obstacle(meaning: Meaning, since: str, quote: str | None, spec: Container | None) -> Verdict:
    cause, subcause = reasons.refined(meaning, quote)
    return Verdict(cause, since, subcause, quote, spec)


def waiting_containers(evidence: Evidence) -> Iterator[Verdict]:
    pods = evidence.until_stop
    for now in pods[-1].containers:
        # The reason goes back to ContainerCreating between tries, and at deletion.
        waits = [
            (pod, then, reasons.WAITING_REASONS[then.reason])
            for pod in pods
            for then in pod.containers
            if (then.name, then.id) == (now.name, now.id) and then.reason in reasons.WAITING_REASONS
        ]
        if not waits or now.state == "running" or now.type == "ephemeral":
            continue
        pod, status, meaning = waits[-1]
        quote = status.message or status.reason
        if meaning.cause == "image-pull":
            if any(event.time > pod.time for event in evidence.events_of("Pulled", now.name)):
                continue
            pulls = [e for e in evidence.events_of("Failed", now.name) if "pull image" in e.message]
            quote = pulls[-1].message if pulls else quote
        yield obstacle(meaning, waits[0][0].time, quote, now)


def obstacle_in_events(evidence: Evidence) -> Verdict | None:
    """The latest obstacle that kubelet did not get past, where the status shows none."""
    stop_time = evidence.stop.time if evidence.stop else None
    found: Verdict | None = None
    for event in evidence.events:
        meaning = reasons.meaning_of(event, reasons.STUCK_EVENTS)
        # Stopping a pod makes its mounts and pulls fail, so later failures do not count.
        is_before_stop = event.time <= (stop_time or event.time)
        if meaning and is_before_stop and not evidence.has_started(event.container):
            is_cancelled = event.time == stop_time and "context canceled" in event.message
            if not is_cancelled and not (found and _follows_from(found, event)):
                spec = evidence.spec(event.container) if event.container else None
                found = obstacle(meaning, event.first_time or event.time, event.message, spec)
        elif found and _is_overcome(found, event):
            found = None
    return found


def _follows_from(found: Verdict, event: Event) -> bool:
    """Whether the Event is only a symptom of an obstacle that is known better."""
    if found.subcause == "volume-in-use":
        volume = reasons.VOLUME_NAME.search(event.message)
        if event.reason == "FailedMount" and volume and volume[0] in (found.quote or ""):
            return True
    is_symptom = reasons.SYMPTOM.search
    return bool(is_symptom(event.message)) and not is_symptom(found.quote or "")


def _is_overcome(found: Verdict, event: Event) -> bool:
    if event.reason == "SuccessfulAttachVolume":
        volume = reasons.VOLUME_NAME.search(event.message)
        is_attach_failure = "attach" in (found.quote or "").lower()
        return bool(is_attach_failure and volume and volume[0] in (found.quote or ""))
    if event.reason not in reasons.PROGRESS_EVENTS:
        return False
    if found.container is None:
        return True
    is_pulled = event.reason == "Pulled" and found.cause == "image-pull"
    return is_pulled and found.container == event.container
