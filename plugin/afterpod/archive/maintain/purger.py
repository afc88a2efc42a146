"""Removes a namespace's or a workload's records permanently, even while a writer runs."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from afterpod.archive import disk, layout
from afterpod.archive.layout import File
from afterpod.archive.maintain import failed_logs, retention, rewriter
from afterpod.archive.read import catalog, index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader, Ranges, purged_ranges
from afterpod.loglines import ID_PREFIX


class _OwnerFields(index.IndexedFields, gc=False):
    kind: str = ""
    container_id: str | None = None
    static_uid: str | None = None
    labels: dict[str, str] | None = None
    containers: list[dict[str, object]] = msgspec.field(default_factory=list)


# Valid JSON, so that jq keeps working, but not a record, so that `verify` and queries report it.
DAMAGE_MARK = b'{"damaged":"records were lost from this file before it was purged"}\n'

_decode = msgspec.json.Decoder(_OwnerFields).decode


class Removal(NamedTuple):
    file: File
    records: int
    problem: str | None = None  # why some of the subject's records may remain in it


@dataclass
class Subject:
    """What to purge: a target and labels, and the ids that belong to them in one namespace."""

    target: str | None
    has_labels: Callable[[dict[str, str] | None], bool] | None
    name_part: str | None = None  # pods and Jobs with this in their names belong to the target
    until: str | None = None  # only records up to this time
    keys: set[str] = field(default_factory=set)  # uids, and the target itself
    pod_names: set[str] = field(default_factory=set)
    container_ids: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.target = self.target and self.target.lower()
        if self.target and not self.has_labels:
            self.keys.add(self.target)

    @property
    def is_every_pod(self) -> bool:
        return not (self.target or self.has_labels)

    def learn(self, record: _OwnerFields) -> None:
        """Collect the record's ids. Lines written before their pod was known have only those."""
        keys = index.keys_of(record)
        is_named = not self.target or self.target in keys or not self.keys.isdisjoint(keys)
        if self.name_part:
            names = record.pod, record.object and record.object.name
            is_named |= any(f"-{self.name_part}" in f"-{name}" for name in names)
        has_labels = not self.has_labels or (
            record.labels is not None and self.has_labels(record.labels)
        )
        if record.kind == "job" and record.object and is_named and has_labels:
            self.keys.add(record.object.uid or "")
        if record.pod and (
            record.uid in self.keys or (is_named and has_labels and not record.object)
        ):
            self.keys.update(filter(None, (record.uid, record.static_uid)))
            self.pod_names.add(record.pod)
            ids = [record.container_id, *(container.get("id") for container in record.containers)]
            self.container_ids.update(str(each)[:ID_PREFIX] for each in ids if each)

    def may_be_in(self, block: index.Block) -> bool:
        if self.until and block.first > self.until:
            return False
        keys = set(block.each_key())
        return self.is_every_pod or not (
            keys.isdisjoint(self.keys) and keys.isdisjoint(self.pod_names)
        )

    def owns(self, line: bytes) -> bool:
        try:
            record = _decode(line)
        except ValueError:
            return False
        # A pod's gap stays, or what is left of its log could pass for complete.
        if self.until and (record.time > self.until or (record.kind == "gap" and record.pod)):
            return False
        if self.is_every_pod:
            return True
        record.pods = None  # a gap that lists it concerns other pods too
        if not self.keys.isdisjoint(index.keys_of(record)):
            return True
        return (record.container_id or "")[:ID_PREFIX] in self.container_ids


def _lines(file: File, wanted: Callable[[index.Block], bool] | None = None) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), FileReader(file) as reader:
        for _, data in reader.read(wanted):
            yield from data.split(b"\n")[:-1]


def purge(root: Path, folders: Iterable[str], subject: Subject, dry_run: bool) -> Iterator[Removal]:
    for folder in folders:
        if subject.is_every_pod and not subject.until:
            yield from purge_namespace(root, folder, dry_run)
        else:
            yield from purge_subject(root, folder, copy.deepcopy(subject), dry_run)


def _files_to_purge(root: Path, folder: str) -> Iterator[File]:
    """List the copies of failed pods' lines last, since expiry can make one meanwhile."""
    yield from (file for file in layout.files_in(root, folder) if not failed_logs.is_copy(file))
    yield from filter(failed_logs.is_copy, layout.files_in(root, folder))


