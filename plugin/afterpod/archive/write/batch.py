"""What a source hands over: records, together with the position that they bring it to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from afterpod.archive.layout import Stream
from afterpod.archive.read.index import keys_of
from afterpod.loglines import Encoded, Origin
from afterpod.records import Record, encode_lines, folder_of


class EncodedRecords(msgspec.Struct, gc=False):
    """Whole lines for one stream, with what the index needs to know of them."""

    stream: Stream
    data: bytes
    records: int
    keys: Iterable[str]
    first: str
    last: str


@lru_cache(maxsize=8192)
def _destination(origin: Origin) -> tuple[Stream, frozenset[str]]:
    return Stream(folder_of(origin.namespace), "logs"), frozenset(keys_of(origin))


@dataclass(slots=True)
class Batch:
    """All of it is committed, or none."""

    pieces: list[EncodedRecords] = field(default_factory=list)
    # Each source has its own key prefix. None deletes the key.
    positions: dict[str, bytes | None] = field(default_factory=dict)
    chunk: bytes | None = None  # from `chunks.chunk_key`

    def add_lines(self, lines: Encoded) -> None:
        stream, keys = _destination(lines.origin)
        self.pieces.append(
            EncodedRecords(stream, lines.data, lines.records, keys, lines.first, lines.last)
        )

    def add_records(self, records: Iterable[Record]) -> None:
        for record in records:
            stream = Stream(
                folder_of(record.namespace), "logs" if record.kind == "log" else "events"
            )
            data = encode_lines([record])
            self.pieces.append(
                EncodedRecords(stream, data, 1, keys_of(record), record.time, record.time)
            )

    @property
    def size(self) -> int:
        positions = sum(len(value or b"") for value in self.positions.values())
        return positions + sum(len(piece.data) for piece in self.pieces)
