import pytest

from afterpod.records import Seal
from support.scenes import Scene
from support.writing import TIME, lines


def status(scene, *args):
    return scene.why("train", *args)["pods"][-1]["logs"]


@pytest.mark.parametrize(
    ("then", "wanted"),
    [
        (lambda pod: None, "unverified"),
        (lambda pod: pod.seal(2), "complete"),
        (lambda pod: pod.seal(3), "incomplete"),
        (lambda pod: pod.gap("unproven"), "unverified"),
        (lambda pod: pod.gap("unproven").seal(2), "complete"),
        (lambda pod: pod.gap("rotated-away"), "incomplete"),
        (lambda pod: pod.gap("rotated-away").seal(2), "incomplete"),
        (lambda pod: pod.gap("pod-vanished").seal(2), "complete"),
    ],
)
def test_one_run(scene, then, wanted):
    then(scene.pod().start().prints("a", "b").exit(1))
    assert status(scene) == wanted


def test_every_run_that_the_restart_count_implies_needs_a_seal(scene):
    pod = scene.pod(restart_policy="OnFailure").start(5, restart=2).exit(0)
    pod.seal(0, restart=2).seal(0, restart=1)
    assert status(scene) == "unverified"
    pod.gap("missed", restart=0)
    assert status(scene) == "incomplete"
    assert "lines may be missing: a gap: missed" in scene.ask("logs", "train").stderr


def test_every_container_needs_a_seal_and_the_pod_must_have_ended(scene):
    pod = scene.pod(containers=["main", "proxy"]).start().exit(1, is_final=False).seal(0)
    pod.seal(0, container="proxy")
    assert status(scene) == "unverified"
    pod.delete(30)
    assert status(scene) == "complete"
    scene.pod(at=100, containers=["main", "proxy"]).start(101).exit(1, 110).seal(0)
    assert status(scene) == "unverified"


def test_none_means_that_no_line_is_there_either(scene):
    pod = scene.pod().delete(3)
    assert status(scene) == "none"
    pod.prints("it did start")
    assert status(scene) == "unverified"


def test_seals_alone_do_not_say_which_containers_there_were(scene):
    scene.batch = lines("ml", ["a"], container="main", restart=0)
    pod = {"namespace": "ml", "pod": "train", "uid": "uid-of-train"}
    scene.add(Seal(time=TIME, message="", container="main", restart=0, lines=1, **pod))
    assert status(scene) == "unverified"


@pytest.mark.parametrize(
    ("files", "period", "wanted"),
    [
        ("logs", (0, 5), "incomplete"),
        ("logs", (-99, -9), "unverified"),
        ("events", (0, 5), "unverified"),
    ],
)
def test_deleted_files_count_only_for_who_had_the_name_then(scene, files, period, wanted):
    scene.pod().start().exit(1)
    start, end = map(scene.time, period)
    scene.gap("unsent", 999, pods=["train", "gone"], files=files, from_=start, to=end)
    assert status(scene) == wanted
    assert "a gap: unsent" in scene.why("gone")["message"]


def test_copies_in_another_archive_neither_add_up_nor_are_overlooked(scene, tmp_path):
    pod = scene.pod().start().prints("a").exit(1).seal(2)
    with Scene(tmp_path / "node") as node:
        pod.scene = node
        pod.prints("a")
        node.commit()
        assert status(scene, "--archive", node.root) == "incomplete"
        pod.prints("b", at=3)
    assert status(scene, "--archive", node.root) == "complete"


@pytest.mark.parametrize("runs_in_status", [0, 1])
def test_a_run_that_only_an_event_tells_of_needs_a_seal(scene, runs_in_status):
    pod = scene.pod(restart_policy="Always")
    if runs_in_status:
        pod.start().exit(1, is_final=False).seal(0)
    about = pod.reference | {"fieldPath": "spec.containers{main}"}
    scene.event(about, "Started", "Started container main", 12, count=runs_in_status + 1)
    pod.delete(13)
    assert status(scene) == "unverified"
    pod.seal(0, restart=runs_in_status)
    assert status(scene) == "complete"


def test_starts_that_kubelet_combined_imply_no_runs(scene):
    pod = scene.pod().start().exit(0).seal(0)
    about = pod.reference | {"fieldPath": "spec.containers{main}"}
    scene.event(about, "Started", "(combined from similar events): Started", 2, count=3)
    assert status(scene) == "complete"
