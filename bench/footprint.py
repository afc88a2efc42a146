"""Whether the watch keeps up with a large cluster, and the memory that takes."""

import itertools
import threading
import time

import contestants as start
from apiserver import ApiServer
from load import Load
from measuring import Output, free_port, send, table_cpu

PODS, EVENTS = 50_000, 100_000
# About what etcd can write.
EVENTS_A_SECOND = 2000


def large_cluster(bench):
    """50,000 live pods, and a burst of 100,000 Events at 2,000 a second"""
    print("| Logs meanwhile | Seconds to list | Watch dropped | Peak MiB | CPU of the run tables |")
    print("|---|--:|---|--:|--:|")
    for with_logs in (False, True):
        port, metrics, has_ended = free_port(), free_port(), threading.Event()
        flags = "--listen", f"127.0.0.1:{port}", "--metrics", f"127.0.0.1:{metrics}"
        chunks = list(Load(100_000).chunks("0000"))
        with bench.folder() as folder, ApiServer(folder, PODS) as api:
            started = time.monotonic()
            with start.afterpod(folder, api, *flags, "--max-size", "4Gi") as process:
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
                tables = table_cpu(metrics)
                print(
                    f"| {logs} | {listed - started:.1f} | {dropped} | {process.peak_mib():.0f} "
                    f"| {tables / (process.cpu() - tables):.1%} |",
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
