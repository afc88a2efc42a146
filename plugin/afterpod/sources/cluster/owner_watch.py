"""Keeps a watch running on each kind of owner that the cluster has, as CRDs come and go.

These watches are optional. Where one cannot run, workloads are judged by their Events and pods,
so a failure is a warning and never makes afterpod unhealthy.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from itertools import count

from afterpod.history.pod_history import History
from afterpod.records import Record
from afterpod.runtime import metrics, times
from afterpod.runtime.tasks import in_daemon_thread
from afterpod.sources.cluster.discovery import discover
from afterpod.sources.cluster.list_watch import Update, Watch
from afterpod.transport.kube_api import Api, ApiError

log = logging.getLogger("afterpod")

# How often to look for new CRDs, and to restart the watches that have failed.
DISCOVERY_SECONDS = 15
# Each refused request is a line in the cluster's audit log, so those are repeated less often.
ROUNDS_AFTER_REFUSAL = 4
FORBIDDEN, NOT_FOUND = 403, 404
_POSITIONS = "watch/owner/"

# Gives a watch's updates from a resourceVersion on, until it raises ApiError.
Follow = Callable[[Watch, str | None], AsyncIterator[Update]]
Publish = Callable[[list[Record], Mapping[str, bytes | None]], None]
_Key = tuple[str, str | None]  # GROUP/Kind and namespace


def _position_key(key: _Key) -> str:
    return f"{_POSITIONS}{key[0]}/{key[1] or ''}"


class OwnerWatcher:
    def __init__(
        self,
        api: Api,
        history: History,
        namespaces: tuple[str, ...],
        saved: Mapping[str, bytes],
        follow: Follow,
        publish: Publish,
    ) -> None:
        self._api, self._history, self._follow, self._publish = api, history, follow, publish
        self._kinds = history.policy.workloads.owner_kinds
        self._keys: list[_Key] = [
            (kind, namespace)
            for kind in self._kinds
            for namespace in dict.fromkeys(namespaces) or [None]
        ]
        self._versions = {
            key: saved[name].decode() for key in self._keys if (name := _position_key(key)) in saved
        }
        self._running: set[_Key] = set()
        self._refused: set[_Key] = set()
        self._unreported: dict[str, None] = {}  # resources that were refused for the first time

    async def run(self, watch_timeout: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            for rounds in count():
                await self._start_watches(tasks, retries_refused=rounds % ROUNDS_AFTER_REFUSAL == 0)
                await asyncio.sleep(1)  # so that one warning names all that are refused
                self._warn_of_refusals()
                await asyncio.sleep(max(min(DISCOVERY_SECONDS, watch_timeout) - 1, 0))

    async def _start_watches(self, tasks: asyncio.TaskGroup, retries_refused: bool) -> None:
        idle = [key for key in self._keys if key not in self._running]
        try:
            resources = await in_daemon_thread(lambda: discover(self._api, self._kinds))
        except ApiError as error:
            if error.status:  # the pods' watch reports a server that does not answer
                metrics.warn("discovery", f"cannot look for the kinds that own pods: {error}")
            return
        for key in (key for key in idle if retries_refused or key not in self._refused):
            if resource := resources.get(key[0]):
                tasks.create_task(self._run_watch(key, Watch(resource, key[1])))
            else:
                self._give_up(key)

    async def _run_watch(self, key: _Key, watch: Watch) -> None:
        self._running.add(key)
        try:
            async for update in self._follow(watch, self._versions.get(key)):
                self._apply(key, watch, update)
        except ApiError as error:
            if error.status == FORBIDDEN and key not in self._refused:
                self._refused.add(key)
                self._unreported[watch.resource.full_name] = None
            if error.status in (FORBIDDEN, NOT_FOUND):
                self._give_up(key)
            elif error.status:
                metrics.warn(watch.name, f"cannot watch {watch.name}: {error}; trying again")
        self._running.remove(key)

    def _apply(self, key: _Key, watch: Watch, update: Update) -> None:
        records = update.records_for(self._history, watch)
        if update.listed is not None:
            records += self._history.after_listing_owners(*key, update.listed, times.now())
        positions = {}
        if update.version:
            self._versions[key] = update.version
            if records or update.listed is not None:
                positions[_position_key(key)] = update.version.encode()
        elif not update.objects and key in self._refused:  # the watch itself has begun
            self._refused.discard(key)
            log.info("the watch of %s is allowed", watch.name)
        self._publish(records, positions)

    def _give_up(self, key: _Key) -> None:
        """Records that the status of this kind's objects is no longer seen, if it ever was."""
        if self._versions.pop(key, None) is not None:
            records = self._history.after_listing_owners(*key, None, times.now())
            self._publish(records, {_position_key(key): None})

    def _warn_of_refusals(self) -> None:
        if self._unreported:
            log.warning(
                "may not watch %s, so their workloads are judged by their Events and pods. "
                "Fix: grant the verbs `list` and `watch` on these resources",
                ", ".join(self._unreported),
            )
            self._unreported.clear()
