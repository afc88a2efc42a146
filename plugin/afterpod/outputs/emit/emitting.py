"""Follows the archive and sends it on. The cursor moves only once the receiver has a portion."""

import asyncio

from prometheus_client import Counter

from afterpod.archive.layout import Family, Stream
from afterpod.archive.output_cursor import OutputReader, Portion
from afterpod.archive.write.committer import Committer
from afterpod.forward.record_encoder import EntryGroup, runs_of
from afterpod.outputs.emit.options import EmitSettings
from afterpod.outputs.emit.senders import Sender, sender_for
from afterpod.runtime import metrics
from afterpod.runtime.tasks import Backoff
from afterpod.transport.forward_client import SendError
from afterpod.transport.security import SecuritySettings

NAME = "emit"
EMITTED = Counter("afterpod_emitted_records", "Records sent on with --emit-to")
# These say how much of a log there is, so a reader must find the lines already there.
AFTER_THEIR_LINES = (b'"kind":"seal"', b'"kind":"gap"')


async def emit(settings: EmitSettings, security: SecuritySettings, committer: Committer) -> None:
    """Until cancelled."""
    kinds = settings.emit_kinds
    families: set[Family] = {"logs" if kind == "log" else "events" for kind in kinds}
    follower = OutputReader(committer, NAME, sorted(families))
    sender = sender_for(settings, security)

    async def pass_on(portion: Portion) -> None:
        source = f"{committer.writer.id}:{portion.file_id}"
        folder = portion.stream.folder
        runs, unreadable = runs_of(portion.data, folder, source, portion.offset, kinds)
        if unreadable:
            message = f"lines in the files of {folder} are not records, and were not sent"
            metrics.dropped("unreadable-record", message, unreadable)
        if runs:
            await _until_sent(sender, runs, settings)
        await committer.room(essential=True)
        follower.advance(portion)

    try:
        while True:
            portion = await follower.next()
            is_events = portion.stream.family == "events"
            if is_events and "log" in kinds and any(k in portion.data for k in AFTER_THEIR_LINES):
                async for lines in follower.backlog(Stream(portion.stream.folder, "logs")):
                    await pass_on(lines)
            await pass_on(portion)
    finally:
        sender.close()


async def _until_sent(sender: Sender, runs: list[EntryGroup], settings: EmitSettings) -> None:
    backoff = Backoff(longest=5)
    count = sum(len(run.records) for run in runs)
    while True:
        try:
            await sender.send(runs)
            break
        except SendError as error:
            problem = f"cannot send to {settings.emit_to}: {error}; records wait in the archive"
            metrics.failing(NAME, problem)
            await asyncio.sleep(backoff.next())
    metrics.working(NAME)
    EMITTED.inc(count)
