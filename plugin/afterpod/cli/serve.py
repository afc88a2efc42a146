"""`serve`, and the two verbs that the chart runs beside it."""

import asyncio

import click

from afterpod.cli.flags import GroupedCommand, takes
from afterpod.runtime.errors import UsageError
from afterpod.runtime.process import until_signalled
from afterpod.server.serve_settings import FrontSettings, KeySettings, ServeSettings
from afterpod.transport.kube_api import Api, ClusterSettings, find_api


@click.command(cls=GroupedCommand)
@takes(ServeSettings)
def command(settings: ServeSettings) -> None:
    """Let each team read its own pods over HTTP.

    Whoever may `get pods/log` in a namespace may read that namespace's archive. Callers send a
    bearer token, or come through kube-apiserver when this is registered as an APIService.
    """
    from afterpod.server.listener import serve  # imported late, so that --help starts faster

    asyncio.run(until_signalled(serve(settings)))


def _own_cluster() -> Api:
    if not (api := find_api(ClusterSettings())):
        raise UsageError("this verb is for the chart's pods, and needs their cluster")
    return api


@click.command()
@takes(FrontSettings)
def front(settings: FrontSettings) -> None:
    """Answer kube-apiserver's discovery, and pass queries to the archiver's `serve`."""
    from afterpod.server.front import run_front

    asyncio.run(until_signalled(run_front(_own_cluster(), settings)))


@click.command()
@takes(KeySettings)
def keys(settings: KeySettings) -> None:
    """Write a pod's keys, and create their Secrets if no other pod has."""
    from afterpod.server.keys import write_keys

    write_keys(_own_cluster(), settings)
