"""Reads one file by blocks, with its index where that is good and by scanning where it is not."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from isal import isal_zlib

from afterpod.archive.layout import File
from afterpod.archive.read import index
from afterpod.archive.read.index import Block
from afterpod.archive.read.purge_history import was_purged
from afterpod.runtime.errors import AfterpodError

_INFLATE_BYTES = 32 << 10
_LAST_LINE_BYTES = 4096
# A file that someone gzipped by hand is one huge member. That is left unindexed, and scanned.
_LONGEST_MEMBER_BYTES = 16 << 20
_GZIP_MAGIC = b"\x1f\x8b\x08"


class DamagedFileError(AfterpodError):
    pass


class Member(NamedTuple):
    """A gzip member, or a block of a plain file."""

    at: int  # on disk
    size: int
    offset: int  # in the text
    data: bytes


class FileReader:
    """An open data file, plain or compressed. Raises FileNotFoundError if it has expired.

    With `narrow`, `blocks` may leave out those that do not match: see `index.parse_some`.
    Reading skips a damaged gzip member, and raises DamagedFileError after all the intact text.
    """

    def __init__(self, file: File, narrow: Callable[[bytes], bytes] | None = None) -> None:
        self._narrow: Callable[[bytes], bytes] | None = None
        try:
            self._open(file)
        except FileNotFoundError:
            self._open(file.other_form)
        if self.file.compressed:
            self._prefer_longer_plain_form()
        self._narrow = narrow

    def _open(self, file: File) -> None:
        self.file, self._stream = file, file.path.open("rb")
        self.status = os.fstat(self._stream.fileno())

    def _prefer_longer_plain_form(self) -> None:
        """A repeated backup or an interrupted `gzip` leaves both forms. Read the fuller one."""
        plain, compressed = self.file.other_form, self._stream
        with contextlib.suppress(OSError), plain.path.open("rb") as text:
            size = os.fstat(text.fileno()).st_size
            if self.indexed_length >= size or was_purged(plain):
                return
            length = 0
            with contextlib.suppress(DamagedFileError):
                for offset, data in self.scan_all():
                    if os.pread(text.fileno(), len(data), offset) != data:
                        return
                    length += len(data)
            if length < size:
                self._open(plain)
                compressed.close()
                del self.blocks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def is_unchanged(self) -> bool:
        """Whether the file has neither grown nor been replaced since it was opened."""
        now = self.file.path.stat()
        return (now.st_ino, now.st_size) == (self.status.st_ino, self.status.st_size)

    @cached_property
    def blocks(self) -> list[Block]:
        try:
            with self.file.index_path.open("rb") as stream:
                text, indexed_at = stream.read(), os.fstat(stream.fileno()).st_mtime_ns
            if self._narrow:
                blocks = index.parse_some(text, self._stream.fileno(), self._narrow)
            else:
                blocks = index.parse(text, self._stream.fileno())
        except OSError:
            return []
        # The writer keeps the index newer than the file. Otherwise the file was edited.
        if self.status.st_mtime_ns >= indexed_at:
            return [block.without_tallies() for block in blocks]
        return blocks

    def check_length(self) -> None:
        """Raise DamagedFileError if the file was cut short, which only its index can show."""
        if self.blocks:
            return
        try:
            listed = index.listed_blocks(self.file.index_path.read_bytes())
            now = self.file.path.stat()
        except OSError:
            return
        missing = listed[-1].at + listed[-1].size - now.st_size if listed else 0
        if missing > 0 and now.st_ino == self.status.st_ino and self._starts_like(listed[0]):
            raise DamagedFileError(
                f"{self.file.path} is damaged: it is {missing:,} bytes shorter than when it was "
                f"indexed (restore it, or accept the loss by deleting {self.file.index_path})"
            )

    def _starts_like(self, block: Block) -> bool:
        """Whether an index with this first block is this file's, and not another's."""
        if block.size <= self.status.st_size:
            return index.is_in_file(block, self._stream.fileno())
        with contextlib.suppress(DamagedFileError):
            for offset, data in self.scan_all():
                found = index.describe(offset, data)
                is_within = block.first <= found.first and found.last <= block.last
                return is_within and set(found.each_key()) <= set(block.each_key())
        return True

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
            return isal_zlib.decompress(data, 31, block.length) if self.file.compressed else data
        except isal_zlib.error as error:  # type: ignore[misc]
            raise self._damaged(error) from None

    def read(
        self, wanted: Callable[[Block], bool] | None = None, start: int = 0
    ) -> Iterator[tuple[int, bytes]]:
        """Read blocks of whole lines, each with its offset, from the uncompressed offset `start`.

        It skips the indexed blocks that are not `wanted`, and a last line still being written.
        """
        if not (wanted or self.file.compressed):
            yield from self._scan(start, start, start)
            return
        damage = None
        for block in self.blocks:
            if block.offset + block.length > start and (wanted is None or wanted(block)):
                skipped = max(start - block.offset, 0)
                try:
                    yield block.offset + skipped, self.read_block(block)[skipped:]
                except DamagedFileError as error:
                    damage = error
        yield from self.read_unindexed(start)
        if damage:
            raise damage

    def scan_all(self) -> Iterator[tuple[int, bytes]]:
        return self._scan(0, 0, 0)

    def read_unindexed(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        offset = self.indexed_length
        return self._scan(self.indexed_size, offset, max(start, offset))

    def _scan(self, at: int, offset: int, start: int) -> Iterator[tuple[int, bytes]]:
        """Read from `start`, given that `offset` in the text is `at` on disk."""
        for member in self.members(at, offset) if self.file.compressed else ():
            at, offset = member.at + member.size, member.offset + len(member.data)
            if offset > start:
                skipped = max(start - member.offset, 0)
                yield member.offset + skipped, member.data[skipped:]
        yield from self.stream_from(at, offset, max(start, offset))

    def stream_from(self, at: int, offset: int, start: int) -> Iterator[tuple[int, bytes]]:
        """Like `_scan`, for a plain file or for what `members` has left. It stops at damage."""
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

    def members(self, at: int = 0, offset: int = 0) -> Iterator[Member]:
        """Read each gzip member or plain block. It stops early in a file gzipped by hand."""
        if not self.file.compressed:
            for start, data in self.stream_from(at, at, at):
                yield Member(start, len(data), start, data)
            return
        damage = None
        while at < self.status.st_size:
            try:
                member = self._member(at, offset)
            except (zlib.error, EOFError) as error:
                following = self._next_intact_member(at)
                if following is None and at == 0:
                    return  # its only member: `stream_from` keeps the text before the damage
                damage = self._damaged(error)
                if following is None:
                    break
                # A member ends with the length of its text, which keeps later offsets right.
                length = int.from_bytes(self._bytes_at(max(following - 4, 0), 4), "little")
                at, offset = following, offset + (length if length <= _LONGEST_MEMBER_BYTES else 0)
                continue
            is_alone = member and member.size == self.status.st_size
            if member is None or (is_alone and len(member.data) > 8 * index.BLOCK_BYTES):
                break
            yield member
            at, offset = at + member.size, offset + len(member.data)
        if damage:
            raise damage

    def _member(self, at: int, offset: int) -> Member | None:
        """Inflate one member. None if it is too long to hold, or does not end with a line."""
        inflate, data, end = zlib.decompressobj(wbits=31), bytearray(), at
        while not inflate.eof:
            if not (stored := self._bytes_at(end, _INFLATE_BYTES)):
                raise EOFError("it ends early")
            data += inflate.decompress(stored, _LONGEST_MEMBER_BYTES + 1)
            end += len(stored) - len(inflate.unused_data)
            if len(data) > _LONGEST_MEMBER_BYTES:
                return None
        return Member(at, end - at, offset, bytes(data)) if data.endswith(b"\n") else None

    def _next_intact_member(self, after: int) -> int | None:
        for start in range(after + 1, self.status.st_size, _INFLATE_BYTES):
            stored, at = self._bytes_at(start, _INFLATE_BYTES + len(_GZIP_MAGIC) - 1), -1
            while (at := stored.find(_GZIP_MAGIC, at + 1)) >= 0:
                with contextlib.suppress(zlib.error, EOFError):
                    if self._member(start + at, 0):
                        return start + at
        return None

    def _bytes_at(self, at: int, size: int) -> bytes:
        return os.pread(self._stream.fileno(), size, at)

    def describe(self, member: Member) -> Block:
        """Make a member's index entry."""
        size = min(index.ENDING_BYTES, member.size)
        ending = zlib.crc32(self._bytes_at(member.at + member.size - size, size))
        block = index.describe(member.offset, member.data)
        return block._replace(at=member.at, size=member.size, ending=ending)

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
