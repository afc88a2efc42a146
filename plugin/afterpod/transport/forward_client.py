"""A Forward client that tracks which messages the receiver has acknowledged."""

import asyncio
import secrets
import ssl

from afterpod.forward import handshake
from afterpod.forward.framing import BLOCKS_ACCEPTED, ProtocolError
from afterpod.forward.handshake import HANDSHAKE_SECONDS, RANDOM_BYTES
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address
from afterpod.transport.connection import JoinedWrites, Replies
from afterpod.transport.security import SecuritySettings, describe

# The connection is closed if no pending ack arrives for this long.
ACK_SECONDS = 60


class SendError(Exception):
    """Sending failed. The unacknowledged messages may or may not have arrived."""

    def __init__(self, why: str, done: int = 0) -> None:
        super().__init__(why)
        self.done = done  # how many leading messages were acknowledged


class _Session:
    """One connection to the receiver, and its pending acks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.pending: dict[bytes, asyncio.Future[str | None]] = {}  # None, or why it failed
        self.problem: str | None = None  # why it was closed
        self.takes_blocks = False
        self.replies, self._writes = Replies(reader, writer), JoinedWrites(writer)
        self._ack_timer: asyncio.TimerHandle | None = None

    def send(self, chunk: bytes, message: bytes) -> asyncio.Future[str | None]:
        if chunk not in self.pending:
            self.pending[chunk] = asyncio.get_running_loop().create_future()
            self._writes.add(message)
            if len(self.pending) == 1:
                self._reset_ack_timer()
        return self.pending[chunk]

    def _reset_ack_timer(self) -> None:
        if self._ack_timer:
            self._ack_timer.cancel()
        if self.pending:
            why = f"no ack in {ACK_SECONDS}s (if it never acknowledges, see --no-ack)"
            self._ack_timer = asyncio.get_running_loop().call_later(ACK_SECONDS, self.close, why)

    async def read_acks(self) -> None:
        try:
            while True:
                match await self.replies.next():
                    case {b"ack": bytes(chunk), **others} if chunk in self.pending:
                        self.takes_blocks |= others.get(BLOCKS_ACCEPTED) == 1
                        self.pending.pop(chunk).set_result(None)
                        self._reset_ack_timer()
                    case [b"HELO", *_]:
                        return self.close("it wants a shared key: give --shared-key-file")
                    case _:
                        return self.close("its reply is not the ack of anything that was sent")
        except ProtocolError:
            self.close("its reply is not the Forward protocol (if it wants TLS, see --emit-tls)")
        except ConnectionError:
            self.close("it closed the connection without an ack (do key and TLS settings agree?)")
        except OSError as error:
            self.close(describe(error))

    def close(self, why: str) -> None:
        self.problem = self.problem or why
        self.writer.transport.abort()
        while self.pending:
            self.pending.popitem()[1].set_result(why)
        self._reset_ack_timer()


class ForwardClient:
    """Connects on the first send, and again after a failure. `from_key` is --emit-tls-from-key."""

    def __init__(
        self, address: Address, security: SecuritySettings, from_key: bool = False
    ) -> None:
        self.address = address
        self._key, self._user = security.sending_key(), security.sending_user()
        self._tls, self._tls_name = security.sending_tls(), security.emit_tls_name
        self._tls_from_key = None
        if from_key and not self._tls:
            if not self._key:
                raise UsageError("--emit-tls-from-key needs --shared-key-file")
            from afterpod.transport.certificates import tls_from_key  # imported late: it is large

            self._tls_from_key = tls_from_key(self._key, ssl.PROTOCOL_TLS_CLIENT)
        if self._tls and address.path:
            raise UsageError("--emit-tls needs HOST:PORT, not a unix socket")
        self._session: _Session | None = None
        self._connecting: asyncio.Task[_Session | str] | None = None
        self._reading: asyncio.Task[None] | None = None

    async def send(self, messages: list[tuple[str, bytes]]) -> None:
        """Send pairs of chunk id and message, and return once all are acknowledged.

        Calls may overlap, and are sent in their order. Raises SendError.
        """
        if self._connecting and self._connecting.done() and not self._is_connected():
            self._connecting = None
        self._connecting = self._connecting or asyncio.create_task(self._connect())
        session = await asyncio.shield(self._connecting)
        if isinstance(session, str):
            raise SendError(session)
        if not self._is_connected():
            raise SendError(session.problem or "it closed the connection (do TLS settings agree?)")
        acks = [session.send(chunk.encode(), message) for chunk, message in messages]
        for done, ack in enumerate(acks):
            if problem := await asyncio.shield(ack):
                raise SendError(problem, done)

    async def send_block(self, chunk: str, message: bytes) -> None:
        """Like `send`, but on the connection for which `takes_blocks` has just been true."""
        assert self._session
        if problem := await asyncio.shield(self._session.send(chunk.encode(), message)):
            raise SendError(problem)

    @property
    def takes_blocks(self) -> bool:
        """Whether this connection's receiver does. The next connection may reach another one."""
        return bool(self._session and self._session.takes_blocks and self._is_connected())

    def _is_connected(self) -> bool:
        return self._session is not None and not self._session.writer.is_closing()

    async def _connect(self) -> _Session | str:
        """Return a new connection, or the reason why there is none."""
        address, timeout_reason = self.address, "no connection"
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                streams = await (
                    asyncio.open_unix_connection(address.path)
                    if address.path
                    else asyncio.open_connection(
                        address.host,
                        address.port,
                        ssl=self._tls and self._tls.context(),
                        server_hostname=self._tls_name,
                    )
                )
                session = self._session = _Session(*streams)
                if self._key:
                    timeout_reason = (
                        "no handshake (does it have a shared key, and does it need TLS?)"
                    )
                    await self._shake_hands(session, self._key)
        except TimeoutError:
            problem = f"{timeout_reason} in {HANDSHAKE_SECONDS}s"
        except ConnectionResetError:
            problem = "it closed the connection in the handshake (do key and TLS settings agree?)"
        except OSError as error:
            problem = describe(error)
        except (ProtocolError, UnicodeError) as error:  # the latter for an impossible host name
            problem = str(error)
        else:
            self._reading = asyncio.create_task(session.read_acks())
            return session
        self.close()
        return problem

    async def _shake_hands(self, session: _Session, key: bytes) -> None:
        salt = secrets.token_hex(RANDOM_BYTES).encode()
        name = handshake.TLS_SENDER_NAME if self._tls_from_key else handshake.SENDER_NAME
        response = handshake.Response(key, self._user, salt, name)
        session.writer.write(response.ping(await session.replies.next()))
        response.check(await session.replies.next())
        if self._tls_from_key:
            await session.replies.start_tls(self._tls_from_key)

    def close(self) -> None:
        if self._session:
            self._session.close("the connection was closed")
