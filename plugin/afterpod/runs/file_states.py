"""The run table's cursor: how far it has read each file, and what has changed since."""

import os
import time
import zlib
from pathlib import Path

import msgspec

from afterpod.archive import layout
from afterpod.archive.layout import File, Stream

# Enough of the text before the cursor to tell a file that has grown from one that was replaced.
ENDING_BYTES = 4096
# While no file is added or removed, only this many of the newest days' files can have grown.
GROWING_DAYS = 7
# A folder's time proves nothing while another change can still fall into the same tick.
CLOCK_TICK_NANOSECONDS = 2_000_000_000


class FileState(msgspec.Struct, array_like=True, gc=False):
    number: int
    size: int = 0
    modified: int = 0  # in nanoseconds
    read: int = 0  # how much of its text
    ending: int = 0
    first: str = "9"  # the times of its records
    last: str = "0"
    is_damaged: bool = False


_decode = msgspec.msgpack.Decoder(tuple[int, dict[str, FileState]]).decode


def ending_of(file: File, offset: int) -> int:
    with file.path.open("rb") as stream:
        start = max(offset - ENDING_BYTES, 0)
        return zlib.crc32(os.pread(stream.fileno(), offset - start, start))


class FolderState:
    """Compares one family of a folder's files with what the table had seen of them."""

    def __init__(self, root: Path, stream: Stream, saved: bytes | None) -> None:
        self._root, self._stream = root, stream
        self._seen_at, self.known = _decode(saved) if saved else (0, {})
        self._prefix = f"{root / stream.folder}/"  # a Path takes longer than the system call
        self.compare()

    def compare(self, thoroughly: bool = False) -> None:
        """Find which of the known files are `unchanged`."""
        try:
            self._modified = os.stat(self._prefix).st_mtime_ns
        except OSError:
            self._modified = 0
        if time.time_ns() - self._modified < CLOCK_TICK_NANOSECONDS:
            self._modified = 0
        self.has_same_files = self._modified == self._seen_at != 0 and not thoroughly
        oldest = ""
        if self.has_same_files:
            oldest = min(sorted({name[:10] for name in self.known})[-GROWING_DAYS:], default="")
        self.unchanged = {
            name: state
            for name, state in self.known.items()
            if name < oldest or self._is_unchanged(name, state)
        }

    def _is_unchanged(self, name: str, state: FileState) -> bool:
        try:
            status = os.stat(self._prefix + name)
        except OSError:
            return False
        # The plain form of a compressed file can be the longer one.
        if name[-3:] == ".gz" and os.access(self._prefix + name[:-3], os.F_OK):
            return False
        return status.st_size == state.size and status.st_mtime_ns == state.modified

    def changed_files(self) -> list[File]:
        if self.has_same_files and len(self.unchanged) == len(self.known):
            return []
        return layout.files_in(self._root, *self._stream, self.unchanged)

    def grown(self, file: File) -> FileState | None:
        """The file's earlier state, if it has only been appended to since."""
        state = None if file.compressed else self.known.get(file.name)
        is_longer = state is not None and file.path.stat().st_size > state.size
        return (
            state if state and is_longer and ending_of(file, state.read) == state.ending else None
        )

    def distrust_listing(self) -> None:
        """A file could not be read, so the next comparison must find it again."""
        self._modified = 0

    @property
    def is_worth_saving(self) -> bool:
        return self._modified not in (0, self._seen_at)

    def encoded(self) -> bytes:
        return msgspec.msgpack.encode((self._modified, self.unchanged))
