"""Puts pods into the workload of an owner that they do not name themselves.

A RayJob's pods name only their RayCluster or their submitter's Job. An MPIJob's launcher, and the
pods of an older JobSet, name their workload but not its uid. A SparkApplication submits a new
application for each retry.
"""

from collections.abc import Iterable

from afterpod.history.owner_reports import ray_cluster_of
from afterpod.query.pods import ArchivedPod
from afterpod.records import Event, Job, Record

_Workload = tuple[str | None, str | None]  # with its uid


def _parent(job: Job) -> _Workload | None:
    for owner in job.owners or ():
        name = f"{owner.kind}/{owner.name}".lower()
        if owner.kind == "RayJob" or (name == job.workload and not job.workload_uid):
            return name, owner.uid
    return None


def link_to_owners(pods: list[ArchivedPod], records: list[Record]) -> None:
    """Rewrites the workload of the pods, and of the records about owners, in place."""
    by_uid: dict[str | None, _Workload] = {}
    by_name: dict[tuple[str | None, str, str | None], _Workload] = {}
    for pod in pods:
        for owner in pod.owners:
            if owner.kind == "SparkApplication" and pod.workload_uid:
                by_uid[pod.workload_uid] = pod.workload, owner.uid
    for record in records:
        if isinstance(record, Job | Event) and record.object.kind == "SparkApplication":
            by_uid[record.object.uid] = record.workload, record.object.uid
        elif cluster := ray_cluster_of(record):
            key = record.cluster, record.namespace, cluster
            by_name[key] = record.workload, record.workload_uid
        elif isinstance(record, Job) and record.object.kind == "Job" and (found := _parent(record)):
            by_uid[record.object.uid] = found
    if not (by_uid or by_name):
        return

    def relink(item: ArchivedPod | Record, uids: Iterable[str | None]) -> None:
        parents = (
            by_name.get((item.cluster, item.namespace, item.workload)),
            *map(by_uid.get, uids),
        )
        if parent := next(filter(None, parents), None):
            item.workload, item.workload_uid = parent

    for pod in pods:
        relink(pod, [pod.workload_uid, *(owner.uid for owner in pod.owners)])
    for record in records:
        if isinstance(record, Job | Event):
            relink(
                record, [record.object.uid, *(o.uid for o in getattr(record, "owners", None) or ())]
            )
