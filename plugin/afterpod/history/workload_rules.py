"""The syntax of the workload table, which the built-in rows and a config file's rows share.

A rule's keys each name one or more sources, and the first source that has a value wins. A source
is a place on the pod, optionally with ` ~ PATTERN`: the pattern must match the whole value, and
its first group, if it has one, is what is taken.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, NamedTuple

import msgspec

from afterpod.history.objects import Metadata, ObjectReference
from afterpod.runtime.settings import regular_expression

# The longest name that Kubernetes allows. An annotation can be 256 KiB.
MAX_VALUE_CHARS = 253

_KIND = re.compile(r"[a-z][a-z0-9.-]*")
_NUMBER = re.compile(r"[0-9]{1,9}")
_PLACES = "label:KEY, annotation:KEY, pod-name, pod-uid, owner-kind, owner-name or owner-uid"

_Source = Callable[[Metadata, ObjectReference | None], str | None]
_Sources = str | Annotated[list[str], msgspec.Meta(min_length=1)]

_PLAIN_PLACES: dict[str, _Source] = {
    "pod-name": lambda pod, _: pod.name,
    "pod-uid": lambda pod, _: pod.uid,
    "owner-kind": lambda _, owner: owner.kind if owner else None,
    "owner-name": lambda _, owner: owner.name if owner else None,
    "owner-uid": lambda _, owner: owner.uid if owner else None,
}


class Membership(NamedTuple):
    workload: str | None = None
    workload_uid: str | None = None
    role: str | None = None
    replica: int | None = None
    attempt: int | None = None


class WorkloadRule(msgspec.Struct, frozen=True, dict=True):
    kind: _Sources
    name: _Sources
    owner: str | None = None  # a pattern for GROUP/Kind; any other owner counts as none
    when: _Sources = []  # one of these must have a value
    uid: _Sources = []
    run: _Sources = []  # tells runs apart only among those of one name
    role: _Sources = []
    index: _Sources = []
    attempt: _Sources = []

    @cached_property
    def compiled(self) -> tuple[re.Pattern[str] | None, dict[str, list[_Source]]]:
        """The owner's pattern, and each key's sources. Raises ValueError for the user."""
        sources = {}
        for key, given in msgspec.structs.asdict(self).items():
            texts = () if key == "owner" else [given] if isinstance(given, str) else given
            sources[key] = [_source(key, text) for text in texts]
        return regular_expression(self.owner) if self.owner else None, sources

    def apply(
        self, pod: Metadata, owner: ObjectReference | None, owner_type: str
    ) -> Membership | None:
        wanted, sources = self.compiled
        if wanted and not wanted.fullmatch(owner_type):
            owner = None

        def first(key: str) -> str | None:
            for read in sources[key]:
                if value := read(pod, owner):
                    return value[:MAX_VALUE_CHARS]
            return None

        if (self.when and not first("when")) or not (name := first("name")) or not first("kind"):
            return None
        workload, run = f"{first('kind')}/{name}".lower(), first("run")
        uid = first("uid") or (run and f"{workload}/{run}")
        numbers = _number(first("index")), _number(first("attempt"))
        return Membership(workload, uid, first("role"), *numbers)


def _number(text: str | None) -> int | None:
    return int(text) if text and _NUMBER.fullmatch(text) else None


def _place(text: str) -> _Source | None:
    place, _, key = text.partition(":")
    if place == "label" and key:
        return lambda pod, _: pod.labels.get(key) if pod.labels else None
    if place == "annotation" and key:
        return lambda pod, _: pod.annotations.get(key) if pod.annotations else None
    return _PLAIN_PLACES.get(text)


def _source(key: str, text: str) -> _Source:
    place, has_pattern, pattern = (part.strip() for part in text.partition("~"))
    if key == "kind" and _KIND.fullmatch(text) and text not in _PLAIN_PLACES:
        return lambda *_: text
    if key in ("kind", "uid", "run") and place.startswith("annotation:"):
        raise ValueError("only name, role, index and attempt may be taken from an annotation")
    if not (read := _place(place)):
        raise ValueError(f"`{key}` has {place!r}, which is not one of {_PLACES}")
    if not has_pattern:
        return read
    compiled = regular_expression(pattern)
    group = min(compiled.groups, 1)

    def read_part(pod: Metadata, owner: ObjectReference | None) -> str | None:
        value = read(pod, owner)
        match = compiled.fullmatch(value[:MAX_VALUE_CHARS]) if value else None
        return match[group] if match else None

    return read_part
