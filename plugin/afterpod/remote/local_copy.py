"""Copies what one query needs from the archiver and the nodes into a temporary archive."""

import contextlib
import itertools
import logging
import queue
import subprocess
import tempfile
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from afterpod.archive.layout import File
from afterpod.records import folder_of
from afterpod.remote import protocol
from afterpod.remote.exec_client import ExecClient, permission_hint, without_exit_notice
from afterpod.remote.protocol import CaughtUp, Fetch, Lines, Request, Wanted
from afterpod.remote.release import Pod
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError

log = logging.getLogger("afterpod")

# Each takes a kubectl process and a connection through the API server.
NODES_AT_ONCE = 8
# A request travels in a URL, and proxies in front of the API server can refuse one over 8 KB or so.
PODS_PER_REQUEST = 40

ErrorQueue = queue.SimpleQueue[AfterpodError | None]


class LocalCopy:
    """A temporary archive, filled by one thread for each stream from a pod."""

    def __init__(self, client: ExecClient, archive: Path, follow: bool, only_ends: bool) -> None:
        self.archive = archive
        self.stream_errors: ErrorQueue = queue.SimpleQueue()  # errors that ended a followed stream
        self.has_history = False
        self._client, self._follow, self._only_ends = client, follow, only_ends
        self._numbers = itertools.count(1)
        self._slots = threading.Semaphore(NODES_AT_ONCE)
        self._fetched: set[Wanted] = set()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    def from_archiver(self, request: Request) -> None:
        """Copy from the archiver, and from the nodes that it names, until caught up."""
        if error := self._start(
            self._client.release.archiver, request, threading.Semaphore()
        ).get():
            raise error

    def from_nodes(self, requests: Iterable[tuple[Pod, Request]]) -> None:
        results = []
        for pod, request in requests:
            results.append((pod, self._start(pod, request, self._slots)))
        for pod, result in results:
            if error := result.get():
                log.warning("the logs on node %s are left out: %s", pod.node, error)

    def close(self) -> None:
        self._is_closed = True
        for process in self._processes:
            process.terminate()
        for thread in self._threads:
            thread.join()

    def _start(self, pod: Pod, request: Request, slots: threading.Semaphore) -> ErrorQueue:
        """Start a stream, holding a slot until it catches up. The queue gets None or an error."""
        slots.acquire()
        result: ErrorQueue = queue.SimpleQueue()

        def receive() -> None:
            has_caught_up = False
            error = AfterpodError(f"the connection to {pod.name} ended")
            try:
                for _ in self._receive(pod, request):
                    if not has_caught_up:
                        has_caught_up = True
                        result.put(None)
                        slots.release()
            except (AfterpodError, OSError, zlib.error) as reason:
                error = AfterpodError(str(reason))
            finally:
                if not has_caught_up:
                    result.put(error)
                    slots.release()
                elif self._follow:
                    self.stream_errors.put(error)

        thread = threading.Thread(target=receive, daemon=True)
        thread.start()
        self._threads.append(thread)
        return result

    def _receive(self, pod: Pod, request: Request) -> Iterator[None]:
        """Write a pod's stream to the copy, and yield each time that it has caught up."""
        writer, day = f"copy-{next(self._numbers)}", times.now()[:10]
        with (
            tempfile.TemporaryFile() as stderr,
            self._client.start(pod, request, subprocess.PIPE, stderr.fileno()) as process,
        ):
            assert process.stdout
            self._processes.append(process)
            if self._is_closed:
                return
            for message in protocol.read(process.stdout):
                match message:
                    case Lines(folder, family, deflated):
                        self.has_history = True
                        path = File(self.archive, folder_of(folder), family, day, writer, 1).path
                        path.parent.mkdir(exist_ok=True)
                        with path.open("ab") as file:
                            file.write(zlib.decompress(deflated))
                    case Fetch(pods):
                        self._fetch(pods)
                    case CaughtUp():
                        yield
            has_failed = process.wait() != 0
            stderr.seek(0)
            output = without_exit_notice(stderr.read())
            text = (output.decode(errors="replace") + permission_hint(output, pod)).strip()
            if text and has_failed:
                raise AfterpodError(f"{pod.name}: {text}")
            if text:
                log.warning("%s: %s", pod.name, text)

    def _fetch(self, pods: list[Wanted]) -> None:
        by_node: dict[str, list[Wanted]] = defaultdict(list)
        for wanted in set(pods) - self._fetched:
            by_node[wanted.node].append(wanted)
        self._fetched.update(pods)
        if not by_node:
            return
        only = next(iter(by_node)) if len(by_node) == 1 else None
        readers = self._client.release.node_readers(only)
        for node in sorted(by_node.keys() - readers.keys()):
            log.warning("the logs on node %s are left out: it has no node reader", node)
        self.from_nodes(
            (pod, protocol.SendPods(pod.archive, part, self._follow, self._only_ends))
            for node, on_node in by_node.items()
            if (pod := readers.get(node))
            for at in range(0, len(on_node), PODS_PER_REQUEST)
            for part in [on_node[at : at + PODS_PER_REQUEST]]
        )


@contextlib.contextmanager
def local_copy(
    client: ExecClient, follow: bool = False, only_ends: bool = False
) -> Iterator[LocalCopy]:
    with (
        tempfile.TemporaryDirectory(prefix="afterpod-") as folder,
        contextlib.closing(LocalCopy(client, Path(folder), follow, only_ends)) as copy,
    ):
        yield copy
