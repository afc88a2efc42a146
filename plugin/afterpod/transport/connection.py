"""One sender's connection: its unfinished message, and the acks that it is owed."""

import asyncio
import time

from afterpod.forward.framing import Framer

# Thousands of connections can become readable at once, so a message's first read is small.
FIRST_READ_BYTES = 16 << 10
READ_BYTES = 256 << 10
# Acks that a sender has left unread.
MAX_UNSENT_BYTES = 1 << 20


class Connection:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        peer = writer.get_extra_info("peername")
        self.peer = peer[0] if isinstance(peer, tuple) else "a local sender"
        self.framer = Framer()
        self.counted = 0  # its share of the unfinished bytes
        self.has_overdraft = False
        self.is_refused = False
        self.reading_since: float | None = None
        self.asks_for_acks = False  # in its latest message
        self.unacknowledged = 0
        self.acknowledged_at = time.monotonic()
        self.last_commit: asyncio.Future[None] | None = None
        self.read_at_most(FIRST_READ_BYTES)

    def read_at_most(self, size: int) -> None:
        """asyncio reads ahead of its caller, and has only this attribute to say how far."""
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
            transport.abort()
        elif not transport.is_closing():
            transport.write(ack)  # in one write, or Fluent Bit misreads it
