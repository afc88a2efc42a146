"""The file that a stream is being appended to, and its growing index."""

import contextlib
import os
import time
from collections.abc import Sequence

from afterpod.archive import disk
from afterpod.archive.layout import File
from afterpod.archive.read.index import BLOCK_BYTES, Block, OpenBlock
from afterpod.archive.write.batch import EncodedRecords
from afterpod.runtime import metrics

# Longer than a tick of the clock that dates files.
CLOCK_TICK_SECONDS = 0.012


def write_index(file: File, blocks: Sequence[Block]) -> None:
    """Write a file's index, readable by exactly those who may read the namespace's folder."""
    disk.make_folder(file.index_path.parent, disk.TRAVERSE_MODE)
    with open(disk.create(file.index_path, os.O_TRUNC, like=file.path.parent), "wb") as index:
        index.write(b"".join(block.encode() for block in blocks))


class OpenFile:
    """A file being appended to. It keeps no descriptor open, so namespaces are not limited."""

    def __init__(self, file: File, group: int | None) -> None:
        self.file = file
        self.path, self._index_path = file.path, file.index_path
        disk.make_folder(self.path.parent, group=group)
        for stale in (file.index_path, file.purged_ranges_path):
            stale.unlink(missing_ok=True)
        descriptor = disk.create(self.path)
        try:
            self.inode = os.fstat(descriptor).st_ino
        finally:
            os.close(descriptor)
        self.size = 0
        self.indexed_at = time.monotonic()
        self._block = OpenBlock(0)

    def is_unchanged(self) -> bool:
        """Whether the file is as we left it. A purge, expiry or `rm` changes that."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        return (status.st_ino, status.st_size) == (self.inode, self.size)

    def committed(self, parts: Sequence[EncodedRecords]) -> None:
        full = []
        for part in parts:
            self.size += len(part.data)
            self._block.add(part.data, part.keys, part.first, part.last, part.tallies)
            if self._block.length >= BLOCK_BYTES:
                full.append(self._block.closed())
                self._block = OpenBlock(self.size)
        self._append_to_index(full)

    def flush_index(self) -> None:
        if self._block.length and self.is_unchanged():
            block, self._block = self._block.closed(), OpenBlock(self.size)
            self._append_to_index([block])

    def close(self) -> None:
        """Complete the index, and date it after the file: readers trust its tallies only then."""
        self.flush_index()
        with contextlib.suppress(OSError):
            is_tied = self._index_path.stat().st_mtime_ns == self.path.stat().st_mtime_ns
            if is_tied and self.file.family == "logs" and self.is_unchanged():
                time.sleep(CLOCK_TICK_SECONDS)
                os.utime(self._index_path)

    def _append_to_index(self, blocks: list[Block]) -> None:
        if not blocks:
            return
        self.indexed_at = time.monotonic()
        try:
            if blocks[0].offset == 0:
                write_index(self.file, blocks)
                return
            descriptor = os.open(self._index_path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
            try:
                os.write(descriptor, b"".join(block.encode() for block in blocks))
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            pass  # it is rebuilt once the file is closed
        except OSError as error:
            metrics.warn("index", f"cannot write the index, so lookups will be slower: {error}")
            with contextlib.suppress(OSError):
                self._index_path.unlink()
