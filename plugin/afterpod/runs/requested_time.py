"""What pods held of the cluster: their containers' requests, times how long those ran."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from afterpod.history.resources import quantity_value
from afterpod.records import Container, Pod
from afterpod.runs.pods import ArchivedPod
from afterpod.runtime import times

# Whole GPUs and slices of one, but not resources such as nvidia.com/gpumem.
_GPU = re.compile(r".+/(v?gpu(\.shared)?|mig-.+|gaudi)|gpu\.intel\.com/(i915|xe)")


class RequestedTime(NamedTuple):
    """It holds at any time: a running container adds its rate, and subtracts that since 1970."""

    gpu_seconds: float = 0
    cpu_seconds: float = 0
    gpus: float = 0  # of the containers that are running
    cpus: float = 0

    def at(self, time: str) -> tuple[float, float]:
        """The GPU seconds and the CPU seconds up to then."""
        now = _seconds(time)
        gpu, cpu = self.gpu_seconds + self.gpus * now, self.cpu_seconds + self.cpus * now
        return max(gpu, 0), max(cpu, 0)


def _seconds(time: str) -> float:
    return times.from_text(time) / times.SECOND


def _requests(holder: Container | Pod) -> tuple[float, float]:
    """Its GPUs and CPUs. A limit stands in for a missing request, as in Kubernetes."""
    quantities = (holder.limits or {}) | (holder.requests or {})
    values = {name: quantity_value(text) for name, text in quantities.items()}
    amounts = {name: value for name, value in values.items() if not isinstance(value, str)}
    return sum(n for name, n in amounts.items() if _GPU.fullmatch(name)), amounts.get("cpu", 0)


def _container_runs(pod: ArchivedPod) -> Iterator[tuple[str, str, str | None]]:
    """Yield each run's container, start and end. One that could not start has its start in 1970."""
    statuses = (c for state in (*pod.states, pod.end) if state for c in state.containers)
    runs = {(c.name, c.restart or 0): (c.started, c.finished) for c in statuses if c.started}
    for run, exited in pod.exits.items():
        if started := exited.started or runs.get(run, (None,))[0]:
            runs[run] = started, exited.finished or exited.time
    following: dict[str, str] = {}  # the start of the next run stands in for an end that was missed
    for (name, _), (started, finished) in sorted(runs.items(), reverse=True):
        if started >= "2000":
            yield name, started, finished or following.get(name, pod.ended)
            following[name] = started


def _of_pod(pod: ArchivedPod) -> Iterator[RequestedTime]:
    requests = {container.name: _requests(container) for container in pod.containers}
    spans = [(*requests.get(name, (0, 0)), start, end) for name, start, end in _container_runs(pod)]
    if spans and pod.first and pod.first.requests and (shared := _requests(pod.first)[1]):
        # The CPUs of the whole pod include those of its containers.
        ends = [end for _, _, _, end in spans if end]
        whole = min(span[2] for span in spans), max(ends) if len(ends) == len(spans) else None
        spans = [(0, shared, *whole), *((gpus, 0, start, end) for gpus, _, start, end in spans)]
    for gpus, cpus, start, end in spans:
        if gpus or cpus:
            seconds = max(times.seconds_between(start, end), 0) if end else -_seconds(start)
            yield RequestedTime(gpus * seconds, cpus * seconds, *((0, 0) if end else (gpus, cpus)))


def requested_time(pods: Iterable[ArchivedPod]) -> RequestedTime:
    parts = (part for pod in pods for part in _of_pod(pod))
    return RequestedTime(*map(sum, zip(*parts, strict=True)))
