"""Finds the lines that a saved copy of a log shares with the copies that were imported before.

Collectors save the last so many lines, so two copies can be any two windows on one log. They
overlap if one begins inside the other, and they agree for as far as both go.
"""

import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b

import msgspec

from afterpod.loglines import Origin

POSITIONS = "imported/"
# Of each container run, at four bytes a line in the writer's state.
REMEMBERED_LINES = 100_000
REMEMBERED_COPIES = 8
_WIDTH = 4


def fingerprints(lines: Iterable[bytes]) -> bytes:
    return array("I", map(zlib.crc32, lines)).tobytes()


def _places(prints: bytes, wanted: bytes) -> Iterator[int]:
    at = prints.find(wanted)
    while at >= 0:
        if at % _WIDTH == 0:
            yield at
        at = prints.find(wanted, at + 1)


def _shared(outer: bytes, inner: bytes) -> tuple[int, bytes]:
    """Find the earliest place in `outer` from which `inner` agrees with it, and what they share."""
    for at in _places(outer, inner[:_WIDTH]) if inner else ():
        if inner.startswith(shared := memoryview(outer)[at : at + len(inner)]):
            return at, bytes(shared)
    return 0, b""


class Overlap(msgspec.Struct):
    lines: range  # of the new copy
    is_certain: bool  # or else the program may have printed the same lines again


class EarlierCopies:
    """The copies of one container run's log. With `has_times`, no two lines are alike."""

    def __init__(self, origin: Origin, has_times: bool, imported: Mapping[str, bytes]) -> None:
        run = origin.namespace, origin.pod, origin.uid, origin.container, origin.restart, origin.tag
        self._key = f"{POSITIONS}copies/{blake2b(repr(run).encode(), digest_size=16).hexdigest()}"
        self._has_times = has_times
        stored = imported.get(self._key)
        self.copies = msgspec.msgpack.decode(stored, type=list[bytes]) if stored else []

    def overlaps(self, new: bytes) -> Iterator[Overlap]:
        for copy in self.copies:
            # A copy's last line may have been cut short.
            for old in (copy, copy[:-_WIDTH]):
                start, shared = max(
                    (0, _shared(old, new)[1]), _shared(new, old), key=lambda found: len(found[1])
                )
                if shared:
                    lines = range(start // _WIDTH, (start + len(shared)) // _WIDTH)
                    yield Overlap(lines, self._has_times or _is_distinctive(shared, old, new))
                    break

    def position_with(self, new: bytes) -> dict[str, bytes | None]:
        new = new[-REMEMBERED_LINES * _WIDTH :]
        kept = [copy for copy in self.copies if copy not in new][1 - REMEMBERED_COPIES :]
        return {self._key: msgspec.msgpack.encode([*kept, new])}


def _is_distinctive(shared: bytes, *copies: bytes) -> bool:
    """Whether the shared lines are more than a message or two that the program keeps printing."""
    is_varied = len(set(array("I", shared))) > 2
    return is_varied and all(copy.find(shared) == copy.rfind(shared) for copy in copies)
