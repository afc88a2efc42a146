"""Regular expressions that are compiled on first use.

Compiling every table costs more than diagnosing a log, and one log needs few of the patterns.
To keep matching linear, a pattern is anchored or starts with a literal, and its repeats are
bounded or possessive. bench/diagnosis.py checks that with hostile lines.
"""

import re
from collections.abc import Callable


class LazyPattern:
    match: Callable[[str], re.Match[str] | None]
    search: Callable[[str], re.Match[str] | None]
    findall: Callable[[str], list[tuple[str, ...]]]
    sub: Callable[[str, str], str]

    def __init__(self, *alternatives: str, ignore_case: bool = False) -> None:
        self._source = "(?i)" * ignore_case + "|".join(alternatives)

    def __getattr__(self, name: str) -> object:
        method = vars(self)[name] = getattr(re.compile(self._source, re.ASCII), name)
        return method


def words(*phrases: str) -> LazyPattern:
    """Match any of the phrases where a word begins. Give it lower-case text."""
    return LazyPattern(rf"\b(?:{'|'.join(phrases)})")
