import asyncio

import click

from afterpod import pipeline
from afterpod.cli.flags import takes


@click.command()
@takes(pipeline.RunSettings)
def command(settings: pipeline.RunSettings) -> None:
    """Archive container logs, Events and endings until stopped."""
    asyncio.run(pipeline.until_signalled(pipeline.run(settings)))
