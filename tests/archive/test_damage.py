"""Files that were cut, overwritten in part, or left in two forms by a repeated backup."""

import json
import shutil

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import rewriter
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from support.scenes import Scene, ask, compress

TEXTS = [f"{number} {'x' * 200}" for number in range(3000)]


def prints(scene, pods, numbers):
    for start in numbers[::100]:
        for pod in pods:
            pod.prints(*TEXTS[start : start + 100], at=2 + start / 1000)
    scene.commit()


@pytest.fixture
def archive(tmp_path):
    """A sealed pod and a bystander, whose lines share every block."""
    with Scene(tmp_path / "archive") as scene:
        pods = [scene.pod(name).start() for name in ("train", "other")]
        prints(scene, pods, range(len(TEXTS)))
        pods[0].exit(1).seal(len(TEXTS))
    return scene.root


def first_log_file(root):
    file = next(file for file in layout.files(root) if file.family == "logs")
    with FileReader(file) as reader:
        return file, reader.blocks


def printed(root, pod="train"):
    return ask(root, "logs", pod).stdout.splitlines()


def status(root):
    return json.loads(ask(root, "why", "train", "-o", "json").stdout)["pods"][0]["logs"]


def overwrite(file, at):
    with file.path.open("r+b") as stream:
        stream.seek(at)
        stream.write(b"\xff" * 16)


@pytest.mark.parametrize(
    ("is_compressed", "length"),
    [
        (False, lambda blocks, data: blocks[2].at),
        (False, lambda blocks, data: data.rindex(b"\n", 0, -1) + 1),
        (False, lambda blocks, data: data.index(b"\n") + 1),
        (False, lambda blocks, data: 0),
        (True, lambda blocks, data: blocks[2].at),
        (True, lambda blocks, data: 0),
    ],
)
def test_a_cleanly_cut_file_is_reported_until_its_index_is_deleted(archive, is_compressed, length):
    if is_compressed:
        compress(archive)
    file, blocks = first_log_file(archive)
    data = file.path.read_bytes()
    file.path.write_bytes(data[: length(blocks, data)])
    for _ in range(2):
        assert f"{file.path} is damaged" in ask(archive, "verify", status=1).stdout
    assert "shorter than when it was indexed" in ask(archive, "logs", "other").stderr
    with FileReader(file) as reader, pytest.raises(DamagedFileError):
        rewriter.rebuild_index(reader)  # as a writer would, which would erase the evidence
    file.index_path.unlink()
    ask(archive, "verify")


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize(("member", "place"), [(0, 0.5), (1, 0), (1, 0.5), (1, 1), (-1, 0.5)])
def test_a_damaged_member_costs_only_its_own_lines(archive, member, place, has_index):
    compress(archive)
    file, blocks = first_log_file(archive)
    with FileReader(file) as reader:
        lost = [json.loads(line) for line in reader.read_block(blocks[member]).splitlines()]
    overwrite(file, blocks[member].at + int(place * (blocks[member].size - 16)))
    if not has_index:
        file.index_path.unlink()

    def intact(pod):
        gone = {record["message"] for record in lost if record["pod"] == pod}
        return [text for text in TEXTS if text not in gone]

    assert printed(archive) == intact("train")
    assert file.name in ask(archive, "logs", "other").stderr
    assert status(archive) == ("complete" if intact("train") == TEXTS else "incomplete")
    assert file.name in ask(archive, "purge", "other", status=1).stderr
    assert printed(archive) == intact("train")
    assert "other" not in ask(archive, "logs", "-n", "ml", "-o", "json").stdout
    assert file.name in ask(archive, "verify", status=1).stdout


def test_purge_goes_on_after_a_file_that_it_cannot_read(archive):
    compress(archive)
    file, _ = first_log_file(archive)
    file.path.write_bytes(b"not gzip")
    with Scene(archive) as scene:
        scene.pod().prints("a secret")
    assert file.name in ask(archive, "purge", "train", status=1).stderr
    assert not [path for path in archive.glob("ml/*") if b"secret" in path.read_bytes()]


def test_after_verify_has_seen_bit_rot_the_pod_is_not_complete(archive):
    file, _ = first_log_file(archive)
    shutil.copy2(file.path, dated := archive.parent / "dated")
    overwrite(file, 300)
    shutil.copystat(dated, file.path)
    ask(archive, "verify", status=1)
    assert status(archive) == "incomplete"


@pytest.mark.parametrize("spelling", ["jobs/train", "job.batch/train", "Job/train"])
def test_purge_takes_the_spellings_that_queries_take(tmp_path, spelling):
    with Scene(tmp_path) as scene:
        scene.pod("train-0").prints("a secret", workload="job/train")
    assert "secret" in ask(tmp_path, "logs", spelling).stdout
    assert "removed 1 records" in ask(tmp_path, "purge", spelling).stdout


@pytest.fixture
def backup(tmp_path):
    """Taken twice onto one copy: while a file was open, and after it was compressed."""
    root, copy = tmp_path / "archive", tmp_path / "copy"
    with Scene(root) as scene:
        pod = scene.pod().start()
        prints(scene, [pod], range(1000))
        shutil.copytree(root, copy)
        prints(scene, [pod], range(1000, len(TEXTS)))
    compress(root)
    shutil.copytree(root, copy, dirs_exist_ok=True)
    return copy


@pytest.mark.parametrize("has_index", [False, True])
def test_a_stale_plain_file_neither_hides_nor_overwrites_its_gz(backup, has_index):
    if not has_index:
        shutil.rmtree(backup / ".afterpod")
    assert printed(backup) == TEXTS
    file, _ = first_log_file(backup)
    with Scene(backup) as scene:
        rewriter.compress(scene.writer, file.other_form)
        rewriter.remove_stale_form(file)
    assert list(backup.glob("ml/*.logs.*")) == [file.path]
    assert printed(backup) == TEXTS


def test_an_unfinished_gz_does_not_hide_its_plain_file(archive):
    file, _ = first_log_file(archive)
    text = file.path.read_bytes()
    compress(archive)
    file.path.write_bytes(text)
    file.other_form.path.write_bytes(file.other_form.path.read_bytes()[:-3000])
    assert printed(archive) == TEXTS
    rewriter.remove_stale_form(file)
    assert list(archive.glob("ml/*.logs.*")) == [file.path]


def test_purge_leaves_nothing_in_a_stale_plain_file(backup):
    ask(backup, "purge", "train")
    assert not list(backup.glob("ml/*.logs.*"))
