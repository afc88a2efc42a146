"""Encodes `log` records as bytes: the pod's fields once, and the lines a column at a time.

`encode_columns` is the fast path, with no Python step per line. `encode_each` takes everything
else. A property test keeps the two in agreement.
"""

import codecs
import operator
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
from isal import isal_zlib

from afterpod.runtime.credentials import REDACTED

# Longer lines are split and marked `partial`, so that readers need bounded memory for a record.
MAX_LINE_CHARACTERS = 1 << 20
# Enough of a container id to be unique, and no more than a truncated link name keeps.
ID_PREFIX = 12
CHECKSUM_MODULUS = 1 << 32
# The key in `fields` that marks a partial record whose `\xNN` bytes are the start of a character.
SPLIT_CHARACTER = "split_character"

TIME_PLACE = slice(len('{"time":"'), len('{"time":"2026-01-01T00:00:00.000000000Z'))
_encode = msgspec.json.Encoder()


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The container run that lines came from, as far as known."""

    namespace: str
    pod: str | None = None
    uid: str | None = None
    node: str | None = None
    workload: str | None = None
    cluster: str | None = None
    container: str | None = None
    restart: int | None = None
    container_id: str | None = None
    tag: str | None = None


class Line(NamedTuple):
    time: str
    message: str
    stream: str | None = None
    partial: bool = False
    fields: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None


class Columns(msgspec.Struct, gc=False):
    """Complete lines with no metadata. Times are ASCII as `times.to_text` writes it."""

    times: list[bytes]
    streams: Sequence[str | None]  # stdout or stderr, if known
    messages: list[str]
    fields: list[dict[str, Any] | None] | None = None

    def each(self) -> list[Line]:
        times, fields = map(bytes.decode, self.times), self.fields or repeat(None)
        return list(map(Line, times, self.messages, self.streams, repeat(False), fields))


class _Record(msgspec.Struct, omit_defaults=True, gc=False):
    time: str
    kind: msgspec.Raw  # its value, and then the origin's fields and the stream, already encoded
    message: str
    fields: dict[str, Any] | None = None


class Encoded(msgspec.Struct, gc=False):
    """JSON lines of one origin, with their count and their earliest and latest time."""

    origin: Origin
    data: bytes
    records: int
    first: str
    last: str
    checksum: int
    has_distinct_times: bool


def checksum_of(times: Iterable[bytes]) -> int:
    """Sum the CRC-32 of each record's time. Order, batching and --redact do not change that."""
    return sum(map(isal_zlib.crc32, times)) % CHECKSUM_MODULUS


def as_text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


def unfinished_character(data: bytes) -> bytes:
    """The last bytes of `data`, if they begin a UTF-8 character and do not finish it."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-3:])
    return decoder.getstate()[0]


class Redactor:
    def __init__(self, patterns: Iterable[re.Pattern[str]] = ()) -> None:
        self._patterns = tuple(patterns)

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def text(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub(REDACTED, text)
        return text

    def texts(self, texts: list[str]) -> list[str]:
        for pattern in self._patterns:
            texts = list(map(pattern.sub, repeat(REDACTED), texts))
        return texts

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


NO_REDACTION = Redactor()


def shared_fields(origin: Origin) -> bytes:
    """What every record of this origin has between its time and its own fields."""
    return b'","kind":"log",' + _encode.encode(origin)[1:-1]


@lru_cache(maxsize=8192)
def _kind_and_more(origin: Origin, stream: str | None) -> msgspec.Raw:
    ending = b',"stream":"%b"' % stream.encode() if stream else b""
    return msgspec.Raw(b'"log",%b%b' % (_encode.encode(origin)[1:-1], ending))


def encode(origin: Origin, lines: Columns | Sequence[Line], redact: Redactor) -> Encoded:
    if isinstance(lines, Columns):
        return encode_columns(origin, lines, redact)
    return encode_each(origin, lines, redact)


def encode_columns(origin: Origin, columns: Columns, redact: Redactor = NO_REDACTION) -> Encoded:
    """Encode at least one line, with no Python step per line in the usual case."""
    times, streams, messages = columns.times, columns.streams, redact.texts(columns.messages)
    kinds: Iterable[msgspec.Raw] = repeat(_kind_and_more(origin, streams[0]))
    if streams.count(streams[0]) != len(streams):
        kinds = map(
            {each: _kind_and_more(origin, each) for each in set(streams)}.__getitem__, streams
        )
    fields = (redact.value(columns.fields) if redact else columns.fields) or repeat(None)
    data = _encode.encode_lines(
        list(map(_Record, map(bytes.decode, times), kinds, messages, fields))
    )
    if len(data) > MAX_LINE_CHARACTERS and max(map(len, messages)) > MAX_LINE_CHARACTERS:
        return encode_each(origin, columns.each(), redact)
    return with_summary(origin, data, times)


def with_summary(origin: Origin, data: bytes, times: list[bytes]) -> Encoded:
    count = len(times)
    if are_distinct := all(map(operator.lt, times, times[1:])):
        first, last = times[0], times[-1]
    else:
        first, last, are_distinct = min(times), max(times), len(set(times)) == count
    checksum = checksum_of(times)
    return Encoded(origin, data, count, first.decode(), last.decode(), checksum, are_distinct)


def encode_each(origin: Origin, lines: Sequence[Line], redact: Redactor = NO_REDACTION) -> Encoded:
    """Encode at least one line, one by one."""
    shared = shared_fields(origin)
    records = [record for line in lines for record in _encode_line(shared, line, redact)]
    return with_summary(origin, b"".join(records), [record[TIME_PLACE] for record in records])


def _encode_line(shared: bytes, line: Line, redact: Redactor) -> Iterable[bytes]:
    message = redact.text(line.message)
    added = {"fields": line.fields, "metadata": line.metadata}
    for start in range(0, len(message) or 1, MAX_LINE_CHARACTERS):
        end = start + MAX_LINE_CHARACTERS
        own: dict[str, Any] = {"stream": line.stream} if line.stream else {}
        if line.partial or end < len(message):
            own["partial"] = True
        own["message"] = message[start:end]
        if start == 0:
            own |= {key: redact.value(value) for key, value in added.items() if value}
        yield b'{"time":"%b%b,%b\n' % (line.time.encode(), shared, _encode.encode(own)[1:])
