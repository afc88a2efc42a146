"""Sends one destination the `outcome` and `stuck` records of its namespaces."""

import contextlib
import time
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import msgspec
from prometheus_client import Counter

from afterpod.archive import layout
from afterpod.archive.output_cursor import CURSORS, UNJUDGED_SECONDS, Portion
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.writer import Writer
from afterpod.outputs.driver import DeliveryError, Output
from afterpod.outputs.notify import folding, refused
from afterpod.outputs.notify.destinations import NAME_PREFIX, Destination, NotifySettings
from afterpod.outputs.notify.folding import Fold, Folds, Place
from afterpod.outputs.notify.notices import (
    Notice,
    error_of,
    notice_of,
    page_link,
    state_of,
    summary_of,
)
from afterpod.outputs.notify.refused import Notification, Refused
from afterpod.outputs.notify.senders import Failure
from afterpod.query.masking import Masker
from afterpod.records import Outcome, Stuck, decode_line, is_namespace
from afterpod.runtime import metrics, times
from afterpod.runtime.credentials import mask_record
from afterpod.runtime.tasks import in_daemon_thread

SENT = Counter("afterpod_notifications", "Messages sent with --notify", ["destination"])
FOLDED = Counter("afterpod_folded_notifications", "Records left to a summary", ["destination"])

_KIND_FIELDS = [f'"kind":"{kind.KIND}"'.encode() for kind in (Outcome, Stuck)]


def _without_other_namespaces(record: Outcome | Stuck) -> Outcome | Stuck:
    """A scheduler's words can name another team's pod, such as the one that preempted this."""
    own_uids = {record.uid, record.workload_uid}
    masked = Masker(frozenset({record.namespace}), own_uids.__contains__).masked(record)
    return msgspec.structs.replace(record, message=masked.message)


def _unsent_note(writer: Writer, name: str) -> Path:
    """Says since when a destination has failed. Unlike the cursors, it is part of a backup."""
    return writer.root / f".{writer.name}.{zlib.crc32(name.encode()):08x}.unsent"


