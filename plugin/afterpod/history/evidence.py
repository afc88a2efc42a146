"""One pod's records, arranged to answer the questions that `pod_verdict` asks."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from afterpod.causes import Cause, Subcause
from afterpod.history import reasons
from afterpod.records import Container, Event, Exit, Job, Pod, Record
from afterpod.runtime import times

# Two components' timestamps for one moment, in whole seconds, can be this far apart.
SAME_MOMENT_SECONDS = 2
# An Event this much older than a deletion is not about that deletion.
STOP_EVENT_SECONDS = 120
# From the exit of a deleted pod's last container to kubelet's final delete.
KUBELET_REPORT_SECONDS = 5


class Stop(NamedTuple):
    """An action from outside that ends a pod: a deletion, eviction, preemption or deadline."""

    cause: Cause
    subcause: Subcause | None  # who did it, and why
    time: str | None  # in whole seconds; None where kubelet acted and no Event says when
    position: int  # of the first pod record that shows it
    is_deletion: bool
    quote: str | None = None  # Kubernetes' own message
    job_reason: str | None = None  # why the pod's Job failed
    node_not_ready: bool = False
    pod_age_seconds: float = 0  # set in `Verdict.later_stop`


def _stop(
    meaning: reasons.Meaning, quote: str | None, time: str | None, position: int, is_deletion: bool
) -> Stop:
    return Stop(*reasons.refined(meaning, quote), time, position, is_deletion, quote)


def _second(time: str) -> str:
    return time[:19] + ".000000000Z"


class Evidence:
    def __init__(self, records: Iterable[Record]) -> None:
        """`records` in the order seen: the pod's own, at least one `pod`, and its Job's."""
        self.pods: list[Pod] = []
        self.exits: dict[tuple[str, int], Exit] = {}
        self.events: list[Event] = []
        self.jobs: list[Job] = []
        for record in records:
            match record:
                case Pod():
                    self.pods.append(record)
                case Exit():
                    self.exits.setdefault((record.container, record.restart), record)
                case Event() if record.object.kind == "Pod":
                    self.events.append(record)
                case Job() if record.status is None:
                    self.jobs.append(record)
        self.events.sort(key=lambda event: _second(event.time))
        self.first = next((pod for pod in self.pods if pod.created), self.pods[0])
        self.last = self.pods[-1]
        self.specs = {spec.name: spec for pod in (self.last, self.first) for spec in pod.containers}

    def spec(self, name: str) -> Container:
        return self.specs.get(name) or Container(name=name)

    def events_of(self, reason: str, container: str | None = None) -> list[Event]:
        return [
            event
            for event in self.events
            if event.reason == reason and container in (None, event.container or container)
        ]

    def events_during(self, exited: Exit, reason: str) -> list[Event]:
        """The container's Events from the run that this exit ended."""
        end = times.shifted(exited.finished or exited.time, 1)
        previous = self.exits.get((exited.container, exited.restart - 1))
        start = max(exited.started or "", previous.time if previous else "")
        return [e for e in self.events_of(reason, exited.container) if start <= e.time < end]

    def job_failure(self, reason: str | None = None) -> Job | None:
        """The Job's failure, if it came in time to be why the pod was deleted."""
        requested = next((p.deletion_time or p.time for p in self.pods if p.deleting), None)
        if requested is None:
            return None
        latest = times.shifted(requested, SAME_MOMENT_SECONDS)
        failures = (job for job in self.jobs if job.condition in ("FailureTarget", "Failed"))
        return next((j for j in failures if reason in (None, j.reason) and j.time <= latest), None)

    @cached_property
    def stop(self) -> Stop | None:
        for position, pod in enumerate(self.pods):
            if reasons.is_stopped(pod):
                return self._stop_shown_by(pod, position)
            if reasons.is_over(pod) and (stop := self._eviction_without_status(position)):
                return stop
        return None

    def _eviction_without_status(self, position: int) -> Stop | None:
        """Finds an eviction by its Event: the status of a pod that exits with 0 shows none."""
        for event in self.events_of("Evicted"):
            when = _second(event.first_time or event.time)
            if any(when <= (exited.finished or "") for exited in self.exits.values()):
                meaning = reasons.STATUS_REASONS["Evicted"]
                return _stop(meaning, event.message, when, position, False)
        return None

    def _stop_shown_by(self, pod: Pod, position: int) -> Stop:
        """Explains a stop by the status, the condition, the Job or an Event, in that order."""
        announced = [
            (event, meaning)
            for event in self.events
            if (meaning := reasons.meaning_of(event, reasons.STOP_EVENTS))
        ]
        if meaning := reasons.STATUS_REASONS.get(pod.reason or ""):
            alike = [event for event, other in announced if other.cause == meaning.cause]
            when = min((_second(event.first_time or event.time) for event in alike), default=None)
            return _stop(meaning, pod.status_message, when, position, False)
        requested = pod.deletion_time or pod.time
        if meaning := reasons.disruption_of(pod):
            cause = reasons.DISRUPTIONS[pod.disruption or ""].cause
            quote = next((e.message for e, other in announced if other.cause == cause), None)
            when = min(requested, pod.disruption_time or requested) if pod.deleting else None
            stop = _stop(meaning, quote or pod.disruption_message, when, position, pod.deleting)
            not_ready = meaning.cause == "evicted" and bool(self.events_of("NodeNotReady"))
            return stop._replace(node_not_ready=not_ready)
        if self.job_failure("DeadlineExceeded"):
            return Stop("deadline", "job-deadline", requested, position, True)
        for event, meaning in announced:
            age = times.seconds_between(event.time, requested)
            if -SAME_MOMENT_SECONDS <= age <= STOP_EVENT_SECONDS:
                when = min(requested, _second(event.time))
                return _stop(meaning, event.message, when, position, True)
        stop = Stop("deleted", None, requested, position, True)
        if not (failure := self.job_failure()):
            return stop
        # Within a second or two, either could have caused the other.
        order: Subcause = "after-job-failure" if failure.time < requested else "around-job-failure"
        return stop._replace(subcause=order, job_reason=failure.reason)

    @property
    def until_stop(self) -> list[Pod]:
        """The pod's states up to its stop. Later ones mislead: deletion rewrites the status."""
        return self.pods[: self.stop.position + 1] if self.stop else self.pods

    def ended_before_stop(self, exited: Exit) -> bool:
        """Whether the container ended by itself, and not because the pod was stopped."""
        stop = self.stop
        if stop is None:
            return True
        seen_ended = any(
            status.name == exited.container
            and status.restart is not None
            and (status.restart, status.state != "running") > (exited.restart, False)
            and status.id is not None
            for pod in self.pods[: stop.position]
            for status in pod.containers
        )
        if stop.time is None:
            # Kubelet can report the containers that it stopped before it reports why.
            return (
                seen_ended
                and not self.events_during(exited, "Killing")
                and (exited.reason == "OOMKilled" or exited.exit_code not in (137, 143))
            )
        if seen_ended and stop.is_deletion:
            return True
        if exited.finished is None:
            return False
        if exited.finished == stop.time:
            # Within that second, only these cannot be a reaction to SIGTERM.
            is_oom_kill = (exited.reason, exited.exit_code) == ("OOMKilled", 137)
            return is_oom_kill or exited.reason in reasons.START_FAILURES
        # The API server moves a deletion's time forward when it drops the grace period to 0.
        is_near = times.seconds_between(exited.finished, stop.time) <= KUBELET_REPORT_SECONDS
        was_signalled = self.events_during(exited, "Killing") or (
            exited.exit_code == 143 and is_near
        )
        return exited.finished < stop.time and (seen_ended or not was_signalled)

    def probe_failure(self, exited: Exit) -> Event | None:
        """The failed probe that kubelet killed this container for."""
        for killing in self.events_during(exited, "Killing"):
            stop = self.stop
            if (
                stop
                and not (stop.time and killing.time < stop.time)
                and not self.ended_before_stop(exited)
            ):
                continue
            probes = [
                event
                for event in (killing, *self.events_during(exited, "Unhealthy"))
                if reasons.FAILED_PROBE.search(event.message)
                and (event.first_time or event.time) <= killing.time
            ]
            # A startup probe often fails for a while and then passes, so it must be recent.
            # So must any probe, where the pod's stop or its main containers' end explains the kill.
            is_explained = self.spec(exited.container).type == "sidecar" or bool(
                stop
                and stop.time
                and times.seconds_between(killing.time, stop.time) <= SAME_MOMENT_SECONDS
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

    def current_exit(self, container: str) -> Exit | None:
        """The exit of the container's latest run before the stop, if that run has ended."""
        counts = [
            status.restart
            for pod in self.until_stop
            for status in pod.containers
            if status.name == container and status.restart is not None
        ]
        return self.exits.get((container, max(counts))) if counts else None

    def has_started(self, container: str | None = None) -> bool:
        return any(
            status.id and container in (None, status.name)
            for pod in self.pods
            for status in pod.containers
        )
