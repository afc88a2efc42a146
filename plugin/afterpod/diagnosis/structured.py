"""The level, message and error of a JSON or logfmt log line."""

from typing import Any, NamedTuple

import msgspec

from afterpod.diagnosis.lazy_pattern import LazyPattern

_LEVEL_KEYS = ("level", "levelname", "severity", "lvl", "log.level", "loglevel", "@l", "@level")
_MESSAGE_KEYS = ("message", "msg", "event", "@m", "@message", "text")
_ERROR_KEYS = ("error", "err", "error.message", "exception.message", "error_message", "reason")
_TRACE_KEYS = (
    *("exc_info", "exception", "exc_text", "traceback", "stack_trace", "stacktrace", "stack"),
    *("error.stack_trace", "exception.stacktrace", "thrown", "exc", "@x", "error_detail"),
)
# pino and bunyan: 10 is trace, 60 is fatal.
_NUMBERED_LEVELS = {10: "trace", 20: "debug", 30: "info", 40: "warn", 50: "error", 60: "fatal"}
_QUIET_LEVELS = ("info", "INFO", "debug", "DEBUG")
# https://pkg.go.dev/cmd/test2json#hdr-Output_Format
_GO_KEYS = {"time", "action", "package", "test", "elapsed", "output", "outputtype", "importpath"}
_GO_ACTIONS = ("start", "run", "pause", "cont", "pass", "fail", "skip", "output", "build-output")
PLAIN = "plain"  # the level of a line that only carries another
_NO_ERROR = ("", "<nil>", "nil", "null", "none", "false")
_LOGFMT_PAIR = LazyPattern(r'(?:^| )([\w.@]{1,40}+)=(?:"((?>(?:[^"\\]|\\.)*))"?|(\S*+))')
_LOGFMT_LEVEL = LazyPattern(r"\b(?:level|lvl|severity)=\"?[A-Za-z]")


class StructuredLine(NamedTuple):
    level: str  # lower case; empty if the line has none
    message: str
    error: str
    trace: str


def parse_entry(text: str) -> StructuredLine | None:
    """Read a structured line, or return None for any other."""
    fields = _json_fields(text) if text.startswith("{") else _logfmt_fields(text)
    if fields is None:
        return None
    if _is_wrapper(fields):
        return StructuredLine(PLAIN, str(fields.get("output", "")).rstrip(), "", "")
    level = next((fields[key] for key in _LEVEL_KEYS if key in fields), "")
    if isinstance(level, int):
        level = _NUMBERED_LEVELS.get(level, "")
    if level in _QUIET_LEVELS:  # most lines, and their errors do not count
        return StructuredLine("info", _first_text(fields, _MESSAGE_KEYS), "", "")
    error, trace = _first_text(fields, _ERROR_KEYS), _first_text(fields, _TRACE_KEYS)
    for key in (*_ERROR_KEYS, *_TRACE_KEYS):
        nested = fields.get(key)
        if isinstance(nested, list) and nested:  # structlog lists the chain, outermost first
            nested = nested[-1]
        if isinstance(nested, dict):
            trace = trace or _first_text(nested, _TRACE_KEYS)
            kind = _first_text(nested, ("type", "exc_type", "name", "class", "kind"))
            said = _first_text(nested, ("message", "msg", "value", "exc_value", "detail"))
            error = error or ": ".join(filter(None, (kind, said)))
    if "\n" not in trace:
        error, trace = error or trace, ""
    elif "\n" in error:
        error = ""
    if "\n" in error:
        error, trace = "", error
    return StructuredLine(str(level).lower(), _first_text(fields, _MESSAGE_KEYS), error, trace)


def _is_wrapper(fields: dict[str, Any]) -> bool:
    """Whether it is an event of `go test -json`, or the marker that ends a script of GitLab's."""
    if fields.keys() <= {"script", "command_exit_code"}:
        return True
    return fields.get("action") in _GO_ACTIONS and fields.keys() <= _GO_KEYS


def _first_text(fields: dict[str, Any], keys: tuple[str, ...]) -> str:
    for key in keys:
        if isinstance(value := fields.get(key), str) and value.strip().lower() not in _NO_ERROR:
            return value.strip()
    return ""


def _json_fields(text: str) -> dict[str, Any] | None:
    try:
        fields: dict[str, Any] = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    if isinstance(record := fields.get("record"), dict):  # loguru
        level = record.get("level")
        return {**record, "level": level.get("name", "") if isinstance(level, dict) else ""}
    return {key.lower(): value for key, value in fields.items()}


def _logfmt_fields(text: str) -> dict[str, Any] | None:
    head = text[:120]
    if "=" not in head or head[0].isspace() or not _LOGFMT_LEVEL.search(head):
        return None
    fields = {
        key: quoted.replace('\\"', '"').replace("\\n", "\n").replace("\\t", "\t") or bare
        for key, quoted, bare in _LOGFMT_PAIR.findall(text)
    }
    return fields if any(key in fields for key in (*_MESSAGE_KEYS, *_ERROR_KEYS)) else None
