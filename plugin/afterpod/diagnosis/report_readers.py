"""Readers for the layouts of error reports: where each ends, and which of its rows says why.

A reader gets the rows of one process and stream, and the index at which a rule matched. It
returns the indexes of the row to quote and of the report's last row.
"""

from collections.abc import Callable

from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.window import Row

Reader = Callable[[list[Row], int], tuple[int, int]]

# How far below a heading its message may lie.
_NEARBY_ROWS = 12


def _block_end(rows: list[Row], start: int, more: LazyPattern | None = None) -> int:
    """Find the last of the rows that are indented or match `more`, across blank rows."""
    end = start
    for index in range(start + 1, len(rows)):
        row = rows[index]
        if row.body and not (row.is_indented or (more and more.match(row.body))):
            break
        if row.body:
            end = index
        elif index - end > 2:
            break
    return end


def single(rows: list[Row], start: int) -> tuple[int, int]:
    return start, start


_DETAIL = LazyPattern(r"(?:DETAIL|HINT|CONTEXT|LINE \d++|QUERY|hint|note|help):|\d++ ++\||\.\.\.$")


def with_details(rows: list[Row], start: int) -> tuple[int, int]:
    """The message, then a few indented rows. A message that ends in a colon continues below."""
    nearby = rows[start : start + _NEARBY_ROWS]
    end = _block_end(nearby, 0, _DETAIL)
    bare = not rows[start].message.strip() or rows[start].message.lower() in ("error:", "fatal:")
    return start + (bare and end > 0 and bool(nearby[1].body)), start + end


def message_below(rows: list[Row], start: int) -> tuple[int, int]:
    """A heading, such as a test's name, and the message in the next row that holds any."""
    for index in range(start + 1, min(start + 4, len(rows))):
        if rows[index].body.strip():
            return index, _block_end(rows, index)
    return start, start


def message_above(rows: list[Row], start: int) -> tuple[int, int]:
    return max(start - 1, 0), _block_end(rows, start)


def first_below(*alternatives: str, more: str | None = None) -> Reader:
    """Make a reader that quotes the first nearby row that matches, or else the heading."""
    wanted, continued = LazyPattern(*alternatives), LazyPattern(more) if more else None

    def read(rows: list[Row], start: int) -> tuple[int, int]:
        nearby = range(start + 1, min(start + _NEARBY_ROWS, len(rows)))
        quoted = next((index for index in nearby if wanted.match(rows[index].body)), start)
        return quoted, _block_end(rows, quoted, continued)

    return read


def last_cause(cause: str, more: str) -> Reader:
    """Make a reader for a trace that lists its causes outermost first, and quote the last."""
    wanted, continued = LazyPattern(cause), LazyPattern(cause, more)

    def read(rows: list[Row], start: int) -> tuple[int, int]:
        end = _block_end(rows, start, continued)
        causes = (index for index in range(end, start, -1) if wanted.match(rows[index].body))
        return next(causes, start), end

    return read


def followed_by(more: str) -> Reader:
    """Make a reader for a message that comes first, above frames that match `more`."""
    continued = LazyPattern(more)
    return lambda rows, start: (start, _block_end(rows, start, continued))


# As Cargo and anyhow print them.
cause_list = last_cause(r" {2,4}(?:\d++: )?(?!at |-->|[|=]|\d++ ++\|)\S", r"Caused by:$")

_FRAME = LazyPattern(r"\s++at (?:.*[:(]|\S++$)")
_caused_by = last_cause(
    r"Caused by: |\s*+\[cause\]: |\s*+---> |\s++cause: \w*Error|\s++\[errors\]: \[\s*+\w",
    r"[}\]]|Node\.js v\d|Require stack:|- /|Emitted 'error' event",
)


def is_frame(rows: list[Row], at: int) -> bool:
    return at < len(rows) and rows[at].is_indented and bool(_FRAME.match(rows[at].body))


