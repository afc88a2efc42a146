"""50 users ask `why` at once, while a writer takes in lines.

    python bench/serve.py [--users N] [--rounds N]

Each user has their own token and connection, over TLS, and asks about a failed 8-pod Job in one
of five namespaces. The reviews are answered by the tests' imitation of the API server. The writer
is offered a steady load, and its rate is compared with and without the users. It needs Linux.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from afterpod.query.model import Scope, Target
from afterpod.remote.api_client import RemoteService
from afterpod.remote.api_connections import DirectConnection
from load import Load
from support.credentials import make_certificate
from support.product import Daemon, free_port
from support.scenes import Scene
from support.serving import Reviews, served

NAMESPACES, JOBS, PODS, LINES = 5, 100, 8, 500  # jobs in all, pods of a job, lines of a pod
LINES_A_SECOND = 50_000
CHUNK_LINES = 1000
BASELINE_SECONDS = 5


def build(root):
    with Scene(root) as scene:
        for number in range(JOBS):
            at = number * 100
            job = scene.job(f"job-{number}", at, namespace=f"team-{number % NAMESPACES}")
            for index in range(PODS):
                pod = job.pod(f"job-{number}-{index}", at).start(at + 1)
                lines = [f"step {step} loss {1 / (step + 1):.6f}" for step in range(LINES - 1)]
                lines.append("done" if index else f"ValueError: bad shard {number}")
                pod.prints(*lines, at=at + 2).exit(int(not index), at + 10).seal(LINES)
            job.report("Failed", at + 11, "BackoffLimitExceeded").delete(at + 20)
            scene.commit()


def family(pid):
    yield pid
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in path.read_text().split():
                yield from family(child)


def usage(pid):
    """The proportional set size in MiB, and the CPU seconds, of a process and its descendants."""
    kibibytes = ticks = 0
    for each in family(pid):
        with contextlib.suppress(OSError, IndexError):
            rollup = Path(f"/proc/{each}/smaps_rollup").read_text()
            kibibytes += int(rollup.split("Pss:")[1].split()[0])
            stat = Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, stat[11:15]))
    return kibibytes / 1024, ticks / os.sysconf("SC_CLK_TCK")


class Sender(multiprocessing.get_context("fork").Process):
    """Offers a steady load, and counts the lines that were acknowledged."""

    def __init__(self, port):
        super().__init__(daemon=True)
        self.port, self.lines = port, multiprocessing.Value("q")
        self.chunks = list(Load(lines=50 * CHUNK_LINES).chunks(salt="########"))

    def run(self):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            due = time.monotonic()
            while True:
                number = self.lines.value // CHUNK_LINES
                chunk = self.chunks[number % len(self.chunks)]
                connection.sendall(chunk.replace(b"########", b"%08d" % number))
                assert b"ack" in connection.recv(4096)
                self.lines.value += CHUNK_LINES
                due = max(due + CHUNK_LINES / LINES_A_SECOND, time.monotonic() - 0.1)  # no bursts
                time.sleep(max(due - time.monotonic(), 0))

    def rate_during(self, work):
        lines, began = self.lines.value, time.monotonic()
        result = work()
        return (self.lines.value - lines) / (time.monotonic() - began), result


def ask_at_once(server, folder, names):
    """Return the seconds that each user waited, and the server's peak memory meanwhile."""
    barrier = threading.Barrier(len(names))

    def ask(number, name):
        namespace = f"team-{number % NAMESPACES}"
        server.reviews.rights[name] = {namespace}
        (folder / name).write_text(f"token-of-{name}")
        connection = DirectConnection(server.url, folder / name, folder / "ca.crt")
        service = RemoteService(connection, warn=print)
        barrier.wait()
        began = time.monotonic()
        report = service.why(Target(f"job-{number % JOBS}", "job"), Scope(namespace=(namespace,)))
        assert report.answer.diagnosis.line == f"ValueError: bad shard {number % JOBS}"
        return time.monotonic() - began

    with ThreadPoolExecutor(len(names)) as threads:
        waits, peak = [threads.submit(ask, *each) for each in enumerate(names)], 0
        while not all(each.done() for each in waits):
            peak = max(peak, usage(server.process.pid)[0])
            time.sleep(0.2)
        return [each.result() for each in waits], peak


def main(folder, users, rounds):
    archive, port = folder / "archive", free_port()
    build(archive)
    make_certificate(folder, "ca")
    make_certificate(folder, "server", "ca")
    tls = f"--tls-cert={folder}/server.crt", f"--tls-key={folder}/server.key"
    sender = Sender(port)
    with (
        Daemon(archive, "--no-cluster", f"--listen=127.0.0.1:{port}"),
        served(folder, archive, *tls, reviews=Reviews()) as server,
    ):
        sender.start()
        print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}\n")
        print("| Users | Median s | Slowest s | Server CPU s | Server MiB | Writer's lines/s |")
        print("|--:|--:|--:|--:|--:|--:|")
        rate, _ = sender.rate_during(lambda: time.sleep(BASELINE_SECONDS))
        print(f"| 0 | | | | {usage(server.process.pid)[0]:.0f} | {rate:,.0f} |")
        for turn in range(rounds):
            names = [f"user-{turn}-{number}" for number in range(users)]  # none is known yet
            before = usage(server.process.pid)[1]
            rate, (waits, peak) = sender.rate_during(lambda n=names: ask_at_once(server, folder, n))
            cpu = usage(server.process.pid)[1] - before
            waited = f"{statistics.median(waits):.2f} | {max(waits):.2f}"
            print(f"| {users} | {waited} | {cpu:.2f} | {peak:.0f} | {rate:,.0f} |", flush=True)
        sender.terminate()
        sender.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), chosen.users, chosen.rounds)
