import asyncio

import click

from afterpod import pipeline
from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.cli.flags import takes
from afterpod.filter import role
from afterpod.filter.filter_settings import FilterSettings
from afterpod.runtime.process import until_signalled


@click.command()
@takes(FilterSettings)
def command(settings: FilterSettings) -> None:
    """Add each pod's workload and status to Fluent's records.

    It reads stdin and writes stdout, for fluentd's exec_filter. With --listen and --emit-to it
    speaks Forward on both sides, for Fluent Bit.
    """
    policy = pipeline.policy_of(settings.scope, settings.workloads, WriterSettings())
    asyncio.run(until_signalled(role.run(settings, policy)))
