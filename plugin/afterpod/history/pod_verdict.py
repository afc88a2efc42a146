"""Judges a pod from its records, for both the `end` record and `why`.

The cause is the first thing that made the pod fail. RULES are tried in order, and each claims only
what its evidence shows. A verdict holds facts only: `messages` turns it into a sentence.
"""

import re
from collections.abc import Callable, Iterator

from afterpod.history import reasons, results, stuck
from afterpod.history.evidence import Evidence
from afterpod.history.exit_verdict import OomKill, Verdict, judge_exit, main_exits
from afterpod.history.resources import MemoryLimit
from afterpod.history.systems.definitions import Meaning
from afterpod.records import Container, Exit
from afterpod.runtime import times
from afterpod.runtime.settings import duration

# A job's time starts to run up to this long before its pod is created.
SETUP_SECONDS = 30
# A sidecar that is told to stop is gone within this time.
SIDECAR_SECONDS = 30


def _own_failure(evidence: Evidence, exited: Exit | None) -> Verdict | None:
    """The verdict on an exit, if it is a failure that the pod's stop does not explain."""
    if exited is None or evidence.spec(exited.container).type == "ephemeral":
        return None
    verdict = judge_exit(evidence, exited)
    if verdict.subcause == "stopped-with-pod" or verdict.cause in (None, "succeeded"):
        return None
    return None if verdict.subcause == "status-lost" and evidence.stop else verdict


def _failed_containers(evidence: Evidence) -> Iterator[Verdict]:
    # A Job counts restarts, so it can reach its backoff limit while the container runs again.
    job_gave_up = evidence.job_failure("BackoffLimitExceeded") is not None
    if evidence.stop and evidence.stop.subcause in ("owner-backoff", "group-recreated"):
        job_gave_up = True
    for name in evidence.specs:
        current = evidence.current_exit(name)
        verdict = _own_failure(evidence, current)
        has_succeeded = current and evidence.ended_before_stop(current) and not verdict
        if not verdict and job_gave_up and not has_succeeded:
            earlier = sorted(key for key in evidence.exits if key[0] == name)
            failures = (_own_failure(evidence, evidence.exits[key]) for key in reversed(earlier))
            verdict = next(filter(None, failures), None)
        if verdict:
            yield verdict


def _not_admitted(evidence: Evidence) -> Verdict | None:
    for pod in evidence.pods:
        if reasons.is_rejection(pod, had_started=False) and not evidence.has_started():
            verdict = stuck.obstacle(Meaning("not-admitted"), pod.time, pod.status_message, None)
            return verdict._replace(status=pod)
    return None


def _succeeded(evidence: Evidence) -> Verdict | None:
    exits = main_exits(evidence)
    verdicts = tuple(judge_exit(evidence, exited) for exited in exits if exited)
    if not verdicts or len(verdicts) < len(exits):
        return None
    if any(evidence.first.may_restart(each.container or "", exit_code=0) for each in verdicts):
        return None
    if any(verdict.cause != "succeeded" for verdict in verdicts):
        return None
    time, task = max(each.time for each in verdicts), max(each.task or "" for each in verdicts)
    return Verdict("succeeded", time, containers=verdicts, task=task or None)


def _failing_or_stuck(evidence: Evidence) -> Verdict | None:
    failed = list(_failed_containers(evidence))
    steps = [each for each in failed if re.fullmatch(evidence.system.steps, each.container or "")]
    # What a helper does after the user's container has failed only follows from that.
    since = min((v.time for v in failed if v.container not in evidence.helpers), default="9")
    consequences = steps[1:] + [
        each for each in failed if each.container in evidence.helpers and each.time >= since
    ]
    names = {verdict.container for verdict in failed}
    waiting = (v for v in stuck.waiting_containers(evidence) if v.container not in names)
    found = [*(each for each in failed if each not in consequences), *waiting]
    # A failed sidecar is restarted, so any other container's failure explains more.
    found.sort(key=lambda v: (v.is_about_sidecar, v.container in evidence.helpers, v.time))
    return found[0]._replace(containers=tuple(found)) if found else None


