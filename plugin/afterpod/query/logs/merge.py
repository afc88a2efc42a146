"""Log lines in time order, in bounded memory, although the files hold them in order of arrival."""

import bisect
import heapq
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from afterpod.archive.read.index import Block
from afterpod.query.archives import Archives, Extent
from afterpod.query.keys import Keys
from afterpod.query.logs.duplicates import Copies, container_of
from afterpod.query.logs.spans import Spans
from afterpod.query.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS, ArchivedPod
from afterpod.query.record_set import RecordSet
from afterpod.records import Container, Log, folder_of
from afterpod.runtime import times

# Lines that wait for their turn. Past this, the latest are dropped and read again when it comes.
MAX_WAITING_BYTES = 48 << 20
# What a decoded line takes besides its text.
LINE_BYTES = 900
# Sorting is done in rounds of about this much.
ROUND_BYTES = 8 << 20

_Entry = tuple[str, int, int, Log]  # time, span, place in the span
_time = operator.attrgetter("time")
_message = operator.attrgetter("message")
_line = operator.itemgetter(3)
_entry_time = operator.itemgetter(0)


@dataclass
class Selection:
    """Which lines. Those that pass have their pod's uid and run, as far as these are known."""

    archives: Archives
    catalog: RecordSet | None = None  # without one, the lines of all pods
    pods: list[ArchivedPod] = field(default_factory=list)
    any_named: str | None = None  # also pods of this name that are not known yet
    container: str | None = None
    runs: set[tuple[str | None, str, int]] | None = None  # uid, container and restart
    since: str | None = None
    until: str | None = None
    copies: Copies | None = None  # where a line's copy can come in a later reading

    def spans(self, extents: Iterable[Extent] | None = None) -> Spans:
        keys, folders = None, None
        if self.catalog:
            keys = Keys([self.any_named, *(pod.name for pod in self.pods)])
            folders = {folder_of(pod.namespace) for pod in self.pods}
        extents = self.archives.extents("logs", folders) if extents is None else extents
        spans = Spans(self.archives, extents, keys)
        since, until = self.since or "0", self.until or "9"
        spans.found = [s for s in spans.found if s.block.last >= since and s.block.first <= until]
        return spans

    def keep(self, lines: list[Log]) -> list[Log]:
        scope = self.archives.scope
        if self.since or self.until:
            since, until = self.since or "0", self.until or "9"
            lines = [line for line in lines if since <= line.time <= until]
        if self.catalog:
            lines = self._of_the_pods(lines, self.catalog)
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

    def _of_the_pods(self, lines: list[Log], catalog: RecordSet) -> list[Log]:
        uids = self._uids
        return [
            line
            for line in lines
            if (line.uid in uids and not line.container_id) or self._adopt(line, catalog)
        ]

    def _adopt(self, line: Log, catalog: RecordSet) -> bool:
        if line.pod not in self._names and line.pod != self.any_named:
            return False
        if (pod := catalog.owner_of(line)) is None:
            is_in_scope = self.archives.scope.cluster in (None, line.cluster)
            return is_in_scope and line.pod is not None and line.pod == self.any_named
        line.uid = pod.uid
        return pod in self._pods


def _entries(lines: list[Log], span: int) -> Iterator[_Entry]:
    return zip(map(_time, lines), itertools.repeat(span), itertools.count(), lines)


def _weight(lines: list[Log]) -> int:
    return sum(map(len, map(_message, lines))) + LINE_BYTES * len(lines)


def _without_copies(
    entries: list[_Entry], spans: Spans, is_needed: bool, copies: Copies | None
) -> list[Log]:
    if copies:
        return [line for _, at, _, line in entries if copies.is_new(spans.found[at].source, line)]
    if not is_needed:
        return list(map(_line, entries))
    lines = []
    for _, tied in itertools.groupby(entries, _entry_time):
        group = list(tied)
        if len(group) == 1:
            lines.append(group[0][3])
            continue
        tie = Copies(len(group))
        lines += [line for _, at, _, line in group if tie.is_new(spans.found[at].source, line)]
    return lines


def _has_several_sources(spans: Spans) -> bool:
    return len({span.source for span in spans.found}) > 1


