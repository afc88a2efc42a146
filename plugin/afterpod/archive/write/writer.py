"""The commit: store the intent, append, sync. Every call here blocks.

Each start begins new files, so a file only ever grows within the life of one process.
"""

import contextlib
import errno
import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from afterpod.archive import disk, layout
from afterpod.archive.layout import HIDDEN, Family, File, Stream
from afterpod.archive.read import purge_history
from afterpod.archive.write import recovery
from afterpod.archive.write.batch import Batch, EncodedRecords
from afterpod.archive.write.clock import ClockHistory
from afterpod.archive.write.open_file import OpenFile
from afterpod.archive.write.seen_chunks import SeenChunks
from afterpod.archive.write.state import Append, DamagedStateError, Edit, Intent, State
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.records import CLUSTER, Gap
from afterpod.runtime import metrics, times
from afterpod.runtime.errors import AfterpodError

# Files written before any is synced, which lets one journal commit serve them all.
FILES_AT_ONCE = 128

_LAST_FILE = "file/"
# These concern the whole disk, unless the folder is a disk of its own.
_DISK_ERRORS = (errno.ENOSPC, errno.EIO, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class FolderError(OSError):
    """One namespace's folder cannot be written. The others may be fine."""

    def __init__(self, folder: str, error: OSError) -> None:
        super().__init__(error.errno, error.strerror, error.filename)
        self.folder = folder


class StateRemovedError(AfterpodError):
    """The writer's lock or state is gone, so it must stop. A new start makes them again."""


def claim(settings: WriterSettings) -> int | None:
    """Lock this writer's name. Return the descriptor, or None if another process has it."""
    root = settings.archive
    layout.check_format(root)
    root.parent.mkdir(parents=True, exist_ok=True)
    for folder in (root, root / HIDDEN, root / HIDDEN / "index"):
        disk.make_folder(folder, disk.TRAVERSE_MODE, settings.group)
    return disk.try_lock(layout.writer_path(root, settings.writer, "lock"))


class Writer:
    """Writes the files. Call `claim` first. After an OSError, a call can be retried."""

    def __init__(self, settings: WriterSettings, retention: RetentionSettings) -> None:
        self.settings = settings
        self.retention = retention
        self.root, self.name = settings.archive, settings.writer
        self.id = ""  # identifies this writer in the records that it sends
        self.seen_chunks = SeenChunks()
        self.clock = ClockHistory(settings.state_folder / "clock.json")
        self.written_in: Counter[str] = Counter()  # bytes since the start, by folder
        self.open_files: dict[Stream, OpenFile] = {}
        self.notices: list[Gap] = []  # found while opening; the caller commits them
        self.outputs: dict[str, tuple[Family, ...]] = {}  # the running outputs, by name
        self._last_places: dict[Stream, tuple[str, int]] = {}
        self._failed: Intent | None = None
        self._own_files: dict[Path, int] = {}  # the inodes of its lock and its state
        self._lock = threading.Lock()
        self.is_closed = False
        self._lock_path = layout.writer_path(self.root, self.name, "commit")

    @contextlib.contextmanager
    def commits_paused(self) -> Iterator[None]:
        """Block commits and `purge`. Meanwhile the files hold only what was committed."""
        self._check_own_files()
        with self._lock, disk.locked(self._lock_path):
            self._undo_failed()
            yield

    def _check_own_files(self) -> None:
        for path, inode in self._own_files.items():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if os.stat(path).st_ino == inode:
                    continue
            raise StateRemovedError(
                f"{path} was removed or replaced while afterpod was writing, so it stops. "
                "Everything that it acknowledged was stored: start it again"
            )

    def _blamed(self, stream: Stream, error: OSError) -> OSError:
        """Return the error as a FolderError, if it is particular to the stream's folder."""
        if error.errno in _DISK_ERRORS and not os.path.ismount(self.root / stream.folder):
            return error
        return FolderError(stream.folder, error)

    def open(self) -> None:
        with self.commits_paused():
            for path, text in (
                (self.root / HIDDEN / "format", str(layout.FORMAT)),
                (self.root / HIDDEN / "archive-id", secrets.token_hex(8)),  # backups compare it
                (layout.writer_path(self.root, self.name, "id"), secrets.token_hex(8)),
            ):
                if not path.exists() or not path.stat().st_size:
                    disk.replace_atomically(path, f"{text}\n".encode())
            self.id = layout.writer_path(self.root, self.name, "id").read_text().strip()
            purge_history.move_out_of_index(self.root, self.name)
            newest = self._newest_files()
            self._open_state(has_files=bool(newest))
            try:
                self._recover(newest)
            except BaseException:
                self._state.close()
                raise
            own = layout.writer_path(self.root, self.name, "lock"), self._state_path
            self._own_files = {path: path.stat().st_ino for path in own}

    @property
    def _state_path(self) -> Path:
        return self.settings.state_folder / "state.db"

    def _newest_files(self) -> dict[Stream, File]:
        newest: dict[Stream, File] = {}
        for folder in layout.folders(self.root):
            with contextlib.suppress(PermissionError):  # the first commit to it reports that
                newest |= {f.stream: f for f in layout.files(self.root, [folder], self.name)}
        return newest

    def _open_state(self, has_files: bool) -> None:
        folder = self.settings.state_folder
        folder.parent.parent.mkdir(parents=True, exist_ok=True)
        disk.make_folder(folder.parent, disk.TRAVERSE_MODE)
        disk.make_folder(folder, disk.PRIVATE_MODE)
        path = self._state_path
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
            "repeat, and pods that were deleted meanwhile have no `end`"
        )
        metrics.warn("state", message)
        now = times.now()
        gap = Gap(time=now, namespace=CLUSTER, message=message, reason="state-lost", to=now)
        self.notices = self.notices or [gap]

    def _recover(self, newest: dict[Stream, File]) -> None:
        if intent := self._state.unfinished():
            if was_kept := recovery.resolve(self.root, intent):
                self._state.mark_synced(intent)
            elif was_kept is None:
                self._note_lost_state("the files have changed since the state's last commit")
            self._state.store(None)
        for stream, file in newest.items():
            self._last_places[stream] = file.place
            if not file.compressed:
                with contextlib.suppress(PermissionError):  # readers skip a partial last line
                    recovery.trim(file)
        # Numbers are never reused, even after their files expire, or outputs would skip them.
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

    def edit_state(self, edit: Edit) -> set[str]:
        with self._lock:
            return self._state.edit(edit)

    def commit(self, batches: Sequence[Batch]) -> list[Stream]:
        """Write and sync the batches, and return the streams that grew."""
        parts: dict[Stream, list[EncodedRecords]] = {}
        intent = Intent([], {}, b"".join(batch.chunk for batch in batches if batch.chunk))
        for batch in batches:
            intent.positions |= batch.positions
            for part in batch.encoded:
                parts.setdefault(part.stream, []).append(part)
        with self.commits_paused():
            today = times.now()[:10]
            plan = []
            for stream, encoded in parts.items():
                try:
                    target = self._file_for(stream, today)
                    if not target.size:
                        disk.sync_folder(target.path.parent)
                except OSError as error:
                    raise self._blamed(stream, error) from None
                plan.append((target, encoded))
                file, end = target.file, target.size + sum(len(part.data) for part in encoded)
                intent.appends.append(
                    Append(file.folder, file.name, target.inode, target.size, end)
                )
                if not target.size:
                    key = f"{_LAST_FILE}{file.folder}/{file.family}"
                    intent.positions[key] = file.name.encode()
            self._state.store(intent)
            if plan:
                self._append(intent, plan)
        return list(parts)

    def _append(self, intent: Intent, plan: list[tuple[OpenFile, list[EncodedRecords]]]) -> None:
        try:
            for start in range(0, len(plan), FILES_AT_ONCE):
                self._append_and_sync(plan[start : start + FILES_AT_ONCE])
        except OSError:
            self._failed = intent
            with contextlib.suppress(OSError):
                self._undo_failed()
            raise
        self._state.mark_synced(intent)
        for target, parts in plan:
            target.committed(parts)
            self.written_in[target.file.folder] += sum(len(part.data) for part in parts)
            metrics.RECORDS.labels(target.file.family).inc(sum(part.records for part in parts))

    def _append_and_sync(self, plan: list[tuple[OpenFile, list[EncodedRecords]]]) -> None:
        descriptors: list[int] = []
        try:
            for target, parts in plan:
                descriptors.append(os.open(target.path, os.O_WRONLY | os.O_NOFOLLOW))
                target.append(descriptors[-1], b"".join(part.data for part in parts))
            for (target, _), descriptor in zip(plan, descriptors, strict=True):  # noqa: B007
                disk.sync(descriptor)
        except OSError as error:
            error.filename = error.filename or str(target.path)
            raise self._blamed(target.file.stream, error) from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _undo_failed(self) -> None:
        """Roll back a failed commit, even whole lines: they may not have reached the disk."""
        if self._failed:
            recovery.undo(self.root, self._failed)
            self._failed = None

    def _file_for(self, stream: Stream, today: str) -> OpenFile:
        current = self.open_files.get(stream)
        if current:
            is_full = current.size >= self.retention.file_bytes_in(stream.folder)
            has_room = current.file.day >= today and not is_full
            if has_room and current.is_unchanged():
                return current
            self.close_file(stream)
        # If the clock goes back, the names do not.
        day, number = max(self._last_places.get(stream, ("", 0)), (today, 0))
        while True:
            number += 1
            file = File(self.root, *stream, day, self.name, number)
            if not (file.path.exists() or file.other_form.path.exists()):
                break
        self.open_files[stream] = OpenFile(file, self.settings.group)
        self._last_places[stream] = file.place
        return self.open_files[stream]

    def close_file(self, stream: Stream) -> None:
        """Close a stream's current file. The caller holds `commits_paused`."""
        closed = self.open_files.pop(stream)
        closed.flush_index()
        if not closed.size and closed.is_unchanged():
            closed.path.unlink()

    def close_files(self, files: Sequence[File]) -> None:
        """Close those that are open, so that none grows after it was read."""
        with self.commits_paused() if files else contextlib.nullcontext():
            for file in files:
                if (current := self.open_files.get(file.stream)) and current.file == file:
                    self.close_file(file.stream)

    def apply_intent(self) -> None:
        """Apply the last intent, so that recovery will have nothing to decide."""
        with self._lock:
            self._state.apply_synced()

    def finish_idle_files(self, idle_seconds: float) -> None:
        """Close yesterday's files, and index those that grow too slowly to fill a block."""
        with self.commits_paused():
            for stream, target in list(self.open_files.items()):
                if target.file.day < times.now()[:10]:
                    self.close_file(stream)
                elif time.monotonic() - target.indexed_at > idle_seconds:
                    target.flush_index()

    def close(self) -> None:
        # After an error, recovery does all this too.
        with contextlib.closing(self._state), contextlib.suppress(OSError, StateRemovedError):
            self.apply_intent()
            with self.commits_paused():
                self.is_closed = True
                for stream in list(self.open_files):
                    self.close_file(stream)
