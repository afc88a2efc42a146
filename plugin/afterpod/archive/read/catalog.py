"""The catalog of a folder: for each closed file, its range of times and the hashes of its keys.

It lets a query rule out a file without opening it or its index. An entry counts only while its
file has the same size and time, so a catalog that is stale, damaged or missing only costs time.
It holds no names, and is readable by those who may read the folder.
"""

import bisect
import contextlib
import os
import sys
import zlib
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from afterpod.archive import layout
from afterpod.archive.layout import FAMILIES, Family, File, Stream
from afterpod.archive.read.file_reader import FileReader
from afterpod.runtime import times

# Part of the checksum, so that a catalog of another layout is ignored.
_LAYOUT = zlib.crc32(f"2 {sys.byteorder}".encode())
_CHECKSUM_BYTES = 4
# A binary search takes about as long as checking this many hashes against a set.
_HASHES_PER_SEARCH = 20
_UID_LENGTH = 36


class Hashes(NamedTuple):
    each: frozenset[int]
    highest: int


class Entry(msgspec.Struct, array_like=True, gc=False):
    size: int
    modified: int  # in nanoseconds
    first: str
    last: str
    hashes: bytes  # sorted

    def may_have(self, wanted: Hashes) -> bool:
        hashes = memoryview(self.hashes).cast("I")
        if len(wanted.each) * _HASHES_PER_SEARCH > len(hashes):
            return not wanted.each.isdisjoint(hashes[: bisect.bisect_right(hashes, wanted.highest)])
        for each in wanted.each:  # noqa: SIM110 (`any` takes twice as long, for each file)
            if hashes[bisect.bisect_right(hashes, each) - 1] == each:
                return True
        return False

    def overlaps(self, since: str | None, until: str | None) -> bool:
        return self.last >= (since or "0") and self.first <= (until or "9")

    def is_current(self, path: str) -> bool:
        try:
            status = os.stat(path)
        except OSError:
            return False
        # The plain form of a compressed file can be the longer one.
        if path[-3:] == ".gz" and os.access(path[:-3], os.F_OK):
            return False
        return status.st_size == self.size and status.st_mtime_ns == self.modified


_decode = msgspec.msgpack.Decoder(dict[str, Entry]).decode


def hashes_of(keys: Iterable[bytes]) -> Hashes:
    """Keys as long as a uid sort last, so that a search for many names skips half of the hashes."""
    each = frozenset(zlib.crc32(key) >> 1 | (len(key) == _UID_LENGTH) << 31 for key in keys)
    return Hashes(each, max(each, default=0))


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, _LAYOUT).to_bytes(_CHECKSUM_BYTES, "big")


def path_of(root: Path, stream: Stream) -> Path:
    return layout.index_folder(root, stream.folder) / f"{stream.family}.catalog"


def load(root: Path, stream: Stream) -> dict[str, Entry]:
    """Read the entries, by file name. There are none if the catalog cannot be used."""
    with contextlib.suppress(OSError, ValueError):
        data = memoryview(path_of(root, stream).read_bytes())
        if data[:_CHECKSUM_BYTES] == _checksum(data[_CHECKSUM_BYTES:]):
            return _decode(data[_CHECKSUM_BYTES:])
    return {}


class Catalog:
    """The entries of one stream's folder, as a query uses them."""

    def __init__(self, root: Path, stream: Stream) -> None:
        self._entries = load(root, stream)
        self._prefix = f"{root / stream.folder}/"  # a Path takes longer than the system call
        self._current: set[str] = set()

    def forget_checks(self) -> None:
        """Each file is checked once for a query. One that follows the archive must check again."""
        self._current.clear()

    def rules_out(self, test: Callable[[Entry], bool], name: str) -> bool:
        """Whether the file cannot pass the test. Only a current entry can show that."""
        entry = self._entries.get(name)
        return entry is not None and not test(entry) and bool(self._still_current({name}))

    def ruled_out(self, test: Callable[[Entry], bool]) -> set[str]:
        return self._still_current({name for name, e in self._entries.items() if not test(e)})

    def _still_current(self, names: set[str]) -> set[str]:
        entries, prefix = self._entries, self._prefix
        self._current.update(
            [n for n in names - self._current if entries[n].is_current(prefix + n)]
        )
        return names & self._current


def _entry_of(file: File) -> Entry | None:
    """Summarize a file's index. None unless that covers the whole file."""
    with contextlib.suppress(OSError), FileReader(file) as reader:
        status, blocks = reader.status, reader.blocks
        if reader.file == file and blocks and reader.indexed_size == status.st_size:
            hashes = hashes_of(key for block in blocks for key in block.keys.split(b"\t")[1:-1])
            first, last = min(b.first for b in blocks), max(b.last for b in blocks)
            packed = array("I", sorted(hashes.each)).tobytes()
            return Entry(status.st_size, status.st_mtime_ns, first, last, packed)
    return None


def update(root: Path, folder: str, afresh: bool = False) -> None:
    """Catalog the files of earlier days. Any process may do so, without a lock."""
    for family in FAMILIES:
        with contextlib.suppress(OSError):  # queries do without it
            _update(root, folder, family, afresh)


def _update(root: Path, folder: str, family: Family, afresh: bool) -> None:
    stream, today = Stream(folder, family), times.now()[:10]
    before, entries = load(root, stream), {}
    for file in layout.files_in(root, folder, family):
        known = None if afresh else before.get(file.name)
        if known and known.is_current(str(file.path)):
            entries[file.name] = known
        elif file.day < today and (entry := _entry_of(file)):
            entries[file.name] = entry
    if not entries:
        path_of(root, stream).unlink(missing_ok=True)
    elif entries != before:
        from afterpod.archive import disk  # imported late: its metrics would slow every query

        data = msgspec.msgpack.encode(entries)
        disk.replace_atomically(path_of(root, stream), _checksum(data) + data, like=root / folder)
