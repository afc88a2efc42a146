"""Extracts the records that a query needs, so that it can run on a copy on another machine."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import msgspec

from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.read.index import Block
from afterpod.query import listing
from afterpod.query.archives import Archives, Extent, GrowthTracker, StoredRecord, polls
from afterpod.query.keys import Keys
from afterpod.query.lookup import find
from afterpod.query.model import Chunk, PodRef, Target
from afterpod.query.periods import Period
from afterpod.query.pods import ArchivedPod
from afterpod.query.workload_runs import still_active
from afterpod.records import CLUSTER, Record, encode_lines

# Keeps a chunk small however many records a target has.
RECORDS_PER_CHUNK = 1000


def history(
    archives: Archives, target: Target | None, follow: bool
) -> Iterator[Chunk | list[PodRef] | None]:
    growth = GrowthTracker(archives, "events")
    sent: Counter[bytes] = Counter()
    keys = None
    for _ in polls():
        new_records = archives.records(growth.advance(), keys if target else None)
        if keys is not None and not any(new_records):
            continue
        found, keys = _relevant_pods(archives, target)
        # These go first, so that no pod is judged before its node's records have been copied.
        yield [PodRef(p.node, p.namespace, p.name, uid) for p in found if p.node for uid in p.uids]
        nodes = Keys(f"node/{pod.node}" for pod in found if pod.node)
        folders = {folder for root in archives.roots for folder in archives.folders(root)}
        stored = [
            *archives.records(archives.extents("events", folders - {CLUSTER}), keys),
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
                yield Chunk(folder, "logs", lines)
        yield from _chunks(archives.records([e for e in added if e.file.folder == CLUSTER]))
        yield from _chunks(archives.records([e for e in added if e.file.folder != CLUSTER], names))
        if not turn:
            yield None
        if not follow:
            return


def events(archives: Archives, since: str) -> Iterator[Chunk | None]:
    for folder, data in _raw_blocks(archives, archives.extents_since("events", since)):
        yield Chunk(folder, "events", data)
    yield None


def _relevant_pods(archives: Archives, target: Target | None) -> tuple[list[ArchivedPod], Keys]:
    """Find the pods whose logs can be in the answer, and the keys of all records that can."""
    if target is None:
        selected = listing.selected_pods(archives, Period(archives).record_set())
        return selected, Keys(key for pod in selected for key in (pod.name, pod.workload))
    found = find(archives, target)
    newest = [*found.runs[-1:], *still_active(found.runs, archives.scope.since)[-1:]]
    runs = [run for run in found.runs if run.is_pod or run in newest]
    return [pod for run in runs for pod in run.pods], found.keys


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
            yield Chunk(folder, "events", encode_lines(records[at : at + RECORDS_PER_CHUNK]))


def _raw_blocks(
    archives: Archives, extents: list[Extent], wanted: Callable[[Block], bool] = lambda _: True
) -> Iterator[tuple[str, bytes]]:
    for file, start, end in extents:
        with archives.skipping_errors(file.path), FileReader(file) as reader:
            for offset, data in reader.read(wanted, start):
                if offset >= end:
                    break
                yield file.folder, data[: end - offset]
