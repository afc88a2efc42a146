"""From a target to its runs: the pods and the other records that belong to each."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from afterpod import times
from afterpod.archive.index import Block
from afterpod.query.archives import Archives
from afterpod.query.catalog import Catalog, number_attempts
from afterpod.query.keys import Keys
from afterpod.query.pods import CLOCK_SLACK_SECONDS, ArchivedPod
from afterpod.query.spans import Spans
from afterpod.query.targets import Target
from afterpod.records import Audit, Event, Gap, Job, Pod, Record, Reference, folder_of

# From an owner to its Jobs, from those to their pods, and from those to all their records.
MAX_LOOKUPS = 5
_ONE_RUN = ""
_JOB_ENDINGS = ("Complete", "Failed", "Deleted")


@dataclass(eq=False)
class Run:
    """One life of a workload, or all the pods that bore a name in one namespace."""

    target: Target
    catalog: Catalog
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
    def began(self) -> str:
        return min([*(pod.created for pod in self.pods), *(r.time for r in self.records)])

    @property
    def rank(self) -> tuple[str, int]:
        """Higher for a newer run. A name is as new as its latest bearer."""
        if self.is_pod and self.pods:
            return self.pods[-1].created, 0
        firsts = [*self.records, *(record for pod in self.pods for record in pod.records[:1])]
        return self.began[:19], min(map(self.catalog.order_of, firsts), default=0)


@dataclass
class Found:
    runs: list[Run]  # oldest first
    keys: Keys  # a new record that has none of these changes nothing


def _related(record: Record) -> Iterator[str | None]:
    """The keys of further records that can bear on this one."""
    if isinstance(record, Gap) and not record.uid:
        return
    yield record.pod
    if isinstance(record, Job):
        yield record.object.uid
    if isinstance(record, Pod):
        yield record.static_uid


def _load(archives: Archives, target: Target) -> tuple[Catalog, Keys]:
    keys, extents = target.keys, archives.extents("events")
    owners: set[str | None] = set()
    for _ in range(MAX_LOOKUPS):
        seen = list(archives.records(extents, keys))
        folders = {each.file.folder for each in seen}
        extents = [extent for extent in extents if extent.file.folder in folders]
        more: set[str | None] = set()
        for *_, record in seen:
            # An owner's uid also finds a pod's siblings, which are no reason to look further.
            if _is_about(record, target) or (target.kind and isinstance(record, Pod)):
                more.update(_related(record))
                if isinstance(record, Pod):
                    owners.update(o.uid for o in record.owners or () if o.kind == "Job")
                    more.update([record.workload] if target.kind else ())
            elif isinstance(record, Pod) and _is_owned_by(record, keys):
                more.update(_related(record))
            elif record.pod in keys.exact and isinstance(record, Pod):
                more.add(record.static_uid)
        wider = keys.including(more | owners if target.kind else more)
        if wider.exact == keys.exact:
            break
        keys = wider
    if not target.kind and (jobs := Keys(owners)):
        seen += [each for each in archives.records(extents, jobs) if not each.record.pod]
    return Catalog(seen), keys.including(owners)


def _is_owned_by(pod: Pod, keys: Keys) -> bool:
    return any(owner.uid in keys.exact for owner in pod.owners or ())


def _references(record: Record) -> list[Reference]:
    own = getattr(record, "object", None)
    return [*([own] if own else ()), *(getattr(record, "owners", None) or ())]


def _is_about(record: Record, target: Target) -> bool:
    references = _references(record)
    return (
        str(target) in (record.pod, record.uid, record.workload, record.workload_uid)
        or (isinstance(record, Pod) and record.static_uid == str(target))
        or any(map(target.names, references))
        or any(map(target.is_in, [record.pod, *(each.name for each in references)]))
    )


def _add_pods_with_only_lines(archives: Archives, catalog: Catalog, target: Target) -> None:
    known = [pod for pod in catalog.pods if pod.is_watched]
    if known and not any(pod.name == str(target) for pod in known):
        return

    def is_accounted_for(block: Block) -> bool:
        # Two pods cannot bear a name at once.
        return any(
            pod.created <= block.first and block.last <= (pod.ended or block.last)
            for pod in known
            if any(map(block.has, pod.uids))
        )

    keys = target.keys.including(pod.name for pod in catalog.pods if not pod.is_watched)
    with Spans(archives, archives.extents("logs"), keys) as spans:
        for span in spans.found:
            lines = [] if is_accounted_for(span.block) else spans.read(span)
            for ordered in (lines, lines[::-1]):  # the last and the first of each run
                runs = {(x.pod, x.uid, x.container, x.restart, x.container_id): x for x in ordered}
                for line in runs.values():
                    is_wanted = keys.match(line) and archives.scope.cluster in (None, line.cluster)
                    if line.pod and is_wanted:
                        catalog.learn_from_line(line)


def _run_of_owner(target: Target, references: list[Reference], job: str | None) -> str | None:
    for reference in filter(target.names, references):
        # A CronJob never ends: each of its Jobs is a run.
        return (job if reference.kind == "CronJob" else reference.uid) or _ONE_RUN
    return None


def _run_of_pod(pod: ArchivedPod, target: Target) -> str | None:
    job = pod.jobs[0] if pod.jobs else None
    if job and target.kind == "cronjob":
        return _run_of_owner(target, _references(job), job.object.uid)
    if str(target) in (pod.workload, pod.workload_uid):
        return pod.workload_uid or _ONE_RUN
    if target.is_in(pod.name):
        return _ONE_RUN
    return _run_of_owner(target, [*pod.owners, *(_references(job) if job else ())], None)


def _run_of_record(record: Record, target: Target, catalog: Catalog) -> str | None:
    subject: Reference | None = getattr(record, "object", None)
    job = next(iter(catalog.jobs.get(subject.uid, ())), None) if subject else None
    if job and target.kind == "cronjob":
        return _run_of_owner(target, _references(job), job.object.uid)
    if target.kind == "cronjob":
        return _ONE_RUN if _is_about(record, target) else None
    if str(target) in (record.workload, record.workload_uid):
        return record.workload_uid or _ONE_RUN
    by_owner = _run_of_owner(target, _references(job or record), None)
    return _ONE_RUN if by_owner is None and _is_about(record, target) else by_owner


def _runs_of_pods(catalog: Catalog, target: Target) -> list[Run]:
    runs: dict[tuple[str | None, str], Run] = {}

    def run_in(cluster: str | None, namespace: str) -> Run:
        new = Run(target, catalog, namespace, cluster, is_pod=True)
        return runs.setdefault((cluster, namespace), new)

    for pod in catalog.pods:
        if target.name in (pod.name, *pod.uids):
            run_in(pod.cluster, pod.namespace).pods.append(pod)
    for record in catalog.loose:
        if record.pod == target.name:
            run_in(record.cluster, record.namespace).records.append(record)
    for run in runs.values():
        owners = {owner.uid for pod in run.pods for owner in pod.owners}
        run.records += [r for r in catalog.loose if isinstance(r, Job) and r.object.uid in owners]
    return list(runs.values())


def _runs_of_workload(catalog: Catalog, target: Target) -> list[Run]:
    runs: dict[tuple[str | None, str, str], Run] = {}

    def run_in(cluster: str | None, namespace: str, uid: str) -> Run:
        new = Run(target, catalog, namespace, cluster, uid or None)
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
        run = runs.get((*place, uid)) or _run_at_the_time(record, uid, list(runs.values()))
        (run or run_in(*place, uid)).records.append(record)
    for run in runs.values():
        run.records.sort(key=catalog.order_of)
    return list(runs.values())


def _run_at_the_time(record: Record, uid: str, runs: list[Run]) -> Run | None:
    """For a record that names no known run. None if it is the sign of another run."""
    here = [
        run for run in runs if (run.cluster, run.namespace) == (record.cluster, record.namespace)
    ]
    soon = times.shifted(record.time, CLOCK_SLACK_SECONDS)
    begun = [run for run in here if run.began <= soon]
    run = max(begun, key=lambda each: each.rank) if begun else None
    if run is None:
        return next((each for each in here if each.uid is None), None)
    if isinstance(record, Event) and uid and run.uid and record.object.uid == uid:
        kinds = {owner.kind for pod in run.pods for owner in pod.owners}
        kinds |= {each.kind for other in run.records for each in _references(other)}
        return None if record.object.kind in kinds and record.object.kind != "PodGroup" else run
    if isinstance(record, Audit) and record.verb == "create" and record.object and run.uid:
        # A refused Job has no uid. While its namesake exists, the refusal is about that one.
        gone = [r.time for r in run.records if isinstance(r, Job) and r.condition == "Deleted"]
        return None if record.object.kind == "Job" and gone and max(gone) <= record.time else run
    return run


def find(archives: Archives, target: Target) -> Found:
    """All runs that began by `--until`, each with the pods that the scope picks."""
    catalog, keys = _load(archives, target)
    _add_pods_with_only_lines(archives, catalog, target)
    runs = [] if target.kind else _runs_of_pods(catalog, target)
    scope = archives.scope
    picked = []
    for run in runs or _runs_of_workload(catalog, target):
        everyone = catalog.by_creation(run.pods)
        number_attempts(everyone)
        run.pods = [
            p for p in everyone if p.is_picked_by(scope) and scope.overlaps(p.created, None)
        ]
        run.is_narrowed = len(run.pods) < len(everyone)
        is_kept = not everyone and not scope.picks_pods and scope.overlaps(run.began, None)
        if run.pods or is_kept:
            picked.append(run)
    names = (key for run in picked for pod in run.pods for key in (pod.name, *pod.uids))
    return Found(sorted(picked, key=lambda run: run.rank), keys.including(names))


def folders_of(pods: list[ArchivedPod]) -> set[str]:
    return {folder_of(pod.namespace) for pod in pods}


def still_active(runs: list[Run], since: str | None) -> list[Run]:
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
