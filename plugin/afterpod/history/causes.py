"""Judges a pod from its records, for both `end` and `why`.

The cause is the first thing that doomed the pod. RULES are tried in order, and each says only what
its evidence shows. What the reasons mean is in `signs`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from afterpod.history import messages, reasons
from afterpod.history.evidence import Evidence
from afterpod.history.messages import after, code, quoted, subject
from afterpod.records import Cause, Container, Exit
from afterpod.runtime import times


class Verdict(NamedTuple):
    """For a pod that is not over, `cause` is its present trouble, or None."""

    cause: Cause | None
    message: str
    time: str  # when that was settled
    container: str | None = None
    restart: int | None = None


def judge_run(evidence: Evidence, run: Exit) -> Verdict:
    spec = evidence.spec(run.container)
    cause, phrase = _how_it_ended(evidence, run, spec)
    time = run.finished or run.time
    return Verdict(cause, f"{subject(spec)} {phrase}", time, run.container, run.restart)


def _how_it_ended(evidence: Evidence, run: Exit, spec: Container) -> tuple[Cause | None, str]:
    ending = code(run) + after(run)
    if probe := evidence.probe_failure(run):
        return "probe-failed", f"was killed for failing a probe{ending}{quoted(probe.message)}"
    if evidence.stop and not evidence.ended_before_stop(run):
        return evidence.stop.cause, f"ended{ending} when the pod {evidence.stop.phrase}"
    if run.reason in reasons.START_FAILURES:
        return "start-error", f"could not start{quoted(run.termination_message)}"
    if run.reason in reasons.LOST_TRACK:
        return "unknown", "is gone, and the runtime has no record of how it ended"
    if run.reason == "OOMKilled":
        killed = messages.out_of_memory(spec)
        if run.exit_code == 137:
            return "oom-killed", killed + ending
        if run.exit_code == 0:
            return "succeeded", f"finished{ending}, but a process in it {killed}"
        return "oom-killed", f"failed{ending}, and a process in it {killed}"
    if spec.type == "sidecar" and _outlived_the_main_containers(evidence, run):
        return None, f"was stopped{ending}, since the main containers had ended"
    if hooks := evidence.events_during(run, "FailedPostStartHook"):
        return (
            "start-error",
            f"was killed when its postStart hook failed{quoted(hooks[-1].message)}",
        )
    if run.exit_code == 0:
        return "succeeded", f"finished{ending}"
    if run.exit_code == 137:
        by = " by kubelet" if evidence.events_during(run, "Killing") else ""
        return "killed", f"was killed{by}{ending}, and nothing says why"
    return "error", messages.exited(run)


def _main_runs(evidence: Evidence) -> list[Exit | None]:
    return [evidence.current_run(c.name) for c in evidence.specs.values() if c.type == "main"]


def _outlived_the_main_containers(evidence: Evidence, sidecar: Exit) -> bool:
    return evidence.first.restart_policy != "Always" and all(
        run and run.time <= sidecar.time for run in _main_runs(evidence)
    )


def _not_admitted(evidence: Evidence) -> Verdict | None:
    for pod in evidence.pods:
        if pod.phase == "Failed" and pod.reason and not evidence.has_started():
            is_rejected = (pod.status_message or "").startswith("Pod was rejected")
            if is_rejected or pod.reason not in reasons.STATUS_REASONS:
                message = f"kubelet on {pod.node} refused the pod ({pod.reason})"
                return Verdict("not-admitted", message + quoted(pod.status_message), pod.time)
    return None


def _succeeded(evidence: Evidence) -> Verdict | None:
    runs = _main_runs(evidence)
    verdicts = [judge_run(evidence, run) for run in runs if run]
    if not verdicts or len(verdicts) < len(runs) or evidence.first.restart_policy == "Always":
        return None
    if any(verdict.cause != "succeeded" for verdict in verdicts):
        return None
    message = "; ".join(verdict.message for verdict in verdicts)
    if restarts := sum(verdict.restart or 0 for verdict in verdicts):
        message += f", after {restarts} restart{'s' * (restarts > 1)}"
    return Verdict("succeeded", message, max(verdict.time for verdict in verdicts))


def _own_failure(evidence: Evidence, run: Exit | None) -> Verdict | None:
    if run is None or evidence.spec(run.container).type == "ephemeral":
        return None
    verdict = judge_run(evidence, run)
    if verdict.cause != "probe-failed" and not evidence.ended_before_stop(run):
        return None
    if verdict.cause in (None, "succeeded") or (verdict.cause == "unknown" and evidence.stop):
        return None
    if run.restart:
        return verdict._replace(message=f"{verdict.message} (run {run.restart + 1})")
    return verdict


def _failed_runs(evidence: Evidence) -> Iterator[Verdict]:
    # The Job counts restarts, and so can give up on a pod that is running again.
    is_given_up = evidence.job_failure("BackoffLimitExceeded") is not None
    for name in evidence.specs:
        current = evidence.current_run(name)
        verdict = _own_failure(evidence, current)
        has_succeeded = current and evidence.ended_before_stop(current) and not verdict
        if not verdict and is_given_up and not has_succeeded:
            earlier = sorted(key for key in evidence.runs if key[0] == name)
            failures = (_own_failure(evidence, evidence.runs[key]) for key in reversed(earlier))
            verdict = next(filter(None, failures), None)
        if verdict:
            yield verdict


def _stuck_containers(evidence: Evidence) -> Iterator[Verdict]:
    pods = evidence.until_stop
    for now in pods[-1].containers:
        # The reason flickers back to ContainerCreating between tries, and at deletion.
        troubles = [
            (pod, then, reasons.WAITING_REASONS[then.reason])
            for pod in pods
            for then in pod.containers
            if (then.name, then.id) == (now.name, now.id) and then.reason in reasons.WAITING_REASONS
        ]
        if not troubles or now.state == "running" or now.type == "ephemeral":
            continue
        pod, status, meaning = troubles[-1]
        detail = status.message or status.reason
        if meaning.cause == "image-pull":
            if any(event.time > pod.time for event in evidence.events_of("Pulled", now.name)):
                continue
            told = [e for e in evidence.events_of("Failed", now.name) if "pull image" in e.message]
            detail = told[-1].message if told else detail
        message = f"{subject(now)} {meaning.phrase}{quoted(detail)}"
        yield Verdict(meaning.cause, message, troubles[0][0].time, now.name)


def _failing_or_stuck(evidence: Evidence) -> Verdict | None:
    failed = list(_failed_runs(evidence))
    down = {verdict.container for verdict in failed}
    found = failed + [v for v in _stuck_containers(evidence) if v.container not in down]
    # A sidecar is restarted, so its failure dooms nothing while another container explains more.
    found.sort(key=lambda v: (evidence.spec(v.container or "").type == "sidecar", v.time))
    if not found:
        return None
    return found[0]._replace(message="; ".join(verdict.message for verdict in found[:3]))


def _unschedulable(evidence: Evidence) -> Verdict | None:
    pod = evidence.until_stop[-1]
    events = evidence.events_of("FailedScheduling")
    if pod.node or not (events or pod.unscheduled == "Unschedulable"):
        return None
    detail = pod.unscheduled_message or (events[-1].message if events else None)
    since = evidence.first.created or pod.time
    return Verdict("unschedulable", f"no node would take the pod{quoted(detail)}", since)


def _stuck_by_events(evidence: Evidence) -> Verdict | None:
    asked = evidence.stop.time if evidence.stop else None
    verdict = None
    for event in evidence.events:
        meaning = reasons.meaning_of(event, reasons.STUCK_EVENTS)
        # Tearing a pod down makes its mounts and pulls fail.
        if (
            meaning
            and not evidence.has_started(event.container)
            and event.time <= (asked or event.time)
        ):
            if asked and event.time == asked and "context canceled" in event.message:
                continue
            who = subject(evidence.spec(event.container)) if event.container else "the pod"
            message = f"{who} {meaning.phrase}{quoted(event.message)}"
            verdict = Verdict(
                meaning.cause, message, event.first_time or event.time, event.container
            )
        elif verdict and event.reason in reasons.PROGRESS_EVENTS:
            is_pulled = event.reason == "Pulled" and verdict.cause == "image-pull"
            if verdict.container is None or (is_pulled and verdict.container == event.container):
                verdict = None
    return verdict


def _stopped(evidence: Evidence) -> Verdict | None:
    if not (stop := evidence.stop):
        return None
    message = f"the pod {stop.phrase}"
    if stop.cause == "deleted":
        when = "while running" if evidence.has_started() else "before any container started"
        message += f"{',' * (stop.phrase != 'was deleted')} {when}"
    for run in evidence.runs.values():
        spec = evidence.spec(run.container)
        if not evidence.ended_before_stop(run) and run.exit_code is not None:
            message += f"; {subject(spec)} then exited with {run.exit_code}"
        elif spec.type == "main" and run is evidence.current_run(run.container):
            message += f"; {subject(spec)} had exited with {run.exit_code}" * (run.exit_code == 0)
    earlier = (_own_failure(evidence, run) for run in reversed(evidence.runs.values()))
    if failure := next(filter(None, earlier), None):
        message += f"; earlier, {failure.message}"
    return Verdict(stop.cause, message, stop.time or evidence.pods[stop.position].time)


def _by_phase_alone(evidence: Evidence) -> Verdict:
    pod = evidence.last
    if pod.phase == "Succeeded":
        return Verdict("succeeded", "the pod succeeded", pod.time)
    if pod.phase == "Failed":
        said = quoted(pod.status_message or pod.reason)
        return Verdict(
            "unknown", f"the pod failed, and no container's status says why{said}", pod.time
        )
    return Verdict(None, messages.pod_state(pod), pod.time)


RULES: tuple[Callable[[Evidence], Verdict | None], ...] = (
    _not_admitted,
    _succeeded,
    _failing_or_stuck,
    _unschedulable,
    _stuck_by_events,
    _stopped,
)


def judge(evidence: Evidence) -> Verdict:
    found = (rule(evidence) for rule in RULES)
    verdict = next(filter(None, found), None) or _by_phase_alone(evidence)
    stop = evidence.stop
    if evidence.last.vanished and not _was_settled(evidence, verdict):
        message = "the pod vanished while afterpod was not watching"
        seen = verdict.message if verdict.cause else f"it was {evidence.last.phase}"
        return Verdict("unknown", f"{message}; when last seen, {seen}", evidence.last.time)
    was_cut_short = stop and not any(map(reasons.is_over, evidence.pods[: stop.position]))
    if stop and was_cut_short and verdict.cause not in (stop.cause, "succeeded", "not-admitted"):
        age = times.seconds_between(
            evidence.first.created or verdict.time, stop.time or evidence.pods[stop.position].time
        )
        then = f"; {times.duration_text(age)} after its creation the pod {stop.phrase}"
        return verdict._replace(message=verdict.message.rstrip(".") + then)
    return verdict


def _was_settled(evidence: Evidence, verdict: Verdict) -> bool:
    """Whether nothing that happened unseen could have changed the verdict."""
    if evidence.stop or verdict.cause == "succeeded" or evidence.last.phase == "Failed":
        return True
    is_sidecar = evidence.spec(verdict.container or "").type == "sidecar"
    return (
        verdict.restart is not None and evidence.first.restart_policy == "Never" and not is_sidecar
    )
