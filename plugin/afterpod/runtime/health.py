"""Serves /metrics, /healthz and /readyz, and reads another process's /healthz."""

import functools
import http.client
import json
import os
import secrets
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest

from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.public_metrics import PublicMetrics, without_names
from afterpod.runtime.settings import Address, setting
from afterpod.runtime.user_files import secret_in

# While one of these fails, no lines are accepted. A failing watch or output affects only itself.
VITAL_PARTS = ("archive", "space")
_JSON = "application/json"
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Health(msgspec.Struct):
    problems: dict[str, str]


def _host_and_port(text: str) -> Address:
    if (address := Address.parse(text)).path:
        raise ValueError(f"{text!r} is not HOST:PORT")
    return address


@dataclass(frozen=True)
class HealthSettings:
    metrics: Address | None = setting(
        None, "Serve /metrics, /healthz and /readyz here.", "HOST:PORT", _host_and_port
    )
    metrics_token_file: Path | None = setting(
        None, "Show namespaces' names there to callers with this bearer token.", "FILE", Path
    )


class _Handler(BaseHTTPRequestHandler):
    timeout = 10

    def __init__(self, token: bytes | None, *args: Any) -> None:
        self._token = token
        super().__init__(*args)

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        given = self.headers.get("Authorization", "").removeprefix("Bearer ").encode()
        has_token = self._token and secrets.compare_digest(given, self._token)
        problems = metrics.problems.copy()
        status = 503 if any(part in problems for part in VITAL_PARTS) else 200
        # `doctor` asks from there. A service mesh passes others' requests on from 127.0.0.6.
        if not (has_token or self.client_address[0] in _LOOPBACK_OF.values()):
            problems = {part: f"{part}: failing" for part in map(without_names, problems)}
        report = "".join(f"{problem}\n" for problem in problems.values()) or "ok\n"
        if path == "/metrics":
            shown = REGISTRY if has_token else PublicMetrics()
            self._reply(200, generate_latest(shown), CONTENT_TYPE_LATEST)
        elif path == "/readyz" and not metrics.ready.is_set():
            self._reply(503, b"starting\n")
        elif self.path == "/healthz?format=json":
            self._reply(status, json.dumps({"problems": problems}).encode(), _JSON)
        elif path in ("/healthz", "/readyz"):
            self._reply(status, report.encode(errors="backslashreplace"))
        else:
            self._reply(404, b"try /metrics, /healthz or /readyz\n")

    def _reply(
        self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8"
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Log no requests, since probes would fill the log."""


def serve(settings: HealthSettings) -> None:
    """Start the HTTP server in a background thread, if --metrics is set."""
    if not (address := settings.metrics):
        return

    class HealthServer(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if address and ":" in address.host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """Ignore a client that disconnects."""

    token = os.fsencode(secret_in(file)) if (file := settings.metrics_token_file) else None
    try:
        server = HealthServer((address.host, address.port), functools.partial(_Handler, token))
    except OSError as error:
        raise AfterpodError(f"cannot serve metrics on {address}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()


def fetch_problems(address: Address, timeout: float) -> dict[str, str]:
    """Ask the process with this --metrics address what is failing, by part.

    Raises OSError, ValueError or http.client.HTTPException.
    """
    host = _LOOPBACK_OF.get(address.host, address.host)
    connection = http.client.HTTPConnection(host, address.port, timeout=timeout)
    try:
        connection.request("GET", "/healthz?format=json")
        return msgspec.json.decode(connection.getresponse().read(), type=_Health).problems
    finally:
        connection.close()
