"""The `message` of records: sentences that say what to look at."""

import signal

from afterpod.records import Container, Exit, Pod
from afterpod.runtime import times

# A quotation in a sentence. The whole text is in the record that it came from.
MAX_QUOTE_CHARACTERS = 400

# Linux's numbers, whatever system the sentence is made on.
_SIGNALS = {
    128 + number: name
    for number, name in {4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV"}.items()
} | {128 + signal.SIGTERM: "SIGTERM"}
_ROLES = {"main": "container", "init": "init container", "sidecar": "sidecar container"}


def quoted(text: str | None) -> str:
    """`: text` on one line, or nothing."""
    line = " ".join((text or "").split())
    if len(line) > MAX_QUOTE_CHARACTERS:
        line = line[:MAX_QUOTE_CHARACTERS] + "…"
    return f": {line}" if line else ""


def subject(container: Container) -> str:
    return f"{_ROLES.get(container.type, 'debug container')} {container.name}"


def after(run: Exit) -> str:
    if not (run.started and run.finished):
        return ""
    seconds = times.seconds_between(run.started, run.finished)
    return f" after {times.duration_text(seconds)}" if seconds >= 1 else " within a second"


def code(run: Exit) -> str:
    return "" if run.exit_code is None else f" (exit {run.exit_code})"


def exited(run: Exit) -> str:
    usual = _SIGNALS.get(run.exit_code or 0)
    lines = (run.termination_message or "").strip().splitlines()
    return (
        f"exited with {run.exit_code}"
        + (f" (as after {usual})" if usual else "")
        + after(run)
        + quoted(lines[-1] if lines else None)
    )


def out_of_memory(container: Container) -> str:
    if limit := (container.limits or {}).get("memory"):
        return f"was killed for exceeding its {limit} memory limit"
    return "was killed for lack of memory, with no limit of its own"


def state_of(container: Container) -> str:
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
    if pod.deleting:
        sentence += " and being deleted"
    states = [state_of(container) for container in pod.containers if container.state]
    return sentence + quoted(", ".join(states) or pod.status_message or pod.unscheduled_message)
