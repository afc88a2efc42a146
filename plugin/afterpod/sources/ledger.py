"""What the sources of log lines share, and the ledger that ends every run in a seal or a gap.

A reader finds and reads the logs. The ledger counts the runs that it has accounted for, so that
none is skipped or read twice across restarts, and builds the records that report on them.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import Committer
from afterpod.history.tracked_pod import TrackedPod
from afterpod.loglines import CHECKSUM_MODULUS, Origin, Redactor
from afterpod.records import CLUSTER, EXCLUDED, READER_STARTED, UNPROVEN, Gap, Seal
from afterpod.runtime import metrics, times
from afterpod.sources.cluster.tracker import ScopeSettings, Tracker

# A pod first seen after weeks in a crash loop gets gaps for only its latest missing runs.
MAX_RUNS_AT_ONCE = 100
# The longest time between two `reader-started` gaps.
ANNOUNCE_SECONDS = 24 * 3600

# The gap reasons that are not a loss, and so are not counted as drops.
_NOT_LOST = {UNPROVEN: "cannot be proven complete", EXCLUDED: "is not archived in full"}


@dataclass(frozen=True)
class Intake:
    """The shared parts that the pipeline hands to every source of log lines."""

    committer: Committer
    tracker: Tracker
    redact: Redactor
    scope: ScopeSettings
    node: str | None  # from --node


class Flaw(NamedTuple):
    """Why a run gets a gap instead of a seal."""

    reason: str
    message: str


class Account(msgspec.Struct, array_like=True, gc=False):
    """How many runs of each container of a pod have been read or reported missing."""

    folder: str | None  # of the pod's log files; None for the API reader
    runs: dict[str, int]


# The API reader stores an account as the number of each container's newest run.
def _encode(account: Account) -> bytes:
    newest = {container: count - 1 for container, count in account.runs.items()}
    return msgspec.msgpack.encode(account if account.folder else newest)


def _decode(value: bytes) -> Account:
    saved: Account | dict[str, int] = msgspec.msgpack.decode(value, type=Account | dict[str, int])
    if isinstance(saved, Account):
        return saved
    return Account(None, {container: newest + 1 for container, newest in saved.items()})


def ended_runs(tracked: TrackedPod, or_running: bool = False) -> dict[str, int]:
    """Count each container's runs that the pod's status shows to have ended, or started."""
    counts: dict[str, int] = {}
    for container in tracked.last.containers:
        is_counted = container.state == "running" and (or_running or tracked.last.gone)
        counts[container.name] = (container.restart or 0) + is_counted
    for run in tracked.exits:
        counts[run.container] = max(counts.get(run.container, 0), run.restart + 1)
    return counts


class Ledger:
    """One reader's accounts, by pod uid. They are stored under `prefix` in the writer's state."""

    def __init__(self, intake: Intake, prefix: str, source: str) -> None:
        self.node = intake.node
        self.accounts = {
            key.removeprefix(prefix): _decode(value)
            for key, value in intake.committer.writer.positions(prefix).items()
        }
        self._intake, self._prefix, self._source = intake, prefix, source
        self._started = times.now()

    def account_for(
        self, origin: Origin, count: int, batch: Batch, folder: str | None = None
    ) -> range:
        """Count the container's first `count` runs as accounted for, and return the new ones.

        In the same batch, the caller must start to read each of those, or give it a gap.
        """
        uid, container = origin.uid or "", origin.container or ""
        account = self.accounts.get(uid) or Account(folder, {})
        counted = account.runs.get(container, 0)
        if count > counted:
            account.runs[container], self.accounts[uid] = count, account
            batch.positions[self._prefix + uid] = _encode(account)
        return range(max(counted, count - MAX_RUNS_AT_ONCE), count)

    def close_account(self, uid: str, batch: Batch) -> None:
        if self.accounts.pop(uid, None):
            batch.positions[self._prefix + uid] = None

    def seal(self, origin: Origin, lines: int, time: str, checksum: int | None = None) -> Seal:
        message = f"{_log_name(origin)} is complete: {lines} line{'s' * (lines != 1)}"
        checksum = checksum and checksum % CHECKSUM_MODULUS
        identity = self._identity(origin)
        return Seal(time=time, message=message, lines=lines, checksum=checksum, **identity)

    def gap(
        self,
        origin: Origin,
        flaw: Flaw,
        since: str | None = None,
        to: str | None = None,
        time: str | None = None,
    ) -> Gap:
        """Build a run's gap record, and count a drop if lines were lost. Times default to now."""
        state = _NOT_LOST.get(flaw.reason, "is incomplete")
        message = f"{_log_name(origin)} {state}: {flaw.message}"
        if flaw.reason not in _NOT_LOST:
            metrics.dropped(flaw.reason, f"pod {origin.namespace}/{origin.pod}: {message}")
        now = times.now()
        return Gap(
            time=time or now,
            message=message,
            reason=flaw.reason,
            from_=since,
            to=to or now,
            **self._identity(origin),
        )

    def announce(self) -> None:
        """Write the `reader-started` gap, which tells `wait --for archived` to expect seals."""
        gap = Gap(
            time=times.now(),
            namespace=CLUSTER,
            node=self.node,
            cluster=self._intake.scope.cluster,
            message=f"started to read {self._source}: logs that were removed earlier are missing",
            reason=READER_STARTED,
            to=self._started,
        )
        self._intake.committer.submit_records([gap])

    async def repeat_announcement(self) -> None:
        """Write that gap again before retention deletes the previous one."""
        max_age = self._intake.committer.writer.retention.max_age
        while True:
            await asyncio.sleep(min(max_age / 2 or ANNOUNCE_SECONDS, ANNOUNCE_SECONDS))
            self.announce()

    def _identity(self, origin: Origin) -> dict[str, Any]:
        pod = self._intake.tracker.history.identities.by_uid.get(origin.uid or "")
        names = "namespace", "pod", "uid", "node", "workload", "cluster", "container", "restart"
        fields = {name: getattr(origin, name) for name in names}
        return fields | {"workload_uid": pod.workload_uid if pod else None}


def _log_name(origin: Origin) -> str:
    run = f" (run {origin.restart + 1})" if origin.restart else ""
    return f"the log of container {origin.container}{run}"
