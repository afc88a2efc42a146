"""How many lines of each container run a block holds, so that a seal is checked without them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from afterpod.loglines import CHECKSUM_MODULUS, Encoded, checksum_of

_run_of = attrgetter("pod", "uid", "container", "restart", "container_id")
_time_of = attrgetter("time")


class Tally(msgspec.Struct, gc=False):
    """Some `log` records of one container run. Without a `uid`, only reading them finds the run."""

    pod: str | None
    uid: str | None
    container: str | None
    restart: int | None
    records: int
    checksum: int  # see `loglines.checksum_of`
    first: str
    last: str
    has_distinct_times: bool  # if so, none of the records is a copy of another

    @property
    def run(self) -> tuple[str | None, str | None, str | None, int | None]:
        return self.pod, self.uid, self.container, self.restart

    def plus(self, other: "Tally") -> "Tally":
        are_apart = self.last < other.first or other.last < self.first
        return Tally(
            *self.run,
            self.records + other.records,
            (self.checksum + other.checksum) % CHECKSUM_MODULUS,
            min(self.first, other.first),
            max(self.last, other.last),
            are_apart and self.has_distinct_times and other.has_distinct_times,
        )


def tally_of(lines: Encoded) -> Tally:
    origin = lines.origin
    return Tally(
        origin.pod,
        None if origin.container_id else origin.uid,
        origin.container,
        origin.restart,
        lines.records,
        lines.checksum,
        lines.first,
        lines.last,
        lines.has_distinct_times,
    )


def tallies_of(lines: Iterable[Any]) -> list[Tally]:
    """Tally decoded `log` records."""
    by_run: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for run, same in groupby(lines, _run_of):
        by_run[run] += map(_time_of, same)
    return [
        Tally(
            pod,
            None if container_id else uid,
            container,
            restart,
            len(times),
            checksum_of(map(str.encode, times)),
            min(times),
            max(times),
            len(set(times)) == len(times),
        )
        for (pod, uid, container, restart, container_id), times in by_run.items()
    ]


# In the index a tally is a JSON array of its fields. To keep that short, the pod and the uid are
# places among the block's keys, and the times lack the prefix that the whole block shares.
_decode_rows = msgspec.json.Decoder(
    list[tuple[int, int, str | None, int | None, int, int, str, str, int]]
).decode


def encode(tallies: Iterable[Tally], places: dict[str | None, int], prefix: str) -> bytes:
    rows = [
        (
            places.get(t.pod, 0),
            places.get(t.uid, 0),
            t.container,
            t.restart,
            t.records,
            t.checksum,
            t.first[len(prefix) :],
            t.last[len(prefix) :],
            int(t.has_distinct_times),
        )
        for t in tallies
    ]
    return msgspec.json.encode(rows)


def decode(text: bytes, keys: Sequence[str], prefix: str) -> list[Tally]:
    return [
        Tally(
            keys[pod] or None,
            keys[uid] or None,
            container,
            restart,
            records,
            checksum,
            prefix + first,
            prefix + last,
            bool(distinct),
        )
        for pod, uid, container, restart, records, checksum, first, last, distinct in _decode_rows(
            text
        )
    ]
