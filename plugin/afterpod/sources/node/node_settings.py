"""The settings of `run --node-logs`."""

from dataclasses import dataclass
from pathlib import Path

from afterpod.runtime.settings import setting, size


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
