"""Turns the custom resources that own pods into `job` records: identity and status, no spec."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from afterpod.history import translate
from afterpod.history.objects import Condition, ObjectReference, OwnerObject, version_of
from afterpod.history.owner_reports import CREATED, DELETED, ENDINGS, WATCHED, refined
from afterpod.history.private_values import without_private_values
from afterpod.history.stores import Recent, Table
from afterpod.history.systems import child_workload_of, ray, reworded
from afterpod.history.systems.definitions import OwnerKind
from afterpod.history.workload_rules import Membership
from afterpod.records import Job, Reference
from afterpod.runtime import times

# A RayJob's message can hold 20,000 characters of its log, of which the end matters most.
MESSAGE_END_CHARACTERS = 1000
# The latest records of an owner that are kept, to explain why it deleted its pods.
KEPT_RECORDS = 4
_REFUSAL = re.compile(r'pods "[^"]+" is forbidden: ')
_NUMBERS = re.compile(r"\d+")


class _PhaseOrCondition(NamedTuple):
    name: str
    status: str | None  # None if it is "True"
    reason: str | None
    message: str | None
    time: str | None
    is_phase: bool = False
    is_last: bool = False  # the object is over, so it will not be restarted
    parts: int = 0  # how many are refused: when one gets its pod, the others are refused anew

    @property
    def key(self) -> str:
        return f"{self.name}={self.status}" if self.status else self.name

    @property
    def signature(self) -> str:
        """What must change for another record. A queue rewrites its figures all the time."""
        text = f"{self.key} {self.reason} {_NUMBERS.sub('', (self.message or '')[:200])}"
        return text + " (last)" * self.is_last + (f" ({self.parts})" if self.parts else "")


class TrackedOwner(msgspec.Struct, omit_defaults=True, gc=False):
    """Stored in the writer's state, so its fields keep their names."""

    kind: str  # GROUP/Kind
    created: Job
    records: list[Job] = []
    shown: list[str] = []  # the signatures of its last status
    version: int = 0
    is_gone: bool = False
    is_watched: bool = True


def _value(owner: OwnerObject, path: str | None, wanted: Any = Any) -> Any:
    fields = owner.status or {}
    *parents, name = (path or "").split(".")
    for parent in parents:
        raw = bytes(fields.get(parent, b""))
        fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw]) if raw[:1] == b"{" else {}
    return msgspec.json.decode(fields[name], type=wanted) if name in fields else None


def _text(owner: OwnerObject, path: str | None) -> str | None:
    value = _value(owner, path)
    return value if isinstance(value, str) and value else None


def _statuses(owner: OwnerObject, kind: OwnerKind) -> Iterator[_PhaseOrCondition]:
    phases = [_text(owner, path) for path in (kind.phase or "").split("/")]
    if phase := "/".join(filter(None, phases)):
        reason, message, time = (
            _text(owner, path) for path in (kind.reason, kind.message, kind.time)
        )
        yield _PhaseOrCondition(phase, None, reason, message, time, is_phase=True)
    parts = _value(owner, kind.refusals, dict[str, Condition] | None) or {}
    if refusals := [each.message for each in parts.values() if _REFUSAL.match(each.message or "")]:
        yield _PhaseOrCondition("Refused", None, None, refusals[0], None, parts=len(refusals))
    for each in _value(owner, "conditions", list[Condition] | None) or ():
        truth = None if each.status == "True" else each.status
        status = _PhaseOrCondition(
            each.type, truth, each.reason, each.message, each.last_transition_time
        )
        is_noise = kind.ignore and re.fullmatch(kind.ignore, each.message or "")
        state = kind.state_of(status.key)
        if each.type and (state or not (truth or kind.phase)) and not is_noise:
            is_retried = state == "failed" and refined(state, each.reason, None) == "restarting"
            yield status._replace(is_last=is_retried and bool(_text(owner, kind.ended)))


def _shortened(text: str) -> str:
    if len(text) <= 2 * MESSAGE_END_CHARACTERS:
        return text
    return f"{text[:MESSAGE_END_CHARACTERS]} … {text[-MESSAGE_END_CHARACTERS:]}"


def _derived(tracked: TrackedOwner, time: str, condition: str, text: str) -> Job:
    subject = tracked.created.object
    message = f"{subject.kind} {subject.name} {text}"
    return replace(
        tracked.created, time=time, condition=condition, message=message, state=None, labels=None
    )


