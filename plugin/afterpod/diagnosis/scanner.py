"""Finds every candidate in a window: by the table of formats, or else by its level or words."""

from collections import defaultdict

from afterpod.diagnosis.candidates import Candidate, Check, Role, Strength
from afterpod.diagnosis.formats import layouts, orchestrators, prose, python, runtimes, unit_tests
from afterpod.diagnosis.formats.layouts import Format
from afterpod.diagnosis.formats.table import ROLE_PATTERNS, format_of, role_of
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.sampling import ORDINARY_CHARS, cost_of
from afterpod.diagnosis.window import ANNOTATION, Level, LogRow, as_relayed

# Weighing words is the costly step. In a log full of errors, the cause is among the first of a
# cascade or among the last.
_FIRST_CANDIDATES, _LAST_CANDIDATES = 20, 80
_WORDED_ROWS = 300
# Of a child's output, only the last rows count by their words alone.
_RELAYED_ROWS, _RELAYED_WORDED_ROWS, _QUOTED_WORDED_ROWS = 300, 5, 15
# `set -x` and CI runners show each command, and unittest each docstring, whatever its words.
_ECHO = LazyPattern(r"\+|\$ |.* \.\.\. ok$")
_LOGGED_FRAME = LazyPattern(r"\s*+at [\w.$<>/]++\(")
_BY_LEVEL = {Level.ERROR: Strength.LOGGED, Level.FATAL: Strength.REPORTED}
_HEADING = LazyPattern(
    r"^ *+$|^error in .*[ `)]:$|following .{0,80}:$",
    r"(?:errors?|exception|fatal|failed|failures?|tests|dependencies|occurred|build):"
    r"(?: \[[\w-]++\])?$",
)
_NO_MESSAGE = LazyPattern(
    r"\s*+(?:[#$] |at |File \"|\W*+$|(?:Original )?Traceback)|The above|During"
)


def find_candidates(rows: list[LogRow]) -> list[Candidate]:
    """List the candidates in the order in which they end, a child's before its parent's."""
    found = _scan(rows, len(rows))
    # A child's own error may be in what its parent logged, or in what it quotes below its own.
    parents = [each for each in found if each.role in Role.WRAPPER | Role.TALLY]
    for parent in [each for each in parents if each.end > each.quoted.index][-2:]:
        below = [row for row in parent.rows if row.index > parent.quoted.index and row.is_indented]
        margin = min((len(row.body) - len(row.body.lstrip()) for row in below), default=0)
        found += _scan([as_relayed(row, margin) for row in below], _QUOTED_WORDED_ROWS)
    if parents:
        logged = [row for row in rows[: parents[-1].start] if row.level is Level.INFO]
        relayed = _scan([as_relayed(row) for row in logged[-_RELAYED_ROWS:]], _RELAYED_WORDED_ROWS)
        # Mere words count only above a logged exception, as an Airflow operator's is.
        is_logged = parents[-2:][0].introduction
        found += (each for each in relayed if each.strength > Strength.HINT or is_logged)
    return sorted(found, key=lambda each: (each.end, -each.start))


def _scan(rows: list[LogRow], worded_rows: int) -> list[Candidate]:
    """Read the rows by their formats and levels, and so many of the last by their words too."""
    # Streams and processes interleave their lines, so each one's rows are read on their own.
    channels: dict[tuple[str | None, str], list[LogRow]] = defaultdict(list)
    for row in rows:
        channels[row.line.stream, row.source].append(row)
    unknown: dict[int, tuple[list[LogRow], int]] = {}
    found = [each for channel in channels.values() for each in _by_format(channel, unknown)]
    counted = (row for at, row in enumerate(reversed(rows)) if row.level or at < worded_rows)
    worded = [row for row in counted if row.index in unknown]
    found += filter(
        None, (_by_wording(*unknown[row.index]) for row in _first(_WORDED_ROWS, worded))
    )
    found = [each for each in found if each.quoted.body.strip() and not each.quoted.is_warning]
    found.sort(key=lambda each: each.end)
    strong = [each.quoted for each in found if each.check or each.strength > Strength.LOGGED]
    last = _first(_LAST_CANDIDATES, [each.quoted for each in reversed(found)])
    kept = {row.index for row in (*_first(_FIRST_CANDIDATES, strong), *last)}
    # Any of a pod's processes may be the one that crashed first.
    kept |= {e.quoted.index for e in found if e.strength is Strength.CRASH or _is_verdict(e.quoted)}
    found = [each for each in found if each.quoted.index in kept]
    for each in found:
        each.role = role_of(each.quoted, each.strength >= Strength.TRACE)
        # A trace below "job aborted" is the program's own account of its end.
        if (said := each.introduction) and said.level >= Level.ERROR:
            each.certain |= said.level is Level.FATAL or bool(prose.ENDING.search(said.shape))
    return found


def _first(count: int, rows: list[LogRow]) -> list[LogRow]:
    """Take so many rows, or fewer if they are wide."""
    room = count * ORDINARY_CHARS
    return [row for row in rows if (room := room - cost_of(row.message)) >= 0]


