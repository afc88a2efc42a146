"""The answer to `why`, as the one structure that JSON, text and HTML all show."""

import re

from afterpod.query.archives import Archives
from afterpod.query.keys import Keys
from afterpod.query.logs import completeness
from afterpod.query.logs.merge import Selection
from afterpod.query.logs.partial_lines import tail
from afterpod.query.pods import CLOCK_SLACK_SECONDS, ArchivedPod
from afterpod.query.record_set import once_each
from afterpod.query.why import advice, timeline
from afterpod.query.why.pod_summary import PodAnswer, describe
from afterpod.query.why.workload_verdict import (
    WorkloadVerdict,
    first_of,
    is_refusal,
    judge_workload,
    plural,
)
from afterpod.query.workload_runs import WorkloadRun
from afterpod.records import CLUSTER, Audit, Cause, Event, Part, Record
from afterpod.runtime import times

LAST_LINES = 10
# Of the other runs that a name has had.
MAX_MENTIONED = 5
# Controllers back off for up to about this long before they try again.
RETRY_SECONDS = 360
_PREEMPTOR = re.compile(r"Preempted by pod ([0-9a-f-]{36})")


class LastLines(Part, kw_only=True):
    pod: str
    uid: str | None = None
    container: str | None = None
    restart: int | None = None
    lines: list[str]


class OtherRun(Part, kw_only=True):
    namespace: str
    cluster: str | None = None
    uid: str | None = None
    began: str
    cause: Cause | None = None


class Answer(Part, kw_only=True):
    target: str
    namespace: str
    cluster: str | None = None
    uid: str | None = None
    cause: Cause | None = None
    trouble: Cause | None = None
    message: str
    first_failure: str | None = None
    focus: str | None = None  # the uid of the pod to look at
    pods: list[PodAnswer]
    timeline: list[timeline.Entry]
    last_lines: LastLines | None = None
    next_step: str | None = None
    command: str | None = None
    notes: list[str] = []  # noqa: RUF012
    other_runs: list[OtherRun] = []  # noqa: RUF012
    other_run_count: int = 0


def node_events(archives: Archives, pods: list[ArchivedPod]) -> list[Record]:
    """What was said of their nodes while they lived."""
    keys = Keys(f"node/{pod.node}" for pod in pods if pod.node)
    if not keys:
        return []

    def touches(event: Event, pod: ArchivedPod) -> bool:
        if (event.object.name, event.cluster) != (pod.node, pod.cluster):
            return False
        last = times.shifted(pod.last_active or event.time, CLOCK_SLACK_SECONDS)
        return pod.created <= event.time <= last

    records = once_each(archives.records(archives.extents("events", [CLUSTER]), keys))
    return [r for r in records if isinstance(r, Event) and any(touches(r, pod) for pod in pods)]


def _last_lines(archives: Archives, run: WorkloadRun, pod: ArchivedPod) -> LastLines | None:
    name, restart = pod.verdict.container, pod.verdict.restart
    lines = tail(Selection(archives, run.catalog, [pod], container=name), LAST_LINES)
    if name and restart is not None and any((line.restart or 0) > restart for line in lines):
        failed_run = Selection(archives, run.catalog, [pod], runs={(pod.uid, name, restart)})
        lines = tail(failed_run, LAST_LINES)
    if not lines:
        return None
    mains = {container.name for container in pod.containers if container.type == "main"}
    last = next((line for line in reversed(lines) if line.container in mains), lines[-1])
    wanted = last.container, last.restart
    texts = [line.message for line in lines if (line.container, line.restart) == wanted]
    return LastLines(
        pod=pod.name, uid=pod.uid, container=last.container, restart=last.restart, lines=texts
    )


def _first_failures(run: WorkloadRun, outcome: WorkloadVerdict) -> set[ArchivedPod | None]:
    """One for each attempt that failed."""
    attempts: dict[int | None, list[ArchivedPod]] = {}
    for pod in run.pods if outcome.first_failure else ():
        attempts.setdefault(pod.attempt, []).append(pod)
    if outcome.cause == "succeeded":
        attempts.pop(run.pods[-1].attempt if run.pods else None, None)
    failed = (
        [pod for pod in pods if pod.has_failed and not pod.was_rolled] for pods in attempts.values()
    )
    return {outcome.first_failure, *(first_of(run, pods) for pods in failed)}


def _preemptor(archives: Archives, pod: ArchivedPod | None) -> Record | None:
    """The scheduler names it only by its uid."""
    if not (pod and pod.cause == "preempted" and (by := _PREEMPTOR.search(pod.verdict.message))):
        return None
    seen = archives.records(archives.extents("events"), Keys([by[1]]))
    return next((each.record for each in seen if each.record.uid == by[1]), None)


def _notes(archives: Archives, run: WorkloadRun, outcome: WorkloadVerdict) -> list[str]:
    notes = []
    if other := _preemptor(archives, outcome.focus):
        notes.append(f"It had to make room for pod {other.pod} in namespace {other.namespace}.")
    ended = max((pod.ended or "" for pod in run.pods), default="")
    if outcome.may_resume and ended > times.shifted(times.now(), -RETRY_SECONDS):
        notes.append("Its pods have ended, but nothing says that their owner will not make more.")
    audited = [record for record in run.records if isinstance(record, Audit)]
    if outcome.cause == "deleted":  # its pods only know that the garbage collector came
        notes += [f"{record.message}." for record in audited if record.verb == "delete"]
    refusals = [record for record in run.records if is_refusal(record)]
    if refusals and "never-created" not in (outcome.cause, outcome.trouble):
        notes.append(f"The API server refused a create: {refusals[-1].message}")
    gaps = [g for p in run.pods for g in run.catalog.shared_gaps.get((p.namespace, p.name), ())]
    notes += {
        gap.message: None for gap in gaps if gap.files == "events" and (gap.to or "9") >= run.began
    }
    if unseen := [*run.unseen_pods, *(pod.name for pod in run.pods[:-1] if not pod.is_watched)]:
        notes.append(
            f"The archive has no status for {plural(len(unseen), 'pod')}, such as {unseen[0]}."
        )
    return notes


def answer(archives: Archives, run: WorkloadRun, others: list[WorkloadRun]) -> Answer:
    outcome = judge_workload(run)
    focus = outcome.focus
    logs = completeness.check(archives, run.catalog, run.pods)
    last_lines = _last_lines(archives, run, focus) if focus else None
    firsts = _first_failures(run, outcome)
    roots = [str(root) for root in archives.scope.archive]
    command = advice.command("logs", run, focus, roots) if last_lines else None
    return Answer(
        target=run.title,
        namespace=run.namespace,
        cluster=run.cluster,
        uid=run.uid,
        cause=outcome.cause,
        trouble=outcome.trouble,
        message=outcome.message,
        first_failure=outcome.first_failure.uid if outcome.first_failure else None,
        focus=focus.uid if focus else None,
        pods=[describe(pod, logs[pod], pod in firsts) for pod in run.pods],
        timeline=timeline.timeline(run, node_events(archives, run.pods)),
        last_lines=last_lines,
        next_step=advice.next_step(run, outcome),
        command=command,
        notes=_notes(archives, run, outcome),
        other_runs=[
            OtherRun(
                namespace=other.namespace,
                cluster=other.cluster,
                uid=other.uid,
                began=other.began,
                cause=judge_workload(other).cause,
            )
            for other in others[::-1][:MAX_MENTIONED]
        ],
        other_run_count=len(others),
    )
