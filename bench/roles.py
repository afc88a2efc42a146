"""What it costs to pass records on: from a node to a central archive, and through the filter."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import contestants as start
from apiserver import ApiServer
from load import Load, Pod
from measuring import Output, free_port, send

AFTERPOD = [sys.executable, "-m", "afterpod"]
LOAD = Load(200_000)
LISTED_PODS = 10_000
PROBES = 2000


def run(folder, archive, *flags):
    command = [*AFTERPOD, "run", "--no-cluster", "--archive", folder / archive, *flags]
    return start.Process(command, folder, "afterpod: ready")


def report(what, process):
    rate = round(LOAD.lines / (process.cpu() - process.cpu_to_start), -3)
    print(f"{what}: {rate:,.0f} lines per CPU-second, {process.peak_mib():.0f} MiB", flush=True)


def node_to_central(folder):
    port, output = free_port(), Output(folder / "central")
    address = f"127.0.0.1:{port}"
    with run(folder, "node", "--listen", address):
        send(port, LOAD.chunks(), 4)
    with (
        run(folder, "central", "--listen", address) as central,
        run(folder, "node", "--emit-to", address, "--emit-kinds", "all") as node,
    ):
        output.wait_for(LOAD.lines)
        report("sending", node)
        report("receiving", central)
    output.check(LOAD.lines)


def forward_filter(folder):
    port, next_hop = free_port(), f"unix:{folder}/next"
    ends = "--listen", f"127.0.0.1:{port}", "--emit-to", next_hop
    with ApiServer(folder, LOAD.pods) as api, run(folder, "out", "--listen", next_hop):
        command = [*AFTERPOD, "filter", "--kubeconfig", api.kubeconfig, *ends]
        with start.Process(command, folder, "afterpod: ready") as process:
            output = Output(folder / "out")
            send(port, LOAD.chunks(), 4)
            report("filter, Forward", process)
            output.wait_for(LOAD.lines, b'"afterpod":{')


@contextlib.contextmanager
def piped_filter(folder, pods, *flags):
    with ApiServer(folder, pods) as api:
        command = [*AFTERPOD, "filter", "--kubeconfig", api.kubeconfig, *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        env = {**os.environ, "PYTHONPATH": str(start.REPO / "plugin")}
        with subprocess.Popen(command, env=env, **pipes) as process:
            yield process


def json_line(number):
    tag = "kube.var.log." + Pod(number).log_path.replace("/", ".")
    return json.dumps({"fluent_tag": tag, "stream": "stdout", "log": "x" * 150}).encode() + b"\n"


def round_trip(process, line):
    """Return one record's latency in milliseconds, and whether it was enriched."""
    started = time.perf_counter()
    process.stdin.write(line)
    process.stdin.flush()
    answer = process.stdout.readline()
    return (time.perf_counter() - started) * 1000, b'"afterpod":' in answer


def pipe_filter(folder):
    lines = b"".join(map(json_line, range(LOAD.pods))) * (LOAD.lines // LOAD.pods)
    with piped_filter(folder, LOAD.pods, "--wait-for-watch", "1m") as process:
        round_trip(process, json_line(0))
        started = time.monotonic()
        threading.Thread(target=lambda: (process.stdin.write(lines), process.stdin.close())).start()
        enriched = sum(b'"afterpod":' in line for line in process.stdout)
        rate = round(enriched / (time.monotonic() - started), -3)
        print(f"filter, JSON: {rate:,.0f} lines a second")


def delay(folder):
    last = json_line(LISTED_PODS - 1)
    with piped_filter(folder, LISTED_PODS) as process:
        round_trip(process, last)  # Python starts
        starting, later = [], []
        while len(later) < PROBES:
            taken, is_enriched = round_trip(process, last)
            (later if is_enriched else starting).append(taken)
            time.sleep(0.002)
    for what, taken in ((f"until {LISTED_PODS:,} pods are listed", starting), ("then", later)):
        print(f"delay {what}: median {statistics.median(taken):.1f} ms, most {max(taken):.0f} ms")


if __name__ == "__main__":
    for job in (node_to_central, forward_filter, pipe_filter, delay):
        with tempfile.TemporaryDirectory(prefix="bench") as name:
            job(Path(name))
