"""The run table saves work, and never changes an answer."""

import asyncio
import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from functools import partial

import pytest
from prometheus_client import REGISTRY

from afterpod.archive import layout
from afterpod.archive.write.committer import Committer
from afterpod.query.model import ListOptions, NotFoundError, Scope, Target
from afterpod.query.service import QueryService
from afterpod.runtime.tasks import until_first_ends
from afterpod.sources import table_upkeep
from afterpod.sources.table_upkeep import save_tables
from support import REPO
from support.cases import cases_in
from support.product import records
from support.replay import SCENARIOS
from support.scenes import Scene, ask, owner
from support.writing import bytes_read, ending, lines, opened

RECORDINGS = SCENARIOS.parent


def rows(root, **options):
    return list(QueryService([root], warn=pytest.fail).ls(None, Scope(), ListOptions(**options)))


def save(root):
    assert save_tables(root, layout.folders(root)) == []


def without_table(root):
    for path in root.glob(".afterpod/index/*/runs.sqlite"):
        path.rename(f"{path}.away")
    found = rows(root)
    for path in root.glob(".afterpod/index/*/runs.sqlite.away"):
        path.rename(path.with_suffix(""))
    return found


@pytest.fixture(scope="module")
def nightly(tmp_path_factory):
    root = tmp_path_factory.mktemp("nightly") / "archive"
    with Scene(root) as scene:
        for day in range(40):
            at, fails = day * 86400, day > 10
            job = scene.job(f"nightly-{day}", at, owned_by=owner("CronJob", "nightly", "batch/v1"))
            pod = job.pod(f"nightly-{day}-x", at).start(at + 1)
            pod.prints(f"KeyError: 'day {day}'", at=at + 2).exit(int(fails), at + 5)
            job.report("Failed" if fails else "Complete", at + 6)
    save(root)
    return root


def answers(root):
    asks = (
        "why cronjob/nightly -o json",
        "why cronjob/nightly --since 2026-01-05 --until 2026-02-01",
        "why nightly-12-x",
        "why node/node-1 -o json",
        "logs cronjob/nightly",
        "ls -o json",
        "ls cronjob/nightly --failed -o json",
        "ls --failed --since 2026-02-01 -o json",
    )
    results = [ask(root, *words.split()) for words in asks]
    return [(r.stdout + r.stderr).replace(str(root), "") for r in results]


def overwrite(path, at, data, keep_time=False):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)
    if keep_time:  # as a failing disk does
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def execute(path, statement):
    with sqlite3.connect(path) as db:
        db.execute(statement)
    db.close()


HARMS = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "no database": lambda path: path.write_text("something else\n" * 1000),
    "one name changed": lambda path: path.write_bytes(
        path.read_bytes().replace(b"ly-12", b"ly-99")
    ),
    "rows deleted": lambda path: execute(path, "DELETE FROM pods WHERE has_failed"),
    "another version": lambda path: execute(path, "UPDATE stamp SET version = 'later'"),
    "bad pages": lambda path: overwrite(path, 6 * 4096, b"\xff" * 40 * 4096, keep_time=True),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("harm", HARMS)
def test_no_damage_changes_an_answer(nightly, tmp_path, harm):
    expected = answers(nightly)
    assert json.loads(expected[0])["last_success"]["pod"] == "nightly-10-x"
    root = shutil.copytree(nightly, tmp_path / "archive")
    HARMS[harm](layout.table_path(root, "ml"))
    assert answers(root) == expected
    if harm != "a folder":
        with opened(root) as writer:
            writer.commit([lines("ml", ["hello"], "new")])
        save(root)
        execute(layout.table_path(root, "ml"), "SELECT * FROM pods")
        assert layout.table_path(root, "ml").stat().st_size > 10 * 4096


