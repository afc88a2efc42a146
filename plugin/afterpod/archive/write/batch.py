"""What a source hands over: records, together with its position after them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter

import msgspec

from afterpod.archive.layout import Stream
from afterpod.archive.read.index import Key, keys_of_lines, typed_keys_of
from afterpod.archive.read.tallies import Tally, tallies_of, tally_of
from afterpod.loglines import Encoded
from afterpod.records import Log, Record, encode_lines, folder_of, kind_of

BATCH_OVERHEAD_BYTES = 512


class EncodedRecords(msgspec.Struct, gc=False):
    """Whole lines for one stream, with what the index needs to know of them."""

    stream: Stream
    data: bytes
    records: int
    keys: Iterable[Key]
    first: str
    last: str
    tallies: Sequence[Tally] | None = None  # for `log` records


@lru_cache(maxsize=4096)
def _log_stream(namespace: str) -> Stream:
    return Stream(folder_of(namespace), "logs")


@dataclass(slots=True)
class Batch:
    """Records and positions that are committed atomically."""

    encoded: list[EncodedRecords] = field(default_factory=list)
    # Each source has its own key prefix. None deletes the key.
    positions: dict[str, bytes | None] = field(default_factory=dict)
    chunk: bytes | None = None  # from `seen_chunks.chunk_key`
    # These two matter only while a folder cannot be written: see `blocked_folders`.
    folder: str | None = None  # the batch must follow everything submitted for this folder
    position_folders: dict[str, str] = field(default_factory=dict)

    def set_position(self, key: str, value: bytes | None, folder: str | None) -> None:
        """Set a position that covers the records of just one folder."""
        self.positions[key] = value
        if folder:
            self.position_folders[key] = folder

    def is_for_any(self, folders: set[str]) -> bool:
        return self.folder in folders or any(e.stream.folder in folders for e in self.encoded)

    def add_lines(self, lines: Encoded) -> None:
        origin = lines.origin
        stream = _log_stream(origin.namespace)
        keys = keys_of_lines(origin.pod, origin.uid, origin.workload)
        tallies = [tally_of(lines)]
        self.encoded.append(
            EncodedRecords(
                stream, lines.data, lines.records, keys, lines.first, lines.last, tallies
            )
        )

    def add_records(self, records: Iterable[Record]) -> None:
        for record in records:
            stream = Stream(folder_of(record.namespace), kind_of(record).family)
            data = encode_lines([record])
            self.encoded.append(
                EncodedRecords(stream, data, 1, typed_keys_of(record), record.time, record.time)
            )

    def add_log_records(self, folder: str, lines: list[Log]) -> None:
        """Like `add_records` for at least one line of one folder, with no Python step per line."""
        pods = set(map(attrgetter("pod", "uid", "workload"), lines))
        keys = {key for pod in pods for key in keys_of_lines(*pod)}
        tallies = tallies_of(lines)
        first, last = min(t.first for t in tallies), max(t.last for t in tallies)
        stream, data = Stream(folder, "logs"), encode_lines(lines)
        self.encoded.append(EncodedRecords(stream, data, len(lines), keys, first, last, tallies))

    @property
    def cost(self) -> int:
        """About how much memory it takes."""
        return size_of([self]) + BATCH_OVERHEAD_BYTES


def size_of(batches: Iterable[Batch]) -> int:
    size = 0
    for batch in batches:  # for so few items, loops are faster than `sum`
        for part in batch.encoded:
            size += len(part.data)
        for value in batch.positions.values():
            size += len(value or b"")
    return size
