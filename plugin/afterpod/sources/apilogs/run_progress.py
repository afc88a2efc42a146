"""How far a run has been read through the API, and whether that allows a seal. No I/O.

The API serves only the newest file of a rotated log, and does not say that there was an older one:
https://github.com/kubernetes/kubernetes/issues/59902
A followed stream can also skip lines, since `ReadLogs` switches files without draining the old one:
https://github.com/kubernetes/kubernetes/blob/1b6390e5207c/staging/src/k8s.io/cri-client/pkg/logs/logs.go

So a run is sealed only if it was read to its end, and a rotation is ruled out both before and after
the first request.
"""

import msgspec

from afterpod.history import reasons
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Encoded, Origin
from afterpod.records import UNPROVEN
from afterpod.runtime import times
from afterpod.sources.apilogs.line_splitter import LinePart, LinePosition
from afterpod.sources.ledger import Flaw

# Kubelet rotates at 10 MiB by default. No known configuration goes below this size.
SMALLEST_ROTATION_BYTES = 1 << 20
# The CRI overhead of a line: timestamp, stream, tag and newline.
LINE_OVERHEAD_BYTES = 41
# A run that is requested this soon after its start (truncated to seconds) had no time
# for a rotation, unless it was flooding its log.
PROMPT_SECONDS = 4
FLOOD_BYTES = SMALLEST_ROTATION_BYTES // 4
# A first line this soon after the start also rules out a rotation, however late it is read.
FIRST_LINE_SECONDS = 1.25
# `finished` is truncated to seconds, and the runtime drains the pipes after the exit.
LAST_LINE_SECONDS = 3


class RunProgress(msgspec.Struct, omit_defaults=True, gc=False):
    """Committed with each batch of the run's lines. The field names are stored: keep them."""

    origin: Origin
    container_id: str
    # From the watch:
    started: str | None = None
    finished: str | None = None
    has_ended: bool = False
    is_replaced: bool = False  # by a later run
    may_restart: bool = True
    is_gone: bool = False
    failed_to_start: bool = False
    # From reading:
    first_asked: str | None = None  # when the response began that gave, or would give, `first`
    first: LinePosition | None = None
    last: LinePosition | None = None
    records: int = 0
    checksum: int | None = 0
    file_bytes: int = 0
    early_bytes: int = 0  # written before the first request, and soon after the start
    was_rotated: bool = False
    has_lost_last: bool = False  # `last` is still searched for, so that no line repeats

    def __post_init__(self) -> None:
        if self.records and not self.checksum:  # release 70b3225 began the run, and kept no sum
            self.checksum = None

    def update_from(self, tracked: TrackedPod) -> None:
        name, restart, pod = self.origin.container, self.origin.restart or 0, tracked.last
        for container in pod.containers:
            if container.name == name and container.id == self.container_id:
                self.started = self.started or container.started
            elif container.name == name and (container.restart or 0) > restart:
                self.has_ended = self.is_replaced = True
        for run in tracked.exits:
            if (run.container, run.restart) == (name, restart):
                self.started, self.finished = self.started or run.started, run.finished
                self.has_ended, self.failed_to_start = True, run.reason in reasons.START_FAILURES
        self.is_gone = pod.gone
        self.has_ended |= reasons.is_over(pod)
        is_ending = pod.deleting or reasons.is_over(pod)
        self.may_restart = not is_ending and tracked.first.may_restart(name or "")

    def add_parts(self, parts: list[LinePart], encoded: Encoded) -> None:
        size = sum(len(part.text) for part in parts) + len(parts) * LINE_OVERHEAD_BYTES
        self.first, self.last = self.first or parts[0].position, parts[-1].position
        self.has_lost_last = False
        self.records += encoded.records
        if self.checksum is not None:
            self.checksum += encoded.checksum
        self.file_bytes += size
        if self.started and self.first_asked:
            early = min(self.first_asked, times.shifted(self.started, PROMPT_SECONDS))
            self.early_bytes += size if parts[0].time <= early else 0

    def is_covered_by(self, read_until: str | None) -> bool:
        return read_until is not None and read_until >= (self.finished or "")

    @property
    def could_have_rotated(self) -> bool:
        return self.file_bytes >= SMALLEST_ROTATION_BYTES

    @property
    def was_asked_after_its_end(self) -> bool:
        """If so, kubelet may have served the next run before the API server knew of it."""
        return bool(self.finished and self.first_asked and self.first_asked >= self.finished)

    @property
    def needs_same_start(self) -> bool:
        return self.could_have_rotated or (self.is_replaced and self.was_asked_after_its_end)

    def _has_its_start(self) -> bool:
        if not (self.started and self.first_asked) or self.early_bytes >= FLOOD_BYTES:
            return False
        limits = [
            (self.first_asked, PROMPT_SECONDS),
            (self.first and self.first.time, FIRST_LINE_SECONDS),
            (self.finished, 1),
        ]
        return any(
            moment and times.seconds_between(self.started, moment) <= limit
            for moment, limit in limits
        )

    def flaw(
        self, read_until: str | None, is_confirmed: bool, has_same_start: bool | None
    ) -> Flaw | None:
        """Return what prevents a seal, or None, for a run that can be read no further.

        `read_until` is when the last response ended, if it looked complete. `is_confirmed` is
        whether two responses agreed on the end. `has_same_start` is whether the file still began
        with the same line afterwards, or None if that is not known.
        """
        if self.failed_to_start and not self.records:
            return None
        if not self.is_covered_by(read_until):
            part = "the end of it" if self.first_asked else "it"
            return Flaw("log-gone", f"the API stopped serving it before afterpod could read {part}")
        if self.finished is None:
            return Flaw(UNPROVEN, "the run was not seen to end")
        if self.last and times.seconds_between(self.finished, self.last.time) > LAST_LINE_SECONDS:
            return Flaw(UNPROVEN, "it has lines from after the run's end")
        if self.was_rotated:
            return Flaw(UNPROVEN, "kubelet rotated it, and the API can skip lines at a rotation")
        if not is_confirmed:
            return Flaw(UNPROVEN, "it was gone before a second request could confirm its last line")
        if self.could_have_rotated and not has_same_start:
            return Flaw(UNPROVEN, "it is long enough for kubelet to have rotated it")
        # Kubelet removes this run's file when the next run ends. Then only the times can tell.
        is_late = self.first and times.seconds_between(self.finished, self.first.time) >= 1
        if self.needs_same_start and (is_late if has_same_start is None else not has_same_start):
            return Flaw(UNPROVEN, "the container restarted at once: these may be the next run's")
        if not self._has_its_start():
            return Flaw(UNPROVEN, "kubelet may have rotated it before afterpod's first request")
        return None
