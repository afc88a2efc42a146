"""Finds a container's memory cgroup and reads its counters. It only ever reads."""

import contextlib
import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

# The files with the `oom_kill` count and the peak, in cgroup v2 and in v1. Only that count is
# reliable: `oom` goes to the pod's cgroup when both have the same limit.
# https://github.com/containerd/containerd/pull/6323
_V2_FILES = "memory.events", "memory.peak"
_V1_FILES = "memory.oom_control", "memory.max_usage_in_bytes"
_OOM_KILLS = re.compile(rb"^oom_kill (\d+)$", re.MULTILINE)
_FILE_BYTES = 1024


class Usage(NamedTuple):
    oom_kills: int = 0
    peak_bytes: int | None = None  # cgroup v2 has it from Linux 5.19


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
        events, peak = _V2_FILES if os.path.exists(folder / _V2_FILES[0]) else _V1_FILES
        self._events = os.open(folder / events, os.O_RDONLY)
        self._peak: int | None = None
        with contextlib.suppress(OSError):
            self._peak = os.open(folder / peak, os.O_RDONLY)

    def read(self) -> Usage:
        kills = _OOM_KILLS.search(os.pread(self._events, _FILE_BYTES, 0))
        peak = b"" if self._peak is None else os.pread(self._peak, _FILE_BYTES, 0).strip()
        return Usage(int(kills[1]) if kills else 0, int(peak) if peak.isdigit() else None)

    def close(self) -> None:
        os.close(self._events)
        if self._peak is not None:
            os.close(self._peak)
