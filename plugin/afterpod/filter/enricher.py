"""Adds the `afterpod` map to an encoded record, and leaves the rest of its bytes alone."""

from collections.abc import Callable, Container
from functools import lru_cache
from typing import Any

import msgpack
import msgspec
from msgspec import Raw
from prometheus_client import Counter

from afterpod.filter.pod_metadata import PodMetadata
from afterpod.forward import tolerant_decoder
from afterpod.forward.container_names import origin_of_path, unplaced
from afterpod.forward.framing import each_entry
from afterpod.forward.record_encoder import TAG_KEY
from afterpod.forward.tolerant_decoder import Pairs
from afterpod.loglines import Origin, as_text
from afterpod.runtime import times

FILTERED = Counter("afterpod_filtered_records", "Records that passed the filter", ["outcome"])

KEY = "afterpod"
TIME_KEY = "fluent_time"

_ORIGIN_KEYS = (
    *(TAG_KEY, "tag", "path", "tailed_path", "filepath", "file", "kubernetes"),
    *("stream", "docker", "container_name", "CONTAINER_NAME"),
)
# The limit on the total size of a record's origin fields. Larger ones are not cached.
_MAX_CACHED_BYTES = 16 << 10
_UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)
_MAP_HEADER = {0xDE: 3, 0xDF: 5} | dict.fromkeys(range(0x80, 0x90), 1)
_PACKED_KEY: bytes = msgpack.packb(KEY)
_json_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_packed_fields = msgspec.msgpack.Decoder(dict[Any, Raw]).decode

Fields = dict[str, Raw]


def _from_json(value: bytes | Raw) -> Any:
    """Decode JSON into the types that `tolerant_decoder.unpack` returns."""
    return tolerant_decoder.unpack(msgspec.msgpack.encode(msgspec.json.decode(value)))


@lru_cache(maxsize=2048)
def _origin(origin_fields: tuple[tuple[str, bytes], ...], unpack: Callable[[bytes], Any]) -> Origin:
    found = {key: unpack(value) for key, value in origin_fields}
    tag = found.pop(TAG_KEY, b"")
    # fluentd overwrites TAG_KEY. A plain `tag` may be the container's, so it counts as a path does.
    # https://github.com/fluent/fluentd/blob/v1.16.11/lib/fluent/plugin_helper/inject.rb#L36
    pairs = Pairs(
        (b"path" if key == "tag" else key.encode(), value) for key, value in found.items()
    )
    tag = as_text(tag) if isinstance(tag, bytes) else ""
    if not (origin_of_path(tag) or tolerant_decoder.origin_of_map(found.get("kubernetes"))):
        paths = (origin_of_path(as_text(path)) for _, path in pairs if isinstance(path, bytes))
        if len({(path.namespace, path.pod) for path in paths if path}) > 1:
            return unplaced(tag)  # the container printed one of them, and nothing says which
    return tolerant_decoder.SentRecord(tag, pairs).origin


def _free_key(keys: Container[Any]) -> str:
    """Return a free name for an existing `afterpod` key, which a container could have forged."""
    name = f"_{KEY}"
    while name in keys or name.encode() in keys:
        name = f"_{name}"
    return name


def _fields_of_map(record: bytes) -> Fields:
    """Split a msgpack map into its fields. fluentd sends some keys as `bin`."""
    return {as_text(k) if type(k) is bytes else k: v for k, v in _packed_fields(record).items()}


def _with_metadata(record: bytes, metadata: bytes) -> bytes:
    header = _MAP_HEADER[record[0]]
    count = 1 + (int.from_bytes(record[1:header]) if header > 1 else record[0] & 0x0F)
    body = record[header:]
    if _PACKED_KEY[1:] in body:
        parts = list(map(bytes, each_entry(memoryview(body))))
        keys = list(map(tolerant_decoder.unpack, parts[0::2]))
        free_key = msgpack.packb(_free_key(keys))
        for at, key in enumerate(keys):
            if key == _PACKED_KEY[1:]:
                parts[2 * at] = free_key
        body = b"".join(parts)
    new_header = (0x80 + count).to_bytes() if count < 16 else b"\xdf" + count.to_bytes(4)
    return b"".join([new_header, body, _PACKED_KEY, metadata])


class Enricher:
    """Enriches records. One that is unreadable, or whose pod is unknown, is returned unchanged."""

    def __init__(self, metadata: PodMetadata) -> None:
        self._metadata = metadata
        self._counts = {"enriched": 0, "unchanged": 0}

    def report(self) -> None:
        """Add the counts to the metric. Call it once per batch, since a metric takes a lock."""
        for outcome, count in self._counts.items():
            FILTERED.labels(outcome).inc(count)
            self._counts[outcome] = 0

    def json_line(self, line: bytes) -> bytes:
        try:
            fields = _json_fields(line)
            metadata = self._metadata_for(fields, _from_json, None)
        except _UNREADABLE:
            metadata = None
        self._counts["enriched" if metadata else "unchanged"] += 1
        if not metadata:
            return line
        end = line.rindex(b"}")
        start = line[:end]
        if KEY in fields:
            free_key = _free_key(fields)
            moved = {free_key if key == KEY else key: value for key, value in fields.items()}
            start = msgspec.json.encode(moved)[:-1]
        return b'%b,"%b":%b%b' % (start, KEY.encode(), metadata, line[end:])

    def packed_map(self, record: bytes, metadata: bytes | None = None, stamp: bytes = b"") -> bytes:
        """Enrich a msgpack map. Given `metadata` for its tag, it need not name its pod."""
        try:
            if record[0] in _MAP_HEADER:
                if metadata is None:
                    metadata = self._metadata_for(
                        _fields_of_map(record), tolerant_decoder.unpack, stamp
                    )
                if metadata:
                    record = _with_metadata(record, metadata)
                    self._counts["enriched"] += 1
                    return record
        except _UNREADABLE:
            pass
        self._counts["unchanged"] += 1
        return record

    def metadata_for_tag(self, tag: str, stamp: bytes) -> bytes | None:
        """Return the tag's encoded map: None if it names no pod, and b"" if the pod is unknown."""
        if not (origin := origin_of_path(tag)):
            return None
        return self._metadata.about(origin, lambda: _time_of_stamp(stamp)) or b""

    def _metadata_for(
        self, fields: Fields, unpack: Callable[[Any], Any], stamp: bytes | None
    ) -> bytes | None:
        if stamp:  # it came with a real tag, so this key can only be the container's
            fields.pop(TAG_KEY, None)
        origin_fields = tuple((key, bytes(fields[key])) for key in _ORIGIN_KEYS if key in fields)
        is_small = sum(len(value) for _, value in origin_fields) <= _MAX_CACHED_BYTES
        origin = (_origin if is_small else _origin.__wrapped__)(origin_fields, unpack)
        return self._metadata.about(
            origin, lambda: _time_of_stamp(stamp) if stamp else _time_in(fields, unpack)
        )


def _time_of_stamp(stamp: bytes) -> str | None:
    try:
        return times.to_text(tolerant_decoder.entry_time(tolerant_decoder.unpack(stamp)) or 0)
    except _UNREADABLE:
        return None


def _time_in(fields: Fields, unpack: Callable[[Any], Any]) -> str | None:
    """Return the record's time, or the current time if it has none."""
    if not (raw := fields.get(TIME_KEY) or fields.get("time")):
        return times.now()
    try:
        if isinstance(time := unpack(raw), bytes):
            return times.normalized(as_text(time))
        return times.to_text(tolerant_decoder.entry_time(time) or 0)
    except _UNREADABLE:
        return None
