"""The tables of `ls` and `events`."""

from collections import Counter
from functools import cache

from afterpod.causes import Cause
from afterpod.query.model import FailureGroup, Row
from afterpod.records import Event
from afterpod.render.overview_text import group_lines
from afterpod.render.tables import Cell, Styled, age, ages, clock, colour_of, paint, section, table
from afterpod.render.terminal import printable
from afterpod.render.why_phrases import cut, reason_of
from afterpod.runtime import times

_POD_HEADER = (
    *("CLUSTER", "NAMESPACE", "NAME", "WORKLOAD", "ATTEMPT", "STATUS", "BLAME", "RETRY"),
    *("RESTARTS", "AGE", "ENDED", "NODE", "UID", "MESSAGE"),
)
_RETRY = {True: "yes", False: "no", None: None}
_EVENT_HEADER = (
    "CLUSTER",
    "NAMESPACE",
    "LAST SEEN",
    "SOURCE",
    "TYPE",
    "REASON",
    "OBJECT",
    "MESSAGE",
)


@cache
def _status(cause: Cause | None, trouble: Cause | None, phase: str | None) -> Styled:
    text = f"{phase or 'Pending'} ({trouble})" if trouble else phase or "no status"
    return Styled(cause or text, colour_of(cause or trouble))


class PodTable:
    """Lays out the rows of `ls` in parts. The header is repeated only if the columns change."""

    def __init__(self, show_namespace: bool, is_wide: bool, shows_blame: bool) -> None:
        self._show_namespace, self._is_wide = show_namespace, is_wide
        self._shows_blame = shows_blame
        self._widths: dict[int, int] = {}
        self._header = ""

    def text(self, rows: list[Row]) -> str:
        age_of, is_wide = ages(times.now()), self._is_wide
        cells: list[list[Cell]] = [
            [
                row.cluster,
                row.namespace if self._show_namespace else None,
                row.pod or "<none>",
                row.workload,
                row.attempt,
                _status(row.cause, row.trouble, row.phase),
                *((row.blame, _RETRY[row.retryable]) if self._shows_blame else (None,) * 2),
                row.restarts or None,
                age_of(row.created),
                row.ended and f"{age_of(row.ended)} ago",
                *((row.node, row.uid, cut(reason_of(row))) if is_wide else (None,) * 3),
            ]
            for row in rows
        ]
        lines = table(_POD_HEADER, cells, widths=self._widths)
        is_known, self._header = lines[0] == self._header, lines[0]
        return "\n".join(lines[is_known:]) + "\n"


def failure_summary(rows: list[Row], groups: list[FailureGroup]) -> str:
    counts = Counter(row.cause or row.trouble for row in rows).most_common()
    causes = ", ".join(f"{n:,} {paint(str(cause), colour_of(cause))}" for cause, n in counts)
    # Without an error from a log, the groups only repeat the causes.
    errors = group_lines(groups) if any(group.signature for group in groups) else []
    blames = Counter(row.blame for row in rows).most_common()
    by_blame = f"By blame: {', '.join(f'{n:,} {blame}' for blame, n in blames)}"
    lines = [*section("By error", errors), "", by_blame, f"{len(rows):,} failed: {causes}"]
    return "\n".join(lines) + "\n"


def _last_seen(event: Event, now: str | None = None) -> str:
    """Format kubectl's LAST SEEN column: as an age, or without `now` as a UTC time."""
    when = age(event.time, now) if now else clock(event.time)
    if event.count == 1:
        return when
    return f"{when} (x{event.count} over {age(event.first_time or event.time, event.time)})"


def event_table(events: list[Event], show_namespace: bool, is_wide: bool) -> str:
    now = None if is_wide else times.now()
    cells: list[list[Cell]] = [
        [
            event.cluster,
            event.namespace if show_namespace else None,
            _last_seen(event, now),
            event.source if is_wide else None,
            Styled(event.type or "", "red" if event.type == "Warning" else None),
            event.reason,
            f"{event.object.kind}/{event.object.name}",
            event.message,
        ]
        for event in events
    ]
    return "\n".join(table(_EVENT_HEADER, cells)) + "\n"


def event_line(event: Event) -> str:
    """Format one Event as `wait` prints it."""
    subject = f"{event.object.kind}/{event.object.name}"
    return printable(
        f"{_last_seen(event)}  {event.type}  {event.reason}  {subject}: {event.message}"
    )
