"""Makes a new version of a closed file, with its index, and swaps it in."""

import contextlib
import os
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence

from isal import igzip

from afterpod.archive import disk
from afterpod.archive.layout import File
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.read.index import Block
from afterpod.archive.read.purge_history import was_purged
from afterpod.archive.write.open_file import write_index
from afterpod.archive.write.writer import Writer

# isal's level 3 takes four times as long for a hundredth less.
GZIP_LEVEL = 2
# A lookup inflates whole members, so a longer block of the plain file is split.
LONGEST_KEPT_BLOCK_BYTES = 8 * index.BLOCK_BYTES

# Expiry and the background compression could otherwise write the same temporary file.
_compressing = threading.Lock()


def gzip_member(data: bytes) -> bytes:
    return bytes(igzip.compress(data, GZIP_LEVEL, mtime=0))


@contextlib.contextmanager
def replacement_for(
    source: FileReader, target: File, texts: Iterable[bytes], kept: Sequence[Block] = ()
) -> Iterator[list[Block]]:
    """Write and sync a temporary replacement for `target`. Only `swap_in` makes it permanent.

    A text that is one of the `kept` blocks of `source` is not decoded again for the index.
    """
    by_extent = {(block.offset, block.length): block for block in kept}
    temporary = disk.temporary_path(target.path)
    blocks: list[Block] = []
    try:
        with open(disk.create(temporary, os.O_TRUNC), "wb") as out:
            offset = 0
            for data in filter(None, texts):
                stored = gzip_member(data) if target.compressed else data
                ending = zlib.crc32(stored[-index.ENDING_BYTES :])
                block = by_extent.get((offset, len(data)))
                if not block or b"\0" in data:  # zeroed by the disk, so its tallies are wrong
                    block = index.describe(offset, data)
                blocks.append(block._replace(at=out.tell(), size=len(stored), ending=ending))
                out.write(stored)
                offset += len(data)
            out.flush()
            with contextlib.suppress(PermissionError):  # root may purge for the writer's user
                os.fchown(out.fileno(), source.status.st_uid, source.status.st_gid)
            os.utime(out.fileno(), ns=(source.status.st_atime_ns, source.status.st_mtime_ns))
            os.fsync(out.fileno())
        yield blocks
    finally:
        temporary.unlink(missing_ok=True)


def swap_in(target: File, blocks: list[Block]) -> None:
    """Replace `target` with its temporary file. The caller holds the writer's commit lock."""
    target.index_path.unlink(missing_ok=True)
    disk.temporary_path(target.path).replace(target.path)
    disk.sync_folder(target.path.parent)
    for other in (target.other_form.path, target.other_form.index_path):
        other.unlink(missing_ok=True)
    disk.sync_folder(target.path.parent)
    with contextlib.suppress(OSError):  # the file is whole without it
        write_index(target, blocks)


def remove_stale_form(file: File) -> None:
    """Of a file that has both forms, delete the one that adds nothing to the other.

    A crash or a repeated backup leaves such pairs.
    """
    if not (file.path.exists() and file.other_form.path.exists()):
        return
    with disk.commit_lock(file), FileReader(file._replace(compressed=True)) as fuller:
        if not fuller.file.other_form.path.exists():  # a compression has just ended
            return
        stale = fuller.file.other_form
        if fuller.file.compressed:
            with stale.path.open("rb") as text:
                # This reads to the end, so that damage raises an error before anything is deleted.
                agree = [data.startswith(text.read(len(data))) for _, data in fuller.scan_all()]
                if not ((all(agree) and not text.read(1)) or was_purged(stale)):
                    raise DamagedFileError(
                        f"{stale.path} is not read, but differs from its .gz: move one away"
                    )
        for path in (stale.path, stale.index_path):
            path.unlink(missing_ok=True)


def _can_be_kept(block: Block) -> bool:
    """Whether it can be a member as it is. The index of an edited file has no tallies."""
    has_tallies = block != block.without_tallies()
    return has_tallies and index.BLOCK_BYTES <= block.length <= LONGEST_KEPT_BLOCK_BYTES


def _texts_around(source: FileReader, kept: Sequence[Block]) -> Iterator[bytes]:
    """The text of each kept block, and what lies between them in blocks of the usual size."""
    done = 0
    for block in kept:
        for offset, data in source.read(start=done) if done < block.offset else ():
            yield data[: block.offset - offset]
            if offset + len(data) >= block.offset:
                break
        yield source.read_block(block)
        done = block.offset + block.length
    yield from (data for _, data in source.read(start=done))


def compress(writer: Writer, file: File) -> None:
    remove_stale_form(file)
    with _compressing, FileReader(file) as source:
        if source.file.compressed:
            return
        file = source.file
        source.check_length()
        kept = list(filter(_can_be_kept, source.blocks))
        with (
            replacement_for(source, file.other_form, _texts_around(source, kept), kept) as blocks,
            writer.commits_paused(),
        ):
            if writer.is_closed:  # the exit could cut the swap short, and leave both forms
                return
            # Not if a purge has changed it meanwhile, or if a partial last line would be lost.
            is_whole = sum(block.length for block in blocks) == source.status.st_size
            if blocks and is_whole and source.is_unchanged():
                swap_in(file.other_form, blocks)


def rebuild_index(reader: FileReader, only_the_rest: bool = False) -> list[Block]:
    """Index the whole file. With `only_the_rest`, the blocks that it has are taken unread."""
    reader.check_length()
    if not only_the_rest:
        return list(map(reader.describe, reader.members()))
    rest = reader.members(reader.indexed_size, reader.indexed_length)
    return [*reader.blocks, *map(reader.describe, rest)]


def replace_index(reader: FileReader, blocks: list[Block]) -> bool:
    """Return False if a purge has replaced the file meanwhile."""
    with disk.commit_lock(reader.file):
        if is_same := reader.file.path.stat().st_ino == reader.status.st_ino:
            write_index(reader.file, blocks)
    return is_same
