"""Gives every container run that the watch shows a reader, exactly once, also across restarts."""

import asyncio
import functools

import msgspec
from msgspec.structs import replace

from afterpod.archive.write.batch import Batch
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.records import CLUSTER, EXCLUDED, READER_STARTED, Exit, Gap, Pod, Record
from afterpod.runtime import times
from afterpod.sources.apilogs.api_settings import ApiLogSettings
from afterpod.sources.apilogs.run_progress import RunProgress
from afterpod.sources.apilogs.run_reader import RUNS, RunReader, key_of, origin_fields
from afterpod.sources.apilogs.stream_slots import Slots
from afterpod.sources.intake import Intake
from afterpod.sources.node.container_filter import Choice, excluded_streams
from afterpod.sources.node.node_settings import NodeLogSettings

# For each pod that exists: by container, the newest run that has had a reader.
PODS = "api-pod/"
# `wait --for archived` looks for a reader's announcement, and retention deletes old ones.
ANNOUNCE_SECONDS = 24 * 3600

_decode_newest = msgspec.msgpack.Decoder(dict[str, int]).decode


async def follow_api_logs(
    settings: ApiLogSettings, intake: Intake, pods: NodeLogSettings | None = None
) -> None:
    """`pods` has --include-pods and --exclude-pods."""
    await _Readers(settings, intake, Choice(pods or NodeLogSettings(), ())).run()


class _Readers:
    def __init__(self, settings: ApiLogSettings, intake: Intake, choice: Choice) -> None:
        self._choice = choice
        self._intake, self._history = intake, intake.tracker.history
        self._slots = Slots(settings.api_log_streams)
        self._readers: dict[str, dict[asyncio.Task[None], RunReader]] = {}  # by pod uid
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._newest = {
            key.removeprefix(PODS): _decode_newest(saved)
            for key, saved in intake.committer.writer.positions(PODS).items()
        }

    async def run(self) -> None:
        started = times.now()
        self._announce(started)
        for saved in self._intake.committer.writer.positions(RUNS).values():
            self._start(msgspec.msgpack.decode(saved, type=RunProgress))
        known = self._history.identities.by_uid.values()
        for uid in {*self._newest, *self._readers, *(pod.uid for pod in known if not pod.gone)}:
            self._update(uid, is_news=False)
        self._intake.tracker.listeners.append(self._on_records)
        try:
            while not (await asyncio.wait([self._failure], timeout=ANNOUNCE_SECONDS))[0]:
                self._announce(started)
            await self._failure
        finally:
            self._intake.tracker.listeners.remove(self._on_records)
            tasks = [task for readers in self._readers.values() for task in readers]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _announce(self, started: str) -> None:
        gap = Gap(
            time=times.now(),
            namespace=CLUSTER,
            node=self._intake.node,
            cluster=self._history.policy.cluster,
            message="began to read logs through the API: pods that were gone by then have none",
            reason=READER_STARTED,
            to=started,
        )
        self._intake.committer.submit_records([gap])

    def _on_records(self, records: list[Record]) -> None:
        for uid in dict.fromkeys(r.uid for r in records if isinstance(r, Pod | Exit) and r.uid):
            self._update(uid, is_news=True)

    def _update(self, uid: str, is_news: bool) -> None:
        """With no await, so that the new runs are in the same commit as the watch's position."""
        story, batch = self._history.stories.get(uid), Batch()
        is_gone = story is None or story.last.gone
        if story and not story.ignored and (is_news or not is_gone):
            self._start_new_runs(uid, story, batch)
        for reader in self._readers.get(uid, {}).values():
            if story:
                reader.run.learn(story)
            else:
                reader.run.has_ended = reader.run.is_gone = True
            reader.wake.set()
        if is_gone and self._newest.pop(uid, None) is not None:
            batch.positions[PODS + uid] = None
        if batch.positions:
            self._intake.committer.submit(batch, essential=True)

    def _start_new_runs(self, uid: str, story: TrackedPod, batch: Batch) -> None:
        newest = self._newest.get(uid, {})
        for container_id, (container, restart) in sorted(story.runs.items(), key=lambda r: r[1]):
            expected = newest.get(container, -1) + 1
            if restart < expected:
                continue
            origin = Origin(
                story.first.namespace,
                story.first.pod,
                uid,
                story.last.node,
                story.first.workload,
                self._history.policy.cluster,
                container,
                restart,
            )
            self._newest[uid] = newest = {**newest, container: restart}
            batch.positions[PODS + uid] = msgspec.msgpack.encode(newest)
            if why := self._why_excluded(origin, story):
                batch.add_records([_unread(origin, story, EXCLUDED, why)])
                continue
            if restart > expected:
                why = f"the API serves only two runs, and afterpod came too late for run {restart}"
                missed = replace(origin, restart=restart - 1)
                batch.add_records([_unread(missed, story, "log-gone", why)])
            run = RunProgress(origin, container_id)
            run.learn(story)
            self._start(run)
            batch.positions[key_of(run)] = msgspec.msgpack.encode(run)

    def _why_excluded(self, origin: Origin, story: TrackedPod) -> str | None:
        # Even if it names one stream, since the API does not tell the two apart.
        if excluded_streams(story.first.annotations or {}, origin.container or ""):
            return "the pod's fluentbit.io/exclude annotation leaves it out"
        return self._choice.why_excluded(origin)

    def _start(self, run: RunProgress) -> None:
        uid, reader = run.origin.uid or "", RunReader(run, self._intake, self._slots)
        task = asyncio.create_task(reader.read())
        self._readers.setdefault(uid, {})[task] = reader
        task.add_done_callback(functools.partial(self._on_done, uid))

    def _on_done(self, uid: str, task: asyncio.Task[None]) -> None:
        del self._readers[uid][task]
        if not self._readers[uid]:
            del self._readers[uid]
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)


def _unread(origin: Origin, story: TrackedPod, reason: str, why: str) -> Gap:
    now = times.now()
    return Gap(
        time=now,
        **origin_fields(origin),
        workload_uid=story.first.workload_uid,
        message=f"a log of container {origin.container} was not read: {why}",
        reason=reason,
        from_=story.first.created,
        to=now,
    )
