"""Reads one container run's files, a block at a time, and ends with its seal or its gap."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Columns, encode
from afterpod.records import EXCLUDED
from afterpod.runtime import times
from afterpod.sources.container_filter import (
    ANNOTATED,
    OWN_OUTPUT,
    STREAMS,
    ContainerFilter,
    excluded_streams,
    is_own_output,
)
from afterpod.sources.ledger import Flaw, Intake, ended_runs
from afterpod.sources.node import proof
from afterpod.sources.node.container_run import (
    PARTIAL_LINE_SECONDS,
    CloseHistory,
    ContainerRun,
    LineReader,
    Lines,
    Segment,
)
from afterpod.sources.node.expected_runs import ExpectedRuns
from afterpod.sources.node.file_watcher import FileWatcher
from afterpod.sources.node.log_files import DamagedLogError, LogFile
from afterpod.sources.node.proof import LastFile, RunStatus

# inotify reports a close shortly before the kernel stops counting the writer.
WRITER_SECONDS = 0.5
# Without file leases, a rotated file that is idle for this long counts as closed.
QUIET_SECONDS = 5
# How long to wait for the watch to report a pod whose files are already gone.
STATUS_SECONDS = 15
# Kubelet creates a static pod's mirror pod before it starts the containers.
MIRROR_SECONDS = 3

IMMEDIATELY = 0.0

# The indexes of `ppid` and `starttime` in /proc/PID/stat, counted from the field after the name.
_PARENT, _START_TICKS = 1, 19
RUNTIME_NAMES = (b"containerd", b"dockerd", b"crio")
# A process has an id in each PID namespace that it is in.
_NESTED = re.compile(rb"\nNSpid:\t\d+\t")

_LATE_LINES = {
    "after-seal": Flaw("reappeared", "its file was written to again after it had been sealed"),
    "missed": Flaw(
        "reappeared", "a rotated file was written to again after its successor was started"
    ),
}


@dataclass(frozen=True)
class TailContext:
    rotation: proof.Rotation
    intake: Intake
    watcher: FileWatcher
    container_filter: ContainerFilter
    expected_runs: ExpectedRuns


class FileTailer:
    def __init__(self, run: ContainerRun, context: TailContext) -> None:
        if run.progress.is_finalized:
            run.start_over()
        self._run, self._progress, self._context = run, run.progress, context
        self._tracker, self._ledger = context.intake.tracker, context.expected_runs.ledger
        self._reader = LineReader(run.progress)
        self._watcher, self._filter = context.watcher, context.container_filter
        self._origin = run.origin
        self._began = time.monotonic()
        self._is_identified = False
        self._excluded: frozenset[str] = frozenset()
        self._current: Segment | None = None
        self._seems_over_since: float | None = None
        self._batch = Batch()

    @property
    def position(self) -> int:
        return self._reader.position

    def step(self, batch: Batch) -> float | None:
        """Read one block. Return the seconds until the next step, or None to wait for a change."""
        self._batch = batch
        if not self._is_identified:
            if self._awaits_mirror():
                return MIRROR_SECONDS / 10
            self._identify()
        unread = self._run.unread
        if self._progress.is_skipped:
            for segment in unread:
                segment.history.is_read = True
            self._progress.is_finalized = True
            return None
        if late := self._progress.late_lines:
            self._progress.late_lines = None
            self._report(_LATE_LINES[late])
        if not unread:
            if not self._run.segments:
                self._report(Flaw("run-missed", "its file was gone before it could be opened"))
            return self._finalize()
        segment = unread[0]
        if segment is not self._current:
            self._start_segment(segment)
        if segment.file is None:
            return self._abandon_segment(segment, _why_lost(segment))
        try:
            due = self._read(segment, segment.file, is_last=len(unread) == 1)
        except DamagedLogError as error:
            if segment.file.has_writer():  # kubelet is still compressing it: see log_files
                return WRITER_SECONDS
            flaw = Flaw("damaged-file", f"a rotated file is damaged: {error}")
            return self._abandon_segment(segment, flaw)
        if not self._reader.open_ended_lines:
            return due
        self._add(self._reader.overdue_partial_lines())
        return PARTIAL_LINE_SECONDS / 2 if due is None else min(due, PARTIAL_LINE_SECONDS / 2)

    def _status(self) -> RunStatus:
        tracked = self._tracker.history.pods.get(self._progress.uid or "")
        if tracked and not self._progress.finished:
            self._progress.finished = proof.finish_time(tracked, self._origin)
        return proof.status_of(tracked, self._origin, self._progress.finished)

    def _awaits_mirror(self) -> bool:
        """Whether to wait for a recreated static pod's new mirror pod to replace the old one."""
        identities, uid = self._tracker.history.identities, self._run.origin.uid or ""
        mirror = identities.by_uid.get(identities.current_uid(uid))
        return bool(
            mirror
            and mirror.uid != uid
            and mirror.gone
            and not self._progress.uid
            and any(segment.file for segment in self._run.unread[:1])
            and time.monotonic() - self._began < MIRROR_SECONDS
        )

    def _identify(self) -> None:
        named = replace(self._run.origin, node=self._context.intake.node)
        self._origin = self._tracker.identify(replace(named, uid=self._progress.uid or named.uid))
        tracked = self._tracker.history.pods.get(self._origin.uid or "")
        if any(s.file and is_own_output(s.file.stat()) for s in self._run.segments):
            self._skip(OWN_OUTPUT)
        if why := self._filter.why_excluded(self._run.origin):  # flags changed
            self._skip(why)
        if tracked is None:
            return
        self._is_identified, self._progress.uid = True, self._origin.uid
        self._context.expected_runs.learn_node(tracked.last.node, self._batch)
        self._excluded = excluded_streams(tracked.first.annotations or {}, named.container or "")
        own = self._tracker.history.identities.by_uid.get(self._filter.own_uid or "")
        if tracked.ignored:
            self._progress.is_skipped = True
        elif own and own.workload_uid and own.workload_uid == tracked.first.workload_uid:
            self._skip(OWN_OUTPUT)
        elif len(self._excluded) == len(STREAMS):
            self._skip(ANNOTATED)
        elif self._excluded and not self._progress.has_gap:
            message = f"the pod's fluentbit.io/exclude annotation excludes {min(self._excluded)}"
            self._report(Flaw(EXCLUDED, message))

    def _skip(self, why: str) -> None:
        if not self._progress.is_skipped:
            self._progress.is_skipped = True
            self._report(Flaw(EXCLUDED, why))
            self._context.expected_runs.note_finalized(self._run, self._origin, self._batch)

    def _start_segment(self, segment: Segment) -> None:
        self._current = segment
        if segment.history.is_started:
            return
        segment.history.is_started = True
        at = self._run.segments.index(segment)
        previous = self._run.segments[at - 1].history if at else None
        first = segment.file.first_time() if segment.file else None
        first_line = proof.unix_time(first)
        finalized_uid, self._progress.finalized_uid = self._progress.finalized_uid, None
        if finalized_uid == self._origin.uid:  # its earlier seal no longer covers the run
            self._report(Flaw("reappeared", "another file appeared after it seemed to have ended"))
        elif flaw := proof.flaw_before(
            segment.history, previous, first_line, self._status(), self._context.rotation
        ):
            self._add(self._reader.flush())
            self._report(flaw, first)

    def _read(self, segment: Segment, file: LogFile, is_last: bool) -> float | None:
        if not file.compressed and (
            file.stat().st_size < self._reader.position
            or segment.fingerprint not in ("", file.fingerprint())
        ):
            self._add(self._reader.finish_file())
            self._add(self._reader.flush())
            self._report(Flaw("truncated", "its file was truncated, perhaps by logrotate"))
            segment.history.fingerprint = file.fingerprint()
            segment.history.closing = CloseHistory()
        self._add(self._reader.read(file))
        if not self._reader.is_at_end:
            return IMMEDIATELY
        closing = segment.history.closing
        has_writer = False if file.compressed else file.has_writer()
        if has_writer:
            return WRITER_SECONDS if closing.closed is not None else None
        # Only a size taken after the writer has gone is final.
        now = file.stat()
        if not file.compressed and now.st_size != self._reader.position:
            return IMMEDIATELY
        is_quiet = closing.size == now.st_size or time.time() - now.st_mtime > QUIET_SECONDS
        if is_last:
            last = LastFile(
                segment.history,
                self._reader.position,
                now.st_mtime,
                segment.is_live,
                segment.is_listed,
                has_writer,
            )
            return self._finish_run(segment, last, is_closed=has_writer is False or is_quiet)
        if has_writer is None and not is_quiet:
            return QUIET_SECONDS
        self._finish_segment(segment)
        return IMMEDIATELY

    def _finish_run(self, segment: Segment, last: LastFile, is_closed: bool) -> float | None:
        status = self._status()
        if status.finished is None:
            runs = self._watcher.folders[self._run.folder]
            if self._is_never_started(last):
                return self._finish_never_started(segment, status, max(runs) > self._run.restart)
            is_replaced = self._run.unlisted_at is not None or max(runs) > self._run.restart
            if not is_replaced or status.is_over is False:
                return None
            self._seems_over_since = self._seems_over_since or time.monotonic()
            left = self._seems_over_since + STATUS_SECONDS - time.monotonic()
            if status.is_over is None and self._tracker.api and left > 0:
                return left
        if not is_closed:
            return QUIET_SECONDS
        # Pending inotify events may change the result.
        if self._watcher.events.has_events():
            self._watcher.process_events()
            return IMMEDIATELY
        flaw = proof.flaw_at_end(last, status, self._context.rotation)
        if flaw and status.finished:  # only then is /proc worth reading
            status = status._replace(runtime_started=runtime_start_time())
            flaw = proof.flaw_at_end(last, status, self._context.rotation)
        self._finish_segment(segment)
        if flaw and not self._progress.has_gap:
            self._report(flaw)
        return self._finalize()

    def _is_never_started(self, last: LastFile) -> bool:
        """Whether this is the empty file that CRI-O leaves when it cannot create a container."""
        tracked = self._tracker.history.pods.get(self._progress.uid or "")
        is_empty = last.size == 0 and len(self._run.segments) == 1 and last.has_writer is False
        return bool(is_empty and tracked and proof.creation_failed(tracked, self._origin))

    def _finish_never_started(
        self, segment: Segment, status: RunStatus, has_successor: bool
    ) -> float | None:
        """Close the run without a gap, once kubelet cannot try again with the same file.

        Kubelet can take its restart count from the names of the log files. An attempt that the
        count includes needs a seal like any run. The last attempt is no run, and gets no record.
        """
        if not has_successor and not status.is_over:
            return None
        counts = ended_runs(self._tracker.history.pods[self._progress.uid or ""])
        is_counted = self._run.restart < counts.get(self._origin.container or "", 0)
        self._finish_segment(segment)
        return self._finalize(is_run=has_successor or is_counted)

    def _finish_segment(self, segment: Segment) -> None:
        is_torn, segment.history.read_size = self._reader.is_within_line, self._reader.position
        self._add(self._reader.finish_file())
        if is_torn:
            self._add(self._reader.flush())
            self._report(Flaw("torn-line", "the runtime stopped in the middle of writing a line"))
        segment.history.fingerprint, segment.history.is_read = segment.fingerprint, True

    def _abandon_segment(self, segment: Segment, flaw: Flaw) -> float:
        self._add(self._reader.finish_file())
        self._add(self._reader.flush())
        self._report(flaw)
        segment.history.is_read = True
        return IMMEDIATELY

    def _finalize(self, is_run: bool = True) -> float | None:
        self._add(self._reader.flush())
        progress = self._progress
        if is_run and not progress.has_gap:
            sealed_at = max(times.now(), progress.last_time or "")
            seal = self._ledger.seal(self._origin, progress.lines, sealed_at, progress.checksum)
            self._batch.add_records([seal])
        progress.is_finalized, progress.finalized_uid = True, self._origin.uid
        self._context.expected_runs.note_finalized(self._run, self._origin, self._batch)
        return None

    def _report(self, flaw: Flaw, to: str | None = None) -> None:
        self._progress.has_gap = True
        since = self._progress.last_time
        self._batch.add_records([self._ledger.gap(self._origin, flaw, since, to)])

    def _add(self, lines: Lines) -> None:
        if self._excluded:
            each = lines.each() if isinstance(lines, Columns) else lines
            lines = [line for line in each if line.stream not in self._excluded]
        if lines:
            encoded = encode(self._origin, lines, self._context.intake.redact)
            self._batch.add_lines(encoded)
            self._progress.lines += encoded.records
            if self._progress.checksum is not None:
                self._progress.checksum += encoded.checksum


def _why_lost(segment: Segment) -> Flaw:
    if segment.history.was_dropped:
        return Flaw("hold-budget", "a file was released unread, to stay within --max-held")
    return Flaw("file-lost", "a file with no hard link was removed while afterpod was down")


def runtime_start_time() -> float | None:
    """Return the Unix time at which the container runtime last started.

    The log folders do not show a restart that happened while afterpod was down. The result is None
    in a pod without `hostPID`.
    """
    found: dict[int, tuple[bytes, int, int]] = {}
    sees_the_nodes = False  # a runtime inside some container says nothing about the node's
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # the process has just exited
            start, _, rest = Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")
            if (name := start.partition(b" (")[2]) in RUNTIME_NAMES:
                sees_the_nodes |= not _NESTED.search(Path(f"/proc/{process}/status").read_bytes())
                fields = rest.split()
                found[int(process)] = name, int(fields[_PARENT]), int(fields[_START_TICKS])
    # A child that is about to run a shim or a plugin still has the runtime's name.
    names = {process: name for process, (name, _, _) in found.items()}
    ticks = [started for name, parent, started in found.values() if names.get(parent) != name]
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + max(ticks) / os.sysconf("SC_CLK_TCK") if ticks and sees_the_nodes else None
