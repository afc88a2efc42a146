"""The filter between stdin and stdout, for fluentd's `exec_filter`."""

import asyncio
import os
import select
from collections.abc import Awaitable
from functools import partial

import msgpack

from afterpod.filter.enricher import Enricher
from afterpod.runtime import metrics
from afterpod.runtime.process import write_stdout
from afterpod.runtime.settings import size_text
from afterpod.runtime.tasks import in_daemon_thread

# A pipe's worth, which takes a few milliseconds.
READ_BYTES = 64 << 10
# A longer record is passed on as it comes, so that memory stays bounded.
MAX_RECORD_BYTES = 32 << 20
# fluentd closes our stdin and signals at once. What is in the pipe still goes through.
# https://github.com/fluent/fluentd/blob/v1.16.11/lib/fluent/plugin_helper/child_process.rb#L146
DRAIN_SECONDS = 1


class JsonLines:
    """Enriches JSON lines. `feed` returns the output that is ready; b"" marks the end of input."""

    def __init__(self, enricher: Enricher) -> None:
        self._enricher = enricher
        self._unfinished = bytearray()
        self._is_too_long = False

    def feed(self, data: bytes) -> bytes:
        passed = b""
        if self._is_too_long:
            rest, newline, data = data.partition(b"\n")
            passed, self._is_too_long = rest + newline, not newline
        whole, newline, rest = data.rpartition(b"\n")
        if newline or not data:
            lines = (bytes(self._unfinished) + whole).split(b"\n")
            self._unfinished.clear()
            enriched = (line and self._enricher.json_line(line) for line in lines)
            passed += b"\n".join(enriched) + newline
        self._unfinished += rest
        if len(self._unfinished) > MAX_RECORD_BYTES:
            limit = size_text(MAX_RECORD_BYTES)
            metrics.warn("record-too-long", f"a record over {limit} passes unchanged")
            passed += self._unfinished
            self._unfinished, self._is_too_long = bytearray(), True
        return passed


class PackedMaps:
    """Like `JsonLines`. msgpack has no separator, so after invalid bytes nothing is enriched."""

    def __init__(self, enricher: Enricher) -> None:
        self._enricher = enricher
        self._scanner = msgpack.Unpacker(max_buffer_size=MAX_RECORD_BYTES)
        self._unfinished = bytearray()
        self._passed = 0  # the scanner's count of the bytes before `_unfinished`
        self._is_out_of_sync = False

    def feed(self, data: bytes) -> bytes:
        self._unfinished += data
        parts = []
        try:
            if not self._is_out_of_sync:
                self._scanner.feed(data)
            while not self._is_out_of_sync:
                self._scanner.skip()
                length = self._scanner.tell() - self._passed
                parts.append(self._enricher.packed_map(bytes(self._unfinished[:length])))
                del self._unfinished[:length]
                self._passed += length
        except msgpack.OutOfData:
            self._is_out_of_sync = len(self._unfinished) > MAX_RECORD_BYTES
        except (ValueError, msgpack.BufferFull):
            self._is_out_of_sync = True
        if self._is_out_of_sync:
            problem = f"stdin is not msgpack, or has a record over {size_text(MAX_RECORD_BYTES)}"
            metrics.failing("filter", f"{problem}: the rest passes unchanged")
        if self._is_out_of_sync or not data:
            parts.append(bytes(self._unfinished))
            self._unfinished.clear()
        return b"".join(parts)


def _print_and_read(output: bytes) -> bytes:
    write_stdout(output)
    while True:
        try:
            return os.read(0, READ_BYTES)
        except BlockingIOError:
            select.select([0], [], [])


async def filter_stdin(enricher: Enricher, format: str, start: Awaitable[None]) -> None:
    """Filter stdin to stdout, from when `start` completes until stdin ends."""
    starting = asyncio.ensure_future(start)
    records = JsonLines(enricher) if format == "json" else PackedMaps(enricher)

    async def pump() -> None:
        await asyncio.wait([starting])
        output = b""
        while data := await in_daemon_thread(partial(_print_and_read, output)):
            output = records.feed(data)
            enricher.report()
        await in_daemon_thread(partial(write_stdout, records.feed(b"")))

    pumping = asyncio.create_task(pump())
    try:
        await asyncio.shield(pumping)
    except asyncio.CancelledError:
        starting.cancel()
        await asyncio.wait([pumping], timeout=DRAIN_SECONDS)
        raise
