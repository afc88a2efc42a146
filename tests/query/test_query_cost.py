"""Queries read no more than their answer needs."""

from functools import partial

import pytest

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Line, Origin, encode_each
from afterpod.query.model import ListOptions, Scope, Target, WaitOptions
from afterpod.query.service import QueryService
from afterpod.runtime import times
from support.scenes import Scene, ask, owner
from support.writing import TIME, bytes_read, opened

DAY = 86400


def size_of(root, family):
    return sum(path.stat().st_size for path in root.glob(f"*/*.{family}.jsonl"))


@pytest.fixture(scope="module")
def hourly(tmp_path_factory):
    """Twenty days of a CronJob that runs every hour, and fails each day at noon."""
    root = tmp_path_factory.mktemp("hourly") / "archive"
    for day in range(20):
        with Scene(root) as scene:  # each start of a writer begins a new file
            for hour in range(24):
                at, fails = day * DAY + hour * 3600, hour == 12
                job = scene.job(
                    f"tick-{day}-{hour}", at, owned_by=owner("CronJob", "tick", "batch/v1")
                )
                job.pod(f"tick-{day}-{hour}-x", at).start(at + 1).exit(int(fails), at + 5)
                job.report("Failed" if fails else "Complete", at + 6)
    ask(root, "verify")
    return root


@pytest.mark.parametrize(
    "query",
    [
        lambda service: service.why(Target("tick-3-12-x"), Scope()),
        lambda service: service.why(Target("tick", "cronjob"), Scope()),
        lambda service: list(service.ls(None, Scope(since="2026-01-20"), ListOptions(True))),
        lambda service: list(service.ls(None, Scope(), ListOptions(limit=20))),
    ],
)
def test_a_question_about_a_few_runs_does_not_read_the_history(hourly, query):
    service = QueryService([hourly], warn=pytest.fail)
    assert query(service)
    assert bytes_read(lambda: query(service)) < size_of(hourly, "events") / 2


def test_the_runs_that_are_not_loaded_are_counted(hourly):
    service = QueryService([hourly], warn=pytest.fail)
    target, noon = Target("tick", "cronjob"), "2026-01-10T12:30"
    assert service.why(target, Scope()).answer.other_run_count == 479
    assert service.why(target, Scope(since="2026-01-19")).answer.other_run_count == 47
    answer = service.why(target, Scope(until=times.normalized(f"{noon}:00Z"))).answer
    assert (answer.cause, answer.last_success.pod) == ("error", "tick-9-11-x")
    assert answer.other_run_count == 9 * 24 + 12
    assert len(list(service.ls(target, Scope(), ListOptions(only_failed=True)))) == 20


def test_wait_reads_only_what_is_new(scene):
    job = scene.job()
    pods = [job.pod(f"train-{number}").start() for number in range(100)]
    scene.commit()
    service = QueryService([scene.root], warn=pytest.fail)
    updates = service.wait(Target("train", "job"), Scope(), WaitOptions())
    next(updates)
    pods[0].event("Pulling", "the new one", 5)
    scene.commit()
    seen = []
    assert bytes_read(lambda: seen.extend(next(updates).events)) < size_of(scene.root, "events") / 4
    assert [event.message for event in seen] == ["the new one"]


def test_the_middle_of_a_log_with_no_status_is_not_read(tmp_path):
    origin = Origin("ml", "long", "uid-long", container="main", restart=0)
    with opened(tmp_path) as writer:
        for block in range(40):
            batch, numbers = Batch(), range(block * 1000, (block + 1) * 1000)
            texts = [Line(times.shifted(TIME, n), f"step {n:0100d}") for n in numbers]
            batch.add_lines(encode_each(origin, texts))
            writer.commit([batch])
    service = QueryService([tmp_path], warn=pytest.fail)
    report = service.why(Target("long"), Scope())
    assert bytes_read(lambda: service.why(Target("long"), Scope())) < size_of(tmp_path, "logs") / 3
    for path in tmp_path.glob(".afterpod/index/ml/*"):
        path.unlink()
    assert service.why(Target("long"), Scope()) == report


def test_why_needs_no_table_to_skip_the_other_workloads(tmp_path):
    with Scene(tmp_path) as scene:
        for number in range(400):
            scene.job(f"other-{number}").pod(f"other-{number}-x").start().exit(0)
    with Scene(tmp_path) as scene:
        scene.job(at=DAY).pod("train-x", DAY).start(DAY + 1).exit(1, DAY + 5)
    why = partial(QueryService([tmp_path], warn=pytest.fail).why, Target("train-x"), Scope())
    assert why().answer.cause == "error"
    assert bytes_read(why) < size_of(tmp_path, "events") / 2
