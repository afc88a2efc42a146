"""Followers miss no record when a file is replaced, or cannot be read for a moment."""

import contextlib
import errno
import os

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import purger, rewriter
from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.write.batch import Batch
from afterpod.query.archives import Access, Archives
from afterpod.query.growth import GrowthTracker
from afterpod.query.loader import Loader
from afterpod.query.model import Scope, Target
from afterpod.records import End
from support.writing import TIME, lines, opened


def purge(root, pod):
    assert list(purger.purge(root, purger.PurgeSelection("ml", {f"uid-of-{pod}"}), False))


def end(pod):
    batch = Batch()
    own = {"namespace": "ml", "pod": pod, "uid": f"uid-of-{pod}", "workload": "job/train"}
    batch.add_records([End(time=TIME, message="over", phase="Failed", cause="error", **own)])
    return batch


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
    archives = Archives(Scope(), Access((tmp_path,)), pytest.fail)
    growth = GrowthTracker(archives, "logs")
    with opened(tmp_path) as writer:
        writer.commit([lines("ml", ["old"] * 5, pod) for pod in ("a", "b", "train")])
        growth.advance()
        writer.commit([lines("ml", ["one", "two"])])
        with keeping_its_inode(tmp_path, "logs"):
            purge(tmp_path, "a")
            if second == "purge":
                purge(tmp_path, "b")
            else:
                rewriter.compress(writer, layout.files_in(tmp_path, "ml", "logs")[0])
    ((file, start, _),) = growth.advance()
    with FileReader(file) as reader:
        text = b"".join(data for _, data in reader.read())
    assert text[start:] == b"".join(text.splitlines(keepends=True)[-2:])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_team_may_read_what_a_purge_has_moved(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("ml", ["old"], pod) for pod in ("a", "train")])
    os.chown(tmp_path / "ml", -1, 4242)
    purge(tmp_path, "a")
    assert layout.files_in(tmp_path, "ml")[0].purged_ranges_paths[0].stat().st_gid == 4242


def test_a_follower_says_so_if_it_cannot_tell_what_a_purge_has_moved(tmp_path):
    warnings = []
    growth = GrowthTracker(Archives(Scope(), Access((tmp_path,)), warnings.append), "logs")
    with opened(tmp_path) as writer:
        writer.commit([lines("ml", ["old"], pod) for pod in ("a", "train")])
    ((file, _, _),) = growth.advance()
    purge(tmp_path, "a")
    file.purged_ranges_paths[0].write_text("damaged")
    growth.advance()
    path = file.purged_ranges_paths[0]
    assert warnings == [f"cannot read {path}, so some new records may be left out"]


@pytest.fixture
def follower(tmp_path):
    archives = Archives(Scope(), Access((tmp_path,)), lambda _: None)
    growth = GrowthTracker(archives, "events")
    loader = Loader(archives, Target("train", "job"))
    return lambda: [record.pod for record in loader.load(growth.advance()).records]


def test_purged_records_are_forgotten(tmp_path, follower):
    with opened(tmp_path) as writer:
        writer.commit([end("a"), end("b"), end("c")])
    assert follower() == ["a", "b", "c"]
    with keeping_its_inode(tmp_path, "events"):
        purge(tmp_path, "a")
        purge(tmp_path, "b")
    assert follower() == ["c"]


def test_a_record_is_read_again_after_an_error(tmp_path, follower, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with opened(tmp_path) as writer:
        writer.commit([end("a")])
        assert follower() == ["a"]
        writer.commit([end("b")])
        with monkeypatch.context() as patch:
            patch.setattr(FileReader, "read", fail)
            assert follower() == ["a"]
        assert follower() == ["a", "b"]
