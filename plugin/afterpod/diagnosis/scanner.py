"""Finds every error report in a window: by the table of formats, or else by the general rule."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import TypeVar

from afterpod.diagnosis import python_traces, report_readers, runner_readers
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.report_readers import is_frame
from afterpod.diagnosis.reports import Check, Report, Role, Strength
from afterpod.diagnosis.roles import complains, ends_program, may_complain, role_of
from afterpod.diagnosis.rules import ANY_TRACE, Rule, rules_that_fit
from afterpod.diagnosis.sampling import ORDINARY_CHARS, cost_of
from afterpod.diagnosis.window import Level, Row

# Weighing words is the costly step. In a log full of errors, the cause is among the first of a
# cascade or among the last.
_FIRST_REPORTS, _LAST_REPORTS = 20, 80
_WORDED_ROWS = 300
# Node and R print these only as they die.
_FINAL_FOOTERS = ("Node.js v", "Execution halted")
# `set -x` and CI runners show each command, whatever words it holds.
_PROMPTS = ("+", "$ ")
_LOGGED_FRAME = LazyPattern(r"\s*+at [\w.$<>/]++\(")
_QUOTED = attrgetter("quoted")
_T = TypeVar("_T")
_BARE_NAME = LazyPattern(r"E?\s*+[\w.:]{1,80}(?:Error|Exception):$")
_BY_LEVEL = {Level.ERROR: Strength.LOGGED, Level.FATAL: Strength.REPORTED}


def find_reports(rows: list[Row]) -> list[Report]:
    """List the reports in the order in which they end.

    Streams and processes interleave their lines, so each one's rows are read on their own.
    """
    channels: dict[tuple[str | None, str], list[Row]] = defaultdict(list)
    for row in rows:
        channels[row.line.stream, row.source].append(row)
    scanner = _Scanner()
    reports = [report for channel in channels.values() for report in scanner.scan(channel)]
    unknown = sorted(scanner.unknown, key=lambda place: -place[0][place[1]].index)
    unknown = _first(_WORDED_ROWS, unknown, lambda place: place[0][place[1]])
    reports += _first(_LAST_REPORTS, filter(None, starmap(_by_wording, unknown)), _QUOTED)
    reports = [r for r in reports if r.quoted.body.strip() and not r.quoted.is_warning]
    reports.sort(key=lambda report: report.rows[-1].index)
    # Any of a pod's processes may be the one that crashed first.
    kept = {report for report in reports if report.strength is Strength.CRASH}
    lesser = [report for report in reports if report not in kept]
    kept.update(_first(_LAST_REPORTS, reversed(lesser), _QUOTED))
    strong = (report for report in lesser if report.check or report.strength > Strength.LOGGED)
    kept.update(_first(_FIRST_REPORTS, strong, _QUOTED))
    reports = [report for report in reports if report in kept]
    for report in reports:
        report.role = role_of(report.quoted, report.strength >= Strength.TRACE) or Role.CAUSE
        # A trace below "job aborted" is the program's own account of its end.
        if (said := report.introduction) and said.level >= Level.ERROR and ends_program(said):
            report.certain = True
    return reports


def _first(count: int, items: Iterable[_T], row_of: Callable[[_T], Row]) -> list[_T]:
    """Take so many items, or fewer if their rows are wide."""
    taken, room = [], count * ORDINARY_CHARS
    for item in items:
        taken.append(item)
        if (room := room - cost_of(row_of(item).message)) <= 0:
            break
    return taken


class _Scanner:
    def __init__(self) -> None:
        self.unknown: list[tuple[list[Row], int]] = []  # where the general rule may apply
        self._rules_that_fit = cache(rules_that_fit)  # logs repeat their shapes
        self._may_complain = cache(may_complain)

    def scan(self, rows: list[Row]) -> Iterator[Report]:
        read_until, in_warning = -1, False
        for at, row in enumerate(rows):
            if row.index <= read_until or not row.body:
                continue
            continues = row.is_indented or row.body.startswith("In ")  # as R's warnings do
            in_warning = row.level is Level.WARNING or (in_warning and continues)
            if row.level in (Level.INFO, Level.WARNING) or row.body.startswith(_PROMPTS):
                continue
            if row.body.endswith(" ... ok"):  # unittest shows a test's docstring
                continue
            if "traceback (" in row.shape and python_traces.HEADER.match(row.body):
                report = python_traces.read_traceback(rows, at)
            elif rule := self._rule_for(rows, at):
                report = _by_rule(rows, at, rule)
            else:
                report = None
                suspect = row.level or (not in_warning and self._may_complain(row.shape))
                if suspect and not row.is_native_frame:
                    self.unknown.append((rows, at))
            if report:
                said = report.quoted.body
                if "NCCL error" in said and "remote process" not in said:
                    _quote_nccl_detail(report, rows, at)
                read_until = report.rows[-1].index
                yield report

    def _rule_for(self, rows: list[Row], at: int) -> Rule | None:
        row = rows[at]
        for rule in self._rules_that_fit(row.shape):
            if rule.pattern.match(row.body):
                return rule
        may_be_message = not (row.is_indented or row.body.endswith(":") or row.body[0] in "#`")
        return ANY_TRACE if may_be_message and is_frame(rows, at + 1) else None


def _by_rule(rows: list[Row], at: int, rule: Rule) -> Report:
    sums_up = rule.reader is runner_readers.failed_test and role_of(rows[at]) is Role.TALLY
    report = _read(rows, at, report_readers.single if sums_up else rule.reader, rule.strength)
    report.certain, report.background, report.check = rule.certain, rule.background, rule.check
    if rule.check is Check.NAMED:
        _weigh_failed_test(report, rows[at], rule)
    elif rule.strength is Strength.REPORTED and _points_at_code(report):
        report.check = report.check or Check.STATED
    has_frames = rule.reader is report_readers.stack_trace and len(report.rows) > 1
    if report.rows[-1].body.startswith(_FINAL_FOOTERS):
        report.strength, report.certain = Strength.CRASH, True
    elif has_frames and rule.strength < Strength.TRACE:
        report.strength, report.introduction = Strength.TRACE, rows[at - 1] if at else None
    return report


def _points_at_code(report: Report) -> bool:
    """Whether a plain "error:" is a compiler's, with an arrow to the place as rustc draws it."""
    return any(row.body.lstrip().startswith("--> ") for row in report.rows[1:2])


