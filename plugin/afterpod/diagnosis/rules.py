"""The ordered table of error formats. A new language or tool is a row here, and a sample."""

from typing import NamedTuple

from afterpod.diagnosis import report_readers as read
from afterpod.diagnosis import runner_readers as runner
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.reports import Check, Strength

HINT, LOGGED, REPORTED, TRACE, CRASH = Strength


class Rule(NamedTuple):
    keywords: tuple[str, ...]  # a row's shape must hold one, which spares most rows the pattern
    pattern: LazyPattern  # matched at the start of a row's body
    strength: Strength
    reader: read.Reader
    certain: bool
    background: bool
    check: Check | None


def _rule(
    keywords: str,
    pattern: str,
    strength: Strength,
    reader: read.Reader = read.with_details,
    *,
    certain: bool = False,
    background: bool = False,
    check: Check | None = None,
) -> Rule:
    split = tuple(keywords.split("|"))
    return Rule(split, LazyPattern(pattern), strength, reader, certain, background, check)


def _crash(keywords: str, pattern: str, reader: read.Reader = read.with_details) -> Rule:
    return _rule(keywords, pattern, CRASH, reader, certain=True)


def _lasting(keywords: str, pattern: str, reader: read.Reader = read.with_details) -> Rule:
    return _rule(keywords, pattern, REPORTED, reader, check=Check.STATED)


def _named(
    keywords: str, pattern: str, reader: read.Reader = runner.failed_test, certain: bool = True
) -> Rule:
    """A failed test's name. It counts as stated if the reader finds a message for it."""
    return _rule(keywords, pattern, HINT, reader, certain=certain, check=Check.NAMED)


def _located(keywords: str, pattern: str, reader: read.Reader = read.with_details) -> Rule:
    return _rule(keywords, pattern, REPORTED, reader, check=Check.LOCATED)


_GO_STACKS = read.followed_by(r"goroutine \d|\[signal |[\w./*()\[\]-]++.*\)$|created by |runtime ")
_RUBY_ERROR = r"\S{1,200}?:\d++:in [`'].*(?:\([A-Z][\w:]++\)$|': )"
_RUST_PANIC = r"(?: \(\d++\))? panicked at "
_FILE = r"(?:\[ERROR\] |\[error\] |ERROR:? |e: )?\s*+[^\s:(]{1,200}+"
_REMARK = r"(?!in |\(|\[?(?i:warn|note|info|remark))\S++ \S"
_EXCEPTION = r"(?:[\w$]++(?:\.|::))*+(?=[A-Z])[\w$]{0,80}(?:Error|Exception|Fault|Throwable)"
_PERL_PLACE = r"at \S{1,200} line \d++(?:, <\$?\w*+> \w++ \d++)?\.$"
_OS_ERRORS = (
    "no such file|permission denied|not permitted|no space left|read-only file|quota exceeded"
    "|is a directory|not a directory|file exists|too many open|input/output error|file too large"
    "|cannot allocate|connection refused|exec format|text file busy|list too long|not empty"
)
# These print their own name only before an error.
_FILE_UTILITIES = (
    "cp|mv|rm|ln|ls|cat|mkdir|rmdir|chmod|chown|touch|seq|sed|grep|cut|xargs|env|realpath|mktemp"
)

