"""The commit: store the intent, append, sync. Every call here blocks.

Each start begins new files, so a file only ever grows within the life of one process.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence

from afterpod.archive import disk, layout
from afterpod.archive.layout import HIDDEN, Family, File, Stream
from afterpod.archive.write import recovery
from afterpod.archive.write.batch import Batch, EncodedRecords
from afterpod.archive.write.open_file import OpenFile
from afterpod.archive.write.seen_chunks import SeenChunks
from afterpod.archive.write.state import Append, DamagedStateError, Intent, State
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.records import CLUSTER, Gap
from afterpod.runtime import metrics, times

# Files written before any is synced, which lets one journal commit serve them all.
FILES_AT_ONCE = 128

_LAST_FILE = "file/"


def claim(settings: WriterSettings) -> int | None:
    """A descriptor that holds this writer's name, or None if another process has it."""
    root = settings.archive
    layout.check_format(root)
    root.parent.mkdir(parents=True, exist_ok=True)
    for folder in (root, root / HIDDEN, root / HIDDEN / "index"):
        disk.make_folder(folder, disk.PASSAGE_MODE, settings.group)
    return disk.try_lock(layout.writer_path(root, settings.writer, "lock"))


class Writer:
    """Needs the `claim`. Any method can raise OSError and be tried again."""

    def __init__(self, settings: WriterSettings, retention: RetentionSettings) -> None:
        self.settings = settings
        self.retention = retention
        self.root, self.name = settings.archive, settings.writer
        self.id = ""  # tells this writer's records from all others on the wire
        self.seen_chunks = SeenChunks()
        self.open_files: dict[Stream, OpenFile] = {}
        self.notices: list[Gap] = []  # to be committed by whoever opened it
        self.followers: dict[str, tuple[Family, ...]] = {}  # those that are running
        self._last_places: dict[Stream, tuple[str, int]] = {}
        self._failed: Intent | None = None
        self._lock = threading.Lock()
        self._lock_path = layout.writer_path(self.root, self.name, "commit")

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        """Meanwhile the files hold just what was committed, and `purge` leaves them alone."""
        with self._lock, disk.locked(self._lock_path):
            self._undo_failed()
            yield

    def open(self) -> None:
        with self.at_rest():
            for path, text in (
                (self.root / HIDDEN / "format", str(layout.FORMAT)),
                (layout.writer_path(self.root, self.name, "id"), secrets.token_hex(8)),
            ):
                if not path.exists() or not path.stat().st_size:
                    disk.replace_whole(path, f"{text}\n".encode())
            self.id = layout.writer_path(self.root, self.name, "id").read_text().strip()
            newest = {file.stream: file for file in layout.files(self.root, writer=self.name)}
            self._open_state(has_files=bool(newest))
            try:
                self._recover(newest)
            except BaseException:
                self._state.close()
                raise

    def _open_state(self, has_files: bool) -> None:
        folder = self.settings.state_folder
        folder.parent.parent.mkdir(parents=True, exist_ok=True)
        disk.make_folder(folder.parent, disk.PASSAGE_MODE)
        disk.make_folder(folder, disk.PRIVATE_MODE)
        path = folder / "state.db"
        if has_files and not (path.exists() and path.stat().st_size):
            self._note_lost_state(f"{path} is missing")
        try:
            self._state = State(path, self.retention.remembered_chunks)
        except DamagedStateError as error:
            self._note_lost_state(str(error))
            for suffix in ("-wal", ""):
                path.with_name(path.name + suffix).unlink(missing_ok=True)
            self._state = State(path, self.retention.remembered_chunks)

    def _note_lost_state(self, problem: str) -> None:
        message = (
            f"{problem}. The files of writer {self.name} are kept, but records may "
            "repeat, and pods that went meanwhile have no `end`"
        )
        metrics.warn("state", message)
        now = times.now()
        if not any(notice.reason == "state-lost" for notice in self.notices):
            self.notices.append(
                Gap(time=now, namespace=CLUSTER, message=message, reason="state-lost", to=now)
            )

    def _recover(self, newest: dict[Stream, File]) -> None:
        if intent := self._state.unfinished():
            if stands := recovery.resolve(self.root, intent):
                self._state.fulfil(intent)
            elif stands is None:
                self._note_lost_state("the files have changed since the state's last commit")
            self._state.store(None)
        for stream, file in newest.items():
            self._last_places[stream] = file.place
            if not file.compressed:
                recovery.trim(file)
        # Numbers are never reused, even after their files expire, or followers would skip them.
        for key, name in self._state.positions(_LAST_FILE):
            if last := layout.parse_file(self.root, key.split("/")[1], name.decode()):
                known = self._last_places.get(last.stream, last.place)
                self._last_places[last.stream] = max(known, last.place)
        self.seen_chunks = SeenChunks()
        for keys in self._state.chunks():
            self.seen_chunks.add(keys)

    def positions(self, prefix: str) -> dict[str, bytes]:
        """What was committed under keys that start with `prefix`."""
        with self._lock:
            return dict(self._state.positions(prefix))

    def commit(self, batches: Sequence[Batch]) -> list[Stream]:
        """When it returns, all is on disk. It gives the streams that grew."""
        pieces: dict[Stream, list[EncodedRecords]] = {}
        intent = Intent([], {}, b"".join(batch.chunk for batch in batches if batch.chunk))
        for batch in batches:
            intent.positions |= batch.positions
            for piece in batch.pieces:
                pieces.setdefault(piece.stream, []).append(piece)
        with self.at_rest():
            today = times.now()[:10]
            plan = [(self._file_for(stream, today), its) for stream, its in pieces.items()]
            for target, its in plan:
                file, end = target.file, target.size + sum(len(piece.data) for piece in its)
                intent.appends.append(
                    Append(file.folder, file.name, target.inode, target.size, end)
                )
                if not target.size:
                    disk.sync_folder(target.path.parent)
                    intent.positions[f"{_LAST_FILE}{file.folder}/{file.family}"] = (
                        file.name.encode()
                    )
            self._state.store(intent)
            if plan:
                self._carry_out(intent, plan)
        return list(pieces)

    def _carry_out(self, intent: Intent, plan: list[tuple[OpenFile, list[EncodedRecords]]]) -> None:
        try:
            for start in range(0, len(plan), FILES_AT_ONCE):
                _append_and_sync(plan[start : start + FILES_AT_ONCE])
        except OSError:
            self._failed = intent
            with contextlib.suppress(OSError):
                self._undo_failed()
            raise
        self._state.fulfil(intent)
        for target, pieces in plan:
            target.committed(pieces)
            metrics.RECORDS.labels(target.file.family).inc(sum(piece.records for piece in pieces))

    def _undo_failed(self) -> None:
        """Even lines that read back whole must go: after a failed sync they may not be on disk."""
        if self._failed:
            recovery.undo(self.root, self._failed)
            self._failed = None

    def _file_for(self, stream: Stream, today: str) -> OpenFile:
        current = self.open_files.get(stream)
        if current:
            has_room = current.file.day >= today and current.size < self.retention.file_bytes
            if has_room and current.is_as_we_left_it():
                return current
            self.close_file(stream)
        # If the clock goes back, the names do not.
        day, number = max(self._last_places.get(stream, ("", 0)), (today, 0))
        while True:
            number += 1
            file = File(self.root, *stream, day, self.name, number)
            if not (file.path.exists() or file.twin.path.exists()):
                break
        self.open_files[stream] = OpenFile(file, self.settings.group)
        self._last_places[stream] = file.place
        return self.open_files[stream]

    def close_file(self, stream: Stream) -> None:
        """To be called `at_rest`."""
        closed = self.open_files.pop(stream)
        closed.index_the_rest()
        if not closed.size and closed.is_as_we_left_it():
            closed.path.unlink()

    def settle(self) -> None:
        """Retires the last intent, so that recovery will have nothing to decide."""
        with self._lock:
            if not self._state.is_settled:
                self._state.store(None)

    def rest_quiet_files(self, quiet_seconds: float) -> None:
        """Closes yesterday's files, and indexes those that grow too slowly to fill a block."""
        with self.at_rest():
            for stream, target in list(self.open_files.items()):
                if target.file.day < times.now()[:10]:
                    self.close_file(stream)
                elif time.monotonic() - target.indexed_at > quiet_seconds:
                    target.index_the_rest()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # recovery does all this too
            self.settle()
            with self.at_rest():
                for stream in list(self.open_files):
                    self.close_file(stream)
        self._state.close()


def _append_and_sync(plan: list[tuple[OpenFile, list[EncodedRecords]]]) -> None:
    descriptors: list[int] = []
    try:
        for target, pieces in plan:
            descriptors.append(os.open(target.path, os.O_WRONLY | os.O_NOFOLLOW))
            disk.write_at(descriptors[-1], b"".join(piece.data for piece in pieces), target.size)
        for (target, _), descriptor in zip(plan, descriptors, strict=True):  # noqa: B007
            disk.sync(descriptor)
    except OSError as error:
        error.filename = error.filename or str(target.path)
        raise
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