class OwnerHistory:
    def __init__(
        self, table: Table[TrackedOwner], remembered_gone: int | None, redact: Callable[[str], str]
    ) -> None:
        self._table = table
        self._redact = redact
        self._parents: Recent[str] = Recent(remembered_gone)  # uids, by NAMESPACE/WORKLOAD
        for uid in table.uids():
            self._save(uid, table[uid])

    def membership(self, uid: str | None) -> Membership | None:
        known = self._table.get(uid or "")
        return Membership(known.created.workload, known.created.workload_uid) if known else None

    def parent_of(self, namespace: str, workload: str | None) -> Membership | None:
        """The workload of the owner that says it has made this one."""
        return self.membership(self._parents.get(f"{namespace}/{workload}"))

    def records(self, uid: str | None) -> list[Job]:
        known = self._table.get(uid or "")
        return known.records if known else []

    def observe(
        self, owner: OwnerObject, kind: OwnerKind, membership: Membership, deleted: bool
    ) -> list[Job]:
        """Returns the records that are new. Raises ValueError for a status that cannot be read."""
        uid, version = owner.metadata.uid, version_of(owner.metadata)
        statuses = list(_statuses(owner, kind))
        changed = translate.latest_change(owner.metadata)
        tracked = self._table.get(uid)
        new = []
        if tracked is None:
            created = _created(owner, kind, membership)
            tracked = TrackedOwner(kind.kind, replace(created, labels=None))
            new.append(created)
        # A restored etcd starts its versions over, so an old version alone does not make it stale.
        elif tracked.is_gone or (version < tracked.version and changed <= _last_time(tracked)):
            return []
        for status in statuses:
            if status.signature not in tracked.shown:
                time = times.normalized(status.time) if status.time else changed
                # A condition keeps its time when only its reason changes.
                is_changed = any(was.startswith(f"{status.key} ") for was in tracked.shown)
                is_new_ending = is_changed and kind.state_of(status.key) in ENDINGS
                if is_new_ending:
                    time = max(time, changed)
                if status.is_phase or is_new_ending or not status.time:  # it follows all before it
                    time = max(time, _last_time(tracked))
                record = self._record(tracked, kind, status, time)
                if ray.is_made_for(
                    cluster := _text(owner, kind.ray_cluster) or "", owner.metadata.name
                ):
                    record.ray_cluster = cluster
                new.append(record)
        tracked.shown = [status.signature for status in statuses]
        tracked.records = [*tracked.records, *(r for r in new if r.state)][-KEPT_RECORDS:]
        if deleted:
            time = max(changed, _last_time(tracked))
            new.append(_derived(tracked, time, DELETED, "was deleted"))
        if new:
            tracked.version, tracked.is_gone = version, deleted
            self._save(uid, tracked)
        return new

    def _record(
        self, tracked: TrackedOwner, kind: OwnerKind, status: _PhaseOrCondition, time: str
    ) -> Job:
        quote = self._redact(without_private_values(reworded(None, status.message or "")))
        detail = _shortened(quote) or status.reason
        text = f"reports {status.key}" + (f": {detail}" if detail else "")
        record = _derived(tracked, time, status.name, text)
        state = kind.state_of(status.key)
        record.status, record.reason = status.status, status.reason
        record.state = state and refined(state, status.reason, status.message)
        if status.is_last:
            record.state = "gave-up"
        return record

    def after_listing(
        self, kind: str, namespace: str | None, listed: Collection[str] | None, time: str
    ) -> list[Job]:
        """Records as gone what a full list lacks. With no list, the kind may not be watched.

        A reader must not wait for ever on a status that afterpod no longer sees.
        """
        records = []
        for uid in [uid for uid in self._table.uids() if uid not in self._table.retired]:
            tracked = self._table[uid]
            if tracked.kind != kind or namespace not in (None, tracked.created.namespace):
                continue
            if listed is not None and uid not in listed:
                tracked.is_gone = True
                records.append(_derived(tracked, time, DELETED, "no longer exists"))
            elif tracked.is_watched != (listed is not None):
                tracked.is_watched = listed is not None
                text = "is watched again" if tracked.is_watched else "can no longer be watched"
                records.append(_derived(tracked, time, WATCHED, text))
                records[-1].status = None if tracked.is_watched else "False"
            self._save(uid, tracked)
        return records

    def _save(self, uid: str, tracked: TrackedOwner) -> None:
        self._table[uid] = tracked
        for child in filter(None, map(child_workload_of, tracked.records)):
            self._parents.add(f"{tracked.created.namespace}/{child}", uid)
        if tracked.is_gone:
            self._table.retire(uid)


def _last_time(tracked: TrackedOwner) -> str:
    return max(record.time for record in (tracked.created, *tracked.records))


def reference_to(owner: OwnerObject) -> ObjectReference:
    metadata = owner.metadata
    return ObjectReference(
        api_version=owner.api_version, kind=owner.kind, name=metadata.name, uid=metadata.uid
    )


def _created(owner: OwnerObject, kind: OwnerKind, membership: Membership) -> Job:
    metadata = owner.metadata
    created = metadata.creation_timestamp
    record = Job(
        time=times.normalized(created) if created else translate.latest_change(metadata),
        namespace=metadata.namespace,
        workload=membership.workload,
        workload_uid=membership.workload_uid,
        message=f"{owner.kind} {metadata.name} was created",
        object=Reference(
            kind=owner.kind, name=metadata.name, uid=metadata.uid, api_version=owner.api_version
        ),
        owners=translate.owners_of(metadata),
        condition=CREATED,
        state=kind.initial,
        labels=metadata.labels or None,
        notify=translate.notified_by(metadata),
    )
    if kind.is_queue and metadata.owner and metadata.owner.kind == "Pod":
        record.pod, record.uid = metadata.owner.name, metadata.owner.uid
    return record
