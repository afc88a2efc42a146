"""Follows the files of an archive as they grow."""

import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from afterpod.archive.layout import Family, File
from afterpod.archive.read.file_reader import end_of_last_line
from afterpod.archive.read.purge_history import offset_after, purged_ranges
from afterpod.query.archives import WHOLE, Archives, Extent

POLL_SECONDS = 0.2
# Checking all files of a large archive is slow, so polling is limited to this share of the time.
BUSY_SHARE = 0.2


def polls() -> Iterator[None]:
    """Yield forever, sleeping between turns."""
    while True:
        began = time.process_time()
        yield
        time.sleep(max(POLL_SECONDS, (time.process_time() - began) / BUSY_SHARE))


class _Position(NamedTuple):
    end: int
    purges: int
    inode: int | None
    version: tuple[int, int] | None  # size and ctime


_UNSEEN = _Position(0, 0, None, None)
# A file that its writer has left behind will not grow, so it need not be opened.
_CLOSED = _Position(WHOLE, 0, None, None)


class GrowthTracker:
    """Tracks what is appended to the files of a family, across rotation and compression."""

    def __init__(
        self, archives: Archives, family: Family, folders: list[str] | None = None
    ) -> None:
        self._archives = archives
        self._folders = folders
        self._family = family
        self._positions: dict[File, _Position] = {}
        self._finished: dict[tuple[Path, str], set[str]] = defaultdict(set)

    @property
    def so_far(self) -> list[Extent]:
        return [Extent(file, 0, position.end) for file, position in self._positions.items()]

    @property
    def offsets(self) -> dict[File, tuple[int, int]]:
        """How far each file was read, and how many purges it had been through by then."""
        return {file: (each.end, each.purges) for file, each in self._positions.items()}

    def advance(self) -> list[Extent]:
        """Return what was appended since the previous call."""
        added = []
        self._archives.expect_changes()
        files = self._archives.files(self._family, self._folders, without=self._finished)
        newest = {(file.root, file.folder, file.writer): file for file in files}
        for file in files:
            plain = file._replace(compressed=False) if file.compressed else file
            position = self._positions.get(plain, _UNSEEN)
            if position.end == WHOLE:
                self._finished[file.root, file.folder].add(file.name)
                continue
            if position is _UNSEEN and file is not newest[file.root, file.folder, file.writer]:
                self._positions[plain] = _CLOSED
                added.append(Extent(file))
                continue
            with self._archives.skipping_errors(file.path):
                status = file.path.stat()
                inode, version = status.st_ino, (status.st_size, status.st_ctime_ns)
                if (inode, version) == (position.inode, position.version):
                    continue
                start, purges = self._after_purges(file, position, inode)
                end = WHOLE if file.compressed else end_of_last_line(file.path, status.st_size)
                self._positions[plain] = _Position(end, purges, inode, version)
                if end > start:
                    added.append(Extent(file, start, end))
        return added

    def _after_purges(self, file: File, position: _Position, inode: int) -> tuple[int, int]:
        """Adjust the position's end for new purges. Return it with the number of all purges."""
        is_replaced = inode != position.inode or file.compressed
        try:
            new = purged_ranges(file)[position.purges :]
        except (OSError, ValueError):
            if is_replaced and position.end:
                path = file.purged_ranges_paths[0]
                self._archives.warn(f"cannot read {path}, so some new records may be left out")
            return position.end, position.purges
        # A purge is listed just before it replaces the file. A second can bring back the inode.
        if not (is_replaced or len(new) > 1):
            new = []
        return offset_after(new, position.end), position.purges + len(new)
