"""Chooses the files to delete, by age, size and free disk.

It first avoids what losses it can, by copying failed pods' lines and by compressing.
"""

import contextlib
import heapq
import math
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from afterpod.archive import disk, layout
from afterpod.archive.layout import File
from afterpod.archive.maintain import failed_logs, rewriter
from afterpod.archive.read.file_reader import DamagedFileError
from afterpod.archive.write.clock import DAY, TRUST_SECONDS, ClockHistory
from afterpod.archive.write.writer import Writer
from afterpod.archive.write.writer_settings import IMPORT_WRITER, RetentionSettings
from afterpod.runtime import metrics, times

# Making room starts at the first share of a size limit and goes down to the second, so that what
# is written meanwhile still fits. Files are deleted if compression does not get under the third.
EXPIRE_AT, EXPIRE_TO, COMPRESSED_ENOUGH = 0.9, 0.8, 0.85
# Within this share of the budget, Events and endings outlive logs.
EVENTS_SHARE = 0.5
DEFAULT_MIN_FREE = 1 << 30
SMALL_DISK_SHARE = 0.05
# Freed beyond --min-free, as a share of it, so that what is written meanwhile still fits.
FREE_MARGIN = 0.25
# An open file under this share of its full size is not worth closing to compress it.
SMALL_FILE_SHARE = 1 / 64

MAX_AGE, MAX_SIZE, MIN_FREE, CLOCK_JUMP = "max-age", "max-size", "min-free", "clock-jump"


class StoredFile(NamedTuple):
    file: File
    size: int  # with its index
    written: float


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (FileNotFoundError, PermissionError):
        return 0


def _time_written(file: File, modified: float, clock: ClockHistory | None) -> float:
    """Copies lose modification times, so one counts only within the day in the file's name.

    The exception is a name from a clock that was ahead, since names never go back.
    """
    start = times.from_text(f"{file.day}T00:00:00Z") / times.SECOND
    is_believed = modified >= start or (clock and clock.was_set_back(start, modified))
    return min(modified, start + DAY - 1) if is_believed else start + DAY - 1


def stored_files(files: Iterable[File], clock: ClockHistory | None = None) -> list[StoredFile]:
    found = []
    for file in files:
        with contextlib.suppress(FileNotFoundError, ValueError):
            status = file.path.stat()
            size = status.st_size + _size(file.index_path)
            found.append(StoredFile(file, size, _time_written(file, status.st_mtime, clock)))
    return found


def disk_room(folder: Path, limits: RetentionSettings) -> tuple[int, int]:
    """Free bytes, and how many must stay free."""
    usage = shutil.disk_usage(folder)
    metrics.FREE_BYTES.set(usage.free)
    default = min(DEFAULT_MIN_FREE, int(usage.total * SMALL_DISK_SHARE))
    return usage.free, default if limits.min_free is None else limits.min_free


def changeable_files(root: Path) -> list[File]:
    """List the files, except in folders that cannot be written, and report those folders.

    Their files do not count toward --max-size either, or they would displace everyone else's.
    """
    folders = layout.folders(root)
    stuck = [f for f in folders if not os.access(root / f, os.R_OK | os.W_OK | os.X_OK)]
    if stuck := [folder for folder in stuck if (root / folder).exists()]:
        problem = f"cannot write the folder of {', '.join(stuck)}, so its files do not expire"
        metrics.failing("folders", problem)
    else:
        metrics.working("folders")
    return list(layout.files(root, [folder for folder in folders if folder not in stuck]))


