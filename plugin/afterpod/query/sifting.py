"""Reads of an index only the blocks that a lookup can need. Decoding all would take most of it."""

import contextlib
import os
import struct
import zlib
from functools import cached_property

from afterpod.archive.index import ENDING_BYTES, Block
from afterpod.archive.layout import File
from afterpod.archive.reading import FileReader
from afterpod.query.keys import Keys

# An index line's checksum, offset and length fit in this.
_HEAD_BYTES = 52


def _decoded(line: bytes) -> Block:
    head, tab, keys = line.partition(b"\t")
    _, *numbers, first, last = head.decode().split(" ")
    offset, length, at, size, ending = map(int, numbers)
    return Block(offset, length, at, size, ending, first, last, tab + keys)


def _sifted(text: bytes, descriptor: int, keys: Keys) -> list[Block]:
    """Raises ValueError unless the whole index is sound, since damage can hide a key."""
    *lines, rest = text.split(b"\n")
    heads = [line[:_HEAD_BYTES].split(b" ", 3) for line in lines]
    sums = struct.pack(f">{len(lines)}I", *[zlib.crc32(line[9:]) for line in lines])
    if not lines or sums.hex().encode() != b"".join([head[0] for head in heads]):
        raise ValueError("a checksum is wrong")
    last = _decoded(lines[-1])
    if sum([int(head[2]) for head in heads]) != last.offset + last.length:
        raise ValueError("a block is missing")
    size = min(last.size, ENDING_BYTES)
    if zlib.crc32(os.pread(descriptor, size, last.at + last.size - size)) != last.ending:
        raise ValueError("it was made for another file")
    earlier = text[: len(text) - len(rest) - len(lines[-1]) - 1]
    return [*map(_decoded, keys.narrow(earlier).split(b"\n")[:-1]), last]


class SiftingReader(FileReader):
    """Its `blocks` are at least those with the keys, and the last, where the index ends."""

    def __init__(self, file: File, keys: Keys | None) -> None:
        super().__init__(file)
        self._keys = keys

    @cached_property
    def blocks(self) -> list[Block]:
        if self._keys and self._keys.are_few:
            with contextlib.suppress(OSError, ValueError):
                text = self.file.index_path.read_bytes()
                return _sifted(text, self._stream.fileno(), self._keys)
        return super().blocks
