"""Does for one Service what kube-proxy or an Ingress controller would. The cluster has neither."""

import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, nullcontext, suppress

from support.cluster import NODE_IP


def ready_endpoints(cluster, namespace, name):
    label = f"kubernetes.io/service-name={name}"
    for part in cluster.get(namespace, "endpointslices", "-l", label)["items"]:
        for endpoint in part["endpoints"] or ():
            if endpoint["conditions"]["ready"]:
                yield endpoint["addresses"][0], part["ports"][0]["port"]


def service_on_node(cluster, namespace, name, port):
    """Meanwhile each connection to the node's `port` goes to a ready endpoint of the Service."""
    return _relay(cluster, namespace, name, (NODE_IP, port))


def ingress_on_loopback(cluster, namespace, name, certificate):
    """The same from outside the cluster, where it ends TLS. It gives its port."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return _relay(cluster, namespace, name, ("127.0.0.1", 0), tls)


@contextmanager
def _relay(cluster, namespace, name, listen, tls=None):
    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            if not (address := next(ready_endpoints(cluster, namespace, name), None)):
                return
            with cluster.network():
                server = socket.socket()
            with server, suppress(OSError):
                server.settimeout(30)
                server.connect(address)
                client = tls.wrap_socket(self.request, server_side=True) if tls else self.request
                other = {server: client, client: server}
                with client:
                    while data := (end := select.select(other, [], [])[0][0]).recv(65536):
                        other[end].sendall(data)

    class Listener(socketserver.ThreadingTCPServer):
        allow_reuse_address, daemon_threads, block_on_close = True, True, False

    with nullcontext() if tls else cluster.network():
        listener = Listener(listen, Relay)
    with listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()
