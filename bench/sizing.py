"""What the chart's pods need: real node readers that feed a real archiver. Needs Linux."""

import contextlib
import gzip
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import contestants as start
from apiserver import ApiServer
from load import Load
from measuring import Output, free_port

NODES, PODS_A_NODE, LINES_A_SECOND = 10, 30, 100
# The archiver watches as many pods as a hundred such nodes have.
PODS = 100 * PODS_A_NODE
SECONDS = 30
GZIP_LEVEL = 4  # as the archive has it


def report(title, archiver, readers, meanwhile):
    before = [process.cpu() for process in (archiver, *readers)]
    began = time.monotonic()
    meanwhile()
    own, *theirs = (
        (process.cpu() - cpu) / (time.monotonic() - began) * 1000
        for process, cpu in zip((archiver, *readers), before, strict=True)
    )
    print(
        f"| {title} | {own:.0f}m | {archiver.peak_mib():.0f} MiB | {sum(theirs) / NODES:.0f}m "
        f"| {max(reader.peak_mib() for reader in readers):.0f} MiB |",
        flush=True,
    )


def print_steadily(logs, texts):
    """Print one line at a time, which costs far more than the same lines in bulk."""
    began = time.monotonic()
    for number, text in enumerate(texts):
        time.sleep(max(began + number / LINES_A_SECOND - time.monotonic(), 0))
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        for files in logs:
            files[number % PODS_A_NODE].write(f"{stamp} stdout F {text}".encode())


def main(root, stack):
    Load(LINES_A_SECOND * SECONDS, pods=1).write_files(root / "sample")
    sample = next((root / "sample/pods").rglob("*.log")).read_text()
    texts = [line.split(" ", 3)[3] for line in sample.splitlines(keepends=True)]
    address, readers, logs = f"127.0.0.1:{free_port()}", [], []
    api = stack.enter_context(ApiServer(root, PODS))
    archiver = stack.enter_context(start.afterpod(root, api, "--listen", address))
    node_api = stack.enter_context(ApiServer(root / "sample", PODS_A_NODE))
    load = Load(0, pods=PODS_A_NODE)
    for number in range(NODES):
        load.write_files((folder := root / f"node-{number}") / "log")
        paths = [folder / "log" / pod.log_path for pod in load.each_pod()]
        logs.append([stack.enter_context(path.open("ab", buffering=0)) for path in paths])
        flags = ["--node", "node-1", "--node-logs", folder / "log/pods"]
        flags += ["--emit-to", address, "--emit-kinds", "all"]
        readers.append(stack.enter_context(start.afterpod(folder, node_api, *flags)))
    output = Output(root / "out", "*.logs.jsonl")
    time.sleep(5)
    print("| Load | Archiver CPU | Archiver peak | Node reader CPU | Node reader peak |")
    print("|---|--:|--:|--:|--:|")
    report("idle", archiver, readers, lambda: time.sleep(SECONDS))
    busy = f"{LINES_A_SECOND} lines a second on each of {NODES} nodes"
    report(busy, archiver, readers, lambda: print_steadily(logs, texts))
    output.wait_for(NODES * len(texts))
    # One node's worth, since the others repeat its text and would overstate the compression.
    own = b"".join(path.read_bytes() for path in (folder / "out").glob("*/*.logs.jsonl"))
    forms = "".join(texts), own, gzip.compress(own, GZIP_LEVEL)
    sizes = [len(data) / len(texts) for data in forms]
    print("\nBytes a line: {:.0f} as printed, {:.0f} archived, {:.0f} gzipped.".format(*sizes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="bench") as name, contextlib.ExitStack() as started:
        main(Path(name), started)
