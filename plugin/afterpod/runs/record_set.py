"""Groups records by pod, without duplicates and without mixing up pods that share a name."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from afterpod.archive.layout import File
from afterpod.records import Audit, Conclusion, Event, Gap, Job, Log, Pod, Record, kind_of
from afterpod.runs.owner_links import link_to_owners
from afterpod.runs.pods import TRAILING_SECONDS, ArchivedPod, ContainerRun
from afterpod.runtime import times

_PHASES = {"Pending": 0, "Running": 1}


def had_ended(pod: ArchivedPod, time: str) -> bool:
    """Whether a new container at this time is a namesake's, even if the deletion was not seen."""
    return pod.ended is not None and time > times.shifted(pod.ended, TRAILING_SECONDS)


def _deduplicated(by_file: Mapping[File, list[Record]], others: list[Record]) -> list[Record]:
    """Drop the copies of a record that several writers have archived."""
    found: dict[Hashable, Record] = {}
    repeats: Counter[Hashable] = Counter()
    writers = [(file.root, file.writer) for file in by_file]
    has_one_writer = len(set(writers)) == 1
    for writer, records in [*zip(writers, by_file.values(), strict=True), (None, others)]:
        for record in records:
            identity: Hashable
            if not isinstance(record, Pod):
                identity = record.kind, record.namespace, kind_of(record).identity(record)
            elif has_one_writer:
                identity = id(record)  # a pod's is slow to compute
            else:  # one writer can see a pod go back to an earlier state
                state = record.namespace, kind_of(record).identity(record)
                repeats[writer, state] += 1
                identity = state, repeats[writer, state]
            found.setdefault(identity, record)
    return list(found.values())


def _in_order(records: list[Record]) -> list[Record]:
    """Merge several writers' records of a pod into one history."""
    seen = [record for record in records if isinstance(record, Pod)]
    if len([state for state in seen if state.created]) < 2:
        states = sorted(seen, key=attrgetter("time"))
    else:
        states = sorted(seen, key=lambda s: (s.time, s.gone, s.deleting, _PHASES.get(s.phase, 2)))
    if any(state.gone and not state.vanished for state in states):
        states = [state for state in states if not state.vanished]
    if states == seen:
        return records
    slots = iter(states)
    merged = (next(slots, None) if isinstance(record, Pod) else record for record in records)
    return [record for record in merged if record]


class OlderRuns(NamedTuple):
    """The runs of a name that were not loaded."""

    total: int
    active: int  # in the period that was asked about
    last_success: str | None  # its uid


