"""Escapes control characters, so that text from a cluster cannot control the terminal."""

import re
from collections.abc import Sequence

import msgspec

# C0 and C1 controls, the marks that reorder or break lines, and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# What a log needs for its colours and progress bars, and then any other control.
_IN_A_LOG = re.compile(r"(\x1b\[[\d;:]{0,60}[mK])|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]")
# JSON only has to escape the controls below the space, but terminals obey these too.
_JSON_ESCAPES = {
    code: f"\\u{code:04x}"
    for code in (*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
}


def as_json(value: object, indent: int = -1) -> str:
    data = msgspec.json.encode(value)
    text = (msgspec.json.format(data, indent=indent) if indent > 0 else data).decode()
    return _escaped(text) + "\n"


def as_json_lines(values: Sequence[object]) -> str:
    return _escaped(msgspec.json.Encoder().encode_lines(values).decode())


def _escaped(text: str) -> str:
    return text if text.isascii() and "\x7f" not in text else text.translate(_JSON_ESCAPES)


def for_terminal(text: str) -> str:
    """Escape the controls that could set the clipboard, or change anything but their own line."""
    return _IN_A_LOG.sub(lambda match: match[1] or ascii(match[0])[1:-1], text)


def printable(text: str, keep_newlines: bool = False) -> str:
    if text.isprintable():
        return text

    def escape(match: re.Match[str]) -> str:
        return "\n" if keep_newlines and match[0] == "\n" else ascii(match[0])[1:-1]

    return _CONTROL.sub(escape, text)
