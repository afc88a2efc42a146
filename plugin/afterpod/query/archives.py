"""Lists and reads the files of one or more archives, and enforces access limits."""

import contextlib
import copy
import io
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from afterpod.archive import layout
from afterpod.archive.layout import Family, File, Stream
from afterpod.archive.read.file_reader import DamagedFileError
from afterpod.archive.read.index import Block
from afterpod.query.visibility import Periods, Visibility
from afterpod.records import CLUSTER, READER_STARTED, Event, Gap, Log, Record, Spec, decode_line
from afterpod.runs.keys import Keys, reader_for
from afterpod.runs.scope import ALWAYS, Scope, TimeRange
from afterpod.runs.table import RunTable
from afterpod.runtime import times
from afterpod.runtime.credentials import mask_record
from afterpod.runtime.errors import AfterpodError

DEFAULT_ROOT = Path("archive")
WHOLE = sys.maxsize

LineTest = Callable[[bytes], object]


class Access(NamedTuple):
    """What a query may read. `QueryService` describes the fields."""

    roots: tuple[Path, ...]
    namespaces: frozenset[str] | None = None
    node_events: bool = False
    created: Mapping[str, str] | None = None
    periods: Mapping[str, Periods] | None = None
    cluster: str | None = None
    specs: bool | tuple[str, ...] = False

    def allows(self, folder: str) -> bool:
        return self.namespaces is None or folder in self.namespaces

    def allows_specs(self, folder: str) -> bool:
        return folder in self.specs if isinstance(self.specs, tuple) else self.specs

    @property
    def allows_node_events(self) -> bool:
        return self.node_events or self.allows(CLUSTER)


def _is_about_a_node(record: Record) -> bool:
    if isinstance(record, Event):
        return record.object.kind == "Node"
    return isinstance(record, Gap) and record.reason == READER_STARTED


def _lines_in(data: bytes, kept: bytes, offset: int) -> Iterator[tuple[int, bytes]]:
    """Give each line of `kept`, which has some of the lines of `data`, after its offset."""
    lines = io.BytesIO(kept).readlines()
    if kept is data:
        return zip(accumulate(map(len, lines), initial=offset), lines, strict=False)
    places, at = [], 0
    for line in lines:
        at = data.find(line, at) + len(line)
        places.append(offset + at - len(line))
    return zip(places, lines, strict=True)


class Extent(NamedTuple):
    """Whole lines of a file, by their offsets in its plain text."""

    file: File
    start: int = 0
    end: int = WHOLE


class CachedSearch(NamedTuple):
    """The cached last search of a file, since one answer reads a pod's lines several times."""

    version: tuple[int, int, int]  # inode, size and ctime
    keys: Keys
    blocks: list[Block]


