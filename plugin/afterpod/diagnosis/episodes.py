"""Picks the report that explains the failure.

The last episode is the run of reports after which the program did no more work. Within it, a
cause beats a symptom or a summary, a stronger form beats a weaker one, and the first of a cascade
beats the rest. Only a summary or a symptom lets the search go further back.
"""

from collections import Counter
from dataclasses import dataclass

from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.reports import Report, Role, Strength
from afterpod.diagnosis.roles import complains
from afterpod.diagnosis.rules import is_warning
from afterpod.diagnosis.window import Level, Row
from afterpod.runtime import times

# The runtime reads stdout and stderr separately, so lines this close may have swapped places.
STREAM_SKEW_SECONDS = 0.05
# The rows before an error that show what the program's ordinary work looks like.
_WORK_SAMPLE_ROWS = 40
# So many rows of one shape are a loop, and not advice about the error.
_LOOP_ROWS = 5
# A program whose thread has died may still empty a queue before it hangs.
_DRAINING_ROWS = 20
# Each of these costs a pass over the window.
_PASSED_OVER_REPORTS = 8
# How many rows of other output may follow an error that ended the program.
_TOLERATED_ROWS = {
    Strength.HINT: 1,
    Strength.LOGGED: 3,
    Strength.REPORTED: 8,
    Strength.TRACE: 8,
    Strength.CRASH: 30,
}
_SUMMARIES = (Role.WRAPPER, Role.TALLY, Role.LAUNCHER, Role.EXIT)
_QUOTABLE = (Role.CAUSE, Role.PEER, Role.SYMPTOM, Role.WRAPPER, Role.TALLY)  # best first

_CARRYING_ON = words(
    r"retrying|will retry|retry (?:in|scheduled)|trying (?:again|next|another)|reconnect",
    r"fall(?:ing|s)? ?back|skipp(?:ing|ed\b(?![=:]))|ignor(?:ing|ed)|continuing|carrying on",
    r"using (?:the )?(?:default|cached)|non-?fatal|not fatal|optional|restarting|requeu",
)
_RECOVERED = words(
    r"succe(?:ss|eded)|recovered|resum(?:ed|ing)|(?:re)?connected\b|(?:on|after) (?:attempt|retry)",
    r"attempt \S{0,3} ?ok",
)
_SHUTDOWN = words(
    r"shut(?:ting)? ?down|clean(?:ing|ed)? ?up|clos(?:ing|ed)|exit(?:ing| hook)|atexit|stopp(?:ing|ed)",
    r"waiting for|flush|tear(?:ing)? ?down|terminat|releas(?:ing|ed)|roll(?:ing|ed)? ?back|finaliz",
    r"wandb|mlflow|clearml|neptune|comet|tracker|destroy|draining|disconnect|sentry",
)
_HOUSEKEEPING = words(
    r"upload|sync|push|sav(?:ing|ed)|remov|delet|metrics|telemetry|summary|artifact|heartbeat",
    r"notif|elapsed|duration|total time|profil|export|archiv|dump",
)
_STATEMENT = LazyPattern(r"[^\s+#>$\[{=*-]\S*+(?: ++\S++){2}")
_ORDINARY = LazyPattern(
    r"^(?:\S++: )?(?!nothing|missing|something)[a-z]++(?:ing|ed)\b(?<!expected)(?<!need)",
    r"\b(?:done|complete|finished|ready|started|ok|succe\w++|loss|epoch|written|passed)\b",
    r"\d%\||\.\.\.$|\d/\d|^\S++ \d++:? \w++(?:ed|en)\b|\w=\S++ \w++=",
)
_OBJECTION = words(
    r"no\b|not\b|nothing|never|only \d|expected|(?:too|at) (?:\w++)|below|exceed|empty|need|requir",
    r"but\b|please|stale|already|unknown|bad\b|wrong|diverged|nan\b",
)


@dataclass(slots=True)
class _Gap:
    """What the program printed between one report and the next, or the end."""

    moved_on: bool  # the program went back to work
    recovered: bool  # and said so
    work: int  # rows that are no part of a shutdown


def pick_report(rows: list[Row], reports: list[Report], exit_code: int | None) -> Report | None:
    killed = exit_code in (137, 143)
    if killed:  # the signal ended it, so an error that it merely logged did not
        reports = [report for report in reports if report.strength >= Strength.TRACE]
    output = _Output(rows, reports)
    reports = [report for report in reports if not report.teardown and not output.routine(report)]
    episode = _last_episode(reports, output)
    best = _best(episode)
    found = _look_back(reports, [report for report, _ in episode], best, output) or best
    if found and found.role is Role.CAUSE and found.strength > Strength.HINT:
        return found
    if killed:
        return found or _dead_thread(reports, output)
    if found is None or found.role in _SUMMARIES:
        return _parting_words(output, episode, exit_code) or found
    return found


