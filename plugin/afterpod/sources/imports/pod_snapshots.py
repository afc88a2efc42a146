"""The pods as each file showed them, to say which container run a log of plain text is from.

Such a log names only its pod and container. Names are reused and containers restart, so the
status that was saved with the log decides, and not the latest one that the archive knows.
"""

import contextlib
import os
from collections import defaultdict
from typing import NamedTuple

from afterpod.history.objects import ContainerStatus, PodObject, StateDetail
from afterpod.runtime import times
from afterpod.sources.imports.bundle_layouts import BundleLogName


class SnapshotRun(NamedTuple):
    uid: str | None
    restart: int | None
    time: int  # when it finished, or else started: the estimate for lines that have no time
    rank: int  # its order among the pod's runs that have the same `time`


class Snapshot(NamedTuple):
    version: int
    uid: str
    created: str | None
    statuses: list[ContainerStatus]

    @property
    def containers(self) -> list[str]:
        return [status.name for status in self.statuses]

    def run_of(self, name: BundleLogName, fallback_time: int) -> SnapshotRun:
        """Choose the run as kubelet does, in `validateContainerLogStatus`."""
        created = _time(self.created) or fallback_time
        if name.container not in self.containers:
            return SnapshotRun(self.uid, None, created, 0)
        position = self.containers.index(name.container)
        status = self.statuses[position]
        current = status.state.running or status.state.terminated
        if current and not name.is_previous:
            detail, restart, rank = current, status.restart_count, 2 * position + 1
        else:
            # While a container waits, its count still names the run that has just ended.
            detail = status.last_state.terminated or StateDetail()
            restart, rank = max(status.restart_count - bool(current), 0), 2 * position
        time = _time(detail.finished_at) or _time(detail.started_at) or created
        return SnapshotRun(self.uid, restart, time, rank)


def _time(text: str | None) -> int:
    """Return 0 for a missing time. Kubelet itself reports an unknown one as 1970."""
    with contextlib.suppress(ValueError):
        return max(times.from_text(text or ""), 0)
    return 0


class PodSnapshots:
    def __init__(self) -> None:
        # By pod name, namespace, and the file that showed it.
        self._pods: dict[str, dict[str, dict[str, Snapshot]]] = defaultdict(dict)

    def add(self, place: str, pod: PodObject, version: int) -> None:
        metadata = pod.metadata
        self._pods[metadata.name].setdefault(metadata.namespace, {})[place] = Snapshot(
            version, metadata.uid, metadata.creation_timestamp, pod.status.all_containers
        )

    def nearest(self, namespace: str, pod: str, place: str) -> Snapshot | None:
        """The pod's status from the file nearest to `place`, and so from the same bundle."""
        by_file = self._pods.get(pod, {}).get(namespace, {})

        def nearness(file: str) -> tuple[int, int]:
            return len(os.path.commonpath([file, place])), by_file[file].version

        return by_file[max(by_file, key=nearness)] if by_file else None

    def only_namespace(self, pod: str) -> str | None:
        """The namespace of the pod with this name, unless there are none or several."""
        namespaces = list(self._pods.get(pod, ()))
        return namespaces[0] if len(namespaces) == 1 else None
