"""`complete` means that each line is here, and the index proves it without reading them."""

import shutil
from functools import partial

import pytest

from afterpod.archive.layout import Stream
from afterpod.loglines import checksum_of
from afterpod.query.model import Scope, Target
from afterpod.query.service import QueryService
from afterpod.records import Seal
from support.writing import bytes_read

STEP = 0.001
RELAYED = {"via": ("0123456789abcdef",)}


def prints(pod, numbers, step=STEP):
    for number in numbers:
        pod.prints(f"line {number}", at=2 + number * step)


def seal(pod, lines, step=STEP, with_checksum=False, summed_from=0, **more):
    times = [pod.scene.time(2 + number * step).encode() for number in range(summed_from, lines)]
    run = {"namespace": pod.namespace, "pod": pod.name, "uid": pod.uid, "container": "main"}
    more |= {"lines": lines, "checksum": checksum_of(times) if with_checksum else None}
    pod.scene.add(Seal(time=pod.scene.time(20), message="", restart=0, **run, **more))


def status(scene):
    """The pod's status, which must be the same with and without the index."""
    scene.commit()
    scene.writer.finish_idle_files(0)
    indexed = scene.why("train")["pods"][0]
    shutil.rmtree(scene.root / ".afterpod/index/ml")
    assert scene.why("train")["pods"][0] == indexed
    return indexed["logs"]


@pytest.mark.parametrize("with_checksum", [False, True])
@pytest.mark.parametrize(
    ("arrivals", "wanted"),
    [
        ([range(100)], "complete"),
        ([range(50, 100), range(50)], "complete"),
        ([range(0, 100, 2), range(1, 100, 2)], "complete"),
        ([range(100), range(30, 60)], "complete"),
        ([range(50, 100), range(50, 100)], "incomplete"),
        ([range(99), [7]], "incomplete"),
        ([range(1, 100), range(98, 1, -1)], "incomplete"),
        ([range(99), [98]], "unverified"),  # or it was printed twice, and the last line is late
    ],
)
def test_copies_do_not_count_toward_a_seal(scene, arrivals, wanted, with_checksum):
    pod = scene.pod().start().exit(1)
    for numbers in arrivals:
        prints(pod, numbers)
    seal(pod, 100, with_checksum=with_checksum, **RELAYED)
    assert status(scene) == wanted


@pytest.mark.parametrize("extra", [50, 80])
def test_another_collectors_lines_do_not_stand_in_for_lost_ones(scene, extra):
    pod = scene.pod().start().exit(1)
    prints(pod, range(50))
    pod.prints(*(f"line {number}" for number in range(extra)), at=3)
    seal(pod, 100, with_checksum=True, **RELAYED)
    assert status(scene) == "unverified"


def test_copies_do_not_close_the_gap_of_a_deleted_file(scene):
    pod = scene.pod().start().exit(1)
    prints(pod, [*range(50, 100)] * 2, step=0)
    seal(pod, 100)
    period = {"from_": scene.time(2), "to": scene.time(3)}
    scene.gap("unsent", 30, pods=["train"], files="logs", **period)
    assert status(scene) == "incomplete"


def test_a_copy_does_not_stand_in_for_a_damaged_line(scene):
    pod = scene.pod().start().exit(1)
    prints(pod, [*range(100), 99])
    seal(pod, 100)
    scene.commit()
    scene.writer.finish_idle_files(0)
    shutil.rmtree(scene.root / ".afterpod/index/ml")
    [path] = scene.root.glob("ml/*.logs.jsonl")
    path.write_bytes(path.read_bytes().replace(b"line 50", b"\xff" * 7))
    assert scene.why("train")["pods"][0]["logs"] == "unverified"


@pytest.mark.parametrize("afterwards", ["nothing", "append", "index", "close"])
def test_lines_that_are_overwritten_in_the_open_file_are_missed(scene, afterwards):
    pod = scene.pod().start().exit(1)
    pod.prints(*["x" * 200] * 2000, at=2, step=STEP)
    scene.commit()
    scene.pod("other").prints("not yet indexed")
    seal(pod, 2000, with_checksum=True)
    scene.commit()
    assert scene.why("train")["pods"][0]["logs"] == "complete"
    with next(scene.root.glob("ml/*.logs.jsonl")).open("r+b") as file:
        file.seek(10_000)
        file.write(bytes(4000))
    if afterwards != "nothing":
        scene.pod("later").prints("more")
        scene.commit()
    if afterwards == "index":
        scene.writer.finish_idle_files(0)
    if afterwards == "close":
        with scene.writer.commits_paused():
            scene.writer.close_file(Stream("ml", "logs"))
    assert scene.why("train")["pods"][0]["logs"] == "incomplete"


@pytest.mark.parametrize(("first", "wanted"), [(0, "complete"), (1, "incomplete")])
def test_a_seal_whose_checksum_begins_at_an_upgrade_is_accepted(scene, first, wanted):
    pod = scene.pod().start().exit(1)
    prints(pod, range(first, 60))
    scene.commit()
    with scene.writer.commits_paused():
        scene.writer.close_file(Stream("ml", "logs"))
    prints(pod, range(60, 100))
    seal(pod, 100, with_checksum=True, summed_from=60)
    assert status(scene) == wanted


@pytest.mark.parametrize(
    ("sealed", "wanted"),
    [({"with_checksum": True, **RELAYED}, "complete"), ({}, "complete"), (RELAYED, "unverified")],
)
def test_identical_lines_of_one_write_as_cri_o_stamps_them(scene, sealed, wanted):
    pod = scene.pod().start().prints("a", "", "", "b", step=0).exit(1)
    seal(pod, 4, step=0, **sealed)
    assert status(scene) == wanted


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(("step", "with_checksum"), [(STEP, False), (0, True)])
def test_the_proof_does_not_read_the_log(scene, step, with_checksum, is_open):
    pod = scene.pod().start().exit(0)
    for start in range(0, 9000, 1000):
        pod.prints(*["x" * 200] * 1000, at=2 + start * step, step=step)
    seal(pod, 9000, step, with_checksum, **RELAYED)
    scene.commit()
    if is_open:
        scene.pod("other").prints("not yet indexed")
        scene.commit()
    else:
        with scene.writer.commits_paused():
            scene.writer.close_file(Stream("ml", "logs"))
    why = partial(QueryService([scene.root], warn=pytest.fail).why, Target("train"), Scope())
    assert why().answer.pods[0].logs == "complete"
    [path] = scene.root.glob("ml/*.logs.jsonl")
    assert bytes_read(why) < path.stat().st_size / 2
