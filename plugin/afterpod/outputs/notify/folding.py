"""Folds a storm of like failures into a few messages. It does no I/O, and is given the time.

The first failure of its kind is sent at once. Those that follow within a window are counted, and
reported together at its end. Each message makes the next window longer, until the kind has been
quiet for a while.
"""

from collections.abc import Iterator

import msgspec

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
    error_from: str | None = None  # the uid of a pod of the first example, if they share its error

    @property
    def due(self) -> float:
        return self.sent + WINDOW_SECONDS[min(self.windows, len(WINDOW_SECONDS) - 1)]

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

    def admit(self, record: Outcome | Stuck, now: float) -> bool:
        """Return whether to send the record now. If not, it is counted for a summary."""
        for key, old in self._all().items():
            if not old.causes and now > old.due + QUIET_SECONDS:
                self._folds.discard(key)
        state = state_of(record)
        key = f"{state} {_kind_of(record)}"
        fold = self._folds.get(key)
        if fold is None:
            if sum(now - each.began < BURST_SECONDS for each in self._all().values()) < (
                MAX_NEW_KINDS
            ):
                self._folds[key] = Fold(state, now, now)
                return True
            key, fold = state, self._folds.get(state) or Fold(state, now, now, is_mixed=True)
        elif not fold.causes and now >= fold.due:
            self._folds[key] = fold.next_window(now)
            return True
        if not fold.causes and error_of(record) and not fold.is_mixed:
            fold.error_from = record.uid
        fold.causes[cause_of(record)] = fold.causes.get(cause_of(record), 0) + 1
        if len(fold.examples) < MAX_EXAMPLES:
            fold.examples.append((record.namespace, target_of(record)))
        self._folds[key] = fold
        return False

    def next_due(self) -> float | None:
        return min((fold.due for fold in self._all().values() if fold.causes), default=None)

    def take_due(self, now: float) -> Iterator[Fold]:
        """Yield each fold whose window has ended, and start its next."""
        for key, fold in self._all().items():
            if fold.causes and fold.due <= now:
                self._folds[key] = fold.next_window(now)
                yield fold
