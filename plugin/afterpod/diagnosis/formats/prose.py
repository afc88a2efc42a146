"""Plain English, for lines of no known format: whether one complains, or gives a reason."""

from afterpod.diagnosis.candidates import Role
from afterpod.diagnosis.lazy_pattern import LazyPattern, words

_STATUS = (
    r"(?:non-?zero )?(?:exit|error|return|status)?[ _-]?(?:code|status)?[ :=]*+\(?"
    r"(?![45]\d\d)-?[1-9]\d*+"  # an HTTP status is a cause
)
# A logger's or an exception's name, before a message.
_LABELS = r"^\W*+(?:[a-z_.]++:(?=[a-z]))?(?:[\w.$\[/-]++(?:\]?:| -|\]) ++){0,3}"
_LEAVING = (
    r"(?:[,;:.!] (?:exit|abort|clean|see |check |shutting|giving|stopping|rolling|quitting|bailing"
    r"|(?:nothing|no \w++) (?:was|were|will|has been) ).*)?\W*+$"
)

# "X failed", and no more. It is worth quoting only if X is something in particular.
_ONLY_FAILED = LazyPattern(
    rf"{_LABELS}((?:(?!assert|verif|authenti|test )[\w'./-]++ ){{0,3}})(?:failed|failure|aborted)"
    r"(?: with (?:an? )?(?:exception|error)s?)?" + _LEAVING
)
_EXCEPTION = LazyPattern(r"[\w.]{1,80}(?:error|exception): ")
_ANY_WORK = words(
    r"job|run|task|step|stage|script|init|build|pipeline|process|command|train|backup|migration",
    r"setup|deploy|exec|work|main|program|app|container|\w++\.(?:py|sh)",
)

# fmt: off
ROLES = {
    Role.EXIT: (
        r"^(?:done: .*|\S{0,60} ?)exit status \d++$",
        rf"{_LABELS}(?:[\w'.-]++ ){{0,2}}(?:failed: )?(?:[\w'.-]++ ){{0,2}}"
        r"(?:failed|exit(?:ed|ing)?|finished|ended|terminated|died|returned)"
        rf"[ ,:(]++(?:(?:at|on) line \d++ )?(?:with )?(?:an? )?{_STATUS}"
        r"(?: (?:after|in) [\d.]++ ?\w++)?\W*+$",
        rf"{_LABELS}(?:aborting|exiting|giving up|fatal error|(?:an )?(?:unexpected |unhandled "
        r"|uncaught )?(?:error|exception)(?: occurred)?(?: (?:at|on) line \d++)?"
        rf"|something went wrong)(?:[ ,:(]++{_STATUS}\W*+$|{_LEAVING})",
        rf"^(?:(?:at|on|in) )?line \d++[ ,:(]++{_STATUS}\W*+$",
    ),
    Role.BUILD_FAILED: (
        r"see previous errors|at least one \w++ (?:did n|fail)",
        r"(?:finished|completed|done) with errors\W*+$",
    ),
    Role.COUNT: (
        r"(?<![\w.=:-])[1-9]\d*+ (?:(?:of|out of) \d++ )?(?:[a-z]++ )?(?:failed|failing|failures?"
        r"|errors?|problems?|issues?)(?:$|[,.;)!]|:$| (?:in|and) \d| generated| occurred"
        r"| during| found| ?\(| \|| test)",
        r"(?:^\W*+|pass.{0,20}|\d, )fail(?:ed|ures)?:? ++[1-9]\d*+(?:[.,;] |\W*+$)",
        r"(?:background|some|one or more) (?:\w++ ){1,2}failed\W*+$",
        r"(?<![\w.=:-])[1-9]\d*+ [a-z]++ (?:were unable to|could not) be [a-z]++\W*+$",
    ),
    Role.WRAPPER: (
        r"returned non-zero exit status|command (?:failed|exited with)|non-zero (?:exit )?code",
        r"(?:exited|exit status|(?:exit|return|with) code):? [(\[]?[1-9]\d*+(?: \(sig\w++)?\W*+$",
        r"^(?!.*reason: ).{0,200}(?:giving|gave) up(?![^:]*+: )",
        r"retries exhausted$|too many retries",
        r"(?:failed|aborting) after \d++ (?:attempts|retries|tries)\W*+$|failed \d times",
        r"see (?:the )?(?:logs?|above)|(?:script|task|target) \S++ failed to \w++\W*+$",
        r"(?:worker|child|process|thread|task|producer)s?\b.{0,40}(?:died|exited|exit ?code"
        r"|crashed)",
    ),
    Role.SYMPTOM: (
        r"broken pipe|timed out (?:waiting|after)|deadline exceeded|stalled",
        r"no (?:heartbeat|progress|response|result)",
    ),
}
# fmt: on

# The program says that it is ending in failure.
ENDING = words(
    r"(?:job|run|training|pipeline|application|program) (?:was |has )?(?:aborted|failed|crashed)",
    r"fatal error|(?:aborting|exiting|shutting down)\W*+$",
)