@pytest.mark.parametrize("group", ["controllers", "reports", "cluster"])
def test_a_table_that_grew_with_the_files_equals_a_new_one(tmp_path, group):
    """Each recording arrives in three parts: two are saved, and a reader applies the last."""
    folder = RECORDINGS / group
    inputs = [case / "input" for case in cases_in(folder)] or sorted(folder.glob("[a-z]*/"))
    whole, root = tmp_path / "whole", tmp_path / "growing"
    ask(whole, "import", *inputs)
    texts = {file: file.path.read_bytes().splitlines(True) for file in layout.files(whole)}
    for part in range(3):
        for file, own in texts.items():
            (root / file.folder).mkdir(parents=True, exist_ok=True)
            with (root / file.folder / file.name).open("ab") as stream:
                stream.writelines(own[len(own) * part // 3 : len(own) * (part + 1) // 3])
        assert rows(root) == without_table(root)
        if part < 2:
            save(root)
    assert rows(root) == rows(whole) != []


def test_rows_follow_a_nodes_event_an_expiry_and_late_lines(tmp_path):
    root = tmp_path / "archive"
    with Scene(root) as scene:
        scene.pod("old").start().exit(0)
    with Scene(root) as scene:
        scene.pod("drained", 100).start(101).delete(200)
        failed = scene.pod("failed", 100).start(101).exit(1, 110)
        scene.commit()
        save(root)
        before = rows(root)
        node = {"kind": "Node", "name": "node-1", "namespace": None}
        scene.event(node, "SpotInterrupted", "Spot interruption warning", 190, namespace="default")
        failed.prints("KeyError: 'late'", at=109)
    layout.files_in(root, "ml", "events")[0].path.unlink()
    assert [(row.pod, row.cause, row.diagnosis) for row in before] == [
        ("old", "succeeded", None),
        ("drained", "deleted", None),
        ("failed", "error", None),
    ]
    for _ in range(2):
        drained, failed = rows(root)
        assert (drained.cause, failed.diagnosis.line) == ("node-lost", "KeyError: 'late'")
        save(root)


def test_pages_neither_skip_nor_repeat_a_row(tmp_path):
    with Scene(tmp_path) as scene:
        for namespace in ("a", "b"):
            for number in range(7):
                scene.pod(f"pod-{number}", number // 3, namespace=namespace)
    for newest_first in (False, True):
        found, after = [], None
        while page := rows(tmp_path, limit=3, after=after, newest_first=newest_first):
            found, after = found + page, page[-1].position
        assert found == rows(tmp_path)[:: -1 if newest_first else 1]
        assert len(found) == 14


def test_it_keeps_to_the_folders_permissions_and_forgets_what_is_purged(nightly, tmp_path):
    root = shutil.copytree(nightly, tmp_path / "archive")
    path = layout.table_path(root, "ml")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert path.stat().st_gid == (root / "ml").stat().st_gid
    assert b"nightly-12-x" in path.read_bytes()
    ask(root, "purge", "job/nightly-12")
    assert not any(text in path.read_bytes() for text in (b"nightly-12", b"day 12"))
    assert len(rows(root)) == 39
    ask(root, "purge", "-n", "ml")
    assert not path.parent.exists()


def test_a_list_of_many_namespaces_keeps_few_files_open(tmp_path):
    with Scene(tmp_path) as scene:
        for number in range(30):
            scene.pod(namespace=f"team-{number}")
    save(tmp_path)
    before = len(os.listdir("/proc/self/fd"))
    listed = QueryService([tmp_path], warn=pytest.fail).ls(None, Scope())
    assert next(listed).namespace == "team-0"
    assert len(os.listdir("/proc/self/fd")) < before + 5


def test_a_name_that_is_not_text_is_only_not_found(nightly):
    service = QueryService([nightly], warn=pytest.fail)
    with pytest.raises(NotFoundError):
        service.why(Target("\udcff", "job"), Scope())
    assert list(service.ls(None, Scope(node="\udcff"))) == []


@pytest.mark.parametrize("release", ["format-1", "format-1-state/archive"])
def test_an_archive_of_an_earlier_release_gets_a_table(tmp_path, release):
    root = shutil.copytree(REPO / "tests" / "archive" / release, tmp_path / "archive")
    before = rows(root)
    assert {row.pod for row in before} == {each.get("pod") for each in records(root)} - {None}
    save(root)
    assert rows(root) == before


def with_upkeep(root, monkeypatch, script, **limits):
    """Runs the script beside a writer's upkeep. It gets functions to commit, and to await a row."""
    shortened = {"FIRST_PASS_SECONDS": 0.01, "PASS_SECONDS": 0.01, "BUSY_SHARE": 1}
    for name, value in (shortened | limits).items():
        monkeypatch.setattr(table_upkeep, name, value)

    async def stored(pod, namespace="ml"):
        async with asyncio.timeout(60):
            while not is_stored(root, pod, namespace):  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def main(writer):
        committer = Committer(writer)
        keeping = table_upkeep.keep_tables(committer, is_asked_often=True)
        await until_first_ends([committer.run(), keeping, script(committer.commit, stored)])

    with opened(root) as writer:
        writer.commit([lines(namespace, ["hello"], "first-pod") for namespace in ("ml", "web")])
        asyncio.run(main(writer))


def is_stored(root, pod, namespace="ml"):
    path = layout.table_path(root, namespace)
    return path.exists() and pod.encode() in path.read_bytes()


@pytest.mark.parametrize("limit", [{"CPU_SHARE": 1}, {"FULL_PASS_SECONDS": 0.2, "CPU_SHARE": 0}])
def test_a_running_writer_adds_lines_once_that_is_cheap_or_due(tmp_path, monkeypatch, limit):
    async def script(commit, stored):
        await stored("first-pod")
        await commit(lines("ml", ["hello"], "second-pod"))
        await stored("second-pod")

    with_upkeep(tmp_path, monkeypatch, script, **limit)
    assert [row.pod for row in rows(tmp_path)] == ["first-pod", "second-pod", "first-pod"]


def test_a_writer_adds_endings_sooner_than_lines(tmp_path, monkeypatch):
    async def script(commit, stored):
        await stored("first-pod", "web")
        await commit(lines("ml", ["hello"], "second-pod"))
        for pod in ("third-pod", "fourth-pod"):
            await commit(ending("web", pod, uid=pod))
            await stored(pod, "web")

    with_upkeep(tmp_path, monkeypatch, script, CPU_SHARE=0)
    assert not is_stored(tmp_path, "second-pod")
    assert "second-pod" in {row.pod for row in rows(tmp_path)}


def test_an_idle_writer_spends_no_time_on_its_tables(tmp_path, monkeypatch):
    spent = partial(REGISTRY.get_sample_value, "afterpod_run_table_cpu_seconds_total")

    async def script(commit, stored):
        before = spent()
        await commit(ending("ml", "second-pod", uid="second-pod"))
        await stored("second-pod")
        seen = None
        async with asyncio.timeout(60):
            while seen != spent() or seen == before:
                seen = spent()
                await asyncio.sleep(0.5)
        assert seen > before

    with_upkeep(tmp_path, monkeypatch, script, CPU_SHARE=0)


def test_a_writer_rests_between_namespaces(tmp_path, monkeypatch):
    async def script(_, stored):
        await stored("first-pod")
        await asyncio.sleep(0.5)

    with_upkeep(tmp_path, monkeypatch, script, BUSY_SHARE=1e-9)
    assert not is_stored(tmp_path, "first-pod", "web")


def test_a_folder_that_its_group_may_not_read_has_a_private_table(nightly, tmp_path):
    root = shutil.copytree(nightly, tmp_path / "archive")
    (root / "ml").chmod(0o700)
    save(root)
    status = layout.table_path(root, "ml").stat()
    assert stat.S_IMODE(status.st_mode) == 0o600
    save(root)
    assert layout.table_path(root, "ml").stat().st_ino == status.st_ino


def test_a_full_pass_removes_the_table_of_a_folder_that_was_deleted_by_hand(nightly, tmp_path):
    root = shutil.copytree(nightly, tmp_path / "archive")
    shutil.rmtree(root / "ml")
    assert save_tables(root, table_upkeep.all_folders(root)) == []
    assert not layout.table_path(root, "ml").exists()


def test_expired_rows_leave_the_file_without_a_copy_of_it_in_memory(nightly, tmp_path):
    root = shutil.copytree(nightly, tmp_path / "archive")
    with Scene(root) as scene:
        kept = scene.pod("kept", 50 * 86400).start(50 * 86400 + 1)
        for number in range(500):
            kept.event("Note", f"{number} {'x' * 900}", 50 * 86400 + 2)
    save(root)
    path = layout.table_path(root, "ml")
    status = path.stat()
    execute(path, "CREATE TABLE ballast AS SELECT zeroblob(1000000) FROM pods")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for file in layout.files_in(root, "ml", "events")[:-1] + layout.files_in(root, "ml", "logs"):
        file.path.unlink()
    script = (
        "import sqlite3, sys, pathlib; from afterpod.sources.table_upkeep import save_tables;"
        "sqlite3.connect(':memory:').execute('PRAGMA hard_heap_limit = 20000000');"
        "assert save_tables(pathlib.Path(sys.argv[1]), ['ml']) == []"
    )
    subprocess.run([sys.executable, "-c", script, root], check=True)  # the limit is for good
    assert path.stat().st_size > 40_000_000
    assert b"nightly-12" not in path.read_bytes()
    assert (path.stat().st_mode, path.stat().st_gid) == (status.st_mode, status.st_gid)
    assert [row.pod for row in rows(root)] == ["kept"]
    [events] = layout.files_in(root, "ml", "events")
    assert bytes_read(lambda: rows(root)) < events.path.stat().st_size / 2  # the table is in use


def test_another_users_table_is_taken_over_once_no_writer_keeps_it(nightly, tmp_path, monkeypatch):
    root = shutil.copytree(nightly, tmp_path / "archive")
    with opened(root) as writer:
        writer.commit([lines("ml", ["hello"], "new-pod")])
    path, access = layout.table_path(root, "ml"), os.access
    theirs = path.read_bytes()
    # As root, which may write anything, only this can show another user's file.
    monkeypatch.setattr(os, "access", lambda file, mode: mode != os.W_OK and access(file, mode))
    save(root)
    assert path.read_bytes() == theirs
    monkeypatch.setattr("afterpod.runs.table.ABANDONED_SECONDS", 0)
    save(root)
    assert b"new-pod" in path.read_bytes()
