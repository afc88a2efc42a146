"""The routes of the HTTP API. Every read goes through `_read`, which applies the rule."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from afterpod.history.objects import Selector
from afterpod.query.model import ForbiddenError, LogOptions, NotFoundError, Scope
from afterpod.query.service import QueryService
from afterpod.remote.api_format import (
    BASE_PATH,
    GROUP,
    INVOKED_AS,
    QUERIES,
    VERSION,
    Frame,
    Installation,
    LimitError,
    UnauthorizedError,
    UnknownRouteError,
    status_of,
)
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import namespace_name
from afterpod.server import answers
from afterpod.server.front_proxy import FrontProxy
from afterpod.server.responses import (
    JSON,
    JSON_LINES,
    SAFE_HEADERS,
    TEXT,
    RelayedResponse,
    status_response,
)
from afterpod.server.reviews import Reviewer, User
from afterpod.server.worker_pool import WorkerPool
from afterpod.server.workers import Task, without_paths

T = TypeVar("T")
log = logging.getLogger("afterpod")

MAX_NAMESPACES = 200  # in one request, since each needs a review
MAX_LOGGED_CHARACTERS = 1000

_GROUP_VERSION = {"groupVersion": f"{GROUP}/{VERSION}", "version": VERSION}
_API_GROUP = {"name": GROUP, "versions": [_GROUP_VERSION], "preferredVersion": _GROUP_VERSION}
_RESOURCES = [
    {"name": name, "singularName": singular, "namespaced": True, "kind": "ArchivedPod", "verbs": v}
    for name, singular, v in (
        ("archivedpods", "archivedpod", ["get", "list"]),
        ("archivedpods/log", "", ["get"]),
    )
]


@dataclass(frozen=True)
class Routes:
    roots: tuple[Path, ...]
    cluster: str | None
    installation: Installation
    reviewer: Reviewer
    front_proxy: FrontProxy | None
    pool: WorkerPool

    def application(self) -> Starlette:
        namespaced = f"{BASE_PATH}/namespaces/{{namespace}}"
        handlers = {
            "/apis": self._discovery,
            f"/apis/{GROUP}": self._discovery,
            BASE_PATH: self._discovery,
            f"{BASE_PATH}/archivedpods": self._list,
            f"{namespaced}/archivedpods": self._list,
            f"{namespaced}/archivedpods/{{name}}": self._get,
            f"{namespaced}/archivedpods/{{name}}/log": self._log,
            f"{BASE_PATH}/queries/{{query}}/log": self._query,
            f"{namespaced}/queries/{{query}}/log": self._query,
        }
        routes = [Route(path, self._for_known_users(each)) for path, each in handlers.items()]
        routes.append(Route("/healthz", PlainTextResponse("ok\n")))
        application = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
        application.router.redirect_slashes = False
        return application

    def _for_known_users(
        self, handler: Callable[[Request, User], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            user = None
            try:
                user = await self._user_of(request)
                return await handler(request, user)
            except AfterpodError as error:
                status = status_of(error)
                _log_request(request, user, status.code)
                return status_response(status)

        return endpoint

    async def _user_of(self, request: Request) -> User:
        certificate = request.scope["state"].get("client_certificate")
        if self.front_proxy and (user := self.front_proxy.user_of(certificate, request.headers)):
            return user
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise UnauthorizedError("the request needs a bearer token that the cluster accepts")
        return await self.reviewer.user_of(token.strip())

    async def _read(
        self,
        request: Request,
        user: User,
        scope: Scope,
        answer: Callable[[QueryService], Iterator[bytes]],
        content_type: str,
        is_stream: bool = False,
    ) -> Response:
        """Answer from a service that is bound to the scope's namespaces, if the user may."""
        if len(scope.namespace) > MAX_NAMESPACES:
            raise LimitError(f"a query can name at most {MAX_NAMESPACES} namespaces")
        for namespace in scope.namespace:
            _parsed("the namespace", namespace_name, namespace)
        grant = await self.reviewer.grant(user, scope.namespace)

        async def recheck() -> None:
            if await self.reviewer.grant(user, scope.namespace) != grant:
                raise ForbiddenError("your rights or the namespace have changed: ask again")

        invoked_as = request.query_params.get(INVOKED_AS, "").replace("\0", "")
        cluster = None if grant.namespaces is None else self.cluster
        task = Task(answer, self.roots, *grant, cluster, invoked_as or "kubectl afterpod")
        return RelayedResponse(
            self.pool.run(user.username, task, is_stream),
            content_type,
            recheck,
            functools.partial(_log_request, request, user),
        )

    async def _discovery(self, request: Request, _: User) -> Response:
        resources = {**_GROUP_VERSION, "resources": _RESOURCES, "afterpod": self.installation}
        documents: dict[str, Mapping[str, object]] = {
            "/apis": {"kind": "APIGroupList", "groups": [_API_GROUP]},
            f"/apis/{GROUP}": {"kind": "APIGroup", **_API_GROUP},
            BASE_PATH: {"kind": "APIResourceList", **resources},
        }
        body = msgspec.json.encode({"apiVersion": "v1", **documents[request.scope["path"]]})
        return Response(body, media_type=JSON)

    async def _query(self, request: Request, user: User) -> Response:
        if not (query := QUERIES.get(name := request.path_params["query"])):
            raise NotFoundError(f"the server has no query {name!r}: it may need an upgrade")
        arguments = query.arguments(request.query_params)
        if "scope" not in arguments:
            return await self._namespaces(request, user)
        scope = arguments["scope"]
        since, until = (
            t and _parsed("the time", times.normalized, t) for t in (scope.since, scope.until)
        )
        scope = arguments["scope"] = replace(scope, since=since, until=until)
        if (named := request.path_params.get("namespace")) and named not in scope.namespace:
            scope = arguments["scope"] = replace(scope, namespace=(named, *scope.namespace))
        answer = functools.partial(answers.query, name, arguments, self.installation.logs_on_nodes)
        is_stream = name == "wait" or any(getattr(a, "follow", False) for a in arguments.values())
        return await self._read(request, user, scope, answer, JSON_LINES, is_stream)

    async def _namespaces(self, request: Request, user: User) -> Response:
        """List the archive's namespaces that the user may read."""
        service = QueryService(self.roots, warn=log.warning)
        try:
            found = sorted(await asyncio.to_thread(service.namespaces))
        except AfterpodError as error:
            raise AfterpodError(without_paths(str(error), self.roots)) from None
        if not await self.reviewer.may_read(user, None):
            found = await self.reviewer.readable(user, found)
        _log_request(request, user, 200)
        body = Frame(value=msgspec.Raw(msgspec.json.encode(found))).line() + Frame(end=True).line()
        return Response(body, headers=SAFE_HEADERS, media_type=JSON_LINES)

    async def _list(self, request: Request, user: User) -> Response:
        given = request.query_params
        if _is_true(given.get("watch")):
            raise UnknownRouteError("archivedpods cannot be watched: use `kubectl afterpod wait`")
        field, _, name = given.get("fieldSelector", "").replace("==", "=").partition("=")
        if field not in ("", "metadata.name") or "," in name:
            raise UsageError("the only field selector is metadata.name=NAME")
        selector = _parsed("labelSelector", Selector.parse, given.get("labelSelector", ""))
        listing = answers.Listing(
            replace(_scope_of(request), selector=selector),
            name or None,
            _wants_table(request),
            _parsed("limit", int, given.get("limit", "0")),
            given.get("continue", ""),
        )
        answer = functools.partial(answers.pod_list, listing)
        return await self._read(request, user, listing.scope, answer, JSON)

    async def _get(self, request: Request, user: User) -> Response:
        scope = _scope_of(request)
        listing = answers.Listing(scope, request.path_params["name"], _wants_table(request))
        return await self._read(request, user, scope, functools.partial(answers.pod, listing), JSON)

    async def _log(self, request: Request, user: User) -> Response:
        given, since = request.query_params, None
        if "sinceTime" in given:
            since = _parsed("sinceTime", times.normalized, given["sinceTime"])
        elif "sinceSeconds" in given:
            seconds = _parsed("sinceSeconds", int, given["sinceSeconds"])
            since = times.shifted(times.now(), -seconds)
        tail = _parsed("tailLines", int, given.get("tailLines", "-1"))
        options = LogOptions(
            container=given.get("container") or None,
            follow=_is_true(given.get("follow")),
            previous=_is_true(given.get("previous")),
            tail=tail if tail >= 0 else None,
        )
        scope = replace(_scope_of(request), since=since)
        answer = functools.partial(
            answers.pod_log,
            request.path_params["name"],
            scope,
            options,
            _is_true(given.get("timestamps")),
            self.installation.logs_on_nodes,
        )
        return await self._read(request, user, scope, answer, TEXT, options.follow)


