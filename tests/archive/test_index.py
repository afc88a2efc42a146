"""The types of index keys."""

import shutil

from afterpod.archive import layout
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import FileReader
from afterpod.records import Pod, Reference, encode_lines
from support import REPO
from support.scenes import ask
from support.writing import TIME, lines, opened

UID = "11111111-2222-3333-4444-555555555555"


def by_type(block):
    return [sorted(block.each_key(key_type)) for key_type in ("pod", "uid", "workload")]


def test_a_key_has_the_type_of_its_field_whatever_it_looks_like():
    owners = [Reference(kind="Job", name="Train", uid=UID)]
    common = {"time": TIME, "namespace": "ml", "message": "", "phase": "Running"}
    pod = Pod(**common, pod=UID, uid="plain", owners=owners)
    assert by_type(index.describe(0, encode_lines([pod]))) == [[UID], [UID, "plain"], ["job/train"]]
    only_a_uid = index.describe(0, encode_lines([Pod(**common, uid="plain")]))
    assert by_type(only_a_uid) == [[], ["plain"], []]
    assert only_a_uid.each_key() == ["plain"]


def test_the_writer_stores_the_types(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["one"], workload="job/x")])
    with FileReader(*layout.files(tmp_path)) as reader:
        assert [*map(by_type, reader.blocks)] == [[["train"], ["uid-of-train"], ["job/x"]]]


def test_an_index_of_the_first_release_shows_only_that_a_file_was_cut_short(tmp_path):
    root = shutil.copytree(REPO / "tests" / "archive" / "format-1", tmp_path / "archive")
    (file,) = layout.files_in(root, "job-backoff", "logs")
    with FileReader(file) as reader:
        assert reader.blocks == []
    file.path.write_bytes(b"".join(file.path.read_bytes().splitlines(keepends=True)[:-1]))
    verified = ask(root, "verify", status=1).stdout
    assert f"{file.path} is damaged" in verified
    assert "rebuilt the index of 3" in verified
