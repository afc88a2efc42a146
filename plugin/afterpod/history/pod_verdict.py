"""Judges a pod from its records, for both the `end` record and `why`.

The cause is the first thing that made the pod fail. RULES are tried in order, and each claims only
what its evidence shows. A verdict holds facts only: `messages` turns it into a sentence.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from afterpod.causes import Cause, Subcause
from afterpod.history import reasons
from afterpod.history.evidence import Evidence, Stop
from afterpod.records import Container, Exit, Pod
from afterpod.runtime import times


class Verdict(NamedTuple):
    """How a pod, or one run of a container, ended. A rule sets only the facts that it has."""

    cause: Cause | None  # for a pod that has not ended: its current trouble, if any
    time: str  # when the cause took effect
    subcause: Subcause | None = None
    quote: str | None = None  # Kubernetes' own message
    spec: Container | None = None  # the container that it is about
    exit: Exit | None = None
    status: Pod | None = None  # the pod's status, where the verdict rests on that
    containers: tuple["Verdict", ...] = ()  # of each container that it rests on
    stop: Stop | None = None  # what ended it from outside
    had_started: bool = False  # whether any container had, by that stop
    earlier: "Verdict | None" = None  # a failure before the stop, or the state last seen
    later_stop: Stop | None = None  # came when the pod was already failing or stuck
    deleted_by: str | None = None  # the user, from the audit log
    stored_message: str | None = None  # where only the `end` record is left

    @property
    def container(self) -> str | None:
        return self.spec.name if self.spec else None

    @property
    def restart(self) -> int | None:
        return self.exit.restart if self.exit else None

    @property
    def is_about_sidecar(self) -> bool:
        return self.spec is not None and self.spec.type == "sidecar"


def judge_exit(evidence: Evidence, exited: Exit) -> Verdict:
    """Judges one run of one container."""
    spec = evidence.spec(exited.container)
    stop = None if evidence.ended_before_stop(exited) else evidence.stop

    def found(
        cause: Cause | None, subcause: Subcause | None = None, quote: str | None = None
    ) -> Verdict:
        time = exited.finished or exited.time
        return Verdict(cause, time, subcause, quote, spec, exited, stop=stop)

    if probe := evidence.probe_failure(exited):
        return found("probe-failed", quote=probe.message)
    if stop:
        return found(stop.cause, "stopped-with-pod")
    if exited.reason in reasons.START_FAILURES:
        return found("start-error", quote=exited.termination_message)
    if exited.reason in reasons.STATUS_LOST:
        return found("unknown", "status-lost")
    if exited.reason == "OOMKilled":
        if exited.exit_code == 0:
            return found("succeeded", "child-oom-ignored")
        return found("oom-killed", None if exited.exit_code == 137 else "child-oom")
    if spec.type == "sidecar" and _outlived_main_containers(evidence, exited):
        return found(None, "sidecar-shutdown")
    if hooks := evidence.events_during(exited, "FailedPostStartHook"):
        return found("start-error", "post-start-hook", hooks[-1].message)
    if exited.exit_code == 137:
        by_kubelet = evidence.events_during(exited, "Killing")
        return found("killed", "killed-by-kubelet" if by_kubelet else None)
    return found("succeeded" if exited.exit_code == 0 else "error")


def _main_exits(evidence: Evidence) -> list[Exit | None]:
    return [evidence.current_exit(c.name) for c in evidence.specs.values() if c.type == "main"]


def _outlived_main_containers(evidence: Evidence, sidecar: Exit) -> bool:
    return evidence.first.restart_policy != "Always" and all(
        exited and exited.time <= sidecar.time for exited in _main_exits(evidence)
    )


def _own_failure(evidence: Evidence, exited: Exit | None) -> Verdict | None:
    """The verdict on an exit, if it is a failure that the pod's stop does not explain."""
    if exited is None or evidence.spec(exited.container).type == "ephemeral":
        return None
    verdict = judge_exit(evidence, exited)
    if verdict.subcause == "stopped-with-pod" or verdict.cause in (None, "succeeded"):
        return None
    return None if verdict.cause == "unknown" and evidence.stop else verdict


def _failed_containers(evidence: Evidence) -> Iterator[Verdict]:
    # A Job counts restarts, so it can reach its backoff limit while the container runs again.
    job_gave_up = evidence.job_failure("BackoffLimitExceeded") is not None
    for name in evidence.specs:
        current = evidence.current_exit(name)
        verdict = _own_failure(evidence, current)
        has_succeeded = current and evidence.ended_before_stop(current) and not verdict
        if not verdict and job_gave_up and not has_succeeded:
            earlier = sorted(key for key in evidence.exits if key[0] == name)
            failures = (_own_failure(evidence, evidence.exits[key]) for key in reversed(earlier))
            verdict = next(filter(None, failures), None)
        if verdict:
            yield verdict


def _stuck_containers(evidence: Evidence) -> Iterator[Verdict]:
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
        pod, status, (cause, subcause) = waits[-1]
        quote = status.message or status.reason
        if cause == "image-pull":
            if any(event.time > pod.time for event in evidence.events_of("Pulled", now.name)):
                continue
            pulls = [e for e in evidence.events_of("Failed", now.name) if "pull image" in e.message]
            quote = pulls[-1].message if pulls else quote
        yield Verdict(cause, waits[0][0].time, subcause, quote, now)


