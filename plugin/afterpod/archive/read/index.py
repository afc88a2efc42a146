"""The index of one file: for each block of it, the range of times and the keys of its records.

A line of the index is `checksum offset length at size ending first last`, then its keys between
tabs: pod names, an empty key, uids, an empty key, workloads. For a block of `log` records, its
tallies follow the last tab. The index is only appended to and never synced, since a reader uses
the lines whose checksum is right and scans the rest.
"""

import contextlib
import operator
import os
import re
import struct
import zlib
from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate, chain, compress, count
from typing import Literal, NamedTuple

import msgspec

from afterpod.archive.read import tallies
from afterpod.archive.read.tallies import Tally
from afterpod.loglines import Origin
from afterpod.records import Record, Reference

# A lookup reads whole blocks, and each is a gzip member once compressed.
BLOCK_BYTES = 256 << 10
# Enough of a block's end to tell that the index was made for this file and no other.
ENDING_BYTES = 32

# A line's checksum, offset and length fit in this.
_HEAD_BYTES = 52
_CONTROL = re.compile(r"[\x00-\x1f]")

# A "workload" key is `kind/name` in lower case, of a workload or of any other object but a pod.
KeyType = Literal["pod", "uid", "workload"]
_KEY_TYPES: tuple[KeyType, ...] = ("pod", "uid", "workload")
Key = tuple[KeyType, str | None]  # one without a text is ignored


class Block(NamedTuple):
    offset: int  # in the uncompressed text
    length: int
    at: int  # on disk, which differs in a compressed file
    size: int
    ending: int  # CRC of its last bytes on disk
    first: str  # its earliest and latest `time`
    last: str
    keys: bytes

    def each_key(self, *types: KeyType) -> list[str]:
        """The keys of these types, or by default all."""
        texts = self.keys.decode(errors="replace").split("\t")[1:-1]
        if not types:
            return list(filter(None, texts))
        sections = accumulate(not text for text in texts)
        return [
            text
            for section, text in zip(sections, texts, strict=True)
            if text and _KEY_TYPES[section] in types
        ]

    def tallies(self) -> list[Tally] | None:
        """The lines of each container run. None if only reading the block can tell."""
        keys, _, text = self.keys.rpartition(b"\t")
        if not text:
            return None
        prefix = _shared_prefix(self.first, self.last)
        return tallies.decode(text, keys.decode(errors="replace").split("\t"), prefix)

    def without_tallies(self) -> "Block":
        return self._replace(keys=self.keys[: self.keys.rfind(b"\t") + 1])

    def encode(self) -> bytes:
        body = " ".join(map(str, self[:-1])).encode() + self.keys
        return b"%08x %b\n" % (zlib.crc32(body), body)


def _shared_prefix(first: str, last: str) -> str:
    differing = compress(count(), map(operator.ne, first, last))
    return first[: next(differing, min(len(first), len(last)))]


class IndexedFields(msgspec.Struct, gc=False):
    """The fields by which a record of any kind is found."""

    time: str
    pod: str | None = None
    uid: str | None = None
    workload: str | None = None
    workload_uid: str | None = None
    object: Reference | None = None
    owners: list[Reference] | None = None
    pods: list[str] | None = None


def _texts_by_type(record: Record | Origin | IndexedFields) -> tuple[list[str | None], ...]:
    """In the order of `_KEY_TYPES`."""
    pods = [record.pod, *(getattr(record, "pods", None) or ())]
    uids = [record.uid, getattr(record, "workload_uid", None)]
    workloads = [record.workload]
    for named in (getattr(record, "object", None), *(getattr(record, "owners", None) or ())):
        if named and named.kind != "Pod":
            uids.append(named.uid)
            workloads.append(f"{named.kind}/{named.name}".lower())
    return pods, uids, workloads


def typed_keys_of(record: Record | Origin | IndexedFields) -> set[Key]:
    """The keys under which a record is indexed."""
    by_type = zip(_KEY_TYPES, _texts_by_type(record), strict=True)
    return {(key_type, text) for key_type, texts in by_type for text in texts if text}


def keys_of_lines(pod: str | None, uid: str | None, workload: str | None) -> tuple[Key, ...]:
    """`typed_keys_of` for `log` records, which have no other keys."""
    return ("pod", pod), ("uid", uid), ("workload", workload)


def keys_of(record: Record | Origin | IndexedFields) -> set[str]:
    """The texts of a record's keys, for lookups: what a user asks for can be of any type."""
    pods, uids, workloads = _texts_by_type(record)
    return set(filter(None, pods + uids + workloads))


