"""Candidates that no error word marks, and that only the way in which the log ends makes one."""

from collections.abc import Iterator

from afterpod.diagnosis.candidates import Candidate, Role, Strength
from afterpod.diagnosis.formats import builds, prose
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.transcript import (
    CARRYING_ON,
    WORK_SAMPLE_ROWS,
    Transcript,
    closes,
    tidies,
    without_backlog,
)
from afterpod.diagnosis.window import LogRow

_SENTENCE = LazyPattern(r"[^\s+#>$\[{(=*-]\S*+ ++\S")
_ADVICE = LazyPattern(r"(?:Please|Run|Try|See|To|Use) ")
_INSTRUCTION = LazyPattern(r"\s*+Please (?:run|re-?run|update|commit|fix|add|install|set) ")
_INSTRUCTION_ROWS = 8
# The answer to such a step is news, whatever its words.
_CHECKING = words(r"looking for|searching|(?:check|validat|verify|compar|resolv)ing\b")
_PLACE = LazyPattern(r"[^\s:]{1,200}+:\d++\S*+ (?i:warning)")


def last_words(transcript: Transcript, ending: list[Candidate]) -> Iterator[Candidate]:
    """`ending` is the candidates that no work followed, earliest first."""
    if warning := _fatal_warning(transcript):
        yield Candidate(warning, [warning], Strength.LOGGED, certain=True)
    end = ending[0].start if ending else len(transcript.rows)
    rows = transcript.between(end - WORK_SAMPLE_ROWS, end)
    said: list[LogRow] = []
    if any(each.role is Role.WRAPPER for each in ending):  # the last try, above "giving up"
        tries = transcript.between(end - 2, end)[::-1]
        said += (row for row in tries if row.is_warning and prose.complains(row.message))
    said += (row for row in _last_rows(rows) if _is_reason(row, transcript, bool(ending)))
    if ending:
        said += (row for row in rows[-_INSTRUCTION_ROWS:] if _INSTRUCTION.match(row.body))
    yield from (Candidate(row, [row], Strength.NEUTRAL) for row in said[:1])


def _last_rows(rows: list[LogRow]) -> list[LogRow]:
    """The last row of stderr, of all, and before a shutdown."""
    last = rows[-2:] if rows and _ADVICE.match(rows[-1].message) else rows[-1:]
    on_stderr = next((row for row in reversed(rows) if row.line.stream == "stderr"), None)
    if on_stderr and not without_backlog(rows[rows.index(on_stderr) + 1 :], on_stderr):
        last.insert(0, on_stderr)
    start = len(rows)
    while start and tidies(rows[start - 1]):
        start -= 1
    return [*last, rows[start - 1]] if start and any(map(closes, rows[start:])) else last


def _is_reason(row: LogRow, transcript: Transcript, announced: bool) -> bool:
    """Whether a row reads like a reason. It is `announced` if word of a failure follows it."""
    text = row.message.lower()
    if row.level or not _SENTENCE.match(row.body) or transcript.rows_like(row) > 1:
        return False
    if CARRYING_ON.search(text.removesuffix(" instead")) or prose.NOTHING_WRONG.search(text):
        return False
    objects, doubts = bool(prose.OBJECTION.search(text)), bool(prose.DOUBT.search(text))
    progress = bool(prose.PROGRESS.search(text))
    if row.line.stream != "stderr":
        return (objects or (doubts and not progress)) if announced else (objects and not progress)
    if objects:
        return True
    others = transcript.between(row.index - WORK_SAMPLE_ROWS, row.index)
    above = others[-1] if others else None
    if above and above.is_warning and above.message == above.body and above.body[0] != "[":
        return False  # the rest of a warning that no logger wrote
    # All else is a logger's or went to stdout, so this line was written some other way.
    apart = all(r.level or r.line.stream == "stdout" or r.is_indented for r in others)
    if doubts:
        return apart or not progress
    checked = bool(above and _CHECKING.search(above.shape))
    return apart and (checked or announced) and not progress and text.count(" ") > 2


def _fatal_warning(transcript: Transcript) -> LogRow | None:
    """Find the first warning of a build that says that it fails on warnings."""
    rows = transcript.rows
    said = (row for row in reversed(rows) if "warn" in row.shape or "-werror." in row.shape)
    strict = next((row for row in said if builds.STRICT.search(row.shape)), None)
    if not strict or transcript.has_main_loop(strict.index):
        return None
    warnings = [row for row in rows[: strict.index] if row.is_warning and not row.is_indented]
    first = min(warnings, key=lambda row: not _PLACE.match(row.body), default=None)
    return first and rows[first.index + first.body.endswith("arning:")]
