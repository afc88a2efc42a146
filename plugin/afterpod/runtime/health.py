"""Serves /metrics, /healthz and /readyz."""

import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import Address, setting

# While these fail, lines cannot be taken. A watch or an output that fails leaves the rest working.
VITAL_PARTS = ("archive", "space")


def _host_and_port(text: str) -> Address:
    if (address := Address.parse(text)).path:
        raise ValueError(f"{text!r} is not HOST:PORT")
    return address


@dataclass(frozen=True)
class HealthSettings:
    metrics: Address | None = setting(
        None, "Serve /metrics, /healthz and /readyz here.", "HOST:PORT", _host_and_port
    )


class _Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        problems = metrics.problems.copy()
        is_healthy = not any(part in problems for part in VITAL_PARTS)
        report = "".join(f"{problem}\n" for problem in problems.values()) or "ok\n"
        if path == "/metrics":
            self._reply(200, generate_latest(), CONTENT_TYPE_LATEST)
        elif path == "/readyz" and not metrics.ready.is_set():
            self._reply(503, b"starting\n")
        elif path in ("/healthz", "/readyz"):
            self._reply(200 if is_healthy else 503, report.encode(errors="backslashreplace"))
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
        """Probes would fill the log."""


def serve(settings: HealthSettings) -> None:
    if not (address := settings.metrics):
        return

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if address and ":" in address.host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """A scraper that hangs up is no news."""

    try:
        server = Server((address.host, address.port), _Handler)
    except OSError as error:
        raise AfterpodError(f"cannot serve metrics on {address}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
