"""`run --api-logs`: starts one reader for each container run, exactly once across restarts."""

import asyncio
import functools
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from afterpod.archive.write.batch import Batch
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.records import EXCLUDED, Exit, Pod, Record
from afterpod.runtime import metrics
from afterpod.runtime.settings import setting
from afterpod.runtime.tasks import Backoff, in_daemon_thread
from afterpod.sources.apilogs.log_stream import StreamSlots, check_log_access
from afterpod.sources.apilogs.run_progress import RunProgress
from afterpod.sources.apilogs.run_reader import PART, RUNS, RunReader, key_of
from afterpod.sources.container_filter import ANNOTATED, ContainerFilter, excluded_streams
from afterpod.sources.ledger import Flaw, Intake, Ledger
from afterpod.transport.kube_api import ApiError

ACCOUNTS = "api-pod/"

_TOO_OLD = Flaw("log-gone", "the API serves only the latest two runs, and this one was older")


def _stream_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a number of streams: it must be 1 or more")
    return int(text)


@dataclass(frozen=True)
class ApiLogSettings:
    api_logs: bool = setting(
        False, "Follow container logs through the API server, with no access to the nodes."
    )
    # Each stream costs the API server and a kubelet a connection, and afterpod a thread.
    api_log_streams: int = setting(
        100,
        "Maximum number of open log requests. Further containers are polled in turn.",
        "N",
        _stream_count,
    )
    # Each takes one of the node's inotify instances, of which root has 128 by default.
    api_log_streams_per_node: int = setting(
        50, "Maximum number of logs that are followed on one node.", "N", _stream_count
    )


class ApiLogs:
    def __init__(
        self, settings: ApiLogSettings, intake: Intake, container_filter: ContainerFilter
    ) -> None:
        self._filter = container_filter
        self._intake, self._history = intake, intake.tracker.history
        self._ledger = Ledger(intake, ACCOUNTS, "logs through the API")
        self._slots = StreamSlots(settings.api_log_streams, settings.api_log_streams_per_node)
        self._readers: dict[str, list[RunReader]] = {}  # by pod uid
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        self._ledger.announce()
        unfinished = self._intake.committer.writer.positions(RUNS)
        async with self._tasks:
            for saved in unfinished.values():
                self._start(msgspec.msgpack.decode(saved, type=RunProgress))
            present = [pod.uid for pod in self._history.identities.by_uid.values() if not pod.gone]
            for uid in {*self._ledger.accounts, *self._readers, *present}:
                self._update(uid, has_changed=False)
            self._intake.tracker.listeners.append(self._on_records)
            try:
                await self._ledger.repeat_announcement()
            finally:
                self._intake.tracker.listeners.remove(self._on_records)

    async def wait_for_access(self) -> None:
        """Return once pods are watched and their logs may be read."""
        backoff = Backoff(longest=5)
        while not (self._intake.tracker.is_watching_pods and await self._may_read_logs()):
            metrics.warn("api-access", "no logs can be archived yet: waiting for access to them")
            await asyncio.sleep(backoff.next())

    async def _may_read_logs(self) -> bool:
        api, pods = self._intake.tracker.api, self._history.identities.by_uid.values()
        assert api
        namespaces = self._intake.scope.namespace or {"default", *(pod.namespace for pod in pods)}
        for namespace in namespaces:
            try:
                await in_daemon_thread(functools.partial(check_log_access, api, namespace))
            except ApiError as error:
                fix = "; allow the verb get on the resource pods/log" * (error.status == 403)
                metrics.failing(PART, f"cannot read logs: {error}{fix}")
            else:
                metrics.working(PART)
                return True
        return False

    def _on_records(self, records: list[Record]) -> None:
        for uid in dict.fromkeys(r.uid for r in records if isinstance(r, Pod | Exit) and r.uid):
            self._update(uid, has_changed=True)

    def _update(self, uid: str, has_changed: bool) -> None:
        """Apply a pod's status. It never awaits, so new runs commit with the watch's position."""
        tracked, batch = self._history.pods.get(uid), Batch()
        is_gone = tracked is None or tracked.last.gone
        if tracked and not tracked.ignored and (has_changed or not is_gone):
            self._start_new_runs(uid, tracked, batch)
        for reader in self._readers.get(uid, ()):
            if tracked:
                reader.run.update_from(tracked)
            else:
                reader.run.has_ended = reader.run.is_gone = True
            reader.wake.set()
        if is_gone:
            self._ledger.close_account(uid, batch)
        if batch.positions:
            self._intake.committer.submit(batch, essential=True)

    def _start_new_runs(self, uid: str, tracked: TrackedPod, batch: Batch) -> None:
        first, cluster = tracked.first, self._history.policy.cluster
        pod = Origin(first.namespace, first.pod, uid, tracked.last.node, first.workload, cluster)
        for container_id, (container, restart) in sorted(tracked.runs.items(), key=lambda r: r[1]):
            origin = replace(pod, container=container, restart=restart)
            for number in self._ledger.account_for(origin, restart + 1, batch):
                excluded = self._why_excluded(origin, tracked)
                if excluded or number < restart:
                    flaw = Flaw(EXCLUDED, excluded) if excluded else _TOO_OLD
                    unread = replace(origin, restart=number)
                    batch.add_records([self._ledger.gap(unread, flaw, first.created)])
                else:
                    run = RunProgress(origin, container_id)
                    run.update_from(tracked)
                    self._start(run)
                    batch.positions[key_of(run)] = msgspec.msgpack.encode(run)

    def _why_excluded(self, origin: Origin, tracked: TrackedPod) -> str | None:
        # Excluding one stream excludes both, since the API does not tell them apart.
        if excluded_streams(tracked.first.annotations or {}, origin.container or ""):
            return ANNOTATED
        return self._filter.why_excluded(origin)

    def _start(self, run: RunProgress) -> None:
        uid, reader = run.origin.uid or "", RunReader(run, self._intake, self._ledger, self._slots)
        self._readers.setdefault(uid, []).append(reader)
        self._tasks.create_task(self._read(uid, reader))

    async def _read(self, uid: str, reader: RunReader) -> None:
        await reader.read()
        self._readers[uid].remove(reader)
        if not self._readers[uid]:
            del self._readers[uid]
