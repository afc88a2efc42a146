"""Encodes archived records as Forward entries, tagged `afterpod.<kind>.<namespace>`.

Each gets an `origin`, `writer:file:start:end`: its byte range in its writer's file. That is the
same each time the record is sent, so a receiver can drop duplicates.
"""

import re
import struct
from collections import deque
from collections.abc import Collection, Iterator
from hashlib import blake2b
from itertools import accumulate, groupby, repeat
from operator import itemgetter, setitem
from typing import Any, NamedTuple

import msgpack
import msgspec
from msgspec.msgpack import Ext

from afterpod.forward.framing import BLOCKS_OFFER
from afterpod.forward.tolerant_decoder import FIRST_GROUP_MARKER
from afterpod.runtime import times
from afterpod.runtime.credentials import mask_record

TAG_PREFIX = "afterpod"
# A pipe has no tags, so each record carries its own. Lines with no known pod already use `tag`.
TAG_KEY = "fluent_tag"
# Fluent Bit's parser stops at 32 levels in some builds, and would refuse the chunk for ever.
# https://github.com/fluent/fluent-bit/blob/v5.1.1/lib/msgpack-c/include/msgpack/unpack_define.h#L25
MAX_SENT_DEPTH = 24

_TAG = re.compile(rf"{TAG_PREFIX}\.([a-z]+)\.([a-z0-9_-]+)")
_SECOND, _FRACTION = itemgetter(slice(19)), itemgetter(slice(20, 29))
_decode_lines = msgspec.json.Decoder(dict[str, Any]).decode_lines
_pack = msgspec.msgpack.Encoder().encode


class EntryGroup(NamedTuple):
    """Consecutive records of one kind."""

    tag: str
    stamps: list[bytes]  # each the 8 bytes of an EventTime
    records: list[dict[str, Any]]


def kind_and_folder(tag: str) -> tuple[str, str] | None:
    match = _TAG.fullmatch(tag)
    return (match[1], match[2]) if match else None


def check_times(texts: list[str]) -> None:
    if texts and not times.are_normalized("\n".join(texts).encode(), len(texts)):
        raise ValueError("a time is not UTC with nine digits")


def _stamps(texts: list[str]) -> list[bytes]:
    check_times(texts)
    seconds = {
        text: min(times.from_text(f"{text}Z") // times.SECOND, FIRST_GROUP_MARKER - 1)
        for text in set(map(_SECOND, texts))
    }
    wholes = map(seconds.__getitem__, map(_SECOND, texts))
    return list(map(struct.Struct(">II").pack, wholes, map(int, map(_FRACTION, texts))))


def _read(data: bytes, source: str, offset: int) -> tuple[list[bytes], list[dict[str, Any]]]:
    """Raises ValueError, TypeError, KeyError or RecursionError if any line is not a record."""
    records = _decode_lines(data)
    lengths = map(len, data.splitlines(keepends=True))
    bounds = list(accumulate(lengths, initial=offset))
    if len(bounds) != len(records) + 1 or set(map(type, map(itemgetter("kind"), records))) != {str}:
        raise ValueError("not a record on each line")
    origins = map(f"{source}:%d:%d".__mod__, zip(bounds, bounds[1:], strict=False))  # noqa: RUF007
    deque(map(setitem, records, repeat("origin"), origins), maxlen=0)
    if records and records[0]["kind"] != "log":  # an earlier release did not mask them
        deque(map(mask_record, records), maxlen=0)
    for key in ("fields", "metadata"):
        for record in records if f'"{key}":'.encode() in data else ():
            if key in record:
                record[key] = _sendable(record[key], MAX_SENT_DEPTH)
    return _stamps(list(map(itemgetter("time"), records))), records


def _sendable(value: Any, levels: int) -> Any:
    """Replace values that are too deep or too large for the receiver with their JSON text."""
    if isinstance(value, dict) and levels:
        return {key: _sendable(item, levels - 1) for key, item in value.items()}
    if isinstance(value, list) and levels:
        return [_sendable(item, levels - 1) for item in value]
    is_huge = isinstance(value, int) and not -(1 << 63) <= value < 1 << 64
    is_too_deep = isinstance(value, dict | list)
    return msgspec.json.encode(value).decode() if is_huge or is_too_deep else value


def entry_groups(
    data: bytes, folder: str, source: str, offset: int, kinds: Collection[str]
) -> tuple[list[EntryGroup], int]:
    """Group the records of these kinds in `data`, which is at `offset` in the file `source`.

    Also returns the number of lines that are not records, as in a damaged file.
    """
    unreadable = 0
    try:
        stamps, records = _read(data, source, offset)
    except (ValueError, TypeError, KeyError, RecursionError):
        stamps, records = [], []
        for line in data.split(b"\n")[:-1]:
            try:
                stamp, record = _read(line + b"\n", source, offset)
                stamps += stamp
                records += record
            except (ValueError, TypeError, KeyError, RecursionError):
                unreadable += 1
            offset += len(line) + 1
    groups = [
        EntryGroup(f"{TAG_PREFIX}.{kind}.{folder}", stamps[part], records[part])
        for kind, part in equal_slices(list(map(itemgetter("kind"), records)))
        if kind in kinds
    ]
    return groups, unreadable


def equal_slices(values: list[str]) -> Iterator[tuple[str, slice]]:
    """Yield each value with the slice of its consecutive repeats."""
    start = 0
    for value, same in groupby(values):
        end = start + len(list(same))
        yield value, slice(start, end)
        start = end


def chunk_id(*parts: object) -> str:
    """Derive an id from the content, so that a receiver can detect a duplicate."""
    return blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def packed_forward(tag: str, entries: bytes | memoryview, count: int, chunk: str) -> bytes:
    return _pack((tag, entries, {"size": count, "chunk": chunk}))


def packed_entries(group: EntryGroup) -> memoryview:
    """Encode the group as `[time, record]` entries, as fluentd 1.16 requires."""
    # https://github.com/fluent/fluentd/blob/v1.16.11/lib/fluent/plugin/in_forward.rb#L367
    array = _pack(list(zip(map(Ext, repeat(0), group.stamps), group.records, strict=True)))
    return memoryview(array)[len(msgpack.Packer().pack_array_header(len(group.records))) :]


def message_of(group: EntryGroup) -> tuple[str, bytes]:
    """Return a chunk id and the message. The id tells another afterpod that we can send blocks."""
    count = len(group.records)
    chunk = chunk_id(group.records[0]["origin"], group.records[-1]["origin"], count)
    chunk += BLOCKS_OFFER.decode()
    return chunk, packed_forward(group.tag, packed_entries(group), count, chunk)
