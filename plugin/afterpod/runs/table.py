"""The run table of one namespace: an SQLite file that is derived from its JSON Lines files.

The stored table is only read. What the files have gained since goes into a second database of the
same form, and every query covers both. A reader keeps that one in memory, and a writer then
merges it into the stored one. So a table that is stale, damaged or missing only costs time.
"""

import contextlib
import os
import sqlite3
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from afterpod import __version__
from afterpod.archive import layout
from afterpod.archive.layout import Stream
from afterpod.runs.file_states import FileState, FolderState
from afterpod.runs.rows import PodEntry, Row, RunEntry, Unit, UnitEntry

# Raise it when the same records would get other rows. A table of another version is rebuilt.
JUDGE_VERSION = 1
# What reading a damaged table can raise.
DAMAGE = (sqlite3.DatabaseError, msgspec.DecodeError)
# A merge waits only briefly for readers, since new readers wait behind it.
READ_WAIT_SECONDS, MERGE_WAIT_SECONDS = 10, 2
# Another user's table is left to that user's writer, until it has gone without an update this long.
ABANDONED_SECONDS = 3600
# Looking up this many keys takes about as long as reading a file's index.
KEYS_PER_FILE = 500

# A workload's name without its kind. A query must spell it just so, to use the index.
BARE_NAME = "substr(name, instr(name, '/') + 1)"
# `pods_by_node` has all that counting a node's pods needs, since their rows lie far apart.
_SCHEMA = f"""
CREATE TABLE stamp (version, modified, generation);
CREATE TABLE streams (name PRIMARY KEY, state);
CREATE TABLE keys (key, file, PRIMARY KEY (key, file)) WITHOUT ROWID;
CREATE TABLE units (unit INTEGER PRIMARY KEY, {", ".join(UnitEntry._fields)});
CREATE TABLE members (unit, key, first, PRIMARY KEY (key, first, unit)) WITHOUT ROWID;
CREATE TABLE pods (unit, {", ".join(PodEntry._fields)});
CREATE TABLE runs (unit, {", ".join(RunEntry._fields)});
CREATE INDEX members_by_unit ON members (unit);
CREATE INDEX pods_by_unit ON pods (unit);
CREATE INDEX pods_by_creation ON pods (created);
CREATE INDEX pods_by_end ON pods (last);
CREATE INDEX pods_by_name ON pods (name, created);
CREATE INDEX pods_by_node ON pods (node, created, has_failed, status, is_pod, cluster, unit);
CREATE INDEX pods_by_series ON pods (series, created);
CREATE INDEX pods_by_status ON pods (status, created);
CREATE INDEX failed_pods ON pods (created) WHERE has_failed;
CREATE INDEX runs_by_unit ON runs (unit);
CREATE INDEX runs_by_end ON runs (last);
CREATE INDEX runs_by_bare_name ON runs ({BARE_NAME});
CREATE INDEX runs_by_series ON runs (series, began);
CREATE TEMP TABLE dropped (unit INTEGER PRIMARY KEY);
"""
TableName = Literal["units", "members", "pods", "runs"]
_OF_UNITS: tuple[TableName, ...] = ("units", "members", "pods", "runs")

decode_row = msgspec.json.Decoder(Row).decode


class _Stamp(NamedTuple):
    version: str
    modified: int  # the file is given this time, so that any other write to it shows
    generation: int


def _version() -> str:
    return f"{__version__} {JUDGE_VERSION} {Row.__struct_fields__} {hash_of(_SCHEMA)}"


def is_damage(error: Exception) -> bool:
    """Whether the table itself is at fault, and not a lock, a permission or a full disk."""
    return (
        not isinstance(error, sqlite3.OperationalError) or error.sqlite_errorname == "SQLITE_ERROR"
    )


