"""Finds all the records that concern a target, and groups them into runs."""

from dataclasses import dataclass

from afterpod.archive.read.index import Block
from afterpod.history.owner_reports import created_pod_of, ray_cluster_of
from afterpod.query.archives import Archives, StoredRecord
from afterpod.query.keys import Keys
from afterpod.query.log_evidence import connect_logs
from afterpod.query.logs.spans import Spans
from afterpod.query.pod_context import add_context
from afterpod.query.record_set import RecordSet, number_attempts
from afterpod.query.targets import Target
from afterpod.query.workload_runs import WorkloadRun, runs_in
from afterpod.records import Job, Pod, Record


@dataclass
class Found:
    runs: list[WorkloadRun]  # oldest first
    keys: Keys  # a new record that has none of these changes nothing


def _linked_keys(record: Record, target: Target, keys: Keys) -> list[str | None]:
    """List the keys that a record links to. A pod's name also finds records without its uid."""
    if isinstance(record, Pod):
        is_owned = any(owner.uid in keys.exact for owner in record.owners or ())
        is_owned |= record.workload in keys.exact
        is_wanted = is_owned or record.pod in keys.exact or target.is_subject_of(record)
        # Executors belong to the driver, and share only its application's id.
        is_driver = any(owner.kind == "SparkApplication" for owner in record.owners or ())
        application = record.workload_uid if is_driver and target.kind else None
        return [record.pod, record.static_uid, application] if is_wanted else []
    if not target.is_subject_of(record):
        return []
    own = record.object.uid if isinstance(record, Job) else record.pod
    return [own, ray_cluster_of(record), created_pod_of(record)]


def _load(archives: Archives, target: Target) -> tuple[RecordSet, Keys]:
    """Load records by following links: owner to Jobs, Jobs to pods, and pods to their Jobs."""
    keys, extents = target.keys, archives.extents("events")
    while True:
        stored = list(archives.records(extents, keys))
        folders = {each.file.folder for each in stored}
        extents = [extent for extent in extents if extent.file.folder in folders]
        wider = keys.including(
            key for each in stored for key in _linked_keys(each.record, target, keys)
        )
        if wider.exact == keys.exact:
            break
        keys = wider
    jobs = missing_jobs(stored)
    stored += [each for each in archives.records(extents, jobs) if not each.record.pod]
    record_set = add_context(archives, RecordSet(stored))
    return connect_logs(archives, record_set), keys.including(jobs.exact)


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
    with Spans(archives, archives.extents("logs"), keys) as spans:
        for span in spans.found:
            lines = [] if is_accounted_for(span.block) else spans.read(span)
            for ordered in (lines, lines[::-1]):  # the last and the first of each run
                runs = {(x.pod, x.uid, x.container, x.restart, x.container_id): x for x in ordered}
                for line in runs.values():
                    is_wanted = keys.match(line) and archives.scope.cluster in (None, line.cluster)
                    if line.pod and is_wanted:
                        record_set.learn_from_line(line)


def find(archives: Archives, target: Target) -> Found:
    """Find the runs that began by `--until`, each with the pods that the scope selects."""
    record_set, keys = _load(archives, target)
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
