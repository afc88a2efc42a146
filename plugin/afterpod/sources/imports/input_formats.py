"""Finds the files to import, reads them as lines, and recognises their format."""

import codecs
import enum
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import size_text
from afterpod.sources import cri
from afterpod.sources.imports import cluster_dump

GZIP_MAGIC = b"\x1f\x8b"
# A line is held in memory several times over. Runtimes split theirs at 16 KiB.
MAX_LINE_CHARACTERS = 64 << 20
_DOCKER_KEYS = re.compile(rb'"log"\s*:\s*"'), re.compile(rb'"stream"\s*:')
_YAML_LINE = re.compile(rb"---|(- )?(apiVersion|kind|items|metadata|object|type|action|count):")
_JSON_START = re.compile(rb"\s*+(?:\{|\[\s*+(?:[{\]]|$))")
_OBJECT_KEY = re.compile(rb'"apiVersion"\s*:|^(?:- | *)apiVersion: ')
_OBJECT_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml")
_DESCRIPTION = re.compile(rb"Name: +\S+\s+(?:Namespace|Roles): ")
_TABLE = re.compile(rb"(?:NAMESPACE +)?(?:NAME|LAST SEEN)  [A-Z ()/-]++\s*$")
# What comes with text that was pasted into a ticket or a script: a fence, a comment, or the
# command after its prompt. No data begins a line so.
DECORATION = re.compile(
    rb"```|#|//"
    rb'|(?![\s{"-]|\[[{"]|\w+: )(?:.{0,120}(?:[$#%>]|\xe2\x9d\xaf) ?)?(?:kubectl|oc|k) \S'
)
# So many lines at the start decide the format, of which so many can be text above an object.
_HEAD_LINES = 100
_HEAD_LINE_BYTES = 256 << 10
_TEXT_LINES = 12
_READ_BYTES = 64 << 10
# So many lines after an unknown first line decide whether the file is a node's log.
_CONFIRMING_LINES = 3


class FileType(enum.Enum):
    CRI = enum.auto()
    DOCKER = enum.auto()
    JSON = enum.auto()
    YAML = enum.auto()
    DUMPED_LOGS = enum.auto()  # a pod's logs.txt from `kubectl cluster-info dump`
    PLAIN_LOG = enum.auto()  # from `kubectl logs`
    DESCRIPTION = enum.auto()
    TABLE = enum.auto()
    TEXT_ABOVE_OBJECTS = enum.auto()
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


def lines_in(blocks: Iterable[bytes]) -> Iterator[bytes]:
    return itertools.chain.from_iterable(map(io.BytesIO, blocks))


def read_blocks(
    each: Input,
    report: Callable[[BadInputError], None],
    progress: Callable[[int], None] = lambda _: None,
) -> Iterator[bytes]:
    """Yield whole lines, as UTF-8 with one newline each. `progress` gets each count of bytes read.

    Damage is reported and ends the lines. Those before it are still good.
    """
    try:
        blocks = _blocks(each.path, progress)
        head = next(blocks, b"")
        text = codecs.iterdecode(
            itertools.chain([head], blocks), json.detect_encoding(head), "surrogateescape"
        )
        ending = None
        for lines in _at_line_ends(each.name, text):
            # The first line decides, since a container can end a line with a CR of its own.
            ending = ending or ("\r\n" if "\r\n" in lines[: lines.find("\n") + 1] else "\n")
            data = lines.replace(ending, "\n").encode(errors="surrogateescape")
            yield data if data.endswith(b"\n") else data + b"\n"
    except BadInputError as error:
        report(error)
    except UnicodeError:
        report(_NotTextError(f"{each.name}: not valid UTF-16 or UTF-32 text: {ENCODING_ADVICE}"))
    except (OSError, EOFError, zlib.error) as error:
        report(BadInputError(f"{each.name}: {getattr(error, 'strerror', None) or error}"))


