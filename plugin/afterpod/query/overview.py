"""Answers `why` for a node or a selector, whose pods belong to many workloads."""

from collections import defaultdict
from dataclasses import replace

from afterpod.history.messages import plural
from afterpod.query import listing
from afterpod.query.archives import Archives
from afterpod.query.model import NotFoundError, Overview, Row, Target
from afterpod.query.why.bad_nodes import SuspectNode, suspect_nodes, suspect_note
from afterpod.query.why.groups import Failure, FailureGroup, group_failures


def _failures(rows: list[Row]) -> list[Failure]:
    return [
        Failure(
            row.namespace,
            row.pod or row.workload or "",
            row.uid,
            row.node,
            cause,
            row.message,
            row.exit_code,
            row.diagnosis,
            row.is_cleanup,
        )
        for row in sorted(rows, key=lambda row: row.ended or "9")
        if (cause := row.cause or row.trouble) and row.has_failed
    ]


def groups_of(rows: list[Row]) -> list[FailureGroup]:
    return group_failures(_failures(rows))


def _suspects(rows: list[Row], everywhere: list[Row]) -> list[SuspectNode]:
    """Judge each node by the workloads that failed on it, and by how those fared elsewhere."""

    def work(row: Row) -> tuple[str | None, ...]:
        return row.cluster, row.namespace, row.cron_job or row.workload or row.pod

    by_work = defaultdict(list)
    for row in everywhere:
        by_work[work(row)].append(row)
    failed_on = defaultdict(set)
    for row in rows:
        if row.node and row.has_failed:
            failed_on[row.node].add(work(row))
    found: list[SuspectNode] = []
    for node, works in sorted(failed_on.items()):
        alike = [row for each in works for row in by_work[each]]
        found += [each for each in _among(alike) if each.node == node]
    return found


def _among(rows: list[Row]) -> list[SuspectNode]:
    return suspect_nodes(_failures(rows), (row.node for row in rows if row.cause == "succeeded"))


def _message(rows: list[Row], groups: list[FailureGroup]) -> str:
    failed = sum(group.count for group in groups)
    if not rows:
        return "the archive has no pod that ran on it"
    if not failed:
        return f"none of {plural(len(rows), 'pod')} failed"
    reasons = sum(not group.is_consequence for group in groups)
    text = f"{failed:,} of {plural(len(rows), 'pod')} failed"
    return text + (f", for {plural(reasons, 'reason')}" if reasons and failed > 1 else "")


def _next_step(groups: list[FailureGroup], suspects: list[SuspectNode], node: str | None) -> str:
    if suspects and node:
        return f"Check the node, and keep new pods off it meanwhile: kubectl cordon {node}"
    if suspects:
        return (
            f"`why node/{suspects[0].node}` shows that node's Events, and what else failed on it."
        )
    return f"`why {groups[0].example} -n {groups[0].namespace}` explains the first group in full."


def overview(archives: Archives, node: str | None) -> Overview:
    """Group the failures of the pods that the scope selects. With `node`, add its Events."""
    scope = archives.scope = replace(archives.scope, node=node or archives.scope.node)
    rows = listing.rows(archives, None, only_failed=False)
    events = listing.events(archives, Target(node, "node")) if node else []
    if not (rows or events):
        what = f"node/{node}" if node else "these flags"
        raise NotFoundError(f"nothing matches {what} in {', '.join(map(str, archives.roots))}")
    groups = groups_of(rows)
    # A selector says that its pods do the same work.
    suspects = _among(rows) if scope.selector and not scope.node else []
    if groups and not suspects:
        everywhere = rows
        if scope.node:
            others = archives.with_scope(replace(scope, node=None))
            elsewhere = listing.rows(others, None, only_failed=False, with_diagnoses=False)
            everywhere = [*rows, *(row for row in elsewhere if row.node != scope.node)]
        suspects = _suspects(rows, everywhere)
    notes = list(map(suspect_note, suspects))
    if node and not archives.access.allows_node_events:
        notes.append("You may not read the Events of nodes, so they are left out.")
    example = next((row for row in rows if groups and row.uid == groups[0].uid), None)
    return Overview(
        target=f"node/{node}" if node else "the selected pods",
        node=node,
        cause=groups[0].cause if groups else None,
        message=_message(rows, groups),
        diagnosis=example.diagnosis if example and groups[0].signature else None,
        groups=groups,
        suspect_nodes=suspects,
        pods=rows,
        events=events,
        notes=notes,
        next_step=_next_step(groups, suspects, node) if groups else None,
    )
