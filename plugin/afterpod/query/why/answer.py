"""The answer to `why`, as the one structure that JSON, text and HTML all show."""

from typing import NamedTuple

from afterpod.causes import Blame, Cause
from afterpod.diagnosis.culprit import CulpritEvidence
from afterpod.history import reasons
from afterpod.history.messages import plural, verdict_message
from afterpod.query.archives import Archives
from afterpod.query.loader import events_of_nodes
from afterpod.query.logs import completeness
from afterpod.query.logs.partial_lines import tail
from afterpod.query.logs.selection import Selection
from afterpod.query.summaries import fault_of_pod
from afterpod.query.why import error_advice, hangs, sentences, timeline
from afterpod.query.why.bad_nodes import SuspectNode, suspect_note, suspects_of
from afterpod.query.why.changes import LastSuccess, counterpart, earlier_successes, last_success
from afterpod.query.why.culprits import Findings, investigate
from afterpod.query.why.diagnoses import suspected_errors
from afterpod.query.why.groups import FailureGroup, failures_of, group_failures
from afterpod.query.why.memory_use import MemoryUse, growth_note, limit_advice, memory_use
from afterpod.query.why.routine import mark_routine
from afterpod.query.why.timeline import Entry
from afterpod.records import Audit, Event, Exit, Part, Record
from afterpod.runs.keys import Keys
from afterpod.runs.pods import CLOCK_SLACK_SECONDS, ArchivedPod
from afterpod.runs.rows import DiagnosisAnswer
from afterpod.runs.totals import Totals
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import (
    WorkloadVerdict,
    is_refusal,
    judge_workload,
)
from afterpod.runtime import times
from afterpod.runtime.credentials import masked

LAST_LINES = 10
MAX_OTHER_RUNS = 5
# Controllers back off for up to about this long before they try again.
RETRY_SECONDS = 360


class ContainerAnswer(Part, kw_only=True):
    name: str
    type: str
    state: str | None = None
    reason: str | None = None
    exit_code: int | None = None
    restarts: int = 0
    started: str | None = None
    finished: str | None = None
    image: str | None = None
    requests: dict[str, str] | None = None
    limits: dict[str, str] | None = None
    peak_memory_bytes: int | None = None  # of its latest run, with the page cache
    memory: MemoryUse | None = None  # of the run that the verdict is about, or else the latest
    oom_kills: int = 0
    termination_message: str | None = None
    was_stopped: bool = False  # from outside, so its exit code is no failure of its own


class PodAnswer(Part, kw_only=True):
    pod: str
    uid: str | None = None
    cause: Cause | None = None
    trouble: Cause | None = None
    blame: Blame | None = None
    retryable: bool | None = None
    message: str
    diagnosis: DiagnosisAnswer | None = None
    logs: completeness.Status
    logs_detail: str
    phase: str | None = None
    node: str | None = None
    workload: str | None = None
    attempt: int | None = None
    role: str | None = None
    index: int | None = None
    created: str
    started: str | None = None
    failed: str | None = None
    ended: str | None = None
    queued_seconds: float | None = None
    pulling_seconds: float | None = None
    cluster_load: dict[str, int] | None = None
    deleted_by: str | None = None
    failed_first: bool = False  # within its attempt
    containers: list[ContainerAnswer] = []  # noqa: RUF012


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
    blame: Blame | None = None
    retryable: bool | None = None
    message: str
    diagnosis: DiagnosisAnswer | None = None
    suspects: list[DiagnosisAnswer] = []  # noqa: RUF012
    first_failure: str | None = None
    culprit_evidence: CulpritEvidence | None = None  # set if the logs chose `first_failure`
    focus: str | None = None  # the uid of the pod to look at
    groups: list[FailureGroup] = []  # noqa: RUF012
    last_success: LastSuccess | None = None
    stall: hangs.Stall | None = None
    last_output: str | None = None  # while it runs
    suspect_nodes: list[SuspectNode] = []  # noqa: RUF012
    pods: list[PodAnswer]
    timeline: list[Entry]
    last_lines: LastLines | None = None
    next_step: str | None = None
    command: str | None = None
    notes: list[str] = []  # noqa: RUF012
    other_runs: list[OtherRun] = []  # noqa: RUF012
    other_run_count: int = 0
    history: Totals | None = None  # of all a CronJob's runs


class Explanation(NamedTuple):
    answer: Answer
    short_timeline: list[Entry]  # folded across pods, for text and HTML


