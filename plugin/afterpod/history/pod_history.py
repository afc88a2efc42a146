"""Takes Kubernetes objects as they are seen, and returns the records that are new.

Its state is in a few tables. `take_changes` returns their changes, to be committed with the
records. Given those back after a restart, it continues exactly where the commit left off.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from afterpod.history import kept_specs, messages, resources, translate
from afterpod.history.identities import IdentityIndex
from afterpod.history.node_events import is_node_evidence
from afterpod.history.objects import (
    EventObject,
    JobObject,
    OwnerObject,
    PodObject,
    Selector,
    WatchedObject,
    version_of,
)
from afterpod.history.owner_history import OwnerHistory, TrackedOwner, reference_to
from afterpod.history.owner_reports import report_of
from afterpod.history.stores import Changes, Recent, Saved, Table
from afterpod.history.tracked_pod import TrackedPod
from afterpod.history.workload_rules import Membership
from afterpod.history.workloads import Workloads
from afterpod.loglines import NO_REDACTION, Redactor
from afterpod.records import CLUSTER, Event, Gap, Job, Pod, Record
from afterpod.runtime import times

# The three watches are not synchronized. An `end` waits this long for its Job's condition and its
# last Events, and an Event for its pod.
SETTLE_SECONDS = 2.5
# Past this many, Events no longer wait for their pods.
MAX_HELD_EVENTS = 5000
# Deleted pods and Jobs that are remembered, for late lines and Events.
REMEMBERED_GONE = 10_000
# The latest Events about a node or an owner that are kept, to explain the end of its pods.
CONTEXT_EVENTS = 8
# The bytes of --max-size that allow one of those: ten times its size in the state.
BUDGET_FOR_EACH_GONE = 50_000


@dataclass(frozen=True)
class Policy:
    cluster: str | None = None
    workloads: Workloads = field(default_factory=Workloads)
    selector: Selector = field(default_factory=Selector)
    redact: Redactor = NO_REDACTION
    # None forgets nothing, as an import must, or importing twice would repeat records.
    remembered_gone: int | None = REMEMBERED_GONE


class _TrackedJob(msgspec.Struct, omit_defaults=True, gc=False):
    records: list[Job]  # the latest of each condition
    version: int = 0

    @property
    def is_gone(self) -> bool:
        return any(record.condition == "Deleted" for record in self.records)


class History:
    def __init__(self, policy: Policy, saved: Saved = lambda _: {}) -> None:
        self.policy = policy
        self.identities = IdentityIndex()
        self._changes = Changes()
        keep = policy.remembered_gone
        self.pods = Table("pod", TrackedPod, self._changes, saved, keep)
        self._jobs = Table("job", _TrackedJob, self._changes, saved, keep)
        owners = Table("owner", TrackedOwner, self._changes, saved, keep)
        self.owners = OwnerHistory(owners, keep, policy.redact.text)
        # Each Event's namespace and count.
        self._counts = Table("event", tuple[str, int], self._changes, saved)
        # Events that wait for their pod, by its uid.
        self._held = Table("held", list[Event], self._changes, saved)
        # Events that can explain a pod's end, by the name of its node or the uid of an owner.
        self._context = Table("context", list[Event], self._changes, saved, keep)
        self._context.retired.update(dict.fromkeys(self._context.uids()))
        self._held_count = sum(len(self._held[uid]) for uid in self._held.uids())
        self._due = dict.fromkeys(self._held.uids(), 0.0)  # in order of time
        self._owners: Recent[Membership] = Recent(keep)
        # Not saved, since an owner's status changes whenever it gets a pod.
        self._keeping_specs: Recent[None] = Recent(keep)
        for uid in self.pods.uids():
            self._index(uid, self.pods[uid], now=0)
        for uid in self._jobs.uids():
            self._save_job(uid, self._jobs[uid], [])

    def take_changes(self) -> Mapping[str, bytes | None]:
        return self._changes.take()

    def observe(self, seen: WatchedObject, now: float, deleted: bool = False) -> list[Record]:
        """Raises ValueError, with nothing changed, for an object that cannot be read."""
        if not seen.metadata.uid:
            raise ValueError(f"{seen.metadata.name or 'an object'} has no metadata.uid")
        if isinstance(seen, PodObject):
            return self._published(self._observe_pod(seen, now, deleted) + self._spec_of(seen))
        if kept_specs.opts_in(seen.metadata):
            self._keeping_specs.add(seen.metadata.uid, None)
        else:
            self._keeping_specs.pop(seen.metadata.uid, None)
        if isinstance(seen, JobObject):
            return self._published(self._observe_job(seen, deleted))
        if isinstance(seen, OwnerObject):
            return self._published(self._observe_owner(seen, deleted))
        records = self._observe_event(seen, now)
        if deleted and self.policy.remembered_gone:
            self._counts.discard(seen.metadata.uid)
        return self._published(records)

    @property
    def next_due(self) -> float | None:
        return next(iter(self._due.values()), None)

    def postpone(self, now: float) -> None:
        """Restarts the wait of every pending `end` and held Event."""
        self._due = dict.fromkeys(self._due, now + SETTLE_SECONDS)

    def settle(self, now: float) -> list[Record]:
        """Returns the `end` records and held Events that have waited long enough."""
        records: list[Record] = []
        for uid, due in list(self._due.items()):
            if due > now:
                break
            del self._due[uid]
            records += self._release_events(uid)
            tracked = self.pods.get(uid)
            if tracked and tracked.awaits_end:
                records.append(tracked.finish(self._context_of(tracked)))
                self._save(uid, tracked, now)
        return self._published(records)

    def after_listing(
        self,
        kind: type[WatchedObject],
        namespace: str | None,
        listed: Collection[str],
        since: str,
        now: float,
    ) -> list[Record]:
        """Records as gone what is missing from a full list. The watch was lost at `since`."""

        def is_missing(uid: str, its_namespace: str) -> bool:
            return uid not in listed and namespace in (None, its_namespace)

        records: list[Record] = []
        time = times.to_text(int(now * times.SECOND))
        if kind is PodObject:
            for pod in list(self.identities.by_uid.values()):
                if not pod.gone and is_missing(pod.uid, pod.namespace):
                    records += self._vanish(pod.uid, since, time, now)
        elif kind is JobObject:
            for uid in [uid for uid in self._jobs.uids() if uid not in self._jobs.retired]:
                known = self._jobs[uid]
                created = known.records[0]
                if is_missing(uid, created.namespace):
                    message = f"Job {created.object.name} no longer exists"
                    gone = replace(created, time=time, condition="Deleted", message=message)
                    self._save_job(uid, known, [gone])
                    records.append(gone)
        else:
            for uid in self._counts.uids():
                if is_missing(uid, self._counts[uid][0]):
                    self._counts.discard(uid)
        return self._published(records)

    def after_listing_owners(
        self, kind: str, namespace: str | None, listed: Collection[str] | None, time: str
    ) -> list[Record]:
        """Like `after_listing`, for a GROUP/Kind. `listed` is None if it may not be watched."""
        return self._published(self.owners.after_listing(kind, namespace, listed, time))

    def _context_of(self, tracked: TrackedPod) -> list[Record]:
        """The records of a pod's owners and node that its verdict can depend on."""
        first = tracked.first
        keys = [*(owner.uid for owner in first.owners or ()), first.workload_uid, tracked.last.node]
        records: list[Record] = []
        for key in dict.fromkeys(filter(None, keys)):
            job = self._jobs.get(key)
            records += job.records if job else self.owners.records(key)
            records += self._context.get(key) or ()
        return records

    def _keep_as_context(self, event: Event) -> None:
        if is_node_evidence(event):
            key = event.object.name
        elif (report := report_of(event)) and (
            report.is_of_queue or not (report.is_of_batch_job or report.state == "blocked")
        ):
            key = event.object.uid or ""
        else:
            return
        others = [e for e in self._context.get(key) or () if e.event_uid != event.event_uid]
        self._context[key] = [*others, event][-CONTEXT_EVENTS:]
        self._context.retire(key)

    def _published(self, records: Iterable[Record]) -> list[Record]:
        known = self.identities.by_uid
        wanted = [r for r in records if not (r.uid in known and known[r.uid].ignored)]
        for record in wanted:
            record.cluster = self.policy.cluster
        return wanted

    def _save(self, uid: str, tracked: TrackedPod, now: float) -> None:
        self.pods[uid] = tracked
        self._index(uid, tracked, now)

    def _index(self, uid: str, tracked: TrackedPod, now: float) -> None:
        self.identities.learn(uid, tracked)
        first = tracked.first
        for owner in first.owners or ():
            if owner.uid and first.workload:
                self._owners.add(owner.uid, Membership(first.workload, first.workload_uid))
        if tracked.awaits_end:
            self._due.setdefault(uid, now + SETTLE_SECONDS)
        elif tracked.last.gone and (oldest := self.pods.retire(uid)):
            self.identities.forget(oldest)

    def _observe_pod(self, pod: PodObject, now: float, deleted: bool) -> list[Record]:
        uid, version = pod.metadata.uid, version_of(pod.metadata)
        state = translate.pod_record(pod, deleted)
        tracked = self.pods.get(uid)
        records: list[Record] = [state]
        for container in state.containers:
            container.message = container.message and self.policy.redact.text(container.message)
        if tracked:
            resources.keep_only_resized(state, pod, tracked.first, tracked.last)
        if tracked is None:
            translate.add_initial_fields(state, pod, self.policy.workloads)
            state.message = messages.pod_state(state)
            tracked = TrackedPod([state], ignored=not self.policy.selector.matches(state.labels))
        # A restored etcd starts its versions over, so an old version alone does not make it stale.
        elif (
            tracked.last.gone
            or (version < tracked.version and state.time <= tracked.last.time)
            or not tracked.add_state(state)
        ):
            return []
        tracked.version = version
        if state.unscheduled:
            state.cluster_load = {
                p.lower(): self.identities.phases[p] for p in ("Running", "Pending", "Failed")
            }
        if uid in self._held:
            self._due.pop(uid, None)
            records += self._release_events(uid, tracked)
        shown = list(translate.exit_records(pod, state))
        for exited in shown:
            if exited.termination_message:
                exited.termination_message = self.policy.redact.text(exited.termination_message)
        records += tracked.add_exits(shown, self._context_of(tracked) if shown else [])
        self._save(uid, tracked, now)
        return records

    def _spec_of(self, pod: PodObject) -> list[Record]:
        """Asked at each sight of a pod, since its owner can be seen after it."""
        tracked = self.pods.get(uid := pod.metadata.uid)
        if not (tracked and pod.source) or tracked.has_spec:
            return []
        owners = [tracked.first.workload_uid, *(each.uid for each in tracked.first.owners or ())]
        if not kept_specs.opts_in(pod.metadata, any(x in self._keeping_specs for x in owners)):
            return []
        tracked.has_spec = True
        self.pods[uid] = tracked
        return [kept_specs.spec_record(pod.source, tracked.first, self.policy.redact.text)]

    def _vanish(self, uid: str, since: str, time: str, now: float) -> list[Record]:
        tracked = self.pods[uid]
        had_ended = tracked.end is not None or tracked.awaits_end
        last = tracked.last
        state = Pod(
            time=time,
            **translate.subject_fields(last),
            message="",
            phase=last.phase,
            deleting=last.deleting,
            gone=True,
            vanished=True,
            containers=last.containers,
        )
        tracked.add_state(state)
        self._save(uid, tracked, now)
        if had_ended:
            return [state]
        message = (
            f"pod {last.pod} vanished while afterpod was not watching: its last status is missing"
        )
        about = translate.subject_fields(state)
        gap = Gap(time=time, **about, message=message, reason="pod-vanished", from_=since, to=time)
        return [state, gap]

    def _observe_job(self, job: JobObject, deleted: bool) -> list[Job]:
        if not self.policy.selector.matches(job.metadata.labels):
            return []
        uid, version = job.metadata.uid, version_of(job.metadata)
        known = self._jobs.get(uid) or _TrackedJob([])
        if known.is_gone or version < known.version:
            return []
        known.version = version
        recorded = {(record.condition, record.status, record.reason) for record in known.records}
        shown = translate.job_records(job, self.policy.workloads.of_job(job), deleted)
        if new := [r for r in shown if (r.condition, r.status, r.reason) not in recorded]:
            self._save_job(uid, known, new)
        return new

    def _save_job(self, uid: str, known: _TrackedJob, new: list[Job]) -> None:
        latest = {r.condition: replace(r, labels=None) for r in (*known.records, *new)}
        known.records = list(latest.values())
        self._jobs[uid] = known
        if known.is_gone:
            self._jobs.retire(uid)

    def _observe_owner(self, owner: OwnerObject, deleted: bool) -> list[Job]:
        kind = self.policy.workloads.owner_kind(owner.api_version, owner.kind)
        if kind is None:
            raise ValueError(f"{owner.kind} ({owner.api_version}) is not a known kind of owner")
        parent = owner.metadata.owner
        if parent and not (kind.is_queue or parent.kind == kind.part_of):
            parent = None
        is_known = self._known_workload(owner.metadata.uid)
        known = self._known_workload(parent.uid) if parent else None
        if not (is_known or known or self.policy.selector.matches(owner.metadata.labels)):
            return []
        if parent and parent.kind == "Pod":
            known = Membership()
        membership = known or self.policy.workloads.of_object(parent or reference_to(owner))
        return self.owners.observe(owner, kind, membership, deleted)

    def _observe_event(self, seen: EventObject, now: float) -> list[Record]:
        event = translate.event_record(seen)
        if event.count <= (self._counts.get(event.event_uid) or ("", 0))[1]:
            return []
        event.message = self.policy.redact.text(event.message)  # a failed probe's output is in it
        self._counts[event.event_uid] = seen.metadata.namespace, event.count
        if event.pod is None:
            self._keep_as_context(event)
            if event.namespace != CLUSTER:
                event.workload, event.workload_uid, *_ = self._workload_of(seen)
            return [event]
        if event.uid is None and (
            named := self.identities.named(event.namespace, event.pod, event.time)
        ):
            event.uid = named.uid
        uid = event.uid and self.identities.current_uid(event.uid)
        if uid and (tracked := self.pods.get(uid)):
            event.pod, event.uid = tracked.last.pod, uid
            event.node = tracked.last.node or event.node
            tracked.add_event(event)
            self.pods[uid] = tracked
        elif uid and (self._held_count < MAX_HELD_EVENTS or not self.policy.remembered_gone):
            self._held[uid] = [*(self._held.get(uid) or ()), event]
            self._held_count += 1
            self._due.setdefault(uid, now + SETTLE_SECONDS)
            return []
        return [event]

    def _workload_of(self, event: EventObject) -> Membership:
        subject = translate.subject_of(event)
        own = self._known_workload(subject.uid) or self.policy.workloads.of_object(subject)
        return self.owners.parent_of(event.metadata.namespace, own.workload) or own

    def _known_workload(self, uid: str | None) -> Membership | None:
        """The workload of an object that was seen, or whose pods were."""
        if job := self._jobs.get(uid or ""):
            return Membership(job.records[0].workload, job.records[0].workload_uid)
        return self.owners.membership(uid) or self._owners.get(uid or "")

    def _release_events(self, uid: str, tracked: TrackedPod | None = None) -> list[Event]:
        events = self._held.get(uid) or []
        self._held.discard(uid)
        self._held_count -= len(events)
        if tracked:
            for event in events:
                event.node = event.node or tracked.last.node
                tracked.add_event(event)
        return events
