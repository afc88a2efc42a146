"""The protocol of remote queries, over HTTP or `kubectl exec`, from `QueryService`'s annotations.

Each argument is a URL parameter with a JSON value, and the answer is a stream of JSON lines. So a
new query, option or field needs no change here. docs/http-api.md describes the routes.
"""

import dataclasses
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec

from afterpod.query.model import ForbiddenError, NotFoundError
from afterpod.query.service import QueryService
from afterpod.runtime.errors import AfterpodError, UsageError

GROUP = "archive.afterpod"
VERSION = "v1"
BASE_PATH = f"/apis/{GROUP}/{VERSION}"
# The URL parameter that says how to write the commands that an answer suggests.
INVOKED_AS = "invokedAs"
# The query that gives a code for the shared page.
SIGN_IN = "sign-in"
# kube-apiserver wants a namespace in the path in which the user has rights. With this parameter,
# BASE_PATH gives one through which they may read the namespace named, or any if it is empty.
THROUGH = "through"
# Raise it when the client of one release would misread the server of another.
PROTOCOL = "2"
SAME_RELEASE = "use the same release of afterpod as the cluster"


class UnauthorizedError(AfterpodError):
    """The caller is not known."""


class LimitError(AfterpodError):
    """The request is past one of the server's limits."""


class UnavailableError(AfterpodError):
    """The server cannot answer now, or cannot be reached."""


class RestartingError(UnavailableError):
    """The front answers, and the archiver behind it does not."""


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
    (RestartingError, 503, "Restarting"),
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
    page: str | None = None  # the URL of the shared page


_ABSENT = msgspec.Raw()


class Frame(msgspec.Struct, omit_defaults=True):
    """One line of an answer: its `value`, then any `item`s, then `end` or `error`."""

    value: msgspec.Raw = _ABSENT
    item: msgspec.Raw = _ABSENT
    warning: str | None = None
    error: Status | None = None
    end: bool = False

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


def check_protocol(client: str) -> None:
    if client != PROTOCOL:
        raise UsageError(f"the client has protocol {client}, the server {PROTOCOL}: {SAME_RELEASE}")


class Query(NamedTuple):
    """A method of `QueryService`, and how its calls and answers travel.

    An answer is any type that msgspec knows. It can be an Iterator, or have one as a field.
    """

    name: str
    signature: inspect.Signature
    hints: dict[str, Any]

    def parameters(self, arguments: Mapping[str, Any]) -> dict[str, str]:
        # Python's own JSON, since it can carry a pattern that is not valid UTF-8.
        return {"protocol": PROTOCOL} | {
            name: json.dumps(msgspec.to_builtins(value), separators=(",", ":"))
            for name, value in arguments.items()
        }

    def arguments(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        """Decode a call. An unknown option is refused, since ignoring it gives a wrong answer."""
        check_protocol(parameters.get("protocol", PROTOCOL))
        arguments = {}
        unknown = parameters.keys() - {*self.hints, "protocol", "timeout", INVOKED_AS}
        for name, parameter in self.signature.parameters.items():
            if name not in parameters and parameter.default is not parameter.empty:
                continue
            hint = self.hints[name]
            try:
                data = json.loads(parameters.get(name, "null" if get_args(hint) else "{}"))
                value = arguments[name] = msgspec.convert(data, hint)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"the parameter {name} is not valid: {error}") from None
            for key, number in data.items() if isinstance(data, dict) else [(name, data)]:
                if isinstance(number, int | float) and not 0 <= number <= sys.maxsize:
                    raise UsageError(f"{key} must be a number from 0 to {sys.maxsize}")
            if dataclasses.is_dataclass(value):
                unknown |= data.keys() - {field.name for field in dataclasses.fields(value)}
        if unknown:
            raise UsageError(f"the server does not know {min(unknown)!r}: {SAME_RELEASE}")
        return arguments

    def frames(self, service: QueryService, arguments: Mapping[str, Any]) -> Iterator[Frame]:
        """Answer a call. An iterator is null in the value, and its items follow."""
        iterators: list[Iterator[Any]] = []
        answer = getattr(service, self.name)(**arguments)
        yield Frame(value=msgspec.Raw(msgspec.json.encode(answer, enc_hook=iterators.append)))
        for iterator in iterators:
            yield from (Frame(item=msgspec.Raw(msgspec.json.encode(item))) for item in iterator)


def _queries() -> Iterator[Query]:
    for name, method in inspect.getmembers(QueryService, inspect.isfunction):
        parameters = list(inspect.signature(method).parameters.values())[1:]
        has_scope = any(parameter.name == "scope" for parameter in parameters)
        if (has_scope and name[0] != "_") or name.startswith(("export_", "namespaces")):
            yield Query(name, inspect.Signature(parameters), get_type_hints(method))


# What a pod answers through `kubectl exec`, which is an administrator's access.
ALL_QUERIES = {query.name: query for query in _queries()}
# What `afterpod serve` answers.
QUERIES = {name: query for name, query in ALL_QUERIES.items() if not name.startswith("export_")}


def is_endless(query: str, arguments: Mapping[str, Any]) -> bool:
    follows = arguments.get("follow") or getattr(arguments.get("options"), "follow", False)
    return query == "wait" or bool(follows)


def path_of(query: str, namespace: str | None) -> str:
    """It ends in `log`, since kube-apiserver cuts off other subresources after a minute."""
    return f"{BASE_PATH}{f'/namespaces/{namespace}' if namespace else ''}/queries/{query}/log"
