"""Decides which records of its own namespaces a limited reader sees.

A namespace's folder can also hold the records of an earlier namespace of that name, or of one in
another cluster. Time alone does not separate the earlier one's: a writer that was down reports
its pods as vanished, and seals their logs, after the new namespace was created, and retention
lists their names in a gap months later. So the objects from before are hidden by uid as well.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from afterpod.archive.layout import Family, File
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.query.masking import Masker
from afterpod.records import End, Gap, Job, Log, Pod, Record, Seal, decode_line
from afterpod.runs.rows import Row
from afterpod.runs.scope import ALWAYS, TimeRange
from afterpod.runtime import times

# A resumed watch replays what it missed, so an earlier pod can be first written a little later.
REPLAY_SECONDS = 3600
# A node's clock can be behind the API server's by this much without its pods being hidden.
NODE_CLOCK_SECONDS = 300
# A container that could not start has its start in 1970.
_REAL_TIMES = "2000"
_TIMES = re.compile(rb'"(?:time|created)":"([^"]*)')
_SHARED_WITH_END = ("namespace", "pod", "uid", "workload_uid", "cluster", "message")

Periods = Sequence[tuple[str, str]]


class Visibility:
    """`created` has the creation time of those `namespaces` that do not inherit older records.

    Where the reader may read deleted namespaces of a name, `periods` has all that they may read.

    With None for `namespaces`, only the records of other clusters are hidden. Without a `cluster`,
    the reader's own is the one that has no name in the records.

    `files` lists a namespace's files, and may leave out those outside a period.
    `records_of` gives all the records of a uid in a namespace.
    """

    def __init__(
        self,
        namespaces: frozenset[str] | None,
        created: Mapping[str, str],
        periods: Mapping[str, Periods],
        cluster: str | None,
        files: Callable[[Family, str, TimeRange], list[File]],
        records_of: Callable[[str, str], Iterator[Record]],
        warn: Callable[[str], None],
    ) -> None:
        self._namespaces = namespaces
        self._created, self._periods = created, periods
        self._creations: dict[str, dict[str | None, str]] = {}
        self._cluster = cluster
        self._files, self._records_of, self._warn = files, records_of, warn
        self._is_dated: dict[str, bool] = {}  # by uid
        self._earlier: dict[str, set[str]] = {}
        self._masker = Masker(namespaces or frozenset(), lambda uid: uid in self._own_uids)

    def shown(self, folder: str, record: Record) -> Record | None:
        """Return the record as the reader may see it, if at all."""
        if not (self._is_in_cluster(record) and self._is_in_periods(folder, record)):
            return None
        if (created := self._created.get(folder)) and (
            _began_before(record, created)
            or not self.earlier_uids(folder).isdisjoint(_uids_of(record))
            or (isinstance(record, Seal | Gap) and self.is_undated(folder, record.uid))
        ):
            return None
        if created and isinstance(record, Pod) and record.uid:
            self._is_dated[record.uid] = True
        return record if self._namespaces is None else self._masker.masked(record)

    def is_undated(self, folder: str, uid: str | None) -> bool:
        """Whether a pod has only seals and gaps, whose times are those of the log's reader."""
        if not (uid and folder in self._created):
            return False
        if uid not in self._is_dated:
            records = self._records_of(folder, uid)
            self._is_dated[uid] = any(not isinstance(each, Seal | Gap) for each in records)
        return not self._is_dated[uid]

    def shown_lines(self, folder: str, lines: list[Log]) -> list[Log]:
        lines = [line for line in lines if not line.cluster or self._is_in_cluster(line)]
        if not (created := self._created.get(folder)):
            return lines
        if folder in self._periods:
            lines = [line for line in lines if self._is_in_periods(folder, line)]
        earlier = self.earlier_uids(folder)
        return [line for line in lines if line.time >= created and line.uid not in earlier]

    def shown_row(self, folder: str, row: Row) -> Row | None:
        """A row is shown as its pod's `end` record would be, which has the same message."""
        fields = {name: getattr(row, name) for name in _SHARED_WITH_END}
        cause = row.cause or row.trouble or "unschedulable"  # as what waits in a queue is
        end = self.shown(folder, End(time=row.created, phase="", cause=cause, **fields))
        if end is None or (row.phase is None and self.is_undated(folder, row.uid)):
            return None
        return row if end.message == row.message else replace(row, message=end.message)

    def _is_in_cluster(self, record: Record) -> bool:
        if record.cluster and not self._cluster:
            self._warn("records that name a cluster are hidden, since `serve` has no --cluster")
        return record.cluster in (None, self._cluster)

    def _is_in_periods(self, folder: str, record: Record) -> bool:
        """A record belongs to the namespace in which its pod or Job was created, if known."""
        if folder not in self._periods:
            return True
        if folder not in self._creations:
            self._creations[folder] = dict(_creations_in(self._files("events", folder, ALWAYS)))
        uid, _, object_uid = _uids_of(record)
        time = self._creations[folder].get(uid or object_uid, record.time)
        return any(first <= time < end for first, end in self._periods[folder])

    def earlier_uids(self, folder: str) -> set[str]:
        """Find the objects of the earlier namespace. A read error is raised, to hide the file."""
        if folder not in self._created:
            return set()
        if folder not in self._earlier:
            uids: set[str] = set()
            created = self._created[folder]
            replayed_by = times.shifted(created, REPLAY_SECONDS)
            for file in self._files("events", folder, TimeRange(last=replayed_by)):
                with contextlib.suppress(FileNotFoundError), FileReader(file) as reader:
                    uids.update(_uids_from_before(reader, created))
            # A pod that no watch saw is known only by its lines, which a node's clock has dated.
            before = times.shifted(created, -NODE_CLOCK_SECONDS)
            for file in self._files("logs", folder, TimeRange(last=before)):
                with contextlib.suppress(FileNotFoundError), FileReader(file) as reader:
                    uids.update(_uids_with_lines_before(reader, before))
            self._earlier[folder] = uids
        return self._earlier[folder]

    @cached_property
    def _own_uids(self) -> set[str]:
        uids: set[str] = set()
        for folder in self._namespaces or ():
            for file in self._files("events", folder, ALWAYS):
                with contextlib.suppress(OSError, DamagedFileError), FileReader(file) as reader:
                    uids.update(uid for b in reader.all_blocks() for uid in b.each_key("uid"))
        return uids


