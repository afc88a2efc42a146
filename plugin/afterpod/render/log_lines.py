"""Log lines as text, with optional timestamps and coloured pod prefixes."""

import sys
import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter

from msgspec.structs import replace

from afterpod.query.model import LogBatch, LogOptions, LogResult, Scope, stream_of
from afterpod.records import Log
from afterpod.render.tables import paint
from afterpod.runtime.settings import setting
from afterpod.runtime.terminal_text import last_frame

_COLOURS = [b + c for b in ("", "bright_") for c in ("cyan", "green", "yellow", "blue", "magenta")]
_source = attrgetter("namespace", "pod", "uid", "container", "tag")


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
        has_several = (result.pod_count if options.container else result.container_count) > 1
        may_grow = not has_target or (options.follow and not result.is_pod)
        self._has_prefix = style.prefix or ((has_several or may_grow) and not style.no_prefix)
        self._has_times = style.timestamps
        self._has_target = has_target
        self._is_for_file = is_for_file
        self._has_namespaces = len(set(scope.namespace) or result.pod_namespaces) != 1
        self._prefixes: dict[Hashable, str] = {}
        self._open_stream: Hashable = None  # the stream whose line has not ended

    def _new_prefix(self, line: Log, attempt: int | None) -> str:
        name = f"pod/{line.pod}" if line.pod else line.tag or "?"
        name += f"/{line.container}" if line.container else ""
        name = f"{line.namespace}/{name}" if self._has_namespaces else name
        name += "" if attempt is None else f" #{attempt}"
        colour = len(self._prefixes) if self._has_target else zlib.crc32(name.encode())
        painted = paint(f"[{name}]", _COLOURS[colour % len(_COLOURS)])
        return f"[{name}] " if self._is_for_file else f"{painted} "

    def text(self, batch: LogBatch) -> str:
        parts, prefixes, attempts = [], self._prefixes, dict(batch.attempts)
        for line in batch.lines:
            if line is None:
                parts.append("\n--\n" if self._open_stream else "--\n")
                self._open_stream = None
                continue
            head = prefixes.get(_source(line)) if self._has_prefix else ""
            if head is None:
                attempt = attempts.get((line.pod, line.uid))
                head = prefixes[_source(line)] = self._new_prefix(line, attempt)
            if self._has_times:
                head = f"{head}{line.time} "
            if self._open_stream:
                head = "" if self._open_stream == stream_of(line) else f"\n{head}"
            self._open_stream = stream_of(line) if line.partial else None
            parts.append(head + line.message if line.partial else f"{head}{line.message}\n")
        return "".join(parts)

    def ending(self) -> str:
        """End an unfinished last line, unless one container's output is being piped verbatim."""
        is_open = self._open_stream is not None
        is_for_terminal = not self._is_for_file and sys.stdout.isatty()
        return "\n" if is_open and (self._has_prefix or is_for_terminal) else ""
