"""Decodes and validates the records that another afterpod sent as Forward entries."""

import re
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from afterpod.forward import tolerant_decoder
from afterpod.forward.framing import each_entry
from afterpod.forward.record_encoder import check_times
from afterpod.loglines import MAX_LINE_CHARACTERS
from afterpod.records import KINDS, Log, Part, folder_of
from afterpod.runtime import times

_ORIGINS = re.compile(r"(?>(?:[0-9a-f]{1,32}:[0-9a-f]{1,32}:[0-9]{1,15}:[0-9]{1,15}\n)*)")
# Fluent puts these on a container's line, beside any keys that the container printed.
_CONTAINER_LINE_KEYS = frozenset(["log", "stream", "logtag", "_p", "kubernetes"])

# Each kind with two more fields. `via` lists the writers that had the record before, and is
# archived with it so that it can never loop back to one of them. `origin` is not archived.
_ADDED = [("via", tuple[str, ...], ()), ("origin", str, "")]
# A line's fields go in the order that `loglines` writes them, with the text after the names.
_LOG_FIELDS = sorted(
    msgspec.structs.fields(Log), key=lambda field: field.name in ("message", "fields", "metadata")
)
_SentLog: Any = msgspec.defstruct(
    "SentLog",
    [(field.name, field.type, field.default) for field in _LOG_FIELDS] + _ADDED,
    bases=(Part,),
    kw_only=True,
    forbid_unknown_fields=True,
)
_SENT: dict[str, Any] = {
    name: msgspec.defstruct(f"Sent{kind.type.__name__}", _ADDED, bases=(kind.type,), kw_only=True)
    for name, kind in KINDS.items()
} | {"log": _SentLog}
_LOG_KEYS = frozenset(_SentLog.__struct_encode_fields__)
_LOG_ENTRIES: Any = list[tuple[msgspec.Raw, _SentLog]]
_decode_logs = msgspec.msgpack.Decoder(Annotated[_LOG_ENTRIES, msgspec.Meta(min_length=1)]).decode


def decode(kind: str, folder: str, entries: memoryview, count: int) -> tuple[list[Any], bytes]:
    """Return the valid records, each with `via` and `origin`, and the entries that are not.

    A valid record matches `kind` and `folder`, which come from the tag.
    """
    if kind == "log" and (lines := _plain_lines(folder, entries, count)):
        return lines, b""
    records, invalid = [], []
    for entry in each_entry(entries):
        try:
            time, _, pairs = tolerant_decoder.open_entry(entry)
            if time is not None:
                records.append(_record(kind, folder, time, tolerant_decoder.plain(pairs)))
        except (ValueError, TypeError, KeyError, RecursionError):
            invalid.append(entry)
    return records, b"".join(invalid)


def _plain_lines(folder: str, entries: memoryview, count: int) -> list[Any] | None:
    """The fast path, with no Python code per line. Returns None if the slow path is needed."""
    try:
        lines = [line for _, line in _decode_logs(b"\xdd" + count.to_bytes(4) + entries)]
        _validate("log", folder, lines)
    except (ValueError, RecursionError):
        return None
    has_maps = any(map(attrgetter("fields"), lines)) or any(map(attrgetter("metadata"), lines))
    return None if has_maps else lines


def _record(kind: str, folder: str, time: int, fields: dict[str, Any]) -> Any:
    fields.setdefault("time", times.to_text(time))  # Fluent's parsers take it out
    if kind != "log":
        if not _CONTAINER_LINE_KEYS.isdisjoint(fields):
            raise ValueError("it is a container's line")
    elif added := {key: fields.pop(key) for key in list(fields) if key not in _LOG_KEYS}:
        added.pop("kubernetes", None)  # its annotations can hold secrets
        fields["fields"] = (added | fields.get("fields", {})) or None
    for part in (fields, *(fields.get("containers") or ())):
        for key in {"time", *KINDS[kind].time_fields}.intersection(part):
            part[key] = times.normalized(part[key])
    record = msgspec.convert(fields, _SENT[kind])
    _validate(kind, folder, [record])
    return record


def _validate(kind: str, folder: str, records: list[Any]) -> None:
    check_times(list(map(attrgetter("time"), records)))
    origins = "\n".join([*map(attrgetter("origin"), records), ""])
    if (
        set(map(attrgetter("kind"), records)) != {kind}
        or set(map(folder_of, set(map(attrgetter("namespace"), records)))) != {folder}
        or origins.count("\n") != len(records)
        or not _ORIGINS.fullmatch(origins)
        or (
            kind == "log"
            and max(map(len, map(attrgetter("message"), records))) > MAX_LINE_CHARACTERS
        )
    ):
        raise ValueError("it does not agree with its tag, or has no origin")
