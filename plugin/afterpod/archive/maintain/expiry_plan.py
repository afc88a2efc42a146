"""Chooses the files to compress and to delete, by age, size and free disk. It changes nothing."""

import contextlib
import heapq
import math
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from afterpod.archive import disk, layout
from afterpod.archive.layout import File
from afterpod.archive.maintain import failed_logs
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


class Shortage(NamedTuple):
    """Bytes to free by compressing some of these files, in this order."""

    needed: float
    files: list[StoredFile]


@dataclass
class Preparation:
    """What a pass has done so far, to avoid losing lines that it need not lose."""

    undeleted: frozenset[File] = frozenset()  # expired earlier, so they no longer count
    copied: set[File] = field(default_factory=set)  # their failed pods' lines are safe
    tried_to_copy: set[File] = field(default_factory=set)
    tried: set[File] = field(default_factory=set)  # to compress
    pressed: set[tuple[str, str]] = field(default_factory=set)  # limits: the flag, and any folder
    may_compress: bool = True
    awaits_relay: Callable[[StoredFile], bool] = lambda _: False


@dataclass
class ExpiryPlan:
    expiring: dict[StoredFile, str] = field(default_factory=dict)  # each with its reason
    undeleted: frozenset[File] = frozenset()  # to try again
    # Steps to take first, after which a new plan is needed:
    to_copy: list[StoredFile] = field(default_factory=list)
    shortages: list[Shortage] = field(default_factory=list)
    # Bytes, once the expiring files are deleted:
    used: int = 0
    used_in: Counter[str] = field(default_factory=Counter)
    free: int = 0
    min_free: int = 0
    written_in: Counter[str] = field(default_factory=Counter)  # the writer's, when it was made
    held_by_clock: int = 0  # files that would have expired, were the wall clock believed
    over_own_limit: set[StoredFile] = field(default_factory=set)  # expiring for their namespace's
    held_unsent: int = 0  # files that would have expired, had --emit-to sent them
    # Expiring by age, later than the day on which a long stop began to count: no cause for alarm.
    expected: set[StoredFile] = field(default_factory=set)

    def keep(self, stored: StoredFile, writer: Writer) -> None:
        """Take back the decision to delete a file."""
        del self.expiring[stored]
        self.free -= stored.size
        if failed_logs.owner(stored.file.writer) == writer.name:
            self.used += stored.size
            self.used_in[stored.file.folder] += stored.size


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


def make_plan(writer: Writer, done: Preparation | None = None) -> ExpiryPlan:
    """Plan one pass. Without `done`, it counts on no compression."""
    planner = _Planner(writer, done or Preparation(may_compress=False))
    planner.apply_ages()
    if not (planner.plan.to_copy and planner.done.may_compress):
        planner.apply_sizes()
        planner.apply_min_free()
    return planner.plan


