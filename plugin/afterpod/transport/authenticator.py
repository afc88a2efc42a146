"""Authenticates a sender: TLS first, then the Forward handshake."""

import asyncio
import secrets
import ssl
from collections.abc import Iterable

from afterpod.forward import handshake
from afterpod.forward.framing import ProtocolError
from afterpod.forward.handshake import HANDSHAKE_SECONDS, RANDOM_BYTES
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address
from afterpod.transport.connection import Replies
from afterpod.transport.security import SecuritySettings, describe


class Authenticator:
    def __init__(self, security: SecuritySettings, addresses: Iterable[Address]) -> None:
        self._key, self._users = security.listening_key(), security.users()
        self._tls = security.listening_tls()
        exposed = next((address for address in addresses if not address.is_local), None)
        if not exposed or self._key or security.tls_client_ca or security.allow_unauthenticated:
            return
        raise UsageError(
            f"anyone who can reach {exposed} can send records, with or without TLS: "
            "give --shared-key-file or --tls-client-ca, or else --allow-unauthenticated"
        )

    async def authenticate(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> bytes:
        """Return the bytes after the handshake. Raises ProtocolError, or OSError on disconnect.

        Await this first on a new connection, or its first bytes would bypass TLS.
        """
        if not (self._tls or self._key):
            return b""
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                if self._tls and isinstance(writer.get_extra_info("peername"), tuple):
                    await writer.start_tls(self._tls.context())
                return await self._challenge(self._key, reader, writer) if self._key else b""
        except TimeoutError:
            why = f"it did not finish the handshake in {HANDSHAKE_SECONDS}s"
            raise ProtocolError("handshake-failed", why) from None
        except ssl.SSLError as error:
            raise ProtocolError("tls-failed", describe(error)) from None

    async def _challenge(
        self, key: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> bytes:
        nonce, salt = secrets.token_bytes(RANDOM_BYTES), secrets.token_bytes(RANDOM_BYTES)
        challenge = handshake.Challenge(key, self._users, nonce, salt)
        writer.write(challenge.helo())
        replies = Replies(reader, writer)
        try:
            writer.write(challenge.pong(ping := await replies.next()))
        except ProtocolError as error:
            writer.write(handshake.refusal(error))
            raise
        if handshake.asks_for_tls(ping):
            from afterpod.transport.certificates import tls_from_key  # imported late: it is large

            await replies.start_tls(tls_from_key(key, ssl.PROTOCOL_TLS_SERVER))
        return replies.rest
