import importlib.util

import click

from afterpod.api import Archive
from afterpod.cli.flags import takes
from afterpod.cli.query_source import ContextSettings, SourceSettings, named_service
from afterpod.runtime.errors import AfterpodError


@click.command()
@takes(ContextSettings, SourceSettings)
def command(context: ContextSettings, source: SourceSettings) -> None:
    """Let a coding agent ask, through read-only MCP tools on stdin and stdout.

    It reads with your own credentials, and masks credentials in what it answers.
    """
    if not importlib.util.find_spec("mcp"):
        raise AfterpodError("this needs the MCP SDK: install afterpod with its extra, as '.[mcp]'")
    from afterpod.mcp_server import server_for

    service, _ = named_service(context, source)
    server_for(Archive._of(service)).run()
