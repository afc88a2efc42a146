import logging
from dataclasses import dataclass

from afterpod.cli.query_flags import reading_verb, write
from afterpod.query.model import Scope, Target
from afterpod.query.service import QueryService
from afterpod.render.lists import event_table
from afterpod.render.terminal import as_json
from afterpod.runtime.settings import setting

log = logging.getLogger("afterpod")


@dataclass(frozen=True)
class EventSettings:
    warnings: bool = setting(False, "Only Events of type Warning.")


@reading_verb(EventSettings, formats=("wide", "json"))
def command(
    service: QueryService, settings: EventSettings, scope: Scope, target: Target | None, output: str
) -> None:
    """List Events, oldest first, each with its latest count.

    With a TARGET it lists those of its pods, their owners and their nodes. `-o wide` shows UTC
    times instead of ages, and `-o json` prints one record per line.
    """
    events = service.events(target, scope, only_warnings=settings.warnings)
    if output == "json":
        write("".join(map(as_json, events)))
    elif not events:
        log.info("no Events found")
    else:
        write(event_table(events, len(scope.namespace) != 1, output == "wide"))
