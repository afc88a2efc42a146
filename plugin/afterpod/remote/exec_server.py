"""The plugin's other end, which `kubectl exec` runs in a pod with one request as its argument."""

import dataclasses
import os
import re
import sys
import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from afterpod.archive.layout import Family
from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.read.index import Block
from afterpod.cli import main as afterpod
from afterpod.query import listing
from afterpod.query.archives import Archives, Extent, Growth, Seen
from afterpod.query.keys import Keys
from afterpod.query.logs.request import polls
from afterpod.query.lookup import find
from afterpod.query.pods import ArchivedPod
from afterpod.query.scope import Scope
from afterpod.query.targets import Target
from afterpod.query.workload_runs import still_active
from afterpod.records import CLUSTER, Record, encode_lines
from afterpod.remote import arguments, protocol
from afterpod.remote.protocol import CaughtUp, Fetch, Lines, Message, Wanted
from afterpod.runtime.errors import AfterpodError

# A message stays small however many records a target has.
RECORDS_PER_MESSAGE = 1000


def _lines(folder: str, family: Family, data: bytes) -> Lines:
    return Lines(folder, family, zlib.compress(data, level=1))


def _records(seen: Iterable[Seen]) -> Iterator[Lines]:
    by_folder: dict[str, list[Record]] = defaultdict(list)
    for each in seen:
        by_folder[each.file.folder].append(each.record)
    for folder, records in by_folder.items():
        for at in range(0, len(records), RECORDS_PER_MESSAGE):
            yield _lines(folder, "events", encode_lines(records[at : at + RECORDS_PER_MESSAGE]))


def _concerned(archives: Archives, target: Target | None) -> tuple[list[ArchivedPod], Keys]:
    """The pods whose logs can be in the answer, and the keys of all records that can."""
    if target is None:
        pods = listing.picked_pods(archives, listing.catalog_of_period(archives))
        return pods, Keys(key for pod in pods for key in (pod.name, pod.workload))
    found = find(archives, target)
    newest = [*found.runs[-1:], *still_active(found.runs, archives.scope.since)[-1:]]
    runs = [run for run in found.runs if run.is_pod or run in newest]
    return [pod for run in runs for pod in run.pods], found.keys


def _history(request: protocol.SendHistory) -> Iterator[Message]:
    values = arguments.parse(request.words).values
    given = {field.name: values[field.name] for field in dataclasses.fields(Scope)}
    archives = Archives(Scope(**{name: v for name, v in given.items() if v is not None}))
    growth = Growth(archives, "events")
    sent: Counter[bytes] = Counter()
    keys = None
    for _ in polls():
        added = growth.advance()
        news = archives.records(added, keys if values["target"] else None)
        if keys is not None and not any(news):
            continue
        pods, keys = _concerned(archives, values["target"])
        # First, so that no pod is judged before what its node knows is at hand.
        yield Fetch(
            [Wanted(p.node, p.namespace, p.name, uid) for p in pods if p.node for uid in p.uids]
        )
        nodes = Keys(f"node/{pod.node}" for pod in pods if pod.node)
        folders = {folder for root in archives.roots for folder in archives.folders(root)}
        seen = [
            *archives.records(archives.extents("events", folders - {CLUSTER}), keys),
            *archives.records(archives.extents("events", [CLUSTER]), nodes.including(keys.exact)),
        ]
        yield from _records(_not_yet_sent(seen, sent))
        yield CaughtUp()
        if not request.follow:
            return


def _not_yet_sent(seen: list[Seen], sent: Counter[bytes]) -> Iterator[Seen]:
    counts: Counter[bytes] = Counter()
    for each in seen:
        counts[line := msgspec.json.encode(each.record)] += 1
        if counts[line] > sent[line]:
            sent[line] += 1
            yield each


def _pieces(
    archives: Archives, extents: list[Extent], wanted: Callable[[Block], bool]
) -> Iterator[tuple[str, bytes]]:
    for file, start, end in extents:
        with archives.tolerating(file.path), FileReader(file) as reader:
            for offset, data in reader.read(wanted, start):
                if offset >= end:
                    break
                yield file.folder, data[: end - offset]


def _pods(request: protocol.SendPods) -> Iterator[Message]:
    folders = (CLUSTER, *(pod.namespace for pod in request.pods))
    archives = Archives(Scope(archive=(Path(request.archive),), namespace=folders))
    uids = Keys(pod.uid for pod in request.pods)
    names = uids.including(pod.name for pod in request.pods)
    # Exactly their lines, or two requests to one node could bring a line twice. Within a
    # message the quotes would be escaped.
    any_uid = "|".join(map(re.escape, uids.exact))
    is_theirs = re.compile(f'"uid":"(?:{any_uid})"'.encode()).search
    events, logs = Growth(archives, "events"), Growth(archives, "logs")
    for turn, _ in enumerate(polls()):
        # Looked at before the lines and sent after them, so that no seal outruns its lines.
        added = events.advance()
        for folder, data in _pieces(archives, logs.advance(), uids.in_block):
            if lines := b"".join(line + b"\n" for line in data.split(b"\n") if is_theirs(line)):
                yield _lines(folder, "logs", lines)
        yield from _records(archives.records([e for e in added if e.file.folder == CLUSTER]))
        yield from _records(archives.records([e for e in added if e.file.folder != CLUSTER], names))
        if not turn:
            yield CaughtUp()
        if not request.follow:
            return


def _events(request: protocol.SendEvents) -> Iterator[Message]:
    archives = Archives(Scope(archive=(Path(request.archive),)))
    extents = [e for e in archives.extents("events") if e.file.day >= request.since[:10]]
    for folder, data in _pieces(archives, extents, lambda _: True):
        yield _lines(folder, "events", data)
    yield CaughtUp()


def _exit_when_the_user_has_gone() -> None:
    """Kubernetes leaves a command running when its connection ends, and only closes its stdin."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(1)


def main() -> None:
    request = msgspec.json.decode(sys.argv[1], type=protocol.Request)
    if not sys.stdin.isatty():
        threading.Thread(target=_exit_when_the_user_has_gone, daemon=True).start()
    match request:
        case protocol.RunVerb():
            afterpod.afterpod(request.words, prog_name="kubectl afterpod")
        case protocol.SendHistory():
            answer = _history(request)
        case protocol.SendPods():
            answer = _pods(request)
        case protocol.SendEvents():
            answer = _events(request)
    try:
        for message in answer:
            protocol.write(sys.stdout.buffer, message)
    except (AfterpodError, OSError) as error:
        sys.exit(str(error))
