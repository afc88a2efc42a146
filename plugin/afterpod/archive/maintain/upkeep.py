"""Keeps a running writer's archive within its limits, compressed and indexed."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from afterpod.archive import disk
from afterpod.archive.layout import File, Stream
from afterpod.archive.maintain import expiry_plan, failed_logs, retention, rewriter, state_purge
from afterpod.archive.maintain.expiry_plan import EXPIRE_AT, MAX_SIZE, MIN_FREE, ExpiryPlan
from afterpod.archive.maintain.pending_gaps import PendingGaps
from afterpod.archive.maintain.retention_status import Eviction, RetentionStatus
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.state import Edit
from afterpod.records import Gap
from afterpod.runtime import metrics, times
from afterpod.runtime.settings import size_text
from afterpod.runtime.tasks import in_daemon_thread, until_first_ends, wait_for

# Others fill the disk too, so free space is looked at even while nothing is written.
DISK_CHECK_SECONDS = 2
# A pass lists every file, so otherwise it runs only this often, or when a limit is near.
PASS_SECONDS = 300
# On a full disk a gap cannot be committed until its files are gone.
GAP_FIRST_SECONDS = 5
# At this share of --max-size logs wait for the pass. The rest is for those already queued, and for
# the file that compression is writing.
PAUSE_AT = 0.925


def _day_written(file: File) -> str:
    """Its name is later than that if the clock was once ahead."""
    return min(file.day, times.to_text(file.path.stat().st_mtime_ns)[:10])


class Upkeep:
    def __init__(self, committer: Committer, find_failed: failed_logs.FindFailed) -> None:
        self._committer, self._find_failed = committer, find_failed
        self._writer = committer.writer
        self._limits = committer.writer.retention
        # Gets a purge's edit of the state, and the keys that it changed.
        self.on_purge: Callable[[Edit, set[str]], None] = lambda *_: None
        self._pass_requested = asyncio.Event()
        self._has_passed = asyncio.Event()
        # In terms of `written_bytes`: where the next pass is due, and where logs must wait for it.
        self._pass_at = self._pause_at = 0.0
        self._folder_pass_at: dict[str, float] = {}  # in terms of the writer's `written_in`
        self._is_out_of_space = False
        self._status = RetentionStatus.for_start(self._writer.root, self._writer.name, self._limits)
        self._pending_gaps = PendingGaps(self._writer.root, self._writer.name)
        if self._pending_gaps.gaps:
            self._commit_gaps(self._pending_gaps.gaps)
        self._indexed: set[File] = set()
        self._undeleted: frozenset[File] = frozenset()
        self._names = self._writer.name, failed_logs.writer_name(self._writer.name)
        committer.listeners.append(self._after_commit)
        committer.take_logs(False)
        metrics.ARCHIVE_BYTES.set_function(lambda: self._size_at_start + self._written)
        self._size_at_start = 0
        metrics.RETENTION_RATIO.set(1)

    @property
    def _written(self) -> int:
        return self._committer.written_bytes

    async def run(self) -> None:
        try:
            await in_daemon_thread(self._remove_temporary_files)
        except OSError as error:
            metrics.warn("upkeep", f"cannot remove temporary files: {error}")
        await until_first_ends([self._expiry_loop(), self._compression_loop(), self._purge_loop()])

    async def _purge_loop(self) -> None:
        root, name, loop = self._writer.root, self._writer.name, asyncio.get_running_loop()

        def edit(change: Edit) -> None:
            loop.call_soon_threadsafe(self.on_purge, change, self._writer.edit_state(change))

        while True:
            try:
                if state_purge.request_path(root, name).exists():
                    await asyncio.to_thread(state_purge.answer_request, root, name, edit)
            except OSError as error:
                metrics.warn("purge", f"cannot remove purged text from the state yet: {error}")
            await asyncio.sleep(state_purge.POLL_SECONDS)

    def _after_commit(self, streams: list[Stream]) -> None:
        for folder, _ in streams if self._limits.namespace_limits else ():
            budget = self._limits.of(folder).max_size * EXPIRE_AT
            if 0 < self._folder_pass_at.get(folder, budget) <= self._writer.written_in[folder]:
                self._pass_requested.set()
        if self._written >= self._pass_at and not self._is_out_of_space:
            self._pass_requested.set()
        if self._written >= self._pause_at:
            self._committer.take_logs(False)

    async def _expiry_loop(self) -> None:
        while True:
            self._pass_requested.clear()
            try:
                await self._expire()
                self._has_passed.set()
                metrics.working("retention")
                due = time.monotonic() + min(
                    PASS_SECONDS, self._limits.shortest_age / 10 or PASS_SECONDS
                )
                while not await wait_for(
                    self._pass_requested, DISK_CHECK_SECONDS
                ) and not self._is_due(due):
                    pass
            except OSError as error:
                self._has_passed.set()
                metrics.failing("retention", f"cannot expire files: {error}")
                self._committer.take_logs(not self._is_out_of_space)
                await asyncio.sleep(DISK_CHECK_SECONDS)

    def _is_due(self, due: float) -> bool:
        self._writer.clock.observe()
        free, min_free = expiry_plan.disk_room(self._writer.root, self._limits)
        is_failing = "archive" in metrics.problems
        return time.monotonic() > due or self._is_out_of_space or free < min_free or is_failing

    def _commit_gaps(self, gaps: list[Gap]) -> asyncio.Future[None]:
        committed = self._committer.submit_records(gaps)

        def forget(_: object) -> None:
            if not committed.cancelled():
                self._pending_gaps.forget(gaps)

        committed.add_done_callback(forget)
        return committed

    async def _expire(self) -> None:
        relayed = self._status.relayed_until
        relayed |= dict.fromkeys(self._writer.outputs.get(retention.RELAY, ()))
        plan, gaps = await in_daemon_thread(
            lambda: retention.prepare(self._writer, self._undeleted, self._find_failed, relayed)
        )
        if gaps := await asyncio.to_thread(
            retention.save_gaps, self._writer, plan, gaps, self._pending_gaps
        ):
            committed = self._commit_gaps(gaps)
            await asyncio.wait(
                [committed], timeout=0 if "archive" in metrics.problems else GAP_FIRST_SECONDS
            )
        self._undeleted = await asyncio.to_thread(retention.delete_files, self._writer, plan)
        await asyncio.to_thread(self._report, plan)

        self._folder_pass_at = {
            folder: max(plan.written_in[folder] + own * EXPIRE_AT - plan.used_in[folder], 1)
            for folder in plan.used_in | plan.written_in
            if (own := self._limits.of(folder).max_size)
        }
        # The plan does not count what was committed after it listed the files.
        written = self._written - (
            sum(dict(self._writer.written_in).values()) - plan.written_in.total()
        )
        budget = self._limits.max_size or float("inf")
        spare = plan.free - plan.min_free if plan.min_free else float("inf")
        self._size_at_start = plan.used - written
        self._pass_at = written + min(budget * EXPIRE_AT - plan.used, spare / 2)
        self._pause_at = written + min(budget * PAUSE_AT - plan.used, spare)
        self._is_out_of_space = spare <= 0 or plan.used >= budget * EXPIRE_AT
        self._committer.take_logs(not self._is_out_of_space)
        if spare <= 0:
            short = (
                f"only {size_text(plan.free)} is free, under --min-free {size_text(plan.min_free)}"
            )
            metrics.failing("space", f"{short}, with no logs left to expire: senders must wait")
        elif self._is_out_of_space:
            metrics.failing("space", "the state alone fills --max-size: senders must wait")
        else:
            metrics.working("space")

    def _report(self, plan: ExpiryPlan) -> None:
        """Publish how far back the logs go, and whether a jump of the clock holds any files."""
        writer, evictions = self._writer, self._status.evictions
        # A sender's own copy is meant to be short-lived.
        is_buffer = "logs" in writer.outputs.get(retention.RELAY, ())
        for stored, reason in sorted(plan.expiring.items(), key=lambda pair: pair[0].written):
            file = stored.file
            is_early = reason in (MAX_SIZE, MIN_FREE) and stored not in plan.over_own_limit
            if is_early and file.family == "logs" and not is_buffer:
                evictions[file.folder] = Eviction(
                    stored.written, self._limits.of(file.folder).max_age
                )
        for folder, eviction in list(evictions.items()):
            if writer.clock.age(eviction.written) >= eviction.max_age:
                del evictions[folder]
        self._status.save(writer.root, writer.name)
        shortfall = self._status.worst_shortfall(writer.clock.now)
        metrics.RETENTION_RATIO.set(shortfall.ratio if shortfall else 1)
        if plan.held_unsent:
            held = f"{plan.held_unsent:,} files are past --max-age"
            metrics.warn("unsent", f"{held}, and stay until --emit-to sends or you purge them")
        if plan.held_by_clock and (jump := writer.clock.recent_jump()):
            kept = f"{plan.held_by_clock:,} files that now look older than --max-age are kept"
            metrics.failing("clock", f"{jump}; {kept}. Check the clock")
        else:
            metrics.working("clock")

    async def _compression_loop(self) -> None:
        # A pass can miss a file that is being compressed, and at a start many are due for both.
        await self._has_passed.wait()
        while True:
            try:
                await in_daemon_thread(self._compress_and_index)
            except OSError as error:
                metrics.warn(
                    "upkeep", f"cannot compress or index files, and will try again: {error}"
                )
            await asyncio.sleep(PASS_SECONDS)

    def _remove_temporary_files(self) -> None:
        with self._writer.commits_paused():
            for name in self._names:
                for path in self._writer.root.glob(f"*/.*.{name}.*{disk.TEMPORARY_SUFFIX}"):
                    with contextlib.suppress(PermissionError):  # its folder is reported
                        path.unlink()

    def _compress_and_index(self) -> None:
        writer = self._writer
        writer.finish_idle_files(PASS_SECONDS)
        files = [f for f in expiry_plan.changeable_files(writer.root) if f.writer in self._names]
        with writer.commits_paused():
            closed = set(files) - {target.file for target in writer.open_files.values()}
        last_day_to_compress = times.shifted(times.now(), -86400 * self._limits.plain_days)[:10]
        for file in sorted(closed):
            try:
                with contextlib.suppress(FileNotFoundError):  # it has expired meanwhile
                    if (
                        file.family == "logs"
                        and not file.compressed
                        and _day_written(file) <= last_day_to_compress
                    ):
                        rewriter.compress(writer, file)
                    elif file not in self._indexed or not file.index_path.exists():
                        self._complete_index(file)
            except DamagedFileError as error:
                metrics.warn("damaged-file", str(error))
            except OSError as error:
                metrics.warn("upkeep", f"cannot compress or index {file.path}: {error.strerror}")
        self._indexed = closed

    def _complete_index(self, file: File) -> None:
        """Add the last blocks to an index, which lacks them after a crash."""
        rewriter.remove_stale_form(file)
        with FileReader(file) as reader:
            if reader.indexed_size < reader.status.st_size:
                rewriter.replace_index(reader, rewriter.rebuild_index(reader, only_the_rest=True))
