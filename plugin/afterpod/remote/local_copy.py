"""Copies what one question needs from the archiver and the nodes into a temporary archive."""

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
from afterpod.remote.exec_client import Caller, advice_on, without_remark
from afterpod.remote.protocol import CaughtUp, Fetch, Lines, Request, Wanted
from afterpod.remote.release import Pod
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError

log = logging.getLogger("afterpod")

# Each is a kubectl here and a connection through the API server.
NODES_AT_ONCE = 8
# A request travels in a URL, and proxies before the API server can refuse one over 8 KB or so.
PODS_A_REQUEST = 40

Outcome = queue.SimpleQueue[AfterpodError | None]


class Gathering:
    def __init__(self, caller: Caller, archive: Path, follow: bool) -> None:
        self.archive = archive
        self.breaks: Outcome = queue.SimpleQueue()  # of streams that were being followed
        self.has_history = False
        self._caller, self._follow = caller, follow
        self._numbers = itertools.count(1)
        self._places = threading.Semaphore(NODES_AT_ONCE)
        self._fetched: set[Wanted] = set()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    def from_archiver(self, request: Request) -> None:
        """Returns once the copy has caught up, with the logs that the archiver said it needs."""
        if error := self._start(
            self._caller.release.archiver, request, threading.Semaphore()
        ).get():
            raise error

    def from_nodes(self, requests: Iterable[tuple[Pod, Request]]) -> None:
        outcomes = []
        for pod, request in requests:
            outcomes.append((pod, self._start(pod, request, self._places)))
        for pod, outcome in outcomes:
            if error := outcome.get():
                log.warning("the logs on node %s are left out: %s", pod.node, error)

    def close(self) -> None:
        self._is_closed = True
        for process in self._processes:
            process.terminate()
        for thread in self._threads:
            thread.join()

    def _start(self, pod: Pod, request: Request, places: threading.Semaphore) -> Outcome:
        """Takes a place until the stream has caught up. The queue then gets None, or an error."""
        places.acquire()
        outcome: Outcome = queue.SimpleQueue()

        def receive() -> None:
            has_caught_up = False
            error = AfterpodError(f"the connection to {pod.name} ended")
            try:
                for _ in self._receive(pod, request):
                    if not has_caught_up:
                        has_caught_up = True
                        outcome.put(None)
                        places.release()
            except (AfterpodError, OSError, zlib.error) as reason:
                error = AfterpodError(str(reason))
            finally:
                if not has_caught_up:
                    outcome.put(error)
                    places.release()
                elif self._follow:
                    self.breaks.put(error)

        thread = threading.Thread(target=receive, daemon=True)
        thread.start()
        self._threads.append(thread)
        return outcome

    def _receive(self, pod: Pod, request: Request) -> Iterator[None]:
        """Yields each time that it has caught up."""
        writer, day = f"copy-{next(self._numbers)}", times.now()[:10]
        with (
            tempfile.TemporaryFile() as stderr,
            self._caller.started(pod, request, subprocess.PIPE, stderr.fileno()) as process,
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
            said = without_remark(stderr.read())
            text = (said.decode(errors="replace") + advice_on(said, pod)).strip()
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
        readers = self._caller.release.node_readers(only)
        for node in sorted(by_node.keys() - readers.keys()):
            log.warning("the logs on node %s are left out: no node reader is there now", node)
        self.from_nodes(
            (pod, protocol.SendPods(pod.archive, its[at : at + PODS_A_REQUEST], self._follow))
            for node, its in by_node.items()
            if (pod := readers.get(node))
            for at in range(0, len(its), PODS_A_REQUEST)
        )


@contextlib.contextmanager
def gathering(caller: Caller, follow: bool = False) -> Iterator[Gathering]:
    with (
        tempfile.TemporaryDirectory(prefix="afterpod-") as folder,
        contextlib.closing(Gathering(caller, Path(folder), follow)) as copy,
    ):
        yield copy
