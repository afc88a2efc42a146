"""The sentences for a pod's verdict and state. No code may search or alter them."""

from afterpod.causes import CAUSES, SUBCAUSES, Cause, Subcause
from afterpod.history.evidence import Stop
from afterpod.history.exit_verdict import Verdict
from afterpod.history.resources import MemoryLimit
from afterpod.history.results import SIGNALS
from afterpod.records import Container, Exit, Pod
from afterpod.runtime import times
from afterpod.runtime.settings import size_text

# The whole text is in the record that the quotation came from.
MAX_QUOTE_CHARACTERS = 400
MAX_FAILED_CONTAINERS = 3

_ROLES = {"main": "container", "init": "init container", "sidecar": "sidecar container"}
_NODE_STATES = {"not-ready": "; the node was not ready", "rebooted": "; the node had rebooted"}


def quoted(text: str | None) -> str:
    """`: text` on one line, or nothing."""
    line = " ".join((text or "").split())
    if len(line) > MAX_QUOTE_CHARACTERS:
        line = line[:MAX_QUOTE_CHARACTERS] + "…"
    return f": {line}" if line else ""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def subject(container: Container) -> str:
    return f"{_ROLES.get(container.type, 'debug container')} {container.name}"


def _duration(record: Exit) -> str:
    if not (record.started and record.finished):
        return ""
    seconds = times.seconds_between(record.started, record.finished)
    return f" after {times.duration_text(seconds)}" if seconds >= 1 else " within a second"


def exited(record: Exit) -> str:
    name = SIGNALS.get((record.exit_code or 0) - 128) if record.exit_code != 137 else None
    lines = (record.termination_message or "").strip().splitlines()
    return (
        f"exited with {record.exit_code}"
        + (f" (as after SIG{name})" if name else "")
        + _duration(record)
        + quoted(lines[-1] if lines else None)
    )


def _out_of_memory(memory: MemoryLimit | None) -> str:
    own, of_pod = memory or (None, None)
    if own:
        alternative = f" or the pod's {of_pod}" if of_pod else ""
        return f"was killed for exceeding its {own} memory limit{alternative}"
    if of_pod:
        return f"was killed for exceeding the pod's {of_pod} memory limit"
    return "was killed for lack of memory, with no limit of its own"


def _phrase(cause: Cause | None, subcause: Subcause | None) -> str:
    return (subcause and SUBCAUSES[subcause].phrase) or CAUSES[cause or "unknown"].phrase


def _stop_phrase(stop: Stop) -> str:
    phrase = _phrase(stop.cause, stop.subcause)
    text = phrase.format(quote=quoted(stop.quote), reason=stop.job_reason, node=stop.node)
    return text.removesuffix(".") + _NODE_STATES[stop.node_state] if stop.node_state else text


def clause(verdict: Verdict, pod: str = "the pod") -> str:
    """Words a verdict's own cause, without what came before or after."""
    record, status = verdict.exit, verdict.status
    code = f" (exit {record.exit_code})" if record and record.exit_code is not None else ""
    ending = code + _duration(record) if record else ""
    template = _phrase(verdict.cause, verdict.subcause)
    phrase = template.format(
        quote=quoted(verdict.quote),
        ending=ending,
        reports=f"finished{ending}, but" if record and not record.exit_code else "reports that",
        task=verdict.task,
        exited=record and "{exited}" in template and exited(record),
        out_of_memory=_out_of_memory(verdict.memory),
        stop=verdict.stop and _stop_phrase(verdict.stop),
        node=status and status.node,
        reason=status and status.reason,
    )
    return f"{subject(verdict.spec) if verdict.spec else pod} {phrase}"


def _failure(verdict: Verdict) -> str:
    return clause(verdict) + (f" (run {verdict.restart + 1})" if verdict.restart else "")


