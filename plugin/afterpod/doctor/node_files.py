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
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import size_text
from afterpod.sources.node import docker_logs
from afterpod.sources.node.hold_folder import link_fix
from afterpod.sources.node.node_source import log_and_hold_folders

# Past this share of --max-held, a little more delay would lose lines.
NEARLY_FULL = 0.5

_AS_ROOT = "run as root, which owns the log files; it needs no capability"


def check_holding(settings: RunSettings) -> Iterator[Finding]:
    options = settings.node_logs
    if not options.node_logs:
        yield skipped("--node-logs is not set")
        return
    pods = options.node_logs.resolve()
    try:
        os.scandir(pods).close()
    except OSError as error:
        is_denied = isinstance(error, PermissionError)
        fix = _AS_ROOT if is_denied else "give --node-logs kubelet's folder, usually /var/log/pods"
        yield failure(f"cannot read {pods}: {error.strerror}", fix)
        return
    try:
        pods, hold = log_and_hold_folders(pods, options.hold_dir)
    except UsageError:
        problem = f"kubelet would delete {options.hold_dir}"
        yield failure(problem, f"choose a --hold-dir outside {pods}")
        return
    yield _try_linking(pods, options.docker_logs, hold)
    if 0 < options.max_held * NEARLY_FULL < (held := _held_bytes(hold)):
        yield warning(
            f"{size_text(held)} is held of --max-held {size_text(options.max_held)}",
            "the reader is behind or stopped: fix the failures above, or give it more CPU",
        )


def _try_linking(pods: Path, docker: Path, hold: Path) -> Finding:
    for log in pods.glob("*/*/*.log"):
        is_docker, file = log.is_symlink(), log
        try:
            if is_docker:
                container = docker_logs.container_of(os.readlink(log), docker)
                file = docker_logs.live_path(docker, container)
            with tempfile.TemporaryDirectory(".doctor", ".", nearest_existing(hold)) as folder:
                os.link(file, Path(folder, "link"), follow_symlinks=False)
        except docker_logs.LinkError as error:
            return failure(f"{log} is {error}", error.fix)
        except FileNotFoundError:
            continue  # kubelet has just removed it
        except OSError as error:
            # A read-only Docker folder is a fair choice, since it holds the containers' settings.
            is_choice = is_docker and error.errno in (errno.EXDEV, errno.EROFS)
            other_fix = "free some space on that disk" if error.errno == errno.ENOSPC else _AS_ROOT
            return (warning if is_choice else failure)(
                f"cannot link log files into {hold}: {error.strerror}; a restart can lose lines",
                link_fix(error, pods, docker if is_docker else None) or other_fix,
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
