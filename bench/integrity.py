"""The memory that one huge chunk takes."""

import contextlib
import os
import socket
import struct
import sys
import tempfile
from pathlib import Path

import msgpack

from contestants import Process
from measuring import free_port

TAG = "kube.var.log.pods.ml_train_11111111-2222-3333-4444-555555555555.main.0.log"
START = 1_767_225_600


def entry(number, record):
    stamp = struct.pack(">II", START + number // 1000, number % 1000 * 10**6)
    return msgpack.packb([msgpack.ExtType(0, stamp), record])


def line(number, text):
    return entry(number, {"stream": "stdout", "log": text})


@contextlib.contextmanager
def receiver(command, folder):
    """Yield the process, and a function that sends packed entries and waits for their ack."""
    port = free_port()
    flags = "--no-cluster", "--min-free", "0", "--listen", f"127.0.0.1:{port}"
    argv = [*command, "run", "--archive", folder / "out", *flags]
    with (
        Process(argv, folder, "afterpod: ready") as process,
        socket.create_connection(("127.0.0.1", port)) as connection,
    ):

        def deliver(entries, tag=TAG):
            connection.sendall(msgpack.packb([tag, entries, {"chunk": os.urandom(8).hex()}]))
            if b"ack" not in connection.recv(4096):
                raise SystemExit("the receiver hung up without an ack")

        yield process, deliver


def chunk(command):
    print("| Chunk, MiB | Line, bytes | Peak MiB | Limit |\n|--:|--:|--:|--:|")
    for mib, width in ((91, 200), (91, 10), (244, 200)):
        block = b"".join(line(number, "x" * width) for number in range(1000))
        entries = block * ((mib << 20) // len(block))
        with (
            tempfile.TemporaryDirectory() as name,
            receiver(command, Path(name)) as (process, send),
        ):
            send(entries)
            print(f"| {mib} | {width} | {process.peak_mib():.0f} | {2 * mib + 150} |", flush=True)


if __name__ == "__main__":
    chunk([sys.executable, "-m", "afterpod"])
