"""Memory on a huge chunk and on an endless line, and the cost of proving a log complete.

python bench/integrity.py [--afterpod COMMAND] [chunk] [progress_bar] [proof]
"""

import argparse
import contextlib
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import msgpack

from contestants import REPO, Process
from measuring import free_port

TAG = "kube.var.log.pods.ml_train_11111111-2222-3333-4444-555555555555.main.0.log"
POD = {"namespace": "ml", "pod": "train", "uid": "11111111-2222-3333-4444-555555555555"}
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


# A child's peak memory starts at its parent's, so a small process starts it.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], stdout=open(sys.argv[1], "wb"), check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


def query(command, folder, *args):
    """Return the CPU-seconds, the peak MiB, and the file that has the output."""
    argv = [*command, *args, "--archive", folder / "out"]
    env = {**os.environ, "PYTHONPATH": str(REPO / "plugin")}
    output = folder / "stdout"
    used = subprocess.check_output([sys.executable, "-c", _MEASURE, output, *argv], env=env)
    return *map(float, used.split()), output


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


def progress_bar(command):
    print("| Bar | Query | Peak MiB | Printed, MB |\n|---|---|--:|--:|")
    for name, step in (("ASCII", "\r 50%|#####     |"), ("blocks", "\r 50%|█████     |")):
        piece = step * ((16 << 10) // len(step.encode()))
        record = {"stream": "stdout", "logtag": "P", "log": piece}
        with tempfile.TemporaryDirectory() as folder:
            with receiver(command, Path(folder)) as (_, send):
                for start in range(0, 6000, 100):
                    send(b"".join(entry(n, record) for n in range(start, start + 100)))
                send(line(6000, "") + line(6001, "RuntimeError: out of memory"))
            for args in (["why", "train"], ["logs", "train", "--tail", "10"]):
                _, peak, output = query(command, Path(folder), *args)
                printed = output.stat().st_size / 1e6
                print(f"| {name} | `{' '.join(args)}` | {peak:.0f} | {printed:.1f} |", flush=True)


def proof(command):
    print("| Lines | `why`, CPU-seconds | Logs |\n|--:|--:|---|")
    for count in (500_000, 5_000_000):
        common = {**POD, "time": "2026-01-01T02:00:00.000000000Z", "message": ""}
        began = "2026-01-01T00:00:00.000000000Z"
        records = [
            {"kind": "pod", "phase": "Succeeded", "created": began},
            {"kind": "seal", "container": "main", "restart": 0, "lines": count},
        ]
        with tempfile.TemporaryDirectory() as folder:
            with receiver(command, Path(folder)) as (_, send):
                for start in range(0, count, 1000):
                    send(b"".join(line(n, f"step {n}") for n in range(start, start + 1000)))
                for number, record in enumerate(records):
                    origin = {"origin": f"1:1:{number}:{number + 1}"}
                    send(entry(count, common | record | origin), f"afterpod.{record['kind']}.ml")
            runs = [query(command, Path(folder), "why", "train", "-o", "json") for _ in range(3)]
            logs = json.loads(runs[0][2].read_text())["pods"][0]["logs"]
            print(f"| {count:,} | {sorted(runs)[1][0]:.2f} | {logs} |", flush=True)


def main():
    jobs = {job.__name__: job for job in (chunk, progress_bar, proof)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of: {', '.join(jobs)}")
    parser.add_argument("--afterpod", help="another release's command, for a baseline")
    chosen = parser.parse_args()
    if unknown := set(chosen.jobs) - jobs.keys():
        parser.error(f"there is no job {unknown.pop()}")
    for name in chosen.jobs or jobs:
        print()
        jobs[name]([chosen.afterpod] if chosen.afterpod else [sys.executable, "-m", "afterpod"])


if __name__ == "__main__":
    main()
