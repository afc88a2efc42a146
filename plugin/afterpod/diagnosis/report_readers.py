"""Readers for the layouts of error reports: where each ends, and which of its rows says why.

A reader gets the rows of one process and stream, and the index at which a rule matched. It
returns the indexes of the row to quote and of the report's last row.
"""

from collections.abc import Callable
from itertools import dropwhile, islice

from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.reports import Role
from afterpod.diagnosis.roles import role_of
from afterpod.diagnosis.window import Row

Reader = Callable[[list[Row], int], tuple[int, int]]

# How far below a heading its message may lie.
_NEARBY_ROWS = 12


def block_end(rows: list[Row], start: int, more: LazyPattern | None = None, indent: int = 0) -> int:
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


def single(rows: list[Row], start: int) -> tuple[int, int]:
    return start, start


_DETAIL = LazyPattern(
    r"(?:DETAIL|HINT|CONTEXT|LINE \d++|QUERY|hint|note|help):|%? *+\d*+ ++\||\.\.\.$",
    r"(?:Try|See|Run) .{0,80}--help",
)


_HEADING = LazyPattern(
    r"^ *+$",
    r"(?:errors?|exception|fatal|failed|failures?|tests|dependencies|occurred|build):"
    r"(?: \[[\w-]++\])?$",
)


def with_details(rows: list[Row], start: int) -> tuple[int, int]:
    """The message, then a few indented rows. A mere heading has its message below."""
    nearby = rows[start : start + _NEARBY_ROWS]
    end = block_end(nearby, 0, _DETAIL)
    if _HEADING.search(nearby[0].message.lower()) and role_of(nearby[0]) is not Role.TALLY:
        below = next((i for i, row in enumerate(nearby[:3]) if i and row.body.strip()), 0)
        if below and (below <= end or below == 1) and not is_frame(nearby, below):
            return start + below, start + max(end, block_end(nearby, below, _DETAIL))
    return start, start + end


def message_below(rows: list[Row], start: int) -> tuple[int, int]:
    """A heading, such as a test's name, and the message in the next row that holds any."""
    for index in range(start + 1, min(start + 4, len(rows))):
        if rows[index].body.strip():
            return index, block_end(rows, index)
    return start, start


def message_above(rows: list[Row], start: int) -> tuple[int, int]:
    return max(start - 1, 0), block_end(rows, start)


def first_below(*alternatives: str, more: str | None = None) -> Reader:
    """Make a reader that quotes the first nearby row that matches, or else the heading."""
    wanted, continued = LazyPattern(*alternatives), LazyPattern(more) if more else None

    def read(rows: list[Row], start: int) -> tuple[int, int]:
        nearby = range(start + 1, min(start + _NEARBY_ROWS, len(rows)))
        quoted = next((index for index in nearby if wanted.match(rows[index].body)), start)
        return quoted, block_end(rows, quoted, continued)

    return read


def last_cause(cause: str, more: str) -> Reader:
    """Make a reader for a trace that lists its causes outermost first, and quote the last."""
    wanted, continued = LazyPattern(cause), LazyPattern(cause, more)

    def read(rows: list[Row], start: int) -> tuple[int, int]:
        end = block_end(rows, start, continued)
        causes = (index for index in range(end, start, -1) if wanted.match(rows[index].body))
        return next(causes, start), end

    return read


def followed_by(more: str) -> Reader:
    """Make a reader for a message that comes first, above frames that match `more`."""
    continued = LazyPattern(more)
    return lambda rows, start: (start, block_end(rows, start, continued))


_listed_cause = last_cause(r" {2,4}(?:\d++: )?(?!at |-->|\.\.\. |[|=]|\d++ ++\|)\S", r"Caused by:$")


def _lists_causes(rows: list[Row], start: int) -> bool:
    return any(row.body == "Caused by:" for row in rows[start + 1 : start + 3])


def cause_list(rows: list[Row], start: int) -> tuple[int, int]:
    """A message, and its causes as Cargo and anyhow list them."""
    if _lists_causes(rows, start):
        return _listed_cause(rows, start)
    quoted, end = with_details(rows, start)
    return quoted, block_end(rows, end, _DETAIL)


_FRAME = LazyPattern(r"\s++at (?:.*[:(]|\S++$)")
_caused_by = last_cause(
    r"Caused by: |\s*+\[cause\]: |\s*+---> |\s++cause: \w*Error|\s++\[errors\]: \[\s*+\w",
    r"[}\]]|Node\.js v\d|Require stack:|- /|Emitted 'error' event",
)


# These say less than the exception that wraps them.
_MUTE_CAUSE = LazyPattern(r"Caused by: [\w.]+\.(?:EOF|Timeout|Interrupted|ClosedChannel)Exception$")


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
    if _lists_causes(rows, start):
        return _listed_cause(rows, start)
    if rows[start].body.endswith(":") and _first_frame(rows, start) is None:
        return with_details(rows, start)
    quoted, end = start, start
    while (frame := _first_frame(rows, end)) is not None:
        cause, end = _caused_by(rows, frame - 1)
        if cause >= frame and not _MUTE_CAUSE.match(rows[cause].body):
            quoted = cause
        if cause != end:  # else the cause's message goes on, above its frames
            break
    return quoted, end


_R_FOOTER = LazyPattern(
    r"Calls: |In addition: |In \w|\d++: In |Execution halted|Backtrace:|Caused by "
    r"|[!\u2139✖] "
)


def r_error(rows: list[Row], start: int) -> tuple[int, int]:
    """R moves a long message to the next row, and rlang marks each cause with `!`."""
    end = block_end(rows, start, _R_FOOTER)
    marked = (index for index in range(end, start, -1) if rows[index].body.startswith("! "))
    below = rows[start].body.endswith(":") and end > start
    if "cannot open the connection" in rows[start + below].body:  # the warning names the file
        nearby = range(start, min(end + 4, len(rows)))
        if named := next(
            (i for i in nearby if "cannot open " in rows[i].body and i > start + below), 0
        ):
            return named, block_end(rows, named, _R_FOOTER)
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


def finding_above(rows: list[Row], start: int) -> tuple[int, int]:
    """Ruff's layout: a rule's code and message, then an arrow to the place."""
    return max(start - 1, 0), block_end(rows, start, _DETAIL)


def ipython_trace(rows: list[Row], start: int) -> tuple[int, int]:
    """A notebook's traceback begins with the exception's name, and ends with it and the message."""
    name = rows[start].body.split()[0]
    for index in range(start + 1, len(rows)):
        if rows[index].body.partition(":")[0] == name:
            return index, index
        if rows[index].body.endswith("call last)"):
            break
    return start, start


_CARGO_HEADING = LazyPattern(r"Caused by:$|note: ")


def build_script_error(rows: list[Row], start: int) -> tuple[int, int]:
    """Cargo shows a build script's stdout, and then its stderr."""
    end = block_end(rows, start, _CARGO_HEADING)
    shown = (index for index in range(start, end + 1) if rows[index].body.strip())
    said = dropwhile(lambda index: rows[index].body.strip() != "--- stderr", shown)
    return next((i for i in islice(said, 1, 4) if not rows[i].body.endswith(":")), start), end
