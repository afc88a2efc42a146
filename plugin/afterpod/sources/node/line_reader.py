"""Turns a run's files into lines, a block at a time, and updates its `FileProgress`."""

import re
import time

from afterpod.loglines import Columns, Line
from afterpod.runtime import times
from afterpod.sources.cri import CriParser
from afterpod.sources.node.container_run import FileProgress
from afterpod.sources.node.log_files import LogFile

# Read per container and turn. Small enough for the CPU cache, and for fairness.
BLOCK_BYTES = 128 << 10
# The parts of a long line arrive together. A line that takes longer may never end.
PARTIAL_LINE_SECONDS = 2

_HEADER = re.compile(rb"(\S{1,64} (?:stdout|stderr)) [FP]\S{0,64} ")

Lines = Columns | list[Line]


class LineReader:
    def __init__(self, progress: FileProgress) -> None:
        self._progress = progress
        self._parser = CriParser(progress.last_time or times.now(), progress.partial_lines)
        self._rest = b""  # read, but with no newline yet
        self._waiting: dict[tuple[bytes, bytes], float] = {}  # since when, by stream and start
        self.is_at_end = False

    @property
    def position(self) -> int:
        return self._progress.offset + len(self._rest)

    @property
    def is_within_line(self) -> bool:
        return bool(self._rest or self._progress.header)

    def read(self, file: LogFile) -> Lines:
        block = file.read(self.position, BLOCK_BYTES)
        self.is_at_end = not block or (len(block) < BLOCK_BYTES and not file.compressed)
        data = self._rest + block
        end = data.rfind(b"\n") + 1
        self._rest = data[end:]
        if end:
            self._progress.offset += end
            header, self._progress.header = self._progress.header, b""
            return self._feed(header + data[:end])
        return self._take_rest() if len(data) >= BLOCK_BYTES else []

    def finish_file(self) -> Lines:
        """Reset the offset for the next file, and return a last line that has no newline."""
        lines = self._take_rest() if self._rest else []
        self._progress.offset, self._progress.header = 0, b""
        return lines

    def overdue_partial_lines(self) -> list[Line]:
        """Remove and return the partial lines that have waited too long for their end."""
        now, lines = time.monotonic(), []
        self._waiting = {
            (stream, start): self._waiting.get((stream, start), now)
            for stream, (start, _) in self._progress.partial_lines.items()
        }
        for (stream, start), since in self._waiting.items():
            # With a backlog the rest may be in the next block, so go by the log's own times.
            if now - since >= PARTIAL_LINE_SECONDS and (
                self.is_at_end
                or times.seconds_between(start.decode(), self._parser.last_time)
                >= PARTIAL_LINE_SECONDS
            ):
                lines += self._parser.take_partial(stream)
                self._progress.partial_lines = self._parser.partial_lines
        return lines

    def flush(self) -> list[Line]:
        self._progress.partial_lines = {}
        return self._parser.flush()

    def _take_rest(self) -> Lines:
        """Parse the buffered bytes as a partial line, and keep its header for the remainder."""
        data = self._progress.header + self._rest
        self._progress.offset += len(self._rest)
        self._rest = b""
        if header := _HEADER.match(data):
            self._progress.header = header[0]
            data = header[1] + b" P " + data[header.end() :]
        return self._feed(data + b"\n")

    def _feed(self, data: bytes) -> Lines:
        lines = self._parser.feed(data)
        self._progress.partial_lines = self._parser.partial_lines
        self._progress.last_time = self._parser.last_time
        return lines
