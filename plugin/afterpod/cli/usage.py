"""`usage`: what fills the archive, and how long its budget lasts."""

import sys
from dataclasses import dataclass

import click
import msgspec

from afterpod.archive.maintain import usage
from afterpod.cli.flags import takes
from afterpod.cli.maintenance import FileScope
from afterpod.render.maintenance_text import usage_text
from afterpod.render.terminal import printable
from afterpod.runtime.settings import duration, setting, size


@dataclass(frozen=True)
class ForecastSettings:
    max_size: int | None = setting(None, "Forecast for this, not the writer's.", "SIZE", size)
    max_age: float | None = setting(None, "Compare with this, not the writer's.", "AGE", duration)


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Choice(("text", "json")),
    default="text",
    envvar="AFTERPOD_OUTPUT",
    help="The output format.",
)
@takes(FileScope, ForecastSettings)
def command(scope: FileScope, limits: ForecastSettings, output: str) -> None:
    """Show what fills the archive, and how long its budget lasts.

    It lists each namespace's size, lines, oldest record and growth, and the noisiest workloads.
    It measures whole files and ignores -l.
    """
    found = usage.measure(scope.archive, scope.folders(), limits.max_size, limits.max_age)
    click.echo(msgspec.json.encode(found) if output == "json" else usage_text(found).rstrip())
    for problem in found.problems:
        click.echo(printable(f"afterpod: {problem}"), err=True)
    sys.exit(1 if found.problems else 0)
