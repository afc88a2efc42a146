import json
import os
import subprocess

import pytest

from afterpod.archive import heartbeat
from afterpod.query.model import Scope, Target, WaitOptions
from afterpod.query.service import QueryService
from afterpod.runtime import times
from support.product import AFTERPOD
from support.scenes import Background, Scene, owner, replica


@pytest.fixture(autouse=True)
def _no_job_is_on_its_way(monkeypatch):
    monkeypatch.setattr("afterpod.query.waiter.ARRIVAL_SECONDS", 0)


def test_it_starts_before_the_archive_exists_and_prints_events_as_they_come(tmp_path):
    root = tmp_path / "archive"
    with Background(root, "wait", "job/train") as waiter:
        waiter.shows("no archive")
        with Scene(root) as scene:
            job = scene.job()
            pod = job.pod("train-a", node=None).unschedulable(1)
            scene.commit()
            waiter.shows("FailedScheduling")
            pod.schedule(5).start(6).exit(1)
            scene.commit()
            waiter.shows("Scheduled")
            job.pod("train-b", 20).start(21).exit(0, 30)
            job.report("Complete", 31)
        assert waiter.status() == 0
        assert "\n\njob/train: succeeded: on a retry" in waiter.out


def test_an_older_run_is_not_the_answer_while_a_new_one_is_live(scene):
    old = scene.job()
    old.pod("train-a").start().exit(0)
    old.report("Complete", 11).delete(12)
    scene.ask("wait", "job/train")
    scene.ask("wait", "job/train", "--since", scene.time(50), "--timeout", 0, status=124)
    new = scene.job(at=100)
    pod = new.pod("train-b", 100).event("Pulling", "slowly", 100)
    scene.commit()
    with Background(scene.root, "wait", "job/train", "-o", "json") as waiter:
        waiter.shows("slowly")
        pod.start(101).exit(137, 110, "OOMKilled")
        new.report("Failed", 111)
        scene.commit()
        assert waiter.status() == 1
        assert json.loads(waiter.out)["cause"] == "oom-killed"


def test_a_pods_name_means_the_latest_pod_with_it(scene):
    scene.pod().start().exit(1).delete(11)
    pod = scene.pod(at=20).start(21)
    timed_out = scene.ask("wait", "train", "--timeout", "300ms", status=124)
    assert "unfinished" in timed_out.stdout
    pod.exit(137, 30, "OOMKilled")
    assert "pod/train: oom-killed" in scene.ask("wait", "train", status=1).stdout


def test_a_timeout_with_no_match_suggests_names(scene):
    scene.pod()
    assert "train (in ml)" in scene.ask("wait", "trian", "--timeout", 0, status=124).stderr


def test_it_outlasts_the_moment_between_two_attempts(scene):
    job = owner("TFJob", "mnist")
    pod = scene.pod("w-0", owned_by=job, labels=replica("worker", 0)).start().event("A", "began", 1)
    scene.commit()
    with Background(scene.root, "wait", "tfjob/mnist", "--settle", "1h") as waiter:
        waiter.shows("began")
        pod.exit(1).delete(11).event("B", "went", 11)
        scene.commit()
        waiter.shows("went")
        scene.pod("w-0", 20, owned_by=job, labels=replica("worker", 0)).start(21).exit(0, 30)
        scene.event(job, "TFJobSucceeded", "TFJob mnist successfully completed.", 31)
        scene.commit()
        assert waiter.status() == 0


def test_a_refusal_ends_it_only_if_nobody_will_try_again(scene):
    scene.audit("create", 422, "invalid", 0, pod="train")
    scene.ask("wait", "train", status=1)
    scene.event(owner("TFJob", "x"), "FailedCreatePod", "exceeded quota", 0, "Warning")
    scene.ask("wait", "tfjob/x", "--timeout", 0, status=124)


def test_archived_waits_for_the_seal_and_then_for_the_lines_that_it_counts(scene):
    scene.reader_started()
    pod = scene.pod().start().prints("a").exit(1)
    archived = "wait", "train", "--for", "archived"
    assert "no log reader has confirmed" in scene.ask(*archived, "--timeout", 0, status=124).stderr
    pod.seal(2).event("A", "sealed", 20)
    scene.commit()
    with Background(scene.root, *archived) as waiter:
        waiter.shows("sealed")
        assert waiter.process.poll() is None
        pod.prints("b", at=3)
        scene.commit()
        assert waiter.status() == 0
        assert "complete: every container's log was read to its end" in waiter.out


