"""The slow path: turns any entry into a line, so that a bad entry never fails its chunk."""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgpack
import msgspec

from afterpod.forward.framing import each_entry
from afterpod.loglines import Line, Origin, as_text, origin_of_path, unplaced
from afterpod.records import is_namespace
from afterpod.runtime import times

# Fluent Bit puts entries with these seconds, and the next, around a group. They are not records.
# https://github.com/fluent/fluent-bit/blob/v5.1.1/include/fluent-bit/flb_log_event.h#L48
FIRST_GROUP_MARKER = 0xFFFFFFFE
# jq 1.6 reads 256 levels. A deeper record is kept under _other, as text.
MAX_FIELD_DEPTH = 100

_PATH_KEYS = ("path", "tailed_path", "filepath", "file")
_NAME = re.compile(r"[0-9A-Za-z][0-9A-Za-z.-]{0,252}")
# Maps of pod metadata, whose annotations can hold secrets.
_POD_METADATA = re.compile(rb"kubernetes|annotations")


class Pairs(list[tuple[Any, Any]]):
    """A map in its original order. Merge_Log repeats keys, and only order shows who added each."""


def unpack(data: bytes | memoryview | msgspec.Raw) -> Any:
    return msgpack.unpackb(data, raw=True, strict_map_key=False, object_pairs_hook=Pairs)


def plain(value: Any, depth: int = 0) -> Any:
    """Convert an unpacked value to JSON types. Raises ValueError past MAX_FIELD_DEPTH."""
    if depth > MAX_FIELD_DEPTH:
        raise ValueError(f"nested deeper than the limit of {MAX_FIELD_DEPTH}")
    if isinstance(value, bytes):
        return as_text(value)
    if isinstance(value, Pairs):
        return {_key(key, depth): plain(item, depth + 1) for key, item in value}
    if isinstance(value, list):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, int | float) else repr(value)


def _key(key: Any, depth: int = 0) -> str:
    return as_text(key) if isinstance(key, bytes) else str(plain(key, depth + 1))


def origin_of_map(kubernetes: Any) -> Origin | None:
    """Read the pod from Fluent's `kubernetes` map.

    This is the last resort, since Fluent caches the map by pod name, and names are reused.
    https://github.com/fluent/fluent-bit/blob/v5.1.1/plugins/filter_kubernetes/kube_meta.c#L1904
    """
    known = {
        key: text
        for key, value in (kubernetes if isinstance(kubernetes, Pairs) else ())
        if isinstance(key, bytes) and isinstance(value, bytes)
        if _NAME.fullmatch(text := as_text(value))
    }
    if not is_namespace(known.get(b"namespace_name", "")) or b"pod_name" not in known:
        return None
    return Origin(
        known[b"namespace_name"],
        known[b"pod_name"],
        uid=known.get(b"pod_id"),
        node=known.get(b"host"),
        container=known.get(b"container_name"),
        container_id=known.get(b"docker_id"),
    )


def entry_time(stamp: Any) -> int | None:
    """Return nanoseconds, or None for a group marker. Raises ValueError."""
    if isinstance(stamp, msgpack.ExtType) and stamp.code == 0 and len(stamp.data) == 8:
        seconds, fraction = int.from_bytes(stamp.data[:4]), int.from_bytes(stamp.data[4:])
    elif isinstance(stamp, int | float) and -2 <= stamp < 1 << 32:
        seconds, fraction = math.floor(stamp), round(stamp % 1 * 1e6) * 1000
    else:
        raise ValueError("its time is neither seconds nor an EventTime")
    return seconds * times.SECOND + fraction if 0 <= seconds < FIRST_GROUP_MARKER else None


def open_entry(entry: memoryview) -> tuple[int | None, Any, Pairs]:
    """Return an entry's time, metadata and record. Raises ValueError."""
    match unpack(entry):
        case Pairs():
            pass
        case [[stamp, metadata], Pairs() as record] if isinstance(metadata, Pairs):
            return entry_time(stamp), metadata, record
        case [stamp, Pairs() as record]:
            return entry_time(stamp), None, record
    raise ValueError("it is not a time and a map")


