"""Sends one destination the `outcome` and `stuck` records of its namespaces."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from functools import partial

import msgspec
from prometheus_client import Counter

from afterpod.archive.output_cursor import CURSORS, Portion
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.writer import Writer
from afterpod.loglines import Redactor
from afterpod.outputs.driver import Output
from afterpod.outputs.notify.destinations import NAME_PREFIX, Destination, NotifySettings
from afterpod.outputs.notify.folding import STATE_PREFIX, Fold, Folds
from afterpod.outputs.notify.notices import Notice, notice_of, state_of, summary_of
from afterpod.query.masking import Masker
from afterpod.query.service import QueryService
from afterpod.records import Outcome, Stuck, decode_line, is_namespace
from afterpod.runtime import metrics
from afterpod.runtime.credentials import mask_record
from afterpod.runtime.tasks import in_daemon_thread

log = logging.getLogger("afterpod")

SENT = Counter("afterpod_notifications", "Messages sent with --notify", ["destination"])
FOLDED = Counter("afterpod_folded_notifications", "Records left to a summary", ["destination"])

_KIND_FIELDS = [f'"kind":"{kind.KIND}"'.encode() for kind in (Outcome, Stuck)]


def _without_other_namespaces(record: Outcome | Stuck) -> Outcome | Stuck:
    """A scheduler's words can name another team's pod, such as the one that preempted this."""
    own_uids = {record.uid, record.workload_uid}
    masked = Masker(frozenset({record.namespace}), own_uids.__contains__).masked(record)
    return msgspec.structs.replace(record, message=masked.message)


class NotifyOutput(Output[Notice | Fold]):
    retry_seconds = (1, 120)
    commits_each_message = True
    skips_history = True

    def __init__(self, destination: Destination, settings: NotifySettings) -> None:
        self.name = destination.name
        self._destination, self._settings = destination, settings

    def start(self, writer: Writer) -> None:
        self._folds = Folds(self.name, writer.positions)
        self._redact = Redactor(writer.settings.redact)
        self._queries = QueryService([writer.root], warn=partial(metrics.warn, self.name))

    def wants_folder(self, folder: str) -> bool:
        return is_namespace(folder) and self._destination.wants(folder)

    def take_changes(self) -> Mapping[str, bytes | None]:
        return self._folds.changes.take()

    def _is_wanted(self, record: Outcome | Stuck) -> bool:
        return record.time[:19] >= self.since[:19] and state_of(record) in self._settings.notify_on

    def messages(self, portion: Portion) -> Iterator[tuple[Notice | Fold, int]]:
        unread, settings = len(portion.data), self._settings
        for line in portion.data.split(b"\n")[:-1]:
            unread -= len(line) + 1
            try:
                record = decode_line(line) if any(kind in line for kind in _KIND_FIELDS) else None
                if not (isinstance(record, Outcome | Stuck) and self._is_wanted(record)):
                    continue
                record = _without_other_namespaces(mask_record(record))
                notice = notice_of(record, settings.notify_command, not settings.notify_no_logs)
            except Exception:  # a sender can relay anything, and it would stop the writer for good
                metrics.dropped("notify-unreadable", f"{self.name}: skipped a damaged record")
                continue
            if self._folds.admit(record, time.time()):
                yield notice, unread
            else:
                FOLDED.labels(self.name).inc()

    def seconds_to_timer(self) -> float | None:
        due = self._folds.next_due()
        return None if due is None else due - time.time()

    def timed_messages(self) -> Iterator[Fold]:
        return self._folds.take_due(time.time())

    def _summary(self, fold: Fold) -> Notice:
        if fold.state in ("succeeded", "cancelled"):
            reason = ""
        else:
            reason = ", for various reasons" if fold.is_mixed else " in the same way"
        program = self._settings.notify_command
        notice = summary_of(fold.state, fold.causes, fold.examples, reason, program)
        return notice._replace(quotes=self._shared_error(fold))

    def _shared_error(self, fold: Fold) -> list[str]:
        """It is read from the archive only now, so a purge applies to it."""
        if not fold.error_from or self._settings.notify_no_logs:
            return []
        try:
            diagnosis = self._queries.diagnosis(fold.examples[0][0], fold.error_from)
        except Exception:  # the counts are worth sending without it
            log.exception("%s: cannot read the error for a summary", self.name)
            return []
        # A crash loop's is made from the log, where a pattern misses a line that came in parts.
        return [self._redact.text(diagnosis.message)] if diagnosis else []

    def _send(self, message: Notice | Fold) -> None:
        self._destination.send(self._summary(message) if isinstance(message, Fold) else message)

    async def send(self, message: Notice | Fold) -> None:
        await in_daemon_thread(lambda: self._send(message))
        SENT.labels(self.name).inc()


def forget_removed_destinations(committer: Committer, names: Collection[str]) -> None:
    """Drop their state, so that one which is added again does not replay the time between."""
    stale = [
        key
        for prefix in (CURSORS, STATE_PREFIX)
        for key in committer.writer.positions(prefix + NAME_PREFIX)
        if key.removeprefix(prefix).partition("/")[0] not in names
    ]
    if stale:
        committer.submit_records([], dict.fromkeys(stale))
