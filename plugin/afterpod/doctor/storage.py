"""Checks that the archive can be written, and that its size limit fits its disk."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from afterpod.archive import disk, layout
from afterpod.archive.maintain import expiry_plan, failed_logs
from afterpod.archive.maintain.retention_status import RetentionStatus
from afterpod.doctor.findings import Finding, failure, ok, skipped, warning
from afterpod.pipeline import RunSettings
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import size_text

_ROOM_FIX = (
    "raise --max-size and grow the volume, or limit the namespaces that `afterpod usage` shows "
    "to be the largest"
)


def nearest_existing(path: Path) -> Path:
    """Return the path or its nearest existing parent. `run` creates the missing folders."""
    return next(each for each in (path, *path.absolute().parents) if os.path.exists(each))


def check_archive(settings: RunSettings) -> Iterator[Finding]:
    root = settings.writer.archive
    if problem := _try_writing(root) or _try_writing(settings.writer.state_folder):
        yield problem
        return
    if not root.exists():
        yield ok(f"{root} does not exist yet, and can be created")
        return
    try:
        layout.check_format(root)
    except AfterpodError as error:
        yield failure(str(error), "install a newer afterpod, or choose another --archive")
        return
    names = layout.folders(root)
    inner = [root / layout.HIDDEN, *(root / name for name in names)]
    if read_only := [path for path in inner if path.exists() and not os.access(path, os.W_OK)]:
        yield failure(f"cannot write in {read_only[0]}", _chown_fix(root))
    else:
        yield ok(f"{root} can be written and synced, and has {len(names)} folders of records")


def _try_writing(wanted: Path) -> Finding | None:
    path = nearest_existing(wanted)
    if not path.is_dir():
        return failure(f"{path} is not a folder", "move it away, or choose another folder")
    try:
        with tempfile.TemporaryFile(dir=path, prefix=".doctor-", buffering=0) as file:
            file.write(b"\n")
            disk.sync(file.fileno())
    except PermissionError as error:
        fix = _chown_fix(path) if path == wanted else f"create {wanted}, and {_chown_fix(wanted)}"
        return failure(f"cannot write in {path}: {error.strerror}", fix)
    except OSError as error:
        fix = "mount a writable disk with free space there, or choose another folder"
        return failure(f"cannot write in {path}: {error.strerror}", fix)
    return None


def _chown_fix(path: Path) -> str:
    chown = f"chown -R {os.geteuid()}:{os.getegid()} {path}"
    return f"run `{chown}` as root (with the chart, set storage.chown=true)"


def check_disk(settings: RunSettings) -> Iterator[Finding]:
    root, limits = settings.writer.archive, settings.retention
    on_disk = nearest_existing(root)
    if not on_disk.is_dir():
        yield skipped("there is no folder to measure")
        return
    free, floor = expiry_plan.disk_room(on_disk, limits)
    name = settings.writer.writer
    everyones = layout.files(root) if root.is_dir() else ()
    files = [file for file in everyones if failed_logs.owner(file.writer) == name]
    status = RetentionStatus.load(root, name)
    if shortfall := status and status.warning(time.time()):
        yield warning(shortfall, _ROOM_FIX)
    used = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            used += file.path.stat().st_size
    whole = size_text(shutil.disk_usage(on_disk).total)
    room = f"{size_text(free)} of the disk's {whole} is free"
    if free < floor:
        yield failure(
            f"{room}, under --min-free {size_text(floor)}: logs expire early, or senders wait",
            "free some space or grow the volume; `afterpod purge` removes what you name",
        )
        return
    if limits.max_size > used + free - floor:
        yield warning(
            f"--max-size {size_text(limits.max_size)} does not fit, since {room}: "
            "logs will expire before that size is reached",
            f"grow the volume, or lower --max-size to {max((used + free - floor) >> 20, 4)}Mi",
        )
        return
    allowed = f"of {size_text(limits.max_size)}" if limits.max_size else "with no limit"
    text = f"{size_text(used)} used {allowed}; {room}"
    oldest = min((file.day for file in files if file.family == "logs"), default=None)
    text += f"; logs go back to {oldest}" if oldest else ""
    yield ok(text)
