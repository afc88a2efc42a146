"""Checks that every line of a file is a record that belongs there, and rebuilds its index."""

import contextlib
import io
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from afterpod.archive import disk
from afterpod.archive.layout import File
from afterpod.archive.maintain import rewriter
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.write.open_file import write_index
from afterpod.records import decode_line, folder_of, kind_of
from afterpod.runtime import times

# Past this many in one file, they are only counted.
LISTED_FAULTS = 5


@dataclass
class VerifyResult:
    records: int = 0
    faults: list[str] = field(default_factory=list)
    was_reindexed: bool = False
    index_problem: str | None = None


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
        try:
            is_newest = newest[file.stream, file.writer] == file
            found = verify(file, totals.index_problem is None, is_newest)
        except FileNotFoundError:
            continue  # it expired after it was listed
        except OSError as error:
            found = VerifyResult(faults=[f"{file.path}: {error.strerror}"])
        totals.files += 1
        totals.records += found.records
        totals.faults += len(found.faults)
        totals.reindexed += found.was_reindexed
        totals.index_problem = totals.index_problem or found.index_problem
        for fault in found.faults:
            report(fault)
    return totals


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


def verify(file: File, reindex: bool, is_newest: bool = True) -> VerifyResult:
    """Check one file. Raises FileNotFoundError if it has expired."""
    findings, bad_lines, length = VerifyResult(), 0, 0
    with FileReader(file) as reader:
        file, path = reader.file, reader.file.path
        try:
            # Not by the index, which could hide damage.
            for _, data in reader.scan_all():
                length += len(data)
                lines = io.BytesIO(data).readlines()
                if not _fault_in(lines, file):
                    findings.records += len(lines)
                    continue
                for line in lines:
                    findings.records += 1
                    if fault := _fault_in([line[:-1]], file):
                        bad_lines += 1
                        findings.faults += [f"{path}:{findings.records}: {fault}"] * (
                            bad_lines <= LISTED_FAULTS
                        )
            reader.check_length()
        except DamagedFileError as error:
            findings.faults.append(str(error))
            if reindex:
                _forget_tallies(reader)
            return findings
        findings.records -= bad_lines
        if bad_lines > LISTED_FAULTS:
            findings.faults.append(f"{path}: {bad_lines - LISTED_FAULTS} more such lines")
        if not file.compressed and length < reader.status.st_size and _is_unchanged(reader):
            findings.faults.append(f"{path}: its last line is unfinished")
        if reindex:
            try:
                may_grow = is_newest and not file.compressed
                is_open = may_grow and disk.is_running(file.root, file.writer)
                findings.was_reindexed = _reindex(reader, is_open)
            except OSError as error:
                findings.index_problem = error.strerror
    return findings


def _forget_tallies(reader: FileReader) -> None:
    """Make queries count a damaged file's lines by reading them. The rest of its index stays."""
    if any(block.tallies() for block in reader.blocks):
        with contextlib.suppress(OSError):
            _replace_index(reader, [block.without_tallies() for block in reader.blocks])


def _is_unchanged(reader: FileReader) -> bool:
    """Whether the file is unchanged once any commit in progress has finished."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a read-only copy has no writer
            stack.enter_context(disk.commit_lock(reader.file))
        now = reader.file.path.stat()
    return (now.st_ino, now.st_size) == (reader.status.st_ino, reader.status.st_size)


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


def _reindex(reader: FileReader, is_open: bool) -> bool:
    try:
        is_valid = _index_is_valid(reader, is_open)
    except DamagedFileError:  # the file itself has just been read whole, so the index is bad
        is_valid = False
    # A writer appends to the index of its open file. That index is completed once it is closed.
    if is_valid and (reader.indexed_size >= reader.status.st_size or is_open):
        return False
    blocks = rewriter.rebuild_index(reader, keep=reader.blocks if is_valid else ())
    return _replace_index(reader, blocks) and bool(blocks)


def _replace_index(reader: FileReader, blocks: list[index.Block]) -> bool:
    with disk.commit_lock(reader.file):
        if reader.file.path.stat().st_ino != reader.status.st_ino:
            return False
        write_index(reader.file, blocks)
    return True
