"""Masks passwords, tokens and keys in text that afterpod derives from a pod, or sends on.

Mask before shortening: a cut can remove the part by which a credential is known. Each search ahead
is bounded, or consumes what it read, so the time is linear in the text's length.
"""

import re
from functools import cache
from itertools import groupby
from typing import Any, TypeVar

from afterpod.runtime.terminal_text import without_escapes

T = TypeVar("T")

REDACTED = "[redacted]"
# The fields of records, and of their containers, that can quote a pod or a controller.
_QUOTING_FIELDS = frozenset(
    {
        *("message", "termination_message", "status_message", "unscheduled_message"),
        *("disruption_message", "excerpt", "diagnosis", "annotations", "containers"),
    }
)

# How the name of a credential ends. `max_tokens` and `password_file` end otherwise.
_PASSWORD = r"(?:pass(?:word|wd|phrase|code)|(?<=[_.-])(?:pass|pwd|pw))"
_KEY = (
    r"(?:api|access|secret|private|account|shared|signing|encryption|license|master|session|auth"
    r"|subscription|app|client|storage|admin|service|hmac)[_. -]?key(?:_base|-data|_id)?"
)
_OF_A_TOKENIZER = r"(?<!(?:pad|eos|bos|unk|sep|cls|per|max|num)_)(?<!(?:mask|stop|next)_)"
_OTHER = rf"(?:{_OF_A_TOKENIZER}token|secret|credentials?|(?<![a-z])(?:auth|pass|pwd|pat|jwt))"
_NAME = rf"(?:{_PASSWORD}|{_KEY}|{_OTHER})"

_QUOTE = r"""\\{0,7}+["']"""  # escaped once for each string that it is inside
_END = r"""(?:[,;.)\]}]{0,9}+(?:\s|$)|[,;&"'\\])"""
# What stands in a credential's place: no value, a variable, source code, or a mask.
_NO_VALUE = (
    r"(?!(?:none|null|nil|true|false|yes|no|undefined|\*{1,99}+|<[\w/| -]{1,40}>|%s|\{\w{0,60}\}"
    rf"|(?-i:\$[A-Z_]{{1,60}}+|[a-z_]{{1,40}}_{_NAME}|token|api_key)){_END}"
    r"|\[redacted\]|\$[{(]|(?-i:(?:os|self|args|cfg|config|settings)[.\[]|get\w{0,40}\())"
)
_QUOTED = rf"[bfru]?(?P<quote>{_QUOTE}){_NO_VALUE}(?P<secret>(?>(?:(?!(?P=quote))\\?+.)+))"
# A separator is part of the value, unless it ends the word or another setting follows.
_WORD = (
    rf"{_NO_VALUE}(?P<secret>(?>(?:[^\s\"'\\,;&)\]}}]|\\(?![\\\"'n])"
    r"|[,;&)\]}]{1,9}+(?![\s\"'\\]|$|[\w.-]{1,60}+=))+))"
)
_RANDOM = r"(?=[\w+/=.~-]{8})(?=[a-z_+/.~-]{0,60}+\d)"
# Enough where the context says little: both cases and a digit, or a long hexadecimal number.
_GENERATED = (
    r"(?-i:(?=\w{12})(?=\w{0,60}[A-Z])(?=\w{0,60}[a-z])(?=[A-Za-z_]{0,60}+\d)|(?=[0-9a-f]{32}))"
)
_NOT_PROSE = (
    r"(?!(?:is|are|was|must|should|can|cannot|and|or|not|to|for|from|in|if|when|with|via|on|flag"
    r"|option|argument|parameter|value|requires|required|missing|invalid|incorrect|expired|empty"
    rf"|eof|str|string|(?-i:[A-Z_]{{0,30}}(?:TOKEN|PASSWORD|KEY|SECRET))){_END})"
)
_NEXT_ARGUMENT = r"""(?: {1,9}+|\\?["'], ?)"""
_ASSIGNED = rf"(?:{_QUOTE}\]?)? {{0,40}}+(?:=>|:=|=(?!=)) {{0,9}}+"
_SHORT_FLAG = (
    r"(?:\b(?:sshpass|login|mongo\w{0,9})\b.{0,200}?[ '\"]-p|\bredis-cli\b.{0,200}?[ '\"]-a"
    r"|\bsqlcmd\b.{0,200}?[ '\"]-P|\bldap[a-z]{3,6}\b.{0,200}?[ '\"]-w)"
)

# A name at the end of a line has no value, as in PyTorch's "run the backward pass".
_NAMES = ("pass", "pwd?", "key", "token", "secret", "credentials?", "auth", "pat", "jwt")
_NAMES_WITH_VALUE = "|".join(f"{name}[^a-z\n]" for name in _NAMES)

