"""Says whose failure it was and whether to retry, from the tables of causes and of known errors."""

from afterpod.causes import CANCELLED, FAULTS, OWN, UNCLEAR, Cause, Fault
from afterpod.diagnosis.known_errors import known_error
from afterpod.history import reasons
from afterpod.history.exit_verdict import Verdict
from afterpod.runs.rows import DiagnosisAnswer
from afterpod.runs.workload_verdict import WorkloadVerdict

# A program's own error can be what led to these.
_EXPLAINED_BY_ERROR = ("error", "killed", "unknown", "deleted", "deadline", "probe-failed")
# By the shell's conventions, a command that is not executable or was not found.
_BAD_COMMAND = (126, 127)


def fault_of_error(cause: Cause | None, error: DiagnosisAnswer | None) -> Fault | None:
    """What an error in the log shows, or None if the cause says more."""
    if error is None or cause not in _EXPLAINED_BY_ERROR:
        return None
    known = known_error(error.line, error.excerpt)
    if known.blame == "cluster" or (known.blame == "workload" and not error.blames_peer):
        return Fault(known.blame, known.retryable)
    return UNCLEAR if error.blames_peer or cause == "deleted" else None


def fault_of(cause: Cause, verdict: Verdict | None, error: DiagnosisAnswer | None) -> Fault:
    """`verdict` is that of the pod which has this cause, if there is one."""
    if fault := fault_of_error(cause, error):
        return fault
    if verdict is None:
        return FAULTS.get(cause, UNCLEAR)
    if verdict.subcause and verdict.subcause in FAULTS:
        return FAULTS[verdict.subcause]
    if cause == "oom-killed" and verdict.memory and not any(verdict.memory):
        return UNCLEAR  # it had no limit, so another pod may have used up the node's memory
    if cause == "error" and verdict.exit and verdict.exit.exit_code in _BAD_COMMAND:
        return OWN
    return reasons.fault_in(cause, verdict.quote) or FAULTS.get(cause, UNCLEAR)


def was_cancelled(verdict: WorkloadVerdict, has_error: bool) -> bool:
    """Whether someone deleted or aborted the run, which had not failed by itself."""
    owner = verdict.owner
    if owner.ending and owner.ending.state != "aborted":
        return False
    if verdict.cause == "deleted":
        return not has_error
    was_stuck = verdict.focus.verdict.later_stop if verdict.focus else verdict.basis == "refusal"
    return owner.is_deleted and bool(was_stuck)


def fault_of_run(verdict: WorkloadVerdict, error: DiagnosisAnswer | None) -> Fault | None:
    """None if it has succeeded, or is unfinished and in no trouble."""
    cause, focus = verdict.cause or verdict.trouble, verdict.focus
    if cause is None or cause == "succeeded":
        return None
    if verdict.basis == "refusal" and verdict.report:
        return reasons.fault_in(cause, verdict.report.message) or UNCLEAR
    if verdict.basis == "owner-failure" and cause == "evicted":
        return UNCLEAR  # its queue deactivated it, which a user can ask for
    own = focus.verdict if focus and focus.verdict.cause == cause else None
    fault = fault_of(cause, own, error)
    return UNCLEAR if fault == CANCELLED and not was_cancelled(verdict, bool(error)) else fault
