"""What test runners print of a failed test: a heading, and a message near it."""

from functools import partial

from afterpod.diagnosis.candidates import Check, Role, Strength
from afterpod.diagnosis.formats import layouts as read
from afterpod.diagnosis.formats.layouts import Format, block_end, stated
from afterpod.diagnosis.formats.python import HEADER
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.window import LogRow

# How far below a test's name its message may lie, and how far if it is not indented.
_NEARBY_ROWS, _FLUSH_ROWS = 16, 3

# The mark before or after a failed test's name, which nearly all runners share.
_FAILED_TEST = (
    r"\s*+(?:\d++ of \d++ )?(?:FAIL(?:ED|URE)?(?::|!++| -)?|\[ *+(?:FAIL|FAILED|[Ff]ail) *+\]"
    r"|[✗✘✖✕❌]|Fail(?:ed|ure)(?: test:?| in test| ->)|(?:Test|Module) Failed:|ERROR in(?= \()"
    r"|(?:Failure|Error)(?= \('test)|\(fail\)"
    r"|(?:─|-){2} (?:\d++\. )?(?:Failure|Error)(?= \(|: ))\s++[^\s|]"
    r"|\s++Failed \S.*\[[<\d ]++m?s\]$"
    r"|(?>(?:.*(?=.{48}))?).{1,48}?(?:[ :]FAIL(?:ED)?|\[(?:FAIL(?:ED)?|✘)\]"
    r"|\.{3}(?: ERROR|Failed|\*failed\*)"
    r"|\*{3} FAILED \*{3}|\| FAIL \||\*{3}(?:Failed|Timeout|Exception: \w++))"
    r"(?::| ++[\[(][^\])]{1,30}+[\])]| ++[\d.]++ ?s(?:ec)?)?$"
)
# The title of the list of failures that ends a run.
_FAILURE_LIST = (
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
    _FAILED_TEST, r"\s*+(?:\d++\) |not ok |[1-9]\d*+ (?:tests?|passing)\b)", r"[=_]{3,}+ \w"
)
_TITLE = LazyPattern(_FAILURE_LIST)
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


def ends_a_clean_run(row: LogRow) -> bool:
    """Whether a row is a test runner's word that no test failed."""
    marked = "pass" in row.shape or "ok" in row.shape or "failures" in row.shape
    return marked and bool(_ALL_PASSED.match(row.body))


def is_message(rows: list[LogRow], quoted: LogRow) -> bool:
    """Whether the row that a reader found for a failed test says more than its name."""
    if _TITLE.match(rows[0].body) and not any(_NUMBERED.match(row.body) for row in rows):
        return bool(_STATEMENT.search(quoted.body))
    return not _NUMBERED.match(quoted.body)


def _indent(row: LogRow) -> int:
    return len(row.body) - len(row.body.lstrip())


def _failed_test(rows: list[LogRow], start: int) -> tuple[int, int]:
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


def _failure_list(rows: list[LogRow], start: int) -> tuple[int, int]:
    """A list of failures. Quote the first one's message, or else its name."""
    below = [i for i in range(start + 1, min(start + 5, len(rows))) if rows[i].body.strip()]
    if numbered := [index for index in below if _NUMBERED.match(rows[index].body)]:
        is_phpunit = "::test" in rows[numbered[0]].body  # its message may be in any words
        return (read.message_below if is_phpunit else _failed_test)(rows, numbered[0])
    # Other programs have such titles too, above anything at all.
    if below and rows[start].body.strip() not in ("Failures:", "Errors:"):
        return below[0], below[0]
    return start, start


_TAP_COMMENT = LazyPattern(r"# (?: |\(in test|`)")
_TAP_MESSAGE = LazyPattern(r"\s++error: (?![|>])| {4,}+(?!\w++ *+: |at )\w.*[a-z]|#\s++Failed")


def _tap_test(rows: list[LogRow], start: int) -> tuple[int, int]:
    """TAP puts a failure's details in an indented block of YAML, or in comments."""
    end = block_end(rows, start, _TAP_COMMENT)
    nearby = range(start + 1, min(start + _NEARBY_ROWS, end + 1))
    return next((index for index in nearby if _TAP_MESSAGE.match(rows[index].body)), start), end


_GO_TEST_MESSAGE = LazyPattern(r"\s++\w++\.go:\d++: \S|\s++Error: ?\s*+\S")


