"""The page that a team shares. Each visitor signs in, and sees what their own rights allow."""

from functools import partial
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from afterpod.query.model import ForbiddenError
from afterpod.records import is_namespace
from afterpod.remote.api_format import Status, error_of, status_of
from afterpod.render.why_html import render
from afterpod.runtime.errors import AfterpodError
from afterpod.server.reads import Reads, log_request
from afterpod.server.responses import Reading, RelayedResponse
from afterpod.server.reviews import User
from afterpod.server.serve_settings import ServeSettings
from afterpod.server.sessions import CODE_SECONDS, Tickets
from afterpod.server.ui.guard import HEADERS, may_use_cookie, with_headers
from afterpod.server.ui.pages import Visit, static_file
from afterpod.server.ui.urls import ROOT, STATIC, Parameters, url
from afterpod.server.workers import without_paths

_COOKIE = "__Secure-afterpod"
_NO_LOGS = "This installation keeps logs on the nodes' own disks, which this page cannot read."


class SharedPage:
    def __init__(self, settings: ServeSettings, reads: Reads) -> None:
        self._reads = reads
        self._root = urlsplit(settings.page_url or "").path.rstrip("/")
        self._notices = [_NO_LOGS] if settings.logs_on_nodes else []
        self.codes, self._sessions = Tickets(CODE_SECONDS), Tickets(settings.session_time)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, whole = Request(scope), scope["path"]
        if whole.startswith("/apis/") or not f"{whole}/".startswith(f"{self._root}/"):
            raise HTTPException(404)
        path = whole.removeprefix(self._root) or "/"
        ROOT.set(self._root)
        if path.startswith(STATIC):
            answer = static_file(path)
        elif path == "/sign-in":
            answer = self._sign_in(request) if request.method == "POST" else _sign_in_page(request)
        elif path == "/sign-out" and request.method == "POST":
            answer = self._sign_out(request)
        else:
            answer = await self._page(request, path)
        await answer(scope, receive, with_headers(send, HEADERS))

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

        def error_page(status: Status) -> Response:
            source = user.username if user else ""
            visit = Visit(request.method, path, Parameters({}), source, has_session)
            return visit.error_page(error_of(status.reason, status.message))

        try:
            user = await self._user_of(request)
            reading = await self._read(request, path, user, has_session)
        except AfterpodError as error:
            status = status_of(error)
            log_request(request, user, status.code)
            return _sign_in_page(request, 401) if status.code == 401 else error_page(status)

        async def recheck() -> None:
            await self._user_of(request)
            await reading.recheck()

        return RelayedResponse(reading._replace(recheck=recheck), refusal=error_page)

    async def _read(self, request: Request, path: str, user: User, has_session: bool) -> Reading:
        given = Parameters(dict(request.query_params))
        namespaces = list(given.scope.namespace)
        if not (namespaces or await self._reads.reviewer.may_read(user, None)):
            namespaces = await self._reads.namespaces(user)
            if not namespaces:
                raise ForbiddenError(f"the archive has no namespace that {user.username} may read")
        hide = partial(without_paths, roots=self._reads.roots)
        warnings = list(self._notices)
        visit = Visit(request.method, path, given, user.username, has_session, warnings, hide)
        return await self._reads.start(request, user, namespaces, visit, is_stream=False)


def _session_of(request: Request) -> str:
    return request.cookies.get(_COOKIE, "") if may_use_cookie(request) else ""


def _sign_in_page(request: Request, code: int = 200) -> Response:
    # It goes into a command that the visitor is asked to run.
    namespace = request.query_params.get("namespace", "")
    namespace = namespace if is_namespace(namespace) else ""
    return HTMLResponse(render("ui_sign_in.html", url=url, namespace=namespace), code)
