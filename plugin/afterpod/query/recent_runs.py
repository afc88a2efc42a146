"""Loads the runs that have just changed, in memory that does not grow with their history."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from afterpod.history.systems import system_of
from afterpod.query.archives import Access, Archives
from afterpod.query.loader import Loader
from afterpod.runs.keys import Keys, reader_for
from afterpod.runs.record_set import number_attempts
from afterpod.runs.rows import OPEN
from afterpod.runs.scope import Scope, TimeRange
from afterpod.runs.targets import Target
from afterpod.runs.workload_runs import WorkloadRun, runs_of_workloads


def is_service(workload: str | None) -> bool:
    """Whether it runs until it is deleted. A RayCluster's work is that of its RayJob, if any."""
    return system_of(workload).is_service or (workload or "").startswith("raycluster/")


def uids_of(run: WorkloadRun) -> set[str | None]:
    """The uids of the run's pods and owners."""
    owners = (getattr(record, "object", None) for record in run.records)
    return {run.uid, *(pod.uid for pod in run.pods), *(o.uid for o in owners if o)} - {None}


def _first_record(archives: Archives, uids: Iterable[str | None]) -> str:
    """A time before which there is no record with one of these uids."""
    keys, first = Keys(uids), OPEN
    for file in archives.files("events", keys=keys):
        with archives.skipping_errors(file.path), reader_for(file, keys) as reader:
            first = min([first, *(b.first for b in reader.all_blocks() if keys.in_block(b))])
    return first


def load_runs(
    roots: Sequence[Path],
    folder: str,
    names: Collection[str],
    uids: set[str],
    warn: Callable[[str], None],
) -> tuple[Archives, list[WorkloadRun]]:
    """Load the runs in one namespace that involve one of `uids`.

    `names` are their workloads, and the uids of bare pods.
    """
    archives = Archives(Scope(namespace=(folder,)), Access(tuple(roots)), warn, must_exist=False)
    first = _first_record(archives, uids)
    while True:
        record_set = Loader(archives, Keys(names), {folder: TimeRange(first)}, True).load()
        runs = list(runs_of_workloads(record_set, record_set.pods, record_set.unassigned))
        runs += [
            WorkloadRun(Target(p.name), record_set, p.namespace, p.cluster, is_pod=True, pods=[p])
            for p in record_set.pods
            if p.is_watched and not p.workload
        ]
        runs = [run for run in runs if uids & uids_of(run)]
        # The run, or another of its pods, can have begun before the records that are new.
        earlier = [run.uid for run in runs] + [p.uid for r in runs for p in r.pods if not p.first]
        is_unbounded = any(not (r.uid or r.is_pod or is_service(r.title)) for r in runs)
        if (beginning := "0" if is_unbounded else _first_record(archives, earlier)) >= first:
            break
        first = beginning
    for run in runs:
        number_attempts(run.pods)
    return archives, runs
