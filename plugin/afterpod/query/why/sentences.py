"""The sentences for a workload's verdict: what happened, and what to do next."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import assert_never

from afterpod.causes import CAUSES, SUBCAUSES, Cause
from afterpod.history.messages import MAX_QUOTE_CHARACTERS, plural, quoted, verdict_message
from afterpod.history.owner_reports import OwnerReport
from afterpod.history.systems import SYSTEMS
from afterpod.records import Audit, Container, Event, Pod
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.system_rules import system_of
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import WorkloadVerdict

_NO_MEMORY_LIMIT = (
    "Node {node} or the pod as a whole ran out of memory. Give container {container} a memory "
    "request that covers its peak."
)
_POD_MEMORY_LIMIT = (
    "Raise the pod's memory limit (spec.resources) above {memory}, or make its containers use less."
)
_CHILD_KILLED = "Check its results, since a process in it was killed for lack of memory."
# By the shell's conventions. A program is free to mean something else.
_BY_EXIT_CODE: dict[int | None, str] = {
    126: "Exit 126 usually means that a command is not executable: check its mode and its #! line.",
    127: "Exit 127 usually means that a command was not found: check that image {image} has it.",
    135: "SIGBUS often means that /dev/shm is full: mount an emptyDir with medium Memory there.",
    139: "A segmentation fault is usually in native code: check the libraries and drivers.",
}
_KNOWN_DELETER = "{user} deleted it. If that is a controller, look at what it was reacting to."
_QUEUED = "It starts when its queue admits it. Compare its requests with the queue's quota."
_STILL_TRYING = (
    "Fix what the message names (a quota, a service account, a policy or the spec). Its controller "
    "keeps trying, so it then starts by itself: a second submission would run it twice."
)
_UNCONFIRMED = "Check its result in its own system."
_SUSPENDED = "It starts when it is resumed, by a user or by the queue that manages it."
_ABORTED = "It was stopped on purpose, so ask who did that before you submit it again."
_OWNER_FAILED = "No pod explains the failure, so start with its owner's message and the timeline."


def _said(report: OwnerReport) -> str:
    """Quotes a report. A `job` record's message names its object already."""
    record = report.record
    if isinstance(record, Event):
        subject = record.object
        return f"{subject.kind} {subject.name} reports {record.reason}{quoted(record.message)}"
    text, half = " ".join(record.message.split()), MAX_QUOTE_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}"  # it can hold a log


def _waiting_text(verdict: WorkloadVerdict) -> str:
    hold, queue = verdict.owner.hold, verdict.owner.queue
    if verdict.trouble:
        text = f"it was {verdict.trouble} by its queue, and is suspended until it is admitted again"
    elif hold and hold.state == "suspended":
        text = "it is queued, and suspended until it is admitted" if queue else "it is suspended"
    else:
        text = "it is queued"
    return "; ".join([text, *map(_said, queue or filter(None, [hold]))])


def _ending_text(verdict: WorkloadVerdict) -> str | None:
    """What an owner other than a batch Job says about a failure."""
    ending, command = verdict.owner.ending, verdict.owner.command
    if not ending or ending.state == "succeeded":
        return None
    if ending.state == "aborted":
        return f"it was aborted{' at the request of a user' if command else ''}: {_said(ending)}"
    return _said(ending) if verdict.basis == "owner-failure" or not ending.is_of_batch_job else None


def owner_clauses(verdict: WorkloadVerdict) -> str:
    """What the owner adds to a verdict that rests on a pod, after a semicolon."""
    text = _ending_text(verdict) if verdict.basis == "pod" else None
    attempts = len({pod.attempt for pod in verdict.failed if pod.attempt is not None})
    if text and attempts > 1:
        text = f"after {attempts - 1} {'retry' if attempts == 2 else 'retries'}, {text}"
    return f"; {text}" if text else ""


def _about(run: WorkloadRun, pod: ArchivedPod) -> str:
    return verdict_message(pod.verdict, None if run.is_pod else pod.name)


def _basis_text(run: WorkloadRun, verdict: WorkloadVerdict) -> str:
    report = verdict.report.message if verdict.report else ""
    match verdict.basis:
        case "success" if verdict.focus and system_of(run).leader:
            return _about(run, verdict.focus)
        case "success" if len(verdict.succeeded) == 1:
            return _about(run, verdict.succeeded[0])
        case "unconfirmed":
            return "its Job completed, as it does even after a failure: success is not confirmed"
        case "success":
            count = len(verdict.succeeded)
            return f"{plural(count, 'pod')} succeeded" if count else "its owner reports success"
        case "pod":
            assert verdict.focus
            if verdict.cause and run.is_pod and len(verdict.failed) > 1:
                count, text = len(verdict.failed), verdict_message(verdict.focus.verdict)
                return f"the first of {count} failures under this name: {text}"
            if verdict.cause and not run.is_pod and len(run.pods) > 1:
                text = verdict_message(verdict.focus.verdict)
                return f"pod {verdict.focus.name} failed first: {text}"
            return _about(run, verdict.focus)
        case "refusal" if isinstance(verdict.report, Audit):
            return report
        case "refusal":
            what = "not all its pods" if verdict.unfinished else "no pod"
            return f"{what} could be created{quoted(report.removeprefix('Error creating: '))}"
        case "owner-failure":
            return f"{_ending_text(verdict)}{'' if run.pods else '; no failed pod was seen'}"
        case "deletion":
            return "; ".join(
                ["it was deleted, and no pod of it was seen", *map(_said, verdict.owner.queue)]
            )
        case "waiting":
            return _waiting_text(verdict)
        case "pods-unfinished" if len(verdict.unfinished) == 1:
            return _about(run, verdict.unfinished[0])
        case "pods-unfinished":
            running = sum(pod.phase == "Running" for pod in verdict.unfinished)
            return f"{running} of {plural(len(verdict.unfinished), 'unfinished pod')} running"
        case "no-status":
            return "its pods have no status in the archive, so how or whether they ended is unknown"
        case "between-pods":
            return "no pod is running, and its Job has not ended"
        case "no-pods":
            text = "the archive has no status of this pod" if run.is_pod else "it has no pod so far"
            return f"{text}; last event{quoted(report)}"
    assert_never(verdict.basis)


