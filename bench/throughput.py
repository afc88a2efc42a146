"""The jobs in which programs are compared by the CPU time that they take for the same lines."""

import contextlib
import shutil
from dataclasses import replace
from functools import partial

import contestants as start
from apiserver import ApiServer
from load import Load
from measuring import free_port, measure, send

CONNECTIONS = 4
HEADER = (
    "| Program | Lines per CPU-second | Slowest to fastest run | Ratio of CPU time | with start-up "
    "| Wall s | Peak MiB | Written MB |\n"
    "|---|--:|--:|--:|--:|--:|--:|--:|"
)


def table(bench, entrants):
    """Print each program's median run, compared with the first program's."""
    has_peer = shutil.which("fluent-bit")
    costs = {name: [] for name in entrants if has_peer or "Fluent Bit" not in name}
    for _ in range(bench.runs):  # in rounds, so that a slow period affects all programs equally
        for name, its in costs.items():
            with bench.folder() as folder:
                its.append(entrants[name](folder))
    print(HEADER)
    ours = None
    for name in entrants:
        if name not in costs:
            print(f"| {name} | not on PATH | | | | | | |")
            continue
        runs = sorted(costs[name], key=lambda each: each.cpu)
        cost = runs[len(runs) // 2]
        ours = ours or cost
        usual, slowest, fastest = (_thousands(c.lines / c.cpu) for c in (cost, runs[-1], runs[0]))
        ratio = (cost.cpu / cost.lines) / (ours.cpu / ours.lines)
        whole = ratio * (1 + cost.cpu_to_start / cost.cpu) / (1 + ours.cpu_to_start / ours.cpu)
        print(
            f"| {name} | {usual} | {slowest} to {fastest} | {ratio:.2f} | {whole:.2f} "
            f"| {cost.wall:.1f} | {cost.peak_mib:.0f} | {cost.written / 1e6:,.0f} |",
            flush=True,
        )


def _thousands(rate):
    return f"{round(rate, -3 if rate > 50_000 else -2):,.0f}"


def over_forward(load, receiver, chunks=None, connections=CONNECTIONS):
    def enter(folder):
        port, to_send = free_port(), chunks or list(load.chunks())
        with (
            ApiServer(folder, load.pods, load.namespaces) as api,
            receiver(folder, api, port) as process,
        ):
            return measure([process], folder, load.lines, lambda: send(port, to_send, connections))

    return enter


def from_files(load, *readers):
    """The files are moved in whole once every reader is ready."""

    def enter(folder):
        load.write_files(folder / "staged")
        for name in ("pods", "containers"):
            (folder / "log" / name).mkdir(parents=True)

        def move_in():
            for name in ("pods", "containers"):
                for path in (folder / "staged" / name).iterdir():
                    path.rename(folder / "log" / name / path.name)

        port = free_port()
        with ApiServer(folder, load.pods) as api, contextlib.ExitStack() as stack:
            processes = [stack.enter_context(reader(folder, api, port)) for reader in readers]
            return measure(processes, folder, load.lines, move_in)

    return enter


def afterpod_listening(folder, api, port, flags=(), source=start.SOURCE):
    return start.afterpod(folder, api, "--listen", f"127.0.0.1:{port}", *flags, source=source)


def afterpod_reading(folder, api, _, source=start.SOURCE):
    return start.afterpod(folder, api, "--node-logs", folder / "log/pods", source=source)


def _fluent_bit(*sections):
    def begin(folder, api, port):
        config = "".join([start.FLUENT_BIT_SERVICE, *sections, start.FLUENT_BIT_FILES])
        var_log = folder / "log"
        dotted = str(var_log).replace("/", ".")
        # A line that the filters could not enrich then never arrives, and the run fails.
        match = "team-*" if start.FLUENT_BIT_BY_NAMESPACE in sections else "*"
        (token := folder / "token").write_text("any")
        return start.fluent_bit(
            folder,
            config,
            match=match,
            port=port,
            api=api.url,
            token=token,
            var_log=var_log,
            dotted=dotted,
        )

    return begin


def _forward_table(bench, load, peers):
    chunks = list(load.chunks())
    receivers = {"afterpod": afterpod_listening, **peers}
    if bench.baseline:
        receivers["afterpod, baseline"] = partial(afterpod_listening, source=bench.baseline)
    table(
        bench, {name: over_forward(load, receiver, chunks) for name, receiver in receivers.items()}
    )


def forward_with_map(bench):
    """Forward, with a `kubernetes` map of 10 labels in each record"""
    peer = _fluent_bit(start.FLUENT_BIT_FORWARD, start.FLUENT_BIT_BY_NAMESPACE)
    load = Load(bench.lines, with_map=True)
    _forward_table(bench, load, {"Fluent Bit, a file per namespace": peer})


def forward(bench):
    """Forward, as the supplied Fluent configuration sends it, with no map"""
    peer = _fluent_bit(start.FLUENT_BIT_FORWARD)
    _forward_table(bench, Load(bench.lines), {"Fluent Bit, a file per tag": peer})


def node_files(bench):
    """A node's files"""
    load = Load(bench.lines)
    enriched = start.FLUENT_BIT_TAIL, start.FLUENT_BIT_KUBERNETES, start.FLUENT_BIT_BY_NAMESPACE
    readers = {
        "afterpod `--node-logs`": [afterpod_reading],
        "Fluent Bit: tail, kubernetes filter, a file per namespace": [_fluent_bit(*enriched)],
    }
    if bench.baseline:
        readers["afterpod, baseline"] = [partial(afterpod_reading, source=bench.baseline)]
    table(bench, {name: from_files(load, *each) for name, each in readers.items()})


def variants(bench):
    """Forward with other ordinary records, against clean lines"""
    clean = Load(bench.lines)
    loads = {
        "Clean": clean,
        "Three keys from `Merge_Log`": replace(clean, is_merged=True),
        "1% with bad UTF-8": replace(clean, dirty=True),
    }
    table(
        bench,
        {
            name: over_forward(load, afterpod_listening, list(load.chunks()))
            for name, load in loads.items()
        },
    )


def small_chunks(bench):
    """500 connections that send 10-line chunks, and wait for each ack"""
    receivers = {"afterpod": afterpod_listening}
    if bench.baseline:
        receivers["afterpod, baseline"] = partial(afterpod_listening, source=bench.baseline)
    for namespaces in (5, 100):
        load = Load(bench.lines, pods=500, namespaces=namespaces, chunk_lines=10)
        chunks = list(load.chunks())
        print(f"{namespaces} namespaces:\n")
        table(
            bench, {name: over_forward(load, each, chunks, 500) for name, each in receivers.items()}
        )
        print()
