"""A Forward client that knows which of its messages the receiver has acknowledged."""

import asyncio
import secrets
from typing import Any

from afterpod.forward import handshake
from afterpod.forward.framing import ProtocolError
from afterpod.forward.handshake import HANDSHAKE_SECONDS, MAX_HANDSHAKE_BYTES, RANDOM_BYTES
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address
from afterpod.transport.security import SecuritySettings, describe

# A receiver that owes an ack and is silent this long is taken for dead.
ACK_SECONDS = 60


class SendError(Exception):
    """Says why. What was sent may or may not have arrived."""

    def __init__(self, why: str, done: int = 0) -> None:
        super().__init__(why)
        self.done = done  # how many messages, from the first on, need not go again


class _Link:
    """One connection, and the acks that it owes."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.owed: dict[bytes, asyncio.Future[str | None]] = {}  # each gives its problem, if any
        self.problem: str | None = None  # why it was closed
        self._reader = reader
        self._received = b""
        self._overdue: asyncio.TimerHandle | None = None

    async def reply(self) -> Any:
        while (reply := handshake.first_reply(self._received)) is None:
            if not (data := await self._reader.read(MAX_HANDSHAKE_BYTES)):
                raise ConnectionResetError
            self._received += data
        message, self._received = reply
        return message

    def send(self, chunk: bytes, message: bytes) -> asyncio.Future[str | None]:
        if chunk not in self.owed:
            self.owed[chunk] = asyncio.get_running_loop().create_future()
            self.writer.write(message)
            if len(self.owed) == 1:
                self._restart_clock()
        return self.owed[chunk]

    def _restart_clock(self) -> None:
        if self._overdue:
            self._overdue.cancel()
        if self.owed:
            why = f"no ack in {ACK_SECONDS}s (if it never acknowledges, see --no-ack)"
            self._overdue = asyncio.get_running_loop().call_later(ACK_SECONDS, self.close, why)

    async def read_acks(self) -> None:
        try:
            while True:
                match await self.reply():
                    case {b"ack": bytes(chunk)} if chunk in self.owed:
                        self.owed.pop(chunk).set_result(None)
                        self._restart_clock()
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
        while self.owed:
            self.owed.popitem()[1].set_result(why)
        self._restart_clock()


class ForwardClient:
    """Connects when there is something to send."""

    def __init__(self, address: Address, security: SecuritySettings) -> None:
        self.address = address
        self._key, self._user = security.sending_key(), security.sending_user()
        self._tls, self._tls_name = security.sending_tls(), security.emit_tls_name
        if self._tls and address.path:
            raise UsageError("--emit-tls needs HOST:PORT, not a unix socket")
        self._link: _Link | None = None
        self._connecting: asyncio.Task[_Link | str] | None = None
        self._reading: asyncio.Task[None] | None = None

    async def send(self, messages: list[tuple[str, bytes]]) -> None:
        """Takes chunk ids with their messages, and returns once all are acknowledged.

        Calls may overlap, and are sent in their order. Raises SendError.
        """
        if self._connecting and self._connecting.done() and not self._is_connected():
            self._connecting = None
        self._connecting = self._connecting or asyncio.create_task(self._connect())
        link = await asyncio.shield(self._connecting)
        if isinstance(link, str):
            raise SendError(link)
        if not self._is_connected():
            raise SendError(link.problem or "it closed the connection (do TLS settings agree?)")
        acks = [link.send(chunk.encode(), message) for chunk, message in messages]
        for done, ack in enumerate(acks):
            if problem := await asyncio.shield(ack):
                raise SendError(problem, done)

    def _is_connected(self) -> bool:
        return self._link is not None and not self._link.writer.is_closing()

    async def _connect(self) -> _Link | str:
        """Or why not."""
        address, silence = self.address, "no connection"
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
                link = self._link = _Link(*streams)
                if self._key:
                    silence = "no handshake (has it a shared key, and does it want TLS?)"
                    salt = secrets.token_hex(RANDOM_BYTES).encode()
                    response = handshake.Response(self._key, self._user, salt)
                    link.writer.write(response.ping(await link.reply()))
                    response.check(await link.reply())
        except TimeoutError:
            problem = f"{silence} in {HANDSHAKE_SECONDS}s"
        except ConnectionResetError:
            problem = "it closed the connection in the handshake (do key and TLS settings agree?)"
        except OSError as error:
            problem = describe(error)
        except (ProtocolError, UnicodeError) as error:  # the latter for an impossible host name
            problem = str(error)
        else:
            self._reading = asyncio.create_task(link.read_acks())
            return link
        self.close()
        return problem

    def close(self) -> None:
        if self._link:
            self._link.close("the connection was closed")
