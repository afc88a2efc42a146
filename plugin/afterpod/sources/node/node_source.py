"""`run --node-logs`: holds a node's log files from startup, and reads them into the archive.

To hold a file is to keep it open and hard-linked, so that its lines survive kubelet's cleanup.
"""

import asyncio
import errno
import logging
import os
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Gauge

from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import setting, size
from afterpod.runtime.tasks import until_first_ends
from afterpod.sources.container_filter import ContainerFilter
from afterpod.sources.ledger import Intake
from afterpod.sources.node.container_run import ContainerRun, Segment
from afterpod.sources.node.docker_logs import DEFAULT_FOLDER
from afterpod.sources.node.expected_runs import ExpectedRuns
from afterpod.sources.node.file_tailer import TailContext
from afterpod.sources.node.file_watcher import FileWatcher
from afterpod.sources.node.hold_folder import DEFAULT_NAME, HoldFolder
from afterpod.sources.node.memory_sampler import sample_memory
from afterpod.sources.node.mounts import linkable_path
from afterpod.sources.node.proof import Rotation
from afterpod.sources.node.scheduler import TailScheduler

log = logging.getLogger("afterpod")

# How often the budget is checked, and folders that cannot be watched are listed.
UPKEEP_SECONDS = 1

HELD_BYTES = Gauge("afterpod_held_bytes", "Log files that kubelet has removed and afterpod holds")
HELD_FILES = Gauge("afterpod_held_files", "Log files that afterpod has open")


def _file_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise ValueError(f"{text!r} is not a number of files: kubelet keeps at least 2")
    return int(text)


@dataclass(frozen=True)
class NodeLogSettings:
    node_logs: Path | None = setting(
        None, "Read container logs from this folder, usually /var/log/pods.", "DIR", Path
    )
    hold_dir: Path | None = setting(
        None,
        "Hard-link log files here until archived. [default: afterpod-hold, beside --node-logs]",
        "DIR",
        Path,
    )
    docker_logs: Path = setting(
        DEFAULT_FOLDER,
        "With Docker as the runtime, follow kubelet's links into this folder, and no other.",
        "DIR",
        Path,
    )
    cgroups: Path = setting(
        Path("/sys/fs/cgroup"), "Read containers' OOM kills and peak memory here.", "DIR", Path
    )
    max_held: int = setting(
        2 << 30,
        "Limit on unread log files kept after kubelet removed them; 0 for none. [default: 2Gi]",
        "SIZE",
        size,
    )
    rotation_size: int = setting(
        1 << 20, "Kubelet's containerLogMaxSize, or a lower bound. [default: 1Mi]", "SIZE", size
    )
    rotation_files: int = setting(
        5, "Kubelet's containerLogMaxFiles, or a lower bound.", "N", _file_count
    )


def log_and_hold_folders(pods: Path, hold_dir: Path | None) -> tuple[Path, Path]:
    """Choose the path to read the logs from, and the folder for the links. Raises UsageError."""
    linkable = linkable_path(pods)
    hold = (hold_dir or linkable.parent / DEFAULT_NAME).resolve()
    if hold.is_relative_to(pods) or hold.is_relative_to(linkable):
        raise UsageError(f"--hold-dir must be outside {pods}, or kubelet will delete it")
    return linkable, hold


class NodeLogs:
    def __init__(
        self, settings: NodeLogSettings, writer: WriterSettings, container_filter: ContainerFilter
    ) -> None:
        assert settings.node_logs
        if sys.platform != "linux":
            raise UsageError("--node-logs needs Linux: elsewhere, use --api-logs")
        pods, docker = settings.node_logs.resolve(), settings.docker_logs
        try:
            os.scandir(pods).close()
        except OSError as error:
            problem = f"cannot read --node-logs {pods}: {error.strerror}"
            if settings.node_logs.is_symlink() and error.errno == errno.ENOENT:
                problem += f". Fix: mount it (in the chart, set nodes.logFolder to {pods.parent})"
            raise AfterpodError(problem) from None
        pods, parent = log_and_hold_folders(pods, settings.hold_dir)
        hold = HoldFolder(parent, writer, pods, docker)
        self._settings = settings
        self._filter = container_filter
        self._watcher = FileWatcher(pods, docker, hold, self._filter.wants)
        self._is_reading = False
        self._watcher.adopt_held()
        self._watcher.rescan()

    async def hold(self) -> None:
        """Hold new files. This also runs while another process still has the archive's lock."""
        log.info("holding the log files of %s", self._watcher.pods)
        metrics.ready.set()
        await until_first_ends([self._watch_files(), self._maintain()])

    async def read(self, intake: Intake) -> None:
        with self._watcher.hold.claimed():
            self._is_reading = True
            expected_runs = ExpectedRuns(self._watcher, self._filter, intake)
            rotation = Rotation(self._settings.rotation_size, self._settings.rotation_files)
            context = TailContext(rotation, intake, self._watcher, self._filter, expected_runs)
            memory = sample_memory(self._settings.cgroups, intake)
            await until_first_ends([TailScheduler(context).run(), memory])

    async def _watch_files(self) -> None:
        while True:
            await self._watcher.events.wait()
            self._watcher.process_events()

    async def _maintain(self) -> None:
        watcher = self._watcher
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            if watcher.needs_rescan:
                watcher.rescan()
            if not self._is_reading:
                watcher.forget_released()
            if self._is_reading or not watcher.hold.is_claimed():
                _enforce_budget(self._settings.max_held, watcher)


def _enforce_budget(budget: int, watcher: FileWatcher) -> None:
    """Drop the oldest files of the run that holds most, so that the node's disk cannot fill.

    The tailer writes a gap for each dropped file.
    """
    held: dict[ContainerRun, list[tuple[Segment, int]]] = {}
    files = 0
    for run in watcher.runs():
        for segment in run.segments:
            files += segment.file is not None
            if segment.file and segment.is_only_copy and not segment.history.is_read:
                held.setdefault(run, []).append((segment, segment.file.stat().st_size))
    sizes = {run: sum(length for _, length in segments) for run, segments in held.items()}
    total = sum(sizes.values())
    # Leave half of the descriptors for the archive and for sockets.
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    while sizes and (0 < budget < total or files > max_files):
        run = max(sizes, key=sizes.__getitem__)
        segment, length = held[run].pop(0)
        watcher.drop(run, segment)
        total, files, sizes[run] = total - length, files - 1, sizes[run] - length
        if not held[run]:
            del sizes[run]
    HELD_BYTES.set(total)
    HELD_FILES.set(files)