def _by_format(rows: list[LogRow], unknown: dict[int, tuple[list[LogRow], int]]) -> list[Candidate]:
    """Read one channel. Rows that may be errors of no known format are added to `unknown`."""
    found: list[Candidate] = []
    in_warning = has_failed = False
    for at, row in enumerate(rows):
        has_failed = has_failed or ANNOTATION in row.text
        if not row.body or (found and row.index <= found[-1].end):
            continue
        continues = row.is_indented or row.body.startswith("In ")  # as R's warnings do
        in_warning = row.is_warning or (in_warning and continues)
        if _is_verdict(row):
            if has_failed or not row.shape.startswith(orchestrators.NEXT_STEP):
                found.append(Candidate(row, [row], Strength.HINT))
            has_failed = False
        elif row.level in (Level.INFO, Level.WARNING) or _ECHO.match(row.body):
            continue
        elif "traceback (" in row.shape and python.HEADER.match(row.body):
            if traceback := python.read_traceback(rows, at):
                found.append(_with_message(traceback, rows))
        elif known := format_of(row) or _any_trace(rows, at):
            found.append(_with_message(_read(rows, at, known), rows))
        elif not row.is_native_frame and (
            row.level or (not in_warning and prose.may_complain(row.shape))
        ):
            unknown[row.index] = rows, at
    return found


def _is_verdict(row: LogRow) -> bool:
    marked = any(map(row.shape.__contains__, orchestrators.VERDICT_WORDS))
    return marked and bool(ROLE_PATTERNS[Role.VERDICT].search(row.message.lower()))


def _any_trace(rows: list[LogRow], at: int) -> Format | None:
    row = rows[at]
    is_other = (
        row.is_indented
        or row.body.endswith(":")
        or row.body.startswith(("#", "`", "at ", "file: "))
    )
    return runtimes.ANY_TRACE if not is_other and runtimes.is_frame(rows, at + 1) else None


def _read(rows: list[LogRow], at: int, known: Format) -> Candidate:
    sums_up = known is unit_tests.ANY_FAILED_TEST and role_of(rows[at]) in Role.TALLY
    quoted, end = (at, at) if sums_up else known.reader(rows, at)
    found = Candidate(rows[quoted], rows[min(at, quoted) : end + 1], known.strength)
    found.check, found.certain, found.background = known.check, known.certain, known.background
    second = found.rows[1].body.lstrip() if end > at else ""
    if known.check is Check.NAMED and quoted != at:
        if unit_tests.is_message(found.rows, found.quoted):
            found.check, found.strength = Check.STATED, Strength.REPORTED
    elif known.strength is Strength.REPORTED and second.startswith("--> "):  # as rustc points
        found.check = found.check or Check.STATED
    if rows[end].body.startswith(runtimes.FINAL_FOOTERS):
        found.strength, found.certain = Strength.CRASH, True
    elif known.reader is runtimes.stack_trace and known.strength < Strength.TRACE:  # noqa: SIM102
        if any(runtimes.is_frame(rows, index) for index in range(at, end + 1)):
            found.strength, found.introduction = Strength.TRACE, rows[at - 1] if at else None
    return found


def _by_wording(rows: list[LogRow], at: int) -> Candidate | None:
    row = rows[at]
    if row.level:
        # automake counts its errors in this form, and sbt gives each frame a level.
        if row.message in ("", "0") or _LOGGED_FRAME.match(row.message):
            return None
    elif not prose.complains(row.message):
        return None
    _, end = layouts.with_details(rows, at) if row.level or row.body.endswith(":") else (at, at)
    strength = _BY_LEVEL.get(row.level, Strength.HINT)
    return _with_message(Candidate(row, rows[at : end + 1], strength), rows)


def _with_message(found: Candidate, rows: list[LogRow]) -> Candidate:
    """Move the quotation from a mere heading to the message below it."""
    heading = found.quoted
    is_nccl = "NCCL error" in heading.body and "remote process" not in heading.body
    if not (is_nccl or heading.body.rstrip().endswith((":", "]"))):
        return found
    at = next(index for index, row in enumerate(rows) if row is heading)
    if is_nccl:  # its errors name only a kind, and have a heading of their own further down
        at = next((i for i in range(at, len(rows))[:4] if rows[i].body == "Last error:"), at)
    below = next((i for i in range(at + 1, len(rows))[:3] if rows[i].body.strip("E \t")), None)
    if below is None or _NO_MESSAGE.match(rows[below].body):
        return found
    # load_state_dict lists its errors with tabs.
    is_list = rows[below].body.startswith("\t") and rows[at].body.endswith(":")
    is_heading = is_list or _HEADING.search(rows[at].message.lower())
    if is_heading and role_of(heading) not in Role.TALLY | Role.LAUNCHER:
        end = below + layouts.with_details(rows[below : below + layouts.NEARBY_ROWS], 0)[1]
        found.quoted = rows[below]
        found.rows += [row for row in rows[at : end + 1] if row.index > found.end]
    return found
