"""Finds the lines that a saved copy of a log shares with the copies that were imported before.

Collectors save the last so many lines, so two copies can be any two windows on one log. They
overlap if one begins inside the other, and they agree for as far as both go.
"""

import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b

import msgspec

from afterpod.loglines import Origin

POSITIONS = "imported/"
# Of each container run, at four bytes a line in the writer's state.
REMEMBERED_LINES = 1_000_000
REMEMBERED_UNTIMED_LINES = 100_000  # they can repeat, which makes the search quadratic
REMEMBERED_COPIES = 8
PRINT_BYTES = 4


def fingerprints(lines: Iterable[bytes]) -> bytes:
    return array("I", map(zlib.crc32, lines)).tobytes()


def _places(prints: bytes, wanted: bytes) -> Iterator[int]:
    at = prints.find(wanted)
    while at >= 0:
        if at % PRINT_BYTES == 0:
            yield at
        at = prints.find(wanted, at + 1)


def _shared(outer: bytes, inner: bytes) -> tuple[int, bytes]:
    """Find the earliest place in `outer` from which `inner` agrees with it, and what they share."""
    for at in _places(outer, inner[:PRINT_BYTES]) if inner else ():
        if inner.startswith(shared := memoryview(outer)[at : at + len(inner)]):
            return at, bytes(shared)
    return 0, b""


class Overlap(msgspec.Struct):
    lines: range  # of the new copy
    is_certain: bool  # or else the program may have printed the same lines again


class _Copy(msgspec.Struct, array_like=True):
    prints: bytes
    last_length: int  # of its last line, which may have been cut short

    def ends_in_part_of(self, line: bytes) -> bool:
        return self.prints.endswith(fingerprints([line[: self.last_length] + b"\n"]))


class EarlierCopies:
    """The copies of one container run's log, to compare with a new one that has these `prints`.

    Give its lines as `untimed` if they have no times. Otherwise no two lines are alike.
    """

    def __init__(
        self,
        origin: Origin,
        imported: Mapping[str, bytes],
        prints: bytes,
        untimed: Sequence[bytes] = (),
    ) -> None:
        run = origin.namespace, origin.pod, origin.uid, origin.container, origin.restart, origin.tag
        digest = blake2b(repr((origin.cluster, run)).encode(), digest_size=16).hexdigest()
        self._key, self._new, self._untimed = f"{POSITIONS}copies/{digest}", prints, untimed
        stored = imported.get(self._key)
        self._copies = msgspec.msgpack.decode(stored, type=list[_Copy]) if stored else []

    def overlaps(self) -> Iterator[Overlap]:
        new, untimed = self._new, self._untimed
        for copy in self._copies:
            for old in (copy.prints, copy.prints[:-PRINT_BYTES]):
                start, shared = max(
                    (0, _shared(old, new)[1]), _shared(new, old), key=lambda found: len(found[1])
                )
                lines = range(start // PRINT_BYTES, (start + len(shared)) // PRINT_BYTES)
                following = untimed[lines.stop : lines.stop + 1] if old != copy.prints else ()
                if shared and all(map(copy.ends_in_part_of, following)):
                    has_grown = new.startswith(old)
                    yield Overlap(
                        lines, not untimed or has_grown or _is_distinctive(shared, old, new)
                    )
                    break

    def position(self) -> dict[str, bytes | None]:
        """What to store once the new copy is imported."""
        limit = REMEMBERED_UNTIMED_LINES if self._untimed else REMEMBERED_LINES
        new = _Copy(self._new[-limit * PRINT_BYTES :], len(b"".join(self._untimed[-1:])) - 1)
        kept = [copy for copy in self._copies if copy.prints not in new.prints]
        return {self._key: msgspec.msgpack.encode([*kept[1 - REMEMBERED_COPIES :], new])}


def _is_distinctive(shared: bytes, *copies: bytes) -> bool:
    """Whether the shared lines are more than a message or two that the program keeps printing."""
    is_varied = len(set(array("I", shared))) > 2
    return is_varied and all(copy.find(shared) == copy.rfind(shared) for copy in copies)
