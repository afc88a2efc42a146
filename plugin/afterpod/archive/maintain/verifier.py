"""Checks that every line of a file is a record that belongs there, and rebuilds its index."""

import contextlib
import io
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from afterpod.archive import disk
from afterpod.archive.layout import File
from afterpod.archive.maintain import rewriter
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.records import decode_line, folder_of, kind_of
from afterpod.runtime import times

# Past this many in one file, they are only counted.
LISTED_FAULTS = 5


@dataclass
class Verification:
    files: int = 0
    records: int = 0
    faults: int = 0
    reindexed: int = 0
    index_problem: str | None = None  # after which no more indexes were rebuilt


def verify_all(files: Iterable[File], report: Callable[[str], None]) -> Verification:
    """Check the files and rebuild their indexes, and report each fault as it is found."""
    totals, files = Verification(), sorted(files)
    newest = {(file.stream, file.writer): file for file in files}
    for file in files:
        for fault in _faults_of(file, newest[file.stream, file.writer] == file, totals):
            totals.faults += 1
            report(fault)
    return totals


def _faults_of(file: File, is_newest: bool, totals: Verification) -> Iterator[str]:
    try:
        with FileReader(file) as reader:
            totals.files += 1
            try:
                yield from _bad_lines(reader, totals)
            except DamagedFileError as error:
                yield str(error)
                _forget_tallies(reader)
                return
            try:
                totals.reindexed += not totals.index_problem and _reindex(reader, is_newest)
            except OSError as error:
                totals.index_problem = error.strerror
    except FileNotFoundError:
        pass  # it expired after it was listed
    except OSError as error:
        yield f"{file.path}: {error.strerror}"


def _fault_in(lines: list[bytes], file: File) -> str | None:
    """What is wrong with any one of the lines. A block takes far less time than each by itself."""
    try:
        b"".join(lines).decode()
        records = list(map(decode_line, lines))
    except (ValueError, RecursionError) as error:
        return f"not a record: {error}"
    if not times.are_normalized("\n".join(map(attrgetter("time"), records)).encode(), len(lines)):
        return "its time is not UTC with nine digits and a Z"
    for record in dict(
        zip(map(attrgetter("namespace", "kind"), records), records, strict=True)
    ).values():
        if folder_of(record.namespace) != file.folder or kind_of(record).family != file.family:
            return "a record in the wrong file"
    return None


def _bad_lines(reader: FileReader, totals: Verification) -> Iterator[str]:
    file, path = reader.file, reader.file.path
    count = bad_lines = length = 0
    for _, data in reader.scan_all():  # not by the index, which could hide damage
        lines = io.BytesIO(data).readlines()
        totals.records += len(lines)
        for number, line in enumerate(lines if _fault_in(lines, file) else (), count + 1):
            if fault := _fault_in([line[:-1]], file):
                bad_lines += 1
                totals.records -= 1
                if bad_lines <= LISTED_FAULTS:
                    yield f"{path}:{number}: {fault}"
        count, length = count + len(lines), length + len(data)
    if bad_lines > LISTED_FAULTS:
        yield f"{path}: {bad_lines - LISTED_FAULTS} more such lines"
    reader.check_length()
    if not file.compressed and length < reader.status.st_size and _is_unchanged(reader):
        yield f"{path}: its last line is unfinished"


def _forget_tallies(reader: FileReader) -> None:
    """Make queries count a damaged file's lines by reading them. The rest of its index stays."""
    if any(block.tallies() for block in reader.blocks):
        with contextlib.suppress(OSError):
            rewriter.replace_index(reader, [block.without_tallies() for block in reader.blocks])


def _is_unchanged(reader: FileReader) -> bool:
    """Whether the file is unchanged once any commit in progress has finished."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a read-only copy has no writer
            stack.enter_context(disk.commit_lock(reader.file))
        return reader.is_unchanged()


def _counts(block: index.Block) -> set[Hashable]:
    return {(t.run, t.records, t.checksum, t.first, t.last) for t in block.tallies() or ()}


def _index_is_valid(reader: FileReader, is_open: bool) -> bool:
    for block in reader.blocks:
        data = reader.read_block(block)
        actual = index.describe(block.offset, data)
        has_keys = set(actual.each_key()) <= set(block.each_key())
        if not (
            has_keys
            and (_counts(block) == _counts(actual) or (is_open and not _counts(block)))
            and data.endswith(b"\n")
            and (actual.first, actual.last) == (block.first, block.last)
        ):
            return False
    return True


def _reindex(reader: FileReader, is_newest: bool) -> bool:
    file = reader.file
    is_open = is_newest and not file.compressed and disk.is_running(file.root, file.writer)
    try:
        is_valid = _index_is_valid(reader, is_open)
    except DamagedFileError:  # the file itself has just been read whole, so the index is bad
        is_valid = False
    # A writer appends to the index of its open file. That index is completed once it is closed.
    if is_valid and (reader.indexed_size >= reader.status.st_size or is_open):
        return False
    blocks = rewriter.rebuild_index(reader, only_the_rest=is_valid)
    return rewriter.replace_index(reader, blocks) and bool(blocks)
