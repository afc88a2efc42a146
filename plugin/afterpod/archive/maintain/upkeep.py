"""Keeps a running writer's archive within its limits, compressed and indexed."""

import asyncio
import contextlib
import time

from afterpod.archive.disk import TEMPORARY_SUFFIX
from afterpod.archive.layout import File, Stream
from afterpod.archive.maintain import retention, rewriter
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.open_file import write_index
from afterpod.runtime import metrics, times
from afterpod.runtime.settings import size_text
from afterpod.runtime.tasks import in_daemon_thread, until_first_ends, wait_for

# Others fill the disk too, so free space is looked at even while nothing is written.
DISK_CHECK_SECONDS = 2
# A pass lists every file, so otherwise it runs only this often, or when a limit is near.
PASS_SECONDS = 300
# On a full disk a gap cannot be committed until its files are gone.
GAP_FIRST_SECONDS = 5


class Upkeep:
    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._writer = committer.writer
        self._limits = committer.writer.retention
        self._pass_requested = asyncio.Event()
        # In terms of `written_bytes`: where the next pass is due, and where logs must wait for it.
        self._pass_at = self._pause_at = 0.0
        self._is_out_of_space = False
        self._indexed: set[File] = set()
        committer.listeners.append(self._after_commit)
        committer.take_logs(False)
        metrics.ARCHIVE_BYTES.set_function(lambda: self._size_at_start + committer.written_bytes)
        self._size_at_start = 0

    async def run(self) -> None:
        await until_first_ends([self._expiry_loop(), self._compression_loop()])

    def _after_commit(self, _: list[Stream]) -> None:
        if self._committer.written_bytes >= self._pass_at and not self._is_out_of_space:
            self._pass_requested.set()
        if self._committer.written_bytes >= self._pause_at:
            self._committer.take_logs(False)

    async def _expiry_loop(self) -> None:
        while True:
            self._pass_requested.clear()
            try:
                await self._expire()
                metrics.working("retention")
                due = time.monotonic() + min(
                    PASS_SECONDS, self._limits.max_age / 10 or PASS_SECONDS
                )
                while not await wait_for(
                    self._pass_requested, DISK_CHECK_SECONDS
                ) and not self._is_due(due):
                    pass
            except OSError as error:
                metrics.failing("retention", f"cannot expire files: {error}")
                self._committer.take_logs(not self._is_out_of_space)
                await asyncio.sleep(DISK_CHECK_SECONDS)

    def _is_due(self, due: float) -> bool:
        free, min_free = retention.disk_room(self._writer.root, self._limits)
        is_failing = "archive" in metrics.problems
        return time.monotonic() > due or self._is_out_of_space or free < min_free or is_failing

    async def _expire(self) -> None:
        written = self._committer.written_bytes
        plan, gaps = await asyncio.to_thread(retention.prepare, self._writer)
        if gaps:
            committed = self._committer.submit_records(gaps)
            await asyncio.wait(
                [committed], timeout=0 if "archive" in metrics.problems else GAP_FIRST_SECONDS
            )
        await asyncio.to_thread(retention.delete_files, self._writer, plan)

        budget = self._limits.max_size or float("inf")
        spare = plan.free - plan.min_free if plan.min_free else float("inf")
        self._size_at_start = plan.used - written
        self._pass_at = written + min(budget * retention.EXPIRE_AT - plan.used, spare / 2)
        self._pause_at = written + min(budget * (1 + retention.EXPIRE_AT) / 2 - plan.used, spare)
        self._is_out_of_space = spare <= 0 or plan.used >= budget * retention.EXPIRE_AT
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

    async def _compression_loop(self) -> None:
        is_first = True
        while True:
            try:
                if is_first:
                    await in_daemon_thread(self._remove_temporary_files)
                await in_daemon_thread(self._compress_and_index)
            except OSError as error:
                metrics.warn(
                    "upkeep", f"cannot compress or index files, and will try again: {error}"
                )
            is_first = False
            await asyncio.sleep(PASS_SECONDS)

    def _remove_temporary_files(self) -> None:
        with self._writer.commits_paused():
            for path in self._writer.root.glob(f"*/.*.{self._writer.name}.*{TEMPORARY_SUFFIX}"):
                with contextlib.suppress(PermissionError):  # its folder is reported
                    path.unlink()

    def _compress_and_index(self) -> None:
        writer = self._writer
        writer.finish_idle_files(PASS_SECONDS)
        files = [f for f in retention.changeable_files(writer.root) if f.writer == writer.name]
        with writer.commits_paused():
            closed = set(files) - {target.file for target in writer.open_files.values()}
        last_day_to_compress = times.shifted(times.now(), -86400 * self._limits.plain_days)[:10]
        for file in sorted(closed):
            try:
                with contextlib.suppress(FileNotFoundError):  # it has expired meanwhile
                    if (
                        file.family == "logs"
                        and not file.compressed
                        and file.day <= last_day_to_compress
                    ):
                        rewriter.compress(writer, file)
                    elif file not in self._indexed:
                        self._complete_index(file)
            except DamagedFileError as error:
                metrics.warn("damaged-file", str(error))
            except PermissionError as error:
                metrics.warn("upkeep", f"cannot compress or index {file.path}: {error.strerror}")
        self._indexed = closed

    def _complete_index(self, file: File) -> None:
        """Add the last blocks to an index, which lacks them after a crash."""
        if file.other_form.path.exists():
            with self._writer.commits_paused():
                rewriter.remove_stale_form(file)
        with FileReader(file) as reader:
            if reader.indexed_size < reader.status.st_size:
                blocks = rewriter.rebuild_index(reader, keep=reader.blocks)
                with self._writer.commits_paused():
                    if reader.file.path.stat().st_ino == reader.status.st_ino:
                        write_index(reader.file, blocks)
