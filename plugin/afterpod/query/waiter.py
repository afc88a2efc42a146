"""`wait`: polls the archive until a target has ended, or until its logs are proven complete."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from afterpod.archive.heartbeat import Heartbeats
from afterpod.history.owner_reports import report_of
from afterpod.query import event_listing, names
from afterpod.query.archives import Archives, Extent
from afterpod.query.growth import GrowthTracker, polls
from afterpod.query.log_evidence import awaits_log
from afterpod.query.logs import completeness
from afterpod.query.lookup import Lookup
from afterpod.query.model import Target, WaitOptions, WaitReason, WaitResult, WaitUpdate
from afterpod.query.report import build_report
from afterpod.records import CLUSTER, READER_STARTED, Event, Gap, Job, Record, Seal
from afterpod.runs.keys import Keys
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.settling import LATE_PODS_SECONDS, end_of, settling_seconds, stuck_since
from afterpod.runs.workload_runs import WorkloadRun, still_active
from afterpod.runs.workload_verdict import WorkloadVerdict, judge_workload
from afterpod.runtime import times

# A job that was submitted just before `wait` takes a moment to reach the archive. Until then an
# older run with the same name would be mistaken for it.
ARRIVAL_SECONDS = 3
# How long a `wait` for an ending allows for a writer that has stopped watching to come back.
RESTART_SECONDS = 60
# Lines can reach a central archive after their seal, which changes nothing in the `events` files.
RECHECK_SECONDS = 1
# The share of the time that goes into loading a run again while it cannot end.
RELOADING_SHARE = 0.01
# A seal in the files of this many days shows that a log reader is running.
SEAL_DAYS = 7
# For a node reader to start and reach the archive. Kubelet retries its key's mount every 2 minutes.
READER_SECONDS = 180


_Ending = tuple[WaitReason, str]  # the reason and its detail


class Waiter:
    def __init__(
        self, archives: Archives, target: Target, options: WaitOptions, needs_seals: bool
    ) -> None:
        self._archives = archives
        self._target = target
        self._needs_seals = needs_seals
        self._options = options
        self._keys: Keys | None = None
        self._lookup = Lookup(archives, target)
        self._location: tuple[str | None, str] | None = None
        self._reported: set[tuple[str, int]] = set()
        self._run: WorkloadRun | None = None
        self._others: list[WorkloadRun] = []
        self._live: set[object] = set()  # the runs that were seen unfinished
        self._began = time.monotonic()
        self._finished_at: float | None = None
        self._missing = ""
        self._unread: list[Extent] = []
        self._reload_at = 0.0
        self._verdict: WorkloadVerdict | None = None
        self._heartbeats = Heartbeats(archives.roots)
        self._seconds_watched: float | None = None
        self._reader_starts: list[Gap] = []  # start records of log readers
        self._nodes_with_seals: set[tuple[str | None, str | None]] = set()
        self._may_have_new_events = False
        self._new_events: list[Event] = []

    def updates(self, with_details: bool) -> Iterator[WaitUpdate]:
        for ending in self._poll():
            events, self._new_events = self._new_events, []
            yield WaitUpdate(events)
            if ending:
                yield WaitUpdate([], self._result(*ending, with_details))
                return

    def _result(self, reason: WaitReason, detail: str, with_details: bool) -> WaitResult:
        if self._run is None:
            error = names.not_found(self._archives, self._target)
            return WaitResult(reason, None, str(error).replace("\n", " "))
        report = build_report(self._archives, self._run, self._others, with_details)
        return WaitResult(reason, report, detail)

    def _poll(self) -> Iterator[_Ending | None]:
        timeout = self._options.timeout
        growth, checked = GrowthTracker(self._archives, "events"), 0.0
        of_cluster = GrowthTracker(self._archives, "events", [CLUSTER])
        for _ in polls():
            self._seconds_watched = self._heartbeats.seconds_watched()  # before what it covers
            added, added_to_cluster = growth.advance(), of_cluster.advance()
            if self._needs_seals:
                records = self._archives.records(added_to_cluster)
                self._reader_starts += [
                    r for r in records if isinstance(r, Gap) and r.reason == READER_STARTED
                ]
            added += added_to_cluster
            is_last = timeout is not None and time.monotonic() - self._began >= timeout
            has_changed = self._needs_reload(added, is_last)
            is_due = time.monotonic() - checked > RECHECK_SECONDS
            if is_due and self._run:
                has_changed |= self._lookup.loader.may_lack_some or self._awaits_log
            if has_changed:
                self._reload()
            ending = None
            is_timed = not self._is_held_open or self._options.fail_when_stuck is not None
            if self._run and (has_changed or is_last or (is_due and is_timed)):
                checked = time.monotonic()
                ending = self._check(self._run, checked, is_last)
            yield ending or (("timeout", self._missing) if is_last else None)

    @property
    def _is_held_open(self) -> bool:
        """Whether the run's owner is at work, so that no record of a pod can end the run."""
        return bool(self._verdict and self._verdict.owner.is_live)

    def _needs_reload(self, added: list[Extent], is_last: bool) -> bool:
        """While the run is held open, its pods' new Events are reported without judging it."""
        if self._keys is None:
            return True
        new = list(self._archives.records(added, self._keys))
        if new or self._unread:
            self._unread += added
        if not (self._run and self._is_held_open):
            return bool(self._unread)
        place = self._run.cluster, self._run.namespace, self._run.uid
        self._report(r for r in new if r.pod and (r.cluster, r.namespace, r.workload_uid) == place)
        is_urgent = any(isinstance(r, Gap | Job) or report_of(r) for r in new)
        return bool(self._unread) and (is_urgent or is_last or time.monotonic() > self._reload_at)

    def _reload(self) -> None:
        began = time.thread_time()
        found, self._unread = self._lookup.find(self._unread), []
        self._reload_at = time.monotonic() + (time.thread_time() - began) / RELOADING_SHARE
        nodes = (f"node/{pod.node}" for run in found.runs[-1:] for pod in run.pods if pod.node)
        self._keys, self._may_have_new_events = found.keys.including(nodes), True
        runs = still_active(found.runs, self._archives.scope.since)
        # Once a run is seen running, one with the same name elsewhere must not replace it.
        here = [run for run in runs if self._location in (None, (run.cluster, run.namespace))]
        here = [replace(run, pods=run.pods[-1:]) if run.is_pod else run for run in here]
        if self._location is None:
            newest = {(run.cluster, run.namespace): run for run in here}.values()
            here = [run for run in newest if judge_workload(run).cause is None] or here
        self._verdict = None
        before, self._run = self._run, max(here, key=lambda run: run.rank, default=None)
        self._others = [run for run in found.runs if self._run and not _is_same(run, self._run)]
        if not (before and self._run and _run_key(before) == _run_key(self._run)):
            self._finished_at = None

    def _report(self, records: Iterable[Record]) -> None:
        for event in event_listing.latest_counts(records):
            if (event.event_uid, event.count) not in self._reported:
                self._reported.add((event.event_uid, event.count))
                self._new_events.append(event)

    def _may_be_superseded(self, run: WorkloadRun, waited: float, is_last: bool) -> bool:
        """Whether a newer run than this finished one can still be on its way to the archive."""
        if self._target.name in (run.uid, *(pod.uid for pod in run.pods)):
            return False
        watched = self._seconds_watched
        if (waited if watched is None else watched) >= ARRIVAL_SECONDS:
            return False
        if not self._heartbeats.has_stopped:
            return not is_last
        self._missing = (
            "no afterpod is watching the cluster, so the archive can lack a newer run of "
            f"{self._target}; to ask about the one that it has, give its uid"
        )
        self._archives.warn(self._missing)
        # Whoever waits for the logs deletes the job next, so that answer is never guessed.
        return self._needs_seals or not (is_last or waited >= RESTART_SECONDS)

    def _check(self, run: WorkloadRun, now: float, is_last: bool) -> _Ending | None:
        verdict = self._verdict = self._verdict or judge_workload(run)
        if verdict.cause is None:
            self._location, self._finished_at = (run.cluster, run.namespace), None
            self._live.add(_run_key(run)[0])
        elif self._finished_at is None:
            self._finished_at = now
        self._missing = ""
        may_be_old = _run_key(run)[0] not in self._live and verdict.cause is not None
        if may_be_old and self._may_be_superseded(run, now - self._began, is_last):
            return None
        if self._may_have_new_events:
            self._may_have_new_events = False
            self._report(event_listing.of_runs(self._archives, [run]))
        seconds = settling_seconds(run, verdict, self._options.settle, self._awaits_log)
        has_ended = seconds is not None and (is_last or self._quiet_seconds(run) >= seconds)
        limit = self._options.fail_when_stuck
        if limit is not None and (since := stuck_since(run, verdict)):
            lasted = max(times.seconds_between(since, times.now()), 0)
            if lasted >= limit and not self._unread:
                return "stuck", times.duration_text(lasted)
        if not self._needs_seals:
            return ("ended", "") if has_ended else None
        return self._check_seals(run, has_ended)

    @property
    def _awaits_log(self) -> bool:
        return self._run is not None and any(map(awaits_log, self._run.pods))

    def _quiet_seconds(self, run: WorkloadRun) -> float:
        now = time.monotonic()
        quiet = now - (self._finished_at or now)
        if _run_key(run)[0] in self._live or self._verdict is None:
            return quiet
        # It had ended before `wait` began, so only the cluster's clock says how long ago.
        return max(quiet, times.seconds_between(end_of(run, self._verdict), times.now()))

    def _node_has_seals(self, pod: ArchivedPod) -> bool:
        location = pod.cluster, pod.node
        if location not in self._nodes_with_seals and any(
            seal.node in (None, pod.node) and seal.cluster == pod.cluster
            for seal in _newest_seals(self._archives)
        ):
            self._nodes_with_seals.add(location)
        return location in self._nodes_with_seals

    def _may_have_reader(self, pod: ArchivedPod) -> bool:
        """Whether the node's start record may have expired, or be on its way from a new reader."""
        if self._heartbeats.began_within(READER_SECONDS) or self._node_has_seals(pod):
            return True
        if self._seconds_watched is not None and not self._reader_starts:
            return False  # a settled writer has heard from no node, so none has a reader
        now = times.now()
        return any(times.seconds_between(s.time, now) < READER_SECONDS for s in pod.states[-1:])

    def _check_seals(self, run: WorkloadRun, has_ended: bool) -> _Ending | None:
        def never(pod: ArchivedPod, detail: str) -> _Ending:
            return ("never-archived", f"pod {pod.name}: {detail}")

        knows_readers = self._archives.access.allows_node_events and not any(
            CLUSTER in (p.name, p.parent.name) for p in self._archives.unreadable
        )
        for pod in run.pods:
            if gap := completeness.lasting_gap(pod, run.record_set):
                return never(pod, gap.message)
            reason = _why_unprovable(pod, self._reader_starts) if knows_readers else None
            if reason and (_starts_for(pod, self._reader_starts) or not self._may_have_reader(pod)):
                return never(pod, reason)
        if not has_ended:
            return None
        if run.unseen_pods or not (
            run.pods or judge_workload(run).cause in ("never-created", "deleted")
        ):
            self._missing = f"afterpod never saw {next(iter(run.unseen_pods), 'its pods')}"
            is_final = self._quiet_seconds(run) >= LATE_PODS_SECONDS
            return ("never-archived", self._missing) if is_final else None
        logs = completeness.check(self._archives, run.record_set, run.pods)
        incomplete = {
            p: result for p, result in logs.items() if result.status not in ("complete", "none")
        }
        for pod, result in incomplete.items():
            self._missing = f"pod {pod.name}: {result.detail}"
            if result.is_final:
                return never(pod, result.detail)
        return None if incomplete else ("archived", "")


