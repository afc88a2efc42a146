"""Gives each pod the records of its node and its owners, on which its verdict can depend."""

from collections import defaultdict

from afterpod.history.node_events import is_node_evidence
from afterpod.query.archives import Archives
from afterpod.records import CLUSTER, Event, Job
from afterpod.runs.keys import Keys
from afterpod.runs.record_set import RecordSet, deduplicated


def add_context(archives: Archives, record_set: RecordSet) -> RecordSet:
    """Must come before any pod is judged."""
    # Nothing that happens to its node changes a success, and most pods succeed.
    pods = [pod for pod in record_set.pods if not (pod.end and pod.end.cause == "succeeded")]
    about: dict[tuple[str | None, str | None], list[Event | Job]] = defaultdict(list)
    if nodes := Keys(f"node/{pod.node}" for pod in pods if pod.node):
        for record in deduplicated(archives.records(archives.extents("events", [CLUSTER]), nodes)):
            if isinstance(record, Event) and is_node_evidence(record):
                about[record.cluster, record.object.name].append(record)
    for record in record_set.unassigned:
        if isinstance(record, Event) and record.object.uid and record.object.kind != "Node":
            about[record.cluster, record.object.uid].append(record)
            if record.object.kind == "LeaderWorkerSet":  # its pods do not know its uid
                about[record.cluster, f"{record.namespace}/{record.workload}"].append(record)
        elif isinstance(record, Job) and record.state:
            about[record.cluster, record.object.uid].append(record)
    for pod in pods:
        workload = pod.workload_uid or f"{pod.namespace}/{pod.workload}"
        subjects = dict.fromkeys([pod.node, workload, *(o.uid for o in pod.owners)])
        pod.context = [event for each in subjects for event in about.get((pod.cluster, each), ())]
    return record_set
