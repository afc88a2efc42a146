"""Keeps other people's text from driving the terminal."""

import re

# C0 and C1 controls, the marks that reorder or break lines, and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep_newlines: bool = False) -> str:
    def escape(match: re.Match[str]) -> str:
        return "\n" if keep_newlines and match[0] == "\n" else ascii(match[0])[1:-1]

    return _CONTROL.sub(escape, text)
