"""The `afterpod` map: what the watch knows of a line's pod at this moment. It never waits."""

from collections.abc import Callable
from typing import Any

import msgspec

from afterpod.history.pod_history import History
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.records import Record

# Pods whose maps are kept encoded. More than write at once through one filter.
MAX_CACHED_PODS = 5000


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _facts_of(story: TrackedPod, container: str | None, cluster: str | None) -> dict[str, Any]:
    first, warning = story.first, story.warning
    runs = [run for run in story.exits if run.container == container]
    run = max(runs, key=lambda run: run.restart, default=None)
    return _present(
        namespace=first.namespace,
        pod=first.pod,
        uid=first.uid,
        container=container,
        node=story.last.node,
        cluster=cluster,
        workload=first.workload,
        role=first.role,
        index=first.index,
        attempt=first.attempt,
        phase=story.last.phase,
        deleted=story.last.gone or None,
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
        cause=story.end and story.end.cause,
    )


class PodMetadata:
    def __init__(self, history: History, format: str) -> None:
        self._history = history
        self._encode = msgspec.json.encode if format == "json" else msgspec.msgpack.encode
        self._encoded: dict[str, dict[str | None, bytes]] = {}  # by uid and container

    def forget(self, news: list[Record]) -> None:
        """To be called with every record that the history gives."""
        for record in news:
            self._encoded.pop(record.uid or "", None)

    def about(self, origin: Origin, time: Callable[[], str | None]) -> bytes | None:
        """The encoded map, or None for a pod that is not known. `time` gives the line's."""
        identities = self._history.identities
        known = identities.complete(origin)
        pod = identities.by_uid.get(known.uid or "") if known else None
        # A container prints before the status that names its id. Then name and time must do.
        if not pod and origin.pod and not origin.uid and (printed := time()):
            pod = identities.named(origin.namespace, origin.pod, printed)
        if not pod or pod.ignored:
            return None
        if pod.uid not in self._encoded and len(self._encoded) >= MAX_CACHED_PODS:
            self._encoded.clear()
        maps, container = self._encoded.setdefault(pod.uid, {}), (known or origin).container
        if container not in maps:
            story = self._history.stories[pod.uid]
            facts = self._encode(_facts_of(story, container, self._history.policy.cluster))
            if not any(each.name == container for each in story.last.containers):
                return facts  # the name came from a record, so there is no end to them
            maps[container] = facts
        return maps[container]
