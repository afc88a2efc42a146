import logging
from dataclasses import replace

import click

from afterpod.cli.query_flags import reading_verb, write
from afterpod.query.model import ReportOptions, Scope, Target
from afterpod.query.service import QueryService
from afterpod.render.run_report import as_csv, as_text
from afterpod.render.tables import clock
from afterpod.render.terminal import as_json_lines

log = logging.getLogger("afterpod")

MAX_ROWS = {"text": 40, "html": 500}


@reading_verb(ReportOptions, formats=("json", "csv", "html"))
@click.option("--all", "show_all", is_flag=True, help="Every row, as JSON and CSV always have.")
def command(
    service: QueryService,
    options: ReportOptions,
    scope: Scope,
    target: Target | None,
    output: str,
    show_all: bool,
) -> None:
    """Count runs and their failures, and the GPU and CPU hours that they used and lost.

    `report --since 7d` shows what fails most, what that costs, and what is running now. A run is a
    job or a bare pod. `-o json` prints one object per line, and `-o html` a page with charts.
    """
    if options.limit is None and not show_all:
        options = replace(options, limit=MAX_ROWS.get(output))
    report = service.report(target, scope, options)
    if output == "html":
        from afterpod.render.why_html import render  # imported late, so the others start faster

        ends = {"from": scope.since, "until": scope.until}
        period = " ".join(f"{word} {clock(time)} UTC" for word, time in ends.items() if time)
        write(render("run_report.html", report=report, period=period))
    elif output != "text":
        write(as_csv(report) if output == "csv" else as_json_lines(report.rows))
    elif report.total.runs:
        write(as_text(report))
    else:
        log.info("no runs found")
