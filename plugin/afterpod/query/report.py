"""Builds the result of `why`: the answer, and the details of each pod that a web page shows."""

from collections import defaultdict

from msgspec import structs

from afterpod.query import run_report
from afterpod.query.archives import Archives
from afterpod.query.logs.partial_lines import tail
from afterpod.query.logs.selection import Selection
from afterpod.query.model import (
    Interval,
    LogTail,
    PodAnswer,
    PodDetail,
    Report,
    ReportOptions,
    Scope,
)
from afterpod.query.why.answer import LAST_LINES, explain
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runtime import times

# Lines per container. An HTML report has to stay small enough to attach to a bug report.
LINES_IN_FOCUS = 2000
LINES_OF_OTHERS = 200
MAX_LINES_OF_OTHERS = 20_000  # in total


def build_report(
    archives: Archives,
    run: WorkloadRun,
    others: list[WorkloadRun],
    with_details: bool,
    lines: int | None = None,
) -> Report:
    result, timeline = explain(archives, run, others, LAST_LINES if lines is None else lines)
    if run.target.kind == "cronjob":
        since, until = archives.scope.since, archives.scope.until
        scope = Scope((run.namespace,), since=since, until=until, cluster=run.cluster)
        every_run = run_report.report(archives.with_scope(scope), run.target, ReportOptions())
        result.history = structs.replace(every_run.total, key=run.title, namespace=run.namespace)
    details = []
    if with_details:
        logs, now = _log_tails(archives, run, result.focus), times.now()
        details = [
            PodDetail(_intervals(pod, summary, now), logs[pod.name, pod.uid])
            for pod, summary in zip(run.pods, result.pods, strict=True)
        ]
    return Report(result, timeline, details)


def _intervals(pod: ArchivedPod, summary: PodAnswer, now: str) -> list[Interval]:
    end = pod.last_active or now
    if not pod.is_watched:
        return [Interval("queued", pod.created, end, "has lines, but no status")]
    scheduled = times.shifted(pod.created, summary.queued_seconds or 0)
    intervals = [
        Interval("starting", scheduled, end, "on its node"),
        Interval("queued", pod.created, scheduled, "waiting for a node"),
    ]
    starts = {
        (c.name, c.restart or 0): c.started for s in pod.states for c in s.containers if c.started
    }
    starts |= {run: exited.started for run, exited in pod.exits.items() if exited.started}
    for run, started in starts.items():
        exited = pod.exits.get(run)
        text = exited.message if exited else f"container {run[0]} running"
        intervals.append(Interval("running", started, (exited and exited.finished) or end, text))
    return intervals


def _log_tails(
    archives: Archives, run: WorkloadRun, focus: str | None
) -> dict[object, list[LogTail]]:
    """Read the last lines of each container, keyed by pod name and uid."""
    others = [pod for pod in run.pods if pod.uid != focus]
    share = MAX_LINES_OF_OTHERS // max(sum(len(pod.containers) or 1 for pod in others), 1)
    tails: dict[object, list[LogTail]] = defaultdict(list)
    for pods, count in (
        ([pod for pod in run.pods if pod.uid == focus], LINES_IN_FOCUS),
        (others, min(share, LINES_OF_OTHERS)),
    ):
        by_container = defaultdict(list)
        for line in tail(Selection(archives, run.record_set, pods), count + 1):
            by_container[line.pod, line.uid, line.container or ""].append(line)
        for (name, uid, container), lines in by_container.items():
            is_truncated = len(lines) > count
            tails[name, uid].append(LogTail(container, lines[is_truncated:], is_truncated))
    return tails
