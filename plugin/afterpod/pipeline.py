"""Joins the sources, the archive and the outputs."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from afterpod.archive import heartbeat, layout
from afterpod.archive.lifecycle import with_archive
from afterpod.archive.maintain.upkeep import Upkeep
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings, writer_of_node
from afterpod.history.pod_history import BUDGET_FOR_EACH_GONE, REMEMBERED_GONE, History, Policy
from afterpod.history.workloads import Workloads, WorkloadSettings
from afterpod.loglines import Redactor
from afterpod.outputs.driver import run_output
from afterpod.outputs.notify.destinations import warn_of_unknown_choices
from afterpod.outputs.notify.notify_output import NotifyOutput, forget_removed_destinations
from afterpod.outputs.registry import OutputSettings, enabled_outputs
from afterpod.runtime import health, metrics
from afterpod.runtime.errors import UsageError
from afterpod.runtime.health import HealthSettings
from afterpod.runtime.settings import section, setting
from afterpod.runtime.tasks import in_daemon_thread, until_first_ends
from afterpod.sources.apilogs.api_source import ApiLogs, ApiLogSettings
from afterpod.sources.cluster.namespace_watch import NamespaceWatch
from afterpod.sources.cluster.tracker import ScopeSettings, Tracker
from afterpod.sources.container_filter import ContainerFilter, ContainerFilterSettings
from afterpod.sources.forward.handler import ForwardHandler
from afterpod.sources.imports.import_result import ImportResult
from afterpod.sources.imports.importer import Importer
from afterpod.sources.ledger import Intake
from afterpod.sources.node.node_source import NodeLogs, NodeLogSettings
from afterpod.sources.outcome_recorder import OutcomeRecorder, OutcomeSettings
from afterpod.sources.table_upkeep import failed_among, keep_tables, save_tables
from afterpod.transport.forward_server import DEFAULT_ADDRESS, ForwardServer, ListenSettings
from afterpod.transport.kube_api import Api, ClusterSettings, find_api
from afterpod.transport.security import SecuritySettings

log = logging.getLogger("afterpod")

Job = Coroutine[Any, Any, object]


@dataclass(frozen=True)
class RunSettings(OutputSettings):
    writer: WriterSettings = section(WriterSettings, "Archive")
    writer_from_node: bool = setting(False, "Name this writer after --node.", topic="Archive")
    listen: ListenSettings = section(ListenSettings, "Forward input")
    node_logs: NodeLogSettings = section(NodeLogSettings, "Node log files")
    api_logs: ApiLogSettings = section(ApiLogSettings, "Logs from the API server")
    containers: ContainerFilterSettings = section(ContainerFilterSettings, "Containers to read")
    security: SecuritySettings = section(SecuritySettings, "Forward authentication and TLS")
    cluster: ClusterSettings = section(ClusterSettings, "Cluster")
    scope: ScopeSettings = section(ScopeSettings, "Pods and workloads")
    watch_namespaces: bool = setting(
        False, "Note each namespace's afterpod/readers-from, for `serve`.", topic="Cluster"
    )
    workloads: WorkloadSettings = section(WorkloadSettings, "Pods and workloads")
    outcomes: OutcomeSettings = section(OutcomeSettings, "Outcomes")
    retention: RetentionSettings = section(RetentionSettings, "Retention")
    health: HealthSettings = section(HealthSettings, "Monitoring")

    def __post_init__(self) -> None:
        if self.node_logs.node_logs and self.api_logs.api_logs:
            raise UsageError("--node-logs and --api-logs would each archive every line: choose one")
        if self.writer_from_node:
            if not self.cluster.node:
                raise UsageError("--writer-from-node needs --node")
            named = replace(self.writer, writer=writer_of_node(self.cluster.node))
            object.__setattr__(self, "writer", named)


def policy_of(scope: ScopeSettings, workloads: WorkloadSettings, writer: WriterSettings) -> Policy:
    return Policy(scope.cluster, Workloads(workloads), scope.selector, Redactor(writer.redact))


async def run(settings: RunSettings) -> None:
    """Run the sources, the archive and the outputs until cancelled."""
    health.serve(settings.health)
    if not settings.node_logs.node_logs:
        await _connect_and_serve(settings, None)
        return
    # Check the outputs' keys and certificates first. Holding the node's files makes this process
    # ready, and a rolling upgrade then stops the old one that works.
    for output in enabled_outputs(settings, settings.security):
        output.close()
    containers = ContainerFilter(settings.containers, settings.scope.namespace)
    node_logs = NodeLogs(settings.node_logs, settings.writer, containers)
    await until_first_ends([node_logs.hold(), _connect_and_serve(settings, node_logs)])


async def _connect_and_serve(settings: RunSettings, node_logs: NodeLogs | None) -> None:
    api = await in_daemon_thread(lambda: find_api(settings.cluster))
    if api is None and settings.api_logs.api_logs:
        raise UsageError("--api-logs needs a cluster: name its kubeconfig with --kubeconfig")
    if api is None and not settings.cluster.no_cluster:
        log.warning("no kubeconfig found, so only logs are archived, with no Events or endings")
    await with_archive(
        settings.writer,
        settings.retention,
        lambda committer: _serve(settings, api, node_logs, committer),
    )


async def _serve(
    settings: RunSettings, api: Api | None, node_logs: NodeLogs | None, committer: Committer
) -> None:
    policy = policy_of(settings.scope, settings.workloads, settings.writer)
    if budgeted := settings.retention.max_size // BUDGET_FOR_EACH_GONE:
        policy = replace(policy, remembered_gone=min(budgeted, REMEMBERED_GONE))
    tracker = Tracker(
        api,
        settings.cluster,
        settings.scope.namespace,
        History(policy, committer.writer.positions),
        committer.writer.positions("watch/"),
        committer.submit_records,
        lambda: committer.room(essential=True),
    )
    intake = Intake(committer, tracker, policy.redact, settings.scope, settings.cluster.node)
    outputs = list(enabled_outputs(settings, settings.security))
    forget_removed_destinations(committer, [output.name for output in outputs])
    jobs: list[Job] = []
    # Only the writer that records the endings judges them.
    is_judge = api is not None and not settings.cluster.node
    recorder = OutcomeRecorder(committer, settings.outcomes, policy.cluster) if is_judge else None
    listen = settings.listen
    # Only a plain archiver listens by default: in the other roles Fluent may use that port itself.
    has_other_role = node_logs or settings.api_logs.api_logs or settings.emit.emit_to
    if not (listen.listen or has_other_role):
        listen = replace(listen, listen=(DEFAULT_ADDRESS,))
    upkeep = Upkeep(committer, failed_among)
    upkeep.on_purge = tracker.history.pods.edit  # or a pod's `end` would quote the text again
    if listen.listen:
        server = ForwardServer(listen, settings.security, ForwardHandler(intake).handle)
        await server.listen()
        jobs.append(server.run())
    if node_logs:
        jobs.append(node_logs.read(intake))
    api_logs = None
    if settings.api_logs.api_logs:
        api_logs = ApiLogs(settings.api_logs, intake, ContainerFilter(settings.containers))
        jobs.append(api_logs.run())
    jobs += [
        run_output(output, committer, lambda: api.clock_lead if api else 0) for output in outputs
    ]
    if api and settings.watch_namespaces:
        namespaces = NamespaceWatch(committer.writer.root)
        jobs.append(in_daemon_thread(partial(namespaces.run, api, settings.cluster.watch_timeout)))
    jobs.append(keep_tables(committer, is_asked_often=not settings.cluster.node))
    if recorder:
        destinations = [each.destination for each in outputs if isinstance(each, NotifyOutput)]
        recorder.on_outcome = partial(warn_of_unknown_choices, destinations)
        jobs += [recorder.run(), _beat(committer, tracker)]

    async def announce() -> None:
        await tracker.started.wait()
        if api_logs:
            await api_logs.wait_for_access()
        activities = [f"writing {settings.writer.archive}"]
        activities += [f"listening on {address}" for address in listen.listen]
        if api:
            activities.append(
                f"{'' if tracker.is_watching_pods else 'not yet '}watching {api.host}"
            )
        metrics.ready.set()
        log.info("ready: %s", ", ".join(activities))
        await asyncio.Event().wait()

    # Upkeep starts last, so that the outputs are registered before it expires anything.
    await until_first_ends([*jobs, tracker.run(), announce(), upkeep.run()])


async def _beat(committer: Committer, tracker: Tracker) -> None:
    await tracker.started.wait()
    while True:
        await committer.room(essential=True)
        if tracker.is_watching_pods and "archive" not in metrics.problems:
            await asyncio.to_thread(heartbeat.beat, committer.writer.root)
        await asyncio.sleep(heartbeat.BEAT_SECONDS)


async def import_files(
    paths: Iterable[Path],
    writer: WriterSettings,
    scope: ScopeSettings,
    workloads: WorkloadSettings,
    progress: Callable[[int, int], None] = lambda *_: None,
    judge: bool = True,
) -> ImportResult:
    """Without `judge`, the `diagnosis` and `outcome` records are left to the next import."""
    result = ImportResult()

    async def work(committer: Committer) -> None:
        policy = replace(policy_of(scope, workloads, writer), remembered_gone=None)
        history = History(policy, committer.writer.positions)
        recorder = OutcomeRecorder(committer, None)
        await Importer(committer, history, scope.namespace, progress, result).run(paths)
        if judge:
            await recorder.catch_up()
            await committer.drained()
            result.added.update(recorder.written)

    await with_archive(writer, None, work)
    save_tables(writer.archive, layout.folders(writer.archive))
    return result
