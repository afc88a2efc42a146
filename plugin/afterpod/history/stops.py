"""Finds the action from outside that ended a pod, and who or what was behind it."""

from collections.abc import Iterable

from afterpod.causes import Cause, Subcause
from afterpod.history import node_events, reasons
from afterpod.history.evidence import (
    KUBELET_REPORT_SECONDS,
    SAME_MOMENT_SECONDS,
    Evidence,
    Stop,
    whole_second,
)
from afterpod.history.results import TaskResult
from afterpod.history.systems.definitions import Meaning
from afterpod.records import Event, Job, OwnerState, Pod, Record
from afterpod.runtime import times

# An Event this much older than a deletion is not about that deletion.
STOP_EVENT_SECONDS = 120
# Kubeflow deletes all the pods before it reports a limit, which takes a while for a large job.
LATE_REPORT_SECONDS = 60

# What an owner's report makes of a deletion, and how many seconds later it may come.
_OWNER_STOPS: dict[OwnerState, tuple[Meaning, int]] = {
    "timed-out": (Meaning("deadline", "owner-deadline"), LATE_REPORT_SECONDS),
    "gave-up": (Meaning("deleted", "owner-backoff"), LATE_REPORT_SECONDS),
    "suspended": (Meaning("deleted", "owner-suspended"), KUBELET_REPORT_SECONDS),
    "restarting": (Meaning("deleted", "owner-restarted"), KUBELET_REPORT_SECONDS),
    "aborted": (Meaning("deleted", "owner-aborted"), KUBELET_REPORT_SECONDS),
    "succeeded": (Meaning("deleted", "owner-succeeded"), SAME_MOMENT_SECONDS),
    "failed": (Meaning("deleted", "around-job-failure"), SAME_MOMENT_SECONDS),
    "crashed": (Meaning("deleted", "around-job-failure"), SAME_MOMENT_SECONDS),
}


def _stop(
    meaning: Meaning, quote: str | None, time: str | None, position: int, is_deletion: bool
) -> Stop:
    return Stop(*reasons.refined(meaning, quote), time, position, is_deletion, quote)


def _first_time(events: list[Event]) -> str | None:
    return min((whole_second(event.first_time or event.time) for event in events), default=None)


def evidence_of(records: Iterable[Record], result: TaskResult | None = None) -> Evidence:
    """Arranges a pod's records, and what its log says, for `pod_verdict.judge`."""
    evidence = Evidence(records, result)
    evidence.stop = _find_stop(evidence)
    return evidence


def _find_stop(evidence: Evidence) -> Stop | None:
    first = reasons.first_stopped(evidence.pods)
    for position, pod in enumerate(evidence.pods):
        if position == first:
            stop = _stop_shown_by(evidence, pod, position)
            return _explained_by_node(evidence, stop._replace(node=pod.node), pod)
        if reasons.is_over(pod) and (evicted := _eviction_without_status(evidence, position)):
            return evicted
    return None


def _eviction_without_status(evidence: Evidence, position: int) -> Stop | None:
    """Finds an eviction by its Event: the status of a pod that exits with 0 shows none."""
    meaning = reasons.STATUS_REASONS["Evicted"]
    for event in evidence.events_of("Evicted"):
        when = whole_second(event.first_time or event.time)
        is_kubelets = reasons.meaning_of(event, reasons.STOP_EVENTS) == meaning
        if is_kubelets and any(when <= (e.finished or "") for e in evidence.exits.values()):
            return _stop(meaning, event.message, when, position, False)
    return None


def _stop_shown_by(evidence: Evidence, pod: Pod, position: int) -> Stop:
    """Explains a stop by the status, the condition, the owner or an Event, in that order."""
    announced = [
        (event, meaning)
        for event in evidence.events
        if (meaning := reasons.meaning_of(event, reasons.STOP_EVENTS))
    ]
    meaning = reasons.STATUS_REASONS.get(pod.reason or "")
    if meaning and not (meaning == node_events.SHUTDOWN and _runs_again(evidence, pod)):
        when = _first_time([event for event, other in announced if other.cause == meaning.cause])
        return _stop(meaning, pod.status_message, when, position, False)
    if reasons.is_rejection(pod):
        when = _first_time(evidence.events_of(pod.reason or "")) or pod.time
        return Stop("not-admitted", "not-readmitted", when, position, False, pod.status_message)
    requested = pod.deletion_time or pod.time
    if meaning := reasons.disruption_of(pod):
        quote = next((e.message for e, other in announced if other.cause == meaning.cause), None)
        if meaning == reasons.EVICTION_API:  # only its caller's Event says who that was
            for event, caller in announced:
                if caller.subcause in reasons.EVICTION_CALLERS:
                    quote, meaning = event.message, caller
        when = min(requested, pod.disruption_time or requested) if pod.deleting else None
        return _stop(meaning, quote or pod.disruption_message, when, position, pod.deleting)
    if evidence.job_failure("DeadlineExceeded"):
        return Stop("deadline", "job-deadline", requested, position, True)
    for event, meaning in announced:
        age = times.seconds_between(event.time, requested)
        if -SAME_MOMENT_SECONDS <= age <= STOP_EVENT_SECONDS:
            when = min(requested, whole_second(event.time))
            return _stop(meaning, event.message, when, position, True)
    return (
        _stop_by_queue(evidence, requested, position)
        or _stop_by_owner(evidence, requested, position)
        or _deletion(evidence, requested, position)
    )


