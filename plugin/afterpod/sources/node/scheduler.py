"""Gives each run that has something to do a turn, and commits the lines with their offsets."""

import asyncio
import contextlib
import time
from functools import partial

from afterpod.archive.write.batch import Batch
from afterpod.records import CLUSTER, READER_STARTED, Exit, Gap, Pod, Record
from afterpod.runtime import metrics, times
from afterpod.runtime.tasks import until_first_ends, wait_for
from afterpod.sources.node import inotify as on
from afterpod.sources.node import statuses
from afterpod.sources.node.container_run import ContainerRun, Segment
from afterpod.sources.node.expected_runs import folder_of
from afterpod.sources.node.file_tailer import AT_ONCE, Context, FileTailer

RUNS = "node/run/"
FORGOTTEN = "node/forgotten"

# Once all is read, lines gather for this long, so that a trickle does not cost a sync each.
GATHER_SECONDS = 0.05
BATCH_BYTES = 2 << 20
# The first lines wait this long for the list of pods, whose labels and annotations they need.
FIRST_LIST_SECONDS = 10
# A settled run is remembered for this long after its files have gone.
REMEMBER_SECONDS = 5
# For a file that cannot be watched or read.
RETRY_SECONDS = 1
# The record of the reader's start is repeated this often, or it would expire while it runs.
ANNOUNCE_SECONDS = 86400


