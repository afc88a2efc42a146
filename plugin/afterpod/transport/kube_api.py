"""Requests to the API server. Every call here blocks."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
import urllib3

from afterpod import __version__
from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import duration, setting
from afterpod.transport.kubeconfig import Session, describe

T = TypeVar("T")

CONNECT_SECONDS = 10
ASK_SECONDS = 10
# As in client-go, a request is repeated this often if the server answers with Retry-After.
MAX_RETRIES = 10
LONGEST_RETRY_SECONDS = 300
READ_BYTES = 1 << 16
# The header is in whole seconds, and takes a while to arrive.
DATE_SLACK_SECONDS = 5


@dataclass(frozen=True)
class ClusterSettings:
    no_cluster: bool = setting(False, "Do not watch a cluster.")
    kubeconfig: Path | None = setting(
        None,
        "The kubeconfig. [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]",
        "FILE",
        Path,
    )
    context: str | None = setting(None, "The kubeconfig's context to use.", "NAME")
    node: str | None = setting(
        None, "Watch only this node's pods, and leave their statuses to another writer.", "NAME"
    )
    watch_timeout: float = setting(
        60.0,
        "Renew each watch this often, and reconnect if one is silent for longer. [default: 60s]",
        "TIME",
        duration,
    )


class ApiError(Exception):
    """A failed request. `status` is the HTTP code, or 0 if there was no response."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ApiStatus(msgspec.Struct):
    code: int = 0
    message: str = ""


def find_api(settings: ClusterSettings) -> "Api | None":
    """Return the configured cluster's API, if any. Raises AfterpodError on a bad kubeconfig."""
    if settings.no_cluster:
        return None
    listed = os.environ.get("KUBECONFIG", "").split(os.pathsep)
    named = (
        [settings.kubeconfig] if settings.kubeconfig else [Path(path) for path in listed if path]
    )
    candidates = named or [Path(os.path.expanduser("~/.kube/config"))]
    if found := [path for path in candidates if os.path.exists(path)]:
        return Api(os.pathsep.join(map(str, found)), settings.context)
    if named or settings.context:
        raise AfterpodError(f"the kubeconfig {candidates[0]} does not exist")
    return Api(None, None) if os.environ.get("KUBERNETES_SERVICE_HOST") else None


class Api:
    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._kubeconfig, self._context = kubeconfig, context
        self.credentials = describe(kubeconfig)
        self.clock_lead = 0.0  # the seconds by which our clock is ahead of the server's
        self._lock = threading.Lock()
        self._session = Session(kubeconfig, context)

    @property
    def host(self) -> str:
        return self._session.host

    @property
    def namespace(self) -> str | None:
        """The namespace of the kubeconfig's context, or of the pod."""
        return self._session.namespace

    @contextlib.contextmanager
    def stream(
        self, path: str, query: Mapping[str, Any], read_timeout: float | None
    ) -> Iterator[Iterator[bytes]]:
        """GET a path, and yield the body as it arrives. Raises ApiError, also on a timeout."""
        try:
            for retries_left in reversed(range(MAX_RETRIES + 1)):
                response = self._request(path, query, read_timeout)
                try:
                    if response.status == 200:
                        yield iter(functools.partial(response.read1, READ_BYTES), b"")
                        return
                    refusal = self._error_of(response.status, response.read(READ_BYTES))
                finally:
                    response.close()
                    response.release_conn()
                if not retries_left or (seconds := _retry_after(response)) is None:
                    raise refusal
                metrics.warn("retry-after", f"{refusal}; trying again in {seconds} s, as asked")
                time.sleep(seconds)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            self._session.expires = 0  # other connections may be dead too, or a certificate expired
            raise ApiError(0, f"no answer from {self.host}: {error}") from None

    def get(self, path: str, query: Mapping[str, Any], read_timeout: float) -> bytes:
        with self.stream(path, query, read_timeout) as body:
            return b"".join(body)

    def find(self, path: str, shape: type[T]) -> T | None:
        """Get an object, if it exists."""
        try:
            return self.decode(self.ask(path), shape)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def decode(self, body: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=shape)
        except ValueError:
            raise ApiError(0, f"{self.host} does not answer as a Kubernetes API server") from None

    def apply(self, path: str, manifest: object, manager: str, force: bool = False) -> None:
        """Use server-side apply, the one way to create that RBAC can limit to a name."""
        query = urlencode({"fieldManager": manager, "force": str(force).lower()})
        self.ask(f"{path}?{query}", "PATCH", msgspec.json.encode(manifest))

    def ask(
        self,
        path: str,
        method: str = "GET",
        sent: bytes | None = None,
        timeout: float = ASK_SECONDS,
    ) -> bytes:
        """Send a request that is safe to repeat, for a caller who is waiting."""
        try:
            try:
                response = self._request(path, {}, timeout, method, sent)
            except urllib3.exceptions.ProtocolError:  # a load balancer drops idle connections
                response = self._request(path, {}, timeout, method, sent)
            body = response.read()  # which also returns the connection to the pool
        except (urllib3.exceptions.HTTPError, OSError) as error:
            self._session.expires = 0
            raise ApiError(0, f"no answer from {self.host}: {error}") from None
        if response.status not in (200, 201):
            raise self._error_of(response.status, body)
        return body

    def _request(
        self,
        path: str,
        query: Mapping[str, Any],
        read_timeout: float | None,
        method: str = "GET",
        sent: bytes | None = None,
    ) -> urllib3.BaseHTTPResponse:
        with self._lock:
            if time.monotonic() > self._session.expires:
                try:
                    self._session = Session(self._kubeconfig, self._context)
                except AfterpodError as error:
                    raise ApiError(0, str(error)) from None
            session, headers = self._session, self._session.headers()
        headers.update({"User-Agent": f"afterpod/{__version__}", "Accept": "application/json, */*"})
        if sent is not None:
            is_apply = method == "PATCH"
            headers["Content-Type"] = f"application/{'apply-patch+yaml' if is_apply else 'json'}"
        fields = urlencode({key: value for key, value in query.items() if value is not None})
        response = session.pool.request(
            method,
            session.host + path + (fields and f"?{fields}"),
            body=sent,
            headers=headers,
            timeout=urllib3.Timeout(
                connect=min(CONNECT_SECONDS, read_timeout or CONNECT_SECONDS), read=read_timeout
            ),
            retries=False,
            preload_content=False,
        )
        with contextlib.suppress(ValueError):
            dated = parsedate_to_datetime(response.headers.get("Date", ""))
            lead = time.time() - dated.timestamp()
            self.clock_lead = lead if lead > DATE_SLACK_SECONDS else 0
        return response

    def _error_of(self, status: int, body: bytes) -> ApiError:
        if status == 401:
            self._session.expires = 0
            return ApiError(
                status, f"{self.host} does not accept the credentials of {self.credentials}"
            )
        try:
            message = msgspec.json.decode(body, type=ApiStatus).message
        except ValueError:
            message = ""
        return ApiError(status, message or f"{self.host} answered with HTTP {status}")


def _retry_after(response: urllib3.BaseHTTPResponse) -> int | None:
    """Return the seconds to wait, if an overloaded or starting server asks for another try.

    Repeating the one request lets a paged list continue, where starting over would add more load.
    This follows `checkWait` in client-go's rest/with_retry.go.
    """
    seconds = response.headers.get("Retry-After", "")
    if (response.status == 429 or response.status >= 500) and seconds.isdecimal():
        return min(int(seconds), LONGEST_RETRY_SECONDS)
    return None
