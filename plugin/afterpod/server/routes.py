"""The routes of the HTTP API."""

import functools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from afterpod.query.model import NotFoundError, Scope
from afterpod.query.service import QueryService
from afterpod.remote.api_format import (
    BASE_PATH,
    QUERIES,
    SIGN_IN,
    THROUGH,
    Frame,
    LimitError,
    UnknownRouteError,
    is_endless,
    path_of,
    status_of,
)
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError, parsed
from afterpod.runtime.settings import namespace_name
from afterpod.server import answers, discovery
from afterpod.server.reads import Reads, log_request
from afterpod.server.responses import (
    JSON,
    JSON_LINES,
    SAFE_HEADERS,
    TEXT,
    RelayedResponse,
    status_response,
)
from afterpod.server.reviews import User
from afterpod.server.serve_settings import ServeSettings
from afterpod.server.shared_page import SharedPage

MAX_NAMESPACES = 200  # in one request, since each needs a review


@dataclass(frozen=True)
class Routes:
    settings: ServeSettings
    reads: Reads
    page: SharedPage | None

    def application(self) -> Starlette:
        namespaced = f"{BASE_PATH}/namespaces/{{namespace}}"
        handlers = {
            **dict.fromkeys(discovery.PATHS, self._discovery),
            f"{BASE_PATH}/archivedpods": self._pods,
            f"{namespaced}/archivedpods": self._pods,
            f"{namespaced}/archivedpods/{{name}}": self._pods,
            f"{namespaced}/archivedpods/{{name}}/log": self._pods,
            path_of(SIGN_IN, None): self._sign_in,
            path_of(SIGN_IN, "{namespace}"): self._sign_in,
            f"{BASE_PATH}/queries/{{query}}/log": self._query,
            f"{namespaced}/queries/{{query}}/log": self._query,
        }
        routes = [Route(path, self._for_known_users(each)) for path, each in handlers.items()]
        routes.append(Route("/healthz", PlainTextResponse("ok\n")))
        application = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
        application.router.redirect_slashes = False
        if self.page:
            application.router.default = self.page
        return application

    def _for_known_users(
        self, handler: Callable[[Request, User], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            user = None
            try:
                user = await self.reads.user_of(request)
                return await handler(request, user)
            except AfterpodError as error:
                status = status_of(error)
                log_request(request, user, status.code)
                return status_response(status)

        return endpoint

    async def _read(
        self,
        request: Request,
        user: User,
        scope: Scope,
        answer: Callable[[QueryService], Iterator[bytes]],
        content_type: str,
        is_stream: bool = False,
    ) -> Response:
        if len(scope.namespace) > MAX_NAMESPACES:
            raise LimitError(f"a query can name at most {MAX_NAMESPACES} namespaces")
        for namespace in scope.namespace:
            parsed(namespace_name, namespace)
        reading = await self.reads.start(request, user, scope.namespace, answer, is_stream)
        return RelayedResponse(reading, content_type)

    async def _discovery(self, request: Request, user: User) -> Response:
        if (wanted := request.query_params.get(THROUGH)) is None:
            return discovery.document(request.scope["path"], self.settings)
        names = [wanted] if wanted else await self.reads.namespaces(user)
        found = await self.reads.reviewer.readable(user, names[:1])
        return _value_response(request, user, next((x[-1].through for x in found.values()), None))

    async def _query(self, request: Request, user: User) -> Response:
        if not (query := QUERIES.get(name := request.path_params["query"])):
            raise NotFoundError(f"the server has no query {name!r}: it may need an upgrade")
        arguments = query.arguments(request.query_params)
        if "scope" not in arguments:
            return _value_response(request, user, await self.reads.namespaces(user))
        scope = arguments["scope"]
        since, until = (t and parsed(times.normalized, t) for t in (scope.since, scope.until))
        namespaces = scope.namespace or _scope_of(request).namespace
        scope = arguments["scope"] = replace(scope, namespace=namespaces, since=since, until=until)
        answer = functools.partial(answers.query, name, arguments, self.settings.logs_on_nodes)
        return await self._read(
            request, user, scope, answer, JSON_LINES, is_endless(name, arguments)
        )

    async def _sign_in(self, request: Request, user: User) -> Response:
        if not self.page:
            raise NotFoundError("the server has no shared page")
        await self.reads.reviewer.grant(user, _scope_of(request).namespace)
        return _value_response(request, user, self.page.codes.issue(user))

    async def _pods(self, request: Request, user: User) -> Response:
        scope, name = _scope_of(request), request.path_params.get("name", "")
        as_table = "as=Table" in request.headers.get("accept", "").partition(",")[0]
        given, logs_on_nodes = dict(request.query_params), self.settings.logs_on_nodes
        asked = answers.PodsRequest(scope, given, name, as_table, logs_on_nodes)
        if request.scope["path"].endswith(f"/archivedpods/{name}/log"):
            answer = functools.partial(answers.pod_log, asked)
            return await self._read(request, user, scope, answer, TEXT, asked.is_set("follow"))
        answer = functools.partial(answers.pod if name else answers.pod_list, asked)
        return await self._read(request, user, scope, answer, JSON)


def _value_response(request: Request, user: User, value: object) -> Response:
    log_request(request, user, 200)
    body = Frame(value=msgspec.Raw(msgspec.json.encode(value))).line() + Frame(end=True).line()
    return Response(body, headers=SAFE_HEADERS, media_type=JSON_LINES)


def _scope_of(request: Request) -> Scope:
    namespace = request.path_params.get("namespace")
    return Scope(namespace=(namespace,) if namespace else ())


def _no_route(request: Request, error: Exception) -> Response:
    if request.method not in ("GET", "HEAD"):
        return status_response(status_of(UnknownRouteError("the archive is read-only")))
    return status_response(status_of(NotFoundError("the server has no such path")))