def purge_namespace(root: Path, folder: str, dry_run: bool) -> Iterator[Removal]:
    for file in _files_to_purge(root, folder):
        with contextlib.suppress(FileNotFoundError), FileReader(file) as reader:
            count = 0
            with contextlib.suppress(DamagedFileError):
                for _, data in reader.read():
                    count += data.count(b"\n")
            if not dry_run:
                with disk.commit_lock(file):
                    retention.remove(file)
            yield Removal(reader.file, count)
    if not dry_run:
        catalog.update(root, folder)
    with contextlib.suppress(OSError):  # it holds other files, or a writer has added one
        # A folder that an admin gave to a team stays, or new files would go to the wrong readers.
        if not dry_run and (root / folder).stat().st_gid == root.stat().st_gid:
            (root / folder).rmdir()
            layout.index_folder(root, folder).rmdir()


def purge_subject(root: Path, folder: str, subject: Subject, dry_run: bool) -> Iterator[Removal]:
    for file in () if subject.is_every_pod else layout.files_in(root, folder):
        with contextlib.suppress(DamagedFileError, OSError):  # reported below
            for line in _lines(file) if file.family == "events" else ():
                with contextlib.suppress(ValueError):
                    subject.learn(_decode(line))
    for file in _files_to_purge(root, folder):
        try:
            removal = _purge_file(file, subject, dry_run)
        except FileNotFoundError:
            continue  # it has expired
        except DamagedFileError as error:
            removal = Removal(file, 0, f"{error}; that part may hold records to purge")
        except OSError as error:
            removal = Removal(file, 0, f"cannot purge {file.path}: {error.strerror}")
        if removal.records or removal.problem:
            yield removal
    if not dry_run:
        catalog.update(root, folder)


def _purge_file(file: File, subject: Subject, dry_run: bool) -> Removal:
    if not dry_run and file.other_form.path.exists():
        with disk.commit_lock(file):
            rewriter.remove_stale_form(file)
    count = 0
    try:
        for line in _lines(file, subject.may_be_in):
            count += subject.owns(line)
            if count and not dry_run:
                break
    except DamagedFileError as error:
        if not count:
            raise
        return Removal(file, count, str(error))
    if dry_run or not count:
        return Removal(file, count)
    with disk.commit_lock(file):
        return _rewrite_without(file, subject)


def _record_purge(file: File, removed: Ranges) -> None:
    """Call it before the file is replaced: a crash between the two then only repeats lines."""
    path = file.purged_ranges_path
    disk.make_folder(path.parent, disk.TRAVERSE_MODE)
    ranges = msgspec.json.encode([*purged_ranges(file), removed])
    disk.replace_atomically(path, ranges, like=file.path.parent)


def _rewrite_without(file: File, subject: Subject) -> Removal:
    removed: Ranges = []
    count = 0
    problem: str | None = None

    def kept(offset: int, data: bytes) -> bytes:
        nonlocal count
        lines = []
        for line in data.split(b"\n")[:-1]:
            start, offset = offset, offset + len(line) + 1
            if not subject.owns(line):
                lines.append(line + b"\n")
                continue
            count += 1
            joins_last = removed and removed[-1][1] == start
            removed.append((removed.pop()[0] if joins_last else start, offset))
        return b"".join(lines)

    def texts(reader: FileReader) -> Iterator[bytes]:
        nonlocal problem
        end = 0
        try:
            for offset, data in reader.read():
                if offset > end:
                    removed.append((end, offset))
                yield kept(offset, data)
                end = offset + len(data)
            reader.check_length()
        except DamagedFileError as error:
            # What cannot be read may be the subject's, so it goes. A mark keeps the loss known.
            problem = f"{error}; only its intact records were kept"
            yield DAMAGE_MARK

    with FileReader(file) as reader:
        file = reader.file
        with rewriter.replacement_for(reader, file, texts(reader)) as blocks:
            if blocks:
                _record_purge(file, removed)
                rewriter.swap_in(file, blocks)
            else:
                retention.remove(file)
    return Removal(file, count, problem)
