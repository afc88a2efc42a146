"""A followed log continues from any of its cursors, with no line lost or repeated."""

import pytest

from afterpod.archive.maintain import purger
from afterpod.query import growth
from afterpod.query.logs import reader
from afterpod.query.model import LogOptions, Scope, Target
from afterpod.query.service import QueryService
from afterpod.runtime.errors import UsageError
from support.scenes import Scene, compress

PADDING = "x" * 2000  # so that a few hundred lines fill several blocks


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(growth, "POLL_SECONDS", 0)
    monkeypatch.setattr(growth, "BUSY_SHARE", 1e9)
    monkeypatch.setattr(reader, "BATCH_LINES", 50)


def follow(*roots, resume=None, **options):
    service = QueryService(roots, warn=pytest.fail)
    options = LogOptions(follow=True, **options)
    return service.logs(Target("train", "job"), Scope(), options, resume).batches


def read(batches, idle=25):
    """The batches up to some in a row that bring nothing."""
    found, quiet = [], 0
    while quiet < idle:
        found.append(batch := next(batches))
        quiet = 0 if batch.lines or batch.cursor else quiet + 1
    return found


def texts(batches):
    return [line.message.removesuffix(PADDING) for b in batches for line in b.lines if line]


def burst(pod, name, at, step=0):
    pod.prints(*(f"{name} {n} {PADDING}" for n in range(150)), at=at, step=step)


@pytest.mark.parametrize(
    "options",
    [{}, {"tail": 20}, {"grep": "7 x|long line"}, {"grep": "long|149", "context_lines": 2}],
)
def test_every_cursor_continues_exactly(scene, options):
    job = scene.job()
    first, second = job.pod("a").start(), job.pod("b").start()
    for pod, name in ((first, "tied"), (second, "also tied"), (first, "still tied")):
        burst(pod, name, at=50)
        scene.commit()
    live = follow(scene.root, **options)
    batches = read(live)
    first.prints("one ", "long ", at=60, partial=True)
    burst(second, "between the pieces", at=61, step=0.1)
    scene.commit()
    burst(second, "late", at=3, step=0.1)
    first.prints("line", at=90)
    scene.commit()
    batches += read(live)
    job.pod("c", 70).start(70).prints("a new pod with a long line", at=71)
    scene.commit()
    batches += read(live)
    assert {"one long line", "a new pod with a long line"} <= set(texts(batches))
    cursors = [at for at, batch in enumerate(batches) if batch.cursor]
    assert len(cursors) > 3
    for at in cursors:
        rest = read(follow(scene.root, resume=batches[at].cursor, **options))
        assert sorted(texts(rest)) == sorted(texts(batches[at + 1 :]))


def test_it_gets_what_arrived_meanwhile_after_compression_and_a_purge(tmp_path):
    with Scene(tmp_path) as scene:
        other = scene.pod("other").start().prints(PADDING)
        job = scene.job()
        pod = job.pod("a").start().prints("one", at=20)
        scene.commit()
        batches = read(follow(tmp_path))
        pod.prints("late", at=5)
    assert list(purger.purge(tmp_path, purger.PurgeSelection("ml", {other.uid}), False))
    compress(tmp_path)
    with Scene(tmp_path) as pod.scene:
        pod.prints("in a new file", at=30)
    cursor = [batch.cursor for batch in batches if batch.cursor][-1]
    assert texts(batches) == ["one"]
    assert texts(read(follow(tmp_path, resume=cursor))) == ["late", "in a new file"]


def test_a_copy_that_another_archive_gets_later_is_not_repeated(scene, tmp_path):
    pod = scene.job().pod("a").start().prints("one", at=2)
    scene.commit()
    with Scene(tmp_path / "node") as pod.scene:
        roots = scene.root, pod.scene.root
        cursor = [batch.cursor for batch in read(follow(*roots)) if batch.cursor][-1]
        pod.prints("one", "two", at=2)
    assert texts(read(follow(*roots, resume=cursor))) == ["two"]


def test_a_bad_cursor_is_refused(scene):
    scene.job().pod("a").start()
    scene.commit()
    with pytest.raises(UsageError, match="cursor"):
        next(follow(scene.root, resume="é"))
