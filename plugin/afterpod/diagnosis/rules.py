"""The ordered table of error formats. A new language or tool is a row here, and a sample."""

from collections import defaultdict
from typing import NamedTuple

from afterpod.diagnosis import report_readers as read
from afterpod.diagnosis import runner_readers as runner
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.reports import Check, Strength

HINT, LOGGED, REPORTED, TRACE, CRASH = Strength


class Rule(NamedTuple):
    # A row's shape must hold one, which spares most rows the pattern. It must begin with one that
    # is marked `^`, apart from indentation. Those cost nothing, and the others a search each.
    keywords: tuple[str, ...]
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


def _stated(keywords: str, pattern: str, reader: read.Reader = read.with_details) -> Rule:
    """A compile error, or a failed test's message."""
    return _rule(keywords, pattern, REPORTED, reader, check=Check.STATED)


def _named(
    keywords: str, pattern: str, reader: read.Reader = runner.failed_test, certain: bool = True
) -> Rule:
    """A failed test's name. It counts as stated if the reader finds a message for it."""
    return _rule(keywords, pattern, HINT, reader, certain=certain, check=Check.NAMED)


def _located(keywords: str, pattern: str, reader: read.Reader = read.with_details) -> Rule:
    """A remark on a place in a file, which counts only if something then says that it failed."""
    return _rule(keywords, pattern, REPORTED, reader, check=Check.LOCATED)


