"""Reads a log one page at a time, in both directions, at a cost that follows the page."""

import base64
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import msgspec

from afterpod.query.logs.grep import Search
from afterpod.query.logs.partial_lines import MAX_JOINED_CHARACTERS, LineJoiner, stream_of
from afterpod.query.logs.reader import END, START, OrderedReader, Position
from afterpod.query.logs.selection import Selection
from afterpod.query.logs.spans import Spans
from afterpod.records import Log
from afterpod.runs.scope import parse_time
from afterpod.runtime.errors import UsageError

# These three apply to each side of the position.
MAX_PAGE_LINES = 5000
MAX_PAGE_CHARACTERS = 4 << 20
MAX_SEARCHED_LINES = 200_000  # then a search returns what it has, so that it can show progress
# How far a search reads ahead for the rest of a line whose pieces have other lines between them.
MAX_HELD_LINES, MAX_HELD_CHARACTERS = 20_000, 2 * MAX_JOINED_CHARACTERS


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


class _PlacedLine(NamedTuple):
    start: Position
    end: Position
    record: Log


class _Side(NamedTuple):
    lines: list[_PlacedLine]
    reached: Position
    has_more: bool


def _cursor(position: Position) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(position)).decode()


def _position_of(request: PageRequest) -> Position:
    try:
        if request.cursor is not None:
            return msgspec.msgpack.decode(base64.urlsafe_b64decode(request.cursor), type=Position)
    except ValueError:
        raise UsageError("the cursor is not one that a page of this log gave") from None
    try:
        if request.time is not None:
            return Position(parse_time(request.time))
    except ValueError as error:
        raise UsageError(str(error)) from None
    return END if request.at_end else START


def read_page(selection: Selection, request: PageRequest, search: Search | None) -> LogPage:
    if not (0 <= request.before <= MAX_PAGE_LINES and 0 <= request.after <= MAX_PAGE_LINES):
        raise UsageError(f"a page has 0 to {MAX_PAGE_LINES:,} lines on each side of its position")
    position = _position_of(request)
    with selection.spans() as spans:
        read = partial(_lines, selection, spans)
        if position == END:  # a real position, after which new lines can appear
            last = next(read(END, True), None)
            position = last.end if last else START
        earlier = _take(read(position, True), position, request.before, search, is_backward=True)
        later = _take(read(position, False), position, request.after, search, is_backward=False)
    lines = [*reversed(earlier.lines), *later.lines]
    return LogPage(
        lines=[line.record for line in lines],
        cursors=[_cursor(line.start) for line in lines],
        anchor=len(earlier.lines),
        start=_cursor(earlier.reached),
        end=_cursor(later.reached),
        has_earlier=earlier.has_more,
        has_later=later.has_more,
    )


def _take(
    lines: Iterator[_PlacedLine],
    position: Position,
    count: int,
    search: Search | None,
    is_backward: bool,
) -> _Side:
    kept: list[_PlacedLine] = []
    size = 0
    if search and count:
        lines = _whole_lines(lines, is_backward)
    for searched, line in enumerate(lines):
        if len(kept) == count or size >= MAX_PAGE_CHARACTERS or searched == MAX_SEARCHED_LINES:
            return _Side(kept, position, True)
        position = line.start if is_backward else line.end
        if search is None or search.filter([line.record]):
            kept.append(line)
            size += len(line.record.message)
    return _Side(kept, position, False)


def _lines(
    selection: Selection, spans: Spans, position: Position, is_backward: bool
) -> Iterator[_PlacedLine]:
    """Yield the lines on one side of the position, nearest first, joining adjacent pieces."""
    edges, step = ((START, position), -1) if is_backward else ((position, END), 1)
    reader = OrderedReader(selection, spans, *edges, is_backward=is_backward, locates=True)
    pieces: list[tuple[Position, Log]] = []
    size = 0
    for record in (record for batch in reader for record in batch[::step]):
        if pieces:
            first, second = (pieces[-1][1], record)[::step]
            is_continued = first.partial and stream_of(first) == stream_of(second)
            if not is_continued or size > MAX_JOINED_CHARACTERS:
                yield _joined(pieces[::step])
                pieces, size = [], 0
        pieces.append((reader.position_of(record), record))
        size += len(record.message)
    if pieces:
        yield _joined(pieces[::step])


def _whole_lines(lines: Iterator[_PlacedLine], is_backward: bool) -> Iterator[_PlacedLine]:
    """Also join the pieces that other lines came between, at the place of the nearest piece."""
    held: deque[list[_PlacedLine]] = deque()
    growing: dict[Hashable, list[_PlacedLine]] = {}
    size = 0

    def take() -> _PlacedLine:
        nonlocal size
        pieces = held.popleft()
        if growing.get(stream := stream_of(pieces[0].record)) is pieces:
            del growing[stream]
        records = [piece.record for piece in pieces][:: -1 if is_backward else 1]
        size -= sum(len(record.message) for record in records)
        return pieces[0]._replace(record=_as_one(records))

    for line in lines:
        record = line.record
        if not (held or is_backward or record.partial):
            yield line
            continue
        pieces = growing.pop(stream := stream_of(record), None)
        if pieces is None or (is_backward and not record.partial):
            held.append(pieces := [])
        pieces.append(line)
        size += len(record.message)
        if is_backward or record.partial:
            growing[stream] = pieces
        while held and (
            growing.get(stream_of(held[0][0].record)) is not held[0]
            or len(held) > MAX_HELD_LINES
            or size > MAX_HELD_CHARACTERS
        ):
            yield take()
    while held:
        yield take()


def _as_one(pieces: list[Log]) -> Log:
    if len(pieces) == 1:
        return pieces[0]
    joiner, last = LineJoiner(), pieces[-1]
    message = "".join(part.message for part in [*joiner.add(pieces), *joiner.unfinished()])
    return msgspec.structs.replace(pieces[0], time=last.time, message=message, partial=last.partial)


def _joined(pieces: list[tuple[Position, Log]]) -> _PlacedLine:
    (start, record), (last, _) = pieces[0], pieces[-1]
    record = _as_one([piece for _, piece in pieces]) if len(pieces) > 1 else record
    return _PlacedLine(start, Position(last.time, last.file, last.offset + 1), record)
