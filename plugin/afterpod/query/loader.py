"""The one loader of the records of runs. It follows their links, and decodes each only once."""

import bisect
import contextlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from copy import copy
from itertools import chain
from operator import attrgetter

from afterpod.archive.layout import Family, File
from afterpod.archive.read.purge_history import purged_ranges
from afterpod.archive.read.tallies import Tally
from afterpod.history.node_events import DRAIN_SECONDS, is_node_evidence
from afterpod.history.owner_reports import created_pod_of
from afterpod.history.systems import adopter_in, child_workload_of, system_of
from afterpod.query.archives import Archives, Extent
from afterpod.query.log_evidence import connect_logs
from afterpod.query.logs.spans import Span, Spans
from afterpod.records import CLUSTER, Event, Job, Pod, Record
from afterpod.runs.crash_loops import Thinning
from afterpod.runs.keys import Keys
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.record_set import RecordSet, had_ended
from afterpod.runs.scope import ALWAYS, TimeRange
from afterpod.runs.targets import Target
from afterpod.runs.workload_runs import has_replicas

# A pod's name, if a record has one, follows its namespace.
_IS_OF_POD = re.compile(rb'[^,]*,[^,]*,[^,]*,"pod":').match
_run_of = attrgetter("pod", "uid", "container", "restart", "container_id", "cluster", "workload")
_time = attrgetter("time")


def _links_in_run(record: Record) -> list[str | None]:
    """The keys of the rest of a record's run."""
    if record.pod:
        workload = None if has_replicas(record.workload) else record.workload
        return [record.pod, workload, record.static_uid if isinstance(record, Pod) else None]
    if isinstance(record, Job):
        parent, _ = adopter_in(record.owners) or (None, None)
        return [record.workload, record.object.uid, child_workload_of(record), parent]
    return (
        [] if has_replicas(record.workload) else [child_workload_of(record), created_pod_of(record)]
    )


def _links_to_target(record: Record, target: Target, keys: Keys) -> list[str | None]:
    """The links from an owner down to its Jobs and pods. A name also finds records with no uid."""
    if isinstance(record, Pod):
        is_wanted = (
            record.workload in keys.exact
            or record.pod in keys.exact
            or any(owner.uid in keys.exact for owner in record.owners or ())
            or target.is_subject_of(record)
        )
        # The other pods of an adopted pod's workload do not name the adopter.
        adopted = record.workload_uid if target.kind and adopter_in(record.owners) else None
        return [record.pod, record.static_uid, adopted] if is_wanted else []
    if record.pod in keys.exact or not target.is_subject_of(record):
        return []
    own = record.object.uid if isinstance(record, Job) else record.pod
    return [own, child_workload_of(record), created_pod_of(record)]


def _version(file: File) -> tuple[int, int] | None:
    """It changes when the file is replaced. The inode alone can come back after two purges."""
    with contextlib.suppress(OSError, ValueError):
        return file.path.stat().st_ino, len(purged_ranges(file))
    return None


