"""The server's TLS, and the identity that kube-apiserver passes on when it proxies a request.

The identity headers count only on a connection whose client certificate is from the front proxy's
CA, with one of its allowed names. The cluster publishes both in a ConfigMap. `afterpod front`
passes the identity on in the same way, with a CA of its own.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from afterpod.runtime import metrics
from afterpod.runtime.tasks import until_first_ends
from afterpod.server.http_server import run_application
from afterpod.server.reviews import User
from afterpod.transport.kube_api import Api, ApiError
from afterpod.transport.security import ReloadingTls

log = logging.getLogger("afterpod")

CONFIG_MAP = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"
REFRESH_SECONDS = 60
# Longer than kube-apiserver's 90 s, so that it never reuses a connection that is being closed.
IDLE_CONNECTION_SECONDS = 100
IDENTITY_PREFIX = "x-remote-"
_USER, _UID, _GROUP, _EXTRA, _ADDRESS = (
    IDENTITY_PREFIX + name for name in ("user", "uid", "group", "extra-", "address")
)


class _Rules(NamedTuple):
    ca: str = ""
    allowed_names: tuple[str, ...] = ()  # empty allows every certificate of the CA
    username_headers: tuple[str, ...] = ()
    uid_headers: tuple[str, ...] = ()
    group_headers: tuple[str, ...] = ()
    extra_headers_prefix: tuple[str, ...] = ()


class _ConfigMap(msgspec.Struct):
    data: dict[str, str] = {}


def _rules_in(data: dict[str, str]) -> _Rules:
    def listed(field: str) -> tuple[str, ...]:
        text = data.get(f"requestheader-{field.replace('_', '-')}", "null")
        return msgspec.json.decode(text, type=tuple[str, ...] | None) or ()

    return _Rules(data.get("requestheader-client-ca-file", ""), *map(listed, _Rules._fields[1:]))


def headers_of(user: User | None, address: str) -> list[tuple[str, str]]:
    """Say who is asking, for a server that has `front_ca`."""
    headers = [(_ADDRESS, address)]
    if user:
        headers += [(_USER, user.username), (_UID, user.uid)]
        headers += [(_GROUP, group) for group in user.groups or ()]
        for key, values in (user.extra or {}).items():
            headers += [(_EXTRA + quote(key, safe=""), value) for value in values]
    return headers


def address_of(request: Request) -> str | None:
    """The caller's address, also behind an `afterpod front`."""
    passed = request.scope["state"].get("front") and request.headers.get(_ADDRESS)
    return passed or (request.client.host if request.client else None)


class _Protocol(H11Protocol):
    """Passes the client's certificate to the application, which uvicorn does not do."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        certificate = transport.get_extra_info("peercert")
        self.app_state = {**self.app_state, "client_certificate": certificate}


class _Connection(ssl.SSLObject):
    """Logs a refused certificate, which asyncio does not do."""

    def do_handshake(self) -> None:
        try:
            super().do_handshake()
        except ssl.SSLCertVerificationError as error:
            why = f"it is not from the front proxy's CA ({error.verify_message})"
            metrics.warn("client-certificate", f"refused a client's certificate: {why}")
            raise


class FrontProxy:
    """The proxy is kube-apiserver, or with `front_ca` an `afterpod front`."""

    def __init__(
        self, api: Api, cert: Path, key: Path | None, front_ca: Path | None = None
    ) -> None:
        self._api, self._cert, self._key, self._front_ca = api, cert, key, front_ca
        self._rules = _Rules()
        if front_ca:
            self._rules = _Rules(front_ca.read_text(), (), (_USER,), (_UID,), (_GROUP,), (_EXTRA,))
        self._has_warned = False
        self._tls = self._new_tls()
        self._prepared: ssl.SSLContext | None = None

    def _new_tls(self) -> ReloadingTls:
        return ReloadingTls(ssl.PROTOCOL_TLS_SERVER, self._cert, self._key, None)

    def tls_context(self) -> ssl.SSLContext:
        """A context that trusts only the front proxy's CA, and follows renewals of either side."""
        if (context := self._tls.context()) is not self._prepared:
            context.verify_mode = ssl.CERT_OPTIONAL
            # As in Go, an intermediate CA is trusted without its root.
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.sslobject_class = _Connection
            context.num_tickets = 0  # a resumed session would skip the check against a new CA
            context.options |= ssl.OP_NO_TICKET
            context.sni_callback = self._use_newest_context
            if self._rules.ca:
                context.load_verify_locations(cadata=self._rules.ca)
            self._prepared = context
        return context

    def _use_newest_context(self, connection: Any, *_: object) -> None:
        connection.context = self.tls_context()

    async def refresh(self) -> None:
        if self._front_ca:
            return
        try:
            body = await asyncio.to_thread(self._api.ask, CONFIG_MAP)
            rules = _rules_in(msgspec.json.decode(body, type=_ConfigMap).data)
        except (ApiError, ValueError) as error:
            if not (self._rules.ca or self._has_warned):  # it is normal without an APIService
                self._has_warned = True
                log.warning("only tokens will work, and no APIService: %s", error)
            return
        if rules.ca != self._rules.ca:
            self._tls = self._new_tls()
        self._rules = rules

    async def serve(self, application: ASGIApp, bound: socket.socket) -> None:
        serving = run_application(
            application,
            bound,
            http=_Protocol,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            ssl_context_factory=lambda *_: self.tls_context(),
        )
        await until_first_ends([serving, self._keep_fresh()])

    async def _keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS if self._rules.ca else REFRESH_SECONDS / 6)
            await self.refresh()

    def user_of(self, request: Request) -> User | None:
        rules, headers = self._rules, request.headers
        certificate = request.scope["state"].get("client_certificate")  # TLS has verified it
        if not (certificate and rules.ca):
            return None
        request.scope["state"]["front"] = self._front_ca
        names = [v for part in certificate["subject"] for k, v in part if k == "commonName"]
        if rules.allowed_names and not (names and names[-1] in rules.allowed_names):
            return None

        def values(header_names: tuple[str, ...]) -> list[str]:
            return [_text(v) for name in header_names for v in headers.getlist(name) if v]

        extra: dict[str, list[str]] = {}
        for prefix in map(str.lower, rules.extra_headers_prefix):
            for name, value in headers.items():
                if name.startswith(prefix):
                    extra.setdefault(unquote(name.removeprefix(prefix)), []).append(_text(value))
        with contextlib.suppress(IndexError):
            return User(
                username=values(rules.username_headers)[0],
                uid=next(iter(values(rules.uid_headers)), ""),
                groups=values(rules.group_headers),
                extra=extra,
            )
        return None


def _text(header: str) -> str:
    """Go sends UTF-8, which HTTP libraries read as Latin-1."""
    return header.encode("latin-1").decode(errors="replace")
