"""The writer's state across releases.

format-1-state/archive was written by release 70b3225 and must never change. That release:

1. imported the recording `oom-killed`;
2. ran with `--node-logs` and `--emit-to`, where it read two lines of a node's log file (0.log),
   took the Forward chunks `chunk-0` and `chunk-1` and a record from another afterpod, and sent all;
3. purged the line of `chunk-0`, which lay before the output's cursor;
4. ran again with the receiver down, and was killed just after it had acknowledged `chunk-2`. So the
   write-ahead log is there, and the intent of that commit is still stored.
"""

import contextlib
import shutil
import sqlite3
import sys
import zlib

import msgpack
import pytest

from afterpod.archive.write import state
from afterpod.runtime.errors import AfterpodError
from support import REPO
from support.node import Node
from support.product import afterpod, eventually, records
from support.receiver import StrictReceiver
from support.replay import SCENARIOS
from support.sender import Receiver, pod_tag
from support.writing import TIME, lines, opened

RELEASED = REPO / "tests" / "archive" / "format-1-state"
STATE = ".afterpod/state/main/state.db"
NODE_POD_UID = "aaaaaaaa-0000-0000-0000-000000000001"


@pytest.fixture
def archive(tmp_path):
    return shutil.copytree(RELEASED / "archive", tmp_path / "archive")


def sql(archive, statement, *values):
    with contextlib.closing(sqlite3.connect(archive / STATE, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def log_messages(found):
    return sorted(record["message"] for record in found if record["kind"] == "log")


def restore_node_log(node):
    """The state knows the log file by its inode, which no copy keeps: that alone is replaced."""
    run = node.start(uid=NODE_POD_UID)
    run.file.write((RELEASED / "0.log").read_bytes())
    [(key, value)] = sql(node.archive, "SELECT key, value FROM positions WHERE key LIKE 'node/%'")
    progress, [file] = msgpack.unpackb(value)
    value = msgpack.packb([progress, [file | {"inode": run.path.stat().st_ino}]])
    crc = zlib.crc32(key.encode() + value)
    sql(node.archive, "UPDATE positions SET value = ?, crc = ? WHERE key = ?", value, crc, key)
    return run


def test_the_released_archive_reads_whole_and_its_import_is_remembered(archive):
    assert afterpod("verify", "--archive", archive).stdout.startswith("ok: 22 records in 8 files")
    again = afterpod("import", "--archive", archive, SCENARIOS / "oom-killed")
    assert again.stdout == "nothing new to add\n"
    assert records(archive) == records(RELEASED / "archive")


@pytest.mark.skipif(sys.platform != "linux", reason="--node-logs needs Linux")
def test_writing_goes_on_with_nothing_repeated_or_lost(archive, tmp_path):
    node, before = Node(tmp_path), records(archive)
    run = restore_node_log(node)
    relayed = {"time": TIME, "kind": "log", "namespace": "far", "pod": "p", "message": "relayed"}
    flags = ["--node-logs", node.pods, "--emit-kinds", "all", "--max-age", 0, "--plain-days", 9999]
    with (
        StrictReceiver() as fluent,
        Receiver(archive, "--emit-to", fluent.address, *flags) as daemon,
    ):
        daemon.deliver(pod_tag(), ["sent"], "chunk-1")
        daemon.deliver(pod_tag(), ["unsent"], "chunk-2")
        daemon.deliver("afterpod.log.far", [relayed | {"origin": "ab:cd:0:100"}])
        daemon.deliver(
            "afterpod.log.far", [relayed | {"origin": "ab:cd:100:200", "message": "far"}]
        )
        daemon.deliver(pod_tag(), ["new"])
        run.print("node 3")
        eventually(lambda: {"far", "new", "node 3"} <= set(log_messages(fluent.records)))
        run.remove()
        [seal] = eventually(lambda: daemon.records("ml", kind="seal"))
    assert (seal["lines"], "checksum" in seal) == (3, False)  # that release kept no sum
    after = records(archive)
    assert [record for record in after if record in before] == before
    added = [record for record in after if record not in before]
    assert log_messages(added) == ["far", "new", "node 3"]
    assert [record["reason"] for record in added if record["kind"] == "gap"] == ["reader-started"]
    assert log_messages(fluent.records) == ["far", "new", "node 3", "unsent"]


def test_an_unversioned_state_is_migrated_with_all_its_positions(archive, tmp_path):
    untouched = shutil.copytree(archive, tmp_path / "untouched")
    assert sql(untouched, "PRAGMA user_version") == [(0,)]
    stored = dict(sql(untouched, "SELECT key, value FROM positions"))
    from_the_intent = {"file/team/logs": b"2026-12-26.main.0002.logs.jsonl"}
    with opened(archive) as writer:
        assert (writer.positions(""), writer.notices) == (stored | from_the_intent, [])
    assert sql(archive, "PRAGMA user_version") == [(len(state.MIGRATIONS),)]


def test_a_migration_runs_once(archive, monkeypatch):
    added = "CREATE TABLE later (value); INSERT INTO later VALUES (1);"
    monkeypatch.setattr(state, "MIGRATIONS", (*state.MIGRATIONS, added))
    for _ in range(2):
        with opened(archive) as writer:
            assert writer.notices == []
    assert sql(archive, "SELECT value FROM later") == [(1,)]


def test_a_newer_state_is_refused_and_left_alone(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["one"])])
    sql(tmp_path, "DROP TABLE chunks")  # at the current version, this would be damage
    sql(tmp_path, "PRAGMA user_version = 99")
    before = (tmp_path / STATE).read_bytes()
    with pytest.raises(AfterpodError, match=r"version 99.*upgrade afterpod"), opened(tmp_path):
        pass
    assert (tmp_path / STATE).read_bytes() == before
