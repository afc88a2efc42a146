"""`run` and `filter`, the verbs that keep running until they are stopped."""

import asyncio

import click

from afterpod import pipeline
from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.cli.flags import GroupedCommand, takes
from afterpod.filter import role
from afterpod.runtime.process import until_signalled

_COMMON_FLAGS = (
    "--archive",
    "--api-logs",
    "--node-logs",
    "--listen",
    "--namespace",
    "--context",
    "--max-age",
    "--max-size",
    "--notify-file",
)


@click.command(cls=GroupedCommand, common=_COMMON_FLAGS)
@takes(pipeline.RunSettings)
def run(settings: pipeline.RunSettings) -> None:
    """Archive container logs, Events and endings until stopped.

    It watches the cluster of your kubeconfig. Choose where the logs come from:

    \b
      afterpod run --api-logs -n ml           # from the API server
      afterpod run --node-logs /var/log/pods  # from this node's files
      afterpod run                            # from Fluent Bit or fluentd

    The common options come first, and the others follow by topic.
    """
    asyncio.run(until_signalled(pipeline.run(settings)))


@click.command(cls=GroupedCommand)
@takes(role.FilterSettings)
def filter_(settings: role.FilterSettings) -> None:
    """Add each pod's workload and status to Fluent's records.

    It reads stdin and writes stdout, for fluentd's exec_filter. With --listen and --emit-to it
    speaks Forward on both sides, for Fluent Bit.
    """
    policy = pipeline.policy_of(settings.scope, settings.workloads, WriterSettings())
    asyncio.run(until_signalled(role.run(settings, policy)))
