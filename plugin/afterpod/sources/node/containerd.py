"""When containerd last started, where the node's processes can be seen.

Nothing in the log folders shows that it was restarted while afterpod was down.
"""

import contextlib
import os
import time
from pathlib import Path

# Counted from the field after the name, in /proc/PID/stat.
_START_TICKS = 19


def latest_start() -> float | None:
    """Seconds since 1970. None in a pod without `hostPID`, and with other runtimes."""
    ticks = []
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has just ended
            _, found, rest = Path(f"/proc/{process}/stat").read_bytes().partition(b" (containerd) ")
            if found:
                ticks.append(int(rest.split()[_START_TICKS]))
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + max(ticks) / os.sysconf("SC_CLK_TCK") if ticks else None
