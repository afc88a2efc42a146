"""Tracks which bytes of other writers' files are archived here, to drop duplicate records.

Fluent in between may reorder, rebatch and repeat, so neither a chunk id nor a high-water mark
is enough. Past a limit the oldest ranges are forgotten, which can duplicate but not lose a record.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Mapping

import msgspec

POSITIONS = "taken/"
# A whole file is one range. Holes come from kinds that are not sent, and this is more than
# one unacknowledged portion can have.
MAX_RANGES_PER_FILE = 4096
# A thousand nodes, each writing to a hundred namespaces.
MAX_FILES = 100_000


class Ranges:
    """Half-open ranges, merged."""

    def __init__(self, edges: list[int] | None = None) -> None:
        self.edges = edges or []  # start, end, start, end, and so on upwards

    def overlaps(self, start: int, end: int) -> bool:
        at = bisect_right(self.edges, start)
        return at % 2 == 1 or (at < len(self.edges) and self.edges[at] < end)

    def add(self, start: int, end: int) -> None:
        if start < end:
            low, high = bisect_left(self.edges, start), bisect_right(self.edges, end)
            self.edges[low:high] = [start][low % 2 :] + [end][high % 2 :]


class ReceivedRanges:
    def __init__(self, saved: Mapping[str, bytes], max_files: int = MAX_FILES) -> None:
        self._files = OrderedDict(saved)  # the least recently used first
        self._max_files = max_files
        self._changes: dict[str, bytes | None] = {}

    def _ranges(self, source: str) -> Ranges:
        saved = self._files.get(POSITIONS + source)
        return Ranges(msgspec.msgpack.decode(saved) if saved else None)

    def take_if_new(self, source: str, start: int, end: int) -> bool:
        """Mark a range as received and return True, unless any part of it already is."""
        ranges = self._ranges(source)
        if is_new := not ranges.overlaps(start, end):
            ranges.add(start, end)
            self._keep(source, ranges)
        return is_new

    def take(self, source: str, starts: list[int], ends: list[int]) -> list[bool]:
        """Mark these records of one file as received, and return which of them are new."""
        if starts[1:] == ends[:-1] and self.take_if_new(source, starts[0], ends[-1]):
            return [True] * len(starts)
        ranges, are_new = self._ranges(source), []
        for start, end in zip(starts, ends, strict=True):
            are_new.append(not ranges.overlaps(start, start + 1))
            ranges.add(start, end)
        self._keep(source, ranges)
        return are_new

    def _keep(self, source: str, ranges: Ranges) -> None:
        key, kept = POSITIONS + source, ranges.edges[-2 * MAX_RANGES_PER_FILE :]
        # The copy frees the spare capacity that the encoder leaves in its buffer.
        self._files[key] = self._changes[key] = bytes(memoryview(msgspec.msgpack.encode(kept)))
        self._files.move_to_end(key)
        while len(self._files) > self._max_files:
            self._changes[self._files.popitem(last=False)[0]] = None

    def take_changes(self) -> dict[str, bytes | None]:
        """Return the state changes, which must be committed with the new records."""
        changes, self._changes = self._changes, {}
        return changes
