"""`logs`: resolves a request to its pods, then reads their archived and newly arriving lines."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from afterpod.query import listing, names, run_report
from afterpod.query.archives import Archives
from afterpod.query.growth import GrowthTracker, polls
from afterpod.query.logs import completeness
from afterpod.query.logs.follower import FollowedLines, LogFollower
from afterpod.query.logs.grep import Search
from afterpod.query.logs.partial_lines import LineJoiner, whole_tail
from afterpod.query.logs.reader import in_order
from afterpod.query.logs.selection import Selection
from afterpod.query.logs.spans import Spans
from afterpod.query.lookup import find
from afterpod.query.model import LogBatch, LogOptions, LogResult, Target
from afterpod.query.summaries import failed_pods
from afterpod.records import Log
from afterpod.runs.keys import Keys
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runs.workload_verdict import judge_workload
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import regular_expression


def search_for(options: LogOptions) -> Search | None:
    if options.grep is None:
        if options.context_lines or options.ignore_case:
            raise UsageError("-C and -i need --grep")
        return None
    try:
        pattern = regular_expression(options.grep, re.IGNORECASE if options.ignore_case else 0)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return Search(pattern, options.context_lines)


def containers_of(pod: ArchivedPod) -> set[str | None]:
    """List the containers that have run, or still can."""
    ran = {name for name, _ in (*completeness.runs_of(pod), *pod.line_runs)}
    return ran | {container.name for container in pod.containers if pod.is_live}


class LogRequest:
    def __init__(self, archives: Archives, target: Target | None, options: LogOptions) -> None:
        self.archives = archives
        self.target = target
        self.options = options
        self.container = options.container
        self.other_run_count = 0
        self.is_pod = False
        self.namespace = ""  # of the newest run
        self._keys: Keys | None = None
        self._events = GrowthTracker(self.archives, "events")
        if options.follow:
            self._events.advance()
        self.selection = self._select()
        if self.target and not self._keys:
            raise names.not_found(self.archives, self.target)
        pods = self.selection.pods if self.container else []
        known = {c.name for pod in pods for c in pod.containers}
        known |= {name for pod in pods for name in containers_of(pod) if name}
        if known and self.container not in known:
            raise AfterpodError(
                f"there is no container {self.container}: choose from {', '.join(sorted(known))}"
            )
        if options.previous:
            self.selection.runs = self._previous_runs()

    def result(self, search: Search | None, resume: str | None) -> LogResult:
        pods, record_set = self.selection.pods, self.selection.record_set
        return LogResult(
            batches=self._batches(search, resume),
            is_pod=self.is_pod,
            namespace=self.namespace,
            other_run_count=self.other_run_count,
            pod_namespaces={pod.namespace for pod in pods},
            pod_count=len(pods),
            container_count=len(list(islice(chain.from_iterable(map(containers_of, pods)), 2))),
            gaps=completeness.losses(pods, record_set) if record_set else [],
        )

    def _batches(self, search: Search | None, resume: str | None) -> Iterator[LogBatch]:
        numbered = None  # the selection that `attempts` describes
        attempts: list[tuple[tuple[str | None, str | None], int]] = []
        read = self._following(search, resume) if self.options.follow else self._past(search)
        for lines, cursor in read:
            if lines and self.target and numbered is not self.selection:
                numbered, pods = self.selection, self.selection.pods
                names = Counter(pod.name for pod in pods)
                shared = (pod for pod in pods if names[pod.name] > 1)
                attempts = [((p.name, p.uid), p.attempt) for p in shared if p.attempt is not None]
            yield LogBatch(lines, attempts if lines else [], cursor)

    def _wanted(self, run: WorkloadRun) -> list[ArchivedPod]:
        return failed_pods(run, judge_workload(run)) if self.options.failed else run.pods

    def _last_failed(self, newest: WorkloadRun) -> WorkloadRun:
        """Choose a CronJob's last failed run, unless its newest is failing now."""
        if judge_workload(newest).cause is None and self._wanted(newest):
            return newest
        self.archives.expect_changes()
        uid = run_report.last_failed_run(self.archives, newest.target, newest.namespace)
        runs = find(self.archives, Target(uid)).runs if uid else []
        return runs[-1] if runs else newest

    def _select(self) -> Selection:
        scope = self.archives.scope
        everything = Selection(
            self.archives, container=self.container, since=scope.since, until=scope.until
        )
        if self.target is None:
            if not (scope.filters_pods or self.options.failed):
                return everything
            record_set, pods = listing.pods_in_scope(self.archives, self.options.failed)
            return replace(everything, record_set=record_set, pods=pods)
        found = find(self.archives, self.target)
        if not found.runs:
            return everything if self._keys is None else self.selection
        self._keys, newest = found.keys, found.runs[-1]
        self.is_pod, self.namespace = newest.is_pod, newest.namespace
        if self.options.failed and newest.target.kind == "cronjob":
            newest = self._last_failed(newest)
        runs = found.runs if newest.is_pod else [newest]
        self.other_run_count = len(found.runs) - len(runs) + found.runs[-1].older_runs()
        pods = [pod for run in runs for pod in self._wanted(run)]
        is_named = newest.title == f"pod/{self.target.name}" and not scope.filters_pods
        any_named = self.target.name if is_named and not self.options.failed else None
        return replace(everything, record_set=newest.record_set, pods=pods, any_named=any_named)

    def _previous_runs(self) -> set[tuple[str | None, str, int]]:
        if self.selection.record_set is None:
            raise UsageError("--previous needs a TARGET")
        runs = set()
        for pod in self.selection.pods:
            waiting = {
                c.name for s in pod.states[-1:] for c in s.containers if c.state == "waiting"
            }
            for name, latest in dict(sorted(completeness.runs_of(pod))).items():
                # As in kubectl: while a container waits to restart, the run that has just ended.
                restart = latest - (name not in waiting)
                if restart >= 0 and self.container in (None, name):
                    runs.add((pod.uid, name, restart))
        if not runs:
            raise AfterpodError("no container was restarted, so there is no previous run")
        return runs

    def _past(self, search: Search | None) -> Iterator[FollowedLines]:
        def joined() -> Iterator[list[Log]]:
            joiner, sieve = LineJoiner(self.selection.pods), search.sieve if search else None
            yield from map(joiner.add, in_order(self.selection, sieve=sieve))
            yield joiner.unfinished()

        count = self.options.tail
        for lines in joined() if count is None else whole_tail(self.selection, count):
            yield search.filter(lines) if search else lines, ""

    def _following(self, search: Search | None, resume: str | None) -> Iterator[FollowedLines]:
        reselect = partial(self._reselect, GrowthTracker(self.archives, "logs"))
        follower = LogFollower(self.selection, reselect, LineJoiner(self.selection.pods), search)
        later = (batch for _ in polls() for batch in follower.poll())
        for batch in chain(follower.start(self.options.tail, resume), later):
            self.selection = follower.selection
            yield batch

    def _has_lines_of_new_pods(self, log_growth: GrowthTracker) -> bool:
        """Check the logs for a workload's new pods. Without a cluster watch, only they show it."""
        pods = self.selection.pods
        if self.target is None or self.is_pod or any(pod.is_watched for pod in pods):
            return False
        is_first, added = not log_growth.so_far, log_growth.advance()
        if is_first:
            return True
        keys = self.target.keys
        with Spans(self.archives, added, keys) as spans:
            lines = (line for span in spans.found for line in spans.read(span))
            owners = {(x.namespace, x.pod, x.uid) for x in lines if x.workload in keys.exact}
        return not owners.issubset(pod.key for pod in pods)

    def _reselect(self, log_growth: GrowthTracker) -> Selection | None:
        added = self._events.advance()
        if self.selection.record_set is None or not (
            self._has_lines_of_new_pods(log_growth) or any(self.archives.records(added, self._keys))
        ):
            return None
        return self._select()
