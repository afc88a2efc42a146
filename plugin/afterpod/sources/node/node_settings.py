"""Where a node's log files are, which of them to read, and how much to hold."""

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
        None, "Read and seal container logs from this folder, usually /var/log/pods.", "DIR", Path
    )
    hold_dir: Path | None = setting(
        None,
        "Link log files here until they are archived. [default: afterpod-hold, beside --node-logs]",
        "DIR",
        Path,
    )
    max_held: int = setting(
        2 << 30,
        "Most bytes to hold after kubelet has removed them; 0 for no limit. [default: 2Gi]",
        "SIZE",
        size,
    )
    rotation_size: int = setting(
        1 << 20, "Kubelet's containerLogMaxSize, or anything less. [default: 1Mi]", "SIZE", size
    )
    rotation_files: int = setting(
        5, "Kubelet's containerLogMaxFiles, or anything less.", "N", _file_count
    )
