"""Decides whether a run that was read to its end can be sealed. No I/O.

Each check returns what prevents a seal, or None. Times are Unix times in seconds.
"""

from typing import NamedTuple

from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.records import UNPROVEN
from afterpod.runtime import times
from afterpod.sources.ledger import Flaw, ended_runs
from afterpod.sources.node.container_run import NOTHING, OLDEST_OF, PERHAPS_NOTHING, FileHistory

# A process closes its output shortly before the runtime records its exit.
CLOSE_BEFORE_FINISH_SECONDS = 1
# Even on a busy node, lines later than this belong to another run than the status describes.
DRAIN_SECONDS = 30
# A container can exit by itself this long before a deletion that leaves no time to report it.
CLOSE_BEFORE_DELETION_SECONDS = 5
# A first line this soon after the start leaves no time for an earlier file to fill and rotate.
FIRST_LINE_SECONDS = 2
# How CRI-O reports a failure that came after it had created the log file.
CRIO_CREATE_FAILED = "container create failed"


class Rotation(NamedTuple):
    """Lower bounds of kubelet's containerLogMaxSize and containerLogMaxFiles."""

    size: int
    files: int


class RunStatus(NamedTuple):
    """What the pod's status says about a run."""

    started: float | None = None
    finished: float | None = None
    deleted: float | None = None  # when its pod's deletion was requested
    is_over: bool | None = None  # None if the pod is not known
    runtime_started: float | None = None  # from /proc, and only set where it is needed


class LastFile(NamedTuple):
    history: FileHistory
    size: int
    modified: float
    is_live: bool
    is_listed: bool
    has_writer: bool | None


def unix_time(text: str | None) -> float | None:
    return times.from_text(text) / times.SECOND if text else None


def finish_time(tracked: TrackedPod, origin: Origin) -> str | None:
    run = origin.container, origin.restart
    return next((e.finished for e in tracked.exits if (e.container, e.restart) == run), None)


def status_of(tracked: TrackedPod | None, origin: Origin, finished: str | None) -> RunStatus:
    if tracked is None:
        return RunStatus(finished=unix_time(finished))
    run = origin.container, origin.restart
    starts = [e.started for e in tracked.exits if (e.container, e.restart) == run]
    starts += [c.started for c in tracked.last.containers if (c.name, c.restart) == run]
    return RunStatus(
        started=unix_time(next(filter(None, starts), None)),
        finished=unix_time(finished),
        deleted=unix_time(tracked.last.deletion_time),
        is_over=(origin.restart or 0) < ended_runs(tracked).get(origin.container or "", 0)
        or tracked.last.gone
        or tracked.last.phase in ("Succeeded", "Failed"),
    )


def creation_failed(tracked: TrackedPod, origin: Origin) -> bool:
    """Whether CRI-O failed to create this container, and no status shows that this run began."""
    return (origin.container, origin.restart) not in tracked.runs.values() and any(
        container.name == origin.container
        and container.reason == "CreateContainerError"
        and CRIO_CREATE_FAILED in (container.message or "")
        for pod in tracked.pods
        for container in pod.containers
    )


def flaw_before(
    segment: FileHistory,
    previous: FileHistory | None,
    first_line: float | None,
    status: RunStatus,
    rotation: Rotation,
) -> Flaw | None:
    """Check that no file is missing between `previous` and `segment`."""
    if segment.follows == (previous.fingerprint if previous else NOTHING):
        return None
    if previous and previous.is_last:
        return Flaw(UNPROVEN, "its file was removed, and another was created with the same name")
    if not previous and segment.follows == PERHAPS_NOTHING:
        return Flaw(UNPROVEN, "Docker may have rotated it before afterpod first saw it")
    if not previous and segment.follows.startswith(OLDEST_OF):
        could_keep_more = int(segment.follows.removeprefix(OLDEST_OF)) < rotation.files - 1
        is_early = (
            first_line is not None
            and status.started is not None
            and first_line < status.started + FIRST_LINE_SECONDS
        )
        if could_keep_more and is_early:
            return None
        if could_keep_more or is_early:
            return Flaw(UNPROVEN, "it had been rotated before afterpod first saw it")
    return Flaw("rotated-away", "rotated files were removed while afterpod was not watching")


def flaw_at_end(last: LastFile, status: RunStatus, rotation: Rotation) -> Flaw | None:
    """Check that the run's last file is really its last, and that nothing was lost at its end."""
    problem = _check_successor(last, rotation) or _check_closing(last, status)
    return Flaw(UNPROVEN, problem) if problem else None


def _check_successor(last: LastFile, rotation: Rotation) -> str | None:
    if last.is_live:
        return None
    if last.is_listed or last.history.is_rotated:
        return "its last file was rotated, and no later one was seen"
    if not last.history.is_last and last.size >= rotation.size:
        return (
            "its file was large enough to rotate, and was removed while afterpod was not watching"
        )
    return None


def _check_closing(last: LastFile, status: RunStatus) -> str | None:
    """Check that the file closed because the container exited.

    It also closes when containerd stops, and what a container prints then can be lost. After a
    restart containerd reopens the file, even if the container has exited (`loadContainer`):
    https://github.com/containerd/containerd/blob/0113d3eb4938/internal/cri/server/restart.go
    """
    closing, finished = last.history.closing, status.finished
    observed = closing.closed if closing.observed and closing.size == last.size else None
    if last.has_writer is None and observed is None:
        return (
            "afterpod cannot check whether its file is open for writing, and did not see it close"
        )
    if finished is None:
        if observed is None or not closing.is_watched:
            return "afterpod saw neither the end of its file nor a status that says when it ended"
        if closing.reopened_without_writing:
            return "the runtime may have been down when it finished"
        if status.deleted and observed < status.deleted - CLOSE_BEFORE_DELETION_SECONDS:
            return "its file closed while the container was still running"
        return None
    if last.modified > finished + DRAIN_SECONDS:
        return "its file was still being written long after the container finished"
    if max(closing.reopened or 0, status.runtime_started or 0) >= finished:
        return "the runtime may have been down when it finished"
    if status.runtime_started is not None and status.runtime_started < last.modified:
        return None  # the process that wrote its last line has never stopped
    if closing.closed is not None and closing.closed < finished - CLOSE_BEFORE_FINISH_SECONDS:
        return "its file closed before the container finished"
    if not closing.is_watched:
        return "it ended while afterpod was not watching, and the runtime may have been down too"
    return None
