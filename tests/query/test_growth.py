"""Followers miss no record when a file is replaced, or cannot be read for a moment."""

import contextlib
import errno
import os
from pathlib import Path

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import purger, rewriter
from afterpod.archive.read.file_reader import FileReader
from afterpod.query.model import LogOptions, Scope, Target, WaitOptions
from afterpod.query.service import QueryService
from support.scenes import Scene, ask
from support.writing import lines, opened


def purge(root, uid):
    assert list(purger.purge(root, purger.PurgeSelection("ml", {uid}), False))


def following(root, warn=pytest.fail, target=None):
    """Give a function that returns the lines up to the next poll."""
    service = QueryService([root], warn=warn)
    batches = service.logs(target, Scope(), LogOptions(follow=True)).batches

    def so_far():
        found = [line.message for line in next(batches).lines]
        while (batch := next(batches)).lines or batch.cursor != "":
            found += [line.message for line in batch.lines]
        return found

    return so_far


@contextlib.contextmanager
def keeping_its_inode(root, family):
    """On ext4 the second replacement of a file usually gets the first inode. Make sure of it."""
    (root / "link").hardlink_to(layout.files_in(root, "ml", family)[0].path)
    yield
    path = layout.files_in(root, "ml", family)[0].path
    (root / "link").write_bytes(path.read_bytes())
    (root / "link").replace(path)


@pytest.mark.parametrize("second", ["purge", "compression"])
def test_new_lines_are_found_after_two_replacements(tmp_path, second):
    with opened(tmp_path) as writer:
        writer.commit([lines("ml", ["old"] * 5, pod) for pod in ("a", "b", "train")])
        so_far = following(tmp_path)
        assert so_far() == ["old"] * 15
        writer.commit([lines("ml", ["one", "two"])])
        with keeping_its_inode(tmp_path, "logs"):
            purge(tmp_path, "uid-of-a")
            if second == "purge":
                purge(tmp_path, "uid-of-b")
            else:
                rewriter.compress(writer, layout.files_in(tmp_path, "ml", "logs")[0])
    assert so_far() == ["one", "two"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_team_may_read_what_a_purge_has_moved(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("ml", ["old"], pod) for pod in ("a", "train")])
    os.chown(tmp_path / "ml", -1, 4242)
    purge(tmp_path, "uid-of-a")
    assert layout.files_in(tmp_path, "ml")[0].purged_ranges_paths[0].stat().st_gid == 4242


def test_a_follower_says_so_if_it_cannot_tell_what_a_purge_has_moved(tmp_path):
    warnings = []
    with opened(tmp_path) as writer:
        writer.commit([lines("ml", ["old"], pod) for pod in ("a", "train")])
    so_far = following(tmp_path, warnings.append)
    so_far()
    purge(tmp_path, "uid-of-a")
    path = layout.files_in(tmp_path, "ml")[0].purged_ranges_paths[0]
    path.write_text("damaged")
    so_far()
    assert warnings == [f"cannot read {path}, so some new records may be left out"]


def test_following_a_pod_opens_only_its_file_and_the_newest(tmp_path, monkeypatch):
    for day in range(20):
        with Scene(tmp_path) as scene:
            scene.pod(f"pod-{day}", day * 86400).prints("text", at=day * 86400)
    ask(tmp_path, "verify")
    opened_files, real = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened_files.add(p) or real(p, *a, **k))
    assert following(tmp_path, target=Target("pod-9"))() == ["text"]
    assert len([path for path in opened_files if path.name.endswith(".logs.jsonl")]) == 2


def waiting(scene):
    """Give a Job with three pods, and a wait for it that has read them."""
    job = scene.job()
    pods = [job.pod(name).start().exit(0) for name in "abc"]
    scene.commit()
    service = QueryService([scene.root], warn=lambda _: None)
    updates = service.wait(Target("train", "job"), Scope(), WaitOptions())
    assert next(updates).result is None
    return job, pods, updates


def pods_in_the_end(updates):
    *_, last = updates
    return [pod.pod for pod in last.result.report.answer.pods]


def test_purged_records_are_forgotten(scene):
    job, pods, updates = waiting(scene)
    with keeping_its_inode(scene.root, "events"):
        purge(scene.root, pods[0].uid)
        purge(scene.root, pods[1].uid)
    job.report("Complete", 20)
    scene.commit()
    assert pods_in_the_end(updates) == ["c"]


def test_a_record_is_read_again_after_an_error(scene, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    job, _, updates = waiting(scene)
    job.pod("d", 1).start(2).exit(0)
    job.report("Complete", 20)
    scene.commit()
    with monkeypatch.context() as patch:
        patch.setattr(FileReader, "read", fail)
        assert next(updates).result is None
    assert pods_in_the_end(updates) == ["a", "b", "c", "d"]
