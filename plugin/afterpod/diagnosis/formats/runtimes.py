"""What the runtimes of languages other than Python print of an exception or a crash."""

from afterpod.diagnosis.candidates import Role, Strength
from afterpod.diagnosis.formats import layouts as read
from afterpod.diagnosis.formats.layouts import Format, block_end, crash, dead_thread
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.window import LogRow

# Node and R print these only as they die.
FINAL_FOOTERS = ("Node.js v", "Execution halted")

# A parent that passes frames on may strip their indentation.
_FRAME = LazyPattern(r"\s++at (?:.*[:(]|\S++$)|at [\w.$<>/]++\(")
_CAUSE = r"Caused by: |\s*+\[cause\]: |\s*+---> |\s++cause: \w*Error|\s++\[errors\]: \[\s*+\w"
_MORE = r"[}\]]|Node\.js v\d|Require stack:|- /|Emitted 'error' event|at [^\s(]++\(|\.\.\. \d"
_caused_by = read.last_cause(_CAUSE, _MORE)
_listed_cause = read.last_cause(
    r" {2,4}(?:\d++: )?(?!at |-->|\.\.\. |[|=]|\d++ ++\|)\S", r"Caused by:$"
)
# These say less than the exception that wraps them.
_MUTE_CAUSE = LazyPattern(
    r"Caused by: [\w.]+\.(?:EOF|Timeout|Interrupted|ClosedChannel)Exception(?:: null)?$"
)
_R_FOOTER = LazyPattern(
    r"Calls: |In addition: |In \w|\d++: In |Execution halted|Backtrace:|Caused by ",
    r"[!\u2139✖] ",
)


def is_frame(rows: list[LogRow], at: int) -> bool:
    return at < len(rows) and bool(_FRAME.match(rows[at].body))


def _first_frame(rows: list[LogRow], start: int) -> int | None:
    """Find the first `at ...` frame of the JVM, Node or .NET, below a message of several rows."""
    for index in range(start + 1, min(start + read.NEARBY_ROWS, len(rows))):
        if _FRAME.match(rows[index].body):
            return index
        if rows[index].level or "Error" in rows[index].body or "Exception" in rows[index].body:
            return index if rows[index].body.lstrip().startswith(("Caused by", "--->")) else None
    return None


def stack_trace(rows: list[LogRow], start: int) -> tuple[int, int]:
    """A trace whose innermost cause comes last, or a list of causes as Cargo prints it."""
    if any(row.body == "Caused by:" for row in rows[start + 1 : start + 3]):
        return _listed_cause(rows, start)
    quoted, end = start, start
    while (frame := _first_frame(rows, end)) is not None:
        cause, end = _caused_by(rows, frame - 1)
        if cause >= frame and not _MUTE_CAUSE.match(rows[cause].body):
            quoted = cause
        if not frame <= cause == end:  # else the cause's message goes on, above its frames
            break
    is_plain = end == start and not rows[start].body.partition(":")[0].endswith("Error")
    return read.with_details(rows, start) if is_plain else (quoted, end)


def _r_error(rows: list[LogRow], start: int) -> tuple[int, int]:
    """rlang marks each cause with `!`. For a file that cannot be opened, a warning has its name."""
    end = block_end(rows, start, _R_FOOTER)
    for index in range(min(end + 3, len(rows) - 1), start, -1):
        if rows[index].body.startswith("! ") or "cannot open file" in rows[index].body:
            return index, block_end(rows, index, _R_FOOTER)
    return start, end


_GO_STACKS = read.followed_by(r"goroutine \d|\[signal |[\w./*()\[\]-]++.*\)$|created by |runtime ")
_RUBY_ERROR = r"\S{1,200}?:\d++:in [`'].*(?:\([A-Z][\w:]++\)$|': )"
_RUST_PANIC = r"(?: \(\d++\))? panicked at "
_PERL_PLACE = r"at \S{1,200} line \d++(?:, <\$?\w*+> \w++ \d++)?\.$"
_EXCEPTION = r"(?>(?:[\w$]++(?:\.|::))*)(?=[A-Z])[\w$]{0,80}(?:Error|Exception|Fault|Throwable)"

