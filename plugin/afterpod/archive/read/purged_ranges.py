"""The byte ranges that each purge took out of a file, so that a cursor in it can move along."""

import msgspec

from afterpod.archive import disk
from afterpod.archive.layout import File

Ranges = list[tuple[int, int]]


def read(file: File) -> list[Ranges]:
    try:
        return msgspec.json.decode(file.cuts_path.read_bytes(), type=list[Ranges])
    except FileNotFoundError:
        return []


def add(file: File, ranges: Ranges) -> None:
    """To be called before the file is replaced: a crash between the two then only repeats lines."""
    disk.make_folder(file.cuts_path.parent, disk.TRAVERSE_MODE)
    disk.replace_atomically(file.cuts_path, msgspec.json.encode([*read(file), ranges]))


def moved(offset: int, purges: list[Ranges]) -> int:
    for ranges in purges:
        offset -= sum(min(end, offset) - start for start, end in ranges if start < offset)
    return offset
