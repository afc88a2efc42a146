"""Says which log lines a query is about."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from afterpod.query.archives import Archives, Extent
from afterpod.query.logs.spans import Spans
from afterpod.records import Log, folder_of
from afterpod.runs.keys import Keys
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.record_set import RecordSet
from afterpod.runs.scope import ALWAYS, TimeRange


def container_of(line: Log) -> Hashable:
    return line.namespace, line.uid or line.pod or line.tag, line.container


class DuplicateFilter:
    """Drops lines that several sources hold, such as a node's archive and the central one.

    It remembers the latest `capacity` lines. A line that one source has twice was printed twice.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._counts: OrderedDict[int, dict[object, int]] = OrderedDict()

    def is_new(self, source: object, line: Log) -> bool:
        key = hash((container_of(line), line.time, line.stream, line.message))
        counts = self._counts.setdefault(key, {})
        given = max(counts.values(), default=0)
        counts[source] = counts.get(source, 0) + 1
        if len(self._counts) > self._capacity:
            self._counts.popitem(last=False)
        return counts[source] > given


@dataclass
class Selection:
    """Selects log lines, and fills in their pod's uid and container run where these are known."""

    archives: Archives
    record_set: RecordSet | None = None  # without one, the lines of all pods
    pods: list[ArchivedPod] = field(default_factory=list)
    any_named: str | None = None  # also pods of this name that are not known yet
    uids: frozenset[str] | None = None  # in place of a `record_set`, where pods have no records
    container: str | None = None
    runs: set[tuple[str | None, str, int]] | None = None  # uid, container and restart
    since: str | None = None
    until: str | None = None
    duplicates: DuplicateFilter | None = None  # set if a duplicate can arrive in a later read

    def spans(self, extents: Iterable[Extent] | None = None) -> Spans:
        keys, folders = None if self.uids is None else Keys(self.uids), None
        if self.record_set:
            keys = Keys([self.any_named, *(pod.name for pod in self.pods)])
            folders = {folder_of(pod.namespace) for pod in self.pods}
        period = TimeRange(self.since or ALWAYS.first, self.until or ALWAYS.last)
        if extents is None:
            extents = self.archives.extents("logs", folders, keys, period)
        else:
            extents = self.archives.among(extents, keys, period)
        spans = Spans(self.archives, extents, keys)
        spans.found = [s for s in spans.found if period.overlaps(s.block.first, s.block.last)]
        return spans

    def keep(self, lines: list[Log]) -> list[Log]:
        scope = self.archives.scope
        if self.since or self.until:
            since, until = self.since or "0", self.until or "9"
            lines = [line for line in lines if since <= line.time <= until]
        if self.record_set:
            lines = self._of_selected_pods(lines, self.record_set)
        elif self.uids is not None:
            lines = [line for line in lines if line.uid in self.uids]
        elif scope.cluster:
            lines = [line for line in lines if line.cluster == scope.cluster]
        if self.container:
            lines = [line for line in lines if line.container == self.container]
        if self.runs is not None:
            lines = [x for x in lines if (x.uid, x.container, x.restart) in self.runs]
        return lines

    def __post_init__(self) -> None:
        self._pods = set(self.pods)
        self._uids = {pod.uid for pod in self.pods if pod.uid}
        self._names = {pod.name for pod in self.pods}

    def _of_selected_pods(self, lines: list[Log], record_set: RecordSet) -> list[Log]:
        uids = self._uids
        return [
            line
            for line in lines
            if (line.uid in uids and not line.container_id) or self._assign_to_pod(line, record_set)
        ]

    def _assign_to_pod(self, line: Log, record_set: RecordSet) -> bool:
        if line.pod not in self._names and line.pod != self.any_named:
            return False
        if (pod := record_set.owner_of(line)) is None:
            is_in_scope = self.archives.scope.cluster in (None, line.cluster)
            return is_in_scope and line.pod is not None and line.pod == self.any_named
        line.uid = pod.uid
        return pod in self._pods
