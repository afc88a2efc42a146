"""The sentences for what the logs add to a verdict: who is to blame, and what to do about it."""

from afterpod.diagnosis.known_errors import known_error
from afterpod.history.messages import plural, verdict_message
from afterpod.query.why import sentences
from afterpod.query.why.bad_nodes import SuspectNode
from afterpod.query.why.changes import LastSuccess
from afterpod.query.why.culprits import Blame, Findings, has_failed
from afterpod.query.why.diagnoses import blames_peer
from afterpod.query.why.groups import FailureGroup
from afterpod.query.why.hangs import Stall, stall_advice
from afterpod.records import Diagnosis
from afterpod.runs.workload_runs import WorkloadRun

# `sentences` has advice for these.
_TELLING_EXIT_CODES = (126, 127, 135, 139)


def _culprit_text(blame: Blame, diagnosis: Diagnosis | None) -> str:
    culprit = blame.culprit
    if blame.evidence == "silent":
        return f"pod {culprit.name} probably stalled first, while the others waited for it"
    if blame.witness and (culprit.cause == "deleted" or not has_failed(culprit)):
        where = f" on node {culprit.node}" if culprit.node else ""
        return f"pod {culprit.name}{where} failed first: its launcher says that a rank died there"
    if diagnosis and (culprit.cause == "deleted" or not has_failed(culprit)):
        then = "had not exited when it was deleted" if culprit.ended else "has not exited"
        return (
            f"pod {culprit.name} failed first: it printed the error at {diagnosis.time[11:19]}, "
            f"but {then}"
        )
    if culprit.cause == "succeeded":
        return f"pod {culprit.name} exited with 0 while the others still needed it"
    how = "failed first" if blame.evidence != "own-error" else "probably failed first"
    if culprit is not blame.first_to_end and (culprit.cause == "deleted" or not culprit.ended):
        how = "stopped answering"
    return f"pod {culprit.name} {how}: {verdict_message(culprit.verdict)}"


def message_of(run: WorkloadRun, findings: Findings) -> str:
    """Word the verdict, with the culprit and its victims."""
    verdict, blame = findings.verdict, findings.blame
    text = sentences.workload_message(run, verdict)
    if blame is None or verdict.cause == "succeeded":
        return text
    if verdict.cause and verdict.basis == "pod" and verdict.focus is blame.culprit:
        text = _culprit_text(blame, findings.diagnosis) + sentences.owner_clauses(verdict)
    if not blame.victims:
        return text
    return f"{text}; {plural(len(blame.victims), 'other pod')} only lost contact with a peer"


def _for_error(run: WorkloadRun, findings: Findings, diagnosis: Diagnosis) -> str | None:
    pod = findings.verdict.focus
    assert pod
    if advice := known_error(diagnosis.message, diagnosis.excerpt).advice:
        image = next((c.image for c in pod.containers if c.name == diagnosis.container), None)
        return advice.format(image=image or "?", node=pod.node or "?")
    if blames_peer(diagnosis):
        text = "This error only says that another process of the job died or stopped answering."
        if pod.workload and (run.is_pod or run.is_narrowed):
            return f"{text} `why {pod.workload}` looks for that one in all its pods."
        return f"{text} No log shows which: check the other ranks, their nodes and the network."
    exited = pod.verdict.exit
    is_plain_error = (findings.verdict.cause or findings.verdict.trouble) in ("error", "deleted")
    if is_plain_error and not (exited and exited.exit_code in _TELLING_EXIT_CODES):
        return "Fix this error first: the full log shows what led up to it."
    return None


def advice_of(
    run: WorkloadRun,
    findings: Findings,
    groups: list[FailureGroup],
    stall: Stall | None,
    suspects: list[SuspectNode],
    success: LastSuccess | None,
) -> str | None:
    """Give the most specific next step that the evidence allows."""
    verdict, diagnosis, blame = findings.verdict, findings.diagnosis, findings.blame
    cause = verdict.cause or verdict.trouble
    advice = None
    kill = verdict.focus.verdict.oom_kill if verdict.focus else None
    if kill and cause in ("error", "killed", "deadline", "deleted", None):
        advice = (
            "A program often hangs or fails when one of its processes is killed. Give container "
            f"{kill.spec.name} more memory, or make it use less."
        )
    elif blame and blame.witness and cause in ("error", "killed"):
        advice = (
            f"Look at pod {blame.culprit.name} and its node {blame.culprit.node or '?'}, not at "
            "the launcher. Signal 9 there usually means that the rank ran out of memory."
        )
    elif diagnosis and cause in ("error", "unknown", "deleted", None):
        advice = _for_error(run, findings, diagnosis)
    elif diagnosis and cause == "deadline":
        advice = "Fix this error before you change the deadline: more time may not help."
    elif stall and not (verdict.focus and verdict.focus.verdict.held_by):
        advice = stall_advice(stall, is_deadline=cause == "deadline")
    elif (
        blame and cause == "error" and (blame.evidence == "silent" or blame.culprit.cause != cause)
    ):
        advice = f"Find out what pod {blame.culprit.name} was doing, starting with its last lines."
    steps = [advice or sentences.next_step(run, verdict)]
    if cause not in (None, "succeeded") and sum(not g.is_consequence for g in groups) > 1:
        steps.append("For the other reasons, run `why` on their example pods.")
    if success and any(change.field != "node" for change in success.changes):
        steps.append("It has succeeded before, so check what changed.")
    steps += [f"`why node/{each.node}` shows what else failed on that node." for each in suspects]
    return " ".join(filter(None, steps)) or None
