"""Reads one container run through the API, and ends with its seal or its gap."""

import asyncio
import contextlib
import time

import msgspec

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Line, as_text, encode_each
from afterpod.records import UNPROVEN, Gap, Record
from afterpod.runtime import metrics, times
from afterpod.runtime.tasks import Backoff, wait_for
from afterpod.sources.apilogs.line_splitter import LinePart, LineSplitter, ResumeSeeker
from afterpod.sources.apilogs.log_stream import LogStream, OtherRunError, StreamSlots
from afterpod.sources.apilogs.run_progress import RunProgress
from afterpod.sources.ledger import Flaw, Intake, Ledger
from afterpod.transport.kube_api import ApiError

PART = "--api-logs"
RUNS = "api-run/"
# Kubelet ends a stream within a second of the run's end. One that stays silent longer is dead.
SILENCE_AFTER_END_SECONDS = 5
# But a force-deleted pod leaves the API while its containers are still in their grace period.
SILENCE_AFTER_DELETION_SECONDS = 35
# A kubelet that has just restarted briefly reports existing logs as missing:
# `GetKubeletContainerLogs` in https://github.com/kubernetes/kubernetes/blob/001a80e975bb/pkg/kubelet/kubelet_pods.go
MAX_UNAVAILABLE_REPLIES = 4
# Time for kubelet's view of a restart to reach the API server.
STATUS_LAG_SECONDS = 2
YOUNG_SECONDS = 600
LONGEST_PAUSE_SECONDS = 15
# Kubelet sends each line separately. Waiting this long collects them into batches.
GATHER_SECONDS = 0.02
# A stream that lasted this long resets the backoff.
LASTING_SECONDS = 5


class _UnavailableError(Exception):
    """The API says that it does not have this log. That may be temporary."""


def key_of(run: RunProgress) -> str:
    return f"{RUNS}{run.origin.uid}/{run.origin.container}/{run.origin.restart}"


