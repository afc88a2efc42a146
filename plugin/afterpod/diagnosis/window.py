"""The chosen lines of a log, cleaned into the rows that the rules read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.sampling import MATCHED_CHARS, WITHOUT_DIGITS, sample
from afterpod.diagnosis.structured import PLAIN, StructuredLine, parse_entry
from afterpod.runtime import times
from afterpod.runtime.credentials import masked
from afterpod.runtime.terminal_text import without_escapes

# A diagnosis quotes this much of a row.
QUOTED_CHARS = 1000
# A structured line gives a row for each line of its stack trace.
_MAX_ROWS = 1000
# GitHub's and Azure's runners put this before a tool's error, and before their own.
ANNOTATION = "##[error]"


class LogLine(NamedTuple):
    text: str
    time: str | None = None  # RFC 3339 in UTC, as in a record
    stream: str | None = None  # "stdout" or "stderr"; None where the source merges them


class Level(IntEnum):
    NONE = 0
    INFO = 1  # and below
    WARNING = 2
    ERROR = 3
    FATAL = 4


_LEVEL_NAMES = {
    Level.INFO: "trace debug dbg info inf information notice success i d",
    Level.WARNING: "warning warn wrn w",
    Level.ERROR: "error err eror erro severe e",
    Level.FATAL: "fatal fata ftl critical crit panic emerg f",
}
_LEVELS = {name: level for level, names in _LEVEL_NAMES.items() for name in names.split()}


@dataclass(slots=True)
class LogRow:
    """One line as a terminal shows it. A structured line gives a row for each line in it."""

    index: int  # among the rows
    position: int  # of its line, among those that the caller gave
    line: LogLine
    text: str  # whole, and not yet fit to show
    source: str  # the prefix by which a launcher tells its processes apart
    body: str  # without that prefix
    message: str  # without the logger's time and level too
    level: Level
    shape: str  # in lower case and without digits: the same for each turn of a loop
    structured: bool = False

    @property
    def quotation(self) -> str:
        """What a diagnosis shows. Credentials are masked before the cut, which could hide one."""
        return masked(self.text)[:QUOTED_CHARS]

    @property
    def is_indented(self) -> bool:
        margin = self.body[:1] in (" ", "\t") and not (self.level and self.message != self.body)
        return margin or self.is_native_frame

    @property
    def is_warning(self) -> bool:
        return self.level is Level.WARNING

    @property
    def is_native_frame(self) -> bool:
        return self.body.startswith(("frame #", "Exception raised from "))


_CONTROLS = LazyPattern(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A bar does not end its line, so the next message is glued to it.
_PROGRESS_BAR = LazyPattern(
    r".{0,200}?\[[\d:]++(?:<[\d:?]++)?, ++[\d.?]++ ?[\w/ ]{1,20}+(?:,[^\]]{0,200}+)?\] *+(?=\S)"
)
_TRACEBACK = "Traceback (most recent call last):"
# The exception, and the link to the next traceback of a chain.
_ROWS_AFTER_FRAMES = 5
_GLUED_TRACEBACK = LazyPattern(r"(?:\[rank\d++\]: )?Traceback \(most recent call last\):$")
_SOURCE = LazyPattern(
    r"(?>(?:\[(?:rank|default)\d++\]: ?)+)",  # PyTorch, torchrun --tee
    r"\[\d++,\d++\]<std(?:out|err)>: ?",  # mpirun --tag-output
    r"\([\w.]{1,60}+ pid=\d++[^)]{0,60}+\) ",  # Ray, vLLM
    r"[a-z][\w.-]{0,60}[-_]\d ++\| ",  # Compose
    r"#\d++ (?=\d++\.\d++ )",  # BuildKit
    r" {1,8}+\[(?!info|warn|error|debug|fail|pass)[a-z]{3,12}+\] ",  # Ant
)
_BARE_TIME = LazyPattern(
    r"(?:[^\t]{1,100}+\t[^\t]{1,100}+\t)?\ufeff?"  # `gh run view --log` names the job and step
    r"\[?\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d[\d.,]*+(?:Z|[+-][\d:]{4,5})?[\]:]?(?: |$)",
    r"\d++\.\d{3} |\[ *+\d++s\] ",
    r"\[\d\d:\d\d:\d\d\] |\d\d:\d\d:\d\d(?:  |$)",
)
# A monorepo's runner names the package.
_PACKAGE = LazyPattern(
    r"\[(?!info|warn|error|debug|fatal)[a-z][\w.@/-]{1,60}+\]: ",
    r"(?:[@\w/.-]{1,60}+:|[\w-]{1,30}+/[\w/.-]{1,60}+ )(?:build|test|lint): ",
    r"\[(?!Info|Warn|Error|Debug|Fatal|Crit|Fail)[A-Z][a-z]++[A-Z][A-Za-z]++\] ",
    r"\[(?: *+\+\d++ ms| {8})\] ",  # Flutter's time since the line before
)
_GLOG_HEADER = LazyPattern(
    r"\[?([IWEF])\d{3,4} [\d:.]++ [^\]]{0,200}+\] ?",  # PyTorch does not pad the month
    r"\[([WE])::\w++\] ",  # htslib
    r"([IWEF]) (?:tensorflow|external)/\S{1,200}+ ",
)
# rich leaves out a time that repeats.
_RICH_HEADER = LazyPattern(r"(?: {11}| {20})(DEBUG|INFO|WARNING|ERROR|CRITICAL) ++")
_UNLOGGED = LazyPattern(r"  |\t| ?\d{1,6}+ \| ")  # details, and the rows of a table
_LEVEL_WORD = LazyPattern(
    r"\b(TRACE|DEBUG|DBG|INFO?|NOTICE|SUCCESS|WARN(?:ING)?|WRN|ERR(?:OR?)?|SEVERE|FATAL?|FTL"
    r"|CRITICAL|PANIC)(?![\w=/.])[\s\]:|!-]*+",
    r"\[(debug|info|notice|warn(?:ing)?|error|crit(?:ical)?|fatal|emerg) *+\]:? *+",
    r"^(?:npm )?([Ww]arn(?:ing)?|[Nn]ot(?:ic)?e|[Ii]nfo|[Hh]int|[Dd]ebug)(?::|(?<=warn) ) *+",
    r"^npm (verbose|silly|http|timing) ",
)
_WARNING = LazyPattern(
    r".{0,200}?(?:: |\) )(?:\w{0,60}Warning|warning|note|NOTICE|WARNING)\b(?!.*NOT match)",
    r"(?:In addition: )?Warning messages?:$",  # R
    r"\[?DEPRECAT(?:ION|ED)\b",
)
# TensorFlow and pip print these as errors, and go on.
_FALSE_ALARMS = (
    *("unable to register cu", "failed call to cuinit"),
    *("error: ignored the following", "error: pip's dependency resolver does not"),
)
# Airflow, sha256sum, Prettier and ScalaTest fail with a warning or less.
_UNDERSTATED = (
    "Task exited with return code -",
    "return code Negsignal",
    "did NOT match",
    "Code style issues found",
    "*** FAILED ***",
)
_CLOCK = LazyPattern(r"\d:\d\d")
_NOT_A_WORD = LazyPattern(r"\[[^\]\[]*+\]?|\S*?\d\S*+|[^\w\s.]")


def seconds_between(earlier: LogRow, later: LogRow) -> float:
    """The time between two rows, or 0 if their lines carry none."""
    if not (earlier.line.time and later.line.time):
        return 0
    return times.seconds_between(earlier.line.time, later.line.time)


# A row's text, and its level if that comes from a structured line.
_Fragment = tuple[str, Level | None]


def read_window(lines: Sequence[LogLine]) -> list[LogRow]:
    parts: list[tuple[int, _Fragment]] = []  # latest first
    for position, text in reversed(sample([line.text for line in lines])):
        parts += [(position, part) for part in _split(text)][::-1]
        if len(parts) >= _MAX_ROWS:
            break
    rows = [
        _row(index, position, lines[position], *part)
        for index, (position, part) in enumerate(reversed(parts[:_MAX_ROWS]))
    ]
    _unwrap_tracebacks(rows)
    return rows


def as_relayed(row: LogRow, margin: int = 0) -> LogRow:
    """Read a child's line without the header or the indentation that its parent gave it."""
    header = row.body.removesuffix(row.message)
    body = row.body[margin or len(header.rstrip()) + header.endswith(" ") :]
    body = body.removeprefix("[base] ")  # Airflow names a pod's container
    inner = _row(row.index, row.position, row.line, body, None)
    if inner.level is Level.INFO and inner.body.startswith("{"):  # Airflow logged it twice
        inner = as_relayed(inner)
    return replace(inner, text=row.text, structured=row.structured)


