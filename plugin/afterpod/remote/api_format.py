"""The HTTP API's format, which is derived from the type annotations of `QueryService`.

Each argument is a URL parameter with a JSON value, and the answer is a stream of JSON lines. So a
new query, option or field needs no change here. docs/team-access.md describes the routes.
"""

import dataclasses
import functools
import inspect
import json
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

import msgspec

from afterpod.query.model import ForbiddenError, NotFoundError
from afterpod.query.service import QueryService
from afterpod.runtime.errors import AfterpodError, UsageError

GROUP = "archive.afterpod"
VERSION = "v1"
BASE_PATH = f"/apis/{GROUP}/{VERSION}"
# The URL parameter that says how to write the commands that an answer suggests.
INVOKED_AS = "invokedAs"


class UnauthorizedError(AfterpodError):
    """The caller is not known."""


class LimitError(AfterpodError):
    """The request is past one of the server's limits."""


class UnavailableError(AfterpodError):
    """The server cannot answer now, or cannot be reached."""


class UnknownRouteError(AfterpodError):
    """The server has no such path or method."""


# The first row that fits an error gives its HTTP code and reason, and a reason gives the error.
_ERRORS: tuple[tuple[type[AfterpodError], int, str], ...] = (
    (UsageError, 400, "BadRequest"),
    (UnauthorizedError, 401, "Unauthorized"),
    (ForbiddenError, 403, "Forbidden"),
    (NotFoundError, 404, "NotFound"),
    (UnknownRouteError, 405, "MethodNotAllowed"),
    (LimitError, 429, "TooManyRequests"),
    (UnavailableError, 503, "ServiceUnavailable"),
    (AfterpodError, 400, "QueryFailed"),
)


class Status(msgspec.Struct, kw_only=True, rename="camel"):
    """An error, in Kubernetes' form."""

    kind: str = "Status"
    api_version: str = "v1"
    metadata: dict[str, Any] = {}
    status: str = "Failure"
    message: str
    reason: str = ""
    code: int = 500


def status_of(error: AfterpodError) -> Status:
    code, reason = next(row[1:] for row in _ERRORS if isinstance(error, row[0]))
    message = str(error).encode(errors="backslashreplace").decode()
    return Status(message=message, reason=reason, code=code)


def error_of(reason: str, message: str) -> AfterpodError:
    return next((row[0] for row in _ERRORS if row[2] == reason), AfterpodError)(message)


class Installation(msgspec.Struct, kw_only=True, rename="camel"):
    """What the discovery document says besides its resources."""

    release: str | None = None  # NAMESPACE/NAME
    logs_on_nodes: bool = False


class Frame(msgspec.Struct, omit_defaults=True):
    """One line of an answer: its `value`, then any `item`s, then `end` or `error`."""

    value: Any = msgspec.UNSET
    item: Any = msgspec.UNSET
    warning: str | None = None
    error: Status | None = None
    end: bool = False

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


_hints: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


def _is_named_tuple(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, tuple) and hasattr(hint, "_fields")


def _choices(hint: Any) -> list[Any]:
    is_union = get_origin(hint) in (Union, types.UnionType)
    return [each for each in get_args(hint) if each is not type(None)] if is_union else []


def _has_tuple_keys(hint: Any) -> bool:
    return get_origin(hint) is dict and get_origin(get_args(hint)[0]) is tuple


@functools.cache
def _is_native(hint: Any) -> bool:
    """Whether msgspec alone gives the type a form that can gain fields in a later release."""
    if _is_named_tuple(hint) or _has_tuple_keys(hint):
        return False
    if sum(hasattr(each, "__struct_fields__") for each in _choices(hint)) > 1:
        return False
    return all(map(_is_native, get_args(hint)))


def _plain(value: Any, hint: Any) -> Any:
    """Turn named tuples into maps, tuple keys into pairs, and a union's choice into a tag."""
    if value is None or _is_native(hint):
        return value
    if _is_named_tuple(hint):
        hints = {k: h for k, h in _hints(hint).items() if get_origin(h) is not Iterator}
        return {name: _plain(getattr(value, name), hints[name]) for name in hints}
    if choices := _choices(hint):
        if len(choices) == 1:
            return _plain(value, choices[0])
        chosen = next(each for each in choices if isinstance(value, get_origin(each) or each))
        return {chosen.__name__: _plain(value, chosen)}
    if get_origin(hint) is dict:
        return [[key, _plain(item, get_args(hint)[1])] for key, item in value.items()]
    return [_plain(item, get_args(hint)[0]) for item in value]


