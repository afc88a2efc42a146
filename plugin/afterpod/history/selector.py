"""Kubernetes label selectors, as `kubectl -l` takes them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

_KEY = r"(?P<key>[\w./-]+)"
_REQUIREMENT = re.compile(
    rf"\s*(?P<absent>!)?\s*{_KEY}\s*"
    r"(?:(?P<operator>==?|!=)\s*(?P<value>[\w.-]*)|\s(?P<set>in|notin)\s*\((?P<values>[^()]*)\))?\s*"
)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(]*\))")


class _Requirement(NamedTuple):
    key: str
    values: frozenset[str] | None  # None: any value
    wanted: bool


@dataclass(frozen=True)
class Selector:
    requirements: tuple[_Requirement, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        requirements = []
        for part in _COMMA_OUTSIDE_BRACKETS.split(text) if text.strip() else ():
            match = _REQUIREMENT.fullmatch(part)
            listed = match and (match["value"] if match["operator"] else match["values"])
            if not match or (match["absent"] and listed is not None):
                raise ValueError(f"{part!r} is not a selector such as app=web or 'tier in (a,b)'")
            values = None if listed is None else frozenset(map(str.strip, listed.split(",")))
            negated = match["absent"] or match["operator"] == "!=" or match["set"] == "notin"
            requirements.append(_Requirement(match["key"], values, not negated))
        return cls(tuple(requirements))

    def __bool__(self) -> bool:
        return bool(self.requirements)

    def matches(self, labels: Mapping[str, str] | None) -> bool:
        labels = labels or {}
        return all(
            (key in labels and (values is None or labels[key] in values)) == wanted
            for key, values, wanted in self.requirements
        )
