"""The messages that a destination did not take, set aside so that they hold up no later one.

A message is given up only once the destination has shown that it works. Until then the fault may be
the destination's, and the message is tried for as long as it takes, unless it may have arrived.
"""

import secrets
from dataclasses import dataclass, field

from afterpod.history.stores import Changes, Saved, Table
from afterpod.outputs.notify.folding import Fold

STATE_PREFIX = "refused "
FIRST_SECONDS, LONGEST_SECONDS = 1.0, 120
# A message without an answer may have arrived, so it is repeated seldom.
FIRST_UNANSWERED_SECONDS, LONGEST_UNANSWERED_SECONDS = 60, 86400
# Failures after the destination took another message. With the delays, that is over six minutes.
MAX_STRIKES = 10


@dataclass
class Notification:
    """A fold on its way. Only the fold is saved, so after a restart it is tried afresh."""

    fold: Fold
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    due: float = 0  # by the monotonic clock
    tries: int = 0
    strikes: int | None = None  # None until the destination has taken something
    delivered: set[object] = field(default_factory=set)  # the channels of its URL that have it


class Refused:
    def __init__(self, name: str, changes: Changes, saved: Saved) -> None:
        self._saved = Table(STATE_PREFIX + name, Fold, changes, saved)
        self.messages = {key: Notification(self._saved[key], key) for key in self._saved.uids()}

    def note_delivery(self) -> None:
        for message in self.messages.values():
            message.strikes = message.strikes or 0

    def discard(self, message: Notification) -> None:
        self.messages.pop(message.key, None)
        self._saved.discard(message.key)

    def postpone(self, message: Notification, now: float, is_unanswered: bool) -> bool:
        """Keep a message that failed. Return False if it is given up instead."""
        if message.strikes is not None or message.delivered or is_unanswered:
            message.strikes = (message.strikes or 0) + 1
        if message.strikes == MAX_STRIKES:
            self.discard(message)
            return False
        growth, message.tries = 2 ** min(message.tries, 10), message.tries + 1
        delay = min(FIRST_SECONDS * growth, LONGEST_SECONDS)
        if is_unanswered:
            delay = min(FIRST_UNANSWERED_SECONDS * growth**2, LONGEST_UNANSWERED_SECONDS)
        # However many there are, about one is tried each second.
        message.due = now + max(delay, FIRST_SECONDS * len(self.messages))
        self.messages[message.key], self._saved[message.key] = message, message.fold
        return True
