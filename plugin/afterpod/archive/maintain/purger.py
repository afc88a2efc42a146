"""Removes the selected records permanently, even while a writer runs."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from afterpod.archive import disk, layout
from afterpod.archive.layout import File
from afterpod.archive.maintain import failed_logs, retention, rewriter
from afterpod.archive.read import index, purge_history
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.loglines import ID_PREFIX

# Valid JSON, so that jq keeps working, but not a record, so that `verify` and queries report it.
DAMAGE_MARK = b'{"damaged":"records were lost from this file before it was purged"}\n'


class SelectedFields(index.IndexedFields, gc=False):
    """The fields by which a record is selected."""

    kind: str = ""
    namespace: str = ""
    cluster: str | None = None
    container_id: str | None = None


_decode = msgspec.json.Decoder(SelectedFields).decode


class Removal(NamedTuple):
    file: File
    records: int
    problem: str | None = None  # why some of the selected records may remain in it
    clusters: frozenset[str] = frozenset()  # of the records, in a dry run


class PurgeSelection(msgspec.Struct, omit_defaults=True):
    """The records to purge from one namespace. It is stored in a request to a writer."""

    folder: str
    keys: set[str] = set()  # uids, and any other index keys whose records all go
    pod_names: set[str] = set()  # of those uids, to find their lines in the index
    container_ids: set[str] = set()  # cut to ID_PREFIX, for lines that have no uid
    is_every_pod: bool = False
    until: str | None = None  # only records up to this time
    cluster: str | None = None  # no records of other clusters

    @property
    def is_whole_folder(self) -> bool:
        return self.is_every_pod and not (self.until or self.cluster)

    def may_be_in(self, block: index.Block) -> bool:
        if self.until and block.first > self.until:
            return False
        keys = set(block.each_key())
        return self.is_every_pod or not (
            keys.isdisjoint(self.keys) and keys.isdisjoint(self.pod_names)
        )

    def has(self, record: SelectedFields) -> bool:
        # A pod's gap stays, or what is left of its log could pass for complete.
        if self.until and (record.time > self.until or (record.kind == "gap" and record.pod)):
            return False
        if self.cluster and record.cluster not in (None, self.cluster):
            return False
        record.pods = None  # a gap that lists a pod concerns other pods too
        return (
            self.is_every_pod
            or not self.keys.isdisjoint(index.keys_of(record))
            or (record.container_id or "")[:ID_PREFIX] in self.container_ids
        )


def _record_in(line: bytes) -> SelectedFields | None:
    try:
        return _decode(line)
    except ValueError:
        return None


def _bad_lines(file: File) -> DamagedFileError:
    return DamagedFileError(f"{file.path} is damaged: it has lines that are not records")


def lines_of(file: File, wanted: Callable[[index.Block], bool] | None = None) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), FileReader(file) as reader:
        for _, data in reader.read(wanted):
            yield from data.split(b"\n")[:-1]


def _files_to_purge(root: Path, folder: str) -> Iterator[File]:
    """List the copies of failed pods' lines last, since expiry can make one meanwhile."""
    yield from (file for file in layout.files_in(root, folder) if not failed_logs.is_copy(file))
    yield from filter(failed_logs.is_copy, layout.files_in(root, folder))


def purge(root: Path, selection: PurgeSelection, dry_run: bool) -> Iterator[Removal]:
    """Purge the data files and their index. `state_purge` does the writers' states."""
    folder = selection.folder
    for file in _files_to_purge(root, folder):
        try:
            removal = _purge_file(file, selection, dry_run)
        except FileNotFoundError:
            continue  # it has expired
        except DamagedFileError as error:
            removal = Removal(file, 0, f"{error}; that part may hold records to purge")
        except OSError as error:
            removal = Removal(file, 0, f"cannot purge {file.path}: {error.strerror}")
        if removal.records or removal.problem or selection.is_whole_folder:
            yield removal
    if dry_run:
        return
    _remove_temporary_files(root, folder)
    with contextlib.suppress(OSError):  # it holds other files, or a writer has added one
        # A folder that an admin gave to a team stays, or new files would go to the wrong readers.
        if selection.is_whole_folder and (root / folder).stat().st_gid == root.stat().st_gid:
            (root / folder).rmdir()


def _remove_temporary_files(root: Path, folder: str) -> None:
    """An interrupted compression or purge leaves a copy of a file's records."""
    for path in (root / folder).glob(f".*{disk.TEMPORARY_SUFFIX}"):
        if file := layout.parse_file(root, folder, path.name[1:].rsplit(".", 2)[0]):
            with disk.commit_lock(file):
                path.unlink(missing_ok=True)


def _remove_file(file: File, dry_run: bool) -> Removal:
    count = 0
    with FileReader(file) as reader, contextlib.suppress(DamagedFileError):
        for _, data in reader.read():
            count += data.count(b"\n")
    if not dry_run:
        with disk.commit_lock(file):
            retention.remove(file)
    return Removal(reader.file, count)


def _purge_file(file: File, selection: PurgeSelection, dry_run: bool) -> Removal:
    if selection.is_whole_folder:
        return _remove_file(file, dry_run)
    if not dry_run:
        rewriter.remove_stale_form(file)
    count, clusters, has_bad_lines = 0, set(), False
    try:
        for line in lines_of(file, selection.may_be_in):
            if not (record := _record_in(line)):
                has_bad_lines |= line != DAMAGE_MARK[:-1]
            elif selection.has(record):
                count += 1
                clusters.add(record.cluster)
                if not dry_run:
                    break
        if has_bad_lines and not count:
            raise _bad_lines(file)
    except DamagedFileError as error:
        if not count:
            raise
        return Removal(file, count, str(error), frozenset(filter(None, clusters)))
    if dry_run or not count:
        return Removal(file, count, None, frozenset(filter(None, clusters)))
    with disk.commit_lock(file):
        return _rewrite_without(file, selection)


def _rewrite_without(file: File, selection: PurgeSelection) -> Removal:
    removed: purge_history.Ranges = []
    count, has_bad_lines = 0, False
    problem: str | None = None

    def kept(offset: int, data: bytes) -> bytes:
        nonlocal count, has_bad_lines
        lines = []
        for line in data.split(b"\n")[:-1]:
            start, offset = offset, offset + len(line) + 1
            record = _record_in(line)
            if not selection.has(record) if record else line == DAMAGE_MARK[:-1]:
                lines.append(line + b"\n")
                continue
            count += bool(record)
            has_bad_lines |= not record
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
            if has_bad_lines:
                raise _bad_lines(file)
        except DamagedFileError as error:
            # What cannot be read may be selected, so it goes. A mark keeps the loss known.
            problem = f"{error}; only its intact records were kept"
            yield DAMAGE_MARK

    with FileReader(file) as reader:
        file = reader.file
        with rewriter.replacement_for(reader, file, texts(reader)) as blocks:
            if blocks:
                # Listed before the file is replaced: a crash between the two only repeats lines.
                removed.append((reader.status.st_size, reader.status.st_size))
                purge_history.store(file, [*purge_history.purges_or_unknown(file), removed])
                rewriter.swap_in(file, blocks)
            else:
                retention.remove(file)
    return Removal(file, count, problem)