def _of_containers(verdict: Verdict) -> str:
    containers = verdict.containers or (verdict,)
    if verdict.cause != "succeeded":
        return "; ".join(map(_failure, containers[:MAX_FAILED_CONTAINERS]))
    restarts = sum(each.restart or 0 for each in containers)
    return "; ".join(map(clause, containers)) + (
        f", after {plural(restarts, 'restart')}" if restarts else ""
    )


def _of_stop(verdict: Verdict, stop: Stop, pod: str) -> str:
    text = f"{pod} {_stop_phrase(stop)}"
    if stop.cause == "deleted":
        text += "," if stop.subcause else ""
        text += " while running" if verdict.had_started else " before any container started"
    for each in verdict.containers:
        if each.spec and each.exit:
            when = "then" if each.stop else "had"
            text += f"; {subject(each.spec)} {when} exited with {each.exit.exit_code}"
    return text + (f"; earlier, {_failure(verdict.earlier)}" if verdict.earlier else "")


def verdict_message(verdict: Verdict, pod_name: str | None = None) -> str:
    """Words a pod's verdict. With `pod_name`, the sentence says which pod it is about."""
    pod, prefix = (f"pod {pod_name}", f"pod {pod_name}: ") if pod_name else ("the pod", "")
    if verdict.stored_message is not None:
        text = prefix + verdict.stored_message
    elif verdict.stop and not verdict.spec:
        text = _of_stop(verdict, verdict.stop, pod)
    elif verdict.spec or verdict.containers:
        text = prefix + _of_containers(verdict)
    elif verdict.status and verdict.cause is None:
        text = pod_state(verdict.status)
    else:
        text = clause(verdict, pod)
    if verdict.subcause == "vanished" and verdict.earlier and verdict.status:
        seen = verdict.earlier
        text += "; when last seen, "
        text += verdict_message(seen) if seen.cause else f"it was {verdict.status.phase}"
    if stop := verdict.later_stop:
        age = times.duration_text(stop.pod_age_seconds)
        text = f"{text.rstrip('.')}; {age} after its creation the pod {_stop_phrase(stop)}"
    if (kill := verdict.oom_kill) and verdict.subcause != "vanished":
        text = f"{text.rstrip('.')}; a process in {subject(kill.spec)} was OOM-killed"
        text += f" (memory limit {kill.limit})" if kill.limit else ""
    if verdict.held_by:
        text = f"{text.rstrip('.')}; only its sidecar {verdict.held_by} kept the pod from ending"
    if verdict.is_from_events:
        text = f"{text.rstrip('.')}; only its Events are archived"
    return text + (f"; {verdict.deleted_by} deleted it" if verdict.deleted_by else "")


def memory_usage(container: Container, oom_kills: int, working_set: int) -> str:
    peak = f", and a working set of up to {size_text(working_set)}" if working_set else ""
    return f"{subject(container)} has had {plural(oom_kills, 'OOM kill')}{peak}"


def _container_state(container: Container) -> str:
    if container.state == "terminated" and container.exit_code is not None:
        return f"{container.name} exited with {container.exit_code} ({container.reason})"
    reason = f" ({container.reason})" if container.reason else ""
    return f"{container.name} {container.state}{reason}"


def pod_state(pod: Pod) -> str:
    if pod.vanished:
        return f"pod {pod.pod} is gone; it was {pod.phase} when last seen"
    if pod.gone:
        return f"pod {pod.pod} was deleted while {pod.phase}"
    sentence = f"pod {pod.pod} is {pod.phase}"
    if reasons := [reason for reason in (pod.reason, pod.unscheduled, pod.disruption) if reason]:
        sentence += f" ({', '.join(reasons)})"
    if pod.node:
        sentence += f" on {pod.node}"
    if pod.node_not_ready:
        sentence += " (not ready)"
    if pod.deleting:
        sentence += " and being deleted"
    states = [_container_state(container) for container in pod.containers if container.state]
    return sentence + quoted(", ".join(states) or pod.status_message or pod.unscheduled_message)
