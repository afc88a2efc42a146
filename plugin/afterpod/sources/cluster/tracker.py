"""Feeds the watches to the pod history, and hands on its records with the positions they reach."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Awaitable, Callable, Mapping

import msgspec
from msgspec.structs import replace

from afterpod.history.pod_history import SETTLE_SECONDS, History
from afterpod.loglines import Origin
from afterpod.records import CLUSTER, Gap, Record
from afterpod.runtime import metrics, times
from afterpod.runtime.tasks import in_daemon_thread, until_first_ends, wait_for
from afterpod.sources.cluster.list_watch import EVENTS, JOBS, PODS, Update, Watch, updates
from afterpod.transport.kube_api import Api, ClusterSettings

# Updates read ahead of the loop, for each watch. The server drops a watcher that reads slowly.
READ_AHEAD = 16
# A container prints before the status that names it arrives. Its first lines wait this long.
IDENTITY_WAIT_SECONDS = 3
# A watch that has run this long has heard of any container that printed this long ago.
OLD_NEWS_SECONDS = 15
# The containers that were waited for in vain, which are not waited for again.
MAX_STRANGERS = 10_000
# The API server keeps Events for an hour by default, so a shorter absence loses none.
EVENT_LIFETIME_SECONDS = 3300
# An idle watch's position is committed this often, to date a later gap.
POSITION_SECONDS = 300
# Endings that fall due within this share a commit.
SHORTEST_SLEEP_SECONDS = 0.05

Deliver = Callable[[list[Record], Mapping[str, bytes | None]], object]


class Position(msgspec.Struct, array_like=True):
    version: str
    time: str


class Tracker:
    """With no `api` it watches nothing, and knows only the pods that `history` remembers."""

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
        # Called with each lot of new records, also those that a node's writer does not keep.
        self.listeners: list[Callable[[list[Record]], None]] = []
        self.started = asyncio.Event()  # every watch has listed, resumed or failed once
        self._settings, self._namespaces = settings, namespaces
        self._deliver, self._room = deliver, room
        resources = (PODS,) if settings.node else (JOBS, PODS, EVENTS)
        self._watches = [
            Watch(resource, namespace, settings.node)
            for namespace in (dict.fromkeys(namespaces) or [None] if api else ())
            for resource in resources
        ]
        self._positions = {
            watch: msgspec.msgpack.decode(saved[key], type=Position)
            for watch in self._watches
            if (key := f"watch/{watch.name}") in saved
        }
        self._saved_at = dict.fromkeys(self._watches, 0.0)
        self._has_started = {watch: asyncio.Event() for watch in self._watches}
        self._started_at = math.inf
        self._failing: set[Watch] = set()
        self._strangers: set[Origin] = set()
        self._learned = asyncio.Event()
        self._has_due = asyncio.Event()

    async def run(self) -> None:
        """When cancelled, it goes on until the endings that it has already seen are written."""
        jobs = [self._settle(), *map(self._follow, self._watches)]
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

    def identify(self, origin: Origin) -> Origin:
        """The origin with what is known of its pod now."""
        known = self.recognize(origin)
        return known or self.history.identities.without_doubt(self._in_cluster(origin))

    def recognize(self, origin: Origin) -> Origin | None:
        """As `identify`, but None for a container that the watch has not told of."""
        return self.history.identities.complete(self._in_cluster(origin))

    def _in_cluster(self, origin: Origin) -> Origin:
        cluster = self.history.policy.cluster
        return replace(origin, cluster=cluster) if cluster else origin

    def is_worth_waiting_for(self, origin: Origin) -> bool:
        return bool(
            self._watches
            and (origin.uid or origin.container_id)
            and (not self._namespaces or origin.namespace in self._namespaces)
            and origin not in self._strangers
            and not any(watch.resource is PODS for watch in self._failing)
            and self.history.identities.complete(origin) is None
        )

    async def wait_for_pod(self, origin: Origin, printed: str | None = None) -> None:
        """Gives the watch a moment to catch up with a container that it has not heard of."""
        if printed and self._is_old_news(printed):
            return
        deadline = time.monotonic() + IDENTITY_WAIT_SECONDS
        while self.is_worth_waiting_for(origin):
            self._learned.clear()
            if (
                not await wait_for(self._learned, deadline - time.monotonic())
                or time.monotonic() > deadline
            ):
                if len(self._strangers) >= MAX_STRANGERS:
                    self._strangers.clear()
                self._strangers.add(origin)

    def _is_old_news(self, printed: str) -> bool:
        """A backlog from pods that came and went unseen must not wait once for each of them."""
        long_ago = time.time() - OLD_NEWS_SECONDS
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

    async def _follow(self, watch: Watch) -> None:
        heard = time.monotonic()
        metrics.WATCH_AGE.labels(watch.name).set_function(lambda: time.monotonic() - heard)
        if watch.resource is EVENTS:  # so that the first Events find their pods and Jobs
            for resource in (PODS, JOBS):
                await self._has_started[Watch(resource, watch.namespace)].wait()
        queue: asyncio.Queue[Update] = asyncio.Queue()
        places = threading.Semaphore(READ_AHEAD)
        loop = asyncio.get_running_loop()
        known = self._positions.get(watch)

        def read() -> None:
            assert self.api
            for update in updates(
                self.api, watch, known.version if known else None, self._settings.watch_timeout
            ):
                places.acquire()
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(queue.put_nowait, update)

        async def take() -> None:
            nonlocal heard
            while True:
                update = await queue.get()
                await self._room()
                heard = heard if update.failed else time.monotonic()
                self._take(watch, update)
                places.release()
                await asyncio.sleep(0)  # a long queue must not keep the sockets waiting

        await until_first_ends([in_daemon_thread(read), take()])

    def _take(self, watch: Watch, update: Update) -> None:
        now = time.time()
        records: list[Record] = []
        for seen, deleted in update.objects:
            try:
                records += self.history.observe(seen, now, deleted)
            except ValueError as error:
                metrics.dropped(
                    "unreadable-object", f"skipped one of the {watch.resource.name}: {error}"
                )
        if update.listed is not None:
            records += self._after_listing(watch, update.listed, now)
        positions = {}
        if update.version:
            self._positions[watch] = Position(update.version, times.now())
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
            self._learned.set()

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
                f"{watch.resource.name} that came and went meanwhile are missing"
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
