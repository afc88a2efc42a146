"""One container run on a node: its files in order, how far they have been read, and their reader.

The structs are committed with the lines. The dataclasses add what exists only in memory.
"""

import io
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from afterpod.loglines import Columns, Line, Origin
from afterpod.runtime import times
from afterpod.sources.cri import CriParser, PartialLines, docker_as_cri
from afterpod.sources.node.log_files import LogFile

# Values of `FileHistory.follows`, other than the previous file's fingerprint:
NOTHING = "first"
PERHAPS_NOTHING = "perhapsfirst"  # Docker can rotate a log and leave no trace
UNKNOWN = "unknown"
OLDEST_OF = "oldestof"  # plus the number of rotated files that the run had when first seen

# Two processes that watch one file see the same close at most this far apart.
SAME_CLOSE_SECONDS = 1
# Read per container and turn. Small enough for the CPU cache, and for fairness.
BLOCK_BYTES = 128 << 10
# The parts of a long line arrive together. A line that takes longer may never end.
PARTIAL_LINE_SECONDS = 2
# containerd and Docker keep an unfinished line to themselves until it is this long.
RUNTIME_BUFFER_BYTES = 16 << 10

_HEADER = re.compile(rb"(\S{1,64} (?:stdout|stderr)) [FP]\S{0,64} ")

Lines = Columns | list[Line]

# Fields that have another name in the writer's state. The stored names must not change.
_STORED_AS = {
    "observed": "witnessed",
    "reopened_without_writing": "in_vain",
    "fingerprint": "mark",
    "is_started": "is_entered",
    "partial_lines": "pieces",
    "is_finalized": "is_settled",
    "finalized_uid": "settled_uid",
}


class CloseHistory(msgspec.Struct, omit_defaults=True, gc=False, rename=_STORED_AS):
    """When the runtime closed and reopened a file, as Unix times."""

    closed: float | None = None  # it has had no writer since this time, or earlier
    observed: bool = False  # the close itself was seen, so `closed` is exact
    size: int | None = None  # when it closed
    reopened: float | None = None  # when it was last reopened
    reopened_without_writing: bool = False
    is_watched: bool = False  # without a break since it closed, so no reopening was missed

    def note_closed(self, now: float, size: int, observed: bool) -> None:
        self.is_watched |= observed
        if self.closed is not None:
            if not observed:
                return
            self.reopened = now
        self.reopened_without_writing = self.reopened is not None and size == self.size
        self.closed, self.observed, self.size = now, observed, size

    def note_writer(self, now: float) -> None:
        if self.closed is not None:
            self.closed, self.observed, self.reopened = None, False, now

    def merged_with(self, later: "CloseHistory", had_ended: bool) -> "CloseHistory":
        """Combine an earlier process's observations with this one's. They may overlap.

        `had_ended` is whether that process saw the run end. If so, the break after it is harmless.
        """
        self.is_watched = later.is_watched or (self.is_watched and had_ended)
        if later.reopened is not None:
            return later
        if self.closed is None:
            later.reopened = self.reopened
            later.reopened_without_writing = self.reopened is not None and later.size == self.size
            return later
        if later.closed is None:
            self.note_writer(time.time())
        elif later.size != self.size or (
            later.observed and later.closed - self.closed > SAME_CLOSE_SECONDS
        ):
            later.reopened, later.reopened_without_writing = later.closed, later.size == self.size
            return later
        return self


class FileHistory(msgspec.Struct, omit_defaults=True, gc=False, rename=_STORED_AS):
    inode: int
    fingerprint: str
    follows: str
    compressed: bool = False
    closing: CloseHistory = msgspec.field(default_factory=CloseHistory)
    is_rotated: bool = False
    is_last: bool = False  # it was seen to be removed without having been rotated
    was_dropped: bool = False  # to stay within --max-held
    is_started: bool = False  # reading has begun, and `follows` has been checked
    is_read: bool = False
    read_size: int | None = None  # its size when it was read to the end


