import logging
from dataclasses import dataclass
from itertools import islice

from afterpod.cli.query_flags import reading_verb, write
from afterpod.query.model import Endings, ListOptions, Scope, Target
from afterpod.query.service import QueryService
from afterpod.render.lists import PodTable, failure_summary
from afterpod.render.terminal import as_json_lines
from afterpod.runtime.settings import setting

log = logging.getLogger("afterpod")

# A longer list is printed in parts, so that memory does not grow with it.
ROWS_AT_ONCE = 10_000
# More would bury the summary of `--failed`.
MAX_FAILED_ROWS = 20


@dataclass(frozen=True)
class ListSettings(Endings):
    all: bool = setting(False, f"With --failed: every pod, not only the last {MAX_FAILED_ROWS}.")


@reading_verb(ListSettings, formats=("wide", "json"))
def command(
    service: QueryService, settings: ListSettings, scope: Scope, target: Target | None, output: str
) -> None:
    """List current and deleted pods, oldest first, with how each ended.

    `ls --failed --since 24h` shows what went wrong overnight, grouped by error. With a TARGET it
    lists the pods of all its runs. `-o json` prints one object per line.
    """
    list_pods(service, settings, scope, target, output)


def list_pods(
    service: QueryService, settings: ListSettings, scope: Scope, target: Target | None, output: str
) -> None:
    shows_errors = bool(settings.failed or settings.blame or output != "text")
    options = ListOptions(settings.failed, shows_errors, settings.state, settings.blame)
    rows = service.ls(target, scope, options)
    table, count = PodTable(len(scope.namespace) != 1, output == "wide", shows_errors), 0
    failed = list(rows) if settings.failed and output != "json" else []
    left_out = 0 if settings.all or output == "wide" else max(len(failed) - MAX_FAILED_ROWS, 0)
    rows = iter(failed[left_out:]) if failed else rows
    while part := list(islice(rows, ROWS_AT_ONCE)):
        count += len(part)
        write(as_json_lines(part) if output == "json" else table.text(part))
    if left_out:
        write(f"and {left_out:,} earlier, which --all lists too\n")
    if failed:
        write(failure_summary(failed, [group for group, _ in service.groups(failed)]))
    elif not count and output != "json":
        log.info("no failed pods found" if settings.failed else "no pods found")
