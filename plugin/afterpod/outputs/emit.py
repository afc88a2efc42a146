"""The `--emit-to` output: sends records to Fluent, to another afterpod, or to stdout."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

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
        self._client: ForwardClient | None = None
        self._send_groups = _print
        if settings.emit_to != STDOUT:
            address = Address.parse(settings.emit_to or "")
            if settings.no_ack:
                self._send_groups = partial(_send_unacked, _unacked_sender(address, security))
            else:
                self._client = ForwardClient(address, security, settings.emit_tls_from_key)
                self._send_groups = partial(_send_acked, self._client)
        self.sends_together = self._client is not None
        self.families = tuple(sorted({KINDS[name].family for name in self._kinds}))

    def start(self, writer: Writer) -> None:
        self._writer_id = writer.id

    def must_follow(self, portion: Portion) -> Stream | None:
        can_overtake = portion.stream.family == "events" and "log" in self._kinds
        if can_overtake and any(kind in portion.data for kind in _SENT_AFTER_LOGS):
            return Stream(portion.stream.folder, "logs")
        return None

    def cursor_delay(self, portion: Portion) -> float:
        drops_repeats = self._client and self._client.takes_blocks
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
        try:
            if message.may_go_as_block and self._client and self._client.takes_blocks:
                await self._client.send_block(*message_of_block(message.lines))
                EMITTED.inc(len(io.BytesIO(message.lines.data).readlines()))
                return
            if message.groups is None:
                message.groups = self._entry_groups(message.lines)
                message.total = sum(len(group.records) for group in message.groups)
            if message.groups:
                await self._send_groups(message.groups)
        except SendError as error:
            raise DeliveryError(
                f"cannot send to {self._destination}: {error}; records wait in the archive"
            ) from None
        EMITTED.inc(message.total)

    def close(self) -> None:
        if self._client:  # a FluentSender is left open, since its thread may hold its lock
            self._client.close()


async def _send_acked(client: ForwardClient, groups: list[EntryGroup]) -> None:
    try:
        await client.send(list(map(message_of, groups)))
    except SendError as error:
        del groups[: error.done]
        raise


def _unacked_sender(address: Address, security: SecuritySettings) -> FluentSender:
    if security.sending_key() or security.sending_tls():
        raise UsageError(
            "--no-ack sends with neither a shared key nor TLS; "
            "if the key is only for listening, add --emit-no-key"
        )
    if ":" in address.host:
        raise UsageError("--no-ack cannot send to an IPv6 address")
    host = f"unix://{address.path}" if address.path else address.host
    return FluentSender("", host, address.port, forward_packet_error=False)


async def _send_unacked(sender: FluentSender, groups: list[EntryGroup]) -> None:
    """A record counts as sent once the socket has taken it."""

    def send() -> None:
        for sent_groups, group in enumerate(groups):
            for sent, (stamp, record) in enumerate(zip(group.stamps, group.records, strict=True)):
                if not sender.emit_with_time(group.tag, msgpack.ExtType(0, stamp), record):
                    sender.pendings = None  # the archive is the buffer, and drops nothing
                    del groups[:sent_groups], group.stamps[:sent], group.records[:sent]
                    raise SendError(describe(sender.last_error))

    await in_daemon_thread(send)


async def _print(groups: list[EntryGroup]) -> None:
    """If the reader has gone, BrokenPipeError ends the process."""
    tagged = [{**record, TAG_KEY: group.tag} for group in groups for record in group.records]
    await in_daemon_thread(partial(write_stdout, encode_lines(tagged)))
