"""Reads log lines in time order, in either direction and in bounded memory.

The files hold lines in order of arrival. So blocks are read in the order of their nearest time,
and a line waits until every block that can hold a nearer one has been read. It waits as the bytes
of its record, which begin with its time. Decoding only a batch at a time keeps the work in the
CPU's cache, and takes no Python step for each line.
"""

import io
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate, chain, pairwise, repeat
from operator import itemgetter
from typing import NamedTuple

from afterpod.archive.layout import File
from afterpod.archive.read.index import Block
from afterpod.loglines import TIME_PLACE
from afterpod.query.archives import Extent
from afterpod.query.logs.raw_lines import RawLines
from afterpod.query.logs.selection import Selection
from afterpod.query.logs.sieve import Sieve
from afterpod.query.logs.spans import Span, Spans
from afterpod.records import Log, encode_lines

# Limit on lines read but not yet returned. Above it, the furthest are dropped and read again later.
MAX_WAITING_BYTES = 48 << 20
# Memory that a waiting line takes besides its bytes.
LINE_BYTES = 60
BATCH_LINES = 400
# A round looks at every block that has waiting lines, so it reads one more for each this many.
BLOCKS_PER_READ = 16

_time_in = itemgetter(TIME_PLACE)


class Position(NamedTuple):
    """A line's time and its place in the archive.

    It stays valid while the log grows or is compressed, and tells apart any number of lines with
    the same time.
    """

    time: str = ""
    file: tuple[int, str, str, str, int] = (-1, "", "", "", 0)  # sorts as the files do
    offset: int = 0


START, END = Position(), Position("\U0010ffff")