def _blocks(path: Path, progress: Callable[[int], None]) -> Iterator[bytes]:
    with path.open("rb") as raw:
        source = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
        reported = 0
        while block := source.read1(_READ_BYTES):
            yield block
            progress(raw.tell() - reported)
            reported = raw.tell()
        progress(raw.tell() - reported)


def _at_line_ends(name: str, text: Iterable[str]) -> Iterator[str]:
    """Cut after an LF. A CR ends lines only in a file with no LF, since progress bars print it."""
    unfinished: list[str] = []
    count = waiting = 0
    for block in text:
        lines, newline, rest = block.rpartition("\n")
        if newline:
            yield "".join([*unfinished, lines, newline])
            unfinished, waiting = [], 0
        unfinished.append(rest)
        count, waiting = count + block.count("\n"), waiting + len(rest)
        if waiting > MAX_LINE_CHARACTERS:
            raise BadInputError(
                f"{name}:{count + 1}: the line is longer than the limit of "
                f"{size_text(MAX_LINE_CHARACTERS)}, so the file was read only up to it. "
                "Break it with `fold`, or with `jq .` if it is JSON"
            )
    if last := "".join(unfinished):
        yield last if count else last.replace("\r", "\n")


def format_of(each: Input) -> FileType:
    damage: list[BadInputError] = []  # the import itself reports any after the first line
    lines = filter(bytes.strip, lines_in(read_blocks(each, damage.append)))
    if not (head := list(itertools.islice(lines, 1))) and damage:
        if isinstance(damage[0], _NotTextError):
            return FileType.OTHER_ENCODING
        raise damage[0]
    head += (line[:_HEAD_LINE_BYTES] for line in itertools.islice(lines, _HEAD_LINES))
    suffix = PurePosixPath(each.name.removesuffix(".gz")).suffix
    file_format = _format_of_lines(suffix, head)
    # Any text can be a log, so in a folder its name must say so. A link could lead to any file.
    is_log = each.was_named or (suffix == ".log" and not each.path.is_symlink())
    return FileType.PLAIN_LOG if file_format is FileType.UNKNOWN and is_log else file_format


def _node_log_format(line: bytes) -> FileType | None:
    if cri.FIRST_LINE.match(line):
        return FileType.CRI
    is_docker = line.lstrip().startswith(b"{") and all(key.search(line) for key in _DOCKER_KEYS)
    return FileType.DOCKER if is_docker and b'"metadata"' not in line else None


def _format_of_lines(suffix: str, head: list[bytes]) -> FileType:
    if not (lines := [line for line in head if not DECORATION.match(line.lstrip())]):
        return FileType.UNKNOWN if head and suffix not in _OBJECT_SUFFIXES else FileType.EMPTY
    first = lines[0]
    if cluster_dump.START.match(first):
        return FileType.DUMPED_LOGS
    if log_format := _node_log_format(first):
        return log_format
    # A copy can begin in the middle of a line, as after `tail -c`.
    following = set(map(_node_log_format, lines[1 : 1 + _CONFIRMING_LINES]))
    if len(following) == 1 and (log_format := following.pop()):
        return log_format
    if b"\0" in first:
        return FileType.OTHER_ENCODING
    if _DESCRIPTION.match(b"".join(lines[:2])):
        return FileType.DESCRIPTION
    if _TABLE.match(first):
        return FileType.TABLE
    # A program's log can be JSON too, and can quote an object further down.
    keys = [number for number, line in enumerate(lines) if _OBJECT_KEY.search(line)]
    is_objects = suffix in _OBJECT_SUFFIXES or (keys and suffix != ".log")
    if is_objects or (keys and keys[0] < _CONFIRMING_LINES):
        if _JSON_START.match(first):
            return FileType.JSON
        if suffix in (".yaml", ".yml") or _YAML_LINE.match(first):
            return FileType.YAML
    is_below_text = is_objects and keys and keys[0] < _TEXT_LINES
    return FileType.TEXT_ABOVE_OBJECTS if is_below_text else FileType.UNKNOWN
