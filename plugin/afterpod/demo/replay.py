"""Replays the recordings into an archive: the watch by import, and the logs over Forward."""

import asyncio
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from fluent.sender import EventTime, FluentSender

from afterpod import pipeline
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.history.workloads import WorkloadSettings
from afterpod.query.service import QueryService
from afterpod.records import Record
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import Address
from afterpod.runtime.tasks import until_first_ends
from afterpod.sources.cluster.tracker import ScopeSettings
from afterpod.transport.forward_server import ListenSettings
from afterpod.transport.kube_api import ClusterSettings

RECORDINGS = Path(__file__).parent
WAIT_SECONDS = 30


def _archived(writer: WriterSettings) -> list[Record]:
    service = QueryService([writer.archive], warn=logging.getLogger("afterpod").warning)
    return [
        *service.records("events", writer=writer.writer),
        *service.records("logs", writer=writer.writer),
    ]


def _send_logs(socket: str, namespaces: set[str]) -> int:
    """Send the recorded logs of these namespaces, and return the number of lines."""
    sender = FluentSender("kube.var.log.pods", host=f"unix://{socket}", nanosecond_precision=True)
    sent = 0
    for path in sorted(RECORDINGS.glob("*/logs/*/*/*.log")):
        tag = ".".join(path.parts[-3:])
        is_wanted = path.parts[-3].partition("_")[0] in namespaces
        # Not splitlines, since a progress bar has carriage returns inside its line.
        for line in path.read_bytes().decode().split("\n")[:-1] if is_wanted else ():
            time, stream, _, text = line.split(" ", 3)
            stamp = EventTime.from_unix_nano(times.from_text(time))
            if not sender.emit_with_time(tag, stamp, {"stream": stream, "log": text}):
                raise AfterpodError(f"fluent-logger could not send: {sender.last_error}")
            sent += 1
    sender.close()
    return sent


async def replay(writer: WriterSettings, scope: ScopeSettings) -> list[Record]:
    """Replay what the archive does not have yet, and return all of the demo's records."""
    await pipeline.import_files(
        sorted(RECORDINGS.glob("*/watch.jsonl.gz")), writer, scope, WorkloadSettings(), judge=False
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
            sent = await asyncio.to_thread(_send_logs, str(socket), without_logs)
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
    # Only now, since the judges need the logs.
    await pipeline.import_files([], writer, scope, WorkloadSettings())
    return _archived(writer)