def hash_of(key: str) -> int:
    digest = blake2b(key.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def listed(numbers: Iterable[int]) -> str:
    """A list for SQL's IN, which can be longer than a list of parameters."""
    return f"({','.join(map(str, numbers))})"


path_of = layout.table_path


def remove_table(root: Path, folder: str) -> None:
    for pattern in ("runs.sqlite*", "*.catalog"):  # release 5beeb01 left the second
        for path in layout.index_folder(root, folder).glob(pattern):
            path.unlink(missing_ok=True)
    if not (root / folder).exists():  # or else it keeps the group that an admin gave it
        with contextlib.suppress(OSError):  # it has other files
            layout.index_folder(root, folder).rmdir()


def _has_more_readers(file: Path, folder: Path) -> bool:
    """Whether the file's group can read it, but not the folder."""
    own, other = file.stat(), folder.stat()
    is_shared = own.st_gid == other.st_gid and other.st_mode & stat.S_IRGRP
    return bool(own.st_mode & stat.S_IRGRP) and not is_shared


class RunTable:
    """With `draft`, changes are kept in that file, and can be saved."""

    def __init__(self, root: Path, folder: str, draft: Path | None = None) -> None:
        self.root, self.folder, self._draft = root, folder, draft
        self._path = layout.table_path(root, folder)
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self.open()

    def open(self, with_stored: bool = True) -> None:
        """Start again from the stored table, or from nothing."""
        self.close()
        if self._draft:
            os.truncate(self._draft, 0)
            if _has_more_readers(self._draft, self.root / self.folder):
                self._draft.chmod(0o600)
        self._db = sqlite3.connect(
            self._draft.absolute().as_uri() if self._draft else ":memory:",
            timeout=MERGE_WAIT_SECONDS if self._draft else READ_WAIT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        self._db.executescript(
            "PRAGMA temp_store = MEMORY; PRAGMA main.journal_mode = OFF;"
            f"PRAGMA main.synchronous = OFF; BEGIN; {_SCHEMA} COMMIT;"
        )
        self._stamp: _Stamp | None = None
        self._streams: dict[Stream, FolderState] = {}
        self._forgotten_files: list[int] = []
        self.is_current = False  # the records past its cursor have been applied
        if with_stored:
            with contextlib.suppress(*DAMAGE), self._attached():
                self._stamp = self._stored_stamp()
        self.first_new = self._next_number = self._stamp.generation + 1 if self._stamp else 1

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        """The file is open only meanwhile, since a list can cover a thousand namespaces."""
        # A writer also rolls back the merge that a crash has left unfinished.
        db, mode = self._db, "rw" if self._draft else "ro"
        db.execute("ATTACH ? AS stored", [f"{self._path.absolute().as_uri()}?mode={mode}"])
        try:
            with self._transaction():
                yield
        finally:
            db.execute("DETACH stored")

    def _stored_stamp(self) -> _Stamp | None:
        """None if the table is not to be used. Its readers must be those of the records."""
        stamps = [_Stamp(*row) for row in self._db.execute("SELECT * FROM stored.stamp")]
        folder = self.root / self.folder
        try:
            is_intact = stamps and stamps[0][:2] == (_version(), self._path.stat().st_mtime)
            is_allowed = os.access(folder, os.R_OK) and not _has_more_readers(self._path, folder)
        except OSError:
            return None
        return stamps[0] if is_intact and is_allowed else None

    def close(self) -> None:
        self._db.close()

    __del__ = close

    @property
    def is_stored(self) -> bool:
        return self._stamp is not None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        db = self._db
        db.execute("BEGIN")
        try:
            yield
        finally:
            if db.in_transaction:
                db.execute("COMMIT")

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Keep a merge from changing the stored table meanwhile, and start again if one has."""
        if self._db.in_transaction:
            yield
            return
        while self._stamp:
            with self._attached():
                if self._stamp == self._stored_stamp():
                    yield
                    return
            self.open()
        with self._transaction():
            yield

    def select(
        self, table: TableName, columns: str, where: str, rest: str = "", **values: object
    ) -> sqlite3.Cursor:
        """Query the stored and the new rows. `rest` can order them by some of the `columns`.

        An aggregate gives one result for each of the two.
        """
        condition, _, grouping = where.partition(" GROUP BY ")
        grouping = grouping and f"GROUP BY {grouping}"
        parts = [f"SELECT {columns} FROM main.{table} WHERE {condition} {grouping}"]
        if self._stamp:
            current = f"({condition}) AND +unit NOT IN dropped"
            parts.append(f"SELECT {columns} FROM stored.{table} WHERE {current} {grouping}")
        for name, value in values.items():
            if isinstance(value, str) and not value.isascii():  # an argument can be any bytes
                values[name] = value.encode(errors="backslashreplace").decode()
        return self._db.execute(f"{' UNION ALL '.join(parts)} {rest}", values)

    def stream(self, stream: Stream) -> FolderState:
        """What the table knows of these files: its own namespace's, or the cluster's Events."""
        if stream not in self._streams:
            query, name = "SELECT state FROM stored.streams WHERE name = ?", "/".join(stream)
            saved = self._db.execute(query, [name]).fetchone() if self._stamp else None
            self._streams[stream] = FolderState(self.root, stream, saved and saved[0])
        return self._streams[stream]

    def files_without(
        self, stream: Stream, keys: Collection[str] | None, since: str, until: str
    ) -> set[str]:
        """Name the files that have none of the keys, or no record in the period."""
        try:
            with self.snapshot():
                files = self.stream(stream).unchanged
                is_worth_asking = keys is not None and len(keys) < KEYS_PER_FILE * len(files)
                having = self._files_with(keys or ()) if is_worth_asking else None
        except DAMAGE:
            if self._db.in_transaction:
                raise
            self.open(with_stored=False)
            return set()
        return {
            name
            for name, file in files.items()
            if not file.is_damaged  # the keys of what it has lost are unknown
            if (having is not None and file.number not in having)
            or not (file.last >= since and file.first <= until)
        }

    def _files_with(self, keys: Collection[str]) -> set[int]:
        condition = f"key IN {listed(map(hash_of, keys))}"
        sources = ("main", "stored") if self._stamp else ("main",)
        query = " UNION ".join(f"SELECT file FROM {s}.keys WHERE {condition}" for s in sources)
        return {number for (number,) in self._db.execute(query)}

    def new_number(self) -> int:
        self._next_number += 1
        return self._next_number - 1

    def add_keys(self, file: FileState, keys: Iterable[str]) -> None:
        rows = [(hash_of(key), file.number) for key in keys]
        self._db.executemany("INSERT OR IGNORE INTO main.keys VALUES (?, ?)", rows)

    def forget_keys(self, file: FileState) -> None:
        self._forgotten_files.append(file.number)

    def _insert(self, table: TableName, number: int, rows: list[Any]) -> None:
        if rows:
            marks = ",?" * len(rows[0])
            statement = f"INSERT OR IGNORE INTO main.{table} VALUES (?{marks})"
            self._db.executemany(statement, [(number, *row) for row in rows])

    def add(self, unit: Unit) -> None:
        number, first = self.new_number(), unit.entry.first
        self._insert("units", number, [unit.entry])
        self._insert("members", number, [(hash_of(key), first) for key in unit.names | unit.uids])
        self._insert("pods", number, [(*p[:-1], msgspec.json.encode(p.row)) for p in unit.pods])
        self._insert("runs", number, unit.runs)

    def drop(self, units: Collection[int]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO dropped VALUES (?)", zip(units))
        for table in _OF_UNITS:
            self._db.execute(f"DELETE FROM main.{table} WHERE unit IN {listed(units)}")

    def extend(self, unit: int, name: str, uid: str, last: str) -> None:
        """Note that a pod without a status has printed more."""
        is_first = self._db.execute("INSERT OR IGNORE INTO dropped VALUES (?)", [unit]).rowcount
        for table in _OF_UNITS if is_first and unit < self.first_new else ():
            copy = f"INSERT INTO main.{table} SELECT * FROM stored.{table} WHERE unit = ?"
            self._db.execute(copy, [unit])
        values = {"unit": unit, "name": name, "uid": uid, "last": last}
        for table, condition in (
            ("units", "1"),
            ("runs", "(NOT is_pod OR ifnull(uid, '') = :uid)"),
            ("pods", "name = :name AND uid = :uid"),
        ):
            update = f"UPDATE main.{table} SET last = max(last, :last) WHERE unit = :unit"
            self._db.execute(f"{update} AND {condition}", values)

    def save(self) -> None:
        """Merge the changes into the stored table, or make them the stored table."""
        assert self._draft
        path, db = self._path, self._db
        if self._stamp and not os.access(path, os.W_OK):
            if time.time() - self._stamp.modified < ABANDONED_SECONDS:
                return
            raise sqlite3.DatabaseError("no writer keeps it")  # so it is built afresh
        stamp = _Stamp(_version(), int(time.time()) // 2 * 2 - 10, self.new_number())
        target = "stored" if self._stamp else "main"
        if self._stamp:  # no reader may come between the commit and the file's new time
            db.execute("ATTACH ? AS stored", [f"{path.absolute().as_uri()}?mode=rw"])
            db.execute("PRAGMA stored.locking_mode = EXCLUSIVE").fetchall()
        db.execute("BEGIN")
        if self._stamp:
            self._merge()
        states: Mapping[str, bytes] = {"/".join(s): f.encoded() for s, f in self._streams.items()}
        db.executemany(f"INSERT OR REPLACE INTO {target}.streams VALUES (?, ?)", states.items())
        db.execute(f"DELETE FROM {target}.stamp")
        db.execute(f"INSERT INTO {target}.stamp VALUES (?, ?, ?)", stamp)
        db.execute("COMMIT")
        has_lost_rows = self._forgotten_files and any(db.execute("SELECT 1 FROM dropped"))
        if self._stamp:
            os.utime(path, (stamp.modified, stamp.modified))
        self.close()
        if self._stamp:
            if not has_lost_rows:
                return
            # Even with secure_delete, moving rows between pages leaves copies of expired ones.
            # A plain VACUUM would lock readers out, and hold the whole table in memory.
            os.truncate(self._draft, 0)
            with contextlib.closing(sqlite3.connect(path)) as merged:
                merged.execute("VACUUM INTO ?", [str(self._draft.absolute())])
        os.utime(self._draft, (stamp.modified, stamp.modified))
        with self._draft.open("rb") as draft:
            os.fsync(draft.fileno())
        Path(f"{path}-journal").unlink(missing_ok=True)
        self._draft.replace(path)

    def _merge(self) -> None:
        if self._forgotten_files:
            self._db.execute(
                f"DELETE FROM stored.keys WHERE file IN {listed(self._forgotten_files)}"
            )
        for table in _OF_UNITS:
            self._db.execute(f"DELETE FROM stored.{table} WHERE unit IN dropped")
        for name in ("keys", *_OF_UNITS):
            self._db.execute(f"INSERT OR IGNORE INTO stored.{name} SELECT * FROM main.{name}")
