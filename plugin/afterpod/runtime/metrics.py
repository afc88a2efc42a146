"""Counts and health. Every drop and every lasting failure is logged and counted here."""

import logging
import threading
import time

from prometheus_client import Counter, Gauge

log = logging.getLogger("afterpod")

# One line a minute for each topic, so that a flood of it cannot fill the node's log.
REPEAT_WARNING_SECONDS = 60

RECORDS = Counter("afterpod_records", "Records committed", ["family"])
WRITTEN = Counter("afterpod_written_bytes", "Bytes committed")
COMMITS = Counter("afterpod_commits", "Commits")
REPEATS = Counter("afterpod_repeated_chunks", "Chunks acknowledged again and not written")
DROPS = Counter("afterpod_drops", "Records, chunks or connections dropped or refused", ["reason"])
ARCHIVE_BYTES = Gauge("afterpod_archive_bytes", "This writer's files, index and state")
FREE_BYTES = Gauge("afterpod_disk_free_bytes", "Free space on the archive's disk")
RETENTION_RATIO = Gauge(
    "afterpod_retention_ratio", "The share of --max-age that logs last, in the worst namespace"
)
WATCH_AGE = Gauge(
    "afterpod_watch_age_seconds", "Time since a watch last heard from the API server", ["watch"]
)
FAILING = Gauge("afterpod_failing", "1 while this part cannot do its work", ["part"])

_warned: dict[str, float] = {}
problems: dict[str, str] = {}
ready = threading.Event()


def warn(topic: str, message: str) -> None:
    """Log a warning, unless one on this topic was logged recently."""
    now = time.monotonic()
    if topic not in _warned or now - _warned[topic] >= REPEAT_WARNING_SECONDS:
        _warned[topic] = now
        log.warning("%s", message)


def dropped(reason: str, message: str, count: int = 1) -> None:
    """Count and log a drop. `message` must not quote a user's record."""
    DROPS.labels(reason).inc(count)
    warn(reason, message)


def failing(part: str, message: str) -> None:
    """Show `part` as failing in the log, the metrics and /healthz until `working` is called."""
    problems[part] = message
    FAILING.labels(part).set(1)
    warn(part, message)


def working(part: str) -> None:
    if problems.pop(part, None) is not None:
        FAILING.labels(part).set(0)
        _warned.pop(part, None)
        log.info("%s works again", part)
