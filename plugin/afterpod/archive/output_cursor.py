"""Reads a writer's committed records in order, from a cursor that survives restarts."""

import asyncio
import contextlib
import os
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from hashlib import blake2b
from itertools import starmap
from typing import NamedTuple, Self

import msgspec

from afterpod.archive import layout
from afterpod.archive.layout import Family, File, Stream
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.read.purge_history import offset_after, purges_or_unknown
from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.open_file import OpenFile
from afterpod.runtime import metrics, times
from afterpod.runtime.tasks import Backoff, wait_for

PORTION_BYTES = 1 << 20
CURSORS = "cursor/"
# Under a reader's cursors: when it was first started, if it skipped the records before that.
_SINCE = "since"
# A run that ended this long before the writer stopped may not have had its outcome yet.
UNJUDGED_SECONDS = 600
# Not a gap's: the writer has just written one for its start.
_WATCHED_TIMES = re.compile(rb'{"time":"(\d{4}-[\d:.T-]{24}Z)","kind":"(?:pod|end|event|job)"')


class Cursor(msgspec.Struct, array_like=True, frozen=True, order=True):
    day: str = ""
    number: int = 0
    offset: int = 0
    purges: int = 0  # how many of the file's purges `offset` already accounts for

    @classmethod
    def restored(cls, saved: bytes | None) -> Self:
        return msgspec.msgpack.decode(saved, type=cls) if saved else cls()

    @property
    def place(self) -> tuple[str, int]:
        return self.day, self.number

    def offset_in(self, file: File) -> int:
        """Return the offset at which to resume in `file`, which must not be before the cursor."""
        if file.place != self.place:
            return 0
        purges = purges_or_unknown(file)
        # If some purges are no longer listed, it is better to repeat lines than to skip any.
        return offset_after(purges[self.purges :], self.offset) if len(purges) >= self.purges else 0


# For a stream that an output does not want, so that retention finds nothing unsent in it.
_PAST_ALL = Cursor("9")


class Portion(NamedTuple):
    """About PORTION_BYTES of whole lines. A record has the same `file_id` and offset each time."""

    stream: Stream
    file_id: str
    offset: int
    data: bytes
    end: Cursor


def cursor_key(output: str, stream: Stream) -> str:
    return f"{CURSORS}{output}/{stream.folder}/{stream.family}"


def _unrecorded_since(files: list[File]) -> str:
    """Find when a writer stopped recording, as when its backup was made. For a new one, now."""
    now = times.now()
    moments: list[str] = []
    for file in {f.stream: f for f in files if f.family == "events"}.values():
        with contextlib.suppress(OSError, DamagedFileError), FileReader(file) as reader:
            for _, data in reader.read(start=reader.blocks[-1].offset if reader.blocks else 0):
                moments += map(bytes.decode, _WATCHED_TIMES.findall(data))
    last = max((moment for moment in moments if moment <= now), default=None)
    return times.shifted(last, -UNJUDGED_SECONDS) if last else now


def file_id_of(reader: FileReader, purges: int) -> str:
    """Name a file in its records' origins, by its first line too: a restore can reuse a name."""
    first_line = next(reader.read(), (0, b""))[1].partition(b"\n")[0]
    identity = repr((reader.file.stream, reader.file.place, purges)).encode() + first_line
    return blake2b(identity, digest_size=8).hexdigest()


