"""Finds the blocks of log files that can hold the requested lines, and reads them in any order."""

import itertools
import os
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, NamedTuple, Self

import msgspec

from afterpod.archive.layout import File
from afterpod.archive.read import index, purge_history
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.read.index import Block
from afterpod.query.archives import Archives, CachedSearch, Extent
from afterpod.records import Log
from afterpod.runs.keys import Keys, reader_for

# macOS allows a process only 256 open files by default.
MAX_OPEN_FILES = 32

LOG_DECODER = msgspec.json.Decoder(Log)


class Span(NamedTuple):
    extent: Extent
    block: Block
    is_spooled: bool = False

    @property
    def source(self) -> object:
        return self.extent.file.root, self.extent.file.writer


def _new_spool() -> IO[bytes]:
    import tempfile  # imported late, so that lookups start faster

    return tempfile.TemporaryFile(buffering=0)


class Spans:
    """Searches the extents when created. `found` has the matching spans, in file order."""

    def __init__(self, archives: Archives, extents: Iterable[Extent], keys: Keys | None) -> None:
        self._archives = archives
        self._keys = keys
        self._readers: OrderedDict[File, FileReader] = OrderedDict()
        # Each file's inode and number of purges when it was searched, and its purges when opened.
        self._searched: dict[File, tuple[int, int]] = {}
        self._purges: dict[File, list[purge_history.Ranges]] = {}
        self._spool: IO[bytes] | None = None
        self.found: list[Span] = []
        for extent in extents if keys is None or keys else ():
            with archives.skipping_errors(extent.file.path):
                self._search(extent)

    @cached_property
    def has_successive_files(self) -> bool:
        """Whether the spans lie in several files of one writer."""
        files = {span.extent.file for span in self.found}
        return len(files) > len({(file.root, file.writer, file.folder) for file in files})

    def warn(self, text: str) -> None:
        self._archives.warn(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for reader in self._readers.values():
            reader.__exit__()
        if self._spool:
            self._spool.close()

    def _reader(self, file: File) -> FileReader:
        if file not in self._readers:
            if len(self._readers) >= MAX_OPEN_FILES:
                self._readers.popitem(last=False)[1].__exit__()
            reader = self._readers[file] = reader_for(file, self._keys)
            self._purges[file] = purge_history.purges_before(file, reader.status.st_size)
        self._readers.move_to_end(file)
        return self._readers[file]

    def _search(self, extent: Extent) -> None:
        reader, keys = self._reader(extent.file), self._keys
        self._searched[reader.file] = reader.status.st_ino, len(self._purges[extent.file])
        extent = extent._replace(file=reader.file)
        version = reader.status.st_ino, reader.status.st_size, reader.status.st_ctime_ns
        is_whole = extent == Extent(extent.file)
        before = self._archives.search_cache.get(extent.file)
        if keys and is_whole and before and before.version == version and before.keys.covers(keys):
            self.found += [Span(extent, block) for block in before.blocks if keys.in_block(block)]
            return
        start = len(self.found)
        self.found.extend(self._spans_of(reader, extent))  # it keeps those before any damage
        if keys and is_whole and not self._spool:
            blocks = [span.block for span in self.found[start:]]
            self._archives.search_cache[extent.file] = CachedSearch(version, keys, blocks)

    def _spans_of(self, reader: FileReader, extent: Extent) -> Iterator[Span]:
        indexed = (Span(extent, block) for block in reader.blocks)
        for span in itertools.chain(indexed, self._unindexed(reader, extent)):
            block = span.block
            if block.offset >= extent.end:
                return
            if block.offset + block.length > extent.start and (
                self._keys is None or self._keys.in_block(block)
            ):
                yield span
        reader.check_length()

    def _unindexed(self, reader: FileReader, extent: Extent) -> Iterator[Span]:
        def describe(offset: int, data: bytes) -> Block | None:
            lines = self._archives.narrowed(reader.file, data, self._keys)
            if not lines:
                return None
            return index.describe(offset, lines)._replace(length=len(data), size=len(data))

        if not reader.file.compressed:
            for offset, data in reader.read_unindexed(extent.start):
                if block := describe(offset, data):
                    yield Span(extent, block)
            return
        at, offset = reader.indexed_size, reader.indexed_length
        for member in reader.members(at, offset):
            if block := describe(member.offset, member.data):
                yield Span(extent, block._replace(at=member.at, size=member.size))
            at, offset = member.at + member.size, member.offset + len(member.data)
        # A file gzipped by hand cannot be read from the middle, so matching blocks are spooled.
        for start, data in reader.stream_from(at, offset, offset):
            if block := describe(start, data):
                self._spool = self._spool or _new_spool()
                packed, place = zlib.compress(data, 1), self._spool.tell()
                self._spool.write(packed)
                yield Span(extent, block._replace(at=place, size=len(packed)), is_spooled=True)

    def _text(self, span: Span) -> bytes:
        (file, start, end), block = span.extent, span.block
        start, end = max(start, block.offset), min(end, block.offset + block.length)
        within = slice(start - block.offset, end - block.offset)
        if span.is_spooled and self._spool:
            return zlib.decompress(os.pread(self._spool.fileno(), block.size, block.at))[within]
        reader, (inode, count) = self._reader(file), self._searched[file]
        purges = self._purges[file][count:]
        if (reader.file, reader.status.st_ino, purges) == (file, inode, []):
            return reader.read_block(block)[within]
        # It was closed to make room for others, and has been compressed or purged since.
        if (reader.file == file and not purges) or purge_history.UNKNOWN[0] in purges:
            raise DamagedFileError(f"{file.path} was replaced while it was being read")
        start, end = (purge_history.offset_after(purges, offset) for offset in (start, end))
        data = b""
        for _, piece in reader.read(start=start):
            data += piece
            if len(data) >= end - start:
                break
        return data[: end - start]

    def data(self, span: Span) -> tuple[bytes, bytes]:
        """Read a span's lines: all of them, and those that can have the keys."""
        file = span.extent.file
        with self._archives.skipping_errors(file.path):
            try:
                text = self._text(span)
                return text, self._archives.narrowed(file, text, self._keys)
            except FileNotFoundError:
                self._archives.warn(f"{file.path} expired while it was being read")
        return b"", b""

    def read(self, span: Span) -> list[Log]:
        """Decode a span's lines that have the keys, and possibly others."""
        file, data = span.extent.file, self.data(span)[1]
        try:
            lines = LOG_DECODER.decode_lines(data)
        except ValueError:
            lines = [line for text in data.splitlines() if (line := self.decoded(file, text))]
        return self._archives.shown_lines(file, lines)

    def decoded(self, file: File, line: bytes) -> Log | None:
        try:
            return LOG_DECODER.decode(line)
        except ValueError:
            self._archives.warn_of_bad_lines(file)
            return None