@dataclass(eq=False)
class Segment:
    """One of the files that a run's log was rotated into."""

    history: FileHistory
    file: LogFile | None = None
    link: Path | None = None
    is_listed: bool = False  # kubelet still has it, perhaps compressed
    is_live: bool = False  # kubelet has it under the name that the runtime writes to
    is_only_copy: bool = True  # only afterpod's link or descriptor keeps it on disk

    @property
    def is_released(self) -> bool:
        """Whether another process has removed its hard link."""
        return self.link is not None and not self.link.exists()

    @property
    def fingerprint(self) -> str:
        if not self.history.fingerprint and self.file:
            self.history.fingerprint = self.file.fingerprint()
        return self.history.fingerprint

    def is_same(self, other: FileHistory) -> bool:
        if self.history.compressed != other.compressed:
            return bool(other.fingerprint) and self.fingerprint == other.fingerprint
        if self.history.inode != other.inode:
            return False
        if self.file:  # an inode cannot be reused while it is held
            return True
        if self.fingerprint:
            return self.fingerprint == other.fingerprint
        # The file was empty. If it has since been read or removed, it is still empty.
        return not self.history.is_last and not (self.history.is_read and other.fingerprint)


class FileProgress(msgspec.Struct, omit_defaults=True, gc=False, rename=_STORED_AS):
    offset: int = 0  # in the first segment that is not read
    header: bytes = b""  # the CRI header of a line that is longer than a block
    partial_lines: PartialLines = {}
    last_time: str | None = None
    lines: int = 0
    checksum: int | None = 0
    uid: str | None = None  # the pod's uid in the API, once known
    finished: str | None = None  # saved, since the status keeps only the last two runs
    has_gap: bool = False
    is_skipped: bool = False
    is_finalized: bool = False  # it has its seal or its gap, and nothing more to read
    finalized_uid: str | None = None  # of the pod that this file name last belonged to
    late_lines: Literal["after-seal", "missed"] | None = None  # a gap is still to be written

    def __post_init__(self) -> None:
        if self.lines and not self.checksum:  # release 70b3225 began the run, and kept no sum
            self.checksum = None


class SavedRun(msgspec.Struct, array_like=True, gc=False):
    progress: FileProgress
    segments: list[FileHistory]


@dataclass(eq=False)
class ContainerRun:
    folder: str  # NAMESPACE_POD_UID/CONTAINER
    origin: Origin
    segments: list[Segment] = field(default_factory=list)
    progress: FileProgress = field(default_factory=FileProgress)
    # No rename has been missed since the last segment was last listed as live.
    is_followed: bool = False
    unlisted_at: float | None = None  # when none of its files was found in kubelet's folder
    docker_id: str | None = None  # if kubelet's file is a link to this container's log

    @property
    def restart(self) -> int:
        return self.origin.restart or 0

    @property
    def name(self) -> str:
        return f"{self.folder}/{self.restart}.log"

    @property
    def unread(self) -> list[Segment]:
        return [segment for segment in self.segments if not segment.history.is_read]

    def segment_of(self, file: LogFile) -> Segment | None:
        history = _history_of(file)
        return next((known for known in self.segments if known.is_same(history)), None)

    def add(self, file: LogFile, listed_after: list[LogFile], oldest_follows: str) -> Segment:
        """Insert a newly found file. Call it for a listing's files from oldest to newest."""
        segment, at = Segment(_history_of(file)), len(self.segments)
        if all(known.history.is_last and known.history.is_read for known in self.segments):
            segment.history.follows = oldest_follows
        elif newer := self._newer_than(file, listed_after):  # an earlier process has released it
            at = self.segments.index(newer)
        elif self.segments[-1].is_listed:  # kubelet removes the oldest first
            segment.history.follows = self.segments[-1].fingerprint or UNKNOWN
        self.segments.insert(at, segment)
        return segment

    def _newer_than(self, file: LogFile, listed_after: list[LogFile]) -> Segment | None:
        for later in listed_after:
            if known := self.segment_of(later):
                # Rotated names are in local time, which can go back.
                is_newer = (file.first_time() or "") < (later.first_time() or "9")
                return known if is_newer and not known.history.is_started else None
        return None

    def note_size(self, segment: Segment, size: int) -> None:
        """Reopen the run if a file has grown since it was read to its end."""
        history, progress = segment.history, self.progress
        if history.read_size is None:
            return
        if size > history.read_size:
            later = self.segments[self.segments.index(segment) + 1 :]
            if any(each.history.is_started for each in later):
                progress.late_lines = "missed"
            else:
                if progress.is_finalized and not progress.has_gap:
                    progress.late_lines = "after-seal"
                history.is_read, progress.offset = False, history.read_size
            progress.is_finalized = False
        history.read_size = size if history.is_read else None

    def start_over(self) -> None:
        """Reset the run for a recreated static pod, which reuses its folder and counts from 0."""
        self.segments = [s for s in self.segments if s.is_listed or not s.history.is_read]
        self.progress.is_finalized = False
        if not self.progress.is_skipped:
            self.progress = FileProgress(finalized_uid=self.progress.finalized_uid)

    def was_taken_by_another(self, forgotten: float) -> bool:
        """Whether a run with no saved state was already archived by another process.

        `forgotten` is when the files of the most recently pruned run disappeared.
        """
        if self.unlisted_at is None:
            return False
        return all(
            segment.is_released
            if segment.link
            else (segment.file.stat().st_ctime if segment.file else self.unlisted_at) <= forgotten
            for segment in self.segments
        )

    def encoded(self) -> bytes:
        history = [segment.history for segment in self.segments]
        return msgspec.msgpack.encode(SavedRun(self.progress, history))

    def resume(self, encoded: bytes) -> list[Segment]:
        """Restore an earlier process's state, and return the segments that are no longer needed."""
        saved = msgspec.msgpack.decode(encoded, type=SavedRun)
        found, spare = self.segments, []
        self.progress, self.segments = saved.progress, [Segment(f) for f in saved.segments]
        new: list[Segment] = []
        for segment in found:
            segment.history.fingerprint = segment.fingerprint
            known = next((s for s in self.segments if s.is_same(segment.history)), None)
            if known is None:
                new.append(segment)
                continue
            spare += new  # older than a segment in the saved state
            new = []
            if known.file:
                spare.append(segment)
                continue
            history, before = segment.history, known.history
            history.follows, history.is_read = before.follows, before.is_read
            history.is_last = history.is_last or (before.is_last and not segment.is_listed)
            history.is_started, history.read_size = before.is_started, before.read_size
            history.is_rotated = (history.is_rotated or before.is_rotated) and not segment.is_live
            had_ended = bool(saved.progress.finished) or before.is_last
            history.closing = before.closing.merged_with(history.closing, had_ended)
            self.segments[self.segments.index(known)] = segment
        self.segments += new
        return spare


