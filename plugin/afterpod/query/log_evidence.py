"""Gives the judges the result in the log of each pod whose ending does not show it."""

import weakref
from collections import defaultdict
from functools import cache, partial

from afterpod.history import results
from afterpod.query.archives import Archives
from afterpod.query.logs.partial_lines import tail
from afterpod.query.logs.selection import Selection
from afterpod.records import Log, Outcome
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.record_set import RecordSet

# Bounds the memory for the lines that are searched.
PODS_AT_ONCE = 64


def is_judged_by_log(pod: ArchivedPod) -> bool:
    """Whether it has ended in the way that it would whatever its job did."""
    if not (rule := pod.result_rule):
        return False
    is_deleted = rule.deletes_pod and any(state.deleting for state in pod.states)
    return is_deleted or not pod.states or any(e.exit_code == 0 for e in pod.exits.values())


def awaits_log(pod: ArchivedPod) -> bool:
    """Whether a line that has yet to reach the archive can still change the pod's verdict."""
    if not (is_judged_by_log(pod) and pod.verdict.is_unconfirmed):
        return False
    return not pod.seals.keys() >= {*pod.exits, *pod.container_ids.values()}


def connect_logs(archives: Archives, record_set: RecordSet) -> None:
    """Nothing is read until a verdict needs it, and then all such pods are read together."""

    # Without a cycle, each part of a long listing is freed at once, and no collection is needed.
    weak = weakref.proxy(record_set)

    def read_tail(pods: list[ArchivedPod], count: int) -> list[Log]:
        return tail(Selection(archives, weak, pods), count)

    tasks = list(filter(is_judged_by_log, record_set.pods))
    outcomes = [record for record in record_set.conclusions if isinstance(record, Outcome)]

    @cache
    def by_uid() -> dict[str | None, results.TaskResult]:
        found: dict[str | None, results.TaskResult] = {}
        for outcome in outcomes:
            found.update(results.stored_results(outcome).items())
        for at in range(0, len(tasks), PODS_AT_ONCE):
            rules = {p: p.result_rule for p in tasks[at : at + PODS_AT_ONCE] if p.result_rule}
            lines = defaultdict(list)
            for line in read_tail(list(rules), max(rule.tail for rule in rules.values())):
                lines[line.uid].append(line)
            for pod, rule in rules.items():
                if result := results.read_result(
                    rule, pod.containers, pod.workload, lines[pod.uid]
                ):
                    found[pod.uid] = result
        return found

    record_set.read_tail = read_tail
    for pod in tasks:
        pod.task_result = partial(lambda uid: by_uid().get(uid), pod.uid)
