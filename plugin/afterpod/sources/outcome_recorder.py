"""Writes the `diagnosis`, `outcome` and `stuck` records.

It follows the writer's own `events` files like an output, and so is not on the commit path. What
it reads opens a subject: a workload or a bare pod to look at. The open subjects are committed with
the cursor, and a subject's records with its removal, so a crash neither skips nor repeats one.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from prometheus_client import Counter

from afterpod.archive import layout
from afterpod.archive.output_cursor import OutputReader, Portion
from afterpod.archive.write.committer import Committer
from afterpod.history import reasons
from afterpod.history.owner_reports import DELETED, reports_in
from afterpod.history.stores import Changes, Table
from afterpod.loglines import Redactor
from afterpod.query.conclusions import Conclusions, Patience, Subject, conclude
from afterpod.query.recent_runs import is_service
from afterpod.records import (
    End,
    Event,
    Exit,
    Gap,
    Job,
    Outcome,
    Pod,
    Record,
    Seal,
    decode_line,
    encode_lines,
    is_namespace,
    kind_of,
)
from afterpod.runtime import metrics, times
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import duration, setting
from afterpod.runtime.tasks import in_daemon_thread

log = logging.getLogger("afterpod")

FINISHED = Counter(
    "afterpod_finished_workloads",
    "Finished workload runs and bare pods",
    ["namespace", "cause", "blame", "retryable"],
)
LOST_GPU_TIME = Counter(
    "afterpod_lost_gpu_seconds", "GPU time that failed runs held", ["namespace", "blame"]
)

NAME = "outcomes"
# Records that arrive within this time are read, and their subjects judged, together.
GATHER_SECONDS = 0.5
# Bounds the memory of one look.
SUBJECTS_AT_ONCE = 500
# Each look at a workload loads all its pods, so a large one is looked at less often.
SECONDS_PER_POD = 0.02
LONGEST_PAUSE_SECONDS = 60
# A longer wait may come from a wrong clock, so it is worked out again after this long.
LONGEST_WAIT_SECONDS = 600
# Judging shares the interpreter with the sources, and takes at most this share of the time.
BUSY_SHARE = 0.25
# Events that never pause must not keep the subjects from being judged.
READ_SECONDS = 2
# For a namespace whose files cannot be read or written.
RETRY_SECONDS = 10
# The cursor alone is not worth a commit until a restart would have to read this much again.
UNSAVED_BYTES = 4 << 20
# A seal and its pod's `end` come at about the same time, and are judged together.
SEAL_SECONDS = 5

_SEAL = b'"kind":"seal"'
_RELAYED = b'"via":["'


def _count(outcome: Outcome) -> None:
    retryable = "" if outcome.retryable is None else str(outcome.retryable).lower()
    FINISHED.labels(outcome.namespace, outcome.cause, outcome.blame or "", retryable).inc()
    if outcome.gpu_seconds and outcome.blame not in (None, "cancelled"):
        LOST_GPU_TIME.labels(outcome.namespace, outcome.blame).inc(outcome.gpu_seconds)


@dataclass(frozen=True)
class OutcomeSettings:
    late_lines: float = setting(
        30.0,
        "How long to wait for a failed pod's last lines, if no seal comes. [default: 30s]",
        "TIME",
        duration,
    )
    settle: float = setting(
        60.0,
        "How long to allow for a retry when the owner's state is unknown. [default: 1m]",
        "TIME",
        duration,
    )
    stuck_after: float = setting(
        600.0,
        "Report a pod or job that cannot run for this long; 0 reports none. [default: 10m]",
        "TIME",
        duration,
    )
    node_archive: tuple[Path, ...] = setting(
        (), "Also read failed pods' logs from this archive, which node readers write.", "DIR", Path
    )


def _shows_trouble(record: Record) -> bool:
    if isinstance(record, Pod):
        waits = any(c.reason in reasons.WAITING_REASONS for c in record.containers)
        # A sidecar can keep a pod running after its work has ended.
        waits |= any(c.type == "main" and c.state == "terminated" for c in record.containers)
        return (waits or record.unscheduled is not None) and not reasons.is_over(record)
    if isinstance(record, Job):
        return record.state == "blocked"
    if isinstance(record, Exit):
        return record.restart > 0 or record.exit_code != 0
    return isinstance(record, Event) and record.type == "Warning"


class OutcomeRecorder:
    """Create it before the sources start: it skips what an earlier release has written."""

    def __init__(
        self, committer: Committer, settings: OutcomeSettings | None, cluster: str | None = None
    ) -> None:
        """Without `settings`, as in an import, nothing is waited for."""
        self._committer, self._writer = committer, committer.writer
        self._cluster = cluster
        self._redact = Redactor(self._writer.settings.redact)
        self._roots = [self._writer.root, *(settings.node_archive if settings else ())]
        self._patience: Patience | None = None
        if settings:
            waits = settings.late_lines, settings.settle, settings.stuck_after
            self._patience = Patience(times.now(), *waits)
        self._reader = OutputReader(committer, NAME, ["events"], is_delivery=False)
        self._reader.skip_history()
        self._changes = Changes()
        self._subjects = Table("subject", Subject, self._changes, self._writer.positions)
        self._due = dict.fromkeys(self._subjects.uids(), 0.0)  # by NAMESPACE/SUBJECT
        self._not_before: dict[str, float] = {}
        self._rests_until = 0.0
        self._unsaved = 0
        self.written: defaultdict[str, int] = defaultdict(int)  # records by kind
        self.on_outcome: Callable[[Outcome], None] = lambda _: None

    async def run(self) -> None:
        while True:
            wait = min(self._due.values()) - time.monotonic() if self._due else None
            if portion := await self._reader.next(wait):
                self._read(portion)
                await asyncio.sleep(GATHER_SECONDS)
            await self.catch_up()

    async def catch_up(self) -> None:
        """Read what has been committed, and write the records that are due."""
        deadline = time.monotonic() + READ_SECONDS if self._patience else math.inf
        while time.monotonic() < deadline and (portion := await self._reader.next(0)):
            self._read(portion)
            await self._committer.room(essential=True)
        now, due = time.monotonic(), defaultdict(list)
        for key, moment in self._due.items():
            if moment <= now:
                namespace, _, name = key.partition("/")
                due[namespace].append(name)
        self._not_before = {key: at for key, at in self._not_before.items() if at > now}
        for namespace, names in due.items():
            for at in range(0, len(names), SUBJECTS_AT_ONCE):
                await self._judge(namespace, names[at : at + SUBJECTS_AT_ONCE])

    def _read(self, portion: Portion) -> None:
        opened: dict[str, Subject] = {}
        for line in portion.data.splitlines() if is_namespace(portion.stream.folder) else ():
            # The afterpod that saw the ending writes these records, and relays them too.
            if _RELAYED not in line or _SEAL in line:
                try:
                    self._notice(decode_line(line), opened)
                except ValueError:
                    pass  # `verify` reports a damaged line
                except Exception as error:  # it would stop the writer again at each start
                    problem = f"cannot judge a record in {portion.stream.folder}"
                    metrics.dropped("unjudged", f"{problem}: {type(error).__name__}")
        for key, subject in opened.items():
            self._subjects[key] = subject
        self._unsaved += len(portion.data)
        if self._changes or self._unsaved >= UNSAVED_BYTES:
            self._reader.advance(portion, self._changes.take())
            self._unsaved = 0
        else:
            self._reader.advance_unsaved(portion)

    def _notice(self, record: Record, opened: dict[str, Subject]) -> None:
        """Open the record's subject, if the record can mean that something is to be written."""
        owner = record.object if isinstance(record, Job | Event) and not record.pod else None
        uid, name = owner.uid if owner else record.uid, record.workload or record.uid
        if not (uid and name):
            return
        key = f"{record.namespace}/{name}"

        def open_subject(delay: float = 0) -> Subject:
            due = max(time.monotonic() + delay, self._not_before.get(key, 0))
            self._due[key] = min(due, self._due.get(key, due))
            if key not in opened:
                opened[key] = self._subjects.get(key) or Subject()
            if not delay:
                opened[key].changed = times.now()
            return opened[key]

        if isinstance(record, End):
            if not is_service(name):
                open_subject().ended.add(uid)
            if record.cause not in ("succeeded", is_service(name) and "deleted"):
                open_subject().failed.add(uid)
        elif isinstance(record, Job) and record.condition == DELETED:
            open_subject().deleted.add(uid)
        elif owner and any(report.is_final for report in reports_in([record])):
            open_subject().ended.add(uid)
        elif self._patience is None:
            if isinstance(record, Seal | Gap):  # its ending may be from an earlier import
                open_subject().failed.add(uid)
        elif isinstance(record, Seal):  # its log can have come after the pod was judged
            if record.cluster == self._cluster:
                open_subject(SEAL_SECONDS).failed.add(uid)
        elif self._patience.stuck and _shows_trouble(record):
            open_subject(self._patience.stuck).troubled.add(uid)

    def _file_ids(self, namespace: str) -> set[int]:
        """A purge replaces or removes files, which changes these."""
        ids = set()
        for file in layout.files(self._writer.root, [namespace]):
            if file.family == "events" and file.day >= times.shifted(times.now(), -86400)[:10]:
                with contextlib.suppress(FileNotFoundError):
                    ids.add(file.path.stat().st_ino)
        return ids

    def _conclude(self, namespace: str, subjects: dict[str, Subject]) -> Conclusions:
        warn = partial(metrics.warn, NAME)
        while True:
            files = self._file_ids(namespace)
            result = conclude(self._roots, namespace, subjects, self._patience, warn)
            if not result.records or files <= self._file_ids(namespace):
                records = list(map(self._redacted, result.records))
                encode_lines(records)  # fails here, for its workload alone, if it would in a commit
                return result._replace(records=records)

    async def _look(self, namespace: str, subjects: dict[str, Subject]) -> Conclusions:
        await asyncio.sleep(self._rests_until - time.monotonic())
        began = time.monotonic()
        try:
            return await in_daemon_thread(lambda: self._conclude(namespace, subjects))
        finally:
            if self._patience:
                self._rests_until = began + (time.monotonic() - began) / BUSY_SHARE

    def _postpone(self, namespace: str, names: list[str]) -> None:
        retry_at = time.monotonic() + RETRY_SECONDS
        self._due |= {f"{namespace}/{name}": retry_at for name in names}

    def _forget_future_times(self, subjects: Iterable[Subject]) -> None:
        """A wait that began while the clock was ahead must not last until that time comes."""
        now = times.now()
        for subject in subjects:
            subject.changed = min(subject.changed, now)
        if self._patience and self._patience.started > now:
            self._patience = self._patience._replace(started=now)

    async def _judge(self, namespace: str, names: list[str]) -> None:
        await self._committer.room(essential=True)
        if self._committer.is_blocked(namespace):  # its commit would hold up every other namespace
            self._postpone(namespace, names)
            return
        subjects = {name: self._subjects[f"{namespace}/{name}"] for name in names}
        self._forget_future_times(subjects.values())
        part = f"{NAME} for {namespace}"
        try:
            result = await self._look(namespace, subjects)
        except Exception as error:  # one workload's odd records must not stop the archiving of all
            if isinstance(error, OSError | AfterpodError) and self._patience:
                metrics.failing(part, f"cannot judge the runs in namespace {namespace}: {error}")
                self._postpone(namespace, names)
                return
            if len(names) > 1:
                await self._judge(namespace, names[: len(names) // 2])
                await self._judge(namespace, names[len(names) // 2 :])
                return
            log.exception("cannot judge %s in namespace %s", names[0], namespace)
            metrics.dropped("unjudged", f"{names[0]} in {namespace} gets no outcome record")
            result = Conclusions([], {}, {})
        metrics.working(part)
        now = time.monotonic()
        for name in names:
            key = f"{namespace}/{name}"
            pause = min(result.sizes.get(name, 0) * SECONDS_PER_POD, LONGEST_PAUSE_SECONDS)
            self._not_before[key] = now + pause
            if pending := result.pending.get(name):
                wait = min(pending[1], LONGEST_WAIT_SECONDS)
                self._subjects[key], self._due[key] = pending[0], now + max(wait, pause)
            else:
                self._subjects.discard(key)
                del self._due[key]
        if self._changes or result.records:
            changes = self._changes.take()
            await asyncio.shield(self._committer.submit_records(result.records, changes))
        for record in result.records:
            self.written[record.kind] += 1
            if (
                isinstance(record, Outcome)
                and not record.corrects
                and self._reader.is_news(record.time)
            ):
                _count(record)
                self.on_outcome(record)

    def _redacted(self, record: Record) -> Record:
        """A pattern can match only once a line's parts are joined and its colours are removed."""
        names = ("message", *kind_of(record).quoting_fields) if self._redact else ()
        fields = {name: self._redact.value(getattr(record, name)) for name in names}
        return msgspec.structs.replace(record, **fields)
