"""Parses the name of a pod or a workload as a user types it, and matches records against it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from afterpod.history.systems import KIND_ALIASES, NAME_PARTS, OWNER_KINDS
from afterpod.records import Pod, Record, Reference
from afterpod.runs.keys import Keys

_PLURAL = re.compile(r"(pod|.*job|.*set|deployment|.*run|workflow|node|inferenceservice)s")
_OWNER_NAMES = (owner.kind.partition("/")[2].lower() for owner in OWNER_KINDS)
_OWNERS_BY_ALIAS = {KIND_ALIASES[name]: [name] for name in _OWNER_NAMES if name in KIND_ALIASES}


def references_of(record: Record) -> list[Reference]:
    own = getattr(record, "object", None)
    return [*([own] if own else ()), *(getattr(record, "owners", None) or ())]


@dataclass(frozen=True)
class Target:
    name: str
    kind: str | None = None  # None for a pod's name or any uid

    @classmethod
    def parse(cls, text: str) -> Self:
        if "/" not in text and text:
            return cls(text)
        kind, _, name = text.lower().partition("/")
        if not kind or not name:
            raise ValueError(f"{text!r} is not a pod's name, a uid, or KIND/NAME such as job/train")
        # `kubectl get -o name` prints job.batch/train.
        kind = KIND_ALIASES.get(kind) or kind.partition(".")[0]
        kind = plural[1] if (plural := _PLURAL.fullmatch(kind)) else kind
        if kind == "pod":
            return cls(name)
        return cls(name, KIND_ALIASES.get(kind, kind))

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}" if self.kind else self.name

    @property
    def name_part(self) -> str | None:
        """The text in the names of its pods and Jobs, if nothing else marks them."""
        return NAME_PARTS[self.kind].format(self.name) if self.kind in NAME_PARTS else None

    @property
    def keys(self) -> Keys:
        return Keys(self._spellings, self.name_part)

    @cached_property
    def _spellings(self) -> list[str]:
        """Its own text, and that of the objects which its kind is an alias for."""
        if self.kind is None:
            return [self.name]
        kinds = _OWNERS_BY_ALIAS.get(self.kind, [])
        return [f"{kind}/{self.name}" for kind in (self.kind, *kinds)]

    def is_in(self, name: str | None) -> bool:
        return self.name_part is not None and f"-{self.name_part}" in f"-{name}"

    def is_subject_of(self, record: Record) -> bool:
        text = str(self)
        if text in (record.pod, record.uid, record.workload, record.workload_uid):
            return True
        references = references_of(record)
        if self.name_part and any(map(self.is_in, [record.pod, *(r.name for r in references)])):
            return True
        is_static = isinstance(record, Pod) and record.static_uid == text
        return is_static or any(map(self.names, references))

    def names(self, reference: Reference | None) -> bool:
        if reference is None or reference.kind == "Pod":
            return False
        name = f"{reference.kind}/{reference.name}".lower()
        return name in self._spellings or str(self) == reference.uid
