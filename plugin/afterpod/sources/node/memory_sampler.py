"""Writes `memory` records from the cgroups of the node's running containers.

Kubernetes reports an OOM kill only when the container exits, and never reports the peak. The
runtime removes the cgroup at the exit, so the counters are sampled while the container runs.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

from afterpod.history.messages import memory_usage
from afterpod.records import Container, Memory, Pod, Record
from afterpod.runtime import times
from afterpod.sources.ledger import Intake
from afterpod.sources.node.cgroups import MemoryCgroup, Usage, find_container, kubelet_cgroups

log = logging.getLogger("afterpod")

SAMPLE_SECONDS = 1
# After a run's first OOM kill, which is written at once, it gets a record at most this often.
RECORD_SECONDS = 60
# While a container runs, its peak is worth a record when it has grown by this factor.
PEAK_GROWTH = 1.25
# A curve has at most this many intervals, however long the run, and then its latest sample.
CURVE_INTERVALS = 48


_size = itemgetter(1)


@dataclass
class _Sampled:
    """One running container."""

    pod: Pod
    container: Container
    cgroup: MemoryCgroup
    written_at: float
    started_at: float
    written: Usage = field(default_factory=Usage)
    latest: Usage = field(default_factory=Usage)  # the highest of each
    step: int = 1  # the seconds in an interval
    highest: dict[int, tuple[int, int]] = field(default_factory=dict)  # the point of each interval
    last: tuple[int, int] | None = None

    def read(self, now: float) -> None:
        usage = self.cgroup.read()
        self.latest = usage._replace(
            working_set_bytes=max(usage.working_set_bytes, self.latest.working_set_bytes),
            cache_bytes=max(usage.cache_bytes, self.latest.cache_bytes),
        )
        if usage.oom_kills or not usage.working_set_bytes:  # a process, or every one, is gone
            return
        self.last = round(now - self.started_at), usage.working_set_bytes
        points = [self.last]
        while self.last[0] >= self.step * CURVE_INTERVALS:
            points += self.highest.values()
            self.step, self.highest = self.step * 2, {}
        for point in points:
            interval = point[0] // self.step
            self.highest[interval] = max(point, self.highest.get(interval, point), key=_size)

    def is_due(self, now: float) -> bool:
        if self.latest.oom_kills and not self.written.oom_kills:
            return True
        sizes = zip(self.latest[1:], self.written[1:], strict=True)
        has_grown = any((new or 0) > (old or 0) * PEAK_GROWTH for new, old in sizes)
        has_news = has_grown or self.latest.oom_kills > self.written.oom_kills
        return has_news and now - self.written_at >= RECORD_SECONDS

    def take_record(self, now: float) -> Memory:
        self.written, self.written_at = self.latest, now
        pod, latest = self.pod, self.latest
        return Memory(
            time=times.now(),
            namespace=pod.namespace,
            pod=pod.pod,
            uid=pod.uid,
            node=pod.node,
            workload=pod.workload,
            workload_uid=pod.workload_uid,
            cluster=pod.cluster,
            message=memory_usage(self.container, latest.oom_kills, latest.working_set_bytes),
            container=self.container.name,
            restart=self.container.restart or 0,
            oom_kills=latest.oom_kills,
            peak_bytes=latest.peak_bytes,
            working_set_bytes=latest.working_set_bytes or None,
            cache_bytes=latest.cache_bytes or None,
            curve=tuple(sorted({*self.highest.values(), self.last})) if self.last else (),
        )


class MemorySampler:
    def __init__(self, roots: list[Path], write: Callable[[list[Record]], object]) -> None:
        self._roots, self._write = roots, write
        self._by_pod: dict[str | None, dict[str, _Sampled]] = {}  # then by container id

    def update(self, pod: Pod, static_uid: str | None = None) -> None:
        """Start on the containers that this status shows running, and finish the others."""
        sampled = self._by_pod.pop(pod.uid, {})
        running = {
            c.id: c for c in pod.containers if c.id and c.state == "running" and not pod.gone
        }
        self._finish([sampled.pop(ended) for ended in sampled.keys() - running.keys()])
        for new in running.keys() - sampled.keys():
            # Another node's container has no cgroup here, and a short one's is gone already.
            with contextlib.suppress(OSError):
                if folder := find_container(self._roots, static_uid or pod.uid or "", new):
                    cgroup, now = MemoryCgroup(folder), time.monotonic()
                    age = times.seconds_between(running[new].started or times.now(), times.now())
                    sampled[new] = _Sampled(pod, running[new], cgroup, now, now - max(age, 0))
                    sampled[new].read(now)
        if sampled:
            self._by_pod[pod.uid] = sampled

    def sample(self, now: float) -> None:
        due: list[Record] = []
        for sampled in self._by_pod.values():
            for container_id, each in list(sampled.items()):
                try:
                    each.read(now)
                except OSError:
                    self._finish([sampled.pop(container_id)])
                    continue
                if each.is_due(now):
                    due.append(each.take_record(now))
        if due:
            self._write(due)

    def close(self) -> None:
        self._finish([each for sampled in self._by_pod.values() for each in sampled.values()])
        self._by_pod.clear()

    def _finish(self, ended: Iterable[_Sampled]) -> None:
        records: list[Record] = []
        for each in ended:
            with contextlib.suppress(OSError):
                each.read(time.monotonic())
            each.cgroup.close()
            # Without a kill, its curve has grown since any record.
            if each.latest != each.written or (each.last and not each.latest.oom_kills):
                records.append(each.take_record(time.monotonic()))
        if records:
            self._write(records)


async def sample_memory(mount: Path, intake: Intake) -> None:
    """Sample until cancelled. Where there are no cgroups to read, do nothing."""
    if not (roots := kubelet_cgroups(mount)):
        log.info("no pod's cgroup is under %s, so memory use is not recorded", mount)
        # On a host, the reader can start before kubelet has made them.
        while not (roots := kubelet_cgroups(mount)):  # noqa: ASYNC110
            await asyncio.sleep(RECORD_SECONDS)
        log.info("found the pods' cgroups under %s", mount)
    sampler = MemorySampler(roots, intake.committer.submit_records)
    pods = intake.tracker.history.pods

    def on_records(records: Iterable[Record]) -> None:
        for record in records:
            if isinstance(record, Pod):
                tracked = pods.get(record.uid or "")
                sampler.update(record, tracked.first.static_uid if tracked else None)

    on_records(pods[uid].last for uid in pods.uids() if not pods[uid].ignored)
    intake.tracker.listeners.append(on_records)
    try:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            sampler.sample(time.monotonic())
    finally:
        intake.tracker.listeners.remove(on_records)
        sampler.close()