def in_order(selection: Selection, extents: Iterable[Extent] | None = None) -> Iterator[list[Log]]:
    """Ties keep the order of the files."""
    with selection.spans(extents) as spans:
        may_repeat = _has_several_sources(spans)
        unread = [(s.block.first, number, None) for number, s in enumerate(spans.found)]
        queue: list[tuple[str, int, str | None]] = sorted(unread)
        waiting: list[_Entry] = []
        while queue:
            added = 0
            # All that can tie with the earliest line must be read before that can go out.
            while queue and added < ROUND_BYTES:
                first, number, last = heapq.heappop(queue)
                lines = selection.keep(spans.read(spans.found[number]))
                if last:
                    lines = [line for line in lines if first <= line.time <= last]
                waiting += _entries(lines, number)
                added += _weight(lines)
            waiting.sort()
            ready = len(waiting)
            if queue:
                # Among lines of one time, those of earlier spans need not wait for later ones.
                turn = queue[0][:1] if may_repeat else queue[0][:2]
                ready = bisect.bisect_left(waiting, turn)
            yield _without_copies(waiting[:ready], spans, may_repeat, selection.copies)
            del waiting[:ready]
            if _weight(list(map(_line, waiting))) > MAX_WAITING_BYTES:
                _put_back_later_half(waiting, queue)


def in_any_order(selection: Selection) -> Iterator[list[Log]]:
    with selection.spans() as spans:
        if not _has_several_sources(spans):
            yield from (selection.keep(spans.read(span)) for span in spans.found)
            return
    yield from in_order(selection)  # only that finds the copies


def _put_back_later_half(waiting: list[_Entry], queue: list[tuple[str, int, str | None]]) -> None:
    kept = bisect.bisect_right(waiting, waiting[len(waiting) // 2][0], key=_entry_time)
    firsts = {number: time for time, number, _, _ in reversed(waiting[kept:])}
    lasts = {number: time for time, number, _, _ in waiting[kept:]}
    del waiting[kept:]
    for number, first in firsts.items():
        heapq.heappush(queue, (first, number, lasts[number]))


def last_lines(
    selection: Selection, count: int, extents: Iterable[Extent] | None = None
) -> list[Log]:
    """The records that make up the last `count` lines of each container, in time order."""
    kept: dict[Hashable, list[_Entry]] = defaultdict(list)
    floors: dict[Hashable, str] = {}  # what is older than this is not needed
    by_name: dict[str, list[ArchivedPod]] = defaultdict(list)
    for pod in selection.pods:
        by_name[pod.name].append(pod)

    def is_needed(block: Block) -> bool:
        pods = [pod for key in block.each_key() for pod in by_name.get(key, ())]
        return not pods or any(_may_lack(pod, block, floors, selection.container) for pod in pods)

    with selection.spans(extents) as spans:
        may_repeat = _has_several_sources(spans)
        copies = len({span.source for span in spans.found})
        newest_first = sorted(enumerate(spans.found), key=lambda pair: pair[1].block.last)[::-1]
        for number, span in newest_first if count else ():
            if not is_needed(span.block):
                continue
            touched = set()
            for entry in _entries(selection.keep(spans.read(span)), number):
                container = container_of(entry[3])
                if entry[0] >= floors.get(container, ""):
                    kept[container].append(entry)
                    touched.add(container)
            for container in touched:
                entries = kept[container]
                if len(entries) > (count + 1) * copies:
                    entries.sort()
                    ends = [at for at, entry in enumerate(entries) if not entry[3].partial]
                    if len(ends) > (count + 1) * copies:
                        del entries[: ends[-(count + 1) * copies - 1] + 1]
                        floors[container] = entries[0][0]
        entries = sorted(itertools.chain(*kept.values()))
        return _without_copies(entries, spans, may_repeat, selection.copies)


def _is_last_run(pod: ArchivedPod, status: Container) -> bool:
    """A container that can restart may have done so while nobody watched."""
    return (status.state == "terminated" and status.finished is not None) and (
        pod.phase in ("Succeeded", "Failed")
        or (status.type == "init" and status.exit_code == 0)
        or (status.type != "sidecar" and bool(pod.first and pod.first.restart_policy == "Never"))
    )


def _may_lack(
    pod: ArchivedPod, block: Block, floors: dict[Hashable, str], only: str | None
) -> bool:
    """Whether the block can hold a line among the last of one of the pod's containers."""
    if not pod.states:
        return True
    for status in pod.states[-1].containers:
        if only not in (None, status.name):
            continue
        if _is_last_run(pod, status) and block.first > times.shifted(
            status.finished or "", TRAILING_SECONDS
        ):
            continue
        if (
            not status.restart
            and status.started
            and block.last < times.shifted(status.started, -CLOCK_SLACK_SECONDS)
        ):
            continue
        if block.last >= floors.get((pod.namespace, pod.uid, status.name), ""):
            return True
    return False
