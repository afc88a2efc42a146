"""What a format is, and the readers for the layouts that many formats share.

A reader gets the rows of one process and stream, and the index at which its format matched. It
returns the indexes of the row to quote and of the error's last row.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from afterpod.diagnosis.candidates import Check, Strength
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.window import LogRow

Reader = Callable[[list[LogRow], int], tuple[int, int]]

# How far below a heading its message may lie.
NEARBY_ROWS = 12

DETAIL = LazyPattern(
    r"(?:DETAIL|HINT|CONTEXT|LINE \d++|QUERY|hint|note|help):|%? *+\d*+ ++\||\.\.\.$",
    r"(?:Try|See|Run) .{0,80}--help",
)


def block_end(
    rows: list[LogRow], start: int, more: LazyPattern | None = None, indent: int = 0
) -> int:
    """Find the last of the rows that are indented past `indent` or match `more`, across blanks."""
    end = start
    for index in range(start + 1, len(rows)):
        row = rows[index]
        inside = row.is_indented and not (indent and row.body[: indent + 1].strip())
        if row.body and not (inside or (more and more.match(row.body))):
            break
        if row.body:
            end = index
        elif index - end > 2:
            break
    return end


def single(rows: list[LogRow], start: int) -> tuple[int, int]:
    return start, start


def with_details(rows: list[LogRow], start: int) -> tuple[int, int]:
    """The message, then a few indented rows."""
    return start, start + block_end(rows[start : start + NEARBY_ROWS], 0, DETAIL)


def message_below(rows: list[LogRow], start: int) -> tuple[int, int]:
    """A heading, such as a test's name, and the message in the next row that holds any."""
    for index in range(start + 1, min(start + 4, len(rows))):
        if rows[index].body.strip():
            return index, block_end(rows, index)
    return start, start


def message_above(rows: list[LogRow], start: int) -> tuple[int, int]:
    return max(start - 1, 0), block_end(rows, start, DETAIL)


def first_below(*alternatives: str, more: str | None = None) -> Reader:
    """Make a reader that quotes the first nearby row that matches, or else the heading."""
    wanted, continued = LazyPattern(*alternatives), LazyPattern(more) if more else None

    def read(rows: list[LogRow], start: int) -> tuple[int, int]:
        nearby = range(start + 1, min(start + NEARBY_ROWS, len(rows)))
        quoted = next((index for index in nearby if wanted.match(rows[index].body)), start)
        return quoted, block_end(rows, quoted, continued)

    return read


def last_cause(cause: str, more: str) -> Reader:
    """Make a reader for a trace that lists its causes outermost first, and quote the last."""
    wanted, continued = LazyPattern(cause), LazyPattern(cause, more)

    def read(rows: list[LogRow], start: int) -> tuple[int, int]:
        end = block_end(rows, start, continued)
        causes = (index for index in range(end, start, -1) if wanted.match(rows[index].body))
        return next(causes, start), end

    return read


def followed_by(more: str) -> Reader:
    """Make a reader for a message that comes first, above frames that match `more`."""
    continued = LazyPattern(more)
    return lambda rows, start: (start, block_end(rows, start, continued))


class Format(NamedTuple):
    # A row's shape must hold one of these words, separated by `|`, which spares most rows the
    # pattern. It must begin with one that is marked `^`, apart from indentation.
    keywords: str
    pattern: str  # matched at the start of a row's body
    reader: Reader = with_details
    strength: Strength = Strength.REPORTED
    check: Check = Check.NONE
    certain: bool = False
    background: bool = False


crash = partial(Format, strength=Strength.CRASH, certain=True)
dead_thread = partial(Format, strength=Strength.CRASH, background=True)
stated = partial(Format, check=Check.STATED)
located = partial(Format, check=Check.LOCATED)
