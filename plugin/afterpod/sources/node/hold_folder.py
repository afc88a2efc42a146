"""The folder of hard links that keeps log files across kubelet's cleanup and afterpod's restarts.

A link's name carries the file's place in its run, since the process may die before it commits
anything: `NAMESPACE_POD_UID/CONTAINER.RESTART.INODE.FOLLOWS[.gz]`.
"""

import contextlib
import errno
import fcntl
import logging
import os
import re
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path

from afterpod.archive import disk
from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.runtime import metrics, times
from afterpod.sources.node.container_run import ContainerRun, FileHistory, Segment
from afterpod.sources.node.log_files import LogFile, subfolders
from afterpod.sources.node.mounts import cross_mount_fix

log = logging.getLogger("afterpod")

DEFAULT_NAME = "afterpod-hold"

_LINK = re.compile(r"([a-z0-9-]+)\.([0-9]+)\.[0-9]+\.([a-z0-9]+)(\.gz)?")


def link_fix(error: OSError, pods: Path, docker: Path | None) -> str | None:
    """Say what to set when a file of `pods`, or of Docker's folder if given, cannot be linked."""
    if docker and error.errno in (errno.EXDEV, errno.EROFS):
        return (
            f"mount {docker.parent} read-write and pass --hold-dir {docker.parent / DEFAULT_NAME} "
            "(in the chart, set nodes.holdDockerFiles to true)"
        )
    if error.errno == errno.EXDEV:
        return cross_mount_fix(pods)
    return "mount the logs' parent folder read-write" if error.errno == errno.EROFS else None


class HoldFolder:
    def __init__(self, parent: Path, writer: WriterSettings, pods: Path, docker: Path) -> None:
        # One folder per writer state, so that two archives do not release each other's files.
        state = blake2b(os.fsencode(writer.state_folder.resolve()), digest_size=4).hexdigest()
        self.path = parent / f"{writer.writer}-{state}"
        self._pods, self._docker = pods, docker
        self._has_warned = False
        try:
            parent.mkdir(disk.PRIVATE_MODE, parents=True, exist_ok=True)
            self.path.mkdir(disk.PRIVATE_MODE, exist_ok=True)
        except OSError as error:
            self._warn(error)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder, to tell a waiting process that this one manages the links."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # there is no such folder
                stack.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield

    def is_claimed(self) -> bool:
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return isinstance(error, BlockingIOError)
        return False

    def link(self, run: ContainerRun, segment: Segment) -> None:
        """Hard-link a segment. If that fails, only its open descriptor holds it."""
        assert segment.file
        pod, container = run.folder.split("/")
        history = segment.history
        name = f"{container}.{run.restart}.{history.inode}.{history.follows}"
        path = self.path / pod / (name + ".gz" * history.compressed)
        try:
            path.parent.mkdir(disk.PRIVATE_MODE, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # by the other process of an upgrade
                # Python calls linkat, which follows /proc's link, only if given a dir_fd.
                os.link(segment.file.path, path, src_dir_fd=segment.file.descriptor)
        except OSError as error:
            with contextlib.suppress(OSError):
                path.parent.rmdir()
            if error.errno != errno.ENOENT:  # ENOENT: kubelet has just removed it
                self._warn(error, run.docker_id is not None)
        else:
            segment.link = path

    def unlink(self, link: Path) -> None:
        try:
            link.unlink(missing_ok=True)
        except OSError as error:
            metrics.warn("release", f"cannot remove {link}: {error.strerror}")
        with contextlib.suppress(OSError):
            link.parent.rmdir()

    def sweep(self, run: ContainerRun) -> None:
        """Remove all of a run's links, including those that another process made."""
        pod, container = run.folder.split("/")
        with contextlib.suppress(OSError):  # links cannot be made there either
            for link in list((self.path / pod).glob(f"{container}.{run.restart}.*")):
                self.unlink(link)

    def existing_links(self) -> Iterator[tuple[str, int, Segment]]:
        """Yield the folder, restart count and segment of each link, oldest first."""
        try:
            pods = subfolders(self.path)
        except OSError as error:  # it belongs to another user, so it has none of our links
            self._warn(error)
            return
        for pod in pods:
            found = []
            for link in list((self.path / pod).glob("*")):
                if not (named := _LINK.fullmatch(link.name)):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    file = LogFile.open(link, bool(named[4]))
                    history = FileHistory(file.inode, file.fingerprint(), named[3], file.compressed)
                    found.append((f"{pod}/{named[1]}", int(named[2]), Segment(history, file, link)))
            yield from sorted(found, key=lambda each: _sort_key(each[2]))

    def _warn(self, error: OSError, is_docker: bool = False) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "cannot link log files into %s (%s), so they are only held open: what kubelet "
                "removes before it is archived is lost if afterpod stops. Fix: %s",
                self.path,
                error.strerror,
                link_fix(error, self._pods, self._docker if is_docker else None)
                or "run as root, with a --hold-dir that has room",
            )


def _sort_key(segment: Segment) -> tuple[str, bool]:
    assert segment.file
    written = segment.file.first_time() or times.to_text(segment.file.stat().st_mtime_ns)
    return written, segment.file.compressed
