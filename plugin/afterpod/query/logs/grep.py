"""`--grep`: searches lines as they looked on the screen, with context from the same container."""

import re
from collections import deque
from collections.abc import Hashable

from afterpod.query.logs.selection import container_of
from afterpod.query.logs.sieve import Sieve
from afterpod.records import Log
from afterpod.runtime.terminal_text import without_escapes


class _Surroundings:
    def __init__(self, lines: int) -> None:
        self.before: deque[Log] = deque(maxlen=lines)
        self.after = 0
        self.has_skipped = True


class Search:
    def __init__(self, pattern: re.Pattern[str], context: int) -> None:
        self._search = pattern.search
        self.context = context
        self._contexts: dict[Hashable, _Surroundings] = {}
        self.has_matched = False
        self.sieve = None if context else Sieve(pattern)

    def _matches(self, line: Log) -> bool:
        return self._search(without_escapes(line.message).removesuffix("\r")) is not None

    def filter(self, lines: list[Log]) -> list[Log | None]:
        """Keep matches and their context. None marks lines skipped between two contexts."""
        kept: list[Log | None] = []
        if not self.context:
            kept += [line for line in lines if self._matches(line)]
            self.has_matched |= bool(kept)
            return kept
        for line in lines:
            container = container_of(line)
            if not (context := self._contexts.get(container)):
                context = self._contexts[container] = _Surroundings(self.context)
            if self._matches(line):
                kept += [None] * (context.has_skipped and self.has_matched)
                kept += [*context.before, line]
                context.before.clear()
                context.after, context.has_skipped, self.has_matched = self.context, False, True
            elif context.after:
                context.after -= 1
                kept.append(line)
            else:
                context.has_skipped |= len(context.before) == self.context
                context.before.append(line)
        return kept
