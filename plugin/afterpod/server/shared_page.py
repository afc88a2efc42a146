"""The page that a team shares. Each visitor signs in, and sees what their own rights allow."""

from urllib.parse import urlsplit

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from afterpod.query.model import ForbiddenError
from afterpod.query.service import QueryService
from afterpod.records import is_namespace
from afterpod.remote.api_format import Status, UnauthorizedError, error_of, status_of
from afterpod.render.why_html import render
from afterpod.runtime.errors import AfterpodError
from afterpod.server.page_answer import Head, PageAnswer
from afterpod.server.reads import Reads, log_request
from afterpod.server.responses import Reading, RelayedResponse
from afterpod.server.reviews import User
from afterpod.server.serve_settings import ServeSettings
from afterpod.server.sessions import CODE_SECONDS, Tickets
from afterpod.server.ui.guard import HEADERS, STATIC, may_use_cookie, with_headers
from afterpod.server.ui.pages import Pages, add_warning
from afterpod.server.ui.urls import ROOT, Parameters, url

_COOKIE = "__Secure-afterpod"
_NO_LOGS = "This installation keeps logs on the nodes' own disks, which this page cannot read."
# For the pages that are made outside a worker, which must read nothing.
_NO_ARCHIVE = QueryService([], namespaces=[], warn=add_warning)


class _PageResponse(RelayedResponse):
    def __init__(self, reading: Reading, pages: Pages) -> None:
        super().__init__(reading, content_type="")
        self._pages = pages

    def _refusal(self, status: Status) -> Response:
        return self._pages.error_page("", Parameters({}), error_of(status.reason, status.message))

    async def _write(self, send: Send, body: bytes, is_last: bool = False) -> None:
        if self._has_started:
            await super()._write(send, body, is_last)
        else:
            await self._start(send, *msgspec.structs.astuple(msgspec.json.decode(body, type=Head)))


class SharedPage:
    def __init__(self, settings: ServeSettings, reads: Reads) -> None:
        self._reads = reads
        self._root = urlsplit(settings.page_url or "").path.rstrip("/")
        self._notices = (_NO_LOGS,) if settings.logs_on_nodes else ()
        self.codes, self._sessions = Tickets(CODE_SECONDS), Tickets(settings.session_time)
        self._static = Pages(_NO_ARCHIVE, "").application()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, whole = Request(scope), scope["path"]
        if whole.startswith("/apis/") or not f"{whole}/".startswith(f"{self._root}/"):
            raise HTTPException(404)
        path = whole.removeprefix(self._root) or "/"
        ROOT.set(self._root)
        answer: ASGIApp
        if path.startswith(STATIC):
            answer = self._static
        elif path == "/sign-in":
            answer = self._sign_in(request) if request.method == "POST" else _sign_in_page(request)
        elif path == "/sign-out" and request.method == "POST":
            answer = self._sign_out(request)
        else:
            answer = await self._page(request, path)
        await answer({**scope, "path": path}, receive, with_headers(send, HEADERS))

    def _with_cookie(self, response: Response, session: str, seconds: float) -> Response:
        path = self._root or "/"
        response.set_cookie(_COOKIE, session, int(seconds), path=path, secure=True, httponly=True)
        return response

    def _sign_in(self, request: Request) -> Response:
        user = self.codes.revoke(request.headers.get("x-afterpod-code", ""))
        log_request(request, user, 204 if user else 401)
        if not user:
            return Response(status_code=401)
        self._sessions.revoke(_session_of(request))
        session = self._sessions.issue(user)
        return self._with_cookie(Response(status_code=204), session, self._sessions.seconds)

    def _sign_out(self, request: Request) -> Response:
        response = RedirectResponse(url("/"), 303)
        if user := self._sessions.revoke(_session_of(request)):
            log_request(request, user, response.status_code)
            self._with_cookie(response, "", 0)
        return response

    async def _user_of(self, request: Request) -> User:
        """The session's, or that of a token which an authenticating proxy has added."""
        return self._sessions.user_of(_session_of(request)) or await self._reads.user_of(request)

    async def _page(self, request: Request, path: str) -> Response:
        user, has_session = None, self._sessions.user_of(_session_of(request)) is not None
        try:
            user = await self._user_of(request)
            reading = await self._read(request, path, user, has_session)
        except AfterpodError as error:
            log_request(request, user, status_of(error).code)
            if isinstance(error, UnauthorizedError):
                return _sign_in_page(request, 401)
            pages = Pages(_NO_ARCHIVE, user.username if user else "", (), has_session)
            return pages.error_page(path, Parameters({}), error)

        async def recheck() -> None:
            await self._user_of(request)
            await reading.recheck()

        pages = Pages(_NO_ARCHIVE, user.username, (), has_session)
        return _PageResponse(reading._replace(recheck=recheck), pages)

    async def _read(self, request: Request, path: str, user: User, has_session: bool) -> Reading:
        namespaces = list(Parameters(request.query_params).scope.namespace)
        if not (namespaces or await self._reads.reviewer.may_read(user, None)):
            namespaces = await self._reads.namespaces(user)
            if not namespaces:
                raise ForbiddenError(f"the archive has no namespace that {user.username} may read")
        passed = {key: request.scope[key] for key in ("type", "method", "query_string")}
        passed |= {"path": path, "headers": []}
        answer = PageAnswer(passed, self._root, user.username, has_session, self._notices)
        return await self._reads.start(request, user, namespaces, answer, is_stream=False)


def _session_of(request: Request) -> str:
    return request.cookies.get(_COOKIE, "") if may_use_cookie(request) else ""


def _sign_in_page(request: Request, code: int = 200) -> Response:
    # It goes into a command that the visitor is asked to run.
    namespace = request.query_params.get("namespace", "")
    namespace = namespace if is_namespace(namespace) else ""
    return HTMLResponse(render("ui_sign_in.html", url=url, namespace=namespace), code)
