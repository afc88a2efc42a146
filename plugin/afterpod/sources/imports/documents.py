"""The Kubernetes objects in saved watch streams and kubectl output."""

import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from afterpod.runtime import yaml_checks
from afterpod.sources.imports.input_formats import (
    DECORATION,
    ENCODING_ADVICE,
    BadInputError,
    FileType,
    lines_in,
)

_SPACE = re.compile(r"\s*")
_DECORATED_LINE = re.compile(rb"\n(?:%b).*" % DECORATION.pattern)
_WATCH_TYPES = ("ADDED", "MODIFIED", "DELETED")
_TOP_KEY = re.compile(rb"(?:apiVersion|kind|items|metadata):")
_LONE_SURROGATE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


class Document(NamedTuple):
    location: str  # for messages
    api_version: str
    kind: str
    content: dict[str, Any]
    deleted: bool


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """A YAML loader that keeps timestamps as strings, as they are in JSON."""


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)


def read_documents(
    name: str,
    file_format: FileType,
    blocks: Iterator[bytes],
    report: Callable[[str], None],
    implied_kind: tuple[str, str] = ("", ""),
) -> Iterator[Document]:
    """Yield a file's objects. A bad line of a watch stream is reported and skipped."""
    lines = lines_in(_cleaned(name, blocks, report))
    values = (
        _yaml_values(name, lines)
        if file_format is FileType.YAML
        else _json_values(name, lines, report)
    )
    try:
        for location, value in values:
            yield from _unwrap(location, value, implied_kind)
    except RecursionError:
        raise BadInputError(f"{name}: nested too deeply") from None


def _cleaned(name: str, blocks: Iterator[bytes], report: Callable[[str], None]) -> Iterator[bytes]:
    """Blank out decorations, and report the first line that is not UTF-8, as no object has one."""
    number, is_utf8 = 1, True
    for block in (_DECORATED_LINE.sub(b"\n", b"\n" + each)[1:] for each in blocks):
        try:
            block.decode()
        except UnicodeDecodeError as error:
            if is_utf8:
                line = number + block.count(b"\n", 0, error.start)
                report(f"{name}:{line}: not UTF-8, so some characters are lost: {ENCODING_ADVICE}")
            is_utf8 = False
        number += block.count(b"\n")
        yield block


def _json_text(data: bytes) -> str:
    """Decode JSON text, keeping the escape of a lone surrogate as text: UTF-8 cannot hold it."""
    text = data.decode(errors="replace")
    if "\\u" not in text:
        return text
    return _LONE_SURROGATE.sub(lambda match: "\\" * bool(match[1]) + match[0], text)


def _cause(error: Exception) -> str:
    if "integer string conversion" in str(error):  # Python's limit, which has no type of its own
        return f"a number has more than {sys.get_int_max_str_digits():,} digits"
    return str(getattr(error, "msg", error))


def _json_values(
    name: str, lines: Iterator[bytes], report: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    if not (first := next(numbered, None)):
        return
    if not first[1].rstrip().endswith((b"}", b"]")) and not first[1].lstrip().startswith(b'{"'):
        yield from _indented_values(
            name, _json_text(b"".join([b"\n" * (first[0] - 1), first[1], *lines])), report
        )
        return
    for number, line in itertools.chain([first], numbered):
        try:
            yield f"{name}:{number}", json.loads(_json_text(line))
        except (ValueError, RecursionError) as error:
            report(f"{name}:{number}: not valid JSON: {_cause(error)}")


def _indented_values(
    name: str, text: str, report: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    """Parse consecutive indented objects, as `kubectl get --watch -o json` prints them.

    After an error it goes on with the next object, since a warning of kubectl can be among them.
    """
    decoder, at = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, space.end())
        except ValueError as error:
            place = getattr(error, "pos", space.end())
            line = text.count("\n", 0, place) + 1
            report(f"{name}:{line}: not valid JSON: {_cause(error)}")
            if (at := text.find("\n{", max(place - 1, space.end()))) < 0:
                return
        else:
            yield name, value


def _yaml_parts(lines: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """Split where an object follows another with no `---`, as after `kubectl get -o yaml >>`.

    The YAML parser would silently keep only the last. Each part comes with its first line's number.
    """
    first, part, keys = 1, list[bytes](), set[bytes]()
    for number, line in enumerate(lines, 1):
        key = _TOP_KEY.match(line)
        if line.startswith(b"---"):
            keys.clear()
        elif key and key[0] in keys:
            yield first, b"".join(part)
            first, part, keys = number, [], set()
        if key:
            keys.add(key[0])
        part.append(line)
    yield first, b"".join(part)


def _yaml_values(name: str, lines: Iterator[bytes]) -> Iterator[tuple[str, Any]]:
    for first_line, part in _yaml_parts(lines):
        try:
            yaml_checks.check_size(text := part.decode(errors="replace"))
            for value in yaml.load_all(text, _Loader):
                yield name, value
        except yaml.YAMLError as error:
            line, cause = yaml_checks.describe(error, first_line)
            location = f"{name}:{line}" if line else name
            raise BadInputError(f"{location}: not valid YAML: {cause}") from None
        except ValueError as error:
            raise BadInputError(f"{name}: not valid YAML: {_cause(error)}") from None


def _unwrap(
    location: str, value: Any, outer: tuple[str, str] = ("", ""), deleted: bool = False
) -> Iterator[Document]:
    if isinstance(value, list):
        for item in value:
            yield from _unwrap(location, item, outer)
    elif not isinstance(value, dict):
        return
    elif "kind" not in value and isinstance(value.get("object"), dict):
        if value.get("type") in _WATCH_TYPES:
            yield from _unwrap(location, value["object"], deleted=value["type"] == "DELETED")
    else:
        # The API's own lists name the kind once, as in PodList.
        api_version, kind = str(value.get("apiVersion", outer[0])), str(value.get("kind", outer[1]))
        if (kind.endswith("List") or (kind and "kind" not in value)) and "items" in value:
            yield Document(location, api_version, "List", {}, False)
            yield from _unwrap(location, value["items"], (api_version, kind.removesuffix("List")))
        elif kind:
            yield Document(location, api_version, kind, value, deleted)
