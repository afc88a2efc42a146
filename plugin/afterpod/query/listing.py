"""Builds the results of `ls` and `events`."""

from afterpod.history.messages import verdict_message
from afterpod.history.owner_reports import reports_in
from afterpod.query import names
from afterpod.query.archives import Archives
from afterpod.query.model import Row, Target
from afterpod.query.periods import Period
from afterpod.query.why.answer import node_events
from afterpod.query.why.culprits import has_failed
from afterpod.query.why.diagnoses import MAX_PODS, diagnose_pods, diagnosis_answer, needs_log
from afterpod.query.why.groups import exit_code_of, was_cleaned_up
from afterpod.query.why.sentences import workload_message
from afterpod.records import CLUSTER, Audit, Diagnosis, Event, Record
from afterpod.runs.keys import Keys
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.record_set import RecordSet, deduplicated, number_attempts
from afterpod.runs.workload_runs import WorkloadRun, runs_of_workloads
from afterpod.runs.workload_verdict import is_refusal, judge_workload

# Their refused creates each have a new generated name, and are also reported on the pod's owner.
_CONTROLLERS = ("system:serviceaccount:kube-system:", "system:kube-controller-manager")


def selected_pods(archives: Archives, record_set: RecordSet) -> list[ArchivedPod]:
    pods = record_set.by_creation(record_set.pods)
    runs: dict[object, list[ArchivedPod]] = {}
    for pod in pods:
        runs.setdefault((pod.namespace, pod.workload_uid or pod.workload or pod.name), []).append(
            pod
        )
    for run in runs.values():
        number_attempts(run)
    return [pod for pod in pods if pod.is_selected_by(archives.scope)]


def events(archives: Archives, target: Target | None) -> list[Event]:
    """List Events, oldest first, each with its highest count in the period."""
    scope = archives.scope
    records: list[Record]
    if target and target.kind != "node":
        runs = names.require(archives, target)
        runs = runs if runs[-1].is_pod else runs[-1:]
        pods = [pod for run in runs for pod in run.pods]
        records = [record for run in runs for record in run.records]
        records += [record for pod in pods for record in pod.records]
        records.sort(key=runs[-1].record_set.order_of)
        records += node_events(archives, pods)
    elif target:
        records = deduplicated(archives.records(archives.extents("events", [CLUSTER]), target.keys))
    elif scope.filters_pods:
        record_set = Period(archives, with_lines=False).record_set()
        records = [record for pod in selected_pods(archives, record_set) for record in pod.records]
        records.sort(key=record_set.order_of)
        if scope.node:
            stored = archives.records(archives.extents("events"), Keys([f"node/{scope.node}"]))
            others = [
                *record_set.unassigned,
                *(each.record for each in stored if not each.record.pod),
            ]
            records += [record for record in others if record.node == scope.node]
    else:
        stored = archives.records(
            archives.extents("events"), wanted=lambda block: scope.overlaps(block.first, block.last)
        )
        records = deduplicated(each for each in stored if isinstance(each.record, Event))
    found = [r for r in records if isinstance(r, Event) and scope.overlaps(r.time, r.time)]
    latest = {event.event_uid: event for event in sorted(found, key=lambda event: event.count)}
    return sorted((e for e in found if latest[e.event_uid] is e), key=lambda e: e.time[:19])


def _pod_row(pod: ArchivedPod, diagnosis: Diagnosis | None, is_failure: bool) -> Row:
    owners = (owner for job in pod.jobs for owner in job.owners or ())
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
        message=verdict_message(pod.verdict),
        diagnosis=diagnosis_answer(diagnosis),
        exit_code=exit_code_of(pod),
        has_failed=is_failure,
        is_cleanup=was_cleaned_up(pod),
        cron_job=next((owner.name for owner in owners if owner.kind == "CronJob"), None),
        restarts=sum(c.restart or 0 for state in pod.states[-1:] for c in state.containers),
        created=pod.created,
        ended=pod.ended,
    )


def _refused_runs(record_set: RecordSet) -> list[WorkloadRun]:
    """Find the workloads and pods whose creation was refused, so that `ls` shows them too."""
    have_pods = {(pod.namespace, pod.workload_uid or pod.workload) for pod in record_set.pods}
    runs: dict[object, WorkloadRun] = {}
    for record in record_set.unassigned:
        if isinstance(record, Audit) and (record.user or "").startswith(_CONTROLLERS):
            continue
        name = record.workload or record.pod
        if name and (record.namespace, record.workload_uid or name) not in have_pods:
            # A pod can be refused for an invalid name, so its name is not parsed as KIND/NAME.
            kind, _, rest = name.partition("/") if record.workload else ("", "", name)
            target = Target(rest, kind) if kind and rest else Target(name)
            new = WorkloadRun(
                target, record_set, record.namespace, record.cluster, record.workload_uid
            )
            new.is_pod = record.workload is None
            key = record.cluster, record.namespace, record.workload_uid or name
            runs.setdefault(key, new).records.append(record)
    return [run for run in runs.values() if any(map(is_refusal, run.records))]


