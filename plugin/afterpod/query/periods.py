"""All that happened between `--since` and `--until`, at once or in parts of a bounded size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from afterpod.query.archives import Archives
from afterpod.query.keys import Keys
from afterpod.query.logs.spans import Spans
from afterpod.query.lookup import missing_jobs
from afterpod.query.record_set import RecordSet
from afterpod.records import Log, Record

# A pod's records take about 30 kB once they are decoded and judged.
NAMES_IN_A_PART = 1000


class Period:
    """Knows the pods and workloads that have a record or a line in it."""

    def __init__(self, archives: Archives, with_lines: bool = True) -> None:
        self._archives = archives
        self._extents = archives.extents("events")
        self._names: dict[str, None] = {}  # in the order met
        self._leaders: dict[str, str] = {}  # leads from each name to the one of its group
        self._lines: dict[str, list[Log]] = defaultdict(list)
        scope, known = archives.scope, set[str | None]()
        for *_, record in archives.records(
            self._extents, wanted=lambda block: scope.overlaps(block.first, block.last)
        ):
            if scope.overlaps(record.time, record.time):
                known.update((record.pod, record.uid, record.workload))
                self._meet(record)
        for line in _a_line_of_each_pod(archives, known) if with_lines else ():
            self._lines[line.pod or ""].append(line)
            self._meet(line)

    def _meet(self, record: Record) -> None:
        if name := record.pod or record.workload:
            self._names[name] = None
        if record.pod and record.workload:
            self._leaders[self._leader(record.pod)] = self._leader(record.workload)

    def _leader(self, name: str) -> str:
        leader = name
        while (further := self._leaders.get(leader, leader)) != leader:
            leader = further
        self._leaders[name] = leader
        return leader

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def parts(self) -> Iterator[set[str]]:
        """A workload is never split from its pods, nor a pod from its namesakes."""
        groups = defaultdict(list)
        for name in self._names:
            groups[self._leader(name)].append(name)
        part: set[str] = set()
        for group in groups.values():
            part.update(group)
            if len(part) >= NAMES_IN_A_PART:
                yield part
                part = set()
        yield part

    def record_set(self, names: Iterable[str] | None = None) -> RecordSet:
        """With all their records, also those from outside the period."""
        keys = Keys(self._names if names is None else names)
        seen = list(self._archives.records(self._extents, keys))
        of_jobs = self._archives.records(self._extents, missing_jobs(seen))
        catalog = RecordSet([*seen, *(each for each in of_jobs if not each.record.pod)])
        for name in sorted(keys.exact & self._lines.keys()):
            for line in self._lines[name]:
                catalog.learn_from_line(line)
        return catalog


def _a_line_of_each_pod(archives: Archives, known: set[str | None]) -> list[Log]:
    """It reads only the blocks in which the index shows a name or uid that is new."""
    scope = archives.scope
    found: list[Log] = []
    with Spans(archives, archives.extents("logs"), None) as spans:
        for span in spans.found:
            keys = span.block.each_key()
            if scope.overlaps(span.block.first, span.block.last) and not known.issuperset(keys):
                lines = [x for x in spans.read(span) if x.pod and scope.overlaps(x.time, x.time)]
                firsts = {(x.pod, x.uid, x.container_id): x for x in reversed(lines)}.values()
                found += [line for line in firsts if scope.cluster in (None, line.cluster)]
                known.update(key for x in firsts for key in (x.pod, x.uid, x.workload))
    return found
