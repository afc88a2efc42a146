"""Finds every error report in a window: by the table of formats, or else by the general rule."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from afterpod.diagnosis import python_traces, report_readers
from afterpod.diagnosis.reports import Report, Role, Strength
from afterpod.diagnosis.roles import complains, role_of
from afterpod.diagnosis.rules import ANY_TRACE, Rule, rules_that_fit
from afterpod.diagnosis.window import Level, Row

# Node and R print these only as they die.
_FINAL_FOOTERS = ("Node.js v", "Execution halted")
# `set -x` and CI runners show each command, whatever words it holds.
_PROMPTS = ("+", "$ ")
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
    return sorted(reports, key=lambda report: report.rows[-1].index)


class _Scanner:
    def __init__(self) -> None:
        self._rules_that_fit = cache(rules_that_fit)  # logs repeat their shapes

    def scan(self, rows: list[Row]) -> Iterator[Report]:
        read_until, in_warning = -1, False
        for at, row in enumerate(rows):
            if row.index <= read_until or not row.body:
                continue
            continues = row.is_indented or row.body.startswith("In ")  # as R's warnings do
            in_warning = row.level is Level.WARNING or (in_warning and continues)
            if row.level in (Level.INFO, Level.WARNING) or row.body.startswith(_PROMPTS):
                continue
            if "traceback (" in row.shape and python_traces.HEADER.match(row.body):
                report = python_traces.read_traceback(rows, at)
            elif rule := self._rule_for(rows, at):
                report = _by_rule(rows, at, rule)
            else:
                report = None if in_warning or row.is_native_frame else _by_wording(rows, at)
            if report:
                report.role = (
                    role_of(report.quoted, report.strength >= Strength.TRACE) or Role.CAUSE
                )
                read_until = report.rows[-1].index
                yield report

    def _rule_for(self, rows: list[Row], at: int) -> Rule | None:
        row = rows[at]
        for rule in self._rules_that_fit(row.shape):
            if rule.pattern.match(row.body):
                return rule
        if not row.is_indented and report_readers.is_frame(rows, at + 1):
            return ANY_TRACE
        return None


def _by_rule(rows: list[Row], at: int, rule: Rule) -> Report:
    report = _read(rows, at, rule.reader, rule.strength)
    report.certain, report.background, report.lasting = rule.certain, rule.background, rule.lasting
    has_frames = rule.reader is report_readers.stack_trace and len(report.rows) > 1
    if report.rows[-1].body.startswith(_FINAL_FOOTERS):
        report.strength, report.certain = Strength.CRASH, True
    elif has_frames and rule.strength < Strength.TRACE:
        report.strength, report.introduction = Strength.TRACE, rows[at - 1] if at else None
    return report


def _by_wording(rows: list[Row], at: int) -> Report | None:
    """The general rule, for a row of no known format: its level, or else its words."""
    row = rows[at]
    if not row.level:
        return Report(row, [row], Strength.HINT) if complains(row) else None
    if not row.message:
        return None
    return _read(rows, at, report_readers.with_details, _BY_LEVEL[row.level])


def _read(rows: list[Row], at: int, reader: report_readers.Reader, strength: Strength) -> Report:
    quoted, end = reader(rows, at)
    return Report(rows[quoted], rows[min(at, quoted) : end + 1], strength)
