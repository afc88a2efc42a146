"""What a program printed after an error: did it go back to work, or only shut down?"""

from bisect import bisect_left
from collections import Counter
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from afterpod.diagnosis.candidates import Candidate, Role, Strength
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.sampling import WITHOUT_DIGITS
from afterpod.diagnosis.window import Level, LogRow, seconds_between

# The rows before an error that show what the program's ordinary work looks like.
WORK_SAMPLE_ROWS = 40
# The runtime reads stdout and stderr separately, so a backlog on one can be stamped after an
# error on the other. It follows within the first time, and takes under the second for each line.
_STREAM_SKEW_SECONDS = 0.05
_BACKLOG_SECONDS_PER_ROW = 0.0005
_BURST_ROWS, _EXIT_SECONDS = 10, 0.5
# So many rows of one shape are a loop, and not advice about the error.
_LOOP_ROWS = 5
# The first rows after an error show whether a shutdown began.
_OPENING_ROWS = 3
_EXCUSE_ROWS = 6
# Side threads may print this much between two turns of the main loop.
_SIDE_THREAD_ROWS = 8
# How many rows of other output may follow an error that ended the program.
_TOLERATED_ROWS = {
    Strength.HINT: 1,
    Strength.LOGGED: 3,
    Strength.REPORTED: 8,
    Strength.TRACE: 8,
    Strength.CRASH: 30,
}

# `set -x` shows the second half of `command || true`, and make says which errors it ignores.
_TOLERATING = LazyPattern(r"\+ (?:true|:)$|make.{0,300} Error \d++ \(ignored\)$")
_RETRY_PHRASES = r"retrying|will retry|retry (?:in|scheduled)|trying (?:again|next|another)"
_RETRYING = words(_RETRY_PHRASES)
CARRYING_ON = words(
    rf"{_RETRY_PHRASES}|reconnect",
    r"fall(?:ing|s)? ?back|skipp(?:ing|ed\b(?![=:,]| \(| in  ?[.s]| ?$))",
    r"ignor(?:ing|ed\b(?! in))|continuing",
    r"using (?:the )?(?:default|cached)|non-?fatal|not fatal|optional|restarting|requeu",
    r"starting (?:a?fresh|over|from (?:scratch|zero|the beginning))|will (?:rebuild|recreate|use)",
    r"carrying on|going on|proceeding|instead\b|assuming|using (?:the )?cpu",
)
_RECOVERED = words(
    r"succe(?:ss|eded\b)|recovered|resum(?:ed|ing)|(?:re)?connected\b",
    r"(?:on|after) (?:attempt|retry)|attempt \S{0,3} ?ok",
)
_SHUTDOWN = words(
    r"shut(?:ting)? ?down|clean(?:ing|ed)? ?up|clos(?:ing|ed)|exit(?:ing| hook)|atexit|terminating",
    r"waiting for(?! ++\.?(?:m?s|seconds?)\b)",
    r"flush|tear(?:ing)? ?down|releas(?:ing|ed)|roll(?:ing|ed)? ?back|finaliz",
    r"wandb|mlflow|clearml|neptune|comet|tracker|destroy|draining|disconnect|sentry",
    r"stopp(?:ing|ed)|(?:good)?bye|leaving process",
)
# Exit hooks do these, but so does ordinary work.
_HOUSEKEEPING = words(
    r"upload|sync|push|sav(?:ing|ed)|remov|delet|metrics|telemetry|summary|artifact|heartbeat",
    r"notif|elapsed|duration|total time|took|profil|export|archiv|dump|span|collector|sen(?:d|t\b)",
)
_MAIN_LOOP = words(
    r"^(?!at )(?:\S++ )?(?:epoch|step|iter|batch|chunk|row|record|item|fold|process)"
)
# An orchestrator takes note of the error, and may then close down at length.
_ADMISSION = words(
    r"(?:job|run|training|task|flow|workflow|pipeline|application|execution|state|status)\b"
    r".{0,60}?(?<!\b0 )\b(?:failed|aborted|cancelled)\b(?![=:]? ?0)",
    r"diagnostics|post.?mortem|crash (?:report|dump)|debug info",
)


class Aftermath(NamedTuple):
    moved_on: bool  # the program went back to work
    recovered: bool  # and said so
    steps: int  # rows that are no part of a shutdown


