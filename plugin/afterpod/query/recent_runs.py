"""Loads the runs that have just changed, from as few days of files as hold them whole."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from afterpod.archive.layout import Family, File
from afterpod.history.owner_reports import CREATED, ray_cluster_of
from afterpod.query.archives import Access, Archives, StoredRecord
from afterpod.query.log_evidence import connect_logs
from afterpod.query.lookup import missing_jobs
from afterpod.query.pod_context import add_context
from afterpod.records import Job, Pod
from afterpod.runs.keys import Keys
from afterpod.runs.pods import SERVICES
from afterpod.runs.record_set import RecordSet, number_attempts
from afterpod.runs.scope import Scope
from afterpod.runs.targets import Target
from afterpod.runs.workload_runs import WorkloadRun, runs_of_workloads
from afterpod.runtime import times

# How many days back to look, one try after the other. The last try reads every file.
DAYS_BACK = (1, 15)


class RecentArchive(Archives):
    """One namespace of some archives, without the files that were closed before a given day."""

    def __init__(
        self, roots: Sequence[Path], namespace: str, first_day: str, warn: Callable[[str], None]
    ) -> None:
        super().__init__(Scope(namespace=(namespace,)), Access(tuple(roots)), warn, False)
        self._first_day = first_day

    def files(self, family: Family, folders: Iterable[str] | None = None) -> list[File]:
        return [file for file in super().files(family, folders) if file.day >= self._first_day]


def is_service(workload: str | None) -> bool:
    """Whether it runs until it is deleted. A RayCluster's work is that of its RayJob, if any."""
    return (workload or "").startswith((*SERVICES, "raycluster/"))


def uids_of(run: WorkloadRun) -> set[str | None]:
    """The uids of the run's pods and owners."""
    owners = (getattr(record, "object", None) for record in run.records)
    return {run.uid, *(pod.uid for pod in run.pods), *(o.uid for o in owners if o)} - {None}


def _linked_keys(stored: list[StoredRecord]) -> Iterator[str | None]:
    for *_, record in stored:
        yield ray_cluster_of(record)
        if isinstance(record, Pod):
            yield from (record.uid, record.pod)
        elif isinstance(record, Job):
            yield record.object.uid
            yield from (f"rayjob/{o.name}" for o in record.owners or () if o.kind == "RayJob")


def _record_set(archives: Archives, subjects: Iterable[str]) -> RecordSet:
    keys, extents = Keys(subjects), archives.extents("events")
    stored: list[StoredRecord] = []
    searched: frozenset[str] = frozenset()
    while keys.exact != searched:
        stored, searched = list(archives.records(extents, keys)), keys.exact
        keys = keys.including(_linked_keys(stored))
    stored += [e for e in archives.records(extents, missing_jobs(stored)) if not e.record.pod]
    return connect_logs(archives, add_context(archives, RecordSet(stored)))


def _runs(record_set: RecordSet) -> Iterator[WorkloadRun]:
    for run in runs_of_workloads(record_set, lambda *_: True):
        number_attempts(run.pods)
        yield run
    for pod in record_set.pods:
        if not pod.workload and pod.is_watched:
            place = pod.namespace, pod.cluster
            yield WorkloadRun(Target(pod.name), record_set, *place, is_pod=True, pods=[pod])


def _has_beginning(run: WorkloadRun) -> bool:
    """Whether no earlier file can hold a record that bears on the run."""
    if not all(pod.first for pod in run.pods if pod.is_watched):
        return False
    if run.is_pod or is_service(run.title) or any(pod.uid == run.uid for pod in run.pods):
        return True
    return any(job.condition == CREATED for job in run.record_set.jobs.get(run.uid, ()))


def load_runs(
    roots: Sequence[Path],
    namespace: str,
    subjects: Collection[str],
    uids: set[str],
    warn: Callable[[str], None],
) -> tuple[Archives, list[WorkloadRun]]:
    """Load the runs that involve one of `uids`. `subjects` are workloads, and bare pods' uids."""
    today = times.now()
    for first_day in (*(times.shifted(today, -86400 * days)[:10] for days in DAYS_BACK), ""):
        archives = RecentArchive(roots, namespace, first_day, warn)
        runs = [run for run in _runs(_record_set(archives, subjects)) if uids & uids_of(run)]
        is_whole = all(map(_has_beginning, runs)) and uids <= set().union(*map(uids_of, runs))
        if is_whole or not any(f.day < first_day for f in Archives.files(archives, "events")):
            break
    return archives, runs
