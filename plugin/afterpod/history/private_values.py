"""Redacts the environment values and commands that a refusal or a Warning can quote."""

import re

from afterpod.loglines import REDACTED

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
# Kubelet quotes the command of a probe that timed out, and once did that of a failed hook.
_COMMAND = re.compile(
    rf"(command(?: timed out:)? |Exec lifecycle hook )(?:{_STRING}|'.*'|\(\[.*?\]\))"
)


def _end_of_value(message: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(message, start):
        if depth == 0 and token[0] in (":", ",", "]"):
            return token.start()
        depth += (token[0] in ("{", "[", "(")) - (token[0] in ("}", "]", ")"))
    return len(message)


def without_private_values(message: str) -> str:
    """Redacts each value of a private field, and each structure, which could hold one."""
    message = _COMMAND.sub(rf"\1{REDACTED}", _BODY_EXCERPT.sub("", message))
    kept, at = [], 0
    while error := _FIELD_ERROR.search(message, at):
        end = _end_of_value(message, error.end())
        field = message[at : error.start()].rstrip().rpartition(" ")[2]
        is_safe = _SIMPLE_VALUE.match(message, error.end()) and not _PRIVATE_FIELD.search(field)
        kept.append(message[at:end] if is_safe else message[at : error.end()] + REDACTED)
        at = end
    return _PRINTED_VALUE.sub(rf"\1{REDACTED}", "".join(kept) + message[at:])
