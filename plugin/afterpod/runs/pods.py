"""One pod, assembled from all its records in the archive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from afterpod.causes import Cause
from afterpod.history import reasons, results
from afterpod.history.event_verdict import EventVerdict, judge_events, node_of
from afterpod.history.evidence import Evidence
from afterpod.history.exit_verdict import Verdict, judge_exit
from afterpod.history.pod_verdict import judge
from afterpod.history.stops import evidence_of
from afterpod.history.systems import system_of
from afterpod.records import (
    Audit,
    Container,
    End,
    Event,
    Exit,
    Gap,
    Job,
    Memory,
    Pod,
    Record,
    Reference,
    ResultRule,
    Seal,
    Spec,
)
from afterpod.runtime import times

# A node's clock and the API server's can differ, and the latter's timestamps are whole seconds.
CLOCK_SLACK_SECONDS = 2
# Lines, Events and the audit log can trail a pod's last status by a grace period.
TRAILING_SECONDS = 60

_COMPLETED = "Completed", "succeeded"  # an exit's reason and cause
# Any other Event can bear on the verdict, even if it is no warning, as a preemption's is not.
_STARTING = frozenset(
    {"Scheduled", "SuccessfulAttachVolume", "AddedInterface", "Pulling", "Pulled", "Created",
     "Started"}
)  # fmt: skip

ContainerRun = tuple[str, int]


@dataclass(eq=False, repr=False)
class ArchivedPod:
    namespace: str
    name: str
    uid: str | None
    cluster: str | None
    records: list[Record] = field(default_factory=list)  # in the order seen
    jobs: list[Job] = field(default_factory=list)  # of the Job that owns it
    context: list[Event | Job] = field(default_factory=list)  # of its node and its owners
    # Reads what its log says, where its verdict depends on that.
    task_result: Callable[[], results.TaskResult | None] = lambda: None
    node: str | None = None
    workload: str | None = None
    workload_uid: str | None = None
    attempt: int | None = None
    # What its lines show, for a pod that is known by nothing else.
    line_times: list[str] = field(default_factory=list)
    line_runs: set[tuple[str | None, int | None]] = field(default_factory=set)
    # Its records by kind:
    states: list[Pod] = field(default_factory=list)
    first: Pod | None = None  # only this status has the labels, owners and resources
    events: list[Event] = field(default_factory=list)
    exits: dict[ContainerRun, Exit] = field(default_factory=dict)
    seals: dict[ContainerRun, Seal] = field(default_factory=dict)
    end: End | None = None
    others: list[Record] = field(default_factory=list)

    def add(self, records: list[Record]) -> None:
        self.records += records
        for record in records:
            if isinstance(record, Pod):
                self.states.append(record)
                self.first = self.first or (record if record.created else None)
            elif isinstance(record, Event):
                self.events.append(record)
            elif isinstance(record, Exit):
                self.exits[record.container, record.restart] = record
            elif isinstance(record, Seal):
                self.seals[record.container, record.restart] = record
            elif isinstance(record, End):
                self.end = self.end or record
            else:
                self.others.append(record)

    def learn_from(self, records: list[Record]) -> None:
        for record in records:
            self.node = self.node or node_of(record)
            self.workload = self.workload or record.workload
            self.workload_uid = self.workload_uid or record.workload_uid

    @property
    def key(self) -> tuple[str, str, str | None]:
        return self.namespace, self.name, self.uid

    @property
    def spec(self) -> Spec | None:
        return next((record for record in self.others if isinstance(record, Spec)), None)

    @cached_property
    def memory(self) -> dict[ContainerRun, Memory]:
        """Each run's highest counters and latest curve. A restarted reader samples anew."""
        merged: dict[ContainerRun, Memory] = {}
        for new in (record for record in self.others if isinstance(record, Memory)):
            old = merged.get(run := (new.container, new.restart), new)
            highest = {
                name: max(getattr(old, name), getattr(new, name), key=lambda count: count or 0)
                for name in ("oom_kills", "peak_bytes", "working_set_bytes", "cache_bytes")
            }
            curve = max(new.curve, old.curve, key=lambda points: points[-1:])
            merged[run] = replace(new, curve=curve, **highest)
        return merged

    @property
    def role(self) -> str | None:
        return self.first.role if self.first else None

    @property
    def index(self) -> int | None:
        return self.first.index if self.first else None

    @property
    def owners(self) -> list[Reference]:
        return (self.first.owners if self.first else None) or []

    @property
    def labels(self) -> dict[str, str] | None:
        record = self.first or self.end
        return record.labels if record else None

    @property
    def phase(self) -> str | None:
        record = self.states[-1] if self.states else self.end
        return record.phase if record else None

    @property
    def uids(self) -> list[str]:
        return [uid for uid in (self.uid, self.first and self.first.static_uid) if uid]

    @cached_property
    def containers(self) -> list[Container]:
        """The containers with their images and resources. Their state may be out of date."""
        sources: list[Pod | End | None] = [self.end, *self.states[-1:], self.first]
        found = {c.name: c for record in sources if record for c in record.containers}
        for now in self.states[-1].containers if self.states else ():
            if now.requests or now.limits:  # it was resized
                found[now.name] = replace(found[now.name], requests=now.requests, limits=now.limits)
        return list(found.values())

    @cached_property
    def container_ids(self) -> dict[str, ContainerRun]:
        ids = {c.id: (c.name, c.restart or 0) for s in self.states for c in s.containers if c.id}
        return ids | {e.container_id: run for run, e in self.exits.items() if e.container_id}

    @property
    def start_times(self) -> list[str]:
        return [c.started for state in self.states for c in state.containers if c.started]

    @property
    def created(self) -> str:
        if self.first and self.first.created:
            return self.first.created
        return min([*(record.time for record in self.records), *self.line_times])

    @cached_property
    def ended(self) -> str | None:
        """When it reached its last phase or was deleted."""
        over = next(filter(reasons.is_over, self.states), self.end)
        if over:
            return over.time
        if self._by_events:
            return self._by_events.ended
        # A sidecar that its system ignores can keep a pod Running for ever.
        return self.evidence.work_ended if self.evidence and self.evidence.ignored else None

    @cached_property
    def result_rule(self) -> ResultRule | None:
        """Set if its ending does not show its job's result."""
        if self.states:
            return results.rule_of(self.first or self.states[0])
        return results.rule_of_workload(self.workload or "")

    @cached_property
    def _by_events(self) -> EventVerdict | None:
        return None if self.is_watched else judge_events([*self.records, *self.context])

    @property
    def is_watched(self) -> bool:
        return bool(self.states or self.end)

    @property
    def is_live(self) -> bool:
        return self.is_watched and self.ended is None

    @property
    def last_active(self) -> str | None:
        """When it ended, or else its latest record if it has no status. None while it is live."""
        if self.is_watched:
            return self.ended
        return max([*(record.time for record in self.records), *self.line_times])

    def existed_at(self, time: str) -> bool:
        if time < times.shifted(self.created, -CLOCK_SLACK_SECONDS):
            return False
        if self.states and not self.states[-1].gone:
            return True
        last = self.states[-1].time if self.states else self.last_active
        return time <= times.shifted(last or time, TRAILING_SECONDS)

    @property
    def has_succeeded(self) -> bool:
        """Whether its `end` record says so, and its log has no say. No other record then has."""
        return bool(self.end and self.end.cause == "succeeded" and not self.result_rule)

    @cached_property
    def is_uneventful(self) -> bool:
        """Whether each container ran once and exited with 0, and nothing else happened."""
        return (
            self.has_succeeded
            and not any(e.restart or (e.reason, e.cause) != _COMPLETED for e in self.exits.values())
            and all(e.type != "Warning" and e.reason in _STARTING for e in self.events)
            and not any(s.disruption or s.reason for s in self.states)
            and not any(isinstance(r, Gap) or getattr(r, "oom_kills", 0) for r in self.others)
        )

    @cached_property
    def _plain_success(self) -> Verdict | None:
        """The verdict on the only main container of an uneventful pod.

        Most pods end so, and gathering their evidence would be much of a large answer's work.
        """
        if not (self.states and self.is_uneventful):
            return None
        mains = [container for container in self.containers if container.type != "init"]
        exited = self.exits.get((mains[0].name, 0)) if len(mains) == 1 else None
        is_final = exited and self.first and not self.first.may_restart(exited.container, 0)
        return self._success_of(exited) if exited and is_final else None

    def _success_of(self, exited: Exit) -> Verdict:
        spec = next((c for c in self.containers if c.name == exited.container), None)
        return Verdict("succeeded", exited.finished or exited.time, spec=spec, exit=exited)

    @cached_property
    def evidence(self) -> Evidence | None:
        if not self.states or self._plain_success:
            return None
        return evidence_of([*self.records, *self.jobs, *self.context], self.task_result())

    def verdict_of(self, exited: Exit) -> Verdict | None:
        """How one run of a container ended. None if the pod has no status."""
        if main := self._plain_success:
            return main if main.exit is exited else self._success_of(exited)
        return judge_exit(self.evidence, exited) if self.evidence else None

    @cached_property
    def verdict(self) -> Verdict:
        """How it ended or, for a live pod, its current trouble."""
        if main := self._plain_success:
            return Verdict("succeeded", main.time, containers=(main,))
        # The writer can have seen node Events that this reader may not.
        knew_more = self.end and self.end.cause == "node-lost" and not self.context
        judged = judge(self.evidence) if self.evidence else None
        if judged and not (knew_more and judged.cause != "node-lost"):
            verdict = judged
        elif self.end and self.result_rule and self.end.cause in ("succeeded", "unknown"):
            cause, subcause, quote = results.ending_of(self.task_result(), was_oom_killed=False)
            verdict = Verdict(cause, self.end.time, subcause, quote, task=self.result_rule.name)
        elif self.end:
            verdict = Verdict(self.end.cause, self.end.time, stored_message=self.end.message)
        elif self._by_events:
            verdict = self._by_events.verdict
        else:
            return Verdict(None, self.created, "no-status")
        is_deleted = self.ended and verdict.cause == "deleted"
        return verdict._replace(deleted_by=self.deleted_by) if is_deleted else verdict

    @property
    def cause(self) -> Cause | None:
        return (self.verdict.cause or "unknown") if self.ended else None

    @property
    def has_failed(self) -> bool:
        return self.ended is not None and self.verdict.cause != "succeeded"

    @property
    def was_replaced(self) -> bool:
        """Whether it is a deleted pod of a Deployment or the like, which is no failure."""
        return self.cause == "deleted" and system_of(self.workload).is_service

    @property
    def trouble(self) -> Cause | None:
        """What keeps a live pod from running."""
        cause = None if self.ended else self.verdict.cause
        return None if cause in ("succeeded", "deleted") else cause

    @property
    def deleted_by(self) -> str | None:
        """Who first requests to delete it. Kubelet's final delete of every pod does not count."""
        requests = [
            record
            for record in self.others
            if isinstance(record, Audit) and record.verb != "create" and (record.code or 0) < 400
        ]
        user = min(requests, key=lambda record: record.time).user if requests else None
        return None if user and user.startswith("system:node:") else user

    @property
    def decisive_record(self) -> Record | None:
        """The record that first showed what its verdict rests on."""
        verdict = self.verdict
        if verdict.exit:
            return self.exits.get((verdict.exit.container, verdict.exit.restart))
        if verdict.stop and self.states:
            return self.states[verdict.stop.position]
        return next(iter(self.records), None)
