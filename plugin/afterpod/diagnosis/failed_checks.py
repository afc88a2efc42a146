"""Picks the compile error, lint finding or failed test that failed a build.

A build goes on after these, and its tests log errors of their own. So their place in the log says
little, and the rules for a program that dies of an error do not apply.
"""

from itertools import islice

from afterpod.diagnosis.aftermath import Output, tidies
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.reports import SUMMARIES, Check, Report, Role, Strength
from afterpod.diagnosis.roles import says_nothing
from afterpod.diagnosis.runner_readers import PASSED_TEST, ends_a_clean_run
from afterpod.diagnosis.window import Row

# Each costs a look at what follows it.
_CANDIDATES = 8
# How far below a failed test's name its own output may lie.
_OUTPUT_ROWS = 30

# So many rows after a build's last word of failure are other work, and no footer.
_FOOTER_ROWS = 40

_CHECKS = words(
    r"(?<![/.])(?:tests?|specs?|examples?|suites?|compil\w*+|build(?:ing)?|\w*lint|checks?|task"
    r"|passed|npm|make)\b(?![/.]\w)"
)
_FAILED = words(r"fail|errors?\b(?!:)|err!|unsuccess|did not (?:pass|succeed)")
_TEST_COUNT = words(r"\d++ (?:failed|failing|failures?)\b|tests?\b|^fail\s")
_STRICT = words(
    r"warnings? (?:\w++ )?treated as errors|warnings? in strict mode|found too many warnings",
    r"warnings-as-errors|(?:failing|failed) due to (?:-werror|warnings)|treating warnings as",
)
_PLACE = LazyPattern(r"[^\s:]{1,200}+:\d++\S*+ (?i:warning)")


def failed_check(
    reports: list[Report], episode: list[Report], best: Report | None, output: Output
) -> Report | None:
    """Find the first failed check, unless `best`, of the last episode, is a failure of its own."""
    if any(report.role is Role.FALLOUT for report in episode):
        return None
    tallied = max((r.quoted.index for r in reports if r.role is Role.TALLY), default=-1)
    announced = any(report.role in SUMMARIES or report.check for report in episode)
    explained = best is not None and best.role not in SUMMARIES and not is_about_checks(best)

    def counts(report: Report) -> bool:
        """Whether the rest of the log agrees that a check failed the build."""
        if report.certain or report.quoted.index < tallied:
            return True
        if report.check is Check.STATED:
            return announced or best is None
        return announced and (report.check is Check.LOCATED or not explained)

    checks = [r for r in reports if r.check and r.role not in SUMMARIES - {Role.WRAPPER}]
    checks = list(filter(counts, checks))
    if not checks:
        return None
    last_word = max(tallied, checks[-1].rows[-1].index)
    if best and _is_later_failure(best, last_word):
        return None
    if not any(report.role is Role.STEP for report in episode) and _worked_on(last_word, output):
        return None
    # SQL scripts often create what may be there already, and go on.
    checks.sort(
        key=lambda r: (r.check, r.certain, "already exists" not in r.quoted.shape), reverse=True
    )
    standing = (report for report in checks[:_CANDIDATES] if not output.excuses(report))
    first = next(standing, checks[0] if checks[0].quoted.index < tallied else None)
    if first and first.check is Check.NAMED:
        return _own_error(first, reports, output.rows, tallied) or first
    if first and first.check is Check.LOCATED and explained and best and not best.check:
        return None if best.strength >= Strength.REPORTED else first
    return first


def without_probes(reports: list[Report], output: Output) -> list[Report]:
    """Drop the checks that the job's real work came after, as DeepSpeed's probes for libraries."""
    tally = next((report for report in reversed(reports) if report.role is Role.TALLY), None)
    of_tests = tally and _TEST_COUNT.search(tally.quoted.message.lower())

    def is_probe(report: Report) -> bool:
        start = report.quoted.index
        # Tests may print such work too, and a job may name each failed item as it goes.
        if tally and (of_tests or (report.check is Check.NAMED and not says_nothing(tally))):
            start = max(start, tally.quoted.index)
        return output.has_main_loop(start)

    return [r for r in reports if not ((r.check or r.role is Role.TALLY) and is_probe(r))]


def _worked_on(start: int, output: Output) -> bool:
    """Whether more follows than a table of coverage, uploads and a few closing lines."""
    rows = output.between(start + 1, len(output.rows))
    work = (row for row in rows if not (row.is_indented or "|" in row.body or tidies(row)))
    return any(islice(work, _FOOTER_ROWS, None))


def _is_later_failure(report: Report, last_check: int) -> bool:
    if report.role in SUMMARIES or report.quoted.index <= last_check:
        return False
    timed_out = report.role is Role.SYMPTOM and report.certain
    return timed_out or (report.strength > Strength.LOGGED and not is_about_checks(report))


def is_about_checks(report: Report) -> bool:
    """Whether a report says that tests or a build failed."""
    text = report.quoted.message.lower()
    return bool(_CHECKS.search(text) and _FAILED.search(text))


def without_test_output(reports: list[Report], rows: list[Row]) -> list[Report]:
    """Drop the errors that tests printed in a run in which they all passed."""
    clean = next((row.index for row in reversed(rows) if ends_a_clean_run(row)), 0)
    failed = (r.quoted.index for r in reports if r.role is Role.TALLY and r.quoted.index < clean)
    start = max(failed, default=-1)
    return [r for r in reports if not start < r.quoted.index < clean or r.check or _is_death(r)]


def _is_death(report: Report) -> bool:
    return report.certain or bool(report.script)


def _own_error(named: Report, reports: list[Report], rows: list[Row], end: int) -> Report | None:
    """Find the error of a test that was only named: right below it, or after the last test."""
    start = named.quoted.index
    errors = [
        report
        for report in reports
        if report.quoted.index > start
        and (report.role is Role.CAUSE or (report.certain and report.quoted.index < end))
        and (report.strength >= Strength.TRACE or report.check is Check.LOCATED)
    ]
    if not errors:
        return None
    passed = [row.index for row in rows[start:] if PASSED_TEST.match(row.body)]
    own_until = min([start + _OUTPUT_ROWS, *passed[:1]])
    last_passed = passed[-1] if passed else start
    return next((r for r in errors if not own_until <= r.rows[0].index <= last_passed), None)


def fatal_warning(output: Output) -> Report | None:
    """Find the first warning of a build that says that it fails on warnings."""
    rows = output.rows
    said = (row for row in reversed(rows) if "warn" in row.shape or "-werror." in row.shape)
    if not (strict := next((row for row in said if _STRICT.search(row.shape)), None)):
        return None
    if output.has_main_loop(strict.index):
        return None
    warnings = [row for row in rows[: strict.index] if row.is_warning and not row.is_indented]
    first = next((row for row in warnings if _PLACE.match(row.body)), None)
    if not (first := first or next(iter(warnings), None)):
        return None
    quoted = rows[first.index + first.body.endswith("arning:")]
    return Report(quoted, rows[first.index : quoted.index + 1], Strength.REPORTED)
