"""Turns a Forward message into batches for the archive."""

import asyncio
import time
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import cast

from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import BLOCKED_RETRY_SECONDS
from afterpod.archive.write.seen_chunks import chunk_key
from afterpod.forward import blocks, fast_decoder, merged_decoder, tolerant_decoder
from afterpod.forward.framing import BLOCKS_OFFER, Message, entry_slices
from afterpod.forward.record_encoder import entry_groups, kind_and_folder, packed_entries
from afterpod.loglines import Columns, Line, Origin, encode
from afterpod.records import KINDS
from afterpod.runtime import metrics
from afterpod.sources.audit import audit_records, is_audit_tag
from afterpod.sources.forward.relayed_records import RelayedRecords
from afterpod.sources.ledger import Intake

Decoded = Iterator[tuple[Origin, Columns | list[Line]]]


# A refused chunk's connection is closed this late, so that its other chunks are acknowledged first.
REFUSAL_SECONDS = 30


def decode_lines(tag: str, entries: memoryview, count: int) -> Decoded:
    """Yield each origin's lines, by the fastest decoder that takes these entries."""
    decoded = fast_decoder.decode(tag, entries, count) or merged_decoder.decode(tag, entries, count)
    yield from [decoded] if decoded else tolerant_decoder.decode(tag, entries, time.time_ns())


def _keyed_slices(message: Message, whole: Batch) -> Iterator[tuple[Batch, memoryview, int]]:
    """Yield each slice after its batch. A chunk that is sent again has the same slices and keys."""
    start = 0
    for current, following in pairwise(chain(entry_slices(message), [None])):
        assert current
        entries, count = current
        if not (start or following):
            yield whole, entries, count
            return
        place = b"/%d+%d" % (start, len(entries))
        start += len(entries)
        key = chunk_key(message.tag, message.chunk + place) if message.chunk else None
        yield Batch(chunk=key), entries, count


def _refusal() -> asyncio.Future[None]:
    """Return a commit that fails, so that the chunk is not acknowledged."""
    metrics.dropped("folder-blocked", "refused a chunk for a blocked folder: its sender will retry")
    loop = asyncio.get_running_loop()
    refusal: asyncio.Future[None] = loop.create_future()
    loop.call_later(REFUSAL_SECONDS, refusal.cancel)
    return refusal


def _after_all(commits: list[asyncio.Future[None]]) -> asyncio.Future[None] | None:
    if len(commits) < 2:
        return commits[0] if commits else None
    return cast(asyncio.Future[None], asyncio.gather(*commits))


class ForwardHandler:
    def __init__(self, intake: Intake) -> None:
        self._committer, self._tracker = intake.committer, intake.tracker
        self._redact = intake.redact
        self._relayed = RelayedRecords(intake)

    async def handle(self, message: Message) -> asyncio.Future[None] | None:
        if not message.is_logs:
            metrics.dropped("not-logs", "Fluent sends metrics or traces, which are not archived")
            return None
        if message.chunk and message.chunk.endswith(BLOCKS_OFFER):
            message.ack = blocks.accepting_ack(message.chunk)
        whole = Batch(chunk=chunk_key(message.tag, message.chunk) if message.chunk else None)
        if repeated := self._earlier_commit(whole):
            return repeated
        if message.block is not None:
            return await self._handle_block(message, blocks.block_of(message), whole)
        # The tag alone decides what a record is, since a container can print any keys.
        named = kind_and_folder(message.tag)
        relayed = named if named and named[0] in KINDS else None
        if not relayed:
            await self._committer.room()
        # Each slice is committed by itself, so that a large chunk is never in memory as records.
        commits: list[asyncio.Future[None]] = []
        for batch, entries, count in _keyed_slices(message, whole):
            if commits:
                await asyncio.sleep(0)  # a huge chunk must not hold up the other senders
            batch.folder = relayed[1] if relayed else None
            if batch is not whole and (repeated := self._earlier_commit(batch)):
                commits.append(repeated)
                continue
            if await self._is_refused(batch, message):
                return _refusal()
            if relayed:
                await self._add_relayed(batch, message.tag, *relayed, entries, count)
                if not batch.encoded:
                    batch.chunk = None  # their origins already identify duplicates
            elif is_audit_tag(message.tag):
                await self._committer.room()
                batch.add_records(audit_records(entries, self._tracker))
            else:
                await self._add_lines(batch, decode_lines(message.tag, entries, count))
            if await self._is_refused(batch, message):
                return _refusal()
            # Check again, since a retry on another connection may have been queued meanwhile.
            commits.append(self._earlier_commit(batch) or self._committer.submit(batch))
        return _after_all(commits)

    async def _handle_block(
        self, message: Message, block: blocks.RelayedBlock, batch: Batch
    ) -> asyncio.Future[None]:
        """Queue a block's lines. `batch` is queued after them, so its commit covers them."""
        batch.folder = block.folder
        if await self._is_refused(batch, message):
            return _refusal()
        for part, plain in blocks.parts(block):
            done = await self._relayed.submit_plain(part, plain) if plain else None
            if not done:
                await self._add_as_entries(batch, part)
            elif len(part.data) == len(block.data):
                return done
        if not batch.encoded:
            batch.chunk = None  # the lines' places in their file already identify duplicates
        return self._earlier_commit(batch) or self._committer.submit(batch)

    async def _add_as_entries(self, batch: Batch, part: blocks.RelayedBlock) -> None:
        """Treat lines of a block as the entries that they would otherwise have been sent as."""
        groups, unreadable = entry_groups(part.data, part.folder, part.source, part.offset, ["log"])
        if unreadable:
            problem = f"lines that another afterpod sent for {part.folder} are not records"
            metrics.dropped("unreadable-record", problem, unreadable)
        for group in groups:
            entries, count = packed_entries(group), len(group.records)
            await self._add_relayed(batch, group.tag, "log", part.folder, entries, count)

    async def _is_refused(self, batch: Batch, message: Message) -> bool:
        """Whether a blocked folder rules it out. A sender that would not retry waits instead."""
        while self._committer.refuses(batch):
            if message.ack:
                return True
            await asyncio.sleep(BLOCKED_RETRY_SECONDS)
        return False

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

    async def _add_relayed(
        self, batch: Batch, tag: str, kind: str, folder: str, entries: memoryview, count: int
    ) -> None:
        """Queue an afterpod's records. `batch` is queued after them, so its commit covers them."""
        if invalid := await self._relayed.submit(kind, folder, entries, count):
            problem = f"entries under {tag} are not afterpod's records"
            metrics.warn("not-a-record", f"{problem}: they are kept as plain lines")
            decoded = tolerant_decoder.decode(tag, memoryview(invalid), time.time_ns())
            await self._add_lines(batch, decoded)

    def _earlier_commit(self, batch: Batch) -> asyncio.Future[None] | None:
        earlier = self._committer.earlier_commit(batch.chunk) if batch.chunk else None
        if earlier:
            metrics.REPEATS.inc()
        return earlier
