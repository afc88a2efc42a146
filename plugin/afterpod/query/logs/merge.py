"""Merges log lines into time order in bounded memory. The files hold them in order of arrival."""

import bisect
import heapq
import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from afterpod.archive.layout import File
from afterpod.archive.read.index import Block
from afterpod.query.archives import Archives, Extent
from afterpod.query.keys import Keys
from afterpod.query.logs.spans import Spans
from afterpod.query.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS, ArchivedPod
from afterpod.query.record_set import RecordSet
from afterpod.records import Container, Log, folder_of
from afterpod.runtime import times

# Limit on lines read but not yet returned. Above it, the latest are dropped and read again later.
MAX_WAITING_BYTES = 48 << 20
# Memory that a decoded line takes besides its text.
LINE_BYTES = 900
# Sorting is done in rounds of about this much.
ROUND_BYTES = 8 << 20
# A tail holds about this much text of `partial` records in all, since a progress bar is one line
# without end. Each container gets at least the second figure.
PARTIAL_CHARACTERS, MIN_PARTIAL_CHARACTERS = 4 << 20, 32 << 10


class Omitted(str):
    """The empty message of a `partial` record whose text a tail had no room for."""


_Entry = tuple[str, int, int, Log]  # time, span, place in the span
_time = operator.attrgetter("time")
_message = operator.attrgetter("message")
_line = operator.itemgetter(3)
_entry_time = operator.itemgetter(0)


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
    container: str | None = None
    runs: set[tuple[str | None, str, int]] | None = None  # uid, container and restart
    since: str | None = None
    until: str | None = None
    duplicates: DuplicateFilter | None = None  # set if a duplicate can arrive in a later read

    def spans(self, extents: Iterable[Extent] | None = None) -> Spans:
        keys, folders = None, None
        if self.record_set:
            keys = Keys([self.any_named, *(pod.name for pod in self.pods)])
            folders = {folder_of(pod.namespace) for pod in self.pods}
        if extents is None:
            extents = (
                self.archives.within(self.since, self.until).having(keys).extents("logs", folders)
            )
        spans = Spans(self.archives, extents, keys)
        since, until = self.since or "0", self.until or "9"
        spans.found = [s for s in spans.found if s.block.last >= since and s.block.first <= until]
        return spans

    def keep(self, lines: list[Log]) -> list[Log]:
        scope = self.archives.scope
        if self.since or self.until:
            since, until = self.since or "0", self.until or "9"
            lines = [line for line in lines if since <= line.time <= until]
        if self.record_set:
            lines = self._of_selected_pods(lines, self.record_set)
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


def _entries(lines: list[Log], span: int) -> Iterator[_Entry]:
    return zip(map(_time, lines), itertools.repeat(span), itertools.count(), lines)


def _memory_size(lines: list[Log]) -> int:
    return sum(map(len, map(_message, lines))) + LINE_BYTES * len(lines)


def _without_duplicates(
    entries: list[_Entry], spans: Spans, is_needed: bool, duplicates: DuplicateFilter | None
) -> list[Log]:
    _warn_of_repeats(entries, spans)
    if duplicates:
        return [
            line for _, at, _, line in entries if duplicates.is_new(spans.found[at].source, line)
        ]
    if not is_needed:
        return list(map(_line, entries))
    lines = []
    for _, tied in itertools.groupby(entries, _entry_time):
        group = list(tied)
        if len(group) == 1:
            lines.append(group[0][3])
            continue
        tie = DuplicateFilter(len(group))
        lines += [line for _, at, _, line in group if tie.is_new(spans.found[at].source, line)]
    return lines


def _warn_of_repeats(entries: list[_Entry], spans: Spans) -> None:
    """Warn of a line that is in two files of one writer, as after it lost its state."""
    if not spans.has_successive_files or len(set(map(_entry_time, entries))) == len(entries):
        return
    first_files: dict[int, File] = {}
    for time, at, _, line in entries:
        span = spans.found[at]
        key = hash((span.source, container_of(line), line.restart, time, line.stream, line.message))
        if first_files.setdefault(key, span.extent.file) != span.extent.file:
            spans.warn(
                "some lines appear twice, with the same time: they were archived again, as "
                "happens after a writer or its sender has lost its state"
            )
            return


def _has_several_sources(spans: Spans) -> bool:
    return len({span.source for span in spans.found}) > 1


def in_order(selection: Selection, extents: Iterable[Extent] | None = None) -> Iterator[list[Log]]:
    """Yield batches of lines in time order. Lines with equal times keep their file order."""
    with selection.spans(extents) as spans:
        may_repeat = _has_several_sources(spans)
        unread = [(s.block.first, number, None) for number, s in enumerate(spans.found)]
        queue: list[tuple[str, int, str | None]] = sorted(unread)
        waiting: list[_Entry] = []
        while queue:
            added = 0
            # A line is returned only after every span that can hold an earlier one was read.
            while queue and added < ROUND_BYTES:
                first, number, last = heapq.heappop(queue)
                lines = selection.keep(spans.read(spans.found[number]))
                if last:
                    lines = [line for line in lines if first <= line.time <= last]
                waiting += _entries(lines, number)
                added += _memory_size(lines)
            waiting.sort()
            ready = len(waiting)
            if queue:
                # Among lines of one time, those of earlier spans need not wait for later ones.
                turn = queue[0][:1] if may_repeat else queue[0][:2]
                ready = bisect.bisect_left(waiting, turn)
            yield _without_duplicates(waiting[:ready], spans, may_repeat, selection.duplicates)
            del waiting[:ready]
            if _memory_size(list(map(_line, waiting))) > MAX_WAITING_BYTES:
                _put_back_later_half(waiting, queue)


