"""Decides when a run's `diagnosis`, `outcome` and `stuck` records are due, and makes them.

The verdicts and errors are those of `why`. A record that the archive has already is not made again,
unless later lines correct it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from afterpod.history.messages import verdict_message
from afterpod.history.results import LATE_LINES_SECONDS
from afterpod.query.archives import Archives
from afterpod.query.logs import completeness
from afterpod.query.recent_runs import is_service, load_runs, uids_of
from afterpod.query.summaries import exit_code_of
from afterpod.query.why.culprits import Findings, has_failed, investigate
from afterpod.query.why.diagnoses import (
    diagnose_pods,
    needs_log,
    newest_lines,
    stored_diagnosis,
)
from afterpod.query.why.error_advice import message_of
from afterpod.records import Job, Outcome, Pod, Record, Stuck
from afterpod.runs.faults import was_cancelled
from afterpod.runs.pods import CLOCK_SLACK_SECONDS, ArchivedPod
from afterpod.runs.record_set import RecordSet
from afterpod.runs.requested_time import requested_time
from afterpod.runs.settling import (
    end_of,
    settling_seconds,
    stuck_pods,
    stuck_since,
)
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import WorkloadVerdict, judge_workload
from afterpod.runtime import times

# Without a seal, a log that reaches the container's exit counts as whole after this long.
FLUSH_SECONDS = 10
# A log with no seal is read again for this long, in case its sender was behind.
LAST_LOOK_SECONDS = 600
# A container in a crash loop can happen to be running when it is looked at.
CRASH_RECHECK_SECONDS = 30


class Patience(NamedTuple):
    """How long to wait, in seconds. `None` in its place means that nothing more will arrive."""

    started: str  # when the writer did: senders could deliver nothing before
    lines: float
    retry: float
    stuck: float


class Subject(msgspec.Struct, omit_defaults=True, gc=False):
    """What is open about a workload or a bare pod. It is saved in the writer's state."""

    changed: str = ""  # when the latest of these was noticed
    failed: set[str] = set()  # uids of pods that may need a diagnosis
    ended: set[str] = set()  # uids of pods and owners
    deleted: set[str] = set()  # uids of owners
    troubled: set[str] = set()  # uids of pods and owners that may be stuck

    @property
    def uids(self) -> set[str]:
        return self.failed | self.ended | self.deleted | self.troubled


class Conclusions(NamedTuple):
    records: list[Record]
    # The subjects that are still open, each with the seconds until it is worth another look.
    pending: dict[str, tuple[Subject, float]]
    sizes: dict[str, int]  # each subject's number of pods


def _is_about(record: Record, run: WorkloadRun) -> bool:
    if run.is_pod:
        return record.workload is None and record.uid == run.pods[0].uid
    place = record.cluster, record.workload, record.workload_uid
    return place == (run.cluster, run.title, run.uid)


def _keeps_crashing(pod: ArchivedPod, since: str) -> bool:
    crashes = (e for e in pod.exits.values() if e.restart and e.exit_code != 0)
    return pod.is_live and any(crash.time >= since for crash in crashes)


