"""The filter between two Forward connections, for Fluent Bit. It stores nothing."""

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

# The maps can make a chunk several times larger, and Fluent Bit accepts 6 MB at most.
# https://github.com/fluent/fluent-bit/blob/v5.1.1/plugins/in_forward/fw_conn.h#L26
MESSAGE_BYTES = 1 << 20
PART = "filter"

_pair = msgspec.msgpack.Decoder(tuple[Raw, Raw]).decode
_EMPTY_MAPS = (b"\x80", b"\xde\0\0", b"\xdf\0\0\0\0")
# How Fluent Bit's group markers begin: their seconds are -1 and -2.
# https://github.com/fluent/fluent-bit/blob/v5.1.1/include/fluent-bit/flb_log_event.h#L48
_GROUP_MARKER = (b"\xd7\0\xff\xff\xff\xff", b"\xd7\0\xff\xff\xff\xfe")


def _split_entry(entry: memoryview) -> tuple[bytes, bytes, bytes]:
    """Split an entry into header, time and record. Raises ValueError or RecursionError."""
    header, record = map(bytes, _pair(entry))
    if header[0] != 0x92:
        return header, header, record
    stamp, metadata = map(bytes, _pair(header))
    # Without empty metadata, fluentd 1.16 can be the next hop too.
    return stamp if metadata in _EMPTY_MAPS else header, stamp, record


class ForwardProxy:
    def __init__(self, enricher: Enricher, client: ForwardClient, tag_prefix: str) -> None:
        self._enricher, self._client, self._prefix = enricher, client, f"{tag_prefix}."

    async def handle(self, message: Message) -> None:
        """Enrich and forward a message, and return once the next hop has acknowledged it."""
        if not message.is_logs:
            metrics.dropped("not-logs", "Fluent sends metrics or traces, which are not passed on")
            return
        if message.tag.startswith(self._prefix):
            problem = f"Fluent sends {self._prefix}* back to the filter, which would loop for ever"
            metrics.dropped("filter-loop", f"{problem}: narrow that output's Match")
            return
        tag, given_id = self._prefix + message.tag, message.chunk or secrets.token_bytes(16)
        sent = 0
        for entries in self._enriched(message):
            # An id always names the same entries, so a next hop that drops repeats loses none.
            chunk = chunk_id(tag, given_id, sent, len(entries))
            packed = packed_forward(tag, b"".join(entries), len(entries), chunk)
            sent += len(entries)
            self._enricher.report()
            await self._send(chunk, packed, sender_retries=bool(message.ack))

    async def _send(self, chunk: str, packed: bytes, sender_retries: bool) -> None:
        backoff = Backoff(longest=5)
        while True:
            try:
                await self._client.send([(chunk, packed)])
            except SendError as error:
                metrics.failing(PART, f"cannot send to {self._client.address}: {error}")
                if sender_retries:  # which it does once its connection is closed
                    raise ConnectionAbortedError from None
                await asyncio.sleep(backoff.next())
            else:
                metrics.working(PART)
                return

    def _enriched(self, message: Message) -> Iterator[list[bytes]]:
        entries: list[bytes] = []
        size, metadata, is_looked_up = 0, None, False
        for entry in (
            each for entry_slice, _ in entry_slices(message) for each in each_entry(entry_slice)
        ):
            try:
                header, stamp, record = _split_entry(entry)
            except (ValueError, RecursionError):
                stamp = b""
            if stamp and not stamp.startswith(_GROUP_MARKER):
                if not is_looked_up:
                    metadata = self._enricher.metadata_for_tag(message.tag, stamp)
                    is_looked_up = True
                entries.append(
                    b"\x92" + header + self._enricher.packed_map(record, metadata, stamp)
                )
            else:
                entries.append(bytes(entry))
            size += len(entries[-1])
            if size >= MESSAGE_BYTES:
                yield entries
                entries, size = [], 0
        if entries:
            yield entries
