"""Splits a log response into lines, and skips those that an earlier response had. No I/O.

The API has no offsets, `sinceTime` has whole seconds, and stdout and stderr are not strictly in
time order. But the file's order is fixed, so the last line read serves as a position.
"""

import re
import zlib
from typing import NamedTuple

import msgspec

from afterpod.loglines import MAX_LINE_CHARACTERS
from afterpod.runtime import times

# containerd timestamps each stream separately, so a line can follow one that is this much newer.
# https://github.com/containerd/containerd/blob/1a39b9181946/internal/cri/io/logger.go
DISORDER_SECONDS = 1
# The limit on lines buffered while the position may still come.
MAX_HELD_BYTES = 4 << 20

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d)) ")
_USUAL_STAMP_BYTES = 30
# No part is longer than a record may be.
_PART_BYTES = MAX_LINE_CHARACTERS


class LinePosition(msgspec.Struct, array_like=True, frozen=True, gc=False):
    time: str
    ordinal: int  # among consecutive lines with the same time
    checksum: int


class LinePart(NamedTuple):
    """A line, or a part of a very long one. Every response splits a line at the same bytes."""

    time: str
    ordinal: int
    text: bytes
    partial: bool

    @property
    def position(self) -> LinePosition:
        return LinePosition(self.time, self.ordinal, zlib.crc32(self.text))


class LineSplitter:
    """Splits one response. Lines before the first timestamp get `time`."""

    def __init__(self, time: str) -> None:
        self._time, self._ordinal = time, 0
        self._rest = b""
        self._is_mid_line = False

    def feed(self, data: bytes) -> list[LinePart]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        parts: list[LinePart] = []
        for line in lines:
            while len(line) > _PART_BYTES:
                line = self._cut(line, parts)
            parts.append(self._part(line, partial=False))
        while len(self._rest) > _PART_BYTES:
            self._rest = self._cut(self._rest, parts)
        return parts

    def drop_removal_notice(self, container_id: str) -> None:
        """Remove the error that ends a followed stream when its container has been removed.

        Kubelet asks the runtime about the container at each end of file (`isContainerRunning`):
        https://github.com/kubernetes/kubernetes/blob/1b6390e5207c/staging/src/k8s.io/cri-client/pkg/logs/logs.go
        """
        before, notice, detail = self._rest.rpartition(b"rpc error: code = NotFound")
        if notice and container_id.encode() in detail:
            self._rest = before

    @property
    def error_text(self) -> str | None:
        """The error that kubelet wrote into the body, having already sent HTTP 200.

        https://github.com/kubernetes/kubernetes/issues/142258
        """
        if self._rest and not self._is_mid_line and not _STAMP.match(self._rest):
            return self._rest[:300].decode(errors="replace")
        return None

    def unfinished(self) -> LinePart | None:
        """Return the last line if it had no newline. Call it once, at the end."""
        return self._part(self._rest, True) if self._rest and not self.error_text else None

    def _cut(self, line: bytes, parts: list[LinePart]) -> bytes:
        end = _PART_BYTES
        while end > _PART_BYTES - 3 and line[end] & 0xC0 == 0x80:  # inside a UTF-8 character
            end -= 1
        parts.append(self._part(line[:end], partial=True))
        return line[end:]

    def _part(self, line: bytes, partial: bool) -> LinePart:
        time = self._time
        if not self._is_mid_line and (stamp := _STAMP.match(line)):
            try:
                time, line = _time_of(stamp[1], time), line[stamp.end() :]
            except ValueError:
                time = self._time
        self._ordinal = self._ordinal + 1 if time == self._time else 1
        self._time, self._is_mid_line = time, partial
        return LinePart(time, self._ordinal, line, partial)


def _time_of(stamp: bytes, before: str) -> str:
    """Normalize a timestamp, or raise ValueError. For speed, each second is parsed only once."""
    text = stamp.decode()
    is_usual = len(text) == _USUAL_STAMP_BYTES and text[-1] == "Z"
    return text if is_usual and text[:19] == before[:19] else times.normalized(text)


class ResumeSeeker:
    """Skips a response's lines up to a position. If that never comes, the file was rotated."""

    def __init__(self, position: LinePosition | None) -> None:
        self._position = position
        self.is_seeking = position is not None
        self.has_lost_position = False
        self._horizon = times.shifted(position.time, DISORDER_SECONDS) if position else ""
        self._held: list[LinePart] = []
        self._held_bytes = 0

    @property
    def since(self) -> str | None:
        """The value for `sinceTime`."""
        if not self._position:
            return None
        return f"{times.shifted(self._position.time, -DISORDER_SECONDS)[:19]}Z"

    def new(self, parts: list[LinePart]) -> list[LinePart]:
        if not (self.is_seeking and self._position):
            return parts
        for at, part in enumerate(parts):
            if part.time == self._position.time and part.position == self._position:
                self.is_seeking = False
                return parts[at + 1 :]
            if part.time > self._horizon or self._held_bytes > MAX_HELD_BYTES:
                return self.give_up() + parts[at:]
            if part.time > self._position.time:
                self._held.append(part)
                self._held_bytes += len(part.text) + _USUAL_STAMP_BYTES
        return []

    def give_up(self) -> list[LinePart]:
        """Stop seeking, and return the buffered lines that are newer than the position."""
        self.is_seeking, self.has_lost_position = False, True
        held, self._held = self._held, []
        return held
