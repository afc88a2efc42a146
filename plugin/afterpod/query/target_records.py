"""Loads a target's records by following links, and decodes each only once."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from copy import copy

from afterpod.archive.layout import File
from afterpod.archive.read.purge_history import purged_ranges
from afterpod.history.owner_reports import created_pod_of, ray_cluster_of
from afterpod.query.archives import Archives, Extent, StoredRecord
from afterpod.records import Job, Pod, Record
from afterpod.runs.keys import Keys
from afterpod.runs.targets import Target


def _linked_keys(record: Record, target: Target, keys: Keys) -> list[str | None]:
    """List the keys that a record links to. A pod's name also finds records without its uid."""
    if isinstance(record, Pod):
        is_wanted = (
            record.workload in keys.exact
            or record.pod in keys.exact
            or any(owner.uid in keys.exact for owner in record.owners or ())
            or target.is_subject_of(record)
        )
        # Executors belong to the driver, and share only its application's id.
        is_driver = any(owner.kind == "SparkApplication" for owner in record.owners or ())
        application = record.workload_uid if is_driver and target.kind else None
        return [record.pod, record.static_uid, application] if is_wanted else []
    if not target.is_subject_of(record):
        return []
    own = record.object.uid if isinstance(record, Job) else record.pod
    return [own, ray_cluster_of(record), created_pod_of(record)]


def _version(file: File) -> tuple[int, int] | None:
    """It changes when the file is replaced. The inode alone can come back after two purges."""
    with contextlib.suppress(OSError, ValueError):
        return file.path.stat().st_ino, len(purged_ranges(file))
    return None


class TargetRecords:
    """The links go from an owner to its Jobs, and from Jobs to their pods."""

    def __init__(self, archives: Archives, target: Target) -> None:
        self._archives, self._target = archives, target
        self._forget()

    def _forget(self) -> None:
        self.keys = self._target.keys
        self._found: dict[File, dict[int, StoredRecord]] = defaultdict(dict)  # by offset
        self._versions: dict[File, tuple[int, int] | None] = {}
        self._unlinked: list[Record] = []  # these may link to more once there are more keys

    def load(self, added: Iterable[Extent] | None = None) -> list[StoredRecord]:
        """Return all records in file order. `added` is what was appended since the last call."""
        new = None if added is None else self._continuation(set(added))
        if new is None:
            self._forget()
            new = self._archives.having(self.keys).extents("events")
        keys = self._search(new, self.keys)
        folders = self._folders
        while keys:
            keys = self._search(self._archives.having(keys).extents("events", folders), keys)
        roots = self._archives.roots
        return [
            # `owner_links` changes the records about owners.
            each if each.record.pod else each._replace(record=copy(each.record))
            for file in sorted(self._found, key=lambda file: (roots.index(file.root), file))
            for _, each in sorted(self._found[file].items())
        ]

    @property
    def _folders(self) -> set[str]:
        return {file.folder for file in self._found}

    @property
    def may_lack_some(self) -> bool:
        """Whether a file in the target's namespaces could not be read, if only once."""
        return not self._folders.isdisjoint(path.parent.name for path in self._archives.unreadable)

    def _continuation(self, added: set[Extent]) -> list[Extent] | None:
        """What is left to read. None after a purge, expiry or error, or a match elsewhere."""
        is_replaced = any(not was or was != _version(f) for f, was in self._versions.items())
        if not self._found or is_replaced or self.may_lack_some:
            return None
        folders, asked = self._folders, self._archives.scope.namespace
        here = [extent for extent in added if extent.file.folder in folders]
        elsewhere = (e for e in added.difference(here) if not asked or e.file.folder in asked)
        return None if any(self._archives.records(elsewhere, self._target.keys)) else here

    def _search(self, extents: list[Extent], keys: Keys) -> Keys:
        """Add the records that have these keys, and return the new keys that they link to."""
        pending, self._unlinked = self._unlinked, []
        for each in self._archives.records(extents, keys, known=self._found):
            if each.file not in self._versions:
                self._versions[each.file] = _version(each.file)
            self._found[each.file][each.offset + each.start] = each
            pending.append(each.record)
        linked: set[str | None] = set()
        for record in pending:
            if links := _linked_keys(record, self._target, self.keys):
                linked.update(links)
            elif isinstance(record, Pod):
                self._unlinked.append(record)
        if new := Keys(linked - self.keys.exact):
            self.keys = self.keys.including(new.exact)
        return new
