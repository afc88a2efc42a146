"""Escapes control characters, so that text from a cluster cannot control the terminal."""

import re

import msgspec

# C0 and C1 controls, the marks that reorder or break lines, and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# JSON only has to escape the controls below the space, but terminals obey these too.
_JSON_ESCAPES = {
    code: f"\\u{code:04x}"
    for code in (*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
}


def as_json(value: object, indent: int = -1) -> str:
    data = msgspec.json.encode(value)
    text = (msgspec.json.format(data, indent=indent) if indent > 0 else data).decode()
    return (text if text.isascii() and "\x7f" not in text else text.translate(_JSON_ESCAPES)) + "\n"


def printable(text: str, keep_newlines: bool = False) -> str:
    if text.isprintable():
        return text

    def escape(match: re.Match[str]) -> str:
        return "\n" if keep_newlines and match[0] == "\n" else ascii(match[0])[1:-1]

    return _CONTROL.sub(escape, text)