class ExpiryPlan:
    """One pass. The `undeleted` files expired in an earlier one, so they no longer count."""

    def __init__(self, writer: Writer, undeleted: frozenset[File] = frozenset()) -> None:
        self._writer, self._limits, self._clock = writer, writer.retention, writer.clock
        self._names = writer.name, failed_logs.writer_name(writer.name)
        self.undeleted = undeleted
        self.expiring: dict[StoredFile, str] = {}  # each with its reason
        self.over_own_limit: set[StoredFile] = set()  # expiring for their namespace's
        # Expiring by age, after the day on which a long stop began to count: no cause for alarm.
        self.expected: set[StoredFile] = set()
        self.held_by_clock = 0  # files that would have expired, were the wall clock believed
        self.held_unsent = 0  # files that would have expired, had --emit-to sent them
        self.written_in = Counter(dict(writer.written_in))  # the writer's, before the listing
        # Bytes, once the expiring files are deleted:
        self.used = sum(map(_size, writer.settings.state_folder.glob("*")))
        self.used_in: Counter[str] = Counter()
        self.free = 0

        self._left: dict[str, dict[File, StoredFile]] = defaultdict(dict)  # by folder
        files = [file for file in changeable_files(writer.root) if file not in undeleted]
        writers = {*self._names, *self._absent_writers(files)}
        self._clock.observe()
        self._count(file for file in files if file.writer in writers)
        tables = sum(_size(layout.table_path(writer.root, folder)) for folder in self.used_in)
        # They shrink only after the files, so they must never be what fills the budget.
        self.used += min(tables, self._limits.max_size // 4 or tables)
        self.free, self.min_free = disk_room(writer.root, self._limits)

    def _absent_writers(self, files: list[File]) -> set[str]:
        if not self._limits.expire_absent_writers:
            return set()
        root = self._writer.root
        running = [
            p.stem for p in (root / layout.HIDDEN).glob("*.lock") if disk.is_running(root, p.stem)
        ]
        present = {*running, *map(failed_logs.writer_name, running), IMPORT_WRITER}
        return {file.writer for file in files} - present

    def _add_bytes(self, file: File, size: int) -> None:
        self.free -= size
        if file.writer in self._names:
            self.used += size
            self.used_in[file.folder] += size

    def _count(self, files: Iterable[File]) -> list[StoredFile]:
        """Count those of the files that exist, as they are now, among those that stay."""
        for stored in (found := stored_files(files, self._clock)):
            self._discount(stored.file)
            self._left[stored.file.folder][stored.file] = stored
            self._add_bytes(stored.file, stored.size)
        return found

    def _discount(self, file: File) -> None:
        if stored := self._left[file.folder].pop(file, None):
            self._add_bytes(file, -stored.size)

    def _expire(self, stored: StoredFile, reason: str) -> None:
        self.expiring[stored] = reason
        self._discount(stored.file)

    def keep(self, stored: StoredFile) -> None:
        """Take back the decision to delete a file."""
        del self.expiring[stored]
        self._count([stored.file])

    def _all(self, folder: str = "") -> list[StoredFile]:
        folders = [self._left[folder]] if folder else self._left.values()
        return [stored for files in folders for stored in files.values()]

    def _own(self, family: layout.Family, folder: str = "") -> list[StoredFile]:
        own = (stored for stored in self._all(folder) if stored.file.writer in self._names)
        return [stored for stored in own if stored.file.family == family]

    def _max_age(self, file: File) -> float:
        limits = self._limits.of(file.folder)
        is_for_failures = file.family == "events" or failed_logs.is_copy(file)
        return (limits.longest_age if is_for_failures else limits.max_age) or math.inf

    def apply_ages(
        self, awaits_relay: Callable[[StoredFile], bool], find_failed: failed_logs.FindFailed | None
    ) -> None:
        """Without `find_failed`, the files that can hold failed pods' lines stay."""
        old, to_copy = [], {}
        for file, _, written in self._all():
            if self._clock.age(written) > self._max_age(file):
                old.append(file)
            else:
                self.held_by_clock += self._clock.now - written > self._max_age(file)
        self._writer.close_files(old)
        for stored in self._count(old):  # an idle file can have got new lines before it was closed
            age = self._clock.age(stored.written)
            longest = self._limits.of(stored.file.folder).longest_age
            if age <= self._max_age(stored.file):
                continue
            if awaits_relay(stored):  # this may be the only copy
                self.held_unsent += 1
            elif age <= longest:
                to_copy[stored.file] = stored
            else:
                self._expire_by_age(stored, longest)
        for file in failed_logs.copy_from(to_copy, find_failed) if find_failed else ():
            self._expire_by_age(to_copy[file], self._max_age(file))
            self._count([failed_logs.copy_of(file)])

    def _expire_by_age(self, stored: StoredFile, limit: float) -> None:
        """A long stop may have been a jump of the clock, so what it ages gets a gap."""
        is_due_anyway = self._clock.age(stored.written, math.inf) > limit
        self._expire(stored, MAX_AGE if is_due_anyway else CLOCK_JUMP)
        if self._clock.age(stored.written, 2 * TRUST_SECONDS) > limit:
            self.expected.add(stored)

    def apply_sizes(self, may_compress: bool) -> None:
        by_age = set(self.expiring)
        for folder in list(self.used_in):
            self._fit(folder, self._limits.of(folder).max_size, may_compress)
        self.over_own_limit = self.expiring.keys() - by_age
        self._fit("", self._limits.max_size, may_compress)
        self._leave_free(may_compress)

    def _fit(self, folder: str, budget: int, may_compress: bool) -> None:
        """Keep one folder, or with "" all of them, within a size."""

        def used() -> int:
            return self.used_in[folder] if folder else self.used

        goal = budget * EXPIRE_TO
        if not 0 < budget * EXPIRE_AT < used():
            return
        if may_compress:
            self._compress(folder, lambda: used() > goal)
        if used() <= budget * COMPRESSED_ENOUGH:
            return
        # A flood of Events goes before logs do, or it would push out everyone's logs.
        events = self._own("events", folder)
        without_flood = max(used() - sum(s.size for s in events) + budget * EVENTS_SHARE, goal)
        self._evict(MAX_SIZE, events, lambda: used() > without_flood)
        for family in ("logs", "events"):
            self._evict(MAX_SIZE, self._own(family, folder), lambda: used() > goal)

    def _leave_free(self, may_compress: bool) -> None:
        goal, enough = self.min_free * (1 + FREE_MARGIN), self.min_free * (1 + FREE_MARGIN / 2)
        if self.free < enough and may_compress:
            self._compress("", lambda: self.free < goal)
        if self.free >= enough:
            return
        logs = [stored for stored in self._all() if stored.file.family == "logs"]
        self._evict(MIN_FREE, logs, lambda: self.free < goal)
        # Endings are small and matter most: delete them only if that really frees the disk.
        events = self._own("events")
        if self.free + sum(stored.size for stored in events) / 2 > self.min_free:
            self._evict(MIN_FREE, events, lambda: self.free < self.min_free)

    def _compress(self, folder: str, is_needed: Callable[[], bool]) -> None:
        are_open = {target.file for target in list(self._writer.open_files.values())}
        logs = sorted(self._own("logs", folder), key=lambda s: (s.file in are_open, s.written))
        for file, size, _ in logs:
            is_small = size <= self._limits.file_bytes_in(file.folder) * SMALL_FILE_SHARE
            if file.compressed or (is_small and file in are_open) or not is_needed():
                continue
            try:
                self._writer.close_files([file])
                with contextlib.suppress(FileNotFoundError):  # it was purged
                    rewriter.compress(self._writer, file)
            except (DamagedFileError, OSError) as error:
                metrics.warn("upkeep", f"cannot compress {file.path}: {error}")
            self._discount(file)
            self._count([file, file.other_form])

    def _evict(self, reason: str, files: list[StoredFile], is_needed: Callable[[], bool]) -> None:
        order = _fairest_order(files)
        while is_needed() and (candidate := next(order, None)):
            self._expire(candidate, reason)


def _fairest_order(files: list[StoredFile]) -> Iterator[StoredFile]:
    """Repeatedly pick the oldest file of the namespace that uses the most space."""
    queues: dict[str, list[StoredFile]] = {}
    for stored in sorted(files, key=lambda s: s.file.place, reverse=True):
        queues.setdefault(stored.file.folder, []).append(stored)
    largest = [(-sum(stored.size for stored in queue), folder) for folder, queue in queues.items()]
    heapq.heapify(largest)
    while largest:
        size, folder = heapq.heappop(largest)
        yield (stored := queues[folder].pop())
        if queues[folder]:
            heapq.heappush(largest, (size + stored.size, folder))
