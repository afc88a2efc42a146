"""Faults in the pattern tables that no sample would show."""

import gc
import re
from itertools import pairwise
from re import _compiler, _parser

import afterpod.diagnosis.engine  # noqa: F401  (defines every pattern)
from afterpod.diagnosis.lazy_pattern import LazyPattern


def swallowed(items):
    """Yield each character that must follow a possessive repeat, which has already taken it."""
    for (kind, value), (next_kind, next_value) in pairwise([*items, (None, None)]):
        may_swallow = kind is _parser.POSSESSIVE_REPEAT and next_kind is _parser.LITERAL
        if may_swallow and _compiler.compile(value[2], re.ASCII).fullmatch(chr(next_value)):
            yield chr(next_value)
        parts = value[1] if kind is _parser.BRANCH else value if isinstance(value, tuple) else ()
        for part in parts:
            if isinstance(part, _parser.SubPattern):
                yield from swallowed(part)


def test_no_possessive_repeat_makes_its_pattern_impossible():
    assert list(swallowed(_parser.parse(r"a|(?:Process [\w:-]++:)"))) == [":"]
    sources = [each.pattern for each in gc.get_objects() if isinstance(each, LazyPattern)]
    assert len(sources) > 100
    assert [source for source in sources if any(swallowed(_parser.parse(source)))] == []
