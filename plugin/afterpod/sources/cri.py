"""Reads the runtime's log format: `TIME STREAM F|P TEXT`, where P is a piece of a line."""

import re
from itertools import repeat
from operator import add, itemgetter

from afterpod import times
from afterpod.loglines import MAX_LINE_CHARACTERS, Columns, Line, as_text

FIRST_LINE = re.compile(rb"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) [FP]\b")

_LINE = re.compile(rb"(\S+) (stdout|stderr) ([FP])[^ ]*(?: (.*))?", re.DOTALL)
# What containerd writes. Only the zeros at the end of the time are missing.
_USUAL_LINE = re.compile(
    rb"^(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{1,9})Z (stdout|stderr) ([FP]) (.*)\n", re.MULTILINE
)
_TIME_WITHOUT_ZONE = 29
_CUT_CHARACTER = re.compile(rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")

# For each stream, when its unfinished line began and the text so far.
Pieces = dict[bytes, tuple[bytes, bytes]]


class CriParser:
    """Joins pieces for each stream, as bytes, since the runtime can split a character."""

    def __init__(self, fallback_time: str, pieces: Pieces | None = None) -> None:
        self.last_time = fallback_time  # dates a line that has no time of its own
        self._unfinished = {
            stream: (time, bytearray(text)) for stream, (time, text) in (pieces or {}).items()
        }

    @property
    def pieces(self) -> Pieces:
        """All that another parser needs to go on from here."""
        return {stream: (time, bytes(text)) for stream, (time, text) in self._unfinished.items()}

    @property
    def has_unfinished(self) -> bool:
        return bool(self._unfinished)

    def feed(self, data: bytes) -> Columns | list[Line]:
        """`data` is whole lines. An empty list means that none of them finished a line."""
        usual = _USUAL_LINE.findall(data)
        is_short = (
            len(data) + sum(len(text) for _, text in self._unfinished.values())
            < MAX_LINE_CHARACTERS
        )
        if usual and is_short and len(usual) == data.count(b"\n"):
            stamps, streams, marks, texts = map(list, zip(*usual, strict=True))
            if _are_real_times(stamps):
                return self._columns(stamps, streams, marks, texts)
        return [line for text in data.split(b"\n") if text for line in self._line(text)]

    def flush(self) -> list[Line]:
        """The unfinished lines as they stand, marked `partial`."""
        return [self._finish(stream, partial=True) for stream in list(self._unfinished)]

    def take_piece(self, stream: bytes) -> list[Line]:
        """The stream's unfinished line so far, but for half a character, since more may come."""
        time, text = self._unfinished.pop(stream)
        if cut := _CUT_CHARACTER.search(bytes(text[-3:])):
            self._unfinished[stream] = self.last_time.encode(), bytearray(cut[0])
            del text[-len(cut[0]) :]
        return [Line(time.decode(), as_text(bytes(text)), stream.decode(), True)] if text else []

    def _columns(
        self, stamps: list[bytes], streams: list[bytes], marks: list[bytes], texts: list[bytes]
    ) -> Columns | list[Line]:
        padded = map(bytes.ljust, stamps, repeat(_TIME_WITHOUT_ZONE), repeat(b"0"))
        stamps = list(map(add, padded, repeat(b"Z")))
        self.last_time = stamps[-1].decode()
        pieces = []
        at = 0
        # Only the pieces, and the lines up to their ends, take a step here.
        while at < len(marks):
            if not self._unfinished:
                try:
                    at = marks.index(b"P", at)
                except ValueError:
                    break
            if marks[at] == b"P":
                self._unfinished.setdefault(streams[at], (stamps[at], bytearray()))[1].extend(
                    texts[at]
                )
                pieces.append(at)
            elif streams[at] in self._unfinished:
                stamps[at], start = self._unfinished.pop(streams[at])
                texts[at] = bytes(start) + texts[at]
            at += 1
        for at in reversed(pieces):
            del stamps[at], streams[at], texts[at]
        return Columns(stamps, streams, as_text(b"\n".join(texts)).split("\n")) if texts else []

    def _line(self, raw: bytes) -> list[Line]:
        match = _LINE.fullmatch(raw)
        try:
            self.last_time = times.normalized(as_text(match[1]) if match else "")
        except ValueError:
            match = None
        if not match:
            return [Line(self.last_time, as_text(raw), fields={"unreadable": "not a CRI log line"})]
        _, stream, mark, text = match.groups(b"")
        _, so_far = self._unfinished.setdefault(stream, (self.last_time.encode(), bytearray()))
        so_far += text
        if mark == b"F":
            return [self._finish(stream, partial=False)]
        return self.take_piece(stream) if len(so_far) >= MAX_LINE_CHARACTERS else []

    def _finish(self, stream: bytes, partial: bool) -> Line:
        time, text = self._unfinished.pop(stream)
        return Line(time.decode(), as_text(bytes(text)), stream.decode(), partial)


def _are_real_times(stamps: list[bytes]) -> bool:
    try:
        seconds = [second.decode() for second in set(map(itemgetter(slice(19)), stamps))]
        return all(times.normalized(f"{second}Z").startswith(second) for second in seconds)
    except ValueError:
        return False