class RecordSet:
    def __init__(self, by_file: Mapping[File, list[Record]], of_owners: list[Record]) -> None:
        self.records = _deduplicated(by_file, of_owners)
        self.conclusions: list[Conclusion] = []
        self.pods: list[ArchivedPod] = []
        self.jobs: dict[str | None, list[Job]] = defaultdict(list)
        self.unassigned: list[Record] = []  # not about any known pod
        self.shared_gaps: dict[tuple[str, str], list[Gap]] = defaultdict(list)  # by pod name
        # Reads the last lines of each container, once `log_evidence` has connected the logs.
        self.read_tail: Callable[[list[ArchivedPod], int], list[Log]] = lambda *_: []
        self.older_runs: dict[str, OlderRuns] = {}  # by namespace
        self._by_uid: dict[tuple[str, str | None], ArchivedPod] = {}
        self._by_name: dict[tuple[str, str], list[ArchivedPod]] = defaultdict(list)
        by_pod: dict[ArchivedPod, list[Record]] = defaultdict(list)
        without_uid = []
        for record in self.records:
            if isinstance(record, Pod) and record.uid:
                pod = self._by_uid.get((record.namespace, record.uid)) or self._add_pod(record)
                if record.static_uid:
                    self._by_uid.setdefault((record.namespace, record.static_uid), pod)
            elif isinstance(record, Job):
                self.jobs[record.object.uid].append(record)
        for record in self.records:
            if isinstance(record, Conclusion):
                self.conclusions.append(record)
            elif record.uid and record.pod:
                pod = self._by_uid.get((record.namespace, record.uid)) or self._add_pod(record)
                by_pod[pod].append(record)
            else:
                without_uid.append(record)
        for pod, own in by_pod.items():
            pod.learn_from(own)
            pod.add(_in_order(own))
            pod.jobs = [job for owner in pod.owners for job in self.jobs.get(owner.uid, ())]
            pod.attempt = pod.first.attempt if pod.first else None
        for record in without_uid:
            self._place_by_name(record)
        link_to_owners(self.pods, self.unassigned)

    @cached_property
    def _order(self) -> dict[int, int]:
        return dict(zip(map(id, self.records), count(), strict=False))

    def order_of(self, record: Record | None) -> int:
        return self._order.get(id(record), 0)

    def _add_pod(self, record: Record) -> ArchivedPod:
        pod = ArchivedPod(record.namespace, record.pod or "", record.uid, record.cluster)
        self.pods.append(pod)
        self._by_name[pod.namespace, pod.name].append(pod)
        if pod.uid:
            self._by_uid[pod.namespace, pod.uid] = pod
        return pod

    def _place_by_name(self, record: Record) -> None:
        is_refusal = isinstance(record, Audit) and record.verb == "create"
        if record.pod and not is_refusal and (pod := self._pod_named(record, record.pod)):
            pod.add([record])
            return
        self.unassigned.append(record)
        if isinstance(record, Gap):
            for name in record.pods or ():
                self.shared_gaps[record.namespace, name].append(record)

    def _pod_named(self, record: Record, name: str) -> ArchivedPod | None:
        """Find the pod that had this name at the record's time. Only one can have it at once."""

        def may_have_existed(pod: ArchivedPod) -> bool:
            # Without a status its end is unknown, and the taint manager's Event has no uid.
            is_open = isinstance(record, Event) and not pod.is_watched
            return pod.existed_at(record.time) or (is_open and pod.created <= record.time)

        candidates = [
            pod
            for pod in self._by_name.get((record.namespace, name), ())
            if pod.uid and record.cluster in (None, pod.cluster) and may_have_existed(pod)
        ]
        if len(candidates) > 1:
            # Creation times are truncated to the second, so in that second it could be either pod.
            candidates = [pod for pod in candidates if pod.created <= record.time]
            candidates.sort(key=lambda pod: pod.created)
            if len(candidates) > 1 and candidates[-1].created[:19] == record.time[:19]:
                is_delete = isinstance(record, Audit)
                return candidates[-2] if is_delete else None
        return candidates[-1] if candidates else None

    def owner_of(self, line: Log) -> ArchivedPod | None:
        """Find a line's pod. If it has only a container id, also fill in its container run."""
        if line.container_id and (found := self._by_container_id(line, line.container_id)):
            pod, (line.container, line.restart) = found
            return pod
        if line.uid:
            return self._by_uid.get((line.namespace, line.uid))
        pod_then = self._pod_named(line, line.pod) if line.pod else None
        if pod_then and not (line.container_id and had_ended(pod_then, line.time)):
            return pod_then
        same_name = self._by_name.get((line.namespace, line.pod or ""), ())
        return next((p for p in same_name if not p.uid and p.cluster == line.cluster), None)

    def _by_container_id(self, line: Log, prefix: str) -> tuple[ArchivedPod, ContainerRun] | None:
        for pod in self._by_name.get((line.namespace, line.pod or ""), ()):
            for container_id, run in pod.container_ids.items():
                if container_id.startswith(prefix):
                    return pod, run
        return None

    def learn_from_line(self, line: Log) -> None:
        """Record a line on its pod, adding the pod if it has only logs."""
        pod = self.owner_of(line) or self._add_pod(line)
        pod.learn_from([line])
        pod.line_runs.add((line.container, line.restart))
        pod.line_times = [min([line.time, *pod.line_times]), max([line.time, *pod.line_times])]

    def by_creation(self, pods: Iterable[ArchivedPod]) -> list[ArchivedPod]:
        return sorted(
            pods, key=lambda pod: (pod.created, self.order_of(next(iter(pod.records), None)))
        )


def number_attempts(pods: list[ArchivedPod]) -> None:
    """Number attempts if a controller reuses names without counting. `pods` are oldest first."""
    names = [(pod.cluster, pod.namespace, pod.name) for pod in pods]
    if len(set(names)) < len(names) and all(pod.attempt is None for pod in pods):
        uses: Counter[Hashable] = Counter()
        for pod, name in zip(pods, names, strict=True):
            pod.attempt = uses[name]
            uses[name] += 1
