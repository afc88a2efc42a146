"""The `--emit-to` output: sends records to Fluent, to another afterpod, or to stdout."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import msgpack
from fluent.sender import FluentSender
from prometheus_client import Counter

from afterpod.archive.layout import Stream
from afterpod.archive.output_cursor import Portion
from afterpod.archive.write.writer import Writer
from afterpod.forward.blocks import MAX_BLOCK_BYTES, RelayedBlock, is_trickle, message_of_block
from afterpod.forward.record_encoder import TAG_KEY, EntryGroup, entry_groups, message_of
from afterpod.outputs.driver import DeliveryError, Output
from afterpod.records import KINDS, encode_lines
from afterpod.runtime import metrics
from afterpod.runtime.errors import UsageError
from afterpod.runtime.process import write_stdout
from afterpod.runtime.settings import Address, setting
from afterpod.runtime.tasks import in_daemon_thread
from afterpod.transport.forward_client import ForwardClient, SendError
from afterpod.transport.security import SecuritySettings, describe

EMITTED = Counter("afterpod_emitted_records", "Records sent with --emit-to")
_SENT_AFTER_LOGS = [f'"kind":"{n}"'.encode() for n, kind in KINDS.items() if kind.sent_after_logs]
_DEFAULT_KINDS = frozenset(name for name, kind in KINDS.items() if kind.sent_by_default)
STDOUT = "-"
# Longer than a node reader's tick, so that the cursor is stored with the next lines.
CURSOR_SECONDS = 1


def _destination(text: str) -> str:
    return text if text == STDOUT else str(Address.parse(text))


def _kinds(text: str) -> frozenset[str]:
    kinds = frozenset(name.strip() for name in text.split(","))
    if unknown := kinds - {"all", *KINDS}:
        raise ValueError(f"{min(unknown)!r} is not a kind: give all, or some of {','.join(KINDS)}")
    return frozenset(KINDS) if "all" in kinds else kinds


@dataclass(frozen=True)
class EmitSettings:
    emit_to: str | None = setting(
        None,
        "Send records to Fluent or another afterpod; - prints them as JSON lines.",
        "HOST:PORT|unix:PATH|-",
        _destination,
    )
    emit_kinds: frozenset[str] = setting(
        _DEFAULT_KINDS,
        "The record kinds to send, or `all`. [default: all but log and spec]",
        "KIND,...",
        _kinds,
    )
    no_ack: bool = setting(False, "Do not wait for acks, for a receiver that sends none.")
    emit_tls_from_key: bool = setting(
        False, "To another afterpod: without --emit-tls, use TLS that needs only the shared key."
    )

    def __post_init__(self) -> None:
        if self.no_ack and self.emit_to in (None, STDOUT):
            raise UsageError("--no-ack needs --emit-to with an address")
        if self.emit_tls_from_key and self.no_ack:
            raise UsageError("--emit-tls-from-key and --no-ack contradict each other")


@dataclass
class _Unsent:
    """One portion's records. A failed attempt removes from `groups` what did arrive."""

    lines: RelayedBlock
    may_go_as_block: bool
    groups: list[EntryGroup] | None = None  # made only if it does not
    total: int = 0