class Transcript:
    """The rows of a window that belong to no candidate."""

    def __init__(self, rows: list[LogRow], candidates: list[Candidate]) -> None:
        self.rows = rows
        self._reported = {row.index for each in candidates for row in each.rows}
        self._outlines = [_outline(row) for row in rows]
        self._counts = Counter(self._outlines)

    def between(self, start: int, end: int) -> list[LogRow]:
        return [
            row
            for row in self.rows[max(start, 0) : end]
            if row.index not in self._reported and row.body.strip(" -=*^~")
        ]

    def rows_like(self, row: LogRow) -> int:
        return self._counts[self._outlines[row.index]]

    def is_routine(self, error: Candidate) -> bool:
        """Whether mere error words recur so often that they are the program's ordinary output."""
        if error.strength > Strength.HINT or error.role is Role.VERDICT or error.check:
            return False
        return ": " not in error.quoted.message and self.rows_like(error.quoted) >= _LOOP_ROWS

    def has_main_loop(self, start: int) -> bool:
        """Whether a job went through epochs, batches or the like from a row on."""
        return len(self._turns) - bisect_left(self._turns, start) >= _LOOP_ROWS

    @cached_property
    def _turns(self) -> list[int]:
        loops = {outline for outline, count in self._counts.items() if count >= _LOOP_ROWS}
        loops = {outline for outline in loops if _MAIN_LOOP.match(outline.lower())}
        turns = (index for index, outline in enumerate(self._outlines) if outline in loops)
        return [index for index in turns if index not in self._reported]

    def excuses(self, error: Candidate) -> bool:
        """Whether the program said, right after an error, that it would go on."""
        return self.after(error, error.end + _EXCUSE_ROWS).recovered

    def after(self, error: Candidate, end: int) -> Aftermath:
        """Judge the rows between an error and the row at index `end`."""
        first, last = error.rows[0], error.rows[-1]
        if not (following := self.between(last.index + 1, end)):
            return Aftermath(False, False, 0)
        plain = [row for row in following if not (row.is_warning or _is_detail(row))]
        plain = [row for row in plain if row.level < Level.ERROR and not row.body.startswith("+")]
        earlier = self.between(first.index - WORK_SAMPLE_ROWS, first.index)
        usual = {self._outlines[row.index] for row in earlier if "heartbeat" not in row.shape}
        # A process group does not outlive a lost peer, even if the program catches the error.
        lost_peer = error.role is Role.PEER and error.strength is Strength.TRACE
        crashed = error.strength is Strength.CRASH or lost_peer
        next_rows = [row for row in following if not row.is_indented][:_OPENING_ROWS]
        new = [row for row in next_rows if self._outlines[row.index] not in usual]
        # A program does not end on an error that it calls a warning.
        warned = error.introduction and error.introduction.is_warning
        closing = any(map(tidies, new)) if crashed else not warned and _shuts_down(new, plain)
        if closing := closing or any(_ADMISSION.search(row.message.lower()) for row in new):
            work = [row for row in plain if self._outlines[row.index] in usual]
            work = [row for row in work[:WORK_SAMPLE_ROWS] if not closes(row)]
        else:
            work = self._without_tidying(plain, usual)
        steps = len(work if closing else plain)
        goes_on = work and not error.certain and _says_it_goes_on(error, next_rows, work)
        if goes_on or _TOLERATING.match(following[0].body):
            return Aftermath(True, True, steps)
        if any(row.is_warning and _RETRYING.search(row.shape) for row in next_rows):
            steps += 1  # the next try may fail in another way
        if error.certain or (crashed and self._ended_main_loop(error, earlier, work)):
            return Aftermath(False, False, steps)
        work = without_backlog(work, last)
        outlines = Counter(self._outlines[row.index] for row in work)
        moved_on = (
            sum(count for outline, count in outlines.items() if outline in usual) > 1 + crashed
            or max(outlines.values(), default=0) >= _LOOP_ROWS
            or _exceeds_tolerance(error, work)
        )
        return Aftermath(moved_on, False, steps)

    def _ended_main_loop(
        self, error: Candidate, earlier: list[LogRow], later: list[LogRow]
    ) -> bool:
        """Whether the main loop stopped at a crash, and only side threads or exit hooks went on."""
        before = Counter(self._outlines[row.index] for row in earlier)
        after = {self._outlines[row.index] for row in later}
        last = {self._outlines[row.index] for row in earlier[-_SIDE_THREAD_ROWS:]}
        stopped = any(before[outline] >= _LOOP_ROWS for outline in last - after)
        # A child's traceback may come between two of its parent's loops.
        next_loop = any(_MAIN_LOOP.match(outline.lower()) for outline in after)
        exit_hooks = not (error.background or next_loop) and after.isdisjoint(before)
        return stopped and (exit_hooks or all(before[outline] > 1 for outline in after))

    def _without_tidying(self, rows: list[LogRow], usual: set[str]) -> list[LogRow]:
        """Drop a few rows of housekeeping. A long run of it, with no shutdown, is work."""
        if len(rows) >= _LOOP_ROWS:
            return rows
        return [row for row in rows if self._outlines[row.index] in usual or not tidies(row)]


