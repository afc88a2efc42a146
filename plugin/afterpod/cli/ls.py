import logging
from dataclasses import dataclass

from afterpod.cli.query_flags import reading_verb, write
from afterpod.cli.saved_files import reads_saved_files
from afterpod.query.model import Scope, Target
from afterpod.query.service import QueryService
from afterpod.render.lists import failure_summary, pod_table
from afterpod.render.terminal import as_json
from afterpod.runtime.settings import setting

log = logging.getLogger("afterpod")


@dataclass(frozen=True)
class ListSettings:
    failed: bool = setting(False, "Only what did not succeed, or is stuck or failing now.")


@reads_saved_files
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
    shows_errors = settings.failed or output != "text"
    rows = service.ls(target, scope, only_failed=settings.failed, diagnose=shows_errors)
    if output == "json":
        write("".join(map(as_json, rows)))
    elif not rows:
        log.info("no failed pods found" if settings.failed else "no pods found")
    else:
        text = pod_table(rows, len(scope.namespace) != 1, output == "wide")
        write(text + failure_summary(rows, service.groups(rows)) if settings.failed else text)
