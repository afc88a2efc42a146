"""The server's TLS, and the identity that kube-apiserver passes on when it proxies a request.

The identity headers count only on a connection whose client certificate is from the front proxy's
CA, with one of its allowed names. The cluster publishes both in a ConfigMap.
"""

import asyncio
import contextlib
import logging
import ssl
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
from starlette.datastructures import Headers

from afterpod.server.reviews import TIMEOUT_SECONDS, User
from afterpod.transport.kube_api import Api, ApiError
from afterpod.transport.security import ReloadingTls

log = logging.getLogger("afterpod")

CONFIG_MAP = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"
REFRESH_SECONDS = 60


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


class FrontProxy:
    def __init__(self, api: Api, cert: Path, key: Path | None) -> None:
        self._api, self._cert, self._key = api, cert, key
        self._rules = _Rules()
        self._has_warned = False
        self._tls = self._new_tls()
        self._prepared: ssl.SSLContext | None = None

    def _new_tls(self) -> ReloadingTls:
        return ReloadingTls(ssl.PROTOCOL_TLS_SERVER, self._cert, self._key, None)

    def tls_context(self) -> ssl.SSLContext:
        """A context that trusts only the front proxy's CA, and follows renewals of either side."""
        if (context := self._tls.context()) is not self._prepared:
            context.verify_mode = ssl.CERT_OPTIONAL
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
        try:
            body = await asyncio.to_thread(self._api.ask, CONFIG_MAP, None, TIMEOUT_SECONDS)
            rules = _rules_in(msgspec.json.decode(body, type=_ConfigMap).data)
        except (ApiError, ValueError) as error:
            if not (self._rules.ca or self._has_warned):  # it is normal without an APIService
                self._has_warned = True
                log.warning("only tokens will work, and no APIService: %s", error)
            return
        if rules.ca != self._rules.ca:
            self._tls = self._new_tls()
        self._rules = rules

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS if self._rules.ca else REFRESH_SECONDS / 6)
            await self.refresh()

    def user_of(self, certificate: dict[str, Any] | None, headers: Headers) -> User | None:
        """`certificate` is the client's, which TLS has verified."""
        rules = self._rules
        if not (certificate and rules.ca):
            return None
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