def _is_detail(row: LogRow) -> bool:
    """Whether a row is indented below another. Test runners indent their results too."""
    return row.is_indented and not row.body.lstrip().startswith(("✓", "✔", "√"))


def _outline(row: LogRow) -> str:
    """A row's first words, which stay the same as a loop goes through its items."""
    first = row.message[:80].translate(WITHOUT_DIGITS).split(None, 3)
    named = bool(row.level and first and first[0].endswith(":"))  # by its logger
    return " ".join(first[: 2 + named])


def closes(row: LogRow) -> bool:
    return bool(_SHUTDOWN.search(row.shape))


def tidies(row: LogRow) -> bool:
    return closes(row) or bool(_HOUSEKEEPING.search(row.shape))


def _shuts_down(opening: list[LogRow], rows: list[LogRow]) -> bool:
    """Whether a shutdown follows an error that the program caught, and may have survived."""
    last = rows[-WORK_SAMPLE_ROWS:]
    mostly = len(last) <= _TOLERATED_ROWS[Strength.TRACE] or 2 * sum(map(tidies, last)) >= len(last)
    recovered = any(_RECOVERED.search(row.shape) and not tidies(row) for row in opening)
    return mostly and not recovered and any(map(closes, opening))


def _says_it_goes_on(error: Candidate, next_rows: list[LogRow], work: list[LogRow]) -> bool:
    own = error.quoted if error.strength < Strength.TRACE else error.introduction
    said = [*next_rows, own] if own and error.strength < Strength.CRASH else next_rows
    if any(CARRYING_ON.search(row.shape) and not row.body.startswith("hint: ") for row in said):
        return True
    later = (*work[:_OPENING_ROWS], work[-1])
    return any(_RECOVERED.search(row.shape) and not closes(row) for row in later)


def _exceeds_tolerance(error: Candidate, work: list[LogRow]) -> bool:
    logged_at = error.introduction.level if error.introduction else Level.NONE
    if error.strength is Strength.TRACE and logged_at >= Level.WARNING:
        # The program logs, so rows without a level are the rest of the message.
        stream = error.quoted.line.stream
        own = sum(bool(row.level) or row.line.stream != stream for row in work)
        if own > (0 if logged_at is Level.WARNING else 2):
            return True
    if error.strength < Strength.CRASH and len(work) <= _TOLERATED_ROWS[error.strength]:
        # A tool prints its advice at once. Rows that come one by one are further steps.
        pauses = (seconds_between(*pair) for pair in pairwise([error.rows[-1], *work]))
        return sum(pause > _STREAM_SKEW_SECONDS for pause in pauses) >= _OPENING_ROWS
    return len(work) > _TOLERATED_ROWS[error.strength]


def without_backlog(rows: list[LogRow], error: LogRow) -> list[LogRow]:
    """Drop the rows of the other stream if they may have been printed before the error."""
    other = [row for row in rows if row.line.stream != error.line.stream]
    # A block-buffered stream is written at exit, after the exit hooks.
    delay = _EXIT_SECONDS if len(other) >= _BURST_ROWS else _STREAM_SKEW_SECONDS
    if not other or not error.line.time or seconds_between(error, other[0]) > delay:
        return rows
    if seconds_between(other[0], other[-1]) > len(other) * _BACKLOG_SECONDS_PER_ROW:
        return rows
    return [row for row in rows if row.line.stream == error.line.stream]
