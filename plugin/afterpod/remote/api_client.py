"""A query service whose archive is behind `afterpod serve`, or in a pod."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, get_args
from urllib.parse import urlencode

import msgspec

from afterpod.query.model import ForbiddenError, Scope
from afterpod.query.service import QueryService
from afterpod.remote.api_connections import ApiConnection
from afterpod.remote.api_format import (
    ALL_QUERIES,
    BASE_PATH,
    INVOKED_AS,
    SAME_RELEASE,
    SIGN_IN,
    THROUGH,
    Frame,
    Query,
    RestartingError,
    UnavailableError,
    error_of,
    is_endless,
    path_of,
)
from afterpod.remote.resumption import Resumption
from afterpod.runtime.errors import AfterpodError

_FRAME = msgspec.json.Decoder(Frame)


class RemoteService(QueryService):
    """Has the methods of `ALL_QUERIES`, with the same answers and errors as on a local archive.

    A query that names no namespace covers all, for a user who may read all. For anyone else it
    covers the connection's default namespace, or else those that the user may read.
    """

    def __init__(
        self, connection: ApiConnection, *, warn: Callable[[str], None], page: str | None = None
    ) -> None:
        self._connection, self._warn = connection, warn
        self.page = page  # the URL of its shared page
        self.reconnections = 0
        self._detours: dict[str | None, str] = {}
        for query in ALL_QUERIES.values():
            setattr(self, query.name, functools.partial(self._call, query))

    def _open(self, *_: Any, **__: Any) -> Any:
        raise AfterpodError("this needs the archive's own files, which the server does not offer")

    def sign_in_code(self, namespace: str | None) -> str:
        """Get a code for the shared page."""
        return str(self._value(path_of(SIGN_IN, self._through(namespace or "") or namespace)))

    def _through(self, namespace: str) -> str | None:
        found: str | None = self._value(f"{BASE_PATH}?{urlencode({THROUGH: namespace})}")
        return found

    def _value(self, path: str, hint: Any = str | None) -> Any:
        frame, *_ = self._frames(path)
        return _decoded(frame.value, hint)

    def _call(self, query: Query, /, *args: Any, **kwargs: Any) -> Any:
        arguments = query.signature.bind(*args, **kwargs).arguments
        ask = functools.partial(self._ask_within_rights, query)
        try:
            return ask(arguments)
        except RestartingError as error:
            if query.name != "wait":  # a CI step can begin during an upgrade
                raise
            return Resumption(arguments, ask, self._warn).reconnect(error)

    def _ask_within_rights(self, query: Query, arguments: dict[str, Any]) -> Any:
        scope: Scope | None = arguments.get("scope")
        try:
            return self._ask(query, arguments)
        except ForbiddenError:
            if scope and scope.namespace:
                # Only kubectl has a default, and kube-apiserver refuses a deleted namespace's path.
                named = scope.namespace[0]
                if not (self._connection.default_namespace() and (other := self._through(named))):
                    raise
                self._detours[named] = other
                return self._ask(query, arguments)
            if not (own := self._own_namespaces()):
                raise
        if scope is None:
            return set(own)
        return self._ask_within_rights(query, {**arguments, "scope": replace(scope, namespace=own)})

    def _own_namespaces(self) -> tuple[str, ...]:
        if (default := self._connection.default_namespace()) and self.uses_default_namespace:
            return (default,)
        # kube-apiserver passes the question on only under a namespace that the user may read.
        path = path_of("namespaces", self._through("") if default else None)
        return tuple(self._value(path, list[str]))

    def _ask(self, query: Query, arguments: dict[str, Any]) -> Any:
        frames, iterators = self._frames(self._path_of(query, arguments)), []

        def ask_again(hint: Any, arguments: dict[str, Any]) -> Iterator[Any]:
            next(again := self._frames(self._path_of(query, arguments)))
            self.reconnections += 1
            return (_decoded(frame.item, hint) for frame in again)

        def as_iterator(hint: Any, _: None) -> Iterator[Any]:
            items: Iterator[Any] = (_decoded(frame.item, *get_args(hint)) for frame in frames)
            if is_endless(query.name, arguments):
                again = functools.partial(ask_again, *get_args(hint))
                items = Resumption(arguments, again, self._warn).items(items)
            iterators.append(items)
            return items

        answer = _decoded(next(frames).value, query.hints["return"], as_iterator)
        for _ in () if iterators else frames:  # up to the end, for its warnings
            pass
        return answer

    def _path_of(self, query: Query, arguments: dict[str, Any]) -> str:
        # The server reviews each namespace of the scope. The one in the path is for kube-apiserver.
        namespace = next(iter(arguments.get("scope", Scope()).namespace), None)
        namespace = self._detours.get(namespace, namespace)
        parameters = {**query.parameters(arguments), INVOKED_AS: self._connection.invoked_as}
        return f"{path_of(query.name, namespace)}?{urlencode(parameters, errors='replace')}"

    def _frames(self, path: str) -> Iterator[Frame]:
        is_complete = False
        for line in self._connection.lines(path):
            if not line.endswith(b"\n"):
                continue  # it was cut off
            try:
                frame = _FRAME.decode(line)
            except ValueError:
                raise AfterpodError("the server's answer is not from `afterpod serve`") from None
            if frame.error:
                raise error_of(frame.error.reason, frame.error.message)
            if frame.warning is not None:
                self._warn(frame.warning)
            elif frame.end:
                is_complete = True
            elif frame.value or frame.item:
                yield frame
        if not is_complete:
            raise UnavailableError("the connection closed before the answer was complete")


def _decoded(data: msgspec.Raw, hint: Any, hook: Callable[[Any, Any], Any] | None = None) -> Any:
    try:
        return msgspec.json.decode(data, type=hint, dec_hook=hook)
    except ValueError as error:
        raise AfterpodError(f"cannot read the server's answer ({error}): {SAME_RELEASE}") from None
