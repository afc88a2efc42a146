"""Keeps the gaps of deleted files on disk until they are committed.

On a full disk a gap cannot be committed until its files are gone, and perhaps not even then. So it
is first written over the blanks of a file whose room was reserved while there was some.
"""

import contextlib
import os
import threading
from pathlib import Path

from msgspec.structs import replace

from afterpod.archive import disk, layout
from afterpod.records import Gap, decode_line, encode_lines

# About 250 gaps, without their lists of pods.
RESERVED_BYTES = 64 << 10


class PendingGaps:
    def __init__(self, root: Path, writer: str) -> None:
        """Load those that the last run left. The caller holds the writer's lock."""
        self._path = layout.writer_path(root, writer, "gaps")
        self._lock = threading.Lock()
        self.gaps: list[Gap] = []
        with contextlib.suppress(FileNotFoundError):
            for line in self._path.read_bytes().split(b"\n"):
                with contextlib.suppress(ValueError):
                    if isinstance(gap := decode_line(line), Gap):
                        self.gaps.append(gap)
        self.forget([])  # reserves the room

    def add(self, gaps: list[Gap]) -> None:
        """Raises OSError if they do not fit. Their files must then stay."""
        with self._lock:
            try:
                self._write(self.gaps + gaps)
            except OSError:
                self._write([replace(gap, pods=None) for gap in self.gaps + gaps])  # for any pod
            self.gaps = self.gaps + gaps

    def forget(self, committed: list[Gap]) -> None:
        with self._lock, contextlib.suppress(OSError):  # a gap that stays is only written twice
            self.gaps = [gap for gap in self.gaps if gap not in committed]
            self._write(self.gaps)

    def _write(self, gaps: list[Gap]) -> None:
        data = encode_lines(gaps).ljust(RESERVED_BYTES)
        descriptor = disk.create(self._path, flags=0)
        try:
            # Grow first, so that a lack of room leaves the earlier gaps whole.
            size = os.fstat(descriptor).st_size
            disk.write_at(descriptor, b" " * (len(data) - size), size)
            disk.write_at(descriptor, data, 0)
            os.ftruncate(descriptor, len(data))
            disk.sync(descriptor)
        finally:
            os.close(descriptor)