class RunReader:
    def __init__(
        self, run: RunProgress, intake: Intake, ledger: Ledger, slots: StreamSlots
    ) -> None:
        assert intake.tracker.api
        self.run = run
        self.wake = asyncio.Event()  # set by pod updates and by new data
        self._intake, self._api, self._slots = intake, intake.tracker.api, slots
        self._ledger = ledger
        self._previous = False
        self._read_until: str | None = None  # when the last complete response ended
        self._read_before: str | None = None  # the same for the one before, if no line came since
        self._unfinished: LinePart | None = None  # the next response repeats it, perhaps longer
        self._has_missed_position = False

    async def read(self) -> None:
        run = self.run
        await self._read_all()
        if run.may_restart and run.was_asked_after_its_end and not run.is_replaced:
            await self._pause(STATUS_LAG_SECONDS)
        has_same_start = await self._has_same_start() if run.needs_same_start else None
        await self._intake.committer.room(folder=run.origin.namespace)
        batch = self._batch([self._unfinished] if self._unfinished else [])
        if flaw := run.flaw(self._read_until, run.is_covered_by(self._read_before), has_same_start):
            batch.add_records([self._gap(flaw)])
        else:
            seal = self._ledger.seal(run.origin, run.records, self._end_time, run.checksum)
            batch.add_records([seal])
        batch.positions[key_of(run)] = None
        self._intake.committer.submit(batch)

    async def _read_all(self) -> None:
        backoff, unavailable = Backoff(1, LONGEST_PAUSE_SECONDS), 0
        hurried: set[bool] = set()  # once before the status shows the end, and once after
        while not self.run.is_gone:
            had_ended, began = self.run.has_ended, time.monotonic()
            self._previous |= self.run.is_replaced
            try:
                if await self._read_once():
                    return
                if time.monotonic() - began > LASTING_SECONDS:
                    hurried.clear()
                if self._read_until and had_ended not in hurried:
                    hurried.add(had_ended)  # confirm the end at once, before the pod is deleted
                    continue
            except OtherRunError as other:
                if other.previous is None:
                    while not self.run.has_ended:  # the lookup is ahead of the watch
                        await self._pause(LONGEST_PAUSE_SECONDS)
                    return
                if other.previous and not self._previous:
                    self._previous = True
                    continue
            except _UnavailableError as error:
                unavailable += had_ended
                is_read = self.run.is_covered_by(self._read_until)
                if had_ended and (is_read or unavailable >= MAX_UNAVAILABLE_REPLIES):
                    return
                if self.run.started and self._read_until is None:
                    metrics.warn("api-log-denied", f"cannot read {self._name}: {error}")
            except ApiError as error:
                if error.status >= 500:  # kubelet is unreachable: the last response may be short
                    self._read_until = self._read_before = None
                self._report_error(error)
            if time.monotonic() - began > LASTING_SECONDS:
                backoff.reset()
            if self.run.has_ended != had_ended or await self._pause(backoff.next()):
                backoff.reset()

    def _report_error(self, error: ApiError) -> None:
        problem = f"cannot read {self._name}: {error}"
        if error.status == 403:
            metrics.failing(PART, f"{problem}; allow the verb get on the resource pods/log")
        else:  # often only one node is affected, so the reader is not failing
            metrics.warn("api-log-error", f"{problem}; trying again")

    async def _pause(self, seconds: float) -> bool:
        """Sleep, and return True early if the run starts, ends or is replaced, or its pod goes."""

        def stage() -> tuple[object, ...]:
            return self.run.started, self.run.has_ended, self.run.is_replaced, self.run.is_gone

        before, deadline = stage(), time.monotonic() + seconds
        while stage() == before and time.monotonic() < deadline:
            self.wake.clear()
            await wait_for(self.wake, deadline - time.monotonic())
        return stage() != before

    async def _read_once(self) -> bool:
        """Make one request. Return True if the run has ended and was read to its end.

        The API server ends a response normally even when its connection to kubelet breaks. So the
        end is confirmed only by a further response with nothing new.
        """
        run = self.run
        is_young = times.seconds_between(run.started or times.now(), times.now()) < YOUNG_SECONDS
        is_urgent = run.has_ended or (is_young and run.first_asked is None)
        slot = self._slots.take(run.origin.node, not run.has_ended, is_young, is_urgent)
        async with slot as follows:
            had_ended = run.has_ended
            seeker, splitter = ResumeSeeker(run.last), LineSplitter(run.started or times.now())
            query = {"follow": "true" if follows else None, "sinceTime": seeker.since}
            with LogStream(self._api, run, self._previous, query, self.wake) as response:
                while (data := await self._next(response)) is not None:
                    if parts := seeker.new(splitter.feed(data)):
                        self._note_response(response)
                    if not await self._take(parts, seeker):
                        return False
        if follows:
            splitter.drop_removal_notice(run.container_id)
        if error_text := splitter.error_text:
            raise _UnavailableError(error_text)
        if response.ended and seeker.is_seeking and not await self._take(seeker.give_up(), seeker):
            return False
        if not seeker.is_seeking:
            self._unfinished = splitter.unfinished() or self._unfinished
        was_read = run.is_covered_by(self._read_until)
        if not (run.finished and was_read):
            self._note_response(response)
        if response.ended and (had_ended or follows):
            finished = run.finished if had_ended else None  # despite clock skew
            self._read_before = self._read_until
            self._read_until = max(response.ended, finished or "")
        return had_ended and was_read and response.ended is not None

    def _note_response(self, response: LogStream) -> None:
        if response.began:
            metrics.working(PART)
            # Until there is a line to resume from, a rotation between responses is invisible.
            if self.run.first is None:
                self.run.first_asked = response.began

    async def _next(self, response: LogStream) -> bytes | None:
        """Return the next data, or None when the response ends or stays silent for too long."""
        deadline = None
        await asyncio.sleep(GATHER_SECONDS)
        while True:
            self.wake.clear()
            try:
                data = response.take()
            except ApiError as error:
                if error.status in (400, 404):
                    raise _UnavailableError(str(error)) from None
                raise
            if data != b"":
                return data
            if deadline is None and self.run.has_ended and response.follows:
                is_certain = self.run.finished or not self.run.is_gone
                wait = SILENCE_AFTER_END_SECONDS if is_certain else SILENCE_AFTER_DELETION_SECONDS
                deadline = time.monotonic() + wait
            if not await wait_for(self.wake, deadline and deadline - time.monotonic()):
                return None

    async def _take(self, parts: list[LinePart], seeker: ResumeSeeker) -> bool:
        """Submit new lines. Return False if the response cannot be trusted and must be retried."""
        gaps: list[Record] = []
        if seeker.has_lost_position:
            # Kubelet may be serving the next run before the API server knows of it. And a
            # response with no newer line may only have been cut short.
            is_doubtful = self.run.may_restart if parts else not self.run.has_lost_last
            if is_doubtful and not self._has_missed_position:
                self._has_missed_position = True
                await asyncio.sleep(STATUS_LAG_SECONDS)
                return False
            seeker.has_lost_position = False
            gaps = self._note_rotation(parts)
        self._has_missed_position &= seeker.is_seeking
        if parts or gaps:
            await self._intake.committer.room(folder=self.run.origin.namespace)
            self._read_until = self._read_before = self._unfinished = None
            batch = self._batch(parts)
            batch.add_records(gaps)
            self._intake.committer.submit(batch)
        return True

    def _note_rotation(self, parts: list[LinePart]) -> list[Record]:
        run = self.run
        is_known, run.has_lost_last, run.was_rotated = run.has_lost_last, True, True
        if is_known or (run.finished and run.is_covered_by(self._read_until)):
            return []  # already reported, or already read to its end
        gap = self._gap(Flaw("log-rotated", "kubelet rotated it while afterpod was not following"))
        gap.to = parts[0].time if parts else gap.to
        return [gap]

    def _batch(self, parts: list[LinePart]) -> Batch:
        batch = Batch()
        if parts:
            lines = [Line(each.time, as_text(each.text), None, each.partial) for each in parts]
            encoded = encode_each(self.run.origin, lines, self._intake.redact)
            batch.add_lines(encoded)
            self.run.add_parts(parts, encoded)
        batch.positions[key_of(self.run)] = msgspec.msgpack.encode(self.run)
        return batch

    async def _has_same_start(self) -> bool | None:
        splitter = LineSplitter(self.run.started or times.now())
        self._previous |= self.run.is_replaced
        with contextlib.suppress(ApiError, OtherRunError, _UnavailableError):
            async with self._slots.take(None, may_follow=False, is_young=False, is_urgent=True):
                with LogStream(self._api, self.run, self._previous, {}, self.wake) as response:
                    while (data := await self._next(response)) is not None:
                        if parts := splitter.feed(data):
                            return parts[0].position == self.run.first
                    if response.ended and not (splitter.error_text or splitter.unfinished()):
                        return self.run.first is None
        return None

    @property
    def _name(self) -> str:
        origin = self.run.origin
        return f"the log of {origin.namespace}/{origin.pod}, container {origin.container}"

    @property
    def _end_time(self) -> str:
        run = self.run
        return max(run.finished or "", run.last.time if run.last else "") or times.now()

    def _gap(self, flaw: Flaw) -> Gap:
        run = self.run
        since = run.last.time if run.last and flaw.reason != UNPROVEN else run.started
        return self._ledger.gap(run.origin, flaw, since, run.finished, self._end_time)
