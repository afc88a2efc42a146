"""Corrects a workload's verdict by its pods' logs: the first pod to exit is often only a victim."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from afterpod.causes import Fault
from afterpod.diagnosis.culprit import CulpritEvidence, JobMember, pick_culprit
from afterpod.diagnosis.peers import Peer
from afterpod.query.archives import Archives
from afterpod.query.why.diagnoses import diagnose_pods, diagnosis_answer, reported_error
from afterpod.records import Diagnosis
from afterpod.runs.faults import fault_of_run
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.rows import DiagnosisAnswer
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import WorkloadVerdict, first_to_fail, judge_workload


class Blame(NamedTuple):
    culprit: ArchivedPod
    evidence: CulpritEvidence
    victims: list[ArchivedPod]  # their errors only report the loss of a peer
    first_to_end: ArchivedPod
    witness: ArchivedPod | None  # an MPI launcher, which reports that a rank died in the culprit


class Findings(NamedTuple):
    """A run's verdict with what its logs add."""

    verdict: WorkloadVerdict
    diagnoses: dict[ArchivedPod, Diagnosis]
    firsts: set[ArchivedPod]  # the first failure of each attempt
    victims: set[ArchivedPod]  # of all attempts
    blame: Blame | None = None  # for the verdict's first failure

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The run's own: that of the pod to look at. A victim's error is no substitute."""
        focus = self.verdict.focus
        if focus is None or self.verdict.cause == "succeeded":
            return None
        if self.blame and self.blame.witness and focus is self.blame.culprit:
            return self.diagnoses.get(focus) or self.diagnoses[self.blame.witness]
        is_straggler = self.blame and self.blame.culprit is focus and focus in self.victims
        return None if is_straggler else self.diagnoses.get(focus)

    @property
    def error(self) -> DiagnosisAnswer | None:
        """`diagnosis` as answers show it."""
        focus = self.verdict.focus
        return self.answer_for(focus) if focus and self.diagnosis else None

    @property
    def fault(self) -> Fault | None:
        return fault_of_run(self.verdict, self.error)

    def answer_for(self, pod: ArchivedPod) -> DiagnosisAnswer | None:
        if self.blame and self.blame.witness and pod is self.blame.culprit is self.verdict.focus:
            return diagnosis_answer(self.diagnosis)
        return diagnosis_answer(self.diagnoses.get(pod), is_victim=pod in self.victims)


def has_failed(pod: ArchivedPod) -> bool:
    """Whether `--failed` selects it: it did not succeed, or is stuck or failing now."""
    return (pod.has_failed and not pod.was_replaced) or pod.trouble is not None


def _hosts(pod: ArchivedPod) -> tuple[str, ...]:
    return tuple(filter(None, (pod.name, pod.first.hostname if pod.first else None)))


def _addresses(pod: ArchivedPod) -> tuple[str, ...]:
    return tuple({ip for state in pod.states for ip in state.ips or ()})


def _with_real_peers(found: dict[ArchivedPod, Diagnosis]) -> dict[ArchivedPod, Diagnosis]:
    """A pod that cannot reach itself is nobody's victim, so its error names no peer."""
    for pod, record in found.items():
        peer = record.peer or {}
        # Other errors give the address of their own end of the connection too.
        is_connect = "connect to" in record.message.lower()
        is_own_address = is_connect and peer.get("address") in _addresses(pod)
        if is_own_address or str(peer.get("host")).partition(".")[0] in _hosts(pod):
            found[pod] = msgspec.structs.replace(record, peer=None)
    return found


