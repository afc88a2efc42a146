import asyncio
import contextlib
import logging
import shlex
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click
from fluent.sender import EventTime, FluentSender

from afterpod import pipeline
from afterpod.archive import layout
from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.cli.flags import takes
from afterpod.cli.import_ import counted
from afterpod.cli.why import explain
from afterpod.history.workloads import WorkloadSettings
from afterpod.query.scope import Scope
from afterpod.query.targets import Target
from afterpod.records import End, Record, decode_line
from afterpod.render.terminal import printable
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import Address
from afterpod.runtime.tasks import until_first_ends
from afterpod.sources.cluster.watch_settings import ScopeSettings
from afterpod.transport.kube_api import ClusterSettings
from afterpod.transport.listen_settings import ListenSettings

RECORDINGS = Path(__file__).parents[1] / "demo"
WAIT_SECONDS = 30


def _archived(writer: WriterSettings) -> list[Record]:
    records: list[Record] = []
    for file in layout.files(writer.archive, writer=writer.writer):
        with contextlib.suppress(FileNotFoundError), FileReader(file) as reader:
            records += [
                decode_line(line) for _, data in reader.read() for line in data.splitlines()
            ]
    return records


def _send_as_fluent_would(socket: str, namespaces: set[str]) -> int:
    sender = FluentSender("kube.var.log.pods", host=f"unix://{socket}", nanosecond_precision=True)
    sent = 0
    for path in sorted(RECORDINGS.glob("*/logs/*/*/*.log")):
        tag = ".".join(path.parts[-3:])
        for line in path.read_text("utf-8").splitlines() if path.parts[-5] in namespaces else ():
            time, stream, _, text = line.split(" ", 3)
            stamp = EventTime.from_unix_nano(times.from_text(time))
            if not sender.emit_with_time(tag, stamp, {"stream": stream, "log": text}):
                raise AfterpodError(f"fluent-logger could not send: {sender.last_error}")
            sent += 1
    sender.close()
    return sent


async def _replay(writer: WriterSettings, scope: ScopeSettings) -> None:
    await pipeline.import_files(
        sorted(RECORDINGS.glob("*/watch.jsonl.gz")), writer, scope, WorkloadSettings()
    )
    records = _archived(writer)
    # fluent-logger sends no chunk ids, so a second demo would repeat the lines.
    without_logs = {r.namespace for r in records} - {
        r.namespace for r in records if r.kind == "log"
    }

    async def send(socket: Path) -> None:
        async with asyncio.timeout(WAIT_SECONDS):
            while not await asyncio.to_thread(socket.exists):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            sent = await asyncio.to_thread(_send_as_fluent_would, str(socket), without_logs)
            while len(_archived(writer)) < len(records) + sent:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "forward")
        settings = pipeline.RunSettings(
            writer=writer,
            listen=ListenSettings(listen=(Address(path=str(socket)),)),
            cluster=ClusterSettings(no_cluster=True),
            scope=replace(scope, namespace=()),
            retention=RetentionSettings(max_age=0, max_size=0, min_free=0),
        )
        await until_first_ends([pipeline.run(settings), send(socket)])


@click.command()
@takes(WriterSettings(writer="demo"), ScopeSettings)
def command(writer: WriterSettings, scope: ScopeSettings) -> None:
    """Replay recordings of failed pods into an archive, with no cluster."""
    click.echo("This is a replay of recordings from a real cluster; no cluster is contacted.")
    click.echo("Their logs go over the Forward protocol, as they would from Fluent.\n")
    logging.getLogger("afterpod").setLevel(logging.WARNING)
    asyncio.run(_replay(writer, scope))
    records = _archived(writer)
    root = printable(shlex.quote(str(writer.archive)))
    click.echo(f"Archived in {root}, a folder for each namespace:")
    for namespace in sorted({record.namespace for record in records}):
        own = [record for record in records if record.namespace == namespace]
        click.echo(f"\n  {namespace}/  {counted(Counter(record.kind for record in own))}")
        for end in own:
            if isinstance(end, End):
                click.echo(printable(f"    {end.pod}: {end.cause}: {end.message}"))
    click.echo("\nThe pods are long gone. Try:\n")
    click.echo(f"  afterpod ls --failed --archive {root}")
    click.echo(f"  afterpod logs job/train -n job-backoff --archive {root}")
    click.echo(
        f"  grep -h train {root}/oom-killed/* | sort | jq -r '[.time, .kind, .message] | @tsv'"
    )
    click.echo(f"""  jq 'select(.cause == "oom-killed")' {root}/*/*.events.jsonl""")
    if any(record.namespace == "oom-killed" for record in records):
        click.echo(f"\n$ afterpod why train -n oom-killed --archive {root}\n")
        asked = Scope(archive=(writer.archive,), namespace=("oom-killed",))
        click.echo(explain(asked, Target("train")))
