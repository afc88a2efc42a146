"""Finds the files to import, reads them as lines, and recognises their format."""

import enum
import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import webencodings

from afterpod.runtime.errors import AfterpodError
from afterpod.sources import cri

_GZIP_MAGIC = b"\x1f\x8b"
_DOCKER_LINE = re.compile(rb'\s*\{.*"log"\s*:\s*".*"stream"\s*:|\s*\{.*"stream"\s*:.*"log"\s*:\s*"')
_YAML_LINE = re.compile(rb"---|(- )?(apiVersion|kind|items|metadata|object|type|action|count):")
_READ_BYTES = 64 << 10


class Format(enum.Enum):
    CRI = enum.auto()
    DOCKER = enum.auto()
    JSON = enum.auto()
    YAML = enum.auto()
    EMPTY = enum.auto()
    UNKNOWN = enum.auto()


class Input(NamedTuple):
    path: Path
    was_named: bool  # by the user, rather than found in a folder
    size: int


class BadInputError(AfterpodError):
    pass


def find_inputs(paths: Iterable[Path], report: Callable[[str], None]) -> list[Input]:
    """List the files at these paths, each once even if several links lead to it."""
    found: dict[Path, Input] = {}
    for named in paths:
        inside = [named]
        if named.is_dir():
            walk = os.walk(named, onerror=lambda e: report(f"{e.filename}: {e.strerror}"))
            inside = [Path(folder, name) for folder, _, names in walk for name in names]
        for path in sorted(inside, key=_oldest_segment_first):
            if path.is_file():
                found.setdefault(path.resolve(), Input(path, path is named, path.stat().st_size))
            elif path is named or path.is_symlink():
                problem = "is not a regular file" if path.exists() else "does not exist"
                report(f"{path}: {problem}")
    return list(found.values())


def _oldest_segment_first(path: Path) -> tuple[object, ...]:
    run, _, rotated = path.name.removesuffix(".gz").partition(".log.")
    return path.parent, run.removesuffix(".log").zfill(9), rotated or "~"


def read_lines(path: Path, progress: Callable[[int], None] = lambda _: None) -> Iterator[bytes]:
    """Yield each line as UTF-8 with one newline. `progress` gets each count of bytes read."""
    try:
        text, _ = webencodings.iter_decode(_blocks(path, progress), "utf-8", "surrogateescape")
        ending = None
        for line in _split_lines(text):
            # The first line decides, since a container can end a line with a CR of its own.
            ending = ending or ("\r\n" if line.endswith("\r\n") else "\n")
            yield (
                line.removesuffix(ending).removesuffix("\n").encode(errors="surrogateescape")
                + b"\n"
            )
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise BadInputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _blocks(path: Path, progress: Callable[[int], None]) -> Iterator[bytes]:
    with path.open("rb") as raw:
        source = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        reported = 0
        while block := source.read1(_READ_BYTES):
            yield block
            progress(raw.tell() - reported)
            reported = raw.tell()
        progress(raw.tell() - reported)


def _split_lines(text: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for block in text:
        *lines, rest = block.split("\n")
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def format_of(path: Path) -> Format:
    first = next((line for line in read_lines(path) if line.strip()[:1] not in b"#"), None)
    if first is None:
        return Format.EMPTY
    if cri.FIRST_LINE.match(first):
        return Format.CRI
    if b'"metadata"' not in first and _DOCKER_LINE.match(first):
        return Format.DOCKER
    if first.lstrip().startswith((b"{", b"[")):
        return Format.JSON
    is_yaml = path.name.removesuffix(".gz").endswith((".yaml", ".yml"))
    return Format.YAML if is_yaml or _YAML_LINE.match(first) else Format.UNKNOWN
