"""What the words of a line say: whether it complains, and whether it gives a cause."""

from afterpod.diagnosis.lazy_pattern import LazyPattern, words
from afterpod.diagnosis.peers import reports_peer
from afterpod.diagnosis.reports import Report, Role, Strength
from afterpod.diagnosis.window import Level, Row

_NONZERO = r"-?[1-9]\d*+"
_STATUS = (
    r"(?:non-?zero )?(?:exit|error|return|status)?[ _-]?(?:code|status)?[ :=]*+\(?"
    rf"(?![45]\d\d){_NONZERO}"  # an HTTP status is a cause
)
# A logger's or an exception's name, before a message.
_LABELS = r"^\W*+(?:[a-z_.]++:(?=[a-z]))?(?:[\w.$\[/-]++(?:\]?:| -|\]) ++){0,3}"
_LEAVING = (
    r"(?:[,;:.!] (?:exit|abort|clean|see |check |shutting|giving|stopping|rolling|quitting|bailing"
    r"|(?:nothing|no \w++) (?:was|were|will|has been) ).*)?\W*+$"
)

# "X failed", and no more. It is worth quoting only if X is something in particular.
_ONLY_FAILED = LazyPattern(
    rf"{_LABELS}((?:(?!assert|verif|authenti)[\w'./-]++ ){{0,3}})(?:failed|failure|aborted)"
    r"(?: with (?:an? )?(?:exception|error)s?)?" + _LEAVING
)
_EXCEPTION = LazyPattern(r"[\w.]{1,80}(?:error|exception): ")
_WITH_STATUS = words(r"(?:failed|exited) with ")
_ANY_WORK = words(
    r"job|run|task|step|stage|script|init|build|pipeline|process|command|train|backup|migration",
    r"setup|deploy|exec|work|main|program|app|container|\w++\.(?:py|sh)",
)

