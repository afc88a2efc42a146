"""Lists and opens the files in kubelet's log folders, without following symbolic links.

Kubelet rotates `0.log` by renaming it to `0.log.LOCALTIME`. Later it compresses that file, and it
removes the oldest files first. Older versions rename the `.gz` into place before flushing it.
https://github.com/kubernetes/kubernetes/blob/02dba361288b/pkg/kubelet/logs/container_log_manager.go
"""

import contextlib
import fcntl
import gzip
import os
import re
import signal
import stat
import zlib
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from afterpod.runtime import metrics, times
from afterpod.sources.cri import docker_as_cri

# The first line starts with a time in nanoseconds, so this much of it identifies a file.
HEAD_BYTES = 1024
# Docker puts the time last, after up to 16 KiB of text, which JSON can make six times as long.
DOCKER_HEAD_BYTES = 128 << 10
# A gzip file needs at most this much more than its text, for its headers.
_GZIP_OVERHEAD_BYTES = 7168
# Rotations are seconds apart, so a listing that changed is almost always stable on retry.
_LISTING_ATTEMPTS = 5

_LOG_NAME = re.compile(r"(0|[1-9][0-9]{0,8})\.log(?:\.([0-9]{8}-[0-9]{6})(\.gz)?)?")
_FOLDER = os.O_RDONLY | os.O_DIRECTORY


class DamagedLogError(Exception):
    pass


class LogName(NamedTuple):
    """A parsed file name. Names sort from oldest to newest."""

    restart: int
    is_live: bool  # not rotated
    rotated: str
    compressed: bool
    text: str


def log_name(text: str) -> LogName | None:
    match = _LOG_NAME.fullmatch(text)
    return match and LogName(int(match[1]), not match[2], match[2] or "", bool(match[3]), text)


class LogFile:
    def __init__(self, descriptor: int, compressed: bool) -> None:
        self.descriptor = descriptor
        self.compressed = compressed
        self.inode = self.stat().st_ino
        self._unzipped: gzip.GzipFile | None = None
        self._first_byte = b""

    @classmethod
    def open(cls, name: str | Path, compressed: bool, folder: int | None = None) -> "LogFile":
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise FileNotFoundError(f"{name} is no longer a regular file")
        return cls(descriptor, compressed)

    @property
    def path(self) -> str:
        """A path to this file that stays valid when it is renamed or removed."""
        return f"/proc/self/fd/{self.descriptor}"

    @property
    def is_docker(self) -> bool:
        """Whether it has Docker's JSON lines. Like kubelet, this goes by the first line."""
        self._first_byte = self._first_byte or self._first_line(1)
        return self._first_byte == b"{"

    def close(self) -> None:
        os.close(self.descriptor)

    def stat(self) -> os.stat_result:
        return os.fstat(self.descriptor)

    def head(self) -> bytes:
        """Return the start of the first line, or nothing while it is still being written."""
        head = self._first_line(HEAD_BYTES)
        if head.startswith(b"{") and not head.endswith(b"\n"):
            return self._first_line(DOCKER_HEAD_BYTES)
        return head

    def _first_line(self, limit: int) -> bytes:
        data = os.pread(self.descriptor, limit + _GZIP_OVERHEAD_BYTES * self.compressed, 0)
        if self.compressed:
            try:
                data = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(data, limit)
            except zlib.error:
                return b""
        return data[: data.find(b"\n") + 1] or (data if len(data) == limit else b"")

    def fingerprint(self) -> str:
        """Hash the first line, which survives rotation and compression, unlike name and inode."""
        head = self.head()
        return blake2b(head, digest_size=8).hexdigest() if head else ""

    def first_time(self) -> str | None:
        try:
            return times.normalized(docker_as_cri(self.head()).partition(b" ")[0].decode())
        except ValueError:
            return None

    def read(self, offset: int, size: int) -> bytes:
        """Read at an uncompressed offset. The result is empty only at the end of the file."""
        if not self.compressed:
            return os.pread(self.descriptor, size, offset)
        try:
            if self._unzipped is None:
                os.lseek(self.descriptor, 0, os.SEEK_SET)
                self._unzipped = gzip.GzipFile(
                    fileobj=os.fdopen(self.descriptor, "rb", closefd=False)
                )
            self._unzipped.seek(offset)
            return self._unzipped.read1(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self._unzipped = None
            raise DamagedLogError(str(error)) from None

    def has_writer(self) -> bool | None:
        """Whether any process has it open for writing, or None if that cannot be checked.

        The kernel refuses a read lease on such a file.
        """
        try:
            # A concurrent open breaks the lease, and the default signal, SIGIO, would kill us.
            fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        except OSError:  # not the file's owner, or a file system without leases
            return None
        fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return False


def subfolders(path: Path) -> list[str]:
    try:
        with os.scandir(path) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []


Listed = list[tuple[LogName, LogFile]]
Links = dict[LogName, str]  # each with its target


def open_snapshot(
    root: Path, folder: str, parse: Callable[[str], LogName | None] = log_name
) -> tuple[Listed, Links]:
    """Open a consistent snapshot of a container's files, oldest first. The caller closes them."""
    for _ in range(_LISTING_ATTEMPTS):
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as folders:
            try:
                inside = _open_folder(root, folder, folders)
            except (FileNotFoundError, NotADirectoryError):
                return [], {}
            with contextlib.suppress(FileNotFoundError):
                listing, found = _list(inside, folder, parse), []
                for name in listing[0]:
                    found.append((name, LogFile.open(name.text, name.compressed, inside)))
                    opened.callback(found[-1][1].close)
                if listing == _list(inside, folder, parse):
                    opened.pop_all()
                    return found, listing[1]
    raise OSError(None, "it keeps changing")


def _open_folder(root: Path, folder: str, opened: contextlib.ExitStack) -> int:
    opened.callback(os.close, inside := os.open(root, _FOLDER))
    for name in folder.split("/"):
        inside = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=inside)
        opened.callback(os.close, inside)
    return inside


def _list(
    inside: int, folder: str, parse: Callable[[str], LogName | None]
) -> tuple[dict[LogName, int], Links]:
    """List the files with their inodes, since Docker's rotation reuses names, and the links."""
    files, links = {}, {}
    with os.scandir(inside) as entries:
        for entry in entries:
            if not (name := parse(entry.name)):
                continue
            if entry.is_file(follow_symlinks=False):
                files[name] = entry.inode()
            elif entry.is_symlink() and name.is_live:
                links[name] = os.readlink(entry.name, dir_fd=inside)
            else:
                metrics.dropped("not-a-file", f"skipped {folder}/{name.text}: not a regular file")
    # While a file is being compressed, both forms exist.
    texts = {name.text for name in files}
    names = sorted(n for n in files if not (n.compressed and n.text[:-3] in texts))
    return {name: files[name] for name in names}, links