class TailScheduler:
    def __init__(self, context: Context) -> None:
        self._context, self._finder = context, context.finder
        self._committer, self._tracker = context.intake.committer, context.intake.tracker
        self._due: dict[ContainerRun, None] = {}  # in the order of their turns
        self._has_due = asyncio.Event()
        self._has_backlog = False
        self._started = times.now()
        self._followers: dict[ContainerRun, FileTailer] = {}
        self._timers: dict[ContainerRun, asyncio.TimerHandle] = {}
        self._introductions: dict[ContainerRun, asyncio.Task[None]] = {}
        self._saved: dict[ContainerRun, int] = {}  # a hash of what was last submitted
        self._batch = Batch()
        self._read_segments: list[Segment] = []  # to be released when the batch is committed
        # The runtime writes line by line. So each watch fires once, and is set again at the end
        # of the file, in a queue of its own that cannot crowd out the news of new files.
        self._growth = on.Notifier()
        self._growing: dict[int, ContainerRun] = {}

    async def run(self) -> None:
        self._take_over()
        self._finder.changed = self._wake
        self._tracker.listeners.append(self._hear)
        try:
            await wait_for(self._tracker.started, FIRST_LIST_SECONDS)
            self._context.accounts.check_all(self._batch)
            self._submit()
            await until_first_ends(
                [
                    self._take_turns(),
                    self._notice_growth(),
                    self._keep_forgetting(),
                    self._keep_announcing(),
                ]
            )
        finally:
            for run in self._finder.runs():  # what has been seen of them since their last turn
                self._save(run)
            self._submit()

    def _take_over(self) -> None:
        positions = self._committer.writer.positions
        saved = positions(RUNS)
        forgotten = float(positions(FORGOTTEN).get(FORGOTTEN, b"0"))
        self._finder.catch_up()
        for run in self._finder.runs():
            if RUNS + run.name not in saved and run.was_taken_by_another(forgotten):
                self._finder.forget(run)
        for key, encoded in saved.items():
            folder, _, name = key.removeprefix(RUNS).rpartition("/")
            if known := self._finder.run_of(folder, int(name.removesuffix(".log"))):
                for segment in known.resume(encoded):
                    self._finder.release(segment)
                for segment in known.segments:
                    if segment.facts.is_read:
                        self._finder.release(segment)
        self._finder.rescan()
        for run in self._finder.runs():
            self._save(run)
            self._wake(run)
        self._announce()

    def _announce(self) -> None:
        """By this `wait` knows that seals can come."""
        started = Gap(
            time=times.now(),
            namespace=CLUSTER,
            node=self._context.accounts.node,
            cluster=self._context.intake.scope.cluster,
            message="began to read a node's logs: runs that came and went before were not read",
            reason=READER_STARTED,
            to=self._started,
        )
        self._batch.add_records([started])
        self._submit()

    async def _keep_announcing(self) -> None:
        max_age = self._committer.writer.retention.max_age
        while True:
            await asyncio.sleep(min(max_age / 2 or ANNOUNCE_SECONDS, ANNOUNCE_SECONDS))
            self._announce()

    def _wake(self, run: ContainerRun) -> None:
        self._due[run] = None
        self._has_due.set()

    async def _notice_growth(self) -> None:
        while True:
            await self._growth.wait()
            for watch, mask, _ in self._growth.take_events():
                if mask & on.OVERFLOW:
                    for each in self._growing.values():
                        self._wake(each)
                elif run := self._growing.pop(watch, None):
                    self._wake(run)

    def _hear(self, records: list[Record]) -> None:
        """Submits at once, so that a status and what follows from it share a commit."""
        accounts = self._context.accounts
        pods = {
            record.uid
            for record in records
            if isinstance(record, Pod | Exit)
            and (accounts.is_here(record.node) or not accounts.node)
        }
        if pods:
            self._finder.catch_up()
        for story in filter(None, (self._tracker.history.stories.get(uid or "") for uid in pods)):
            for container in story.last.containers:
                runs = self._finder.folders.get(f"{folder_of(story)}/{container.name}", {})
                for run in runs.values():
                    accounts.learn_node(story.last.node, self._batch)
                    if not run.progress.finished and run.progress.uid in (None, story.first.uid):
                        run.progress.finished = statuses.finish_of(story, run.origin)
                        self._save(run)
                    self._wake(run)
            accounts.check(story, self._batch)
        self._submit()

    async def _take_turns(self) -> None:
        while True:
            await self._has_due.wait()
            self._has_due.clear()
            self._has_backlog = False
            for run in list(self._due):
                if self._batch.size >= BATCH_BYTES or not self._committer.has_room():
                    self._submit()
                await self._committer.room()
                del self._due[run]
                self._turn(run)
                await asyncio.sleep(0)
            if not self._has_backlog:
                self._submit()
                await asyncio.sleep(GATHER_SECONDS)

    def _turn(self, run: ContainerRun) -> None:
        if timer := self._timers.pop(run, None):
            timer.cancel()
        if run in self._introductions:
            return
        if run.progress.is_settled and not run.unread:
            self._await_late_lines(run)
            return
        if run not in self._followers:
            if not run.progress.is_settled and self._tracker.is_worth_waiting_for(run.origin):
                self._save(run)
                self._introductions[run] = asyncio.create_task(self._introduce(run))
                return
            self._followers[run] = FileTailer(run, self._context)
        unread = run.unread
        try:
            due = self._followers[run].step(self._batch)
        except OSError as error:
            metrics.warn("node-logs", f"cannot read {run.name}: {error.strerror}; trying again")
            due = RETRY_SECONDS
        self._read_segments += [segment for segment in unread if segment.facts.is_read]
        self._save(run)
        if run.progress.is_settled:
            del self._followers[run]
            self._await_late_lines(run)
        elif due == AT_ONCE:
            self._has_backlog = True
            self._wake(run)
        else:
            due = min(filter(None, (due, self._await_growth(run))), default=None)
            if due is not None:
                self._timers[run] = asyncio.get_running_loop().call_later(due, self._wake, run)

    async def _introduce(self, run: ContainerRun) -> None:
        await self._tracker.wait_for_pod(run.origin)
        del self._introductions[run]
        self._followers[run] = FileTailer(run, self._context)
        self._wake(run)

    def _await_growth(self, run: ContainerRun) -> float | None:
        """Gives the seconds until it must be looked at again, if it cannot be watched."""
        file = run.unread[0].file
        assert file
        try:
            self._growing[self._growth.watch(file.path, on.MODIFY | on.ONCE)] = run
        except OSError:
            return RETRY_SECONDS
        if not file.compressed and file.stat().st_size != self._followers[run].position:
            return GATHER_SECONDS
        return None

    def _await_late_lines(self, run: ContainerRun) -> None:
        """A runtime that comes back can write to a file that is no longer held."""
        last = run.segments[-1] if run.segments else None
        if not last or not last.is_live or last.facts.read_size is None:
            return
        path = self._finder.live_path(run)
        with contextlib.suppress(OSError):  # then the next listing of its folder tells
            self._growing[self._growth.watch(path, on.MODIFY | on.ONCE | on.DONT_FOLLOW)] = run
            if path.lstat().st_size != last.facts.read_size:
                self._finder.catch_up()  # first, since the name may be another file's by now
                self._finder.look_again(run)

    def _save(self, run: ContainerRun) -> None:
        encoded = run.encoded()
        if self._saved.get(run) != hash(encoded):
            self._saved[run] = hash(encoded)
            self._batch.positions[RUNS + run.name] = encoded

    def _submit(self) -> None:
        """There is only ever one open batch, so that positions are committed in their order."""
        if not (self._batch.pieces or self._batch.positions):
            return
        committed = self._committer.submit(self._batch)
        if self._read_segments:
            committed.add_done_callback(partial(self._release, self._read_segments))
        self._batch, self._read_segments = Batch(), []

    def _release(self, segments: list[Segment], _: object) -> None:
        for segment in segments:
            if segment.facts.is_read:  # unless it has grown meanwhile
                self._finder.release(segment)

    async def _keep_forgetting(self) -> None:
        while True:
            await asyncio.sleep(REMEMBER_SECONDS / 2)
            for run in self._finder.runs():
                if any(segment.facts.was_dropped for segment in run.unread):
                    self._save(run)  # its turn may be far off, and a restart must still tell
                self._forget_what_is_gone(run)
            self._context.accounts.close_finished(self._batch)
            self._submit()

    def _forget_what_is_gone(self, run: ContainerRun) -> None:
        # The last that was read stays, for the next to be checked against.
        while len(run.segments) > 2 and run.segments[1].facts.is_read:
            if run.segments[0].is_listed or run.segments[0].file:
                break
            del run.segments[0]
        if (
            run.unlisted_at is None
            or time.time() - run.unlisted_at < REMEMBER_SECONDS
            or not run.progress.is_settled
            or any(segment.file or not segment.facts.is_read for segment in run.segments)
        ):
            return
        self._finder.hold.sweep(run)
        self._finder.forget(run)
        self._saved.pop(run, None)
        for watch in [watch for watch, its in self._growing.items() if its is run]:
            del self._growing[watch]
            self._growth.unwatch(watch)
        self._batch.positions[RUNS + run.name] = None
        self._batch.positions[FORGOTTEN] = b"%f" % run.unlisted_at