# fmt: off
FORMATS = (
    crash("^panic: |^fatal error: ", r"panic: |fatal error: (?!.*No such file)", _GO_STACKS),
    crash("^exception in", r'Exception in thread "main" ', stack_trace),
    dead_thread("^exception in", r'Exception in thread "', stack_trace),
    crash("^unhandled exception", r"Unhandled [Ee]xception[.:] ", stack_trace),
    crash("^terminating due", r"Terminating due to java\."),
    crash("^error occurred", r"Error occurred during initialization of", read.message_below),
    crash("^# a fatal|^# there is", r"# (?:A fatal error has|There is insuff)",
          read.first_below(r"# ++(?:SIG|Internal Error|Native memory)", more="#")),
    crash("^fatal error: ", r"FATAL ERROR: .*(?:[Hh]eap|Allocation|v8::)",
          read.followed_by(r"\d++: 0x|-++ Native")),
    crash("^(use `node", r"\(Use `node --trace-uncaught", read.message_above),
    crash("^[unhandledpromise", r"\[UnhandledPromiseRejection"),
    crash("^thread '", rf"thread 'main'{_RUST_PANIC}.*:$", read.message_below),
    dead_thread("^thread '", rf"thread '[^']*+'{_RUST_PANIC}.*:$", read.message_below),
    crash("^thread '", r"thread '[^']*+'.{0,20} (?:panicked|has overflowed)"),
    crash("^memory allocation", r"memory allocation of \d++ bytes failed"),
    crash("^terminate called", r"terminate called ", read.first_below(r"\s++what\(\):")),
    crash("assertion", r".{0,300}?(?:: |\] )Assertion [`'].* failed|Assertion failed: "),
    crash("^====error|^summary", r"(?:==\d++==ERROR|SUMMARY): \w{1,20}Sanitizer"),
    crash("^*** |^free(|^malloc(|^realloc(|^munmap|^double free|^corrupted",
          r"\*\*\* .{0,60} \*\*\*: terminated|(?:free|malloc|realloc|munmap_chunk)\(\): "
          r"|double free or corruption|corrupted (?:size|double)"),
    dead_thread("^#<thread", r"#<Thread:.* terminated with exception", read.message_below),
    Format("::in ", _RUBY_ERROR,
           read.last_cause(_RUBY_ERROR, r"Did you mean|\S.*(?:\]|\)|end)$(?<!\d\))"),
           Strength.CRASH),
    Format("^error in ", r"Error in .{1,300}?(?: :|`:|\):)(?: |$)", _r_error, Strength.TRACE),
    crash("^php |^fatal error|^parse error", r"(?:PHP )?(?:Fatal|Parse) error: ",
          read.followed_by(r"Stack trace:|#\d")),
    crash("^stack traceback:", r"stack traceback:$", read.message_above),  # Lua
    crash("^** (", r"\s*+\*\* \([\w.]++\) "),  # Elixir
    crash("^fortran ", r"Fortran runtime error: ", read.followed_by(r"Error termination|#\d")),
    crash("^syntax error |^execution error ",  # Clojure
          r"(?:Syntax|Execution) error (?:\(\w++\) )?.{0,80}at .*\)\.$", read.message_below),
    Format("^can't |^died |^undefined sub",
           rf"(?:Can't |Died |Undefined sub)(?!loc).*{_PERL_PLACE}"),
)
ANY_EXCEPTION = Format(
    "error|exception|fault|throwable",
    rf"\s*+(?:Uncaught |\[|Caused by: |: )?(?!Error: .*:$){_EXCEPTION}(?: \[\w++\])?(?::|$)",
    stack_trace,
)
ANY_PERL_ERROR = Format(" line ", rf"(?!Use of uninit).*{_PERL_PLACE}", strength=Strength.HINT)
# For a message of any other form above `at ...` frames.
ANY_TRACE = Format("", "", stack_trace)

ROLES = {
    Role.EXIT: (
        r"^execution halted|^compilation failed in require|^begin failed--",
        r"run with `rust_backtrace|^==\d++==aborting|\.interruptedexception(?:: null)?$",
    ),
    Role.WRAPPER: (
        r"could not create the java virtual|a fatal exception has occ|scoped thread panicked",
        r"called `result::unwrap\(\)` on an `err` value: (?:any|joinerror)",
    ),
    Role.SYMPTOM: (
        r"timeoutexception|rejectedexecutionexception|all goroutines are asleep",
        r"poisonerror|recverror|senderror",
    ),
}
# fmt: on
