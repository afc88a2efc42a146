import logging
from collections import Counter
from dataclasses import dataclass

from afterpod.cli.query_flags import as_json, reading_verb, write
from afterpod.query import listing
from afterpod.query.archives import Archives
from afterpod.query.listing import Row
from afterpod.query.scope import Scope
from afterpod.query.targets import Target
from afterpod.render.tables import Cell, Styled, age, colour_of, paint, table
from afterpod.runtime import times
from afterpod.runtime.settings import setting

log = logging.getLogger("afterpod")

_HEADER = (
    *("CLUSTER", "NAMESPACE", "NAME", "WORKLOAD", "ATTEMPT", "STATUS", "RESTARTS"),
    *("AGE", "ENDED", "NODE", "UID", "MESSAGE"),
)


@dataclass(frozen=True)
class ListSettings:
    failed: bool = setting(False, "Only what did not succeed, or is stuck or failing now.")


def _status(row: Row) -> str:
    if row.cause:
        return row.cause
    return f"{row.phase or 'Pending'} ({row.trouble})" if row.trouble else row.phase or "no status"


def _cells(row: Row, now: str, has_namespace: bool, is_wide: bool) -> list[Cell]:
    return [
        row.cluster,
        row.namespace if has_namespace else None,
        row.pod or "<none>",
        row.workload,
        row.attempt,
        Styled(_status(row), colour_of(row.cause or row.trouble)),
        row.restarts or None,
        age(row.created, now),
        row.ended and f"{age(row.ended, now)} ago",
        *((row.node, row.uid, row.message) if is_wide else (None,) * 3),
    ]


@reading_verb(ListSettings, formats=("wide", "json"))
def command(settings: ListSettings, scope: Scope, target: Target | None, output: str) -> None:
    """List pods, living and gone, oldest first, with how each ended.

    `ls --failed --since 24h` shows what went wrong overnight. With a TARGET it lists the pods of
    all its runs. `-o json` gives one object on each line.
    """
    rows = listing.rows(Archives(scope), target, settings.failed)
    if output == "json":
        write("".join(map(as_json, rows)))
    elif not rows:
        log.info("no failed pods found" if settings.failed else "no pods found")
    else:
        now, has_namespace = times.now(), len(scope.namespace) != 1
        lines = table(_HEADER, [_cells(row, now, has_namespace, output == "wide") for row in rows])
        if settings.failed:
            counts = Counter(row.cause or row.trouble for row in rows).most_common()
            causes = ", ".join(
                f"{n:,} {paint(str(cause), colour_of(cause))}" for cause, n in counts
            )
            lines += ["", f"{len(rows):,} failed: {causes}"]
        write("\n".join(lines) + "\n")
