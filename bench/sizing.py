"""What the chart's pods need: one archiver, and nodes that each trickle 100 lines a second.

One node is a real node reader. The others are afterpod's Forward client in this process: each has
its own TLS connection, and sends the blocks that a node reader would. Needs Linux.
"""

import argparse
import asyncio
import contextlib
import random
import resource
import tempfile
import time
from pathlib import Path

import contestants as start
from afterpod.forward.blocks import RelayedBlock, message_of_block
from afterpod.loglines import Columns, Origin, encode_columns
from afterpod.runtime import times
from afterpod.runtime.settings import Address
from afterpod.sources.node.scheduler import TRICKLE_SECONDS
from afterpod.transport.forward_client import ForwardClient
from afterpod.transport.security import SecuritySettings
from apiserver import ApiServer
from default_install import (
    LINES_A_SECOND,
    PODS,
    key_flags,
    open_logs,
    print_one_by_one,
    relaying_node,
)
from load import Load, Pod
from measuring import Output, free_port

NAMESPACES = 5
LINES_A_TICK = round(LINES_A_SECOND * TRICKLE_SECONDS)
TEXT = (
    'INFO trainer line=%09d loss=0.482913 lr=3e-4 msg="batch done" '
    "shard=/data/shards/5bc8fbbcbde5c099.tar tokens_per_second=48213 status=ok"
)


def ticks_of(node, ticks):
    """Yield the messages of each tick: a block for each namespace, with a few lines of each pod."""
    pods = [Pod(number, NAMESPACES) for number in range(node * PODS, (node + 1) * PODS)]
    number, offsets, each = node * ticks * LINES_A_TICK, {}, LINES_A_TICK // PODS
    for _ in range(ticks):
        blocks = dict.fromkeys([pod.namespace for pod in pods], b"")
        for pod in pods:
            origin = Origin(
                pod.namespace, pod.name, pod.uid, "node-1", "job/train", container="main", restart=0
            )
            stamps = [times.now().encode() for _ in range(each)]
            texts = [TEXT % (number + at) for at in range(each)]
            columns = Columns(stamps, ["stdout"] * each, texts)
            blocks[pod.namespace] += encode_columns(origin, columns).data
            number += each
        messages = []
        for file, (namespace, data) in enumerate(blocks.items()):
            source, offset = f"{node:016x}:{file:016x}", offsets.get(namespace, 0)
            messages.append(message_of_block(RelayedBlock(namespace, source, offset, data)))
            offsets[namespace] = offset + len(data)
        yield messages


async def send_steadily(client, ticks):
    """Return how long the slowest tick waited, from when it was due until its acks."""
    began, slowest = time.monotonic() + random.uniform(0, TRICKLE_SECONDS), 0
    for number, messages in enumerate(ticks):
        due = began + number * TRICKLE_SECONDS
        await asyncio.sleep(due - time.monotonic())
        await client.send(messages)
        slowest = max(slowest, time.monotonic() - due)
    return slowest


@contextlib.contextmanager
def row(title, seconds, archiver, reader):
    before = archiver.cpu(), reader.cpu()
    yield
    cells = [
        f"{(process.cpu() - cpu) / seconds * 1000:.0f}m | {process.peak_mib():.0f} MiB"
        for process, cpu in zip((archiver, reader), before, strict=True)
    ]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


async def measure(root, stack, nodes, ticks):
    load = Load(ticks * LINES_A_TICK, PODS, chunk_lines=1)
    files = open_logs(load, root / "log", stack)
    port, key = free_port(), key_flags(root)
    api = stack.enter_context(ApiServer(root, nodes * PODS))
    archiver = stack.enter_context(start.afterpod(root, api, "--listen", f"127.0.0.1:{port}", *key))
    node_api = stack.enter_context(ApiServer(root / "log", PODS))
    reader = stack.enter_context(relaying_node(root, node_api, port))
    others = [list(ticks_of(node, ticks)) for node in range(1, nodes)]
    security = SecuritySettings(shared_key_file=key[1])
    clients = [ForwardClient(Address("127.0.0.1", port), security, from_key=True) for _ in others]
    for client in clients:
        await client.send([])  # connects
        stack.callback(client.close)
    output, seconds = Output(root / "out", "*.logs.jsonl"), ticks * TRICKLE_SECONDS
    print("| Load | Archiver CPU | Archiver peak | Node reader CPU | Node reader peak |")
    print("|---|--:|--:|--:|--:|")
    with row(f"{nodes} idle nodes", seconds, archiver, reader):
        await asyncio.sleep(seconds)
    with row(f"{nodes} nodes, {LINES_A_SECOND} lines a second each", seconds, archiver, reader):
        printing = asyncio.to_thread(print_one_by_one, load, files)
        _, *waits = await asyncio.gather(printing, *map(send_steadily, clients, others))
        output.wait_for(nodes * load.lines)
    size = output.check(nodes * load.lines) / (nodes * load.lines)
    print(f"\nThe slowest ack was {max(waits):.1f} s late. A line took {size:.0f} bytes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=18)
    chosen = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    ticks = round(chosen.seconds / TRICKLE_SECONDS)
    with (
        tempfile.TemporaryDirectory(prefix="bench") as name,
        asyncio.Runner() as runner,
        contextlib.ExitStack() as stack,
    ):
        runner.run(measure(Path(name), stack, chosen.nodes, ticks))


if __name__ == "__main__":
    main()
