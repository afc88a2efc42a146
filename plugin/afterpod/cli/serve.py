import asyncio

import click

from afterpod.cli.flags import GroupedCommand, takes
from afterpod.runtime.process import until_signalled
from afterpod.server.serve_settings import ServeSettings


@click.command(cls=GroupedCommand)
@takes(ServeSettings)
def command(settings: ServeSettings) -> None:
    """Let each team read its own pods over HTTP.

    Whoever may `get pods/log` in a namespace may read that namespace's archive. Callers send a
    bearer token, or come through kube-apiserver when this is registered as an APIService.
    """
    from afterpod.server.listener import serve  # imported late, so that --help starts faster

    asyncio.run(until_signalled(serve(settings)))
