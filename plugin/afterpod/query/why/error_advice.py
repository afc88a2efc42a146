"""The sentences for what the logs add to a verdict: who is to blame, and what to do about it."""

import re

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

# Errors whose usual fix lies in the pod's spec or image. The first that matches is used.
_BY_ERROR = (
    (
        r"(?:CUDA|HIP) out of memory|CUDA_ERROR_OUT_OF_MEMORY|OOM when allocating",
        "The GPU's memory ran out, which the pod's memory limit does not change: use smaller "
        "batches, or a GPU with more memory.",
    ),
    (
        r"OutOfMemoryError: (?:Java heap|GC overhead)|JavaScript heap out of memory",
        "The runtime's own heap is full: raise -Xmx or --max-old-space-size, within the "
        "container's memory limit.",
    ),
    (
        r"/dev/shm|insufficient shared memory|out of shared memory\. Please",
        "A pod's /dev/shm has only 64Mi by default: mount an emptyDir with medium Memory there.",
    ),
    (
        r"No space left on device|Disk quota exceeded",
        "A disk is full: check the size of the volume that it writes to.",
    ),
    (
        r"No module named|Cannot find module|ClassNotFoundException|command not found"
        r"|there is no package called|cannot open shared object file",
        "The program needs something that it cannot find: check that image {image} has it.",
    ),
    (
        r"uncorrectable ECC|fallen off the bus",
        "This is usually a hardware fault: run it on another node, and have node {node} checked.",
    ),
    (
        r"exec format error",
        "Image {image} may be built for another CPU than that of node {node}, or a script lacks "
        "its #! line.",
    ),
)
# `sentences` has advice for these.
_TELLING_EXIT_CODES = (126, 127, 135, 139)


def _culprit_text(blame: Blame, diagnosis: Diagnosis | None) -> str:
    culprit = blame.culprit
    if blame.evidence == "silent":
        return f"pod {culprit.name} probably stalled first, while the others waited for it"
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
    if blames_peer(diagnosis):
        text = "This error only says that another process of the job died or stopped answering."
        if pod.workload and (run.is_pod or run.is_narrowed):
            return f"{text} `why {pod.workload}` looks for that one in all its pods."
        return f"{text} No log shows which: check the other ranks, their nodes and the network."
    image = next((c.image for c in pod.containers if c.name == diagnosis.container), None)
    for pattern, advice in _BY_ERROR:
        if re.search(pattern, diagnosis.message):
            return advice.format(image=image or "?", node=pod.node or "?")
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
    elif diagnosis and cause in ("error", "unknown", "deleted", None):
        advice = _for_error(run, findings, diagnosis)
    elif diagnosis and cause == "deadline":
        advice = "Fix this error before you change the deadline: more time may not help."
    elif stall:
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
