"""The names and locations of the files in an archive of format 1."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, cast

from afterpod.records import Family as Family
from afterpod.records import folder_of
from afterpod.runtime.errors import AfterpodError

FORMAT = 1
HIDDEN = ".afterpod"

FAMILIES: tuple[Family, ...] = ("events", "logs")

WRITER_NAME = re.compile(r"[a-z0-9-]{1,100}")
_FILE_NAME = re.compile(
    rf"(\d{{4}}-\d\d-\d\d)\.({WRITER_NAME.pattern})\.(\d{{4,}})\.(logs|events)\.jsonl(\.gz)?"
)


class Stream(NamedTuple):
    """One writer's files of one family in one folder. They are written one after the other."""

    folder: str
    family: Family


class File(NamedTuple):
    """A data file. Files of one stream sort in the order in which they were written."""

    root: Path
    folder: str
    family: Family
    day: str
    writer: str
    number: int
    compressed: bool = False

    @property
    def stream(self) -> Stream:
        return Stream(self.folder, self.family)

    @property
    def place(self) -> tuple[str, int]:
        """Its place in the order of its stream, which compression does not change."""
        return self.day, self.number

    @property
    def name(self) -> str:
        suffix = ".gz" if self.compressed else ""
        return f"{self.day}.{self.writer}.{self.number:04d}.{self.family}.jsonl{suffix}"

    @property
    def path(self) -> Path:
        return self.root / self.folder / self.name

    @property
    def other_form(self) -> "File":
        """The compressed form of a plain file, or the plain form of a compressed one."""
        return self._replace(compressed=not self.compressed)

    @property
    def index_path(self) -> Path:
        return index_folder(self.root, self.folder) / f"{self.name}.idx"

    @property
    def purged_ranges_paths(self) -> tuple[Path, Path]:
        """Where the ranges that `purge` removed are listed, and where earlier releases put that."""
        name = f"{self.folder}/{self.name.removesuffix('.gz')}.cuts"
        return self.root.joinpath(HIDDEN, "purged", name), index_folder(self.root, name)


def index_folder(root: Path, folder: str) -> Path:
    return root / HIDDEN / "index" / folder


def table_path(root: Path, folder: str) -> Path:
    return index_folder(root, folder) / "runs.sqlite"


def writer_path(root: Path, writer: str, suffix: str) -> Path:
    return root / HIDDEN / f"{writer}.{suffix}"


def folders(root: Path) -> list[str]:
    with os.scandir(root) as entries:
        return sorted(e.name for e in entries if folder_of(e.name) == e.name and e.is_dir())


def parse_file(root: Path, folder: str, name: str) -> File | None:
    if not (match := _FILE_NAME.fullmatch(name)):
        return None
    day, writer, number, family, gz = match.groups()
    return File(root, folder, cast(Family, family), day, writer, int(number), bool(gz))


def files_in(
    root: Path,
    folder: str,
    family: Family | None = None,
    without: Iterable[str] = (),
) -> list[File]:
    """List a folder's files in order. Of a file that has both forms, only the compressed one."""
    try:
        names = set(os.listdir(root / folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    part = f".{family}." if family else ""
    wanted = [n for n in names.difference(without) if part in n and f"{n}.gz" not in names]
    found = {file for name in wanted if (file := parse_file(root, folder, name))}
    return sorted(file for file in found if family in (None, file.family))


def files(
    root: Path, in_folders: Iterable[str] | None = None, writer: str | None = None
) -> Iterator[File]:
    for folder in folders(root) if in_folders is None else in_folders:
        yield from (file for file in files_in(root, folder) if writer in (None, file.writer))


def check_format(root: Path) -> None:
    """Refuse a newer format. A copy of only the data files has no marker, and counts as 1."""
    marker = root / HIDDEN / "format"
    try:
        text = marker.read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    if text.isdecimal() and int(text) > FORMAT:
        raise AfterpodError(
            f"{root} is an archive of format {text}, and this afterpod knows only format {FORMAT}: "
            "upgrade afterpod"
        )