def _ran_out_of_time(evidence: Evidence, annotation: str | None, stopped: str) -> bool:
    try:
        limit = duration((evidence.first.annotations or {})[annotation or ""])
    except (KeyError, ValueError):
        return False
    return times.seconds_between(evidence.created, stopped) >= max(limit - SETUP_SECONDS, limit / 2)


def _deleted_when_done(evidence: Evidence) -> Verdict | None:
    """Judges a pod by its log, if its system deletes it after every job."""
    result, stop = evidence.result, evidence.stop
    rule = evidence.result_rule if stop else None
    if not (rule and rule.deletes_pod and stop and stop.cause == "deleted"):
        return None
    worker = results.containers_of(rule, evidence.first.containers)[0]
    has_result = result is not None and result.kind not in results.INCONCLUSIVE
    failure = _failing_or_stuck(evidence)
    if not evidence.has_started(worker.name) or (
        failure and not (has_result and failure.is_about_sidecar)
    ):
        return None
    line, exited = result.line if result else None, evidence.current_exit(worker.name)
    if exited and exited.exit_code == 0 and evidence.ended_before_stop(exited):
        return None
    spec = evidence.spec(line.container) if line and line.container and has_result else worker
    stopped = stop.time or evidence.last.time
    had_oom_kill = any(record.container == spec.name for record in evidence.oom_kills) or bool(
        exited and exited.reason == "OOMKilled" and spec.name == worker.name
    )
    cause, subcause, quote = results.ending_of(result, had_oom_kill and has_result)
    if cause == "succeeded":
        subcause = "task-succeeded"
    elif _ran_out_of_time(evidence, rule.timeout, stopped):
        limit = (evidence.first.annotations or {})[rule.timeout or ""]
        cause, subcause, quote = "deadline", "task-timed-out", f"its timeout is {limit}"
    elif result and result.kind == "unfinished":
        cause, subcause = "deleted", "task-unfinished"
    memory = MemoryLimit((spec.limits or {}).get("memory")) if cause == "oom-killed" else None
    time = line.time if line and has_result else stopped
    script = None  # its exit, which stands in for the container's
    if result and result.status and cause not in ("deleted", "deadline"):
        script = Exit(
            time=time,
            namespace=evidence.first.namespace,
            message="",
            container=spec.name,
            restart=(line and line.restart) or 0,
            exit_code=result.status,
        )
    return Verdict(cause, time, subcause, quote, spec, script, memory=memory, task=rule.name)


def _lingering_helper(evidence: Evidence) -> Container | None:
    """The helper that alone kept the pod running after its work had ended."""
    if not (evidence.helpers and evidence.work_ended):
        return None
    stop, state = evidence.stop, evidence.until_stop[-1]
    if (
        stop
        and times.seconds_between(evidence.work_ended, stop.time or state.time) < SIDECAR_SECONDS
    ):
        return None
    for name in sorted(evidence.helpers):
        exited = evidence.current_exit(name)
        runs = not evidence.ended_before_stop(exited) if exited else evidence.has_started(name)
        # A system ends its own helpers.
        if runs and (stop or not reasons.is_over(state)) and name != evidence.system.helpers:
            return evidence.spec(name)
    return None


def _held_by_helper(evidence: Evidence) -> Verdict | None:
    if evidence.stop or not (helper := _lingering_helper(evidence)):
        return None
    return Verdict("config-error", evidence.work_ended or "", "sidecar-running", spec=helper)


def _unschedulable(evidence: Evidence) -> Verdict | None:
    pod = evidence.until_stop[-1]
    events = evidence.events_of("FailedScheduling")
    if pod.node or not (events or pod.unscheduled == "Unschedulable"):
        return None
    quote = pod.unscheduled_message or (events[-1].message if events else None)
    return stuck.obstacle(Meaning("unschedulable"), evidence.first.created or pod.time, quote, None)