@pytest.mark.parametrize(
    ("stage", "reason"),
    [
        (lambda scene, pod: None, "no afterpod with --node-logs or --api-logs"),
        (lambda scene, pod: (scene.reader_started(), pod.gap("missed")), "a gap: missed"),
        (lambda scene, pod: (scene.reader_started(), pod.gap("unproven")), "a gap: unproven"),
        (lambda scene, pod: (scene.reader_started(node="n9"), pod.exit(0)), "logs of node node-1"),
        (lambda scene, pod: (pod.delete(5), scene.reader_started(500)), "gone before"),
    ],
)
def test_archived_fails_at_once_where_no_seal_can_come(scene, stage, reason):
    stage(scene, scene.pod().start())
    assert reason in scene.ask("wait", "train", "-n", "ml", "--for", "archived", status=1).stderr


def test_archived_waits_for_the_reader_of_a_new_install_but_not_of_a_settled_one(scene):
    pod = scene.pod().start().exit(0)
    scene.commit()
    heartbeat.beat(scene.root)
    archived = "wait", pod.uid, "--for", "archived", "--timeout", 0
    scene.ask(*archived, status=124)
    os.utime(scene.root / ".afterpod" / "watching-since", (0, 0))
    assert "has written here" in scene.ask(*archived, status=1).stderr
    os.utime(scene.root / ".afterpod" / "watching", (0, 0))  # an outage
    heartbeat.beat(scene.root)
    scene.ask(*archived, status=124)
    pod.seal(0)
    scene.ask(*archived)


def test_archived_waits_for_the_reader_of_a_new_node(tmp_path):
    with Scene(tmp_path / "archive", start=times.shifted(times.now(), -15)) as scene:
        scene.reader_started(node="another")
        pod = scene.pod().start().exit(0)
        scene.ask("wait", pod.uid, "--for", "archived", "--timeout", 0, status=124)


def test_a_pod_that_never_ran_has_nothing_to_archive(scene):
    scene.pod(node=None).unschedulable(1).delete(5)
    assert "none" in scene.ask("wait", "train", "--for", "archived").stdout


@pytest.mark.parametrize("has_seen_one", [False, True])
def test_a_job_with_a_pod_that_was_never_seen_is_not_archived(scene, has_seen_one):
    scene.reader_started()
    job = scene.job()
    if has_seen_one:
        scene.event(job.reference, "SuccessfulCreate", "Created pod: train-a", 0)
        job.pod("train-b").start().exit(0).seal(0)
    job.report("Complete", 11)
    scene.ask("wait", "job/train")
    assert "never saw" in scene.ask("wait", "job/train", "--for", "archived", status=1).stderr


def test_archived_believes_in_a_reader_whose_start_has_expired(scene):
    scene.pod("earlier").start().exit(0).seal(0)
    scene.pod(at=100).start(101).exit(0, 110)
    scene.ask("wait", "train", "--for", "archived", "--timeout", 0, status=124)


def test_a_closed_pipe_does_not_turn_a_failure_into_success(scene):
    scene.pod().start().event("A", "began", 1).exit(1)
    scene.commit()
    unread, end = os.pipe()
    os.close(unread)
    argv = [*AFTERPOD, "wait", "train", "--timeout", "0", "--archive", scene.root]
    ended = subprocess.run(argv, stdout=end, stderr=subprocess.PIPE, check=False)
    os.close(end)
    assert (ended.returncode, ended.stderr) == (1, b"")


def test_a_finished_run_is_no_answer_while_no_writer_watches(scene, monkeypatch):
    monkeypatch.setattr("afterpod.query.waiter.ARRIVAL_SECONDS", 0.1)
    old = scene.job()
    old.pod("train-old").start().prints("done").exit(0).seal(1)
    old.report("Complete", 11)
    heartbeat.beat(scene.root)
    archived = "wait", "job/train", "--for", "archived", "--timeout", 0
    scene.ask(*archived)
    os.utime(scene.root / ".afterpod" / "watching", (0, 0))
    scene.ask(*archived, status=124)
    scene.ask("wait", old.reference["uid"], *archived[2:])
    service = QueryService([scene.root], warn=(warnings := []).append)
    updates = service.wait(Target("train", "job"), Scope(), WaitOptions(), until_archived=True)
    assert [next(updates).result for _ in range(3)] == [None] * 3
    assert ["no afterpod is watching" in warning for warning in warnings] == [True]
    new = scene.job(at=100)
    new.pod("train-new", 100).start(101).prints("again", at=102).exit(1, 110).seal(1)
    new.report("Failed", 111)
    scene.commit()
    while not (result := next(updates).result):
        heartbeat.beat(scene.root)
    assert (result.reason, result.report.answer.uid) == ("archived", new.reference["uid"])
