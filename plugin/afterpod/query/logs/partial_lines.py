"""Joins `partial` records into the lines that the container printed."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter

from msgspec.structs import replace

from afterpod.loglines import SPLIT_CHARACTER, as_text
from afterpod.query.archives import Extent
from afterpod.query.logs.reader import in_order
from afterpod.query.logs.selection import Selection, container_of
from afterpod.query.logs.tails import Omitted, last_lines
from afterpod.records import Log
from afterpod.runs.pods import ArchivedPod

# A line that never ends, such as a progress bar, is returned in pieces of this size.
MAX_JOINED_CHARACTERS = 8 << 20

# The `\xNN` text of a two-, three- or four-byte UTF-8 character.
_MORE = r"(?:\\x[89ab][0-9a-f])"
_ESCAPED_CHARACTER = re.compile(
    rf"\\x(?:[cd][0-9a-f]{_MORE}|e[0-9a-f]{_MORE}{{2}}|f[0-4]{_MORE}{{3}})"
)
_OMISSION = "[…]"
_partial = attrgetter("partial")


def _has_omissions(records: list[Log]) -> bool:
    return any(isinstance(record.message, Omitted) for record in records)


def stream_of(line: Log) -> Hashable:
    return container_of(line), line.restart, line.stream


def _joined_text(pieces: list[Log]) -> str:
    """Join the messages, and restore each character whose bytes arrived in different chunks."""
    parts: list[list[str]] = [[]]  # each but the first begins with a split character
    for piece in pieces:
        if piece.fields and piece.fields.get(SPLIT_CHARACTER):
            parts.append([])
        parts[-1].append(piece.message)
    first, *rest = map("".join, parts)
    return "".join([first, *map(_with_first_character, rest)])


def _with_first_character(text: str) -> str:
    if not (escaped := _ESCAPED_CHARACTER.match(text)):
        return text
    return as_text(bytes.fromhex(escaped[0].replace("\\x", ""))) + text[escaped.end() :]


class LineJoiner:
    """Joins pieces. A line gets the time of its last piece, and stays `partial` if unfinished."""

    def __init__(self, pods: Iterable[ArchivedPod] = ()) -> None:
        self._pieces: dict[Hashable, list[Log]] = {}
        self._sizes: dict[Hashable, int] = {}
        self._exits = {(pod.uid, *run): e.time for pod in pods for run, e in pod.exits.items()}

    @property
    def has_pieces(self) -> bool:
        return bool(self._pieces)

    def add(self, lines: list[Log]) -> list[Log]:
        if not self._pieces and not any(map(_partial, lines)):
            return lines
        whole: list[Log] = []
        for line in lines:
            stream = stream_of(line)
            if self._pieces:
                over = [key for key in self._pieces if key != stream and self._is_over(key, line)]
                whole += map(self._take, over)
            if not line.partial and stream not in self._pieces:
                whole.append(line)
                continue
            self._pieces.setdefault(stream, []).append(line)
            self._sizes[stream] = self._sizes.get(stream, 0) + len(line.message)
            if not line.partial or self._sizes[stream] > MAX_JOINED_CHARACTERS:
                whole.append(self._take(stream))
        return whole

    def _is_over(self, stream: Hashable, line: Log) -> bool:
        """Whether the stream's run ended before this line, so its unfinished line must go first."""
        piece = self._pieces[stream][-1]
        if container_of(piece) == container_of(line) and (piece.restart or 0) < (line.restart or 0):
            return True
        exited = self._exits.get((piece.uid, piece.container or "", piece.restart or 0))
        return exited is not None and exited < line.time

    def _take(self, stream: Hashable) -> Log:
        pieces = self._pieces.pop(stream)
        del self._sizes[stream]
        message = _OMISSION * _has_omissions(pieces) + _joined_text(pieces)
        return replace(pieces[0], time=pieces[-1].time, message=message, partial=pieces[-1].partial)

    def unfinished(self) -> list[Log]:
        return sorted(map(self._take, list(self._pieces)), key=lambda line: line.time)


def tail(selection: Selection, count: int, extents: Iterable[Extent] | None = None) -> list[Log]:
    """Return the last `count` lines of each container. Very long ones can lack their start."""
    return _last_joined(last_lines(selection, count, extents), selection, count)


def whole_tail(
    selection: Selection, count: int, extents: list[Extent] | None = None
) -> Iterator[list[Log]]:
    """Yield the last `count` lines of each container in full, reading twice if they are long."""
    records = last_lines(selection, count, extents)
    if not _has_omissions(records):
        yield _last_joined(records, selection, count)
        return
    starts, joiner = _start_times(records, count), LineJoiner(selection.pods)
    del records
    for lines in in_order(dataclasses.replace(selection, since=min(starts.values())), extents):
        yield joiner.add([x for x in lines if x.time >= starts.get(stream_of(x), "9")])
    yield joiner.unfinished()


def _start_times(records: list[Log], count: int) -> dict[Hashable, str]:
    """Find when each stream's part of its container's last `count` lines begins."""
    left: dict[Hashable, int] = defaultdict(lambda: count)
    is_wanted: dict[Hashable, bool] = {}
    starts = {}
    for record in reversed(records):
        stream, container = stream_of(record), container_of(record)
        if not record.partial or stream not in is_wanted:  # the last piece of a line
            is_wanted[stream] = left[container] > 0
            left[container] -= 1
        if is_wanted[stream]:
            starts[stream] = record.time
    return starts


def _last_joined(records: list[Log], selection: Selection, count: int) -> list[Log]:
    joiner = LineJoiner(selection.pods)
    lines = [*joiner.add(records), *joiner.unfinished()]
    left: dict[Hashable, int] = defaultdict(lambda: count)
    kept = []
    for line in reversed(lines):
        if left[container_of(line)]:
            left[container_of(line)] -= 1
            kept.append(line)
    kept.reverse()
    return sorted(kept, key=lambda line: line.time)
