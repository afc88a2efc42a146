"""Compilers, linkers, linters, build tools and package managers."""

from afterpod.diagnosis.candidates import Role, Strength
from afterpod.diagnosis.formats import layouts as read
from afterpod.diagnosis.formats.layouts import Format, located, stated
from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.window import LogRow

# A build says that it fails on warnings.
STRICT = words(
    r"warnings? (?:\w++ )?treated as errors|warnings? in strict mode|found too many warnings",
    r"warnings-as-errors|(?:failing|failed) due to (?:-werror|warnings)|treating warnings as",
)
_NPM_FIELD = LazyPattern(
    r"npm \S++(?:$| (?:code (?!ELIFECYCLE)|(?:errno|syscall|path|argv|node|npm|Linux|Darwin) ))"
)
_NPM_RELAYED_ERROR = LazyPattern(r"npm \S++ (?!command ).*(?:[Ee]rror:|not found|No such file)")
_gradle_cause = read.last_cause(r"\s*+> ", r"Execution failed|A problem|Could not")


def _npm_error(rows: list[LogRow], start: int) -> tuple[int, int]:
    """npm puts the same prefix on its fields, its message and its advice."""
    end = start
    while end + 1 < len(rows) and (rows[end + 1].body or "npm e").lower().startswith("npm e"):
        end += 1
    said = [i for i in range(start, end + 1) if rows[i].body and not _NPM_FIELD.match(rows[i].body)]
    if said and rows[said[0]].body.endswith((" failed", " occurred")):  # a child's output follows
        said = [i for i in said if _NPM_RELAYED_ERROR.match(rows[i].body)] or said
    return next(iter(said), start), end


def _gradle_error(rows: list[LogRow], start: int) -> tuple[int, int]:
    """Any message, and then its causes."""
    return _gradle_cause(rows, read.message_below(rows, start)[0])


_FILE = r"(?:\[ERROR\] |\[error\] |ERROR:? |e: )?\s*+[^\s:(]{1,200}+(?::\\[^\s:(]{1,200}+)?"
_PATH = r"\s*+[\w./@+-]{1,200}\."
_REMARK = r"(?!in |\(|\[?(?i:warn|note|info|remark))\S++ \S"

