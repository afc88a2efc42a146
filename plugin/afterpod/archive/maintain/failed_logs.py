"""Copies failed pods' lines out of log files that are about to expire, so that they live longer.

A copy is a new closed file with its source's day, number and modification time, under a second
writer name. So outputs do not send it again, and queries show a line once while both exist.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from afterpod.archive import disk
from afterpod.archive.layout import File
from afterpod.archive.maintain import rewriter
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.loglines import ID_PREFIX
from afterpod.runtime import metrics

_SUFFIX = "--failed"
# Leaves room for the suffix in a writer's name.
_OWNER_CHARACTERS = 92


def writer_name(owner_name: str) -> str:
    if len(owner_name) > _OWNER_CHARACTERS:
        owner_name = f"{owner_name[: _OWNER_CHARACTERS - 8]}{zlib.crc32(owner_name.encode()):08x}"
    return owner_name + _SUFFIX


def owner(name: str) -> str:
    """The name of the writer that makes the files of this name."""
    return name.removesuffix(_SUFFIX)


def is_copy(file: File) -> bool:
    return file.writer.endswith(_SUFFIX)


def copy_of(file: File) -> File:
    return file._replace(writer=writer_name(file.writer), compressed=True)


class _LineOwner(msgspec.Struct, gc=False):
    pod: str | None = None
    uid: str | None = None
    container_id: str | None = None


_decode_owner = msgspec.json.Decoder(_LineOwner).decode


class FailedPods(NamedTuple):
    names: set[str]
    ids: set[str]  # of the pods, and of their containers up to ID_PREFIX

    def owns(self, line: bytes) -> bool:
        try:
            found = _decode_owner(line)
        except ValueError:
            return False
        if not (found.uid or found.container_id):
            return found.pod in self.names
        return found.uid in self.ids or (found.container_id or "")[:ID_PREFIX] in self.ids


# Given an archive, a folder and the names of pods.
FindFailed = Callable[[Path, str, set[str]], FailedPods]


def _intact_blocks(reader: FileReader, pods: set[str]) -> Iterator[list[bytes]]:
    try:
        for _, data in reader.read(lambda block: not pods.isdisjoint(block.each_key())):
            yield data.splitlines(keepends=True)
    except DamagedFileError as error:
        metrics.warn("damaged-file", str(error))


def _copy(file: File, failed: FailedPods) -> bool:
    """Return False if a purge changed the file meanwhile."""
    target = copy_of(file)
    with FileReader(file) as source:
        blocks = _intact_blocks(source, failed.names)
        texts = (b"".join(x for x in lines if failed.owns(x)) for lines in blocks)
        with rewriter.replacement_for(source, target, texts) as written, disk.commit_lock(file):
            if not source.is_unchanged():
                return False
            if written:
                rewriter.swap_in(target, written)
    return True


def copy_from(files: Iterable[File], find_failed: FindFailed) -> Iterator[File]:
    """Copy the failed pods' lines of closed files, and yield each file that can then be deleted."""
    by_folder: dict[tuple[Path, str], list[File]] = {}
    for file in files:
        by_folder.setdefault((file.root, file.folder), []).append(file)
    for (root, folder), sources in by_folder.items():
        try:
            pods: set[str] = set()
            for file in sources:
                with contextlib.suppress(DamagedFileError), FileReader(file) as reader:
                    pods.update(pod for b in reader.all_blocks() for pod in b.each_key("pod"))
            failed = find_failed(root, folder, pods)
            yield from (file for file in sources if not failed.names or _copy(file, failed))
        except OSError as error:
            problem = f"cannot copy the logs of {folder}'s failed pods, so their files stay"
            metrics.warn("failed-logs", f"{problem}: {error}")