class EmitOutput(Output[_Unsent]):
    name = "emit"

    def __init__(self, settings: EmitSettings, security: SecuritySettings) -> None:
        self._destination, self._kinds = settings.emit_to, settings.emit_kinds
        self._sender = _sender_for(settings, security)
        self.sends_together = isinstance(self._sender, _AckedSender)
        self.families = tuple(sorted({KINDS[name].family for name in self._kinds}))

    def start(self, writer: Writer) -> None:
        self._writer_id = writer.id

    def must_follow(self, portion: Portion) -> Stream | None:
        can_overtake = portion.stream.family == "events" and "log" in self._kinds
        if can_overtake and any(kind in portion.data for kind in _SENT_AFTER_LOGS):
            return Stream(portion.stream.folder, "logs")
        return None

    def cursor_delay(self, portion: Portion) -> float:
        drops_repeats = isinstance(self._sender, _AckedSender) and self._sender.takes_blocks
        is_routine = portion.stream.family == "logs" and is_trickle(portion.data)
        return CURSOR_SECONDS if drops_repeats and is_routine else 0

    def messages(self, portion: Portion) -> Iterator[tuple[_Unsent, int]]:
        source, folder = f"{self._writer_id}:{portion.file_id}", portion.stream.folder
        fits = portion.stream.family == "logs" and len(portion.data) <= MAX_BLOCK_BYTES
        yield _Unsent(RelayedBlock(folder, source, portion.offset, portion.data), fits), 0

    def _entry_groups(self, lines: RelayedBlock) -> list[EntryGroup]:
        folder, source, offset, data = lines
        groups, unreadable = entry_groups(data, folder, source, offset, self._kinds)
        if unreadable:
            problem = f"lines in the files of {folder} are not records, and were not sent"
            metrics.dropped("unreadable-record", problem, unreadable)
        return groups

    async def send(self, message: _Unsent) -> None:
        sender = self._sender
        try:
            if message.may_go_as_block and isinstance(sender, _AckedSender) and sender.takes_blocks:
                await sender.send_block(message.lines)
                EMITTED.inc(len(io.BytesIO(message.lines.data).readlines()))
                return
            if message.groups is None:
                message.groups = self._entry_groups(message.lines)
                message.total = sum(len(group.records) for group in message.groups)
            if message.groups:
                await sender.send(message.groups)
        except SendError as error:
            raise DeliveryError(
                f"cannot send to {self._destination}: {error}; records wait in the archive"
            ) from None
        EMITTED.inc(message.total)

    def close(self) -> None:
        self._sender.close()


class Sender(Protocol):
    async def send(self, groups: list[EntryGroup]) -> None:
        """Send the groups, or raise SendError and leave in `groups` only what must be resent."""

    def close(self) -> None: ...


def _sender_for(settings: EmitSettings, security: SecuritySettings) -> Sender:
    if settings.emit_to == STDOUT:
        return _StdoutSender()
    address = Address.parse(settings.emit_to or "")
    if settings.no_ack:
        return _BestEffortSender(address, security)
    return _AckedSender(address, security, settings.emit_tls_from_key)


class _AckedSender:
    """Counts a record as sent once the receiver has acknowledged it."""

    def __init__(self, address: Address, security: SecuritySettings, tls_from_key: bool) -> None:
        self._client = ForwardClient(address, security, tls_from_key)

    async def send(self, groups: list[EntryGroup]) -> None:
        try:
            await self._client.send(list(map(message_of, groups)))
        except SendError as error:
            del groups[: error.done]
            raise

    @property
    def takes_blocks(self) -> bool:
        return self._client.takes_blocks

    async def send_block(self, block: RelayedBlock) -> None:
        await self._client.send_block(*message_of_block(block))

    def close(self) -> None:
        self._client.close()


class _BestEffortSender:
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

    async def send(self, groups: list[EntryGroup]) -> None:
        await in_daemon_thread(lambda: self._send(groups))

    def _send(self, groups: list[EntryGroup]) -> None:
        for sent_groups, group in enumerate(groups):
            for sent, (stamp, record) in enumerate(zip(group.stamps, group.records, strict=True)):
                if not self._logger.emit_with_time(group.tag, msgpack.ExtType(0, stamp), record):
                    self._logger.pendings = None  # the archive is the buffer, and drops nothing
                    del groups[:sent_groups], group.stamps[:sent], group.records[:sent]
                    raise SendError(describe(self._logger.last_error))

    def close(self) -> None:
        """Leave the socket to process exit: the sending thread may still hold the logger's lock."""


class _StdoutSender:
    """Prints JSON lines. If the reader has gone, BrokenPipeError ends the process."""

    async def send(self, groups: list[EntryGroup]) -> None:
        lines = encode_lines(list(_tagged(groups)))
        await in_daemon_thread(lambda: write_stdout(lines))

    def close(self) -> None:
        """Nothing is buffered."""


def _tagged(groups: list[EntryGroup]) -> Iterator[dict[str, object]]:
    return ({**record, TAG_KEY: group.tag} for group in groups for record in group.records)
