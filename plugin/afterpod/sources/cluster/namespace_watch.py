"""Notes each namespace's `afterpod/readers-from`, which `serve` needs once it is deleted."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from afterpod.archive import disk
from afterpod.archive.read import namespace_readers
from afterpod.archive.read.namespace_readers import Readers
from afterpod.history.objects import OwnerObject
from afterpod.runtime import metrics, times
from afterpod.sources.cluster.list_watch import Resource, Update, Watch, updates
from afterpod.transport.kube_api import Api

ANNOTATION = "afterpod/readers-from"
PART = "readers-from"
# The position lists every namespace. Unless a grant has changed, it is saved at most this often.
POSITION_SECONDS = 30
_WATCH = Watch(Resource("namespaces", "/api/v1", OwnerObject))


class _Namespace(msgspec.Struct, array_like=True, gc=False):
    uid: str
    created: str
    readers_from: str


class _Position(msgspec.Struct):
    """Where the watch stood. From there it replays what came and went while the writer was down."""

    until: str = ""
    version: str | None = None
    existing: dict[str, _Namespace] = {}


class NamespaceWatch:
    def __init__(self, root: Path) -> None:
        self._root, self._folder = root, root / namespace_readers.FOLDER
        self._readers: dict[str, list[Readers]] = {}
        self._unsaved: set[str] = set()
        try:
            saved = msgspec.json.decode((self._folder / "position").read_bytes(), type=_Position)
        except (OSError, ValueError):
            saved = _Position()
        self._watched_until, self._version = saved.until, saved.version
        self._existing, self._saved_at = saved.existing, times.to_text(0)
        for path in self._folder.glob("*.json"):
            try:
                self._readers[path.stem] = namespace_readers.load(root, path.stem)
            except (OSError, ValueError) as error:
                self._version = None
                metrics.warn(PART, f"cannot read {path}, so it grants nothing: {error}")
        for name, readers in self._readers.items():
            if all(each.deleted for each in readers) and not (root / name).exists():
                self._set(name, [])  # its records have expired

    def run(self, api: Api, timeout: float) -> None:
        """Watch for ever. It blocks."""
        for update in updates(api, _WATCH, self._version, timeout):
            self.apply(update, times.now())

    def apply(self, update: Update, now: str) -> None:
        for seen, is_deleted in update.objects:
            name, annotations = seen.metadata.name, seen.metadata.annotations or {}
            created = times.normalized(seen.metadata.creation_timestamp or "")
            named = annotations.get(ANNOTATION, "").strip()
            self._existing[name] = _Namespace(seen.metadata.uid, created, named)
            if update.version:  # not a part of a list, in which the other namespace may come later
                self._note(name, now)
            if is_deleted:
                del self._existing[name]
                self._note(name, now)
        if update.listed is not None:
            self._existing = {n: m for n, m in self._existing.items() if m.uid in update.listed}
            # Another team can have had the name since the watch last worked.
            for name in self._existing.keys() | self._readers.keys():
                self._note(name, self._watched_until)
        if update.version:
            self._watched_until, self._version = now, update.version
            is_recent = 0 <= times.seconds_between(self._saved_at, now) < POSITION_SECONDS
            if self._unsaved or not is_recent:
                self._save()

    def _note(self, name: str, watched_until: str) -> None:
        before, current = self._readers.get(name, []), self._existing.get(name)
        created = current.created if current else None
        after = []
        for each in before:
            if not (current and each.uid == current.uid):
                deleted = each.deleted or watched_until or each.created
                after.append(replace(each, deleted=min(deleted, created or deleted)))
        if current and (named := current.readers_from):
            # The other's uid is kept, so that a later namespace of that name gets nothing.
            known = (e for e in before if (e.uid, e.readers_from) == (current.uid, named))
            after.append(next(known, None) or self._new_readers(name, watched_until))
        self._set(name, after)

    def _set(self, name: str, readers: list[Readers]) -> None:
        if readers != self._readers.get(name, []):
            self._readers[name] = readers
            self._unsaved.add(name)

    def _new_readers(self, name: str, watched_until: str) -> Readers:
        own = self._existing[name]
        other = self._existing.get(own.readers_from)
        if other and other.created > max(own.created, watched_until):
            other = None  # the annotation can be older than it, and mean an earlier namespace
        if not other:
            why = f"its {ANNOTATION} names none that is known to have existed when it was set"
            fix = "remove it, and set it again"
            metrics.warn(PART, f"namespace {name} will have no readers: {why}; {fix}")
        return Readers(own.uid, own.created, own.readers_from, other.uid if other else None)

    def _save(self) -> None:
        """What cannot be written is tried again at the next update."""
        position = _Position(self._watched_until, self._version, self._existing)
        try:
            disk.make_folder(self._folder)
            for name in sorted(self._unsaved):
                path = namespace_readers.path_of(self._root, name)
                if readers := self._readers[name]:
                    disk.replace_atomically(path, msgspec.json.encode(readers))
                else:
                    path.unlink(missing_ok=True)
                self._unsaved.discard(name)
            disk.replace_atomically(self._folder / "position", msgspec.json.encode(position))
        except OSError as error:
            metrics.failing(PART, f"cannot note namespaces' readers in {self._folder}: {error}")
        else:
            self._saved_at = position.until
            metrics.working(PART)
