"""Finds a path to the log files from which they can be hard-linked. Links cannot cross mounts.

Some nodes bind-mount the pod log folder from another disk, as EKS does with instance storage.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

MOUNT_TABLE = Path("/proc/self/mountinfo")


class Mount(NamedTuple):
    device: str
    root: Path  # the folder of the file system that is mounted
    point: Path
    source: str


def _mounts() -> list[Mount]:
    found = []
    for line in os.fsdecode(MOUNT_TABLE.read_bytes()).removesuffix("\n").split("\n"):
        fields = [_unescaped(field) for field in line.split(" ")]
        source = fields[fields.index("-") + 2]
        found.append(Mount(fields[2], Path(fields[3]), Path(fields[4]), source))
    return found


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _mounted_at(folder: Path) -> Mount | None:
    return next((mount for mount in reversed(_mounts()) if mount.point == folder), None)


def linkable_path(pods: Path) -> Path:
    """If the folder is a bind mount, return its original, which has a parent on the same mount."""
    if bound := _mounted_at(pods):
        for mount in _mounts():
            if mount.device == bound.device and mount.root in bound.root.parents:
                original = mount.point / bound.root.relative_to(mount.root)
                if os.path.exists(original) and original.samefile(pods):
                    return original
    return pods


def cross_mount_fix(pods: Path) -> str:
    """Say what to set so that the files of this folder can be linked."""
    if not (bound := _mounted_at(pods)):
        return f"put --hold-dir on the same mount as the log files, such as in {pods.parent}"
    if bound.root == Path("/"):
        return (
            f"{pods} is the whole of {bound.source}, which leaves no place for links that kubelet "
            "does not clean: mount that disk at another folder DIR, set kubelet's podLogsDir and "
            "--node-logs to DIR/pods (in the chart, nodes.logFolder to DIR)"
        )
    return (
        f"{pods} is a mount of the folder {bound.root} of {bound.source}. Find where the node "
        f"mounts that whole disk (`findmnt {bound.source}`; on EKS, /mnt/k8s-disks/0), mount that "
        f"DIR here, and pass --node-logs DIR{bound.root} "
        f"(in the chart, set nodes.logFolder to DIR{str(bound.root.parent).rstrip('/')})"
    )
