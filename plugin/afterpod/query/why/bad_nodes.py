"""Finds nodes on which failures gather while the same work succeeds elsewhere."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from math import comb

from afterpod.history.messages import plural
from afterpod.query.summaries import pod_row
from afterpod.query.why.groups import points_elsewhere, reason_of
from afterpod.records import Part
from afterpod.runs.rows import Row
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import judge_workload

# How likely chance alone may be to put that many of the failures on one node. With 1 in 10,
# three failures on a node need two successes elsewhere, and two need three.
MAX_CHANCE = 0.1
# Older runs say little about a node today.
MAX_COMPARED_RUNS = 20
# A node does not cause these.
_UNRELATED = ("deleted", "preempted", "unschedulable", "never-created", "config-error")


class SuspectNode(Part, kw_only=True):
    node: str
    failed: int
    succeeded: int
    failed_elsewhere: int
    succeeded_elsewhere: int


def _is_suspect(counts: SuspectNode) -> bool:
    failed, here = counts.failed, counts.failed + counts.succeeded
    all_failed = failed + counts.failed_elsewhere
    all_succeeded = counts.succeeded + counts.succeeded_elsewhere
    gathers = failed >= 2 and failed > counts.succeeded and failed * 2 >= all_failed
    if not gathers or counts.succeeded_elsewhere <= 2 * counts.failed_elsewhere:
        return False
    # Fisher's exact test.
    ways = sum(comb(all_failed, n) * comb(all_succeeded, here - n) for n in range(failed, here + 1))
    return ways / comb(all_failed + all_succeeded, here) <= MAX_CHANCE


def suspect_nodes(failures: Iterable[Row], successes: Iterable[str | None]) -> list[SuspectNode]:
    """Compare pods that do the same work. `successes` has the node of each that succeeded.

    Each reason is also tried alone, so that scattered failures of another kind hide no node.
    """
    succeeded = Counter(filter(None, successes))
    by_reason: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for each in failures:
        if each.node and each.status not in _UNRELATED and not points_elsewhere(each):
            by_reason[None][each.node] += 1
            by_reason[reason_of(each)][each.node] += 1
    found: dict[str, SuspectNode] = {}
    for failed in by_reason.values():
        for node, count in failed.most_common(2):  # no more can have half of the failures
            counts = SuspectNode(
                node=node,
                failed=count,
                succeeded=succeeded[node],
                failed_elsewhere=failed.total() - count,
                succeeded_elsewhere=succeeded.total() - succeeded[node],
            )
            if _is_suspect(counts):
                found.setdefault(node, counts)
    return list(found.values())


def suspects_of(
    run: WorkloadRun, others: list[WorkloadRun], failures: list[Row]
) -> list[SuspectNode]:
    """Earlier runs count too, each with its successes and its first failure."""
    if not failures:
        return []
    place = run.cluster, run.namespace
    same = [other for other in others if (other.cluster, other.namespace) == place]
    same = same[-MAX_COMPARED_RUNS:]
    firsts = filter(None, (judge_workload(other).first_failure for other in same))
    successes = (p.node for each in (run, *same) for p in each.pods if p.cause == "succeeded")
    found = suspect_nodes([*failures, *map(pod_row, firsts)], successes)
    return [each for each in found if any(failure.node == each.node for failure in failures)]


def suspect_note(counts: SuspectNode) -> str:
    others = counts.failed_elsewhere + counts.succeeded_elsewhere
    return (
        f"Node {counts.node} may be faulty: {counts.failed:,} of "
        f"{plural(counts.failed + counts.succeeded, 'pod')} failed on it, while the same work "
        f"succeeded in {counts.succeeded_elsewhere:,} of {plural(others, 'pod')} on other nodes."
    )
