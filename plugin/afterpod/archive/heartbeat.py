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
_LAST_BEAT, _FIRST_BEAT = "watching", "watching-since"


def _times(roots: Iterable[Path], name: str) -> set[float]:
    found = set()
    for root in roots:
        with contextlib.suppress(OSError):
            found.add((root / layout.HIDDEN / name).stat().st_mtime)
    return found


def _is_within(seconds: float, moments: Iterable[float]) -> bool:
    return any(abs(time.time() - each) <= seconds for each in moments)


def beat(root: Path) -> None:
    is_first = not _is_within(SILENCE_SECONDS, _times([root], _LAST_BEAT))
    with contextlib.suppress(OSError):  # a reader then waits, which is safe
        for name in (_FIRST_BEAT, _LAST_BEAT) if is_first else (_LAST_BEAT,):
            if not (path := root / layout.HIDDEN / name).exists():
                path.touch()
                path.chmod(0o660)  # writers under different users can share a volume
            os.utime(path)


class Heartbeats:
    """Follows the beats. Only their changes count, since a reader's clock can differ."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self._roots = list(roots)
        self._latest = _times(self._roots, _LAST_BEAT)
        self._first_beat = self._last_beat = 0.0

    def began_within(self, seconds: float) -> bool:
        """Whether a writer began to watch so recently, at an install or after an outage."""
        return _is_within(seconds, _times(self._roots, _FIRST_BEAT))

    def seconds_watched(self) -> float | None:
        """For how long a writer has now been seen watching. None if none ever has."""
        latest, now = _times(self._roots, _LAST_BEAT), time.monotonic()
        if now - self._last_beat > SILENCE_SECONDS:
            self._first_beat = self._last_beat = 0.0
        if latest != self._latest:
            self._latest, self._first_beat, self._last_beat = latest, self._first_beat or now, now
        return self._last_beat - self._first_beat if latest else None

    @property
    def has_stopped(self) -> bool:
        """Going by the clock, for a reader that cannot wait for a beat."""
        is_beating = self._last_beat or _is_within(SILENCE_SECONDS, self._latest)
        return bool(self._latest) and not is_beating
