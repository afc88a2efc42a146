"""A TCP proxy on loopback whose connections can fail as they do behind a load balancer."""

import select
import socket
import threading
from contextlib import suppress


class Proxy:
    """A context manager. It uses the network of the thread that makes it."""

    def __init__(self, host, port):
        self._target = (host, port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.carried = bytearray()
        self._peers = {}
        self._silenced = []
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def go_silent(self):
        """Present connections stay open but carry nothing more. New ones work."""
        with self._lock:
            self._silenced += self._peers
            self._peers.clear()

    def cut(self):
        """Closes present connections. New ones work."""
        with self._lock:
            for end in self._peers:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def _serve(self):
        while not self._done.is_set():
            with self._lock:
                ends = [self._listener, *self._peers]
            readable, _, _ = select.select(ends, [], [], 0.05)
            with self._lock:
                for end in readable:
                    if end is self._listener:
                        client, _ = end.accept()
                        server = socket.create_connection(self._target)
                        self._peers |= {client: server, server: client}
                    elif end in self._peers:
                        self._relay(end)

    def _relay(self, end):
        other = self._peers[end]
        with suppress(OSError):
            if data := end.recv(65536):
                self.carried += data
                other.sendall(data)
                return
        for closing in (end, other):
            del self._peers[closing]
            closing.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        for end in (self._listener, *self._peers, *self._silenced):
            end.close()
