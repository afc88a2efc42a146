"""The slow path: turns any entry into a line, so that a bad entry never fails its chunk."""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgpack
import msgspec
from msgspec.structs import replace

from afterpod.forward.container_names import (
    origin_of_docker_name,
    origin_of_path,
    origin_of_tag,
    unplaced,
)
from afterpod.forward.framing import each_entry
from afterpod.loglines import SPLIT_CHARACTER, Line, Origin, as_text, unfinished_character
from afterpod.records import is_namespace
from afterpod.runtime import times

# Fluent Bit puts entries with these seconds, and the next, around a group. They are not records.
# https://github.com/fluent/fluent-bit/blob/v5.1.1/include/fluent-bit/flb_log_event.h#L48
FIRST_GROUP_MARKER = 0xFFFFFFFE
# jq 1.6 reads 256 levels. A deeper record is kept under _other, as text.
MAX_FIELD_DEPTH = 100

_PATH_KEYS = ("path", "tailed_path", "filepath", "file")
# From Docker's fluentd log driver, and from its journald driver.
_DOCKER_NAME_KEYS = ("container_name", "CONTAINER_NAME")
_JOURNAL_STREAMS = {b"6": b"stdout", b"3": b"stderr"}  # by syslog priority
# Keys that OpenShift's collector adds, in its ViaQ data model.
_VIAQ_KEYS = frozenset(["pipeline_metadata", "viaq_msg_id", "log_type", "openshift"])
_CONTAINER_ID = re.compile(rb"(?:[a-z-]+://)?([0-9a-f]{64})")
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


def _text_in(pairs: Any, key: bytes) -> bytes | None:
    values = (value for name, value in pairs if name == key) if isinstance(pairs, Pairs) else ()
    return next((value for value in values if isinstance(value, bytes)), None)


def _container_id(pairs: Any) -> str | None:
    """Read `container_id` from a map, without a prefix such as `cri-o://`."""
    match = _CONTAINER_ID.fullmatch(_text_in(pairs, b"container_id") or b"")
    return match[1].decode() if match else None


