"""Counts the lines of container runs, so that a copy of one line never stands in for another.

The index's tallies answer this in the usual case. Lines are read only where there are no tallies,
and for the periods in which times repeat or overlap, since only there can a line be a copy.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby
from operator import attrgetter

from afterpod.archive.read.tallies import Tally, tallies_of
from afterpod.loglines import CHECKSUM_MODULUS, checksum_of
from afterpod.query.logs.reader import in_order
from afterpod.query.logs.selection import Selection
from afterpod.records import Log, Seal

RunKey = tuple[str | None, str | None, int | None]  # uid, container and restart

_run_of = attrgetter("uid", "container", "restart")


@dataclass
class LineCount:
    distinct: int = 0
    checksum: int = 0  # of the distinct lines
    repeats: int = 0  # further records that equal another in time, stream and text
    # Of those, the ones with no line of another time in between. The container may have printed
    # them: CRI-O gives one time to all the lines of a write.
    possibly_printed: int = 0

    def add(self, lines: int, checksum: int) -> None:
        self.distinct += lines
        self.checksum = (self.checksum + checksum) % CHECKSUM_MODULUS


def count_lines(selection: Selection, seals: dict[RunKey, Seal]) -> dict[RunKey, LineCount]:
    """Count the lines of each sealed run. The other runs that have lines get an empty count."""
    counts: dict[RunKey, LineCount] = defaultdict(LineCount)
    doubtful: dict[RunKey, tuple[str, str]] = {}
    for run, by_source in _tallies(selection).items():
        count, seal = counts[run], seals.get(run)
        if seal and any(_matches(tallies, seal) for tallies in by_source.values()):
            count.add(seal.lines, seal.checksum or 0)
        elif seal:
            certain, period = _without_overlaps(chain(*by_source.values()))
            for tally in certain:
                count.add(tally.records, tally.checksum)
            if period:
                doubtful[run] = period
    if doubtful:
        _count_by_reading(selection, doubtful, counts)
    return counts


def _tallies(selection: Selection) -> dict[RunKey, dict[object, list[Tally]]]:
    """Collect each run's tallies, by the archive and writer that have the lines."""
    uids = {(pod.namespace, uid): pod.uid for pod in selection.pods for uid in pod.uids}
    names = {pod.name for pod in selection.pods}
    found: dict[RunKey, dict[object, list[Tally]]] = defaultdict(lambda: defaultdict(list))
    with selection.spans() as spans:
        for span in spans.found:
            tallies = span.block.tallies()
            if tallies is None or any(not t.uid and t.pod in names for t in tallies):
                lines = selection.keep(spans.read(span))
                for line in lines:
                    line.container_id = None  # `keep` has resolved it, where that is possible
                for tally in tallies_of(lines):
                    found[_run_of(tally)][span.source].append(tally)
                continue
            for tally in tallies:
                if tally.uid and (uid := uids.get((span.extent.file.folder, tally.uid))):
                    found[uid, tally.container, tally.restart][span.source].append(tally)
    return found


def _matches(tallies: list[Tally], seal: Seal) -> bool:
    """Whether one writer's lines suffice, however much the other writers' overlap with them."""
    distinct = sum(tally.records for tally in _without_overlaps(tallies)[0])
    if seal.checksum is None:
        return distinct >= seal.lines
    # Release 5beeb01 summed only its own lines of a run that release 70b3225 had begun to read.
    suffixes = accumulate((tally.checksum for tally in reversed(tallies)), initial=0)
    *partial, whole = (checksum % CHECKSUM_MODULUS for checksum in suffixes)
    return sum(tally.records for tally in tallies) == seal.lines and (
        seal.checksum == whole or (distinct == seal.lines and seal.checksum in partial)
    )


def _without_overlaps(tallies: Iterable[Tally]) -> tuple[list[Tally], tuple[str, str] | None]:
    """Find the period in which a time may repeat. Return it after the tallies outside it."""
    ordered = sorted(tallies, key=attrgetter("first"))
    since = until = None
    start = end = ""  # of the current group of overlapping tallies
    for tally in ordered:
        overlaps = tally.first <= end
        start, end = start if overlaps else tally.first, max(end, tally.last)
        if overlaps or not tally.has_distinct_times:
            since, until = since or start, end
    if not since or not until:
        return ordered, None
    return [t for t in ordered if t.last < since or t.first > until], (since, until)


def _count_by_reading(
    selection: Selection, periods: dict[RunKey, tuple[str, str]], counts: dict[RunKey, LineCount]
) -> None:
    uids = {uid for uid, _, _ in periods}
    narrowed = replace(
        selection,
        pods=[pod for pod in selection.pods if pod.uid in uids],
        since=min(since for since, _ in periods.values()),
        until=max(until for _, until in periods.values()),
    )
    lines: Iterable[Log] = chain.from_iterable(in_order(narrowed))
    for time, tied in groupby(lines, attrgetter("time")):
        copies: dict[RunKey, Counter[Hashable]] = defaultdict(Counter)
        for line in tied:
            copies[_run_of(line)][hash((line.stream, line.message))] += 1
        for run, texts in copies.items():
            if run in periods and periods[run][0] <= time <= periods[run][1]:
                counts[run].add(len(texts), len(texts) * checksum_of([time.encode()]))
                counts[run].repeats += texts.total() - len(texts)
    if any(counts[run].repeats for run in periods):
        for (run, _), repeats in _repeats_within_writes(narrowed).items():
            count = counts[run]
            count.possibly_printed = min(max(count.possibly_printed, repeats), count.repeats)


def _repeats_within_writes(selection: Selection) -> Counter[tuple[RunKey, object]]:
    """Count, by run and writer, the repeats among consecutive lines that have one time."""
    repeats: Counter[tuple[RunKey, object]] = Counter()
    writes: dict[Hashable, tuple[str, set[int]]] = {}
    with selection.spans() as spans:
        for span in spans.found:
            for line in selection.keep(spans.read(span)):
                key, text = (_run_of(line), span.source), hash(line.message)
                write = writes.get((key, line.stream))
                if write and write[0] == line.time:
                    repeats[key] += text in write[1]
                    write[1].add(text)
                else:
                    writes[key, line.stream] = line.time, {text}
    return repeats
