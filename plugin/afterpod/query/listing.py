"""What `ls` and `events` list."""

from afterpod.archive.index import Block
from afterpod.query import names
from afterpod.query.answer import node_events
from afterpod.query.archives import Archives
from afterpod.query.catalog import Catalog, number_attempts, once_each
from afterpod.query.finding import missing_jobs
from afterpod.query.keys import Keys, keys_in
from afterpod.query.outcome import is_refusal, message_of, outcome_of
from afterpod.query.pods import ArchivedPod
from afterpod.query.runs import Run
from afterpod.query.spans import Spans
from afterpod.query.targets import Target
from afterpod.records import CLUSTER, Audit, Cause, Event, Log, Part, Record

# They try one made-up name after another, and report it on the pod's owner.
_CONTROLLERS = ("system:serviceaccount:kube-system:", "system:kube-controller-manager")


def _a_line_of_each_pod(archives: Archives, known: set[str]) -> list[Log]:
    """It reads only the blocks in which the index shows a name or uid that is new."""
    scope = archives.scope
    found: list[Log] = []
    with Spans(archives, archives.extents("logs"), None) as spans:
        for span in spans.found:
            keys = keys_in(span.block)
            if scope.overlaps(span.block.first, span.block.last) and not known.issuperset(keys):
                lines = [x for x in spans.read(span) if x.pod and scope.overlaps(x.time, x.time)]
                firsts = {(x.pod, x.uid, x.container_id): x for x in reversed(lines)}.values()
                found += [line for line in firsts if scope.cluster in (None, line.cluster)]
                known.update(key for x in firsts for key in (x.pod, x.uid, x.workload) if key)
    return found


def catalog_of_period(archives: Archives, with_lines: bool = True) -> Catalog:
    """All records of whatever has a record or a line between `--since` and `--until`."""
    scope, extents = archives.scope, archives.extents("events")

    def is_in_period(block: Block) -> bool:
        return scope.overlaps(block.first, block.last)

    seen = list(archives.records(extents, wanted=is_in_period))
    records = [r for *_, r in seen if scope.overlaps(r.time, r.time)]
    known = {key for r in records for key in (r.pod, r.uid, r.workload) if key}
    lines = _a_line_of_each_pod(archives, known) if with_lines else []
    if scope.since or scope.until:
        keys = Keys(r.pod or r.workload for r in (*records, *lines))
        seen = list(archives.records(extents, keys))
        seen += [s for s in archives.records(extents, missing_jobs(seen)) if not s.record.pod]
    catalog = Catalog(seen)
    for line in lines:
        catalog.learn_from_line(line)
    return catalog


def picked_pods(archives: Archives, catalog: Catalog) -> list[ArchivedPod]:
    pods = catalog.by_creation(catalog.pods)
    runs: dict[object, list[ArchivedPod]] = {}
    for pod in pods:
        runs.setdefault((pod.namespace, pod.workload_uid or pod.workload or pod.name), []).append(
            pod
        )
    for run in runs.values():
        number_attempts(run)
    return [pod for pod in pods if pod.is_picked_by(archives.scope)]


def events(archives: Archives, target: Target | None) -> list[Event]:
    """Each with its highest count in the period."""
    scope = archives.scope
    records: list[Record]
    if target and target.kind != "node":
        runs = names.require(archives, target)
        runs = runs if runs[-1].is_pod else runs[-1:]
        pods = [pod for run in runs for pod in run.pods]
        records = [record for run in runs for record in run.records]
        records += [record for pod in pods for record in pod.records]
        records.sort(key=runs[-1].catalog.order_of)
        records += node_events(archives, pods)
    elif target:
        records = once_each(archives.records(archives.extents("events", [CLUSTER]), target.keys))
    elif scope.picks_pods:
        catalog = catalog_of_period(archives, with_lines=False)
        records = [record for pod in picked_pods(archives, catalog) for record in pod.records]
        records += [r for r in catalog.loose if scope.node and r.node == scope.node]
        records.sort(key=catalog.order_of)
    else:
        seen = archives.records(
            archives.extents("events"), wanted=lambda block: scope.overlaps(block.first, block.last)
        )
        records = once_each(each for each in seen if isinstance(each.record, Event))
    found = [r for r in records if isinstance(r, Event) and scope.overlaps(r.time, r.time)]
    latest = {event.event_uid: event for event in sorted(found, key=lambda event: event.count)}
    return sorted((e for e in found if latest[e.event_uid] is e), key=lambda e: e.time[:19])


