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


class Closing(msgspec.Struct, omit_defaults=True, gc=False):
    """The comings and goings of a file's writer, in seconds since 1970."""

    closed: float | None = None  # it has had no writer since then, at the latest
    witnessed: bool = False  # and that is when it closed
    size: int | None = None  # at that time
    reopened: float | None = None  # when a writer last came back
    in_vain: bool = False  # and it left again without writing

    def note_closed(self, now: float, size: int, witnessed: bool) -> None:
        if self.closed is not None:
            if not witnessed:
                return
            self.reopened = now
        self.in_vain = self.reopened is not None and size == self.size
        self.closed, self.witnessed, self.size = now, witnessed, size

    def note_writer(self, now: float) -> None:
        if self.closed is not None:
            self.closed, self.witnessed, self.reopened = None, False, now

    def continued_by(self, later: "Closing") -> "Closing":
        """Joins what an earlier process saw with what this one has. They may have overlapped."""
        if later.reopened is not None:
            return later
        if self.closed is None:
            later.reopened = self.reopened
            later.in_vain = self.reopened is not None and later.size == self.size
            return later
        if later.closed is None:
            self.note_writer(time.time())
        elif later.size != self.size or (
            later.witnessed and later.closed - self.closed > SAME_CLOSE_SECONDS
        ):
            later.reopened, later.in_vain = later.closed, later.size == self.size
            return later
        return self


class FileHistory(msgspec.Struct, omit_defaults=True, gc=False):
    inode: int
    mark: str
    follows: str
    compressed: bool = False
    closing: Closing = msgspec.field(default_factory=Closing)
    is_rotated: bool = False
    is_last: bool = False  # it was seen to be removed without having been rotated
    was_dropped: bool = False  # to keep within the budget
    is_entered: bool = False  # what it follows has been checked
    is_read: bool = False
    read_size: int | None = None  # where it ended when it was read


@dataclass(eq=False)
class Segment:
    """One of the files that a run's log was rotated into."""

    facts: FileHistory
    file: LogFile | None = None
    link: Path | None = None
    is_listed: bool = False  # kubelet still has it, perhaps compressed
    is_live: bool = False  # and under the name that the runtime writes to
    is_ours_alone: bool = True  # only holding it keeps its bytes on the disk

    @property
    def is_released(self) -> bool:
        """By another process."""
        return self.link is not None and not self.link.exists()

    @property
    def mark(self) -> str:
        if not self.facts.mark and self.file:
            self.facts.mark = self.file.mark()
        return self.facts.mark

    def is_same(self, other: FileHistory) -> bool:
        if self.facts.compressed != other.compressed:
            return bool(other.mark) and self.mark == other.mark
        if self.facts.inode != other.inode:
            return False
        if self.file:  # an inode cannot be reused while it is held
            return True
        if self.mark:
            return self.mark == other.mark
        # It was empty. If it has been read or removed, it stayed so.
        return not self.facts.is_last and not (self.facts.is_read and other.mark)


class Progress(msgspec.Struct, omit_defaults=True, gc=False):
    offset: int = 0  # in the first segment that is not read
    header: bytes = b""  # of a line in the file that was too long to take at once
    pieces: dict[bytes, tuple[bytes, bytes]] = {}  # of unfinished lines
    last_time: str | None = None
    lines: int = 0
    uid: str | None = None  # the API's, once known
    finished: str | None = None  # from the status, which soon forgets
    has_gap: bool = False
    is_skipped: bool = False
    is_settled: bool = False  # it has its seal or its gap, and nothing more to read
    settled_uid: str | None = None  # of the pod that this name last stood for
    late_lines: Literal["after-seal", "missed"] | None = None  # that are still to get their gap


class Saved(msgspec.Struct, array_like=True, gc=False):
    progress: Progress
    segments: list[FileHistory]


@dataclass(eq=False)
class ContainerRun:
    folder: str  # NAMESPACE_POD_UID/CONTAINER
    origin: Origin
    segments: list[Segment] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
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
        return [segment for segment in self.segments if not segment.facts.is_read]

    def segment_of(self, file: LogFile) -> Segment | None:
        facts = _facts_of(file)
        return next((known for known in self.segments if known.is_same(facts)), None)

    def add(self, file: LogFile, listed_after: list[LogFile], rotated: int) -> Segment:
        """Places a file from a listing that is being gone through oldest first."""
        segment, at = Segment(_facts_of(file)), len(self.segments)
        if all(known.facts.is_last and known.facts.is_read for known in self.segments):
            segment.facts.follows = f"{OLDEST_OF}{rotated}" if rotated else NOTHING
        elif newer := self._newer_than(file, listed_after):  # an earlier process has released it
            at = self.segments.index(newer)
        elif self.segments[-1].is_listed:  # kubelet removes the oldest first
            segment.facts.follows = self.segments[-1].mark or UNKNOWN
        self.segments.insert(at, segment)
        return segment

    def _newer_than(self, file: LogFile, listed_after: list[LogFile]) -> Segment | None:
        for later in listed_after:
            if known := self.segment_of(later):
                # Rotated names are in local time, which can go back.
                is_newer = (file.first_time() or "") < (later.first_time() or "9")
                return known if is_newer and not known.facts.is_entered else None
        return None

    def note_size(self, segment: Segment, size: int) -> None:
        """Takes the run up again if a file has grown since it was read to its end."""
        facts, progress = segment.facts, self.progress
        if facts.read_size is None:
            return
        if size > facts.read_size:
            later = self.segments[self.segments.index(segment) + 1 :]
            if any(each.facts.is_entered for each in later):
                progress.late_lines = "missed"
            else:
                if progress.is_settled and not progress.has_gap:
                    progress.late_lines = "after-seal"
                facts.is_read, progress.offset = False, facts.read_size
            progress.is_settled = False
        facts.read_size = size if facts.is_read else None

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
        facts = [segment.facts for segment in self.segments]
        return msgspec.msgpack.encode(Saved(self.progress, facts))

    def resume(self, encoded: bytes) -> list[Segment]:
        """Takes up where an earlier process stopped. Gives the segments that it was done with."""
        saved = msgspec.msgpack.decode(encoded, type=Saved)
        found, spare = self.segments, []
        self.progress, self.segments = saved.progress, [Segment(f) for f in saved.segments]
        new: list[Segment] = []
        for segment in found:
            segment.facts.mark = segment.mark
            known = next((s for s in self.segments if s.is_same(segment.facts)), None)
            if known is None:
                new.append(segment)
                continue
            spare += new  # older than one that is remembered
            new = []
            if known.file:
                spare.append(segment)
                continue
            facts, before = segment.facts, known.facts
            facts.follows, facts.is_read = before.follows, before.is_read
            facts.is_last = facts.is_last or (before.is_last and not segment.is_listed)
            facts.is_entered, facts.read_size = before.is_entered, before.read_size
            facts.is_rotated = (facts.is_rotated or before.is_rotated) and not segment.is_live
            facts.closing = before.closing.continued_by(facts.closing)
            self.segments[self.segments.index(known)] = segment
        self.segments += new
        return spare


def _facts_of(file: LogFile) -> FileHistory:
    return FileHistory(file.inode, file.mark(), UNKNOWN, file.compressed)