_GO_STACKS = read.followed_by(r"goroutine \d|\[signal |[\w./*()\[\]-]++.*\)$|created by |runtime ")
_RUBY_ERROR = r"\S{1,200}?:\d++:in [`'].*(?:\([A-Z][\w:]++\)$|': )"
_RUST_PANIC = r"(?: \(\d++\))? panicked at "
_PERL_PLACE = r"at \S{1,200} line \d++(?:, <\$?\w*+> \w++ \d++)?\.$"
_FILE = r"(?:\[ERROR\] |\[error\] |ERROR:? |e: )?\s*+[^\s:(]{1,200}+"
_PATH = r"\s*+[\w./@+-]{1,200}\."
_REMARK = r"(?!in |\(|\[?(?i:warn|note|info|remark))\S++ \S"
_EXCEPTION = r"(?:[\w$]++(?:\.|::))*+(?=[A-Z])[\w$]{0,80}(?:Error|Exception|Fault|Throwable)"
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
    _crash("^fatal python", r"Fatal Python error: ",
           read.followed_by(r"(?:Current t|T)hread 0x|Extension modules|Python runtime|Stack ")),
    _crash("traceback (", r"[\w.]{1,80}+ ++Traceback \(most recent call last\)$",
           read.ipython_trace),
    _crash('^file "', r'  File "[^"]++", line \d++$', read.first_below(r"\w+Error: ")),
    _crash("^timeout (", r"Timeout \([\d:.]++\)!$", read.followed_by("Thread 0x")),
    _crash("^panic: |^fatal error: ", r"panic: |fatal error: (?!.*No such file)", _GO_STACKS),
    _crash("^exception in", r'Exception in thread "main" ', read.stack_trace),
    _rule("^exception in", r'Exception in thread "', CRASH, read.stack_trace, background=True),
    _crash("^unhandled exception", r"Unhandled [Ee]xception[.:] ", read.stack_trace),
    _crash("^terminating due", r"Terminating due to java\."),
    _crash("^error occurred", r"Error occurred during initialization of", read.message_below),
    _crash("^# a fatal|^# there is", r"# (?:A fatal error has|There is insuff)",
           read.first_below(r"# ++(?:SIG|Internal Error|Native memory)", more="#")),
    _crash("^fatal error: ", r"FATAL ERROR: ", read.followed_by(r"\d++: 0x|-++ Native")),
    _crash("^thread '", rf"thread 'main'{_RUST_PANIC}.*:$", read.message_below),
    _rule("^thread '", rf"thread '[^']*+'{_RUST_PANIC}.*:$", CRASH, read.message_below,
          background=True),
    _crash("^thread '", r"thread '[^']*+'.{0,20} (?:panicked|has overflowed)"),
    _crash("^memory allocation", r"memory allocation of \d++ bytes failed"),
    _crash("^terminate called", r"terminate called ", read.first_below(r"\s++what\(\):")),
    _crash("^libc++abi", r"libc\+\+abi(?:\.dylib)?: terminating"),
    _crash("assertion", r".{0,300}?(?:: |\] )Assertion [`'].* failed|Assertion failed: "),
    _crash("^====error|^summary", r"(?:==\d++==ERROR|SUMMARY): \w{1,20}Sanitizer"),
    _crash("^(use `node", r"\(Use `node --trace-uncaught", read.message_above),
    _crash("^*** |^free(|^malloc(|^realloc(|^munmap|^double free|^corrupted",
           r"\*\*\* .{0,60} \*\*\*: terminated|(?:free|malloc|realloc|munmap_chunk)\(\): "
           r"|double free or corruption|corrupted (?:size|double)"),
    _rule("^#<thread", r"#<Thread:.* terminated with exception", CRASH, read.message_below,
          background=True),
    _rule("::in ", _RUBY_ERROR, CRASH,
          read.last_cause(_RUBY_ERROR, r"Did you mean|\S.*(?:\]|\)|end)$(?<!\d\))")),
    _rule("^error in ", r"Error in .{1,300}?(?: :|`:|\):)(?: |$)", TRACE, read.r_error),
    _crash("^php |^fatal error|^parse error", r"(?:PHP )?(?:Fatal|Parse) error: ",
           read.followed_by(r"Stack trace:|#\d")),
    _crash("^stack traceback:", r"stack traceback:$", read.message_above),
    _crash("^** (", r"\s*+\*\* \([\w.]++\) "),
    _crash("^fortran ", r"Fortran runtime error: ", read.followed_by(r"Error termination|#\d")),
    _crash("^syntax error |^execution error ",  # Clojure
           r"(?:Syntax|Execution) error (?:\(\w++\) )?.{0,80}at .*\)\.$", read.message_below),
    _rule(": line |^file size|^cpu time|^segm|^bus error|^killed|^illegal|^floating|^aborted",
          r"(?:\S{1,200}: line \d++: ++\d++ )?(?:Segmentation fault|Bus error|Killed|Aborted"
          r"|(?:File size|CPU time) limit exceeded"
          r"|Illegal instruction|Floating point exception)(?: \(core dumped\)|$|  )", CRASH),
    _rule("^error: unexpected", r"ERROR: Unexpected .* encountered in worker", CRASH),
    _rule("^traceback :", r"\s++traceback : Signal \d++ \(SIG(?!TERM|INT)", CRASH, read.single),
    _rule("exited on signal", r".{0,20} noticed that process rank .* exited on signal", CRASH),
    # CI runners
    _rule("^no output|^too long|exceeded|took longer|^timeout",
          r"No output has been received in the last|Too long with no output"
          r"|.{0,80}exceeded the maximum (?:time|execution|log)|.{0,30}execution took longer than"
          r"|Timeout (?:has been exceeded|\(.{1,20}\) reached)|timeout: sending signal ",
          REPORTED, read.single, certain=True),
    _rule("exited with", r'.*" (?:failed and )?exited with [1-9]\d*+(?:\.$| during )', HINT,
          read.single),
    _rule("^running after", r"Running after[_ ]script", HINT, read.single),
    # Test runners
    _stated("^e  ", r"E {3,}+\S", runner.pytest_failure),
    _named("^___", r"_{3,}+ (?=.*(?i:test)).{1,300} _{3,}+$", read.single, certain=False),
    _named("^--- fail", r"\s*+--- FAIL: ", runner.go_test),
    _stated("^● ", r"  ● (?!Console|Validation Warn|Deprecation)", read.message_below),
    _stated("<<< ", r".*<<< (?:FAILURE|ERROR)!$", read.first_below(r"[\w.$]++(?::|$)")),
    _stated("^failures (", r"Failures \([1-9]\d*+\):$", read.first_below(r"\s++=> ")),  # JUnit 5
    _stated("^failure/error", r"\s++Failure/Error:",
            read.first_below(r"\s++(?:expected|[\w:]{1,80}Error:)")),
    _stated("^failure:|^error:|^) ", r"\s*+(?:\d++\) )?(?:Failure|Error):$",  # minitest
            read.first_below(r"(?!\w++(?:::\w++)*+#)\s*+\S")),
    _named("^not ok", r"\s*+not ok(?: \d++)?(?!.*# (?:TODO|SKIP))", runner.tap_test),
    _stated("^# ", r"#\s++(?:Failed test|Looks like you planned )"),
    _named("dubious, ", r".{0,200}Dubious, test returned", read.single),
    _stated("^failed asserting", r"Failed asserting that "),
    _named("^) ", r"\s*+\d++\) (?:(?:doc)?test .*\)$|[\w\\]++::test)"),  # ExUnit, PHPUnit
    _stated("xctassert", r".{0,300}XCTAssert\w*+ failed"),
    _stated(": failure", r"\S{1,200}?:\d++: Failure$", read.message_below),  # GoogleTest
    _stated("^assert", r"\s++(?:ASSERT FAILED|Assertion Failed): |ASSERT:\S"),
    _stated("^==== ", r"==\d++== (?:Invalid (?:read|write|free)|.{0,40}uninitialised"  # Valgrind
            r"|.{0,80}are definitely lost in)", read.single),
    _named("^/ |^//", r"\s*+\d++/\d++ .{1,200} (?:FAIL|TIMEOUT) ++[\d.]++s"  # Meson, Bazel
           r"|//\S++ ++(?:FAILED|TIMEOUT) in ", read.single),
    _named("^fail|^there w|^[error] |^errors|^tests in|^the following", runner.FAILURE_LIST,
           runner.failure_list),
    # Compilers, linkers and linters
    _stated("error", _FILE + r"(?::\d++(?:[:.-]\d++){0,2}:|\(\d++(?:,\d++)?\) ?:| ?:\d++:\d++ -) "
            r"(?:fatal |syntax )?(?:[Ee]rror|ERROR)\b(?! in)"),
    _stated("^[error] |^e: ", r"(?:\[ERROR\]|\[error\]|e:) \S{1,200}?\.\w++:[ \[(]*+\d++[,:]"),
    _stated("^error[e|^✘ [error]", r"error\[E\d++\]|✘ \[ERROR\] "),  # rustc, esbuild
    _stated("::: ", r"\S{1,200}?\.py:\d++:\d++: [EF]\d"),
    _stated("^error in ", r"ERROR in \S++(?: [\d:-]++)?$", read.message_below),  # webpack
    _stated("^runtime error in|^database error in|^compilation error in",  # dbt
            r"\s*+\w++ Error in [a-z]++ \S++ \(", read.message_below),
    _stated("undefined |multiple def|cannot find -l",
            r".{0,300}?(?:: undefined reference to|: multiple definition of|: cannot find -l"
            r"|error: undefined symbol)|Undefined symbols for"),
    _stated("^:  ", r"\s++\d++:\d++ ++(?:error|✖)  "),  # ESLint, Stylelint
    _stated("^^-|^^ sc|^^^ sc", r" *+\^-*+\^? SC\d++"),  # ShellCheck
    _stated(" error ", r" *+\d++ \| ERROR ++\| "),  # PHP_CodeSniffer
    _stated("^would reformat|^[warn] code style|^code style|^diff in |coverage |^error: ",
            r"[Ww]ould reformat:? \S|(?:\[warn\] )?Code style issues found"
            r"|Diff in \S+(?::| at line )\d++:$"
            r"|.{0,40}coverage .{0,60}not (?:met|reached)|ERROR: \S++ Imports are incorrectly",
            read.single),
    _located("^--> ", r" *+--> [^\s:]++:\d++:\d++$", read.finding_above),
    _located("::|(,)", _PATH + r"\w{1,10}(?::\d++:\d++:?|\(\d++,\d++\):) " + _REMARK),
    # Without a column, some languages' loggers and notes look the same.
    _located(": ", _PATH + r"(?!(?:go|py|c|cc|cpp|h|java|rs|lua|ac|am):)[a-z]{2,5}: ?\d++:? "
             + _REMARK),
    _stated("^can't locate|^global symbol|^syntax error at",
            r"Can't locate \S++ in @INC|Global symbol \"|syntax error at \S++ line ", read.single),
    _stated("^conflict (", r"CONFLICT \("),
    _stated("^cmake error", r"CMake Error(?: at .*)?:$", read.message_below),
    _stated("^! ", r"! (?:LaTeX Error|Undefined control|Package \w++ Error|Missing )"),
    _rule("*** ", r"\S{1,100}+ \*\*\* ", REPORTED, read.single),
    # Package managers and build tools
    _rule("^* what went", r"\* What went wrong:", REPORTED,
          read.last_cause(r"\s*+> ", r"Execution failed|A problem|Could not")),
    _rule("^npm err", r"npm (?:ERR!|error)", REPORTED, read.npm_error),
    _rule("err_pnpm|^error ", r"\W?ERR_PNPM_|error (?:\S+@\S+: |Couldn|An unexpected error"
          r'|Your lockfile|Command "|during build:$)', REPORTED),  # pnpm, Yarn, Vite
    _rule("^rake aborted", r"rake aborted!", REPORTED, read.message_below, certain=True),
    _rule("^error: failed to run", r"error: failed to run custom build", REPORTED,
          read.build_script_error),
    _rule("^your requirements", r"Your requirements could not be resolved", REPORTED,
          read.first_below(r"\s++- (?!.*satisfiable by)")),
    _rule("^the following", r"The following packages have unmet dependencies:", REPORTED),
    _rule("^e: ", r"E: \S", REPORTED, read.single),
    _rule("from daemon", r".{0,40}Error response from daemon: ", REPORTED),
    _rule("^│ error: ", r"│ Error: ", REPORTED, read.followed_by(r"[│╵]")),
    _rule("^× |^╰─▶", r"\s*+(?:×|╰─▶) ", LOGGED, read.single),  # noqa: RUF001
    # Any language's exception, with or without frames
    _rule("error|exception|fault|throwable",
          rf"\s*+(?:Uncaught |\[|Caused by: |: )?(?!Error: .*:$){_EXCEPTION}(?: \[\w++\])?(?::|$)",
          REPORTED, read.stack_trace),
    _rule("^[unhandledpromise", r"\[UnhandledPromiseRejection", CRASH),
    # Databases, shells and command-line tools
    _located("^psql:|^error |^parse error|^runtime error",
             r"psql:\S{0,200}+ (?:error: |ERROR: |FATAL: )|ERROR \d++ \(\w++\)"
             r"|(?:Parse|Runtime) error(?: near line \d++)?: "),
    _rule("^error :|curl: (", r"ERROR [45]\d\d: |.{0,200}?curl: \(\d++\) ", REPORTED, read.single),
    _rule("^error|^fatal|^parse error",
          r"(?:(?:parse )?error|Error|fatal|Fatal|FATAL)(?:\[\w++\])?: "
          r"(?! *+(?:[\d.e%-]++|[Nn]one|no|false)$)",
          REPORTED, read.cause_list),
    _rule("error: |fatal: ", r"\s*+[\w./+ -]{1,80}+: (?:fatal error|error|Error|fatal|ERROR): ",
          REPORTED),
    _rule("^! [", r" ! \[(?:remote )?rejected\]", REPORTED),
    _rule("^an error occurred|^error from server", r"An error occurred \(|Error from server",
          REPORTED),
    _rule(": line |sh: ", r"\S{1,200}: line \d++: (?!warning)"
          r"|(?:\S{0,200}[/.]|-)?(?:ba|da|[azks])?sh: (?:\d++: )?(?!warning)\S",
          REPORTED, read.single),
    _rule("^exec ", r"exec \S{1,200}: ", REPORTED),
    _rule(_OS_ERRORS, rf"[\w./+-]{{1,80}}+(?:\[\d++\]| \(child\))?: .*(?i:{_OS_ERRORS})", REPORTED,
          read.single),
    _rule(": ", r"(?:tar|g?zip|bzip2|xz|zstd): (?!Removing lead|.*as we read it|.*in the future"
          r"|Ignoring|.* ignored$|.*not dumped$)"
          rf"|(?:{_FILE_UTILITIES}): (?!warning|created|removing|.*binary file matches)", REPORTED),
    # Formats so loose that any other goes first
    _named("fail|error|timeout|exception|✘|^✗|^✖|^✕|^❌", runner.FAILED_TEST, certain=False),
    _rule(" line ", rf"(?=Can't |Died |Undefined sub|.*(?i:{_OS_ERRORS})).*{_PERL_PLACE}",
          REPORTED),
    _rule(" line ", rf"(?!Use of uninit).*{_PERL_PLACE}", HINT),
)
# fmt: on

# For a message of any other form above `at ...` frames.
ANY_TRACE = _rule("", "", REPORTED, read.stack_trace)

_ANYWHERE: dict[str, list[int]] = defaultdict(list)
_BY_INITIAL: dict[str, list[tuple[str, int]]] = defaultdict(list)
for _number, _each in enumerate(RULES):
    for _word in _each.keywords:
        if _word.startswith("^"):
            _BY_INITIAL[_word[1]].append((_word[1:], _number))
        else:
            _ANYWHERE[_word].append(_number)


def rules_that_fit(shape: str) -> list[Rule]:
    """List, in the table's order, the rules with a keyword that a row's shape holds."""
    start = shape.lstrip()
    numbers = {number for word, number in _BY_INITIAL.get(start[:1], ()) if start.startswith(word)}
    for word in filter(shape.__contains__, _ANYWHERE):
        numbers.update(_ANYWHERE[word])
    return [RULES[number] for number in sorted(numbers)]
