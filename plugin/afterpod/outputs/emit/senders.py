"""The three ways to send. Each returns once the cursor may move, or raises SendError."""

import os
import select
from collections.abc import Iterator
from typing import Protocol

import msgpack
from fluent.sender import FluentSender

from afterpod.forward.record_encoder import EntryGroup, message_of
from afterpod.outputs.emit.options import STDOUT, EmitSettings
from afterpod.records import encode_lines
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address
from afterpod.runtime.tasks import in_daemon_thread
from afterpod.transport.forward_client import ForwardClient, SendError
from afterpod.transport.security import SecuritySettings, describe

# A pipe has no tags, so each printed record carries its own. `tag` is taken, by unplaced lines.
TAG_KEY = "fluent_tag"


class Sender(Protocol):
    async def send(self, runs: list[EntryGroup]) -> None:
        """On failure it leaves in `runs` only what must go again."""

    def close(self) -> None: ...


def sender_for(settings: EmitSettings, security: SecuritySettings) -> Sender:
    if settings.emit_to == STDOUT:
        return _Printing()
    address = Address.parse(settings.emit_to or "")
    return (_BestEffort if settings.no_ack else _Acknowledged)(address, security)


class _Acknowledged:
    def __init__(self, address: Address, security: SecuritySettings) -> None:
        self._client = ForwardClient(address, security)

    async def send(self, runs: list[EntryGroup]) -> None:
        try:
            await self._client.send(list(map(message_of, runs)))
        except SendError as error:
            del runs[: error.done]
            raise

    def close(self) -> None:
        self._client.close()


class _BestEffort:
    """Counts a record as sent once the socket has taken it."""

    def __init__(self, address: Address, security: SecuritySettings) -> None:
        if security.sending_key() or security.sending_tls():
            raise UsageError(
                "--no-ack sends with neither a shared key nor TLS; "
                "if the key is only for listening, add --emit-no-key"
            )
        if ":" in address.host:
            raise UsageError("--no-ack cannot send to an IPv6 address")
        host = f"unix://{address.path}" if address.path else address.host
        self._logger = FluentSender("", host, address.port, forward_packet_error=False)

    async def send(self, runs: list[EntryGroup]) -> None:
        await in_daemon_thread(lambda: self._send(runs))

    def _send(self, runs: list[EntryGroup]) -> None:
        for whole, run in enumerate(runs):
            for done, (stamp, record) in enumerate(zip(run.stamps, run.records, strict=True)):
                if not self._logger.emit_with_time(run.tag, msgpack.ExtType(0, stamp), record):
                    self._logger.pendings = None  # the archive is the buffer, and drops nothing
                    del runs[:whole], run.stamps[:done], run.records[:done]
                    raise SendError(describe(self._logger.last_error))

    def close(self) -> None:
        """Left to the exit: its thread may still hold the logger's lock."""


class _Printing:
    """Raises BrokenPipeError when the reader has gone, which ends the run."""

    async def send(self, runs: list[EntryGroup]) -> None:
        lines = encode_lines(list(_tagged(runs)))
        await in_daemon_thread(lambda: print_all(lines))

    def close(self) -> None:
        """Nothing is buffered."""


def _tagged(runs: list[EntryGroup]) -> Iterator[dict[str, object]]:
    return ({**record, TAG_KEY: run.tag} for run in runs for record in run.records)


def print_all(data: bytes) -> None:
    """Blocks. Past `sys.stdout`, whose lock a daemon thread must not hold at exit."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(1, rest) :]
        except BlockingIOError:  # Ruby's pipes do not block
            select.select([], [1], [])
