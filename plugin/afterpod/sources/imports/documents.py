"""The Kubernetes objects in saved watch streams and kubectl output."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from afterpod.loglines import as_text
from afterpod.sources.imports.input_formats import BadInputError, Format

_SPACE = re.compile(r"\s*")
_WATCH_TYPES = ("ADDED", "MODIFIED", "DELETED")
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
    name: str, file_format: Format, lines: Iterator[bytes], report: Callable[[str], None]
) -> Iterator[Document]:
    """Yield a file's objects. A bad line of a watch stream is reported and skipped."""
    values = (
        _yaml_values(name, lines)
        if file_format is Format.YAML
        else _json_values(name, lines, report)
    )
    for location, value in values:
        yield from _unwrap(location, value)


def _json_text(data: bytes) -> str:
    """Decode JSON text, keeping the escape of a lone surrogate as text: UTF-8 cannot hold it."""
    text = data.decode(errors="replace")
    return _LONE_SURROGATE.sub(lambda match: "\\" * bool(match[1]) + match[0], text)


def _json_values(
    name: str, lines: Iterator[bytes], report: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first = next(numbered)
    if not first[1].rstrip().endswith((b"}", b"]")) and not first[1].lstrip().startswith(b'{"'):
        yield from _indented_values(
            name, _json_text(b"".join([b"\n" * (first[0] - 1), first[1], *lines]))
        )
        return
    for number, line in itertools.chain([first], numbered):
        try:
            yield f"{name}:{number}", json.loads(_json_text(line))
        except (json.JSONDecodeError, RecursionError) as error:
            report(f"{name}:{number}: not valid JSON: {getattr(error, 'msg', error)}")


def _indented_values(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Parse consecutive indented objects, as `kubectl get --watch -o json` prints them."""
    decoder, at = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, space.end())
        except json.JSONDecodeError as error:
            raise BadInputError(f"{name}:{error.lineno}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise BadInputError(f"{name}: nested too deeply") from None
        yield name, value


def _yaml_values(name: str, lines: Iterator[bytes]) -> Iterator[tuple[str, Any]]:
    try:
        for value in yaml.load_all(as_text(b"".join(lines)), _Loader):
            yield name, value
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{name}:{mark.line + 1}" if mark else name
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise BadInputError(f"{location}: not valid YAML: {problem}") from None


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
        if kind.endswith("List") and "items" in value:
            yield Document(location, api_version, "List", {}, False)
            yield from _unwrap(location, value["items"], (api_version, kind.removesuffix("List")))
        elif kind:
            yield Document(location, api_version, kind, value, deleted)
