"""One Forward connection: its writes and replies, and a server's state, acks and reader."""

import asyncio
import asyncio.sslproto
import ssl
import sys
import time
from typing import Any

from afterpod.forward.framing import Framer
from afterpod.forward.handshake import first_reply

# Thousands of connections can become readable at once, so a message's first read is small.
FIRST_READ_BYTES = 16 << 10
READ_BYTES = 256 << 10
# The limit on acks that a sender leaves unread.
MAX_UNSENT_BYTES = 1 << 20

# Each TLS connection keeps a buffer of this size. asyncio's is 256 KiB, and has no setting.
asyncio.sslproto.SSLProtocol.max_size = 64 << 10


class JoinedWrites:
    """Joins the writes of one turn of the loop, so that they cost the peer one wake-up."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._waiting: list[bytes] = []

    def add(self, data: bytes, is_last: bool = False) -> None:
        self._waiting.append(data)
        if is_last:
            self.flush()
        elif len(self._waiting) == 1:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting and not self._writer.is_closing():
            self._writer.write(b"".join(waiting))


class Replies:
    """Reads the small messages: those of the handshake, and acks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.rest = b""  # all that has arrived after the last one

    async def next(self) -> Any:
        """Raises ProtocolError, or OSError on disconnect."""
        while (reply := first_reply(self.rest)) is None:
            # Bytes that stayed in the reader would pass for encrypted ones once TLS has started.
            if not (data := await self._reader.read(sys.maxsize)):
                raise ConnectionResetError  # as port probes and fluentd's heartbeats do
            self.rest += data
        message, self.rest = reply
        return message

    async def start_tls(self, context: ssl.SSLContext) -> None:
        self.rest = b""  # what came before TLS could be from anyone
        await self._writer.start_tls(context)


class Connection:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        peer = writer.get_extra_info("peername")
        self.peer = peer[0] if isinstance(peer, tuple) else "a local sender"
        self.framer = Framer()
        self.reserved_bytes = 0  # its share of the server's budget for incomplete messages
        self.is_over_budget = False
        self.is_refused = False
        self.reading_since: float | None = None
        self.asks_for_acks = False  # in its latest message
        self.unacknowledged = 0
        self.acknowledged_at = time.monotonic()
        self.last_commit: asyncio.Future[None] | None = None
        self.writes = JoinedWrites(writer)
        self.limit_reads(FIRST_READ_BYTES)

    def limit_reads(self, size: int) -> None:
        """Limit how far asyncio reads ahead, which only this transport attribute controls."""
        if hasattr(self.writer.transport, "max_size"):  # not so under TLS
            self.writer.transport.max_size = size

    def sent_without_acks(self, since: float) -> bool:
        is_busy = self.reading_since is None or self.reading_since >= since
        return is_busy and not self.asks_for_acks

    def acknowledge_after(self, done: asyncio.Future[None] | None, ack: bytes) -> None:
        if not self.unacknowledged:
            self.acknowledged_at = time.monotonic()
        self.unacknowledged += 1
        if done is None or done.done():
            self._acknowledge(done, ack)
        else:
            self.last_commit = done
            done.add_done_callback(lambda _: self._acknowledge(done, ack))

    def _acknowledge(self, done: asyncio.Future[None] | None, ack: bytes) -> None:
        self.unacknowledged -= 1
        self.acknowledged_at = time.monotonic()
        transport = self.writer.transport
        has_failed = done is not None and (done.cancelled() or done.exception() is not None)
        if has_failed or transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.writes.flush()
            transport.abort()
        else:
            # In one write, since Fluent Bit takes a partial ack for an error.
            # https://github.com/fluent/fluent-bit/blob/v5.1.1/plugins/out_forward/forward.c#L287
            self.writes.add(ack, is_last=not self.unacknowledged)


class SocketReader(asyncio.StreamReader):
    """Returns all that it has received, uncopied. asyncio's own reader copies every byte twice.

    Only `read` works, and `Connection.limit_reads` takes the place of its limit. While nobody waits
    in it, at most one more buffer is read from the socket.
    """

    _transport: asyncio.Transport  # asyncio sets it, and newer versions again when TLS starts

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[bytes] = []
        self._arrival: asyncio.Future[None] | None = None
        self._paused: asyncio.Transport | None = None

    def feed_data(self, data: Any) -> None:
        self._buffers.append(bytes(data))
        if not self._wake() and not self._paused:
            self._paused = self._transport
            self._paused.pause_reading()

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
        while not self._buffers:
            if error := self.exception():
                raise error
            if self.at_eof():
                return b""
            if paused := self._paused:
                self._paused = None
                paused.resume_reading()
                continue
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        buffers, self._buffers = self._buffers, []
        return b"".join(buffers)
