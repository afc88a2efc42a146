"""The filter between two Forward connections, for Fluent Bit. It holds nothing of its own."""

import asyncio
import secrets
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from afterpod.filter.enricher import Enricher
from afterpod.forward.framing import Message, each_entry, entry_slices
from afterpod.forward.record_encoder import chunk_id, packed_forward
from afterpod.runtime import metrics
from afterpod.runtime.tasks import Backoff
from afterpod.transport.forward_client import ForwardClient, SendError

# The maps can make a chunk several times larger, and Fluent Bit takes 6 MB at most.
MESSAGE_BYTES = 1 << 20
PART = "filter"

_pair = msgspec.msgpack.Decoder(tuple[Raw, Raw]).decode
_EMPTY_MAPS = (b"\x80", b"\xde\0\0", b"\xdf\0\0\0\0")
# How Fluent Bit's group markers begin: their seconds are -1 and -2.
_GROUP_MARKER = (b"\xd7\0\xff\xff\xff\xff", b"\xd7\0\xff\xff\xff\xfe")


def _open(entry: memoryview) -> tuple[bytes, bytes, bytes]:
    """Its header, the time in that, and its record. Raises ValueError or RecursionError."""
    header, record = map(bytes, _pair(entry))
    if header[0] != 0x92:
        return header, header, record
    stamp, metadata = map(bytes, _pair(header))
    # Without empty metadata, fluentd 1.16 can be the next hop too.
    return stamp if metadata in _EMPTY_MAPS else header, stamp, record


class Relay:
    def __init__(self, enricher: Enricher, client: ForwardClient, tag_prefix: str) -> None:
        self._enricher, self._client, self._prefix = enricher, client, f"{tag_prefix}."

    async def handle(self, message: Message) -> asyncio.Future[None] | None:
        """Returns once the next hop has acknowledged it all."""
        if not message.is_logs:
            metrics.dropped("not-logs", "Fluent sends metrics or traces, which are not passed on")
            return None
        if message.tag.startswith(self._prefix):
            problem = f"Fluent sends {self._prefix}* back to the filter, which would loop for ever"
            metrics.dropped("filter-loop", f"{problem}: narrow that output's Match")
            return None
        tag, given_id = self._prefix + message.tag, message.chunk or secrets.token_bytes(16)
        sent = 0
        for entries in self._enriched(message):
            # An id always names the same entries, so a next hop that drops repeats loses none.
            chunk = chunk_id(tag, given_id, sent, len(entries))
            packed = packed_forward(tag, b"".join(entries), len(entries), chunk)
            sent += len(entries)
            self._enricher.report()
            if not await self._send(chunk, packed, can_ask_again=bool(message.ack)):
                failed = asyncio.get_running_loop().create_future()
                failed.cancel()  # which closes the connection, so that Fluent tries again
                return failed
        return None

    async def _send(self, chunk: str, packed: bytes, can_ask_again: bool) -> bool:
        backoff = Backoff(longest=5)
        while True:
            try:
                await self._client.send([(chunk, packed)])
            except SendError as error:
                metrics.failing(PART, f"cannot send to {self._client.address}: {error}")
                if can_ask_again:
                    return False
                await asyncio.sleep(backoff.next())
            else:
                metrics.working(PART)
                return True

    def _enriched(self, message: Message) -> Iterator[list[bytes]]:
        entries: list[bytes] = []
        size, facts, is_placed = 0, None, False
        for entry in (each for run, _ in entry_slices(message) for each in each_entry(run)):
            try:
                header, stamp, record = _open(entry)
            except (ValueError, RecursionError):
                stamp = b""
            if stamp and not stamp.startswith(_GROUP_MARKER):
                if not is_placed:
                    facts, is_placed = self._enricher.about_tag(message.tag, stamp), True
                entries.append(b"\x92" + header + self._enricher.packed_map(record, facts, stamp))
            else:
                entries.append(bytes(entry))
            size += len(entries[-1])
            if size >= MESSAGE_BYTES:
                yield entries
                entries, size = [], 0
        if entries:
            yield entries
