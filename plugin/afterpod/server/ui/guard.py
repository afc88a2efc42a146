"""Keeps other users of this machine, and other sites in the browser, out of the pages."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from afterpod.render.why_html import render
from afterpod.runtime.settings import Address
from afterpod.server.ui.local_pages import LocalPages
from afterpod.server.ui.pages import static_file
from afterpod.server.ui.urls import ROOT, STATIC

_COOKIE = "afterpod"
_ANY_ROOT = re.compile(r"/~[\w-]+(?=/)")
HEADERS = {
    # Style attributes place the bars of the pod lanes. They cannot load or run anything.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "style-src-attr 'unsafe-inline'; img-src 'self'; connect-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _is_same(given: str | None, token: str | None) -> bool:
    return bool(given and token and secrets.compare_digest(given.encode(), token.encode()))


def may_use_cookie(request: Request) -> bool:
    """A page on another port or subdomain is "same-site", so its requests have the cookie too."""
    is_own = request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    is_opened = request.headers.get("sec-fetch-dest") == "document" and request.method == "GET"
    return is_own or is_opened


def with_headers(send: Send, headers: dict[str, str]) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(headers)
        await send(message)

    return sending


class Guard:
    """Admits requests that name a loopback host and have the token, in the URL or in a cookie.

    Browsers send a host's cookies to all its ports, but only for the cookie's path. So the pages
    are under a random path, which no other server on this machine can guess.
    """

    def __init__(self, pages: LocalPages) -> None:
        self._pages = pages
        self._root = f"/~{secrets.token_urlsafe(12)}"
        self.token = secrets.token_urlsafe(24)
        self._single_use_token: str | None = None

    def single_use_token(self) -> str:
        """Make a token for the browser's command line, which other users can see with `ps`."""
        self._single_use_token = secrets.token_urlsafe(24)
        return self._single_use_token

    def _logs_in(self, request: Request) -> bool:
        given = request.query_params.get("token")
        if _is_same(given, self._single_use_token):
            self._single_use_token = None
            return True
        return _is_same(given, self.token)

    def _has_session(self, request: Request) -> bool:
        return may_use_cookie(request) and _is_same(request.cookies.get(_COOKIE), self.token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ROOT.set(self._root)
        headers = dict(HEADERS)
        response = await self._response(Request(scope), headers)
        await response(scope, receive, with_headers(send, headers))

    async def _response(self, request: Request, headers: dict[str, str]) -> Response:
        root = found[0] if (found := _ANY_ROOT.match(request.scope["path"])) else ""
        path = request.scope["path"].removeprefix(root)
        if not _is_loopback(request.headers.get("host", "")):
            return PlainTextResponse("afterpod ui answers only as localhost or 127.0.0.1\n", 403)
        if path.startswith(STATIC):
            return static_file(path)
        if self._logs_in(request):
            cookie = f"{_COOKIE}={self.token}; Path={self._root}/; HttpOnly; SameSite=Lax"
            headers["Set-Cookie"] = cookie
        elif not (_is_same(root, self._root) and self._has_session(request)):
            return HTMLResponse(render("ui_locked.html", url=lambda path: path), 401)
        return await self._pages.answer(request, path)


def _is_loopback(host: str) -> bool:
    """Refuse a site whose name was made to resolve to loopback. A tunnel can change the port."""
    has_port = ":" in host.rpartition("]")[2]
    try:
        address = Address.parse(host.lower() if has_port else f"{host.lower()}:80")
    except ValueError:
        return False
    return address.path is None and address.is_local
