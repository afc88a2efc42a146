"""Python's tracebacks: plain, chained, grouped, from other processes, and drawn by rich."""

from typing import NamedTuple

from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.reports import Check, Report, Strength
from afterpod.diagnosis.window import Level, Row, seconds_between

# Lines of other threads that may interrupt a traceback.
_FOREIGN_ROWS = 5
# Lines of a message that may lie between an exception and the next link of its chain.
_MESSAGE_ROWS = 12
_ADVICE_ROWS = 30
_ONE_WRITE_SECONDS = 0.01

HEADER = LazyPattern(r"[ |+╭─]*+(?:Original |Exception Group )?Traceback \(most recent call last\)")
_GROUP_MARGIN = LazyPattern(r" ++[|+](?: |$)")
_GROUP_RULE = LazyPattern(r" ++\+-[-+]")
_EXCEPTION = LazyPattern(
    r"(?:[\w<>]++\.)*+(?P<type>_?[A-Za-z]\w*+)(?:\(\w++\))?(?::(?P<said>.*)|$)"
)
_LINK = LazyPattern(r"(?P<cause>The above exception was the direct)|During handling of the above")
_TOP_FRAME = LazyPattern(r"in (?:<module>|_run_module_as_main|_bootstrap\w*+)|^ *+File \"<string>")
_BACKGROUND = LazyPattern(
    r"^Exception in thread ",
    r"^Process [\w:-]+:$",
    r"^future: <",
    r"^handle: <",
    r"exception was never retrieved",
)
_TEARDOWN = LazyPattern(
    r"Exception ignored |Error in atexit|Error in sys\.excepthook|--- Logging e"
)
_FROM_CHILD = LazyPattern(r"-- Process \d++ terminated with|Error executing job with overrides")
_TEST_TITLE = LazyPattern(r"(?:FAIL|ERROR): (?:\w++ \(|[\w.]*test)")

# These steer a program and explain nothing.
_SIGNALLING = {"CancelledError", "StopIteration", "StopAsyncIteration", "GeneratorExit", "Empty"}
# Code often tries a look-up and does the real work in the handler.
_LOOK_UPS = {"KeyError", "IndexError", "AttributeError", "ImportError", "ModuleNotFoundError"}
_LOOK_UPS |= {"FileNotFoundError", "LookupError", "DoesNotExist"}
_HANDLER_BUGS = {"NameError", "UnboundLocalError", "AttributeError", "TypeError"}
_CLEANUP = words(
    r"\w*?(?:clean|close|rollback|remove|unlink|rmtree|release|report|notify|alert|__exit__)",
    r"log(?:ger|ging)?\.|print\(|\w*?(?:on_error|on_fail|crash|teardown|shutdown)",
)
_PROSE = LazyPattern(
    r"(?!Traceback|Original Traceback|During handling|The above exc)[A-Za-z]\S*+ \S"
)
_FIRST_ITEM = LazyPattern(r"\t(?!at )[A-Za-z]\S*+ \S")  # as in load_state_dict's list
_BARE_ERRNO = LazyPattern(r"\[Errno -?\d++\] [^:]++$|timed out$")


class _Raised(NamedTuple):
    row: Row
    type: str
    said: str
    frames: list[str]
    explicit: bool  # raised `from` the one before it


def _unframed(row: Row) -> str:
    margin = _GROUP_MARGIN.match(row.body)
    return row.body[margin.end() :] if margin else row.body


def read_traceback(rows: list[Row], start: int) -> Report | None:
    """Read the chain of tracebacks that begins at `start`, and quote its root cause."""
    chain: list[_Raised] = []
    at, end, explicit = start, start, True
    while found := _read_one(rows, at, explicit):
        raised, end = found
        if raised.type.endswith("ExceptionGroup") or _opens_group(rows, end + 1):
            return _read_group(rows, start, end, raised)
        chain.append(raised)
        if not (link := _next_link(rows, end)):
            break
        at, explicit = link
    return _report(rows, start, end, _root(chain), chain[-1]) if chain else None


def _read_one(rows: list[Row], at: int, explicit: bool) -> tuple[_Raised, int] | None:
    frames: list[str] = []
    foreign = 0
    # pip, Sphinx and test runners indent a traceback that they pass on.
    margin = rows[at].body.partition("Traceback")[0] if at < len(rows) else ""
    for index in range(at, len(rows)):
        text = _unframed(rows[index]).removeprefix(margin if margin.isspace() else "")
        if HEADER.match(rows[index].body):
            # Processes that die together mix their tracebacks. The later header takes over.
            if index > at:
                return None
        elif not text or text[0] in " \t│╰>":
            frames.append(text)
        elif (found := _EXCEPTION.match(text)) and _names_a_class(found["type"], rows[index]):
            said = (found["said"] or "").strip()
            return _Raised(rows[index], found["type"], said, frames, explicit), index
        elif (foreign := foreign + 1) > _FOREIGN_ROWS:
            break
    return None


def _names_a_class(name: str, row: Row) -> bool:
    dotted = "." in row.body.partition(":")[0]
    return row.level is Level.NONE and (dotted or not name.islower())


def _next_link(rows: list[Row], end: int) -> tuple[int, bool] | None:
    for index in range(end + 1, min(end + _MESSAGE_ROWS, len(rows) - 1)):
        if rows[index].body.startswith("Original Traceback"):  # PyTorch's DataLoader
            return None
        if link := _LINK.match(_unframed(rows[index]).lstrip()):
            return index + 1 + (not _unframed(rows[index + 1])), bool(link["cause"])
        if HEADER.match(rows[index].body):
            break
    return None