class _Review:
    """One look at the open subjects of a namespace."""

    def __init__(self, archives: Archives, runs: list[WorkloadRun], patience: Patience | None):
        self._archives, self._patience = archives, patience
        self._now = times.now()
        self.records: list[Record] = []
        self._earlier: dict[str | None, list[Record]] = defaultdict(list)
        for record in runs[0].record_set.conclusions if runs else ():
            self._earlier[record.workload or record.uid].append(record)
        self._last_line: dict[str | None, str] = {}
        self._logs: dict[ArchivedPod, completeness.Completeness] = {}
        self._awaited: dict[ArchivedPod, float] = {}

    def _left(self, seconds: float, since: str, subject: Subject) -> float:
        """What remains of a wait. The cluster's clock can be ahead of ours."""
        if self._patience is None:
            return 0
        since = max(min(since, subject.changed), self._patience.started)
        return seconds - times.seconds_between(since, self._now)

    def _is_closed(self, pod: ArchivedPod) -> bool:
        """Whether no more of its log will come. A seal can arrive before its lines."""
        return self._logs[pod].status in ("complete", "none") or self._logs[pod].is_final

    def _lines_wait(self, pod: ArchivedPod, subject: Subject) -> float:
        ended = pod.ended or self._now
        if self._patience is None or self._is_closed(pod):
            return 0
        if pod.verdict.is_unconfirmed:
            return self._left(LATE_LINES_SECONDS, ended, subject)
        exited = pod.verdict.exit.finished if pod.verdict.exit else None
        last = self._last_line.get(pod.uid, "")
        reaches_exit = last >= times.shifted(exited or ended, -CLOCK_SLACK_SECONDS)
        seconds = self._patience.lines
        return self._left(min(seconds, FLUSH_SECONDS) if reaches_exit else seconds, ended, subject)

    def diagnose(self, pods: dict[ArchivedPod, Subject], record_set: RecordSet) -> None:
        """Diagnose those of the pods whose lines have arrived, or have been waited for."""
        failed = [pod for pod in pods if has_failed(pod) and needs_log(pod)]
        unsure = [*failed, *(pod for pod in pods if pod.verdict.is_unconfirmed)]
        self._logs = completeness.check(self._archives, record_set, unsure) if unsure else {}
        for line in newest_lines(self._archives, record_set, failed):
            self._last_line[line.uid] = max(line.time, self._last_line.get(line.uid, ""))
        self._awaited = {pod: self._lines_wait(pod, pods[pod]) for pod in unsure}
        # Where the log is kept elsewhere, a query can do better than the termination message.
        ready = [
            pod
            for pod in failed
            if self._awaited[pod] <= 0
            and (pod.uid in self._last_line or self._logs[pod].status == "complete")
        ]
        for pod, found in diagnose_pods(self._archives, record_set, ready, len(ready)).items():
            stored = stored_diagnosis(pod)
            if not stored or (stored.time, stored.signature) != (found.time, found.signature):
                found.is_final = self._logs[pod].status == "complete"
                pod.add([found])
                self.records.append(found)

    def _next_look(self, pod: ArchivedPod, subject: Subject) -> float:
        """Seals and lines can be in another writer's files, so they are polled for."""
        waited = times.seconds_between(subject.changed or self._now, self._now)
        if (wait := self._awaited[pod]) > 0:
            return min(wait, 1 + waited / 4)
        if self._is_closed(pod):
            return 0
        left = self._left(LAST_LOOK_SECONDS, pod.ended or self._now, subject)
        return min(left, FLUSH_SECONDS + 3 * waited)

    def waits(self, run: WorkloadRun, subject: Subject, rest: Subject) -> Iterator[float]:
        """Make the records that are due. Add what is not to `rest`, and yield when to return."""
        uids, lines_wait = uids_of(run), 0.0
        for pod in filter(self._awaited.__contains__, run.pods):
            lines_wait = max(lines_wait, self._awaited[pod])
            if pod.uid and (wait := self._next_look(pod, subject)) > 0:
                rest.failed.add(pod.uid)
                yield wait
        verdict = judge_workload(run)
        retry = self._patience.retry if self._patience else 0
        seconds = settling_seconds(run, verdict, retry, awaits_log=False)  # `lines_wait` has that
        # An owner that was deleted after its ending has had its outcome.
        may_end = uids & subject.ended or (uids & subject.deleted and not verdict.owner.ending)
        earlier = [record for record in self._earlier_of(run) if isinstance(record, Outcome)]
        if seconds is None or is_service(run.title):
            pass
        elif may_end and _needs_outcome(run, earlier):
            wait = max(self._left(seconds, end_of(run, verdict), subject), lines_wait)
            if wait > 0:
                rest.ended |= subject.ended & uids
                rest.deleted |= subject.deleted & uids
                yield wait
            else:
                self.records.append(self._outcome(run))
        elif earlier and lines_wait <= 0 and uids & subject.failed:
            self._correct(run, earlier[-1])
        if uids & subject.troubled and (wait := self._check_stuck(run, verdict)) > 0:
            rest.troubled |= subject.troubled & uids
            yield wait

    def _correct(self, run: WorkloadRun, earlier: Outcome) -> None:
        """Write the outcome again, if lines that came after it have changed it."""
        if len(run.pods) != sum(earlier.pod_counts.values()):
            return  # it was started again, or some of its records have gone
        outcome = self._outcome(run)
        if _gist_of(outcome) != _gist_of(earlier):
            outcome.corrects = earlier.cause
            self.records.append(outcome)

    def _earlier_of(self, run: WorkloadRun) -> list[Record]:
        key = run.pods[0].uid if run.is_pod else run.title
        return [record for record in self._earlier[key] if _is_about(record, run)]

    def _outcome(self, run: WorkloadRun) -> Outcome:
        findings = investigate(self._archives, run)
        verdict = findings.verdict
        ended = end_of(run, verdict)
        read = {pod.uid: result for pod in run.pods if pod.uid and (result := pod.task_result())}
        return Outcome(
            time=ended,
            message=message_of(run, findings),
            cause=verdict.cause or "unknown",
            first_failure=verdict.first_failure.uid if verdict.first_failure else None,
            pod_counts=dict(Counter(pod.cause or "unfinished" for pod in run.pods)),
            started=run.began,
            ended=ended,
            is_unconfirmed=verdict.is_unconfirmed,
            task_results={uid: result.kind for uid, result in read.items()},
            task_statuses={uid: r.status for uid, r in read.items() if r.status is not None},
            cancelled=was_cancelled(verdict, findings.diagnosis is not None),
            gpu_seconds=round(requested_time(run.pods).at(ended)[0]),
            **_shared_fields(run, findings),
        )

    def _check_stuck(self, run: WorkloadRun, verdict: WorkloadVerdict) -> float:
        """Make a `stuck` record if it is due. Otherwise return the seconds until it may be."""
        if not (self._patience and self._patience.stuck):
            return 0
        if (since := stuck_since(run, verdict)) is None:
            recently = times.shifted(self._now, -self._patience.stuck)
            return CRASH_RECHECK_SECONDS * any(_keeps_crashing(pod, recently) for pod in run.pods)
        reported = (r for r in self._earlier_of(run) if isinstance(r, Stuck))
        # One from the future was written while the clock was ahead.
        if any((r.time if r.time <= self._now else r.since) >= since for r in reported):
            return 0
        if (wait := self._patience.stuck - times.seconds_between(since, self._now)) > 0:
            return wait
        findings = investigate(self._archives, run)
        pod, stuck = findings.verdict.focus, stuck_pods(run)
        text = verdict_message(pod.verdict, pod.name) if pod in stuck and pod else None
        self.records.append(
            Stuck(
                time=self._now,
                message=text or message_of(run, findings),
                trouble=verdict.trouble or verdict.cause or "unknown",
                since=since,
                stuck_pods=len(stuck),
                **_shared_fields(run, findings),
            )
        )
        return 0


