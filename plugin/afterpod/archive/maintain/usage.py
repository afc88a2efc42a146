"""Measures what fills an archive, how fast it grows, and how long its budget lasts.

It counts from the index, and reads a block only where that has no answer.
"""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from afterpod.archive import layout
from afterpod.archive.maintain import failed_logs
from afterpod.archive.maintain.expiry_plan import EXPIRE_AT, EXPIRE_TO, StoredFile, stored_files
from afterpod.archive.maintain.retention_status import MUCH_LESS, RetentionStatus
from afterpod.archive.maintain.rewriter import gzip_member
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.read.index import Block
from afterpod.records import OTHER
from afterpod.runtime import times

DAY = 86400
# A younger archive's growth is spread over this long, so that one burst is not taken for a rate.
SHORTEST_WINDOW_SECONDS = 3600
NOISIEST = 10


class NamespaceUsage(msgspec.Struct):
    namespace: str
    bytes: int = 0  # on disk, with the index
    log_bytes: int = 0
    event_bytes: int = 0
    lines: int = 0
    oldest: str | None = None
    oldest_line: str | None = None
    lines_per_day: int = 0
    bytes_per_day: int = 0  # once the logs are compressed


class WorkloadUsage(msgspec.Struct):
    namespace: str
    workload: str
    lines: int = 0
    bytes: int = 0  # as JSON Lines: each block's text is divided by its lines


class Budget(msgspec.Struct):
    writer: str
    bytes: int = 0
    compressed_bytes: int = 0  # an estimate of `bytes` once all logs are compressed
    bytes_per_day: int = 0
    max_size: int | None = None
    max_age_seconds: float | None = None
    holds_seconds: int | None = None
    full_in_seconds: int | None = None  # None if --max-age frees room before that
    warning: str | None = None


class ArchiveUsage(msgspec.Struct):
    archive: str
    bytes: int
    lines: int
    namespaces: list[NamespaceUsage]
    workloads: list[WorkloadUsage]
    writers: list[Budget]
    problems: list[str]


class _Line(msgspec.Struct, gc=False):
    pod: str | None = None
    workload: str | None = None


_decode_line = msgspec.json.Decoder(_Line).decode


def measure(
    root: Path, wanted: Iterable[str], max_size: int | None = None, max_age: float | None = None
) -> ArchiveUsage:
    """Measure some namespaces. The budgets count all, and default to each writer's own limits."""
    meter, wanted = _Meter(), set(wanted)
    for folder in layout.folders(root):
        try:
            for stored in stored_files(layout.files_in(root, folder)):
                meter.add(stored)
        except OSError as error:
            if folder in wanted:
                meter.problems.append(f"cannot read {error.filename}: {error.strerror}")
    meter.make_daily()
    for budget in meter.writers.values():
        status = RetentionStatus.load(root, budget.writer) or RetentionStatus(0, 0)
        budget.max_size = (status.max_size if max_size is None else max_size) or None
        budget.max_age_seconds = (status.max_age if max_age is None else max_age) or None
        _forecast(budget)
        budget.warning = status.warning(meter.now) or _forecast_warning(budget)
    namespaces = [each for each in meter.namespaces.values() if each.namespace in wanted]
    workloads = [each for each in meter.workloads.values() if each.namespace in wanted]
    return ArchiveUsage(
        str(root),
        sum(each.bytes for each in namespaces),
        sum(each.lines for each in namespaces),
        sorted(namespaces, key=lambda each: -each.bytes),
        sorted(workloads, key=lambda each: -each.bytes)[:NOISIEST],
        sorted(meter.writers.values(), key=lambda each: each.writer),
        meter.problems,
    )


def _forecast(budget: Budget) -> None:
    if budget.max_size and budget.bytes_per_day:
        rate = budget.bytes_per_day / DAY
        budget.holds_seconds = round(budget.max_size * EXPIRE_TO / rate)
        if budget.holds_seconds < (budget.max_age_seconds or float("inf")):
            room = max(budget.max_size * EXPIRE_AT - budget.compressed_bytes, 0)
            budget.full_in_seconds = round(room / rate)


def _forecast_warning(budget: Budget) -> str | None:
    if budget.holds_seconds is None or not budget.max_age_seconds:
        return None
    is_short = budget.holds_seconds < budget.max_age_seconds * MUCH_LESS
    return "at this rate, --max-size holds much less than --max-age" if is_short else None