class NotifyOutput(Output[Notification]):
    retry_seconds = (1, 120)
    commits_each_message = True
    skips_history = True

    def __init__(self, destination: Destination, settings: NotifySettings) -> None:
        self.name = destination.name
        self.destination, self._settings = destination, settings

    def start(self, writer: Writer) -> None:
        self._folds = Folds(self.name, writer.positions)
        self._refused = Refused(self.name, self._folds.changes, writer.positions)
        self._writer, self._note = writer, _unsent_note(writer, self.name)

    def unsent_since(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            return times.normalized(self._note.read_text())
        return None

    def wants_folder(self, folder: str) -> bool:
        return is_namespace(folder) and self.destination.wants(folder)

    def take_changes(self) -> Mapping[str, bytes | None]:
        return self._folds.changes.take()

    def _is_wanted(self, record: Outcome | Stuck) -> bool:
        if isinstance(record, Outcome) and record.is_unconfirmed:
            return False  # without the logs, every success of its system would be reported
        if isinstance(record, Outcome) and record.corrects == record.cause:
            return False  # the same failure was reported already
        if (choice := self.destination.choice) and choice not in (record.notify or ()):
            return False
        return self.is_news(record.time) and state_of(record) in self._settings.notify_on

    def messages(self, portion: Portion) -> Iterator[tuple[Notification, int]]:
        unread = len(portion.data)
        for line in portion.data.split(b"\n")[:-1]:
            cursor = msgspec.structs.replace(portion.end, offset=portion.end.offset - unread)
            unread -= len(line) + 1
            try:
                record = decode_line(line) if any(kind in line for kind in _KIND_FIELDS) else None
                if not (isinstance(record, Outcome | Stuck) and self._is_wanted(record)):
                    continue
                notice_of(record, "", with_logs=True)  # so that it cannot fail when it is sent
            except Exception:  # a sender can relay anything, and it would stop the writer for good
                metrics.dropped("notify-unreadable", f"{self.name}: skipped a damaged record")
                continue
            place = Place(portion.stream.folder, cursor, zlib.crc32(line))
            if self.destination.takes_records or self._folds.admit(record, place, time.time()):
                yield Notification(Fold(state_of(record), 0, 0).add(record, place)), unread
            else:
                FOLDED.labels(self.name).inc()

    def seconds_to_timer(self) -> float | None:
        waits = [each.due - time.monotonic() for each in self._refused.messages.values()]
        if (due := self._folds.next_due(now := time.time())) is not None:
            waits.append(due - now)
        return min(waits, default=None)

    def timed_messages(self) -> Iterator[Notification]:
        yield from map(Notification, self._folds.take_due(time.time()))
        now = time.monotonic()
        # One at a time, so that new messages get their turns in between.
        yield from [each for each in self._refused.messages.values() if each.due <= now][:1]

    def _record_at(self, place: Place) -> Outcome | Stuck | None:
        """Read a record again, unless it has been purged or has expired."""
        with contextlib.suppress(OSError, DamagedFileError), self._writer.commits_paused():
            for file in layout.files(self._writer.root, [place.folder], self._writer.name):
                if (file.family, file.place) == ("events", place.cursor.place):
                    with FileReader(file) as reader:
                        _, data = next(reader.read(start=place.cursor.offset_in(file)), (0, b""))
                    line = data.partition(b"\n")[0]
                    record = decode_line(line) if zlib.crc32(line) == place.checksum else None
                    if isinstance(record, Outcome | Stuck):
                        return _without_other_namespaces(mask_record(record))
        return None

    def _notice(self, fold: Fold, record: Outcome | Stuck | None, with_logs: bool) -> Notice:
        program, page = self._settings.notify_command, self._settings.page_url
        only = record if sum(fold.causes.values()) == 1 else None
        link = page_link(page, fold.examples[0][0], only) if page else ""
        if only:
            return notice_of(only, program, with_logs)._replace(link=link)
        reason = ", for various reasons" if fold.is_mixed else " in the same way"
        if fold.state in ("succeeded", "cancelled") or sum(fold.causes.values()) == 1:
            reason = ""
        notice = summary_of(fold.state, fold.causes, fold.examples, reason, program)
        line = record and with_logs and not fold.is_mixed and error_of(record).get("line")
        return notice._replace(quotes=[str(line)] if line else [], link=link)

    def _send(self, message: Notification) -> Failure | None:
        fold, destination = message.fold, self.destination
        record = self._record_at(fold.first) if fold.first else None
        if destination.takes_records and not record:
            metrics.dropped("notify-unreadable", f"{self.name}: a record was deleted unsent")
            return None
        # What a pod printed is the likeliest reason for a refusal.
        is_suspect = (message.strikes or 0) >= refused.MAX_STRIKES // 2
        with_logs = not (self._settings.notify_no_logs or is_suspect)
        failure = destination.send(self._notice(fold, record, with_logs), message.delivered)
        if failure and failure.blames_content and with_logs and not message.tries:
            failure = destination.send(self._notice(fold, record, False), message.delivered)
        if not failure:
            SENT.labels(self.name).inc()
        return failure

    async def send(self, message: Notification) -> None:
        failure = await in_daemon_thread(lambda: self._send(message))
        part = f"{self.name}, set aside"
        with contextlib.suppress(OSError):
            if failure and not self.unsent_since():
                self._note.write_text(times.shifted(times.now(), -UNJUDGED_SECONDS))
        if failure is None:
            self._refused.discard(message)
            self._refused.note_delivery()
        elif failure.is_outage and message.key not in self._refused.messages:
            raise DeliveryError(self.destination.describe(failure))
        else:
            problem = self.destination.describe(failure)
            if failure.is_outage:  # which is no evidence against the message
                message.strikes = None
            if self._refused.postpone(message, time.monotonic(), failure.is_unanswered):
                metrics.failing(part, f"{problem}; it is set aside, and tried again")
            else:
                namespace, target = message.fold.examples[0]
                metrics.dropped("notify-refused", f"{problem}; gave up on {target} in {namespace}")
        if not self._refused.messages:
            metrics.working(part)
            with contextlib.suppress(OSError):
                self._note.unlink()


def forget_removed_destinations(committer: Committer, names: Collection[str]) -> None:
    """Drop their state, so that one which is added again does not replay the time between."""
    writer = committer.writer
    for note in writer.root.glob(f".{writer.name}.*.unsent"):
        if all(note != _unsent_note(writer, name) for name in names):
            note.unlink()
    stale = [
        key
        for prefix in (CURSORS, folding.STATE_PREFIX, refused.STATE_PREFIX)
        for key in writer.positions(prefix + NAME_PREFIX)
        if key.removeprefix(prefix).partition("/")[0] not in names
    ]
    if stale:
        metrics.warn("notify", "a --notify destination was removed, with anything it had to send")
        committer.submit_records([], dict.fromkeys(stale))
