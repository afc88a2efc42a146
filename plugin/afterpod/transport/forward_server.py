"""Listens for Forward connections, and acknowledges each message once its handler is done."""

import asyncio
import contextlib
import os
import resource
import socket
import stat
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from afterpod.forward.framing import Framer, Message, ProtocolError, open_message
from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import Address, duration, setting
from afterpod.transport.authenticator import Authenticator
from afterpod.transport.connection import FIRST_READ_BYTES, READ_BYTES, Connection, SocketReader
from afterpod.transport.security import SecuritySettings

DEFAULT_ADDRESS = Address("127.0.0.1", 24224)
# The memory budget for incomplete messages. Over it, one connection at a time may keep reading.
UNFINISHED_BYTES = 16 << 20
# A message this small never waits for that budget.
SMALL_MESSAGE_BYTES = 32 << 10
# A sender that stops in mid-message holds memory that others may need.
STALL_SECONDS = 30
# Fluent Bit waits for an ack for ever, and tries again only once the connection closes:
# its net.io_timeout is off by default.
# https://github.com/fluent/fluent-bit/blob/v5.1.1/src/flb_upstream.c#L101
ACK_SECONDS = 60
# Descriptors left for the archive, the watches and the rest.
RESERVED_DESCRIPTORS = 256
# Fluent Bit opens a connection for each file, all at once.
BACKLOG = 1024
SWEEP_SECONDS = 5
# At shutdown, a sender that asks for no acks is read until it is quiet, since it will not
# send again what is left in the socket. The limit outlasts a wait for an unknown pod.
QUIET_SECONDS, DRAIN_SECONDS = 0.2, 4

# Processes a message, waiting under backpressure. The ack is sent when the future, if any, is done.
# An OSError closes the connection instead.
Handler = Callable[[Message], Awaitable[asyncio.Future[None] | None]]


@dataclass(frozen=True)
class ListenSettings:
    listen: tuple[Address, ...] = setting(
        (),
        f"Accept Forward connections here; can be repeated. [default: {DEFAULT_ADDRESS}]",
        "HOST:PORT|unix:PATH",
        Address.parse,
    )
    # Fluent Bit opens up to a connection for each file.
    max_connections: int = setting(4096, "Refuse connections past this many.", "N", int)
    idle_timeout: float = setting(
        600.0, "Close a connection that is silent this long. [default: 10m]", "TIME", duration
    )


class _Heartbeats(asyncio.DatagramProtocol):
    """Echoes the one byte that fluentd sends with `heartbeat_type udp`.

    https://github.com/fluent/fluentd/blob/v1.16.11/lib/fluent/plugin/in_forward.rb#L164
    """

    def connection_made(self, transport: asyncio.DatagramTransport) -> None:  # type: ignore[override]
        self._transport = transport

    def datagram_received(self, data: bytes, sender: tuple[str, int]) -> None:
        if data == b"\0":
            self._transport.sendto(data, sender)


