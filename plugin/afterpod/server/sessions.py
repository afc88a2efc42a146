"""The sign-in codes and sessions of the shared page. They are in memory, so a restart ends them."""

import hashlib
import secrets
import time

from afterpod.server.reviews import User

CODE_SECONDS = 60
MAX_FOR_EACH_USER = 20  # a further one replaces the user's oldest


class Tickets:
    """Random secrets, each of which stands for a user for a limited time."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._users: dict[bytes, tuple[User, float]] = {}  # with their ends, oldest first

    def issue(self, user: User) -> str:
        now, secret = time.monotonic(), secrets.token_urlsafe(32)
        self._users = {key: entry for key, entry in self._users.items() if entry[1] > now}
        own = [key for key, entry in self._users.items() if entry[0].username == user.username]
        if len(own) >= MAX_FOR_EACH_USER:
            del self._users[own[0]]
        self._users[_key(secret)] = user, now + self.seconds
        return secret

    def user_of(self, secret: str) -> User | None:
        user, end = self._users.get(_key(secret), (None, 0))
        return user if time.monotonic() < end else None

    def revoke(self, secret: str) -> User | None:
        """Return whom it stood for."""
        user = self.user_of(secret)
        self._users.pop(_key(secret), None)
        return user


def _key(secret: str) -> bytes:
    """Hash it, so that the time of a lookup tells nothing about the secrets."""
    return hashlib.sha256(secret.encode()).digest()
