"""A fault at every step of commit, rotation and compression, and then each line exactly once."""

import contextlib
import itertools
import sys

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import rewriter
from afterpod.archive.maintain.verifier import verify_all
from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.write.seen_chunks import chunk_key
from support.faults import Database, FaultyDisk, PowerCut
from support.product import records
from support.writing import lines, opened

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the faulty disk needs /proc")

CHUNKS = range(4)
# A file is then full after two chunks.
LIMITS = {"max_size": 20 * 300}


@pytest.fixture(autouse=True)
def database(monkeypatch):
    Database.install(monkeypatch)


def chunk(number):
    batch = lines("a", [f"a{number}-0", f"a{number}-1"])
    lines("b", [f"b{number}-0", f"b{number}-1"], batch=batch)
    batch.chunk, batch.positions = chunk_key("tag", b"%d" % number), {"offset": b"%d" % number}
    return batch


def work(writer, acknowledged, attempt=lambda step: step()):
    """As a sender does, it sends again whatever was not acknowledged."""
    for number in CHUNKS:
        if number not in acknowledged and chunk(number).chunk not in writer.seen_chunks:
            attempt(lambda: writer.commit([chunk(number)]))  # noqa: B023
        acknowledged.add(number)
    for file in list(layout.files(writer.root)):
        if file.number == 1:
            attempt(lambda: rewriter.compress(writer, file))  # noqa: B023


def check(root):
    wanted = [f"{folder}{number}-{line}" for folder in "ab" for number in CHUNKS for line in (0, 1)]
    assert [record["message"] for record in records(root, kind="log")] == wanted
    indexed = b""
    for file in layout.files(root):
        with FileReader(file) as reader:
            indexed += b"".join(
                data for _, data in reader.read(lambda block: "train" in block.each_key())
            )
    assert indexed.count(b"\n") == len(wanted)
    assert verify_all(layout.files(root), pytest.fail).records >= len(wanted)
    with opened(root) as writer:
        assert writer.positions("offset") == {"offset": b"3"}


@pytest.mark.parametrize("unsynced", ["lost", "zeroed", "torn", "kept"])
def test_a_power_cut_at_any_step(tmp_path, unsynced):
    for step in itertools.count():
        root, acknowledged = tmp_path / str(step), set()
        with pytest.MonkeyPatch.context() as patch:
            with contextlib.suppress(PowerCut), opened(root, **LIMITS) as writer:
                faulty = FaultyDisk(root, patch, step, PowerCut)
                work(writer, acknowledged)
            faulty.power_returns(unsynced)
        with opened(root, **LIMITS) as writer:
            work(writer, acknowledged)
        check(root)
        if not faulty.has_failed:
            break
    print(f"{step} steps")
    assert step > 80
    assert list(root.glob("a/*.gz"))


def test_an_io_error_at_any_step_is_survived(tmp_path):
    def twice(step):
        try:
            step()
        except OSError:
            step()

    for step in itertools.count():
        root = tmp_path / str(step)
        with pytest.MonkeyPatch.context() as patch, opened(root, **LIMITS) as writer:
            faulty = FaultyDisk(root, patch, step, OSError)
            work(writer, set(), twice)
        check(root)
        if not faulty.has_failed:
            break
    print(f"{step} steps")
    assert step > 50
