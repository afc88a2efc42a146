"""Process-wide concerns of a long-running afterpod: signals, limits, the allocator and stdout."""

import asyncio
import contextlib
import ctypes
import gc
import os
import resource
import select
import signal
from collections.abc import Coroutine
from typing import Any

from afterpod.runtime.tasks import until_first_ends

# macOS refuses an unlimited number.
MAX_DESCRIPTORS = 65536
# The hot path makes many short-lived lists and no cycles.
ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
# By default glibc hands each chunk's buffers back to the kernel, and faulting them in again takes
# a fifth of the hot path. These are mallopt's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_MALLOC_SETTINGS = {-1: 16 << 20, -3: 4 << 20}


def _tune() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, value in _MALLOC_SETTINGS.items():
            mallopt(parameter, value)


async def until_signalled(job: Coroutine[Any, Any, object]) -> None:
    """Run the job until SIGTERM or SIGINT cancels it, and wait for it to shut down."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    _tune()
    await until_first_ends([stop.wait(), job])


def write_stdout(data: bytes) -> None:
    """Write all of `data`. Bypasses `sys.stdout`, whose lock no daemon thread may hold at exit."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(1, rest) :]
        except BlockingIOError:  # Ruby's pipes are non-blocking
            select.select([], [1], [])