def workload_message(run: WorkloadRun, verdict: WorkloadVerdict) -> str:
    """Words a workload's verdict, with the failures and clean-ups along the way."""
    text = _basis_text(run, verdict) + owner_clauses(verdict)
    if first := verdict.first_failure:
        failed, which = plural(len(verdict.failed), "pod"), f"(first {first.name}: {first.cause})"
        if verdict.cause == "succeeded" and not verdict.was_retried:
            text += f", although {failed} had failed {which}"
        elif verdict.cause == "succeeded":
            text = f"on a retry, after {failed} had failed {which}; {text}"
        elif verdict.cause is None and (verdict.basis, verdict.trouble) != ("waiting", first.cause):
            text += f"; {failed} failed so far {which}"
    if verdict.cleaned_up:
        text += f"; {plural(len(verdict.cleaned_up), 'other pod')} then got deleted"
    return text


def _advice(cause: Cause, pod: ArchivedPod | None, has_memory_limit: bool) -> str | None:
    """The most specific advice that the facts allow, as a template."""
    if cause == "oom-killed" and not has_memory_limit:
        return _NO_MEMORY_LIMIT
    if cause == "oom-killed" and pod and pod.verdict.memory and not pod.verdict.memory.own:
        return _POD_MEMORY_LIMIT
    if pod and pod.verdict.cause == cause:
        verdict = pod.verdict
        if cause == "error" and verdict.exit and verdict.exit.exit_code in _BY_EXIT_CODE:
            return _BY_EXIT_CODE[verdict.exit.exit_code]
        if cause == "succeeded" and any(e.reason == "OOMKilled" for e in pod.exits.values()):
            return _CHILD_KILLED
        if verdict.deleted_by and not verdict.task:
            return _KNOWN_DELETER
        if verdict.subcause and (advice := SUBCAUSES[verdict.subcause].advice):
            return advice
    return CAUSES[cause].advice


def next_step(run: WorkloadRun, verdict: WorkloadVerdict) -> str | None:
    """What the user should do about the cause, or about the trouble of an unfinished run."""
    cause, pod = verdict.cause or verdict.trouble, verdict.focus
    if cause is None and verdict.basis == "waiting":
        hold = verdict.owner.hold
        for pattern, advice in (row for system in SYSTEMS for row in system.advice.items()):
            if any(re.fullmatch(pattern, each.record.reason or "") for each in verdict.owner.queue):
                return advice.format(namespace=run.namespace)
        return (
            _SUSPENDED
            if hold and hold.state == "suspended" and not verdict.owner.queue
            else _QUEUED
        )
    if cause is None:
        return None
    if verdict.basis == "unconfirmed":
        return _UNCONFIRMED
    is_retried = verdict.trouble or (verdict.may_resume and isinstance(verdict.report, Event))
    if verdict.basis == "refusal" and is_retried:
        return _STILL_TRYING
    if pod and pod.verdict.held_by and cause in ("deadline", "deleted"):
        return (SUBCAUSES["sidecar-running"].advice or "").format(container=pod.verdict.held_by)
    if verdict.basis == "owner-failure" and cause in ("deleted", "error", "evicted", "unknown"):
        return _ABORTED if cause == "deleted" else _OWNER_FAILED
    containers = pod.containers if pod else []
    named = [c for c in containers if pod and c.name == pod.verdict.container]
    container = next(iter(named or [c for c in containers if c.type == "main"]), None)
    memory = (container.limits or {}).get("memory") if container else None
    if pod and (in_force := pod.verdict.memory):
        memory = in_force.own or in_force.of_pod
    parts: Sequence[Container | Pod] = containers
    if pod and pod.first and pod.first.requests:
        parts = [pod.first]
    requests = [f"{k}={v}" for c in parts for k, v in (c.requests or {}).items()]
    template = _advice(cause, pod, memory is not None)
    return template and template.format(
        container=container.name if container else (pod and pod.verdict.container) or "?",
        image=container.image if container else "?",
        memory=memory,
        requests=", ".join(requests) or ("none" if containers else "not archived"),
        node=(pod and pod.node) or "?",
        namespace=run.namespace,
        user=pod and pod.deleted_by,
        task=pod and pod.verdict.task,
    )


def logs_command(run: WorkloadRun, pod: ArchivedPod | None, roots: list[str]) -> str:
    """The command line for the full log of the pod or run, ready to paste."""
    is_name_reused = pod and sum(each.name == pod.name for each in run.record_set.pods) > 1
    target = ((is_name_reused and pod.uid) or pod.name) if pod else run.title
    words = ["logs", target, "-n", run.namespace]
    # The kubectl plugin finds the archive by itself, and its path means nothing to the user.
    if plugin := os.environ.get("AFTERPOD_INVOKED_AS"):
        program, _, last_flags = plugin.partition(" {}")  # --server has to follow the verb
        return f"{program} {shlex.join(words)}{last_flags}"
    return shlex.join(["afterpod", *words, *(w for root in roots for w in ("--archive", root))])
