"""Where each verb runs, which depends on where the release keeps its logs."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator

import click

from afterpod.doctor import findings
from afterpod.doctor.missing_logs import DEFAULT_SECONDS, check_logs
from afterpod.remote import protocol
from afterpod.remote.arguments import Arguments
from afterpod.remote.exec_client import Caller
from afterpod.remote.local_copy import gathering
from afterpod.remote.release import Pod
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError, UsageError

log = logging.getLogger("afterpod")

READERS = ("why", "logs", "events", "ls", "wait")
REMOTE_VERBS = (*READERS, "doctor", "verify", "purge")
# Nodes are mostly alike, so doctor visits this many. Those that are not ready come first.
NODES_TO_EXAMINE = 3


def route(caller: Caller, given: Arguments) -> int:
    """Gives the exit code."""
    assert given.verb
    words = [given.verb, *given.for_verb]
    if given.verb == "doctor":
        return _doctor(caller, given)
    if given.verb not in READERS:
        return _in_every_archive(caller, given)
    if caller.release.logs_kept_on != "nodes" or given.verb in ("events", "ls"):
        return caller.run(caller.release.archiver, words)
    values = given.values
    picks_pods = any(values[name] is not None for name in ("selector", "role", "index", "attempt"))
    if values["target"] is None and not picks_pods:
        return _logs_node_by_node(caller, given)
    return _on_a_copy(caller, words, follow=given.verb == "wait" or bool(values.get("follow")))


def _on_a_copy(caller: Caller, words: list[str], follow: bool) -> int:
    with gathering(caller, follow) as copy:
        copy.from_archiver(protocol.SendHistory(words, follow))
        if not copy.has_history and words[0] != "wait":
            # Only the archiver can suggest near names.
            return caller.run(caller.release.archiver, words)
        variables = {**os.environ, **caller.variables, "AFTERPOD_ARCHIVE": str(copy.archive)}
        with subprocess.Popen([sys.executable, "-m", "afterpod", *words], env=variables) as reader:

            def wait_for_reader() -> None:
                reader.wait()
                copy.breaks.put(None)

            threading.Thread(target=wait_for_reader, daemon=True).start()
            try:
                if error := copy.breaks.get():
                    raise AfterpodError(f"{error}; run this again to go on")
            finally:
                reader.terminate()
        return reader.returncode


def _node_readers(caller: Caller, node: str | None) -> list[Pod]:
    readers = caller.release.node_readers(node)
    if node and not readers:
        raise AfterpodError(f"there is no node reader on a node named {node}")
    return [readers[name] for name in sorted(readers)]


def _run_or_say(caller: Caller, pod: Pod, words: list[str]) -> int | None:
    if pod.is_running:
        return caller.run(pod, words)
    log.warning("%s", pod.trouble)
    return None


def _logs_node_by_node(caller: Caller, given: Arguments) -> int:
    """A search of everything is done where the lines are, since they would not fit here."""
    readers = _node_readers(caller, given.values["node"])
    if given.values["follow"] and len(readers) > 1:
        raise UsageError("each node has its own logs: to follow them, give a TARGET, -l or --node")
    words = ["logs", f"--archive={readers[0].archive}", *given.for_verb] if readers else []
    codes = [_run_or_say(caller, pod, words) for pod in readers]
    failures = [code or 1 for code in codes if code not in (0, 1)]
    # With --grep, 1 only means that this node had no match.
    return max(failures) if failures else 0 if 0 in codes else 1


def _heading(pod: Pod, is_archiver: bool) -> None:
    click.echo(f"== {'the archiver' if is_archiver else f'node {pod.node}'} ({pod.name})")


def _in_every_archive(caller: Caller, given: Arguments) -> int:
    """Also in the central shape, where each node has a copy of its recent lines."""
    assert given.verb
    release = caller.release
    readers = _node_readers(caller, None)
    if release.logs_kept_on == "shared-volume":
        readers = sorted(readers, key=lambda pod: not pod.is_running)[:1]
    if readers and given.verb == "purge" and given.values["selector"]:
        raise UsageError("the nodes' files have no labels: name a TARGET or a namespace instead")
    codes = []
    for pod in (release.archiver, *readers):
        _heading(pod, pod is release.archiver)
        code = _run_or_say(caller, pod, [given.verb, f"--archive={pod.archive}", *given.for_verb])
        if code not in (0, 1, None):  # a mistake in the command, or an interrupt
            return code or 1
        codes.append(code)
    if readers and release.logs_kept_on != "shared-volume":
        log.warning("any node that is not named above has no reader pod, and was not visited")
    return int(any(code != 0 for code in codes))


def _doctor(caller: Caller, given: Arguments) -> int:
    release, node = caller.release, given.values["node"]
    readers = _node_readers(caller, node)
    visited = sorted(readers, key=lambda pod: pod.is_ready)[:NODES_TO_EXAMINE]
    has_passed = True
    for pod in visited if node else (release.archiver, *visited):
        flags = ["--skip=logs"]
        if pod is release.archiver and release.logs_kept_on != "nodes":
            is_shared = release.logs_kept_on == "shared-volume"
            flags = [f"--logs-in={reader.archive}" for reader in readers[:1] if is_shared]
        _heading(pod, pod is release.archiver)
        if pod.is_running:
            has_passed &= caller.run(pod, ["doctor", *pod.run_flags, *flags, *given.for_verb]) == 0
        else:
            mend = "its Events there give the cause, and docs/troubleshooting.md the usual ones"
            has_passed &= findings.show("pod", [findings.failure(pod.trouble, mend)])
    if readers and not node:
        click.echo("== all nodes")
        has_passed &= findings.show("readers", _readiness(readers))
        if release.logs_kept_on == "nodes" and "logs" not in given.values["skip"]:
            seconds = given.values["last"] or DEFAULT_SECONDS
            has_passed &= findings.show("logs", _missing_on_nodes(caller, readers, seconds))
    return int(not has_passed)


def _readiness(readers: list[Pod]) -> Iterator[findings.Finding]:
    if nodes := [pod.node for pod in readers if not pod.is_ready]:
        yield findings.failure(
            f"{len(nodes)} of {len(readers)} node readers are not ready, as on {nodes[-1]}",
            f"see what `kubectl afterpod doctor --node {nodes[-1]}` says",
        )
    else:
        yield findings.ok(f"{len(readers)} of {len(readers)} are ready; --node examines any one")


def _missing_on_nodes(
    caller: Caller, readers: list[Pod], seconds: float
) -> Iterator[findings.Finding]:
    since = times.shifted(times.now(), -seconds)
    with gathering(caller) as copy:
        copy.from_archiver(protocol.SendEvents(caller.release.archiver.archive, since))
        copy.from_nodes((pod, protocol.SendEvents(pod.archive, since)) for pod in readers)
        yield from check_logs([copy.archive], seconds)
