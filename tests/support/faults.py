"""A disk that fails at a chosen step, and can forget what was never synced, as in a power cut."""

import errno
import os
import sqlite3
from functools import partial
from pathlib import Path

from afterpod.archive import disk


class PowerCut(BaseException):
    pass


class Database(sqlite3.Connection):
    """A connection whose transactions end in `commit`, where a test can make them fail."""

    @classmethod
    def install(cls, patch):
        patch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=cls))

    def execute(self, statement, *values):
        return self.commit() if statement == "COMMIT" else super().execute(statement, *values)


# Every call that changes the disk, apart from a sync.
CHANGES = (os, "pwrite"), (os, "replace"), (os, "unlink"), (Database, "commit")


class FaultyDisk:
    """Every write, sync, rename, removal and SQLite transaction is a step, before and after.

    SQLite's own durability is taken on trust. Data files last only as far as they were synced,
    and their names only as of their folder's last sync. It needs `Database.install`.
    """

    def __init__(self, root, patch, fail_at, fault):
        self.root, self.fail_at, self.fault = root, fail_at, fault
        self.steps = 0
        self._shadows = root.with_name(root.name + "-shadows")
        self._shadows.mkdir()
        self._contents, self._names = {}, {}
        self._patch = patch
        for owner, name in CHANGES:
            patch.setattr(owner, name, self._faulty(getattr(owner, name)))
        for owner, name in ((disk, "sync"), (os, "fsync")):
            patch.setattr(owner, name, self._faulty(self._sync))

    @property
    def has_failed(self):
        return self.steps > self.fail_at

    def _step(self):
        self.steps += 1
        if self.fault is PowerCut and self.has_failed:
            raise PowerCut
        if self.steps == self.fail_at + 1:
            raise OSError(errno.EIO, "Input/output error")

    def _faulty(self, call):
        def faulty(*args, **options):
            self._step()
            result = call(*args, **options)
            if self.fault is PowerCut:
                self._step()
            return result

        return faulty

    def _sync(self, descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if ".afterpod" in path.parts or path == self.root:
            return
        if not path.is_dir():
            self._contents[self._kept(path)] = path.read_bytes()
        elif path.parent == self.root:
            self._names[path] = {file: self._kept(file) for file in path.iterdir()}

    def _kept(self, path):
        shadow = self._shadows / str(path.stat().st_ino)
        if not shadow.exists():
            os.link(path, shadow)
        return shadow

    def power_returns(self, unsynced):
        """`unsynced` data is "lost", "zeroed", "torn" or "kept"; the last two are a mere kill."""
        self._patch.undo()
        for folder in self.root.glob("[a-z_]*"):
            if unsynced in ("lost", "zeroed"):
                for file in folder.iterdir():
                    file.unlink()
                for file, shadow in self._names.get(folder, {}).items():
                    os.link(shadow, file)
            for file in folder.iterdir():
                now, synced = file.read_bytes(), self._contents.get(self._kept(file), b"")
                extra = now[len(synced) :]
                tail = {"lost": b"", "zeroed": bytes(len(extra)), "torn": extra[:-7], "kept": extra}
                file.write_bytes(synced + tail[unsynced])