def _typed(data: Any, hint: Any, **given: Any) -> Any:
    """Undo `_plain`. Fields from a later release are ignored."""
    if _is_native(hint):
        return msgspec.convert(data, hint)
    if _is_named_tuple(hint):
        hints = _hints(hint)
        return hint(**{k: _typed(v, hints[k]) for k, v in data.items() if k in hints}, **given)
    if choices := _choices(hint):
        if data is None or len(choices) == 1:
            return None if data is None else _typed(data, choices[0])
        ((name, inner),) = data.items()
        return _typed(inner, {each.__name__: each for each in choices}[name])
    first, *rest = get_args(hint)
    if get_origin(hint) is dict:
        return {msgspec.convert(key, first): _typed(item, rest[0]) for key, item in data}
    items = [_typed(item, first) for item in data]
    return items if get_origin(hint) in (list, Sequence) else get_origin(hint)(items)


def _without_defaults(value: Any) -> Any:
    """Leave out unused options, so that a server from before they were added still answers."""
    data = msgspec.to_builtins(value)
    if not dataclasses.is_dataclass(value):
        return data
    fields = dataclasses.fields(value)
    return {f.name: data[f.name] for f in fields if getattr(value, f.name) != f.default}


class Query(NamedTuple):
    """A method of `QueryService`, and how its calls and answers travel."""

    name: str
    signature: inspect.Signature
    hints: dict[str, Any]

    def parameters(self, arguments: Mapping[str, Any]) -> dict[str, str]:
        # Python's own JSON, since it can carry a pattern that is not valid UTF-8.
        return {
            name: json.dumps(_without_defaults(value), separators=(",", ":"))
            for name, value in arguments.items()
            if value != self.signature.parameters[name].default
        }

    def arguments(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        """Decode a call. An unknown option is refused, since ignoring it gives a wrong answer."""
        arguments = {}
        unknown = [name for name in parameters if name not in self.signature.parameters]
        for name, parameter in self.signature.parameters.items():
            if name not in parameters and parameter.default is not parameter.empty:
                continue
            hint = self.hints[name]
            try:
                data = json.loads(parameters.get(name, "null" if _choices(hint) else "{}"))
                value = arguments[name] = msgspec.convert(data, hint)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"the parameter {name} is not valid: {error}") from None
            for key, number in data.items() if isinstance(data, dict) else [(name, data)]:
                if isinstance(number, int | float) and not 0 <= number <= sys.maxsize:
                    raise UsageError(f"{key} must be a number from 0 to {sys.maxsize}")
            if dataclasses.is_dataclass(value):
                unknown += data.keys() - {field.name for field in dataclasses.fields(value)}
        if unknown:
            raise UsageError(f"the server does not know {unknown[0]!r}: it may need an upgrade")
        return arguments

    @property
    def _stream(self) -> tuple[str | None, Any]:
        """The answer's field that is an iterator ("" if it is one itself), and the items' type."""
        hint = self.hints["return"]
        fields = _hints(hint) if _is_named_tuple(hint) else {"": hint}
        streams = ((k, get_args(h)[0]) for k, h in fields.items() if get_origin(h) is Iterator)
        return next(streams, (None, None))

    def frames(self, answer: Any) -> Iterator[Frame]:
        field, item_hint = self._stream
        yield Frame(value=None if field == "" else _plain(answer, self.hints["return"]))
        if field is not None:
            for item in getattr(answer, field) if field else answer:
                yield Frame(item=_plain(item, item_hint))

    def answer(self, frames: Iterator[Frame]) -> Any:
        """Rebuild an answer. Its iterator, if it has one, reads the frames as it is used."""
        field, item_hint = self._stream
        value = next(frames).value
        items = (_typed(frame.item, item_hint) for frame in frames)
        if field == "":
            return items
        if field:
            return _typed(value, self.hints["return"], **{field: items})
        for _ in frames:  # up to the end, for its warnings
            pass
        return _typed(value, self.hints["return"])


def _queries() -> Iterator[Query]:
    for name, method in inspect.getmembers(QueryService, inspect.isfunction):
        parameters = list(inspect.signature(method).parameters.values())[1:]
        has_scope = any(parameter.name == "scope" for parameter in parameters)
        if (has_scope and not name.startswith(("_", "export_"))) or name == "namespaces":
            yield Query(name, inspect.Signature(parameters), get_type_hints(method))


# What is served: each method that takes a scope, and the list of namespaces.
QUERIES = {query.name: query for query in _queries()}


def path_of(query: str, namespace: str | None) -> str:
    """It ends in `log`, since kube-apiserver cuts off other subresources after a minute."""
    return f"{BASE_PATH}{f'/namespaces/{namespace}' if namespace else ''}/queries/{query}/log"