def _stopped(evidence: Evidence) -> Verdict | None:
    if not (stop := evidence.stop):
        return None

    steps = [name for name in evidence.specs if re.fullmatch(evidence.system.steps, name)]
    running = (n for n in steps if (e := evidence.current_exit(n)) and e.exit_code != 0)
    others = set(steps) - {next(running, None)}  # they were done, or only waited for their turn

    def is_relevant(verdict: Verdict, exited: Exit) -> bool:
        """Whether the stop ended it, or it is a main container that had finished."""
        if exited.container in others:
            return False
        if verdict.stop:
            return exited.exit_code is not None
        return exited.exit_code == 0 and any(exited is main for main in main_exits(evidence))

    exits = evidence.exits.values()
    failures = (_own_failure(evidence, exited) for exited in reversed(exits))
    return Verdict(
        stop.cause,
        stop.time or evidence.pods[stop.position].time,
        stop.subcause,
        stop.quote,
        containers=tuple(v for e in exits if is_relevant(v := judge_exit(evidence, e), e)),
        stop=stop,
        had_started=evidence.has_started(),
        earlier=next(filter(None, failures), None),
    )


def _node_not_ready(evidence: Evidence) -> Verdict | None:
    """The trouble of a pod that still exists. Kubelet may yet come back and find it running."""
    pod = evidence.last
    if not pod.node_not_ready or reasons.is_over(pod):
        return None
    if evidence.node.was_ready(times.shifted(pod.node_not_ready, 1), "9"):
        return None
    return Verdict("node-lost", pod.node_not_ready, "node-not-ready", status=pod)


def _by_phase(evidence: Evidence) -> Verdict:
    pod = evidence.last
    if pod.phase == "Succeeded":
        return Verdict("succeeded", pod.time, "phase-only")
    if pod.phase == "Failed":
        return Verdict("unknown", pod.time, quote=pod.status_message or pod.reason)
    return Verdict(None, pod.time, status=pod)


RULES: tuple[Callable[[Evidence], Verdict | None], ...] = (
    _not_admitted,
    _succeeded,
    _deleted_when_done,
    _failing_or_stuck,
    _unschedulable,
    stuck.obstacle_in_events,
    _stopped,
    _node_not_ready,
    _held_by_helper,
)


def judge(evidence: Evidence) -> Verdict:
    """Judges a pod by the first rule that applies."""
    verdict = next(filter(None, (rule(evidence) for rule in RULES)), None) or _by_phase(evidence)
    stop, last = evidence.stop, evidence.last
    if oom_kill := _other_oom_kill(evidence, verdict):
        verdict = verdict._replace(oom_kill=oom_kill)
    if verdict.subcause != "sidecar-running" and (helper := _lingering_helper(evidence)):
        verdict = verdict._replace(held_by=helper.name)
    if last.vanished and not _is_final(evidence, verdict):
        return Verdict("unknown", last.time, "vanished", status=last, earlier=verdict)
    was_cut_short = stop and not any(map(reasons.is_over, evidence.pods[: stop.position]))
    is_expected = bool(verdict.task and evidence.result_rule and evidence.result_rule.deletes_pod)
    is_routine = is_expected or verdict.cause in ("succeeded", "not-admitted")
    if stop and was_cut_short and verdict.cause != stop.cause and not is_routine:
        stopped = stop.time or evidence.pods[stop.position].time
        age = times.seconds_between(evidence.first.created or verdict.time, stopped)
        return verdict._replace(later_stop=stop._replace(pod_age_seconds=age))
    return verdict


def _other_oom_kill(evidence: Evidence, verdict: Verdict) -> OomKill | None:
    """An OOM kill in a container's latest run that the verdict does not already name."""
    parts = (verdict, verdict.earlier, *verdict.containers)
    if any(part and part.memory and part.subcause != "stopped-with-pod" for part in parts):
        return None
    sampled = {(record.container, record.restart) for record in evidence.oom_kills}
    for status in evidence.until_stop[-1].containers:
        run = status.name, status.restart or 0
        exited = evidence.exits.get(run)
        # The status keeps an OOM kill as its reason, whatever stopped the container later.
        is_reported = exited and exited.reason == "OOMKilled" and evidence.stop
        if run in sampled or is_reported:
            spec = evidence.spec(status.name)
            return OomKill(spec, (status.limits or spec.limits or {}).get("memory"))
    return None


def _is_final(evidence: Evidence, verdict: Verdict) -> bool:
    """Whether the verdict holds whatever happened while afterpod was not watching."""
    if evidence.stop or verdict.cause == "succeeded" or evidence.last.phase == "Failed":
        return True
    exited = verdict.exit
    return bool(exited and not evidence.first.may_restart(exited.container, exited.exit_code))
