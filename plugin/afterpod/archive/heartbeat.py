"""Shows readers that a writer is watching the cluster now, so that the archive is up to date."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from afterpod.archive import layout

BEAT_SECONDS = 0.5
# After a longer silence a writer has to catch up first.
SILENCE_SECONDS = 5


def _path(root: Path) -> Path:
    return root / layout.HIDDEN / "watching"


def beat(root: Path) -> None:
    with contextlib.suppress(OSError):  # a reader then waits, which is safe
        if not _path(root).exists():
            _path(root).touch()
            _path(root).chmod(0o660)  # writers under different users can share a volume
        os.utime(_path(root))


class Heartbeats:
    """Follows the beats. Only their changes count, since a reader's clock can differ."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self._paths = list(map(_path, roots))
        self._latest = self._read()
        self._first_beat = self._last_beat = 0.0

    def _read(self) -> set[float]:
        found = set()
        for path in self._paths:
            with contextlib.suppress(OSError):
                found.add(path.stat().st_mtime)
        return found

    def seconds_watched(self) -> float | None:
        """For how long a writer has now been seen watching. None if none ever has."""
        latest, now = self._read(), time.monotonic()
        if now - self._last_beat > SILENCE_SECONDS:
            self._first_beat = self._last_beat = 0.0
        if latest != self._latest:
            self._latest, self._first_beat, self._last_beat = latest, self._first_beat or now, now
        return self._last_beat - self._first_beat if latest else None

    @property
    def has_stopped(self) -> bool:
        """Going by the clock, for a reader that cannot wait for a beat."""
        ages = [abs(time.time() - each) for each in self._latest]
        return not self._last_beat and min(ages, default=0) > SILENCE_SECONDS
