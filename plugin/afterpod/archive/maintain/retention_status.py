"""What a writer publishes about its retention, for `usage`, `doctor` and its next start."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from afterpod.archive import disk, layout
from afterpod.archive.write.writer_settings import NamespaceRule, RetentionSettings
from afterpod.runtime.times import duration_text

_SUFFIX = "retention"
# Logs that last less than this share of their maximum age are worth a warning.
MUCH_LESS = 0.5


class Eviction(msgspec.Struct):
    """The newest log file of a namespace that was deleted for lack of room."""

    written: float
    max_age: float


class Shortfall(NamedTuple):
    ratio: float
    namespace: str
    held: float
    max_age: float


class RetentionStatus(msgspec.Struct):
    max_size: int
    max_age: float
    evictions: dict[str, Eviction] = {}
    failed_max_age: float | None = None
    min_free: int | None = None
    namespace_limits: tuple[NamespaceRule, ...] = ()
    # The families that --emit-to is to send, each with the time of the first start that did not.
    relayed_until: dict[layout.Family, float | None] = {}

    @classmethod
    def load(cls, root: Path, writer: str) -> Self | None:
        try:
            text = layout.writer_path(root, writer, _SUFFIX).read_bytes()
            return msgspec.json.decode(text, type=cls)
        except (OSError, ValueError):
            return None

    @classmethod
    def for_start(cls, root: Path, writer: str, limits: RetentionSettings) -> Self:
        """Carry on from the last run, unless the admin has changed a limit since."""
        last = cls.load(root, writer)
        is_same = last and (last.max_size, last.max_age) == (limits.max_size, limits.max_age)
        return cls(
            limits.max_size,
            limits.max_age,
            last.evictions if last and is_same else {},
            limits.failed_max_age,
            limits.min_free,
            limits.namespace_limits,
            {f: until or time.time() for f, until in (last.relayed_until if last else {}).items()},
        )

    def save(self, root: Path, writer: str) -> None:
        if self != self.load(root, writer):
            with contextlib.suppress(OSError):  # the next pass tries again
                path = layout.writer_path(root, writer, _SUFFIX)
                disk.replace_atomically(path, msgspec.json.encode(self))

    def warning(self, now: float) -> str | None:
        worst = self.worst_shortfall(now)
        if not worst or worst.ratio >= MUCH_LESS:
            return None
        return (
            f"for lack of room, the logs of {worst.namespace} go back only "
            f"{duration_text(worst.held)}, where --max-age is {duration_text(worst.max_age)}"
        )

    def worst_shortfall(self, now: float) -> Shortfall | None:
        """The namespace whose logs go back the smallest share of their maximum age."""
        return min(
            (
                Shortfall(held / each.max_age, namespace, held, each.max_age)
                for namespace, each in self.evictions.items()
                if (held := max(now - each.written, 0)) < each.max_age
            ),
            default=None,
        )