def node_events(archives: Archives, pods: list[ArchivedPod]) -> list[Event]:
    """The Events about the pods' nodes, from the time that the pods existed."""

    def touches(event: Event, pod: ArchivedPod) -> bool:
        if (event.object.name, event.cluster) != (pod.node, pod.cluster):
            return False
        last = times.shifted(pod.last_active or event.time, CLOCK_SLACK_SECONDS)
        return pod.created <= event.time <= last

    return [e for e in events_of_nodes(archives, pods) if any(touches(e, pod) for pod in pods)]


def _was_stopped(pod: ArchivedPod, exited: Exit) -> bool:
    subcause = verdict.subcause if (verdict := pod.verdict_of(exited)) else None
    return subcause in ("stopped-with-pod", "sidecar-shutdown", "restarted-in-place")


def _containers(pod: ArchivedPod, good: ArchivedPod | None) -> list[ContainerAnswer]:
    # Deletion rewrites the status of containers that never ran, so take theirs from before it.
    before = pod.evidence.until_stop[-1].containers if pod.evidence else pod.containers
    now = {c.name: c for c in before}
    now |= {c.name: c for state in pod.states[-1:] for c in state.containers if c.id}
    answers, exits = [], {name: each for (name, _), each in sorted(pod.exits.items())}
    for spec in pod.containers:
        status = now.get(spec.name, spec)
        last = exits.get(spec.name) if status.state != "running" else None
        memory = pod.memory.get((spec.name, status.restart or 0))
        judged = pod.verdict.restart if pod.verdict.container == spec.name else None
        restart = (status.restart or 0) if judged is None else judged
        answers.append(
            ContainerAnswer(
                name=spec.name,
                type=spec.type,
                state=status.state,
                reason=status.reason,
                exit_code=last.exit_code if last else status.exit_code,
                was_stopped=bool(last and _was_stopped(pod, last)),
                restarts=status.restart or 0,
                started=last.started if last else status.started,
                finished=last.finished if last else status.finished,
                image=spec.image,
                requests=spec.requests,
                limits=spec.limits,
                peak_memory_bytes=memory.peak_bytes if memory else None,
                memory=memory_use(pod, spec.name, restart, good),
                oom_kills=memory.oom_kills if memory else 0,
                termination_message=last.termination_message if last else None,
            )
        )
    return answers


def _queued_seconds(pod: ArchivedPod) -> float | None:
    scheduled = [event.time for event in pod.events if event.reason == "Scheduled"]
    if pod.first and not pod.first.node:
        scheduled += [state.time for state in pod.states if state.node][:1]
    if not scheduled and (pod.node or not pod.states):
        return None  # it was scheduled before it was first seen
    until = scheduled[0] if scheduled else pod.ended or times.now()
    return round(max(times.seconds_between(pod.created, until), 0), 3)


def _pulling_seconds(pod: ArchivedPod) -> float | None:
    seconds, events = [], pod.events
    for container in {event.container for event in events if event.reason == "Pulling"}:
        own = [event for event in events if event.container == container]
        began = min(event.first_time or event.time for event in own if event.reason == "Pulling")
        done = [event.time for event in own if event.reason == "Pulled" and event.time >= began]
        done += [
            c.started for s in pod.states for c in s.containers if c.name == container and c.started
        ]
        seconds.append(times.seconds_between(began, min(done, default=pod.ended or times.now())))
    return round(max(sum(seconds), 0), 3) if seconds else None


def _pod_answer(
    pod: ArchivedPod, logs: completeness.Completeness, findings: Findings, good: ArchivedPod | None
) -> PodAnswer:
    error = findings.answer_for(pod)
    blame, retryable = fault_of_pod(pod, error, findings.verdict) or (None, None)
    return PodAnswer(
        pod=pod.name,
        uid=pod.uid,
        cause=pod.cause,
        trouble=pod.trouble,
        blame=blame,
        retryable=retryable,
        message=verdict_message(pod.verdict),
        diagnosis=error,
        logs=logs.status,
        logs_detail=logs.detail,
        phase=pod.phase,
        node=pod.node,
        workload=pod.workload,
        attempt=pod.attempt,
        role=pod.role,
        index=pod.index,
        created=pod.created,
        started=min(pod.start_times, default=None),
        failed=pod.verdict.time if pod.has_failed else None,
        ended=pod.ended,
        queued_seconds=_queued_seconds(pod),
        pulling_seconds=_pulling_seconds(pod),
        cluster_load=next((s.cluster_load for s in pod.states if s.cluster_load), None),
        deleted_by=pod.deleted_by,
        failed_first=pod in findings.firsts,
        containers=_containers(pod, good),
    )


