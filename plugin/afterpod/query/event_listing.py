"""Builds the result of `events`."""

from collections.abc import Iterable

from afterpod.query import names
from afterpod.query.archives import Archives
from afterpod.query.listing import pods_in_scope
from afterpod.query.model import Target
from afterpod.query.why.answer import node_events
from afterpod.records import CLUSTER, Event, Record
from afterpod.runs.keys import Keys
from afterpod.runs.workload_runs import WorkloadRun


def latest_counts(records: Iterable[Record]) -> list[Event]:
    """The Events among the records, oldest first, each with its highest count."""
    found = [record for record in records if isinstance(record, Event)]
    latest = {event.event_uid: event for event in sorted(found, key=lambda event: event.count)}
    return sorted((e for e in found if latest[e.event_uid] is e), key=lambda e: e.time[:19])


def of_runs(archives: Archives, runs: list[WorkloadRun]) -> list[Record]:
    """What the runs' owners and pods reported, in the order seen, and their nodes' Events."""
    pods = [pod for run in runs for pod in run.pods]
    records = [record for run in runs for record in run.records]
    records += [event for pod in pods for event in pod.events]
    return [*sorted(records, key=runs[-1].record_set.order_of), *node_events(archives, pods)]


def events(archives: Archives, target: Target | None) -> list[Event]:
    """List Events, oldest first, each with its highest count in the period."""
    scope, period = archives.scope, archives.scope.period
    records: Iterable[Record]
    if target and target.kind != "node":
        runs = names.require(archives, target)
        records = of_runs(archives, runs if runs[-1].is_pod else runs[-1:])
    elif target:
        records = archives.search(target.keys, [CLUSTER], period)
    elif scope.filters_pods:
        record_set, pods = pods_in_scope(archives)
        records = sorted((event for pod in pods for event in pod.events), key=record_set.order_of)
        if scope.node:
            of_node = archives.search(Keys([f"node/{scope.node}"]), None, period)
            others = [*record_set.unassigned, *(record for record in of_node if not record.pod)]
            records = [*records, *(record for record in others if record.node == scope.node)]
    else:
        records = archives.search(None, None, period)
    return latest_counts(each for each in records if period.overlaps(each.time, each.time))
