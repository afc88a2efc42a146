"""Runs the verbs that work on files or on a machine in each of a release's pods."""

import logging
from collections.abc import Iterator, Mapping
from operator import methodcaller
from typing import Any

import click

from afterpod.doctor import findings, own_pods
from afterpod.doctor.missing_logs import DEFAULT_SECONDS, check_logs
from afterpod.remote.api_format import BASE_PATH
from afterpod.remote.exec_client import ExecClient
from afterpod.remote.local_copy import LocalCopy
from afterpod.remote.release import ReleasePod
from afterpod.runtime import times
from afterpod.runtime.errors import UsageError

log = logging.getLogger("afterpod")

# Nodes are mostly alike, so doctor visits this many. Those that are not ready come first.
NODES_TO_EXAMINE = 3


def _heading(pod: ReleasePod, is_archiver: bool, err: bool = False) -> None:
    click.echo(f"== {'the archiver' if is_archiver else f'node {pod.node}'} ({pod.name})", err=err)


def in_every_archive(
    client: ExecClient, verb: str, args: list[str], values: Mapping[str, Any]
) -> int:
    """Run `usage`, `verify` or `purge` on the archiver and the nodes, which keep lines too.

    `values` are the parsed `args`, by parameter name. It returns the exit code.
    """
    release = client.release
    readers = release.readers_on(None)
    if release.logs_kept_on == "shared-volume":
        readers = sorted(readers, key=lambda pod: not pod.is_running)[:1]
    if readers and verb == "purge" and values["selector"]:
        raise UsageError("the nodes' files have no labels: name a TARGET or a namespace instead")
    codes = []
    for pod in (release.archiver, *readers):
        _heading(pod, pod is release.archiver, err=values.get("output") == "json")
        if not pod.is_running:
            log.warning("%s", pod.not_running_message)
        code = client.run(pod, [verb, f"--archive={pod.archive}", *args]) if pod.is_running else 1
        if code > 1:  # a mistake in the command, or an interrupt
            return code
        codes.append(code)
    if readers and release.logs_kept_on != "shared-volume":
        log.warning("any node that is not named above has no reader pod, and was not visited")
    return max(codes)


def doctor(client: ExecClient, args: list[str], values: Mapping[str, Any]) -> int:
    release, node = client.release, values["node"]
    readers = release.readers_on(node)
    visited = sorted(readers, key=lambda pod: pod.is_ready)[:NODES_TO_EXAMINE]
    objects = own_pods.OwnObjects.read(release.get, release.archiver.instance)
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
        has_passed &= client.run(pod, ["doctor", *pod.run_flags, *flags, *args]) == 0
    if readers and not node:
        click.echo("== all nodes")
        has_passed &= findings.show("readers", _readiness(readers))
        if release.logs_kept_on == "nodes" and "logs" not in values["skip"]:
            seconds = values["last"] or DEFAULT_SECONDS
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
    with LocalCopy(client) as copy:
        export = methodcaller("export_events", since)
        copy.from_archiver(export)
        copy.from_nodes((pod, export) for pod in readers)
        yield from check_logs([copy.archive], seconds)
