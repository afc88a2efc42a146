"""Picks the report that explains the failure.

The last episode is the run of reports after which the program did no more work. Within it, a
cause beats a symptom or a summary, a stronger form beats a weaker one, and the first of a cascade
beats the rest. Only a summary or a symptom lets the search go further back.
"""

from itertools import pairwise
from typing import NamedTuple

from afterpod.diagnosis.aftermath import Output
from afterpod.diagnosis.failed_checks import (
    failed_check,
    fatal_warning,
    is_about_checks,
    without_probes,
    without_test_output,
)
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.parting_words import last_attempt, parting_words
from afterpod.diagnosis.reports import SUMMARIES, Report, Role, Strength
from afterpod.diagnosis.roles import says_nothing
from afterpod.diagnosis.window import Row

# Weighing a report above the last episode costs a pass over the window.
_EARLIER_REPORTS = 8
# A program whose thread has died may still empty a queue before it hangs.
_DRAINING_ROWS = 20
# How far above the last summary an error may be what it sums up, and how far above an earlier one.
_SUMMED_UP_ROWS = 40
_ADJACENT_ROWS = 4
# SIGKILL and SIGTERM, which come from outside; and any signal.
_KILLED, _SIGNALLED = (137, 143), range(129, 160)

_MISSING_MODULE = LazyPattern(r"ModuleNotFoundError: No module named '(\w++)'")
_PIP_ERROR = LazyPattern(r"ERROR: .{0,60}?(?:Package '|requirement |found for )(\w++)")
_QUOTABLE = (Role.CAUSE, Role.PEER, Role.SYMPTOM, Role.WRAPPER, Role.TALLY)  # best first


class _Entry(NamedTuple):
    report: Report
    steps: int  # rows of other work between it and the episode's next report


def pick_report(rows: list[Row], reports: list[Report], exit_code: int | None) -> Report | None:
    if exit_code in _KILLED:  # the signal ended it, so an error that it merely logged did not
        reports = [report for report in reports if report.strength >= Strength.TRACE]
    rows, reports = _failed_step(rows, reports)
    output = Output(rows, reports)
    reports = without_probes(without_test_output(reports, rows), output)
    reports = [report for report in reports if not (report.teardown or output.is_routine(report))]
    entries = _last_episode(reports, output)
    if exit_code in _KILLED and entries and entries[0].steps:
        entries = [entry for entry in entries if entry.report.strength is Strength.CRASH]
    episode = [entry.report for entry in entries]
    best = _best(entries)
    if exit_code not in _KILLED and (check := failed_check(reports, episode, best, output)):
        return check
    found = _look_back(reports, episode, best, output) or best
    if not found or found.role in SUMMARIES or found.strength is Strength.HINT:
        found = fatal_warning(output) or found
    if found and found.role not in SUMMARIES and not _hides_a_quiet_exit(found, episode):
        return found
    if exit_code in _SIGNALLED:
        return found or _dead_thread(reports, output)
    if found and found.role is Role.PEER and episode[-1].role is Role.CAUSE:
        return episode[-1]
    end = episode[-1].rows[0].index if episode else len(rows)
    row = (found and found.role is Role.WRAPPER and last_attempt(output, end)) or None
    row = row or parting_words(output, end)
    if row:
        return Report(row, [row], Strength.HINT)
    return None if found and says_nothing(found) else found


def _hides_a_quiet_exit(found: Report, episode: list[Report]) -> bool:
    """Whether the lost peer may be a process of this very pod, which left a plain message."""
    return found.role is Role.PEER and any(report.role is Role.LAUNCHER for report in episode)


def _failed_step(rows: list[Row], reports: list[Report]) -> tuple[list[Row], list[Report]]:
    """Keep what a CI runner's first failed command printed, from its `$` prompt on."""
    end = next((report.rows[-1].index for report in reports if report.role is Role.STEP), None)
    if end is None:
        return rows, reports
    # GitLab runs `after_script` for a script that succeeded too, and a job may only quote a runner.
    went_on = any("for successful job" in row.shape for row in rows[end:])
    went_on = went_on or reports[-1].strength is Strength.CRASH
    if went_on or Output(rows, reports).has_main_loop(end):
        return rows, [report for report in reports if report.role is not Role.STEP]
    rows = rows[: end + 1]
    start = next((row.index for row in reversed(rows) if _is_prompt(row, rows)), 0)
    return rows, [report for report in reports if start <= report.rows[-1].index < len(rows)]


def _is_prompt(row: Row, rows: list[Row]) -> bool:
    """Yarn shows its scripts in the same way as a runner shows its steps."""
    above = rows[max(row.index - 2, 0) : row.index]
    return row.body.startswith("$ ") and not any(r.body.startswith("yarn run") for r in above)


def _last_episode(reports: list[Report], output: Output) -> list[_Entry]:
    """List the last episode's reports, latest first."""
    episode: list[_Entry] = []
    end, tries = len(output.rows), _EARLIER_REPORTS
    summed_up = False
    passed_over: Strength | None = None  # the strongest of the reports below that it survived
    for report in reversed(reports):
        sums_up = report.role in (Role.TALLY, Role.LAUNCHER)
        # Exit hooks log errors of their own, so a stack trace above those is still weighed.
        # So is a tool's error, whose advice may hold error words.
        least = Strength.REPORTED if passed_over is Strength.HINT else Strength.TRACE
        if passed_over and not (sums_up or report.strength >= least):
            continue
        after = output.after(report, end)
        # Later steps do not undo a failed one, if the program then ends in failure.
        stands = sums_up and not after.recovered and (summed_up or report.strength > Strength.HINT)
        if after.moved_on and not stands:
            passed_over = max(report.strength, passed_over or Strength.HINT)
            if not (tries := tries - 1):
                break
            continue
        passed_over = None
        episode.append(_Entry(report, after.steps))
        end, summed_up = report.rows[0].index, summed_up or report.role in SUMMARIES
    return episode


