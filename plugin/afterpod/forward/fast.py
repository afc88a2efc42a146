"""The fast way through a chunk: one typed decode, for plain container lines from one container.

Anything else gives None and goes to `tolerant`, which must give the same records for these.
"""

import struct
from itertools import repeat
from operator import attrgetter, itemgetter, mod
from typing import Annotated, Any, Literal

import msgpack
import msgspec
from msgspec import Raw
from msgspec.msgpack import Ext

from afterpod.forward.tolerant import FIRST_GROUP_MARKER, origin_of_map, unpack
from afterpod.loglines import Columns, Origin, as_text, origin_of_path
from afterpod.times import SECOND, second_text


class _Line(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    log: Raw  # as `str`, one byte of bad UTF-8 would fail the whole chunk
    stream: Literal["stdout", "stderr"]
    time: str = ""
    p: str = msgspec.field(default="", name="_p")
    kubernetes: Raw = Raw()


class _NoMetadata(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


class _Header(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    time: Ext
    metadata: _NoMetadata


class _Entry(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    time: Ext
    line: _Line


class _EntryWithHeader(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    header: _Header
    line: _Line


_NOT_EMPTY = msgspec.Meta(min_length=1)
_PLAIN = msgspec.msgpack.Decoder(Annotated[list[_Entry], _NOT_EMPTY]), attrgetter("time")
_WITH_HEADER = (
    msgspec.msgpack.Decoder(Annotated[list[_EntryWithHeader], _NOT_EMPTY]),
    attrgetter("header.time"),
)
_STREAMS = {"stdout": b"stdout", "stderr": b"stderr"}


def decode(tag: str, entries: memoryview, count: int) -> tuple[Origin, Columns] | None:
    array_header = b"\xdd" + count.to_bytes(4)
    decoder, time_of = _WITH_HEADER if bytes(entries[1:2]) == b"\x92" else _PLAIN
    try:
        decoded = decoder.decode(array_header + entries)
        lines = list(map(attrgetter("line"), decoded))
        times = _times(list(map(time_of, decoded)))
        messages = _messages(b"".join([array_header, *map(attrgetter("log"), lines)]))
        origin = origin_of_path(tag) or _origin(list(map(attrgetter("kubernetes"), lines)))
    except (ValueError, TypeError, RecursionError):
        return None
    streams = list(map(_STREAMS.__getitem__, map(attrgetter("stream"), lines)))
    return origin, Columns(times, streams, messages)


def _times(stamps: list[Ext]) -> list[bytes]:
    packed = list(map(attrgetter("data"), stamps))
    if any(map(attrgetter("code"), stamps)) or set(map(len, packed)) != {8}:
        raise ValueError("not EventTime")
    numbers = struct.unpack(f">{2 * len(packed)}I", b"".join(packed))
    seconds, fractions = numbers[0::2], numbers[1::2]
    templates = {second: second_text(second).encode() + b".%09dZ" for second in set(seconds)}
    if max(templates) >= FIRST_GROUP_MARKER or max(fractions) >= SECOND:
        raise ValueError("not a line's time")
    return list(map(mod, map(templates.__getitem__, seconds), fractions))


def _messages(packed: bytes) -> list[str]:
    messages: list[Any] = msgpack.unpackb(packed, unicode_errors="backslashreplace")
    types = set(map(type, messages))
    if types == {bytes}:
        messages = list(map(as_text, messages))
    elif types != {str}:
        raise ValueError("not text")
    if "\n" in map(itemgetter(slice(-1, None)), messages):  # Docker's lines keep their newline
        return list(map(str.removesuffix, messages, repeat("\n")))
    return messages


def _origin(maps: list[Raw]) -> Origin:
    if maps.count(maps[0]) != len(maps):
        raise ValueError("several pods")
    origin = origin_of_map(unpack(maps[0])) if maps[0] else None
    if origin is None:
        raise ValueError("no pod")
    return origin
