"""Finds the failed probe that kubelet killed a container for."""

from afterpod.history import reasons
from afterpod.history.evidence import (
    KUBELET_REPORT_SECONDS,
    SAME_MOMENT_SECONDS,
    SIGNAL_EXITS,
    Evidence,
)
from afterpod.records import Event, Exit, Probe
from afterpod.runtime import times


def announced_probe_kill(evidence: Evidence, exited: Exit) -> Event | None:
    """The failed probe before a Killing Event."""
    stop = evidence.stop
    for killing in evidence.events_during(exited, "Killing"):
        is_before_stop = not stop or bool(stop.time and killing.time < stop.time)
        if not is_before_stop and not evidence.ended_before_stop(exited):
            continue
        probes = [
            event
            for event in (killing, *evidence.events_during(exited, "Unhealthy"))
            if reasons.FAILED_PROBE.search(event.message)
            and (event.first_time or event.time) <= killing.time
        ]
        # A startup probe often fails for a while and then passes, so it must be recent.
        # So must any probe, where something else explains the kill.
        is_explained = (
            evidence.spec(exited.container).type == "sidecar"
            or reasons.PLANNED_RESTART.search(killing.message)
            or evidence.shutdown_during(exited)
            or (
                stop
                and stop.time
                and times.seconds_between(killing.time, stop.time) <= SAME_MOMENT_SECONDS
            )
        )
        fatal = [
            event
            for event in probes
            if not (is_explained or event.message.startswith("Startup"))
            or times.seconds_between(event.time, killing.time) <= SAME_MOMENT_SECONDS
        ]
        if fatal:
            return fatal[-1]
    return None


def inferred_probe_kill(evidence: Evidence, exited: Exit) -> Event | None:
    """The failure that reached a probe's threshold, where the exit came just as a kill's would.

    Kubelet drops a pod's Events after 25, and failing probes soon use those up:
    https://github.com/kubernetes/kubernetes/issues/67887
    """
    if not exited.finished or evidence.events_during(exited, "Killing"):
        return None
    spec, unhealthy = evidence.spec(exited.container), evidence.events_during(exited, "Unhealthy")
    for kind, probe in ("Liveness", spec.liveness_probe), ("Startup", spec.startup_probe):
        failures = [e for e in unhealthy if e.message.startswith(f"{kind} probe failed")]
        # Older archives do not have the probe, so Kubernetes' defaults stand in for it.
        if failures and _is_fatal(failures, probe or Probe(), exited, evidence.grace_seconds):
            return failures[-1]
    return None


def repeated_probe_kill(evidence: Evidence, exited: Exit) -> Event | None:
    """The probe that ended earlier runs, if this one ended as they did.

    Late in a crash loop kubelet drops the Unhealthy Events as well.
    """
    if exited.exit_code not in SIGNAL_EXITS or not (exited.started and exited.finished):
        return None
    spec = evidence.spec(exited.container)
    kills = [
        event
        for event in evidence.events_of("Killing", exited.container)
        if reasons.FAILED_PROBE.search(event.message) and event.time < exited.started
    ]
    if not kills:
        return None
    if not (before := evidence.exits.get((exited.container, exited.restart - 1))):
        is_habit = kills[-1].count > 1 and 2 * kills[-1].count > exited.restart
        return kills[-1] if is_habit else None
    if before.exit_code != exited.exit_code or not (before.started and before.finished):
        return None
    ran = times.seconds_between(exited.started, exited.finished)
    difference = abs(ran - times.seconds_between(before.started, before.finished))
    period = (spec.liveness_probe or spec.startup_probe or Probe()).period_seconds
    is_alike = before.reason == exited.reason and difference <= period + KUBELET_REPORT_SECONDS
    return kills[-1] if is_alike else None


def _is_fatal(failures: list[Event], probe: Probe, exited: Exit, pod_grace: int) -> bool:
    # Each different output of the probe is an Event with its own count.
    latest = {event.event_uid: event for event in sorted(failures, key=lambda e: e.count)}.values()
    count, last = sum(event.count for event in latest), failures[-1].time
    if count < probe.failure_threshold:
        return False
    grace = probe.grace_seconds or pod_grace
    delay = times.seconds_between(last, exited.finished or last)
    if delay > grace + probe.period_seconds + KUBELET_REPORT_SECONDS:
        return False
    if exited.exit_code == 143 or (
        exited.exit_code == 137 and delay >= grace - SAME_MOMENT_SECONDS
    ):
        return True
    # A program that handles SIGTERM can exit with anything. Failures in a row prove the kill.
    span = times.seconds_between(min(event.first_time or event.time for event in latest), last)
    return span < count * probe.period_seconds and exited.exit_code != 137
