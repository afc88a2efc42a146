import asyncio

import click

from afterpod import pipeline
from afterpod.cli.flags import takes
from afterpod.runtime.process import until_signalled


@click.command()
@takes(pipeline.RunSettings)
def command(settings: pipeline.RunSettings) -> None:
    """Archive container logs, Events and endings until stopped."""
    asyncio.run(until_signalled(pipeline.run(settings)))
