"""Says which records `purge` removes, and whose logs retention keeps, going by the rows of `ls`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from afterpod.history.objects import Selector
from afterpod.query import listing
from afterpod.query.archives import Archives
from afterpod.query.lookup import find, has_many_runs
from afterpod.query.model import ListOptions, Row, Target
from afterpod.records import Job
from afterpod.runs.pods import ArchivedPod

# Bounds the memory for their records.
PODS_AT_ONCE = 1000


class Identities(NamedTuple):
    """What the records of some pods are known by. An early line has only its container's id."""

    keys: set[str]  # uids, and the names of workloads
    pod_names: set[str]
    container_ids: set[str]

    def add(self, pods: Iterable[ArchivedPod]) -> None:
        for pod in pods:
            self.keys.update(pod.uids)
            self.pod_names.add(pod.name)
            self.container_ids.update(pod.container_ids, (c.id for c in pod.containers if c.id))


def _pods_of(archives: Archives, rows: Iterable[Row]) -> Iterator[ArchivedPod]:
    with_pods = (row for row in rows if row.pod)
    while part := list(islice(with_pods, PODS_AT_ONCE)):
        yield from listing.load_pods(archives, part)[1]


def _labelled_owners(archives: Archives, target: Target | None, selector: Selector) -> set[str]:
    return {
        record.object.uid
        for record in archives.search(None, wanted_line=lambda line: b'"kind":"job"' in line)
        if isinstance(record, Job) and record.object.uid and record.labels is not None
        if selector.matches(record.labels) and (target is None or target.is_subject_of(record))
    }


def to_purge(archives: Archives, target: Target | None) -> Identities:
    """Identify all runs of the target in one namespace, or what has the scope's labels."""
    (folder,), selector = archives.scope.namespace, archives.scope.selector
    archives = archives.with_scope(replace(archives.scope, selector=Selector()), warns=True)
    found = Identities(set(), set(), set())
    is_listed = target is None or has_many_runs(archives, target, folder)
    runs = find(archives, target, is_exact=True).runs if target and not is_listed else []
    rows = list(listing.rows(archives, target, ListOptions(diagnose=False))) if is_listed else []
    pods: Iterable[ArchivedPod] = [pod for run in runs for pod in run.pods]
    if selector:
        found.keys.update(_labelled_owners(archives, target, selector))
        rows = [r for r in rows if r.workload_uid in found.keys or selector.matches(r.labels)]
        pods = [p for p in pods if p.workload_uid in found.keys or selector.matches(p.labels)]
    elif target:
        owners = [getattr(r, "object", None) for run in runs if not run.is_pod for r in run.records]
        uids = [*(o and o.uid for o in owners), *(run.uid for run in runs)]
        found.keys.update(filter(None, [*uids, *(row.workload_uid for row in rows)]))
        found.keys.update(key.lower() for key in target.keys.exact)
        # Lines that name the workload go by that key, and do not make a pod's status the target's.
        pods = [pod for pod in pods if pod.records or pod.workload not in found.keys]
    found.add(pods)
    found.add(_pods_of(archives, rows))
    return found


def failed_among(archives: Archives, names: set[str]) -> Identities:
    """Identify those of the pods that `ls --failed` lists, or that had a container fail."""
    rows = listing.rows(archives, None, ListOptions(diagnose=False))
    named = (row for row in rows if row.pod in names and (row.has_failed or row.restarts))
    found = Identities(set(), set(), set())
    found.add(_pods_of(archives, named))
    return found
