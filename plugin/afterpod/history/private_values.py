"""Removes the commands and values that Kubernetes and the runtimes quote in their messages."""

import re

from afterpod.runtime.credentials import REDACTED, masked

_STRING = r'"(?:[^"\\]|\\.)*"?'
# The API server's validation errors read `field.path: Invalid value: VALUE: detail`:
# https://github.com/kubernetes/kubernetes/blob/008b3652959ca58af8be3fb5b6ecfe9ae7638282/staging/src/k8s.io/apimachinery/pkg/util/validation/field/errors.go
_FIELD_ERROR = re.compile(r"(?:Invalid value|Unsupported value|Duplicate value|Not found): ")
_PRIVATE_FIELD = re.compile(r"\.(?:env\[|(?:command|args|annotations|httpHeaders)\b)")
_SIMPLE_VALUE = re.compile(r'"|-?\d|true|false|null')
_TOKEN = re.compile(rf"{_STRING}|[^\"]", re.DOTALL)
# Older servers show the bytes around a syntax error.
_BODY_EXCERPT = re.compile(r", error found in #\d+ byte.*", re.DOTALL)
# A webhook words its refusal freely, but often prints a piece of the pod as JSON or as Go does.
_PRINTED_VALUE = re.compile(rf'("value": ?|\bValue: ?){_STRING}')


def _up_to(*endings: str) -> str:
    """A group for all text before the last of an ending, or else to the end of a cut message.

    Most of these messages do not escape what they quote, so an earlier ending can be part of it.
    """
    return f"({''.join(f'.*(?={ending})|' for ending in endings)}.*)"


# A command line given as the program's name. The name is kept, since the error is about it.
_PROGRAM = r"[^\s\"`\\=]*+"
_MORE = rf"{_PROGRAM}(?![\\\"`])[ =]?"
_AFTER_PROGRAM = r'"(?:: (?:executable|stat |permission|is a dir|cannot run)| in PATH)'
_NOT_RUNNABLE = ": (?:no such file|not a dir|permission denied|file name too long|exec format)"

# The one group of each pattern is private. A quotation mark can be escaped several times over.
_QUOTATIONS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        # Kubelet, on a failed hook. The second form also quotes the whole container's spec:
        # https://github.com/kubernetes/kubernetes/blob/00bdb3fade2ef1ada898bd8fae2c6a1958da3a5d/pkg/kubelet/lifecycle/handlers.go
        r"(?:Exec|H(?:TTP|ttp)) lifecycle hook " + _up_to(" for Container ", " failed - error"),
        r"(?:couldn't find port: \S+ in |[Ii]nvalid handler: )(.*)",
        r"\b(?:Container|\w*Handler|ExecAction|HTTPGetAction|Probe|EnvVar)(\{\w+:.*)",
        # Kubelet's client for the runtime, on a hook or a probe.
        r"\bcommand (?=')" + _up_to(" exited with ", "(?<=')"),
        r"\bExecSync \w+ (?=')" + _up_to(" from runtime service"),
        r'\bcommand(?: timed out:)? (?=\\*")' + _up_to(" timed out", '(?<=")'),
        r"^.{0,200}?\bcommand (?!timed out|\[redacted\])(.+) timed out",
        # containerd and CRI-O
        r"\bexecuting command (?=\[)" + _up_to(", exit code"),
        # runc and gVisor
        rf'(?:\bexec: |finding executable )\\*"{_MORE}' + _up_to(_AFTER_PROGRAM),
        rf'(?:": stat|\bfork/exec) {_PROGRAM}(?<!:)[ =]' + _up_to(_NOT_RUNNABLE),
        r"\b(?:invalid environment|environment variable(?! name must))\b[^=]{0,200}="
        + _up_to('": (?:contains nul|unknown)'),
        # crun
        rf"(?:executable(?: file)?|the path|open|container process) `{_MORE}" + _up_to("`"),
        r"\bputenv `[^=`]{0,200}=" + _up_to("`"),
        # Docker on Windows, which adds the command line and the whole environment.
        r"\bextra info: (\{.*)",
        # The URL of a probe, a hook or a registry, and the options of a mount command.
        r"\bhttps?://([^\s/@]++)@",
        r"\bhttps?://[^\s\"?]{1,2000}+\?([^\s\"\\]++)",
        r"(?i)(?:pass(?:word|wd)|secret|token)=([^\s,\"\\]+)",
    )
]  # fmt: skip
# A cheap test for the above, since nearly all messages quote nothing.
_MAY_QUOTE = re.compile(r"hook|command|[Ee]xec|stat |[={`]|://|find port|handler")
# A hook's output, or a second error, can repeat a word of the command. Short words are common.
_WORD = re.compile(r"[^\s\"'`\\=,;&|()\[\]{}]{8,}")
MAX_REPEATED_WORDS = 100


def _end_of_value(message: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(message, start):
        if depth == 0 and token[0] in (":", ",", "]"):
            return token.start()
        depth += (token[0] in ("{", "[", "(")) - (token[0] in ("}", "]", ")"))
    return len(message)


def without_commands(message: str) -> str:
    """Redacts what kubelet or a runtime quotes of a command, an environment or a URL."""
    if not _MAY_QUOTE.search(message):
        return masked(message)
    words: dict[str, None] = {}

    def redact(match: re.Match[str]) -> str:
        text, (start, end) = match.string, match.span(1)
        found = _WORD.findall(match[1].replace(REDACTED, ""))
        # An error such as "not found" is of little use without the file's name.
        is_url = match[0].startswith("H")
        words.update((word, None) for word in found if is_url or not word.startswith("/"))
        return text[match.start() : start] + REDACTED + text[end : match.end()]

    for pattern in _QUOTATIONS:
        message = pattern.sub(redact, message)
    return masked(_without_words(message, list(words)[:MAX_REPEATED_WORDS]))


def _without_words(message: str, words: list[str]) -> str:
    """Redacts these words where they come again, after the first redaction."""
    before, mark, after = message.partition(REDACTED)
    for word in sorted(words, key=len, reverse=True):
        after = REDACTED.join(part.replace(word, REDACTED) for part in after.split(REDACTED))
    return before + mark + after


def without_private_values(message: str) -> str:
    """Also redacts each value of a private field, and each structure, in a refusal."""
    message = _BODY_EXCERPT.sub("", message)
    kept, at = [], 0
    while error := _FIELD_ERROR.search(message, at):
        end = _end_of_value(message, error.end())
        field = message[at : error.start()].rstrip().rpartition(" ")[2]
        is_safe = _SIMPLE_VALUE.match(message, error.end()) and not _PRIVATE_FIELD.search(field)
        kept.append(message[at:end] if is_safe else message[at : error.end()] + REDACTED)
        at = end
    return without_commands(_PRINTED_VALUE.sub(rf"\1{REDACTED}", "".join(kept) + message[at:]))