def _runs_again(evidence: Evidence, pod: Pod) -> bool:
    """A pod that outlived its node's shutdown keeps the reason that the shutdown gave it."""
    is_running = all(c.state == "running" for c in pod.containers if c.type == "main")
    return is_running and not reasons.is_over(pod) and bool(evidence.exits)


def _stop_by_queue(evidence: Evidence, requested: str, position: int) -> Stop | None:
    """A queue evicts a job by suspending it, and does not report that on the pods."""
    for report in reversed(evidence.reports):
        age = times.seconds_between(report.time, requested)
        is_near = -KUBELET_REPORT_SECONDS <= age <= STOP_EVENT_SECONDS
        if is_near and (meaning := report.system.queue_stops.get(report.state)):
            return _stop(meaning, report.record.message, requested, position, True)
    return None


def _stop_by_owner(evidence: Evidence, requested: str, position: int) -> Stop | None:
    """Explains a deletion by what the pod's owner reported during its life, an ending first."""
    reports = evidence.reports[::-1]
    for report in sorted(reports, key=lambda report: not report.is_final):
        if report.state not in _OWNER_STOPS or report.time <= evidence.created:
            continue
        if report.is_of_batch_job and report.state != "suspended":
            continue  # `_deletion` has the rest
        (cause, subcause), delay = _OWNER_STOPS[report.state]
        record, age = report.record, times.seconds_between(report.time, requested)
        if age < -delay or (age > STOP_EVENT_SECONDS and not report.is_final):
            continue
        if report.system.has_groups:
            if evidence.first.pod not in record.message.split():
                continue
            subcause = "group-recreated"
        if subcause == "around-job-failure" and age > 0:
            subcause = "after-job-failure"
        reason = record.reason or (record.condition if isinstance(record, Job) else None)
        is_cleanup = cause == "deleted" and report.state != "suspended"
        return Stop(
            cause, subcause, requested, position, True, None, reason if is_cleanup else None
        )
    return None


def _deletion(evidence: Evidence, requested: str, position: int) -> Stop:
    stop = Stop("deleted", None, requested, position, True)
    if not (failure := evidence.job_failure()):
        running = (c.name for c in evidence.pods[position].containers if c.state == "running")
        is_busy = any(evidence.spec(name).type == "main" for name in running)
        return stop._replace(subcause=evidence.system.deletion) if is_busy else stop
    # Within a second or two, either could have caused the other.
    order: Subcause = "after-job-failure" if failure.time < requested else "around-job-failure"
    return stop._replace(subcause=order, job_reason=failure.reason)


def _explained_by_node(evidence: Evidence, stop: Stop, pod: Pod) -> Stop:
    """Replaces a stop by what happened to the pod's node, where that was the reason for it."""
    node, since, time = evidence.node, evidence.created, stop.time or pod.time
    if stop.cause == "not-admitted":
        return stop._replace(node_state="rebooted") if node.reboot(since, time) else stop
    is_eviction = stop.subcause in reasons.DRAINS
    if not (is_eviction or stop.cause in ("deleted", "node-lost") or stop.subcause == "node-taint"):
        return stop
    down = evidence.node_down_since(time)
    removal = None if evidence.kubelet_acted(time, time) else node.removal(since, time)
    is_lost = bool(down or removal) or stop.cause == "node-lost"
    lost = stop._replace(cause="node-lost", time=down or stop.time, job_reason=None)
    # Anyone can delete a pod, so only a fresh notice explains a plain deletion.
    seconds = STOP_EVENT_SECONDS
    if is_eviction or is_lost:
        seconds = node_events.NOTICE_SECONDS if is_lost else node_events.DRAIN_SECONDS
    event, meaning = node.notice(down or time, since, seconds) or (None, None)
    if event and meaning and not (stop.cause == "deleted" and stop.subcause and not is_lost):
        if meaning.cause == "node-lost" and meaning != node_events.SHUTDOWN:
            cause: Cause = "evicted" if is_eviction and not is_lost else "node-lost"
            return lost._replace(cause=cause, subcause=meaning.subcause, quote=event.message)
        if meaning == node_events.SHUTDOWN and is_lost and stop.subcause != meaning.subcause:
            return lost._replace(subcause=meaning.subcause, quote=event.message)
        if meaning.cause == "evicted" and not is_lost and _adds_to(stop, meaning):
            return stop._replace(cause="evicted", subcause=meaning.subcause, quote=event.message)
    if removal and stop.subcause != "node-shutdown":
        return lost._replace(subcause="node-deleted", quote=removal.message)
    if stop.cause == "node-lost":
        return lost
    if down:
        return lost._replace(subcause="node-down", quote=stop.quote)
    was_not_ready = stop.cause == "evicted" and bool(evidence.events_of("NodeNotReady"))
    return stop._replace(node_state="not-ready") if was_not_ready else stop


def _adds_to(stop: Stop, notice: Meaning) -> bool:
    """Whether a node's notice of a drain says more than the pod's own records."""
    if stop.cause == "deleted":
        return notice.subcause in ("karpenter", "scale-down")
    # Karpenter gives its reason on the node, and only lately on the pod as well.
    is_vague = stop.subcause in ("eviction-api", "drain")
    return is_vague or stop.subcause == notice.subcause == "karpenter"
