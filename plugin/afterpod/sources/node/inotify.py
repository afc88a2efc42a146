"""An asyncio wrapper for inotify. The library is imported late, since it needs Linux."""

import asyncio
import contextlib
import os
import select
from pathlib import Path

from afterpod.runtime.errors import AfterpodError

# From <sys/inotify.h>.
MODIFY = 0x2
CLOSE_WRITE = 0x8
OPEN = 0x20
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
OVERFLOW = 0x4000
IGNORED = 0x8000
ONLY_FOLDER = 0x0100_0000
DONT_FOLLOW = 0x0200_0000
IS_FOLDER = 0x4000_0000
ONCE = 0x8000_0000


class Inotify:
    def __init__(self) -> None:
        from inotify_simple import INotify

        try:
            self._inotify = INotify()
        except OSError as error:
            raise AfterpodError(
                f"cannot use inotify ({error.strerror}): see sysctl fs.inotify.max_user_instances"
            ) from None
        self._poll = select.poll()
        self._poll.register(self._inotify, select.POLLIN)

    def watch(self, path: str | Path, events: int) -> int:
        return int(self._inotify.add_watch(os.fspath(path), events))

    def unwatch(self, watch: int) -> None:
        with contextlib.suppress(OSError):  # the kernel removed it with its file
            self._inotify.rm_watch(watch)

    def has_events(self) -> bool:
        return bool(self._poll.poll(0))

    def take_events(self) -> list[tuple[int, int, str]]:
        """Return each pending event's watch, mask and, for a folder's watch, file name."""
        return [(event.wd, event.mask, event.name) for event in self._inotify.read(timeout=0)]

    async def wait(self) -> None:
        loop, has_events = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._inotify, has_events.set)
        try:
            await has_events.wait()
        finally:
            loop.remove_reader(self._inotify)