def _put_back_later_half(waiting: list[_Entry], queue: list[tuple[str, int, str | None]]) -> None:
    kept = bisect.bisect_right(waiting, waiting[len(waiting) // 2][0], key=_entry_time)
    firsts = {number: time for time, number, _, _ in reversed(waiting[kept:])}
    lasts = {number: time for time, number, _, _ in waiting[kept:]}
    del waiting[kept:]
    for number, first in firsts.items():
        heapq.heappush(queue, (first, number, lasts[number]))


def last_lines(
    selection: Selection,
    count: int,
    extents: Iterable[Extent] | None = None,
    max_characters: int | None = None,
) -> list[Log]:
    """Return the records that make up the last `count` lines of each container, in time order.

    With `max_characters`, reading also stops at about that much text of each container.
    Without it, older pieces of very long lines can be `Omitted`.
    """
    kept: dict[Hashable, list[_Entry]] = defaultdict(list)
    cutoffs: dict[Hashable, str] = {}  # older lines are not needed
    partial_sizes: dict[Hashable, int] = defaultdict(int)  # added since the last omission
    by_name: dict[str, list[ArchivedPod]] = defaultdict(list)
    for pod in selection.pods:
        by_name[pod.name].append(pod)

    def is_needed(block: Block) -> bool:
        pods = [pod for key in block.each_key() for pod in by_name.get(key, ())]
        if not all(pod.states for pod in pods) and (tallies := block.tallies()):
            namespaces = {pod.namespace for pod in pods}
            return any(
                not t.uid or t.last >= cutoffs.get((namespace, t.uid, t.container), "")
                for t in tallies
                if t.pod in by_name and selection.container in (None, t.container)
                for namespace in namespaces
            )
        return not pods or any(
            _may_hold_last_lines(pod, block, cutoffs, selection.container) for pod in pods
        )

    with selection.spans(extents) as spans:
        may_repeat = _has_several_sources(spans)
        sources = len({span.source for span in spans.found})
        newest_first = sorted(enumerate(spans.found), key=lambda pair: pair[1].block.last)[::-1]
        for number, span in newest_first if count else ():
            if not is_needed(span.block):
                continue
            touched = set()
            for entry in _entries(selection.keep(spans.read(span)), number):
                container = container_of(entry[3])
                if entry[0] >= cutoffs.get(container, ""):
                    kept[container].append(entry)
                    touched.add(container)
                    if entry[3].partial:
                        partial_sizes[container] += len(entry[3].message)
            for container in touched:
                entries = kept[container]
                if len(entries) > (count + 1) * sources:
                    entries.sort()
                    ends = [at for at, entry in enumerate(entries) if not entry[3].partial]
                    if len(ends) > (count + 1) * sources:
                        del entries[: ends[-(count + 1) * sources - 1] + 1]
                        cutoffs[container] = entries[0][0]
                if max_characters and _trim_to_size(entries, max_characters * sources):
                    cutoffs[container] = entries[0][0]
                share = max(PARTIAL_CHARACTERS // len(kept), MIN_PARTIAL_CHARACTERS)
                if not max_characters and partial_sizes[container] > share:
                    _omit_older_pieces(entries, share)
                    partial_sizes[container] = 0
        entries = sorted(itertools.chain(*kept.values()))
        return _without_duplicates(entries, spans, may_repeat, selection.duplicates)


def _omit_older_pieces(entries: list[_Entry], room: int) -> None:
    entries.sort()
    for line in map(_line, reversed(entries)):
        if line.partial:
            if room <= 0:
                line.message = Omitted()
            room -= len(line.message)


def _trim_to_size(entries: list[_Entry], max_characters: int) -> bool:
    """Drop the oldest entries beyond the size, and return whether it has been reached."""
    if sum(map(len, map(_message, map(_line, entries)))) < max_characters:
        return False
    entries.sort()
    sizes = list(itertools.accumulate(len(entry[3].message) for entry in reversed(entries)))
    del entries[: -bisect.bisect_left(sizes, max_characters) - 1]
    return True


def _is_last_run(pod: ArchivedPod, status: Container) -> bool:
    """Whether the container cannot restart. One that can may have done so unobserved."""
    return (status.state == "terminated" and status.finished is not None) and (
        pod.phase in ("Succeeded", "Failed")
        or (status.type == "init" and status.exit_code == 0 and not _has_restart_rules(pod))
        or bool(pod.first and not pod.first.may_restart(status.name))
    )


def _has_restart_rules(pod: ArchivedPod) -> bool:
    """Such a rule can run the init containers again."""
    return any(container.restart_rules for container in pod.containers)


def _may_hold_last_lines(
    pod: ArchivedPod, block: Block, cutoffs: dict[Hashable, str], only: str | None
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
        if block.last >= cutoffs.get((pod.namespace, pod.uid, status.name), ""):
            return True
    return False
