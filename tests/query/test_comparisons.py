"""What `why` learns by comparing: with an earlier success, other nodes, and the log's own pace."""

import pytest

from afterpod.query.model import NotFoundError, Scope
from afterpod.query.service import QueryService
from afterpod.runtime import times
from support.scenes import owner


def nightly(scene, night, code, node="node-1", **labels):
    at = night * 100
    cron = owner("CronJob", "nightly", "batch/v1")
    name = f"nightly-{night}"
    job = scene.job(name, at, owned_by=cron, labels={"job-name": name, "run": name, **labels})
    job.pod(f"n-{night}", at, node=node).start(at).exit(code, at + 5)
    job.report("Failed" if code else "Complete", at + 6)


@pytest.mark.parametrize("target", ["cronjob/nightly", "job/nightly-4", "n-4"])
def test_a_cronjobs_run_is_compared_with_its_last_earlier_success(scene, target):
    nightly(scene, 1, 0, sha="a")
    nightly(scene, 2, 0, sha="b")
    nightly(scene, 3, 1, sha="c")
    nightly(scene, 4, 1, "node-2", sha="c")
    success = scene.why(target)["last_success"]
    assert success["pod"] == "n-2"
    assert success["changes"] == [
        {"field": "label", "key": "sha", "before": "b", "after": "c"},
        {"field": "node", "before": "node-1", "after": "node-2"},
    ]


def test_a_later_success_or_another_namespace_is_no_baseline(scene):
    scene.pod("n-1", -50, namespace="other").start(-49).exit(0, -40)
    nightly(scene, 1, 1)
    nightly(scene, 2, 0)
    assert "last_success" not in scene.why("n-1")


def test_it_says_so_when_nothing_changed(scene):
    nightly(scene, 1, 0)
    nightly(scene, 2, 1)
    assert "Not its images" in scene.ask("why", "cj/nightly").stdout


def past_deadline(scene, *last_lines):
    job = scene.job()
    pods = [job.pod(f"train-{n}").start() for n in range(len(last_lines))]
    for pod, at in zip(pods, last_lines, strict=True):
        pod.prints("step 1", at=at).prints("terminating", at=600.5).delete(600)
    job.report("FailureTarget", 600, "DeadlineExceeded").report("Failed", 602, "DeadlineExceeded")
    return pods


@pytest.mark.parametrize(
    ("last_lines", "silence", "note", "advice"),
    [
        ([60], 540, "silent for 9m", "probably hung"),
        ([598], 2, "still printing", "making progress"),
        ([60, 598], 2, "still printing", "making progress"),
    ],
)
def test_a_deadline_says_how_long_all_logs_had_been_silent(
    scene, last_lines, silence, note, advice
):
    past_deadline(scene, *last_lines)
    answer = scene.why("job/train")
    assert answer["stall"]["silent_seconds"] == silence
    assert answer["notes"][0] == "The deadline passed 10m after the Job was created."
    assert (note in answer["notes"][1], advice in answer["next_step"]) == (True, True)


def test_lost_lines_are_not_taken_for_silence(scene):
    past_deadline(scene, 60)[0].gap("log-gone")
    assert "silent_seconds" not in scene.why("job/train")["stall"]


def sweep(scene, **codes_by_node):
    job = scene.job(labels={"app": "sweep"})
    for node, codes in codes_by_node.items():
        for number, code in enumerate(codes):
            job.pod(f"{node}-{number}", node=node).start().exit(int(code))
    job.report("Failed", 20)


@pytest.mark.parametrize(
    ("codes", "suspects"),
    [
        ({"a": "111", "b": "000", "c": "00"}, ["a"]),
        ({"a": "1111", "b": "0002", "c": "2000"}, ["a"]),
        ({"a": "110", "b": "100", "c": "101"}, []),
        ({"a": "11100"}, []),
        ({"a": "111", "b": "111"}, []),
        ({"a": "1", "b": "0000000000"}, []),
        ({"a": "11", "b": "0"}, []),
    ],
)
def test_a_node_is_suspected_only_if_the_same_work_succeeds_elsewhere(scene, codes, suspects):
    sweep(scene, **codes)
    for target in (["job/train"], ["-l", "app=sweep"], ["node/a"]):
        answer = scene.why(*target)
        assert [each["node"] for each in answer.get("suspect_nodes", ())] == suspects
        assert ("Node a may be faulty" in scene.ask("why", *target).stdout) == bool(suspects)


def test_other_work_that_succeeds_elsewhere_says_nothing_about_a_node(scene):
    sweep(scene, a="111")
    for n in range(9):
        scene.pod(f"other-{n}", node="b").start().exit(0)
    assert "suspect_nodes" not in scene.why("node/a")


def test_a_node_has_its_events_and_obeys_the_namespace_binding(scene):
    scene.pod("ours").start().exit(1)
    scene.pod("theirs", namespace="other").start().exit(1)
    scene.event({"kind": "Node", "name": "node-1"}, "Rebooted", "it rebooted", 5, "Warning")
    assert "it rebooted" in scene.ask("why", "node/node-1", "-o", "html").stdout
    for node_events in (False, True):
        bound = QueryService([scene.root], ["ml"], node_events=node_events, warn=pytest.fail)
        overview = bound.overview(Scope(), "node-1")
        assert [row.pod for row in overview.pods] == ["ours"]
        assert (len(overview.events), len(overview.notes)) == (node_events, not node_events)
    with pytest.raises(NotFoundError, match="node/node-2"):
        bound.overview(Scope(), "node-2")


def test_a_running_job_that_is_silent_has_the_time_of_its_last_output(scene):
    job = scene.job()
    job.pod("train-a").start().prints("step 1", at=5)
    job.pod("train-b").start().prints("step 2", at=9)
    answer = scene.why("job/train")
    assert answer["last_output"] == scene.time(9)
    assert f"{scene.time(9)[:10]} 00:00:09 UTC" in answer["notes"][0]
    job.pod("train-c").start().prints("now", at=times.seconds_between(scene.start, times.now()))
    assert "notes" not in scene.why("job/train")


def test_a_node_is_judged_alike_with_and_without_its_healthy_pods(scene):
    job = scene.job()
    for number in range(12):
        node, code = ("node-1", int(number < 4)) if number < 5 else ("node-2", 0)
        job.pod(f"train-{number}", number, node=node).start(number + 1).exit(code, number + 5)
    scene.commit()
    service = QueryService([scene.root], warn=pytest.fail)
    whole, short = (service.overview(Scope(), "node-1", only_failed=only) for only in (False, True))
    assert (len(whole.pods), len(short.pods)) == (5, 4)
    assert whole.message == short.message == "4 of 5 pods failed, for 1 reason"
    assert whole.suspect_nodes == short.suspect_nodes
    assert [(n.failed, n.succeeded, n.succeeded_elsewhere) for n in short.suspect_nodes] == [
        (4, 1, 7)
    ]
