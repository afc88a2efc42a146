"""Follows a log as it grows, and can continue from a cursor in another process.

Lines arrive in any order, so a time cannot say which were read. Each step reads, in time order,
what lies between two marks: either what was appended, or the past of pods that have just become
known. A cursor is the two marks of a step, and the reader's position in it.
"""

import base64
import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import msgspec

from afterpod.archive.layout import File
from afterpod.archive.read.purge_history import offset_after, purges_or_unknown
from afterpod.query.archives import Extent
from afterpod.query.growth import GrowthTracker
from afterpod.query.logs.grep import Search
from afterpod.query.logs.partial_lines import LineJoiner, whole_tail
from afterpod.query.logs.reader import END, START, OrderedReader, Position
from afterpod.query.logs.selection import DuplicateFilter, Selection
from afterpod.query.logs.spans import Spans
from afterpod.query.logs.tails import last_lines
from afterpod.records import Log
from afterpod.runs.pods import ArchivedPod
from afterpod.runtime.errors import UsageError

# How far one archive can be ahead of another before lines show twice. It takes about 40 MB.
REMEMBERED_LINES = 100_000
# The same just after a cursor, for each container.
REMEMBERED_ON_RESUMING = 1000

# Lines, and the cursor after them: "" if it has not changed, and None if there is none yet.
FollowedLines = tuple[Sequence[Log | None], str | None]


class _ResumePoint(msgspec.Struct, array_like=True):
    # For each writer in each folder: its newest file's day and number, end, and count of purges.
    files: dict[str, tuple[str, int, int, int]]
    pods: int  # how many were known


class _FollowCursor(msgspec.Struct, array_like=True):
    pods: list[bytes]  # in the order in which they became known
    before: _ResumePoint
    after: _ResumePoint
    position: Position
    pieces_after: _ResumePoint | None  # where lines begin that were still being joined


def _digest(pod: ArchivedPod) -> bytes:
    """Short, since a cursor travels in a URL."""
    return hashlib.blake2b(repr(pod.key).encode(), digest_size=5).digest()


