"""Groups a target's pods and other records into runs, since a workload's name gets reused."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from afterpod.history.owner_reports import (
    CREATED,
    DELETED,
    QUEUE_STATES,
    created_pod_of,
    reports_in,
)
from afterpod.history.systems import NAMESAKES
from afterpod.records import Audit, Event, Job, Record, Reference
from afterpod.runs.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS, ArchivedPod
from afterpod.runs.record_set import RecordSet
from afterpod.runs.rows import OPEN
from afterpod.runs.targets import Target, references_of
from afterpod.runtime import times

# For a workload whose records carry no uid of its own.
_ONE_RUN = ""


@dataclass(eq=False)
class WorkloadRun:
    """One run of a workload, or all the pods that had a given name in one namespace."""

    target: Target
    record_set: RecordSet
    namespace: str
    cluster: str | None
    uid: str | None = None
    is_pod: bool = False
    pods: list[ArchivedPod] = field(default_factory=list)  # oldest first
    records: list[Record] = field(default_factory=list)  # about its owners, and refusals
    is_narrowed: bool = False  # the query selects only some of its pods

    @property
    def title(self) -> str:
        if self.is_pod:
            return f"pod/{self.pods[0].name if self.pods else self.target.name}"
        if self.target.kind:
            return str(self.target)
        workloads = [*(p.workload for p in self.pods), *(r.workload for r in self.records)]
        return next(filter(None, workloads), self.target.name)

    @property
    def unseen_pods(self) -> list[str]:
        """The pods that its owner reports creating, but that the archive has no status of."""
        created = set(filter(None, map(created_pod_of, self.records)))
        return [] if self.is_narrowed else sorted(created - {pod.name for pod in self.pods})

    def older_runs(self, is_active: bool = False) -> int:
        """How many runs of its name were not loaded, or how many of those are in the period."""
        older = self.record_set.older_runs.values()
        return sum(each.active if is_active else each.total for each in older)

    @property
    def began(self) -> str:
        return min([*(pod.created for pod in self.pods), *(r.time for r in self.records)])

    @property
    def rank(self) -> tuple[str, int]:
        """A sort key that is higher for a newer run. For a pod name, the newest pod decides."""
        if self.is_pod and self.pods:
            return self.pods[-1].created, 0
        firsts = [*self.records, *(record for pod in self.pods for record in pod.records[:1])]
        return self.began[:19], min(map(self.record_set.order_of, firsts), default=0)


class _Ranked(NamedTuple):
    rank: tuple[str, int]
    number: int  # which breaks ties
    began: str
    run: WorkloadRun


class _Ranking:
    """The runs of one namespace, kept in order of rank while records are added to them."""

    def __init__(self) -> None:
        self._ordered: list[_Ranked] = []
        self._by_run: dict[WorkloadRun, _Ranked] = {}

    def place(self, run: WorkloadRun) -> None:
        if was := self._by_run.get(run):
            del self._ordered[bisect.bisect_left(self._ordered, was[:2])]
        number = was.number if was else len(self._by_run)
        self._by_run[run] = _Ranked(run.rank, number, run.began, run)
        bisect.insort(self._ordered, self._by_run[run])

    def add_record(self, run: WorkloadRun, record: Record) -> None:
        was = self._by_run.get(run) if run.records else None
        run.records.append(record)
        if not was or record.time < was.began or run.record_set.order_of(record) < was.rank[1]:
            self.place(run)

    def around(
        self, time: str, since: str, until: str
    ) -> tuple[WorkloadRun | None, WorkloadRun | None]:
        """Of the runs that began in the period, the last to begin by `time` and the next one."""
        ordered = self._ordered
        # Within one second, the rank does not follow the time.
        low = bisect.bisect_left(ordered, time[:19], key=lambda each: each.rank[0])
        high = bisect.bisect_right(ordered, time[:19], key=lambda each: each.rank[0])
        before = map(ordered.__getitem__, reversed(range(high)))
        after = map(ordered.__getitem__, range(low, len(ordered)))
        return (
            next((x.run for x in before if since <= x.began <= min(time, until)), None),
            next((x.run for x in after if x.began > time and since <= x.began <= until), None),
        )


def _run_of_owner(target: Target, references: list[Reference], job: str | None) -> str | None:
    for reference in filter(target.names, references):
        # A CronJob never ends: each of its Jobs is a run.
        return (job if reference.kind == "CronJob" else reference.uid) or _ONE_RUN
    return None


def _run_of_pod(pod: ArchivedPod, target: Target) -> str | None:
    job = pod.jobs[0] if pod.jobs else None
    if job and target.kind == "cronjob":
        return _run_of_owner(target, references_of(job), job.object.uid)
    if str(target) in (pod.workload, pod.workload_uid):
        return pod.workload_uid or _ONE_RUN
    if pod.first and str(target) in (pod.first.workload, pod.first.workload_uid):
        return pod.first.workload_uid or _ONE_RUN  # before `owner_links` moved it
    if target.is_in(pod.name):
        return _ONE_RUN
    return _run_of_owner(target, [*pod.owners, *(references_of(job) if job else ())], None)


def _run_of_record(record: Record, target: Target, record_set: RecordSet) -> str | None:
    subject: Reference | None = getattr(record, "object", None)
    job = next(iter(record_set.jobs.get(subject.uid, ())), None) if subject else None
    if job and target.kind == "cronjob":
        return _run_of_owner(target, references_of(job), job.object.uid)
    if target.kind == "cronjob":
        return _ONE_RUN if target.is_subject_of(record) else None
    if str(target) in (record.workload, record.workload_uid):
        return record.workload_uid or _ONE_RUN
    by_owner = _run_of_owner(target, references_of(job or record), None)
    return _ONE_RUN if by_owner is None and target.is_subject_of(record) else by_owner


def _runs_of_pods(record_set: RecordSet, target: Target) -> list[WorkloadRun]:
    runs: dict[tuple[str | None, str], WorkloadRun] = {}

    def run_in(cluster: str | None, namespace: str) -> WorkloadRun:
        new = WorkloadRun(target, record_set, namespace, cluster, is_pod=True)
        return runs.setdefault((cluster, namespace), new)

    for pod in record_set.pods:
        if target.name in (pod.name, *pod.uids):
            run_in(pod.cluster, pod.namespace).pods.append(pod)
    for record in record_set.unassigned:
        if record.pod == target.name:
            run_in(record.cluster, record.namespace).records.append(record)
    for (namespace, name), gaps in record_set.shared_gaps.items():
        if name == target.name and not any(place[1] == namespace for place in runs):
            run_in(None, namespace).records += gaps  # all that is left of it
    for run in runs.values():
        owners = {owner.uid for pod in run.pods for owner in pod.owners}
        run.records += [
            r for r in record_set.unassigned if isinstance(r, Job) and r.object.uid in owners
        ]
    return list(runs.values())


def _runs_of_workload(
    record_set: RecordSet, target: Target, pods: list[ArchivedPod], records: list[Record]
) -> list[WorkloadRun]:
    runs: dict[tuple[str | None, str, str], WorkloadRun] = {}

    def run_in(cluster: str | None, namespace: str, uid: str) -> WorkloadRun:
        new = WorkloadRun(target, record_set, namespace, cluster, uid or None)
        return runs.setdefault((cluster, namespace, uid), new)

    for pod in pods:
        if (uid := _run_of_pod(pod, target)) is not None:
            run_in(pod.cluster, pod.namespace, uid).pods.append(pod)
    unassigned = []
    for record in records:
        if (uid := _run_of_record(record, target, record_set)) is None:
            continue
        place = record.cluster, record.namespace
        if (*place, uid) in runs or (uid and isinstance(record, Job)):
            run_in(*place, uid).records.append(record)
        else:
            unassigned.append((record, uid))
    rankings: dict[tuple[str | None, str], _Ranking] = defaultdict(_Ranking)
    for run in runs.values() if unassigned else ():
        rankings[run.cluster, run.namespace].place(run)
    for record, uid in sorted(unassigned, key=lambda pair: pair[0].time):
        place = record.cluster, record.namespace
        ranking = rankings[place]
        found = runs.get((*place, uid)) or _run_by_time(record, uid, ranking, record_set)
        if found is None:
            new = WorkloadRun(target, record_set, record.namespace, record.cluster, uid or None)
            found = runs.setdefault((*place, uid or record.time), new)
        ranking.add_record(found, record)
    for run in runs.values():
        run.records.sort(key=record_set.order_of)
    return list(runs.values())


def _namesake_period(record: Record, record_set: RecordSet) -> tuple[str, str]:
    """When the record's `System.namesake`, if any, existed. Its runs began then."""
    if not (isinstance(record, Job | Event) and record.object.kind in NAMESAKES):
        return "0", "9"
    life = {job.condition: job.time for job in record_set.jobs.get(record.object.uid, ())}
    return life.get(CREATED, "0"), life.get(DELETED, "9")