def _creations_in(files: list[File]) -> Iterator[tuple[str | None, str]]:
    """Yield each pod's and owner's uid with its creation. A read error is raised, to hide all."""
    for file in files:
        with contextlib.suppress(FileNotFoundError), FileReader(file) as reader:
            for line in (line for _, data in reader.read() for line in data.splitlines()):
                with contextlib.suppress(ValueError):
                    record = decode_line(line) if b"reated" in line else None
                    if isinstance(record, Pod) and record.uid and record.created:
                        yield record.uid, record.created
                    elif isinstance(record, Job) and record.condition == "Created":
                        yield record.object.uid or "", record.time


def _uids_from_before(reader: FileReader, created: str) -> Iterator[str]:
    replayed_by, before = times.shifted(created, REPLAY_SECONDS), created.encode()
    for block in reader.blocks:
        if block.last < created:
            yield from block.each_key("uid")
    for _, data in reader.read(lambda block: block.first < replayed_by and block.last >= created):
        if min(_TIMES.findall(data), default=before) >= before:
            continue  # as in every namespace that has had no predecessor
        for line in data.splitlines():
            with contextlib.suppress(ValueError):
                record = decode_line(line)
                # Only these two have their creation time from the API server's own clock.
                if isinstance(record, Pod) and record.created and record.created < created:
                    yield from filter(None, _uids_of(record))
                elif isinstance(record, Job) and record.time < created and record.object.uid:
                    yield record.object.uid


def _uids_with_lines_before(reader: FileReader, before: str) -> Iterator[str]:
    for block in reader.blocks:
        if block.last < before:
            yield from block.each_key("uid")
    for _, data in reader.read(lambda block: block.first < before <= block.last):
        for line in data.splitlines():
            if (time := _TIMES.search(line)) and time[1] < before.encode():
                with contextlib.suppress(ValueError):
                    yield from filter(None, [decode_line(line).uid])


def _uids_of(record: Record) -> list[str | None]:
    own = getattr(record, "object", None)
    return [record.uid, record.workload_uid, own.uid if own else None]


def _began_before(record: Record, created: str) -> bool:
    """Whether the record's own times show that it is from before the namespace was created."""
    if record.time < created:
        return True
    if isinstance(record, Gap):
        return (record.to or created) < created
    if isinstance(record, Pod) and record.created:
        return record.created < created
    starts = [container.started for container in getattr(record, "containers", ())]
    starts += [getattr(record, field, None) for field in ("started", "since", "first_time")]
    early = [start for start in starts if start and _REAL_TIMES < start < created]
    return bool(early) and times.seconds_between(min(early), created) > NODE_CLOCK_SECONDS
