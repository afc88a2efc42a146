"""Brings a run table up to date: it judges again the runs that the files' changes can affect.

Readers and writers use the same code, and with no stored table every file counts as new.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from afterpod.archive import layout
from afterpod.archive.layout import FAMILIES, File, Stream
from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.read.index import Block
from afterpod.history.node_events import DRAIN_SECONDS, is_node_evidence
from afterpod.history.owner_reports import created_pod_of
from afterpod.query.archives import Access, Archives, Extent
from afterpod.query.loader import Loader
from afterpod.query.summaries import UnitRuns, bears_on_a_row, units_of
from afterpod.query.why.culprits import has_failed
from afterpod.query.why.diagnoses import diagnose_pods, needs_log
from afterpod.records import CLUSTER, Event, Record
from afterpod.runs.file_states import FileState, ending_of
from afterpod.runs.keys import Keys
from afterpod.runs.pods import CLOCK_SLACK_SECONDS, TRAILING_SECONDS
from afterpod.runs.rows import OPEN
from afterpod.runs.scope import Scope, TimeRange
from afterpod.runs.table import DAMAGE, RunTable, hash_of, is_damage, listed, remove_table
from afterpod.runs.workload_runs import has_replicas

T = TypeVar("T")

# A pod's records take about 30 kB once they are decoded and judged.
CHANGES_AT_ONCE = 600


@dataclass
class _Work:
    """Units to judge again, and what finds their records and tells their successors."""

    period: TimeRange
    units: set[int] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    marks: list[tuple[str, TimeRange]] = field(default_factory=list)  # keys of `members`

    def add(self, other: "_Work") -> None:
        self.period = self.period.including(*other.period)
        self.units |= other.units
        self.keys |= other.keys
        self.marks += other.marks

    def mark(self, name: str, uid: str | None, period: TimeRange) -> None:
        self.period = self.period.including(*period)
        self.keys.add(name.removeprefix("pod/"))
        self.marks.append((uid, TimeRange()) if uid else (name, period))


class _Update:
    """With `is_stored`, it also does the work that a reader puts off or leaves out."""

    def __init__(
        self, archives: Archives, table: RunTable, is_stored: bool = False, reads_logs: bool = False
    ) -> None:
        self._archives, self._table, self._is_stored = archives, table, is_stored
        self._reads_logs = reads_logs or is_stored
        # By the name of a workload or `pod/NAME`, and a uid: when it has new records.
        self._changes: dict[tuple[str, str | None], TimeRange] = {}
        self.has_changed = False

    def run(self) -> None:
        folder = self._table.folder
        events, logs = (self._new_extents(Stream(folder, family)) for family in FAMILIES)
        for record in self._archives.records(events):
            self._notice(record)
        if folder != CLUSTER:
            self._notice_nodes(self._new_extents(Stream(CLUSTER, "events")))
        self._judge_changes()
        for extent in logs:
            self._notice_lines(extent)
        self._judge_changes()
        for family in FAMILIES:
            self._report_damage(Stream(folder, family))
        self._table.is_current = True

    def _report_damage(self, stream: Stream) -> None:
        """The table remembers it, since a list does not read the file again."""
        root, found = self._table.root, {path.name for path in self._archives.damaged}
        for name, state in self._table.stream(stream).unchanged.items():
            if name in found:
                state.is_damaged = True
            elif state.is_damaged:
                path = root / stream.folder / name
                self._archives.warn(f"{path} is damaged; `afterpod verify` says how")

    def _blocks(self, extent: Extent) -> Iterator[Block]:
        with self._archives.skipping_errors(extent.file.path), FileReader(extent.file) as reader:
            yield from (b for b in reader.all_blocks() if b.offset + b.length > extent.start)
            reader.check_length()

    def _new_extents(self, stream: Stream) -> list[Extent]:
        """Move the cursor to the end of the files, and return what it has passed."""
        archives, table = self._archives, self._table
        state, added = table.stream(stream), []
        if self._is_stored:
            state.compare(thoroughly=True)
        try:
            changed = state.changed_files()
        except OSError:  # such as the cluster's folder, for a team
            state.distrust_listing()
            return archives.extents(stream.family, {stream.folder} & {table.folder})  # it warns
        for file in changed:
            with archives.skipping_errors(file.path):
                own = state.grown(file) or FileState(table.new_number())
                added.append(Extent(file, own.read))
                self._read_index(file, own)
                state.unchanged[file.name] = own
            if file.path in archives.unreadable:
                state.distrust_listing()
        numbers = {own.number for own in state.unchanged.values()}
        for gone in (own for own in state.known.values() if own.number not in numbers):
            table.forget_keys(gone)
            self._notice_loss(stream, TimeRange(gone.first, gone.last))
        self.has_changed |= bool(changed) or state.known != state.unchanged or state.is_worth_saving
        state.known = state.unchanged
        for root in archives.roots:
            if root != table.root:
                with archives.skipping_errors(root / stream.folder):
                    added += map(Extent, layout.files_in(root, *stream))
        return added

    def _read_index(self, file: File, state: FileState) -> None:
        status, keys = file.path.stat(), set()
        state.size, state.modified = status.st_size, status.st_mtime_ns
        for block in self._blocks(Extent(file, state.read)):
            keys.update(block.each_key())
            state.read = block.offset + block.length
            state.first, state.last = min(state.first, block.first), max(state.last, block.last)
        state.ending = 0 if file.compressed else ending_of(file, state.read)
        if file.folder == self._table.folder:
            self._table.add_keys(state, keys)

    def _note(self, name: str, uid: str | None, first: str, last: str) -> None:
        known = self._changes.get((name, uid))
        if not (known and known.first <= first and last <= known.last):
            self._changes[name, uid] = (known or TimeRange(first, last)).including(first, last)

    def _notice(self, record: Record) -> None:
        time, workload = record.time, record.workload
        if not bears_on_a_row(record):
            if name := created_pod_of(record):  # a service's owner says why it deleted the pod
                self._note(f"pod/{name}", None, time, time)
            return
        if record.pod:
            self._note(f"pod/{record.pod}", record.uid, time, time)
        if workload and not (record.uid and has_replicas(workload)):
            subject = None if record.pod else getattr(record, "object", None)
            if subject and subject.uid:
                self._note(workload, subject.uid, time, time)
            if record.workload_uid or not (subject and subject.uid):
                self._note(workload, record.workload_uid, time, time)

    def _note_units(self, where: str, **values: str) -> None:
        for name, uid, first, last in self._table.select(
            "units", "name, uid, first, last", where, **values
        ).fetchall():
            self._note(name, uid, first, last)

    def _notice_loss(self, stream: Stream, period: TimeRange) -> None:
        """A file has expired, or was purged, compressed or edited."""
        where = "first <= :last AND last >= :first"
        if stream.family == "logs":
            lacks_status = self._table.select("pods", "unit", "NOT is_watched")
            where += f" AND (reads_logs OR unit IN {listed({unit for (unit,) in lacks_status})})"
        self._note_units(where, **period.widened(DRAIN_SECONDS)._asdict())

    def _notice_nodes(self, extents: list[Extent]) -> None:
        for event in self._archives.records(extents if self._table.is_stored else ()):
            if isinstance(event, Event) and is_node_evidence(event):
                period = TimeRange(event.first_time or event.time, event.time)
                affected = self._table.select(
                    "pods",
                    "unit",
                    "+node = :node AND last >= :first AND +created <= :last "
                    "AND status != 'succeeded'",
                    node=event.object.name,
                    **period.widened(DRAIN_SECONDS)._asdict(),
                )
                self._note_units(f"unit IN {listed({unit for (unit,) in affected})}")

    def _notice_lines(self, extent: Extent) -> None:
        """Ask once for each uid. Without one, each block's lines can be another pod's."""
        moments: dict[tuple[str | None, str | None, int], list[str]] = defaultdict(list)
        for block in self._blocks(extent):
            if (tallies := block.tallies()) is None:
                for name in block.each_key("pod"):
                    self._note(f"pod/{name}", None, block.first, block.last)
            for each in tallies or ():
                key = each.pod, each.uid, 0 if each.uid else block.offset
                moments[key] += each.first, each.last
        for (pod, uid, _), found in moments.items():
            if pod and not self._adds_nothing(pod, uid, lines := TimeRange(min(found), max(found))):
                self._note(f"pod/{pod}", uid, *lines)

    def _adds_nothing(self, name: str, uid: str | None, lines: TimeRange) -> bool:
        """Whether the lines are of a known pod, and at most show that it is still there."""
        table = self._table
        found = table.select(
            "pods",
            "created, unit, uid, last, cluster, is_watched",
            "name = :name AND created <= :soon AND :uid IN (uid, '')",
            "ORDER BY created DESC LIMIT 1",
            name=name,
            uid=uid or "",
            soon=OPEN
            if uid
            else TimeRange(lines.first, lines.first).widened(CLOCK_SLACK_SECONDS).last,
        ).fetchone()
        if found is None:
            return False
        created, unit, own_uid, last, cluster, is_watched = found
        if not is_watched:
            # Lines with no uid can be of a namesake in another cluster.
            if lines.first < created or not (uid or (not own_uid and cluster is None)):
                return False
        elif not uid and lines.last > TimeRange(created, last).widened(TRAILING_SECONDS).last:
            return False
        if unit < table.first_new and any(
            table.select("units", "1", f"unit = {unit} AND reads_logs")
        ):
            return False
        if not is_watched and lines.last > last:
            table.extend(unit, name, own_uid, lines.last)
        return True

    def _units_with(self, keys: Iterable[str]) -> set[int]:
        # As one parameter, so that SQLite need not compile a statement for each pod.
        where, hashes = "key IN (SELECT value FROM json_each(:keys))", [*map(hash_of, keys)]
        return {unit for (unit,) in self._table.select("members", "unit", where, keys=str(hashes))}

    def _units_near(self, name: str, uid: str | None, period: TimeRange) -> set[int]:
        """The units that new records can belong to. Without a uid, the time decides."""
        select = self._table.select
        values = {"key": hash_of(name), **period._asdict()}
        if name.startswith("pod/"):
            units = self._units_with(filter(None, [name, uid]))
            where, rest = "name = :name AND created <= :last", "ORDER BY created DESC LIMIT 2"
            if not uid:
                soon = period.widened(CLOCK_SLACK_SECONDS).last
                units.update(
                    u
                    for u, _ in select(
                        "pods", "unit, created", where, rest, name=name[4:], last=soon
                    )
                )
            return units
        units = self._units_with([uid]) if uid else set()
        for where, rest in (
            ("first < :first", "ORDER BY first DESC LIMIT 1"),
            ("first BETWEEN :first AND :last", ""),
            ("first > :last", "ORDER BY first LIMIT 1"),
        ):
            units.update(
                u
                for u, _ in select(
                    "members", "unit, first", f"key = :key AND {where}", rest, **values
                )
            )
        return units

    def _include(self, work: _Work, units: set[int]) -> None:
        work.units |= units
        where = f"unit IN {listed(units)}"
        for name, uid, *period in self._table.select("units", "name, uid, first, last", where):
            work.mark(name, uid, TimeRange(*period))
        for name, uid in self._table.select("pods", "name, uid", f"{where} AND is_pod"):
            work.keys.add(name)
            work.marks.append((uid or f"pod/{name}", TimeRange()))

    def _work_for(self, name: str, uid: str | None, period: TimeRange) -> _Work | None:
        """None if this update has judged those records already, with others of their run."""
        table, units = self._table, self._units_near(name, uid, period)
        done = {unit for unit in units if unit >= table.first_new}
        if uid and done:
            where = f"unit IN {listed(self._units_with([uid]) & done)}"
            ranges = table.select("units", "first, last", where).fetchall()
            is_covered = any(
                first <= period.first and period.last <= last for first, last in ranges
            )
            if is_covered and not (units := units - done):
                return None
        work = _Work(period)
        work.mark(name, uid, period)
        if units:
            self._include(work, units)
        return work

    def _judge_changes(self) -> None:
        changes = sorted(self._changes.items(), key=lambda change: change[1])
        self._changes = {}
        for at in range(0, len(changes), CHANGES_AT_ONCE):
            # Loading a name for the whole period of another could load much of its history.
            batches: dict[tuple[str, str], _Work] = {}
            for (name, uid), period in changes[at : at + CHANGES_AT_ONCE]:
                if work := self._work_for(name, uid, period):
                    days = work.period.first[:9], work.period.last[:9]
                    batches.setdefault(days, _Work(work.period)).add(work)
            for batch in batches.values():
                self._judge(batch)

    def _load(self, work: _Work) -> list[UnitRuns]:
        """The period can cut other runs of the same names, so take only those that are marked."""
        periods = {self._table.folder: work.period.widened(TRAILING_SECONDS)}
        record_set = Loader(self._archives, Keys(work.keys), periods, is_thinned=True).load()
        marks = defaultdict(list)
        for key, period in work.marks:
            marks[key].append(period)
        return [
            unit
            for unit in units_of(record_set)
            if any(
                period.overlaps(unit.first, unit.last)
                for key in (unit.names | unit.uids) & marks.keys()
                for period in marks[key]
            )
        ]

    def _judge(self, work: _Work) -> None:
        while True:
            found = self._load(work)
            identities = {key for unit in found for key in unit.uids}
            identities.update(unit.name for unit in found if unit.name.startswith("pod/"))
            if not (others := self._units_with(identities) - work.units):
                break
            self._include(work, others)  # a link has joined them
        self._table.drop(work.units)
        diagnoses = None
        if self._reads_logs and found:
            failed = [p for unit in found for p in unit.pods if has_failed(p) and needs_log(p)]
            record_set = found[0].runs[0].record_set
            diagnoses = diagnose_pods(self._archives, record_set, failed, len(failed))
        for each in found:
            self._table.add(each.unit(diagnoses))


def ask_table(
    archives: Archives,
    folder: str,
    question: Callable[[RunTable], T],
    may_be_stale: bool = False,
    reads_logs: bool = False,
) -> T:
    """Put a question to a namespace's table, once that covers all its records.

    With `reads_logs`, the rows that are not stored yet also have the errors in their logs.
    """
    table = archives.table_of(folder)

    def answer() -> T:
        with table.snapshot():
            if not (table.is_current or may_be_stale):
                _Update(archives.unrestricted(folder), table, reads_logs=reads_logs).run()
            return question(table)

    try:
        return answer()
    except DAMAGE:
        table.open(with_stored=False)
        return answer()


def save_table(root: Path, folder: str, afresh: bool = False) -> None:
    """Update a namespace's stored table. Raises OSError or `sqlite3.Error` if it cannot."""
    from afterpod.archive import disk  # imported late: its metrics would slow every query

    draft = Path(f"{layout.table_path(root, folder)}{disk.TEMPORARY_SUFFIX}")
    disk.make_folder(root / layout.HIDDEN, disk.TRAVERSE_MODE)
    with disk.locked(root / layout.HIDDEN / "run-tables.mutex"):
        if not layout.files_in(root, folder):
            remove_table(root, folder)
            return
        for parent in reversed(draft.parents[:2]):
            disk.make_folder(parent, disk.TRAVERSE_MODE)
        try:
            os.close(disk.create(draft, os.O_TRUNC, like=root / folder))
            _save(RunTable(root, folder, draft), afresh)
        finally:
            draft.unlink(missing_ok=True)


def _save(table: RunTable, afresh: bool) -> None:
    archives = Archives(Scope(namespace=(table.folder,)), Access((table.root,)), lambda _: None)
    archives.tables[table.root, table.folder] = table
    if afresh:
        table.open(with_stored=False)
    try:
        with table.snapshot():
            (update := _Update(archives, table, is_stored=True)).run()
        if update.has_changed:
            table.save()
    except DAMAGE as error:
        if afresh or not is_damage(error):
            raise
        _save(table, afresh=True)
    finally:
        table.close()