def _routine_stops(record_set: RecordSet) -> set[ArchivedPod]:
    """Find the pods that were deleted as a matter of course: after a success, or to suspend."""

    def has_deleted_pod(pods: list[ArchivedPod], _: list[Record]) -> bool:
        return any(pod.cause in ("deleted", "unschedulable") for pod in pods)

    verdicts = map(judge_workload, runs_of_workloads(record_set, has_deleted_pod))
    return {pod for verdict in verdicts for pod in (*verdict.cleaned_up, *verdict.suspended)}


def _runs_without_telling_pods(record_set: RecordSet) -> list[WorkloadRun]:
    """Find the runs that wait in a queue with no pod, or that only their owner calls failed."""

    def is_wanted(pods: list[ArchivedPod], records: list[Record]) -> bool:
        states = {report.state for report in reports_in(records)}
        return bool(states - {"running", "succeeded"})

    return [
        run
        for run in runs_of_workloads(record_set, is_wanted)
        if not (any(pod.has_failed for pod in run.pods) or any(map(is_refusal, run.records)))
        and judge_workload(run).basis in ("owner-failure", None if run.pods else "waiting")
    ]


def _run_row(run: WorkloadRun) -> Row:
    verdict = judge_workload(run)
    return Row(
        namespace=run.namespace,
        pod=run.target.name if run.is_pod else None,
        cluster=run.cluster,
        workload=None if run.is_pod else run.title,
        workload_uid=None if run.is_pod else run.uid,
        cause=verdict.cause,
        trouble=verdict.trouble,
        message=workload_message(run, verdict),
        has_failed=(verdict.cause or verdict.trouble) not in (None, "succeeded"),
        created=run.began,
        ended=max(record.time for record in run.records) if verdict.cause else None,
    )


class _RowBuilder:
    """Makes the rows of one request, which diagnoses at most MAX_PODS pods from their logs."""

    def __init__(self, archives: Archives, only_failed: bool, with_diagnoses: bool) -> None:
        self._archives, self._only_failed = archives, only_failed
        self._with_diagnoses, self._logs_left = with_diagnoses, MAX_PODS

    def rows(
        self, record_set: RecordSet, pods: list[ArchivedPod], empty: list[WorkloadRun]
    ) -> list[Row]:
        scope = self._archives.scope
        failures = {p for p in pods if has_failed(p) and p.verdict.subcause != "task-aborted"}
        failures -= _routine_stops(record_set) if failures else set()
        pods = [pod for pod in pods if pod in failures or not self._only_failed]
        pods = [pod for pod in pods if scope.overlaps(pod.created, pod.last_active)]
        failed = [pod for pod in reversed(pods) if self._with_diagnoses and pod in failures]
        diagnoses = diagnose_pods(self._archives, record_set, failed, self._logs_left)
        self._logs_left = max(self._logs_left - sum(map(needs_log, failed)), 0)
        found = [_pod_row(pod, diagnoses.get(pod), pod in failures) for pod in pods]
        found += [row for row in map(_run_row, empty) if scope.overlaps(row.created, row.ended)]
        return [row for row in found if row.has_failed or not self._only_failed]

    def rows_of_part(self, period: Period, part: set[str]) -> list[Row]:
        def is_own(name: str) -> bool:
            # A part's records can include some that belong to another part.
            return name in part or name not in period

        record_set = period.record_set(part)
        pods = [pod for pod in selected_pods(self._archives, record_set) if is_own(pod.name)]
        runs = []
        if not self._archives.scope.filters_pods:
            runs = [*_refused_runs(record_set), *_runs_without_telling_pods(record_set)]
        empty = [run for run in runs if is_own(run.records[0].pod or str(run.target))]
        return self.rows(record_set, pods, empty)


def rows(
    archives: Archives, target: Target | None, only_failed: bool, with_diagnoses: bool = True
) -> list[Row]:
    """List pods, and workloads that never got one, oldest first."""
    builder = _RowBuilder(archives, only_failed, with_diagnoses)
    if target:
        runs = names.require(archives, target)
        pods, empty = [pod for run in runs for pod in run.pods], [r for r in runs if not r.pods]
        found = builder.rows(runs[-1].record_set, pods, empty)
    else:
        period = Period(archives)
        found = [row for part in period.parts() for row in builder.rows_of_part(period, part)]
    return sorted(found, key=lambda row: row.created)
