"""Summarises pods and runs. Every list, group and purge rests on these rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import msgspec

from afterpod.causes import CANCELLED, UNCLEAR, Fault
from afterpod.history.messages import verdict_message
from afterpod.history.systems import child_workload_of
from afterpod.query.log_evidence import is_judged_by_log
from afterpod.query.why.culprits import findings_of, has_failed
from afterpod.query.why.diagnoses import (
    diagnosis_answer,
    is_explained_by_log,
    needs_log,
    stored_diagnosis,
)
from afterpod.query.why.sentences import workload_message
from afterpod.records import Audit, Diagnosis, Job, Record
from afterpod.runs.faults import fault_of, fault_of_run
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.record_set import RecordSet, number_attempts
from afterpod.runs.requested_time import requested_time
from afterpod.runs.rows import (
    OPEN,
    DiagnosisAnswer,
    PodEntry,
    Row,
    RunEntry,
    Unit,
    UnitEntry,
    state_of,
)
from afterpod.runs.targets import Target
from afterpod.runs.workload_runs import WorkloadRun, has_replicas, last_active, runs_of_workloads
from afterpod.runs.workload_verdict import WorkloadVerdict, is_refusal, judge_workload

# Their refused creates each have a new generated name, and are also reported on the pod's owner.
_CONTROLLERS = ("system:serviceaccount:kube-system:", "system:kube-controller-manager")


def failed_pods(run: WorkloadRun, verdict: WorkloadVerdict) -> list[ArchivedPod]:
    """The pods that `--failed` selects. One that was stopped as a matter of course is none."""
    routine = {*verdict.cleaned_up, *verdict.suspended}
    return [
        pod
        for pod in run.pods
        if has_failed(pod) and pod not in routine and pod.verdict.subcause != "task-aborted"
    ]


def exit_code_of(pod: ArchivedPod) -> int | None:
    return pod.verdict.exit.exit_code if pod.verdict.exit else None


def _cron_job_of(records: Sequence[Record]) -> str | None:
    owners = (owner for record in records for owner in getattr(record, "owners", None) or ())
    return next((owner.name for owner in owners if owner.kind == "CronJob"), None)


def fault_of_pod(
    pod: ArchivedPod, error: DiagnosisAnswer | None, run: WorkloadVerdict
) -> Fault | None:
    """Going by its own evidence. Its deletion is no cancellation if it follows a failure."""
    cause = pod.cause or pod.trouble
    if cause is None or cause == "succeeded":
        return None
    fault = fault_of(cause, pod.verdict, error)
    is_cleanup = fault == CANCELLED and run.cause and fault_of_run(run, None) not in (None, fault)
    return UNCLEAR if is_cleanup and pod not in run.suspended else fault


def pod_row(pod: ArchivedPod, is_failure: bool = True) -> Row:
    stop = pod.verdict.stop
    return Row(
        namespace=pod.namespace,
        pod=pod.name,
        uid=pod.uid,
        cluster=pod.cluster,
        node=pod.node,
        workload=pod.workload,
        workload_uid=pod.workload_uid,
        attempt=pod.attempt,
        role=pod.role,
        index=pod.index,
        phase=pod.phase,
        cause=pod.cause,
        trouble=pod.trouble,
        subcause=pod.verdict.subcause,
        message=verdict_message(pod.verdict),
        diagnosis=diagnosis_answer(stored_diagnosis(pod)) if is_failure else None,
        exit_code=exit_code_of(pod),
        has_failed=is_failure,
        is_cleanup=pod.cause == "deleted" and bool(stop and stop.job_reason),
        cron_job=_cron_job_of(pod.jobs),
        restarts=sum(c.restart or 0 for state in pod.states[-1:] for c in state.containers),
        created=pod.created,
        ended=pod.ended,
        labels=pod.labels,
    )


def _run_row(run: WorkloadRun, verdict: WorkloadVerdict) -> Row:
    blame, retryable = fault_of_run(verdict, None) or (None, None)
    return Row(
        namespace=run.namespace,
        pod=run.target.name if run.is_pod else None,
        cluster=run.cluster,
        workload=None if run.is_pod else run.title,
        workload_uid=None if run.is_pod else run.uid,
        cause=verdict.cause,
        trouble=verdict.trouble,
        blame=blame,
        retryable=retryable,
        message=workload_message(run, verdict),
        has_failed=(verdict.cause or verdict.trouble) not in (None, "succeeded"),
        cron_job=_cron_job_of(run.records),
        created=run.began,
        ended=max(record.time for record in run.records) if verdict.cause else None,
    )


def _entry(row: Row, pod: ArchivedPod | None = None, is_unread: bool = False) -> PodEntry:
    created, _, name, uid = row.position
    return PodEntry(
        created=created,
        name=name,
        uid=uid,
        last=(pod.last_active if pod else row.ended) or OPEN,
        cluster=row.cluster,
        node=row.node,
        status=row.status,
        state=row.state,
        blame=row.blame,
        series=row.series,
        has_failed=row.has_failed,
        is_pod=row.pod is not None,
        is_watched=pod is None or pod.is_watched,
        needs_log=is_unread,
        row=row,
    )


def entries_of(
    run: WorkloadRun,
    verdict: WorkloadVerdict,
    diagnoses: Mapping[ArchivedPod, Diagnosis] | None = None,
    always: bool = False,
) -> list[PodEntry]:
    """A row for each pod, and one for the run if it waits or has failed, and no pod shows that.

    With `always`, a run without pods has a row in any case.
    """
    failed = set(failed_pods(run, verdict))
    entries = []
    for pod in run.pods:
        row = pod_row(pod, pod in failed)
        is_unread = row.has_failed and needs_log(pod)
        if is_unread and diagnoses is not None:
            row.diagnosis = diagnosis_answer(diagnoses.get(pod))
        row.blame, row.retryable = fault_of_pod(pod, row.diagnosis, verdict) or (None, None)
        entries.append(_entry(row, pod, is_unread and diagnoses is None))
    is_unexplained = verdict.basis in ("refusal", "owner-failure") and not failed
    if is_unexplained or (not run.pods and (always or verdict.basis == "waiting")):
        entries.append(_entry(_run_row(run, verdict)))
    return entries


def _phase_of(run: WorkloadRun, last: str) -> str | None:
    if any(pod.is_live and pod.phase == "Running" for pod in run.pods):
        return "Running"
    return "Pending" if last == OPEN else None


def _labels_of(run: WorkloadRun) -> str:
    """Where they differ, those of its first pod."""
    owners = [record.labels for record in run.records if isinstance(record, Job)]
    each = (*owners, *(pod.labels for pod in reversed(run.pods)))
    merged = {key: value for labels in each if labels for key, value in labels.items()}
    return msgspec.json.encode(merged).decode()


def _by_node(run: WorkloadRun) -> str | None:
    pods = defaultdict(list)
    for pod in run.pods:
        if pod.node:
            pods[pod.node].append(pod)
    if len(pods) < 2:
        return None
    return msgspec.json.encode({node: requested_time(own) for node, own in pods.items()}).decode()


def _run_entry(
    run: WorkloadRun,
    verdict: WorkloadVerdict,
    pods: list[PodEntry],
    diagnoses: Mapping[ArchivedPod, Diagnosis] | None,
) -> RunEntry:
    def diagnose(wanted: list[ArchivedPod]) -> dict[ArchivedPod, Diagnosis]:
        found = {pod: (diagnoses or {}).get(pod) or stored_diagnosis(pod) for pod in wanted}
        return {pod: diagnosis for pod, diagnosis in found.items() if diagnosis}

    findings = findings_of(run, verdict, diagnose)
    verdict, fault, last = findings.verdict, findings.fault, last_active(run)
    blame, focus = fault.blame if fault else None, verdict.focus
    state = state_of(verdict.cause, blame, _phase_of(run, last))
    if has_replicas(run.title) and not run.pods:
        state = None  # a service is always refused some pods, and those are no run
    code = exit_code_of(focus) if focus and verdict.cause == "error" else None
    signature = error = f"exit code {code}" if code else verdict.cause
    if (found := findings.error) and is_explained_by_log(verdict.cause):
        signature, error = found.signature, found.line
    name, uid = (
        (run.target.name, run.pods and run.pods[0].uid) if run.is_pod else (run.title, run.uid)
    )
    cron_job = _cron_job_of(run.records)
    return RunEntry(
        name=name,
        uid=uid or None,
        series=f"cronjob/{cron_job}" if cron_job else pods[0].row.series if pods else name,
        is_pod=run.is_pod,
        cluster=run.cluster,
        began=run.began,
        last=last,
        cause=verdict.cause,
        trouble=verdict.trouble,
        pods=len(run.pods),
        state=state,
        blame=blame,
        labels=_labels_of(run),
        node=next((pod.node for pod in (focus, *run.pods) if pod and pod.node), None),
        signature=signature if state == "failed" else None,
        error=error if state == "failed" else None,
        by_node=_by_node(run),
        **requested_time(run.pods)._asdict(),
    )


def bears_on_a_row(record: Record) -> bool:
    """Of all that a CronJob or a service reports in its life, only a refusal is a row."""
    if isinstance(record, Audit) and record.verb == "create" and not record.workload:
        return is_refusal(record) and not (record.user or "").startswith(_CONTROLLERS)
    is_endless = has_replicas(record.workload) or (record.workload or "").startswith("cronjob/")
    return bool(record.pod) or (is_refusal(record) if is_endless else bool(record.workload))


def stands_alone(pod: ArchivedPod) -> bool:
    """Whether it is a run of its own. A line does not say which run of its workload it is of."""
    return not (pod.workload and pod.records) or has_replicas(pod.workload)


def _units(record_set: RecordSet) -> Iterator[list[WorkloadRun]]:
    """Group the runs of one namespace into those that are judged together."""
    records = list(filter(bears_on_a_row, record_set.unassigned))
    by_name: dict[tuple[str | None, str], list[WorkloadRun]] = defaultdict(list)

    def add(name: str, about: ArchivedPod | Record) -> WorkloadRun:
        run = WorkloadRun(Target(name), record_set, about.namespace, about.cluster, is_pod=True)
        by_name[about.cluster, name].append(run)
        return run

    for pod in record_set.by_creation(filter(stands_alone, record_set.pods)):
        add(pod.name, pod).pods.append(pod)
    refused: dict[tuple[str | None, str], WorkloadRun] = {}
    for record in records:
        if record.pod and not record.workload and is_refusal(record):
            if (key := (record.cluster, record.pod)) not in refused:
                refused[key] = add(record.pod, record)
            refused[key].records.append(record)
    yield from by_name.values()
    members = [pod for pod in record_set.pods if not stands_alone(pod)]
    yield from ([run] for run in runs_of_workloads(record_set, members, records))


class UnitRuns:
    """The runs of a unit, which are only judged if the unit is wanted."""

    def __init__(self, runs: list[WorkloadRun]) -> None:
        self.runs, run = runs, runs[0]
        self.pods = pods = [pod for each in runs for pod in each.pods]
        records = [record for each in runs for record in each.records]
        self.name = f"pod/{run.target.name}" if run.is_pod else run.title
        self.uids = set(filter(None, [run.uid, *(uid for pod in pods for uid in pod.uids)]))
        moments = [record.time for record in chain(records, *(pod.records for pod in pods))]
        moments += [time for pod in pods for time in (pod.created, *pod.line_times)]
        self.first, self.last = min(moments), max(moments)
        names: list[str | None] = [self.name, *(f"pod/{name}" for name in run.unseen_pods)]
        for record in records:
            subject = getattr(record, "object", None)
            names += [subject and subject.uid, child_workload_of(record)]
        for pod in pods:
            if pod.first and not has_replicas(pod.workload):
                names += [pod.first.workload, pod.first.workload_uid, *(o.uid for o in pod.owners)]
            names += [pod.workload, None if pod.is_watched else f"pod/{pod.name}"]
        self.names = set(filter(None, names))

    def unit(self, diagnoses: Mapping[ArchivedPod, Diagnosis] | None) -> Unit:
        """`diagnoses` has what the failed pods' logs say, if those were searched."""
        number_attempts(self.pods)
        runs, pods = [], []
        for run in self.runs:
            verdict = judge_workload(run)
            pods += (own := entries_of(run, verdict, diagnoses))
            runs.append(_run_entry(run, verdict, own, diagnoses))
        reads_logs = any(
            is_judged_by_log(pod) or (has_failed(pod) and needs_log(pod)) for pod in self.pods
        )
        entry = UnitEntry(self.name, self.runs[0].uid, self.first, self.last, reads_logs)
        return Unit(entry, self.names, self.uids, runs, pods)


def units_of(record_set: RecordSet) -> list[UnitRuns]:
    return list(map(UnitRuns, _units(record_set)))