# The first row whose pattern is found in a line, in lower case, gives its role.
# fmt: off
ROLES = (
    (Role.STEP, LazyPattern(
        r'" (?:failed and )?exited with [1-9]\d*+(?:\.$| during )',
        r'^process completed with exit code',
        r"^the command '.*' returned a non-zero code",
        r"^running after.script|^uploading artifacts for failed job",  # GitLab
        r"^(?:job failed: (?:command terminated with )?|script returned )exit code [1-9]\d*+$",
    )),
    (Role.LAUNCHER, LazyPattern(
        r"childfailederror|failed \(exitcode: |^root cause \(first|^failures:$|<no_other_failures>",
        r"exits with return code|(?:mpirun|prterun) (?:detected|has exited)|^primary job ",
        r"^process failed, exit code -?[1-9]",  # ClearML's agent
    )),
    (Role.FALLOUT, LazyPattern(r"current transaction is aborted|infailedsqltransaction",
                               r"processgroupnccl preparing to dump")),
    (Role.EXIT, LazyPattern(
        r"^keyboardinterrupt|^systemexit: \d|signalexception: |closing signal sig|cancell?ederror$",
        r"^execution halted|^compilation (?:terminated|failed in require)|^begin failed--",
        r"for help visit|complete log of this run|re-run maven|to see the full stack|\[help \d\] h",
        r"for more information about|hydra_full_error|run with `rust_backtrace|^-> \[help",
        r"this (?:error originates|is an issue with|is (?:most likely|probably) (?:not )?a prob)",
        r"exiting with failure status|error is not recoverable|child returned status",
        r"^wandb: |^fail$|^finished: failure$|^error executing job with",
        r"exception was never retrieved|^==\d++==aborting",
        r"^(?:done: .*|\S{0,60} ?)exit status \d++$",
        rf"{_LABELS}(?:[\w'.-]++ ){{0,2}}(?:failed: )?(?:[\w'.-]++ ){{0,2}}"
        r"(?:failed|exit(?:ed|ing)?|finished|ended|terminated|died|returned)"
        rf"[ ,:(]++(?:(?:at|on) line \d++ )?(?:with )?(?:an? )?{_STATUS}"
        r"(?: (?:after|in) [\d.]++ ?\w++)?\W*+$",
        rf"{_LABELS}(?:aborting|exiting|giving up|fatal error|(?:an )?(?:unexpected |unhandled "
        r"|uncaught )?(?:error|exception)(?: occurred)?(?: (?:at|on) line \d++)?"
        rf"|something went wrong)(?:[ ,:(]++{_STATUS}\W*+$|{_LEAVING})",
        rf"^(?:(?:at|on|in) )?line \d++[ ,:(]++{_STATUS}\W*+$",
    )),
    (Role.TALLY, LazyPattern(
        r"\*\*\* \[.{0,300}\] error \d|not remade because|waiting for unfinished jobs|^failed: \S",
        r"recipe for target|build (?:failed|failure|stopped)|could not compile|aborting due to",
        r"(?:ld|linker command) (?:returned|failed)|configuring incomplete|linking with `",
        r"compilation (?:err|fail)|failed to execute goal.{0,200}test failures|too many (?:err"
        r"|fail)",
        r"^failed \(|^(?:failed|error) \S++(?: - |$)|^\[  failed  \] \d",
        r"^fail\s++\S++(?:\s++(?:\[|\(?\d).*)?$|tests? (?:run: |result: |failed|failures$)",
        r"(?<![\w.=:-])[1-9]\d*+ (?:(?:of|out of) \d++ )?(?:[a-z]++ )?(?:failed|failing|failures?"
        r"|errors?|problems?)(?:$|[,.;)!]|:$| in \d| generated| occurred| during| found| \(| test)",
        r"^> task \S++ failed|^evaluation failed :|look above for|at least one \w++ (?:did n|fail)",
        r"^result: fail|^error summary: [1-9]|== error summary: [1-9]|abort\w++ due to warnings",
        r"(?:^\W*+|pass.{0,20})fail(?:ed|ures)?:? ++[1-9]\d*+(?:[.,;] |\.?$)",
        r"(?:finished|completed|done) with errors\W*+$",
        r"see previous errors|(?:background|some|one or more) (?:\w++ ){1,2}failed\W*+$",
        r"(?<![\w.=:-])[1-9]\d*+ [a-z]++ (?:were unable to|could not) be [a-z]++\W*+$",
        r"^failed \d++ |^# fail |^tests:.*(?:failures|errors): [1-9]|^failures!",
        r"subprocess-exited-with-error|did not run successfully|failed building wheel",
        r"metadata-generation-failed|failed to build|could not build wheels|sub-process \S++ ret",
        r"^npm (?:err!|error) (?:code elifecycle|lifecycle |command failed|failed at the)",
    )),
    (Role.WRAPPER, LazyPattern(
        r"returned non-zero exit status|calledprocesserror|command failed|non-zero (?:exit )?code",
        r"py4jjavaerror: an error occurred while calling|\.pythonexception:$",
        r"papermillexecutionerror|cellexecutionerror",
        r"caught \w++ in (?:dataloader|replica|pin memory)|processraisedexception|raytaskerror",
        r"processexitedexception.*(?:exit code|sigterm|sigabrt)|remotetraceback|exceptiongroup: ",
        r"(?:^|\d )aborted(?: \(core dumped\)|$|  )|\(sigabrt\)|fatal python error: aborted",
        r"(?:giving|gave) up(?![^:]*+: )|retries exhausted$|didn't exit successfully",
        r"(?:failed|aborting) after \d++ (?:attempts|retries|tries)\W*+$|failed \d times",
        r"can't continue due to errors|failed to run custom build|error installing \S+:$",
        r"could not apply [\da-f]{7}|could not create the java virtual|a fatal exception has occ",
        r"failed to clone|clone of .{0,300} failed$|could not read from remote",
        r"see (?:the )?(?:logs?|above)|automatic merge failed|failed to push some refs",
        r"(?:worker|child|process|thread|task|producer)s?\b.{0,40}(?:died|exited|exit ?code"
        r"|crashed)",
        r"called `result::unwrap\(\)` on an `err` value: (?:any|joinerror)|scoped thread panicked",
    )),
    (Role.SYMPTOM, LazyPattern(
        r"timeouterror|timeoutexception|queue\.(?:empty|full)|eoferror$|brokenpipe|broken pipe",
        r"brokenprocesspool|brokenbarrier|timed out waiting|all goroutines are asleep",
        r"no (?:heartbeat|progress|response|result)|stalled|timed out after|deadline exceeded",
        r"with no output|exceeded the maximum (?:time|exec)|execution took longer",
        r"^timeout(?:: sending| has been exc| \(.{1,20}\) reached)",
        r"poisonerror|recverror|senderror|event loop is closed|connectionreseterror",
    )),
)
# fmt: on

_ENDING = words(
    r"(?:job|run|training|pipeline|application|program) (?:was |has )?(?:aborted|failed|crashed)",
    r"fatal error|(?:aborting|exiting|shutting down)\W*+$",
)
_EMPTY_TALLY = LazyPattern(
    r"\*\*\* \[|not remade because|waiting for unfinished|recipe for target|elifecycle",
    r"build (?:failed|failure|stopped)(?!: )|(?:see|look) above|see previous errors",
    r"at least one|evaluation failed|with errors\W*+$",
    r"^result: fail|due to warnings|^npm (?:err!|error) (?:lifecycle|command failed|failed at)",
)

