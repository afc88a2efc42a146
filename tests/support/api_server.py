"""Loopback stand-ins for an API server or an OIDC provider, and for a SOCKS5 proxy."""

import json
import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit


@contextmanager
def _serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def http_server(answer, certificate=None, host="127.0.0.1"):
    """`answer` takes a request and returns a status, a JSON body and perhaps headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, body = (
                urlsplit(self.path),
                self.rfile.read(int(self.headers["Content-Length"] or 0)),
            )
            fields = dict(parse_qsl(url.query or body.decode(errors="replace")))
            requests.append(
                SimpleNamespace(path=url.path, fields=fields, headers=self.headers, body=body)
            )
            status, reply, *headers = answer(requests[-1])
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            is_raw = reply is None or isinstance(reply, bytes)
            data = (reply or b"") if is_raw else json.dumps(reply).encode() + b"\n"
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            with suppress(ConnectionError):  # the client has stopped
                self.wfile.write(data)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer((host, 0), Handler)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = f"http{'s' * bool(certificate)}://{host}:{server.server_port}"
    server.requests = requests
    with _serving(server):
        yield server


@contextmanager
def pod_watch(kubeconfig):
    """An API server with no pods at first. Yields a function that sends one down the watch."""
    events, changed = [], threading.Condition()

    def answer(request):
        with changed:
            if "watch" not in request.fields:
                last = {each["object"]["metadata"]["uid"]: each for each in events}
                pods = [each["object"] for each in last.values() if each["type"] != "DELETED"]
                return 200, {"metadata": {"resourceVersion": str(len(events) + 1)}, "items": pods}
            seen = int(request.fields["resourceVersion"]) - 1
            return 200, events[seen] if changed.wait_for(lambda: events[seen:], 2) else None

    def send(pod, kind="MODIFIED"):
        with changed:
            metadata = pod["metadata"] | {"resourceVersion": str(len(events) + 2)}
            events.append({"type": kind, "object": pod | {"metadata": metadata}})
            changed.notify_all()

    with http_server(answer) as server:
        write_kubeconfig(kubeconfig, server.url)
        yield send


@contextmanager
def socks_proxy(port):
    """Connects every client to this loopback port. Yields its own, and the names asked for."""
    names = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.read(self.rfile.read(2)[1])
            self.wfile.write(b"\5\0")
            assert self.rfile.read(4) == b"\5\1\0\3"  # connect to a host that is given by name
            names.append(self.rfile.read(self.rfile.read(1)[0] + 2)[:-2].decode())
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            with socket.create_connection(("127.0.0.1", port)) as target, suppress(OSError):
                peers = {self.request: target, target: self.request}
                while data := (end := select.select(peers, [], [])[0][0]).recv(65536):
                    peers[end].sendall(data)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    with _serving(server):
        yield server.server_address[1], names


def write_kubeconfig(path, server, user=None, namespace=None, name="test", **cluster):
    context = {"cluster": name, "user": name} | ({"namespace": namespace} if namespace else {})
    cluster = {key.replace("_", "-"): value for key, value in cluster.items()}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": context}],
        "clusters": [{"name": name, "cluster": {"server": server, **cluster}}],
        "users": [{"name": name, "user": user or {"token": "example-token"}}],
    }
    path.write_text(json.dumps(config, default=str))
    return path
