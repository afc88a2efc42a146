"""The one queue into the archive. It takes all waiting batches at once, so that they share syncs.

A commit never fails, it only takes longer: on a bad disk the same batches are tried again, in
order, while their sources wait for room and so push back on their senders. If only one
folder fails, just its batches wait.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from afterpod.archive.layout import Stream
from afterpod.archive.write.batch import BATCH_OVERHEAD_BYTES, Batch, size_of
from afterpod.archive.write.blocked_folders import BlockedFolders, Submission
from afterpod.archive.write.writer import FolderError, Writer
from afterpod.records import Record
from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.tasks import Backoff, wait_for

# Log sources wait while this much is uncommitted.
QUEUE_BYTES = 12 << 20
# The watch has a separate allowance, so that a flood of lines cannot hold up an ending.
ESSENTIAL_QUEUE_BYTES = 4 << 20
# While this much is held for blocked folders, further chunks for them are refused.
HELD_CHUNK_BYTES = 8 << 20
# The watch cannot be refused, so at this much everything waits.
HELD_BYTES = 64 << 20
BLOCKED_RETRY_SECONDS = 2
# After this long without a commit, the last intent is applied.
IDLE_SECONDS = 0.25
# A commit costs as much as a thousand lines, so a busy loop holds it back for this long at most.
GATHER_SECONDS = 0.02
TURNS_FROM_SOCKET_TO_BATCH = 3


class Committer:
    """Without `waits_for_disk`, `run` raises AfterpodError at the first disk error."""

    def __init__(self, writer: Writer, waits_for_disk: bool = True) -> None:
        self.writer, self._waits_for_disk = writer, waits_for_disk
        self._loop = asyncio.get_running_loop()
        # Called after each commit with the streams that grew.
        self.listeners: list[Callable[[list[Stream]], None]] = []
        self.written_bytes = 0
        self._queue: list[Submission] = []
        self._blocked = BlockedFolders()
        self._reported: set[str] = set()  # the blocked folders, also while they are tried again
        self._retry_at = 0.0
        self._last_done: asyncio.Future[None] | None = None
        self._in_flight: dict[bytes, asyncio.Future[None]] = {}
        self._queued = {False: 0, True: 0}  # bytes, by whether they are essential
        self._queue_bytes = min(QUEUE_BYTES, writer.retention.file_bytes // 2)  # for small budgets
        self._takes_logs = True
        self._has_work = asyncio.Event()
        self._delayed_start: asyncio.TimerHandle | None = None
        self._progress = asyncio.Event()

    def has_room(self, essential: bool = False) -> bool:
        if self._blocked.held_bytes >= HELD_BYTES:
            return False
        if essential:
            return self._queued[True] < ESSENTIAL_QUEUE_BYTES
        return self._takes_logs and self._queued[False] < self._queue_bytes

    def is_blocked(self, folder: str) -> bool:
        """Whether the folder cannot be written. A log reader leaves its logs unread meanwhile."""
        return folder in self._reported

    def refuses(self, batch: Batch) -> bool:
        """Whether the batch would be held for a blocked folder, and there is no room for that."""
        return self._blocked.held_bytes >= HELD_CHUNK_BYTES and batch.is_for_any(self._reported)

    async def room(self, essential: bool = False, folder: str = "") -> None:
        """Wait until the queue has room. Sources await this before they make a batch."""
        while not self.has_room(essential) or self.is_blocked(folder):
            self._progress.clear()
            await self._progress.wait()

    def take_logs(self, takes: bool) -> None:
        self._takes_logs = takes
        self._progress.set()

    def submit(
        self, batch: Batch, essential: bool = False, delay: float = 0
    ) -> asyncio.Future[None]:
        """Queue a batch, to be committed in order. Shield the future to await it.

        With a `delay`, it waits up to that many seconds to share the commit of another batch.
        """
        done: asyncio.Future[None] = self._loop.create_future()
        self._queue.append(Submission(batch, done))
        self._queued[essential] += batch.cost
        if batch.chunk:
            self._in_flight[batch.chunk] = done
        if not (delay and self.has_room(essential)):
            self._has_work.set()
        elif not self._delayed_start or self._loop.time() + delay < self._delayed_start.when():
            self._cancel_delayed_start()
            self._delayed_start = self._loop.call_later(delay, self._has_work.set)
        self._last_done = done
        return done

    def _cancel_delayed_start(self) -> None:
        if self._delayed_start:
            self._delayed_start.cancel()
            self._delayed_start = None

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
        done: asyncio.Future[None] = self._loop.create_future()
        done.set_result(None)
        return done

    async def drained(self) -> None:
        if self._delayed_start:
            self._has_work.set()
        if self._last_done:
            await asyncio.shield(self._last_done)
        while self._reported:
            self._progress.clear()
            await self._progress.wait()

    async def run(self) -> None:
        # A thread of its own, which nothing else can keep busy.
        with ThreadPoolExecutor(1, "commit") as thread:
            while True:
                if self._reported:
                    await wait_for(self._has_work, BLOCKED_RETRY_SECONDS)
                else:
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
        submissions, self._queue, sizes = self._queue, [], self._queued.copy()
        self._has_work.clear()
        self._cancel_delayed_start()
        if self._reported and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + BLOCKED_RETRY_SECONDS
            submissions = self._blocked.release() + submissions
        backoff = Backoff(longest=2)
        streams: list[Stream] = []
        while True:
            ready, waiting = self._blocked.divide(submissions)
            if not (batches := [each.batch for each in ready]):
                break
            try:
                streams = await asyncio.wrap_future(thread.submit(self.writer.commit, batches))
                metrics.working("archive")
                metrics.COMMITS.inc()
                break
            except OSError as error:
                if not self._waits_for_disk:
                    raise AfterpodError(describe_failure(error)) from None
                if isinstance(error, FolderError):
                    self._block(error)
                    continue
                report_failure(error)
                await asyncio.sleep(backoff.next())
        self._blocked.hold(waiting)
        for folder in self._reported - self._blocked.folders:
            self._reported.remove(folder)
            metrics.working(_part_of(folder))
        for essential, size in sizes.items():
            self._queued[essential] -= size
        self._finish(ready)
        self._progress.set()
        for listener in self.listeners:
            listener(streams)

    def _block(self, error: FolderError) -> None:
        self._blocked.folders.add(error.folder)
        self._reported.add(error.folder)
        problem = f"nothing for namespace {error.folder} is acknowledged until that is fixed"
        metrics.failing(_part_of(error.folder), f"{describe_failure(error)}; {problem}")

    def _finish(self, committed: list[Submission]) -> None:
        for batch, done in committed:
            if batch.chunk:
                self.writer.seen_chunks.add(batch.chunk)
                self._in_flight.pop(batch.chunk, None)
            if done:
                done.set_result(None)
        written = size_of([each.batch for each in committed])
        self.written_bytes += written + len(committed) * BATCH_OVERHEAD_BYTES
        metrics.WRITTEN.inc(written)


def _part_of(folder: str) -> str:
    return f"namespace {folder}"


def describe_failure(error: OSError) -> str:
    return f"cannot write {error.filename or 'the archive'}: {error.strerror}"


def report_failure(error: OSError) -> None:
    """Log a disk error that will be retried, and show it in the health checks."""
    problem = f"{describe_failure(error)}; nothing is acknowledged until that is fixed"
    metrics.failing("archive", problem)