def _run_by_time(
    record: Record, uid: str, ranking: _Ranking, record_set: RecordSet
) -> WorkloadRun | None:
    """Finds the run of a record that names no known one. None if it starts a new run."""
    soon = times.shifted(record.time, CLOCK_SLACK_SECONDS)
    run, upcoming = ranking.around(soon, *_namesake_period(record, record_set))
    if isinstance(record, Audit) and record.verb == "create":
        # A refused object has no uid. It is a new run, unless one of its name still exists.
        return None if run is None or (run.uid and _was_gone(run, record.time)) else run
    if isinstance(record, Event) and uid and record.object.uid == uid:
        neighbour = run or upcoming
        if neighbour and neighbour.uid and record.object.kind in _owner_kinds(neighbour):
            return None
    # An owner has Events before it has pods, such as while its gang waits to be scheduled.
    if run and upcoming and _was_gone(run, times.shifted(record.time, -TRAILING_SECONDS)):
        return upcoming
    return run or upcoming


def _owner_kinds(run: WorkloadRun) -> set[str]:
    owners = [owner for pod in run.pods for owner in pod.owners]
    owners += [each for record in run.records for each in references_of(record)]
    return {owner.kind for owner in owners if owner.uid == run.uid}


def _was_gone(run: WorkloadRun, time: str) -> bool:
    jobs = [record for record in run.records if isinstance(record, Job)]
    gone = {job.object.uid for job in jobs if job.condition == "Deleted" and job.time <= time}
    if any(job.object.uid not in gone for job in jobs):
        return False
    return bool(jobs or run.pods) and all((pod.last_active or "9") <= time for pod in run.pods)


