"""Steps each run's tailer in turn, and commits the lines together with their offsets."""

import asyncio
import contextlib
import time
from functools import partial

from afterpod.archive.write.batch import Batch
from afterpod.records import Exit, Pod, Record
from afterpod.runtime import metrics
from afterpod.runtime.tasks import until_first_ends, wait_for
from afterpod.sources.node import proof
from afterpod.sources.node.container_run import ContainerRun, Segment
from afterpod.sources.node.expected_runs import log_folder_of
from afterpod.sources.node.file_tailer import IMMEDIATELY, FileTailer, TailContext
from afterpod.sources.node.file_watcher import (
    IN_DONT_FOLLOW,
    IN_MODIFY,
    IN_ONESHOT,
    IN_Q_OVERFLOW,
    Inotify,
)

RUNS = "node/run/"
FORGOTTEN = "node/forgotten"

# With no backlog, wait this long between batches, so that single lines do not cost an fsync each.
GATHER_SECONDS = 0.05
# Files that only grow are read together, this often at most. A turn and a commit cost as much as
# thousands of lines. Anything else that happens to a run, such as its end, does not wait for this.
TRICKLE_SECONDS = 0.9
BATCH_BYTES = 2 << 20
# Other tasks get to run after this much reading.
YIELD_SECONDS = 0.002
# The first lines wait this long for the list of pods, whose labels and annotations they need.
FIRST_LIST_SECONDS = 10
# While the watch fails or lags, nothing says whether a new pod's logs are excluded. They stay held
# and unread for this long, so that a lasting failure cannot cost them.
WATCH_OUTAGE_SECONDS = 600
# A finalized run is remembered for this long after its files were removed.
REMEMBER_SECONDS = 5
# For a file that cannot be watched or read.
RETRY_SECONDS = 1