class Archives:
    """One request's view of the archives. A file that cannot be read is skipped with a warning."""

    def __init__(
        self,
        scope: Scope,
        access: Access,
        warn: Callable[[str], None],
        must_exist: bool = True,
    ) -> None:
        self.scope = scope
        self.access = access
        self.given_roots = self.access.roots
        roots = {os.path.realpath(root): root for root in self.given_roots or (DEFAULT_ROOT,)}
        self.roots = list(roots.values())
        self.unreadable: set[Path] = set()
        self.damaged: set[Path] = set()
        self._warn: Callable[[str], None] | None = warn
        self.search_cache: dict[File, CachedSearch] = {}
        self.tables: dict[tuple[Path, str], RunTable] = {}
        self._main_roots: dict[str, Path] = {}
        self._warned: set[str] = set()
        self.visibility: Visibility | None = None  # None if every record is shown as it is
        if access.namespaces is not None or access.cluster is not None:
            self.visibility = Visibility(
                access.namespaces,
                access.created or {},
                access.periods or {},
                access.cluster,
                lambda family, folder, period: self.files(family, [folder], period=period),
                self._records_of,
                self.warn,
            )
        for root in self.roots:
            if not root.is_dir():
                if must_exist:
                    raise AfterpodError(f"there is no archive at {root}: name it with --archive")
                self.warn(f"there is no archive at {root} yet")
            layout.check_format(root)

    def with_scope(self, scope: Scope, warns: bool = False) -> "Archives":
        """Copy this view with another scope. A search beyond the request gives no warnings."""
        other = copy.copy(self)
        other.scope = scope
        if not warns:
            other._warn, other.unreadable = None, set()
        return other

    def unrestricted(self, folder: str) -> "Archives":
        """The view in which a folder's table is built. Its rows pass `visibility` later."""
        other = self.with_scope(Scope(namespace=(folder,)), warns=True)
        other.access, other.visibility = Access(self.given_roots), None
        return other

    def _records_of(self, folder: str, uid: str) -> Iterator[Record]:
        view, keys = self.unrestricted(folder), Keys([uid])
        for family in layout.FAMILIES:
            yield from view.records(view.extents(family, keys=keys), keys)

    def warn(self, text: str) -> None:
        if text not in self._warned and self._warn:
            self._warned.add(text)
            self._warn(text)

    @contextlib.contextmanager
    def skipping_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # it has expired
        except DamagedFileError as error:
            self.damaged.add(path)
            self.warn(f"{error}; some records are left out")
        except OSError as error:
            self.unreadable.add(path)
            self.warn(f"cannot read {path}, so it is left out: {error.strerror}")

    def folders(self, root: Path) -> list[str]:
        # A team may have permission to enter the root directory, but not to list it.
        if (named := self.scope.namespace or self.access.namespaces) is not None:
            return sorted(set(named))
        try:
            return layout.folders(root)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except PermissionError:
            raise AfterpodError(f"cannot list {root}: name your namespace with -n") from None

    def all_folders(self) -> list[str]:
        found = {folder for root in self.roots for folder in self.folders(root)}
        return sorted(filter(self.access.allows, found))

    def files(
        self,
        family: Family,
        folders: Iterable[str] | None = None,
        keys: Keys | None = None,
        period: TimeRange = ALWAYS,
        without: Mapping[tuple[Path, str], set[str]] | None = None,
    ) -> list[File]:
        """List all but the files which the run table shows to lack the keys or the period.

        `without` has more names to leave out, by root and folder.
        """
        found = []
        for root in self.roots:
            for folder in self.folders(root) if folders is None else sorted(folders):
                # Of such a file, `records` returns only what is about nodes.
                is_for_nodes = (folder, family) == (CLUSTER, "events") and self.access.node_events
                if not (self.access.allows(folder) or is_for_nodes):
                    continue
                with self.skipping_errors(root / folder):
                    skipped = self._ruled_out(root, Stream(folder, family), keys, period)
                    skipped.update((without or {}).get((root, folder), ()))
                    found += layout.files_in(root, folder, family, skipped)
        return found

    def extents(
        self,
        family: Family,
        folders: Iterable[str] | None = None,
        keys: Keys | None = None,
        period: TimeRange = ALWAYS,
    ) -> list[Extent]:
        return [Extent(file) for file in self.files(family, folders, keys, period)]

    def among(
        self, extents: Iterable[Extent], keys: Keys | None, period: TimeRange
    ) -> list[Extent]:
        """Leave out those of the files that `files` would not list."""
        ruled_out = cache(partial(self._ruled_out, keys=keys, period=period))
        return [
            e
            for e in extents
            if e.start or e.file.name not in ruled_out(e.file.root, e.file.stream)
        ]

    def extents_since(self, family: Family, since: str) -> list[Extent]:
        return [extent for extent in self.extents(family) if extent.file.day >= since[:10]]

    def _table(self, root: Path, folder: str) -> RunTable:
        if (found := self.tables.get((root, folder))) is None:
            found = self.tables[root, folder] = RunTable(root, folder)
        return found

    def table_of(self, folder: str) -> RunTable:
        """Of several archives' tables, the largest. The other archives' records count as new."""

        def size(root: Path) -> int:
            with contextlib.suppress(OSError):
                return layout.table_path(root, folder).stat().st_size
            return 0

        root = self._main_roots.get(folder) or max(self.roots, key=size)
        return self._table(self._main_roots.setdefault(folder, root), folder)

    def row_filter(self, folder: str, beginning: str | None) -> tuple[str, dict[str, Any]]:
        """An SQL condition for the cluster in scope.

        Given the column of a row's `beginning`, it is also for what a limited reader may count.
        """
        where, values = "1", {"cluster": self.scope.cluster, "own_cluster": self.access.cluster}
        if self.scope.cluster:
            where += " AND cluster = :cluster"
        if self.visibility and beginning:
            where += " AND ifnull(cluster = :own_cluster, cluster IS NULL)"
            where += f" AND +{beginning} >= :tenancy"
            values["tenancy"] = (self.access.created or {}).get(folder, "")
            if periods := (self.access.periods or {}).get(folder):
                values["periods"] = msgspec.json.encode(periods).decode()
                first, end = (f"json_extract(value, '$[{at}]')" for at in (0, 1))
                within = f"{beginning} >= {first} AND {beginning} < {end}"
                where += f" AND EXISTS (SELECT 1 FROM json_each(:periods) WHERE {within})"
        return where, values

    def expect_changes(self) -> None:
        self.tables.clear()

    def _ruled_out(
        self, root: Path, stream: Stream, keys: Keys | None, period: TimeRange
    ) -> set[str]:
        exact = None if keys is None or keys.part else keys.exact
        if exact is None and period == ALWAYS:
            return set()
        return self._table(root, stream.folder).files_without(stream, exact, *period)

    def warn_of_bad_lines(self, file: File) -> None:
        self.damaged.add(file.path)
        self.warn(f"{file.path} has lines that are not records; `afterpod verify` lists them")

    def narrowed(self, file: File, data: bytes, keys: Keys | None, decodes: bool = False) -> bytes:
        """Drop the lines that lack the keys. Check for damage, since it can destroy a line's keys.

        That is left to a caller who `decodes` the lines, if all stay.
        """
        kept = data if keys is None else keys.narrow(data)
        if keys is None or (decodes and kept is data):
            return data
        if b"\0" in data or data.count(b"\n") > data.count(b'}\n{"') + 1:
            self.warn_of_bad_lines(file)
        return kept

    def search(
        self,
        keys: Keys | None,
        folders: Iterable[str] | None = None,
        period: TimeRange = ALWAYS,
        wanted_line: LineTest | None = None,
    ) -> Iterator[Record]:
        """Yield the records of the `events` files that lie in the period, and have a key."""
        for extent in self.extents("events", folders, keys, period):
            yield from (record for _, record in self.read(extent, keys, period, (), wanted_line))

    def records(self, extents: Iterable[Extent], keys: Keys | None = None) -> Iterator[Record]:
        return (record for extent in extents for _, record in self.read(extent, keys))

    def read(
        self,
        extent: Extent,
        keys: Keys | None,
        period: TimeRange = ALWAYS,
        known: Container[int] = (),
        wanted_line: LineTest | None = None,
    ) -> Iterator[tuple[int, Record]]:
        """Yield the records that lie in the period and have one of the keys, after their offsets.

        `known` rules out the lines at some offsets, and `wanted_line` others, before they are
        decoded.
        """
        if keys is not None and not keys:
            return

        def is_wanted(block: Block) -> bool:
            is_in_period = period.overlaps(block.first, block.last)
            return is_in_period and (keys is None or keys.in_block(block))

        file, (first, last) = extent.file, period
        is_limited = self.visibility or self.scope.cluster
        allows_specs = self.access.allows_specs(file.folder)
        with self.skipping_errors(file.path), reader_for(file, keys) as reader:
            for offset, data in reader.read(is_wanted, extent.start):
                kept = self.narrowed(file, data, None if wanted_line else keys, decodes=True)
                lines = {
                    at: line
                    for at, line in _lines_in(data, kept, offset)
                    if at not in known and (not wanted_line or wanted_line(line))
                }
                for at, record in self._decoded(file, lines):
                    if (
                        first <= record.time <= last
                        and (keys is None or keys.match(record))
                        and (allows_specs or not isinstance(record, Spec))
                    ):
                        mask_record(record)  # an earlier release did not
                        if shown := self._shown(file, record) if is_limited else record:
                            yield at, shown

    def shown_lines(self, file: File, lines: list[Log]) -> list[Log]:
        if self.visibility is None:
            return lines
        with self.skipping_errors(file.path):
            return self.visibility.shown_lines(file.folder, lines)
        return []

    def _shown(self, file: File, record: Record) -> Record | None:
        # A writer's gap about its own files has no cluster, and applies to all.
        is_shared = isinstance(record, Gap) and record.cluster is None
        if not (is_shared or self.scope.cluster in (None, record.cluster)):
            return None
        if not (self.access.allows(file.folder) or _is_about_a_node(record)):
            return None
        return self.visibility.shown(file.folder, record) if self.visibility else record

    def _decoded(self, file: File, lines: dict[int, bytes]) -> list[tuple[int, Record]]:
        """Decode all at once, and one by one only if some are not records."""
        with contextlib.suppress(ValueError):
            records = list(map(decode_line, lines.values()))
            stamps = "\n".join([record.time for record in records]).encode()
            if not lines or times.are_normalized(stamps, len(records)):
                return list(zip(lines, records, strict=True))
        self.warn_of_bad_lines(file)
        if len(lines) == 1:
            return []
        return [each for at in lines for each in self._decoded(file, {at: lines[at]})]