def _first_frame(rows: list[Row], start: int) -> int | None:
    """Find the first `at ...` frame of the JVM, Node or .NET, below a message of several rows."""
    for index in range(start + 1, min(start + _NEARBY_ROWS, len(rows))):
        if _FRAME.match(rows[index].body):
            return index
        if rows[index].level or "Error" in rows[index].body or "Exception" in rows[index].body:
            return index if rows[index].body.lstrip().startswith(("Caused by", "--->")) else None
    return None


def stack_trace(rows: list[Row], start: int) -> tuple[int, int]:
    """A trace of the JVM, Node or .NET, whose innermost cause comes last."""
    if any(row.body == "Caused by:" for row in rows[start + 1 : start + 3]):
        return cause_list(rows, start)
    quoted, end = start, start
    while (frame := _first_frame(rows, end)) is not None:
        cause, end = _caused_by(rows, frame - 1)
        quoted = cause if cause >= frame else quoted
        if cause != end:  # else the cause's message goes on, above its frames
            break
    return quoted, end


_R_FOOTER = LazyPattern(
    r"Calls: |In addition: |In \w|\d++: In |Execution halted|Backtrace:|Caused by "
    r"|[!\u2139✖] "
)


def r_error(rows: list[Row], start: int) -> tuple[int, int]:
    """R moves a long message to the next row, and rlang marks each cause with `!`."""
    end = _block_end(rows, start, _R_FOOTER)
    marked = (index for index in range(end, start, -1) if rows[index].body.startswith("! "))
    below = rows[start].body.endswith(":") and end > start
    if "cannot open the connection" in rows[start + below].body:  # the warning names the file
        nearby = range(end, min(end + 4, len(rows)))
        if named := next(
            (i for i in nearby if "cannot open " in rows[i].body and i > start + below), 0
        ):
            return named, _block_end(rows, named, _R_FOOTER)
    return next(marked, start + below), end


_NPM_FIELD = LazyPattern(
    r"npm \S++(?:$| (?:code (?!ELIFECYCLE)|(?:errno|syscall|path|argv|node|npm|Linux|Darwin) ))"
)


_NPM_RELAYED_ERROR = LazyPattern(r"npm \S++ (?!command ).*(?:[Ee]rror:|not found|No such file)")


def npm_error(rows: list[Row], start: int) -> tuple[int, int]:
    """npm puts the same prefix on its fields, its message and its advice."""
    end = start
    while end + 1 < len(rows) and (rows[end + 1].body or "npm e").lower().startswith("npm e"):
        end += 1
    said = [i for i in range(start, end + 1) if rows[i].body and not _NPM_FIELD.match(rows[i].body)]
    if said and rows[said[0]].body.endswith(" command failed"):  # the command's output follows
        said = [i for i in said if _NPM_RELAYED_ERROR.match(rows[i].body)] or said
    return next(iter(said), start), end


_GO_TEST_MESSAGE = LazyPattern(r"\s++\w++\.go:\d++: \S|\s++Error: ?\s*+\S")


def go_test(rows: list[Row], start: int) -> tuple[int, int]:
    """A failed test's last message: below its heading, or above it with `go test -v`."""
    end = _block_end(rows, start)
    for index in (*range(end, start, -1), start - 1):
        if index >= 0 and _GO_TEST_MESSAGE.match(rows[index].body):
            return index, end
    return start, end


_PYTEST_MESSAGE = LazyPattern(r"E {3}\S|E {7}(?:assert |[\w.]++(?::|$))|E ++[\w.]*Error")


def pytest_failure(rows: list[Row], start: int) -> tuple[int, int]:
    end = start
    while end + 1 < len(rows) and rows[end + 1].body[:2] in ("E ", "E"):
        end += 1
    stated = (index for index in range(start, end + 1) if _PYTEST_MESSAGE.match(rows[index].body))
    return next(stated, start), end
