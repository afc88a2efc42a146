"""Expires files by age, size and free disk, and makes the gaps for them. Every call blocks."""

import contextlib
import heapq
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from afterpod.archive import disk, layout
from afterpod.archive.layout import File
from afterpod.archive.output_cursor import CURSORS, Cursor, cursor_key
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.write.writer import Writer
from afterpod.archive.write.writer_settings import IMPORT_WRITER, RetentionSettings
from afterpod.records import UNSENT, Gap
from afterpod.runtime import metrics, times

# Expiry starts at the first share of --max-size and goes down to the second, so that what is
# written meanwhile still fits.
EXPIRE_AT, EXPIRE_TO = 0.9, 0.8
# Within this share of the budget, Events and endings outlive all logs.
EVENTS_SHARE = 0.5
DEFAULT_MIN_FREE = 1 << 30
SMALL_DISK_SHARE = 0.05
# Freed beyond --min-free, as a share of it, for the same reason.
FREE_MARGIN = 0.25


class StoredFile(NamedTuple):
    file: File
    size: int  # with its index
    written: float


@dataclass
class ExpiryPlan:
    expiring: dict[StoredFile, str] = field(
        default_factory=dict
    )  # each with the flag that requires it
    used: int = 0  # bytes, once those are deleted
    free: int = 0
    min_free: int = 0


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _stored(files: Iterable[File]) -> list[StoredFile]:
    found = []
    for file in files:
        with contextlib.suppress(FileNotFoundError, ValueError):
            status = file.path.stat()
            # Copying an archive resets modification times, but not the names.
            end_of_day = times.from_text(f"{file.day}T23:59:59Z") / times.SECOND
            found.append(
                StoredFile(
                    file, status.st_size + _size(file.index_path), min(status.st_mtime, end_of_day)
                )
            )
    return found


def disk_room(folder: Path, limits: RetentionSettings) -> tuple[int, int]:
    """Free bytes, and how many must stay free."""
    usage = shutil.disk_usage(folder)
    metrics.FREE_BYTES.set(usage.free)
    default = min(DEFAULT_MIN_FREE, int(usage.total * SMALL_DISK_SHARE))
    return usage.free, default if limits.min_free is None else limits.min_free


def changeable_files(root: Path) -> list[File]:
    """List the files, except in folders that cannot be written, and report those folders.

    Their files do not count toward --max-size either, or they would displace everyone else's.
    """
    folders = layout.folders(root)
    stuck = [f for f in folders if not os.access(root / f, os.R_OK | os.W_OK | os.X_OK)]
    if stuck := [folder for folder in stuck if (root / folder).exists()]:
        problem = f"cannot write the folder of {', '.join(stuck)}, so its files do not expire"
        metrics.failing("folders", problem)
    else:
        metrics.working("folders")
    return list(layout.files(root, [folder for folder in folders if folder not in stuck]))


def make_plan(writer: Writer) -> ExpiryPlan:
    limits = writer.retention
    all_files = changeable_files(writer.root)
    own = _stored(file for file in all_files if file.writer == writer.name)
    state = writer.settings.state_folder
    plan = ExpiryPlan(
        {},
        sum(s.size for s in own) + sum(map(_size, state.glob("*"))),
        *disk_room(writer.root, limits),
    )

    def expire(stored: StoredFile, reason: str) -> None:
        plan.expiring[stored] = reason
        plan.free += stored.size
        plan.used -= stored.size * (stored.file.writer == writer.name)

    others = _of_absent_writers(writer, all_files) if limits.expire_absent_writers else []
    if limits.max_age:
        for stored in (*own, *others):
            if time.time() - stored.written > limits.max_age:
                expire(stored, "max-age")

    def evict(reason: str, among: Iterable[StoredFile], is_needed: Callable[[], bool]) -> None:
        candidates = _fairest_order([s for s in among if s not in plan.expiring])
        while is_needed() and (candidate := next(candidates, None)):
            expire(candidate, reason)

    logs = [stored for stored in own if stored.file.family == "logs"]
    events = [stored for stored in own if stored.file.family == "events"]
    if 0 < limits.max_size * EXPIRE_AT < plan.used:
        goal = limits.max_size * EXPIRE_TO
        # Only a flood of Events goes before logs do, or it would push out everyone's logs.
        excess = (
            sum(s.size for s in events if s not in plan.expiring) - limits.max_size * EVENTS_SHARE
        )
        without_excess = max(plan.used - excess, goal)
        evict("max-size", events, lambda: plan.used > without_excess)
        evict("max-size", logs, lambda: plan.used > goal)
        evict("max-size", events, lambda: plan.used > goal)
    if plan.free < plan.min_free * (1 + FREE_MARGIN / 2):
        logs += [stored for stored in others if stored.file.family == "logs"]
        evict("min-free", logs, lambda: plan.free < plan.min_free * (1 + FREE_MARGIN))
        # Endings are small and matter most: delete them only if that really frees the disk.
        if plan.free + sum(s.size for s in own if s not in plan.expiring) / 2 > plan.min_free:
            evict("min-free", events, lambda: plan.free < plan.min_free)
    return plan


