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
        for stale in (file.index_path, *file.purged_ranges_paths):
            with contextlib.suppress(OSError):  # a broken index folder must not stop the writing
                stale.unlink()
        with open(disk.create(self.path), "wb") as created:
            self.inode = os.fstat(created.fileno()).st_ino
        self.size = 0
        self.indexed_at = time.monotonic()
        self._block = OpenBlock(0)
        self._untouched_until = 0  # a modification time from this one on is not our own

    def is_unchanged(self) -> bool:
        """Whether the file is as we left it. A purge, expiry or `rm` changes that."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        return (status.st_ino, status.st_size) == (self.inode, self.size)

    def append(self, descriptor: int, data: bytes) -> None:
        """Write at the end, and date the index just after the file.

        Readers trust the tallies only of an index that is newer than its file. So once anything
        else has written to the file, the index keeps its old date.
        """
        is_ours = not self.size or os.fstat(descriptor).st_mtime_ns < self._untouched_until
        disk.write_at(descriptor, data, self.size)
        if is_ours and self.file.family == "logs":
            written = os.fstat(descriptor)
            self._untouched_until = written.st_mtime_ns
            with contextlib.suppress(OSError):  # readers then count the lines themselves
                # Set back, so that even a write in the same tick of the clock shows.
                os.utime(descriptor, ns=(written.st_atime_ns, written.st_mtime_ns - 1))
            self._date_index()

    def _date_index(self) -> None:
        if self._untouched_until:
            with contextlib.suppress(OSError):
                os.utime(self._index_path, ns=(self._untouched_until,) * 2, follow_symlinks=False)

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

    def _append_to_index(self, blocks: list[Block]) -> None:
        if not blocks:
            return
        self.indexed_at = time.monotonic()
        try:
            if blocks[0].offset == 0:
                write_index(self.file, blocks)
            else:
                flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
                with open(os.open(self._index_path, flags), "ab") as index:
                    index.write(b"".join(block.encode() for block in blocks))
            self._date_index()
        except FileNotFoundError:
            pass  # it is rebuilt once the file is closed
        except OSError as error:
            metrics.warn("index", f"cannot write the index, so lookups will be slower: {error}")
            with contextlib.suppress(OSError):
                self._index_path.unlink()
