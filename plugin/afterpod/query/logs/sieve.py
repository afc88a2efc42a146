"""Drops the lines of a block that a search cannot match, before they are decoded and merged.

Every match holds some literal text of the pattern, and a record's JSON holds that text as it is,
unless the line has a `\\u` escape, as a colour code does. The lines that are left are matched by
their message alone. A block is not sifted if it has a pod that has stored a line in pieces.
"""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import compress, groupby
from operator import attrgetter
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import msgspec

from afterpod.archive.read.index import Block
from afterpod.query.logs.spans import LOG_DECODER
from afterpod.records import Log
from afterpod.runtime.terminal_text import without_escapes

# Each is one pass over a block, and decoding it takes about as long as this many.
MAX_LITERALS = 12
# If a text is found more often than once in this many bytes, decoding all is faster.
_BYTES_PER_HIT = 1500

_PIECE = b'"partial":'
# The letters outside ASCII that `re.IGNORECASE` takes for i, k or s.
_FOLDED_TO_ASCII = [letter.encode() for letter in "\u0130\u0131\u017f\u212a"]
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT, _parser.POSSESSIVE_REPEAT)


def _literals(pattern: Iterable[tuple[Any, Any]], ignores_case: bool) -> list[str]:
    """Find texts of which every match of a parsed pattern holds one, if there are any."""

    def is_verbatim(item: tuple[Any, Any]) -> bool:
        if item[0] is not _parser.LITERAL or not (character := chr(item[1])).isprintable():
            return False
        has_other_case = not character.isascii() and character.lower() != character.upper()
        return character not in '"\\/' and not (ignores_case and has_other_case)

    def choices() -> Iterator[list[str]]:
        for are_verbatim, items in groupby(pattern, is_verbatim):
            if are_verbatim:
                yield ["".join(chr(code) for _, code in items)]
            for operation, value in () if are_verbatim else items:
                if operation is _parser.BRANCH:
                    branches = [_literals(branch, ignores_case) for branch in value[1]]
                    yield [text for texts in branches for text in texts] if all(branches) else []
                elif operation in _REPEATS and value[0]:
                    yield _literals(value[2], ignores_case)
                elif operation is _parser.SUBPATTERN and not value[1]:  # it adds no flag
                    yield _literals(value[3], ignores_case)

    usable = (texts for texts in choices() if 0 < len(texts) <= MAX_LITERALS)
    return max(usable, key=lambda texts: min(map(len, texts)), default=[])


class _OnlyMessage(msgspec.Struct, gc=False):
    message: str


_decode_messages = msgspec.json.Decoder(_OnlyMessage).decode_lines
_message = attrgetter("message")


def matches(pattern: re.Pattern[str], lines: Iterable[Log | _OnlyMessage]) -> Iterator[object]:
    """Search each line as it looked on the screen. The result is true for a match."""
    texts = list(map(_message, lines))
    if "\x1b" in (joined := "".join(texts)) or "\r" in joined:
        texts = [without_escapes(text).removesuffix("\r") for text in texts]
    return map(pattern.search, texts)


class Sieve:
    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern, self._is_on = pattern, True
        self._ignores_case = bool(pattern.flags & re.IGNORECASE)
        literals = _literals(_parser.parse(pattern.pattern, pattern.flags), self._ignores_case)
        self._needles = [text.encode() for text in literals]
        if self._ignores_case:
            self._needles = [needle.lower() for needle in self._needles]
        self._pods_with_pieces: set[str | None] = set()

    def suits(self, block: Block) -> bool:
        pods = self._pods_with_pieces
        return self._is_on and (not pods or pods.isdisjoint(block.each_key()))

    def learns_from(self, data: bytes) -> bool:
        """Note the pods that have pieces in a block, and return whether one is new."""
        # `rfind` is twice as fast as `find`, and a search for one byte ten times.
        if not self._is_on or data.rfind(_PIECE) < 0:
            return False
        try:
            new = {
                x.pod for x in LOG_DECODER.decode_lines(data) if x.partial
            } - self._pods_with_pieces
        except ValueError:
            new = {None}
        self._pods_with_pieces |= new
        if not all(pod and pod.isprintable() for pod in new):  # the index does not name it
            self._is_on = False
        return bool(new)

    def narrow(self, data: bytes) -> bytes:
        if not self._needles or b"\0" in data:  # the latter is damage, which must be reported
            return data
        text, needles = data, self._needles + [b"\\u"] * (b"\\" in data)
        if self._ignores_case:
            text, needles = data.lower(), needles + ([] if data.isascii() else _FOLDED_TO_ASCII)
        starts: set[int] = set()
        for needle in needles:
            end = len(text)
            while (at := text.rfind(needle, 0, end)) >= 0:
                starts.add(end := text.rfind(b"\n", 0, at) + 1)
                if len(starts) > 8 + (len(text) - end) // _BYTES_PER_HIT * len(needles):
                    return data
        return b"".join(data[start : data.find(b"\n", start) + 1] for start in sorted(starts))

    def matching(self, data: bytes) -> bytes:
        try:
            lines = io.BytesIO(data).readlines()
            found = list(matches(self._pattern, _decode_messages(data)))
        except ValueError:
            return data
        return b"".join(compress(lines, found)) if len(found) == len(lines) else data
