"""Keeps what is held after kubelet has removed it from filling the node's disk."""

import resource

from prometheus_client import Gauge

from afterpod.sources.node.container_run import ContainerRun, Segment
from afterpod.sources.node.file_watcher import FileWatcher

HELD_BYTES = Gauge("afterpod_held_bytes", "Log files that kubelet has removed and afterpod holds")
HELD_FILES = Gauge("afterpod_held_files", "Log files that afterpod has open")


def keep_within(budget: int, finder: FileWatcher) -> None:
    """Lets go of the oldest files of whichever run holds most. The reader then writes the gaps."""
    held: dict[ContainerRun, list[tuple[Segment, int]]] = {}
    files = 0
    for run in finder.runs():
        for segment in run.segments:
            files += segment.file is not None
            if segment.file and segment.is_ours_alone and not segment.facts.is_read:
                held.setdefault(run, []).append((segment, segment.file.stat().st_size))
    sizes = {run: sum(size for _, size in segments) for run, segments in held.items()}
    total = sum(sizes.values())
    # The other half is for the archive and for sockets.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    while sizes and (0 < budget < total or files > most_files):
        run = max(sizes, key=sizes.__getitem__)
        segment, size = held[run].pop(0)
        finder.drop(run, segment)
        total, files, sizes[run] = total - size, files - 1, sizes[run] - size
        if not held[run]:
            del sizes[run]
    HELD_BYTES.set(total)
    HELD_FILES.set(files)
