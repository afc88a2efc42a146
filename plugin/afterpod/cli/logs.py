import logging
import re
import sys
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from afterpod.cli.query_flags import as_json, reading_verb, write
from afterpod.query.archives import Archives
from afterpod.query.logs.completeness import losses
from afterpod.query.logs.grep import Search
from afterpod.query.logs.partial_lines import stream_of
from afterpod.query.logs.request import LogRequest, containers_of
from afterpod.query.scope import Scope, count
from afterpod.query.targets import Target
from afterpod.query.why.workload_verdict import plural
from afterpod.records import Log
from afterpod.render.tables import paint
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import regular_expression, setting

log = logging.getLogger("afterpod")

_COLOURS = [b + c for b in ("", "bright_") for c in ("cyan", "green", "yellow", "blue", "magenta")]


def _tail(text: str) -> int:
    return -1 if text == "-1" else count(text)  # kubectl's word for all


@dataclass(frozen=True)
class LogSettings:
    container: str | None = setting(None, "Only this container.", "NAME", short="-c")
    follow: bool = setting(False, "Go on with new lines and new pods.", short="-f")
    previous: bool = setting(False, "Only each container's run before its last.", short="-p")
    tail: int | None = setting(None, "Only the last N lines of each container.", "N", _tail)
    timestamps: bool = setting(False, "Start each line with its time.")
    prefix: bool = setting(False, "Name the pod and container, even if there is only one.")
    no_prefix: bool = setting(False, "Do not name them, even if there are several.")
    grep: str | None = setting(None, "Only lines that match this regular expression.", "PATTERN")
    ignore_case: bool = setting(False, "With --grep: ignore case.", short="-i")
    context_lines: int = setting(0, "With --grep: N lines around each match.", "N", count, "-C")

    def search(self) -> Search | None:
        if self.grep is None:
            if self.context_lines or self.ignore_case:
                raise UsageError("-C and -i need --grep")
            return None
        try:
            pattern = regular_expression(self.grep, re.IGNORECASE if self.ignore_case else 0)
        except ValueError as error:
            raise UsageError(str(error)) from None
        return Search(pattern, self.context_lines)


class _Printer:
    def __init__(self, request: LogRequest, settings: LogSettings) -> None:
        self._request = request
        self._has_times = settings.timestamps
        pods = request.selection.pods
        sources = sum(len(containers_of(pod)) if not settings.container else 1 for pod in pods)
        may_grow = request.target is None or (settings.follow and not request.is_pod)
        self._has_prefix = settings.prefix or ((sources > 1 or may_grow) and not settings.no_prefix)
        namespaces = set(request.archives.scope.namespace) or {pod.namespace for pod in pods}
        self._has_namespaces = len(namespaces) != 1
        self._prefixes: dict[Hashable, str] = {}
        self._open: Hashable = None  # the stream whose line has not ended

    def _prefix(self, line: Log) -> str:
        key = line.namespace, line.pod, line.uid, line.container, line.tag
        if key not in self._prefixes:
            name = f"pod/{line.pod}" if line.pod else line.tag or "?"
            name += f"/{line.container}" if line.container else ""
            name = f"{line.namespace}/{name}" if self._has_namespaces else name
            pods = self._request.selection.pods if self._request.target else []
            namesakes = [pod for pod in pods if pod.name == line.pod]
            for pod in namesakes if len(namesakes) > 1 else ():
                if pod.uid == line.uid and pod.attempt is not None:
                    name += f" #{pod.attempt}"
            turn = len(self._prefixes) if self._request.target else zlib.crc32(name.encode())
            self._prefixes[key] = paint(f"[{name}]", _COLOURS[turn % len(_COLOURS)]) + " "
        return self._prefixes[key]

    def text(self, lines: Sequence[Log | None]) -> str:
        parts = []
        is_bare = not (self._has_prefix or self._has_times)
        for line in lines:
            goes_on = False
            if self._open is not None:
                goes_on = line is not None and stream_of(line) == self._open
                parts.append("" if goes_on else "\n")
                self._open = None
            if line is None:
                parts.append("--\n")
                continue
            if not (is_bare or goes_on):
                parts.append(self._prefix(line) if self._has_prefix else "")
                parts.append(f"{line.time} " if self._has_times else "")
            parts.append(line.message)
            if line.partial:
                self._open = stream_of(line)
            else:
                parts.append("\n")
        return "".join(parts)

    def ending(self) -> str:
        """A single container's output stays as it was printed, with or without a last newline."""
        return "\n" if self._open is not None and (self._has_prefix or sys.stdout.isatty()) else ""


def _explain_silence(request: LogRequest) -> None:
    pods = request.selection.pods
    if not request.target:
        log.info("no lines found")
    elif any(map(containers_of, pods)):
        log.info("no lines of %s found; `afterpod why` says if any are missing", request.target)
    else:
        log.info("no container of %s ever ran; `afterpod why` says why", request.target)


@reading_verb(LogSettings)
def command(settings: LogSettings, scope: Scope, target: Target | None, output: str) -> None:
    """Print log lines in time order, merged over pods, containers and restarts.

    TARGET is a pod's name, a uid, or KIND/NAME such as job/train. Without one it covers all pods,
    as is useful with --grep.
    """
    search = settings.search()
    request = LogRequest(Archives(scope), target, settings.container, settings.previous)
    if request.left_out:
        log.info(
            "this is the newest run of %s, in %s; `afterpod why` lists %s",
            target,
            request.namespace,
            plural(len(request.left_out), "other"),
        )
    if (catalog := request.selection.catalog) and (gaps := losses(request.selection.pods, catalog)):
        log.warning("lines may be missing: %s", gaps[0].message)
    printer, total = _Printer(request, settings), 0
    last = None if settings.tail == -1 else settings.tail
    for lines in request.following(last) if settings.follow else request.past(last):
        kept: Sequence[Log | None] = search.filter(lines) if search else lines
        total += len(kept)
        if kept:
            write(
                "".join(map(as_json, filter(None, kept)))
                if output == "json"
                else printer.text(kept)
            )
    write(printer.ending())
    if search and not total:
        sys.exit(1)  # as grep does
    if not total and last != 0:
        _explain_silence(request)
