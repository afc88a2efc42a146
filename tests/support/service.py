"""Does for one Service what kube-proxy would, which the test cluster lacks."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from support.cluster import NODE_IP


@contextmanager
def service_on_node(cluster, namespace, name, port):
    """Meanwhile each connection to the node's `port` goes to a ready endpoint of the Service."""

    def ready_endpoints():
        label = f"kubernetes.io/service-name={name}"
        for part in cluster.get(namespace, "endpointslices", "-l", label)["items"]:
            for endpoint in part["endpoints"] or ():
                if endpoint["conditions"]["ready"]:
                    yield endpoint["addresses"][0], part["ports"][0]["port"]

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            if not (address := next(ready_endpoints(), None)):
                return
            with cluster.network():
                server = socket.socket()
            with server, suppress(OSError):
                server.settimeout(30)
                server.connect(address)
                other = {server: self.request, self.request: server}
                while data := (end := select.select(other, [], [])[0][0]).recv(65536):
                    other[end].sendall(data)

    with cluster.network():
        listener = socketserver.ThreadingTCPServer((NODE_IP, port), Relay)
    listener.daemon_threads, listener.block_on_close = True, False
    with listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown()
