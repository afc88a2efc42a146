"""Reads how a ClearML task ended from its pod's log, since the pod exits with 0 in any case.

The lines are those of clearml-agent 3.0.3, in `commands/worker.py`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from afterpod.causes import Cause, Subcause
from afterpod.records import Exit

WORKLOAD_PREFIX = "clearml/"
# The agent prints a few lines after its verdict, and a user's own script can add more.
CLOSING_LINES = 50
# How long after a pod's end its last lines may still be on their way to the archive.
LATE_LINES_SECONDS = 60
AGENT_LABELS = frozenset({"CLEARML", "clearml-agent-queue"})

_DONE = re.compile(
    r"DONE: Running task '(?P<task>[^']+)'(?:, exit status (?P<status>-?\d{1,9})| \(user aborted\))"
)
# It has no newline, so it ends the log or runs into the agent's next line. A task can quote it.
_PROCESS_FAILED = re.compile(r"Process failed, exit code (?P<status>-?\d{1,9})(?=Running task '|$)")
# The agent could not run, or was killed before it could report.
_AGENT_FAILED = re.compile(
    r"clearml_agent: ERROR: .*|.*No module named '?clearml_agent.*|.*\d Killed .*clearml_agent.*"
)
_INTERRUPTED = (-2, 254)
# A negative status is Linux's number for a signal.
_SIGNALS = {
    -4: "SIGILL",
    -6: "SIGABRT",
    -7: "SIGBUS",
    -9: "SIGKILL",
    -11: "SIGSEGV",
    -15: "SIGTERM",
}
_KILLED = (-9, 137, 247)


def reported_status(workload: str, lines: Sequence[str]) -> int | None:
    """The task's exit status, if the agent gives it in these last lines of the log."""
    for line in reversed(lines):
        if (done := _DONE.search(line)) and done["task"].lower() in workload:
            return int(done["status"] or _INTERRUPTED[0])
    for from_end, line in enumerate(reversed(lines)):
        failed = _PROCESS_FAILED.match(line)
        if failed and (from_end == 0 or failed.end() < len(line)):
            return int(failed["status"])
    return None


def status_line(workload: str, status: int) -> str:
    """The agent's line for a status, to stand in for a log that has expired."""
    return f"DONE: Running task '{workload.removeprefix(WORKLOAD_PREFIX)}', exit status {status}"


class TaskEnding(NamedTuple):
    cause: Cause
    subcause: Subcause | None = None
    quote: str | None = None


def _by_status(status: int, was_oom_killed: bool) -> TaskEnding | None:
    quote = f"exit status {status}" + (f" ({_SIGNALS[status]})" if status in _SIGNALS else "")
    if status == 0:
        return None
    if status in _INTERRUPTED:
        return TaskEnding("deleted", "task-aborted")
    if was_oom_killed:
        return TaskEnding(
            "oom-killed", "task-oom" if status in _KILLED else "task-child-oom", quote
        )
    if status in _KILLED:
        return TaskEnding("killed", "task-killed", quote)
    return TaskEnding("error", "task-failed", quote)


def task_ending(workload: str, exited: Exit, lines: Sequence[str]) -> TaskEnding | None:
    """How the task ended in a container that exited with 0. None if the agent reports success."""
    was_oom_killed = exited.reason == "OOMKilled"
    if (status := reported_status(workload, lines)) is not None:
        return _by_status(status, was_oom_killed)
    if was_oom_killed:
        return TaskEnding("oom-killed", "task-oom-unconfirmed")
    if error := next(filter(None, map(_AGENT_FAILED.fullmatch, reversed(lines))), None):
        return TaskEnding("error", "task-failed", error[0])
    return TaskEnding("succeeded", "task-unconfirmed")
