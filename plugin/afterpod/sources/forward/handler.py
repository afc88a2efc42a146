"""Turns a Forward message into a batch for the archive."""

import asyncio
import time
from collections.abc import Iterator

from afterpod.archive.write.batch import Batch
from afterpod.archive.write.seen_chunks import chunk_key
from afterpod.forward import fast_decoder, tolerant_decoder
from afterpod.forward.framing import Message, entry_slices
from afterpod.forward.record_encoder import kind_and_folder
from afterpod.loglines import Columns, Line, Origin, encode
from afterpod.records import KINDS
from afterpod.runtime import metrics
from afterpod.sources.audit import audit_records, is_audit_tag
from afterpod.sources.forward.relayed_records import RelayedRecords
from afterpod.sources.ledger import Intake

Decoded = Iterator[tuple[Origin, Columns | list[Line]]]


def _decode(message: Message) -> Decoded:
    for entries, count in entry_slices(message):
        array = message.array if entries is message.entries else None
        if decoded := fast_decoder.decode(message.tag, entries, count, array):
            yield decoded
        else:
            yield from tolerant_decoder.decode(message.tag, entries, time.time_ns())


class ForwardHandler:
    def __init__(self, intake: Intake) -> None:
        self._committer, self._tracker, self._redact = (
            intake.committer,
            intake.tracker,
            intake.redact,
        )
        self._relayed = RelayedRecords(intake)

    async def handle(self, message: Message) -> asyncio.Future[None] | None:
        if not message.is_logs:
            metrics.dropped("not-logs", "Fluent sends metrics or traces, which are not archived")
            return None
        batch = Batch(chunk=chunk_key(message.tag, message.chunk) if message.chunk else None)
        if repeated := self._earlier_commit(batch):
            return repeated
        # The tag alone decides what a record is, since a container can print any keys.
        if (named := kind_and_folder(message.tag)) and named[0] in KINDS:
            await self._add_relayed(batch, message, *named)
        elif is_audit_tag(message.tag):
            await self._committer.room()
            for entries, _ in entry_slices(message):
                batch.add_records(audit_records(entries, self._tracker))
        else:
            await self._add_lines(batch, _decode(message))
        # Check again, since a retry on another connection may have been queued meanwhile.
        return self._earlier_commit(batch) or self._committer.submit(batch)

    async def _add_lines(self, batch: Batch, decoded: Decoded) -> None:
        await self._committer.room()
        for origin, lines in decoded:
            if batch.encoded:
                await asyncio.sleep(0)  # a huge chunk must not hold up the other senders
            if not (known := self._tracker.recognize(origin)):
                printed = lines.times[0].decode() if isinstance(lines, Columns) else lines[0].time
                await self._tracker.wait_for_pod(origin, printed)
                known = self._tracker.identify(origin)
            batch.add_lines(encode(known, lines, self._redact))

    async def _add_relayed(self, batch: Batch, message: Message, kind: str, folder: str) -> None:
        """Queue an afterpod's records. `batch` is queued after them, so its commit covers them."""
        for entries, count in entry_slices(message):
            if invalid := await self._relayed.submit(kind, folder, entries, count):
                problem = f"entries under {message.tag} are not afterpod's records"
                metrics.warn("not-a-record", f"{problem}: they are kept as plain lines")
                decoded = tolerant_decoder.decode(message.tag, memoryview(invalid), time.time_ns())
                await self._add_lines(batch, decoded)
        if not batch.encoded:
            batch.chunk = None  # their origins already identify duplicates

    def _earlier_commit(self, batch: Batch) -> asyncio.Future[None] | None:
        earlier = self._committer.earlier_commit(batch.chunk) if batch.chunk else None
        if earlier:
            metrics.REPEATS.inc()
        return earlier
