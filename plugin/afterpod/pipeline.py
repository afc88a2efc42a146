"""Joins the sources, the archive and the outputs."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from afterpod import health, metrics
from afterpod.archive.batch import Batch
from afterpod.archive.committer import Committer
from afterpod.archive.opening import with_archive
from afterpod.archive.options import RetentionSettings, WriterSettings
from afterpod.archive.upkeep import Upkeep
from afterpod.health import HealthSettings
from afterpod.history.history import History, Policy
from afterpod.history.workloads import Workloads, WorkloadSettings
from afterpod.loglines import Redactor
from afterpod.records import Record
from afterpod.sources.cluster.api import Api, find_api
from afterpod.sources.cluster.options import ClusterSettings, ScopeSettings
from afterpod.sources.cluster.tracker import Tracker
from afterpod.sources.files.importing import Importer, Outcome
from afterpod.sources.forward.archiving import Archiver
from afterpod.sources.forward.options import DEFAULT_ADDRESS, ListenSettings
from afterpod.sources.forward.server import ForwardServer
from afterpod.sources.intake import Intake
from afterpod.tasks import until_first_ends

log = logging.getLogger("afterpod")

Job = Coroutine[Any, Any, object]

# macOS refuses an unlimited number.
MOST_DESCRIPTORS = 65536


@dataclass(frozen=True)
class RunSettings:
    writer: WriterSettings = field(default_factory=WriterSettings)
    listen: ListenSettings = field(default_factory=ListenSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    scope: ScopeSettings = field(default_factory=ScopeSettings)
    workloads: WorkloadSettings = field(default_factory=WorkloadSettings)
    retention: RetentionSettings = field(default_factory=RetentionSettings)
    health: HealthSettings = field(default_factory=HealthSettings)


async def until_signalled(job: Job) -> None:
    """SIGTERM and SIGINT cancel the job, which drains on its way out."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MOST_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    # The hot path makes many short-lived containers and no cycles.
    gc.set_threshold(50_000)
    await until_first_ends([stop.wait(), job])


def policy_of(scope: ScopeSettings, workloads: WorkloadSettings, writer: WriterSettings) -> Policy:
    return Policy(scope.cluster, Workloads(workloads), scope.selector, Redactor(writer.redact))


async def run(settings: RunSettings) -> None:
    """Until cancelled."""
    health.serve(settings.health)
    api = find_api(settings.cluster)
    if api is None and not settings.cluster.no_cluster:
        log.warning("no kubeconfig found, so only logs are archived, with no Events or endings")
    await with_archive(
        settings.writer, settings.retention, lambda committer: _serve(settings, api, committer)
    )


async def _serve(settings: RunSettings, api: Api | None, committer: Committer) -> None:
    def deliver(records: list[Record], positions: Mapping[str, bytes | None]) -> None:
        batch = Batch(positions=dict(positions))
        batch.add_records(records)
        committer.submit(batch, essential=True)

    policy = policy_of(settings.scope, settings.workloads, settings.writer)
    tracker = Tracker(
        api,
        settings.cluster,
        settings.scope.namespace,
        History(policy, committer.writer.positions),
        committer.writer.positions("watch/"),
        deliver,
        lambda: committer.room(essential=True),
    )
    intake = Intake(committer, tracker, policy.redact, settings.scope, settings.cluster.node)
    listen = replace(settings.listen, listen=settings.listen.listen or (DEFAULT_ADDRESS,))
    upkeep = Upkeep(committer)
    server = ForwardServer(listen, Archiver(intake).handle)
    await server.listen()

    async def announce() -> None:
        await tracker.started.wait()
        doing = [f"writing {settings.writer.archive}"]
        doing += [f"listening on {address}" for address in listen.listen]
        doing += [f"watching {api.host}"] if api else []
        metrics.ready.set()
        log.info("ready: %s", ", ".join(doing))
        await asyncio.Event().wait()

    await until_first_ends([tracker.run(), server.run(), announce(), upkeep.run()])


async def import_files(
    paths: Iterable[Path],
    writer: WriterSettings,
    scope: ScopeSettings,
    workloads: WorkloadSettings,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Outcome:
    outcome = Outcome()

    async def work(committer: Committer) -> None:
        policy = replace(policy_of(scope, workloads, writer), forgets=False)
        history = History(policy, committer.writer.positions)
        await Importer(committer, history, scope.namespace, progress, outcome).run(paths)

    await with_archive(writer, None, work)
    return outcome
