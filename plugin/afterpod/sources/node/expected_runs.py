"""Writes a gap for each run that a pod's status counts but whose files were never seen.

A pod's account in the ledger is kept until both the pod and its files are gone.
"""

import socket
import time

from msgspec.structs import replace

from afterpod.archive.write.batch import Batch
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import Origin
from afterpod.records import EXCLUDED, UNPROVEN
from afterpod.sources.container_filter import ContainerFilter
from afterpod.sources.ledger import Flaw, Intake, Ledger, ended_runs
from afterpod.sources.node.container_run import ContainerRun
from afterpod.sources.node.file_watcher import FileWatcher

ACCOUNTS = "node/pod/"
NODE = "node/name"
# A lagging watch can still report a pod about five minutes late.
UNKNOWN_POD_SECONDS = 600


def log_folder_of(tracked: TrackedPod) -> str:
    first = tracked.first
    return f"{first.namespace}_{first.pod}_{first.static_uid or first.uid}"


class ExpectedRuns:
    def __init__(
        self, watcher: FileWatcher, container_filter: ContainerFilter, intake: Intake
    ) -> None:
        self._watcher, self._filter, self._tracker = watcher, container_filter, intake.tracker
        self.ledger = Ledger(intake, ACCOUNTS, "a node's log files")
        self._awaited: dict[str, float] = {}  # since when each unknown pod has had no files
        # Without --node, the host name is used until `learn_node` finds the node's name.
        saved_node = intake.committer.writer.positions(NODE).get(NODE, b"").decode()
        self.ledger.node = intake.node or saved_node or None
        self._hostname = socket.gethostname().lower()

    def is_here(self, node: str | None) -> bool:
        return node == (self.ledger.node or self._hostname)

    def learn_node(self, node: str | None, batch: Batch) -> None:
        """Take this node's name from a pod whose files are here, unless it is already known."""
        if node and not self.ledger.node:
            self.ledger.node, batch.positions[NODE] = node, node.encode()
            self.check_all(batch)

    def check_all(self, batch: Batch) -> None:
        for pod in list(self._tracker.history.identities.by_uid.values()):
            if not pod.gone and self.is_here(pod.node):
                self.check(self._tracker.history.pods[pod.uid], batch)
        self.close_finished(batch)

    def check(self, tracked: TrackedPod, batch: Batch) -> None:
        if tracked.ignored or not self.is_here(tracked.last.node):
            return
        first = tracked.first
        pod = self._tracker.identify(Origin(first.namespace, first.pod, first.uid))
        ended, begun = ended_runs(tracked), ended_runs(tracked, or_running=True)
        for container in ended:
            origin = replace(pod, container=container)
            excluded = self._filter.why_excluded(replace(origin, uid=first.static_uid or pod.uid))
            count = (begun if excluded else ended)[container]
            self._count(log_folder_of(tracked), origin, count, batch, excluded)

    def note_finalized(self, run: ContainerRun, origin: Origin, batch: Batch) -> None:
        """Account for a run and for the earlier runs that its restart count implies."""
        self._count(run.folder.partition("/")[0], origin, run.restart + 1, batch)

    def close_finished(self, batch: Batch) -> None:
        """Close the accounts of pods that are gone and have no files left."""
        in_use = {folder.partition("/")[0] for folder in self._watcher.folders}
        for uid, account in list(self.ledger.accounts.items()):
            pod = self._tracker.history.identities.by_uid.get(uid)
            if account.folder in in_use or (pod and not pod.gone):
                continue
            now = time.monotonic()
            is_awaited = pod is None and self._tracker.api is not None
            if not is_awaited or now - self._awaited.setdefault(uid, now) > UNKNOWN_POD_SECONDS:
                self._awaited.pop(uid, None)
                self.ledger.close_account(uid, batch)

    def _count(
        self, folder: str, origin: Origin, count: int, batch: Batch, excluded: str | None = None
    ) -> None:
        uid, container = origin.uid or "", origin.container or ""
        seen = self._watcher.folders.get(f"{folder}/{container}", {})
        for restart in self.ledger.account_for(origin, count, batch, folder):
            if run := seen.get(restart):
                if run.progress.uid in (None, uid) or (run.progress.is_finalized and run.unread):
                    continue
                flaw = Flaw(UNPROVEN, f"its lines are under an earlier uid, {run.progress.uid}")
            elif excluded:
                flaw = Flaw(EXCLUDED, excluded)
            else:
                flaw = Flaw("run-missed", "its file was gone before afterpod saw it")
            batch.add_records([self.ledger.gap(replace(origin, restart=restart), flaw)])