def _not_admitted(evidence: Evidence) -> Verdict | None:
    for pod in evidence.pods:
        if pod.phase == "Failed" and reasons.is_rejection(pod) and not evidence.has_started():
            return Verdict("not-admitted", pod.time, quote=pod.status_message, status=pod)
    return None


def _succeeded(evidence: Evidence) -> Verdict | None:
    exits = _main_exits(evidence)
    verdicts = tuple(judge_exit(evidence, exited) for exited in exits if exited)
    if not verdicts or len(verdicts) < len(exits) or evidence.first.restart_policy == "Always":
        return None
    if any(verdict.cause != "succeeded" for verdict in verdicts):
        return None
    return Verdict("succeeded", max(verdict.time for verdict in verdicts), containers=verdicts)


def _failing_or_stuck(evidence: Evidence) -> Verdict | None:
    failed = list(_failed_containers(evidence))
    names = {verdict.container for verdict in failed}
    found = failed + [v for v in _stuck_containers(evidence) if v.container not in names]
    # A failed sidecar is restarted, so any other container's failure explains more.
    found.sort(key=lambda verdict: (verdict.is_about_sidecar, verdict.time))
    return found[0]._replace(containers=tuple(found)) if found else None


def _unschedulable(evidence: Evidence) -> Verdict | None:
    pod = evidence.until_stop[-1]
    events = evidence.events_of("FailedScheduling")
    if pod.node or not (events or pod.unscheduled == "Unschedulable"):
        return None
    quote = pod.unscheduled_message or (events[-1].message if events else None)
    return Verdict("unschedulable", evidence.first.created or pod.time, quote=quote)


def _stuck_by_events(evidence: Evidence) -> Verdict | None:
    stop_time = evidence.stop.time if evidence.stop else None
    verdict = None
    for event in evidence.events:
        meaning = reasons.meaning_of(event, reasons.STUCK_EVENTS)
        # Stopping a pod makes its mounts and pulls fail, so later failures do not count.
        is_before_stop = event.time <= (stop_time or event.time)
        if meaning and is_before_stop and not evidence.has_started(event.container):
            if event.time == stop_time and "context canceled" in event.message:
                continue
            spec = evidence.spec(event.container) if event.container else None
            since = event.first_time or event.time
            verdict = Verdict(meaning.cause, since, meaning.subcause, event.message, spec)
        elif verdict and event.reason in reasons.PROGRESS_EVENTS:
            is_pulled = event.reason == "Pulled" and verdict.cause == "image-pull"
            if verdict.container is None or (is_pulled and verdict.container == event.container):
                verdict = None
    return verdict


def _stopped(evidence: Evidence) -> Verdict | None:
    if not (stop := evidence.stop):
        return None

    def is_relevant(verdict: Verdict, exited: Exit) -> bool:
        """Whether the stop ended it, or it is a main container that had finished."""
        if verdict.stop:
            return exited.exit_code is not None
        return exited.exit_code == 0 and any(exited is main for main in _main_exits(evidence))

    exits = evidence.exits.values()
    failures = (_own_failure(evidence, exited) for exited in reversed(exits))
    return Verdict(
        stop.cause,
        stop.time or evidence.pods[stop.position].time,
        stop.subcause,
        stop.quote,
        containers=tuple(v for e in exits if is_relevant(v := judge_exit(evidence, e), e)),
        stop=stop,
        had_started=evidence.has_started(),
        earlier=next(filter(None, failures), None),
    )


def _by_phase(evidence: Evidence) -> Verdict:
    pod = evidence.last
    if pod.phase == "Succeeded":
        return Verdict("succeeded", pod.time, "phase-only")
    if pod.phase == "Failed":
        return Verdict("unknown", pod.time, quote=pod.status_message or pod.reason)
    return Verdict(None, pod.time, status=pod)


RULES: tuple[Callable[[Evidence], Verdict | None], ...] = (
    _not_admitted,
    _succeeded,
    _failing_or_stuck,
    _unschedulable,
    _stuck_by_events,
    _stopped,
)


def judge(evidence: Evidence) -> Verdict:
    """Judges a pod by the first rule that applies."""
    verdict = next(filter(None, (rule(evidence) for rule in RULES)), None) or _by_phase(evidence)
    stop, last = evidence.stop, evidence.last
    if last.vanished and not _is_final(evidence, verdict):
        return Verdict("unknown", last.time, "vanished", status=last, earlier=verdict)
    was_cut_short = stop and not any(map(reasons.is_over, evidence.pods[: stop.position]))
    if stop and was_cut_short and verdict.cause not in (stop.cause, "succeeded", "not-admitted"):
        stopped = stop.time or evidence.pods[stop.position].time
        age = times.seconds_between(evidence.first.created or verdict.time, stopped)
        return verdict._replace(later_stop=stop._replace(pod_age_seconds=age))
    return verdict


def _is_final(evidence: Evidence, verdict: Verdict) -> bool:
    """Whether the verdict holds whatever happened while afterpod was not watching."""
    if evidence.stop or verdict.cause == "succeeded" or evidence.last.phase == "Failed":
        return True
    never_restarts = evidence.first.restart_policy == "Never" and not verdict.is_about_sidecar
    return verdict.exit is not None and never_restarts
