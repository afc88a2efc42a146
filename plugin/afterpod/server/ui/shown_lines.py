"""A log line as the pages show it, and the search that marks parts of it."""

import re
import zlib
from itertools import islice
from typing import NamedTuple

from afterpod.query.model import LogOptions
from afterpod.records import Log
from afterpod.render import why_phrases
from afterpod.runtime.terminal_text import without_escapes
from afterpod.server.ui.urls import Parameters

MAX_LINE_CHARACTERS = 10_000  # a browser is slow to wrap more; the download has all
MAX_HIGHLIGHTS = 50  # in a line
CHARACTERS_BEFORE_MATCH = 200  # where the start of a line is left out


class ShownLine(NamedTuple):
    record: Log
    parts: list[tuple[str, bool]]  # its text, and whether the search matched that part
    href: str | None  # opens the log at this line, without the search
    source: str  # its pod and container, as far as they tell it from other lines
    is_error: bool = False
    is_anchor: bool = False


def checksum(line: Log) -> str:
    """Tell apart the lines of one time in a link, where no cursor is at hand."""
    return f"{zlib.crc32(repr((line.pod, line.message)).encode()):08x}"


class TextSearch:
    """The search that the parameters `q`, `regex` and `case` ask for. It can be empty."""

    def __init__(self, parameters: Parameters) -> None:
        self.text = text = parameters.verbatim("q")
        self.parameters = {"q": text, **parameters.only("regex", "case")} if text else {}
        self._grep = (text if parameters["regex"] else re.escape(text)) or None
        self._ignores_case = bool(text) and not parameters["case"]

    def options(self, container: str | None = None) -> LogOptions:
        return LogOptions(container=container, grep=self._grep, ignore_case=self._ignores_case)

    def parts(self, message: str) -> list[tuple[str, bool]]:
        """Split a line at its matches. The first is shown, whatever else is left out."""
        text = why_phrases.as_shown(message)
        if not self._grep:
            return [(why_phrases.cut(text, MAX_LINE_CHARACTERS), False)]
        pattern = re.compile(self._grep, re.IGNORECASE if self._ignores_case else 0)
        if not pattern.search(text):  # it is in an earlier frame of a progress bar
            text = without_escapes(message).removesuffix("\r")
        matches = list(islice(filter(re.Match.group, pattern.finditer(text)), MAX_HIGHLIGHTS))
        parts, done = [], 0
        if matches and (text.count("\r") or matches[0].end() > MAX_LINE_CHARACTERS):
            done = max(matches[0].start() - CHARACTERS_BEFORE_MATCH, 0)
            parts = [(f"({done:,} characters) …", False)] * bool(done)
        end = done + MAX_LINE_CHARACTERS
        for match in (match for match in matches if match.start() < end):
            parts.append((text[done : match.start()], False))
            done = min(match.end(), end)
            parts.append((text[match.start() : done], True))
        return [*parts, (why_phrases.cut(text[done:], end - done), False)]
