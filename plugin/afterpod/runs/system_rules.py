"""Which pods count in each system, and which are to blame. docs/systems.md gives the reasons."""

import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun

Pods = list[ArchivedPod]

# A driver prints its stack traces and its shutdown after the line that gives up on the job.
DRIVER_LINES = 1000
# Lost executors are often replaced, so only the line that ends the job counts.
_EXECUTORS_LOST = re.compile(
    r"Job aborted due to stage failure.*(ExecutorLostFailure|FetchFailed)"
    r"|Max number of executor failures \(\d+\) reached"
)
_WORKER_CRASHED = re.compile(r"Job aborted due to stage failure.*Python worker exited unexpectedly")


class System(NamedTuple):
    # The pods whose endings are the run's, if its owner gives none. Empty: the general rules apply.
    deciding: Callable[[Pods], Pods] = lambda _: []
    # The pods that a failure can be blamed on, if one of them failed.
    suspects: Callable[[WorkloadRun], Pods] = lambda _: []
    # The pods that lived on after an OOM kill, if that is why the run failed.
    out_of_memory: Callable[[WorkloadRun], Pods] = lambda _: []
    elastic_role: str | None = None  # such pods are added and deleted as the work needs them
    overrules_job: bool = False  # its Job completes whatever the work did


def _role(pod: ArchivedPod) -> str:
    return (pod.role or "").lower()


def _last_tries(pods: Pods) -> Pods:
    """The pod of each task's highest try. A mapped task is one task for each index."""
    last: dict[Hashable, ArchivedPod] = {}
    for pod in sorted(pods, key=lambda pod: pod.attempt or 0):
        last[pod.role or pod.name, pod.index] = pod
    return list(last.values())


def _last_retries(run: WorkloadRun) -> Pods:
    """The pods of each Argo step's highest retry. A step with items has several."""
    highest = {pod.role: pod.attempt for pod in _last_tries(run.pods)}
    return [pod for pod in run.pods if pod.attempt == highest[pod.role]]


def _driver(pods: Pods) -> Pods:
    return [pod for pod in pods if _role(pod) == "driver"][-1:]


def _driver_failed_with(run: WorkloadRun, pattern: re.Pattern[str]) -> bool:
    failed = [pod for pod in _driver(run.pods) if pod.cause == "error"]
    lines = run.record_set.read_tail(failed, DRIVER_LINES) if failed else []
    return any(pattern.search(line.message) for line in lines)


def _driver_or_executors(run: WorkloadRun) -> Pods:
    """The driver, unless it failed for the loss of executors, or was deleted waiting for one."""
    driver = _driver(run.pods)
    executors = [pod for pod in run.pods if _role(pod) == "executor"]
    lost = [pod for pod in executors if pod.has_failed and pod.cause != "deleted"]
    had_none = not any(pod.container_ids for pod in executors)
    was_waiting = had_none and any(pod.cause == "deleted" for pod in driver)
    return lost if lost and (was_waiting or _driver_failed_with(run, _EXECUTORS_LOST)) else driver


def _executors_out_of_memory(run: WorkloadRun) -> Pods:
    """An executor outlives its Python worker, and the driver reports only a crash."""
    short = [
        pod
        for pod in run.pods
        if _role(pod) == "executor"
        and (pod.verdict.oom_kill or any(e.reason == "OOMKilled" for e in pod.exits.values()))
    ]
    return short if short and _driver_failed_with(run, _WORKER_CRASHED) else []


def _successful_leader(pods: Pods) -> Pods:
    """Kubeflow's chief, or else worker 0, if it succeeded before any other pod failed."""
    leaders = [pod for pod in pods if _role(pod) in ("chief", "master", "launcher")]
    leaders = leaders or [pod for pod in pods if _role(pod) == "worker" and pod.index == 0]
    if not leaders or leaders[-1].cause != "succeeded":
        return []
    done = leaders[-1].verdict.time
    current = {pod.name: pod for pod in pods}.values()
    is_spoiled = any(pod.has_failed and pod.verdict.time < done for pod in current)
    is_busy = any(pod.is_live for pod in current)  # the job's policy may be to wait for all
    return [] if is_spoiled or is_busy else leaders[-1:]


_KUBEFLOW = System(deciding=_successful_leader)

# By the workload's kind.
SYSTEMS = {
    "clearml": System(deciding=lambda pods: pods[-1:], overrules_job=True),
    "airflow": System(deciding=_last_tries, suspects=lambda run: _last_tries(run.pods)),
    "workflow": System(suspects=_last_retries),
    "spark": System(
        deciding=_driver,
        suspects=_driver_or_executors,
        out_of_memory=_executors_out_of_memory,
        elastic_role="executor",
    ),
    "rayjob": System(elastic_role="worker"),
    "tfjob": _KUBEFLOW,
    "pytorchjob": _KUBEFLOW,
    "mpijob": _KUBEFLOW,
}


def system_of(run: WorkloadRun) -> System:
    """The rules for a whole run. A single pod, or a choice of pods, is judged as it is."""
    if run.is_pod or run.is_narrowed or not run.pods:
        return System()
    return SYSTEMS.get((run.pods[-1].workload or "").partition("/")[0], System())