# fmt: off
FORMATS = (
    stated("error", _FILE + r"(?::\d++(?:[:.-]\d++){0,2}:|\(\d++(?:,\d++)?\) ?:| ?:\d++:\d++ -) "
           r"(?:fatal |syntax |\w++: )?(?:[Ee]rror|ERROR)\b(?! in)"
           r"|[^\s+].{0,100}? [\w./+-]{1,200}+:\d++:\d++: (?:fatal )?error"),  # after any prefix
    stated("^[error] |^e: ", r"(?:\[ERROR\]|\[error\]|e:) \S{1,200}?\.\w++:[ \[(]*+\d++[,:]"),
    stated("^error[e|^✘ [error]|^error • |^error - ",  # rustc, esbuild, Dart
           r"error\[E\d++\]|✘ \[ERROR\] |\s++error [•-] "),
    stated("^❌", r"❌ ++\S{1,300}?:\d++:\d++: "),  # xcpretty
    stated("error: ", r"(?:\[error\] )?-- (?:\[E\d++\] )?(?:\w++ ){0,3}Error: "),  # Scala 3
    stated(".dart:::", r"\S+\.dart:\d++:\d++:$", read.message_below),
    stated("::: ", r"\S{1,200}?\.py:\d++:\d++: [EF]\d"),
    stated("^error in ", r"ERROR in \S++(?: [\d:-]++)?$", read.message_below),  # webpack
    stated("^type error: |^module not found: ", r"Type error: |Module not found: "),  # Next.js
    stated("ecmascript", r"Ecmascript file had an error|Parsing ecmascript source code failed",
           read.first_below(r"[A-Z]")),  # Turbopack
    stated("undefined |multiple def|cannot find -l|error lnk",
           r".{0,300}?(?:: undefined reference to|: multiple definition of|: cannot find -l"
           r"|error: undefined symbol|: error LNK)|Undefined symbols for"),
    stated("^:  ", r"\s++\d++:\d++ ++(?:error|Error:|✖) "),  # ESLint, Stylelint
    stated("^^-|^^ sc|^^^ sc", r" *+\^-*+\^? SC\d++"),  # ShellCheck
    stated("^>> issue", r">> Issue: \[B\d"),  # Bandit
    stated(" error ", r" *+\d++ \| ERROR ++\| "),  # PHP_CodeSniffer
    stated("^would reformat|^[warn] code style|^code style|^diff in |coverage |^error: ",
           r"[Ww]ould reformat:? \S|(?:\[warn\] )?Code style issues found"
           r"|Diff in \S+(?::| at line )\d++:$"
           r"|.{0,40}coverage .{0,60}not (?:met|reached)|ERROR: \S++ Imports are incorrectly",
           read.single),
    located("^--> ", r" *+--> [^\s:]++:\d++:\d++$", read.message_above),  # Ruff
    located("::|(,)", _PATH + r"\w{1,10}(?::\d++:\d++:?|\(\d++,\d++\):) " + _REMARK),
    # Without a column, some languages' loggers and notes look the same.
    located(": ", _PATH + r"(?!(?:go|py|c|cc|cpp|h|java|rs|lua|ac|am):)[a-z]{2,5}: ?\d++:? "
            + _REMARK),
    stated("^can't locate|^global symbol|^syntax error at",
           r"Can't locate \S++ in @INC|Global symbol \"|syntax error at \S++ line ", read.single),
    stated("^cmake error", r"CMake Error(?: at .*)?:$", read.message_below),
    stated("^! ", r"! (?:LaTeX Error|Undefined control|Package \w++ Error|Missing )"),
    stated("*** ", r"\S{1,100}: \*\*\* ", read.single),
    Format("^* what went", r"\* What went wrong:", _gradle_error),
    stated("^# npm audit", r"# npm audit report$", read.first_below(r".* - https://")),
    Format("^npm err", r"npm (?:ERR!|error)", _npm_error),
    Format("err_pnpm|^error ", r"\W?ERR_PNPM_|error (?:\S+@\S+: |Couldn|An unexpected error"
           r'|Your lockfile|Command "|during build:$)'),  # pnpm, Yarn, Vite
    Format("^rake aborted", r"rake aborted!", read.message_below, certain=True),
    Format("^error: failed to run", r"error: failed to run custom build",
           read.followed_by(r"Caused by:$|note: ")),
    Format("^your requirements", r"Your requirements could not be resolved",
           read.first_below(r"\s++- (?!.*satisfiable by)")),
    Format("^the following", r"The following packages have unmet dependencies:"),
    Format("^e: ", r"E: \S", read.single),
    Format("^no match for|^no matching package|nothing provides|^problem",  # dnf
           r"No match for argument: |No matching package to install: |.{0,20}nothing provides "
           r"| ?Problem(?: \d++)?: (?:package|cannot install|conflicting|problem with)",
           read.first_below(r"\s++- nothing provides ")),
    Format("hunk", r"Hunk #\d++ FAILED|\d++ out of \d++ hunks? (?:FAILED|ignored)", read.single),
    Format("^× |^╰─▶", r"\s*+(?:×|╰─▶) ", read.single, Strength.LOGGED),  # noqa: RUF001
)

ROLES = {
    Role.EXIT: (
        r"^compilation terminated|for help visit|complete log of this run|re-run maven|^-> \[help",
        r"^total time: |to see the full stack|for more information about",
        r"this (?:error originates|is an issue with|is (?:most likely|probably) (?:not )?a prob)",
    ),
    Role.BUILD_FAILED: (
        r"\*\*\* \[.{0,300}\] error \d|not remade because|waiting for unfinished jobs",
        r"recipe for target|build (?:failed|failure|stopped)(?!: (?!subcommand))",
        r"build did not complete|abort\w++ due to warnings|^failed to compile\.$|^issues found$",
        r"^> build error occurred|^build script failed",
        r"^npm (?:err!|error) (?:code elifecycle|lifecycle |command failed|failed at the)",
        r"err_pnpm_recursive_(?:run|exec)_first_fail",
        r"^(?:dh_\w++|dpkg-buildpackage): .*(?:returned|gave error) exit",
    ),
    Role.COUNT: (
        r"^failed: \S|build (?:failed|failure|stopped)|could not compile|aborting due to",
        r"(?:ld|linker command) (?:returned|failed)|configuring incomplete|linking with `",
        r"compilation (?:err|fail)|^error: failed to compile \w",
        r"too many (?:err|fail)|^> task \S++ failed|resource linking fail",
        r"subprocess-exited-with-error|did not (?:run|complete) successfully|failed building wheel",
        r"metadata-generation-failed|failed to build|could not build wheels|sub-process \S++ ret",
    ),
    Role.WRAPPER: (
        r"failed to run custom build|error installing \S+:$|didn't exit successfully",
        r"^execution failed for task '",
        r"can't continue due to errors|failed to resolve the transaction|finished with non-zero",
    ),
}
# fmt: on
