"""Takes one run from its first byte to its seal or its gap, a step at a time."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from afterpod.archive.write.batch import Batch
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Columns, Line, encode
from afterpod.records import EXCLUDED
from afterpod.sources.intake import Intake
from afterpod.sources.node import containerd, proof, statuses
from afterpod.sources.node.container_filter import STREAMS, Choice, excluded_streams, is_own_output
from afterpod.sources.node.container_run import Closing, ContainerRun, Progress, Segment
from afterpod.sources.node.expected_runs import Accounts
from afterpod.sources.node.file_watcher import FileWatcher
from afterpod.sources.node.line_reader import PIECE_SECONDS, LineReader, Lines
from afterpod.sources.node.log_files import DamagedFileError, LogFile
from afterpod.sources.node.node_settings import NodeLogSettings
from afterpod.sources.node.proof import Flaw, LastFile, RunStatus

# The kernel reports a closing just before it counts the writer as gone.
WRITER_SECONDS = 0.5
# Where the kernel will not say, a rotated file that is quiet for this long has no writer.
QUIET_SECONDS = 5
# A pod that the watch has not heard of, although its files are gone, is waited for this long.
STATUS_SECONDS = 15
# Kubelet makes a static pod's mirror in the API before it starts the containers.
MIRROR_SECONDS = 3

AT_ONCE = 0.0

_LATE_LINES = {
    "after-seal": Flaw("reappeared", "its file was written to again after it had been sealed"),
    "missed": Flaw("reappeared", "a rotated file was written to again after the next was begun"),
}


@dataclass(frozen=True)
class Context:
    settings: NodeLogSettings
    intake: Intake
    finder: FileWatcher
    choice: Choice
    accounts: Accounts


class FileTailer:
    def __init__(self, run: ContainerRun, context: Context) -> None:
        if run.progress.is_settled:
            _start_over(run)
        self._run, self._progress, self._context = run, run.progress, context
        self._tracker = context.intake.tracker
        self._cursor = LineReader(run.progress)
        self._origin = run.origin
        self._began = time.monotonic()
        self._is_identified = False
        self._excluded: frozenset[str] = frozenset()
        self._entered: Segment | None = None
        self._seems_over_since: float | None = None
        self._batch = Batch()

    @property
    def position(self) -> int:
        return self._cursor.position

    def step(self, batch: Batch) -> float | None:
        """Gives the seconds until the next step is due, or None if that takes some change."""
        self._batch = batch
        if not self._is_identified:
            if self._awaits_mirror():
                return MIRROR_SECONDS / 10
            self._identify()
        unread = self._run.unread
        if self._progress.is_skipped:
            for segment in unread:
                segment.facts.is_read = True
            self._progress.is_settled = True
            return None
        if late := self._progress.late_lines:
            self._progress.late_lines = None
            self._report(_LATE_LINES[late])
        if not unread:
            if not self._run.segments:
                self._report(Flaw("run-missed", "its file was gone before it could be opened"))
            return self._settle()
        segment = unread[0]
        if segment is not self._entered:
            self._enter(segment)
        if segment.file is None:
            return self._give_up(segment, _why_lost(segment))
        try:
            due = self._read(segment, segment.file, is_last=len(unread) == 1)
        except DamagedFileError as error:
            if segment.file.has_writer():  # kubelet renames it before it has written the end
                return WRITER_SECONDS
            return self._give_up(segment, Flaw("damaged-file", f"a rotated file is bad: {error}"))
        if not self._progress.pieces:
            return due
        self._add(self._cursor.overdue_pieces())
        return PIECE_SECONDS / 2 if due is None else min(due, PIECE_SECONDS / 2)

    def _story(self) -> TrackedPod | None:
        return self._tracker.history.stories.get(self._progress.uid or "")

    def _status(self) -> RunStatus:
        story = self._story()
        if story and not self._progress.finished:
            self._progress.finished = statuses.finish_of(story, self._origin)
        return statuses.status_of(story, self._origin, self._progress.finished)

    def _awaits_mirror(self) -> bool:
        """A static pod that is made again is at first known only as its deleted predecessor."""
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
        story = self._tracker.history.stories.get(self._origin.uid or "")
        if any(s.file and is_own_output(s.file.stat()) for s in self._run.segments):
            self._skip("it is afterpod's own output")
        if why := self._context.choice.why_excluded(self._run.origin):  # the flags have changed
            self._skip(why)
        if story is None:
            return
        self._is_identified, self._progress.uid = True, self._origin.uid
        self._context.accounts.learn_node(story.last.node, self._batch)
        self._excluded = excluded_streams(story.first.annotations or {}, named.container or "")
        own = self._tracker.history.identities.by_uid.get(self._context.choice.own_uid or "")
        if story.ignored:
            self._progress.is_skipped = True
        elif own and own.workload_uid and own.workload_uid == story.first.workload_uid:
            self._skip("it is afterpod's own output")
        elif len(self._excluded) == len(STREAMS):
            self._skip("the pod's fluentbit.io/exclude annotation leaves it out")
        elif self._excluded and not self._progress.has_gap:
            message = f"the pod's fluentbit.io/exclude annotation leaves out {min(self._excluded)}"
            self._report(Flaw(EXCLUDED, message))

    def _skip(self, why: str) -> None:
        if not self._progress.is_skipped:
            self._progress.is_skipped = True
            self._report(Flaw(EXCLUDED, why))
            self._context.accounts.note_settled(self._run, self._origin, self._batch)

    def _enter(self, segment: Segment) -> None:
        self._entered = segment
        if segment.facts.is_entered:
            return
        segment.facts.is_entered = True
        at = self._run.segments.index(segment)
        previous = self._run.segments[at - 1].facts if at else None
        first = segment.file.first_time() if segment.file else None
        settled_uid, self._progress.settled_uid = self._progress.settled_uid, None
        if settled_uid == self._origin.uid:  # so a seal that it has no longer covers it
            self._report(Flaw("reappeared", "another file appeared after it seemed to have ended"))
        elif flaw := proof.flaw_before(
            segment.facts, previous, statuses.seconds(first), self._status(), self._context.settings
        ):
            self._add(self._cursor.last_words())
            self._report(flaw, first)

    def _read(self, segment: Segment, file: LogFile, is_last: bool) -> float | None:
        if not file.compressed and (
            file.stat().st_size < self._cursor.position or segment.mark not in ("", file.mark())
        ):
            self._add(self._cursor.leave_file())
            self._add(self._cursor.last_words())
            self._report(Flaw("truncated", "its file was truncated, perhaps by logrotate"))
            segment.facts.mark, segment.facts.closing = file.mark(), Closing()
        self._add(self._cursor.read(file))
        if not self._cursor.is_at_end:
            return AT_ONCE
        closing = segment.facts.closing
        has_writer = False if file.compressed else file.has_writer()
        if has_writer:
            return WRITER_SECONDS if closing.closed is not None else None
        # Only a size taken after the writer has gone is final.
        now = file.stat()
        if not file.compressed and now.st_size != self._cursor.position:
            return AT_ONCE
        is_quiet = closing.size == now.st_size or time.time() - now.st_mtime > QUIET_SECONDS
        if is_last:
            last = LastFile(
                segment.facts,
                self._cursor.position,
                now.st_mtime,
                segment.is_live,
                segment.is_listed,
                has_writer,
            )
            return self._conclude(segment, last, is_closed=has_writer is False or is_quiet)
        if has_writer is None and not is_quiet:
            return QUIET_SECONDS
        self._leave(segment)
        return AT_ONCE

    def _conclude(self, segment: Segment, last: LastFile, is_closed: bool) -> float | None:
        status = self._status()
        if status.finished is None:
            runs = self._context.finder.folders[self._run.folder]
            is_replaced = self._run.unlisted_at is not None or max(runs) > self._run.restart
            if not is_replaced or status.is_over is False:
                return None
            self._seems_over_since = self._seems_over_since or time.monotonic()
            left = self._seems_over_since + STATUS_SECONDS - time.monotonic()
            if status.is_over is None and self._tracker.api and left > 0:
                return left
        if not is_closed:
            return QUIET_SECONDS
        # What the kernel has queued meanwhile may change the picture.
        if self._context.finder.events.has_events():
            self._context.finder.catch_up()
            return AT_ONCE
        if status.finished and not last.facts.closing.witnessed:
            status = status._replace(runtime_started=containerd.latest_start())
        flaw = proof.flaw_at_end(last, status, self._context.settings)
        self._leave(segment)
        if flaw and not self._progress.has_gap:
            self._report(flaw)
        return self._settle()

    def _leave(self, segment: Segment) -> None:
        is_torn, segment.facts.read_size = self._cursor.is_within_line, self._cursor.position
        self._add(self._cursor.leave_file())
        if is_torn:
            self._add(self._cursor.last_words())
            self._report(Flaw("torn-line", "the runtime stopped in the middle of writing a line"))
        segment.facts.mark, segment.facts.is_read = segment.mark, True

    def _give_up(self, segment: Segment, flaw: Flaw) -> float:
        self._add(self._cursor.leave_file())
        self._add(self._cursor.last_words())
        self._report(flaw)
        segment.facts.is_read = True
        return AT_ONCE

    def _settle(self) -> float | None:
        self._add(self._cursor.last_words())
        progress = self._progress
        if not progress.has_gap:
            record = statuses.seal(self._tracker, self._origin, progress.lines, progress.last_time)
            self._batch.add_records([record])
        progress.is_settled, progress.settled_uid = True, self._origin.uid
        self._context.accounts.note_settled(self._run, self._origin, self._batch)
        return None

    def _report(self, flaw: Flaw, to: str | None = None) -> None:
        self._progress.has_gap = True
        since = self._progress.last_time
        self._batch.add_records([statuses.gap(self._tracker, self._origin, flaw, since, to)])

    def _add(self, lines: Lines) -> None:
        if self._excluded:
            lines = [line for line in _each(lines) if line.stream not in self._excluded]
        if lines:
            encoded = encode(self._origin, lines, self._context.intake.redact)
            self._batch.add_lines(encoded)
            self._progress.lines += encoded.records


def _start_over(run: ContainerRun) -> None:
    """A static pod that is made again has the same folder, and counts its runs from 0."""
    run.segments = [s for s in run.segments if s.is_listed or not s.facts.is_read]
    run.progress.is_settled = False
    if not run.progress.is_skipped:
        run.progress = Progress(settled_uid=run.progress.settled_uid)


def _why_lost(segment: Segment) -> Flaw:
    if segment.facts.was_dropped:
        return Flaw("hold-budget", "a file was let go before it was archived, to keep --max-held")
    return Flaw("file-lost", "a file that was not linked went while afterpod was down")


def _each(lines: Lines) -> list[Line]:
    return lines.each() if isinstance(lines, Columns) else lines
