"""Feeds the watches to the pod history, and delivers its records with the watch positions."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from afterpod.history.objects import Selector
from afterpod.history.pod_history import SETTLE_SECONDS, History
from afterpod.loglines import Origin
from afterpod.records import CLUSTER, Gap, Record
from afterpod.runtime import metrics, times
from afterpod.runtime.settings import namespace_name, setting
from afterpod.runtime.tasks import in_daemon_thread, until_first_ends, wait_for
from afterpod.sources.cluster import list_watch
from afterpod.sources.cluster.list_watch import EVENTS, JOBS, PODS, Update, Watch, updates, watches
from afterpod.sources.cluster.owner_watch import OwnerWatcher
from afterpod.transport.kube_api import Api, ApiError, ClusterSettings

# Updates read ahead of the loop, for each watch. The server drops a watcher that reads slowly.
READ_AHEAD = 16
# A container prints before the status that names it arrives. Its first lines wait this long.
IDENTITY_WAIT_SECONDS = 3
# A watch that has run this long has reported any container that printed this long ago.
BACKLOG_SECONDS = 15
# Containers whose wait timed out are remembered, up to this many, and not waited for again.
MAX_UNKNOWN_CONTAINERS = 10_000
# The API server keeps Events for an hour by default, so a shorter absence loses none.
EVENT_LIFETIME_SECONDS = 3300
# An idle watch's position is committed this often, to date a later gap.
POSITION_SECONDS = 300
# Endings that are due within this time share a commit.
SHORTEST_SLEEP_SECONDS = 0.05

Deliver = Callable[[list[Record], Mapping[str, bytes | None]], object]


@dataclass(frozen=True)
class ScopeSettings:
    """Which pods of the cluster to archive."""

    namespace: tuple[str, ...] = setting(
        (), "Only this namespace; can be repeated.", "NAME", namespace_name, short="-n"
    )
    selector: Selector = setting(
        Selector(), "Only pods and Jobs with these labels.", "LABELS", Selector.parse, short="-l"
    )
    cluster: str | None = setting(None, "A name for the `cluster` field of records.", "NAME")


class WatchPosition(msgspec.Struct, array_like=True):
    version: str
    time: str


class Tracker:
    """Runs the watches, and tells the log sources which pod a line belongs to.

    With no `api` it watches nothing, and knows only the pods that `history` remembers.
    """

    def __init__(
        self,
        api: Api | None,
        settings: ClusterSettings,
        namespaces: tuple[str, ...],
        history: History,
        saved: Mapping[str, bytes],
        deliver: Deliver,
        room: Callable[[], Awaitable[None]],
    ) -> None:
        self.api = api
        self.history = history
        # Called with each batch of new records, also those that a node's writer does not keep.
        self.listeners: list[Callable[[list[Record]], None]] = []
        self.started = asyncio.Event()  # every watch has listed, resumed or failed once
        self._settings, self._namespaces = settings, namespaces
        self._saved, self._deliver, self._room = saved, deliver, room
        self._watches = watches(namespaces, settings.node) if api else []
        self._positions = {
            watch: msgspec.msgpack.decode(saved[key], type=WatchPosition)
            for watch in self._watches
            if (key := f"watch/{watch.name}") in saved
        }
        self._saved_at = dict.fromkeys(self._watches, 0.0)
        self._has_started = {watch: asyncio.Event() for watch in self._watches}
        self._started_at = math.inf
        self.has_listed_pods = False  # rather than resumed from a saved position
        self._failing: set[Watch] = set()
        self._unknown_containers: set[Origin] = set()
        self._pods_updated = asyncio.Event()
        self._has_due = asyncio.Event()

    async def run(self) -> None:
        """Watch until cancelled, and then until the endings already seen are written."""
        jobs = [self._settle(), *map(self._run_watch, self._watches)]
        if self.api and not self._settings.node:
            jobs.append(self._watch_owners(self.api))
        watching = asyncio.create_task(until_first_ends(jobs))
        try:
            await asyncio.shield(watching)
        finally:
            try:
                if self.started.is_set() and self.history.next_due is not None:
                    await asyncio.wait(
                        [watching], timeout=SETTLE_SECONDS + 2 * SHORTEST_SLEEP_SECONDS
                    )
            finally:
                watching.cancel()
                await asyncio.wait([watching])

    @property
    def is_watching_pods(self) -> bool:
        """Whether any watch of pods works. It is meaningful once `started` is set."""
        return any(w.resource is PODS and w not in self._failing for w in self._watches)

    def identify(self, origin: Origin) -> Origin:
        """Add what is known of its pod to the origin."""
        known = self.recognize(origin)
        return known or self.history.identities.without_doubt(self._in_cluster(origin))

    def recognize(self, origin: Origin) -> Origin | None:
        """Like `identify`, but return None for a container that the watch has not reported."""
        return self.history.identities.complete(self._in_cluster(origin))

    def _in_cluster(self, origin: Origin) -> Origin:
        cluster = self.history.policy.cluster
        return replace(origin, cluster=cluster) if cluster else origin

    def is_worth_waiting_for(self, origin: Origin) -> bool:
        return bool(
            self._watches
            and (origin.uid or origin.container_id)
            and (not self._namespaces or origin.namespace in self._namespaces)
            and origin not in self._unknown_containers
            and not any(watch.resource is PODS for watch in self._failing)
            and self.history.identities.complete(origin) is None
        )

    async def wait_for_pod(self, origin: Origin, printed: str | None = None) -> None:
        """Wait briefly for the watch to report a container that is not yet known."""
        if printed and self._is_backlog(printed):
            return
        deadline = time.monotonic() + IDENTITY_WAIT_SECONDS
        while self.is_worth_waiting_for(origin):
            self._pods_updated.clear()
            if (
                not await wait_for(self._pods_updated, deadline - time.monotonic())
                or time.monotonic() > deadline
            ):
                if len(self._unknown_containers) >= MAX_UNKNOWN_CONTAINERS:
                    self._unknown_containers.clear()
                self._unknown_containers.add(origin)

    async def catch_up(self, origin: Origin) -> None:
        """Wait until the watch has reported the pod, or all that had happened before this call.

        A watch can lag, or hang without an error. An idle one gets a bookmark every minute.
        """
        api, timeout, goal = self.api, self._settings.watch_timeout, None
        covering = (w for w in self._watches if w.namespace in (None, origin.namespace))
        watch = next((each for each in covering if each.resource is PODS), None)
        while api and watch and not self.recognize(origin):
            if goal is None and watch not in self._failing:
                narrow = Watch(PODS, origin.namespace)
                with contextlib.suppress(ApiError):
                    goal = await in_daemon_thread(
                        partial(list_watch.current_version, api, narrow, timeout)
                    )
            position = self._positions.get(watch)
            if goal is not None and position and not list_watch.is_before(position.version, goal):
                return
            await asyncio.sleep(1)

    def _is_backlog(self, printed: str) -> bool:
        """Whether the line is too old to wait for. A backlog must not wait for each unseen pod."""
        long_ago = time.time() - BACKLOG_SECONDS
        return self._started_at < long_ago and printed < times.to_text(int(long_ago * times.SECOND))

    async def _settle(self) -> None:
        for started in self._has_started.values():
            await started.wait()
        self.started.set()
        self._started_at = time.time()
        # Resumed watches catch up at their own pace, so nothing is judged before all have begun.
        self.history.postpone(time.time())
        while True:
            due = self.history.next_due
            self._has_due.clear()
            await (
                self._has_due.wait()
                if due is None
                else asyncio.sleep(min(max(due - time.time(), SHORTEST_SLEEP_SECONDS), 1))
            )
            await self._room()
            self._publish(self.history.settle(time.time()), {})

    async def _run_watch(self, watch: Watch) -> None:
        last_update = time.monotonic()
        metrics.WATCH_AGE.labels(watch.name).set_function(lambda: time.monotonic() - last_update)
        if watch.resource is EVENTS:  # so that the first Events find their pods and Jobs
            for resource in (PODS, JOBS):
                await self._has_started[Watch(resource, watch.namespace)].wait()
        known = self._positions.get(watch)
        async for update in self._follow(watch, known.version if known else None):
            last_update = last_update if update.failed else time.monotonic()
            self._apply(watch, update)

    async def _watch_owners(self, api: Api) -> None:
        for watch, started in self._has_started.items():
            if watch.resource is JOBS:  # so that a queue's objects find the Jobs that they queue
                await started.wait()
        watcher = OwnerWatcher(
            api, self.history, self._namespaces, self._saved, self._follow, self._publish
        )
        await watcher.run(self._settings.watch_timeout)

    async def _follow(self, watch: Watch, version: str | None) -> AsyncIterator[Update]:
        """Run `updates` in a thread, and yield each one when there is room for its records."""
        queue: asyncio.Queue[Update | Exception] = asyncio.Queue()
        slots = threading.Semaphore(READ_AHEAD)
        loop = asyncio.get_running_loop()

        def hand_over(item: Update | Exception) -> None:
            slots.acquire()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, item)

        def read(api: Api) -> None:
            try:
                for update in updates(api, watch, version, self._settings.watch_timeout):
                    hand_over(update)
            except Exception as error:
                hand_over(error)

        threading.Thread(target=read, args=[self.api], daemon=True).start()
        while True:
            item = await queue.get()
            await self._room()
            if isinstance(item, Exception):
                raise item
            yield item
            slots.release()
            await asyncio.sleep(0)  # a long queue must not keep the sockets waiting

    def _apply(self, watch: Watch, update: Update) -> None:
        now, records = time.time(), update.records_for(self.history, watch)
        if update.listed is not None:
            records += self._after_listing(watch, update.listed, now)
        positions = {}
        if update.version:
            self._positions[watch] = WatchPosition(update.version, times.now())
            if (
                update.objects
                or update.listed is not None
                or now - self._saved_at[watch] > POSITION_SECONDS
            ):
                positions[f"watch/{watch.name}"] = msgspec.msgpack.encode(self._positions[watch])
                self._saved_at[watch] = now
        self._publish(records, positions)
        (self._failing.add if update.failed else self._failing.discard)(watch)
        if not update.objects:
            self._has_started[watch].set()
        if watch.resource is PODS:
            self.has_listed_pods |= update.listed is not None
            self._pods_updated.set()

    def _after_listing(self, watch: Watch, listed: set[str], now: float) -> list[Record]:
        before, until = self._positions.get(watch), times.now()
        since = before.time if before else until
        records = self.history.after_listing(
            watch.resource.type, watch.namespace, listed, since, now
        )
        is_long = times.seconds_between(since, until) > EVENT_LIFETIME_SECONDS
        if (
            before
            and not watch.node
            and (watch.resource is PODS or (watch.resource is EVENTS and is_long))
        ):
            message = (
                f"the watch of {watch.resource.name} could not resume: "
                f"{watch.resource.name} created and deleted in that time are missing"
            )
            gap = Gap(
                time=until,
                namespace=watch.namespace or CLUSTER,
                cluster=self.history.policy.cluster,
                message=message,
                reason="watch-expired",
                from_=since,
                to=until,
            )
            metrics.dropped(gap.reason, message)
            records.append(gap)
        return records

    def _publish(self, records: list[Record], positions: Mapping[str, bytes | None]) -> None:
        changes = {**self.history.take_changes(), **positions}
        if records or changes:
            self._deliver([] if self._settings.node else records, changes)
        for listener in self.listeners if records else ():
            listener(records)
        if self.history.next_due is not None:
            self._has_due.set()
