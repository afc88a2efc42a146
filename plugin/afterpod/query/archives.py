"""Lists and reads the files of one or more archives, and enforces access limits."""

import contextlib
import copy
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache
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
from afterpod.runs.scope import Scope
from afterpod.runs.table import RunTable
from afterpod.runtime import times
from afterpod.runtime.credentials import mask_record
from afterpod.runtime.errors import AfterpodError

DEFAULT_ROOT = Path("archive")
WHOLE = sys.maxsize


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


def _lines_in(data: bytes, kept: bytes) -> Iterator[tuple[int, bytes]]:
    """Give each line of `kept`, which has some of the lines of `data`, after its place there."""
    lines = kept.splitlines(keepends=True)
    if kept is data:
        return zip(accumulate(map(len, lines), initial=0), lines, strict=False)
    places, at = [], 0
    for line in lines:
        places.append(at := data.find(line, at))
        at += len(line)
    return zip(places, lines, strict=True)


class Extent(NamedTuple):
    """Whole lines of a file, by their offsets in its plain text."""

    file: File
    start: int = 0
    end: int = WHOLE


class StoredRecord(NamedTuple):
    """A record and its position. These sort in the order in which they were written."""

    file: File
    offset: int  # of its block
    start: int  # of its line in the block
    record: Record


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
        self._listed_keys: Keys | None = None
        self._listed_period: tuple[str | None, str | None] = None, None
        self._warned: set[str] = set()
        self.visibility: Visibility | None = None  # None if every record is shown as it is
        if access.namespaces is not None or access.cluster is not None:
            self.visibility = Visibility(
                access.namespaces,
                access.created or {},
                access.periods or {},
                access.cluster,
                lambda family, folder, until: self.within(None, until).files(family, [folder]),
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
        view = self.unrestricted(folder).within(None, None).having(keys := Keys([uid]))
        for family in layout.FAMILIES:
            yield from (each.record for each in view.records(view.extents(family), keys))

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
        without: Mapping[tuple[Path, str], set[str]] | None = None,
    ) -> list[File]:
        """`without` has names to leave out, by root and folder."""
        found = []
        for root in self.roots:
            for folder in self.folders(root) if folders is None else sorted(folders):
                # Of such a file, `records` returns only what is about nodes.
                is_for_nodes = (folder, family) == (CLUSTER, "events") and self.access.node_events
                if not (self.access.allows(folder) or is_for_nodes):
                    continue
                with self.skipping_errors(root / folder):
                    skipped = self._ruled_out(root, Stream(folder, family))
                    skipped.update((without or {}).get((root, folder), ()))
                    found += layout.files_in(root, folder, family, skipped)
        return found

    def extents(self, family: Family, folders: Iterable[str] | None = None) -> list[Extent]:
        return [Extent(file) for file in self.files(family, folders)]

    def among(self, extents: Iterable[Extent]) -> list[Extent]:
        """Leave out those of the files that this view would not list."""
        ruled_out = cache(self._ruled_out)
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

    def having(self, keys: Keys | None) -> "Archives":
        """A view that lists no file which the run table shows to lack these keys."""
        other = copy.copy(self)
        other._listed_keys = keys
        return other

    def within(self, since: str | None, until: str | None) -> "Archives":
        """A view that lists no file which the run table shows to lie outside this period."""
        other = copy.copy(self)
        other._listed_period = since, until
        return other

    def _ruled_out(self, root: Path, stream: Stream) -> set[str]:
        keys = self._listed_keys
        exact = None if keys is None or keys.part else keys.exact
        if exact is None and not any(self._listed_period):
            return set()
        return self._table(root, stream.folder).files_without(stream, exact, *self._listed_period)

    def warn_of_bad_lines(self, file: File) -> None:
        self.damaged.add(file.path)
        self.warn(f"{file.path} has lines that are not records; `afterpod verify` lists them")

    def narrowed(self, file: File, data: bytes, keys: Keys | None) -> bytes:
        if keys is None:
            return data
        # Check for damage first, since it can destroy the keys by which a line is found.
        if b"\0" in data or data.count(b"\n") > data.count(b'}\n{"') + 1:
            self.warn_of_bad_lines(file)
        return keys.narrow(data)

    def records(
        self,
        extents: Iterable[Extent],
        keys: Keys | None = None,
        period: tuple[str, str] = ("0", "9"),
        known: Container[int] = (),
        wanted_line: Callable[[bytes], bool] | None = None,
    ) -> Iterator[StoredRecord]:
        """Yield the records that have one of the keys.

        Blocks outside `period` are skipped. `known` rules out the lines at some offsets, and
        `wanted_line` others, before they are decoded.
        """

        def is_wanted(block: Block) -> bool:
            is_in_period = block.last >= period[0] and block.first <= period[1]
            return is_in_period and (keys is None or keys.in_block(block))

        is_any_cluster, visibility = self.scope.cluster is None, self.visibility
        for file, start, _ in extents if keys is None or keys else ():
            is_allowed = self.access.allows(file.folder)
            allows_specs = self.access.allows_specs(file.folder)
            with self.skipping_errors(file.path), reader_for(file, keys) as reader:
                for offset, data in reader.read(is_wanted, start):
                    for at, line in _lines_in(data, self.narrowed(file, data, keys)):
                        if offset + at in known or (wanted_line and not wanted_line(line)):
                            continue
                        if (
                            (record := self._decoded(file, line))
                            and (keys is None or keys.match(record))
                            and (is_any_cluster or self._is_in_cluster(record))
                            and (is_allowed or _is_about_a_node(record))
                            and (allows_specs or not isinstance(record, Spec))
                            and (
                                not visibility or (record := visibility.shown(file.folder, record))
                            )
                        ):
                            yield StoredRecord(file, offset, at, record)

    def shown_lines(self, file: File, lines: list[Log]) -> list[Log]:
        if self.visibility is None:
            return lines
        with self.skipping_errors(file.path):
            return self.visibility.shown_lines(file.folder, lines)
        return []

    def _is_in_cluster(self, record: Record) -> bool:
        # A writer's gap about its own files has no cluster, and applies to all.
        is_shared = isinstance(record, Gap) and record.cluster is None
        return is_shared or self.scope.cluster in (None, record.cluster)

    def _decoded(self, file: File, line: bytes) -> Record | None:
        try:  # `suppress` would take as long as decoding
            record = decode_line(line)
            if times.are_normalized(record.time.encode()):
                return mask_record(record)  # an earlier release did not
        except ValueError:
            pass
        self.warn_of_bad_lines(file)
        return None
