"""The formats and roles of all families, in the order in which they are tried."""

from collections import defaultdict
from functools import lru_cache

from afterpod.diagnosis.candidates import Role
from afterpod.diagnosis.formats import (
    builds,
    orchestrators,
    prose,
    python,
    runtimes,
    tools,
    unit_tests,
)
from afterpod.diagnosis.formats.layouts import Format
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.peers import reports_peer
from afterpod.diagnosis.window import LogRow

# A loose format comes after all that it would also match.
FORMATS = (
    *(*python.FORMATS, *runtimes.FORMATS, *orchestrators.FORMATS, *unit_tests.FORMATS),
    *(*builds.FORMATS, runtimes.ANY_EXCEPTION, *tools.FORMATS),
    *(unit_tests.ANY_FAILED_TEST, runtimes.ANY_PERL_ERROR),
)
_PATTERNS = [LazyPattern(each.pattern) for each in FORMATS]

_FAMILIES = (python, runtimes, orchestrators, unit_tests, builds, tools, prose)
ROLE_PATTERNS = {
    role: LazyPattern(*phrases)
    for role in Role
    if (phrases := [phrase for family in _FAMILIES for phrase in family.ROLES.get(role, ())])
}

_ANYWHERE: dict[str, list[int]] = defaultdict(list)
_BY_INITIAL: dict[str, list[tuple[str, int]]] = defaultdict(list)
for _number, _each in enumerate(FORMATS):
    for _word in _each.keywords.split("|"):
        if _word.startswith("^"):
            _BY_INITIAL[_word[1]].append((_word[1:], _number))
        else:
            _ANYWHERE[_word].append(_number)


@lru_cache(maxsize=256)  # logs repeat their shapes
def _that_may_fit(shape: str) -> list[int]:
    start = shape.lstrip()
    numbers = {number for word, number in _BY_INITIAL.get(start[:1], ()) if start.startswith(word)}
    for word in filter(shape.__contains__, _ANYWHERE):
        numbers.update(_ANYWHERE[word])
    return sorted(numbers)


def format_of(row: LogRow) -> Format | None:
    fitting = (FORMATS[at] for at in _that_may_fit(row.shape) if _PATTERNS[at].match(row.body))
    return next(fitting, None)


def role_of(row: LogRow, raised: bool = False) -> Role:
    text = row.message.strip().lower()
    if reports_peer(text):
        return Role.PEER
    roles = (role for role, pattern in ROLE_PATTERNS.items() if pattern.search(text))
    return prose.refine_role(next(roles, Role.CAUSE), text, raised)
