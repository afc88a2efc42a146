"""Tails of lines that never end, such as progress bars, and lines that were archived twice."""

import tracemalloc

import pytest

from afterpod.query.logs import tails
from support.scenes import Scene, ask

PIECE = "\r 50%|#####     |" * 1000


def bar(pod, pieces, at):
    for start in range(0, pieces, 10):
        pod.prints(*[PIECE] * 10, at=at + start / 1000, stream="stderr", partial=True)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 10])
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_tail_gives_long_lines_in_full(scene, monkeypatch, count, is_finished):
    monkeypatch.setattr(tails, "PARTIAL_CHARACTERS", 0)
    pod = scene.pod().start().prints("first", "second")
    bar(pod, 20, at=3)
    pod.prints("meanwhile", at=3.0055).prints("100%", at=4, stream="stderr")
    bar(pod, 20, at=5)
    if is_finished:
        pod.prints("", "Killed", at=6, stream="stderr")

    def printed(*args):
        return scene.ask("logs", "train", *args).stdout_bytes.removesuffix(b"\n").split(b"\n")

    assert printed("--tail", count) == printed()[-count:]


def test_why_does_not_hold_a_whole_progress_bar(scene, monkeypatch):
    monkeypatch.setattr(tails, "PARTIAL_CHARACTERS", 0)
    pod = scene.pod().start()
    bar(pod, 1500, at=2)
    pod.prints("", "RuntimeError: boom", at=5, stream="stderr").exit(1)
    scene.why("train")  # so that its imports are not counted
    tracemalloc.start()
    try:
        assert "RuntimeError: boom" in scene.ask("why", "train").stdout
        assert tracemalloc.get_traced_memory()[1] < 1500 * len(PIECE)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("args", [[], ["--tail", 3]])
@pytest.mark.parametrize(("again", "is_doubled"), [("b", True), ("c", False)])
def test_lines_that_a_restarted_writer_archived_again_get_a_hint(tmp_path, args, again, is_doubled):
    for texts in (["a", "b"], ["x", again]):
        with Scene(tmp_path) as scene:
            scene.pod().prints(*texts, uid="one")
    assert ("appear twice" in ask(tmp_path, "logs", "train", *args).stderr) == is_doubled
