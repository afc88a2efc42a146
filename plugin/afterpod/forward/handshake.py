"""The Forward handshake, both sides: HELO from the listener, PING back, and PONG.

Each side proves that it has the shared key without sending it. Nothing is encrypted, but two
afterpods can agree to continue in TLS. They say so in their names, which the proofs cover, so
nobody in between can undo it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha512
from hmac import compare_digest
from typing import Any

import msgpack

from afterpod.forward.framing import ProtocolError
from afterpod.loglines import as_text

# A real PING has 350 bytes. This bounds what an unauthenticated peer can make us buffer.
MAX_HANDSHAKE_BYTES = 4096
HANDSHAKE_SECONDS = 10
# Fluent Bit's size for nonces and salts.
# https://github.com/fluent/fluent-bit/blob/v5.1.1/plugins/in_forward/fw_conn.h#L27
RANDOM_BYTES = 16
# The names differ, since a PONG with the sender's own name could be a replay of its PING.
LISTENER_NAME, SENDER_NAME = b"afterpod-listener", b"afterpod-sender"
TLS_LISTENER_NAME, TLS_SENDER_NAME = b"afterpod-listener+tls", b"afterpod-sender+tls"
_SHOWN_REASON_BYTES = 200


def _failed(why: str) -> ProtocolError:
    return ProtocolError("handshake-failed", why)


def _digest(*parts: bytes) -> bytes:
    return sha512(b"".join(parts)).hexdigest().encode()


def _pack(*message: object) -> bytes:
    """Encode bytes as `str`, the only type that Fluent Bit accepts here."""
    # https://github.com/fluent/fluent-bit/blob/v5.1.1/plugins/in_forward/fw_prot.c#L568
    packed: bytes = msgpack.packb(message, use_bin_type=False)
    return packed


def first_reply(received: bytes) -> tuple[Any, bytes] | None:
    """Return the first message and the bytes after it, or None if it is still incomplete."""
    unpacker = msgpack.Unpacker(raw=True, max_buffer_size=MAX_HANDSHAKE_BYTES)
    unpacker.feed(received[:MAX_HANDSHAKE_BYTES])
    try:
        return unpacker.unpack(), received[unpacker.tell() :]
    except msgpack.OutOfData:
        if len(received) < MAX_HANDSHAKE_BYTES:
            return None
    except (ValueError, TypeError):
        pass
    raise _failed(f"it sent no handshake or ack in its next {MAX_HANDSHAKE_BYTES} bytes")


@dataclass(frozen=True, repr=False)
class Challenge:
    """The listener's side, for one connection."""

    key: bytes
    users: Mapping[bytes, bytes]
    nonce: bytes
    user_salt: bytes
    name: bytes = LISTENER_NAME

    def helo(self) -> bytes:
        auth = self.user_salt if self.users else b""
        return _pack("HELO", {"nonce": self.nonce, "auth": auth, "keepalive": True})

    def pong(self, ping: Any) -> bytes:
        """Return the PONG for a PING. Raises ProtocolError if authentication fails."""
        match ping:
            case [b"PING", bytes(name), bytes(salt), bytes(proof), bytes(user), bytes(password)]:
                pass
            case _:
                raise _failed("it sent no PING: the sender needs the shared key")
        if not compare_digest(proof, _digest(salt, name, self.nonce, self.key)):
            raise _failed("shared key mismatch")
        # The proof joins its parts, so it still fits if bytes are moved from one to the next.
        if name != TLS_SENDER_NAME and TLS_SENDER_NAME in salt + name + self.nonce:
            raise _failed("its request for TLS was altered on the way")
        # The same work for an unknown user, so that timing does not tell which names exist.
        expected = _digest(self.user_salt, user, self.users.get(user, b""))
        if self.users and not (compare_digest(password, expected) and user in self.users):
            raise _failed("username/password mismatch")
        own = TLS_LISTENER_NAME if name == TLS_SENDER_NAME else self.name
        return _pack("PONG", True, "", own, _digest(salt, own, self.nonce, self.key))


def asks_for_tls(accepted_ping: list[bytes]) -> bool:
    return accepted_ping[1] == TLS_SENDER_NAME


def refusal(error: ProtocolError) -> bytes:
    return _pack("PONG", False, str(error), "", "")


@dataclass(repr=False)
class Response:
    """The sender's side, for one connection."""

    key: bytes
    user: tuple[bytes, bytes] | None  # name and password
    salt: bytes
    name: bytes = SENDER_NAME
    _nonce: bytes = field(default=b"", init=False)

    def ping(self, helo: Any) -> bytes:
        match helo:
            case [b"HELO", {b"nonce": bytes(nonce)} as options]:
                self._nonce = nonce
            case _:
                raise _failed("it sent no HELO")
        user = password = b""
        if self.user and isinstance(auth := options.get(b"auth"), bytes) and auth:
            user, password = self.user[0], _digest(auth, *self.user)
        proof = _digest(self.salt, self.name, nonce, self.key)
        return _pack("PING", self.name, self.salt, proof, user, password)

    def check(self, pong: Any) -> None:
        match pong:
            case [b"PONG", True, _, bytes(name), bytes(proof)]:
                expected = _digest(self.salt, name, self._nonce, self.key)
                if not compare_digest(proof, expected) or name == self.name:
                    raise _failed("it does not have our shared key")
                if self.name == TLS_SENDER_NAME and name != TLS_LISTENER_NAME:
                    raise _failed("it cannot encrypt with the key, as afterpod can from 0.2.0")
            case [b"PONG", False, bytes(reason), *_]:
                raise _failed(f"it refused us: {as_text(reason[:_SHOWN_REASON_BYTES])}")
            case _:
                raise _failed("it sent no PONG")
