"""What the writer keeps of Jobs: the latest record of each of their conditions."""

from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from afterpod.history import translate
from afterpod.history.objects import JobObject, version_of
from afterpod.history.stores import Changes, Recent, Saved, Table
from afterpod.history.workloads import Membership
from afterpod.records import Job


class _TrackedJob(msgspec.Struct, omit_defaults=True, gc=False):
    records: list[Job]
    version: int = 0

    @property
    def is_gone(self) -> bool:
        return any(record.condition == "Deleted" for record in self.records)


class Jobs:
    def __init__(self, changes: Changes, saved: Saved, remembered_gone: int | None) -> None:
        self._known = Table("job", _TrackedJob, changes, saved)
        self._gone: Recent[None] = Recent(remembered_gone)
        for uid in self._known.uids():
            self._forget_oldest(uid, self._known[uid])

    def records(self, uid: str | None) -> list[Job]:
        known = self._known.get(uid or "")
        return known.records if known else []

    def observe(self, job: JobObject, membership: Membership, deleted: bool) -> list[Job]:
        uid, version = job.metadata.uid, version_of(job.metadata)
        known = self._known.get(uid) or _TrackedJob([])
        if known.is_gone or version < known.version:
            return []
        known.version = version
        recorded = {(record.condition, record.status, record.reason) for record in known.records}
        shown = translate.job_records(job, membership, deleted)
        new = [r for r in shown if (r.condition, r.status, r.reason) not in recorded]
        self._add(uid, known, new)
        return new

    def after_listing(self, is_missing: Callable[[str, str], bool], time: str) -> Iterable[Job]:
        """Records the deletion of each Job for which `is_missing(uid, namespace)` is true."""
        for uid in [uid for uid in self._known.uids() if uid not in self._gone]:
            known = self._known[uid]
            created = known.records[0]
            if is_missing(uid, created.namespace):
                message = f"Job {created.object.name} no longer exists"
                gone = replace(created, time=time, condition="Deleted", message=message)
                self._add(uid, known, [gone])
                yield gone

    def _add(self, uid: str, known: _TrackedJob, new: list[Job]) -> None:
        if new:
            latest = {r.condition: replace(r, labels=None) for r in (*known.records, *new)}
            known.records = list(latest.values())
            self._known[uid] = known
            self._forget_oldest(uid, known)

    def _forget_oldest(self, uid: str, known: _TrackedJob) -> None:
        if known.is_gone and (oldest := self._gone.add(uid, None)):
            self._known.discard(oldest)