def _unwrap_tracebacks(rows: list[LogRow]) -> None:
    """Take off the prefix with which a parent, such as Airflow, logs each line of a traceback."""
    width, source, rows_left = 0, "", 0
    for row, below in pairwise([*rows, *rows[-1:]]):
        if row.body.endswith(_TRACEBACK) and row.body[0] not in " T" and not row.source:
            at = len(row.text) - len(_TRACEBACK)
            if below.text[at:].startswith('  File "') and below.text[:at].strip():
                width, source, rows_left = at, _as_source(row.text[:at]), _ROWS_AFTER_FRAMES
        if rows_left and _as_source(row.text[:width]) == source:
            row.body = row.message = row.text[width : width + MATCHED_CHARS]
            row.source, row.level = source, Level.NONE
            rows_left = _ROWS_AFTER_FRAMES if row.is_indented else rows_left - 1


def _as_source(prefix: str) -> str:
    return prefix.translate(WITHOUT_DIGITS).strip()


def _split(text: str) -> Iterator[_Fragment]:
    text = without_escapes(text)
    if entry := parse_entry(text):
        yield from _entry_parts(entry, text)
        return
    for part in text.rstrip("\n").split("\n"):
        part = part.rstrip()
        if ("/s" in part or "s/" in part) and (bar := _PROGRESS_BAR.match(part)):
            part = part[bar.end() :]
        elif part.endswith("call last):") and (glued := _GLUED_TRACEBACK.search(part)):
            before = part[: glued.start()]
            wrapped = before.endswith("Exception: ")  # as Spark reports a Python worker's error
            if (wrapped or before[-1:].strip()) and not _SOURCE.match(part):
                yield before, None
                part = glued[0]
        yield part, None


