"""Regular expressions that are compiled on first use.

Compiling every table costs more than diagnosing a log, and one log needs few of the patterns.
To keep matching linear, a pattern is anchored or starts with a literal, and its repeats are
bounded or possessive. bench/diagnosis.py checks that with hostile lines.
"""

import re
from functools import cached_property


class LazyPattern:
    def __init__(self, *alternatives: str, ignore_case: bool = False) -> None:
        self._source = "|".join(alternatives)
        self._flags = re.ASCII | (re.IGNORECASE if ignore_case else 0)

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self._source, self._flags)

    def match(self, text: str) -> re.Match[str] | None:
        return self._compiled.match(text)

    def search(self, text: str) -> re.Match[str] | None:
        return self._compiled.search(text)

    def findall(self, text: str) -> list[tuple[str, ...]]:
        return self._compiled.findall(text)

    def sub(self, replacement: str, text: str) -> str:
        return self._compiled.sub(replacement, text)


def words(*phrases: str) -> LazyPattern:
    """Match any of the phrases where a word begins. Give it lower-case text."""
    return LazyPattern(rf"\b(?:{'|'.join(phrases)})")
