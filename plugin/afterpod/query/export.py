"""Extracts the records that a query needs, so that it can run on a copy on another machine."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from operator import attrgetter

import msgspec

from afterpod.archive.read.file_reader import FileReader
from afterpod.query import listing
from afterpod.query.archives import Archives
from afterpod.query.growth import GrowthTracker, polls
from afterpod.query.log_evidence import is_judged_by_log
from afterpod.query.logs.follower import LogFollower
from afterpod.query.logs.selection import Selection
from afterpod.query.logs.tails import last_lines
from afterpod.query.lookup import find
from afterpod.query.model import Chunk, ListOptions, PodRef, Scope, Target
from afterpod.query.why.changes import earlier_job
from afterpod.query.why.culprits import has_failed
from afterpod.query.why.diagnoses import MAX_CHARACTERS
from afterpod.records import CLUSTER, Diagnosis, Log, Record, encode_lines, folder_of
from afterpod.runs.keys import Keys
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import still_active

# Keeps a chunk small however many records a target has.
RECORDS_PER_CHUNK = 1000


def history(
    archives: Archives, target: Target | None, follow: bool, only_failed: bool = False
) -> Iterator[Chunk | list[PodRef] | None]:
    """`only_failed` is for a listing: it covers every run, and needs no healthy pod's log."""
    growth = GrowthTracker(archives, "events")
    sent: Counter[bytes] = Counter()
    keys = None
    for _ in polls():
        new_records = archives.records(growth.advance(), keys if target else None)
        if keys is not None and not any(new_records):
            continue
        found, keys = (_listed_pods if only_failed else _relevant_pods)(archives, target)
        # These go first, so that no pod is judged before its node's records have been copied.
        yield [PodRef(p.node, p.namespace, p.name, uid) for p in found if p.node for uid in p.uids]
        nodes = Keys(f"node/{pod.node}" for pod in found if pod.node)
        folders = {folder for root in archives.roots for folder in archives.folders(root)}
        records = chain(
            archives.search(keys, folders - {CLUSTER}),
            archives.search(nodes.including(keys.exact), [CLUSTER]),
        )
        yield from _chunks(_not_yet_sent(records, sent))
        yield None
        if not follow:
            return


def pods(
    archives: Archives, wanted: list[PodRef], follow: bool, resume: str | None
) -> Iterator[Chunk | None]:
    uids = frozenset(pod.uid for pod in wanted)
    names = Keys([*uids, *(pod.name for pod in wanted)])
    events, follower = (
        GrowthTracker(archives, "events"),
        LogFollower(Selection(archives, uids=uids)),
    )
    for turn, _ in enumerate(polls()):
        # Measured before the lines and sent after them, so that no seal arrives before its lines.
        added = events.advance()
        for lines, cursor in follower.poll() if turn else follower.start(cursor=resume):
            yield from _log_chunks(filter(None, lines), cursor)
        yield from _chunks(archives.records([e for e in added if e.file.folder == CLUSTER]))
        yield from _chunks(archives.records([e for e in added if e.file.folder != CLUSTER], names))
        if not turn:
            yield None
        if not follow:
            return


def ends_of_pods(archives: Archives, wanted: list[PodRef]) -> Iterator[Chunk | None]:
    """Yield as much of each container run's log as a diagnosis reads, and any stored diagnosis."""
    from afterpod.diagnosis.sampling import WINDOW_LINES

    uids = Keys(pod.uid for pod in wanted)
    selection, run = Selection(archives, uids=uids.exact), attrgetter("uid", "container", "restart")
    yield from _log_chunks(last_lines(selection, WINDOW_LINES, None, MAX_CHARACTERS, run), "")
    yield from _chunks(each for each in archives.search(uids) if isinstance(each, Diagnosis))
    yield None


def events(archives: Archives, since: str) -> Iterator[Chunk | None]:
    for file, _, _ in archives.extents_since("events", since):
        with archives.skipping_errors(file.path), FileReader(file) as reader:
            for _, data in reader.read():
                yield Chunk(file.folder, "events", data.decode(errors="replace"))
    yield None


def _relevant_pods(archives: Archives, target: Target | None) -> tuple[list[ArchivedPod], Keys]:
    """Find the pods whose logs can be in the answer, and the keys of all records that can."""
    if target is None:
        _, selected = listing.pods_in_scope(archives)
        return selected, Keys(key for pod in selected for key in (pod.name, pod.workload))
    found = find(archives, target)
    newest = [*found.runs[-1:], *still_active(found.runs, archives.scope.since)[-1:]]
    runs = [run for run in found.runs if run.is_pod or run in newest]
    selected, keys = [pod for run in runs for pod in run.pods], found.keys
    for pod in selected[:1]:  # `why` compares it with its CronJob's last success
        unfiltered = archives.with_scope(Scope(namespace=(pod.namespace,), cluster=pod.cluster))
        if uid := earlier_job(unfiltered, pod):
            keys = keys.including(find(unfiltered, Target(uid)).keys.exact)
    return selected, keys


def _may_have_failed(pod: ArchivedPod) -> bool:
    return has_failed(pod) or is_judged_by_log(pod)


def _listed_pods(archives: Archives, target: Target | None) -> tuple[list[ArchivedPod], Keys]:
    """Find the failed pods of a listing, and the keys of all that it lists."""
    if target and target.kind != "node":
        found = find(archives, target)
        return [pod for run in found.runs for pod in run.pods if _may_have_failed(pod)], found.keys
    node = target.name if target else archives.scope.node
    archives.scope = replace(archives.scope, node=node)
    rows = list(listing.rows(archives, None, ListOptions(diagnose=False)))
    keys = [key for row in rows for key in (row.pod, row.workload)]
    _, selected = listing.load_pods(archives, [row for row in rows if row.pod])
    return list(filter(_may_have_failed, selected)), Keys([*keys, node and f"node/{node}"])


def _not_yet_sent(records: Iterable[Record], sent: Counter[bytes]) -> Iterator[Record]:
    counts: Counter[bytes] = Counter()
    for record in records:
        counts[line := msgspec.json.encode(record)] += 1
        if counts[line] > sent[line]:
            sent[line] += 1
            yield record


def _chunks(found: Iterable[Record]) -> Iterator[Chunk]:
    by_folder: dict[str, list[Record]] = defaultdict(list)
    for record in found:
        by_folder[folder_of(record.namespace)].append(record)
    for folder, records in by_folder.items():
        for at in range(0, len(records), RECORDS_PER_CHUNK):
            yield Chunk(
                folder, "events", encode_lines(records[at : at + RECORDS_PER_CHUNK]).decode()
            )


def _log_chunks(lines: Iterable[Log], cursor: str | None) -> Iterator[Chunk]:
    """The cursor comes in an empty chunk, which also lets the client use those before it."""
    namespace = attrgetter("namespace")
    for name, own in groupby(sorted(lines, key=namespace), namespace):
        yield Chunk(folder_of(name), "logs", encode_lines(own).decode(), cursor=None)
    if cursor is not None:
        yield Chunk(CLUSTER, "logs", "", cursor)