def _entry_parts(entry: StructuredLine, text: str) -> Iterator[_Fragment]:
    if entry.level == PLAIN:
        if entry.message:
            yield entry.message, None
        return
    level = _LEVELS.get(entry.level, Level.ERROR if entry.error or entry.trace else Level.INFO)
    first, *rest = entry.message.split("\n")
    said = first if entry.error in first else ": ".join(filter(None, (first, entry.error)))
    yield said or text, level
    if level >= Level.ERROR:
        for part in (*rest, *(entry.trace.split("\n") if entry.trace else ())):
            yield part.rstrip(), Level.NONE


def _row(index: int, position: int, line: LogLine, text: str, level: Level | None) -> LogRow:
    structured = level is not None
    if not text.isprintable():
        text = _CONTROLS.sub("", text)
    source = found[0] if (found := _SOURCE.match(text)) else ""
    body = text[len(source) : len(source) + MATCHED_CHARS]
    if stamp := _BARE_TIME.match(body):
        body = body[stamp.end() :]
    if package := _PACKAGE.match(body):
        body = body[package.end() :]
    is_annotated, body = body.startswith(ANNOTATION), body.removeprefix(ANNOTATION)
    message, shape = body, body.translate(WITHOUT_DIGITS).lower()
    if level is None:
        level, message = _read_header(body, shape, timed=stamp is not None)
    level = max(level, Level.ERROR) if is_annotated else level
    return LogRow(
        index, position, line, text, source.strip(), body, message, level, shape, structured
    )


def _read_header(body: str, shape: str, timed: bool) -> tuple[Level, str]:
    """Find a logger's level, which only a time, brackets or the logger's name may precede."""
    found = _GLOG_HEADER.match(body)
    found = found or _RICH_HEADER.match(body)
    if not found and not _UNLOGGED.match(body):
        found = _LEVEL_WORD.search(body[:120])
        if found and (before := body[: found.start()]):
            allowed = 3 if timed or _CLOCK.search(before) else int(before.endswith(": "))
            if len(_NOT_A_WORD.sub(" ", before).split()) > allowed + before.endswith("NCCL "):
                found = None
    level = _LEVELS.get(found[found.lastindex or 0].lower(), Level.INFO) if found else Level.NONE
    if Level.NONE < level < Level.ERROR and any(map(body.__contains__, _UNDERSTATED)):
        return Level.NONE, body
    if level is Level.ERROR and any(map(shape.__contains__, _FALSE_ALARMS)):
        level = Level.WARNING
    suspect = not level and ("warning" in shape or ": not" in shape or "deprecat" in shape)
    if suspect and not body.startswith("E   ") and _WARNING.match(body):
        level = Level.WARNING
    return level, body[found.end() :] if found else body
