"""Reads one file by blocks, with its index where that is good and by scanning where it is not."""

import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec

from afterpod.archive.layout import File
from afterpod.archive.read import index
from afterpod.archive.read.index import Block
from afterpod.runtime.errors import AfterpodError

_INFLATE_BYTES = 32 << 10
_LAST_LINE_BYTES = 4096
# A file that someone gzipped by hand is one huge member. That is left unindexed, and scanned.
_LONGEST_MEMBER_BYTES = 16 << 20

# The (start, end) offsets of the text that one purge removed from a file.
Ranges = list[tuple[int, int]]


class DamagedFileError(AfterpodError):
    pass


class FileReader:
    """An open data file, plain or compressed. Raises FileNotFoundError if it has expired.

    With `narrow`, `blocks` may leave out those that do not match: see `index.parse_some`.
    """

    def __init__(self, file: File, narrow: Callable[[bytes], bytes] | None = None) -> None:
        self._narrow = narrow
        try:
            self.file, self._stream = file, file.path.open("rb")
        except FileNotFoundError:
            self.file, self._stream = file.other_form, file.other_form.path.open("rb")
        self.status = os.fstat(self._stream.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    @cached_property
    def blocks(self) -> list[Block]:
        try:
            text, descriptor = self.file.index_path.read_bytes(), self._stream.fileno()
            if self._narrow:
                return index.parse_some(text, descriptor, self._narrow)
            return index.parse(text, descriptor)
        except OSError:
            return []

    @property
    def indexed_size(self) -> int:
        """How many of the bytes on disk the index covers."""
        return self.blocks[-1].at + self.blocks[-1].size if self.blocks else 0

    @property
    def indexed_length(self) -> int:
        """How many bytes of the uncompressed text the index covers."""
        return self.blocks[-1].offset + self.blocks[-1].length if self.blocks else 0

    def all_blocks(self) -> Iterator[Block]:
        """The indexed blocks, and then blocks made by scanning the rest of the file."""
        yield from self.blocks
        yield from (index.describe(offset, data) for offset, data in self.read_unindexed())

    def read_block(self, block: Block) -> bytes:
        data = os.pread(self._stream.fileno(), block.size, block.at)
        try:
            return zlib.decompress(data, wbits=31) if self.file.compressed else data
        except zlib.error as error:
            raise self._damaged(error) from None

    def read(
        self, wanted: Callable[[Block], bool] | None = None, start: int = 0
    ) -> Iterator[tuple[int, bytes]]:
        """Read blocks of whole lines, each with its offset, from the uncompressed offset `start`.

        It skips the indexed blocks that are not `wanted`, and a last line still being written.
        """
        if wanted or self.file.compressed:
            for block in self.blocks:
                if block.offset + block.length > start and (wanted is None or wanted(block)):
                    skipped = max(start - block.offset, 0)
                    yield block.offset + skipped, self.read_block(block)[skipped:]
            yield from self.read_unindexed(start)
        else:
            yield from self._scan(start, start, start)

    def scan_all(self) -> Iterator[tuple[int, bytes]]:
        return self._scan(0, 0, 0)

    def read_unindexed(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        offset = self.indexed_length
        return self._scan(self.indexed_size, offset, max(start, offset))

    def _scan(self, at: int, offset: int, start: int) -> Iterator[tuple[int, bytes]]:
        """Read from `start`, given that `offset` in the text is `at` on disk."""
        self._stream.seek(at)
        text: io.BufferedIOBase = self._stream
        if self.file.compressed:
            text = gzip.GzipFile(fileobj=self._stream)
        try:
            text.seek(start - offset, os.SEEK_CUR)
            while data := text.read(index.BLOCK_BYTES):
                if not data.endswith(b"\n"):
                    data += text.readline()
                whole = data.rfind(b"\n") + 1
                if whole:
                    yield start, data[:whole]
                if whole < len(data):
                    return
                start += whole
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self._damaged(error) from None

    def members(self, at: int = 0) -> Iterator[tuple[int, bytes, bytes]]:
        """Read each gzip member or plain block from `at`: its size on disk, last bytes and text."""
        if not self.file.compressed:
            for _, data in self._scan(at, at, at):
                yield len(data), data[-index.ENDING_BYTES :], data
            return
        while at < self.status.st_size:
            inflate, data, end = zlib.decompressobj(wbits=31), b"", at
            while not inflate.eof:
                stored = os.pread(self._stream.fileno(), _INFLATE_BYTES, end)
                if not stored:
                    raise self._damaged(EOFError("it ends early"))
                try:
                    data += inflate.decompress(stored)
                except zlib.error as error:
                    raise self._damaged(error) from None
                end += len(stored) - len(inflate.unused_data)
                if len(data) > _LONGEST_MEMBER_BYTES:
                    return
            if not data.endswith(b"\n"):
                return
            ending = min(index.ENDING_BYTES, end - at)
            yield end - at, os.pread(self._stream.fileno(), ending, end - ending), data
            at = end

    def _damaged(self, error: Exception) -> DamagedFileError:
        return DamagedFileError(f"{self.file.path} is damaged: {error}")


def end_of_last_line(path: Path, size: int) -> int:
    with path.open("rb") as stream:
        while size:
            start = max(size - _LAST_LINE_BYTES, 0)
            if at := os.pread(stream.fileno(), size - start, start).rfind(b"\n") + 1:
                return start + at
            size = start
    return 0


def purged_ranges(file: File) -> list[Ranges]:
    """What each purge removed from the file, oldest first."""
    try:
        return msgspec.json.decode(file.purged_ranges_path.read_bytes(), type=list[Ranges])
    except FileNotFoundError:
        return []


def offset_after(purges: list[Ranges], offset: int) -> int:
    """Where an offset from before these purges lies after them."""
    for ranges in purges:
        offset -= sum(min(end, offset) - start for start, end in ranges if start < offset)
    return offset
