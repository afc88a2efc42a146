"""Finds the lines that a saved copy of a log shares with the copies that were imported before.

Collectors save the last so many lines, so two copies can be any two windows on one log. They
overlap if one begins inside the other, and they agree for as far as both go. Only the latest lines
are remembered for that. A log that has merely grown is also known by its beginning.
"""

import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b

import msgspec

from afterpod.loglines import Origin

POSITIONS = "imported/"
# Of each container run, at four bytes a line in the writer's state.
REMEMBERED_LINES = 1_000_000
REMEMBERED_UNTIMED_LINES = 100_000  # they can repeat, which makes the search quadratic
REMEMBERED_COPIES = 8
PRINT_BYTES = 4


class Imported(msgspec.Struct):
    """What the archive has of one log. It is stored in the writer's state."""

    lines: int = 0
    lines_before: int = 0  # those that were placed before the first copy
    # The digests of the first so many lines of each saved copy.
    beginnings: list[tuple[int, str]] = []

    def lines_shared_with(self, lines: list[bytes]) -> int:
        found = digests(lines, {count for count, _ in self.beginnings})
        return max((n for n, digest in self.beginnings if found.get(n) == digest), default=0)


def digests(lines: list[bytes], counts: set[int]) -> dict[int, str]:
    """Hash the first so many lines, for each of the counts, in one pass."""
    found, digest, done = {}, blake2b(digest_size=12), 0
    for count in sorted(count for count in counts if count <= len(lines)):
        digest.update(b"".join(lines[done:count]))
        found[count], done = digest.hexdigest(), count
    return found


def _fingerprints(lines: Iterable[bytes]) -> bytes:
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


class _Copy(msgspec.Struct, array_like=True):
    prints: bytes
    last_length: int  # of its last line, which may have been cut short

    def ends_in_part_of(self, line: bytes) -> bool:
        return self.prints.endswith(_fingerprints([line[: self.last_length] + b"\n"]))


class EarlierCopies:
    """The copies of one container run's log, to compare with a new one."""

    def __init__(self, origin: Origin, imported: Mapping[str, bytes], has_times: bool) -> None:
        run = origin.namespace, origin.pod, origin.uid, origin.container, origin.restart, origin.tag
        digest = blake2b(repr((origin.cluster, run)).encode(), digest_size=16).hexdigest()
        self._key, self._has_times = f"{POSITIONS}copies/{digest}", has_times
        stored = imported.get(self._key)
        self._copies = msgspec.msgpack.decode(stored, type=list[_Copy]) if stored else []
        self._new = _Copy(b"", 0)

    def compare(self, lines: list[bytes]) -> tuple[set[int], set[int]]:
        """Take the new copy's next lines, and number those that were, or may have been, imported.

        With times no two lines are alike. Without, the program may have printed the same again.
        """
        prints, certain, doubtful = _fingerprints(lines), set[int](), set[int]()
        limit = REMEMBERED_LINES if self._has_times else REMEMBERED_UNTIMED_LINES
        self._new = _Copy((self._new.prints + prints)[-limit * PRINT_BYTES :], len(lines[-1]) - 1)
        for copy in self._copies:
            # Either copy's last line can be cut short. Only times show that the rest is one log.
            pairs = [(copy.prints, prints), (copy.prints[:-PRINT_BYTES], prints)]
            if self._has_times:
                pairs.append((copy.prints[:-PRINT_BYTES], prints[:-PRINT_BYTES]))
            for old, new in pairs:
                start, shared = max(
                    (0, _shared(old, new)[1]), _shared(new, old), key=lambda found: len(found[1])
                )
                end = (start + len(shared)) // PRINT_BYTES
                following = () if self._has_times or old == copy.prints else lines[end : end + 1]
                if shared and all(map(copy.ends_in_part_of, following)):
                    has_grown = new.startswith(old)
                    is_certain = self._has_times or has_grown or _is_distinctive(shared, old, new)
                    (certain if is_certain else doubtful).update(range(start // PRINT_BYTES, end))
                    break
        return certain, doubtful

    def position(self) -> dict[str, bytes | None]:
        """What to store once the new copy is imported."""
        kept = [copy for copy in self._copies if copy.prints not in self._new.prints]
        return {self._key: msgspec.msgpack.encode([*kept[1 - REMEMBERED_COPIES :], self._new])}


def _is_distinctive(shared: bytes, *copies: bytes) -> bool:
    """Whether the shared lines are more than a message or two that the program keeps printing."""
    is_varied = len(set(array("I", shared))) > 2
    return is_varied and all(copy.find(shared) == copy.rfind(shared) for copy in copies)
