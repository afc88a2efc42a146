"""Puts pods into the workload of an owner that they do not name themselves.

Some pods name only an object in between, such as a Job, and some their workload but not its uid.
"""

from collections.abc import Iterable

from afterpod.history.owner_reports import PARTS, created_pod_of
from afterpod.history.systems import adopter_in, child_workload_of
from afterpod.records import Event, Job, Record
from afterpod.runs.pods import ArchivedPod

_Workload = tuple[str | None, str | None]  # with its uid


def _parent(job: Job) -> _Workload | None:
    for owner in () if job.workload_uid else job.owners or ():
        if f"{owner.kind}/{owner.name}".lower() == job.workload:
            return job.workload, owner.uid
    return adopter_in(job.owners)


def _adopted(pods: list[ArchivedPod], records: list[Record]) -> dict[str | None, _Workload]:
    """Maps the uid of each adopter, and of each workload of its pods, to that adopter."""
    found: dict[str | None, _Workload] = {}
    for pod in pods:
        if pod.workload_uid and (adopter := adopter_in(pod.owners)):
            found[pod.workload_uid] = found[adopter[1]] = adopter
    # Where its pods name no owner, only the time can tie it to them.
    unowned = {pod.workload for pod in pods if pod.workload_uid not in found}
    for record in (record for record in records if isinstance(record, Job | Event)):
        if record.workload not in unowned and adopter_in([record.object]):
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
    by_uid = _adopted(pods, records)
    by_name: dict[tuple[str | None, str, str | None], _Workload] = {}
    for record in records:
        if child := child_workload_of(record):
            key = record.cluster, record.namespace, child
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
