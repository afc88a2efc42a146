"""What is known of one container run: its files in order, and how far they have been read.

The structs are committed with the lines. The classes around them add what lasts only as long as
the process.
"""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from afterpod.loglines import Origin
from afterpod.sources.node.log_files import LogFile

# What a segment follows, other than the mark of the one before it:
NOTHING = "first"
UNKNOWN = "unknown"
OLDEST_OF = "oldestof"  # and the number of rotated files that the run had when it was first seen

# Two processes that watch one file note its closing no further apart than this.
SAME_CLOSE_SECONDS = 1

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
    """The comings and goings of a file's writer, in seconds since 1970."""

    closed: float | None = None  # it has had no writer since then, at the latest
    observed: bool = False  # and that is when it closed
    size: int | None = None  # at that time
    reopened: float | None = None  # when a writer last came back
    reopened_without_writing: bool = False  # and it left again without writing

    def note_closed(self, now: float, size: int, observed: bool) -> None:
        if self.closed is not None:
            if not observed:
                return
            self.reopened = now
        self.reopened_without_writing = self.reopened is not None and size == self.size
        self.closed, self.observed, self.size = now, observed, size

    def note_writer(self, now: float) -> None:
        if self.closed is not None:
            self.closed, self.observed, self.reopened = None, False, now

    def merged_with(self, later: "CloseHistory") -> "CloseHistory":
        """Joins what an earlier process saw with what this one has. They may have overlapped."""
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
    was_dropped: bool = False  # to keep within the budget
    is_started: bool = False  # what it follows has been checked
    is_read: bool = False
    read_size: int | None = None  # where it ended when it was read


@dataclass(eq=False)
class Segment:
    """One of the files that a run's log was rotated into."""

    history: FileHistory
    file: LogFile | None = None
    link: Path | None = None
    is_listed: bool = False  # kubelet still has it, perhaps compressed
    is_live: bool = False  # and under the name that the runtime writes to
    is_only_copy: bool = True  # only holding it keeps its bytes on the disk

    @property
    def is_released(self) -> bool:
        """By another process."""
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
        # It was empty. If it has been read or removed, it stayed so.
        return not self.history.is_last and not (self.history.is_read and other.fingerprint)


class FileProgress(msgspec.Struct, omit_defaults=True, gc=False, rename=_STORED_AS):
    offset: int = 0  # in the first segment that is not read
    header: bytes = b""  # of a line in the file that was too long to take at once
    partial_lines: dict[bytes, tuple[bytes, bytes]] = {}  # of unfinished lines
    last_time: str | None = None
    lines: int = 0
    uid: str | None = None  # the API's, once known
    finished: str | None = None  # from the status, which soon forgets
    has_gap: bool = False
    is_skipped: bool = False
    is_finalized: bool = False  # it has its seal or its gap, and nothing more to read
    finalized_uid: str | None = None  # of the pod that this name last stood for
    late_lines: Literal["after-seal", "missed"] | None = None  # that are still to get their gap


class SavedRun(msgspec.Struct, array_like=True, gc=False):
    progress: FileProgress
    segments: list[FileHistory]


@dataclass(eq=False)
class ContainerRun:
    folder: str  # NAMESPACE_POD_UID/CONTAINER
    origin: Origin
    segments: list[Segment] = field(default_factory=list)
    progress: FileProgress = field(default_factory=FileProgress)
    # Every rename has been seen since its last segment was last found live.
    is_followed: bool = False
    unlisted_at: float | None = None  # when kubelet was found to have none of its files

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

    def add(self, file: LogFile, listed_after: list[LogFile], rotated: int) -> Segment:
        """Places a file from a listing that is being gone through oldest first."""
        segment, at = Segment(_history_of(file)), len(self.segments)
        if all(known.history.is_last and known.history.is_read for known in self.segments):
            segment.history.follows = f"{OLDEST_OF}{rotated}" if rotated else NOTHING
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
        """Takes the run up again if a file has grown since it was read to its end."""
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

    def was_taken_by_another(self, forgotten: float) -> bool:
        """For a run with no saved state. The last to be forgotten left at the time `forgotten`."""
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
        """Takes up where an earlier process stopped. Gives the segments that it was done with."""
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
            spare += new  # older than one that is remembered
            new = []
            if known.file:
                spare.append(segment)
                continue
            history, before = segment.history, known.history
            history.follows, history.is_read = before.follows, before.is_read
            history.is_last = history.is_last or (before.is_last and not segment.is_listed)
            history.is_started, history.read_size = before.is_started, before.read_size
            history.is_rotated = (history.is_rotated or before.is_rotated) and not segment.is_live
            history.closing = before.closing.merged_with(history.closing)
            self.segments[self.segments.index(known)] = segment
        self.segments += new
        return spare


def _history_of(file: LogFile) -> FileHistory:
    return FileHistory(file.inode, file.fingerprint(), UNKNOWN, file.compressed)
