"""The answer to `why`, as the one structure that JSON, text and HTML all show."""

from typing import NamedTuple

from afterpod.causes import Cause
from afterpod.history import reasons
from afterpod.history.messages import plural
from afterpod.query.archives import Archives
from afterpod.query.keys import Keys
from afterpod.query.logs import completeness
from afterpod.query.logs.merge import Selection
from afterpod.query.logs.partial_lines import tail
from afterpod.query.pods import CLOCK_SLACK_SECONDS, ArchivedPod
from afterpod.query.record_set import deduplicated
from afterpod.query.why import sentences, timeline
from afterpod.query.why.pod_summary import PodAnswer, describe
from afterpod.query.why.workload_verdict import (
    WorkloadVerdict,
    first_to_fail,
    is_refusal,
    judge_workload,
)
from afterpod.query.workload_runs import WorkloadRun
from afterpod.records import CLUSTER, Audit, Event, Part, Record
from afterpod.runtime import times

LAST_LINES = 10
MAX_OTHER_RUNS = 5
# Controllers back off for up to about this long before they try again.
RETRY_SECONDS = 360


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


class Explanation(NamedTuple):
    answer: Answer
    short_timeline: list[timeline.Entry]  # folded across pods, for text and HTML


def node_events(archives: Archives, pods: list[ArchivedPod]) -> list[Record]:
    """The Events about the pods' nodes, from the time that the pods existed."""
    keys = Keys(f"node/{pod.node}" for pod in pods if pod.node)
    if not keys:
        return []

    def touches(event: Event, pod: ArchivedPod) -> bool:
        if (event.object.name, event.cluster) != (pod.node, pod.cluster):
            return False
        last = times.shifted(pod.last_active or event.time, CLOCK_SLACK_SECONDS)
        return pod.created <= event.time <= last

    records = deduplicated(archives.records(archives.extents("events", [CLUSTER]), keys))
    return [r for r in records if isinstance(r, Event) and any(touches(r, pod) for pod in pods)]


def _last_lines(archives: Archives, run: WorkloadRun, pod: ArchivedPod) -> LastLines | None:
    name, restart = pod.verdict.container, pod.verdict.restart
    lines = tail(Selection(archives, run.record_set, [pod], container=name), LAST_LINES)
    if name and restart is not None and any((line.restart or 0) > restart for line in lines):
        failed_run = Selection(archives, run.record_set, [pod], runs={(pod.uid, name, restart)})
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


def _first_failures(run: WorkloadRun, verdict: WorkloadVerdict) -> set[ArchivedPod | None]:
    """The first pod to fail in each attempt that failed."""
    attempts: dict[int | None, list[ArchivedPod]] = {}
    for pod in run.pods if verdict.first_failure else ():
        attempts.setdefault(pod.attempt, []).append(pod)
    if verdict.cause == "succeeded":
        attempts.pop(run.pods[-1].attempt if run.pods else None, None)
    failed = (
        [pod for pod in pods if pod.has_failed and not pod.was_replaced]
        for pods in attempts.values()
    )
    return {verdict.first_failure, *(first_to_fail(run, pods) for pods in failed)}


def _preemptor(archives: Archives, pod: ArchivedPod | None) -> Record | None:
    """Finds a record of the pod that preempted this one. The scheduler gives only its uid."""
    stop = pod.verdict.stop if pod and pod.cause == "preempted" else None
    if not (stop and (uid := reasons.preemptor_uid(stop.quote))):
        return None
    seen = archives.records(archives.extents("events"), Keys([uid]))
    return next((each.record for each in seen if each.record.uid == uid), None)


def _notes(archives: Archives, run: WorkloadRun, verdict: WorkloadVerdict) -> list[str]:
    notes = []
    if other := _preemptor(archives, verdict.focus):
        notes.append(f"It had to make room for pod {other.pod} in namespace {other.namespace}.")
    ended = max((pod.ended or "" for pod in run.pods), default="")
    if verdict.may_resume and ended > times.shifted(times.now(), -RETRY_SECONDS):
        notes.append("Its pods have ended, but their owner may still create more.")
    audited = [record for record in run.records if isinstance(record, Audit)]
    if verdict.cause == "deleted":  # the pods' own records name only the garbage collector
        notes += [f"{record.message}." for record in audited if record.verb == "delete"]
    refusals = [record for record in run.records if is_refusal(record)]
    if refusals and "never-created" not in (verdict.cause, verdict.trouble):
        notes.append(f"The API server refused a create: {refusals[-1].message}")
    gaps = [g for p in run.pods for g in run.record_set.shared_gaps.get((p.namespace, p.name), ())]
    notes += {
        gap.message: None for gap in gaps if gap.files == "events" and (gap.to or "9") >= run.began
    }
    if unseen := [*run.unseen_pods, *(pod.name for pod in run.pods[:-1] if not pod.is_watched)]:
        notes.append(
            f"The archive has no status for {plural(len(unseen), 'pod')}, such as {unseen[0]}."
        )
    return notes


def explain(archives: Archives, run: WorkloadRun, others: list[WorkloadRun]) -> Explanation:
    """Answers `why` for a run. `others` are the other runs of the same name, oldest first."""
    verdict = judge_workload(run)
    focus = verdict.focus
    logs = completeness.check(archives, run.record_set, run.pods)
    last_lines = _last_lines(archives, run, focus) if focus else None
    firsts = _first_failures(run, verdict)
    roots = [str(root) for root in archives.given_roots]
    command = sentences.logs_command(run, focus, roots) if last_lines else None
    rows = timeline.rows_of(run, node_events(archives, run.pods))
    answer = Answer(
        target=run.title,
        namespace=run.namespace,
        cluster=run.cluster,
        uid=run.uid,
        cause=verdict.cause,
        trouble=verdict.trouble,
        message=sentences.workload_message(run, verdict),
        first_failure=verdict.first_failure.uid if verdict.first_failure else None,
        focus=focus.uid if focus else None,
        pods=[describe(pod, logs[pod], pod in firsts) for pod in run.pods],
        timeline=[row.entry for row in rows],
        last_lines=last_lines,
        next_step=sentences.next_step(run, verdict),
        command=command,
        notes=_notes(archives, run, verdict),
        other_runs=[
            OtherRun(
                namespace=other.namespace,
                cluster=other.cluster,
                uid=other.uid,
                began=other.began,
                cause=judge_workload(other).cause,
            )
            for other in others[::-1][:MAX_OTHER_RUNS]
        ],
        other_run_count=len(others),
    )
    return Explanation(answer, timeline.fold_across_pods(rows, run, answer.focus))
