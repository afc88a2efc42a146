"""Gives the judges the last lines of the few pods whose verdict is only in their log."""

import weakref
from collections import defaultdict
from functools import cache, partial

from afterpod.history import clearml_tasks
from afterpod.query.archives import Archives
from afterpod.query.logs.merge import Selection
from afterpod.query.logs.partial_lines import tail
from afterpod.records import Log, Outcome, Seal
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.record_set import RecordSet


def is_judged_by_log(pod: ArchivedPod) -> bool:
    """Whether it is a ClearML task's pod that has exited with 0, which says nothing."""
    is_task = (pod.workload or "").startswith(clearml_tasks.WORKLOAD_PREFIX)
    mains = {container.name for container in pod.containers if container.type == "main"}
    return is_task and any(e.exit_code == 0 and e.container in mains for e in pod.exits.values())


def task_status(pod: ArchivedPod) -> int | None:
    """The exit status that ClearML's agent printed in the pod's log."""
    lines = [line.message for line in pod.closing_lines()]
    return clearml_tasks.reported_status(pod.workload or "", lines)


def awaits_log(pod: ArchivedPod) -> bool:
    """Whether a line that has yet to reach the archive can still change the pod's verdict."""
    if not is_judged_by_log(pod) or clearml_tasks.AGENT_LABELS.isdisjoint(pod.labels or ()):
        return False
    sealed = {(r.container, r.restart) for r in pod.records if isinstance(r, Seal)}
    return task_status(pod) is None and not sealed.issuperset(pod.exits)


def _remembered_lines(record_set: RecordSet) -> dict[str | None, list[Log]]:
    """An `outcome` record keeps the agent's status for the time after the logs have expired."""
    lines: dict[str | None, list[Log]] = {}
    for record in record_set.conclusions:
        for uid, status in record.task_statuses.items() if isinstance(record, Outcome) else ():
            text = clearml_tasks.status_line(record.workload or "", status)
            lines[uid] = [Log(time=record.time, namespace=record.namespace, message=text)]
    return lines


def connect_logs(archives: Archives, record_set: RecordSet) -> RecordSet:
    """Nothing is read until a verdict needs it, and then all such pods are read in one pass."""

    # Without a cycle, each part of a long listing is freed at once, and no collection is needed.
    weak = weakref.proxy(record_set)

    def read_tail(pods: list[ArchivedPod], count: int) -> list[Log]:
        return tail(Selection(archives, weak, pods), count)

    tasks = list(filter(is_judged_by_log, record_set.pods))

    @cache
    def by_pod() -> dict[str | None, list[Log]]:
        lines = defaultdict(list)
        for line in read_tail(tasks, clearml_tasks.CLOSING_LINES):
            lines[line.uid].append(line)
        return _remembered_lines(record_set) | lines

    record_set.read_tail = read_tail
    for pod in tasks:
        pod.closing_lines = partial(lambda uid: by_pod().get(uid, []), pod.uid)
    return record_set