def _needs_outcome(run: WorkloadRun, earlier: list[Outcome]) -> bool:
    if not run.pods and not any(isinstance(r, Job) for r in run.records[:-1]):
        return False  # its other records have expired, or were purged
    return all(
        # It was started again.
        len(run.pods) > sum(record.pod_counts.values())
        and run.pods[-1].created[:19] >= record.time[:19]
        for record in earlier
    )


def _gist_of(outcome: Outcome) -> object:
    """It has no text, since a stored record's is redacted."""
    error = outcome.diagnosis or {}
    return outcome.cause, outcome.is_unconfirmed, error.get("uid"), error.get("time")


def _shared_fields(run: WorkloadRun, findings: Findings) -> dict[str, Any]:
    """The record names the pod that it quotes, so that a purge of that pod removes it."""
    verdict = findings.verdict
    pod = verdict.focus if run.is_pod or verdict.cause != "succeeded" else None
    asking = [*(pod.first for pod in run.pods), *run.records]
    notify = {name for each in asking if isinstance(each, Pod | Job) for name in each.notify or ()}
    return {
        "notify": sorted(notify) or None,
        "namespace": run.namespace,
        "cluster": run.cluster,
        "workload": None if run.is_pod else run.title,
        "workload_uid": run.uid,
        "pod": pod and pod.name,
        "uid": pod and pod.uid,
        "node": pod and pod.node,
        "exit_code": exit_code_of(pod) if pod else None,
        "diagnosis": msgspec.to_builtins(findings.error),
        **(fault._asdict() if (fault := findings.fault) else {}),
    }


def conclude(
    roots: Sequence[Path],
    namespace: str,
    subjects: Mapping[str, Subject],
    patience: Patience | None,
    warn: Callable[[str], None],
) -> Conclusions:
    """Make the records that are due for these workloads and bare pods, by name and by uid."""
    names = {uid: name for name, subject in subjects.items() for uid in subject.uids}
    archives, runs = load_runs(roots, namespace, subjects, set(names), warn)
    review = _Review(archives, runs, patience)
    result = Conclusions(review.records, {}, {})
    # A RayJob's run is known by several names.
    by_run = {run: sorted({names[uid] for uid in uids_of(run) if uid in names}) for run in runs}
    merged = {run: _merged([subjects[name] for name in own]) for run, own in by_run.items()}
    pods = {
        p: each
        for run, each in merged.items()
        for p in run.pods
        if p.uid in each.failed and (p.end or not patience)
    }
    if pods:
        review.diagnose(pods, runs[0].record_set)
    for run, subject in merged.items():
        name, rest = by_run[run][0], Subject(subject.changed)
        result.sizes[name] = result.sizes.get(name, 0) + len(run.pods)
        if waits := list(review.waits(run, subject, rest)):
            other, wait = result.pending.get(name, (rest, min(waits)))
            result.pending[name] = _merged([rest, other]), min(wait, *waits)
    return result


def _merged(subjects: list[Subject]) -> Subject:
    if len(subjects) == 1:
        return subjects[0]
    return Subject(
        max(each.changed for each in subjects),
        {uid for each in subjects for uid in each.failed},
        {uid for each in subjects for uid in each.ended},
        {uid for each in subjects for uid in each.deleted},
        {uid for each in subjects for uid in each.troubled},
    )