def _best(episode: list[_Entry]) -> Report | None:
    best, steps = None, 0
    for entry in episode:
        steps += entry.steps
        if entry.report.role in _QUOTABLE and (best is None or _beats(entry.report, best, steps)):
            best, steps = entry.report, 0
    return best


def _beats(earlier: Report, later: Report, steps_between: int) -> bool:
    if earlier.introduction and earlier.introduction.is_warning and later.role is Role.CAUSE:
        return False  # the program itself took it for harmless
    if earlier.role is later.role:
        return _beats_its_like(earlier, later, steps_between)
    ranks_higher = _QUOTABLE.index(earlier.role) < _QUOTABLE.index(later.role)
    higher, lower = (earlier, later) if ranks_higher else (later, earlier)
    lost_peer = earlier.role is Role.PEER and earlier.strength > Strength.HINT
    if (
        lost_peer
        and later.strength < Strength.TRACE
        and earlier.quoted.source == later.quoted.source
    ):
        return True  # what a process logs once it has lost a peer follows from that
    if later.role is Role.PEER and _timed_out_alone(earlier):
        return True
    if lower.role in SUMMARIES or higher.strength >= lower.strength:
        return ranks_higher
    # A cause in a weaker form explains a symptom or a lost peer only from just above it.
    return not ranks_higher or (earlier.strength > Strength.HINT and not steps_between)


def _timed_out_alone(report: Report) -> bool:
    """Whether a process died of waiting for something that is no peer, such as its own child."""
    broken = "pipe" in report.quoted.shape or "reset" in report.quoted.shape
    return report.role is Role.SYMPTOM and report.strength is Strength.CRASH and not broken


def _beats_its_like(earlier: Report, later: Report, steps_between: int) -> bool:
    if earlier.script and earlier.script == later.script:
        return False  # a program dies once, so it caught the first
    if earlier.strength == later.strength:
        return not steps_between or earlier.certain or earlier.background
    decisive = earlier.strength >= Strength.TRACE or later.strength is Strength.HINT
    return earlier.strength > later.strength and (decisive or not steps_between)


def _look_back(
    reports: list[Report], episode: list[Report], best: Report | None, output: Output
) -> Report | None:
    """Find the cause, above the last episode, that its summary or symptom points to."""
    roles = {report.role for report in episode}
    causes = [report for report in reports if report.role is Role.CAUSE]
    cause = best if best and best.role is Role.CAUSE and best.strength > Strength.HINT else None
    if cause:
        return _failed_install(cause, causes)
    # A tool such as tar goes on after an error, and admits it as it exits.
    tools = {_tool(report) for report in episode if report.role is Role.EXIT} - {""}
    if own := next((report for report in causes if _tool(report) in tools), None):
        return own
    dead = [report for report in causes if report.background]
    if dead and roles & {Role.SYMPTOM, Role.WRAPPER, Role.TALLY, Role.LAUNCHER}:
        return dead[-1]
    if roles & {Role.TALLY, Role.STEP} and not (best and best.role is Role.PEER):
        near = episode[-1].rows[0].position - _SUMMED_UP_ROWS
        # Tests log errors and pass, but a job that counts failed items logged those failures.
        counted = any(r.role is Role.TALLY and not is_about_checks(r) for r in episode)
        least = Strength.LOGGED if counted else Strength.CRASH
        summed_up = _summed_up(reports)
        # Error words in an indented row are more often the name of a test.
        causes = [r for r in causes if r.strength > Strength.HINT or not r.quoted.is_indented]
        standing = [
            r
            for r in causes
            if r.rows[-1].position >= near or r.strength >= least or r in summed_up
        ]
    else:
        standing = [r for r in causes if r.strength is Strength.CRASH and Role.LAUNCHER in roles]
    standing = standing[-_EARLIER_REPORTS:]
    standing = [r for r in standing if not output.excuses(r)]
    return max(reversed(standing), key=lambda report: report.strength, default=None)


def _failed_install(error: Report, causes: list[Report]) -> Report | None:
    """Find pip's error about the very module that a program then could not import."""
    if not (missing := _MISSING_MODULE.match(error.quoted.message)):
        return None
    for report in causes:
        if (package := _PIP_ERROR.match(report.quoted.body)) and package[1] == missing[1]:
            return report
    return None


def _summed_up(reports: list[Report]) -> list[Report]:
    """List the errors right below which a build said that a step had failed."""
    return [
        report
        for report, below in pairwise(reports)
        if below.role in (Role.TALLY, Role.WRAPPER)
        and below.rows[0].index - report.rows[-1].index <= _ADJACENT_ROWS
    ]


def _tool(report: Report) -> str:
    """The name with which a command-line tool begins its errors, or else nothing."""
    name = report.quoted.body.partition(": ")[0]
    named = report.strength is Strength.REPORTED and name.isalnum() and name.islower()
    return name if named and name not in ("error", "fatal") else ""


def _dead_thread(reports: list[Report], output: Output) -> Report | None:
    """Find the thread whose death left the program hanging until it was killed."""
    if reports and (last := reports[-1]).background:
        after = output.after(last, len(output.rows))
        if not after.recovered and after.steps <= _DRAINING_ROWS:
            return last
    return None
