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
from afterpod.runtime.settings import duration, one_of, setting, size


@dataclass(frozen=True)
class UsageSettings:
    output: str = setting("text", "The format.", "text|json", one_of("text", "json"), "-o")
    max_size: int | None = setting(None, "Forecast for this, not the writer's.", "SIZE", size)
    max_age: float | None = setting(None, "Compare with this, not the writer's.", "AGE", duration)


@click.command()
@takes(FileScope, UsageSettings)
def command(scope: FileScope, settings: UsageSettings) -> None:
    """Show what fills the archive, and how long its budget lasts.

    It lists each namespace's size, lines, oldest record and growth, and the noisiest workloads.
    It measures whole files and ignores -l.
    """
    found = usage.measure(scope.archive, scope.folders(), settings.max_size, settings.max_age)
    is_json = settings.output == "json"
    click.echo(msgspec.json.encode(found) if is_json else usage_text(found).rstrip())
    for problem in found.problems:
        click.echo(printable(f"afterpod: {problem}"), err=True)
    sys.exit(1 if found.problems else 0)