# Each row has a quick test of the text in lower case, and patterns whose group `secret` is masked.
# A test's alternatives each begin with a literal character, and have no `|` inside.
_RULES = (
    (
        "private key|\n[a-z0-9+/]{64}",
        r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,9}-----(?P<secret>.+?)(?=-----END |\Z)",
        r"(?m-i:^(?=.{0,69}[A-Z])(?=.{0,69}[a-z])(?P<secret>[A-Za-z0-9+/]{64}(?:\S{6})?)$)",
    ),
    (
        "://|@",
        # A password can hold a `/` or an `@`. An earlier release may have cut off the host.
        r"""://[^\s:/"'\[]{0,200}+:(?!\d{1,5}[/?,]|\$\{)(?P<secret>[^\s"']{1,2000})@(?!sha256:)""",
        r"://[\w.-]{1,200}+:(?!\d)(?P<secret>[^\s\"'@/]{1,2000}+)(?<=…)",
        r"https?://(?P<secret>[\w-]{20,2000}+)(?::[^\s@/]{0,40}+)?@",
        r"(?<=\w):(?P<secret>[^\s:]{1,200})@tcp\(",  # Go's MySQL driver
        r"\bjdbc:oracle:\w{1,9}:\w{1,99}+/(?P<secret>[^\s@]{1,200}+)@",
        rf"(?<=\w):{_GENERATED}(?P<secret>[^\s:@/]{{1,200}}+)@(?!sha256:)",
        r"[?&;](?:[\w-]{0,30}signature|sig|key|code|sas)=" + _RANDOM.replace("+/", "+/%") + _WORD,
        r"(?:hooks\.slack\.com/\w{1,20}|/api/webhooks|\.office\.com/webhookb2)/(?P<secret>[\w/@-]+)",
    ),
    (
        "authorization|bearer|cookie",
        rf"authorization(?:{_QUOTE})?(?: ?[:=]|(?<=['\"]),) ?\[?b?(?:{_QUOTE})?"
        rf"(?:(?:basic|bearer|token|negotiate|ntlm|api-?key|key) {_NOT_PROSE}|{_RANDOM}){_WORD}",
        rf"\bbearer {_RANDOM}{_WORD}",
        rf"cookie(?:{_QUOTE})?: ?(?:{_QUOTE})?(?=[\w.-]{{1,99}}=)(?P<secret>[^\n\"'\\]+)",
    ),
    (
        f"{_NAMES_WITH_VALUE}|passw|passphrase|passcode",
        rf"{_NAME}(?:{_ASSIGNED}|{_QUOTE} ?: {{0,9}}+){_QUOTED}",
        rf"(?:{_PASSWORD}|{_KEY}): {{0,9}}+{_QUOTED}",
        rf"auth=\({_QUOTE}[^\"']{{0,99}}+{_QUOTE}, ?{_QUOTED}",
        rf"(?:{_PASSWORD}|{_KEY}){_ASSIGNED}(?![bfru]?{_QUOTE}|(?<= )(?<! = )){_WORD}",
        # Neither a count, as in `pass=12`, nor the shell's working directory.
        rf"{_OTHER}{_ASSIGNED}(?![bfru]?{_QUOTE}|[\d.]{{1,6}}+{_END}|(?<=pwd=)/|\(|(?<= )(?<! = ))"
        + _WORD,
        # A colon also joins the parts of an error, as in `invalid token: expired`.
        rf"{_PASSWORD}(?:{_QUOTE})?: {{0,9}}+(?![bfru]?{_QUOTE}|[a-z]{{1,30}}+:? [a-z/(\"']|:)"
        + _NOT_PROSE
        + _WORD,
        rf"(?:{_KEY}(?: provided)?|(?<!unexpected ){_OF_A_TOKENIZER}token|(?<=[\w-])secret)"
        rf"(?:{_QUOTE})?: {{0,9}}+(?:{_QUOTE})?{_RANDOM}{_WORD}",
        rf"\bsecret: {{0,9}}+(?:{_QUOTE})?(?=\w{{8}})(?!\w{{1,63}}+[-/.]){_RANDOM}{_WORD}",
        rf"(?<![\w-])--?[\w.-]{{0,40}}?{_NAME}{_NEXT_ARGUMENT}{_QUOTED}",
        rf"(?<![\w-])--?[\w.-]{{0,40}}?{_NAME} {{1,9}}+(?![-(\[]){_NOT_PROSE}{_WORD}",
        rf"{_NAME}(?:{_QUOTE})?,? {{0,40}}+(?:{_QUOTE})?value(?:{_QUOTE})?: ?{_QUOTED}",  # `env`
        rf"(?:{_PASSWORD}|{_KEY}|token)(?: is)? (?:{_QUOTE})?{_GENERATED}{_WORD}",
        rf"(?-i:(?<![A-Za-z])KEY)=(?:{_QUOTE})?{_GENERATED}{_WORD}",
        rf"{_PASSWORD}\t{{1,9}}+{_NOT_PROSE}{_WORD}",
        rf"{_NAME}%3D(?P<secret>(?>(?:(?!%26)[\w%.~+-])+))",  # in a URL inside a URL
        rf"<{_NAME}>(?P<secret>[^<\s]++)</",
    ),
    ("identified by|password ", rf"\b(?:identified by|(?-i:PASSWORD)|with password) {_QUOTED}"),
    (
        " -[puaw]|'-[puaw]|\"-[puaw]|creds|--user|--proxy-user|wandb login",
        rf"\b(?:mysql|mariadb|sshpass)\w{{0,9}}\b.{{0,200}}?[ '\"](?-i:-p)"
        rf"(?:{_QUOTE}(?!,))?{_WORD}",
        rf"{_SHORT_FLAG}{_NEXT_ARGUMENT}{_QUOTED}",
        rf"(?:{_SHORT_FLAG}|\bwandb login(?={_RANDOM.replace('(?=', '(?= ')})) {{1,9}}+{_WORD}",
        rf"(?<![\w-])(?:-u|--(?:proxy-)?user|--(?:src-|dest-)?creds)(?:=|{_NEXT_ARGUMENT})(?:{_QUOTE})?"
        rf"[\w.@-]{{1,99}}+:(?!\d{{1,5}}+{_END}|//){_WORD}",
    ),
    (
        r"gh[pousr]_|github_pat_|gl[a-z]{2,3}-|hf_|sk[-_]|rk_|xox|xapp-|a[ks]ia|aiza|ya29|eyj"
        r"|npm_|pypi-|dckr_|dapi|nvapi-|hv[sb]\.|sg\.|wandb_|:aa",
        r"(?-i:(?<![A-Za-z0-9_-])(?P<secret>"
        r"(?:gh[pousr]_|hf_|npm_|[sr]k_(?:live|test)_)[A-Za-z0-9]{20,}+(?!_)"
        r"|(?:github_pat_|gl(?:pat|rt|dt|cbt)-|pypi-AgE|dckr_pat_|nvapi-|wandb_v1_|AIza)[\w-]{20,}+"
        r"|sk-(?=[a-z0-9_-]{0,60}+[A-Z]|[a-z0-9]{32})[\w-]{20,}+|(?:xox[a-z]|xapp)-[\w-]{10,}+"
        r"|A[KS]IA[A-Z0-9]{16}\b|dapi[0-9a-f]{32}|(?:ya29|hv[sb]|SG)\.[\w.-]{20,}+"
        r"|eyJ[\w-]{10,}+(?>(?:\.[\w-]*+)*)|(?:bot)?\d{8,10}:AA[\w-]{30,}+))",
    ),
)


