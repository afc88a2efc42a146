"""Finds all the records that concern a target, and groups them into runs."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from afterpod.archive.read.index import Block
from afterpod.query.archives import Archives, Extent, StoredRecord
from afterpod.query.log_evidence import connect_logs
from afterpod.query.logs.spans import Span, Spans
from afterpod.query.pod_context import add_context
from afterpod.query.target_records import TargetRecords
from afterpod.records import Job, Pod
from afterpod.runs.keys import Keys
from afterpod.runs.record_set import RecordSet, number_attempts
from afterpod.runs.targets import Target
from afterpod.runs.workload_runs import WorkloadRun, runs_in


@dataclass
class Found:
    runs: list[WorkloadRun]  # oldest first
    keys: Keys  # a new record that has none of these changes nothing


def _with_owners(archives: Archives, stored: list[StoredRecord]) -> tuple[RecordSet, Keys]:
    """Add the records of the pods' owners and nodes. Also return the keys of those owners."""
    if jobs := missing_jobs(stored):
        extents = archives.having(jobs).extents("events", {each.file.folder for each in stored})
        stored += [each for each in archives.records(extents, jobs) if not each.record.pod]
    return connect_logs(archives, add_context(archives, RecordSet(stored))), jobs


def missing_jobs(stored: list[StoredRecord]) -> Keys:
    """List the owners that are not loaded yet. Only its owner says why it deleted a pod."""
    pods = [each.record for each in stored if isinstance(each.record, Pod)]
    owners = {
        uid
        for pod in pods
        for owner in pod.owners or ()
        if owner.kind == "Job" or "." in (owner.api_version or "")  # a custom resource
        for uid in (owner.uid, pod.workload_uid)
    }
    return Keys(
        owners - {each.record.object.uid for each in stored if isinstance(each.record, Job)}
    )


def _outermost(spans: list[Span], keys: Keys) -> list[Span]:
    """Leave out the spans whose tallies show only the middle of container runs."""
    kept: set[int] = set()
    times: dict[Hashable, list[tuple[str, str, int]]] = {}
    for number, span in enumerate(spans):
        tallies = span.block.tallies()
        pods = span.block.each_key("pod")
        # A tally has no workload, so where one is asked for, any of them can be its lines.
        matching = keys.exact.intersection(span.block.each_key("workload"))
        if tallies and not (matching or keys.part) and not keys.exact.isdisjoint(pods):
            tallies = [t for t in tallies if t.pod in keys.exact or t.uid in keys.exact]
        if not tallies or not all(tally.uid for tally in tallies):
            kept.add(number)
            continue
        for tally in tallies:
            run = span.extent.file.folder, span.source, tally.run, matching
            times.setdefault(run, []).append((tally.first, tally.last, number))
    for each in times.values():
        kept.update((each[0][2], min(each)[2], max(each, key=lambda one: one[1])[2]))
    return [spans[number] for number in sorted(kept)]


def _add_pods_with_only_lines(archives: Archives, record_set: RecordSet, target: Target) -> None:
    known = [pod for pod in record_set.pods if pod.is_watched]
    if known and not any(pod.name == str(target) for pod in known):
        return

    def is_accounted_for(block: Block) -> bool:
        # Two pods cannot have the same name at the same time.
        return any(
            pod.created <= block.first and block.last <= (pod.ended or block.last)
            for pod in known
            if any(map(block.has, pod.uids))
        )

    keys = target.keys.including(pod.name for pod in record_set.pods if not pod.is_watched)
    with Spans(archives, archives.having(keys).extents("logs"), keys) as spans:
        unknown = [span for span in spans.found if not is_accounted_for(span.block)]
        for span in unknown if archives.visibility else _outermost(unknown, keys):
            lines = sorted(spans.read(span), key=lambda line: line.time)
            for ordered in (lines, lines[::-1]):  # the last and the first of each run
                runs = {(x.pod, x.uid, x.container, x.restart, x.container_id): x for x in ordered}
                for line in runs.values():
                    is_wanted = keys.match(line) and archives.scope.cluster in (None, line.cluster)
                    if line.pod and is_wanted:
                        record_set.learn_from_line(line)


def find(
    archives: Archives,
    target: Target,
    earlier: TargetRecords | None = None,
    added: Iterable[Extent] | None = None,
) -> Found:
    """Find the runs that began by `--until`, each with the pods that the scope selects.

    A caller that asks repeatedly keeps `earlier`, and says what was `added` to the `events` files.
    """
    records = earlier or TargetRecords(archives, target)
    record_set, owners = _with_owners(archives, records.load(added))
    keys = records.keys.including(owners.exact)
    _add_pods_with_only_lines(archives, record_set, target)
    scope = archives.scope
    selected = []
    for run in runs_in(record_set, target):
        all_pods = record_set.by_creation(run.pods)
        number_attempts(all_pods)
        run.pods = [
            p for p in all_pods if p.is_selected_by(scope) and scope.overlaps(p.created, None)
        ]
        run.is_narrowed = len(run.pods) < len(all_pods)
        is_kept = not all_pods and not scope.filters_pods and scope.overlaps(run.began, None)
        if run.pods or is_kept:
            selected.append(run)
    names = (key for run in selected for pod in run.pods for key in (pod.name, *pod.uids))
    return Found(sorted(selected, key=lambda run: run.rank), keys.including(names))
