"""The one queue into the archive. It takes all waiting batches at once, so that they share syncs.

A commit never fails, it only takes longer: on a bad disk the same batches are tried again, in
order, while their sources wait for room and so push back on their senders.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from afterpod.archive.layout import Stream
from afterpod.archive.write.batch import Batch
from afterpod.archive.write.writer import Writer
from afterpod.records import Record
from afterpod.runtime import metrics
from afterpod.runtime.tasks import Backoff, wait_for

# Log sources wait while this much is uncommitted.
QUEUE_BYTES = 12 << 20
# The watch has a separate allowance, so that a flood of lines cannot hold up an ending.
ESSENTIAL_QUEUE_BYTES = 4 << 20
# Each batch costs memory beyond its bytes.
BATCH_OVERHEAD_BYTES = 512
# After this long without a commit, the last intent is applied.
IDLE_SECONDS = 0.25
# A commit costs as much as a thousand lines, so a busy loop holds it back for this long at most.
GATHER_SECONDS = 0.02
TURNS_FROM_SOCKET_TO_BATCH = 3


class Committer:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        # Called after each commit with the streams that grew.
        self.listeners: list[Callable[[list[Stream]], None]] = []
        self.written_bytes = 0
        # Resolved with the first disk error, for a caller that would rather stop than wait.
        self.first_error: asyncio.Future[OSError] = asyncio.get_running_loop().create_future()
        self._queue: list[Batch] = []
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._last_done: asyncio.Future[None] | None = None
        self._in_flight: dict[bytes, asyncio.Future[None]] = {}
        self._queued = {False: 0, True: 0}  # bytes, by whether they are essential
        self._queue_bytes = min(QUEUE_BYTES, writer.retention.file_bytes // 2)  # for small budgets
        self._takes_logs = True
        self._has_work = asyncio.Event()
        self._progress = asyncio.Event()

    def has_room(self, essential: bool = False) -> bool:
        if essential:
            return self._queued[True] < ESSENTIAL_QUEUE_BYTES
        return self._takes_logs and self._queued[False] < self._queue_bytes

    async def room(self, essential: bool = False) -> None:
        """Wait until the queue has room. Sources await this before they make a batch."""
        while not self.has_room(essential):
            self._progress.clear()
            await self._progress.wait()

    def take_logs(self, takes: bool) -> None:
        self._takes_logs = takes
        self._progress.set()

    def submit(self, batch: Batch, essential: bool = False) -> asyncio.Future[None]:
        """Queue a batch, to be committed in order. The future is shared: shield it to await it."""
        self._queue.append(batch)
        self._queued[essential] += batch.size + BATCH_OVERHEAD_BYTES
        if batch.chunk:
            self._in_flight[batch.chunk] = self._done
        self._has_work.set()
        self._last_done = self._done
        return self._done

    def submit_records(
        self, records: Iterable[Record], positions: Mapping[str, bytes | None] | None = None
    ) -> asyncio.Future[None]:
        batch = Batch(positions=dict(positions or {}))
        batch.add_records(records)
        return self.submit(batch, essential=True)

    async def commit(self, batch: Batch, essential: bool = False) -> None:
        await asyncio.shield(self.submit(batch, essential))

    def earlier_commit(self, chunk: bytes) -> asyncio.Future[None] | None:
        """For a repeated chunk, the commit to await before acknowledging it. None for a new one."""
        if chunk in self._in_flight:
            return self._in_flight[chunk]
        if chunk not in self.writer.seen_chunks:
            return None
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        done.set_result(None)
        return done

    async def drained(self) -> None:
        if self._last_done:
            await asyncio.shield(self._last_done)

    async def run(self) -> None:
        # A thread of its own, which nothing else can keep busy.
        with ThreadPoolExecutor(1, "commit") as thread:
            while True:
                await self._has_work.wait()
                await self._gather()
                await self._commit_all(thread)
                if not self._queue and not await wait_for(self._has_work, IDLE_SECONDS):
                    await asyncio.wrap_future(thread.submit(self._apply_intent))

    async def _gather(self) -> None:
        """Let the senders that are ready join this commit. An idle loop takes microseconds."""
        deadline = time.monotonic() + GATHER_SECONDS
        waiting = 0
        while len(self._queue) > waiting and time.monotonic() < deadline:
            waiting = len(self._queue)
            for _ in range(TURNS_FROM_SOCKET_TO_BATCH):
                await asyncio.sleep(0)

    def _apply_intent(self) -> None:
        try:
            self.writer.apply_intent()
        except OSError as error:  # the next commit, or recovery, does it instead
            metrics.warn("archive", f"cannot write the state: {error}")

    async def _commit_all(self, thread: ThreadPoolExecutor) -> None:
        batches, done, sizes = self._queue, self._done, self._queued.copy()
        self._queue, self._done = [], asyncio.get_running_loop().create_future()
        self._has_work.clear()
        backoff = Backoff(longest=2)
        while True:
            try:
                streams = await asyncio.wrap_future(thread.submit(self.writer.commit, batches))
                break
            except OSError as error:
                report_failure(error)
                if not self.first_error.done():
                    self.first_error.set_result(error)
                await asyncio.sleep(backoff.next())
        metrics.working("archive")
        for batch in batches:
            if batch.chunk:
                self.writer.seen_chunks.add(batch.chunk)
                self._in_flight.pop(batch.chunk, None)
        for essential, size in sizes.items():
            self._queued[essential] -= size
        self.written_bytes += sum(sizes.values())
        metrics.WRITTEN.inc(sum(sizes.values()) - len(batches) * BATCH_OVERHEAD_BYTES)
        metrics.COMMITS.inc()
        done.set_result(None)
        self._progress.set()
        for listener in self.listeners:
            listener(streams)


def describe_failure(error: OSError) -> str:
    return f"cannot write {error.filename or 'the archive'}: {error.strerror}"


def report_failure(error: OSError) -> None:
    """Log a disk error that will be retried, and show it in the health checks."""
    problem = f"{describe_failure(error)}; nothing is acknowledged until that is fixed"
    metrics.failing("archive", problem)
