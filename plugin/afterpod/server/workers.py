"""A worker process, which answers one query at a time within limits that the kernel enforces.

A regular expression cannot be interrupted inside a thread, and holds up all the others. A process
can be ended, and its memory goes with it.
"""

import contextlib
import logging
import os
import pickle
import resource
import signal
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from afterpod.query.service import QueryService
from afterpod.remote.api_format import LimitError, Status, status_of
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import size_text
from afterpod.server.ui.pages import Pages, StreamedPage, Visit
from afterpod.server.ui.urls import ROOT

log = logging.getLogger("afterpod")

# A message to the server is this header, with one of the kinds below and a length, then the bytes.
HEADER = struct.Struct("!cI")
DATA, WARNING, ERROR, END = b"D", b"W", b"E", b"Z"
HEAD = b"H"  # the HTTP code and headers of a page, before its data
REUSABLE = b"reusable"  # the body of END, from a worker that has stayed small and kept its priority
PIECE_BYTES = 256 << 10
# Below the writer and the server, when they share a CPU.
NICENESS = 5
# A query that has used this much CPU time drops to the lowest priority.
SLOW_SECONDS = 1
SLOW_NICENESS = 19
MAX_IDLE_BYTES = 96 << 20

# A function yields the parts of the response's body.
Answer = Callable[[QueryService], Iterator[bytes]] | Visit


class Task(NamedTuple):
    answer: Answer
    roots: tuple[Path, ...]  # absolute
    access: dict[str, Any]  # the caller's limits, as arguments of `QueryService`
    invoked_as: str


def work(connection: socket.socket, cpu_seconds: float, memory_bytes: int) -> None:
    """Answer tasks until the server closes the connection."""
    os.nice(NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Python runs handlers even in the middle of a regular expression.
    signal.signal(signal.SIGVTALRM, lambda *_: os.setpriority(os.PRIO_PROCESS, 0, SLOW_NICENESS))
    with contextlib.suppress(ValueError, OSError):  # macOS refuses it
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    with contextlib.suppress(EOFError, ConnectionError), connection.makefile("rb") as tasks:
        while True:
            _answer(pickle.load(tasks), connection, cpu_seconds, memory_bytes)


def _answer(task: Task, connection: socket.socket, cpu_seconds: float, memory_bytes: int) -> None:
    def send(kind: bytes, body: bytes) -> None:
        connection.sendall(HEADER.pack(kind, len(body)) + body)

    def warn(text: str) -> None:
        text = without_paths(text, task.roots)
        if isinstance(task.answer, Visit):
            task.answer.warnings.append(text)
        else:
            send(WARNING, text.encode(errors="backslashreplace"))

    def parts_of(visit: Visit) -> Iterator[bytes]:
        ROOT.set(visit.root)
        page = Pages(service).answer(visit)
        if isinstance(page, StreamedPage):
            send(HEAD, msgspec.json.encode((200, page.headers)))
            yield from (part.encode(errors="backslashreplace") for part in page.parts if part)
        else:
            send(HEAD, msgspec.json.encode((page.status_code, dict(page.headers))))
            yield bytes(page.body)

    os.environ["AFTERPOD_INVOKED_AS"] = task.invoked_as
    service = QueryService(task.roots, node_events=True, warn=warn, **task.access)
    status = None
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, SLOW_SECONDS)
        # This timer counts CPU time too, and its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        answer = task.answer
        for part in parts_of(answer) if isinstance(answer, Visit) else answer(service):
            for start in range(0, len(part) or 1, PIECE_BYTES):  # an empty part is a heartbeat
                send(DATA, part[start : start + PIECE_BYTES])
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    except AfterpodError as error:
        status = status_of(error)
        status.message = without_paths(status.message, task.roots)
    except MemoryError:
        limit = f"the server's limit of {size_text(memory_bytes)} of memory"
        status = status_of(LimitError(f"the query passed {limit}: narrow it with -n or --since"))
    except ConnectionError:
        raise
    except Exception:
        log.exception("a query failed")
        message = "the query failed; the log of `afterpod serve` says why"
        status = Status(message=message, reason="InternalError")
    signal.setitimer(signal.ITIMER_PROF, 0)
    was_quick = signal.setitimer(signal.ITIMER_VIRTUAL, 0)[0] > 0  # priority cannot be regained
    if status:
        send(ERROR, msgspec.json.encode(status))
    is_small = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 < MAX_IDLE_BYTES
    send(END, REUSABLE * (is_small and was_quick))


def without_paths(text: str, roots: tuple[Path, ...]) -> str:
    """Name files by their place in the archive: where it is mounted is not the caller's concern."""
    for root in roots:
        text = text.replace(f"{root}/", "").replace(str(root), "the archive")
    return text
