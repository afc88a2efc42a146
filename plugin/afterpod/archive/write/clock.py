"""Tells the age of a writer's files, even if the wall clock has jumped since they were written.

The history is a list of periods in which the clock ran steadily. A jump between two of them is not
time that passed, so it does not count as age. The exception is a long stop of the writer, which
looks just like a start with a wrong clock: it counts once the new time has lasted for a day.
"""

import contextlib
import time
from pathlib import Path

import msgspec

from afterpod.archive import disk
from afterpod.runtime import metrics, times

# Smaller corrections count as time that passed.
JUMP_SECONDS = 60
# A stop of the writer counts at once if it is this short, and otherwise after this long.
TRUST_SECONDS = 86400
SAVE_SECONDS = 600
# Files can be this much outside a period, since its ends are only samples.
MARGIN_SECONDS = 3600
MAX_PERIODS = 100
DAY = 86400


class FilePeriod(msgspec.Struct):
    start: float
    end: float
    jump: float = 0  # of the clock, at its start
    follows_stop: bool = False


class ClockHistory:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._periods: list[FilePeriod] = []
        self._observed_at: float | None = None  # by the monotonic clock
        self._saved_end = 0.0

    @property
    def now(self) -> float:
        """The wall clock at the last `observe`, so that a jump since then has no effect."""
        return self._periods[-1].end

    def observe(self) -> None:
        """Read the clock. Call it every few seconds, and before asking for ages."""
        now, previous, self._observed_at = time.time(), self._observed_at, time.monotonic()
        self._periods = self._periods or self._load() or [FilePeriod(0, now)]
        jump = now - self.now
        if previous is None:
            has_jumped = not -JUMP_SECONDS <= jump <= TRUST_SECONDS
        else:
            jump -= self._observed_at - previous
            has_jumped = abs(jump) > JUMP_SECONDS
        if has_jumped:
            self._periods = [*self._periods, FilePeriod(now, now, jump, previous is None)]
            del self._periods[:-MAX_PERIODS]
            metrics.warn("clock", f"{self.recent_jump()}: files keep the age that they had")
        self._periods[-1].end = now
        if has_jumped or abs(now - self._saved_end) > SAVE_SECONDS:
            with contextlib.suppress(OSError):  # expiry must work on a full disk
                disk.replace_atomically(self._path, msgspec.json.encode(self._periods))
                self._saved_end = now

    def _load(self) -> list[FilePeriod]:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=list[FilePeriod])
        except (OSError, ValueError):
            return []

    def recent_jump(self) -> str | None:
        """Describe the last jump, if it was within a day."""
        last = self._periods[-1]
        if not last.jump or last.end - last.start >= TRUST_SECONDS:
            return None
        amount = f"{times.duration_text(abs(last.jump))} {'ahead' if last.jump > 0 else 'back'}"
        since = " since afterpod last ran" if last.follows_stop else ""
        return f"the clock has moved {amount}{since}"

    def was_set_back(self, from_: float, to: float) -> bool:
        """Whether the clock had reached the first time before it showed the second."""
        reached = 0.0
        for period in self._periods:
            if reached >= from_ and period.start - JUMP_SECONDS <= to <= period.end + JUMP_SECONDS:
                return True
            reached = max(reached, period.end)
        return False

    def age(self, written: float, trust_after: float = TRUST_SECONDS) -> float:
        """The age of what the clock dated `written`. If several periods fit, the youngest."""
        ages, matching = [], []
        jumps = stops = steady = 0.0
        has_gone_back = False
        earliest = written - DAY if written % DAY == DAY - 1 else written  # if dated by its name
        for period in reversed(self._periods):
            # Once the clock has gone back, a jump ahead may only be its correction.
            has_gone_back |= period.jump < 0
            ages.append(self.now - written - jumps + (0 if has_gone_back else stops))
            if period.start - MARGIN_SECONDS <= written and earliest <= period.end + MARGIN_SECONDS:
                matching.append(ages[-1])
            steady += period.end - period.start
            jumps += period.jump
            stops += period.jump if period.follows_stop and steady >= trust_after else 0
        return min(matching or ages)