def _scope_of(request: Request) -> Scope:
    namespace = request.path_params.get("namespace")
    return Scope(namespace=(namespace,) if namespace else ())


def _is_true(value: str | None) -> bool:
    return value is not None and value.lower() not in ("false", "0")  # as in kube-apiserver


def _wants_table(request: Request) -> bool:
    return "as=Table" in request.headers.get("accept", "").partition(",")[0]


def _parsed(name: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{name} is not valid: {error}") from None


def _no_route(request: Request, error: Exception) -> Response:
    if request.method not in ("GET", "HEAD"):
        return status_response(status_of(UnknownRouteError("the archive is read-only")))
    return status_response(status_of(NotFoundError("the server has no such path")))


def _log_request(request: Request, user: User | None, code: int) -> None:
    """Log one line of JSON, in which no text of the caller's can pose as another entry."""
    given = request.query_params.items()
    entry = {
        "time": times.now(),
        "user": user.username if user else None,
        "code": code,
        "path": request.scope["path"][:MAX_LOGGED_CHARACTERS],
        "parameters": {k: v[:MAX_LOGGED_CHARACTERS] for k, v in given if user and k != INVOKED_AS},
        "from": request.client.host if request.client else None,
    }
    log.info("read %s", msgspec.json.encode(entry).decode())