def runs_in(record_set: RecordSet, target: Target) -> list[WorkloadRun]:
    by_pod = [] if target.kind else _runs_of_pods(record_set, target)
    return by_pod or _runs_of_workload(record_set, target, record_set.pods, record_set.unassigned)


def has_replicas(workload: str | None) -> bool:
    """Whether its pods come and go for as long as it exists, each with no bearing on the others."""
    return (workload or "").startswith(("deployment/", "replicaset/", "statefulset/", "daemonset/"))


def runs_of_workloads(
    record_set: RecordSet, pods: list[ArchivedPod], records: list[Record]
) -> Iterator[WorkloadRun]:
    """Yields the runs of each workload that these pods and other records name."""
    groups: dict[str | None, tuple[list[ArchivedPod], list[Record]]] = defaultdict(lambda: ([], []))
    for pod in record_set.by_creation(pods):
        groups[pod.workload][0].append(pod)
    for record in records:
        groups[record.workload][1].append(record)
    for workload, group in groups.items():
        if workload:
            kind, _, name = workload.partition("/")
            yield from _runs_of_workload(record_set, Target(name, kind), *group)


def _is_open(records: list[Job]) -> bool:
    """Whether the Job or other owner that these records are about has yet to end."""
    reports = [report for report in reports_in(records) if report.state not in QUEUE_STATES]
    is_over = any(r.is_final for r in reports) or any(r.condition == DELETED for r in records)
    return bool(reports) and not is_over


def last_active(run: WorkloadRun) -> str:
    """When a pod or an owner of the run was last at work, or OPEN if one still is."""
    owners = {record.object.uid for record in run.records if isinstance(record, Job)}
    if not run.is_pod and any(_is_open(run.record_set.jobs[uid]) for uid in owners):
        return OPEN
    records = () if run.is_pod and run.pods else run.records
    return max([*(pod.last_active or OPEN for pod in run.pods), *(r.time for r in records)])


def still_active(runs: list[WorkloadRun], since: str | None) -> list[WorkloadRun]:
    """Leaves out the runs, and the earlier pods of a name, that had ended before `since`."""
    if since is None:
        return runs
    return [
        replace(run, pods=[p for p in run.pods if (p.last_active or OPEN) >= since])
        if run.is_pod
        else run
        for run in runs
        if last_active(run) >= since
    ]
