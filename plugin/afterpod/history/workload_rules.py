"""The syntax of the workload table, which the built-in rows and a config file's rows share.

A rule's keys each name one or more sources, and the first source that has a value wins. A source
is a place on the pod, optionally with ` ~ PATTERN`: the pattern must match the whole value, and
its first group, if it has one, is what is taken.
"""

import difflib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

from afterpod.history.objects import Metadata, ObjectReference
from afterpod.runtime.settings import regular_expression

# The longest name that Kubernetes allows. An annotation can be 256 KiB.
MAX_VALUE_CHARS = 253

_KIND = re.compile(r"[a-z][a-z0-9.-]*")
_NUMBER = re.compile(r"[0-9]{1,9}")
_PLACES = "label:KEY, annotation:KEY, pod-name, pod-uid, owner-kind, owner-name or owner-uid"

_Source = Callable[[Metadata, ObjectReference | None], str | None]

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


@dataclass(frozen=True)
class WorkloadRule:
    kind: tuple[_Source, ...]
    name: tuple[_Source, ...]
    owner: re.Pattern[str] | None = None  # on GROUP/Kind; any other owner counts as none
    when: tuple[_Source, ...] = ()  # one of these must have a value
    uid: tuple[_Source, ...] = ()
    run: tuple[_Source, ...] = ()  # tells runs apart only among those of one name
    role: tuple[_Source, ...] = ()
    index: tuple[_Source, ...] = ()
    attempt: tuple[_Source, ...] = ()

    def apply(
        self, pod: Metadata, owner: ObjectReference | None, owner_type: str
    ) -> Membership | None:
        if self.owner and not self.owner.fullmatch(owner_type):
            owner = None
        if self.when and not _first(self.when, pod, owner):
            return None
        name = _first(self.name, pod, owner)
        if not name or not (kind := _first(self.kind, pod, owner)):
            return None
        workload = f"{kind}/{name}".lower()
        run = _first(self.run, pod, owner)
        return Membership(
            workload,
            _first(self.uid, pod, owner) or (run and f"{workload}/{run}"),
            _first(self.role, pod, owner),
            _number(_first(self.index, pod, owner)),
            _number(_first(self.attempt, pod, owner)),
        )


def _first(
    readers: tuple[_Source, ...], pod: Metadata, owner: ObjectReference | None
) -> str | None:
    for read in readers:
        if value := read(pod, owner):
            return value[:MAX_VALUE_CHARS]
    return None


def _number(text: str | None) -> int | None:
    return int(text) if text and _NUMBER.fullmatch(text) else None


def _place(text: str) -> _Source:
    place, _, key = text.partition(":")
    if place == "label" and key:
        return lambda pod, _: pod.labels.get(key) if pod.labels else None
    if place == "annotation" and key:
        return lambda pod, _: pod.annotations.get(key) if pod.annotations else None
    if text in _PLAIN_PLACES:
        return _PLAIN_PLACES[text]
    raise ValueError(f"{text!r} is not one of {_PLACES}")


def _source(key: str, text: str) -> _Source:
    place, has_pattern, pattern = (part.strip() for part in text.partition("~"))
    if key == "kind" and _KIND.fullmatch(text) and text not in _PLAIN_PLACES:
        return lambda *_: text
    if key in ("kind", "uid", "run") and place.startswith("annotation:"):
        raise ValueError("only name, role, index and attempt may be taken from an annotation")
    read = _place(place)
    if not has_pattern:
        return read
    compiled = regular_expression(pattern)
    group = min(compiled.groups, 1)

    def read_part(pod: Metadata, owner: ObjectReference | None) -> str | None:
        value = read(pod, owner)
        match = compiled.fullmatch(value[:MAX_VALUE_CHARS]) if value else None
        return match[group] if match else None

    return read_part


def _sources(key: str, given: object) -> tuple[_Source, ...]:
    texts = given if isinstance(given, list) else [given]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError("it must be a source, or a list of sources")
    return tuple(_source(key, str(text)) for text in texts)


def rule_from(row: Mapping[str, object]) -> WorkloadRule:
    """Compiles a row. Raises ValueError with a message for the user."""
    keys = [field.name for field in fields(WorkloadRule)]
    for key in row.keys() - keys:
        near = "".join(
            f"; did you mean {name}?" for name in difflib.get_close_matches(key, keys, 1)
        )
        raise ValueError(f"a workload rule has no key {key!r}{near or f': use {keys}'}")
    for key in ("kind", "name"):
        if key not in row:
            raise ValueError(f"a workload rule needs `{key}`, since a workload is called kind/name")
    sources, owner = {}, None
    for key, given in row.items():
        try:
            if key != "owner":
                sources[key] = _sources(key, given)
            elif isinstance(given, str):
                owner = regular_expression(given)
            else:
                raise ValueError("it must be one pattern, such as example.com/Experiment")
        except ValueError as error:
            raise ValueError(f"`{key}` of the workload rule for {row['kind']}: {error}") from None
    return WorkloadRule(owner=owner, **sources)


def parse_rule(text: str) -> WorkloadRule:
    try:
        row = json.loads(text)
    except ValueError:
        row = None
    if not isinstance(row, dict):
        example = '{"kind": "sweep", "name": "label:example.com/sweep"}'
        raise ValueError(f"{text!r} is not a workload rule: that is a map such as {example}")
    return rule_from(row)