# fmt: off
RULES = (
    # Runtimes, as a process dies
    _crash("fatal python", r"Fatal Python error: ",
           read.followed_by(r"(?:Current t|T)hread 0x|Extension modules|Python runtime|Stack ")),
    _crash("traceback (", r"[\w.]{1,80}+ ++Traceback \(most recent call last\)$", read.ipython_trace),
    _crash('file "', r'  File "[^"]++", line \d++$', read.first_below(r"\w+Error: ")),
    _crash("timeout (", r"Timeout \([\d:.]++\)!$", read.followed_by("Thread 0x")),
    _crash("panic: |fatal error: ", r"panic: |fatal error: (?!.*No such file)", _GO_STACKS),
    _crash("in thread", r'Exception in thread "main" ', read.stack_trace),
    _rule("in thread", r'Exception in thread "', CRASH, read.stack_trace, background=True),
    _crash("unhandled exception", r"Unhandled [Ee]xception[.:] ", read.stack_trace),
    _crash("terminating due", r"Terminating due to java\."),
    _crash("initialization of", r"Error occurred during initialization of", read.message_below),
    _crash("has been detected|insufficient memory", r"# (?:A fatal error has|There is insuff)",
           read.first_below(r"# ++(?:SIG|Internal Error|Native memory)", more="#")),
    _crash("fatal error: ", r"FATAL ERROR: ", read.followed_by(r"\d++: 0x|-++ Native")),
    _crash("panicked at", rf"thread 'main'{_RUST_PANIC}.*:$", read.message_below),
    _rule("panicked at", rf"thread '[^']*+'{_RUST_PANIC}.*:$", CRASH, read.message_below,
          background=True),
    _crash("panicked at|overflowed its", r"thread '[^']*+'.{0,20} (?:panicked|has overflowed)"),
    _crash("memory allocation of", r"memory allocation of \d++ bytes failed"),
    _crash("terminate called", r"terminate called ", read.first_below(r"\s++what\(\):")),
    _crash("terminating", r"libc\+\+abi(?:\.dylib)?: terminating"),
    _crash("assertion", r".{0,300}?(?:: |\] )Assertion [`'].* failed|Assertion failed: "),
    _crash("sanitizer", r"(?:==\d++==ERROR|SUMMARY): \w{1,20}Sanitizer"),
    _crash("--trace-uncaught", r"\(Use `node --trace-uncaught", read.message_above),
    _crash("*** |free()|malloc|corrupt", r"\*\*\* .{0,60} \*\*\*: terminated|(?:free|malloc"
           r"|realloc|munmap_chunk)\(\): |double free or corruption|corrupted (?:size|double)"),
    _rule("terminated with exc", r"#<Thread:.* terminated with exception", CRASH,
          read.message_below, background=True),
    _rule(":in `|:in '", _RUBY_ERROR, CRASH,
          read.last_cause(_RUBY_ERROR, r"Did you mean|\S.*(?:\]|\)|end)$(?<!\d\))")),
    _rule("error in |error: ", r"Error in .{1,300}?(?: :|`:|\):)(?: |$)", TRACE, read.r_error),
    _crash("fatal error|parse error", r"(?:PHP )?(?:Fatal|Parse) error: ",
           read.followed_by(r"Stack trace:|#\d")),
    _crash("stack traceback:", r"stack traceback:$", read.message_above),
    _crash("** (", r"\s*+\*\* \([\w.]++\) "),
    _rule("limit exceeded|segmentation|bus error|killed|illegal instr|point exc|aborted",
          r"(?:\S{1,200}: line \d++: ++\d++ )?(?:Segmentation fault|Bus error|Killed|Aborted"
          r"|(?:File size|CPU time) limit exceeded"
          r"|Illegal instruction|Floating point exception)(?: \(core dumped\)|$|  )", CRASH),
    _rule("encountered in worker", r"ERROR: Unexpected .* encountered in worker", CRASH),
    _rule("received by pid", r"\s++traceback : Signal \d++ \(SIG(?!TERM|INT)", CRASH, read.single),
    _rule("exited on signal", r".{0,20} noticed that process rank .* exited on signal", CRASH),
    _crash("runtime error: ", r"Fortran runtime error: ",
           read.followed_by(r"Error termination|#\d")),
    _crash(" error ", r"(?:Syntax|Execution) error (?:\(\w++\) )?.{0,80}at .*\)\.$",
           read.message_below),
    # CI runners' time limits
    _rule("no output|exceeded|took longer|timeout", r"No output has been received in the last"
          r"|Too long with no output|.{0,80}exceeded the maximum (?:time|execution|log)"
          r"|.{0,30}execution took longer than|Timeout has been exceeded"
          r"|timeout: sending signal ", REPORTED, read.single, certain=True),
    # Test runners
    _lasting("e  ", r"E {3,}+\S", runner.pytest_failure),
    _named("--- fail", r"\s*+--- FAIL: ", runner.go_test),
    _lasting("● ", r"\s*+● (?!Console|Validation Warn|Deprecation)", read.message_below),
    _lasting("<<< ", r".*<<< (?:FAILURE|ERROR)!$", read.first_below(r"[\w.$]++(?::|$)")),
    _lasting("failure/error", r"\s++Failure/Error:",
             read.first_below(r"\s++(?:expected|[\w:]{1,80}Error:)")),
    _lasting("failure:|error:", r"\s*+(?:\d++\) )?(?:Failure|Error):$",
             read.first_below(r"(?!\w++(?:::\w++)*+#)\s*+\S")),
    _named("not ok", r"\s*+not ok(?: \d++)?(?!.*# (?:TODO|SKIP))", runner.tap_test),
    _lasting("failed asserting", r"Failed asserting that "),
    _named(") test |::test|) doctest", r"\s*+\d++\) (?:(?:doc)?test .*\)$|[\w\\]++::test)"),
    _lasting("xctassert", r".{0,300}XCTAssert\w*+ failed"),
    _lasting(": failure", r"\S{1,200}?:\d++: Failure$", read.message_below),
    _lasting("failed test", r"#\s++Failed test"),
    _lasting("assert", r"\s++(?:ASSERT FAILED|Assertion Failed): "),
    _named("fail|error", runner.FAILURE_LIST, runner.failure_list),
    _lasting("failures (", r"Failures \([1-9]\d*+\):$", read.first_below(r"\s++=> ")),
    _lasting("planned", r"# Looks like you planned "),
    _lasting("invalid |uninitialised|definitely lost", r"==\d++== (?:Invalid (?:read|write|free)"
             r"|.{0,40}uninitialised|.{0,80}are definitely lost in)", read.single),
    _named("fail|timeout", r"\s*+\d++/\d++ .{1,200} (?:FAIL|TIMEOUT) ++[\d.]++s"
           r"|//\S++ ++(?:FAILED|TIMEOUT) in ", read.single),
    _named("___ ", r"_{3,}+ (?!coverage|summary).{1,300} _{3,}+$", read.single, certain=False),
    _named("dubious, ", r".{0,200}Dubious, test returned", read.single),
    # Compilers, linkers and linters
    _lasting("error", _FILE + r"(?::\d++(?:[:.-]\d++){0,2}:|\(\d++(?:,\d++)?\) ?:| ?:\d++:\d++ -) "
             r"(?:fatal |syntax )?(?:[Ee]rror|ERROR)\b(?! in)"),
    _lasting("[error]|e: ", r"(?:\[ERROR\]|\[error\]|e:) \S{1,200}?\.\w++:[ \[(]*+\d++[,:]"),
    _lasting("error[e", r"error\[E\d++\]"),
    _lasting("✘ [error]", r"✘ \[ERROR\] "),
    _lasting(".py:", r"\S{1,200}?\.py:\d++:\d++: [EF]\d"),
    _lasting("error in ", r"ERROR in \S++(?: [\d:-]++)?$", read.message_below),
    _lasting(" error in ", r"\s*+(?:Runtime|Database|Compilation) Error in [a-z]++ \S++ \(",
             read.message_below),
    _lasting("undefined |multiple def|cannot find -l",
             r".{0,300}?(?:: undefined reference to|: multiple definition of|: cannot find -l"
             r"|error: undefined symbol)|Undefined symbols for"),
    _lasting("  error  |  ✖  ", r"\s++\d++:\d++ ++(?:error|✖)  "),
    _lasting("^ sc|-- sc", r" *+\^-*+\^? SC\d++"),
    _lasting(" | error", r" *+\d++ \| ERROR ++\| "),
    _lasting("would reformat|code style|diff in |not reached|not met|incorrectly sorted",
             r"[Ww]ould reformat:? \S|(?:\[warn\] )?Code style issues found|Diff in \S++"
             r"|.{0,40}coverage .{0,60}not (?:met|reached)|ERROR: \S++ Imports are incorrectly",
             read.single),
    _located("--> ", r" *+--> [^\s:]++:\d++:\d++$", read.finding_above),
    _located("::|(,)", rf"\s*+[\w./@+-]{{1,200}}\.\w{{1,10}}(?::\d++:\d++:?|\(\d++,\d++\):) {_REMARK}"),
    # Without a column, these languages' loggers and tracebacks look the same.
    _located(":: |: :|.js:|.ts:|.rb:|.md:|.jsx:|.tsx:|.sh:|.yml:|.yaml:", r"\s*+[\w./-]{1,200}\.(?!(?:go|py|c|cc|cpp|h|java|rs|lua|ac|am):)[a-z]{2,5}: ?\d++"
             rf":? {_REMARK}"),
    _lasting("can't locate|global symbol|syntax error at",
             r"Can't locate \S++ in @INC|Global symbol \"|syntax error at \S++ line ", read.single),
    _lasting("conflict (", r"CONFLICT \("),
    _lasting("cmake error", r"CMake Error(?: at .*)?:$", read.message_below),
    _lasting("! ", r"! (?:LaTeX Error|Undefined control|Package \w++ Error|Missing )"),
    _rule("*** ", r"\S{1,100}+ \*\*\* ", REPORTED, read.single),
    # Package managers and build tools
    _rule("what went wrong", r"\* What went wrong:", REPORTED,
          read.last_cause(r"\s*+> ", r"Execution failed|A problem|Could not")),
    _rule("npm err", r"npm (?:ERR!|error)", REPORTED, read.npm_error),
    _rule("rake aborted", r"rake aborted!", REPORTED, read.message_below, certain=True),
    _rule("error response from", r".{0,40}Error response from daemon: ", REPORTED),
    _rule("│ error: ", r"│ Error: ", REPORTED, read.followed_by(r"[│╵]")),
    _rule("error during build", r"error during build:$", REPORTED),
    _rule("unmet dependencies", r"The following packages have unmet dependencies:", REPORTED),
    _rule("could not be resolved to", r"Your requirements could not be resolved", REPORTED,
          read.first_below(r"\s++- (?!.*satisfiable by)")),
    _rule("err_pnpm", r"\W?ERR_PNPM_", REPORTED),
    _rule("error ", r'error (?:\S+@\S+: |Couldn|An unexpected error|Your lockfile|Command ")', REPORTED),
    _rule("e: ", r"E: \S", REPORTED, read.single),
    _rule("×|╰─▶", r"\s*+(?:×|╰─▶) ", LOGGED, read.single),  # noqa: RUF001
    # Any language's exception, with or without frames
    _rule("error|exception|fault|throwable",
          rf"\s*+(?:Uncaught |\[|Caused by: |: )?(?!Error: .*:$){_EXCEPTION}(?: \[\w++\])?(?::|$)",
          REPORTED, read.stack_trace),
    _rule("unhandledpromise", r"\[UnhandledPromiseRejection", CRASH),
    # Databases, shells and command-line tools
    _located("error|fatal", r"(?:psql:\S{0,200}+ (?:error: |ERROR: |FATAL: )|ERROR \d++ \(\w++\)"
          r"|(?:Parse|Runtime) error(?: near line \d++)?: )"),
    _rule("error :", r"ERROR [45]\d\d: ", REPORTED, read.single),  # wget
    _rule("custom build", r"error: failed to run custom build", REPORTED, read.build_script_error),
    _rule("curl: (", r".{0,200}?curl: \(\d++\) ", REPORTED, read.single),
    _rule("error|fatal", r"(?:(?:parse )?error|Error|fatal|Fatal|FATAL)(?:\[\w++\])?: (?![\d.e%-]++$)",
          REPORTED, read.cause_list),
    _rule("error|fatal", r"\s*+[\w./+ -]{1,80}+: (?:fatal error|error|Error|fatal|ERROR): ",
          REPORTED),
    _rule("rejected]", r" ! \[(?:remote )?rejected\]", REPORTED),
    _rule('" exited with|" failed and exited', r'.*" (?:failed and )?exited with [1-9]', HINT,
          read.single),
    _rule("running after", r"Running after[_ ]script", HINT, read.single),
    _rule("fatal: [", r"fatal: \[", REPORTED),
    _rule("an error occurred|error from server", r"An error occurred \(|Error from server",
          REPORTED),
    _rule(": line |sh: ", r"\S{1,200}: line \d++: (?!warning)"
          r"|(?:\S{0,200}[/.]|-)?(?:ba|da|[azks])?sh: (?:\d++: )?(?!warning)\S",
          REPORTED, read.single),
    _rule("exec ", r"exec \S{1,200}: ", REPORTED),
    _rule(_OS_ERRORS, rf"[\w./+-]{{1,80}}+(?:\[\d++\]| \(child\))?: .*(?i:{_OS_ERRORS})", REPORTED,
          read.single),
    _rule("tar: |zip: |xz: |zstd: ", r"(?:tar|g?zip|bzip2|xz|zstd): (?!Removing lead"
          r"|.*as we read it"
          r"|.*in the future|Ignoring|.* ignored$|.*not dumped$)", REPORTED),
    _rule(": ", rf"(?:{_FILE_UTILITIES}): (?!warning|created|removing|.*binary file matches)",
          REPORTED),
    _named("fail|error|timeout|exception|✗|✘|✖|✕|×|❌", runner.FAILED_TEST, certain=False),  # noqa: RUF001
    _rule(" line ", rf"(?:Can't |Died |Undefined subroutine|.*(?i:{_OS_ERRORS})).*{_PERL_PLACE}",
          REPORTED),
    _rule(" line ", rf"(?!Use of uninit).*{_PERL_PLACE}", HINT),
)
# fmt: on

# For a message of any other form above `at ...` frames.
ANY_TRACE = _rule("", "", REPORTED, read.stack_trace)
_KEYWORDS = [(word, rule) for rule in RULES for word in rule.keywords]


def rules_that_fit(shape: str) -> list[Rule]:
    """List, in the table's order, the rules with a keyword that a row's shape holds."""
    return [rule for word, rule in _KEYWORDS if word in shape]
