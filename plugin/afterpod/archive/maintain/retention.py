"""Carries out expiry plans: makes their gaps, and deletes their files. Every call blocks."""

import contextlib
import os
import sys
from collections.abc import Mapping

from afterpod.archive import layout
from afterpod.archive.layout import File
from afterpod.archive.maintain import failed_logs
from afterpod.archive.maintain.expiry_plan import (
    CLOCK_JUMP,
    MAX_AGE,
    MIN_FREE,
    ExpiryPlan,
    StoredFile,
)
from afterpod.archive.maintain.pending_gaps import PendingGaps
from afterpod.archive.output_cursor import CURSORS, Cursor, cursor_key
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.write.writer import Writer
from afterpod.records import UNSENT, Gap
from afterpod.runtime import metrics, times

# The name of the output of --emit-to.
RELAY = "emit"


def gaps_of(writer: Writer, plan: ExpiryPlan, cursors: dict[str, bytes]) -> list[Gap]:
    """Make a gap for each stream and reason. Age gives none, unless an output had yet to send."""
    lost: dict[tuple[layout.Stream, str, str], list[index.Block]] = {}
    alarming = {s.file.stream for s in plan.expiring.keys() - plan.expected}
    for stored, reason in plan.expiring.items():
        file = stored.file
        if reason != MAX_AGE:
            what = f"were deleted to keep within --{reason}"
            if reason == CLOCK_JUMP:
                what = "expired because afterpod was stopped for long, or its clock is ahead"
            lost.setdefault((file.stream, reason, what), []).extend(_blocks(stored))
        for name, families in writer.outputs.items():
            if file.writer == writer.name and file.family in families:
                flag = MAX_AGE if reason == CLOCK_JUMP else reason
                what = f"were deleted by --{flag} before the output `{name}` had sent them"
                unsent = _unsent(stored, cursors.get(cursor_key(name, file.stream)))
                lost.setdefault((file.stream, UNSENT, what), []).extend(unsent)
    gaps = {why: _gap(*why, blocks) for why, blocks in lost.items() if blocks}
    for (stream, reason, _), gap in gaps.items():
        if reason != CLOCK_JUMP or stream in alarming:
            metrics.dropped(reason, gap.message)
    return list(gaps.values())


def _unsent(stored: StoredFile, saved_cursor: bytes | None) -> list[index.Block]:
    cursor, sent = Cursor.restored(saved_cursor), 0
    if cursor.place > stored.file.place:
        return []
    with contextlib.suppress(OSError):  # its list of purges is unreadable
        sent = cursor.offset_in(stored.file)
    return [block for block in _blocks(stored) if block.offset + block.length > sent]


def _blocks(stored: StoredFile) -> list[index.Block]:
    blocks: list[index.Block] = []
    try:
        with FileReader(stored.file) as reader:
            blocks.extend(reader.all_blocks())
    except (FileNotFoundError, DamagedFileError):
        pass
    except OSError:
        # It cannot be read, so its name is all there is to go by: that day, and any pod.
        day = stored.file.day
        span = f"{day}T00:00:00.000000000Z", f"{day}T23:59:59.999999999Z"
        blocks.append(index.Block(0, sys.maxsize, 0, stored.size, 0, *span, keys=b""))
    return blocks


def _gap(stream: layout.Stream, reason: str, what: str, blocks: list[index.Block]) -> Gap:
    first, last = min(block.first for block in blocks), max(block.last for block in blocks)
    pods = {pod for block in blocks for pod in block.each_key("pod")}
    if not all(block.keys for block in blocks):
        pods.clear()
    records = "log lines" if stream.family == "logs" else "Events and endings"
    message = f"{records} of {stream.folder} from {first[:19]}Z to {last[:19]}Z {what}"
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
    for path in (file.index_path, file.other_form.index_path, *file.purged_ranges_paths):
        path.unlink(missing_ok=True)


def delete_files(writer: Writer, plan: ExpiryPlan) -> frozenset[File]:
    """Return the files that could not be deleted. The others go anyway, since they have gaps."""
    left = {}
    for file in (*plan.undeleted, *(stored.file for stored in plan.expiring)):
        with writer.commits_paused():
            try:
                remove(file)
            except OSError as error:
                problem = f"cannot delete {error.filename}: {error.strerror}"
                if os.path.lexists(file.path):
                    left[file] = problem
                else:
                    metrics.warn("index", problem)
    if left:
        metrics.failing("files", f"{min(left.values())} ({len(left):,} expired in all)")
    else:
        metrics.working("files")
    return frozenset(left)


def prepare(
    writer: Writer,
    undeleted: frozenset[File] = frozenset(),
    find_failed: failed_logs.FindFailed | None = None,
    relayed_until: Mapping[layout.Family, float | None] | None = None,
) -> tuple[ExpiryPlan, list[Gap]]:
    """Choose the files to delete, and make the gaps that should be committed first.

    The `undeleted` files of the last pass are tried again, with no second gap. Unsent files stay,
    also those from before a start without --emit-to, whose time is in `relayed_until`.
    """
    cursors = writer.positions(f"{CURSORS}{RELAY}/")

    def awaits_relay(stored: StoredFile) -> bool:
        file = stored.file
        was_relayed = stored.written < ((relayed_until or {}).get(file.family) or 0)
        is_relayed = was_relayed or file.family in writer.outputs.get(RELAY, ())
        cursor = cursors.get(cursor_key(RELAY, file.stream))
        return file.writer == writer.name and is_relayed and bool(_unsent(stored, cursor))

    plan = ExpiryPlan(writer, undeleted)
    plan.apply_ages(awaits_relay, find_failed)
    plan.apply_sizes(may_compress=True)
    if not plan.expiring:
        return plan, []
    writer.close_files([stored.file for stored in plan.expiring])
    with contextlib.suppress(OSError):
        writer.apply_intent()
    return plan, gaps_of(writer, plan, writer.positions(CURSORS))


def save_gaps(writer: Writer, plan: ExpiryPlan, gaps: list[Gap], pending: PendingGaps) -> list[Gap]:
    """Put the gaps on disk, and return those that fit. The plan keeps the files of the others."""
    streams = list(dict.fromkeys((gap.namespace, gap.files) for gap in gaps))
    while gaps:
        try:
            pending.add(gaps)
            break
        except OSError as error:
            metrics.warn("gaps", f"files stay until there is room for their gaps: {error}")
            streams, left = streams[: len(streams) // 2], streams[len(streams) // 2 :]
            gaps = [gap for gap in gaps if (gap.namespace, gap.files) in streams]
            for stored in [each for each in plan.expiring if each.file.stream in left]:
                plan.keep(stored)
    return gaps


def expire_unopened(writer: Writer) -> None:
    """Make room on a disk that is too full to open the state. The gaps are committed afterwards."""
    plan = ExpiryPlan(writer)
    plan.apply_ages(awaits_relay=lambda _: False, find_failed=None)
    plan.apply_sizes(may_compress=False)
    # Without the cursors any file may be unsent, so an old one gets a gap too.
    plan.expiring |= {stored: MIN_FREE for stored, why in plan.expiring.items() if why == MAX_AGE}
    save_gaps(writer, plan, gaps_of(writer, plan, {}), PendingGaps(writer.root, writer.name))
    delete_files(writer, plan)
