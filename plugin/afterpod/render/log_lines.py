"""Log lines as text, with optional timestamps and coloured pod prefixes."""

import sys
import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import compress, count, groupby
from operator import attrgetter, not_
from typing import cast

from msgspec.structs import replace

from afterpod.query.model import LogBatch, LogOptions, LogResult, Scope, stream_of
from afterpod.records import Log
from afterpod.render.tables import paint
from afterpod.runtime.settings import setting
from afterpod.runtime.terminal_text import last_frame

_COLOURS = [b + c for b in ("", "bright_") for c in ("cyan", "green", "yellow", "blue", "magenta")]
_source = attrgetter("namespace", "pod", "uid", "container", "tag")
_time, _message, _partial = attrgetter("time"), attrgetter("message"), attrgetter("partial")


@dataclass(frozen=True)
class LineFormat:
    timestamps: bool = setting(False, "Start each line with its time.")
    prefix: bool = setting(False, "Name the pod and container, even if there is only one.")
    no_prefix: bool = setting(False, "Do not name them, even if there are several.")
    collapse: bool = setting(False, "Print only the last frame of each progress bar.")


def collapsed(batch: LogBatch) -> LogBatch:
    """Reduce each line to its last frame. An unfinished bar then takes a line of its own."""
    lines = [
        replace(line, message=last_frame(line.message), partial=False)
        if line and "\r" in line.message
        else line
        for line in batch.lines
    ]
    return replace(batch, lines=lines)


class LineFormatter:
    def __init__(
        self,
        style: LineFormat,
        result: LogResult,
        has_target: bool,
        scope: Scope,
        options: LogOptions,
        is_for_file: bool = False,
    ) -> None:
        counts = result.container_counts
        has_several = (len(counts) if options.container else sum(counts)) > 1
        may_grow = not has_target or (options.follow and not result.is_pod)
        self._has_prefix = style.prefix or ((has_several or may_grow) and not style.no_prefix)
        self._has_times = style.timestamps
        self._has_target = has_target
        self._is_for_file = is_for_file
        self._has_namespaces = len(set(scope.namespace) or result.pod_namespaces) != 1
        self._prefixes: dict[Hashable, str] = {}
        self._open_stream: Hashable = None  # the stream whose line has not ended

    def _add_prefix(self, line: Log, attempt: int | None) -> None:
        name = f"pod/{line.pod}" if line.pod else line.tag or "?"
        name += f"/{line.container}" if line.container else ""
        name = f"{line.namespace}/{name}" if self._has_namespaces else name
        name += "" if attempt is None else f" #{attempt}"
        colour = len(self._prefixes) if self._has_target else zlib.crc32(name.encode())
        painted = paint(f"[{name}]", _COLOURS[colour % len(_COLOURS)])
        self._prefixes[_source(line)] = f"[{name}] " if self._is_for_file else f"{painted} "

    def _heads(self, lines: list[Log], batch: LogBatch) -> list[str]:
        """What goes before each line's message."""
        heads = [""] * len(lines)
        if self._has_prefix:
            heads = list(map(self._prefixes.get, map(_source, lines), heads))
            attempts = {} if all(heads) else dict(batch.attempts)
            for at in compress(count(), map(not_, heads)):
                if _source(line := lines[at]) not in self._prefixes:
                    self._add_prefix(line, attempts.get((line.pod, line.uid)))
                heads[at] = self._prefixes[_source(line)]
        return list(map("{}{} ".format, heads, map(_time, lines))) if self._has_times else heads

    def text(self, batch: LogBatch) -> str:
        if all(batch.lines):
            return self._text_of(cast(list[Log], batch.lines), batch)
        return "".join(
            self._text_of(list(filter(None, run)), batch) if are_lines else self._close() + "--\n"
            for are_lines, run in groupby(batch.lines, bool)
        )

    def _close(self) -> str:
        was_open, self._open_stream = self._open_stream is not None, None
        return "\n" * was_open

    def _text_of(self, lines: list[Log], batch: LogBatch) -> str:
        """Format by columns, with a Python step only for a line that has not ended."""
        if not lines:
            return ""
        parts = ["\n"] * (3 * len(lines))
        parts[0::3], parts[1::3] = self._heads(lines, batch), map(_message, lines)
        is_continued = self._open_stream is not None and self._open_stream == stream_of(lines[0])
        opening = self._close() + parts[0]
        parts[0] = "" if is_continued else opening
        for at in compress(count(), map(_partial, lines)):
            if at + 1 == len(lines):
                parts[-1], self._open_stream = "", stream_of(lines[at])
            elif stream_of(lines[at]) == stream_of(lines[at + 1]):
                parts[3 * at + 2] = parts[3 * at + 3] = ""
        return "".join(parts)

    def ending(self) -> str:
        """End an unfinished last line, unless one container's output is being piped verbatim."""
        is_open = self._open_stream is not None
        is_for_terminal = not self._is_for_file and sys.stdout.isatty()
        return "\n" if is_open and (self._has_prefix or is_for_terminal) else ""