class _Output:
    """The rows that belong to no report."""

    def __init__(self, rows: list[Row], reports: list[Report]) -> None:
        self.rows = rows
        self._reported = {row.index for report in reports for row in report.rows}
        self.shapes = Counter(_outline(row) for row in rows)

    def between(self, start: int, end: int) -> list[Row]:
        return [
            row
            for row in self.rows[max(start, 0) : end]
            if row.index not in self._reported and row.body.strip(" -=*^~")
        ]

    def routine(self, report: Report) -> bool:
        """Whether mere error words recur so often that they are the program's ordinary output."""
        if report.strength > Strength.HINT or ": " in report.quoted.message:
            return False
        return self.shapes[_outline(report.quoted)] >= _LOOP_ROWS

    def gap(self, report: Report, end: int) -> _Gap:
        first, last = report.rows[0], report.rows[-1]
        after = self.between(last.index + 1, end)
        if not after:
            return _Gap(False, False, 0)
        plain = [row for row in after if not is_warning(row) and not row.is_indented]
        plain = [row for row in plain if not row.body.startswith("+")]
        closing = any(_SHUTDOWN.search(row.shape) for row in plain[:3])
        if not closing and report.strength is Strength.CRASH:
            closing = any(_HOUSEKEEPING.search(row.shape) for row in plain[:3])
        earlier = self.between(first.index - _WORK_SAMPLE_ROWS, first.index)
        known = {_outline(row) for row in earlier if "heartbeat" not in row.shape}
        work = [row for row in plain if _outline(row) in known or not (closing or _tidies(row))]
        if work and _says_it_goes_on(report, after[:3], work):
            return _Gap(True, True, len(work))
        if report.strength >= Strength.REPORTED:
            work = [row for row in work if not _may_precede(row, last)]
        if report.certain:
            return _Gap(False, False, len(work))
        resumed = sum(_outline(row) in known for row in work)
        looped = max(Counter(map(_outline, work)).values(), default=0) >= _LOOP_ROWS
        tolerated = _TOLERATED_ROWS[report.strength]
        if report.introduction and report.introduction.level is Level.WARNING:
            tolerated = 1
        enough = 3 if report.strength is Strength.CRASH else 2
        return _Gap(resumed >= enough or looped or len(work) > tolerated, False, len(work))


def _outline(row: Row) -> str:
    """A row's first words, which stay the same as a loop goes through its items."""
    return " ".join(row.shape.split(None, 4)[: 4 if row.level and not row.structured else 2])[:32]


def _tidies(row: Row) -> bool:
    return bool(_SHUTDOWN.search(row.shape) or _HOUSEKEEPING.search(row.shape))


def _says_it_goes_on(report: Report, next_rows: list[Row], work: list[Row]) -> bool:
    said = [report.introduction, *next_rows]
    if report.strength < Strength.TRACE:
        said.append(report.quoted)
    if any(row and _CARRYING_ON.search(row.shape) for row in said):
        return True
    return any(_RECOVERED.search(row.shape) for row in (*work[:3], work[-1]))


def _may_precede(row: Row, error: Row) -> bool:
    if row.line.stream == error.line.stream or not (row.line.time and error.line.time):
        return False
    return times.seconds_between(error.line.time, row.line.time) < STREAM_SKEW_SECONDS


def _last_episode(reports: list[Report], output: _Output) -> list[tuple[Report, int]]:
    """List the last episode's reports, latest first, each with the work done since the next."""
    episode: list[tuple[Report, int]] = []
    end, summed_up, tries = len(output.rows), False, _PASSED_OVER_REPORTS
    passed_over = False
    for report in reversed(reports):
        sums_up = report.role in (Role.TALLY, Role.LAUNCHER)
        # Exit hooks log errors of their own, so a stack trace above those is still weighed.
        if passed_over and not (sums_up or report.strength >= Strength.TRACE):
            continue
        gap = output.gap(report, end)
        # A failed step is not undone by later steps, if the program then ends in failure.
        stands = sums_up and not gap.recovered and (summed_up or not passed_over)
        if passed_over := gap.moved_on and not stands:
            if not (tries := tries - 1):
                break
            continue
        episode.append((report, gap.work))
        end, summed_up = report.rows[0].index, summed_up or report.role in _SUMMARIES
    return episode


def _best(episode: list[tuple[Report, int]]) -> Report | None:
    best, work = None, 0
    for report, since in episode:
        work += since
        if report.role in _QUOTABLE and (best is None or _beats(report, best, work)):
            best, work = report, 0
    return best


