"""Background work that never dies quietly, and never retries in a tight loop."""

import asyncio
import contextlib
import random
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from afterpod.runtime import metrics

T = TypeVar("T")


class Backoff:
    """Exponentially growing delays between attempts."""

    def __init__(self, first: float = 0.2, longest: float = 15) -> None:
        self._first = self._next = first
        self._longest = longest

    def next(self) -> float:
        """Return the seconds to wait, with jitter so that many nodes do not retry together."""
        delay, self._next = self._next, min(self._next * 2, self._longest)
        return delay * random.uniform(0.75, 1)

    def reset(self) -> None:
        self._next = self._first


async def retry(
    part: str,
    attempt: Callable[[], Awaitable[T]],
    errors: type[Exception],
    backoff: Backoff,
    message: str = "{error}",
) -> T:
    """Call `attempt` until it stops raising `errors`, and report `part` as failing meanwhile."""
    while True:
        try:
            result = await attempt()
        except errors as error:
            metrics.failing(part, message.format(error=error))
            await asyncio.sleep(backoff.next())
        else:
            metrics.working(part)
            return result


async def wait_for(event: asyncio.Event, timeout: float | None) -> bool:
    """Wait for the event, and return whether it was set in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for work that may block for ever and so must not delay exit."""
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if result.done() else setter(value))

    def run() -> None:
        try:
            settle(result.set_result, work())
        except (Exception, asyncio.CancelledError) as error:
            settle(result.set_exception, error)

    threading.Thread(target=run, daemon=True).start()
    return await result


async def until_first_ends(jobs: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Run the jobs concurrently. When one ends, cancel the rest and raise its error, if any."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