class _Planner:
    def __init__(self, writer: Writer, done: Preparation) -> None:
        self.done = done
        self._writer, self._limits, self._clock = writer, writer.retention, writer.clock
        self._names = writer.name, failed_logs.writer_name(writer.name)
        written_in = Counter(dict(writer.written_in))
        files = [file for file in changeable_files(writer.root) if file not in done.undeleted]
        self._clock.observe()
        self._own = stored_files((f for f in files if f.writer in self._names), self._clock)
        self._others = self._of_absent_writers(files) if self._limits.expire_absent_writers else []
        self.plan = plan = ExpiryPlan(undeleted=done.undeleted, written_in=written_in)
        for stored in self._own:
            plan.used_in[stored.file.folder] += stored.size
        plan.used = plan.used_in.total() + sum(map(_size, writer.settings.state_folder.glob("*")))
        tables = sum(_size(layout.table_path(writer.root, folder)) for folder in plan.used_in)
        # They shrink only after the files, so they must never be what fills the budget.
        plan.used += min(tables, self._limits.max_size // 4 or tables)
        plan.free, plan.min_free = disk_room(writer.root, self._limits)

    def _of_absent_writers(self, files: list[File]) -> list[StoredFile]:
        root = self._writer.root
        running = [
            p.stem for p in (root / layout.HIDDEN).glob("*.lock") if disk.is_running(root, p.stem)
        ]
        present = {*running, *map(failed_logs.writer_name, running), *self._names, IMPORT_WRITER}
        absent = {file.writer for file in files} - present
        return stored_files((file for file in files if file.writer in absent), self._clock)

    def _expire(self, stored: StoredFile, reason: str) -> None:
        self.plan.expiring[stored] = reason
        self.plan.free += stored.size
        if stored.file.writer in self._names:
            self.plan.used -= stored.size
            self.plan.used_in[stored.file.folder] -= stored.size

    def _left(self, files: Iterable[StoredFile], family: layout.Family) -> list[StoredFile]:
        return [s for s in files if s.file.family == family and s not in self.plan.expiring]

    def apply_ages(self) -> None:
        for stored in (*self._own, *self._others):
            file, limits = stored.file, self._limits.of(stored.file.folder)
            is_for_failures = file.family == "events" or failed_logs.is_copy(file)
            max_age = limits.longest_age if is_for_failures else limits.max_age
            if not max_age:
                continue
            age = self._clock.age(stored.written)
            if age <= max_age:
                self.plan.held_by_clock += self._clock.now - stored.written > max_age
            elif self.done.awaits_relay(stored):  # this may be the only copy
                self.plan.held_unsent += 1
            elif age <= limits.longest_age and file not in self.done.copied:
                self.plan.to_copy += [stored] * (file not in self.done.tried_to_copy)
            else:
                # A long stop may have been a jump of the clock, so what it ages gets a gap.
                limit = max_age if file in self.done.copied else limits.longest_age
                is_due_anyway = self._clock.age(stored.written, math.inf) > limit
                self._expire(stored, MAX_AGE if is_due_anyway else CLOCK_JUMP)
                if self._clock.age(stored.written, 2 * TRUST_SECONDS) > limit:
                    self.plan.expected.add(stored)

    def apply_sizes(self) -> None:
        by_folder = defaultdict(list)
        for stored in self._own:
            by_folder[stored.file.folder].append(stored)
        by_age = set(self.plan.expiring)
        for folder, files in by_folder.items():
            self._fit(folder, files, self._limits.of(folder).max_size)
        self.plan.over_own_limit = self.plan.expiring.keys() - by_age
        self._fit("", self._own, self._limits.max_size)

    def _fit(self, folder: str, files: list[StoredFile], budget: int) -> None:
        """Keep one folder, or with "" all of them, within a size."""

        def used() -> int:
            return self.plan.used_in[folder] if folder else self.plan.used

        limit, goal = (MAX_SIZE, folder), budget * EXPIRE_TO
        threshold = budget * (COMPRESSED_ENOUGH if limit in self.done.pressed else EXPIRE_AT)
        if not 0 < threshold < used() or self._compresses_first(limit, files, used() - goal):
            return
        # A flood of Events goes before logs do, or it would push out everyone's logs.
        events = self._left(files, "events")
        without_flood = max(used() - sum(s.size for s in events) + budget * EVENTS_SHARE, goal)
        self._evict(MAX_SIZE, events, lambda: used() > without_flood)
        for family in ("logs", "events"):
            self._evict(MAX_SIZE, self._left(files, family), lambda: used() > goal)

    def apply_min_free(self) -> None:
        plan = self.plan
        goal = plan.min_free * (1 + FREE_MARGIN)
        if plan.free >= plan.min_free * (1 + FREE_MARGIN / 2):
            return
        if self._compresses_first((MIN_FREE, ""), self._own, goal - plan.free):
            return
        self._evict(
            MIN_FREE, self._left(self._own + self._others, "logs"), lambda: plan.free < goal
        )
        # Endings are small and matter most: delete them only if that really frees the disk.
        events = self._left(self._own, "events")
        if plan.free + sum(stored.size for stored in events) / 2 > plan.min_free:
            self._evict(MIN_FREE, events, lambda: plan.free < plan.min_free)

    def _compresses_first(
        self, limit: tuple[str, str], files: list[StoredFile], needed: float
    ) -> bool:
        """Plan to compress for this limit. If anything will be, deletion waits for a new plan."""
        self.done.pressed.add(limit)
        are_open = {target.file for target in list(self._writer.open_files.values())}
        plain = [
            s
            for s in self._left(files, "logs")
            if not s.file.compressed and s.file not in self.done.tried
            if s.file not in are_open
            or s.size > self._limits.file_bytes_in(s.file.folder) * SMALL_FILE_SHARE
        ]
        if plain and self.done.may_compress:
            plain.sort(key=lambda s: (s.file in are_open, s.written))
            self.plan.shortages.append(Shortage(needed, plain))
        return bool(self.plan.shortages)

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
