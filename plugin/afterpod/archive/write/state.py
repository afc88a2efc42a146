"""A writer's private SQLite file: its sources' positions, and the commit that is under way.

A commit's intent is stored before its lines are appended. It takes effect with the next
transaction, or at recovery if the lines turn out to be whole. So one sync of this file serves a
commit, and recovery knows exactly which bytes may be unacknowledged.
"""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from afterpod.archive.write.seen_chunks import KEY_BYTES, REMEMBERED_CHUNKS
from afterpod.runtime.errors import AfterpodError

# The schema version, kept in `user_version`, is the number of these that have been applied. To
# change a table or the encoding of a stored value, append a script. Never edit a released one.
MIGRATIONS = (
    # The first release has these tables already, at version 0.
    """
    CREATE TABLE IF NOT EXISTS positions (key TEXT PRIMARY KEY, value BLOB NOT NULL, crc INTEGER);
    CREATE TABLE IF NOT EXISTS chunks (total INTEGER PRIMARY KEY, keys BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS intent (key TEXT, value BLOB NOT NULL, crc INTEGER);
    """,
)
# Exclusive locking spares WAL its shared memory, which fails on a full disk and is unsafe on NFS.
_LOCKING = "PRAGMA locking_mode = EXCLUSIVE"
_PRAGMAS = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = FAST;
PRAGMA temp_store = MEMORY;
PRAGMA wal_autocheckpoint = 128;
PRAGMA journal_size_limit = 1048576;
"""
# Any other error means that the file is damaged.
_DISK_ERRORS = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
)

# Takes a key and its value, and returns the value to store.
Edit = Callable[[str, bytes], bytes]


class Append(msgspec.Struct, array_like=True, gc=False):
    """The byte range that a commit adds to one file."""

    folder: str
    name: str
    inode: int
    start: int
    end: int


class Intent(msgspec.Struct, array_like=True, gc=False):
    """What a commit is about to do. It is stored as an array: the order of fields matters."""

    appends: list[Append]
    positions: dict[str, bytes | None]
    chunks: bytes


class DamagedStateError(AfterpodError):
    """The state is unusable. The next start replaces it with an empty one."""


def _row(key: str, value: bytes) -> tuple[str, bytes, int]:
    """Add a checksum: SQLite checks its own structure, but not the values."""
    return key, value, zlib.crc32(value, zlib.crc32(key.encode()))


class State:
    """The open state. Raises OSError if the disk fails, and DamagedStateError for a bad file."""

    def __init__(self, path: Path, remembered_chunks: int = REMEMBERED_CHUNKS) -> None:
        self._path = path
        self._remembered_chunks = remembered_chunks
        self._synced: Intent | None = None
        self._edits: dict[str, list[Edit]] = {}  # by key
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        with self._errors():
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            try:
                self._db.execute(_LOCKING)
                self._migrate()
                self._check()
            except BaseException:
                self._db.close()
                raise

    def _migrate(self) -> None:
        """Bring the schema up to date. A newer one is refused before anything is changed."""
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise AfterpodError(
                f"{self._path} has schema version {version}, and this afterpod knows only up to "
                f"version {len(MIGRATIONS)}: upgrade afterpod"
            )
        if version < 0:
            raise sqlite3.DatabaseError("its schema version is negative")
        self._db.executescript(_PRAGMAS)
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")

    def _check(self) -> None:
        if (found := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(found)
        for row in self._db.execute(
            "SELECT key, value, crc FROM positions UNION ALL SELECT key, value, crc FROM intent"
        ):
            if (type(row[0]), type(row[1])) != (str, bytes) or row != _row(*row[:2]):
                raise sqlite3.DatabaseError("a checksum is wrong")
        corrupt = (
            f"SELECT total FROM chunks WHERE typeof(keys) != 'blob' OR length(keys) % {KEY_BYTES}"
        )
        if self._db.execute(corrupt).fetchone():
            raise sqlite3.DatabaseError("its chunk ids are corrupt")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, ValueError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DISK_ERRORS:
                raise OSError(None, str(error), str(self._path)) from None
            raise DamagedStateError(f"{self._path} is damaged: {error}") from None

    def close(self) -> None:
        self._db.close()

    def unfinished(self) -> Intent | None:
        with self._errors():
            row = self._db.execute("SELECT value FROM intent").fetchone()
            return msgspec.msgpack.decode(row[0], type=Intent) if row else None

    def positions(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        newer = self._synced.positions if self._synced else {}
        query = (
            "SELECT key, value FROM positions WHERE key >= ?1 AND key < ?1 || x'7f' ORDER BY rowid"
        )
        with self._errors():
            yield from (row for row in self._db.execute(query, (prefix,)) if row[0] not in newer)
        for key, value in newer.items():
            if key.startswith(prefix) and value is not None:
                yield key, value

    def chunks(self) -> Iterator[bytes]:
        with self._errors():
            yield from (
                row[0] for row in self._db.execute("SELECT keys FROM chunks ORDER BY total")
            )
        if self._synced:
            yield self._synced.chunks

    def mark_synced(self, intent: Intent) -> None:
        """Note, in memory, that the stored intent's lines are all synced."""
        self._synced = intent

    def apply_synced(self) -> None:
        if self._synced:
            self.store(None)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._errors():
            try:
                self._db.execute("BEGIN")
                yield
                self._db.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")

    def store(self, intent: Intent | None) -> None:
        """Apply the stored intent if its lines were synced, and store this one in its place."""
        with self._transaction():
            if self._synced:
                self._apply(self._synced)
            self._replace_intent(intent)
        self._synced = None

    def _replace_intent(self, intent: Intent | None) -> None:
        self._db.execute("DELETE FROM intent")
        if not intent:
            return
        for key in self._edits.keys() & intent.positions.keys():
            for edit in self._edits[key]:
                intent.positions[key] = (value := intent.positions[key]) and edit(key, value)
        if intent.appends:
            encoded = msgspec.msgpack.encode(intent)
            self._db.execute("INSERT INTO intent VALUES (?, ?, ?)", _row("", encoded))
        else:
            self._apply(intent)

    def edit(self, edit: Edit) -> set[str]:
        """Edit every value, leave no trace of the old ones in the files, and return the keys.

        Its owner still has a value in memory, so a key that changed is edited at each later commit.
        """
        self.apply_synced()
        intent = self.unfinished()
        values = [*self.positions(""), *(intent.positions.items() if intent else ())]
        changed = {key for key, value in values if value and edit(key, value) != value}
        for key in changed:
            self._edits.setdefault(key, []).append(edit)
        with self._transaction():
            edited = {key: edit(key, value) for key, value in self.positions("") if key in changed}
            self._apply(Intent([], {**edited}, b""))
            self._replace_intent(intent)
        with self._errors():
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
        return changed

    def _apply(self, intent: Intent) -> None:
        changes = intent.positions.items()
        self._db.executemany(
            "INSERT INTO positions VALUES (?1, ?2, ?3) "
            "ON CONFLICT (key) DO UPDATE SET value = ?2, crc = ?3",
            [_row(key, value) for key, value in changes if value is not None],
        )
        self._db.executemany(
            "DELETE FROM positions WHERE key = ?",
            [(key,) for key, value in changes if value is None],
        )
        if intent.chunks:
            total = self._db.execute("SELECT max(total) FROM chunks").fetchone()[0] or 0
            total += len(intent.chunks) // KEY_BYTES
            self._db.execute("INSERT INTO chunks VALUES (?, ?)", (total, intent.chunks))
            self._db.execute(
                "DELETE FROM chunks WHERE total <= ?", (total - self._remembered_chunks,)
            )