def _last_lines(
    archives: Archives, run: WorkloadRun, pod: ArchivedPod, count: int
) -> LastLines | None:
    name, restart = pod.verdict.container, pod.verdict.restart
    lines = tail(Selection(archives, run.record_set, [pod], container=name), count)
    if name and restart is not None and any((line.restart or 0) > restart for line in lines):
        failed_run = Selection(archives, run.record_set, [pod], runs={(pod.uid, name, restart)})
        lines = tail(failed_run, count)
    if not lines:
        return None
    mains = {container.name for container in pod.containers if container.type == "main"}
    last = next((line for line in reversed(lines) if line.container in mains), lines[-1])
    wanted = last.container, last.restart
    texts = [masked(line.message) for line in lines if (line.container, line.restart) == wanted]
    return LastLines(
        pod=pod.name, uid=pod.uid, container=last.container, restart=last.restart, lines=texts
    )


def _preemptor(archives: Archives, pod: ArchivedPod | None) -> Record | None:
    """Finds a record of the pod that preempted this one. The scheduler gives only its uid."""
    stop = pod.verdict.stop if pod and pod.cause == "preempted" else None
    if not (stop and (uid := reasons.preemptor_uid(stop.quote))):
        return None
    return next((each for each in archives.search(Keys([uid])) if each.uid == uid), None)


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
    if count := len(timeline.left_out_pods(run)):
        notes.append(f"The timeline leaves out {plural(count, 'pod')} that simply succeeded.")
    return notes


def explain(
    archives: Archives, run: WorkloadRun, others: list[WorkloadRun], lines: int = LAST_LINES
) -> Explanation:
    """Answers `why` for a run. `others` are the other runs of the same name, oldest first."""
    findings = investigate(archives, run)
    verdict = findings.verdict
    focus, cause = verdict.focus, verdict.cause or verdict.trouble
    failures = failures_of(run, findings)
    groups, nodes = group_failures(failures), suspects_of(run, others, failures)
    stall = hangs.stall_of(archives, run, focus) if focus and focus.cause == cause else None
    is_comparable = focus and cause not in (None, "succeeded", "deleted")
    earlier = earlier_successes(archives, run, others, focus) if focus and is_comparable else []
    success = last_success(earlier, focus) if focus else None
    last_output = None if cause else hangs.last_output(archives, run)
    notes = [*hangs.stall_notes(stall)] if stall else [*hangs.silence_notes(last_output)]
    notes += map(suspect_note, nodes)
    logs = completeness.check(archives, run.record_set, run.pods)
    last_lines = _last_lines(archives, run, focus, lines or 1) if focus else None
    roots = [str(root) for root in archives.given_roots]
    command = sentences.logs_command(run, focus, roots) if last_lines else None
    rows = timeline.rows_of(run, node_events(archives, run.pods))
    mark_routine(rows, run)
    pods = {p: _pod_answer(p, logs[p], findings, counterpart(earlier, p)) for p in run.pods}
    steps = [error_advice.advice_of(run, findings, groups, stall, nodes, success)]
    for container in pods[focus].containers if focus and focus in pods else ():
        if (use := container.memory) and use.killed_at is not None:
            notes.append(growth_note(container.name, use, use.killed_at))
            steps.append(limit_advice(container.name, use))
    suspects = []
    if focus and cause != "succeeded":
        suspects = suspected_errors(archives, run.record_set, focus, findings.diagnoses.get(focus))
    blame, retryable = findings.fault or (None, None)
    answer = Answer(
        target=run.title,
        namespace=run.namespace,
        cluster=run.cluster,
        uid=run.uid,
        cause=verdict.cause,
        trouble=verdict.trouble,
        blame=blame,
        retryable=retryable,
        message=error_advice.message_of(run, findings),
        diagnosis=findings.error,
        suspects=suspects,
        first_failure=verdict.first_failure.uid if verdict.first_failure else None,
        focus=focus.uid if focus else None,
        culprit_evidence=findings.blame.evidence if findings.blame else None,
        groups=groups,
        last_success=success,
        stall=stall,
        last_output=last_output,
        suspect_nodes=nodes,
        pods=list(pods.values()),
        timeline=[row.entry for row in rows],
        last_lines=last_lines if lines else None,
        next_step=" ".join(filter(None, steps)) or None,
        command=command,
        notes=[*notes, *_notes(archives, run, verdict)],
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
        other_run_count=len(others) + run.older_runs(is_active=True),
    )
    return Explanation(answer, timeline.fold_across_pods(rows, run, answer.focus))
