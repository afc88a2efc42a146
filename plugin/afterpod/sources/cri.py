"""Parses the CRI log format: `TIME STREAM F|P TEXT`, where P tags a partial line.

A block of ordinary lines is parsed by column, with no Python step per line. Any other block is
parsed line by line. A property test keeps the two in agreement. Docker's JSON lines are converted
to this format first.
"""

import codecs
import re
from functools import lru_cache
from itertools import repeat

import msgspec

from afterpod.loglines import MAX_LINE_CHARACTERS, Columns, Line, as_text
from afterpod.runtime import times

FIRST_LINE = re.compile(rb"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) [FP]\b")

_LINE = re.compile(rb"(\S+) (stdout|stderr) ([FP])[^ ]*(?: (.*))?", re.DOTALL)
# containerd writes RFC3339Nano, which omits trailing zeros. Both it and CRI-O use the node's zone.
_FIRST_ZONE = re.compile(rb"[^ ]{21,29}(Z|[+-]\d\d:\d\d) ")
_SECOND_WIDTH = len("2026-01-01T00:00:00")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")

# For each stream, the start time and the text of its unfinished line.
PartialLines = dict[bytes, tuple[bytes, bytearray]]


class _DockerLine(msgspec.Struct, gc=False):
    log: str
    stream: str
    time: str


_decode_docker = msgspec.json.Decoder(_DockerLine).decode


def docker_as_cri(line: bytes) -> bytes:
    """Convert a line of Docker's `json-file` driver. Any other line is returned unchanged."""
    try:
        docker = _decode_docker(line)
    except (ValueError, RecursionError):
        return line
    *whole, rest = docker.log.split("\n")
    pieces = [("F", text) for text in whole] + [("P", rest)] * bool(rest)
    return "".join(
        f"{docker.time} {docker.stream} {mark} {text}\n" for mark, text in pieces
    ).encode()


class CriParser:
    """Joins each stream's partial lines, as bytes, since containerd splits inside characters.

    https://github.com/containerd/containerd/blob/1a39b9181946/internal/cri/io/logger.go

    It keeps `partial_lines` up to date in place, so that another parser can continue from them.
    """

    def __init__(self, fallback_time: str, partial_lines: PartialLines | None = None) -> None:
        self.last_time = fallback_time  # for a line that has no time of its own
        self._unfinished = {} if partial_lines is None else partial_lines

    @property
    def has_unfinished(self) -> bool:
        return bool(self._unfinished)

    def feed(self, data: bytes) -> Columns | list[Line]:
        """Parse whole lines of the file. The result is empty if they were all partial."""
        waiting = sum(len(text) for _, text in self._unfinished.values())
        if len(data) + waiting < MAX_LINE_CHARACTERS and (usual := _usual_lines(data)):
            return self._joined(data, *usual)
        return [line for text in data.split(b"\n") if text for line in self._line(text)]

    def flush(self) -> list[Line]:
        """Remove and return the unfinished lines, marked `partial`."""
        return [self._finish(stream, partial=True) for stream in list(self._unfinished)]

    def take_partial(self, stream: bytes) -> list[Line]:
        """Remove and return a stream's unfinished line. A split last character stays behind."""
        time, data = self._unfinished.pop(stream)
        decoder = _Utf8Decoder("backslashreplace")
        text = decoder.decode(data)
        if split_character := decoder.getstate()[0]:
            self._unfinished[stream] = self.last_time.encode(), bytearray(split_character)
        return [Line(time.decode(), text, stream.decode(), True)] if text else []

    def _joined(
        self, data: bytes, stamps: list[bytes], streams: list[str], tags: str, texts: list[str]
    ) -> Columns | list[Line]:
        self.last_time = stamps[-1].decode()
        partials: list[int] = []
        raw: list[bytes] = []
        at = 0
        # Visit only the partial lines, and the lines up to those that complete them.
        while at < len(tags) and (self._unfinished or (at := tags.find("P", at)) >= 0):
            stream = streams[at].encode()
            if tags[at] == "P" or stream in self._unfinished:
                raw = raw or data.split(b"\n")
                began, text = self._unfinished.setdefault(stream, (stamps[at], bytearray()))
                text += raw[at].split(b" ", 3)[3]
                if tags[at] == "P":
                    partials.append(at)
                else:
                    del self._unfinished[stream]
                    stamps[at], texts[at] = began, as_text(bytes(text))
            at += 1
        for at in reversed(partials):
            del stamps[at], streams[at], texts[at]
        return Columns(stamps, streams, texts) if texts else []

    def _line(self, raw: bytes) -> list[Line]:
        match = _LINE.fullmatch(raw)
        try:
            self.last_time = times.normalized(as_text(match[1]) if match else "")
        except ValueError:
            match = None
        if not match:
            return [Line(self.last_time, as_text(raw), fields={"unreadable": "not a CRI log line"})]
        _, stream, tag, text = match.groups(b"")
        _, so_far = self._unfinished.setdefault(stream, (self.last_time.encode(), bytearray()))
        so_far += text
        if tag == b"F":
            return [self._finish(stream, partial=False)]
        return self.take_partial(stream) if len(so_far) >= MAX_LINE_CHARACTERS else []

    def _finish(self, stream: bytes, partial: bool) -> Line:
        time, text = self._unfinished.pop(stream)
        return Line(time.decode(), as_text(bytes(text)), stream.decode(), partial)


def _usual_lines(data: bytes) -> tuple[list[bytes], list[str], str, list[str]] | None:
    """Return the times, streams, tags and texts, or None if any line needs the slow path."""
    if not (first := _FIRST_ZONE.match(data)):
        return None
    zone = first[1].decode()
    parts = _header_in(zone).split(as_text(b"\n" + data.removesuffix(b"\n")))
    texts = parts[4::4]
    if parts[0] or "\n" in "".join(texts) or not (stamps := _full_times(parts[1::4], zone)):
        return None
    return stamps, parts[2::4], "".join(parts[3::4]), texts


@lru_cache(maxsize=16)
def _header_in(zone: str) -> re.Pattern[str]:
    return re.compile(rf"\n([^ ]{{21,29}}){re.escape(zone)} (stdout|stderr) ([FP]) ")


def _full_times(trimmed: list[str], zone: str) -> list[bytes] | None:
    padded = "Z\n".join(map(str.ljust, trimmed, repeat(29), repeat("0"))).encode() + b"Z"
    if not times.are_normalized(padded, len(trimmed)):
        return None
    stamps = padded.split(b"\n")
    if zone in ("Z", "+00:00"):
        return stamps
    try:
        return [_utc_second(each[:_SECOND_WIDTH], zone) + each[_SECOND_WIDTH:] for each in stamps]
    except ValueError:
        return None


@lru_cache(maxsize=256)
def _utc_second(local: bytes, zone: str) -> bytes:
    """Raises ValueError for a bad zone, or a second that the archive's times cannot hold."""
    nanoseconds = times.from_text(local.decode() + zone)
    if not 0 <= nanoseconds <= times.LATEST:
        raise ValueError("out of range")
    return times.second_text(nanoseconds // times.SECOND).encode()
