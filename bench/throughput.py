"""The jobs in which programs are compared by the CPU time that they take for the same lines."""

import contextlib
import shutil
from dataclasses import replace

import contestants as start
from apiserver import ApiServer
from load import Load
from measuring import free_port, measure, send, sync_milliseconds

CONNECTIONS = 4
HEADER = (
    "| Program | Lines per CPU-second | afterpod's lead | with start-up "
    "| Wall s | Peak MiB | Written MB |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)


def table(bench, entrants):
    """The first entrant is what the others are compared with. Each row is its median run."""
    print(HEADER)
    ours = None
    for name, enter in entrants.items():
        needs = {"Fluent Bit": "fluent-bit", "fluentd": "fluentd"}
        if missing := [
            program for said, program in needs.items() if said in name and not shutil.which(program)
        ]:
            print(f"| {name} | {missing[0]} is not on PATH | | | | | |")
            continue
        costs = []
        for _ in range(bench.runs):
            with bench.folder() as folder:
                costs.append(enter(folder))
        cost = sorted(costs, key=lambda each: each.cpu)[len(costs) // 2]
        ours = ours or cost
        lead = (cost.cpu / cost.lines) / (ours.cpu / ours.lines)
        whole = ((cost.cpu + cost.cpu_to_start) / cost.lines) / (
            (ours.cpu + ours.cpu_to_start) / ours.lines
        )
        print(
            f"| {name} | {round(cost.lines / cost.cpu, -3):,.0f} | {lead:.2f} | {whole:.2f} "
            f"| {cost.wall:.1f} | {cost.peak_mib:.0f} | {cost.written / 1e6:,.0f} |",
            flush=True,
        )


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


def afterpod_listening(folder, api, port):
    return start.afterpod(folder, api, "--listen", f"127.0.0.1:{port}")


def afterpod_reading(folder, api, _):
    return start.afterpod(folder, api, "--node-logs", folder / "log/pods")


def _fluent_bit(*sections):
    def begin(folder, api, port):
        config = "".join([start.FLUENT_BIT_SERVICE, *sections, start.FLUENT_BIT_FILES])
        var_log = folder / "log"
        dotted = str(var_log).replace("/", ".")
        # So that a line which the filters failed to place never arrives, and the run fails.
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
    receivers = {
        "afterpod": afterpod_listening,
        **peers,
        "Fluent Bit, a file per tag": _fluent_bit(start.FLUENT_BIT_FORWARD),
        "msgpack and json": lambda folder, _, port: start.baseline(folder, port),
    }
    table(
        bench, {name: over_forward(load, receiver, chunks) for name, receiver in receivers.items()}
    )


def forward_with_map(bench):
    """Forward, with a `kubernetes` map of 10 labels in each record"""
    peers = {
        "Fluent Bit, a file per namespace": _fluent_bit(
            start.FLUENT_BIT_FORWARD, start.FLUENT_BIT_BY_NAMESPACE
        ),
        "fluentd, a file per namespace": lambda folder, _, port: start.fluentd(
            folder, port, "$.kubernetes.namespace_name"
        ),
    }
    _forward_table(bench, Load(bench.lines, with_map=True), peers)


def forward(bench):
    """Forward, as our stanza sends it, with no map"""
    peers = {"fluentd, a file per tag": lambda folder, _, port: start.fluentd(folder, port, "tag")}
    _forward_table(bench, Load(bench.lines), peers)


def node_files(bench):
    """A node's files"""
    load = Load(bench.lines)
    enriched = start.FLUENT_BIT_TAIL, start.FLUENT_BIT_KUBERNETES, start.FLUENT_BIT_BY_NAMESPACE

    def our_stanza(folder, _, port):
        return start.fluent_bit_with_our_stanza(folder, folder / "log", port)

    readers = {
        "afterpod `--node-logs`": [afterpod_reading],
        "Fluent Bit: tail, kubernetes filter, a file per namespace": [_fluent_bit(*enriched)],
        "Fluent Bit: tail, a file per tag, no pod identity": [_fluent_bit(start.FLUENT_BIT_TAIL)],
        "Fluent Bit with our stanza, and afterpod behind it: both": [
            afterpod_listening,
            our_stanza,
        ],
    }
    table(bench, {name: from_files(load, *each) for name, each in readers.items()})


def dirty(bench):
    """1% of lines with bad UTF-8, and 1% split in pieces"""
    clean = Load(bench.lines)
    loads = {"clean": clean, "dirty": replace(clean, dirty=True)}
    table(
        bench,
        {
            f"Forward, {name}": over_forward(load, afterpod_listening)
            for name, load in loads.items()
        },
    )
    print()
    table(
        bench,
        {f"Node files, {name}": from_files(load, afterpod_reading) for name, load in loads.items()},
    )


def scale(bench):
    """Ten times the lines, the pods, or the archive"""
    usual, tenfold = Load(bench.lines), Load(10 * bench.lines)

    def onto_a_large_archive(folder):
        over_forward(tenfold, afterpod_listening, tenfold.chunks("earlier"))(folder)
        return over_forward(usual, afterpod_listening)(folder)

    entrants = {
        "The usual load": over_forward(usual, afterpod_listening),
        "Ten times the lines": lambda folder: over_forward(
            tenfold, afterpod_listening, tenfold.chunks()
        )(folder),
        "Ten times the pods": over_forward(replace(usual, pods=500), afterpod_listening),
        "Onto an archive of ten times the lines": onto_a_large_archive,
    }
    table(replace(bench, runs=1), entrants)


def small_chunks(bench):
    """500 connections that send 10-line chunks, and wait for each ack"""
    print("| Namespaces | Lines a second | Peak MiB | One sync of this disk |\n|--:|--:|--:|--:|")
    for namespaces in (5, 100):
        load = Load(bench.lines, pods=500, namespaces=namespaces, chunk_lines=10)
        with bench.folder() as folder:
            cost = over_forward(load, afterpod_listening, connections=500)(folder)
            rate, sync = round(cost.lines / cost.wall, -3), sync_milliseconds(folder)
        print(f"| {namespaces} | {rate:,.0f} | {cost.peak_mib:.0f} | {sync:.2f} ms |", flush=True)