class OutputReader:
    """Reads for one output, round-robin and `events` first. A new one starts at the oldest file.

    With `is_delivery`, retention writes a gap for what it deletes before it was read.
    """

    def __init__(
        self,
        committer: Committer,
        name: str,
        families: Iterable[Family],
        wants_folder: Callable[[str], bool] = lambda _: True,
        is_delivery: bool = True,
    ) -> None:
        self._wants_folder = wants_folder
        self.name = name
        self.families = tuple(families)
        self._committer = committer
        self._writer = committer.writer
        self._saved = self._writer.positions(f"{CURSORS}{name}/")
        self._cursors: dict[Stream, Cursor] = {}
        self._behind: dict[Stream, None] = {}  # an ordered set of streams with unread records
        self._last_read: dict[Stream, tuple[Cursor, str]] = {}  # a portion's end and file id
        self._paused: set[str] = set()  # folders
        self._grew = asyncio.Event()
        self._since, self._began = "", 0.0
        self._mark_behind(
            Stream(folder, family)
            for folder in layout.folders(self._writer.root)
            for family in self.families
        )
        committer.listeners.append(self._mark_behind)
        if is_delivery:
            self._writer.outputs[name] = self.families

    def skip_history(self, unsent_since: str | None = None) -> None:
        """On the first start, move past what the archive holds. `is_news` needs this call."""
        self._began = time.monotonic()
        saved = self._saved.get(f"{CURSORS}{self.name}/{_SINCE}")
        if saved and saved.decode() <= times.now():
            self._since = saved.decode()
            return
        if unsent_since and not saved:
            self._save_since(unsent_since, {})
            return
        with self._writer.commits_paused():
            files = list(layout.files(self._writer.root, writer=self._writer.name))
            ends = {file.stream: Cursor(file.day, file.number + 1) for file in files}
            for stream, current in self._writer.open_files.items():
                ends[stream] = Cursor(*current.file.place, current.size)
            since = _unrecorded_since(files) if self.name in self._writer.outputs else times.now()
        skipped = {} if saved else {s: end for s, end in ends.items() if s in self._behind}
        self._save_since(since, skipped)

    def _save_since(self, since: str, cursors: Mapping[Stream, Cursor]) -> None:
        self._since = since
        self._move(cursors, {f"{CURSORS}{self.name}/{_SINCE}": since.encode()})

    def is_news(self, moment: str) -> bool:
        """Whether it is after the first start. A cluster's first list brings much older runs."""
        began = times.shifted(times.now(), self._began - time.monotonic())
        if began[:19] < self._since[:19]:  # the clock was ahead, and has been corrected
            self._save_since(began, {})
        return moment[:19] >= self._since[:19]

    def _move(
        self,
        cursors: Mapping[Stream, Cursor],
        positions: Mapping[str, bytes | None],
        delay: float = 0,
    ) -> asyncio.Future[None]:
        self._cursors |= cursors
        moved = {cursor_key(self.name, s): msgspec.msgpack.encode(c) for s, c in cursors.items()}
        return self._committer.submit(Batch(positions={**moved, **positions}), True, delay)

    def cursor(self, stream: Stream) -> Cursor:
        if stream not in self._cursors:
            saved = self._saved.pop(cursor_key(self.name, stream), None)
            self._cursors[stream] = Cursor.restored(saved)
        return self._cursors[stream]

    def _mark_behind(self, streams: Iterable[Stream]) -> None:
        for stream in streams:
            if stream.family not in self.families or stream.folder in self._paused:
                continue
            if self._wants_folder(stream.folder):
                self._behind[stream] = None
                self._grew.set()
            elif self.cursor(stream) != _PAST_ALL:
                self._move({stream: _PAST_ALL}, {})

    def pause(self, folder: str) -> None:
        """Leave a folder out until `resume` is called."""
        self._paused.add(folder)
        for family in self.families:
            self._behind.pop(Stream(folder, family), None)

    def resume(self, folder: str) -> None:
        self._paused.discard(folder)
        self._mark_behind(Stream(folder, family) for family in self.families)

    async def next(self, timeout: float | None = None) -> Portion | None:
        """Wait for records past the cursor. They are returned again until `advance` is called.

        Returns None if there are none within `timeout` seconds.
        """
        return next(iter(await self.next_several(timeout, together=False)), None)

    async def next_several(self, timeout: float | None, together: bool) -> list[Portion]:
        """Like `next`. With `together`, a small portion of logs comes with other namespaces'."""
        backoff = Backoff()
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            while not self._behind:
                self._grew.clear()
                left = None if deadline is None else deadline - time.monotonic()
                if not await wait_for(self._grew, left):
                    return []
            if not (cursors := self._take_turns(together)):
                continue
            try:
                portions = await asyncio.to_thread(self._read, cursors)
            except OSError as error:
                metrics.failing(f"{self.name} reading", f"cannot read the archive: {error}")
                self._mark_behind(cursors)
                together = False  # so that a stream that cannot be read holds up no other
                await asyncio.sleep(backoff.next())
                continue
            metrics.working(f"{self.name} reading")
            if portions:
                self._mark_behind(portion.stream for portion in portions)
                return portions

    def _take_turns(self, together: bool) -> dict[Stream, Cursor]:
        """Remove the next streams from `_behind`, and return those that may have more to read."""
        events = [stream for stream in self._behind if stream.family == "events"][:1]
        taken: dict[Stream, Cursor] = {}
        size = 0
        for stream in events or list(self._behind):
            cursor, current = self.cursor(stream), self._writer.open_files.get(stream)
            is_known = current and current.file.place == cursor.place and not cursor.purges
            unread = current.size - cursor.offset if current and is_known else PORTION_BYTES
            if taken and not (together and size + unread <= PORTION_BYTES):
                break
            del self._behind[stream]
            if unread:
                taken[stream], size = cursor, size + abs(unread)
        return taken

    async def backlog(self, stream: Stream) -> AsyncIterator[Portion]:
        """Yield what one stream holds so far. The caller must `advance` past each portion."""
        newest = self._writer.open_files.get(stream)
        goal = Cursor(*newest.file.place, newest.size) if newest else None
        while goal is None or self.cursor(stream) < goal:
            try:
                portions = await asyncio.to_thread(self._read, {stream: self.cursor(stream)})
            except OSError:
                return  # `next` reports it, and tries again
            if not portions:
                return
            yield portions[0]

    def advance(
        self,
        portion: Portion,
        positions: Mapping[str, bytes | None] | None = None,
        unread: int = 0,
        delay: float = 0,
    ) -> asyncio.Future[None]:
        """Move past the portion, except its last `unread` bytes. Returns the commit's future."""
        cursor = msgspec.structs.replace(portion.end, offset=portion.end.offset - unread)
        return self._move({portion.stream: cursor}, positions or {}, delay)

    def advance_unsaved(self, portion: Portion) -> None:
        """Move past the portion without a commit. After a restart it may be returned again."""
        self._cursors[portion.stream] = portion.end

    def _read(self, cursors: Mapping[Stream, Cursor]) -> list[Portion]:
        with self._writer.commits_paused():
            return list(filter(None, starmap(self._read_stream, cursors.items())))

    def _read_stream(self, stream: Stream, cursor: Cursor) -> Portion | None:
        current = self._writer.open_files.get(stream)
        if current and current.file.place == cursor.place:
            if portion := self._read_on(current, cursor):
                return portion
            files = [current.file]
        else:
            files = list(layout.files(self._writer.root, [stream.folder], self._writer.name))
        for file in files:
            is_ahead = file.stream == stream and file.place >= cursor.place
            if is_ahead and (portion := self._read_file(file, cursor)):
                self._last_read[stream] = portion.end, portion.file_id
                return portion
        return None

    def _read_on(self, current: OpenFile, cursor: Cursor) -> Portion | None:
        """The usual case, in one read: more of a file that has only grown since it was read."""
        stream = current.file.stream
        last, file_id = self._last_read.get(stream, (Cursor(), ""))
        size = min(current.size - cursor.offset, PORTION_BYTES)
        if last.place != cursor.place or last.purges or cursor.purges or size <= 0:
            return None
        if not current.is_unchanged():
            return None
        with open(current.path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, cursor.offset)
        data = data[: data.rfind(b"\n") + 1]
        end = Cursor(*cursor.place, cursor.offset + len(data))
        return Portion(stream, file_id, cursor.offset, data, end) if data else None

    def _read_file(self, file: File, cursor: Cursor) -> Portion | None:
        start, purges, data = cursor.offset_in(file), len(purges_or_unknown(file)), b""
        try:
            with FileReader(file) as reader:
                for offset, lines in reader.read(start=start):
                    if offset > start + len(data):  # damage lies in between
                        if data:
                            break
                        skipped = f"{self.name} skips a damaged part of {file.path}"
                        metrics.dropped("damaged-file", skipped)
                        start = offset
                    data += lines
                    if len(data) >= PORTION_BYTES:
                        break
                file_id = file_id_of(reader, purges) if data else ""
        except FileNotFoundError:
            return None
        except DamagedFileError as error:
            metrics.dropped("damaged-file", f"{self.name} skips the rest of a file: {error}")
            file_id = secrets.token_hex(8)
        if not data:
            return None
        return Portion(
            file.stream, file_id, start, data, Cursor(*file.place, start + len(data), purges)
        )
