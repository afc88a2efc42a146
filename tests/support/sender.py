"""A Forward client made of msgpack alone, and the scale of the tests that have a long mode."""

import os
import socket
import struct

import msgpack

from support.product import Daemon, free_port

IS_LONG = os.environ.get("AFTERPOD_LONG_TESTS") == "1"
NEW_YEAR = 1_767_225_600
UID = "11111111-2222-3333-4444-555555555555"


def pod_tag(namespace="team", pod="train", uid=UID, container="main", restart=0):
    return f"kube.var.log.pods.{namespace}_{pod}_{uid}.{container}.{restart}.log"


def event_time(seconds=NEW_YEAR, nanoseconds=0):
    return msgpack.ExtType(0, struct.pack(">II", seconds, nanoseconds))


def entry(record, time=None):
    record = record if isinstance(record, dict) else {"stream": "stdout", "log": record}
    return [time or event_time(), record]


def message(tag, lines, chunk=None):
    return msgpack.packb([tag, [entry(line) for line in lines], {"chunk": chunk} if chunk else {}])


class Sender:
    def __init__(self, address, timeout=30):
        self.socket = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        self.socket.settimeout(timeout)
        try:
            self.socket.connect(address if isinstance(address, str) else ("127.0.0.1", address))
        except OSError:
            self.socket.close()
            raise
        self._replies = msgpack.Unpacker()

    def reply(self):
        """The next one, or None once the server has hung up."""
        while (found := next(self._replies, None)) is None:
            try:
                data = self.socket.recv(4096)
            except ConnectionResetError:
                data = b""
            if not data:
                return None
            self._replies.feed(data)
        return found

    def deliver(self, tag, lines, chunk=None):
        """Whether the chunk was acknowledged."""
        chunk = chunk or os.urandom(8).hex()
        self.socket.sendall(message(tag, lines, chunk))
        return self.reply() == {"ack": chunk}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


class Receiver(Daemon):
    """`afterpod run` with no cluster, on ports of its own."""

    def __init__(self, archive, *args, **options):
        self.port, self.metrics_port = free_port(), free_port()
        own = ["--listen", f"127.0.0.1:{self.port}", "--metrics", f"127.0.0.1:{self.metrics_port}"]
        super().__init__(archive, "--no-cluster", *own, *args, **options)

    def deliver(self, tag, lines, chunk=None):
        with Sender(self.port) as sender:
            assert sender.deliver(tag, lines, chunk), self.log

    def messages(self, namespace="*"):
        return [record["message"] for record in self.records(namespace, kind="log")]

    def get(self, path):
        """The status and body from the metrics port."""
        with socket.create_connection(("127.0.0.1", self.metrics_port), 30) as connection:
            connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head, _, body = connection.makefile("rb").read().decode().partition("\r\n\r\n")
        return int(head.split()[1]), body

    def drops(self, reason):
        wanted = f'afterpod_drops_total{{reason="{reason}"}} '
        lines = self.get("/metrics")[1].splitlines()
        return sum(float(line.removeprefix(wanted)) for line in lines if line.startswith(wanted))

    def peak_memory(self):
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
