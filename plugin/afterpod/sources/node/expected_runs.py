"""Checks the runs that a pod's status counts against the files that were seen.

An account says how many runs of each container have been seen or reported missing. It is kept
from when a pod is first heard of until both it and its files are gone.
"""

import socket
import time

import msgspec
from msgspec.structs import replace

from afterpod.archive.write.batch import Batch
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.records import EXCLUDED, UNPROVEN
from afterpod.sources.intake import Intake
from afterpod.sources.node import statuses
from afterpod.sources.node.container_filter import Choice
from afterpod.sources.node.container_run import ContainerRun
from afterpod.sources.node.file_watcher import FileWatcher
from afterpod.sources.node.proof import Flaw

ACCOUNTS = "node/pod/"
NODE = "node/name"
# A pod first seen after weeks in a crash loop gets gaps for only its latest missing runs.
MAX_GAPS_AT_ONCE = 100
# A watch that is behind can still bring news of a pod for about five minutes.
UNKNOWN_POD_SECONDS = 600


class Account(msgspec.Struct, array_like=True, gc=False):
    folder: str
    runs: dict[str, int]


def folder_of(story: TrackedPod) -> str:
    first = story.first
    return f"{first.namespace}_{first.pod}_{first.static_uid or first.uid}"


class Accounts:
    def __init__(self, finder: FileWatcher, choice: Choice, intake: Intake) -> None:
        self._finder, self._choice, self._tracker = finder, choice, intake.tracker
        positions = intake.committer.writer.positions
        self._accounts = {
            key.removeprefix(ACCOUNTS): msgspec.msgpack.decode(value, type=Account)
            for key, value in positions(ACCOUNTS).items()
        }
        self._awaited: dict[str, float] = {}  # since when each unknown pod has had no files
        # Without --node it is a guess, until a pod whose files are here says where it runs.
        self.node = intake.node or positions(NODE).get(NODE, b"").decode() or None
        self._hostname = socket.gethostname().lower()

    def is_here(self, node: str | None) -> bool:
        return node == (self.node or self._hostname)

    def learn_node(self, node: str | None, batch: Batch) -> None:
        if node and not self.node:
            self.node, batch.positions[NODE] = node, node.encode()
            self.check_all(batch)

    def check_all(self, batch: Batch) -> None:
        for pod in list(self._tracker.history.identities.by_uid.values()):
            if not pod.gone and self.is_here(pod.node):
                self.check(self._tracker.history.stories[pod.uid], batch)
        self.close_finished(batch)

    def check(self, story: TrackedPod, batch: Batch) -> None:
        if story.ignored or not self.is_here(story.last.node):
            return
        first = story.first
        pod = self._tracker.identify(Origin(first.namespace, first.pod, first.uid))
        ended, begun = statuses.ended_runs(story), statuses.ended_runs(story, or_running=True)
        for container in ended:
            origin = replace(pod, container=container)
            excluded = self._choice.why_excluded(replace(origin, uid=first.static_uid or pod.uid))
            count = (begun if excluded else ended)[container]
            self._count(folder_of(story), origin, count, batch, excluded)

    def note_settled(self, run: ContainerRun, origin: Origin, batch: Batch) -> None:
        """A run's number also shows how many came before it."""
        self._count(run.folder.partition("/")[0], origin, run.restart + 1, batch)

    def close_finished(self, batch: Batch) -> None:
        in_use = {folder.partition("/")[0] for folder in self._finder.folders}
        for uid, account in list(self._accounts.items()):
            pod = self._tracker.history.identities.by_uid.get(uid)
            if account.folder in in_use or (pod and not pod.gone):
                continue
            now = time.monotonic()
            is_awaited = pod is None and self._tracker.api is not None
            if not is_awaited or now - self._awaited.setdefault(uid, now) > UNKNOWN_POD_SECONDS:
                self._awaited.pop(uid, None)
                del self._accounts[uid]
                batch.positions[ACCOUNTS + uid] = None

    def _count(
        self, folder: str, origin: Origin, count: int, batch: Batch, excluded: str | None = None
    ) -> None:
        uid, container = origin.uid or "", origin.container or ""
        account = self._accounts.get(uid) or Account(folder, {})
        if count <= (counted := account.runs.get(container, 0)):
            return
        seen = self._finder.folders.get(f"{folder}/{container}", {})
        for restart in range(max(counted, count - MAX_GAPS_AT_ONCE), count):
            if run := seen.get(restart):
                if run.progress.uid in (None, uid) or (run.progress.is_settled and run.unread):
                    continue
                flaw = Flaw(UNPROVEN, f"its lines are under an earlier uid, {run.progress.uid}")
            elif excluded:
                flaw = Flaw(EXCLUDED, excluded)
            else:
                flaw = Flaw("run-missed", "its file was gone before afterpod saw it")
            batch.add_records([statuses.gap(self._tracker, replace(origin, restart=restart), flaw)])
        account.runs[container] = count
        self._accounts[uid] = account
        batch.positions[ACCOUNTS + uid] = msgspec.msgpack.encode(account)
