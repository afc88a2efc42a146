"""Which pods count in a run, and which are to blame, by what `history.systems` says of it."""

import re

from afterpod.history import systems
from afterpod.history.systems.definitions import System
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun

Pods = list[ArchivedPod]

# A leader prints its stack traces and its shutdown after the line that gives up on the job.
LEADER_LINES = 1000


def system_of(run: WorkloadRun) -> System:
    """The rules for a whole run. A single pod, or a choice of pods, is judged as it is."""
    if run.is_pod or run.is_narrowed:
        return systems.NO_SYSTEM
    return systems.system_of(run.pods[-1].workload if run.pods else run.title)


def _with_role(pods: Pods, *roles: str | None) -> Pods:
    return [pod for pod in pods if (pod.role or "").lower() in roles]


def _last_attempts(pods: Pods) -> Pods:
    """The pods of each role's highest attempt. Each index counts its own."""
    by_attempt = sorted(pods, key=lambda pod: pod.attempt or 0)
    highest = {(pod.role or pod.name, pod.index): pod.attempt for pod in by_attempt}
    return [pod for pod in by_attempt if pod.attempt == highest[pod.role or pod.name, pod.index]]


def _successful_chief(pods: Pods, system: System) -> Pods:
    """The chief, or else worker 0, if it succeeded before any other pod failed."""
    chiefs = _with_role(pods, *system.chiefs)
    chiefs = chiefs or [pod for pod in _with_role(pods, "worker") if pod.index == 0]
    if not chiefs or chiefs[-1].cause != "succeeded":
        return []
    done = chiefs[-1].verdict.time
    current = {pod.name: pod for pod in pods}.values()
    is_spoiled = any(pod.has_failed and pod.verdict.time < done for pod in current)
    is_busy = any(pod.is_live for pod in current)  # the job's policy may be to wait for all
    return [] if is_spoiled or is_busy else chiefs[-1:]


def deciding(pods: Pods, system: System) -> Pods:
    """The pods whose endings are the run's, if its owner gives none. Empty: no pod stands out."""
    if system.has_no_owner:
        return list({(p.role or p.name, p.index): p for p in _last_attempts(pods)}.values())
    if system.chiefs:
        return _successful_chief(pods, system)
    return _with_role(pods, system.leader)[-1:]


def _leader_failed_with(run: WorkloadRun, system: System, pattern: str | None) -> bool:
    failed = [pod for pod in deciding(run.pods, system) if pod.cause == "error"]
    lines = run.record_set.read_tail(failed, LEADER_LINES) if failed and pattern else []
    return any(re.search(pattern or "", line.message) for line in lines)


def suspects(run: WorkloadRun, system: System) -> Pods:
    """The pods that a failure can be blamed on, if one of them failed."""
    if system.retries_roles:
        return deciding(run.pods, system) if system.has_no_owner else _last_attempts(run.pods)
    if not system.workers_lost:
        return []
    # The leader, unless it failed for the loss of workers, or was deleted waiting for one.
    leader, workers = deciding(run.pods, system), _with_role(run.pods, system.elastic_role)
    lost = [pod for pod in workers if pod.has_failed and pod.cause != "deleted"]
    had_none = not any(pod.container_ids for pod in workers)
    was_waiting = had_none and any(pod.cause == "deleted" for pod in leader)
    is_blamed = lost and (was_waiting or _leader_failed_with(run, system, system.workers_lost))
    return lost if is_blamed else leader


def out_of_memory(run: WorkloadRun, system: System) -> Pods:
    """The workers that lived on after an OOM kill, if the leader gave up for that crash."""
    short = [
        pod
        for pod in _with_role(run.pods, system.elastic_role)
        if pod.verdict.oom_kill or any(e.reason == "OOMKilled" for e in pod.exits.values())
    ]
    return short if short and _leader_failed_with(run, system, system.worker_crashed) else []
