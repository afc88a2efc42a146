"""Extracts the records that a query needs, so that it can run on a copy on another machine."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

import msgspec

from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.read.index import Block
from afterpod.query import listing
from afterpod.query.archives import Archives, Extent, StoredRecord
from afterpod.query.growth import GrowthTracker, polls
from afterpod.query.log_evidence import is_judged_by_log
from afterpod.query.logs.spans import Spans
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
        stored = [
            *archives.records(archives.having(keys).extents("events", folders - {CLUSTER}), keys),
            *archives.records(archives.extents("events", [CLUSTER]), nodes.including(keys.exact)),
        ]
        yield from _chunks(_not_yet_sent(stored, sent))
        yield None
        if not follow:
            return


def pods(archives: Archives, wanted: list[PodRef], follow: bool) -> Iterator[Chunk | None]:
    uids = Keys(pod.uid for pod in wanted)
    names = uids.including(pod.name for pod in wanted)
    # Match the uid field exactly, or two requests to one node could copy a line twice. Inside a
    # message the quotes would be escaped.
    any_uid = "|".join(map(re.escape, uids.exact))
    has_uid = re.compile(f'"uid":"(?:{any_uid})"'.encode()).search
    event_growth, log_growth = GrowthTracker(archives, "events"), GrowthTracker(archives, "logs")
    for turn, _ in enumerate(polls()):
        # Measured before the lines and sent after them, so that no seal arrives before its lines.
        added = event_growth.advance()
        for folder, data in _raw_blocks(archives, log_growth.advance(), uids.in_block):
            if lines := b"".join(line + b"\n" for line in data.split(b"\n") if has_uid(line)):
                yield Chunk(folder, "logs", lines.decode(errors="replace"))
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
    ends: dict[Hashable, deque[Log]] = defaultdict(deque)
    sizes: Counter[Hashable] = Counter()
    with Spans(archives, archives.having(uids).extents("logs"), uids) as spans:
        for line in (x for span in spans.found for x in spans.read(span) if x.uid in uids.exact):
            kept = ends[run := (line.uid, line.container, line.restart)]
            kept.append(line)
            sizes[run] += len(line.message)
            while len(kept) > WINDOW_LINES or sizes[run] - len(kept[0].message) > MAX_CHARACTERS:
                sizes[run] -= len(kept.popleft().message)
    for kept in ends.values():
        yield Chunk(folder_of(kept[0].namespace), "logs", encode_lines(kept).decode())
    stored = archives.records(archives.having(uids).extents("events"), uids)
    yield from _chunks(each for each in stored if isinstance(each.record, Diagnosis))
    yield None


def events(archives: Archives, since: str) -> Iterator[Chunk | None]:
    for folder, data in _raw_blocks(archives, archives.extents_since("events", since)):
        yield Chunk(folder, "events", data.decode(errors="replace"))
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


def _not_yet_sent(stored: list[StoredRecord], sent: Counter[bytes]) -> Iterator[StoredRecord]:
    counts: Counter[bytes] = Counter()
    for each in stored:
        counts[line := msgspec.json.encode(each.record)] += 1
        if counts[line] > sent[line]:
            sent[line] += 1
            yield each


def _chunks(stored: Iterable[StoredRecord]) -> Iterator[Chunk]:
    by_folder: dict[str, list[Record]] = defaultdict(list)
    for each in stored:
        by_folder[each.file.folder].append(each.record)
    for folder, records in by_folder.items():
        for at in range(0, len(records), RECORDS_PER_CHUNK):
            yield Chunk(
                folder, "events", encode_lines(records[at : at + RECORDS_PER_CHUNK]).decode()
            )


def _raw_blocks(
    archives: Archives, extents: list[Extent], wanted: Callable[[Block], bool] = lambda _: True
) -> Iterator[tuple[str, bytes]]:
    for file, start, end in extents:
        with archives.skipping_errors(file.path), FileReader(file) as reader:
            for offset, data in reader.read(wanted, start):
                if offset >= end:
                    break
                yield file.folder, data[: end - offset]