def _blame(
    pods: list[ArchivedPod], first: ArchivedPod, diagnoses: dict[ArchivedPod, Diagnosis]
) -> Blame | None:
    """Ask the engine which of the pods that ran together with `first` broke the job."""
    together = {p.uid: p for p in pods if p.uid and (p is first or p.created <= first.verdict.time)}
    if len(together) < 2 or not any(diagnoses[p].peer for p in together.values() if p in diagnoses):
        return None
    members = [
        JobMember(
            uid,
            error.time if error else pod.verdict.time if pod.ended or pod.trouble else None,
            has_error=error is not None,
            peer=msgspec.convert(error.peer, Peer) if error and error.peer else None,
            rank=error.rank if error else None,
            failed=pod is first or (has_failed(pod) and pod.cause not in ("deleted", "deadline")),
            succeeded=pod.cause == "succeeded",
            names=(*_addresses(pod), *_hosts(pod)),
            replica=pod.index,
        )
        for uid, pod in together.items()
        for error in [diagnoses.get(pod)]
    ]
    if not (culprit := pick_culprit(members)):
        return None
    victims = [together[uid] for uid in culprit.victims]
    witness = next((pod for pod in victims if (diagnoses[pod].peer or {}).get("died")), None)
    return Blame(together[culprit.uid], culprit.basis, victims, first, witness)


def _corrected(verdict: WorkloadVerdict, blame: Blame) -> WorkloadVerdict:
    culprit, first = blame.culprit, blame.first_to_end
    corrected = verdict._replace(first_failure=culprit)
    if verdict.focus is first:
        corrected = corrected._replace(focus=culprit)
    # A culprit that the controller cleaned up was not the victim of that deletion.
    if verdict.cause == first.cause and culprit.has_failed and culprit.cause != "deleted":
        corrected = corrected._replace(cause=culprit.cause)
    return corrected


def _attempts(run: WorkloadRun, verdict: WorkloadVerdict) -> dict[ArchivedPod, list[ArchivedPod]]:
    """Map the first pod to fail in each failed attempt to that attempt's pods."""
    if verdict.first_failure is None:
        return {}
    attempts: dict[int | None, list[ArchivedPod]] = defaultdict(list)
    for pod in run.pods:
        attempts[pod.attempt].append(pod)
    firsts = {verdict.first_failure: attempts.pop(verdict.first_failure.attempt, [])}
    if verdict.cause == "succeeded" and run.pods:
        attempts.pop(run.pods[-1].attempt, None)
    for pods in attempts.values():
        if first := first_to_fail(run, [p for p in pods if p.has_failed and not p.was_replaced]):
            firsts[first] = pods
    return firsts


def investigate(archives: Archives, run: WorkloadRun) -> Findings:
    """Judge a run, diagnose its failed pods, and tell the culprit from its victims."""
    return findings_of(
        run, judge_workload(run), lambda pods: diagnose_pods(archives, run.record_set, pods)
    )


def findings_of(
    run: WorkloadRun,
    verdict: WorkloadVerdict,
    diagnose: Callable[[list[ArchivedPod]], dict[ArchivedPod, Diagnosis]],
) -> Findings:
    focus = verdict.focus
    failed = [p for p in run.pods if has_failed(p) or (p is focus and not p.is_watched)]
    failed.sort(key=lambda pod: (pod is not focus, pod.verdict.time))
    diagnoses = _with_real_peers(diagnose(failed))
    if any(record.peer for record in diagnoses.values()):  # the culprit may still be exiting
        live = [pod for pod in run.pods if pod.is_live and not pod.trouble]
        diagnoses |= _with_real_peers(diagnose(live))
    ending = verdict.owner.ending
    if focus and focus not in diagnoses and verdict.cause == "error" and ending:  # noqa: SIM102
        if ending.state == "crashed" and (quoted := reported_error(focus, ending.record.message)):
            diagnoses[focus] = quoted
    findings = Findings(verdict, diagnoses, set(), set())
    for first, pods in _attempts(run, verdict).items():
        blame = None if run.is_pod else _blame(pods, first, diagnoses)
        findings.firsts.add(blame.culprit if blame else first)
        if blame is None:
            continue
        findings.victims.update(blame.victims)
        if blame.culprit not in diagnoses:  # among many pods, less of its log may have been read
            diagnoses |= _with_real_peers(diagnose([blame.culprit]))
        own = diagnoses.get(blame.culprit)
        if own and blame.evidence == "silent":  # it came late, and found the others gone
            findings.victims.add(blame.culprit)
        if first is verdict.first_failure:
            findings = findings._replace(verdict=_corrected(verdict, blame), blame=blame)
    return findings
