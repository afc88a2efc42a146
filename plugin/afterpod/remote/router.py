"""Decides where each verb runs, which depends on where the release keeps its logs."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from operator import methodcaller
from typing import Any, NamedTuple

import click

from afterpod.doctor import findings, own_pods
from afterpod.doctor.missing_logs import DEFAULT_SECONDS, check_logs
from afterpod.query.model import Scope
from afterpod.query.service import QueryService
from afterpod.remote.api_client import RemoteService
from afterpod.remote.api_format import BASE_PATH
from afterpod.remote.exec_client import ExecClient, ExecConnection
from afterpod.remote.local_copy import local_copy
from afterpod.remote.release import ReleasePod
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError, UsageError

log = logging.getLogger("afterpod")

QUERY_VERBS = ("why", "logs", "events", "ls", "report", "wait", "spec")
REMOTE_VERBS = (*QUERY_VERBS, "doctor", "usage", "verify", "purge")
# Nodes are mostly alike, so doctor visits this many. Those that are not ready come first.
NODES_TO_EXAMINE = 3


class Invocation(NamedTuple):
    """A verb as the user typed it, without the flags for kubectl."""

    verb: str
    args: list[str]
    values: Mapping[str, Any]  # `args` as parsed, by parameter name
    run_on: Callable[[QueryService], int]  # runs it here, and gives its exit code


def route(client: ExecClient, given: Invocation) -> int:
    """Run the verb where its data is, and return the exit code."""
    if given.verb == "doctor":
        return _doctor(client, given)
    if given.verb not in QUERY_VERBS:
        return _in_every_archive(client, given)
    values = given.values
    if client.release.logs_kept_on != "nodes" or not _needs_logs(given):
        return _on_a_pod(client, given, client.release.archiver)
    is_overview = values["target"] is None or values["target"].kind == "node"
    if given.verb in ("ls", "report") or (given.verb == "why" and is_overview):
        return _on_a_copy(client, given, only_failed=True, only_ends=True)
    if values.get("failed"):
        return _on_a_copy(client, given, follow=values["follow"], only_failed=True)
    picks_pods = any(values[name] is not None for name in ("selector", "role", "index", "attempt"))
    if values["target"] is None and not picks_pods:
        return _logs_node_by_node(client, given)
    return _on_a_copy(client, given, follow=given.verb == "wait" or bool(values.get("follow")))


def _needs_logs(given: Invocation) -> bool:
    """`ls` reads logs only where it shows errors."""
    if given.verb == "ls":
        return any(map(given.values.get, ("failed", "blame"))) or given.values["output"] != "text"
    return given.verb not in ("events", "spec")


def _on_a_pod(
    client: ExecClient, given: Invocation, pod: ReleasePod, archive: str | None = None
) -> int:
    connection = ExecConnection(client, pod, archive)
    return given.run_on(RemoteService(connection, warn=lambda text: log.warning("%s", text)))


def _on_a_copy(
    client: ExecClient,
    given: Invocation,
    *,
    follow: bool = False,
    only_failed: bool = False,
    only_ends: bool = False,
) -> int:
    values, words = given.values, [given.verb, *given.args]
    scope = Scope(**{f.name: values[f.name] for f in fields(Scope) if values[f.name] is not None})
    with local_copy(client, follow, only_ends) as copy:
        copy.from_archiver(lambda s: s.export_history(values["target"], scope, follow, only_failed))
        if not copy.has_history and given.verb != "wait":
            # Only the archiver can suggest near names.
            return _on_a_pod(client, given, client.release.archiver)
        ours = {"AFTERPOD_ARCHIVE": str(copy.archive), "AFTERPOD_INVOKED_AS": client.invoked_as}
        variables = os.environ | ours
        with subprocess.Popen([sys.executable, "-m", "afterpod", *words], env=variables) as reader:

            def wait_for_reader() -> None:
                reader.wait()
                copy.stream_errors.put(None)

            threading.Thread(target=wait_for_reader, daemon=True).start()
            try:
                if error := copy.stream_errors.get():
                    raise error
            finally:
                reader.terminate()
        return reader.returncode


def _node_readers(client: ExecClient, node: str | None) -> list[ReleasePod]:
    readers = client.release.node_readers(node)
    if node and not readers:
        raise AfterpodError(f"there is no node reader on a node named {node}")
    return [readers[name] for name in sorted(readers)]


def _is_running(pod: ReleasePod) -> bool:
    if not pod.is_running:
        log.warning("%s", pod.not_running_message)
    return pod.is_running


def _logs_node_by_node(client: ExecClient, given: Invocation) -> int:
    """Run `logs` on each node in turn, since a copy of all lines would be too large."""
    readers = _node_readers(client, given.values["node"])
    if given.values["follow"] and len(readers) > 1:
        raise UsageError("each node has its own logs: to follow them, give a TARGET, -l or --node")
    codes = [_on_a_pod(client, given, p, p.archive) if _is_running(p) else None for p in readers]
    failures = [code or 1 for code in codes if code not in (0, 1)]
    # With --grep, 1 only means that this node had no match.
    return max(failures) if failures else 0 if 0 in codes else 1


def _heading(pod: ReleasePod, is_archiver: bool, err: bool = False) -> None:
    click.echo(f"== {'the archiver' if is_archiver else f'node {pod.node}'} ({pod.name})", err=err)


def _in_every_archive(client: ExecClient, given: Invocation) -> int:
    """Run `usage`, `verify` or `purge` on the archiver and the nodes, which keep lines too."""
    release = client.release
    readers = _node_readers(client, None)
    if release.logs_kept_on == "shared-volume":
        readers = sorted(readers, key=lambda pod: not pod.is_running)[:1]
    if readers and given.verb == "purge" and given.values["selector"]:
        raise UsageError("the nodes' files have no labels: name a TARGET or a namespace instead")
    codes = []
    for pod in (release.archiver, *readers):
        _heading(pod, pod is release.archiver, err=given.values.get("output") == "json")
        words = [given.verb, f"--archive={pod.archive}", *given.args]
        code = client.run(pod, words) if _is_running(pod) else None
        if code not in (0, 1, None):  # a mistake in the command, or an interrupt
            return code or 1
        codes.append(code)
    if readers and release.logs_kept_on != "shared-volume":
        log.warning("any node that is not named above has no reader pod, and was not visited")
    return int(any(code != 0 for code in codes))


def _doctor(client: ExecClient, given: Invocation) -> int:
    release, node = client.release, given.values["node"]
    readers = _node_readers(client, node)
    visited = sorted(readers, key=lambda pod: pod.is_ready)[:NODES_TO_EXAMINE]
    instance = release.archiver.release.partition("/")[2]
    objects = own_pods.OwnObjects.read(release.get, instance)
    click.echo("== the installation")
    has_passed = findings.show("pods", objects.check_pods(node))
    if not node:
        is_served = release.get("--raw", BASE_PATH) is not None
        has_passed &= findings.show("team access", objects.check_team_access(is_served))
    for pod in visited if node else (release.archiver, *visited):
        if not pod.is_running:
            has_passed = False
            continue
        flags = ["--skip=logs"]
        if pod is release.archiver and release.logs_kept_on != "nodes":
            is_shared = release.logs_kept_on == "shared-volume"
            flags = [f"--logs-in={reader.archive}" for reader in readers[:1] if is_shared]
        _heading(pod, pod is release.archiver)
        has_passed &= client.run(pod, ["doctor", *pod.run_flags, *flags, *given.args]) == 0
    if readers and not node:
        click.echo("== all nodes")
        has_passed &= findings.show("readers", _readiness(readers))
        if release.logs_kept_on == "nodes" and "logs" not in given.values["skip"]:
            seconds = given.values["last"] or DEFAULT_SECONDS
            has_passed &= findings.show("logs", _missing_on_nodes(client, readers, seconds))
    return int(not has_passed)


def _readiness(readers: list[ReleasePod]) -> Iterator[findings.Finding]:
    if nodes := [pod.node for pod in readers if not pod.is_ready]:
        yield findings.failure(
            f"{len(nodes)} of {len(readers)} node readers are not ready, as on {nodes[-1]}",
            f"see what `kubectl afterpod doctor --node {nodes[-1]}` says",
        )
    else:
        yield findings.ok(f"{len(readers)} of {len(readers)} are ready; --node examines any one")


def _missing_on_nodes(
    client: ExecClient, readers: list[ReleasePod], seconds: float
) -> Iterator[findings.Finding]:
    since = times.shifted(times.now(), -seconds)
    with local_copy(client) as copy:
        export = methodcaller("export_events", since)
        copy.from_archiver(export)
        copy.from_nodes((pod, export) for pod in readers)
        yield from check_logs([copy.archive], seconds)