# To find none of these is good news.
UNWANTED = (
    "error|fail|missing|invalid|problem|issue|warning|duplicate|diff|change|conflict|violation"
    "|vulnerab|anomal|orphan|leak|drift|regression|outlier|stale|expired|corrupt"
)
# Error words that tell of no error.
_HARMLESS = LazyPattern(
    rf"\b(?:0|no|zero|without(?: any)?) (?:[a-z]++ )?(?:{UNWANTED})\w*+(?: \w++)??"
    r"(?: found| occurred|\b)",
    r"\b(?:none|nothing|0) (?:\w++ )?(?:failed|timed out|denied|refused|aborted)|\w++=0\b(?!\.)",
    # Work that was done on bad items.
    r"^(?!(?:detect|encounter|expect|receiv|fail|reject)ed)[a-z]{2,20}ed (?:\d++ |the )"
    r"(?:\w++ with )?(?:failed|invalid|missing|corrupt\w*+|errors?)\b",
    r"\b(?:err(?:ors?)?|fail\w*+|fatal|missing|invalid)\"?(?: (?!in\b|after)\w++)?"
    r"\s*+[:=]?\s*+"
    r"(?:0\b|\d++\.\d++(?![.\w])|[\d.]++e-\d|\d++%|none|null|<nil>|false|\[\])",
    r"\b(?:std\.?|standard|squared?|absolute|relative|mean|test|val\w*+|train\w*+) error",
    r"(?<![\w./-])[\w.-]*+/[\w./-]*+",  # a path
    r"\w\(f?[\"'][^\"']*+[\"']\)",  # a call in source code
    r"\bfix\w*+ (?:\w++ ){0,2}(?:error|fail\w*+)",  # a commit's subject
)
_COMPLAINT = words(
    r"(?<![.=-])(?:failed|failing|fatal)\b(?![.-]\w)",
    r"(?<![.=-])(?:error|exception|failure|panic)"
    r"(?:[:!,\]]| ?[(\d]|\.?$| (?:in|on|at|from|when|with|while|was|occurred|[a-z]{2,20}ing)\b)",
    r"(?<=# )fail ++[1-9]",
    r"[1-9]\d*+ (?:errors|failures)\b|exited with [1-9]|exit (?:code|status):? [1-9]",
    r"(?:finished|ended|terminated|exited) with (?:status|code) [1-9]|look above for",
    r"(?:finished|completed|done) with errors",
    r"can(?:no|')t\b|could(?: no|n')t\b|unable to|not (?:found|set|exist|permitted|allowed|valid)",
    r"^fail:? ",
    r"no such |denied\b|refus(?:ed|ing)|invalid\b|unrecogni[sz]ed|unauthori[sz]ed|forbidden",
    r"timed out|out of memory|abort(?:ed|ing)|giving up|is required|must (?:be|have|not)",
    r"unknown (?:option|flag|command|arg)|unexpected\b|mismatch\b|corrupt(?:ed)?\b|unsupported\b",
    r"errors occurred|(?:not|never) defined|no \w++ found|not remade|no space left|missing\b",
    r"(?:does|did)(?: no|n')t (?:exist|match)|already (?:exists|in use)|bad file desc|unterminated",
)
# A complaint holds one of these. Looking for them first spares most rows the pattern.
_STEMS = (
    *("fa", "err", "ex", "panic", "no", "n't", "un", "denied", "refus", "invalid", " out", "out "),
    *("abort", "giving", "required", "must", "mis", "corrupt", "never", "forb", "already", "bad"),
)
_NO_COMPLAINT = LazyPattern(
    r"\s++warnings\.warn|head is now at |(?=[a-f]*+\d)[\da-f]{7,12} [a-z]|\w++ warning ",
    r"(?:please (?:check|see|re-?run|report|include)|alternatively|to (?:see|debug|re-?run))\b",
    r"removing (?:output|incomplete|partial)",
    r" {2,}+\d++ {2,}+\S",  # a row of a table
    r"exception ignored |exception in thread ",  # the traceback below it tells more
    r"\s*+(?:[✓✔√]|ok\b|pass|--- pass|=== run|checking |-- (?:look|perform|check)|\d*+ *+\|)",
    r".*(?:\bpassed\s++\[|\.\.\. ?ok\b|\sok$|\bxfail|\(ignored\)$)",
    r".*\b(?:skipping|skipped(?![,=:]| in|$))",
)


def role_of(row: Row, raised: bool = False) -> Role | None:
    """Give the role that a row's words have, or None if they may state a cause.

    An exception that was `raised` is worth quoting however vague, for its stack trace.
    """
    text = row.message.strip().lower()
    if reports_peer(text):
        return Role.PEER
    role = next((role for role, pattern in ROLES if pattern.search(text)), None)
    if role is Role.EXIT and raised and _EXCEPTION.match(text) and _WITH_STATUS.search(text):
        return Role.WRAPPER
    if role is None and (vague := _ONLY_FAILED.match(text)):
        particular = not _ANY_WORK.search(vague[1] or text) and " " in text.strip("*=#-! ")
        return Role.WRAPPER if raised or particular or _EXCEPTION.match(text) else Role.EXIT
    return role


def ends_program(row: Row) -> bool:
    return row.level is Level.FATAL or bool(_ENDING.search(row.message.lower()))


def says_nothing(report: Report) -> bool:
    """Whether a tool's tally names neither what failed nor how many."""
    is_tally = report.role is Role.TALLY and report.strength < Strength.TRACE
    return is_tally and bool(_EMPTY_TALLY.search(report.quoted.message.lower()))


def may_complain(shape: str) -> bool:
    return any(map(shape.__contains__, _STEMS))


def complains(row: Row) -> bool:
    """Whether a row of no known format reads like an error."""
    text = row.message.lower()
    if not _COMPLAINT.search(text) or _NO_COMPLAINT.match(text):
        return False
    return bool(_COMPLAINT.search(_HARMLESS.sub(" ", text)))