class LogFollower:
    """`reselect` gives a new selection if its pods may have changed. Call `start`, then `poll`."""

    def __init__(
        self,
        selection: Selection,
        reselect: Callable[[], Selection | None] = lambda: None,
        joiner: LineJoiner | None = None,
        search: Search | None = None,
    ) -> None:
        self.selection, self._reselect = selection, reselect
        self._joiner, self._search = joiner, search
        self._archives = archives = selection.archives
        self._growth = GrowthTracker(archives, "logs")
        sources = {(file.root, file.writer) for file in archives.files("logs")}
        if len(sources) > 1 or len(archives.roots) > 1:
            selection.duplicates = DuplicateFilter(REMEMBERED_LINES)
        self._pods = list(map(_digest, selection.pods))
        self._mark = _ResumePoint({}, len(self._pods))
        self._pieces_after = self._mark
        self._has_read = False
        self._used: set[str] = set()  # a cursor leaves out the writers that had no line

    def start(self, tail: int | None = None, cursor: str | None = None) -> Iterator[FollowedLines]:
        """Yield all lines so far, or each container's last, or those after a cursor."""
        added = self._growth.advance()
        if cursor:
            yield from self._resume(cursor)
        elif tail is None:
            yield from self._step(self.selection, added, self._present_mark())
        else:
            with self.selection.spans(added) as spans:
                self._note_writers(spans)
            self._mark = self._present_mark()
            yield from (
                (self._found(lines), None) for lines in whole_tail(self.selection, tail, added)
            )
        yield [], self._cursor(self._mark, START)

    def poll(self) -> Iterator[FollowedLines]:
        """Yield the lines that have arrived since, in time order, and at least one batch."""
        if latest := self._reselect():
            yield from self._add_pods(latest)
        self._has_read = False
        if added := self._growth.advance():
            yield from self._step(self.selection, added, self._present_mark())
        if not self._has_read and self._joiner and (lines := self._joiner.unfinished()):
            yield self._found(lines), self._cursor(self._mark, START)
        yield [], ""

    def _add_pods(self, latest: Selection) -> Iterator[FollowedLines]:
        """A pod's first lines can be in the archive before its status is."""
        known = set(self._pods)
        self._pods += [d for d in dict.fromkeys(map(_digest, latest.pods)) if d not in known]
        self._choose(latest)
        yield from self._between(_ResumePoint(self._mark.files, len(self._pods)))

    def _choose(self, latest: Selection) -> None:
        # The pods of a run that has been replaced may still have lines in transit.
        known, before = set(self._pods), self.selection
        candidates = [*(latest.record_set.pods if latest.record_set else ()), *latest.pods]
        pods = [pod for pod in dict.fromkeys(candidates) if _digest(pod) in known]
        if latest.any_named:
            pods = list(dict.fromkeys([*pods, *latest.pods]))
        self.selection = replace(latest, pods=pods, runs=before.runs, duplicates=before.duplicates)

    def _resume(self, text: str) -> Iterator[FollowedLines]:
        try:
            data = zlib.decompress(base64.urlsafe_b64decode(text))
            cursor = msgspec.msgpack.decode(data, type=_FollowCursor)
        except (ValueError, zlib.error):
            raise UsageError("the cursor is not one that this log gave") from None
        latest, self._pods, self._used = self.selection, cursor.pods, set(cursor.after.files)
        self._choose(latest)
        self._mark = cursor.pieces_after or cursor.before
        # Read again, and return nothing, what the next lines depend on.
        count = REMEMBERED_ON_RESUMING * bool(self.selection.duplicates)
        count += 2 * self._search.context if self._search else 0
        past = self._extents(_ResumePoint({}, 0), self._mark)
        self._found(last_lines(self._selected(0, self._mark.pods), count, past))
        yield from (([], "") for _ in self._between(cursor.before))
        if count or cursor.pieces_after:
            yield from (([], "") for _ in self._between(cursor.after, end=cursor.position))
            self._mark = cursor.before
        self._pieces_after = cursor.pieces_after or cursor.before
        yield from self._between(cursor.after, start=cursor.position)
        yield from self._between(self._present_mark())
        yield from self._add_pods(latest)

    def _between(
        self, after: _ResumePoint, start: Position = START, end: Position = END
    ) -> Iterator[FollowedLines]:
        """Go from the present mark to a later one."""
        before = self._mark
        if after.pods > before.pods:
            # Selecting by name has given their lines already.
            past = [] if self.selection.any_named else self._extents(_ResumePoint({}, 0), before)
            new_pods = self._selected(before.pods, after.pods)
            yield from self._step(
                new_pods, past, _ResumePoint(before.files, after.pods), start, end
            )
        if after.files != before.files:
            added = self._extents(before, after)
            yield from self._step(self._selected(0, after.pods), added, after, start, end)

    def _step(
        self,
        selection: Selection,
        extents: list[Extent],
        after: _ResumePoint,
        start: Position = START,
        end: Position = END,
    ) -> Iterator[FollowedLines]:
        if start == START and not (self._joiner and self._joiner.has_pieces):
            self._pieces_after = self._mark
        sieve = self._search.sieve if self._search else None
        with selection.spans(extents) as spans:
            self._note_writers(spans)
            reader = OrderedReader(selection, spans, start, end, sieve=sieve)
            is_due = False  # lines have been given since the latest cursor
            for lines in reader:
                self._has_read |= bool(lines)
                found = self._found(self._joiner.add(lines) if self._joiner else lines)
                is_due = is_due or bool(found)
                if reader.position is None:
                    yield found, None if is_due else ""
                else:
                    yield found, self._cursor(after, reader.position) if is_due else ""
                    is_due = False
        self._mark = after

    def _found(self, lines: list[Log]) -> Sequence[Log | None]:
        return self._search.filter(lines) if self._search else lines

    def _selected(self, first: int, end: int) -> Selection:
        if self.selection.any_named:
            return self.selection
        wanted = set(self._pods[first:end])
        return replace(
            self.selection, pods=[p for p in self.selection.pods if _digest(p) in wanted]
        )

    def _writer_of(self, file: File) -> str:
        return f"{self._archives.roots.index(file.root)}/{file.folder}/{file.writer}"

    def _note_writers(self, spans: Spans) -> None:
        self._used.update(map(self._writer_of, {span.extent.file for span in spans.found}))

    def _present_mark(self) -> _ResumePoint:
        offsets = sorted(self._growth.offsets.items())
        files = {self._writer_of(file): (*file.place, *offset) for file, offset in offsets}
        return _ResumePoint(files, len(self._pods))

    def _extents(self, before: _ResumePoint, after: _ResumePoint) -> list[Extent]:
        def offset_at(mark: _ResumePoint, file: File, whole: int) -> int:
            day, number, end, purges = mark.files.get(self._writer_of(file), ("", 0, 0, 0))
            if file.place != (day, number):
                return whole if file.place < (day, number) else 0
            return offset_after(purges_or_unknown(file)[purges:], end)

        extents = (
            Extent(file, offset_at(before, file, end), offset_at(after, file, end))
            for file, _, end in self._growth.so_far
        )
        return [extent for extent in extents if extent.start < extent.end]

    def _cursor(self, after: _ResumePoint, position: Position) -> str:
        def short(mark: _ResumePoint) -> _ResumePoint:
            return _ResumePoint(
                {key: mark.files[key] for key in self._used & mark.files.keys()}, mark.pods
            )

        has_pieces = self._joiner and self._joiner.has_pieces
        pieces_after = short(self._pieces_after) if has_pieces else None
        cursor = _FollowCursor(self._pods, short(self._mark), short(after), position, pieces_after)
        return base64.urlsafe_b64encode(zlib.compress(msgspec.msgpack.encode(cursor), 1)).decode()
