"""The search keys of a lookup, tested first on the index, then on bytes, and last on records."""

from collections.abc import Iterable
from typing import Self

from afterpod.archive.layout import File
from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.read.index import Block, keys_of
from afterpod.records import Record

# With more keys than this, one pass over everything is faster than a search for each.
FEW_KEYS = 16
# If most lines in this much of a block have a key, decoding all its lines is faster.
SAMPLE_BYTES = 16 << 10


class Keys:
    """Matches these exact index keys, and any key that contains `part`."""

    def __init__(self, keys: Iterable[str | None] = (), part: str | None = None) -> None:
        self.exact = frozenset(filter(None, keys))
        self.part = part
        self.are_few = len(self.exact) <= FEW_KEYS
        few = self.exact if self.are_few else ()
        # In a record an object's kind and name are separate fields, so search for the name.
        names = {key.rpartition("/")[2] for key in few} | ({part} if part else set())
        self._needles = [name.encode(errors="backslashreplace") for name in names]
        # The form that they have in a block's entry, built once for all blocks.
        self._tabbed = [f"\t{key}\t".encode(errors="backslashreplace") for key in few]

    def __bool__(self) -> bool:
        return bool(self.exact or self.part)

    def including(self, keys: Iterable[str | None]) -> Self:
        return type(self)([*self.exact, *keys], self.part)

    def in_block(self, block: Block) -> bool:
        if self.part and self.part.encode(errors="backslashreplace") in block.keys:
            return True
        if self.are_few:
            return any(map(block.keys.__contains__, self._tabbed))
        return not self.exact.isdisjoint(block.each_key())

    def covers(self, other: "Keys") -> bool:
        return self.exact >= other.exact and other.part in (None, self.part)

    def narrow(self, data: bytes) -> bytes:
        """Drop lines that cannot match, without decoding them. Some that do not match may stay."""
        sample = data[:SAMPLE_BYTES]
        hits = max(map(sample.count, self._needles), default=0)
        if not self.are_few or hits * 2 > sample.count(b"\n"):
            return data
        ends = {}
        for needle in self._needles:
            end = 0
            while (at := data.find(needle, end)) >= 0:
                end = ends[data.rfind(b"\n", 0, at) + 1] = data.find(b"\n", at) + 1 or len(data)
        return b"".join(data[start:end] for start, end in sorted(ends.items()))

    def match(self, record: Record) -> bool:
        if record.pod in self.exact or record.workload in self.exact:
            return True
        keys = keys_of(record)
        if not self.exact.isdisjoint(keys):
            return True
        return self.part is not None and any(self.part in key for key in keys)


def reader_for(file: File, keys: Keys | None) -> FileReader:
    return FileReader(file, keys.narrow if keys and keys.are_few else None)
