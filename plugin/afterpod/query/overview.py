"""Answers `why` for a node or a selector, whose pods belong to many workloads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from afterpod.history.messages import plural
from afterpod.query import event_listing, listing
from afterpod.query.archives import Archives
from afterpod.query.model import ListOptions, NotFoundError, Overview, Row, Target
from afterpod.query.why.bad_nodes import SuspectNode, suspect_nodes, suspect_note
from afterpod.query.why.groups import FailureGroup, group_failures
from afterpod.runs.rows import OPEN

# In each namespace. Older pods say little about a node today.
MAX_COMPARED = 5000


def failures_among(rows: Iterable[Row]) -> list[Row]:
    """The first of each group is its example."""
    return sorted((row for row in rows if row.has_failed), key=lambda row: row.ended or OPEN)


def _suspects(rows: list[Row], everywhere: list[Row]) -> list[SuspectNode]:
    """Judge each node by the workloads that failed on it, and by how those fared elsewhere."""

    def work(row: Row) -> tuple[str | None, ...]:
        return row.cluster, row.namespace, row.series

    failed_on = defaultdict(set)
    for row in rows:
        if row.node and row.has_failed:
            failed_on[row.node].add(work(row))
    by_work: dict[object, list[Row]] = {each: [] for works in failed_on.values() for each in works}
    for row in everywhere:
        by_work.get(work(row), []).append(row)
    found: list[SuspectNode] = []
    for node, works in sorted(failed_on.items()):
        alike = [row for each in works for row in by_work[each]]
        found += [each for each in _among(alike) if each.node == node]
    return found


def _same_work(archives: Archives, rows: list[Row]) -> Iterator[Row]:
    """The pods that did the work which failed on this node: its own, and the latest of others."""
    by_namespace = defaultdict(set)
    for row in rows:
        if row.has_failed:
            by_namespace[row.namespace].add(row.series)
    for namespace, series in by_namespace.items():
        scope = replace(archives.scope, namespace=(namespace,))
        options = ListOptions(diagnose=False, series=tuple(series), newest_first=True)
        here = listing.rows(archives.with_scope(scope), None, options)
        yield from (row for row in here if not row.has_failed)
        anywhere = archives.with_scope(replace(scope, node=None))
        latest = listing.rows(anywhere, None, replace(options, limit=MAX_COMPARED))
        yield from (row for row in latest if row.node != scope.node)


def _among(rows: list[Row]) -> list[SuspectNode]:
    return suspect_nodes(
        failures_among(rows), (row.node for row in rows if row.cause == "succeeded")
    )


def _message(pods: int, groups: list[FailureGroup]) -> str:
    failed = sum(group.count for group in groups)
    if not pods:
        return "the archive has no pod that ran on it"
    if not failed:
        return f"none of {plural(pods, 'pod')} failed"
    reasons = sum(not group.is_consequence for group in groups)
    text = f"{failed:,} of {plural(pods, 'pod')} failed"
    return text + (f", for {plural(reasons, 'reason')}" if reasons and failed > 1 else "")


def _next_step(groups: list[FailureGroup], suspects: list[SuspectNode], node: str | None) -> str:
    if suspects and node:
        return f"Check the node, and keep new pods off it meanwhile: kubectl cordon {node}"
    if suspects:
        return (
            f"`why node/{suspects[0].node}` shows that node's Events, and what else failed on it."
        )
    return f"`why {groups[0].example} -n {groups[0].namespace}` explains the first group in full."


def overview(archives: Archives, node: str | None, only_failed: bool) -> Overview:
    """Group the failures of the pods that the scope selects. With `node`, add its Events."""
    scope = archives.scope = replace(archives.scope, node=node or archives.scope.node)
    only_failed = only_failed and bool(scope.node)  # without one, all rows are compared
    rows = list(listing.rows(archives, None, ListOptions(only_failed)))
    pods = listing.count_by_status(archives).total() if only_failed else len(rows)
    events = event_listing.events(archives, Target(node, "node")) if node else []
    if not (pods or events):
        what = f"node/{node}" if node else "these flags"
        raise NotFoundError(f"nothing matches {what} in {', '.join(map(str, archives.roots))}")
    groups = group_failures(failures_among(rows))
    # A selector says that its pods do the same work.
    suspects = _among(rows) if scope.selector and not scope.node else []
    if groups and not suspects:
        everywhere = [*failures_among(rows), *_same_work(archives, rows)] if scope.node else rows
        suspects = _suspects(rows, everywhere)
    notes = list(map(suspect_note, suspects))
    if node and not archives.access.allows_node_events:
        notes.append("You may not read the Events of nodes, so they are left out.")
    example = next((row for row in rows if groups and row.uid == groups[0].uid), None)
    return Overview(
        target=f"node/{node}" if node else "the selected pods",
        node=node,
        cause=groups[0].cause if groups else None,
        blame=groups[0].blame if groups else None,
        retryable=groups[0].retryable if groups else None,
        message=_message(pods, groups),
        diagnosis=example.diagnosis if example and groups[0].signature else None,
        groups=groups,
        suspect_nodes=suspects,
        pods=rows,
        events=events,
        notes=notes,
        next_step=_next_step(groups, suspects, node) if groups else None,
    )