def _run_key(run: WorkloadRun) -> tuple[object, object]:
    """Identify a run, and its latest pod."""
    last = run.pods[-1].key if run.pods else None
    return (run.cluster, run.namespace, last if run.is_pod else run.uid), last


def _is_same(one: WorkloadRun, other: WorkloadRun) -> bool:
    return (one.cluster, one.namespace, one.uid) == (other.cluster, other.namespace, other.uid)


def _newest_seals(archives: Archives) -> Iterator[Seal]:
    """Yield the seals of the latest days. Older ones are slow to read, and prove less."""
    extents = archives.extents("events")
    days = sorted({extent.file.day for extent in extents})[-SEAL_DAYS:]
    records = archives.records(extent for extent in extents if extent.file.day in days)
    return (record for record in records if isinstance(record, Seal))


def _starts_for(pod: ArchivedPod, starts: list[Gap]) -> list[Gap]:
    return [s for s in starts if s.node in (None, pod.node) and s.cluster in (None, pod.cluster)]


def _why_unprovable(pod: ArchivedPod, starts: list[Gap]) -> str | None:
    if not completeness.runs_of(pod) or pod.seals:
        return None
    if not starts:
        return (
            "no afterpod with --node-logs or --api-logs has written here; only those can prove it"
        )
    own = _starts_for(pod, starts)
    if not own:
        return None if pod.is_live else f"no afterpod reads the logs of node {pod.node}"
    first = min(start.to or start.time for start in own)
    gone = [state.time for state in pod.states if state.gone]
    if gone and times.seconds_between(gone[0], first) > LATE_PODS_SECONDS:
        return "it was gone before any afterpod with --node-logs or --api-logs started"
    return None