def _any_test() -> re.Pattern[str]:
    """All the tests in one. Grouped by their first characters, they take less than half as long."""
    alternatives = sorted(each for test, *_ in _RULES for each in test.split("|"))
    groups = groupby(alternatives, lambda each: each[0])
    return re.compile("|".join(f"{c}(?:{'|'.join(x[1:] for x in rest)})" for c, rest in groups))


_MAY_HOLD = _any_test()


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compiled at first use, since most commands meet no credential."""
    return re.compile(pattern, re.IGNORECASE | re.ASCII)


def _replacement(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return match.string[match.start() : start] + REDACTED + match.string[end : match.end()]


def masked(text: str) -> str:
    """Replace each credential with REDACTED. Text that has one also loses its colour codes."""
    plain = result = without_escapes(text)
    if not _MAY_HOLD.search(lower := f"\n{plain.lower()}"):
        return text
    for test, *patterns in _RULES:
        if re.search(test, lower):
            for pattern in patterns:
                result = _compiled(pattern).sub(_replacement, result)
    return text if result == plain else result


def names_credential(name: str) -> bool:
    """Whether a variable or a flag holds a credential, and not the place of one."""
    suffixes = r"(?>(?:[_.-]?(?:\d++|value|b64|base64|json|string|prod|dev))*)$"
    return _compiled(rf"(?:{_NAME}|(?<![a-z])key){suffixes}").search(name[-200:]) is not None


def masked_value(value: Any) -> Any:
    if isinstance(value, str):
        return masked(value)
    if isinstance(value, list):
        return list(map(masked_value, value))
    if isinstance(value, dict):
        return {key: masked_value(item) for key, item in value.items()}
    return mask_record(value)


@cache
def _quoting_fields(struct: type) -> frozenset[str]:
    is_log = getattr(struct, "KIND", None) == "log"
    return _QUOTING_FIELDS.intersection(() if is_log else getattr(struct, "__struct_fields__", ()))


def mask_record(record: T) -> T:
    """Mask a record's free text in place, as a struct or a dict. A log line stays as printed."""
    if isinstance(record, dict) and record.get("kind") != "log":
        record.update({n: masked_value(record[n]) for n in _QUOTING_FIELDS & record.keys()})
    struct: type = type(record)
    for name in _quoting_fields(struct):
        if value := getattr(record, name):
            setattr(record, name, masked_value(value))
    return record
