"""The diagnosis of one container's run, from its last lines and its termination message."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from afterpod.diagnosis.candidates import Candidate, Role, Strength
from afterpod.diagnosis.features import KILLED, Features, features_of
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.peers import Peer, peer_of
from afterpod.diagnosis.ranking import is_eligible, ranked
from afterpod.diagnosis.scanner import find_candidates
from afterpod.diagnosis.signatures import signature_of
from afterpod.diagnosis.transcript import tidies
from afterpod.diagnosis.window import Level, LogLine, LogRow, read_window

# With the verdict and the advice, this fits one screen.
EXCERPT_LINES = 14
EXCERPT_LINE_CHARS = 300
OMITTED = "..."

# kubelet copies at most so many lines into a termination message.
_FALLBACK_LINES = 80
_OPENING_ROWS = 10
# Below a lost peer's error, these may name the peer.
_CONTEXT_ROWS = 11
_OWN_RANK = LazyPattern(r"\[rank(\d{1,7})\]")
_POINTERS = " ^~|"


@dataclass(frozen=True, slots=True)
class FoundError:
    line: str
    position: int | None  # the index of its line; None if it is from the termination message
    time: str | None
    excerpt: tuple[str, ...]  # holds the line; OMITTED stands for lines left out
    signature: str
    peer: Peer | None = None  # set if the error is about a failed connection
    rank: int | None = None  # of the process that printed it, if the line shows it
    is_final: bool = False  # it is no summary, symptom or guess that earlier lines might improve on


def diagnose(
    lines: Sequence[LogLine], termination_message: str | None = None, exit_code: int | None = None
) -> FoundError | None:
    """Find the error that ended a failed run, or return None if nothing says why it failed.

    `lines` are the log's last lines, oldest first. Only the window at their end is read.
    """
    rows = read_window(lines)
    logged = _best(rows, exit_code)
    finding = _finding(logged, rows) if logged else None
    texts = (termination_message or "").strip().split("\n")
    written = read_window([LogLine(text, stream="stderr") for text in texts if text])
    # With FallbackToLogsOnError the message is the log's end, and the log has more context.
    if not written or any(row.text == written[-1].text for row in rows[-_FALLBACK_LINES:]):
        return finding
    stated = _best(written, exit_code)
    if stated is None or (logged and (stated.role is not Role.CAUSE or _says_more(logged, stated))):
        return finding
    return replace(_finding(stated, written), position=None, time=finding.time if finding else None)


def is_ordinary(lines: Sequence[LogLine]) -> bool:
    """Whether lines show a program at work: neither failing, nor shutting down after a failure."""
    rows = read_window(lines)
    closing = sum(map(tidies, rows[:_OPENING_ROWS])) > _OPENING_ROWS // 2
    return not closing and _best(rows, 1) is None


def find_suspects(lines: Sequence[LogLine], exit_code: int | None) -> Iterator[FoundError]:
    """Yield guesses at the error, best first. A run that was killed from outside has none."""
    rows = read_window(lines)
    for each in [] if exit_code in KILLED else rank_candidates(rows, exit_code):
        if not each.is_summary:
            yield _finding(each.error, rows)


def rank_candidates(rows: list[LogRow], exit_code: int | None) -> list[Features]:
    return ranked(features_of(rows, find_candidates(rows), exit_code))


def _best(rows: list[LogRow], exit_code: int | None) -> Candidate | None:
    return next(
        (each.error for each in rank_candidates(rows, exit_code) if is_eligible(each)), None
    )


def _says_more(logged: Candidate, stated: Candidate) -> bool:
    return logged.role is Role.CAUSE and logged.strength > stated.strength


def _finding(error: Candidate, rows: list[LogRow]) -> FoundError:
    quoted, line = error.quoted, error.quoted.quotation.strip()
    message, *below = map(_masked_message, (quoted, *rows[quoted.index + 1 :][:_CONTEXT_ROWS]))
    rank = _OWN_RANK.search(quoted.source)
    is_definite = error.strength > Strength.HINT and not error.check
    return FoundError(
        line=line.lstrip("|: ") or line,
        position=quoted.position,
        time=quoted.line.time,
        excerpt=_excerpt(_surroundings(error, rows), quoted),
        signature=signature_of(message, error.frame),
        peer=peer_of(message, "\n".join(below)),
        rank=int(rank[1]) if rank else None,
        is_final=is_definite and error.role in Role.CAUSE | Role.PEER,
    )


def _masked_message(row: LogRow) -> str:
    shown = row.quotation
    return row.message if row.text.startswith(shown) else shown


def _surroundings(error: Candidate, rows: list[LogRow]) -> list[LogRow]:
    """The error's rows, with the line that introduced it and the rest of its message."""
    first, last = error.rows[0], error.rows[-1]
    before = []
    if error.introduction and error.introduction.level >= Level.ERROR:
        before = [error.introduction]
    elif error.strength < Strength.TRACE:
        before = rows[max(first.index - 2, 0) : first.index]
    after = []
    for row in rows[last.index + 1 : last.index + 5]:
        if error.strength >= Strength.TRACE and (
            row.level
            or not row.body
            or (row.source, row.line.stream) != (last.source, last.line.stream)
            or row.body.startswith(("wandb:", "Traceback"))
        ):
            break
        after.append(row)
    return [*before, *error.rows, *after]


def _excerpt(rows: list[LogRow], quoted: LogRow) -> tuple[str, ...]:
    """Cut the rows to EXCERPT_LINES around the quoted one."""
    rows = [row for row in rows if row is quoted or row.body.strip(_POINTERS + "│")]
    start, end = 0, len(rows)
    if len(rows) > EXCERPT_LINES:
        at = next(index for index, row in enumerate(rows) if row is quoted)
        room = EXCERPT_LINES - 2
        # Python prints the frames above the message, and most others below it.
        above = room - 1 if at and rows[at - 1].body.lstrip()[:3] not in ("at ", "...") else 2
        start = max(min(at - above, len(rows) - room), 0)
        end = start + room
    texts = [row.quotation[:EXCERPT_LINE_CHARS] for row in rows[start:end]]
    return (*[OMITTED] * (start > 0), *texts, *[OMITTED] * (end < len(rows)))
