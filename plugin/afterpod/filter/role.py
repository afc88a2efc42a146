"""Runs the filter and its cluster watch. Records pass through even while the watch is down."""

import asyncio
import logging
import time

from afterpod.filter.enricher import Enricher
from afterpod.filter.filter_settings import FilterSettings
from afterpod.filter.forward_proxy import ForwardProxy
from afterpod.filter.pod_metadata import PodMetadata
from afterpod.filter.stdio import filter_stdin
from afterpod.history.pod_history import History, Policy
from afterpod.runtime import health, metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.tasks import Backoff, in_daemon_thread, retry, until_first_ends, wait_for
from afterpod.sources.cluster.tracker import Tracker
from afterpod.transport.forward_client import ForwardClient
from afterpod.transport.forward_server import ForwardServer
from afterpod.transport.kube_api import Api, ClusterSettings, find_api

log = logging.getLogger("afterpod")

# After this much work the watch pauses, long enough for a record's several steps on the loop.
WATCH_TURN_SECONDS, PAUSE_SECONDS = 0.02, 0.002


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
