"""A stream reader that hands on each piece as it came. asyncio's own copies every byte twice."""

import asyncio
from collections import deque
from typing import Any


class SocketReader(asyncio.StreamReader):
    """Only `read` works. While nobody waits in it, one more piece at most is taken in."""

    _transport: asyncio.Transport  # asyncio sets it, and newer versions again when TLS starts

    def __init__(self) -> None:
        super().__init__()
        self._pieces: deque[bytes] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._held: asyncio.Transport | None = None

    def feed_data(self, data: Any) -> None:
        self._pieces.append(bytes(data))
        if not self._wake() and not self._held:
            self._held = self._transport
            self._held.pause_reading()

    def feed_eof(self) -> None:
        super().feed_eof()
        self._wake()

    def set_exception(self, exc: Exception) -> None:
        super().set_exception(exc)
        self._wake()

    def _wake(self) -> bool:
        if not self._arrival or self._arrival.done():
            return False
        self._arrival.set_result(None)
        return True

    async def read(self, n: int = -1) -> bytes:
        while not self._pieces:
            if error := self.exception():
                raise error
            if self.at_eof():
                return b""
            if held := self._held:
                self._held = None
                held.resume_reading()
                continue
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        piece = self._pieces.popleft()
        if 0 < n < len(piece):
            self._pieces.appendleft(piece[n:])
            return piece[:n]
        return piece
