"""Groups a target's pods and other records into runs, since a workload's name gets reused."""

import re
from dataclasses import dataclass, field, replace

from afterpod.query.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS, ArchivedPod
from afterpod.query.record_set import RecordSet
from afterpod.query.targets import Target, references_of
from afterpod.records import Audit, Event, Job, Record, Reference
from afterpod.runtime import times

# For a workload whose records carry no uid of its own.
_ONE_RUN = ""
_CREATED_POD = re.compile(r"Created pod: (\S+)")
_JOB_ENDINGS = ("Complete", "Failed", "Deleted")


@dataclass(eq=False)
class WorkloadRun:
    """One life of a workload, or all the pods that bore a name in one namespace."""

    target: Target
    catalog: RecordSet
    namespace: str
    cluster: str | None
    uid: str | None = None
    is_pod: bool = False
    pods: list[ArchivedPod] = field(default_factory=list)  # oldest first
    records: list[Record] = field(default_factory=list)  # about its owners, and refusals
    is_narrowed: bool = False  # some of its pods were not picked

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
        """Those that its owner says it made, and of which the archive has no status."""
        events = (record for record in self.records if isinstance(record, Event))
        made = {said[1] for event in events if (said := _CREATED_POD.search(event.message))}
        return [] if self.is_narrowed else sorted(made - {pod.name for pod in self.pods})

    @property
    def began(self) -> str:
        return min([*(pod.created for pod in self.pods), *(r.time for r in self.records)])

    @property
    def rank(self) -> tuple[str, int]:
        """Higher for a newer run. A name is as new as its latest bearer."""
        if self.is_pod and self.pods:
            return self.pods[-1].created, 0
        firsts = [*self.records, *(record for pod in self.pods for record in pod.records[:1])]
        return self.began[:19], min(map(self.catalog.order_of, firsts), default=0)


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
    if target.is_in(pod.name):
        return _ONE_RUN
    return _run_of_owner(target, [*pod.owners, *(references_of(job) if job else ())], None)


def _run_of_record(record: Record, target: Target, catalog: RecordSet) -> str | None:
    subject: Reference | None = getattr(record, "object", None)
    job = next(iter(catalog.jobs.get(subject.uid, ())), None) if subject else None
    if job and target.kind == "cronjob":
        return _run_of_owner(target, references_of(job), job.object.uid)
    if target.kind == "cronjob":
        return _ONE_RUN if target.is_subject_of(record) else None
    if str(target) in (record.workload, record.workload_uid):
        return record.workload_uid or _ONE_RUN
    by_owner = _run_of_owner(target, references_of(job or record), None)
    return _ONE_RUN if by_owner is None and target.is_subject_of(record) else by_owner


def _runs_of_pods(catalog: RecordSet, target: Target) -> list[WorkloadRun]:
    runs: dict[tuple[str | None, str], WorkloadRun] = {}

    def run_in(cluster: str | None, namespace: str) -> WorkloadRun:
        new = WorkloadRun(target, catalog, namespace, cluster, is_pod=True)
        return runs.setdefault((cluster, namespace), new)

    for pod in catalog.pods:
        if target.name in (pod.name, *pod.uids):
            run_in(pod.cluster, pod.namespace).pods.append(pod)
    for record in catalog.loose:
        if record.pod == target.name:
            run_in(record.cluster, record.namespace).records.append(record)
    for (namespace, name), gaps in catalog.shared_gaps.items():
        if name == target.name and not any(place[1] == namespace for place in runs):
            run_in(None, namespace).records += gaps  # all that is left of it
    for run in runs.values():
        owners = {owner.uid for pod in run.pods for owner in pod.owners}
        run.records += [r for r in catalog.loose if isinstance(r, Job) and r.object.uid in owners]
    return list(runs.values())


def _runs_of_workload(catalog: RecordSet, target: Target) -> list[WorkloadRun]:
    runs: dict[tuple[str | None, str, str], WorkloadRun] = {}

    def run_in(cluster: str | None, namespace: str, uid: str) -> WorkloadRun:
        new = WorkloadRun(target, catalog, namespace, cluster, uid or None)
        return runs.setdefault((cluster, namespace, uid), new)

    for pod in catalog.pods:
        if (uid := _run_of_pod(pod, target)) is not None:
            run_in(pod.cluster, pod.namespace, uid).pods.append(pod)
    unsure = []
    for record in catalog.loose:
        if (uid := _run_of_record(record, target, catalog)) is None:
            continue
        place = record.cluster, record.namespace
        if (*place, uid) in runs or (uid and isinstance(record, Job)):
            run_in(*place, uid).records.append(record)
        else:
            unsure.append((record, uid))
    for record, uid in sorted(unsure, key=lambda pair: pair[0].time):
        place = record.cluster, record.namespace
        here = [run for key, run in runs.items() if key[:2] == place]
        run = runs.get((*place, uid)) or _run_at_the_time(record, uid, here)
        if run is None:
            run = runs[*place, uid or record.time] = WorkloadRun(
                target, catalog, record.namespace, record.cluster, uid or None
            )
        run.records.append(record)
    for run in runs.values():
        run.records.sort(key=catalog.order_of)
    return list(runs.values())


def _run_at_the_time(record: Record, uid: str, runs: list[WorkloadRun]) -> WorkloadRun | None:
    """For a record that names no known run. None if it is the sign of another run."""
    soon = times.shifted(record.time, CLOCK_SLACK_SECONDS)
    ranked = sorted(runs, key=lambda run: run.rank)
    run = next((run for run in reversed(ranked) if run.began <= soon), None)
    upcoming = next((run for run in ranked if run.began > soon), None)
    if isinstance(record, Audit) and record.verb == "create":
        # What was refused has no uid. It is a new run, unless its namesake still exists.
        return None if run is None or (run.uid and _was_gone(run, record.time)) else run
    if isinstance(record, Event) and uid and record.object.uid == uid:
        neighbour = run or upcoming
        if neighbour and neighbour.uid and record.object.kind in _owner_kinds(neighbour):
            return None
    # An owner is talked about before it has pods, as while its gang waits for room.
    is_long_over = run is None or _was_gone(run, times.shifted(record.time, -TRAILING_SECONDS))
    return (upcoming if is_long_over else None) or run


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


def runs_in(catalog: RecordSet, target: Target) -> list[WorkloadRun]:
    by_pod = [] if target.kind else _runs_of_pods(catalog, target)
    return by_pod or _runs_of_workload(catalog, target)


def still_active(runs: list[WorkloadRun], since: str | None) -> list[WorkloadRun]:
    """Without the runs, and the earlier bearers of a pod's name, that were over by then."""
    if since is None:
        return runs
    active = []
    for run in runs:
        pods = [pod for pod in run.pods if (pod.last_active or since) >= since]
        is_open = not run.is_pod and any(
            not any(job.condition in _JOB_ENDINGS for job in run.catalog.jobs[record.object.uid])
            for record in run.records
            if isinstance(record, Job)
        )
        is_told_of = (not run.is_pod or not run.pods) and any(r.time >= since for r in run.records)
        if pods or is_open or is_told_of:
            active.append(replace(run, pods=pods) if run.is_pod else run)
    return active
