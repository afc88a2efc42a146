"""Collects the evidence about a run that `proof` needs from the pod's status and the runtime."""

import contextlib
import os
import time
from pathlib import Path

from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.runtime import times
from afterpod.sources.ledger import ended_runs
from afterpod.sources.node.proof import RunStatus

# The index of `starttime` in /proc/PID/stat, counted from the field after the name.
_START_TICKS = 19


def seconds(text: str | None) -> float | None:
    return times.from_text(text) / times.SECOND if text else None


def finish_time(tracked: TrackedPod, origin: Origin) -> str | None:
    run = origin.container, origin.restart
    return next((e.finished for e in tracked.exits if (e.container, e.restart) == run), None)


def status_of(tracked: TrackedPod | None, origin: Origin, finished: str | None) -> RunStatus:
    if tracked is None:
        return RunStatus(finished=seconds(finished))
    run = origin.container, origin.restart
    starts = [e.started for e in tracked.exits if (e.container, e.restart) == run]
    starts += [c.started for c in tracked.last.containers if (c.name, c.restart) == run]
    return RunStatus(
        started=seconds(next(filter(None, starts), None)),
        finished=seconds(finished),
        deleted=seconds(tracked.last.deletion_time),
        is_over=(origin.restart or 0) < ended_runs(tracked).get(origin.container or "", 0)
        or tracked.last.gone
        or tracked.last.phase in ("Succeeded", "Failed"),
    )


def containerd_start_time() -> float | None:
    """Return the Unix time at which containerd last started.

    The log folders do not show a restart that happened while afterpod was down. The result is None
    in a pod without `hostPID`, and with other runtimes.
    """
    ticks = []
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # the process has just exited
            _, found, rest = Path(f"/proc/{process}/stat").read_bytes().partition(b" (containerd) ")
            if found:
                ticks.append(int(rest.split()[_START_TICKS]))
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + max(ticks) / os.sysconf("SC_CLK_TCK") if ticks else None
