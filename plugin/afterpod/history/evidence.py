"""One pod's records, arranged to answer the questions that `pod_verdict` asks."""

import bisect
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from afterpod.causes import Cause, Subcause
from afterpod.history import reasons, resources, results
from afterpod.history.node_events import NOTICE_SECONDS, SHUTDOWN, NodeEvents
from afterpod.history.owner_reports import OwnerReport, reports_in
from afterpod.history.systems import kubernetes, system_of
from afterpod.history.systems.definitions import Meaning
from afterpod.records import (
    DEFAULT_GRACE_SECONDS,
    Container,
    Event,
    Exit,
    Job,
    Memory,
    Pod,
    Record,
    ResultRule,
)
from afterpod.runtime import times

# The exit codes after SIGKILL and SIGTERM.
SIGNAL_EXITS = (137, 143)
# Two components' timestamps for one moment, in whole seconds, can be this far apart.
SAME_MOMENT_SECONDS = 2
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
    node: str | None = None
    node_state: Literal["not-ready", "rebooted"] | None = None
    pod_age_seconds: float = 0  # set in `Verdict.later_stop`


def whole_second(time: str) -> str:
    return time[:19] + ".000000000Z"


def _second_of(event: Event) -> str:
    return event.time[:19]


class Evidence:
    """Made by `stops.evidence_of`, which sets `stop`."""

    def __init__(self, records: Iterable[Record], result: results.TaskResult | None) -> None:
        """In the order seen: the pod's records, at least one `pod`, its owners' and node's."""
        self.pods: list[Pod] = []
        self.exits: dict[tuple[str, int], Exit] = {}
        self.events: list[Event] = []
        self.jobs: list[Job] = []
        self.owner_events: list[Event] = []
        self.oom_kills: list[Memory] = []  # as the node reader saw them
        self.exit_verdicts: dict[tuple[str, int], Any] = {}  # `judge_exit`'s cache
        of_node: list[Event] = []
        events_about = {"Pod": self.events, "Node": of_node}
        for record in records:  # `match` would take twice as long
            if isinstance(record, Pod):
                self.pods.append(record)
            elif isinstance(record, Event):
                events_about.get(record.object.kind, self.owner_events).append(record)
            elif isinstance(record, Exit):
                self.exits.setdefault((record.container, record.restart), record)
            elif isinstance(record, Job) and (record.status is None or record.state):
                self.jobs.append(record)
            elif isinstance(record, Memory) and record.oom_kills:
                self.oom_kills.append(record)
        self.events.sort(key=_second_of)
        self._event_reasons = {event.reason for event in self.events}
        self._events_of: dict[tuple[str, str | None], list[Event]] = {}
        self.node = NodeEvents(of_node)
        self.first = next((pod for pod in self.pods if pod.created), self.pods[0])
        self.last = self.pods[-1]
        self.created = self.first.created or self.first.time
        grace = self.first.grace_seconds
        self.grace_seconds = DEFAULT_GRACE_SECONDS if grace is None else grace
        self.specs = {spec.name: spec for pod in (self.last, self.first) for spec in pod.containers}
        self.system = system_of(self.first.workload)
        mains = {name for name, spec in self.specs.items() if spec.type == "main"}
        signalled = {e.container for e in self.exits.values() if e.exit_code in SIGNAL_EXITS}
        self.ignored = mains & self.system.sidecars(set(self.specs), signalled)
        for name in self.ignored:
            self.specs[name] = replace(self.specs[name], type="sidecar")
        self.result = result
        self.stop: Stop | None = None

    @cached_property
    def result_rule(self) -> ResultRule | None:
        return results.rule_of(self.first)

    @cached_property
    def reports(self) -> list[OwnerReport]:
        return reports_in([*self.jobs, *self.owner_events])

    @cached_property
    def helpers(self) -> set[str]:
        """The ordinary containers that only serve the user's own."""
        mains = {name for name, spec in self.specs.items() if spec.type == "main"}
        pattern = f"{kubernetes.COMMON_HELPERS}|{self.system.helpers}"
        found = {name for name in mains if len(mains) > 1 and re.fullmatch(pattern, name)}
        return set() if found == mains else found

    @cached_property
    def work_ended(self) -> str | None:
        """When its last container that counts ended for good, if that is not a helper."""
        mains = (c.name for c in self.specs.values() if c.type == "main")
        exits = [self.current_exit(name) for name in mains if name not in self.helpers]
        final = [
            e.time for e in exits if e and not self.first.may_restart(e.container, e.exit_code)
        ]
        return max(final) if final and len(final) == len(exits) else None

    def spec(self, name: str) -> Container:
        return self.specs.get(name) or Container(name=name)

    @cached_property
    def _if_resized(self) -> list[Pod]:
        """The pod's states, or none if its own limits never changed."""
        return self.pods if any(p.limits for p in self.pods if p is not self.first) else []

    def memory_limit(self, exited: Exit) -> resources.MemoryLimit:
        """The memory limits that were in force when the run ended."""
        spec = self.spec(exited.container)
        states = [pod for pod in self._if_resized if pod.time <= exited.time] or [self.first]
        others = [c for c in self.specs.values() if c is not spec and c.type in ("main", "sidecar")]
        return resources.memory_limit(
            replace(spec, limits=exited.limits or spec.limits),
            [] if spec.type == "init" else others,
            states[-1].limits or self.first.limits,
        )

    def events_of(self, reason: str, container: str | None = None) -> list[Event]:
        if reason not in self._event_reasons:
            return []
        if (reason, container) not in self._events_of:
            self._events_of[reason, container] = [
                event
                for event in self.events
                if event.reason == reason and container in (None, event.container or container)
            ]
        return self._events_of[reason, container]

    def events_during(self, exited: Exit, reason: str) -> list[Event]:
        """The container's Events from the run that this exit ended."""
        if not (events := self.events_of(reason, exited.container)):
            return []
        end = times.shifted(exited.finished or exited.time, 1)
        previous = self.exits.get((exited.container, exited.restart - 1))
        start = max(exited.started or "", previous.time if previous else "")
        low = bisect.bisect_left(events, start[:19], key=_second_of)
        high = bisect.bisect_right(events, end[:19], key=_second_of)
        return [event for event in events[low:high] if start <= event.time < end]

    @cached_property
    def hook_errors(self) -> dict[tuple[str, int | None], list[str | None]]:
        """The messages of the statuses that report a failed postStart hook, by container run."""
        found: dict[tuple[str, int | None], list[str | None]] = {}
        for pod in self.pods:
            for status in pod.containers:
                if status.reason == "PostStartHookError":
                    found.setdefault((status.name, status.restart), []).append(status.message)
        return found

    def job_failure(self, reason: str | None = None) -> Job | None:
        """The Job's failure, if it came in time to be why the pod was deleted."""
        requested = next((p.deletion_time or p.time for p in self.pods if p.deleting), None)
        if requested is None:
            return None
        latest = times.shifted(requested, SAME_MOMENT_SECONDS)
        batch = (job for job in self.jobs if not job.object.api_version)
        failures = (job for job in batch if job.condition in ("FailureTarget", "Failed"))
        return next((j for j in failures if reason in (None, j.reason) and j.time <= latest), None)

    def kubelet_acted(self, since: str, stopped: str) -> bool:
        """Whether kubelet did anything for the pod from `since` until just after it was stopped."""
        end = times.shifted(stopped, self.grace_seconds + KUBELET_REPORT_SECONDS)
        moments = [
            *(event.time for event in self.events if event.reason in reasons.KUBELET_EVENTS),
            *(c.started for pod in self.pods for c in pod.containers),
            *(e.finished for e in self.exits.values() if e.reason not in reasons.STATUS_LOST),
        ]
        return any(moment and since <= moment <= end for moment in moments)

    def node_down_since(self, time: str) -> str | None:
        """When the pod's node stopped responding, if it still did not respond at `time`."""
        end = times.shifted(time, SAME_MOMENT_SECONDS)
        marked = [pod for pod in self.pods if pod.node_not_ready and pod.node_not_ready <= end]
        moments = [
            *self.node.not_ready_times(self.created, end),
            *(event.time for event in self.events_of("NodeNotReady") if event.time <= end),
            *(pod.node_not_ready or "" for pod in marked),
        ]
        if not moments:
            return None
        since = whole_second(max(moments))
        later = times.shifted(since, SAME_MOMENT_SECONDS + 1)
        # Kubelet rewrites the Ready condition as soon as it is back.
        is_unmarked = marked and any(
            marked[-1].time < pod.time < time and not pod.node_not_ready for pod in self.pods
        )
        is_back = is_unmarked or self.node.was_ready(later, time) or self.kubelet_acted(later, time)
        return None if is_back else min(since, time)

    def shutdown_during(self, exited: Exit) -> tuple[Event, Meaning] | None:
        """The notice of the node's shutdown or reclaim that came just before the run ended."""
        ended = exited.finished or exited.time
        notice = self.node.notice(ended, exited.started or self.created, NOTICE_SECONDS)
        if not notice or notice[1].cause != SHUTDOWN.cause:
            return None
        began = times.shifted(notice[0].first_time or notice[0].time, -SAME_MOMENT_SECONDS)
        return notice if began <= ended else None

    @property
    def until_stop(self) -> list[Pod]:
        """The pod's states up to its stop. Later ones mislead: deletion rewrites the status."""
        return self.pods[: self.stop.position + 1] if self.stop else self.pods

    @cached_property
    def _progress_before_stop(self) -> dict[str, tuple[int, bool]]:
        """Each container's latest run in the states before the stop, and whether it was over."""
        found: dict[str, tuple[int, bool]] = {}
        for pod in self.pods[: self.stop.position] if self.stop else ():
            for status in pod.containers:
                if status.restart is not None and status.id is not None:
                    progress = status.restart, status.state != "running"
                    found[status.name] = max(progress, found.get(status.name, progress))
        return found

    def ended_before_stop(self, exited: Exit) -> bool:
        """Whether the container ended by itself, and not because the pod was stopped."""
        stop = self.stop
        if stop is None:
            return True
        if stop.cause == "not-admitted":  # kubelet judges every pod anew when it starts
            is_lost = exited.reason in reasons.STATUS_LOST
            is_killed = exited.exit_code in SIGNAL_EXITS and exited.reason != "OOMKilled"
            is_early = (exited.finished or exited.time) < (stop.time or "")
            return not (is_lost or is_killed) and (is_early or exited.exit_code == 0)
        furthest = self._progress_before_stop.get(exited.container)
        seen_ended = furthest is not None and furthest > (exited.restart, False)
        if stop.time is None:
            # Kubelet can report the containers that it stopped before it reports why.
            return (
                seen_ended
                and not self.events_during(exited, "Killing")
                and (exited.reason == "OOMKilled" or exited.exit_code not in SIGNAL_EXITS)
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
