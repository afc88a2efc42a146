"""Shares a fixed number of requests among any number of containers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from prometheus_client import Gauge

from afterpod.runtime import metrics

OPEN = Gauge("afterpod_api_log_streams", "Log requests that are open")


class Slots:
    """Most may follow a log. The rest are kept for short reads, so that no container starves."""

    def __init__(self, count: int) -> None:
        spare = min(max(count // 8, 2), count - 1) or 1
        self._count, self._most_followers, self._followers = count, count - spare, 0
        self._all = asyncio.Semaphore(count)
        # Turns leave room for the last read of a run that has ended, which cannot wait.
        self._turns = asyncio.Semaphore(max(spare // 2, 1))

    @contextlib.asynccontextmanager
    async def take(self, may_follow: bool, is_young: bool, is_urgent: bool) -> AsyncIterator[bool]:
        """Gives whether to follow. Servers that run for weeks leave half to the new pods."""
        most = self._most_followers if is_young else (self._most_followers + 1) // 2
        follows = may_follow and self._followers < most
        if may_follow and not follows:
            metrics.warn(
                "api-log-streams",
                f"too many containers for --api-log-streams {self._count}: some are read in turns, "
                "and lose their last lines if they are deleted at once; raise it, or use -n or -l",
            )
        self._followers += follows
        try:
            async with contextlib.nullcontext() if follows or is_urgent else self._turns, self._all:
                with OPEN.track_inprogress():
                    yield follows
        finally:
            self._followers -= follows
