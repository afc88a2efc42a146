"""Checks that the node's log files can be read, and held with hard links."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from afterpod.doctor.findings import Finding, failure, ok, skipped, warning
from afterpod.doctor.storage import nearest_existing
from afterpod.pipeline import RunSettings
from afterpod.runtime.settings import size_text
from afterpod.sources.node.hold_folder import DEFAULT_NAME

# Past this share of --max-held, a little more delay would lose lines.
NEARLY_FULL = 0.5

_AS_ROOT = "run as root, which owns the log files; it needs no capability"
_FIXES = {
    errno.EXDEV: "mount the log files and --hold-dir as one volume, on the same disk",
    errno.EROFS: "mount the log files' parent folder read-write",
    errno.ENOSPC: "free some space on that disk",
}


def check_holding(settings: RunSettings) -> Iterator[Finding]:
    options = settings.node_logs
    if not options.node_logs:
        yield skipped("--node-logs is not set")
        return
    pods = options.node_logs.resolve()
    hold = (options.hold_dir or pods.parent / DEFAULT_NAME).resolve()
    try:
        os.scandir(pods).close()
    except OSError as error:
        is_denied = isinstance(error, PermissionError)
        fix = _AS_ROOT if is_denied else "give --node-logs kubelet's folder, usually /var/log/pods"
        yield failure(f"cannot read {pods}: {error.strerror}", fix)
        return
    if hold.is_relative_to(pods):
        yield failure(f"kubelet would delete {hold}", f"choose a --hold-dir outside {pods}")
        return
    yield _try_linking(pods, hold)
    if 0 < options.max_held * NEARLY_FULL < (held := _held_bytes(hold)):
        yield warning(
            f"{size_text(held)} is held of --max-held {size_text(options.max_held)}",
            "the reader is behind or stopped: fix the failures above, or give it more CPU",
        )


def _try_linking(pods: Path, hold: Path) -> Finding:
    for log in pods.glob("*/*/*.log"):
        if log.is_symlink():
            return failure(
                f"{log} is a link, as with Docker, and only regular files are read",
                "send the logs with Fluent, or use --api-logs",
            )
        try:
            with tempfile.TemporaryDirectory(".doctor", ".", nearest_existing(hold)) as folder:
                os.link(log, Path(folder, "link"))
        except FileNotFoundError:
            continue  # kubelet has just removed it
        except OSError as error:
            return failure(
                f"cannot link log files into {hold}: {error.strerror}; a restart can lose lines",
                _FIXES.get(error.errno or 0, _AS_ROOT),
            )
        return ok(f"the files of {pods} can be held in {hold}")
    return warning(
        f"{pods} has no log file that this user can see",
        f"give --node-logs kubelet's podLogsDir, and {_AS_ROOT}",
    )


def _held_bytes(hold: Path) -> int:
    """Count the bytes of held files that kubelet has already removed."""
    total = 0
    for folder, _, names in os.walk(hold):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                total += status.st_size if status.st_nlink == 1 else 0
    return total
