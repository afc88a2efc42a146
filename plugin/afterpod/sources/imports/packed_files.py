"""Unpacks tar and zip files into a temporary folder.

A member's name is only a label. Its bytes go to a numbered file, and links and devices are never
created, so no member can reach outside the folder.
"""

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from afterpod.runtime.settings import size_text
from afterpod.sources.imports.input_formats import GZIP_MAGIC, Input, in_log_order

# Logs and YAML shrink to between a 5th and a 50th. A small file may exceed the ratio.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 256 << 20
MAX_UNPACKED_BYTES = 32 << 30
# What each member counts besides its content, so that their number is limited too.
MEMBER_BYTES = 4 << 10
# Enough for a must-gather's .tar.gz inside a ticket's .zip, with rotated logs inside that.
MAX_NESTING = 4

_BLOCK_BYTES = 1 << 20
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, NotImplementedError)
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    GZIP_MAGIC: gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_Member = tuple[str, IO[bytes]]


class _TooLargeError(Exception):
    pass


class _Allowance:
    """The bytes that one file may still expand to, with all that is packed inside it."""

    def __init__(self, packed_bytes: int) -> None:
        by_ratio = max(packed_bytes * MAX_EXPANSION, ALWAYS_ALLOWED_BYTES)
        self.limit = self._left = min(by_ratio, MAX_UNPACKED_BYTES)

    def require(self, count: int) -> None:
        if count > self._left:
            raise _TooLargeError

    def spend(self, count: int) -> None:
        self.require(count)
        self._left -= count


class _Metered(io.RawIOBase):
    """Counts what is really read, since the sizes in headers can be false."""

    def __init__(self, source: IO[bytes], allowance: _Allowance) -> None:
        self._source, self._allowance = source, allowance

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(min(size, _BLOCK_BYTES) if size >= 0 else _BLOCK_BYTES)
        self._allowance.spend(len(data))
        return data


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _decompressed(path: Path) -> IO[bytes]:
    head = _head(path)
    opener = next((each for magic, each in _DECOMPRESSORS.items() if head.startswith(magic)), None)
    return opener(path) if opener else path.open("rb")


def _is_tar(path: Path) -> bool:
    with contextlib.suppress(*_DAMAGE), _decompressed(path) as file:
        return file.read(tarfile.BLOCKSIZE)[257:263] in (b"ustar\0", b"ustar ")
    return False


def _tar_members(path: Path, allowance: _Allowance) -> Iterator[_Member]:
    with _decompressed(path) as file:
        metered: Any = _Metered(file, allowance)
        with tarfile.open(fileobj=metered, mode="r|") as tar:
            for member in tar:
                allowance.spend(MEMBER_BYTES + (member.size if member.issparse() else 0))
                allowance.require(member.size)
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, content
        while metered.read():  # the checksum is at the very end
            pass


def _zip_members(path: Path, allowance: _Allowance) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as packed:
        members = packed.infolist()
        # zipfile stops at each member's declared size.
        allowance.spend(sum(MEMBER_BYTES + member.file_size for member in members))
        for member in members:
            if member.flag_bits & 1:
                raise ValueError("it has a password")
            # With the other methods, zipfile puts no bound on the memory for one read.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed with a method other than Deflate")
            if not member.is_dir() and not stat.S_ISLNK(member.external_attr >> 16):
                with packed.open(member) as content:
                    # Windows PowerShell writes backslashes.
                    yield member.filename.replace("\\", "/"), content


class Unpacker:
    def __init__(self, folder: Path, report: Callable[[str], None]) -> None:
        self._paths = (folder / str(number) for number in itertools.count())
        self._report = report

    def files_in(self, each: Input) -> list[Input]:
        """List the members of a tar or zip file, or else the file itself.

        One that expands past its limit is refused whole. Of a damaged one, the members before the
        damage are still good. Both are reported.
        """
        allowance = _Allowance(each.size)
        try:
            return in_log_order(self._files_in(each, allowance, 0))
        except _TooLargeError:
            self._report(
                f"{each.name}: expands past the limit of {size_text(allowance.limit)} for a file "
                "of its size. If you trust it, unpack it yourself and import the result"
            )
        except OSError as error:
            self._report(f"{each.name}: {error.strerror}")
        return []

    def _files_in(self, each: Input, allowance: _Allowance, depth: int) -> Iterator[Input]:
        head = _head(each.path)
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            members = _zip_members(each.path, allowance)
        elif _is_tar(each.path):
            members = _tar_members(each.path, allowance)
        else:
            if head.startswith(GZIP_MAGIC):
                _measure(each.path, allowance)
            yield each
            return
        if depth == MAX_NESTING:
            self._report(f"{each.name}: packed more than {MAX_NESTING} levels deep")
            return
        for member in self._saved(each, members):
            yield from self._files_in(member, allowance, depth + 1)

    def _saved(self, packed: Input, members: Iterator[_Member]) -> Iterator[Input]:
        try:
            for name, content in members:
                path = next(self._paths)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file, _BLOCK_BYTES)
                label = name.removeprefix("./").lstrip("/")
                places = (f"{packed.places[-1]}/{label}",)
                size = path.stat().st_size
                yield Input(path, f"{packed.name}/{label}", places, False, size, packed.modified)
        except (*_DAMAGE, tarfile.TarError, zipfile.BadZipFile, RecursionError) as error:
            problem = getattr(error, "strerror", None) or error
            self._report(f"{packed.name}: cannot be unpacked to its end: {problem}")


def _measure(path: Path, allowance: _Allowance) -> None:
    """Decompress a gzipped file once, which is far quicker than reading its lines."""
    # Damage is reported when its lines are read.
    with contextlib.suppress(*_DAMAGE), _decompressed(path) as file:
        metered = _Metered(file, allowance)
        while metered.read():
            pass
