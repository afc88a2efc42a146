"""Archives the records that other afterpods send, dropping duplicates and our own."""

import asyncio
from collections import deque
from collections.abc import Iterable
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

import msgspec
from prometheus_client import Counter

from afterpod.archive.layout import Stream
from afterpod.archive.write.batch import Batch
from afterpod.forward import relay_decoder
from afterpod.forward.blocks import PlainLines, RelayedBlock, is_trickle
from afterpod.forward.ranges import MAX_FILES, POSITIONS, ReceivedRanges
from afterpod.forward.record_encoder import equal_slices
from afterpod.loglines import Origin, encode_columns, with_summary
from afterpod.records import KINDS
from afterpod.sources.forward.own_files import OwnFiles
from afterpod.sources.ledger import Intake

RECEIVED = Counter("afterpod_received_records", "Records from an afterpod", ["outcome"])
_NEW, _OWN, _REPEATED = map(RECEIVED.labels, ("new", "own", "repeat"))
# A file's ranges take as much space as several chunk ids, which matters under a small --max-size.
CHUNKS_PER_FILE = 10
# A trickle waits this long for those of other nodes, so that they share a commit.
SHARING_SECONDS = 0.05

_RUN_FIELDS = ("pod", "uid", "node", "workload", "cluster", "container", "restart", "container_id")
_run_of = attrgetter(*_RUN_FIELDS)


def _set_on_all(records: list[Any], name: str, value: object) -> None:
    deque(map(setattr, records, repeat(name), repeat(value)), maxlen=0)


def _places_of(records: list[Any]) -> tuple[list[str], list[int], list[int]]:
    """Split the records' origins into their sources, starts and ends."""
    parts = ":".join(map(attrgetter("origin"), records)).split(":") if records else []
    sources = list(map(":".join, zip(parts[0::4], parts[1::4], strict=True)))
    return sources, list(map(int, parts[2::4])), list(map(int, parts[3::4]))


def _as_archived(records: list[Any], source: str) -> list[Any]:
    """Replace the `origin` of one file's records with its writer, at the end of `via`."""
    writer = source.partition(":")[0]
    if any(map(attrgetter("via"), records)):
        for record in records:
            record.via += (writer,)
    else:
        _set_on_all(records, "via", (writer,))
    _set_on_all(records, "origin", "")
    return records


