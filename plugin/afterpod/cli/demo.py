"""`demo`: runs the replay, and prints commands to try on its archive."""

import asyncio
import logging
import shlex
from collections import Counter

import click

from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.cli.flags import takes
from afterpod.cli.import_ import counts_text
from afterpod.cli.query_flags import format_report
from afterpod.cli.query_source import open_service
from afterpod.demo.replay import replay
from afterpod.query.model import Scope, Target
from afterpod.render.terminal import printable
from afterpod.sources.cluster.tracker import ScopeSettings

LEAD, LEAD_NAMESPACE = Target("ddp-slow", "job"), "team-a"


@click.command()
@takes(WriterSettings(writer="demo"), ScopeSettings)
def command(writer: WriterSettings, scope: ScopeSettings) -> None:
    """Replay recordings of failed pods into an archive, with no cluster."""
    click.echo("This is a replay of recordings from a real cluster; no cluster is contacted.")
    click.echo("Their logs go over the Forward protocol, as they would from Fluent.\n")
    logging.getLogger("afterpod").setLevel(logging.WARNING)
    records = asyncio.run(replay(writer, scope))
    root = printable(shlex.quote(str(writer.archive)))
    namespaces = sorted({record.namespace for record in records})
    if LEAD_NAMESPACE in namespaces:
        click.echo("Three ranks of a PyTorch job died. Two only lost their connection, and the")
        click.echo("third buried its traceback under a footer. The pods no longer exist.")
        click.echo(f"\n$ afterpod why {LEAD} -n {LEAD_NAMESPACE} --archive {root}\n")
        report = open_service([writer.archive]).why(LEAD, Scope(namespace=(LEAD_NAMESPACE,)))
        click.echo(format_report(report, "text"))
    click.echo(f"Archived in {root}, a folder for each namespace:")
    for namespace in namespaces:
        own = Counter(record.kind for record in records if record.namespace == namespace)
        click.echo(f"  {namespace}/  {counts_text(own)}")
    click.echo("\nTry:\n")
    click.echo(f"  afterpod ls --failed --archive {root}")
    click.echo(f"  afterpod why train -n oom-killed --archive {root}")
    click.echo(f"  afterpod logs {LEAD} --collapse --archive {root}")
    click.echo(
        f"  grep -h train {root}/oom-killed/* | sort | jq -r '[.time, .kind, .message] | @tsv'"
    )
    events = f"{root}/*/*.events.jsonl"
    click.echo(f"""  jq 'select(.kind == "exit" and .cause == "oom-killed")' {events}""")
    click.echo("\nOr browse the failures and their logs in a web page:\n")
    click.echo(f"  afterpod ui --archive {root}")
