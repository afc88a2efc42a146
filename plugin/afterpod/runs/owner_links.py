"""Puts pods into the workload of an owner that they do not name themselves.

A RayJob's pods name only their RayCluster or their submitter's Job. An MPIJob's launcher, and the
pods of an older JobSet, name their workload but not its uid. A SparkApplication submits a new
application for each retry.
"""

from collections.abc import Iterable

from afterpod.history.owner_reports import PARTS, created_pod_of, ray_cluster_of
from afterpod.records import Event, Job, Record
from afterpod.runs.pods import ArchivedPod

_Workload = tuple[str | None, str | None]  # with its uid


def _parent(job: Job) -> _Workload | None:
    for owner in job.owners or ():
        name = f"{owner.kind}/{owner.name}".lower()
        if owner.kind == "RayJob" or (name == job.workload and not job.workload_uid):
            return name, owner.uid
    return None


def _spark_applications(
    pods: list[ArchivedPod], records: list[Record]
) -> dict[str | None, _Workload]:
    """Maps each submission's id, and each SparkApplication's uid, to that SparkApplication."""
    found: dict[str | None, _Workload] = {}
    for pod in pods:
        for owner in pod.owners:
            if owner.kind == "SparkApplication" and pod.workload_uid:
                found[pod.workload_uid] = found[owner.uid] = f"spark/{owner.name}", owner.uid
    # Where its pods name no owner, only the time can tie it to them.
    unowned = {pod.workload for pod in pods if pod.workload_uid not in found}
    for record in (record for record in records if isinstance(record, Job | Event)):
        if record.object.kind == "SparkApplication" and record.workload not in unowned:
            found[record.object.uid] = record.workload, record.object.uid
    return found


def _link_by_events(pods: list[ArchivedPod], records: list[Record]) -> None:
    """Gives a pod that has no status the workload of the owner that reports creating it."""
    orphans = {
        (p.cluster, p.namespace, p.name): p for p in pods if not (p.workload or p.is_watched)
    }
    for record in records if orphans else ():
        if pod := orphans.get((record.cluster, record.namespace, created_pod_of(record) or "")):
            pod.workload, pod.workload_uid = record.workload, record.workload_uid


def link_to_owners(pods: list[ArchivedPod], records: list[Record]) -> None:
    """Rewrites the workload of the pods, and of the records about owners, in place."""
    _link_by_events(pods, records)
    by_uid = _spark_applications(pods, records)
    by_name: dict[tuple[str | None, str, str | None], _Workload] = {}
    for record in records:
        if cluster := ray_cluster_of(record):
            key = record.cluster, record.namespace, cluster
            by_name[key] = record.workload, record.workload_uid
        elif isinstance(record, Job) and record.object.kind == "Job" and (found := _parent(record)):
            by_uid[record.object.uid] = found
        elif isinstance(record, Job) and record.object.kind in PARTS:
            by_uid[record.object.uid] = record.workload, record.workload_uid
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
