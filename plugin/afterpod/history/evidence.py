"""One pod's records, arranged to answer the questions that `causes` asks."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from afterpod.history import reasons
from afterpod.history.messages import quoted
from afterpod.records import Cause, Container, Event, Exit, Job, Pod, Record
from afterpod.runtime import times

# Two components' whole-second stamps for one moment can be this far apart.
SAME_MOMENT_SECONDS = 2
# An Event older than this at a deletion announced something else.
STOP_EVENT_SECONDS = 120
# From the exit of a deleted pod's last container to kubelet's letting the pod go.
KUBELET_REPORT_SECONDS = 5


class Stop(NamedTuple):
    """Something outside the pod set out to end it."""

    cause: Cause
    phrase: str
    time: str | None  # cut to the second; None where kubelet acted and no Event says when
    position: int  # of the first pod record that shows it
    is_deletion: bool


def _second(time: str) -> str:
    return time[:19] + ".000000000Z"


class Evidence:
    def __init__(self, records: Iterable[Record]) -> None:
        """`records` in the order seen: the pod's own, at least one `pod`, and its Job's."""
        self.pods: list[Pod] = []
        self.runs: dict[tuple[str, int], Exit] = {}
        self.events: list[Event] = []
        self.jobs: list[Job] = []
        for record in records:
            match record:
                case Pod():
                    self.pods.append(record)
                case Exit():
                    self.runs.setdefault((record.container, record.restart), record)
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

    def events_during(self, run: Exit, reason: str) -> list[Event]:
        end = times.shifted(run.finished or run.time, 1)
        previous = self.runs.get((run.container, run.restart - 1))
        start = max(run.started or "", previous.time if previous else "")
        return [e for e in self.events_of(reason, run.container) if start <= e.time < end]

    def job_failure(self, reason: str | None = None) -> Job | None:
        """The Job's failure, if it came in time to be why the pod was deleted."""
        asked = next((pod.deletion_time or pod.time for pod in self.pods if pod.deleting), None)
        for job in self.jobs if asked else ():
            is_failure = job.condition in ("FailureTarget", "Failed") and reason in (
                None,
                job.reason,
            )
            if is_failure and asked and job.time <= times.shifted(asked, SAME_MOMENT_SECONDS):
                return job
        return None

    @cached_property
    def stop(self) -> Stop | None:
        for position, pod in enumerate(self.pods):
            if reasons.is_stopped(pod):
                return self._stop_shown_by(pod, position)
            if reasons.is_over(pod) and (stop := self._eviction_without_status(position)):
                return stop
        return None

    def _eviction_without_status(self, position: int) -> Stop | None:
        """Kubelet leaves no mark on the status of an evicted pod that exits with 0."""
        for event in self.events_of("Evicted"):
            when = _second(event.first_time or event.time)
            if any(when <= (run.finished or "") for run in self.runs.values()):
                meaning = reasons.STATUS_REASONS["Evicted"]
                phrase = meaning.phrase + quoted(event.message)
                return Stop(meaning.cause, phrase, when, position, False)
        return None

    def _stop_shown_by(self, pod: Pod, position: int) -> Stop:
        announced = [
            (event, meaning)
            for event in self.events
            if (meaning := reasons.meaning_of(event, reasons.STOP_EVENTS))
        ]
        if meaning := reasons.STATUS_REASONS.get(pod.reason or ""):
            told_at = [
                e.first_time or e.time for e, said in announced if said.cause == meaning.cause
            ]
            when = min(told_at, default=None)
            phrase = meaning.phrase + quoted(pod.status_message)
            return Stop(meaning.cause, phrase, when and _second(when), position, False)
        asked = pod.deletion_time or pod.time
        if meaning := reasons.DISRUPTIONS.get(pod.disruption or ""):
            told = next((e.message for e, said in announced if said.cause == meaning.cause), None)
            if pod.disruption == "TerminationByKubelet" and "shutdown" in (
                pod.disruption_message or ""
            ):
                meaning = reasons.STATUS_REASONS["NodeShutdown"]
            phrase = meaning.phrase + quoted(told or pod.disruption_message)
            if self.events_of("NodeNotReady") and meaning.cause == "evicted":
                phrase += "; the node was not ready"
            asked = min(asked, pod.disruption_time or asked)
            return Stop(
                meaning.cause, phrase, asked if pod.deleting else None, position, pod.deleting
            )
        if self.job_failure("DeadlineExceeded"):
            phrase = "was deleted because its Job ran past its activeDeadlineSeconds"
            return Stop("deadline", phrase, asked, position, True)
        for event, said in announced:
            if (
                -SAME_MOMENT_SECONDS
                <= times.seconds_between(event.time, asked)
                <= STOP_EVENT_SECONDS
            ):
                phrase = said.phrase + quoted(event.message)
                return Stop(said.cause, phrase, min(asked, _second(event.time)), position, True)
        phrase = "was deleted"
        if failure := self.job_failure():
            # Within a second or two, either could have caused the other.
            order = "after" if failure.time < asked else "at about the time that"
            phrase += f" {order} its Job failed ({failure.reason})"
        return Stop("deleted", phrase, asked, position, True)

    @property
    def until_stop(self) -> list[Pod]:
        """Later records tell of the stop itself: deletion rewrites a pod's status."""
        return self.pods[: self.stop.position + 1] if self.stop else self.pods

    def ended_before_stop(self, run: Exit) -> bool:
        stop = self.stop
        if stop is None:
            return True
        seen_over = any(
            status.name == run.container
            and status.restart is not None
            and (status.restart, status.state != "running") > (run.restart, False)
            and status.id is not None
            for pod in self.pods[: stop.position]
            for status in pod.containers
        )
        if stop.time is None:
            # Kubelet can report the runs that it stopped before it reports its reason.
            return (
                seen_over
                and not self.events_during(run, "Killing")
                and (run.reason == "OOMKilled" or run.exit_code not in (137, 143))
            )
        if seen_over and stop.is_deletion:
            return True
        if run.finished is None:
            return False
        if run.finished == stop.time:
            # Within that second, only these cannot be an answer to SIGTERM.
            is_oom_kill = (run.reason, run.exit_code) == ("OOMKilled", 137)
            return is_oom_kill or run.reason in reasons.START_FAILURES
        # The API server moves a deletion's time forward when it drops the grace period to 0.
        is_near = times.seconds_between(run.finished, stop.time) <= KUBELET_REPORT_SECONDS
        was_told_to = self.events_during(run, "Killing") or (run.exit_code == 143 and is_near)
        return run.finished < stop.time and (seen_over or not was_told_to)

    def probe_failure(self, run: Exit) -> Event | None:
        """The failed probe that kubelet killed this run for."""
        for killing in self.events_during(run, "Killing"):
            stop = self.stop
            if (
                stop
                and not (stop.time and killing.time < stop.time)
                and not self.ended_before_stop(run)
            ):
                continue
            probes = [
                event
                for event in (killing, *self.events_during(run, "Unhealthy"))
                if reasons.FAILED_PROBE.search(event.message)
                and (event.first_time or event.time) <= killing.time
            ]
            # A startup probe often fails for a while and then passes, so it must be recent.
            # So must any probe, where the pod's stop or its main containers' end explains the kill.
            is_explained = self.spec(run.container).type == "sidecar" or bool(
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

    def current_run(self, container: str) -> Exit | None:
        """The container's latest run when the stop came, if that run has ended by now."""
        counts = [
            status.restart
            for pod in self.until_stop
            for status in pod.containers
            if status.name == container and status.restart is not None
        ]
        return self.runs.get((container, max(counts))) if counts else None

    def has_started(self, container: str | None = None) -> bool:
        return any(
            status.id and container in (None, status.name)
            for pod in self.pods
            for status in pod.containers
        )
