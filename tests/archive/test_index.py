"""The types of index keys."""

from afterpod.archive import layout
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import FileReader
from afterpod.records import Pod, Reference, encode_lines
from support import REPO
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


def test_the_untyped_keys_of_the_first_release_are_told_apart_by_their_form():
    root = REPO / "tests" / "archive" / "format-1"
    for file in layout.files(root, ["job-backoff"]):
        with FileReader(file) as reader:
            [block] = reader.blocks
            assert by_type(block) == by_type(index.describe(0, reader.read_block(block)))
            assert all(by_type(block))