def _go_test(rows: list[LogRow], start: int) -> tuple[int, int]:
    """A failed test's last message: below its heading, or above it with `go test -v`."""
    end = block_end(rows, start)
    for index in (*range(end, start, -1), start - 1):
        if index >= 0 and _GO_TEST_MESSAGE.match(rows[index].body):
            return index, end
    return start, end


_PYTEST_MESSAGE = LazyPattern(r"E {3}\S|E {7}(?:assert |[\w.]++(?::|$))|E ++[\w.]*Error")


def _pytest_failure(rows: list[LogRow], start: int) -> tuple[int, int]:
    end = start
    while end + 1 < len(rows) and rows[end + 1].body[:2] in ("E ", "E"):
        end += 1
    said = (index for index in range(start, end + 1) if _PYTEST_MESSAGE.match(rows[index].body))
    return next(said, start), end


_named = partial(Format, strength=Strength.HINT, check=Check.NAMED, certain=True)

# fmt: off
FORMATS = (
    stated("^e  ", r"E {3,}+\S", _pytest_failure, certain=True),
    _named("^___", r"_{3,}+ (?=.*(?i:test)).{1,300} _{3,}+$", read.single, certain=False),
    _named("^--- fail", r"\s*+--- FAIL: ", _go_test),
    stated("^● ", r"  ● (?!Console|Validation Warn|Deprecation)", read.message_below),
    stated("<<< ", r".*<<< (?:FAILURE|ERROR)!$", read.first_below(r"[\w.$]++(?::|$)")),
    stated("^failures (", r"Failures \([1-9]\d*+\):$", read.first_below(r"\s++=> ")),  # JUnit 5
    stated("^failure/error", r"\s*+Failure/Error:",
           read.first_below(r"\s++(?:expected|[\w:]{1,80}Error:)")),
    stated("^failure:|^error:|^) ", r"\s*+(?:\d++\) )?(?:Failure|Error):$",  # minitest
           read.first_below(r"(?!\w++(?>(?:::\w++)*)#)\s*+\S")),
    _named("^not ok", r"\s*+not ok(?: \d++)?(?!.*# (?:TODO|SKIP))", _tap_test),
    stated("^# ", r"#\s++(?:Failed test|Looks like you planned )"),
    _named("dubious, ", r".{0,200}Dubious, test returned", read.single),
    stated("^error: expect(", r"\s*+[Ee]rror: expect\("),  # Bun, Playwright
    stated("^══╡ exception", r"══╡ EXCEPTION CAUGHT BY ",  # Flutter
           read.first_below(r"(?!The following |\[|dependencies: |\S+\):$)\S")),
    stated("^failed asserting", r"Failed asserting that "),
    _named("^) ", r"\s*+\d++\) (?:(?:doc)?test .*\)$|[\w\\]++::test|.* \u203a )", _failed_test),
    stated("xctassert", r".{0,300}XCTAssert\w*+ failed"),
    stated(": failure", r"\S{1,200}?:\d++: Failure$", read.message_below),  # GoogleTest
    stated("^assert", r"\s++(?:ASSERT FAILED|Assertion Failed): |ASSERT:\S"),
    stated("^==== ", r"==\d++== (?:Invalid (?:read|write|free)|.{0,40}uninitialised"  # Valgrind
           r"|.{0,80}are definitely lost in)", read.single),
    _named("^/ |^//", r"\s*+\d++/\d++ .{1,200} (?:FAIL|TIMEOUT) ++[\d.]++s"  # Meson, Bazel
           r"|//\S++ ++(?:FAILED|TIMEOUT) in ", read.single),
    _named("^fail|^there w|^[error] |^errors|^tests in|^the following", _FAILURE_LIST,
           _failure_list),
)
ANY_FAILED_TEST = _named(
    "fail|error|timeout|exception|✘|^✗|^✖|^✕|^❌", _FAILED_TEST, _failed_test, certain=False
)

ROLES = {
    Role.EXIT: (r"^fail$|^(?:failures|errors):$",),
    Role.BUILD_FAILED: (r"^result: fail",),
    Role.COUNT: (
        r"^failed \(|^(?:failed|error) \S++(?: - |$)|^\[  failed  \] \d|^failed \d++ |^# fail ",
        r"^fail\s++\S++(?:\s++(?:\[|\(?\d).*)?$|tests? (?:run: |result: |failed|failures$)",
        r"failed to execute goal.{0,200}test failures|(?:^|== )error summary: [1-9]",
        r"^tests:.*(?:failures|errors): [1-9]|^failures!|there were failing tests",
    ),
}
# fmt: on
