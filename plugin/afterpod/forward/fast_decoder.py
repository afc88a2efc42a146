"""The fast path: decodes a chunk of plain lines from one container with one typed decode.

Any other chunk is left to `tolerant_decoder`, which must produce the same records for these.
The work is done a column at a time, in compiled code where possible.
"""

import re
import struct
from functools import lru_cache
from itertools import groupby
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgpack
import msgspec
from msgspec import Raw

from afterpod.forward.container_names import origin_of_path, origin_of_tag
from afterpod.forward.tolerant_decoder import (
    FIRST_GROUP_MARKER,
    origin_of_map,
    unpack,
    was_flushed_midway,
)
from afterpod.loglines import Columns, Origin, as_text
from afterpod.runtime.times import second_text

Text = TypeVar("Text", str, Raw)


class _Line(msgspec.Struct, Generic[Text], kw_only=True, forbid_unknown_fields=True, gc=False):
    # In Fluent Bit's order, which is the one that msgspec tries first.
    time: str = ""
    stream: Literal["stdout", "stderr"]
    p: str = msgspec.field(default="", name="_p")
    logtag: Literal["F"] = "F"  # fluentd's. The slow path joins the parts of a line.
    log: Text
    kubernetes: Raw = Raw()


class _Entry(msgspec.Struct, Generic[Text], array_like=True, forbid_unknown_fields=True, gc=False):
    time: Raw
    line: _Line[Text]


_NOT_EMPTY = msgspec.Meta(min_length=1)
_decode_clean = msgspec.msgpack.Decoder(Annotated[list[_Entry[str]], _NOT_EMPTY]).decode
_decode_any_text = msgspec.msgpack.Decoder(Annotated[list[_Entry[Raw]], _NOT_EMPTY]).decode

# An EventTime, alone or with empty metadata.
_STAMP = re.compile(rb"(\xd7\0).{8}()|(\x92\xd7\0).{8}(\x80|\xdf\0\0\0\0)", re.DOTALL)
_TIME_WIDTH = len("2026-01-01T00:00:00.000000000Z\n")


def decode(tag: str, entries: memoryview, count: int) -> tuple[Origin, Columns] | None:
    """Decode the entries, or return None."""
    try:
        stamps, lines, messages = _entries(b"\xdd" + count.to_bytes(4), entries)
        times = times_of(stamps)
        origin = origin_of_path(tag) or _origin(tag, [line.kubernetes for line in lines])
    except (ValueError, TypeError, RecursionError):
        return None
    return origin, Columns(times, [line.stream for line in lines], messages)


def _entries(header: bytes, packed: memoryview) -> tuple[list[Raw], list[_Line[Any]], list[str]]:
    entries: list[_Entry[Any]]
    lines: list[_Line[Any]]
    try:
        entries = _decode_clean(header + packed)
        lines = [entry.line for entry in entries]
        # Docker's lines keep their newline.
        messages = [line.log.removesuffix("\n") for line in lines]
    except ValueError:  # bad UTF-8, or fluentd's `bin`
        entries = _decode_any_text(header + packed)
        lines = [entry.line for entry in entries]
        if any(was_flushed_midway(b"P", bytes(line.log)) for line in lines if line.p == "P"):
            raise ValueError("a line goes on in a later entry") from None
        messages = _texts(b"".join([header, *[line.log for line in lines]]))
    return [entry.time for entry in entries], lines, messages


def _texts(packed: bytes) -> list[str]:
    texts: list[Any] = msgpack.unpackb(packed, unicode_errors="backslashreplace")
    types = set(map(type, texts))
    if types not in ({str}, {bytes}):
        raise ValueError("not text")
    return [text.removesuffix("\n") for text in (texts if str in types else map(as_text, texts))]


def times_of(stamps: list[Raw]) -> list[bytes]:
    """Format the entries' times. Raises ValueError unless all are EventTimes."""
    seconds, fractions = _seconds_and_nanoseconds(stamps)
    template = b"".join([_time_template(second) * len([*run]) for second, run in groupby(seconds)])
    text = template % fractions
    if len(text) != _TIME_WIDTH * len(stamps):
        raise ValueError("a fraction of more than a second")
    return text.splitlines()


def _seconds_and_nanoseconds(stamps: list[Raw]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return seconds and nanoseconds. Raises ValueError unless all are encoded like the first."""
    packed, width, count = b"".join(stamps), len(stamps[0]), len(stamps)
    form = _STAMP.fullmatch(packed, 0, width)
    if not form or len(packed) != width * count:
        raise ValueError("not EventTime")
    before = len(form[1] or form[3])
    for place in (*range(before), *range(before + 8, width)):
        if packed[place::width] != packed[place : place + 1] * count:
            raise ValueError("not all alike")
    numbers = _layout(before, width, count).unpack(packed)
    return numbers[0::2], numbers[1::2]


@lru_cache(maxsize=16)
def _layout(before: int, width: int, count: int) -> struct.Struct:
    return struct.Struct(">" + f"{before}x2I{width - before - 8}x" * count)


@lru_cache(maxsize=4096)
def _time_template(second: int) -> bytes:
    if second >= FIRST_GROUP_MARKER:
        raise ValueError("not a line's time")
    return f"{second_text(second)}.%09dZ\n".encode()


def _origin(tag: str, maps: list[Raw]) -> Origin:
    if maps.count(maps[0]) != len(maps):
        raise ValueError("several pods")
    origin = origin_of_map(unpack(maps[0])) if maps[0] else origin_of_tag(tag, has_stream=True)
    if origin is None:
        raise ValueError("no pod")
    return origin
