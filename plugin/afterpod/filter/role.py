"""`afterpod filter`: its settings and main loop. Records pass even while the watch is down."""

import asyncio
import logging
import re
import time
from dataclasses import dataclass
from pathlib import Path

from afterpod.filter.enricher import Enricher
from afterpod.filter.forward_proxy import ForwardProxy
from afterpod.filter.pod_metadata import PodMetadata
from afterpod.filter.stdio import filter_stdin
from afterpod.forward.record_encoder import TAG_PREFIX
from afterpod.history.pod_history import History, Policy
from afterpod.history.workloads import WorkloadSettings
from afterpod.runtime import health, metrics
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.health import HealthSettings
from afterpod.runtime.settings import Address, duration, one_of, section, setting
from afterpod.runtime.tasks import Backoff, in_daemon_thread, retry, until_first_ends, wait_for
from afterpod.sources.audit import is_audit_tag
from afterpod.sources.cluster.tracker import ScopeSettings, Tracker
from afterpod.transport.forward_client import ForwardClient
from afterpod.transport.forward_server import ForwardServer, ListenSettings
from afterpod.transport.kube_api import Api, ClusterSettings, find_api
from afterpod.transport.security import SecuritySettings

log = logging.getLogger("afterpod")

# After this much work the watch pauses, long enough for a record's several steps on the loop.
WATCH_TURN_SECONDS, PAUSE_SECONDS = 0.02, 0.002
_PREFIX = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
_ON_LOOPBACK = {"localhost": {"127.0.0.1", "::1"}, "0.0.0.0": {"127.0.0.1"}, "::": {"::1"}}


def _prefix(text: str) -> str:
    prefix = text.removesuffix(".")
    if not _PREFIX.fullmatch(prefix):
        raise ValueError(f"{text!r} is not a tag prefix such as enriched")
    if prefix.partition(".")[0] == TAG_PREFIX or is_audit_tag(f"{prefix}.audit"):
        raise ValueError(f"under {text!r}, an afterpod would take lines for other kinds of record")
    return prefix


def _reaches(target: Address, own: Address) -> bool:
    """Whether `target` is our own address. Every record sent there would be dropped as a loop."""
    if target.path or own.path or target.port != own.port:
        return target == own
    targets, owns = (_ON_LOOPBACK.get(each.host, {each.host}) for each in (target, own))
    return bool(targets & owns)


@dataclass(frozen=True)
class FilterSettings:
    format: str = setting(
        "json", "The format on stdin and stdout.", "json|msgpack", one_of("json", "msgpack")
    )
    listen: ListenSettings = section(ListenSettings, "Forward input")
    emit_to: Address | None = setting(
        None,
        "With --listen, forward the records to this address.",
        "HOST:PORT|unix:PATH",
        Address.parse,
    )
    tag_prefix: str = setting(
        "enriched", "With --listen, add this prefix to each tag.", "TEXT", _prefix
    )
    wait_for_watch: float = setting(
        0.0,
        "At startup, wait up to this long for the list of pods before accepting records.",
        "TIME",
        duration,
    )
    archive: Path | None = setting(None, "Ignored: the filter keeps no archive.", "DIR", Path)
    security: SecuritySettings = section(SecuritySettings, "Forward authentication and TLS")
    cluster: ClusterSettings = section(ClusterSettings, "Cluster")
    scope: ScopeSettings = section(ScopeSettings, "Pods and workloads")
    workloads: WorkloadSettings = section(WorkloadSettings, "Pods and workloads")
    health: HealthSettings = section(HealthSettings, "Monitoring")

    def __post_init__(self) -> None:
        if bool(self.listen.listen) != bool(self.emit_to):
            raise UsageError("--listen and --emit-to go together; with neither, it reads stdin")
        if self.emit_to and any(_reaches(self.emit_to, own) for own in self.listen.listen):
            raise UsageError("--emit-to is the filter's own --listen address")


class _WatchThrottle:
    """Pauses the watch regularly, so that records do not wait behind a long list of pods."""

    def __init__(self) -> None:
        self._paused_at = 0.0

    async def pause(self) -> None:
        if time.monotonic() - self._paused_at > WATCH_TURN_SECONDS:
            await asyncio.sleep(PAUSE_SECONDS)
            self._paused_at = time.monotonic()


async def run(settings: FilterSettings, policy: Policy) -> None:
    """Filter records until cancelled, or until stdin ends."""
    health.serve(settings.health)
    history = History(policy)
    metadata = PodMetadata(history, "msgpack" if settings.emit_to else settings.format)
    listed, accepting = asyncio.Event(), asyncio.Event()

    async def watch() -> None:
        api = await _find_api(settings.cluster)
        tracker = Tracker(
            api,
            settings.cluster,
            settings.scope.namespace,
            history,
            saved={},
            deliver=lambda *_: None,
            room=_WatchThrottle().pause,
        )
        tracker.listeners.append(metadata.forget)
        await until_first_ends([tracker.run(), announce(tracker)])

    async def announce(tracker: Tracker) -> None:
        await tracker.started.wait()
        listed.set()
        await accepting.wait()
        source = ", ".join(map(str, settings.listen.listen)) or "stdin"
        watching = f", watching {tracker.api.host}" if tracker.api else ""
        log.info("ready: filtering %s to %s%s", source, settings.emit_to or "stdout", watching)
        await asyncio.Event().wait()

    def begin() -> None:
        accepting.set()
        metrics.ready.set()

    async def begin_once_listed() -> None:
        await wait_for(listed, settings.wait_for_watch)
        begin()

    async def pass_records() -> None:
        if not settings.emit_to:
            return await filter_stdin(Enricher(metadata), settings.format, begin_once_listed())
        await wait_for(listed, settings.wait_for_watch)
        client = ForwardClient(settings.emit_to, settings.security)
        proxy = ForwardProxy(Enricher(metadata), client, settings.tag_prefix)
        server = ForwardServer(settings.listen, settings.security, proxy.handle)
        await server.listen()
        begin()
        try:
            return await server.run()
        finally:
            client.close()

    await until_first_ends([pass_records(), watch()])


async def _find_api(settings: ClusterSettings) -> Api | None:
    """Find the API server. A bad kubeconfig is retried, since exiting would lose logs."""
    api = await retry(
        "cluster",
        lambda: in_daemon_thread(lambda: find_api(settings)),
        AfterpodError,
        Backoff(first=1),
        "{error}; records pass unchanged meanwhile",
    )
    if api is None and not settings.no_cluster:
        log.warning("no kubeconfig found, so records pass unchanged")
    return api