def origin_of_map(kubernetes: Any) -> Origin | None:
    """Read the pod from Fluent's `kubernetes` map.

    A log file's path outranks it, since Fluent caches the map by pod name, and names are reused.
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
        container_id=known.get(b"docker_id") or _container_id(kubernetes),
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
        # Fluent's filter appends its map after all that the container printed.
        # https://github.com/fluent/fluent-bit/blob/v5.1.1/plugins/filter_kubernetes/kubernetes.c#L587
        maps = [at for at, (key, _) in enumerate(self.added) if key == "kubernetes"]
        kubernetes = self.added.pop(maps[-1])[1] if maps else None
        self._first = dict(reversed(self.added))
        self.origin = self._find_origin(tag, kubernetes)
        # OpenShift's collector puts the stream in the map.
        self.stream = self._take("stream") or _text_in(kubernetes, b"container_iostream")
        self.text: bytes | None = None
        self.is_partial = False
        if "stream" not in self._first and "source" in self._first and self._is_from_docker():
            self._read_docker_driver()
        elif "MESSAGE" in self._first and "log" not in self._first and self._is_from_docker():
            self._read_docker_journal()
        else:
            self._read_log_file()

    def _is_from_docker(self) -> bool:
        keys = self._first.keys()
        return {"container_id", "container_name", "log"} <= keys or "CONTAINER_NAME" in keys

    def _read_docker_driver(self) -> None:
        # https://github.com/moby/moby/blob/00396ccf33d33a54e99519376c1519a569d18d39/daemon/logger/fluentd/fluentd.go
        self.text, self.stream = self._take("log"), self._take("source")
        if self._take("partial_message") == b"true":
            self.is_partial = self._take("partial_last") != b"true"
            self._take("partial_id")
            self._take("partial_ordinal")

    def _read_docker_journal(self) -> None:
        self.text = self._take("MESSAGE")
        self.stream = _JOURNAL_STREAMS.get(self._take("PRIORITY") or b"")
        self.is_partial = self._take("CONTAINER_PARTIAL_MESSAGE") == b"true"

    def _read_log_file(self) -> None:
        log_tag, first_mark = self._take("logtag"), None
        if "stream" in self._first:
            self._take("time")
            first_mark = self._take("_p")
        self.text = self._take("log")
        if self.text is None and (log_tag or not self.origin.pod or not self._may_be_merged()):
            self.text = self._take("message")
        self.is_partial = log_tag == b"P" or was_flushed_midway(first_mark, self.text or b"")

    def _may_be_merged(self) -> bool:
        """Whether `message` may be just one key of a JSON line that Merge_Log has taken apart."""
        if "stream" not in self._first or self._is_viaq():
            return False
        return "_p" in self._first or any(key not in ("message", "docker") for key, _ in self.added)

    def _is_viaq(self) -> bool:
        is_marked = "@timestamp" in self._first and not _VIAQ_KEYS.isdisjoint(self._first)
        return is_marked and "_p" not in self._first

    def _take(self, name: str) -> bytes | None:
        """Remove and return the first such key: a container's keys come after the runtime's."""
        for at, (key, value) in enumerate(self.added):
            if key == name and isinstance(value, bytes):
                del self.added[at]
                return value
        return None

    def _find_origin(self, tag: str, kubernetes: Any) -> Origin:
        if from_tag := origin_of_path(tag):
            return from_tag
        from_map = origin_of_map(kubernetes)
        for key, value in self.added:
            if key in _PATH_KEYS and isinstance(value, bytes):
                found = origin_of_path(as_text(value))
                # A merged key could name any pod, so the map has to agree.
                if found and (not from_map or _same_container(found, from_map)):
                    return found
        if from_map:
            # fluentd's kubernetes_metadata filter has the id in a map of its own.
            container_id = from_map.container_id or _container_id(self._first.get("docker"))
            return replace(from_map, container_id=container_id)
        return origin_of_tag(tag, "stream" in self._first) or self._docker_origin() or unplaced(tag)

    def _docker_origin(self) -> Origin | None:
        names = (self._first.get(key) for key in _DOCKER_NAME_KEYS)
        found = (origin_of_docker_name(as_text(name)) for name in names if isinstance(name, bytes))
        return next(filter(None, found), None)

    def line(self, time: int, metadata: Any) -> Line:
        fields = {key: plain(value) for key, value in self.added}
        if self.text is not None:
            message = as_text(self.text).removesuffix("\n")
        elif "structured" in fields and self._is_viaq():  # a JSON line, which the collector parsed
            message = msgspec.json.encode(fields.pop("structured")).decode()
        else:
            message, fields = msgspec.json.encode(fields).decode(), {}
        stream = as_text(self.stream) if self.stream else None
        return Line(times.to_text(time), message, stream, self.is_partial, fields, plain(metadata))


def was_flushed_midway(first_mark: bytes | None, text: bytes) -> bool:
    """Whether Fluent Bit's `cri` multiline parser stopped waiting for the rest of this line.

    Its `_p` says P on the lines that it joined too, so only a split character shows that.
    """
    return first_mark == b"P" and bool(unfinished_character(text))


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
        if record.text is None or not (line.partial or stream in unfinished):
            lines.append(line)
            continue
        if stream not in unfinished:
            unfinished[stream] = len(lines), []
            lines.append(line)
        at, parts = unfinished[stream]
        parts.append(record.text)
        if not line.partial:
            text = as_text(b"".join(parts)).removesuffix("\n")
            lines[at] = lines[at]._replace(message=text, partial=False)
            del unfinished[stream]
    # Last first, since a line can become two.
    for (origin, _), (at, parts) in reversed(unfinished.items()):
        found[origin][at : at + 1] = _unfinished_line(found[origin][at], b"".join(parts))
    return iter(found.items())


def _unfinished_line(first: Line, data: bytes) -> list[Line]:
    """The records for a line whose rest is in a later chunk.

    The bytes of a split character get a marked record, and readers put the character together.
    So they are in the archive before the chunk is acknowledged, and nothing waits in memory.
    """
    if not (split := unfinished_character(data)):
        return [first._replace(message=as_text(data))]
    return [
        first._replace(message=as_text(data.removesuffix(split))),
        Line(first.time, as_text(split), first.stream, True, {SPLIT_CHARACTER: True}),
    ]


def _unreadable(entry: memoryview, error: Exception, now: int) -> Line:
    kept = _POD_METADATA.split(bytes(entry), maxsplit=1)[0]
    fields: dict[str, Any] = {"unreadable": str(error) or type(error).__name__}
    if len(kept) < len(entry):
        fields["metadata_bytes_left_out"] = len(entry) - len(kept)
    return Line(times.to_text(now), as_text(kept), fields=fields)
