"""Measures the share of a writer's CPU time that goes into the run tables, under steady loads.

The runs of `run.py` end before a writer's first pass. These last long enough for a node
reader's too, and run side by side.
"""

import argparse
import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import contestants as start
from apiserver import ApiServer
from default_install import key_flags, open_logs, print_one_by_one, relaying_node
from load import Load
from measuring import free_port, paced, send, table_cpu


class Writers:
    """The processes that one load goes through."""

    def __init__(self, stack, load):
        self.stack, self.by_port = stack, {}
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench")))
        self.api = stack.enter_context(ApiServer(self.folder, load.pods, load.namespaces))

    def add(self, program, *flags):
        port = free_port()
        process = program(self.folder, self.api, *flags, "--metrics", f"127.0.0.1:{port}")
        self.by_port[port] = self.stack.enter_context(process)

    def cpu(self):
        """That of the passes, and all since their start."""
        whole = sum(process.cpu() - process.cpu_to_start for process in self.by_port.values())
        return sum(map(table_cpu, self.by_port)), whole


def default_install(writers, load, seconds_each):
    port, files = free_port(), open_logs(load, writers.folder / "log", writers.stack)
    writers.add(start.afterpod, "--listen", f"127.0.0.1:{port}", *key_flags(writers.folder))
    writers.add(relaying_node, port)
    return partial(print_one_by_one, load, files, seconds_each)


def forward(writers, load, seconds_each):
    port = free_port()
    writers.add(start.afterpod, "--listen", f"127.0.0.1:{port}")
    return partial(send, port, paced(load.chunks(), seconds_each), 20)


# The path, lines a second, pods, namespaces and lines in a chunk.
LOADS = (
    (default_install, 100, 30, 5, 1),
    (default_install, 10_000, 30, 5, 100),
    (forward, 20_000, 50, 5, 1000),
    (forward, 5000, 500, 100, 10),
)


def main(seconds):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(LOADS)) as threads:
        each, feeds = [], []
        for path, rate, *shape in LOADS:
            load = Load(rate * seconds, *shape)
            each.append(Writers(stack, load))
            feeds.append(path(each[-1], load, load.chunk_lines / rate))
        list(threads.map(lambda feed: feed(), feeds))
        print("| Path | Lines a second | Namespaces | CPU s | Of the run tables |")
        print("|---|--:|--:|--:|--:|")
        for (path, rate, _, namespaces, _), writers in zip(LOADS, each, strict=True):
            passes, whole = writers.cpu()
            added = passes / (whole - passes)
            print(f"| {path.__name__} | {rate:,} | {namespaces} | {whole:.1f} | {added:.1%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=400)
    main(parser.parse_args().seconds)
