"""What an import added, and what it has to tell the user."""

from collections import Counter
from dataclasses import dataclass, field

from afterpod.sources.imports.input_formats import Input


@dataclass
class ImportResult:
    added: Counter[str] = field(default_factory=Counter)  # records by kind
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    other_kinds: Counter[str] = field(default_factory=Counter)
    usable_files: int = 0
    plain_logs: set[str] = field(default_factory=set)  # the pods that they were filed under
    extra_files: set[str] = field(default_factory=set)  # of bundles, and of no use here

    def skip(self, each: Input, why: str) -> None:
        """Record a file that has nothing to import. That is an error if the user named it."""
        if each.is_extra:
            self.extra_files.add(each.name)
        elif each.was_named:
            self.errors.append(f"{each.name}: {why}")
        else:
            self.notes.append(f"skipped {each.name}: {why}")
