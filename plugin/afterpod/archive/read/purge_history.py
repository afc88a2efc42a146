"""The byte ranges that each purge removed from a file, by which offsets into it are corrected.

Outputs and running queries hold such offsets. The list cannot be rebuilt, so it is kept outside
the index.
"""

import contextlib
import os
import sys
from itertools import takewhile
from pathlib import Path

import msgspec

from afterpod.archive import layout
from afterpod.archive.layout import File

# The (start, end) offsets of the text that one purge removed from a file. The last pair is empty,
# and gives the size on disk of the file that the purge replaced.
Ranges = list[tuple[int, int]]

# In place of a damaged list: more purges than any offset has seen, each of which removed it all.
UNKNOWN: list[Ranges] = [[(0, sys.maxsize)]] * 1000


def purged_ranges(file: File) -> list[Ranges]:
    """What each purge removed from the file, oldest first. Raises ValueError if that is damaged."""
    for path in file.purged_ranges_paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return msgspec.json.decode(path.read_bytes(), type=list[Ranges])
    return []


def purges_or_unknown(file: File) -> list[Ranges]:
    """Like `purged_ranges`, but a damaged list leads every earlier offset back to the start."""
    try:
        return purged_ranges(file)
    except ValueError:
        return UNKNOWN


def purges_before(file: File, size: int) -> list[Ranges]:
    """The purges that an open file of this size has been through. Later ones replace it."""
    with contextlib.suppress(OSError):
        return list(
            takewhile(lambda ranges: ranges[-1:] != [(size, size)], purges_or_unknown(file))
        )
    return []


def was_purged(file: File) -> bool:
    return any(map(os.path.exists, file.purged_ranges_paths))


def offset_after(purges: list[Ranges], offset: int) -> int:
    """Where an offset from before these purges lies after them."""
    for ranges in purges:
        offset -= sum(min(end, offset) - start for start, end in ranges if start < offset)
    return offset


def store(file: File, purges: list[Ranges]) -> None:
    from afterpod.archive import disk  # imported late: its metrics would slow every query

    path, in_index = file.purged_ranges_paths
    for folder in (path.parent.parent, path.parent):
        disk.make_folder(folder, disk.TRAVERSE_MODE)
    disk.replace_atomically(path, msgspec.json.encode(purges), like=file.path.parent)
    with contextlib.suppress(OSError):
        in_index.unlink()


def move_out_of_index(root: Path, writer: str) -> None:
    """Move the lists that earlier releases kept in the index. The caller holds the commit lock."""
    for path in layout.index_folder(root, "").glob(f"*/*.{writer}.*.cuts"):
        if (file := layout.parse_file(root, path.parent.name, path.stem)) and file.writer == writer:
            with contextlib.suppress(OSError):  # it is still read where it is
                store(file, purges_or_unknown(file))
