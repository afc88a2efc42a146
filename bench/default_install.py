"""The chart's default, end to end: a node reader that relays to a central archiver.

The CPU time is that of both ends.
"""

import contextlib
import time
from dataclasses import replace
from functools import partial

import contestants as start
from apiserver import ApiServer
from load import Load
from measuring import free_port, measure, paced
from throughput import from_files, table

PODS = 30
BULK_LINES = 300_000
LINES_A_SECOND = 100
TRICKLE_SECONDS = 15

_SERVICE = "[SERVICE]\n Flush 1\n Grace 1\n"
_FLUENT_BIT_NODE = (
    _SERVICE
    + start.FLUENT_BIT_TAIL
    + " DB {database}\n"
    + start.FLUENT_BIT_KUBERNETES
    + " Use_Tag_For_Meta On\n"
    + "[OUTPUT]\n Name forward\n Match *\n Host 127.0.0.1\n Port {port}\n Require_ack_response On\n"
)


def _node_folder(folder):
    (folder / "node").mkdir()
    return folder / "node"


def key_flags(folder):
    (folder / "key").write_text("the same for every node and the archiver")
    return "--shared-key-file", folder / "key"


def relaying_node(folder, api, port, *flags, source=start.SOURCE, tls=True):
    flags = [*flags, "--node", "node-1", "--node-logs", folder / "log/pods", *key_flags(folder)]
    flags += ["--emit-to", f"127.0.0.1:{port}", "--emit-kinds", "all"]
    flags += ["--emit-tls-from-key"] * tls
    return start.afterpod(_node_folder(folder), api, *flags, source=source)


def _afterpods(source, tls):
    def central(folder, api, port):
        flags = "--listen", f"127.0.0.1:{port}", *key_flags(folder)
        return start.afterpod(folder, api, *flags, source=source)

    return central, partial(relaying_node, source=source, tls=tls)


def _fluent_bit_central(folder, _, port):
    config = _SERVICE + start.FLUENT_BIT_FORWARD + start.FLUENT_BIT_FILES
    return start.fluent_bit(folder, config, match="*", port=port)


def _fluent_bit_node(folder, api, port):
    own, var_log = _node_folder(folder), folder / "log"
    (own / "token").write_text("any")
    config = _FLUENT_BIT_NODE
    if any((var_log / "containers").iterdir()):  # no file is to come, so scan at its default rate
        config = config.replace("Refresh_Interval 1\n", "Refresh_Interval 60\n")
    return start.fluent_bit(
        own,
        config,
        port=port,
        api=api.url,
        token=own / "token",
        database=own / "tail.db",
        var_log=var_log,
        dotted=str(var_log).replace("/", "."),
    )


def _pairs(bench):
    pairs = {"afterpod": _afterpods(start.SOURCE, tls=True)}
    pairs["afterpod without TLS"] = _afterpods(start.SOURCE, tls=False)
    pairs["Fluent Bit"] = _fluent_bit_central, _fluent_bit_node
    if bench.baseline:
        pairs["afterpod, baseline"] = _afterpods(bench.baseline, tls=False)
    return pairs


def open_logs(load, var_log, stack):
    """Make each pod's empty log, and keep it open as a runtime does."""
    replace(load, lines=0).write_files(var_log)
    return {
        pod: stack.enter_context((var_log / pod.log_path).open("ab", buffering=0))
        for pod in load.each_pod()
    }


def print_one_by_one(load, files, seconds_each=1 / LINES_A_SECOND):
    for pod, line in paced(load.file_lines(), seconds_each):
        files[pod].write(line)


def _line_by_line(load, *programs):
    def enter(folder):
        port = free_port()
        with ApiServer(folder, load.pods) as api, contextlib.ExitStack() as stack:
            files = open_logs(load, folder / "log", stack)
            processes = [stack.enter_context(program(folder, api, port)) for program in programs]
            time.sleep(2)  # for the pods' own records
            return measure(processes, folder, load.lines, partial(print_one_by_one, load, files))

    return enter


def relay_bulk(bench):
    """Node to central archive: 300,000 lines at once from 30 pods"""
    load = Load(BULK_LINES, PODS)
    table(bench, {name: from_files(load, *pair) for name, pair in _pairs(bench).items()})


def relay_trickle(bench):
    """Node to central archive: 100 lines a second from 30 pods, one at a time"""
    load = Load(LINES_A_SECOND * TRICKLE_SECONDS, PODS, chunk_lines=1)
    table(bench, {name: _line_by_line(load, *pair) for name, pair in _pairs(bench).items()})
