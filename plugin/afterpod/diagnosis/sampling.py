"""Chooses the lines of a log that are worth the cost of the rules.

These are its last lines, and further up the surroundings of anything that looks like an error.
Plain searches find those, at a small part of the cost.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.runtime.terminal_text import last_frame

# A build or a test run goes on for thousands of lines after a failure.
WINDOW_LINES = 5000
# Counted after `clip`, so that one long progress bar cannot fill the window.
WINDOW_CHARS = 1024 * 1024
# A JSON line holds a whole stack trace.
LINE_CHARS = 32 * 1024
# The width of an ordinary line, and how much of any line the patterns read.
ORDINARY_CHARS, MATCHED_CHARS = 100, 400
LAST_LINES, SAMPLED_LINES = 250, 750
# Enough to show the work before an error, and whether it went on afterwards.
_ABOVE, _BELOW = 14, 34
_SEARCHED_CHARS = 300
_TRACEBACK_LINES = 1000
_REPEATS = 2
WITHOUT_DIGITS = str.maketrans("", "", "0123456789")

# Surest first. Case counts, since the names of passing tests hold the same words.
_MARKS = (
    (
        *("raceback", "Exception", "Error:", " error:", ": error", "\0error", "[error]", "FAIL"),
        *("not ok", "panic", "atal", "\0E   ", "undefined ref", "*** [", "Dubious"),
        *("terminate called", "Segmentation", "Failure", " failing", ": line ", "CRITICAL"),
        *("Error executing", "Command error:", "Work dir:", "Error in rule"),
    ),
    (
        *("ERROR", '"error"', '"critical"', "=error", "Assert", "Failed", " failed", " error "),
        *("No such", *"●✖✗✘❌"),
    ),
)
_FAILED_STEP = LazyPattern(
    r"exit(?:ed with [1-9]\d*+(?:\.| during)| code [1-9]\d*+\.| status from )"
)


def clip(text: str) -> str:
    """Cut a line to what the diagnosis reads: its last frame, and LINE_CHARS of that."""
    return last_frame(text[-LINE_CHARS:]) if "\r" in text else text[:LINE_CHARS]


def cost_of(text: str) -> int:
    """The characters that a line counts for. The time goes with the text that the patterns read."""
    return min(max(len(text), ORDINARY_CHARS), MATCHED_CHARS)


def sample(texts: Sequence[str]) -> list[tuple[int, str]]:
    """List the chosen lines in order, clipped, each with its index."""
    window: list[str] = []  # latest first
    room = WINDOW_CHARS
    for text in islice(reversed(texts), WINDOW_LINES):
        if (room := room - len(text := clip(text))) < 0:
            break
        window.append(text)
    chosen: set[int] = set()
    spent = 0

    def choose(start: int, end: int, limit: int) -> None:
        nonlocal spent
        for at in range(max(start, 0), min(end, len(window))):
            if spent >= limit * ORDINARY_CHARS:
                return
            if at not in chosen:
                chosen.add(at)
                spent += cost_of(window[at])

    # A short log is read whole.
    choose(0, LAST_LINES if len(window) > SAMPLED_LINES else SAMPLED_LINES, SAMPLED_LINES // 2)
    tail = len(chosen)
    # A runner may go on for long after the step that failed, whose end matters most.
    if step := _FAILED_STEP.search(joined := _joined(window)):
        at = len(window) - joined.count("\0", 0, step.start())
        choose(at, at + LAST_LINES, SAMPLED_LINES * 3 // 4)
    seen: Counter[str] = Counter()
    for marked in _marked(joined, tail):
        # The cause is among the first errors of a cascade, or among the last.
        for at in _from_both_ends(marked):
            if spent >= SAMPLED_LINES * ORDINARY_CHARS:
                break
            end = _end_of_traceback(window, at)
            # Each victim of a crash prints the same, and so does a warning in a loop.
            seen[shape := window[end][:MATCHED_CHARS].translate(WITHOUT_DIGITS)] += 1
            if seen[shape] <= _REPEATS:
                choose(end - _BELOW, end + _ABOVE + 1, SAMPLED_LINES)
                choose(at - _ABOVE, at + _ABOVE + 1, SAMPLED_LINES)
    if len(window) <= SAMPLED_LINES:
        choose(0, len(window), SAMPLED_LINES)
    return [(len(texts) - 1 - at, window[at]) for at in sorted(chosen, reverse=True)]


def _marked(joined: str, start: int) -> Iterator[list[int]]:
    """For each tier of marks, list the lines that hold one, latest first, from `start` on."""
    ends = list(accumulate(len(text) + 1 for text in joined.split("\0")))
    searched = joined[: ends[max(len(ends) - 1 - start, 0)]]
    for marks in _MARKS:
        places = (at for mark in marks for at in _places(mark, searched))
        yield sorted({len(ends) - 1 - bisect_right(ends, at + 1) for at in places})


def _joined(window: list[str]) -> str:
    """The searched part of each line, in order, after a NUL."""
    heads = (text if len(text) <= _SEARCHED_CHARS else _ends(text) for text in reversed(window))
    return "".join("\0" + head.replace("\0", "") for head in heads)


def _ends(text: str) -> str:
    """A JSON line can give its level last."""
    return text[: _SEARCHED_CHARS * 2 // 3] + text[-_SEARCHED_CHARS // 3 :]


def _end_of_traceback(window: list[str], at: int) -> int:
    """Find the exception below a Python traceback's first line, since its name can be anything."""
    prefix, header, _ = window[at].partition("Traceback (most recent call last)")
    if not header:
        return at
    own = prefix if prefix.startswith(("[rank", "[default")) else ""
    below = range(at - 1, max(at - _TRACEBACK_LINES, 0) - 1, -1)
    is_frame = False
    for index in (index for index in below if window[index].startswith(own)):
        if window[index][len(own) :].startswith("  "):
            is_frame = True
        elif is_frame:
            return index
    return at


def _places(mark: str, text: str) -> Iterator[int]:
    """Find the first few and the last few places of a mark, which is all that can be chosen."""
    first, last = -1, len(text)
    for _ in range(SAMPLED_LINES // 10):
        if (first := text.find(mark, first + 1, last)) < 0:
            return
        last = text.rfind(mark, first, last)
        yield from (first, last)


def _from_both_ends(items: list[int]) -> Iterator[int]:
    for pair in zip(reversed(items), items, strict=True):
        yield from pair
