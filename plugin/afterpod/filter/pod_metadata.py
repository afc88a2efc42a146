"""Builds the `afterpod` map from what the watch currently knows of a line's pod. It never waits."""

from collections.abc import Callable
from typing import Any

import msgspec

from afterpod.history.pod_history import History
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.records import Record

# How many pods' encoded maps are cached: more than log through one filter at a time.
MAX_CACHED_PODS = 5000


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _metadata_of(tracked: TrackedPod, container: str | None, cluster: str | None) -> dict[str, Any]:
    first, warning = tracked.first, tracked.warning
    runs = [run for run in tracked.exits if run.container == container]
    run = max(runs, key=lambda run: run.restart, default=None)
    return _present(
        namespace=first.namespace,
        pod=first.pod,
        uid=first.uid,
        container=container,
        node=tracked.last.node,
        cluster=cluster,
        workload=first.workload,
        role=first.role,
        index=first.index,
        attempt=first.attempt,
        phase=tracked.last.phase,
        deleted=tracked.last.gone or None,
        warning=warning
        and _present(
            time=warning.time, reason=warning.reason, message=warning.message, count=warning.count
        ),
        last_exit=run
        and _present(
            restart=run.restart,
            exit_code=run.exit_code,
            reason=run.reason,
            cause=run.cause,
            finished=run.finished,
        ),
        cause=tracked.end and tracked.end.cause,
    )


class PodMetadata:
    def __init__(self, history: History, format: str) -> None:
        self._history = history
        self._encode = msgspec.json.encode if format == "json" else msgspec.msgpack.encode
        self._encoded: dict[str, dict[str | None, bytes]] = {}  # by uid and container

    def forget(self, records: list[Record]) -> None:
        """Drop the cached maps of changed pods. Call it with every record from the history."""
        for record in records:
            self._encoded.pop(record.uid or "", None)

    def about(self, origin: Origin, time: Callable[[], str | None]) -> bytes | None:
        """Return the encoded map, or None for an unknown pod. `time` returns the line's time."""
        identities = self._history.identities
        known = identities.complete(origin)
        pod = identities.by_uid.get(known.uid or "") if known else None
        # A container can print before its id is in the pod's status. Then match by name and time.
        if not pod and origin.pod and not origin.uid and (printed := time()):
            pod = identities.named(origin.namespace, origin.pod, printed)
        if not pod or pod.ignored:
            return None
        if pod.uid not in self._encoded and len(self._encoded) >= MAX_CACHED_PODS:
            self._encoded.clear()
        maps, container = self._encoded.setdefault(pod.uid, {}), (known or origin).container
        if container not in maps:
            tracked = self._history.pods[pod.uid]
            encoded = self._encode(_metadata_of(tracked, container, self._history.policy.cluster))
            if not any(each.name == container for each in tracked.last.containers):
                return encoded  # not cached: records can name any number of containers
            maps[container] = encoded
        return maps[container]
