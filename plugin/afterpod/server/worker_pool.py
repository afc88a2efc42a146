"""Shares the worker processes between users, so that no one's queries can hold up the others'.

A query starts in one of a few slots, which keeps memory low when many arrive at once. If it is
still running after a second, it continues without its slot.
"""

import asyncio
import contextlib
import multiprocessing
import pickle
import signal
import socket
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from afterpod.remote.api_format import LimitError, UnavailableError
from afterpod.server import workers
from afterpod.server.serve_settings import LimitSettings
from afterpod.server.workers import Task

SLOTS = 3
SLOTS_PER_USER = 2
SLOT_SECONDS = 1.0
QUERIES_PER_USER = 4  # running; more of them wait
WAITING_PER_USER = 64
WAITING_SECONDS = 30
STREAMS_PER_USER = 8  # `logs -f` and `wait`
STREAM_SHARE = 0.75  # of --max-queries


class _Worker(NamedTuple):
    process: BaseProcess
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def stop(self) -> None:
        self.writer.close()
        if self.process.is_alive():
            self.process.kill()


@dataclass
class _Share:
    """One user's part of the pool."""

    requests: int = 0
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(SLOTS_PER_USER))
    running: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(QUERIES_PER_USER))


class WorkerPool:
    def __init__(self, limits: LimitSettings) -> None:
        self._limits = limits
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["afterpod.server.preload"])
        self._idle: list[_Worker] = []
        self._slots = asyncio.Semaphore(SLOTS)
        self._running = asyncio.Semaphore(limits.max_queries)
        self._shares: dict[str, _Share] = {}
        self._streams: Counter[str] = Counter()

    async def start(self) -> None:
        self._idle += [await self._new_worker() for _ in range(SLOTS)]

    def stop(self) -> None:
        while self._idle:
            self._idle.pop().stop()

    async def _new_worker(self) -> _Worker:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        limits = self._limits.max_query_cpu, self._limits.max_query_memory
        process = self._processes.Process(target=workers.work, args=(theirs, *limits), daemon=True)
        with theirs:
            process.start()
        return _Worker(process, reader, writer)

    async def _take_worker(self) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).process.is_alive():
                return worker
            worker.stop()
        return await self._new_worker()

    @contextlib.asynccontextmanager
    async def _admitted(self, user: str, is_stream: bool) -> AsyncIterator[contextlib.ExitStack]:
        """Wait for the user's turn. Closing what this yields gives up the slot."""
        share = self._shares.get(user) or _Share()
        if share.requests >= WAITING_PER_USER:
            raise LimitError(f"you have {WAITING_PER_USER} queries open, which is the limit")
        if is_stream:
            self._check_streams(user)
        self._shares[user] = share
        share.requests += 1
        self._streams += Counter({user: is_stream})
        try:
            with contextlib.ExitStack() as running, contextlib.ExitStack() as slot:
                needed = [] if is_stream else [(share.running, running)]
                needed += [(share.slots, slot), (self._running, running), (self._slots, slot)]
                try:
                    async with asyncio.timeout(WAITING_SECONDS):
                        for semaphore, holder in needed:
                            await semaphore.acquire()
                            holder.callback(semaphore.release)
                except TimeoutError:
                    raise LimitError(
                        f"the query did not get its turn in {WAITING_SECONDS} s: the server runs "
                        f"{QUERIES_PER_USER} at once for each user, and "
                        f"{self._limits.max_queries} in all"
                    ) from None
                yield slot
        finally:
            self._streams -= Counter({user: is_stream})
            share.requests -= 1
            if not share.requests:
                del self._shares[user]

    def _check_streams(self, user: str) -> None:
        if self._streams[user] >= STREAMS_PER_USER:
            raise LimitError(
                f"you have {STREAMS_PER_USER} of `logs -f` and `wait` open, which is the limit"
            )
        if self._streams.total() >= (limit := int(self._limits.max_queries * STREAM_SHARE)):
            raise LimitError(
                f"the server has {limit} of `logs -f` and `wait` open, which is its limit: "
                "try again later, or ask an admin to raise --max-queries"
            )

    async def run(
        self, user: str, task: Task, is_stream: bool
    ) -> AsyncGenerator[tuple[bytes, bytes], None]:
        """Yield the kind and body of each of the worker's messages. Closing this ends the query."""
        async with self._admitted(user, is_stream) as slot:
            worker = await self._take_worker()
            is_reusable = False
            timer = asyncio.get_running_loop().call_later(SLOT_SECONDS, slot.close)
            try:
                worker.writer.write(pickle.dumps(task))
                while (message := await self._next_message(worker))[0] != workers.END:
                    if is_stream:  # from here on it mostly sleeps
                        slot.close()
                    yield message
                is_reusable = message[1] == workers.REUSABLE
            finally:
                timer.cancel()
                if is_reusable and len(self._idle) < SLOTS:
                    self._idle.append(worker)
                else:
                    worker.stop()

    async def _next_message(self, worker: _Worker) -> tuple[bytes, bytes]:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            header = await worker.reader.readexactly(workers.HEADER.size)
            kind, length = workers.HEADER.unpack(header)
            return kind, await worker.reader.readexactly(length)
        for _ in range(100):  # its exit code arrives a moment after its socket closes
            if not worker.process.is_alive():
                break
            await asyncio.sleep(0.05)
        if worker.process.exitcode == -signal.SIGPROF:
            raise LimitError(
                f"the query passed the server's limit of {self._limits.max_query_cpu:g} s of CPU "
                "time: narrow it with -n or --since, or use a simpler --grep pattern"
            )
        raise UnavailableError(
            f"the query's process ended with code {worker.process.exitcode}, "
            "perhaps for lack of memory"
        )
