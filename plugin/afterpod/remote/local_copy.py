"""Copies what one query needs from the archiver and the nodes into a temporary archive."""

import itertools
import logging
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from operator import methodcaller
from pathlib import Path

from afterpod.archive.layout import File
from afterpod.query.model import Chunk, PodRef
from afterpod.query.service import QueryService
from afterpod.records import folder_of
from afterpod.remote.api_client import RemoteService
from afterpod.remote.exec_client import ExecClient, ExecConnection
from afterpod.remote.release import ReleasePod
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError

log = logging.getLogger("afterpod")

# Each takes a kubectl process and a connection through the API server.
NODES_AT_ONCE = 8
# A request travels in a URL, and proxies in front of the API server can refuse one over 8 KB or so.
PODS_PER_REQUEST = 30
READER_START_SECONDS = 60

# Calls one of the service's `export_` methods.
Export = Callable[[QueryService], Iterator[Chunk | list[PodRef] | None]]


class LocalCopy(AbstractContextManager["LocalCopy"]):
    """A temporary archive, filled by one thread for each stream from a pod."""

    def __init__(self, client: ExecClient, follow: bool = False, only_ends: bool = False) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="afterpod-")
        self.archive = Path(self._folder.name)
        self.error: Exception | None = None  # why a followed stream has ended
        self.has_history = False
        self._client, self._follow, self._only_ends = client, follow, only_ends
        self._numbers = itertools.count(1)
        self._slots = threading.Semaphore(NODES_AT_ONCE)
        self._fetched: set[PodRef] = set()
        self._absent: set[str] = set()  # nodes whose reader did not start in time
        self._connections: list[ExecConnection] = []
        self._writing = threading.Lock()

    def from_archiver(self, export: Export) -> None:
        """Copy from the archiver, and from the nodes that it names, until caught up."""
        self._start(self._client.release.archiver, export, threading.Semaphore()).result()

    def from_nodes(self, exports: Iterable[tuple[ReleasePod, Export]]) -> None:
        streams = [(pod, self._start(pod, export, self._slots)) for pod, export in exports]
        for pod, caught_up in streams:
            if error := caught_up.exception():
                warn_of_node(pod.node, error)

    def __exit__(self, *_: object) -> None:
        self._writing.acquire()  # for good, since the folder is about to be removed
        for connection in self._connections:
            connection.close()
        self._folder.cleanup()

    def _start(self, pod: ReleasePod, export: Export, slots: threading.Semaphore) -> Future[None]:
        """Start a stream, which holds a slot until it has caught up."""
        slots.acquire()
        caught_up: Future[None] = Future()
        caught_up.add_done_callback(lambda _: slots.release())

        def receive() -> None:
            try:
                for _ in self._receive(pod, export):
                    if not caught_up.done():
                        caught_up.set_result(None)
                raise AfterpodError(f"the connection to {pod.name} ended")
            except Exception as error:
                if not caught_up.done():
                    caught_up.set_exception(error)
                elif self._follow:
                    self.error = error

        threading.Thread(target=receive, daemon=True).start()
        return caught_up

    def _receive(self, pod: ReleasePod, export: Export) -> Iterator[None]:
        """Write a pod's stream to the copy, and yield each time that it has caught up."""
        connection = ExecConnection(self._client, pod)
        with self._writing:
            self._connections.append(connection)
        service = RemoteService(connection, warn=lambda text: log.warning("%s: %s", pod.name, text))
        number, day = next(self._numbers), times.now()[:10]
        for item in export(service):
            if item is None:
                yield
            elif isinstance(item, list):
                self._fetch(item)
            elif item.text:
                self.has_history = True
                # A new connection sends the events again. As another writer's, they count once.
                writer = f"copy-{number}-{service.reconnections * (item.family == 'events')}"
                path = File(self.archive, folder_of(item.folder), item.family, day, writer, 1).path
                with self._writing:
                    path.parent.mkdir(exist_ok=True)
                    with path.open("ab") as file:
                        file.write(item.text.encode())

    def _fetch(self, pods: list[PodRef]) -> None:
        by_node: dict[str, list[PodRef]] = defaultdict(list)
        for wanted in set(pods) - self._fetched:
            by_node[wanted.node].append(wanted)
        self._fetched.update(pods)
        if not by_node:
            return
        readers = self._readers_of(set(by_node))
        for node in sorted(by_node.keys() - readers.keys()):
            warn_of_node(node, "it has no node reader")
        self.from_nodes(
            (pod, self._export_of(on_node[at : at + PODS_PER_REQUEST]))
            for node, on_node in by_node.items()
            if (pod := readers.get(node))
            for at in range(0, len(on_node), PODS_PER_REQUEST)
        )

    def _readers_of(self, nodes: set[str]) -> dict[str, ReleasePod]:
        """When following, give a reader that is being replaced the time to start, once."""
        deadline = time.monotonic() + READER_START_SECONDS * (self._follow and self.has_history)
        while True:
            readers = self._client.release.node_readers(min(nodes) if len(nodes) == 1 else None)
            absent = nodes - {node for node, pod in readers.items() if pod.is_running}
            if absent <= self._absent or time.monotonic() >= deadline:
                self._absent = (self._absent - nodes) | absent
                return readers
            time.sleep(1)

    def _export_of(self, pods: list[PodRef]) -> Export:
        if self._only_ends:
            return methodcaller("export_ends", pods)
        return methodcaller("export_pods", pods, self._follow)


def warn_of_node(node: str, reason: object) -> None:
    log.warning("the logs on node %s are left out: %s", node, reason)
