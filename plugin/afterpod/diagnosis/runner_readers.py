"""Readers for what test runners print of a failed test: a heading, and a message near it."""

from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.python_traces import HEADER
from afterpod.diagnosis.report_readers import block_end, message_below
from afterpod.diagnosis.window import Row

# How far below a test's name its message may lie, and how far if it is not indented.
_NEARBY_ROWS, _FLUSH_ROWS = 16, 3

# The mark before or after a failed test's name, which nearly all runners share.
FAILED_TEST = (
    r"\s*+(?:\d++ of \d++ )?(?:FAIL(?:ED|URE)?(?::|!++| -)?|\[ *+(?:FAIL|FAILED|[Ff]ail) *+\]"
    r"|[✗✘✖✕❌]|Fail(?:ed|ure)(?: test:?| in test| ->)|(?:Test|Module) Failed:|ERROR in(?= \()"
    r"|(?:Failure|Error)(?= \('test)"
    r"|(?:─|-){2} (?:\d++\. )?(?:Failure|Error)(?= \(|: ))\s++[^\s|]"
    r"|\s++Failed \S.*\[[<\d ]++m?s\]$"
    r"|(?:.*(?=.{48}))?+.{1,48}?(?:[ :]FAIL(?:ED)?|\[(?:FAIL(?:ED)?|✘)\]"
    r"|\.{3}(?: ERROR|Failed|\*failed\*)"
    r"|\*{3} FAILED \*{3}|\| FAIL \||\*{3}(?:Failed|Timeout|Exception: \w++))"
    r"(?::| ++[\[(][^\])]{1,30}+[\])]| ++[\d.]++ ?s(?:ec)?)?$"
)
# The title of the list of failures that ends a run.
FAILURE_LIST = (
    r"\s*+(?:[1-9]\d*+ failing|There (?:was|were) [1-9]\d*+ (?:failure|error)s?:"
    r"|(?:\[ERROR\] )?(?:Failures|Errors|Fail(?:ed|ing) (?:[Tt]ests|Scenarios)|Tests in error):"
    r"|The following (?:tests|build commands) (?:FAILED|failed):)$"
)
PASSED_TEST = LazyPattern(
    r"\s*+(?:[✓✔√]|ok \d|--- PASS|PASS[: ]|\[ ++OK ++\])",
    r".*(?:\.\.\. ?ok|\bPASSED\b.{0,200}|[. ]Passed(?: ++[\d.]++ sec)?|: ++OK|\| PASS \|)$",
)

_ALL_PASSED = LazyPattern(
    r"=++ \d++ passed|\s*+\d++ passing|Tests: ++\d++ passed|test result: ok|OK \(\d++ test",
    r"\d++ (?:examples?|tests?|specs?|runs?), (?:\d++ assertions, )?0 failures(?!, [1-9]\d*+ err)",
    r".{0,10}Tests run: \d++, Failures: 0, Errors: 0|ok  \t",
)

_NEXT_TEST = LazyPattern(
    FAILED_TEST, r"\s*+(?:\d++\) |not ok |[1-9]\d*+ (?:tests?|passing)\b)", r"[=_]{3,}+ \w"
)
_NUMBERED = LazyPattern(r"\s*+1\) \S")
_STATEMENT = LazyPattern(
    r"(?:Error|Exception|Failure)\b\)?(?: \[\w++\])?(?:: \S| at |$)|\*\* \(| [!=]= |→ ",
    r"(?i:\b(?:expect(?:ed|ing)?\b|assert|but (?:got|was|found)|not (?:equal|match)|timed? ?out"
    r"|should |want\b|mismatch|differ|got \d))|\b(?:REQUIRE|CHECK)\w*+\(",
)
# Frames, source code, and the fields around a message.
_NO_STATEMENT = LazyPattern(
    r"\s*+(?:at[: ]|# |>? ?\d++ ?[|│:]|[\w/.-]++:\d++:?$)",
    r"\s*+(?:Failure/Error: |stack:|\w++: [|>]-?$|operator: )",
)


def ends_a_clean_run(row: Row) -> bool:
    """Whether a row is a test runner's word that no test failed."""
    marked = "pass" in row.shape or "ok" in row.shape or "failures" in row.shape
    return marked and bool(_ALL_PASSED.match(row.body))


def _indent(row: Row) -> int:
    return len(row.body) - len(row.body.lstrip())


def failed_test(rows: list[Row], start: int) -> tuple[int, int]:
    """A test's name. Quote the first row below it that states what went wrong, if one does."""
    flush = 0
    for index in range(start + 1, min(start + _NEARBY_ROWS, len(rows))):
        body = rows[index].body
        if not body.strip(" -=─"):
            continue
        flush += _indent(rows[index]) <= _indent(rows[start])
        if flush > _FLUSH_ROWS or any(p.match(body) for p in (_NEXT_TEST, PASSED_TEST, HEADER)):
            break
        # Mocha goes on with the name, up to a colon.
        if _STATEMENT.search(body) and not (_NO_STATEMENT.match(body) or _is_name(body)):
            return index, block_end(rows, index, indent=_indent(rows[start]))
    return start, start


def _is_name(body: str) -> bool:
    return body.endswith(":") and body.strip()[0].islower() and " " in body.strip()


def failure_list(rows: list[Row], start: int) -> tuple[int, int]:
    """A list of failures. Quote the first one's message, or else its name."""
    below = [i for i in range(start + 1, min(start + 5, len(rows))) if rows[i].body.strip()]
    if numbered := [index for index in below if _NUMBERED.match(rows[index].body)]:
        is_phpunit = "::test" in rows[numbered[0]].body  # its message may be in any words
        return (message_below if is_phpunit else failed_test)(rows, numbered[0])
    # Other programs have such titles too, above anything at all.
    if below and rows[start].body.strip() not in ("Failures:", "Errors:"):
        return below[0], below[0]
    return start, start


def states_failure(listed: list[Row], quoted: Row) -> bool:
    """Whether the row quoted from a list of failures is more than a test's name."""
    if _NUMBERED.match(quoted.body):
        return False
    return any(_NUMBERED.match(row.body) for row in listed) or bool(_STATEMENT.search(quoted.body))


_TAP_COMMENT = LazyPattern(r"# (?: |\(in test|`)")
_TAP_MESSAGE = LazyPattern(r"\s++error: (?![|>])| {4,}+(?!\w++ *+: |at )\w.*[a-z]|#\s++Failed")


def tap_test(rows: list[Row], start: int) -> tuple[int, int]:
    """TAP puts a failure's details in an indented block of YAML, or in comments."""
    end = block_end(rows, start, _TAP_COMMENT)
    nearby = range(start + 1, min(start + _NEARBY_ROWS, end + 1))
    return next((index for index in nearby if _TAP_MESSAGE.match(rows[index].body)), start), end


_GO_TEST_MESSAGE = LazyPattern(r"\s++\w++\.go:\d++: \S|\s++Error: ?\s*+\S")


def go_test(rows: list[Row], start: int) -> tuple[int, int]:
    """A failed test's last message: below its heading, or above it with `go test -v`."""
    end = block_end(rows, start)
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