def _history_of(file: LogFile) -> FileHistory:
    return FileHistory(file.inode, file.fingerprint(), UNKNOWN, file.compressed)


class LineReader:
    """Turns a run's files into lines, a block at a time, and updates its `FileProgress`."""

    def __init__(self, progress: FileProgress) -> None:
        self._progress = progress
        self._parser = CriParser(progress.last_time or times.now(), progress.partial_lines)
        self._rest = b""  # read, but with no newline yet
        self._waiting: dict[tuple[bytes, bytes], float] = {}  # since when, by stream and start
        self._is_docker = False
        self.is_at_end = False

    @property
    def position(self) -> int:
        return self._progress.offset + len(self._rest)

    @property
    def is_within_line(self) -> bool:
        return bool(self._rest or self._progress.header)

    def read(self, file: LogFile) -> Lines:
        block = file.read(self.position, BLOCK_BYTES)
        self._is_docker = file.is_docker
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

    @property
    def open_ended_lines(self) -> list[tuple[bytes, bytes]]:
        """The stream and start time of each partial line that is long, or is a progress bar.

        The others wait for their end however long it takes. CRI-O writes whatever a container has
        printed so far, so a line that merely pauses arrives in parts:
        https://github.com/containers/conmon/blob/03b64faacdf1/src/ctr_logging.c
        """
        return [
            (stream, start)
            for stream, (start, text) in self._progress.partial_lines.items()
            if len(text) >= RUNTIME_BUFFER_BYTES or b"\r" in text
        ]

    def overdue_partial_lines(self) -> list[Line]:
        """Remove and return the partial lines that have waited too long for their end."""
        now, lines = time.monotonic(), []
        self._waiting = {line: self._waiting.get(line, now) for line in self.open_ended_lines}
        for (stream, start), since in self._waiting.items():
            # With a backlog the rest may be in the next block, so go by the log's own times.
            if now - since >= PARTIAL_LINE_SECONDS and (
                self.is_at_end
                or times.seconds_between(start.decode(), self._parser.last_time)
                >= PARTIAL_LINE_SECONDS
            ):
                lines += self._parser.take_partial(stream)
        return lines

    def flush(self) -> list[Line]:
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
        if self._is_docker:
            data = b"".join(map(docker_as_cri, io.BytesIO(data)))
        lines = self._parser.feed(data)
        self._progress.last_time = self._parser.last_time
        return lines