def _opens_group(rows: list[Row], index: int) -> bool:
    return index < len(rows) and rows[index].body.lstrip().startswith("+-+-")


def _read_group(rows: list[Row], start: int, at: int, group: _Raised) -> Report:
    """Quote the first member of an exception group that is no group and no cancellation."""
    members: list[list[_Raised]] = []
    frames: list[str] = []
    end, explicit = at, True
    for index in range(at + 1, len(rows)):
        row = rows[index]
        text = _unframed(row)
        if _GROUP_RULE.match(row.body):
            members.append([])
        elif not _GROUP_MARGIN.match(row.body) or not members:
            break
        elif link := _LINK.match(text):
            explicit = bool(link["cause"])
        elif (found := _EXCEPTION.match(text)) and (frames or not members[-1]):
            if not _opens_group(rows, index + 1):
                said = (found["said"] or "").strip()
                members[-1].append(_Raised(row, found["type"], said, frames, explicit))
            frames = []
        elif text.startswith(" "):
            frames.append(text)
        end = index
    roots = (_root(chain) for chain in members if chain)
    leaf = next((root for root in roots if root.type not in _SIGNALLING), group)
    last = group
    while (onward := _next_link(rows, end)) and (wrapper := _read_one(rows, *onward)):
        last, end = wrapper
    return _report(rows, start, end, leaf, last)


def _root(chain: list[_Raised]) -> _Raised:
    root = chain[0]
    for later in chain[1:]:
        if _supersedes(later, root):
            root = later
    return root


def _supersedes(later: _Raised, root: _Raised) -> bool:
    """Whether an exception says more than the one during which it was raised."""
    if root.type in _SIGNALLING or (not root.said and root.type.endswith("TimeoutError")):
        return True
    if "is killed by signal" in later.said:  # DataLoader's handler interrupts whatever runs
        return True
    if _BARE_ERRNO.match(root.said):  # the wrapper may add the address
        return root.said in later.said and later.said != root.said
    if later.explicit or root.type not in _LOOK_UPS or later.type in _HANDLER_BUGS:
        return False
    code = [frame.strip() for frame in later.frames if frame.strip(" ^~")]
    caught_in = _function(root.frames[0]) if root.frames else ""
    handler = max((at for at, text in enumerate(code) if _function(text) == caught_in), default=0)
    if _CLEANUP.search(" ".join(code[handler:][:8]).lower()[:2000]):
        return False
    if len(code) > 1 and code[-1].startswith("raise ") and _function(code[-2]) == caught_in:
        return root.type == "KeyError" and root.said.strip("'") in later.said
    # A look-up fails right in its `try`. An error from deeper down met a catch-all handler.
    return sum("File " in frame for frame in root.frames) == 1 or "Import" in root.type


def _function(frame: str) -> str:
    return frame.rpartition(", in ")[2]


def _logs_it(row: Row | None, header: Row) -> bool:
    """Whether a logger wrote this row and the traceback below it in one go."""
    if row is None or row.level < Level.WARNING or row.index != header.index - 1:
        return False
    return seconds_between(row, header) < _ONE_WRITE_SECONDS


def _message_below(rows: list[Row], at: int, raised: _Raised) -> int | None:
    """Find the rest of a message that ends in a colon. NumPy's puts the error below its advice."""
    below = [i for i in range(at + 1, min(at + _ADVICE_ROWS, len(rows))) if rows[i].body]
    expected = _FIRST_ITEM if raised.said else _PROSE
    if not below or below[0] > at + 2 or not expected.match(rows[below[0]].body):
        return None
    return next((i for i in below if rows[i].body.startswith("Original error was: ")), below[0])


def _report(rows: list[Row], start: int, end: int, root: _Raised, last: _Raised) -> Report:
    report = Report(root.row, rows[start : end + 1], Strength.TRACE)
    root_at = rows.index(root.row, start)
    if root.row.body.endswith(":") and (below := _message_below(rows, root_at, root)):
        report.quoted, report.rows = rows[below], rows[start : max(end, below) + 1]
    elif not root.said:
        report.frame = next((f.strip() for f in reversed(root.frames) if f.strip(" ^~│╰─╯")), "")
    before = [row for row in rows[max(start - 2, 0) : start] if row.body]
    previous = before[-1] if before else None
    said_before = previous.body if previous else ""
    # A caught exception's traceback starts at its handler, an uncaught one's at the top.
    from_top = any(_TOP_FRAME.search(frame) for frame in last.frames[:2])
    if _TEARDOWN.match(said_before):
        report.teardown = True
        report.rows.insert(0, before[-1])
    elif _BACKGROUND.search(said_before):
        report.strength, report.background = Strength.CRASH, True
        report.rows.insert(0, before[-1])
    elif before and _TEST_TITLE.match(before[0].body):
        report.check = Check.STATED
        report.rows[:0] = before
    elif rows[start].body.startswith("Original") or _FROM_CHILD.match(said_before):
        report.strength = Strength.CRASH
    elif rows[start].source.startswith("[rank"):  # only PyTorch's excepthook adds this
        report.strength, report.certain = Strength.CRASH, True
    else:
        report.introduction = previous
        if from_top and not rows[start].structured and not _logs_it(previous, rows[start]):
            report.strength, report.script = Strength.CRASH, last.frames[0].partition(",")[0]
    return report
