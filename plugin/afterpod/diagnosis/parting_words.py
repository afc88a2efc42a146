"""A last line with no error word in it that still says why, as `sys.exit("...")` prints."""

from afterpod.diagnosis import aftermath
from afterpod.diagnosis.aftermath import Output
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.roles import complains
from afterpod.diagnosis.window import Row

_WORDS = LazyPattern(r"[^\s+#>$\[{(=*-]\S*+ ++\S")
_PROGRESS = LazyPattern(
    r"^(?:\S++ )?(?!nothing|missing|something|training |string)[a-z]{2,20}ing\b",
    r"^(?!expected|need|required)[a-z]{2,20}ed\b|^(?:wrote|sent|built|took|epoch|step|best)\b",
    r"\b(?:done|completed?|finished|ready|started|ok|written|passed|saved|bye)\b",
    r"\d%\||\.\.\.$|\d/\d|^\S++ \d++:? [a-z]{2,20}(?:ed|en)\b|\w=\S++ \w++=|^(?:real|user|sys)\s",
)
_OBJECTION = words(
    r"no\b|not\b|nothing|never|only \d|expected|too \w|at (?:least|most)|below|exceed|empty|need",
    r"but\b|please|stale|already|unknown|bad\b|wrong|diverged|nan\b|requir|usage:|want \d",
)
_NOTHING_WRONG = words(
    r"(?:no|0|zero|without) (?:\w++ )?(?:error|fail|problem|issue|warning|change|diff|more|new)",
    r"^ok\b",
    r"nothing to (?:do|commit)|up.to.date|as expected|succe|(?:errors?|failed|failures?)\W{1,3}0\b",
)


def parting_words(output: Output, end: int) -> Row | None:
    """Find such a line just above the row at index `end`, or just above a shutdown."""
    rows = output.between(end - aftermath.WORK_SAMPLE_ROWS, end)
    if not rows:
        return None
    candidates = [rows[-1]]
    on_stderr = next((row for row in reversed(rows) if row.line.stream == "stderr"), None)
    if on_stderr and not aftermath.without_backlog(rows[rows.index(on_stderr) + 1 :], on_stderr):
        candidates.insert(0, on_stderr)
    start = len(rows)
    while start and aftermath.tidies(rows[start - 1]):
        start -= 1
    if 0 < start < len(rows) and any(map(aftermath.closes, rows[start:])):
        candidates.append(rows[start - 1])
    return next((row for row in candidates if _stands_out(row, output)), None)


def last_attempt(output: Output, end: int) -> Row | None:
    """Find the warning that tells why the last try failed, just above "giving up"."""
    rows = output.between(end - 2, end)
    return next((row for row in reversed(rows) if row.is_warning and complains(row)), None)


def _stands_out(row: Row, output: Output) -> bool:
    text = row.message.lower()
    if row.level or not _WORDS.match(row.body) or output.rows_like(row) > 1:
        return False
    if aftermath.CARRYING_ON.search(text) or _NOTHING_WRONG.search(text):
        return False
    objects, progress = bool(_OBJECTION.search(text)), bool(_PROGRESS.search(text))
    if row.line.stream != "stderr":
        return objects and not progress
    others = output.between(row.index - aftermath.WORK_SAMPLE_ROWS, row.index)
    if others and others[-1].is_warning and others[-1].message == others[-1].body and not objects:
        return False  # the rest of a warning that no logger wrote
    # All else is a logger's or went to stdout, so this line was written some other way.
    apart = all(r.level or r.line.stream == "stdout" or r.is_indented for r in others)
    return objects or (apart and not progress and text.count(" ") > 2)
