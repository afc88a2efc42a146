"""Puts a writer's files right after a crash. It never cuts an acknowledged line."""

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


class _Found(enum.Enum):
    WHOLE = enum.auto()
    UNFINISHED = enum.auto()
    # The file has had a life since the intent, so the state is older than it is.
    CHANGED = enum.auto()


def _inspect(root: Path, append: Append) -> _Found:
    try:
        file = (root / append.folder / append.name).open("rb")
    except FileNotFoundError:
        return _Found.CHANGED
    with file:
        status = os.fstat(file.fileno())
        file.seek(append.start)
        data = file.read(append.end - append.start)
    if len(data) == append.end - append.start and _is_json_lines(data):
        return _Found.WHOLE if status.st_size == append.end else _Found.CHANGED
    is_untouched = status.st_ino == append.inode and append.start <= status.st_size <= append.end
    return _Found.UNFINISHED if is_untouched else _Found.CHANGED


def _is_json_lines(data: bytes) -> bool:
    """After a power cut a file can have its full length, and zeros in it."""
    try:
        msgspec.json.Decoder(msgspec.Raw).decode_lines(data)
    except ValueError:
        return False
    return data.endswith(b"\n")


def resolve(root: Path, intent: Intent) -> bool | None:
    """Whether the interrupted commit stands, or was cut. None if its files have changed since."""
    found = {_inspect(root, append) for append in intent.appends}
    if found == {_Found.WHOLE}:
        for append in intent.appends:  # it may have died just before syncing them
            disk.cut(root / append.folder / append.name, append.end)
        return True
    if _Found.CHANGED in found:
        return None
    undo(root, intent)
    return False


def undo(root: Path, intent: Intent) -> None:
    for append in intent.appends:
        path = root / append.folder / append.name
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        if status.st_ino == append.inode and status.st_size > append.start:
            disk.cut(path, append.start)


def trim(file: File) -> None:
    """Removes a torn last line, which no commit can have finished, and an empty file."""
    size = file.path.stat().st_size
    whole = end_of_last_line(file.path, size)
    if whole < size:
        log.warning("cut an unfinished line of %d bytes from %s", size - whole, file.path)
        disk.cut(file.path, whole)
    if whole == 0:
        file.path.unlink()
