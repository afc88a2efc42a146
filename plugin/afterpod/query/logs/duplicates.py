"""A node's archive and the central one, or an import and a writer, can hold the same line."""

from collections import OrderedDict
from collections.abc import Hashable

from afterpod.records import Log


def container_of(line: Log) -> Hashable:
    return line.namespace, line.uid or line.pod or line.tag, line.container


class Copies:
    """Remembers the latest `room` lines. One that a single source has twice was printed twice."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._counts: OrderedDict[int, dict[object, int]] = OrderedDict()

    def is_new(self, source: object, line: Log) -> bool:
        key = hash((container_of(line), line.time, line.stream, line.message))
        counts = self._counts.setdefault(key, {})
        given = max(counts.values(), default=0)
        counts[source] = counts.get(source, 0) + 1
        if len(self._counts) > self._room:
            self._counts.popitem(last=False)
        return counts[source] > given