class OrderedReader:
    """Reads the selected lines from `start` up to `end`, or backwards from `end`.

    `wanted` is asked just before a block would be read. With `locates`, `position_of` knows the
    lines of the latest batch.
    """

    def __init__(
        self,
        selection: Selection,
        spans: Spans,
        start: Position = START,
        end: Position = END,
        *,
        is_backward: bool = False,
        locates: bool = False,
        wanted: Callable[[Block], bool] = lambda _: True,
        sieve: Sieve | None = None,
    ) -> None:
        self._selection, self._spans, self._start, self._end = selection, spans, start, end
        self._is_backward, self._locates = is_backward, locates
        self._wanted, self._sieve = wanted, sieve
        self._may_repeat = len({span.source for span in spans.found}) > 1
        self._file_key = cache(self._key_of)
        self._found = sorted(spans.found, key=lambda span: self._bound(span, "")[1:])
        self._places_of_spans = [self._bound(span, "")[1:] for span in self._found]
        self._edges = start.time, end.time
        # Copies share their time, so all lines of a time are compared, even across an edge.
        before, after = Position(start.time), Position(end.time + "~")
        low, high = (before, after) if self._may_repeat else (start, end)
        self._reached, self._limit = (after, before) if is_backward else (before, after)
        self._unread: list[tuple[Position, int]] = []  # the next one is last
        self._queue(
            (number, span.block.last if is_backward else span.block.first)
            for number, span in enumerate(self._found)
            if self._bound(span, span.block.first) < high
            and self._bound(span, span.block.last, at_end=True) > low
        )
        self._waiting: dict[int, list[bytes]] = {}  # by span, in time order
        self._sizes: dict[int, int] = {}
        self._sifted: list[int] = []
        self._places: dict[int, Position] = {}  # by the `id` of a waiting line
        self._positions: dict[int, Position] = {}  # by the `id` of a line of the batch
        # Where another reader would continue after the latest batch, if that is known.
        self.position: Position | None = None

    def position_of(self, line: Log) -> Position:
        return self._positions[id(line)]

    def __iter__(self) -> Iterator[list[Log]]:
        """Yield batches, nearest first. Each is in time order, and can be empty."""
        while self._unread:
            for _ in range(min(len(self._unread), 1 + len(self._waiting) // BLOCKS_PER_READ)):
                self._read(number := self._unread.pop()[1])
            self._advance(self._found[number])
            yield from self._batches(self._take_ready())
            if sum(self._sizes.values()) > MAX_WAITING_BYTES:
                self._put_back_further_half()

    def _key_of(self, file: File) -> tuple[int, str, str, str, int]:
        root = self._selection.archives.roots.index(file.root)
        return root, file.folder, file.day, file.writer, file.number

    def _bound(self, span: Span, time: str, at_end: bool = False) -> Position:
        offset = span.block.offset + span.block.length * at_end
        return Position(time, self._file_key(span.extent.file), offset)

    def _queue(self, nearest_times: Iterable[tuple[int, str]]) -> None:
        for number, time in nearest_times:
            self._unread.append((self._bound(self._found[number], time, self._is_backward), number))
        self._unread.sort(reverse=not self._is_backward)

    def _take_near(self, number: int, lines: list[bytes], at: Position) -> list[bytes]:
        """Remove and return the lines of a span that are on the near side of a block's bound."""
        bisect = bisect_right if self._places_of_spans[number] < at[1:] else bisect_left
        cut = bisect(lines, at.time.encode(), key=_time_in)
        part = slice(cut, None) if self._is_backward else slice(cut)
        near = lines[part]
        del lines[part]
        return near

    def _read(self, number: int) -> None:
        """Make all lines of the span wait that have not been passed."""
        span, sieve = self._found[number], self._sieve
        if not self._wanted(block := span.block):
            return
        whole, data = self._spans.data(span)
        if sieve and sieve.learns_from(data):
            self._read_again_without(sieve)
        if self._locates or any(block.first <= time <= block.last for time in self._edges):
            lines = self._located(span, whole, data)
        else:
            if sieve and sieve.suits(block):
                data = sieve.narrow(data)
                # How long a pattern takes must not tell anything about lines that are hidden.
                data = data if self._selection.archives.visibility else sieve.matching(data)
                self._sifted.append(number)
            lines = io.BytesIO(data).readlines()
        lines = self._sorted(span, lines)
        self._take_near(number, lines, self._reached)
        self._set_waiting(number, lines, self._limit)

    def _located(self, span: Span, whole: bytes, wanted: bytes) -> list[bytes]:
        lines, file = io.BytesIO(whole).readlines(), self._file_key(span.extent.file)
        offsets = accumulate(map(len, lines), initial=max(span.extent.start, span.block.offset))
        places = map(Position, repeat(""), repeat(file), offsets)
        self._places.update(zip(map(id, lines), places, strict=False))
        return list(filter(set(io.BytesIO(wanted)).__contains__, lines))

    def _sorted(self, span: Span, lines: list[bytes]) -> list[bytes]:
        """Sort by time. If a line does not begin with one, as after an edit, encode all anew."""
        ordered, first, last = sorted(lines, key=_time_in), span.block.first, span.block.last
        if (
            not lines
            or first.encode() <= _time_in(ordered[0]) <= _time_in(ordered[-1]) <= last.encode()
        ):
            return ordered
        anew = []
        for line in lines:
            if record := self._spans.decoded(span.extent.file, line):
                anew.append(encode_lines([record]))
                self._places[id(anew[-1])] = self._places.get(id(line), START)
        return sorted(anew, key=_time_in)

    def _set_waiting(self, number: int, lines: list[bytes], limit: Position) -> None:
        """Make the lines up to the limit wait. The others stay in `lines`."""
        kept = self._waiting[number] = self._take_near(number, lines, limit)
        self._sizes[number] = sum(map(len, kept)) + LINE_BYTES * len(kept)

    def _read_again_without(self, sieve: Sieve) -> None:
        """The record that ends a line in pieces can be in a block that was sifted already."""
        blocks = {n: self._found[n].block for n in self._sifted}
        blocks = {n: block for n, block in blocks.items() if block.last >= self._reached.time}
        self._sifted = [n for n, block in blocks.items() if sieve.suits(block)]
        self._queue((n, block.first) for n, block in blocks.items() if not sieve.suits(block))

    def _advance(self, latest: Span) -> None:
        bound = self._limit
        if self._unread:
            bound, number = self._unread[-1]
            # Among lines of one time, those of one file need not wait for each other.
            if self._may_repeat or self._found[number].extent.file != latest.extent.file:
                bound = Position(bound.time + "~" * self._is_backward)
        self._reached = sorted([self._reached, bound])[not self._is_backward]

    def _take_ready(self) -> RawLines:
        ready: dict[File, list[bytes]] = defaultdict(list)
        for number in sorted(self._waiting):
            if near := self._take_near(number, self._waiting[number], self._reached):
                ready[self._found[number].extent.file] += near
            if not self._waiting[number]:
                del self._waiting[number], self._sizes[number]
        return RawLines(self._selection, self._spans, ready)

    def _batches(self, ready: RawLines) -> Iterator[list[Log]]:
        lines = sorted(chain.from_iterable(ready.by_file.values()), key=_time_in)
        cuts = [0]
        while cuts[-1] < len(lines):  # copies share their time, so they stay in one batch
            last = lines[min(cuts[-1] + BATCH_LINES, len(lines)) - 1]
            cuts.append(bisect_right(lines, _time_in(last), key=_time_in))
        bounds = list(pairwise(cuts))[:: -1 if self._is_backward else 1] or [(0, 0)]
        for start, end in bounds:
            is_last = (start, end) == bounds[-1]
            self.position = min(max(self._reached, self._start), self._end) if is_last else None
            yield self._selected(lines[start:end], ready) if lines else []

    def _selected(self, batch: list[bytes], ready: RawLines) -> list[Log]:
        """Decode a batch, and cut it exactly at the start and the end."""
        lines = ready.selected(batch)
        is_at_edge = lines and (lines[0].time in self._edges or lines[-1].time in self._edges)
        if self._locates or is_at_edge:
            self._positions = {
                id(line): self._places.pop(id(raw), START)._replace(time=line.time)
                for raw, line in zip(ready.batch, ready.decoded, strict=True)
            }
        return list(filter(self._is_within, lines)) if is_at_edge else lines

    def _is_within(self, line: Log) -> bool:
        return line.time not in self._edges or self._start <= self.position_of(line) < self._end

    def _put_back_further_half(self) -> None:
        times = sorted(map(_time_in, chain.from_iterable(self._waiting.values())))
        middle = Position(
            times[len(times) // 2].decode(errors="replace") + "~" * (not self._is_backward)
        )
        further = self._waiting.copy()
        for number, lines in further.items():
            self._set_waiting(number, lines, middle)
        nearest = -1 if self._is_backward else 0
        self._queue(
            (number, _time_in(lines[nearest]).decode(errors="replace"))
            for number, lines in further.items()
            if lines
        )


def in_order(
    selection: Selection, extents: Iterable[Extent] | None = None, sieve: Sieve | None = None
) -> Iterator[list[Log]]:
    """Yield batches of all selected lines. Lines with equal times keep their file order."""
    with selection.spans(extents) as spans:
        yield from OrderedReader(selection, spans, sieve=sieve)