class TailScheduler:
    def __init__(self, context: TailContext) -> None:
        self._context, self._watcher = context, context.watcher
        self._committer, self._tracker = context.intake.committer, context.intake.tracker
        self._due: dict[ContainerRun, None] = {}  # in the order of their turns
        self._has_due = asyncio.Event()
        self._has_backlog = False
        self._ledger = context.expected_runs.ledger
        self._tailers: dict[ContainerRun, FileTailer] = {}
        self._timers: dict[ContainerRun, asyncio.TimerHandle] = {}
        self._pod_waits: dict[ContainerRun, asyncio.Task[None]] = {}
        self._saved: dict[ContainerRun, int] = {}  # a hash of what was last submitted
        self._batch = Batch()
        self._batch_bytes = 0  # of its records. `size_of` is too slow for each turn.
        self._read_segments: list[Segment] = []  # to be released when the batch is committed
        # The runtime writes line by line, so each watch is one-shot and is set again at the end
        # of the file. A separate inotify queue keeps them from displacing events about new files.
        self._growth = Inotify()
        self._growing: dict[int, ContainerRun] = {}
        self._trickling: dict[ContainerRun, None] = {}  # to be read at the next tick
        self._has_trickling = asyncio.Event()
        self._before_list = {run.name for run in self._watcher.runs()}  # the first list has theirs

    async def run(self) -> None:
        self._restore()
        self._watcher.changed = self._wake
        self._tracker.listeners.append(self._on_records)
        try:
            await wait_for(self._tracker.started, FIRST_LIST_SECONDS)
            self._context.expected_runs.check_all(self._batch)
            self._submit()
            loops = self._take_turns(), self._notice_growth(), self._prune_periodically()
            await until_first_ends([*loops, self._tick(), self._ledger.repeat_announcement()])
        finally:
            for run in self._watcher.runs():  # save what was observed since their last turn
                self._save(run)
            self._submit()

    def _restore(self) -> None:
        """Match the saved state of each run with the files that are there now."""
        positions = self._committer.writer.positions
        saved = positions(RUNS)
        forgotten = float(positions(FORGOTTEN).get(FORGOTTEN, b"0"))
        self._watcher.process_events()
        for run in self._watcher.runs():
            if RUNS + run.name not in saved and run.was_taken_by_another(forgotten):
                self._watcher.forget(run)
        for key, encoded in saved.items():
            folder, _, name = key.removeprefix(RUNS).rpartition("/")
            if known := self._watcher.run_of(folder, int(name.removesuffix(".log"))):
                spare = known.resume(encoded)
                for segment in spare + [each for each in known.segments if each.history.is_read]:
                    self._watcher.release(segment)
        self._watcher.rescan()
        for run in self._watcher.runs():
            self._save(run)
            self._wake(run)
        self._submit()
        self._ledger.announce()

    def _wake(self, run: ContainerRun) -> None:
        self._due[run] = None
        self._has_due.set()

    async def _notice_growth(self) -> None:
        while True:
            await self._growth.wait()
            for watch, mask, _ in self._growth.take_events():
                if mask & IN_Q_OVERFLOW:
                    for each in self._growing.values():
                        self._wake(each)
                elif run := self._growing.pop(watch, None):
                    # A first line identifies its file, and a finalized run's file is not held.
                    is_routine = run in self._tailers and self._tailers[run].position
                    (self._wake_at_tick if is_routine else self._wake)(run)

    def _wake_at_tick(self, run: ContainerRun) -> None:
        self._trickling[run] = None
        self._has_trickling.set()

    async def _tick(self) -> None:
        """Wake the trickling runs together. With none, no timer runs."""
        while True:
            await self._has_trickling.wait()
            self._has_trickling.clear()
            runs, self._trickling = self._trickling, {}
            for run in runs:
                self._wake(run)
            await asyncio.sleep(TRICKLE_SECONDS)

    def _on_records(self, records: list[Record]) -> None:
        """Handle pod updates. Submit at once, so that a status and its effects share a commit."""
        expected_runs = self._context.expected_runs
        pods = {
            record.uid
            for record in records
            if isinstance(record, Pod | Exit)
            and (expected_runs.is_here(record.node) or not self._ledger.node)
        }
        if pods:
            self._watcher.process_events()
        for tracked in filter(None, (self._tracker.history.pods.get(uid or "") for uid in pods)):
            for container in tracked.last.containers:
                runs = self._watcher.folders.get(f"{log_folder_of(tracked)}/{container.name}", {})
                for run in runs.values():
                    expected_runs.learn_node(tracked.last.node, self._batch)
                    if not run.progress.finished and run.progress.uid in (None, tracked.first.uid):
                        run.progress.finished = proof.finish_time(tracked, run.origin)
                        self._save(run)
                    self._wake(run)
            expected_runs.check(tracked, self._batch)
        self._submit()

    async def _take_turns(self) -> None:
        yielded_at = 0.0
        while True:
            await self._has_due.wait()
            self._has_due.clear()
            self._has_backlog = False
            for run in list(self._due):
                if self._batch_bytes >= BATCH_BYTES or not self._committer.has_room():
                    self._submit()
                await self._committer.room()
                del self._due[run]
                self._turn(run)
                if time.monotonic() - yielded_at > YIELD_SECONDS:
                    await asyncio.sleep(0)
                    yielded_at = time.monotonic()
            if not self._has_backlog:
                self._submit()
                await asyncio.sleep(GATHER_SECONDS)

    def _turn(self, run: ContainerRun) -> None:
        if timer := self._timers.pop(run, None):
            timer.cancel()
        self._trickling.pop(run, None)
        if run in self._pod_waits:
            return
        if self._committer.is_blocked(run.origin.namespace):  # its files stay held meanwhile
            loop = asyncio.get_running_loop()
            self._timers[run] = loop.call_later(RETRY_SECONDS, self._wake, run)
            return
        if run.progress.is_finalized and not run.unread:
            self._await_late_lines(run)
            return
        if run not in self._tailers:
            may_wait = self._tracker.is_worth_waiting_for(run.origin) or self._may_be_excluded(run)
            if may_wait and not run.progress.is_finalized:
                self._save(run)
                self._pod_waits[run] = asyncio.create_task(self._wait_for_pod(run))
                return
            self._tailers[run] = FileTailer(run, self._context)
        unread, lines, parts = run.unread, run.progress.lines, len(self._batch.encoded)
        try:
            due = self._tailers[run].step(self._batch)
        except OSError as error:
            metrics.warn("node-logs", f"cannot read {run.name}: {error.strerror}; trying again")
            due = RETRY_SECONDS
        self._batch_bytes += sum(len(part.data) for part in self._batch.encoded[parts:])
        self._read_segments += [segment for segment in unread if segment.history.is_read]
        self._save(run)
        if run.progress.is_finalized:
            del self._tailers[run]
            self._await_late_lines(run)
        elif due == IMMEDIATELY:
            self._has_backlog = True
            self._wake(run)
        else:
            if run.progress.lines > lines:  # more is likely, and a watch costs more than a read
                self._wake_at_tick(run)
            else:
                due = min(filter(None, (due, self._await_growth(run))), default=None)
            if due is not None:
                self._timers[run] = asyncio.get_running_loop().call_later(due, self._wake, run)

    def _may_be_excluded(self, run: ContainerRun) -> bool:
        """Whether the run is new, and the watch may have yet to report its pod."""
        tracker = self._tracker
        is_listed = tracker.has_listed_pods and run.name in self._before_list
        is_settled = run.progress.lines or is_listed or tracker.recognize(run.origin)
        return bool(tracker.api and not is_settled)

    async def _wait_for_pod(self, run: ContainerRun) -> None:
        await self._tracker.wait_for_pod(run.origin)
        if self._may_be_excluded(run):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._tracker.catch_up(run.origin), WATCH_OUTAGE_SECONDS)
        del self._pod_waits[run]
        self._tailers[run] = FileTailer(run, self._context)
        self._wake(run)

    def _await_growth(self, run: ContainerRun) -> float | None:
        """Watch the run's file for writes. Return a delay in seconds if it must be polled."""
        file = run.unread[0].file
        assert file
        try:
            self._growing[self._growth.watch(file.path, IN_MODIFY | IN_ONESHOT)] = run
        except OSError:
            return RETRY_SECONDS
        if not file.compressed and file.stat().st_size != self._tailers[run].position:
            return GATHER_SECONDS
        return None

    def _await_late_lines(self, run: ContainerRun) -> None:
        """Watch a finalized run's file, since a restarted runtime can write to it again."""
        last = run.segments[-1] if run.segments else None
        if not last or not last.is_live or last.history.read_size is None:
            return
        path = self._watcher.live_path(run)
        with contextlib.suppress(OSError):  # the next listing of its folder will notice
            self._growing[self._growth.watch(path, IN_MODIFY | IN_ONESHOT | IN_DONT_FOLLOW)] = run
            if path.lstat().st_size != last.history.read_size:
                self._watcher.process_events()  # first, since the name may belong to a new file
                self._watcher.scan({run.folder})

    def _save(self, run: ContainerRun) -> None:
        encoded = run.encoded()
        if self._saved.get(run) != hash(encoded):
            self._saved[run] = hash(encoded)
            self._batch.set_position(RUNS + run.name, encoded, run.origin.namespace)

    def _submit(self) -> None:
        """Submit the batch. Only one is ever open, so that positions are committed in order."""
        if not (self._batch.encoded or self._batch.positions):
            return
        committed = self._committer.submit(self._batch)
        if self._read_segments:
            committed.add_done_callback(partial(self._release, self._read_segments))
        self._batch, self._batch_bytes, self._read_segments = Batch(), 0, []

    def _release(self, segments: list[Segment], _: object) -> None:
        for segment in segments:
            if segment.history.is_read:  # unless it has grown meanwhile
                self._watcher.release(segment)

    async def _prune_periodically(self) -> None:
        while True:
            await asyncio.sleep(REMEMBER_SECONDS / 2)
            for run in self._watcher.runs():
                if any(segment.history.was_dropped for segment in run.unread):
                    self._save(run)  # now, so that the drop is reported even after a restart
                self._prune(run)
            self._context.expected_runs.close_finished(self._batch)
            self._submit()

    def _prune(self, run: ContainerRun) -> None:
        """Forget a run's old segments, and the run itself once it is finalized and removed."""
        # Keep the last segment that was read: the next one is checked against it.
        while len(run.segments) > 2 and run.segments[1].history.is_read:
            if run.segments[0].is_listed or run.segments[0].file:
                break
            del run.segments[0]
        if (
            run.unlisted_at is None
            or time.time() - run.unlisted_at < REMEMBER_SECONDS
            or not run.progress.is_finalized
            or any(segment.file or not segment.history.is_read for segment in run.segments)
        ):
            return
        self._watcher.hold.sweep(run)
        self._watcher.forget(run)
        self._saved.pop(run, None)
        for watch in [watch for watch, its in self._growing.items() if its is run]:
            del self._growing[watch]
            self._growth.unwatch(watch)
        self._batch.set_position(RUNS + run.name, None, run.origin.namespace)
        self._batch.positions[FORGOTTEN] = b"%f" % run.unlisted_at
