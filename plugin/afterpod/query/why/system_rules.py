"""Which pods count in each system, and which are to blame. docs/systems.md gives the reasons."""

import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

from afterpod.query.pods import ArchivedPod
from afterpod.query.workload_runs import WorkloadRun

Pods = list[ArchivedPod]

# A driver prints its stack traces and its shutdown after the line that gives up on the job.
DRIVER_LINES = 1000
# Lost executors are often replaced, so only the line that ends the job counts.
_EXECUTORS_LOST = re.compile(
    r"Job aborted due to stage failure.*(ExecutorLostFailure|FetchFailed)"
    r"|Max number of executor failures \(\d+\) reached"
)


class System(NamedTuple):
    # The pods whose endings are the run's, if its owner gives none. Empty: the general rules apply.
    deciding: Callable[[Pods], Pods] = lambda _: []
    # The pods that a failure can be blamed on, if one of them failed.
    suspects: Callable[[WorkloadRun], Pods] = lambda _: []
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


def _driver_or_executors(run: WorkloadRun) -> Pods:
    """The driver, unless its log says that it failed for the loss of executors."""
    driver = _driver(run.pods)
    lost = [p for p in run.pods if _role(p) == "executor" and p.has_failed]
    lost = [pod for pod in lost if pod.cause != "deleted"]
    if lost and any(pod.cause == "error" for pod in driver):
        lines = run.record_set.read_tail(driver, DRIVER_LINES)
        if any(_EXECUTORS_LOST.search(line.message) for line in lines):
            return lost
    return driver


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
    "spark": System(deciding=_driver, suspects=_driver_or_executors, elastic_role="executor"),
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
