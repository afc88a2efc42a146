"""Creating, syncing and locking files, with the archive's permissions."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from afterpod.archive import layout
from afterpod.archive.layout import File
from afterpod.runtime import metrics

FILE_MODE = 0o640
# Setgid, so that files take the group that an admin gives the folder.
FOLDER_MODE = 0o2750
# Others may traverse it to reach a namespace folder of their group, but not list it.
TRAVERSE_MODE = 0o2751
PRIVATE_MODE = 0o700
TEMPORARY_SUFFIX = ".draft"

# macOS has no fdatasync.
sync = getattr(os, "fdatasync", os.fsync)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_owner(target: Path | int, like: Path) -> None:
    """Under sudo, give a new file to the owner of `like`, so that the writer can still use it."""
    if os.geteuid() == 0 and (owner := like.stat().st_uid):
        with contextlib.suppress(PermissionError):
            os.chown(target, owner, -1)


def _set_group(target: Path | int, group: int, name: Path) -> None:
    if os.stat(target).st_gid == group:
        return
    try:
        os.chown(target, -1, group)
    except PermissionError:
        advice = "add afterpod's user to that group, or run chmod g+s on the folder"
        metrics.warn("group", f"cannot give {name} to group {group}: {advice}")


def make_folder(folder: Path, mode: int = FOLDER_MODE, group: int | None = None) -> None:
    """Create a folder. An existing one keeps the mode and group that its admin gave it."""
    try:
        folder.mkdir(mode)
    except FileExistsError:
        return
    # Writers under different users share a volume whose group may write.
    parent = folder.parent.stat().st_mode
    if mode != PRIVATE_MODE and parent & stat.S_IWGRP and parent & stat.S_ISGID:
        mode |= stat.S_IWGRP
    if group is not None:
        _set_group(folder, group, folder)
    with contextlib.suppress(PermissionError):  # some network file systems have no modes
        folder.chmod(mode)
    _set_owner(folder, folder.parent)
    sync_folder(folder.parent)


def create(path: Path, flags: int = os.O_EXCL, like: Path | None = None) -> int:
    """Open a file for writing, with the group of the folder `like` (by default, its parent)."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, FILE_MODE)
    try:
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, FILE_MODE)
        _set_group(descriptor, (like or path.parent).stat().st_gid, path)
        _set_owner(descriptor, path.parent)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def temporary_path(path: Path) -> Path:
    """Where a file's replacement is written. It is hidden, so that users' globs skip it."""
    return path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")


def replace_atomically(path: Path, data: bytes, like: Path | None = None) -> None:
    temporary = temporary_path(path)
    try:
        with open(create(temporary, os.O_TRUNC, like), "wb") as file:
            file.write(data)
            file.flush()
            sync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def truncate(path: Path, length: int) -> None:
    with path.open("r+b") as file:
        file.truncate(length)
        sync(file.fileno())


def try_lock(path: Path) -> int | None:
    """Take a lock, held until the descriptor is closed. None if another process has it."""
    descriptor = create(path, flags=0)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, FILE_MODE)
    except PermissionError:  # another user's: reading is enough for a lock, except on NFS
        if not path.exists():
            raise
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def commit_lock(file: File) -> contextlib.AbstractContextManager[None]:
    """Block the commits of the file's writer, so that another process can change its files."""
    for folder in (file.root / layout.HIDDEN, file.root / layout.HIDDEN / "index"):
        make_folder(folder, TRAVERSE_MODE)
    return locked(layout.writer_path(file.root, file.writer, "commit"))


def is_running(root: Path, writer: str) -> bool:
    try:
        with layout.writer_path(root, writer, "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
