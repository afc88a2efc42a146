"""`demo`: imports the recordings, and prints commands to try on that archive."""

import asyncio
import shlex
from collections import Counter, defaultdict
from pathlib import Path

import click

from afterpod import demo, pipeline
from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.cli.flags import takes
from afterpod.cli.import_ import counts_text
from afterpod.cli.query_flags import format_report
from afterpod.cli.query_source import open_service
from afterpod.history.workloads import WorkloadSettings
from afterpod.query.model import Scope, Target
from afterpod.render.terminal import printable
from afterpod.runtime.errors import AfterpodError
from afterpod.sources.cluster.tracker import ScopeSettings

LEAD, LEAD_NAMESPACE = Target("ddp-slow", "job"), "team-a"


@click.command()
@takes(WriterSettings(writer="demo"), ScopeSettings)
def command(writer: WriterSettings, scope: ScopeSettings) -> None:
    """Replay recordings of failed pods into an archive, with no cluster."""
    click.echo("This is a replay of recordings from a real cluster; no cluster is contacted.\n")
    service = open_service([writer.archive])
    recordings = sorted(Path(demo.__file__).parent.glob("*/watch.jsonl.gz"))
    # An earlier release sent the lines over Forward, so an import would repeat them.
    if not (writer.archive.is_dir() and any(service.records("logs", writer=writer.writer))):
        recordings = [path.parent for path in recordings]
    result = asyncio.run(pipeline.import_files(recordings, writer, scope, WorkloadSettings()))
    if result.errors:
        raise AfterpodError(result.errors[0])
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for family in ("events", "logs"):
        for record in service.records(family, writer=writer.writer):
            counts[record.namespace][record.kind] += 1
    root = printable(shlex.quote(str(writer.archive)))
    if LEAD_NAMESPACE in counts:
        click.echo("Three ranks of a PyTorch job died. Two only lost their connection, and the")
        click.echo("third buried its traceback under a footer. The pods no longer exist.")
        click.echo(f"\n$ afterpod why {LEAD} -n {LEAD_NAMESPACE} --archive {root}\n")
        report = service.why(LEAD, Scope(namespace=(LEAD_NAMESPACE,)))
        click.echo(format_report(report, "text"))
    click.echo(f"Archived in {root}, a folder for each namespace:")
    for namespace in sorted(counts):
        click.echo(f"  {namespace}/  {counts_text(counts[namespace])}")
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
