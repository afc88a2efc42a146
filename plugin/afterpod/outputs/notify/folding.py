"""Folds a storm of like failures into a few messages. It does no I/O, and is given the time.

The first failure of its kind is sent at once. Those that follow within a window are counted, and
reported together at its end. Each message makes the next window longer, until the kind has been
quiet for a while.
"""

from collections.abc import Iterator

import msgspec

from afterpod.archive.output_cursor import Cursor
from afterpod.history.stores import Changes, Saved, Table
from afterpod.outputs.notify.notices import cause_of, error_of, state_of, target_of
from afterpod.records import Outcome, Stuck

STATE_PREFIX = "fold "
WINDOW_SECONDS = (60, 240, 960, 3600)
QUIET_SECONDS = 600
# When this many kinds have begun within BURST_SECONDS, further ones share one fold.
MAX_NEW_KINDS = 10
BURST_SECONDS = 300
MAX_EXAMPLES = 5


class Place(msgspec.Struct, array_like=True):
    """Where a record is. It is read only when it is sent, so that a purge applies to it."""

    folder: str
    cursor: Cursor
    checksum: int  # of its line: after a purge, another can be there


class Fold(msgspec.Struct, omit_defaults=True, gc=False):
    """One kind of failure. It is saved in the writer's state, and so holds no log text."""

    state: str
    began: float
    sent: float  # when its window began
    windows: int = 0  # how many came before
    is_mixed: bool = False  # its failures have nothing in common
    # What is held back:
    causes: dict[str, int] = {}
    examples: list[tuple[str, str]] = []  # namespace and target
    first: Place | None = None

    @property
    def due(self) -> float:
        return self.sent + WINDOW_SECONDS[min(self.windows, len(WINDOW_SECONDS) - 1)]

    def is_due(self, now: float) -> bool:
        """A window that begins in the future began while the clock was ahead."""
        return not self.sent <= now < self.due

    def add(self, record: Outcome | Stuck, place: Place) -> "Fold":
        if not self.causes:
            self.first = place
        self.causes[cause_of(record)] = self.causes.get(cause_of(record), 0) + 1
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append((record.namespace, target_of(record)))
        return self

    def next_window(self, now: float) -> "Fold":
        return Fold(self.state, self.began, now, self.windows + 1, self.is_mixed)


def _kind_of(record: Outcome | Stuck) -> str:
    if error := error_of(record):
        return "lost a peer" if error.get("blames_peer") else str(error.get("signature"))
    return f"{cause_of(record)} {record.exit_code if cause_of(record) == 'error' else ''}"


class Folds:
    """One destination's folds."""

    def __init__(self, name: str, saved: Saved) -> None:
        self.changes = Changes()
        self._folds = Table(STATE_PREFIX + name, Fold, self.changes, saved)

    def _all(self) -> dict[str, Fold]:
        return {key: self._folds[key] for key in self._folds.uids()}

    def admit(self, record: Outcome | Stuck, place: Place, now: float) -> bool:
        """Return whether to send the record now. If not, it is counted for a summary."""
        for key, old in self._all().items():
            if not old.causes and not old.sent <= now <= old.due + QUIET_SECONDS:
                self._folds.discard(key)
        state = state_of(record)
        key = f"{state} {_kind_of(record)}"
        fold = self._folds.get(key)
        if fold is None:
            recent = sum(0 <= now - each.began < BURST_SECONDS for each in self._all().values())
            if recent < MAX_NEW_KINDS:
                self._folds[key] = Fold(state, now, now)
                return True
            key, fold = state, self._folds.get(state) or Fold(state, now, now, is_mixed=True)
        elif not fold.causes and fold.is_due(now):
            self._folds[key] = fold.next_window(now)
            return True
        self._folds[key] = fold.add(record, place)
        return False

    def next_due(self, now: float) -> float | None:
        waiting = (fold for fold in self._all().values() if fold.causes)
        return min((now if fold.is_due(now) else fold.due for fold in waiting), default=None)

    def take_due(self, now: float) -> Iterator[Fold]:
        """Yield each fold whose window has ended, and start its next."""
        for key, fold in self._all().items():
            if fold.causes and fold.is_due(now):
                self._folds[key] = fold.next_window(now)
                yield fold
