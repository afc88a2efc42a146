"""Reads a log one page at a time, in both directions, at a cost that follows the page.

A position is a line's time and its place in the archive, so it stays valid while the log grows,
and tells apart any number of lines with the same time.
"""

import base64
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from afterpod.query.logs.grep import Search
from afterpod.query.logs.merge import DuplicateFilter, Selection
from afterpod.query.logs.partial_lines import MAX_JOINED_CHARACTERS, LineJoiner, stream_of
from afterpod.query.logs.spans import Span, Spans
from afterpod.query.scope import parse_time
from afterpod.records import Log
from afterpod.runtime.errors import UsageError

# These three apply to each side of the position.
MAX_PAGE_LINES = 5000
MAX_PAGE_CHARACTERS = 4 << 20
MAX_SEARCHED_LINES = 200_000  # then a search returns what it has, so that it can show progress


@dataclass(frozen=True)
class PageRequest:
    """Lines around one position: `cursor`, or else `time`, or else the log's start or end."""

    cursor: str | None = None
    time: str | None = None  # just before the first line of this time or later
    at_end: bool = False
    before: int = 0
    after: int = 500


class LogPage(msgspec.Struct):
    lines: list[Log]
    cursors: list[str]  # for each line, the position just before it
    anchor: int  # how many of the lines are before the requested position
    start: str  # where to continue backwards
    end: str  # where to continue forwards, or to poll for new lines
    has_earlier: bool
    has_later: bool


class _Position(NamedTuple):
    time: str = ""
    file: tuple[int, str, str, str, int] = (-1, "", "", "", 0)  # sorts as the files do
    offset: int = 0

    def cursor(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()


_END = _Position("9999-99")


class _Line(NamedTuple):
    start: _Position
    end: _Position
    record: Log


class _Side(NamedTuple):
    lines: list[_Line]
    reached: _Position
    has_more: bool


def _position_of(request: PageRequest) -> _Position:
    try:
        if request.cursor is not None:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(request.cursor), type=_Position)
    except ValueError:
        raise UsageError("the cursor is not one that a page of this log gave") from None
    try:
        if request.time is not None:
            return _Position(parse_time(request.time))
    except ValueError as error:
        raise UsageError(str(error)) from None
    return _END if request.at_end else _Position()


def read_page(selection: Selection, request: PageRequest, search: Search | None) -> LogPage:
    if not (0 <= request.before <= MAX_PAGE_LINES and 0 <= request.after <= MAX_PAGE_LINES):
        raise UsageError(f"a page has 0 to {MAX_PAGE_LINES:,} lines on each side of its position")
    position = _position_of(request)
    with selection.spans() as spans:
        pager = _Pager(selection, spans)
        if position == _END:  # a real position, after which new lines can appear
            last = next(pager.lines(_END, is_backward=True), None)
            position = last.end if last else _Position()
        earlier = _take(pager, position, request.before, search, is_backward=True)
        later = _take(pager, position, request.after, search, is_backward=False)
    lines = [*reversed(earlier.lines), *later.lines]
    return LogPage(
        lines=[line.record for line in lines],
        cursors=[line.start.cursor() for line in lines],
        anchor=len(earlier.lines),
        start=earlier.reached.cursor(),
        end=later.reached.cursor(),
        has_earlier=earlier.has_more,
        has_later=later.has_more,
    )


def _take(
    pager: "_Pager", position: _Position, count: int, search: Search | None, is_backward: bool
) -> _Side:
    kept: list[_Line] = []
    size = 0
    for searched, line in enumerate(pager.lines(position, is_backward)):
        if len(kept) == count or size >= MAX_PAGE_CHARACTERS or searched == MAX_SEARCHED_LINES:
            return _Side(kept, position, True)
        position = line.start if is_backward else line.end
        if search is None or search.filter([line.record]):
            kept.append(line)
            size += len(line.record.message)
    return _Side(kept, position, False)


_Entry = tuple[_Position, Log]


class _Pager:
    def __init__(self, selection: Selection, spans: Spans) -> None:
        self._selection = selection
        self._spans = spans
        self._may_repeat = len({span.source for span in spans.found}) > 1

    def lines(self, position: _Position, is_backward: bool) -> Iterator[_Line]:
        """Yield the lines on one side of the position, nearest first, joining adjacent pieces."""
        pieces: list[_Entry] = []
        size = 0
        for entry in self._records(position, is_backward):
            if pieces:
                first, second = (entry, pieces[-1]) if is_backward else (pieces[-1], entry)
                is_continued = first[1].partial and stream_of(first[1]) == stream_of(second[1])
                if not is_continued or size > MAX_JOINED_CHARACTERS:
                    yield _joined(pieces[::-1] if is_backward else pieces)
                    pieces, size = [], 0
            pieces.append(entry)
            size += len(entry[1].message)
        if pieces:
            yield _joined(pieces[::-1] if is_backward else pieces)

    def _records(self, position: _Position, is_backward: bool) -> Iterator[_Entry]:
        if not self._may_repeat:
            yield from self._sorted(position, is_backward)
            return
        # Copies share their time, so all lines of a time are compared, even across the position.
        edge = _Position(position.time + "~" * is_backward)
        for _, group in itertools.groupby(self._sorted(edge, is_backward), lambda e: e[0].time):
            tied = sorted(group, key=lambda entry: entry[0])
            duplicates = DuplicateFilter(len(tied))
            tied = [(at, x) for at, x in tied if duplicates.is_new((at.file[0], at.file[3]), x)]
            tied = [entry for entry in tied if (entry[0] < position) == is_backward]
            yield from reversed(tied) if is_backward else tied

    def _sorted(self, position: _Position, is_backward: bool) -> Iterator[_Entry]:
        """Yield records in order, reading a block only when it can hold the next one."""
        blocks = []
        for span in self._spans.found:
            file, block = self._file_of(span), span.block
            low = _Position(block.first, file, block.offset)
            high = _Position(block.last, file, block.offset + block.length)
            if low < position if is_backward else high > position:
                blocks.append((high if is_backward else low, span))
        blocks.sort(key=lambda pair: pair[0], reverse=is_backward)
        waiting: list[_Entry] = []  # the next one is last
        for bound, span in blocks:
            while waiting and (waiting[-1][0] >= bound) == is_backward:
                yield waiting.pop()
            waiting += [e for e in self._read(span) if (e[0] < position) == is_backward]
            waiting.sort(key=lambda entry: entry[0], reverse=not is_backward)
        yield from reversed(waiting)

    def _file_of(self, span: Span) -> tuple[int, str, str, str, int]:
        file = span.extent.file
        root = self._selection.archives.roots.index(file.root)
        return root, file.folder, file.day, file.writer, file.number

    def _read(self, span: Span) -> list[_Entry]:
        located = self._spans.read_with_offsets(span)
        offsets = {id(line): offset for offset, line in located}
        file = self._file_of(span)
        kept = self._selection.keep([line for _, line in located])
        return [(_Position(line.time, file, offsets[id(line)]), line) for line in kept]


def _joined(pieces: list[_Entry]) -> _Line:
    (start, record), (last, last_record) = pieces[0], pieces[-1]
    if len(pieces) > 1:
        joiner = LineJoiner()
        parts = [*joiner.add([piece for _, piece in pieces]), *joiner.unfinished()]
        message = "".join(part.message for part in parts)
        record = msgspec.structs.replace(
            record, time=last.time, message=message, partial=last_record.partial
        )
    return _Line(start, _Position(last.time, last.file, last.offset + 1), record)