class Loader:
    """Loads a target's records or, given keys, those of all runs that have one of them.

    `periods` limits the records of some folders in time. `is_thinned` leaves out the middle of
    crash loops, on which no verdict depends.
    """

    def __init__(
        self,
        archives: Archives,
        wanted: Target | Keys,
        periods: Mapping[str, TimeRange] | None = None,
        is_thinned: bool = False,
    ) -> None:
        self._archives, self._periods, self._is_thinned = archives, periods or {}, is_thinned
        self._target = wanted if isinstance(wanted, Target) else None
        self._first_keys = wanted.keys if isinstance(wanted, Target) else wanted
        self._forget()

    def _forget(self) -> None:
        self.keys = self._first_keys  # a new record that has none of these changes nothing
        self._found: dict[File, dict[int, Record]] = {}  # by offset
        self._versions: dict[File, tuple[int, int] | None] = {}
        self._unlinked: list[Record] = []  # these may link to more once there are more keys
        self._thinning = Thinning[tuple[File, int]]() if self._is_thinned else None

    def load(self, added: Iterable[Extent] | None = None) -> RecordSet:
        """`added` is what was appended to the `events` files since the last call."""
        new = None if added is None else self._continuation(set(added))
        if new is None:
            self._forget()
            new = self._extents("events", self.keys)
        keys = self._search(new, self.keys, Keys())
        while keys:
            searched, self.keys = self.keys, self.keys.including(keys.exact)
            keys = self._search(self._extents("events", keys, self._folders), keys, searched)
        roots = self._archives.roots
        by_file = {
            # `owner_links` changes the records about owners.
            file: [r if r.pod else copy(r) for _, r in sorted(self._found[file].items())]
            for file in sorted(self._found, key=lambda file: (roots.index(file.root), file))
        }
        self.owners = _missing_owners(chain(*by_file.values()))
        of_owners = self._archives.search(
            self.owners, self._folders, wanted_line=lambda line: not _IS_OF_POD(line)
        )
        record_set = RecordSet(by_file, [record for record in of_owners if not record.pod])
        _add_context(self._archives, record_set)
        connect_logs(self._archives, record_set)
        self._add_pods_with_only_lines(record_set)
        return record_set

    def _extents(self, family: Family, keys: Keys, folders: set[str] | None = None) -> list[Extent]:
        archives = self._archives
        if folders is None:
            folders = {folder for root in archives.roots for folder in archives.folders(root)}
        return [
            extent
            for folder in sorted(folders)
            for extent in archives.extents(family, [folder], keys, self._period_of(folder))
        ]

    def _period_of(self, folder: str) -> TimeRange:
        return self._periods.get(folder, ALWAYS)

    @property
    def _folders(self) -> set[str]:
        return {file.folder for file in self._found}

    @property
    def may_lack_some(self) -> bool:
        """Whether a file in the target's namespaces could not be read, if only once."""
        return not self._folders.isdisjoint(path.parent.name for path in self._archives.unreadable)

    def _continuation(self, added: set[Extent]) -> list[Extent] | None:
        """What is left to read. None after a purge, expiry or error, or a match elsewhere."""
        is_replaced = any(not was or was != _version(f) for f, was in self._versions.items())
        if not self._found or is_replaced or self.may_lack_some:
            return None
        folders, asked = self._folders, self._archives.scope.namespace
        here = [extent for extent in added if extent.file.folder in folders]
        elsewhere = (e for e in added.difference(here) if not asked or e.file.folder in asked)
        return None if any(self._archives.records(elsewhere, self._first_keys)) else here

    def _search(self, extents: list[Extent], keys: Keys, searched: Keys) -> Keys:
        """Add the records that have these keys, and return the new keys that they link to."""
        linked: set[str | None] = set()
        unlinked, self._unlinked = self._unlinked, []
        for record in unlinked:
            linked.update(self._links(record))
        for extent in extents:
            file, thinning = extent.file, self._thinning
            found = self._found.setdefault(file, {})
            for at, record in self._archives.read(
                extent, keys, self._period_of(file.folder), found
            ):
                if thinning and searched.match(record):
                    continue
                if not found:
                    self._versions[file] = _version(file)
                found[at] = record
                # Of a pod that is linked already, only the first record can name more.
                if record.pod not in linked or not record.pod or getattr(record, "created", None):
                    linked.update(self._links(record))
                for source, dropped in thinning.add((file, at), record) if thinning else ():
                    del self._found[source][dropped]
            if not found:
                del self._found[file]
        return Keys(linked - self.keys.exact)

    def _links(self, record: Record) -> list[str | None]:
        if self._target is None:
            return _links_in_run(record)
        links = _links_to_target(record, self._target, self.keys)
        if not links and isinstance(record, Pod):
            self._unlinked.append(record)
        return links

    def _add_pods_with_only_lines(self, record_set: RecordSet) -> None:
        watched = defaultdict(list)
        for pod in record_set.pods:
            if pod.is_watched:
                watched[pod.namespace, pod.name].append(pod)
        keys = self._first_keys
        if self._target is None:  # a workload's lines do not say which run they are of
            keys = Keys(key for key in keys.exact if "/" not in key)
        elif watched and not any(name == self._target.name for _, name in watched):
            keys = Keys()
        if not (keys := keys.including(p.name for p in record_set.pods if not p.is_watched)):
            return
        archives = self._archives
        with Spans(archives, self._extents("logs", keys), keys) as spans:
            found = [
                span
                for span in spans.found
                if self._period_of(span.extent.file.folder).overlaps(
                    span.block.first, span.block.last
                )
            ]
            for span in _of_unknown_pods(found, keys, watched, bool(archives.visibility)):
                by_run = defaultdict(list)
                for line in spans.read(span):
                    by_run[_run_of(line)].append(line)
                for own in by_run.values():
                    is_in_scope = archives.scope.cluster in (None, own[0].cluster)
                    if own[0].pod and is_in_scope and keys.match(own[0]):
                        record_set.learn_from_line(max(own, key=_time))
                        record_set.learn_from_line(min(own, key=_time))


