import shlex
from dataclasses import dataclass
from pathlib import Path

import click

from afterpod.cli.ls import ListSettings, list_pods
from afterpod.cli.query_flags import format_report, reading_verb, write
from afterpod.query.model import Overview, Scope, Target, count
from afterpod.query.service import QueryService
from afterpod.render.terminal import as_json
from afterpod.runtime.settings import setting


@dataclass(frozen=True)
class WhySettings:
    all: bool = setting(False, "Leave nothing out: every pod, Event and group, and the last lines.")
    lines: int | None = setting(
        None, "Show the last N lines of the log. [default: 10, if no error is found]", "N", count
    )


def _reading(paths: tuple[Path, ...], command: str) -> str:
    """Make a suggested command read the saved files, since the temporary archive will be gone."""
    words = shlex.split(command)
    kept = words[: words.index("--archive")] if "--archive" in words else words
    return shlex.join([*kept, *(word for path in paths for word in ("--from", str(path)))])


def _format_overview(overview: Overview, output: str, show_all: bool) -> str:
    if output == "json":
        return as_json(overview, indent=2)
    if output == "html":
        from afterpod.render.why_html import overview_html

        return overview_html(overview)
    from afterpod.render.overview_text import overview_text

    return overview_text(overview, show_all)


@reading_verb(WhySettings, needs_subject=True, formats=("json", "html"))
def command(
    service: QueryService, settings: WhySettings, scope: Scope, target: Target | None, output: str
) -> None:
    """Say how a pod or a workload ended, and which error explains it.

    TARGET is a pod's name, a uid, or KIND/NAME such as job/train or tfjob/mnist. A pod's name
    covers all pods that have had it, and a workload's name means its newest run.

    For node/NAME, or for -l without a TARGET, it groups the failures of all those pods. With
    --from and no TARGET, it lists what failed.
    """
    paths = click.get_current_context().params["saved_files"]
    if target and target.kind != "node":
        report = service.why(target, scope, details=output == "html", lines=settings.lines)
        if paths and report.answer.command:
            report.answer.command = _reading(paths, report.answer.command)
        write(format_report(report, output, settings.all, settings.lines is not None))
    elif target or scope.selector or scope.node or (paths and output == "html"):
        node = target.name if target else scope.node
        overview = service.overview(scope, node, only_failed=output != "json")
        write(_format_overview(overview, output, settings.all))
    else:
        list_pods(service, ListSettings(failed=True, all=settings.all), scope, None, output)
