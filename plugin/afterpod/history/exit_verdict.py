"""The `Verdict`, and how one run of one container is judged. `pod_verdict` builds on it."""

from typing import NamedTuple

from afterpod.causes import Cause, Subcause
from afterpod.history import probes, reasons, results
from afterpod.history.evidence import SIGNAL_EXITS, Evidence, Stop
from afterpod.history.resources import MemoryLimit
from afterpod.history.systems import SYSTEMS
from afterpod.history.systems.definitions import Meaning
from afterpod.records import Container, Exit, OwnerState, Pod, ResultKind
from afterpod.runtime import times

# A postStart hook that takes longer than this to fail is rare.
HOOK_SECONDS = 30
# Kubelet can report on its pods this long before it reports the reboot.
BOOT_SECONDS = 20

_EXIT_REASONS = dict(row for system in SYSTEMS for row in system.exit_reasons.items())
_OWNER_RESULTS: dict[OwnerState, ResultKind] = {
    "succeeded": "succeeded",
    "crashed": "error",
    "aborted": "deleted",
}


class OomKill(NamedTuple):
    """A process was killed for lack of memory, but that is not what ended the pod."""

    spec: Container
    limit: str | None


class Verdict(NamedTuple):
    """How a pod, or one run of a container, ended. A rule sets only the facts that it has."""

    cause: Cause | None  # for a pod that has not ended: its current trouble, if any
    time: str  # when the cause took effect
    subcause: Subcause | None = None
    quote: str | None = None  # Kubernetes' own message
    spec: Container | None = None  # the container that it is about
    exit: Exit | None = None
    status: Pod | None = None  # the pod's status, where the verdict rests on that
    containers: tuple["Verdict", ...] = ()  # of each container that it rests on
    stop: Stop | None = None  # what ended it from outside
    had_started: bool = False  # whether any container had, by that stop
    earlier: "Verdict | None" = None  # a failure before the stop, or the state last seen
    later_stop: Stop | None = None  # came when the pod was already failing or stuck
    deleted_by: str | None = None  # the user, from the audit log
    stored_message: str | None = None  # where only the `end` record is left
    memory: MemoryLimit | None = None  # for an OOM kill
    oom_kill: OomKill | None = None
    is_from_events: bool = False  # the archive has no status of the pod
    task: str | None = None  # what its system calls the work, if the verdict is up to its log
    held_by: str | None = None  # a helper that ran on after the work had ended

    @property
    def is_unconfirmed(self) -> bool:
        """Whether a line that is not in the archive can change it."""
        return self.subcause in ("task-unconfirmed", "task-oom-unconfirmed", "task-unfinished")

    @property
    def container(self) -> str | None:
        return self.spec.name if self.spec else None

    @property
    def restart(self) -> int | None:
        return self.exit.restart if self.exit else None

    @property
    def is_about_sidecar(self) -> bool:
        return self.spec is not None and self.spec.type == "sidecar"


class _ContainerEnding(NamedTuple):
    cause: Cause | None
    subcause: Subcause | None = None
    quote: str | None = None
    task: str | None = None


def judge_exit(evidence: Evidence, exited: Exit) -> Verdict:
    """Judges one run of one container."""
    known: Verdict | None = evidence.exit_verdicts.get(run := (exited.container, exited.restart))
    if known and known.exit is exited:
        return known
    spec, time = evidence.spec(exited.container), exited.finished or exited.time
    stop = None if evidence.ended_before_stop(exited) else evidence.stop
    cause, subcause, quote, task = _ending_of(evidence, exited, spec, stop)
    if cause:
        subcause = reasons.refined(Meaning(cause, subcause), quote).subcause
    memory = evidence.memory_limit(exited) if exited.reason == "OOMKilled" else None
    verdict = evidence.exit_verdicts[run] = Verdict(
        cause,
        time,
        subcause,
        quote,
        spec,
        exited,
        evidence.last,
        stop=stop,
        memory=memory,
        task=task,
    )
    return verdict


