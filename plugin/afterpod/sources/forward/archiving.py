"""Turns a Forward message into a batch for the archive."""

import asyncio
import time
from collections.abc import Iterator

from afterpod import metrics
from afterpod.archive.batch import Batch
from afterpod.archive.chunks import chunk_key
from afterpod.forward import fast, tolerant
from afterpod.forward.framing import Message, entry_slices
from afterpod.loglines import Columns, Line, Origin, encode
from afterpod.sources.intake import Intake


def _decode(message: Message) -> Iterator[tuple[Origin, Columns | list[Line]]]:
    for entries, count in entry_slices(message):
        if decoded := fast.decode(message.tag, entries, count):
            yield decoded
        else:
            yield from tolerant.decode(message.tag, entries, time.time_ns())


class Archiver:
    def __init__(self, intake: Intake) -> None:
        self._committer, self._tracker, self._redact = (
            intake.committer,
            intake.tracker,
            intake.redact,
        )

    async def handle(self, message: Message) -> asyncio.Future[None] | None:
        if not message.is_logs:
            metrics.dropped("not-logs", "Fluent sends metrics or traces, which are not archived")
            return None
        batch = Batch(chunk=chunk_key(message.tag, message.chunk) if message.chunk else None)
        if repeated := self._as_repeat(batch):
            return repeated
        await self._committer.room()
        for origin, lines in _decode(message):
            if batch.pieces:
                await asyncio.sleep(0)  # a huge chunk must not hold up the other senders
            await self._tracker.wait_for_pod(origin)
            batch.add_lines(encode(self._tracker.identify(origin), lines, self._redact))
        # Again, since a retry on another connection may have overtaken it while it waited.
        return self._as_repeat(batch) or self._committer.submit(batch)

    def _as_repeat(self, batch: Batch) -> asyncio.Future[None] | None:
        earlier = self._committer.earlier_commit(batch.chunk) if batch.chunk else None
        if earlier:
            metrics.REPEATS.inc()
        return earlier