class _Meter:
    def __init__(self) -> None:
        self.now = time.time()
        self._now_text = times.to_text(int(self.now * times.SECOND))
        self._since = times.shifted(self._now_text, -DAY)
        self._oldest = self._now_text
        self.namespaces: dict[str, NamespaceUsage] = {}
        self.workloads: dict[tuple[str, str], WorkloadUsage] = {}
        self.writers: dict[str, Budget] = {}
        self.problems: list[str] = []
        self._workload_of: dict[str, dict[str | None, str]] = defaultdict(dict)  # by folder, pod

    def add(self, stored: StoredFile) -> None:
        file, name = stored.file, failed_logs.owner(stored.file.writer)
        space = self.namespaces.setdefault(file.folder, NamespaceUsage(file.folder))
        budget = self.writers.setdefault(name, Budget(name))
        space.bytes += stored.size
        budget.bytes += stored.size
        if file.family == "logs":
            space.log_bytes += stored.size
        else:
            space.event_bytes += stored.size
        try:
            with contextlib.suppress(FileNotFoundError), FileReader(file) as reader:
                self._add_blocks(stored, reader, space, budget)
        except DamagedFileError as error:
            self.problems.append(str(error))

    def _add_blocks(
        self, stored: StoredFile, reader: FileReader, space: NamespaceUsage, budget: Budget
    ) -> None:
        file = reader.file
        is_logs = file.family == "logs"
        final_size = stored.size
        if is_logs and not file.compressed:
            final_size -= round(reader.status.st_size * (1 - _compression_ratio(reader)))
        budget.compressed_bytes += final_size
        length = recent = 0
        for block, data in _blocks(reader):
            length += block.length
            if block.first[:1] > "0":  # a block with no record has no time
                space.oldest = min(space.oldest or block.first, block.first)
                self._oldest = min(self._oldest, max(block.first, file.day))
                if is_logs:
                    space.oldest_line = min(space.oldest_line or block.first, block.first)
            # Lines can arrive long after they were printed, so today's file counts whole.
            is_recent = stored.written > self.now - DAY and (
                block.last >= self._since or file.day > self._since[:10]
            )
            recent += block.length * is_recent
            if is_logs:
                self._add_lines(reader, block, data, space, is_recent)
        growth = round(final_size * recent / (length or 1))
        space.bytes_per_day += growth
        budget.bytes_per_day += growth

    def _add_lines(
        self,
        reader: FileReader,
        block: Block,
        data: bytes | None,
        space: NamespaceUsage,
        is_recent: bool,
    ) -> None:
        workload_of = self._workload_of[space.namespace]
        lines: Counter[str | None] = Counter()
        for tally in block.tallies() or ():
            lines[tally.pod] += tally.records
        if not lines or (is_recent and not lines.keys() <= workload_of.keys()):
            lines = _count_by_reading(data or reader.read_block(block), workload_of)
        space.lines += (total := lines.total())
        if is_recent:
            space.lines_per_day += total
            for pod, count in lines.items():
                key = space.namespace, workload_of[pod]
                workload = self.workloads.setdefault(key, WorkloadUsage(*key))
                workload.lines += count
                workload.bytes += block.length * count // total

    def make_daily(self) -> None:
        """Scale the growth of an archive that is less than a day old."""
        oldest = self._oldest if "T" in self._oldest else f"{self._oldest}T00:00:00Z"
        age = DAY
        with contextlib.suppress(ValueError):
            age = min(round(times.seconds_between(oldest, self._now_text)), DAY)
        scale = DAY / max(age, SHORTEST_WINDOW_SECONDS)
        for space in self.namespaces.values():
            space.lines_per_day = round(space.lines_per_day * scale)
            space.bytes_per_day = round(space.bytes_per_day * scale)
        for budget in self.writers.values():
            budget.bytes_per_day = round(budget.bytes_per_day * scale)


def _blocks(reader: FileReader) -> Iterator[tuple[Block, bytes | None]]:
    """Each block, with its text if it had to be read because the index lacks it."""
    yield from ((block, None) for block in reader.blocks)
    yield from ((index.describe(offset, data), data) for offset, data in reader.read_unindexed())


def _count_by_reading(data: bytes, workload_of: dict[str | None, str]) -> Counter[str | None]:
    """Count a block's lines by pod, and learn the workloads of those pods."""
    lines: Counter[str | None] = Counter()
    for text in data.split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            line = _decode_line(text)
            lines[line.pod] += 1
            if line.workload or line.pod not in workload_of:
                workload_of[line.pod] = line.workload or (f"pod/{line.pod}" if line.pod else OTHER)
    return lines


def _compression_ratio(reader: FileReader) -> float:
    """Estimate it from the middle block of a plain file."""
    blocks = reader.blocks
    sample = reader.read_block(blocks[len(blocks) // 2]) if blocks else b""
    sample = sample or next(reader.scan_all(), (0, b""))[1]
    return len(gzip_member(sample)) / len(sample) if sample else 1
