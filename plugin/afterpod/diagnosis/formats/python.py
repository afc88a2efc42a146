"""Python and PyTorch. A traceback may be chained, grouped, a child's, or drawn by rich."""

from typing import NamedTuple

from afterpod.diagnosis.candidates import Candidate, Check, Role, Strength
from afterpod.diagnosis.formats import layouts as read
from afterpod.diagnosis.formats.layouts import Format, crash
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.window import Level, LogRow, seconds_between

# Lines of other threads that may interrupt a traceback.
_FOREIGN_ROWS = 5
# Lines of a message that may lie between an exception and the next link of its chain.
_MESSAGE_ROWS = 12
_ONE_WRITE_SECONDS = 0.01

HEADER = LazyPattern(r"[ |+╭─]*+(?:Original |Exception Group )?Traceback \(most recent call last\)")
_GROUP_MARGIN = LazyPattern(r" ++[|+](?: |$)")
_GROUP_RULE = LazyPattern(r" ++\+-[-+]")
_EXCEPTION = LazyPattern(
    r"(?>(?:[\w<>]++\.)*)(?P<type>_?[A-Za-z]\w*+)(?:\(\w++\))?(?::(?P<said>.*)|$)"
)
_LINK = LazyPattern(r"(?P<cause>The above exception was the direct)|During handling of the above")
_TOP_FRAME = LazyPattern(r"in (?:<module>|_run_module_as_main|_bootstrap\w*+)|^ *+File \"<string>")
_BACKGROUND = LazyPattern(
    r"^(?:Exception in thread |Process [\w:-]+:$|future: <|handle: <)|exception was never retrieved"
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
_NOT_FOUND = LazyPattern(r"\b404\b|NoSuch(?:Key|Bucket)")
_BARE_ERRNO = LazyPattern(r"\[Errno -?\d++\] [^:]++$|timed out$")


class _Raised(NamedTuple):
    row: LogRow
    type: str
    said: str
    frames: list[str]
    explicit: bool  # raised `from` the one before it


def _unframed(row: LogRow) -> str:
    margin = _GROUP_MARGIN.match(row.body)
    return row.body[margin.end() :] if margin else row.body


def read_traceback(rows: list[LogRow], start: int) -> Candidate | None:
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
    return _candidate(rows, start, end, _root(chain), chain[-1]) if chain else None


def _read_one(rows: list[LogRow], at: int, explicit: bool) -> tuple[_Raised, int] | None:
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


def _names_a_class(name: str, row: LogRow) -> bool:
    dotted = "." in row.body.partition(":")[0]
    return row.level is Level.NONE and (dotted or not name.islower())


def _next_link(rows: list[LogRow], end: int) -> tuple[int, bool] | None:
    for index in range(end + 1, min(end + _MESSAGE_ROWS, len(rows) - 1)):
        if rows[index].body.startswith("Original Traceback"):  # PyTorch's DataLoader
            return None
        if link := _LINK.match(_unframed(rows[index]).lstrip()):
            return index + 1 + (not _unframed(rows[index + 1])), bool(link["cause"])
        if HEADER.match(rows[index].body):
            break
    return None


def _opens_group(rows: list[LogRow], index: int) -> bool:
    return index < len(rows) and rows[index].body.lstrip().startswith("+-+-")


def _read_group(rows: list[LogRow], start: int, at: int, group: _Raised) -> Candidate:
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
    return _candidate(rows, start, end, leaf, last)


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
    is_probe = "Import" in root.type or bool(_NOT_FOUND.search(root.said))
    if later.explicit or not (is_probe or root.type in _LOOK_UPS) or later.type in _HANDLER_BUGS:
        return False
    code = [frame.strip() for frame in later.frames if frame.strip(" ^~")]
    caught_in = _function(root.frames[0]) if root.frames else ""
    handler = max((at for at, text in enumerate(code) if _function(text) == caught_in), default=0)
    if _CLEANUP.search(" ".join(code[handler:][:8]).lower()[:2000]):
        return False
    if len(code) > 1 and code[-1].startswith("raise ") and _function(code[-2]) == caught_in:
        return root.type == "KeyError" and root.said.strip("'") in later.said
    # A look-up fails right in its `try`. An error from deeper down met a catch-all handler.
    return is_probe or sum("File " in frame for frame in root.frames) == 1


def _function(frame: str) -> str:
    return frame.rpartition(", in ")[2]


def _logs_it(row: LogRow | None, header: LogRow) -> bool:
    """Whether a logger wrote this row and the traceback below it in one go."""
    if row is None or row.level < Level.WARNING or row.index != header.index - 1:
        return False
    return seconds_between(row, header) < _ONE_WRITE_SECONDS


def _candidate(rows: list[LogRow], start: int, end: int, root: _Raised, last: _Raised) -> Candidate:
    found = Candidate(root.row, rows[start : end + 1], Strength.TRACE)
    if not root.said:
        found.frame = next((f.strip() for f in reversed(root.frames) if f.strip(" ^~│╰─╯")), "")
    before = [row for row in rows[max(start - 2, 0) : start] if row.body]
    previous = before[-1] if before else None
    said_before = previous.body if previous else ""
    # A caught exception's traceback starts at its handler, an uncaught one's at the top.
    from_top = any(_TOP_FRAME.search(frame) for frame in last.frames[:2])
    if _TEARDOWN.match(said_before):
        found.teardown = True
        found.rows.insert(0, before[-1])
    elif _BACKGROUND.search(said_before):
        found.strength, found.background = Strength.CRASH, True
        found.rows.insert(0, before[-1])
    elif before and _TEST_TITLE.match(before[0].body):
        found.check = Check.STATED
        found.rows[:0] = before
    elif rows[start].body.startswith("Original") or _FROM_CHILD.match(said_before):
        found.strength = Strength.CRASH
    elif rows[start].source.startswith("[rank"):  # only PyTorch's excepthook adds this
        found.strength, found.certain = Strength.CRASH, True
    else:
        found.introduction = previous
        if from_top and not rows[start].structured and not _logs_it(previous, rows[start]):
            found.strength, found.script = Strength.CRASH, last.frames[0].partition(",")[0]
    return found


def _ipython_trace(rows: list[LogRow], start: int) -> tuple[int, int]:
    """A notebook's traceback begins with the exception's name, and ends with it and the message."""
    name = rows[start].body.split()[0]
    for index in range(start + 1, len(rows)):
        if rows[index].body.partition(":")[0] == name:
            return index, index
        if rows[index].body.endswith("call last)"):
            break
    return start, start


# fmt: off
FORMATS = (
    crash("^fatal python", r"Fatal Python error: ",
          read.followed_by(r"(?:Current t|T)hread 0x|Extension modules|Python runtime|Stack ")),
    crash("traceback (", r"[\w.]{1,80}+ ++Traceback \(most recent call last\)$", _ipython_trace),
    crash('^file "', r'  File "[^"]++", line \d++$', read.first_below(r"\w+Error: ")),
    crash("^timeout (", r"Timeout \([\d:.]++\)!$", read.followed_by("Thread 0x")),
    crash("^original error was", r"Original error was: "),  # below NumPy's advice
    Format("^error: unexpected", r"ERROR: Unexpected .* encountered in worker",
           strength=Strength.CRASH),
    Format("^traceback :", r"\s++traceback : Signal \d++ \(SIG(?!TERM|INT)", read.single,
           Strength.CRASH),
)

ROLES = {
    Role.LAUNCHER: (
        r"childfailederror|failed \(exitcode: |^root cause \(first|^failures:$|<no_other_failures>",
    ),
    Role.FALLOUT: (r"processgroupnccl preparing to dump",),
    Role.SIGNAL: (r"signalexception: ",),
    Role.EXIT: (
        r"^keyboardinterrupt|^systemexit: \d|closing signal sig|cancell?ederror$|hydra_full_error",
        r"^wandb: |^error executing job with|exception was never retrieved",
    ),
    Role.WRAPPER: (
        r"calledprocesserror|papermillexecutionerror|cellexecutionerror|^important: please read",
        r"caught \w++ in (?:dataloader|replica|pin memory)|processraisedexception|remotetraceback",
        r"processexitedexception.*(?:exit code|sigterm|sigabrt)|exceptiongroup: ",
        r"fatal python error: aborted|^-- process \d++ terminated with|exception was raised:$",
    ),
    Role.SYMPTOM: (
        r"timeouterror|queue\.(?:empty|full)|eoferror$|broken(?:pipe|processpool|barrier)",
        r"event loop is closed|connectionreseterror",
    ),
}
# fmt: on
