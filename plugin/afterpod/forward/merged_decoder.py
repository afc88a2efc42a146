"""The fast path for records to which Fluent Bit's `Merge_Log` has added a JSON line's keys.

Such a record is the runtime's `time`, `stream`, `_p` and `log`, then the container's keys, and then
the `kubernetes` map. Any other shape is left to `tolerant_decoder`, as in `fast_decoder`.
"""

import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, repeat
from operator import getitem, itemgetter
from typing import Annotated, Any

import msgpack
import msgspec
from msgspec import Raw

from afterpod.forward.container_names import origin_of_path
from afterpod.forward.fast_decoder import times_of
from afterpod.loglines import Columns, Origin

# msgspec has no recursive unions, so a deeper record takes the slow path.
_MAX_DEPTH = 6
# Enough for the longest map header, the key `time`, and the header of its value.
_START_BYTES = 12
# These change how `tolerant_decoder` reads a record.
_MEANINGFUL_KEYS = frozenset(["logtag", "kubernetes", "CONTAINER_NAME"])
_MAP_KEY = msgpack.packb("kubernetes")
_TIME_KEY = msgpack.packb("time")


def _json_type(depth: int) -> Any:
    finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
    scalar: Any = str | int | bool | None
    if not depth:
        return scalar | finite
    inner = _json_type(depth - 1)
    return scalar | finite | list[inner] | dict[str, inner]  # type: ignore[valid-type]


class _Entry(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    time: Raw
    record: Raw


class _WithMap(msgspec.Struct, gc=False):
    kubernetes: Raw = Raw()


_VALUE: Any = _json_type(_MAX_DEPTH)
_decode_entries = msgspec.msgpack.Decoder(list[_Entry]).decode
_decode_map = msgspec.msgpack.Decoder(_WithMap).decode
_decode_records = msgspec.msgpack.Decoder(list[dict[str, _VALUE]]).decode
_to_json = msgspec.json.Encoder().encode


def decode(tag: str, entries: memoryview, count: int) -> tuple[Origin, Columns] | None:
    """Decode the entries, or return None."""
    if not (origin := origin_of_path(tag)):
        return None
    try:
        decoded = _decode_entries(b"\xdd" + count.to_bytes(4) + entries)
        records = _records([bytes(entry.record) for entry in decoded])
        return origin, _columns(times_of([entry.time for entry in decoded]), records)
    except (ValueError, TypeError, LookupError, RecursionError):
        return None


def _records(packed: list[bytes]) -> list[dict[str, Any]]:
    """Decode each record without the runtime's `time`, which a container's may repeat, or map."""
    kubernetes = _decode_map(packed[0]).kubernetes
    ending = _MAP_KEY + bytes(kubernetes) if kubernetes else b""
    if ending and not all(map(bytes.endswith, packed, repeat(ending))):
        raise ValueError("the maps differ")
    starts = map(itemgetter(slice(_START_BYTES)), packed)
    headers, rests, keys = zip(*map(_after_time, starts, repeat(len(ending))), strict=True)
    pieces: Iterable[Any] = chain.from_iterable(
        zip(headers, map(getitem, packed, rests), strict=True)
    )
    records = _decode_records(b"".join([b"\xdd", len(packed).to_bytes(4), *pieces]))
    if tuple(map(len, records)) != keys:
        raise ValueError("a key is repeated")
    return records


@lru_cache(maxsize=1024)
def _after_time(start: bytes, map_bytes: int) -> tuple[bytes, slice, int]:
    """Return a map header for the keys that follow `time`, their place, and their number."""
    at = {0xDE: 3, 0xDF: 5}.get(start[0], 1)
    keys = (int.from_bytes(start[1:at]) if at > 1 else start[0] - 0x80) - 1 - bool(map_bytes)
    if not (0 < keys < 1 << 16 and start.startswith(_TIME_KEY, at)) or (
        at == 1 and start[0] > 0x8F
    ):
        raise ValueError("not a map that starts with the time")
    at += len(_TIME_KEY)
    if start[at] == 0xD9:  # str 8
        at += 2 + start[at + 1]
    elif 0xA0 <= start[at] <= 0xBF:  # fixstr
        at += 1 + start[at] - 0xA0
    else:
        raise ValueError("the time is not text")
    return b"\xde" + keys.to_bytes(2), slice(at, -map_bytes or None), keys


def _columns(times: list[bytes], records: list[dict[str, Any]]) -> Columns:
    streams = [record.pop("stream") for record in records]
    marks = {record.pop("_p") for record in records}
    is_usual = set(streams) <= {"stdout", "stderr"} and marks <= {"F", "P"}
    if not is_usual or not _MEANINGFUL_KEYS.isdisjoint(chain.from_iterable(records)):
        raise ValueError("not a runtime's line")
    messages = [
        str.removesuffix(record.pop("log"), "\n") if "log" in record else _take_json(record)
        for record in records
    ]
    return Columns(times, streams, messages, [record or None for record in records])


def _take_json(record: dict[str, Any]) -> str:
    """Empty the record into a JSON line. With `Keep_Log Off`, only the keys are left of it."""
    text = _to_json(record).decode()
    record.clear()
    return text