class SentRecord:
    """Separates the keys that carry a line from those that the sender or the container added."""

    def __init__(self, tag: str, pairs: Pairs) -> None:
        self.added = [(_key(key), value) for key, value in pairs]
        self.origin = self._find_origin(tag)
        is_container_line = any(key == "stream" for key, _ in self.added)
        self.stream = self._take("stream")
        self.log_tag = self._take("logtag")
        if is_container_line:
            self._take("time")
            self._take("_p")  # says P on joined lines too
        self.text = self._take("log")
        if self.text is None and (self.log_tag or not self.origin.pod):
            self.text = self._take("message")

    def _take(self, name: str) -> bytes | None:
        """Remove and return the first such key: a container's keys come after the runtime's."""
        for at, (key, value) in enumerate(self.added):
            if key == name and isinstance(value, bytes):
                del self.added[at]
                return value
        return None

    def _find_origin(self, tag: str) -> Origin:
        # Fluent's filter appends its map after all that the container printed.
        # https://github.com/fluent/fluent-bit/blob/v5.1.1/plugins/filter_kubernetes/kubernetes.c#L587
        maps = [at for at, (key, _) in enumerate(self.added) if key == "kubernetes"]
        kubernetes = self.added.pop(maps[-1])[1] if maps else None
        if from_tag := origin_of_path(tag):
            return from_tag
        from_map = origin_of_map(kubernetes)
        for key, value in self.added:
            if key in _PATH_KEYS and isinstance(value, bytes):
                found = origin_of_path(as_text(value))
                # A merged key could name any pod, so the map has to agree.
                if found and (not from_map or _same_container(found, from_map)):
                    return found
        return from_map or unplaced(tag)

    def line(self, time: int, metadata: Any) -> Line:
        fields = {key: plain(value) for key, value in self.added}
        if self.text is None:
            message, fields = msgspec.json.encode(fields).decode(), {}
        else:
            message = as_text(self.text).removesuffix("\n")
        stream = as_text(self.stream) if self.stream else None
        is_partial = self.log_tag == b"P"
        return Line(times.to_text(time), message, stream, is_partial, fields, plain(metadata))


def _same_container(one: Origin, other: Origin) -> bool:
    return (one.namespace, one.pod, one.container) == (other.namespace, other.pod, other.container)


def decode(tag: str, entries: memoryview, now: int) -> Iterator[tuple[Origin, list[Line]]]:
    """Yield each origin's lines in order. Entries with no readable time get the time `now`."""
    found: dict[Origin, list[Line]] = {}
    # Partial lines are joined as bytes, since the runtime can split a character.
    unfinished: dict[tuple[Origin, bytes | None], tuple[int, list[bytes]]] = {}
    for entry in each_entry(entries):
        try:
            time, metadata, pairs = open_entry(entry)
            if time is None:
                continue
            record = SentRecord(tag, pairs)
            line = record.line(time, metadata)
        except (ValueError, TypeError, RecursionError) as error:
            found.setdefault(unplaced(tag), []).append(_unreadable(entry, error, now))
            continue
        lines = found.setdefault(record.origin, [])
        stream = record.origin, record.stream
        if not (record.log_tag and record.text is not None) or not (
            line.partial or stream in unfinished
        ):
            lines.append(line)
            continue
        if stream not in unfinished:
            unfinished[stream] = len(lines), []
            lines.append(line)
        at, parts = unfinished[stream]
        parts.append(record.text)
        if not line.partial:
            lines[at] = lines[at]._replace(message=as_text(b"".join(parts)), partial=False)
            del unfinished[stream]
    for (origin, _), (at, parts) in unfinished.items():
        found[origin][at] = found[origin][at]._replace(message=as_text(b"".join(parts)))
    return iter(found.items())


def _unreadable(entry: memoryview, error: Exception, now: int) -> Line:
    kept = _POD_METADATA.split(bytes(entry), maxsplit=1)[0]
    fields: dict[str, Any] = {"unreadable": str(error) or type(error).__name__}
    if len(kept) < len(entry):
        fields["metadata_bytes_left_out"] = len(entry) - len(kept)
    return Line(times.to_text(now), as_text(kept), fields=fields)
