"""Bounds the records that are kept of a pod, however long it has been in a crash loop."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Generic, TypeVar

from afterpod.records import Conclusion, Exit, Record
from afterpod.runtime import times

Handle = TypeVar("Handle")

# A restart takes about five records.
FIRST_RECORDS, LAST_RECORDS = 50, 200
# Kubelet resets its back-off after this long a run, so the next crash begins a new loop.
RECOVERED_SECONDS = 600


def had_recovered(exited: Exit) -> bool:
    ended = exited.finished or exited.time
    return times.seconds_between(exited.started or ended, ended) > RECOVERED_SECONDS


def _sort_of(record: Record) -> Hashable:
    details = (getattr(record, name, None) for name in ("container", "reason", "created"))
    return record.kind, *details, isinstance(record, Exit) and had_recovered(record)


class Thinning(Generic[Handle]):
    """Keeps each pod's first and last records and, of those between, the last of each sort."""

    def __init__(self) -> None:
        self._by_pod: dict[str, list[tuple[Handle, Record]]] = defaultdict(list)

    def add(self, handle: Handle, record: Record) -> list[Handle]:
        """Return the handles of the records that are no longer needed."""
        if not record.uid or isinstance(record, Conclusion):
            return []
        kept = self._by_pod[record.uid]
        kept.append((handle, record))
        if len(kept) % (3 * LAST_RECORDS):
            return []
        middle = kept[FIRST_RECORDS:-LAST_RECORDS]
        needed = set({_sort_of(each): own for own, each in middle}.values())
        kept[FIRST_RECORDS:-LAST_RECORDS] = [pair for pair in middle if pair[0] in needed]
        return [own for own, _ in middle if own not in needed]
