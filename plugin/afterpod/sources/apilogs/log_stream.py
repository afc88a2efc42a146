"""Log requests: one thread for each, and a limit on how many are open.

The API addresses a log only by pod name and as current or previous. So after kubelet has opened the
file, the pod is fetched again to check that the request still meant the same run.
"""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Self

import msgspec
import urllib3
from prometheus_client import Gauge

from afterpod.history.objects import ContainerStatus, PodObject
from afterpod.runtime import metrics, times
from afterpod.runtime.tasks import in_daemon_thread
from afterpod.sources.apilogs.run_progress import RunProgress
from afterpod.transport.kube_api import CONNECT_SECONDS, Api, ApiError

# A quiet container and a dead connection look the same, so a silent stream is reopened.
FOLLOW_SILENCE_SECONDS = 120
SILENCE_SECONDS = 30
# Per stream. A full buffer blocks the server, and with it kubelet's reading of the file.
BUFFER_BYTES = 256 << 10

OPEN = Gauge("afterpod_api_log_streams", "Log requests that are open")


class OtherRunError(Exception):
    """The request reached another run. Retry with `previous`, or give up if that is None."""

    def __init__(self, previous: bool | None) -> None:
        self.previous = previous


class _Pods(msgspec.Struct):
    items: list[PodObject] | None = None


def _served_id(status: ContainerStatus, previous: bool) -> str:
    """Return the id of the container whose log kubelet serves, or "" if the status has none.

    This follows `validateContainerLogStatus`:
    https://github.com/kubernetes/kubernetes/blob/001a80e975bb/pkg/kubelet/kubelet_pods.go
    """
    if not previous and status.state.running:
        chosen = status.container_id
    else:
        detail = (None if previous else status.state.terminated) or status.last_state.terminated
        chosen = detail.container_id if detail else None
    return (chosen or "").rpartition("://")[2]


def _check_is_same_run(api: Api, run: RunProgress, previous: bool) -> None:
    # Use list, not get: the watch needs that permission anyway.
    path = f"/api/v1/namespaces/{run.origin.namespace}/pods"
    body = api.get(path, {"fieldSelector": f"metadata.name={run.origin.pod}"}, SILENCE_SECONDS)
    try:
        pods = msgspec.json.decode(body, type=_Pods).items or []
    except ValueError as error:
        raise ApiError(0, f"cannot read the pod: {error}") from None
    for pod in pods:
        if pod.metadata.uid != run.origin.uid:
            raise OtherRunError(None)
        for status in pod.status.all_containers:
            is_other = _served_id(status, previous) not in ("", run.container_id)
            if status.name == run.origin.container and is_other:
                is_served = _served_id(status, not previous) == run.container_id
                raise OtherRunError(not previous if is_served else None)


def check_log_access(api: Api, namespace: str) -> None:
    """Raise ApiError if logs cannot be requested. The server checks permission before the pod."""
    path = f"/api/v1/namespaces/{namespace}/pods/afterpod-access-check/log"
    try:
        api.get(path, {"limitBytes": 1}, CONNECT_SECONDS)
    except ApiError as error:
        if error.status != 404:
            raise


class LogStream:
    """One request, as a context manager. It sets `has_data` for new data and at the end."""

    def __init__(
        self,
        api: Api,
        run: RunProgress,
        previous: bool,
        query: Mapping[str, Any],
        has_data: asyncio.Event,
    ) -> None:
        self.follows = bool(query.get("follow"))
        self.began: str | None = None
        self.ended: str | None = None  # only if the server finished it
        self._api, self._run, self._previous, self._query = api, run, previous, query
        self._has_data, self._loop = has_data, asyncio.get_running_loop()
        self._buffer = bytearray()
        self._has_room = threading.Condition()
        self._is_abandoned = False

    def __enter__(self) -> Self:
        self._reading = asyncio.create_task(in_daemon_thread(self._read))
        self._reading.add_done_callback(lambda _: self._has_data.set())
        return self

    def __exit__(self, *_: object) -> None:
        if not self._reading.cancel() and not self._reading.cancelled():
            self._reading.exception()  # so that asyncio does not log it as never retrieved
        with self._has_room:
            self._is_abandoned = True
            self._has_room.notify()

    def take(self) -> bytes | None:
        """Return the buffered data, or None at the end. Raises ApiError and OtherRunError."""
        is_over = self._reading.done()
        with self._has_room:
            data = bytes(self._buffer)
            self._buffer.clear()
            self._has_room.notify()
        return self._reading.result() if is_over and not data else data

    def _read(self) -> None:
        origin = self._run.origin
        path = f"/api/v1/namespaces/{origin.namespace}/pods/{origin.pod}/log"
        query = {
            "container": origin.container,
            "timestamps": "true",
            "previous": "true" if self._previous else None,
            **self._query,
        }
        silence = FOLLOW_SILENCE_SECONDS if self.follows else SILENCE_SECONDS
        with self._api.stream(path, query, silence) as body:
            began = times.now()
            _check_is_same_run(self._api, self._run, self._previous)
            self.began = began
            # A timeout is not a failure here, and `Api` would reload the credentials for it.
            with contextlib.suppress(urllib3.exceptions.ReadTimeoutError):
                self._fill_buffer(body)

    def _fill_buffer(self, body: Iterator[bytes]) -> None:
        for data in body:
            with self._has_room:
                while len(self._buffer) >= BUFFER_BYTES and not self._is_abandoned:
                    self._has_room.wait()
                if self._is_abandoned:
                    return
                was_empty = not self._buffer
                self._buffer += data
            if was_empty:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._has_data.set)
        self.ended = times.now()


class StreamSlots:
    """Shares a fixed number of requests among any number of containers.

    Most slots may follow a log. The rest are kept for short reads, so that no container starves.
    Kubelet takes an inotify instance for each log that is followed, so a node has a limit too.
    """

    def __init__(self, count: int, per_node: int) -> None:
        spare = min(max(count // 8, 2), count - 1) or 1
        self._count, self._max_followers, self._followers = count, count - spare, 0
        self._per_node = per_node
        self._followers_on: Counter[str | None] = Counter()
        self._all = asyncio.Semaphore(count)
        # Polling leaves slots free for the final read of an ended run, which cannot wait.
        self._turns = asyncio.Semaphore(max(spare // 2, 1))

    @contextlib.asynccontextmanager
    async def take(
        self, node: str | None, may_follow: bool, is_young: bool, is_urgent: bool
    ) -> AsyncIterator[bool]:
        """Wait for a slot, and yield whether it may follow. Old pods get at most half of those."""
        share = 1 if is_young else 0.5
        has_room = self._followers < self._max_followers * share
        follows = may_follow and has_room and self._followers_on[node] < self._per_node * share
        if may_follow and not follows:
            limit = (
                f"--api-log-streams-per-node {self._per_node} on {node}"
                if has_room
                else f"--api-log-streams {self._count}"
            )
            metrics.warn(
                "api-log-streams",
                f"too many containers for {limit}: some are polled in turn "
                "and lose their last lines if they are deleted at once; raise it, or use -n or -l",
            )
        self._followers += follows
        self._followers_on[node] += follows
        try:
            async with contextlib.nullcontext() if follows or is_urgent else self._turns, self._all:
                with OPEN.track_inprogress():
                    yield follows
        finally:
            self._followers -= follows
            self._followers_on -= Counter({node: int(follows)})  # this also drops the idle nodes
