"""The tables of `ls` and `events`."""

from collections import Counter

from afterpod.query.model import FailureGroup, Row
from afterpod.records import Event
from afterpod.render.overview_text import group_lines
from afterpod.render.tables import Cell, Styled, age, clock, colour_of, paint, section, table
from afterpod.render.terminal import printable
from afterpod.render.why_phrases import cut, reason_of
from afterpod.runtime import times

_POD_HEADER = (
    *("CLUSTER", "NAMESPACE", "NAME", "WORKLOAD", "ATTEMPT", "STATUS", "RESTARTS"),
    *("AGE", "ENDED", "NODE", "UID", "MESSAGE"),
)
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


def _status(row: Row) -> str:
    if row.cause:
        return row.cause
    return f"{row.phase or 'Pending'} ({row.trouble})" if row.trouble else row.phase or "no status"


def pod_table(rows: list[Row], show_namespace: bool, is_wide: bool) -> str:
    now = times.now()
    cells: list[list[Cell]] = [
        [
            row.cluster,
            row.namespace if show_namespace else None,
            row.pod or "<none>",
            row.workload,
            row.attempt,
            Styled(_status(row), colour_of(row.cause or row.trouble)),
            row.restarts or None,
            age(row.created, now),
            row.ended and f"{age(row.ended, now)} ago",
            *((row.node, row.uid, cut(reason_of(row))) if is_wide else (None,) * 3),
        ]
        for row in rows
    ]
    return "\n".join(table(_POD_HEADER, cells)) + "\n"


def failure_summary(rows: list[Row], groups: list[FailureGroup]) -> str:
    counts = Counter(row.cause or row.trouble for row in rows).most_common()
    causes = ", ".join(f"{n:,} {paint(str(cause), colour_of(cause))}" for cause, n in counts)
    # Without an error from a log, the groups only repeat the causes.
    errors = group_lines(groups) if any(group.signature for group in groups) else []
    lines = [*section("By error", errors), "", f"{len(rows):,} failed: {causes}"]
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