class OpenBlock:
    """A block that is still growing."""

    def __init__(self, offset: int) -> None:
        self.offset = offset
        self.length = 0
        self.keys: set[Key] = set()
        self.first, self.last = "9", "0"
        self._ending = b""
        self._tallies: dict[Hashable, Tally] | None = {}

    def add(
        self,
        data: bytes,
        keys: Iterable[Key],
        first: str,
        last: str,
        counted: Iterable[Tally] | None = None,
    ) -> None:
        self.length += len(data)
        self.keys.update(keys)
        if first < self.first:
            self.first = first
        if last > self.last:
            self.last = last
        self._ending = data[-ENDING_BYTES:]
        if counted is None or self._tallies is None:
            self._tallies = None
            return
        for tally in counted:
            known = self._tallies.get(run := tally.run)
            self._tallies[run] = known.plus(tally) if known else tally

    def closed(self) -> Block:
        sections: dict[KeyType, list[str]] = {key_type: [""] for key_type in _KEY_TYPES}
        for key_type, text in self.keys:
            if text:
                sections[key_type].append(text)
        texts = list(chain(*map(sorted, sections.values())))
        counts = b""
        if self._tallies:
            places: dict[str | None, int] = dict(zip(texts, count()))
            prefix = _shared_prefix(self.first, self.last)
            counts = tallies.encode(self._tallies.values(), places, prefix)
        if not "".join(texts).isprintable():
            texts = [_CONTROL.sub("?", text) for text in texts]
        keys = b"%b\t%b" % ("\t".join(texts).encode(errors="backslashreplace"), counts)
        extent = self.offset, self.length
        return Block(*extent, *extent, zlib.crc32(self._ending), self.first, self.last, keys)


class _TalliedFields(IndexedFields, kw_only=True, gc=False):
    kind: Literal["log"]
    namespace: msgspec.Raw
    message: msgspec.Raw
    container: str | None = None
    restart: int | None = None
    container_id: str | None = None


_decode_logs = msgspec.json.Decoder(_TalliedFields).decode_lines
_DECODER = msgspec.json.Decoder(IndexedFields)


def _indexed_fields(data: bytes) -> list[IndexedFields]:
    """Decode the indexed fields. It skips lines that are not records: `verify` reports those."""
    try:
        return _DECODER.decode_lines(data)
    except ValueError:
        lines = data.split(b"\n")[:-1]
        return [one for line in lines for one in _indexed_fields(line)] if len(lines) > 1 else []


def describe(offset: int, data: bytes) -> Block:
    """Make the index entry for whole lines that were read from a file."""
    lines = []
    with contextlib.suppress(ValueError):  # other kinds, or damage, which a reader must see
        if data.isascii() or data.decode():
            lines = _decode_logs(data)
    records = lines or _indexed_fields(data)
    distinct = {(r.pod, r.uid, r.workload): r for r in records}.values()
    with_more_keys = [r for r in records if r.workload_uid or r.object or r.owners or r.pods]
    times = [r.time for r in records if r.time.isprintable() and " " not in r.time]
    block = OpenBlock(offset)
    keys = {key for record in (*distinct, *with_more_keys) for key in typed_keys_of(record)}
    counted = tallies.tallies_of(lines) if lines and len(times) == len(lines) else None
    block.add(data, keys, min(times, default="0"), max(times, default="9"), counted)
    return block.closed()


def _decoded(line: bytes) -> Block:
    head, tab, keys = line.partition(b"\t")
    _, *numbers, first, last = head.decode().split(" ")
    offset, length, at, size, ending = map(int, numbers)
    return Block(offset, length, at, size, ending, first, last, tab + keys)


def is_in_file(block: Block, descriptor: int) -> bool:
    size = min(block.size, ENDING_BYTES)
    return zlib.crc32(os.pread(descriptor, size, block.at + block.size - size)) == block.ending


def _is_current(first: Block) -> bool:
    """Release 70b3225 wrote no empty keys. Its index gives only a length, until it is rebuilt."""
    return first.keys.split(b"\t")[1:-1].count(b"") >= len(_KEY_TYPES) - 1


def listed_blocks(index: bytes) -> list[Block]:
    """Decode the lines that are intact: a contiguous range from the start of some file."""
    blocks: list[Block] = []
    offset = 0
    for line in index.split(b"\n")[:-1]:
        if line[:8] != b"%08x" % zlib.crc32(line[9:]) or (block := _decoded(line)).offset != offset:
            break
        blocks.append(block)
        offset += block.length
    return blocks


def parse(index: bytes, descriptor: int) -> list[Block]:
    """Decode the blocks, if they are valid for this open file."""
    blocks = listed_blocks(index)
    is_valid = blocks and _is_current(blocks[0]) and is_in_file(blocks[-1], descriptor)
    return blocks if is_valid else []


def parse_some(index: bytes, descriptor: int, narrow: Callable[[bytes], bytes]) -> list[Block]:
    """Decode at least the blocks whose lines `narrow` keeps, and the last one.

    Decoding every line would take most of a lookup's time. All are still checked, since damage
    can hide a key.
    """
    *lines, rest = index.split(b"\n")
    heads = [line[:_HEAD_BYTES].split(b" ", 3) for line in lines]
    sums = struct.pack(f">{len(lines)}I", *[zlib.crc32(line[9:]) for line in lines])
    if lines and sums.hex().encode() == b"".join([head[0] for head in heads]):
        last = _decoded(lines[-1])
        is_contiguous = sum([int(head[2]) for head in heads]) == last.offset + last.length
        if is_contiguous and _is_current(_decoded(lines[0])) and is_in_file(last, descriptor):
            earlier = index[: len(index) - len(rest) - len(lines[-1]) - 1]
            return [*map(_decoded, narrow(earlier).split(b"\n")[:-1]), last]
    return parse(index, descriptor)