# To find none of these is good news.
_UNWANTED = (
    "error|fail|missing|invalid|problem|issue|warning|duplicate|diff|change|conflict|violation"
    "|vulnerab|anomal|orphan|leak|drift|regression|outlier|stale|expired|corrupt"
)
# Error words that tell of no error.
_HARMLESS = LazyPattern(
    rf"\b(?:0|no|zero|without(?: any)?) (?:[a-z]++ )?(?:{_UNWANTED})\w*+(?: \w++)??"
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
    r"^fail:? |fail to |(?:errors|failures):$",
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
    r"(?:please (?:check|see|re-?run|report|include)|alternatively|try|to (?:see|debug|re-?run))\b",
    r"(?:\w++ )?cache (?:is )?not found|\s++reason: |removing (?:output|incomplete|partial)",
    r" {2,}+\d++ {2,}+\S",  # a row of a table
    # The traceback below these tells more.
    r"original exception was|exception ignored |exception in thread |error in (?:sys|atexit)",
    r"\s*+(?:[✓✔√✅]|ok\b|\(?pass|--- pass|=== run|checking |-- (?:look|perform|check)|\d*+ *+\|)",
    r".*(?:\bpassed\s++\[|\.\.\. ?ok\b|\sok$|\bxfail|\(ignored\)$)",
    r".*\b(?:skipping|skipped(?![,=:]| in|$))",
)

PROGRESS = LazyPattern(
    r"^(?:\S++ )?(?!nothing|missing|something|training |string)[a-z]{2,20}ing\b",
    r"^(?!expected|need|required)[a-z]{2,20}ed\b|^(?:wrote|sent|built|took|epoch|step|best)\b",
    r"\b(?:done|completed?|finished|ready|started|ok|written|passed|saved|bye)\b",
    r"\d%\||\.\.\.$|\d/\d|^\S++ \d++:? [a-z]{2,20}(?:ed|en)\b|\w=\S++ \w++=|^(?:real|user|sys)\s",
)
# These object to something wherever they stand.
OBJECTION = words(
    r"^no\b|nothing|never|only \d|expected|too \w|at (?:least|most)|below|exceed|please|unknown",
    r"(?:is|are|was|were|has|have|does|do|did|will) (?:not?\b|empty|stale)|not enough|bad\b|wrong",
    r"diverged|nan\b(?!\D{1,8}0\b)|requir|usage:|want \d",
    r"(?<=[a-z]\. )(?:run|re-?run|set|pass|specify|provide|fix) |out of date",
)
# These are as common in a summary, so they count only on stderr or above the word of a failure.
DOUBT = words(
    r"no\b|not\b|\w+n't|none\b|neither|empty|need|but\b|stale|already|another|without|lacks?\b",
    r"(?:has|have|holds|found|got|returned|matche[sd]) (?:0|zero)\b|only\b|should|must|wants?\b",
    r"(?:under|over|above|past|outside|beyond|short of) (?:the|its|\d)|\w++ than\b|threshold|limit",
    r"expired|differ|disagree|conflict|incom|incons|insuff|un(?:set|avail|reach|read|health|fin)",
    r"out of|used up|exhausted|is (?:closed|full|locked|held|down|gone|absent|\d++ \w++ old)",
    r"went (?:up|down)|\d.{0,60}(?:,| and) (?:this|the) \D{1,40}\d|, stopping|overdue",
    r"drift|outdated|rejected|blocked|disabled|truncated|malformed|duplicate|(?:dropp|fell)\w*+ to",
    r"(?:^|[;:,] )(?:set|pass|use|run|re-?run|give|specify|provide|choose|try|fix|ask) ",
)
NOTHING_WRONG = words(
    r"(?:no|0|zero|without) (?:\w++ )?(?:error|fail|problem|issue|warning|change|diff|more|new)",
    r"^ok\b|^all\b|^debconf: |\d++ not \w+ed\b|within (?:the|its)|looks? (?:good|fine)",
    r"recommended|should probably|(?:none|nothing) (?:\w++ )?(?:failed|wrong)",
    rf"no (?:\w++ )?(?:{_UNWANTED})",
    r"nothing to (?:do|commit)|up.to.date|as expected|succe|(?:errors?|failed|failures?)\W{1,3}0\b",
)


def refine_role(role: Role, text: str, raised: bool) -> Role:
    """Weigh a vague message. One that was `raised` is worth quoting for its stack trace."""
    is_exception = bool(_EXCEPTION.match(text))
    if role is Role.EXIT and raised and is_exception and "ed with " in text:
        return Role.WRAPPER
    if role is Role.CAUSE and (vague := _ONLY_FAILED.match(text)):
        particular = not _ANY_WORK.search(vague[1] or text) and " " in text.strip("*=#-! ")
        return Role.WRAPPER if raised or particular or is_exception else Role.EXIT
    return role


def may_complain(shape: str) -> bool:
    return any(map(shape.__contains__, _STEMS))


def complains(message: str) -> bool:
    """Whether a line reads like an error."""
    text = message.lower()
    if not _COMPLAINT.search(text) or _NO_COMPLAINT.match(text):
        return False
    return bool(_COMPLAINT.search(_HARMLESS.sub(" ", text)))
