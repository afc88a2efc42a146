"""Finds a container's memory cgroup and reads its counters. It only ever reads."""

import contextlib
import glob
import os
from pathlib import Path
from typing import NamedTuple

# The files with the `oom_kill` count and the peak, in cgroup v2 and in v1. Only that count is
# reliable: `oom` goes to the pod's cgroup when both have the same limit.
# https://github.com/containerd/containerd/pull/6323
_V2_FILES = "memory.events", "memory.peak"
_V1_FILES = "memory.oom_control", "memory.max_usage_in_bytes"
# The lines of memory.stat for anonymous memory, tmpfs, and the page cache, which includes tmpfs.
_V2_STATS = b"anon", b"shmem", b"file"
_V1_STATS = b"total_rss", b"total_shmem", b"total_cache"
_FILE_BYTES = 8192


class Usage(NamedTuple):
    oom_kills: int = 0
    peak_bytes: int | None = None  # cgroup v2 has it from Linux 5.19
    # What the kernel cannot drop. Kubelet's working set also counts files that were read twice.
    working_set_bytes: int = 0
    cache_bytes: int = 0


def _matching(root: Path, pattern: str) -> list[Path]:
    """Unlike `Path.glob`, this goes on when another pod's cgroup is removed during the search."""
    return [root / name for name in glob.glob(pattern, root_dir=root)]


def kubelet_cgroups(mount: Path) -> list[Path]:
    """The cgroups that hold all pods: in v1 under `memory`, and under any --cgroup-root."""
    root = mount / "memory" if os.path.isdir(mount / "memory") else mount
    for pattern in ("*kubepods*", "*/*kubepods*", "*/*/*kubepods*"):
        if found := _matching(root, pattern):
            return found
    return []


def find_container(roots: list[Path], pod_uid: str, container_id: str) -> Path | None:
    """Find a container's cgroup, whichever driver and runtime named it.

    cgroupfs gives `burstable/podUID/ID`. systemd gives `kubepods-burstable-podUID.slice/
    cri-containerd-ID.scope`, with `_` for each `-` of the uid. A Guaranteed pod has no QoS level.
    """
    own = f"*pod{glob.escape(pod_uid).replace('-', '[-_]')}*/*{glob.escape(container_id)}*"
    patterns = own, f"*/{own}"
    found = (path for root in roots for pattern in patterns for path in _matching(root, pattern))
    # CRI-O's monitor process can have a cgroup beside the container's.
    return next((path for path in found if "conmon" not in path.name), None)


class MemoryCgroup:
    """Keeps its files open, since it is read every second. Raises OSError once it is removed."""

    def __init__(self, folder: Path) -> None:
        is_v2 = os.path.exists(folder / _V2_FILES[0])
        events, peak = _V2_FILES if is_v2 else _V1_FILES
        self._names = _V2_STATS if is_v2 else _V1_STATS
        self._files = {"events": os.open(folder / events, os.O_RDONLY)}
        for key, name in ("stat", "memory.stat"), ("peak", peak):
            with contextlib.suppress(OSError):
                self._files[key] = os.open(folder / name, os.O_RDONLY)

    def _words(self, key: str) -> list[bytes]:
        return os.pread(self._files[key], _FILE_BYTES, 0).split() if key in self._files else []

    def read(self) -> Usage:
        # In this order, so that sizes which come with no kill are from before any.
        words, peak = self._words("stat") + self._words("events"), self._words("peak")
        counters = dict(zip(words[::2], words[1::2], strict=False))
        kills, own, shared, files = (int(counters.get(n, 0)) for n in (b"oom_kill", *self._names))
        return Usage(kills, int(peak[0]) if peak else None, own + shared, max(files - shared, 0))

    def close(self) -> None:
        for descriptor in self._files.values():
            os.close(descriptor)
