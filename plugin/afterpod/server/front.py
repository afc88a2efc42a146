"""`afterpod front`: answers kube-apiserver's discovery, and passes the rest to `afterpod serve`.

It has no volume and no state, so it stays up whatever happens to the archiver.
"""

import asyncio
import base64
import contextlib
import functools
import logging
import ssl
import time

import aiohttp
import msgspec
import yarl
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from afterpod.history.objects import PodObject
from afterpod.query.model import NotFoundError
from afterpod.remote.api_format import BASE_PATH, THROUGH, RestartingError, status_of
from afterpod.runtime import metrics
from afterpod.runtime.settings import Address
from afterpod.runtime.tasks import in_daemon_thread, until_first_ends
from afterpod.server import discovery
from afterpod.server.front_proxy import IDENTITY_PREFIX, FrontProxy, headers_of
from afterpod.server.http_server import bound_socket, run_application
from afterpod.server.registration import Registration
from afterpod.server.responses import SAFE_HEADERS, status_response, until_disconnected
from afterpod.server.reviews import User
from afterpod.server.serve_settings import FrontSettings
from afterpod.transport.http_pool import Tls, tls_context
from afterpod.transport.kube_api import Api, ApiError

log = logging.getLogger("afterpod")

CONNECT_SECONDS = 5
LOOKUP_SECONDS = 2  # how long the archiver's address is reused
# A front that stops serves this much longer, until the Service's clients have heard of it.
DRAIN_SECONDS = 5
MAX_HEADER_BYTES = 64 << 10
_NOT_PASSED = {b"host", b"connection", b"content-length", b"transfer-encoding", b"date"}
_ARCHIVER_IS_DOWN = (
    "afterpod's archiver is restarting, so try again in a minute. "
    "If that lasts, an admin can see why with `kubectl afterpod doctor`."
)


class _Pods(msgspec.Struct):
    items: list[PodObject]


class Front:
    def __init__(
        self, api: Api, settings: FrontSettings, proxy: FrontProxy, session: aiohttp.ClientSession
    ) -> None:
        self._api, self._settings, self._proxy, self._session = api, settings, proxy, session
        self._lookup: tuple[float, asyncio.Task[list[PodObject]]] | None = None

    def pods(self, component: str) -> list[PodObject]:
        namespace, _, instance = (self._settings.installed_as or "").partition("/")
        labels = {"name": "afterpod", "instance": instance, "component": component}
        selector = ",".join(f"app.kubernetes.io/{name}={value}" for name, value in labels.items())
        found = self._api.find(
            f"/api/v1/namespaces/{namespace}/pods?labelSelector={selector}", _Pods
        )
        return found.items if found else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope), scope["path"]
        user = self._proxy.user_of(request)
        if path == "/healthz":
            response: Response = PlainTextResponse("ok\n")
        elif user and path in discovery.PATHS and THROUGH not in request.query_params:
            response = discovery.document(path, self._settings)
        elif user and not path.startswith(BASE_PATH):  # such as OpenAPI, which it asks for
            response = status_response(status_of(NotFoundError("the server has no such path")))
        else:
            await until_first_ends([self._pass(request, user, send), until_disconnected(receive)])
            return
        await response(scope, receive, send)

    async def _pass(self, request: Request, user: User | None, send: Send) -> None:
        try:
            answer = await self._ask_archiver(request, user)
        except (ApiError, aiohttp.ClientError, OSError) as error:
            metrics.warn("archiver", f"cannot reach the archiver: {error}")
            response = status_response(status_of(RestartingError(_ARCHIVER_IS_DOWN)))
            if not request.scope["path"].startswith("/apis"):
                response = PlainTextResponse(_ARCHIVER_IS_DOWN, 503, SAFE_HEADERS)
            await response(request.scope, request.receive, send)
            return
        # An answer that breaks off is left unfinished, which closes the caller's connection too.
        with contextlib.closing(answer), contextlib.suppress(aiohttp.ClientError):
            headers = [pair for pair in answer.raw_headers if pair[0].lower() not in _NOT_PASSED]
            await send({"type": "http.response.start", "status": answer.status, "headers": headers})
            async for data in answer.content.iter_any():
                await send({"type": "http.response.body", "body": data, "more_body": True})
            await send({"type": "http.response.body"})

    async def _ask_archiver(self, request: Request, user: User | None) -> aiohttp.ClientResponse:
        headers = [
            (name, value)
            for name, value in request.headers.items()
            if name.encode() not in _NOT_PASSED and not name.startswith(IDENTITY_PREFIX)
        ]
        url = yarl.URL.build(
            scheme="https",
            authority=str(await self._archiver()),
            path=request.scope["raw_path"].decode(),
            query_string=request.scope["query_string"].decode(),
            encoded=True,
        )
        headers += headers_of(user, request.client.host if request.client else "")
        return await self._session.request(
            request.method, url, headers=headers, allow_redirects=False
        )

    async def _archiver(self) -> Address:
        """Find its pod, ready or not: the archive stays readable on a full disk."""
        if not self._lookup or time.monotonic() - self._lookup[0] > LOOKUP_SECONDS:
            listing = asyncio.create_task(in_daemon_thread(lambda: self.pods("archiver")))
            self._lookup = time.monotonic(), listing
        for pod in await asyncio.shield(self._lookup[1]):
            if pod.status.phase == "Running" and pod.status.pod_ip:
                return Address(pod.status.pod_ip, self._settings.archiver_port)
        raise ConnectionError("it has no running pod")


def _archiver_tls(settings: FrontSettings) -> ssl.SSLContext:
    ca, cert, key = (str(settings.tls_dir / name) for name in ("ca.crt", "tls.crt", "tls.key"))
    context = tls_context(Tls(ca_file=ca, cert_file=cert, key_file=key))
    context.check_hostname = False  # only this release's front and archiver have that CA
    return context


def _registration(api: Api, settings: FrontSettings, front: Front) -> Registration | None:
    if not (manifest := settings.api_service):
        return None
    if not settings.tls_cert:
        ca = (settings.tls_dir / "ca.crt").read_bytes()
        manifest["spec"]["caBundle"] = base64.b64encode(ca).decode()
    fronts = functools.partial(front.pods, "front")
    return Registration(api, manifest, settings.api_service_owner, fronts, settings.pod)


async def run_front(api: Api, settings: FrontSettings) -> None:
    """Serve until cancelled."""
    own = settings.tls_dir / "tls.crt", settings.tls_dir / "tls.key"
    proxy = FrontProxy(api, *((settings.tls_cert, settings.tls_key) if settings.tls_cert else own))
    await proxy.refresh()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=_archiver_tls(settings), limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),  # or one user's session would go with every request
        auto_decompress=False,
        max_field_size=MAX_HEADER_BYTES,
    ) as session:
        front = Front(api, settings, proxy, session)
        listeners = [proxy.serve(front, bound_socket(settings.listen))]
        if settings.page_listen:
            listeners.append(run_application(front, bound_socket(settings.page_listen)))
        serving = asyncio.create_task(until_first_ends(listeners))
        log.info("serving on https://%s", settings.listen)
        registration = _registration(api, settings, front)

        async def until_serving_fails() -> None:
            await asyncio.shield(serving)

        try:
            await until_first_ends(
                [until_serving_fails(), *([registration.run()] if registration else [])]
            )
        finally:
            for _ in range(DRAIN_SECONDS):
                if registration and await registration.withdraw_if_last():
                    break
                await asyncio.sleep(1)
            serving.cancel()
            await asyncio.wait([serving])
