"""Credentials and HTTP for the API server. Every call here blocks."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import urllib3

from afterpod import __version__
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import duration, setting

CONNECT_SECONDS = 10
# The client renews only some kinds of credential by itself, so all are reloaded this often:
# https://github.com/kubernetes-client/python-base/pull/250
RELOAD_SECONDS = 60
READ_BYTES = 1 << 16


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
        None, "Watch only this node's pods, and write only log, seal and gap records.", "NAME"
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


class _LoggedErrors(logging.Handler):
    """Collects the errors that the client logs while it loads a kubeconfig.

    It only logs the failure of an exec plugin, and continues without credentials. See
    `_load_from_exec_plugin` in
    https://github.com/kubernetes-client/python/blob/master/kubernetes/base/config/kube_config.py
    """

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.thread = threading.get_ident()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread and record.name == "root":
            self.messages.append(record.getMessage())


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
        self.credentials = (
            f"the kubeconfig {kubeconfig}" if kubeconfig else "the pod's service account"
        )
        self._lock = threading.Lock()
        self._load()

    def _load(self) -> None:
        # It takes most of a second to import, which `--no-cluster` need not pay.
        from kubernetes import config
        from kubernetes.client import Configuration, rest

        configuration = Configuration()
        logged = _LoggedErrors()
        logging.getLogger().addHandler(logged)
        try:
            if self._kubeconfig:
                config.load_kube_config(self._kubeconfig, self._context, configuration, False)
            else:
                config.load_incluster_config(configuration)
        except Exception as error:  # malformed files raise many types
            raise AfterpodError(f"cannot use {self.credentials}: {_summary(error)}") from None
        finally:
            logging.getLogger().removeHandler(logged)
        if logged.messages:
            raise AfterpodError(f"cannot use {self.credentials}: {logged.messages[0].strip()}")
        self.host: str = configuration.host
        self._configuration = configuration
        self._pool: urllib3.PoolManager = rest.RESTClientObject(configuration).pool_manager
        self._expires = time.monotonic() + RELOAD_SECONDS

    def _session(self) -> tuple[urllib3.PoolManager, dict[str, str]]:
        with self._lock:
            if time.monotonic() > self._expires:
                try:
                    self._load()
                except AfterpodError as error:
                    raise ApiError(0, str(error)) from None
            headers = {"User-Agent": f"afterpod/{__version__}", "Accept": "application/json, */*"}
            for auth in self._configuration.auth_settings().values():
                headers[auth["key"]] = auth["value"].strip()
            return self._pool, headers

    @contextlib.contextmanager
    def stream(
        self, path: str, query: Mapping[str, Any], read_timeout: float | None
    ) -> Iterator[Iterator[bytes]]:
        """GET a path, and yield the body as it arrives. Raises ApiError, also on a timeout."""
        pool, headers = self._session()
        timeout = urllib3.Timeout(
            connect=min(CONNECT_SECONDS, read_timeout or CONNECT_SECONDS), read=read_timeout
        )
        try:
            response = pool.request(
                "GET",
                self.host + path,
                fields={key: str(value) for key, value in query.items() if value is not None},
                headers=headers,
                timeout=timeout,
                retries=False,
                preload_content=False,
            )
            try:
                if response.status != 200:
                    raise self._error_of(response.status, response.read(READ_BYTES))
                yield iter(lambda: response.read1(READ_BYTES), b"")
            finally:
                response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            self._expires = 0  # other connections may be dead too, or a certificate expired
            raise ApiError(0, f"no answer from {self.host}: {error}") from None

    def get(self, path: str, query: Mapping[str, Any], read_timeout: float) -> bytes:
        with self.stream(path, query, read_timeout) as body:
            return b"".join(body)

    def _error_of(self, status: int, body: bytes) -> ApiError:
        if status == 401:
            self._expires = 0
            return ApiError(
                status, f"{self.host} does not accept the credentials of {self.credentials}"
            )
        try:
            message = msgspec.json.decode(body, type=ApiStatus).message
        except ValueError:
            message = ""
        return ApiError(status, message or f"{self.host} answered with HTTP {status}")


def _summary(error: Exception) -> str:
    """Describe a kubeconfig error. A YAML error's own text quotes the file, so perhaps a token."""
    if mark := getattr(error, "problem_mark", None):
        return f"it is not valid YAML (line {mark.line + 1})"
    if isinstance(error, TypeError | AttributeError | KeyError):
        return "it does not have the form of a kubeconfig"
    return str(error).partition("{")[0].strip()