def _is_of(tally: Tally, pod: ArchivedPod) -> bool:
    if tally.uid:
        return tally.uid in pod.uids
    return pod.existed_at(tally.first) and not had_ended(pod, tally.last)


def _of_unknown_pods(
    spans: list[Span],
    keys: Keys,
    watched: Mapping[tuple[str, str], list[ArchivedPod]],
    needs_all: bool,
) -> list[Span]:
    """Choose the spans with the first and the last lines of the pods that have no status."""
    kept: set[int] = set()
    by_run: dict[Hashable, list[tuple[str, str, int]]] = defaultdict(list)
    for number, span in enumerate(spans):
        if (tallies := span.block.tallies()) is None:
            kept.add(number)
            continue
        # A tally has no workload, so where one is asked for, any of them can be its lines.
        matching = keys.exact.intersection(span.block.each_key("workload"))
        folder = span.extent.file.folder
        for tally in tallies:
            is_wanted = matching or keys.part or not keys.exact.isdisjoint(tally.run[:2])
            namesakes = watched.get((folder, tally.pod or ""), ())
            if is_wanted and not any(_is_of(tally, pod) for pod in namesakes):
                after = bisect.bisect(sorted(pod.created for pod in namesakes), tally.first)
                run = folder, span.source, tally.run, matching, after, needs_all and number
                by_run[run].append((tally.first, tally.last, number))
    for each in by_run.values():
        kept.update((each[0][2], min(each)[2], max(each, key=lambda one: one[1])[2]))
    return [spans[number] for number in sorted(kept)]


def _missing_owners(records: Iterable[Record]) -> Keys:
    """List the owners that are not loaded yet. Only its owner says why it deleted a pod."""
    named: set[str | None] = set()
    loaded: set[str | None] = set()
    for record in records:
        if isinstance(record, Job):
            loaded.add(record.object.uid)
        elif isinstance(record, Pod) and record.owners:
            for owner in record.owners:
                if owner.kind == "Job" or "." in (owner.api_version or ""):  # a custom resource
                    named.update((owner.uid, record.workload_uid))
    return Keys(named - loaded)


def events_of_nodes(archives: Archives, pods: list[ArchivedPod]) -> list[Event]:
    """The Events about the pods' nodes, from shortly before the first pod on."""
    if not (nodes := Keys(f"node/{pod.node}" for pod in pods if pod.node)):
        return []
    period = TimeRange(min(pod.created for pod in pods)).widened(DRAIN_SECONDS)
    events = (each for each in archives.search(nodes, [CLUSTER], period) if isinstance(each, Event))
    return list({(event.event_uid, event.count): event for event in events}.values())


def _add_context(archives: Archives, record_set: RecordSet) -> None:
    """Give each pod the records of its node and its owners, before any pod is judged."""
    # Nothing that happens to its node changes a success, and most pods succeed.
    pods = [pod for pod in record_set.pods if not pod.has_succeeded]
    about: dict[tuple[str | None, str | None], list[Event | Job]] = defaultdict(list)
    for event in filter(is_node_evidence, events_of_nodes(archives, pods)):
        about[event.cluster, event.object.name].append(event)
    for record in record_set.unassigned:
        if isinstance(record, Event) and record.object.uid and record.object.kind != "Node":
            about[record.cluster, record.object.uid].append(record)
            if system_of(record.workload).has_groups:  # its pods do not know its uid
                about[record.cluster, f"{record.namespace}/{record.workload}"].append(record)
        elif isinstance(record, Job) and record.state:
            about[record.cluster, record.object.uid].append(record)
    for pod in pods:
        workload = pod.workload_uid or f"{pod.namespace}/{pod.workload}"
        subjects = dict.fromkeys([pod.node, workload, *(o.uid for o in pod.owners)])
        pod.context = [event for each in subjects for event in about.get((pod.cluster, each), ())]