def _weigh_failed_test(report: Report, heading: Row, rule: Rule) -> None:
    """A failed test counts for more if its reader found a message for it."""
    is_list = rule.reader is runner_readers.failure_list
    if report.quoted is heading:
        if is_list:
            report.check, report.certain = None, False
    elif not is_list or runner_readers.states_failure(report.rows, report.quoted):
        report.check, report.strength = Check.STATED, Strength.REPORTED


def _quote_nccl_detail(report: Report, rows: list[Row], at: int) -> None:
    """NCCL's errors name only a kind. The row below "Last error:" says what happened."""
    start = rows.index(report.quoted, max(at - 1, 0))
    for index in range(start + 1, min(start + 4, len(rows) - 1)):
        if rows[index].body == "Last error:" and rows[index + 1].body:
            report.quoted, last = rows[index + 1], report.rows[-1]
            report.rows += [row for row in rows[start : index + 2] if row.index > last.index]
            return


def _by_wording(rows: list[Row], at: int) -> Report | None:
    """The general rule, for a row of no known format: its level, or else its words."""
    row = rows[at]
    if not row.level:
        if not complains(row):
            return None
        is_heading = row.body.endswith(":")
        reader = report_readers.with_details if is_heading else report_readers.single
        return _read(rows, at, reader, Strength.HINT)
    # automake counts its errors in this form, and sbt gives each frame a level.
    if row.message in ("", "0") or _LOGGED_FRAME.match(row.message):
        return None
    return _read(rows, at, report_readers.with_details, _BY_LEVEL[row.level])


def _read(rows: list[Row], at: int, reader: report_readers.Reader, strength: Strength) -> Report:
    quoted, end = reader(rows, at)
    # A long message goes below the name of its exception.
    if _BARE_NAME.match(rows[quoted].body) and quoted < end and not is_frame(rows, quoted + 1):
        quoted += bool(rows[quoted + 1].body.strip("E "))
    return Report(rows[quoted], rows[min(at, quoted) : end + 1], strength)
