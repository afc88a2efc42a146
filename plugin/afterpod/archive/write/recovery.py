"""Repairs a writer's files after a crash. It never removes an acknowledged line."""

import enum
import logging
import os
from pathlib import Path

import msgspec

from afterpod.archive import disk
from afterpod.archive.layout import File
from afterpod.archive.read.file_reader import end_of_last_line
from afterpod.archive.write.state import Append, Intent

log = logging.getLogger("afterpod")


class _AppendState(enum.Enum):
    WHOLE = enum.auto()
    UNFINISHED = enum.auto()
    # The file was changed after the intent, so the state is older than the file.
    CHANGED = enum.auto()


def _inspect(root: Path, append: Append) -> _AppendState:
    try:
        file = (root / append.folder / append.name).open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return _AppendState.CHANGED
    with file:
        status = os.fstat(file.fileno())
        file.seek(append.start)
        data = file.read(append.end - append.start)
    if len(data) == append.end - append.start and _is_json_lines(data):
        return _AppendState.WHOLE if status.st_size == append.end else _AppendState.CHANGED
    is_untouched = status.st_ino == append.inode and append.start <= status.st_size <= append.end
    return _AppendState.UNFINISHED if is_untouched else _AppendState.CHANGED


def _is_json_lines(data: bytes) -> bool:
    """Check the content too: after a power cut a file can have its full length but hold zeros."""
    try:
        msgspec.json.Decoder(msgspec.Raw).decode_lines(data)
    except ValueError:
        return False
    return data.endswith(b"\n")


def resolve(root: Path, intent: Intent) -> bool | None:
    """Keep (True) or roll back (False) an interrupted commit. None if its files changed since."""
    found = {_inspect(root, append) for append in intent.appends}
    if found == {_AppendState.WHOLE}:
        for append in intent.appends:  # it may have died just before syncing them
            with (root / append.folder / append.name).open("rb") as file:
                disk.sync(file.fileno())
        return True
    if _AppendState.CHANGED in found:
        return None
    undo(root, intent)
    return False


def undo(root: Path, intent: Intent) -> None:
    for append in intent.appends:
        path = root / append.folder / append.name
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        if status.st_ino == append.inode and status.st_size > append.start:
            disk.truncate(path, append.start)


def trim(file: File) -> None:
    """Remove a partial last line, which was never committed, and the file if that empties it."""
    size = file.path.stat().st_size
    whole = end_of_last_line(file.path, size)
    if whole < size:
        log.warning("removed a partial line of %d bytes from %s", size - whole, file.path)
        disk.truncate(file.path, whole)
    if whole == 0:
        file.path.unlink()
