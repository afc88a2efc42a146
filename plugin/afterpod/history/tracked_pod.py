"""What the writer keeps of one pod: the few records that its verdict can depend on."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from afterpod.history import messages, reasons
from afterpod.history.evidence import Evidence
from afterpod.history.exit_verdict import judge_exit
from afterpod.history.pod_verdict import judge
from afterpod.history.stops import evidence_of
from afterpod.history.translate import MADE_UP_EXITS, subject_fields
from afterpod.records import End, Event, Exit, Pod, Record
from afterpod.runtime import times

# Fluent can be several runs behind in a crash loop.
MAX_CONTAINER_IDS = 32
# The latest exit, and the failure before it in case the container was restarted.
RUNS_PER_CONTAINER = 2
# Kubelet gives even a force-deleted pod 2 s, and the deletion's time is in whole seconds:
# https://github.com/kubernetes/kubernetes/blob/000f26050b9be6fb3d79fae95e06b47fc96128cd/pkg/kubelet/kuberuntime/kuberuntime_manager.go
LINES_AFTER_DELETION_SECONDS = 3.25

# Of each kind of Event: enough to count the failures of a probe with the usual threshold.
EVENTS_OF_A_KIND = 3


def _is_stuck(pod: Pod) -> bool:
    return any(container.reason in reasons.WAITING_REASONS for container in pod.containers)


class TrackedPod(msgspec.Struct, omit_defaults=True, gc=False):
    """Stored in the writer's state, so its fields keep their names."""

    pods: list[Pod]
    version: int = 0  # the newest resourceVersion seen
    exits: list[Exit] = []
    events: list[Event] = []
    runs: dict[str, tuple[str, int]] = {}  # container id to container and restart
    warning: Event | None = None  # the latest
    end: End | None = None
    ignored: bool = False  # its labels do not match the selector
    has_spec: bool = False  # its `spec` record was written

    @property
    def first(self) -> Pod:
        return self.pods[0]

    @property
    def last(self) -> Pod:
        return self.pods[-1]

    @property
    def awaits_end(self) -> bool:
        return self.end is None and reasons.is_over(self.last)

    def evidence(self, context: Sequence[Record]) -> Evidence:
        """`context` is the records of its owners and its node."""
        return evidence_of([*self.pods, *self.exits, *self.events, *context])

    def add_state(self, pod: Pod) -> bool:
        """Adds a state, and returns whether it differs enough from the last to be recorded."""
        if pod.significant_fields == self.last.significant_fields:
            return False
        pod.time = max(pod.time, self.last.time)
        pod.deletion_time = self.last.deletion_time or pod.deletion_time
        pod.workload, pod.workload_uid = self.first.workload, self.first.workload_uid
        pod.message = messages.pod_state(pod)
        pods = [*self.pods, pod]
        stop = reasons.first_stopped(pods)
        stuck = max((at for at, each in enumerate(pods[:stop]) if _is_stuck(each)), default=0)
        keep = {0, stuck, stop - 1, stop, len(pods) - 1}
        self.pods = [each for at, each in enumerate(pods) if at in keep]
        return True

    def add_exits(self, shown: list[Exit], context: Sequence[Record]) -> list[Exit]:
        """Judges, keeps and returns the exits that are new."""
        for container in self.last.containers:
            if container.id:
                self.runs.setdefault(container.id, (container.name, container.restart or 0))
        new = []
        for exited in shown:
            if self._is_new(exited):
                self.exits.append(exited)
                new.append(exited)
                if exited.container_id:
                    self.runs[exited.container_id] = exited.container, exited.restart
        self.runs = dict(list(self.runs.items())[-MAX_CONTAINER_IDS:])
        if not new:
            return []
        evidence = self.evidence(context)
        for exited in new:
            verdict = judge_exit(evidence, exited)
            exited.cause, exited.message = verdict.cause, messages.clause(verdict)
            oldest = exited.restart - RUNS_PER_CONTAINER
            self.exits = [
                e for e in self.exits if e.container != exited.container or e.restart > oldest
            ]
        return new

    def _is_new(self, exited: Exit) -> bool:
        if (
            exited.reason in MADE_UP_EXITS
            and (exited.container, exited.restart) not in self.runs.values()
        ):
            return False  # it never ran
        return not any(
            known.container == exited.container
            and (
                known.restart >= exited.restart
                or (exited.container_id and known.container_id == exited.container_id)
            )
            for known in self.exits
        )

    def add_event(self, event: Event) -> None:
        """Gives the Event the pod's workload, and keeps it if a verdict can depend on it."""
        event.workload, event.workload_uid = self.first.workload, self.first.workload_uid
        if event.type == "Warning" and event.time >= (self.warning or event).time:
            self.warning = event
        if not reasons.is_evidence(event):
            return
        # Without the fields that repeat the pod's, since tens of thousands of these are in memory.
        brief = replace(
            event, pod=None, uid=None, node=None, workload=None, workload_uid=None, source=None
        )
        # The last few of a kind: there can be one about the latest exit, and one about the stop.
        same = [known for known in self.events if _event_key(known) == _event_key(brief)]
        old = same[: 1 - EVENTS_OF_A_KIND]
        self.events = [known for known in self.events if not any(known is each for each in old)]
        self.events.append(brief)

    def finish(self, context: Sequence[Record]) -> End:
        """Judges the pod and returns its `end` record."""
        verdict = judge(self.evidence(context))
        last = self.last
        over = next(pod for pod in self.pods if reasons.is_over(pod))
        moments = [over.time, *(exited.time for exited in self.exits)]
        if any(container.state == "running" for container in last.containers):
            moments.append(times.shifted(last.time, LINES_AFTER_DELETION_SECONDS))
        specs = {spec.name: spec for spec in self.first.containers}
        self.end = End(
            # Just after everything else in that second, Events with their fractions included.
            time=max(times.shifted(max(moments), 1e-9), times.shifted(over.time, 0.999999999)),
            **subject_fields(last),
            message=messages.verdict_message(verdict),
            phase=last.phase,
            cause=verdict.cause or "unknown",
            containers=[
                replace(
                    now,
                    image=spec.image,
                    requests=now.requests or spec.requests,
                    limits=now.limits or spec.limits,
                )
                for now in last.containers
                for spec in [specs.get(now.name, now)]
            ],
            labels=self.first.labels,
        )
        return self.end


def _event_key(event: Event) -> tuple[object, ...]:
    return event.reason, event.container, event.message[:12]