class Row(Part, kw_only=True):
    namespace: str
    pod: str | None = None  # None for a workload that never got one
    uid: str | None = None
    cluster: str | None = None
    node: str | None = None
    workload: str | None = None
    attempt: int | None = None
    role: str | None = None
    index: int | None = None
    phase: str | None = None
    cause: Cause | None = None
    trouble: Cause | None = None
    message: str
    restarts: int = 0
    created: str
    ended: str | None = None


def _pod_row(pod: ArchivedPod) -> Row:
    return Row(
        namespace=pod.namespace,
        pod=pod.name,
        uid=pod.uid,
        cluster=pod.cluster,
        node=pod.node,
        workload=pod.workload,
        attempt=pod.attempt,
        role=pod.role,
        index=pod.index,
        phase=pod.phase,
        cause=pod.cause,
        trouble=pod.verdict.cause if pod.is_troubled else None,
        message=message_of(pod),
        restarts=sum(c.restart or 0 for state in pod.states[-1:] for c in state.containers),
        created=pod.created,
        ended=pod.ended,
    )


def _refused_runs(catalog: Catalog) -> list[Run]:
    """What has no pod to list would otherwise be missing from the morning's view."""
    have_pods = {(pod.namespace, pod.workload_uid or pod.workload) for pod in catalog.pods}
    runs: dict[object, Run] = {}
    for record in catalog.loose:
        if isinstance(record, Audit) and (record.user or "").startswith(_CONTROLLERS):
            continue
        name = record.workload or record.pod
        if name and (record.namespace, record.workload_uid or name) not in have_pods:
            new = Run(
                Target.parse(name), catalog, record.namespace, record.cluster, record.workload_uid
            )
            new.is_pod = record.workload is None
            key = record.cluster, record.namespace, record.workload_uid or name
            runs.setdefault(key, new).records.append(record)
    return [run for run in runs.values() if any(map(is_refusal, run.records))]


def _run_row(run: Run) -> Row:
    outcome = outcome_of(run)
    return Row(
        namespace=run.namespace,
        pod=run.target.name if run.is_pod else None,
        cluster=run.cluster,
        workload=None if run.is_pod else run.title,
        cause=outcome.cause,
        trouble=outcome.trouble,
        message=outcome.message,
        created=run.began,
        ended=max(record.time for record in run.records) if outcome.cause else None,
    )


def rows(archives: Archives, target: Target | None, only_failed: bool) -> list[Row]:
    """Oldest first."""
    scope = archives.scope
    if target:
        runs = names.require(archives, target)
        pods, empty = [pod for run in runs for pod in run.pods], [r for r in runs if not r.pods]
    else:
        catalog = catalog_of_period(archives)
        pods = picked_pods(archives, catalog)
        empty = [] if scope.picks_pods else _refused_runs(catalog)
    if only_failed:
        pods = [pod for pod in pods if (pod.has_failed and not pod.was_rolled) or pod.is_troubled]
    found = [_pod_row(pod) for pod in pods if scope.overlaps(pod.created, pod.last_active)]
    found += [row for row in map(_run_row, empty) if scope.overlaps(row.created, row.ended)]
    found = [row for row in found if row.cause or row.trouble or not only_failed]
    return sorted(found, key=lambda row: row.created)
