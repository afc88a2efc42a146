"""Shells, databases and command-line tools."""

from afterpod.diagnosis.candidates import Role, Strength
from afterpod.diagnosis.formats import layouts as read
from afterpod.diagnosis.formats.layouts import Format, located, stated
from afterpod.diagnosis.formats.runtimes import stack_trace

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
FORMATS = (
    Format(": line |^file size|^cpu time|^segm|^bus error|^killed|^illegal|^floating|^aborted",
           r"(?:\S{1,200}: line \d++: ++\d++ )?(?:Segmentation fault|Bus error|Killed|Aborted"
           r"|(?:File size|CPU time) limit exceeded|Illegal instruction|Floating point exception)"
           r"(?: \(core dumped\)|$|  )", strength=Strength.CRASH),
    stated("^conflict (", r"CONFLICT \("),
    stated("^runtime error|^database error|^compilation error|^parsing error",  # dbt
           r"\s*+[A-Z]\w++ Error(?: in [a-z]++ \S++ \(|$)", read.message_below),
    located("^psql:|^error |^parse error|^runtime error",
            r"psql:\S{0,200}+ (?:error: |ERROR: |FATAL: )|ERROR \d++ \(\w++\)"
            r"|(?:Parse|Runtime) error(?: near line \d++)?: "),
    Format("^error :|curl: (", r"ERROR [45]\d\d: |.{0,200}?curl: \(\d++\) ", read.single),
    Format("from daemon", r".{0,40}Error response from daemon: "),
    Format("^│ error: ", r"│ Error: ", read.followed_by(r"[│╵]")),  # Terraform
    Format("^error|^fatal|^parse error",
           r"(?:(?:parse )?error|Error|fatal|Fatal|FATAL)(?:\[\w++\])?: "
           r"(?! *+(?:[\d.e%-]++|[Nn]one|no|false)$)", stack_trace),
    Format("error: |fatal: ", r"\s*+[\w./+ -]{1,80}+: (?:fatal error|error|Error|fatal|ERROR): "),
    Format("^! [", r" ! \[(?:remote )?rejected\]"),
    Format("^an error occurred|^error from server", r"An error occurred \(|Error from server"),
    Format(": line |sh: ", r"\S{1,200}: line \d++: (?!warning)"
           r"|(?:\S{0,200}[/.]|-)?(?:ba|da|[azks])?sh: (?:\d++: )?(?!warning)\S", read.single),
    Format("^exec ", r"exec \S{1,200}: "),
    Format(_OS_ERRORS, rf"(?:[\w./+@-]{{1,80}}+(?:\[\d++\]| \(child\))?: |(?=.* line \d++\.$))"
           rf".*(?i:{_OS_ERRORS})", read.single),
    Format(": ", r"(?:tar|g?zip|bzip2|xz|zstd): (?!Removing lead|.*as we read it|.*in the future"
           r"|Ignoring|.* ignored$|.*not dumped$)"
           rf"|(?:{_FILE_UTILITIES}): (?!warning|created|removing|.*binary file matches)"),
)

ROLES = {
    Role.FALLOUT: (r"current transaction is aborted|infailedsqltransaction",),
    Role.EXIT: (r"exiting with failure status|error is not recoverable|child returned status",),
    Role.WRAPPER: (
        r"(?:^|\d )aborted(?: \(core dumped\)|$|  )|\(sigabrt\)|could not apply [\da-f]{7}",
        r"failed to clone|clone of .{0,300} failed$|could not read from remote",
        r"automatic merge failed|failed to push some refs",
    ),
}
# fmt: on
