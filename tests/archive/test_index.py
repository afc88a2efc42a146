"""The types of index keys, and the index of a compressed file."""

import gzip
import os
import shutil

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import rewriter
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


@pytest.mark.parametrize("damage", ["none", "edited", "zeroed"])
def test_a_compressed_file_has_the_index_that_reading_it_gives(tmp_path, damage):
    with opened(tmp_path) as writer:
        # Blocks that are full, too long, and cut short by an idle spell.
        for number, count in enumerate([300, 3000, 2, 3, 400, 1, 500, 7]):
            writer.commit([lines("team", ["x" * 1000] * count, pod=f"train-{number}")])
            writer.finish_idle_files(-1)
        (file,) = layout.files(tmp_path)
        text, before = file.path.read_bytes(), file.path.stat()
        if damage != "none":
            text = text.replace(b"train-4", b"other-4" if damage == "edited" else bytes(7), 1)
            file.path.write_bytes(text)
        if damage == "zeroed":  # by the disk, so its date stays
            os.utime(file.path, ns=(before.st_atime_ns, before.st_mtime_ns))
        rewriter.compress(writer, file)
    assert gzip.decompress(file.other_form.path.read_bytes()) == text
    with FileReader(file) as reader:
        assert reader.blocks == rewriter.rebuild_index(reader)
        assert max(block.length for block in reader.blocks) < 3 * index.BLOCK_BYTES
