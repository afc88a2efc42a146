"""Finds the files to import, reads them as lines, and recognises their format."""

import codecs
import enum
import gzip
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from afterpod.runtime.errors import AfterpodError
from afterpod.sources import cri
from afterpod.sources.imports import cluster_dump

GZIP_MAGIC = b"\x1f\x8b"
_DOCKER_LINE = re.compile(rb'\s*\{.*"log"\s*:\s*".*"stream"\s*:|\s*\{.*"stream"\s*:.*"log"\s*:\s*"')
_YAML_LINE = re.compile(rb"---|(- )?(apiVersion|kind|items|metadata|object|type|action|count):")
# What comes with text that was pasted into a ticket or a script. No data begins a line so.
DECORATION = (b"```", b"#", b"//")
_READ_BYTES = 64 << 10
# So many lines after an unknown first line decide whether the file is a node's log.
_CONFIRMING_LINES = 3


class Format(enum.Enum):
    CRI = enum.auto()
    DOCKER = enum.auto()
    JSON = enum.auto()
    YAML = enum.auto()
    DUMPED_LOGS = enum.auto()  # a pod's logs.txt from `kubectl cluster-info dump`
    OTHER_ENCODING = enum.auto()
    EMPTY = enum.auto()
    UNKNOWN = enum.auto()


class Input(NamedTuple):
    path: Path  # where its bytes are
    name: str  # for messages
    # Its absolute path, before and after following links. A member's is under its packed file's.
    places: tuple[str, ...]
    was_named: bool  # by the user, rather than found in a folder
    size: int
    modified: int  # in nanoseconds
    is_extra: bool = False  # see `Bundles.is_extra`

    @property
    def place(self) -> str:
        return self.places[-1]


# How every message about an encoding ends.
ENCODING_ADVICE = "save it as UTF-8"


class BadInputError(AfterpodError):
    pass


class _NotTextError(BadInputError):
    pass


def find_inputs(paths: Iterable[Path], report: Callable[[str], None]) -> list[Input]:
    """List the files at these paths, each once even if several links lead to it."""
    found: dict[Path, Input] = {}
    for named in paths:
        inside = [named]
        if named.is_dir():
            walk = os.walk(named, onerror=lambda e: report(f"{e.filename}: {e.strerror}"))
            inside = [Path(folder, name) for folder, _, names in walk for name in names]
        for path in sorted(inside, key=lambda path: _oldest_segment_first(path.as_posix())):
            if path.is_file():
                real, status = path.resolve(), path.stat()
                places = path.absolute().as_posix(), real.as_posix()
                each = Input(
                    path, str(path), places, path is named, status.st_size, status.st_mtime_ns
                )
                found.setdefault(real, each)
            elif path is named or path.is_symlink():
                problem = "is not a regular file" if path.exists() else "does not exist"
                report(f"{path}: {problem}")
    return list(found.values())


def in_log_order(inputs: Iterable[Input]) -> list[Input]:
    return sorted(inputs, key=lambda each: _oldest_segment_first(each.place))


def _oldest_segment_first(place: str) -> tuple[object, ...]:
    path = PurePosixPath(place)
    run, _, rotated = path.name.removesuffix(".gz").partition(".log.")
    return path.parent, run.removesuffix(".log").zfill(9), rotated or "~"


def read_lines(each: Input, progress: Callable[[int], None] = lambda _: None) -> Iterator[bytes]:
    """Yield each line as UTF-8 with one newline. `progress` gets each count of bytes read."""
    try:
        blocks = _blocks(each.path, progress)
        head = next(blocks, b"")
        text = codecs.iterdecode(
            itertools.chain([head], blocks), json.detect_encoding(head), "surrogateescape"
        )
        ending = None
        for line in _split_lines(text):
            # The first line decides, since a container can end a line with a CR of its own.
            ending = ending or ("\r\n" if line.endswith("\r\n") else "\n")
            yield (
                line.removesuffix(ending).removesuffix("\n").encode(errors="surrogateescape")
                + b"\n"
            )
    except UnicodeError:
        problem = "not valid UTF-16 or UTF-32 text"
        raise _NotTextError(f"{each.name}: {problem}: {ENCODING_ADVICE}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadInputError(f"{each.name}: {getattr(error, 'strerror', None) or error}") from None


def until_damaged(
    lines: Iterator[bytes], report: Callable[[BadInputError], None]
) -> Iterator[bytes]:
    """Yield the lines before any damage, which are still good."""
    try:
        yield from lines
    except BadInputError as error:
        report(error)


def _blocks(path: Path, progress: Callable[[int], None]) -> Iterator[bytes]:
    with path.open("rb") as raw:
        source = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
        reported = 0
        while block := source.read1(_READ_BYTES):
            yield block
            progress(raw.tell() - reported)
            reported = raw.tell()
        progress(raw.tell() - reported)


def _split_lines(text: Iterable[str]) -> Iterator[str]:
    """Split at LF. A CR ends lines only in a file with no LF, since progress bars print it."""
    unfinished: list[str] = []
    has_newline = False
    for block in text:
        *lines, rest = block.split("\n")
        has_newline = has_newline or bool(lines)
        for line in lines:
            yield "".join([*unfinished, line, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield from [last] if has_newline else last.removesuffix("\r").split("\r")


def format_of(each: Input) -> Format:
    try:
        return _format_of_lines(each.name, (line for line in read_lines(each) if line.strip()))
    except _NotTextError:
        return Format.OTHER_ENCODING


def _node_log_format(line: bytes) -> Format | None:
    if cri.FIRST_LINE.match(line):
        return Format.CRI
    return Format.DOCKER if b'"metadata"' not in line and _DOCKER_LINE.match(line) else None


def _format_of_lines(name: str, lines: Iterator[bytes]) -> Format:
    first = next((line for line in lines if not line.lstrip().startswith(DECORATION)), None)
    if first is None:
        return Format.EMPTY
    if cluster_dump.START.match(first):
        return Format.DUMPED_LOGS
    if log_format := _node_log_format(first):
        return log_format
    # A copy can begin in the middle of a line, as after `tail -c`.
    readable = until_damaged(lines, lambda _: None)  # the import itself reports damage
    following = set(map(_node_log_format, itertools.islice(readable, _CONFIRMING_LINES)))
    if len(following) == 1 and (log_format := following.pop()):
        return log_format
    if b"\0" in first:
        return Format.OTHER_ENCODING
    if first.lstrip().startswith((b"{", b"[")):
        return Format.JSON
    is_yaml = name.removesuffix(".gz").endswith((".yaml", ".yml"))
    return Format.YAML if is_yaml or _YAML_LINE.match(first) else Format.UNKNOWN