def _fairest_order(files: list[StoredFile]) -> Iterator[StoredFile]:
    """Repeatedly pick the oldest file of the namespace that uses the most space."""
    queues: dict[str, list[StoredFile]] = {}
    for stored in sorted(files, key=lambda s: s.file.place, reverse=True):
        queues.setdefault(stored.file.folder, []).append(stored)
    largest = [(-sum(stored.size for stored in queue), folder) for folder, queue in queues.items()]
    heapq.heapify(largest)
    while largest:
        size, folder = heapq.heappop(largest)
        yield (stored := queues[folder].pop())
        if queues[folder]:
            heapq.heappush(largest, (size + stored.size, folder))


def _of_absent_writers(writer: Writer, files: list[File]) -> list[StoredFile]:
    others = {file.writer for file in files} - {writer.name, IMPORT_WRITER}
    absent = {name for name in others if not disk.is_running(writer.root, name)}
    return _stored(file for file in files if file.writer in absent)


def _close_expiring(writer: Writer, plan: ExpiryPlan) -> None:
    """Close the files that will expire, so that none grows after its gap was made."""
    with writer.commits_paused():
        for stored in plan.expiring:
            current = writer.open_files.get(stored.file.stream)
            if current and current.file == stored.file:
                writer.close_file(stored.file.stream)


def gaps_of(writer: Writer, plan: ExpiryPlan, cursors: dict[str, bytes]) -> list[Gap]:
    """Make a gap for each stream and reason. Age gives none, unless an output had yet to send."""
    lost: dict[tuple[layout.Stream, str, str], list[index.Block]] = {}
    for stored, reason in plan.expiring.items():
        file = stored.file
        has_outputs = file.writer == writer.name and any(
            file.family in f for f in writer.outputs.values()
        )
        if reason == "max-age" and not has_outputs:
            continue
        blocks = _blocks(file)
        if reason != "max-age":
            lost.setdefault(
                (file.stream, reason, f"were deleted to keep within --{reason}"), []
            ).extend(blocks)
        for name, families in writer.outputs.items() if has_outputs else ():
            cursor = Cursor.restored(cursors.get(cursor_key(name, file.stream)))
            if file.family in families and cursor.place <= file.place:
                sent = cursor.offset_in(file)
                unsent = [b for b in blocks if b.offset + b.length > sent]
                what = f"were deleted by --{reason} before the output `{name}` had sent them"
                lost.setdefault((file.stream, UNSENT, what), []).extend(unsent)
    return [_gap(*why, blocks) for why, blocks in lost.items() if blocks]


def _blocks(file: File) -> list[index.Block]:
    blocks: list[index.Block] = []
    with contextlib.suppress(FileNotFoundError, DamagedFileError), FileReader(file) as reader:
        blocks.extend(reader.all_blocks())
    return blocks


def _gap(stream: layout.Stream, reason: str, what: str, blocks: list[index.Block]) -> Gap:
    first, last = min(block.first for block in blocks), max(block.last for block in blocks)
    pods = {pod for block in blocks for pod in block.each_key("pod")}
    records = "log lines" if stream.family == "logs" else "Events and endings"
    message = f"{records} of {stream.folder} from {first[:19]}Z to {last[:19]}Z {what}"
    metrics.dropped(reason, message)
    return Gap(
        time=times.now(),
        namespace=stream.folder,
        message=message,
        reason=reason,
        from_=first,
        to=last,
        files=stream.family,
        pods=sorted(pods) or None,
    )


def remove(file: File) -> None:
    # The plain form first: it can be a stale part of the compressed one.
    for form in sorted((file, file.other_form)):
        form.path.unlink(missing_ok=True)
    for path in (file.index_path, file.other_form.index_path, file.purged_ranges_path):
        path.unlink(missing_ok=True)


def delete_files(writer: Writer, plan: ExpiryPlan) -> None:
    for stored in plan.expiring:
        with writer.commits_paused():
            remove(stored.file)


def prepare(writer: Writer) -> tuple[ExpiryPlan, list[Gap]]:
    """Choose the files to delete, and make the gaps that should be committed first."""
    plan = make_plan(writer)
    if not plan.expiring:
        return plan, []
    _close_expiring(writer, plan)
    with contextlib.suppress(OSError):
        writer.apply_intent()
    return plan, gaps_of(writer, plan, writer.positions(CURSORS))


def expire_unopened(writer: Writer) -> None:
    """Make room on a disk that is too full to open the state. The gaps are committed afterwards."""
    plan = make_plan(writer)
    writer.notices += gaps_of(writer, plan, {})
    delete_files(writer, plan)