def _beats(earlier: Report, later: Report, work_between: int) -> bool:
    if earlier.role is not later.role:
        better = _QUOTABLE.index(earlier.role) < _QUOTABLE.index(later.role)
        winner, loser = (earlier, later) if better else (later, earlier)
        # Mere error words do not outweigh an error in a known form, unless that is a summary.
        outweighed = winner.strength is Strength.HINT and loser.strength > Strength.HINT
        if outweighed and (loser.role not in _SUMMARIES or (not better and not work_between)):
            return not better
        return better
    if earlier.strength > later.strength:
        return (
            not work_between
            or earlier.strength >= Strength.TRACE
            or later.strength is Strength.HINT
        )
    return earlier.strength == later.strength and (not work_between or earlier.certain)


def _look_back(
    reports: list[Report], episode: list[Report], best: Report | None, output: _Output
) -> Report | None:
    """Find the cause, above the last episode, that its summary or symptom points to."""
    roles = {report.role for report in episode}
    causes = [report for report in reports if report.role is Role.CAUSE]
    explained = best is not None and best.role is Role.CAUSE and best.strength > Strength.HINT
    summary = next((report for report in episode if report.role in _SUMMARIES), None)
    if best and explained and not best.lasting and best.strength > Strength.LOGGED:
        tally = next((report for report in episode if report.role is Role.TALLY), None)
        if tally is None or best.quoted.index > tally.quoted.index:
            return None
    if (summary or (best and best.lasting)) and (lasting := [r for r in causes if r.lasting]):
        return lasting[0]
    if explained:
        return None
    if roles & {Role.SYMPTOM, Role.WRAPPER, Role.TALLY, Role.LAUNCHER} and (
        dead := [report for report in causes if report.background]
    ):
        return dead[-1]
    if roles & {Role.TALLY, Role.LAUNCHER}:
        least = (
            Strength.LOGGED
            if Role.TALLY in roles and best and best.role is Role.TALLY
            else Strength.CRASH
        )
        standing = [report for report in causes[-10:] if report.strength >= least]
        standing = [r for r in standing if not output.gap(r, r.rows[-1].index + 6).recovered]
        return max(reversed(standing), key=lambda report: report.strength, default=None)
    return None


def _dead_thread(reports: list[Report], output: _Output) -> Report | None:
    """Find the thread whose death left the program hanging until it was killed."""
    if reports and (last := reports[-1]).background:
        gap = output.gap(last, len(output.rows))
        if not gap.recovered and gap.work <= _DRAINING_ROWS:
            return last
    return None


def _parting_words(
    output: _Output, episode: list[tuple[Report, int]], exit_code: int | None
) -> Report | None:
    """Take a last line of no known form for the reason, as `sys.exit("...")` prints it."""
    end = episode[-1][0].rows[0].index if episode else len(output.rows)
    last_rows = output.between(end - 6, end)
    while last_rows and _SHUTDOWN.search(last_rows[-1].shape) and len(last_rows) > 1:
        if _OBJECTION.search(last_rows[-1].message.lower()):
            break
        last_rows.pop()
    if not last_rows or (exit_code or 0) > 128 + 64 or 128 < (exit_code or 0) < 160:
        return None
    final = last_rows[-1]
    row = next((r for r in reversed(last_rows) if r.line.stream == "stderr"), final)
    if row is not final and not _may_precede(final, row):
        row = final
    if episode and episode[-1][0].role is Role.WRAPPER and is_warning(row) and complains(row):
        return Report(row, [row], Strength.HINT)  # the last attempt, before "giving up"
    if row.level or is_warning(row) or not _STATEMENT.match(row.body):
        return None
    text = row.message.lower()
    if output.shapes[_outline(row)] > 1 or _CARRYING_ON.search(text):
        return None
    objects = bool(_OBJECTION.search(text)) and not _NOTHING_WRONG.search(text)
    if row.line.stream == "stderr":
        others = output.between(row.index - _WORK_SAMPLE_ROWS, row.index)
        others = [r for r in others if not is_warning(r) and not r.is_indented]
        apart = bool(others) and all(r.level or r.line.stream == "stdout" for r in others)
        ordinary = _ORDINARY.search(text) or _tidies(row) or _NOTHING_WRONG.search(text)
        stands_out = objects or (apart and not ordinary)
    else:
        stands_out = objects and not _ORDINARY.search(text)
    return Report(row, [row], Strength.HINT) if stands_out else None


_NOTHING_WRONG = words(
    r"(?:no|0|zero|without) (?:\w++ )?(?:error|fail|problem|issue|warning|change|difference|more)",
    r"nothing to (?:do|commit)|up.to.date|as expected|succe",
)
