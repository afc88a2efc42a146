"""Loads the records between `--since` and `--until`, all at once or in parts of bounded size."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.history.owner_reports import ray_cluster_of
from afterpod.query.archives import Archives, Extent
from afterpod.query.log_evidence import connect_logs
from afterpod.query.logs.spans import Spans
from afterpod.query.lookup import missing_jobs
from afterpod.query.pod_context import add_context
from afterpod.records import Log, Record, folder_of
from afterpod.runs.keys import Keys
from afterpod.runs.record_set import RecordSet

# A pod's records take about 30 kB once they are decoded and judged.
NAMES_IN_A_PART = 1000


class Period:
    """The pods and workloads that have a record or a log line in the scope's period."""

    def __init__(self, archives: Archives, with_lines: bool = True) -> None:
        self._archives = archives
        self._names: dict[str, None] = {}  # in order of appearance
        self._parents: dict[str, str] = {}  # union-find: groups a workload with its pods
        self._lines: dict[str, list[Log]] = defaultdict(list)
        known: dict[str, set[str | None]] = defaultdict(set)  # by folder
        for record in _a_record_of_each_subject(archives):
            known[folder_of(record.namespace)].update((record.pod, record.uid, record.workload))
            self._add(record)
        for line in _a_line_of_each_pod(archives, known) if with_lines else ():
            self._lines[line.pod or ""].append(line)
            self._add(line)

    @cached_property
    def _extents(self) -> list[Extent]:
        """The files that can have any of the names, at any time."""
        return self._archives.having(Keys(self._names)).extents("events")

    def _add(self, record: Record) -> None:
        if name := record.pod or record.workload:
            self._names[name] = None
        if record.pod and record.workload:
            self._parents[self._group_of(record.pod)] = self._group_of(record.workload)
        if record.workload and (cluster := ray_cluster_of(record)):
            self._parents[self._group_of(cluster)] = self._group_of(record.workload)

    def _group_of(self, name: str) -> str:
        group = name
        while (parent := self._parents.get(group, group)) != group:
            group = parent
        self._parents[name] = group
        return group

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def parts(self) -> Iterator[set[str]]:
        """Split the names into parts, keeping each workload together with its pods."""
        groups = defaultdict(list)
        for name in self._names:
            groups[self._group_of(name)].append(name)
        part: set[str] = set()
        for group in groups.values():
            part.update(group)
            if len(part) >= NAMES_IN_A_PART:
                yield part
                part = set()
        yield part

    @cached_property
    def _extents_by_name(self) -> dict[str | None, list[int]]:
        """The numbers of the extents that have each name. Any name can be in those under None."""
        found: dict[str | None, list[int]] = defaultdict(list)
        for number, extent in enumerate(self._extents):
            names: Iterable[str | None] = [None]  # reading it will report any error
            with contextlib.suppress(OSError, DamagedFileError), FileReader(extent.file) as reader:
                keys = {key for block in reader.all_blocks() for key in block.each_key()}
                names = self._names.keys() & keys
            for name in names:
                found[name].append(number)
        return found

    def _extents_with(self, names: Iterable[str]) -> list[Extent]:
        """Choose a part's files, so that not every part searches every file."""
        numbers = {n for name in (None, *names) for n in self._extents_by_name.get(name, ())}
        return [self._extents[number] for number in sorted(numbers)]

    def record_set(self, names: Iterable[str] | None = None) -> RecordSet:
        """Load all records of these names, including those outside the period."""
        keys = Keys(self._names if names is None else names)
        is_all = len(keys.exact) == len(self._names)
        extents = self._extents if is_all else self._extents_with(keys.exact)
        stored = list(self._archives.records(extents, keys))
        if jobs := missing_jobs(stored):
            of_jobs = self._archives.records(self._archives.having(jobs).extents("events"), jobs)
            stored += [each for each in of_jobs if not each.record.pod]
        record_set = RecordSet(stored)
        for name in sorted(keys.exact & self._lines.keys()):
            for line in self._lines[name]:
                record_set.learn_from_line(line)
        return connect_logs(self._archives, add_context(self._archives, record_set))


def _a_record_of_each_subject(archives: Archives) -> Iterator[Record]:
    """Yield the period's records, but only the first of a pod's that come in a row."""
    scope, subject, last = archives.scope, b"", None

    def has_new_subject(line: bytes) -> bool:
        nonlocal subject
        subject = line[line.find(b',"namespace":') : line.find(b',"message":')]
        return subject != last

    for _, _, _, record in archives.records(
        archives.within(scope.since, scope.until).extents("events"),
        wanted=lambda block: scope.overlaps(block.first, block.last),
        wanted_line=has_new_subject,
    ):
        if scope.overlaps(record.time, record.time):
            last = subject if b'"pod":' in subject else None
            yield record


def _a_line_of_each_pod(archives: Archives, known_in: dict[str, set[str | None]]) -> list[Log]:
    """Find one line of each pod, reading only blocks whose index has a new name or uid."""
    scope = archives.scope
    found: list[Log] = []
    extents = archives.within(scope.since, scope.until).extents("logs")
    with Spans(archives, extents, None) as spans:
        for span in spans.found:
            keys, known = span.block.each_key(), known_in[span.extent.file.folder]
            if scope.overlaps(span.block.first, span.block.last) and not known.issuperset(keys):
                lines = [x for x in spans.read(span) if x.pod and scope.overlaps(x.time, x.time)]
                firsts = {(x.pod, x.uid, x.container_id): x for x in reversed(lines)}.values()
                found += [line for line in firsts if scope.cluster in (None, line.cluster)]
                known.update(key for x in firsts for key in (x.pod, x.uid, x.workload))
    return found
