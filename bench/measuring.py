"""Sends a load, waits for its lines, checks each one, and measures the cost."""

import re
import selectors
import socket
import time
from typing import NamedTuple
from urllib.request import urlopen

# No line for this long means that the rest are lost.
PATIENCE_SECONDS = 60
_NUMBER = re.compile(rb"line=(\d{9})")


class Cost(NamedTuple):
    lines: int
    cpu: float  # from ready to the last line
    cpu_to_start: float
    wall: float
    peak_mib: float
    written: int


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def paced(items, seconds_each):
    began = time.monotonic()
    for number, item in enumerate(items):
        time.sleep(max(began + number * seconds_each - time.monotonic(), 0))
        yield item


def send(port, chunks, connections):
    """Send the chunks. Like Fluent Bit, each connection waits for an ack before the next."""
    chunks = iter(chunks)
    with selectors.DefaultSelector() as waiting:

        def send_next(connection):
            if chunk := next(chunks, None):
                connection.sendall(chunk)
            else:
                waiting.unregister(connection)
                connection.close()

        for _ in range(connections):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            waiting.register(connection, selectors.EVENT_READ)
            send_next(connection)
        while waiting.get_map():
            ready = waiting.select(PATIENCE_SECONDS)
            for key, _ in ready:
                if b"ack" not in key.fileobj.recv(4096):
                    raise SystemExit("the receiver hung up without an ack")
                send_next(key.fileobj)
            if not ready:
                raise SystemExit("the receiver stopped acknowledging")


def table_cpu(port):
    """The CPU time that the writer with this metrics port has spent on its run tables."""
    with urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        return float(
            re.search(rb"(?m)^afterpod_run_table_cpu_seconds_total (.*)", answer.read())[1]
        )


class Output:
    """What is added to the files under a folder from now on."""

    def __init__(self, folder, pattern="*"):
        self._folder, self._pattern = folder, pattern
        self._start = {path: path.stat().st_size for path in self._files()}
        self._read = dict(self._start)

    def _files(self):
        paths = self._folder.rglob(self._pattern)
        return [path for path in paths if ".afterpod" not in path.parts and path.is_file()]

    def _blocks(self, offsets):
        for path in self._files():
            with path.open("rb") as file:
                file.seek(offsets.get(path, 0))
                while (block := file.read(1 << 20) + file.readline()).endswith(b"\n"):
                    offsets[path] = file.tell()
                    yield block

    def new_blocks(self):
        return self._blocks(self._read)

    def wait_for(self, count, marker=b"line="):
        """Wait for all lines, and return the time at which the last was written."""
        heard = time.monotonic()
        while count > 0:
            if found := sum(block.count(marker) for block in self.new_blocks()):
                count, heard = count - found, time.monotonic()
            elif time.monotonic() - heard > PATIENCE_SECONDS:
                raise SystemExit(f"{count} records never arrived in {self._folder}")
            time.sleep(0.1 * (count > 0))
        return max(path.stat().st_mtime for path in self._files())

    def check(self, count):
        """Check that each numbered line is there exactly once, and return the bytes written."""
        seen, size, found = bytearray(count), 0, 0
        for block in self._blocks(dict(self._start)):
            size += len(block)
            for number in _NUMBER.findall(block):
                seen[int(number)] = 1
                found += 1
        if found != count or 0 in seen:
            raise SystemExit(f"{seen.count(0)} lines missing and {found - sum(seen)} repeated")
        return size


def measure(processes, folder, lines, feed):
    output = Output(folder / "out")
    started = time.time()
    before = sum(process.cpu() for process in processes)
    feed()
    fed = time.time()
    wall = max(output.wait_for(lines), fed) - started
    time.sleep(0.5)  # for the last sync, and any other pending work
    cpu = sum(process.cpu() for process in processes) - before
    peak = sum(process.peak_mib() for process in processes)
    to_start = sum(process.cpu_to_start for process in processes)
    return Cost(lines, cpu, to_start, wall, peak, output.check(lines))
