import logging
from dataclasses import dataclass

from afterpod.cli.query_flags import as_json, reading_verb, write
from afterpod.query import listing
from afterpod.query.archives import Archives
from afterpod.query.scope import Scope
from afterpod.query.targets import Target
from afterpod.records import Event
from afterpod.render.tables import Cell, Styled, age, clock, table
from afterpod.runtime import times
from afterpod.runtime.settings import setting

log = logging.getLogger("afterpod")


@dataclass(frozen=True)
class EventSettings:
    warnings: bool = setting(False, "Only Events of type Warning.")


def seen(event: Event, now: str | None = None) -> str:
    """As in kubectl. Without `now`, by the clock."""
    when = age(event.time, now) if now else clock(event.time)
    if event.count == 1:
        return when
    return f"{when} (x{event.count} over {age(event.first_time or event.time, event.time)})"


def row(event: Event) -> list[Cell]:
    return [
        Styled(event.type or "", "red" if event.type == "Warning" else None),
        event.reason,
        f"{event.object.kind}/{event.object.name}",
        event.message,
    ]


@reading_verb(EventSettings, formats=("wide", "json"))
def command(settings: EventSettings, scope: Scope, target: Target | None, output: str) -> None:
    """List Events, oldest first, each with its latest count.

    For a TARGET: those of its pods, their owners and their nodes. `-o wide` gives times in UTC in
    place of ages, and `-o json` one record on each line.
    """
    events = listing.events(Archives(scope), target)
    events = [event for event in events if event.type == "Warning" or not settings.warnings]
    if output == "json":
        write("".join(map(as_json, events)))
    elif not events:
        log.info("no Events found")
    else:
        is_wide = output == "wide"
        now = None if is_wide else times.now()
        rows: list[list[Cell]] = [
            [
                event.cluster,
                event.namespace if len(scope.namespace) != 1 else None,
                seen(event, now),
                event.source if is_wide else None,
                *row(event),
            ]
            for event in events
        ]
        header = (
            "CLUSTER",
            "NAMESPACE",
            "LAST SEEN",
            "SOURCE",
            "TYPE",
            "REASON",
            "OBJECT",
            "MESSAGE",
        )
        write("\n".join(table(header, rows)) + "\n")
