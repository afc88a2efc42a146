import logging
import sys

import click

from afterpod.cli.query_flags import reading_verb, write
from afterpod.history.messages import plural
from afterpod.query.model import LogOptions, LogResult, Scope, Target
from afterpod.query.service import QueryService
from afterpod.render.log_lines import LineFormat, LineFormatter, collapsed
from afterpod.render.terminal import as_json

log = logging.getLogger("afterpod")


def _explain_empty_result(target: Target | None, options: LogOptions, result: LogResult) -> None:
    if options.failed and not result.pod_count:
        log.info("no failed pods found")
    elif not target:
        log.info("no lines found")
    elif result.container_count:
        log.info("no lines of %s found; `afterpod why` says if any are missing", target)
    else:
        log.info("no container of %s ever ran; `afterpod why` says why", target)


@reading_verb(LogOptions, LineFormat)
@click.option("--all-containers", is_flag=True, help="Every container, as without -c.")
def command(
    service: QueryService,
    options: LogOptions,
    style: LineFormat,
    scope: Scope,
    target: Target | None,
    output: str,
    all_containers: bool,
) -> None:
    """Print log lines in time order, merged across pods, containers and restarts.

    TARGET is a pod's name, a uid, or KIND/NAME such as job/train. Without one it covers all pods,
    which is useful with --grep.
    """
    if all_containers and options.container:
        raise click.UsageError("give either -c or --all-containers")
    result = service.logs(target, scope, options)
    if result.other_run_count:
        others = plural(result.other_run_count, "other")
        which = (
            "last failed" if options.failed and target and target.kind == "cronjob" else "newest"
        )
        message = "this is the %s run of %s, in %s; `afterpod why` lists %s"
        log.info(message, which, target, result.namespace, others)
    if result.gaps:
        log.warning("lines may be missing: %s", result.gaps[0].message)
    formatter, has_lines = LineFormatter(style, result, bool(target), scope, options), False
    for batch in result.batches:
        has_lines |= bool(batch.lines)
        if style.collapse:
            batch = collapsed(batch)
        if output == "json":
            write("".join(map(as_json, filter(None, batch.lines))))
        else:
            write(formatter.text(batch))
    write(formatter.ending())
    if options.grep is not None and not has_lines:
        sys.exit(1)  # as grep does
    if not has_lines and options.tail != 0:
        _explain_empty_result(target, options, result)
