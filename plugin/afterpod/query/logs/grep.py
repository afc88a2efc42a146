"""`--grep`: searches lines as they looked on the screen, with context from the same container."""

import re
from collections import deque
from collections.abc import Hashable
from itertools import compress

from afterpod.query.logs.selection import container_of
from afterpod.query.logs.sieve import Sieve, matches
from afterpod.records import Log


class _Surroundings:
    def __init__(self, lines: int) -> None:
        self.before: deque[Log] = deque(maxlen=lines)
        self.after = 0
        self.has_skipped = True


class Search:
    def __init__(self, pattern: re.Pattern[str], context: int) -> None:
        self._pattern = pattern
        self.context = context
        self._contexts: dict[Hashable, _Surroundings] = {}
        self.has_matched = False
        self.sieve = None if context else Sieve(pattern)

    def filter(self, lines: list[Log]) -> list[Log | None]:
        """Keep matches and their context. None marks lines skipped between two contexts."""
        kept: list[Log | None] = []
        if not self.context:
            kept += compress(lines, matches(self._pattern, lines))
            self.has_matched |= bool(kept)
            return kept
        for line, is_match in zip(lines, matches(self._pattern, lines), strict=True):
            container = container_of(line)
            if not (context := self._contexts.get(container)):
                context = self._contexts[container] = _Surroundings(self.context)
            if is_match:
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
