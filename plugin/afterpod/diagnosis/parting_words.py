"""A last line with no error word in it that still says why, as `sys.exit("...")` prints."""

from afterpod.diagnosis import aftermath
from afterpod.diagnosis.aftermath import Output
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.roles import UNWANTED, complains
from afterpod.diagnosis.window import Row

_WORDS = LazyPattern(r"[^\s+#>$\[{(=*-]\S*+ ++\S")
_PROGRESS = LazyPattern(
    r"^(?:\S++ )?(?!nothing|missing|something|training |string)[a-z]{2,20}ing\b",
    r"^(?!expected|need|required)[a-z]{2,20}ed\b|^(?:wrote|sent|built|took|epoch|step|best)\b",
    r"\b(?:done|completed?|finished|ready|started|ok|written|passed|saved|bye)\b",
    r"\d%\||\.\.\.$|\d/\d|^\S++ \d++:? [a-z]{2,20}(?:ed|en)\b|\w=\S++ \w++=|^(?:real|user|sys)\s",
)
# These object to something wherever they stand.
_OBJECTION = words(
    r"^no\b|nothing|never|only \d|expected|too \w|at (?:least|most)|below|exceed|please|unknown",
    r"(?:is|are|was|were|has|have|does|do|did|will) (?:not?\b|empty|stale)|not enough|bad\b|wrong",
    r"diverged|nan\b(?!\D{1,8}0\b)|requir|usage:|want \d",
    r"(?<=[a-z]\. )(?:run|re-?run|set|pass|specify|provide|fix) |out of date",
)
# These are as common in a summary, so they count only on stderr or above the word of a failure.
_DOUBT = words(
    r"no\b|not\b|\w+n't|none\b|neither|empty|need|but\b|stale|already|another|without|lacks?\b",
    r"(?:has|have|holds|found|got|returned|matche[sd]) (?:0|zero)\b|only\b|should|must|wants?\b",
    r"(?:under|over|above|past|outside|beyond|short of) (?:the|its|\d)|\w++ than\b|threshold|limit",
    r"expired|differ|disagree|conflict|incom|incons|insuff|un(?:set|avail|reach|read|health|fin)",
    r"out of|used up|exhausted|is (?:closed|full|locked|held|down|gone|absent|\d++ \w++ old)",
    r"went (?:up|down)|\d.{0,60}(?:,| and) (?:this|the) \D{1,40}\d|, stopping|overdue",
    r"drift|outdated|rejected|blocked|disabled|truncated|malformed|duplicate|(?:dropp|fell)\w*+ to",
    r"(?:^|[;:,] )(?:set|pass|use|run|re-?run|give|specify|provide|choose|try|fix|ask) ",
)
_ADVICE = LazyPattern(r"(?:Please|Run|Try|See|To|Use) ")
# The answer to such a step is news, whatever its words.
_CHECKING = words(r"looking for|searching|(?:check|validat|verify|compar|resolv)ing\b")
_NOTHING_WRONG = words(
    r"(?:no|0|zero|without) (?:\w++ )?(?:error|fail|problem|issue|warning|change|diff|more|new)",
    r"^ok\b|^all\b|^debconf: |\d++ not \w+ed\b|within (?:the|its)|looks? (?:good|fine)",
    r"recommended|should probably|(?:none|nothing) (?:\w++ )?(?:failed|wrong)",
    rf"no (?:\w++ )?(?:{UNWANTED})",
    r"nothing to (?:do|commit)|up.to.date|as expected|succe|(?:errors?|failed|failures?)\W{1,3}0\b",
)


def parting_words(output: Output, end: int) -> Row | None:
    """Find such a line just above the row at index `end`, or just above a shutdown."""
    rows = output.between(end - aftermath.WORK_SAMPLE_ROWS, end)
    if not rows:
        return None
    candidates = rows[-2:] if _ADVICE.match(rows[-1].message) else [rows[-1]]
    on_stderr = next((row for row in reversed(rows) if row.line.stream == "stderr"), None)
    if on_stderr and not aftermath.without_backlog(rows[rows.index(on_stderr) + 1 :], on_stderr):
        candidates.insert(0, on_stderr)
    start = len(rows)
    while start and aftermath.tidies(rows[start - 1]):
        start -= 1
    if 0 < start < len(rows) and any(map(aftermath.closes, rows[start:])):
        candidates.append(rows[start - 1])
    announced = end < len(output.rows)
    return next((row for row in candidates if _stands_out(row, output, announced)), None)


def last_attempt(output: Output, end: int) -> Row | None:
    """Find the warning that tells why the last try failed, just above "giving up"."""
    rows = output.between(end - 2, end)
    return next((row for row in reversed(rows) if row.is_warning and complains(row)), None)


def _stands_out(row: Row, output: Output, announced: bool) -> bool:
    """Whether a row reads like a reason. It is `announced` if word of a failure follows it."""
    text = row.message.lower()
    if row.level or not _WORDS.match(row.body) or output.rows_like(row) > 1:
        return False
    if aftermath.CARRYING_ON.search(text.removesuffix(" instead")) or _NOTHING_WRONG.search(text):
        return False
    objects, doubts = bool(_OBJECTION.search(text)), bool(_DOUBT.search(text))
    progress = bool(_PROGRESS.search(text))
    if row.line.stream != "stderr":
        return (objects or (doubts and not progress)) if announced else (objects and not progress)
    others = output.between(row.index - aftermath.WORK_SAMPLE_ROWS, row.index)
    if objects:
        return True
    above = others[-1] if others else None
    if above and above.is_warning and above.message == above.body and above.body[0] != "[":
        return False  # the rest of a warning that no logger wrote
    # All else is a logger's or went to stdout, so this line was written some other way.
    apart = all(r.level or r.line.stream == "stdout" or r.is_indented for r in others)
    if doubts:
        return apart or not progress
    checked = bool(above and _CHECKING.search(above.shape))
    return apart and (checked or announced) and not progress and text.count(" ") > 2