def _ending_of(
    evidence: Evidence, exited: Exit, spec: Container, stop: Stop | None
) -> _ContainerEnding:
    if probe := probes.announced_probe_kill(evidence, exited):
        return _ContainerEnding("probe-failed", quote=probe.message)
    if stop:
        return _ContainerEnding(stop.cause, "stopped-with-pod")
    if exited.reason in reasons.START_FAILURES:
        return _ContainerEnding("start-error", quote=exited.termination_message)
    if exited.exit_code == 0 and (ending := _result_behind(evidence, exited)):
        return ending
    if exited.reason in _EXIT_REASONS:
        return _ContainerEnding(*_EXIT_REASONS[exited.reason])
    if exited.reason == "OOMKilled":
        if exited.exit_code == 0:
            return _ContainerEnding("succeeded", "child-oom-ignored")
        return _ContainerEnding("oom-killed", None if exited.exit_code == 137 else "child-oom")
    if loss := _lost_with_node(evidence, exited):
        return _ContainerEnding("node-lost", *loss)
    if exited.reason in reasons.STATUS_LOST:
        return _ContainerEnding("unknown", "status-lost")
    if spec.type == "sidecar" and _outlived_main_containers(evidence, exited):
        return _ContainerEnding(None, "sidecar-shutdown")
    killings = evidence.events_during(exited, "Killing")
    planned = [event for event in killings if reasons.PLANNED_RESTART.search(event.message)]
    if planned or exited.reason == reasons.RESTARTING_ALL:
        return _ContainerEnding(
            None, "restarted-in-place", planned[-1].message if planned else None
        )
    if hook := _failed_hook(evidence, exited):
        return _ContainerEnding("start-error", *hook)
    if probe := probes.inferred_probe_kill(evidence, exited):
        return _ContainerEnding("probe-failed", "probe-inferred", probe.message)
    if exited.exit_code in SIGNAL_EXITS and evidence.events_during(exited, "SandboxChanged"):
        return _ContainerEnding("killed", "sandbox-changed")
    if probe := probes.repeated_probe_kill(evidence, exited):
        return _ContainerEnding("probe-failed", "earlier-probe", probe.message)
    if exited.exit_code == 137 or (exited.exit_code == 143 and killings):
        return _ContainerEnding("killed", "killed-by-kubelet" if killings else None)
    return _ContainerEnding("succeeded" if exited.exit_code == 0 else "error")


def _result_behind(evidence: Evidence, exited: Exit) -> _ContainerEnding | None:
    """How the job ended, if this container exits with 0 whatever the job did."""
    rule, result = evidence.result_rule, evidence.result
    if (
        not rule
        or results.containers_of(rule, evidence.first.containers)[0].name != exited.container
    ):
        return None
    if result and result.line and result.line.restart not in (None, exited.restart):
        result = None
    for report in () if result else evidence.reports:
        if report.record.object.kind == rule.owner and report.state in _OWNER_RESULTS:
            result = results.TaskResult(_OWNER_RESULTS[report.state])
    return _ContainerEnding(*results.ending_of(result, exited.reason == "OOMKilled"), rule.name)


def _lost_with_node(evidence: Evidence, exited: Exit) -> tuple[Subcause | None, str] | None:
    """The shutdown or reboot that ended a run, and its Event's message."""
    is_lost = exited.reason in reasons.STATUS_LOST or exited.exit_code == 255
    is_signalled = exited.exit_code in SIGNAL_EXITS
    was_killed = bool(evidence.events_during(exited, "Killing"))
    notice = evidence.shutdown_during(exited)
    if notice and (exited.reason in reasons.STATUS_LOST or is_signalled or was_killed):
        return notice[1].subcause, notice[0].message
    ended = exited.finished or exited.time
    # Without a reboot, the same status means only that the runtime was restarted.
    if not (boot := evidence.node.reboot(exited.started or evidence.created, ended)):
        return None
    booted = boot.first_time or boot.time
    before_boot = times.shifted(booted, -BOOT_SECONDS)
    was_reported = any(
        (status.id, status.state) == (exited.container_id, "terminated")
        for pod in evidence.pods
        if exited.reason not in reasons.STATUS_LOST and pod.time < before_boot
        for status in pod.containers
    )
    is_in_time = exited.reason in reasons.STATUS_LOST or ended <= times.shifted(booted, 1)
    if (is_lost or (is_signalled and not was_killed)) and is_in_time and not was_reported:
        return "node-reboot", boot.message
    return None


def _failed_hook(evidence: Evidence, exited: Exit) -> tuple[Subcause, str | None] | None:
    """The failed postStart hook that kubelet killed a run for, and the message about it."""
    messages = [
        *(event.message for event in evidence.events_during(exited, "FailedPostStartHook")),
        *evidence.hook_errors.get((exited.container, exited.restart), ()),
    ]
    is_signalled = exited.exit_code in SIGNAL_EXITS
    if messages:
        crashed_first = not is_signalled and reasons.HOOK_WAS_TOO_LATE.search(messages[-1] or "")
        return None if crashed_first and exited.exit_code else ("post-start-hook", messages[-1])
    if any("FailedPostStartHook" in e.message for e in evidence.events_during(exited, "Killing")):
        return "post-start-hook", None
    # In a crash loop kubelet soon drops the Events, and the status moves on to CrashLoopBackOff.
    earlier = evidence.events_of("FailedPostStartHook", exited.container)
    is_habit = earlier and 2 * earlier[-1].count > exited.restart and earlier[-1].count > 1
    if not (is_signalled and is_habit):
        return None
    seconds = times.seconds_between(exited.started or evidence.created, exited.time)
    if seconds <= evidence.grace_seconds + HOOK_SECONDS:
        return "earlier-post-start-hook", earlier[-1].message
    return None


def main_exits(evidence: Evidence) -> list[Exit | None]:
    return [evidence.current_exit(c.name) for c in evidence.specs.values() if c.type == "main"]


def _outlived_main_containers(evidence: Evidence, sidecar: Exit) -> bool:
    return all(
        exited
        and exited.time <= sidecar.time
        and not evidence.first.may_restart(exited.container, exit_code=0)
        for exited in main_exits(evidence)
    )