class ForwardServer:
    def __init__(
        self, settings: ListenSettings, security: SecuritySettings, handle: Handler
    ) -> None:
        self._authenticator = Authenticator(security, settings.listen)
        self._settings = settings
        self._handle = handle
        self._listeners: list[asyncio.Server | asyncio.BaseTransport] = []
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._max_connections = min(settings.max_connections, _descriptors_for_connections())
        self._unfinished = 0
        self._over_budget_lock = asyncio.Lock()

    async def listen(self) -> None:
        for address in self._settings.listen:
            try:
                await self._listen_on(address)
            except OSError as error:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
                raise AfterpodError(
                    f"cannot listen on {address}: {reason}; choose another address with --listen"
                ) from None

    async def _listen_on(self, address: Address) -> None:
        def protocol() -> asyncio.Protocol:
            return asyncio.StreamReaderProtocol(SocketReader(), self._serve)

        loop = asyncio.get_running_loop()
        if address.path is not None:
            bound = _bind_unix(Path(address.path))
            self._listeners.append(
                await loop.create_unix_server(protocol, sock=bound, backlog=BACKLOG)
            )
            return
        self._listeners.append(
            await loop.create_server(protocol, address.host, address.port, backlog=BACKLOG)
        )
        try:
            udp, _ = await loop.create_datagram_endpoint(_Heartbeats, (address.host, address.port))
            self._listeners.append(udp)
        except OSError as error:
            metrics.warn("heartbeat", f"no UDP heartbeats on {address}: {error}")

    async def run(self) -> None:
        """Serve until cancelled, then drain and acknowledge what was already sent."""
        try:
            while True:
                await asyncio.sleep(
                    min(SWEEP_SECONDS, self._settings.idle_timeout or SWEEP_SECONDS)
                )
                self._close_overdue()
        finally:
            for listener in self._listeners:
                listener.close()
            await self._read_until_quiet()
            for task in self._connections.values():
                task.cancel()
            await asyncio.gather(*self._connections.values(), return_exceptions=True)

    async def _read_until_quiet(self) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._connections and (since := time.monotonic()) < deadline:
            await asyncio.sleep(QUIET_SECONDS)
            if not any(each.sent_without_acks(since) for each in self._connections):
                return

    def _close_overdue(self) -> None:
        now = time.monotonic()
        for connection in self._connections:
            silent = now - (connection.reading_since or now)
            if connection.unacknowledged:
                if now - connection.acknowledged_at > ACK_SECONDS:
                    self._refuse(
                        connection, "ack-overdue", f"no commit in {ACK_SECONDS}s; it will retry"
                    )
            elif connection.framer.buffered and silent > min(
                STALL_SECONDS, self._settings.idle_timeout or STALL_SECONDS
            ):
                self._refuse(
                    connection, "stalled", f"it was silent in mid-message for {silent:.0f}s"
                )
            elif 0 < self._settings.idle_timeout < silent:
                connection.writer.close()

    def _refuse(self, connection: Connection, reason: str, why: str) -> None:
        metrics.dropped(reason, f"closed the connection from {connection.peer}: {why}")
        connection.framer = Framer()
        connection.is_refused = True
        connection.writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(writer)
        if len(self._connections) >= self._max_connections:
            limit = f"the limit of {self._max_connections} connections is reached"
            self._refuse(
                connection, "too-many-connections", f"{limit} (--max-connections, ulimit -n)"
            )
            return
        task = asyncio.current_task()
        assert task
        self._connections[connection] = task
        commit_timeout = ACK_SECONDS
        try:
            early = await self._authenticator.authenticate(reader, writer)
            await self._read_messages(connection, reader, early)
        except ProtocolError as error:
            metrics.dropped(error.reason, f"closed the connection from {connection.peer}: {error}")
        except OSError:
            pass  # the sender resends what was not acknowledged
        except asyncio.CancelledError:
            commit_timeout = SWEEP_SECONDS
        finally:
            self._reserve(connection, 0)
            with contextlib.suppress(asyncio.CancelledError):
                if connection.unacknowledged and connection.last_commit:
                    await asyncio.wait([connection.last_commit], timeout=commit_timeout)
            del self._connections[connection]
            connection.writes.flush()
            writer.close()

    async def _read_messages(
        self, connection: Connection, reader: asyncio.StreamReader, early: bytes
    ) -> None:
        while True:
            is_large = connection.reserved_bytes > SMALL_MESSAGE_BYTES
            if is_large and self._unfinished > UNFINISHED_BYTES and not connection.is_over_budget:
                await self._over_budget_lock.acquire()
                connection.is_over_budget = True
            has_room = connection.is_over_budget or self._unfinished < UNFINISHED_BYTES
            is_granted = connection.reserved_bytes > 0 and has_room
            if is_granted:
                connection.limit_reads(READ_BYTES)
                # Reserve before reading, or all connections would be granted the same space.
                self._reserve(connection, connection.reserved_bytes + READ_BYTES)
            connection.reading_since = time.monotonic()
            data, early = early or await reader.read(), b""
            connection.reading_since = None
            # Bytes read ahead of a refusal can start anywhere, even within a container's line.
            if not data or connection.is_refused:
                break
            if is_granted:
                connection.limit_reads(FIRST_READ_BYTES)
            for frame in connection.framer.feed(data):
                message = open_message(frame)
                connection.asks_for_acks = bool(message.ack)
                done = await self._handle(message)
                if message.ack:
                    connection.acknowledge_after(done, message.ack)
                self._reserve(connection, 0)
                del frame, message  # or an idle connection would keep its last chunk
            del data
            self._reserve(connection, connection.framer.buffered)
        if connection.framer.buffered:
            raise ProtocolError("cut-short", "it hung up in mid-message")

    def _reserve(self, connection: Connection, unfinished: int) -> None:
        self._unfinished += unfinished - connection.reserved_bytes
        connection.reserved_bytes = unfinished
        if connection.is_over_budget and not unfinished:
            connection.is_over_budget = False
            self._over_budget_lock.release()


def _descriptors_for_connections() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        1 << 30 if soft == resource.RLIM_INFINITY else max(soft - RESERVED_DESCRIPTORS, soft // 4)
    )


def _bind_unix(path: Path) -> socket.socket:
    """Bind a unix socket, replacing a stale socket file but never one that is in use."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if stat.S_ISSOCK(path.stat().st_mode) and probe.connect_ex(str(path)):
                path.unlink()
        listener.bind(str(path))
        path.chmod(0o660)
    except OSError:
        listener.close()
        raise
    return listener
