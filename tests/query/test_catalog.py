"""The catalog saves opening files, and never changes an answer."""

import stat
from array import array

import pytest

from afterpod.archive import layout
from afterpod.archive.read import catalog
from afterpod.archive.read.file_reader import FileReader
from afterpod.query.archives import Access, Archives
from afterpod.query.growth import GrowthTracker
from afterpod.query.model import LogOptions, NotFoundError, Scope, Target
from afterpod.query.service import QueryService
from afterpod.runs.keys import Keys
from support.product import Daemon, afterpod, eventually, free_port
from support.writing import backdate, ending, lines, opened

FOLDERS = ("ml", "web")
SINCE = Scope(since="2026-01-02T00:00:00.000000000Z")


@pytest.fixture
def root(tmp_path):
    for day in range(1, 4):
        with opened(tmp_path) as writer:
            for folder in FOLDERS:
                pod = f"{folder}-{day}"
                writer.commit([ending(folder, pod), lines(folder, [f"from {pod}"], pod)])
    backdate(tmp_path, "2020-01-01")
    for folder in FOLDERS:
        catalog.update(tmp_path, folder)
    return tmp_path


def catalogs(root):
    paths = sorted(root.glob(".afterpod/index/*/*.catalog"))
    assert paths
    return paths


def answers(root, pod="ml-2"):
    service = QueryService([root], warn=pytest.fail)
    logs = service.logs(Target(pod), Scope(), LogOptions())
    return (
        service.why(Target(pod), Scope()),
        [line for batch in logs.batches for line in batch.lines],
        service.ls(None, Scope()),
        service.ls(None, SINCE, only_failed=True),
    )


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-3]),
        lambda path: path.write_bytes(path.read_bytes()[:-8] + bytes(8)),
        lambda path: path.chmod(0),
    ],
)
def test_answers_are_the_same_without_it(root, harm):
    before = answers(root)
    assert [line.message for line in before[1]] == ["from ml-2"]
    for path in catalogs(root):
        harm(path)
    assert answers(root) == before


def test_only_the_files_of_the_answer_are_opened(root, monkeypatch):
    files, real = set(), FileReader._open
    monkeypatch.setattr(FileReader, "_open", lambda r, file: (files.add(file), real(r, file)))
    service = QueryService([root], warn=pytest.fail)
    assert service.ls(None, SINCE) == []
    assert not files
    service.why(Target("ml-2"), Scope())
    assert {(file.folder, file.number) for file in files} == {("ml", 2)}


def test_a_file_that_changed_since_is_read(root):
    file = layout.files_in(root, "ml", "events")[0]
    with file.path.open("ab") as stream:
        stream.write(file.path.read_bytes().replace(b"ml-1", b"late"))
    assert QueryService([root], warn=pytest.fail).why(Target("late"), Scope())


def test_a_follower_reads_what_is_added_to_a_file_that_it_had_ruled_out(root):
    archives, keys = Archives(Scope(), Access((root,)), pytest.fail), Keys(["late"])
    growth = GrowthTracker(archives, "events")
    assert not list(archives.records(growth.advance(), keys))
    file = layout.files_in(root, "ml", "events")[0]
    with file.path.open("ab") as stream:
        stream.write(file.path.read_bytes().replace(b"ml-1", b"late"))
    assert {each.record.pod for each in archives.records(growth.advance(), keys)} == {"late"}


@pytest.mark.parametrize("others", [0, 500])
@pytest.mark.parametrize("key", [b"train-0", b"x" * 36, b"job/train"])
def test_an_entry_is_found_by_each_of_its_keys(key, others):
    own = catalog.hashes_of([key, *(b"%d" % n for n in range(50)), b"y" * 36])
    entry = catalog.Entry(0, 0, "", "", array("I", sorted(own.each)).tobytes())
    absent = [b"absent", *(b"other-%d" % n for n in range(others))]
    assert entry.may_have(catalog.hashes_of([key, *absent]))
    assert not entry.may_have(catalog.hashes_of(absent))


def test_a_running_writer_makes_it(root):
    expected = {path: path.read_bytes() for path in catalogs(root) if path.stem == "events"}
    for path in catalogs(root):
        path.unlink()
    with Daemon(root, "--no-cluster", "--max-age=0", f"--listen=127.0.0.1:{free_port()}"):
        eventually(lambda: all(path.exists() for path in expected))
    assert {path: path.read_bytes() for path in expected} == expected


def test_it_has_no_names_and_keeps_to_the_folders_permissions(root):
    for path in catalogs(root):
        assert b"ml-2" not in path.read_bytes()
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        assert path.stat().st_gid == (root / path.parent.name).stat().st_gid
    with pytest.raises(NotFoundError):
        QueryService([root], ["web"], warn=pytest.fail).why(Target("ml-2"), Scope())


def test_purge_removes_its_entries_and_verify_restores_it(root):
    def entries():
        return catalog.load(root, layout.Stream("ml", "events")).values()

    purged = catalog.hashes_of([b"ml-2"])
    assert any(entry.may_have(purged) for entry in entries())
    afterpod("purge", "ml-2", "--archive", root)
    assert not any(entry.may_have(purged) for entry in entries())
    afterpod("purge", "-n", "web", "--archive", root)
    assert not layout.index_folder(root, "web").exists()
    for path in catalogs(root):
        path.unlink()
    afterpod("verify", "--archive", root)
    assert any(entry.may_have(catalog.hashes_of([b"ml-1"])) for entry in entries())
