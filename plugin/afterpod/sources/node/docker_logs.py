"""Follows kubelet's `N.log` links to the files of Docker's `json-file` driver.

A link is never opened. Only the container id is taken from it, and the files are then opened under
`--docker-logs`, so no link can make afterpod read anything else.

Docker rotates by itself: it renames `ID-json.log.1` to `.2` and so on, and then the live file to
`.1`. With `max-file` 1, the default, it removes the live file instead.
https://github.com/moby/moby/blob/01915a725e8c/daemon/logger/loggerutils/logfile.go
https://github.com/Mirantis/cri-dockerd/blob/0af8eb95c622/core/logs.go
"""

import contextlib
import os
import re
from functools import partial
from pathlib import Path

import msgspec

from afterpod.sources.node.container_run import NOTHING, OLDEST_OF, PERHAPS_NOTHING
from afterpod.sources.node.log_files import Listed, LogFile, LogName, open_snapshot

DEFAULT_FOLDER = Path("/var/lib/docker/containers")

_TARGET = re.compile(r"(/.*)/([0-9a-f]{64})/\2-json\.log")
_FILE = re.compile(r"[0-9a-f]{64}-json\.log(?:\.([1-9][0-9]{0,5})(\.gz)?)?")
_SIZE = re.compile(r"([0-9]+)(?:\.[0-9]+)? ?([kmgtp]?)i?b?", re.IGNORECASE)
_MOST_FILES = 10**6
_CONFIG_BYTES = 1 << 20


class LinkError(Exception):
    """A link that is not followed."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.fix = fix


class _LogConfig(msgspec.Struct, rename="pascal"):
    config: dict[str, str] | None


class _HostConfig(msgspec.Struct, rename="pascal"):
    log_config: _LogConfig


def container_of(target: str, containers: Path) -> str:
    """Return the id of the container that a link's target names. Raises LinkError."""
    if not (match := _TARGET.fullmatch(target)):
        raise LinkError(
            "not a regular file, or a link to a log of Docker",
            "send these logs with Fluent, or use --api-logs",
        )
    folder = Path(match[1])
    if os.path.realpath(folder) != os.path.realpath(containers) or not containers.is_dir():
        where = "not mounted here" if folder == containers else "not the --docker-logs folder"
        raise LinkError(
            f"a link into {folder}, which is {where}",
            f"mount that folder and pass --docker-logs {folder} "
            f"(in the chart, set nodes.dockerFolder to {folder.parent})",
        )
    return match[2]


def live_path(containers: Path, container: str) -> Path:
    return containers / container / f"{container}-json.log"


def file_name(restart: int, text: str) -> LogName | None:
    if not (match := _FILE.fullmatch(text)):
        return None
    # A higher number is older, so count down to sort from oldest to newest.
    rotated = f"{_MOST_FILES - int(match[1]):07d}" if match[1] else ""
    return LogName(restart, not match[1], rotated, bool(match[2]), text)


def open_files(containers: Path, container: str, restart: int) -> Listed:
    return open_snapshot(containers, container, partial(file_name, restart))[0]


def oldest_follows(folder: Path, listed: Listed) -> str:
    """Say what came before the oldest of these files, as a value of `FileHistory.follows`."""
    if len(listed) == 1 and listed[0][0].is_live and not listed[0][1].stat().st_size:
        return NOTHING  # Docker rotates only to write a line
    if (options := _log_options(folder)) is None:
        return PERHAPS_NOTHING
    if "max-size" not in options:
        return NOTHING
    size, files = _SIZE.fullmatch(options["max-size"]), options.get("max-file", "1")
    if not size or not files.isdecimal() or int(files) < 2:
        return PERHAPS_NOTHING
    if len(listed) >= int(files):
        return f"{OLDEST_OF}{_MOST_FILES}"  # no room for more, whatever --rotation-files says
    # Docker removes the oldest file first, so during a rotation there only seems to be room.
    max_size = int(size[1]) * 1000 ** " kmgtp".index(size[2].lower() or " ")
    is_at_rest = any(name.is_live and file.stat().st_size < max_size for name, file in listed)
    return NOTHING if is_at_rest else PERHAPS_NOTHING


def _log_options(folder: Path) -> dict[str, str] | None:
    """Read the container's logging options, in which Docker includes the daemon's defaults."""
    try:
        with contextlib.closing(LogFile.open(folder / "hostconfig.json", False)) as file:
            config = msgspec.json.decode(file.read(0, _CONFIG_BYTES), type=_HostConfig)
    except (OSError, ValueError):
        return None
    return config.log_config.config or {}
