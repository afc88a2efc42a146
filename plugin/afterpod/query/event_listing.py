"""Builds the result of `events`."""

from afterpod.query import names
from afterpod.query.archives import Archives
from afterpod.query.listing import pods_in_scope
from afterpod.query.model import Target
from afterpod.query.why.answer import node_events
from afterpod.records import CLUSTER, Event, Record
from afterpod.runs.keys import Keys
from afterpod.runs.record_set import deduplicated
from afterpod.runs.rows import OPEN


def _in_period(archives: Archives, keys: Keys | None, folders: list[str] | None) -> list[Record]:
    period = archives.scope.since or "0", archives.scope.until or OPEN
    extents = archives.having(keys).within(*period).extents("events", folders)
    stored = archives.records(extents, keys, period)
    return deduplicated(each for each in stored if isinstance(each.record, Event))


def events(archives: Archives, target: Target | None) -> list[Event]:
    """List Events, oldest first, each with its highest count in the period."""
    scope = archives.scope
    records: list[Record]
    if target and target.kind != "node":
        runs = names.require(archives, target)
        runs = runs if runs[-1].is_pod else runs[-1:]
        pods = [pod for run in runs for pod in run.pods]
        records = [record for run in runs for record in run.records]
        records += [record for pod in pods for record in pod.records]
        records.sort(key=runs[-1].record_set.order_of)
        records += node_events(archives, pods)
    elif target:
        records = _in_period(archives, target.keys, [CLUSTER])
    elif scope.filters_pods:
        record_set, pods = pods_in_scope(archives)
        records = [record for pod in pods for record in pod.records]
        records.sort(key=record_set.order_of)
        if scope.node:
            of_node = _in_period(archives, Keys([f"node/{scope.node}"]), None)
            others = [*record_set.unassigned, *(record for record in of_node if not record.pod)]
            records += [record for record in others if record.node == scope.node]
    else:
        records = _in_period(archives, None, None)
    found = [r for r in records if isinstance(r, Event) and scope.overlaps(r.time, r.time)]
    latest = {event.event_uid: event for event in sorted(found, key=lambda event: event.count)}
    return sorted((e for e in found if latest[e.event_uid] is e), key=lambda e: e.time[:19])
