"""What afterpod costs apart from throughput: a large cluster, an idle node, and latency."""

import itertools
import socket
import statistics
import threading
import time

import contestants as start
from apiserver import ApiServer
from load import Load
from measuring import Output, free_port, send
from throughput import afterpod_listening

PODS, EVENTS = 50_000, 100_000
# About what etcd can write.
EVENTS_A_SECOND = 2000
IDLE_SECONDS = 120
LATENCY_SECONDS = 20


def large_cluster(bench):
    """50,000 live pods, and a burst of 100,000 Events at 2,000 a second"""
    print("| Logs meanwhile | Seconds to list | Watch dropped | Peak MiB |\n|---|--:|---|--:|")
    for with_logs in (False, True):
        port, has_ended = free_port(), threading.Event()
        chunks = list(Load(100_000).chunks("0000"))
        with bench.folder() as folder, ApiServer(folder, PODS) as api:
            started = time.monotonic()
            with start.afterpod(
                folder, api, "--listen", f"127.0.0.1:{port}", "--max-size", "4Gi"
            ) as process:
                listed, output = time.monotonic(), Output(folder / "out", "*.events.jsonl")
                sent = []
                flood = threading.Thread(
                    target=send, args=(port, _endless(chunks, has_ended, sent), 4 * with_logs)
                )
                flood.start()
                time.sleep(1)
                api.send_events(EVENTS, EVENTS_A_SECOND)
                is_dropped = api.dropped_a_watcher.wait(EVENTS / EVENTS_A_SECOND)
                if not is_dropped:
                    output.wait_for(EVENTS, b'"kind":"event"')
                has_ended.set()
                flood.join()
                rate = round(len(sent) * Load.chunk_lines / (time.monotonic() - listed), -3)
                logs = (
                    f"as fast as it takes them: {rate:,.0f} lines a second" if with_logs else "none"
                )
                dropped = "yes" if is_dropped else "never"
                print(
                    f"| {logs} | {listed - started:.1f} | {dropped} | {process.peak_mib():.0f} |",
                    flush=True,
                )


def _endless(chunks, has_ended, sent):
    """Repeat the same chunks, each time with new ids."""
    for turn in itertools.count():
        for chunk in chunks:
            if has_ended.is_set():
                return
            sent.append(turn)
            head, key, rest = chunk.rpartition(b"\xa5chunk\xb8")
            yield b"%b%b%04d%b" % (head, key, turn, rest[4:])


def idle(bench):
    """Idle, with 110 pods watched and their files held"""
    load = Load(110, pods=110, chunk_lines=1)
    with bench.folder() as folder, ApiServer(folder, load.pods) as api:
        load.write_files(folder / "log")
        output = Output(folder / "out")
        flags = "--node-logs", folder / "log/pods", "--listen", f"127.0.0.1:{free_port()}"
        with start.afterpod(folder, api, *flags) as process:
            output.wait_for(load.lines)
            time.sleep(2)
            before = process.cpu()
            time.sleep(IDLE_SECONDS)
            share = (process.cpu() - before) / IDLE_SECONDS
            print(f"{share:.2%} of a core over {IDLE_SECONDS} s, and {process.peak_mib():.0f} MiB.")


def latency(bench):
    """Latency from a line's arrival until it is in the file, at 10,000 lines a second"""
    load, port, sent_at, delays = (
        Load(10_000 * LATENCY_SECONDS, chunk_lines=100),
        free_port(),
        [],
        [],
    )
    chunks = list(load.chunks())

    def pace(connection):
        started = time.monotonic()
        for number, chunk in enumerate(chunks):
            time.sleep(max(started + number / 100 - time.monotonic(), 0))
            sent_at.append(time.monotonic())
            connection.sendall(chunk)

    with (
        bench.folder() as folder,
        ApiServer(folder, load.pods) as api,
        afterpod_listening(folder, api, port),
        socket.create_connection(("127.0.0.1", port)) as connection,
    ):
        output = Output(folder / "out", "*.logs.jsonl")
        threading.Thread(target=pace, args=(connection,), daemon=True).start()
        deadline = time.monotonic() + 2 * LATENCY_SECONDS
        while len(delays) < load.lines and time.monotonic() < deadline:
            for block in output.new_blocks():
                now = time.monotonic()
                delays += [
                    now - sent_at[int(rest[:9]) // 100] for rest in block.split(b"line=")[1:]
                ]
            time.sleep(0.001)
        output.check(load.lines)
    cuts = statistics.quantiles(delays, n=100)
    print(
        f"Median {cuts[49] * 1000:.0f} ms, 99th percentile {cuts[98] * 1000:.0f} ms, "
        f"worst {max(delays) * 1000:.0f} ms."
    )