class RelayedRecords:
    def __init__(self, intake: Intake) -> None:
        self._committer, self._tracker = intake.committer, intake.tracker
        self._redact = intake.redact
        writer = intake.committer.writer
        self._own_files = OwnFiles(writer)
        max_files = min(writer.retention.remembered_chunks // CHUNKS_PER_FILE, MAX_FILES)
        self._received = ReceivedRanges(writer.positions(POSITIONS), max_files)

    async def submit(self, kind: str, folder: str, entries: memoryview, count: int) -> bytes:
        """Queue the new records for the next commit, and return the entries that are invalid."""
        is_essential = KINDS[kind].family != "logs"
        await self._committer.room(is_essential)
        records, invalid = relay_decoder.decode(kind, folder, entries, count)
        if is_accepted := KINDS[kind].is_accepted:
            records = list(filter(is_accepted, records))
        if records and kind == "log":
            await self._complete_lines(folder, records)
        sources, starts, ends = _places_of(records)
        stream = Stream(folder, KINDS[kind].family)
        own = await self._own_files.own_among(stream, records, sources, starts)
        # No await from here on: what is marked as received must be in the committer's queue.
        new: list[Any] = []
        for source, part in equal_slices(sources):
            are_new = self._received.take(source, starts[part], ends[part])
            new += _as_archived(list(compress(records[part], are_new)), source)
        new = [record for record in new if id(record) not in own] if own else new
        _NEW.inc(len(new))
        _OWN.inc(len(own))
        _REPEATED.inc(len(records) - len(new) - len(own))
        if new:
            self._redact_records(kind, new)
            batch = Batch(positions=self._received.take_changes(), folder=folder)
            if kind == "log":
                batch.add_log_records(folder, new)
            else:
                batch.add_records(map(self._completed, new))
            self._committer.submit(batch, is_essential)
        return invalid

    async def submit_plain(
        self, part: RelayedBlock, plain: PlainLines
    ) -> asyncio.Future[None] | None:
        """Queue a part of a block and return its commit. Queue nothing, unless all of it is new."""
        folder, source, offset, data = part
        await self._committer.room()
        await self._wait_for_pods(plain.origins)
        is_own = offset < await self._own_files.length_of(Stream(folder, "logs"), source)
        # No await from here on, as in `submit`.
        if is_own or not self._received.take_if_new(source, offset, offset + len(data)):
            return None
        batch = Batch(positions=self._received.take_changes(), folder=folder)
        ending = b',"via":["%b"]}\n' % source.partition(":")[0].encode()
        is_redacted = bool(self._redact)
        for origin, run in zip(plain.origins, plain.runs, strict=True):
            known = self._identify(origin)
            if known == origin and not is_redacted:
                lines = ending.join([*plain.lines[run], b""])
                encoded = with_summary(known, lines, plain.times[run])
            else:
                encoded = encode_columns(known, plain.columns(origin, run), self._redact)
                encoded.data = encoded.data.replace(b"}\n", ending)
            batch.add_lines(encoded)
        _NEW.inc(len(plain.lines))
        return self._committer.submit(batch, delay=SHARING_SECONDS if is_trickle(data) else 0)

    async def _complete_lines(self, folder: str, lines: list[Any]) -> None:
        """Fill in the lines' pod identity, since the sender's watch may be absent or behind."""
        runs = list(map(_run_of, lines))
        origins = {
            run: Origin(folder, **dict(zip(_RUN_FIELDS, run, strict=True))) for run in set(runs)
        }
        await self._wait_for_pods(origins.values())
        identified = {
            run: known for run in origins if (known := _run_of(self._identify(origins[run]))) != run
        }
        for line, run in zip(lines, runs, strict=True) if identified else ():
            if run in identified:
                for name, value in zip(_RUN_FIELDS, identified[run], strict=True):
                    setattr(line, name, value)

    async def _wait_for_pods(self, origins: Iterable[Origin]) -> None:
        here = self._tracker.history.policy.cluster
        unknown = {o for o in origins if not o.workload and o.cluster in (None, here)}
        if awaited := list(filter(self._tracker.is_worth_waiting_for, unknown)):
            # Concurrently, so that many unknown pods cost one wait.
            await asyncio.gather(*map(self._tracker.wait_for_pod, awaited))

    def _identify(self, origin: Origin) -> Origin:
        """Add what our watch knows, and keep what the sender knew."""
        has_cluster = origin.cluster or not self._tracker.history.policy.cluster
        if (
            origin.workload
            and origin.uid
            and origin.node
            and has_cluster
            and not origin.container_id
        ):
            return origin  # the sender's own watch has identified it
        known = self._tracker.identify(origin)
        return msgspec.structs.replace(
            known,
            workload=origin.workload or known.workload,
            cluster=origin.cluster or known.cluster,
        )

    def _completed(self, record: Any) -> Any:
        origin = Origin(
            record.namespace, record.pod, record.uid, record.node, record.workload, record.cluster
        )
        known = self._identify(origin)
        record.uid, record.node = known.uid, known.node
        record.workload, record.cluster = known.workload, known.cluster
        if pod := self._tracker.history.identities.by_uid.get(record.uid):
            record.workload_uid = record.workload_uid or pod.workload_uid
        return record

    def _redact_records(self, kind: str, records: list[Any]) -> None:
        """Redact every `message`, since an Event or an ending can quote a container or a probe."""
        for name in ("message", *KINDS[kind].quoting_fields) if self._redact else ():
            for record in records:
                setattr(record, name, self._redact.value(getattr(record, name)))
