import json
import random
import shutil
import subprocess

import pytest

from afterpod.query.logs import reader
from support.product import AFTERPOD, afterpod, environment
from support.scenes import Background, Scene, ask, owner, replica
from support.writing import lines


def test_a_single_containers_output_is_what_it_printed(recorded):
    printed = ask(recorded, "logs", "job/train", "-n", "success").stdout_bytes
    assert printed.startswith(b'plain\n{"loss": 0.1}\n')
    assert b"\n" + b"x" * 40_000 + b"\n" in printed
    assert b"\r" in printed
    assert printed.endswith(b"\nbad \\xff\\xfe bytes\nno newline")


@pytest.mark.parametrize("room", [reader.MAX_WAITING_BYTES, 200_000])
def test_shuffled_chunks_come_out_in_time_order_whatever_the_memory(scene, monkeypatch, room):
    monkeypatch.setattr(reader, "MAX_WAITING_BYTES", room)
    job = scene.job()
    pods = [job.pod(f"train-{n}").start() for n in range(3)]
    chunks = [(pod, start) for pod in range(3) for start in range(pod, 6000, 150)]
    random.Random(4).shuffle(chunks)
    for pod, start in chunks:
        texts = [f"{number} {'x' * 200}" for number in range(start, start + 150, 3)]
        pods[pod].prints(*texts, at=2 + start, step=3)
        scene.commit()
    numbers = [int(line.split()[0]) for line in scene.logs("job/train", "--no-prefix")]
    assert numbers == list(range(6000))
    last = scene.logs("job/train", "--no-prefix", "--tail", 700)
    assert [int(line.split()[0]) for line in last] == list(range(3900, 6000))


def test_lines_of_one_instant_keep_their_order(scene):
    texts = [f"{number % 7} {'x' * 500} {number}" for number in range(2000)]
    pod = scene.pod().start()
    for start in range(0, 2000, 100):
        pod.prints(*texts[start : start + 100], step=0)
    assert scene.logs("train") == texts
    assert scene.logs("train", "--tail", 900) == texts[-900:]


def test_pods_are_merged_with_prefixes_and_can_be_picked(scene):
    job = owner("TFJob", "mnist")
    for at, role in enumerate(("ps", "worker")):
        pod = scene.pod(role, owned_by=job, labels=replica(role, 0), node=f"n{at}").start()
        pod.prints("one", "two", at=2 + at, step=2)
    merged = [f"[pod/{role}/main] {text}" for text in ("one", "two") for role in ("ps", "worker")]
    assert scene.logs("tfjob/mnist") == merged
    assert scene.logs("tfjob/mnist", "--role", "worker", "--index", 0) == ["one", "two"]
    assert scene.logs("-n", "ml", "--node", "n0") == merged[::2]
    assert scene.logs("-n", "ml", "-l", "training.kubeflow.org/replica-type=ps") == merged[::2]
    assert (
        scene.logs("tfjob/mnist", "--since", scene.time(3), "--until", scene.time(4)) == merged[1:3]
    )
    assert scene.logs("ps", "--prefix", "--timestamps", "--tail", 1) == [
        f"[pod/ps/main] {scene.time(4)} two"
    ]
    coloured = scene.ask("logs", "tfjob/mnist", env={"FORCE_COLOR": "1"}).stdout.splitlines()
    assert len({line.partition("[pod")[0] for line in coloured}) == 2
    plain = scene.ask("logs", "tfjob/mnist", env={"FORCE_COLOR": "1", "NO_COLOR": "1"})
    assert plain.stdout.splitlines() == merged


def test_containers_and_their_runs(scene):
    pod = scene.pod(containers=["main", "proxy"], restart_policy="OnFailure").start()
    pod.prints("first").prints("quiet", container="proxy", at=3)
    assert "no previous run" in scene.ask("logs", "train", "-p", status=1).stderr
    pod.exit(1, is_final=False).start(20, restart=1).prints("a", "b", at=21, restart=1)
    assert scene.logs("train", "-c", "main") == ["first", "a", "b"]
    assert scene.logs("train", "-c", "main", "--previous") == ["first"]
    assert scene.logs("train", "--tail", 1, "--no-prefix") == ["quiet", "b"]
    assert scene.logs("train", "--tail", 0) == []
    assert "choose from main, proxy" in scene.ask("logs", "train", "-c", "mian", status=1).stderr


def test_pieces_are_joined_by_stream_and_unfinished_lines_stay_in_place(scene):
    pod = scene.pod(restart_policy="OnFailure").start()
    pod.prints("hel", partial=True).prints("between", stream="stderr", at=3).prints("lo", at=4)
    pod.prints("dying wo", partial=True, at=5).exit(1, is_final=False)
    pod.start(20, restart=1).prints("again", at=21, restart=1)
    assert scene.logs("train") == ["between", "hello", "dying wo", "again"]
    assert scene.logs("train", "--tail", 3) == ["hello", "dying wo", "again"]
    assert scene.logs("train", "--grep", "^hello$") == ["hello"]
    records = list(map(json.loads, scene.logs("train", "-o", "json")))
    assert [record.get("partial") for record in records] == [None, None, True, None]


def test_lines_from_before_the_pod_was_known_go_to_the_right_pod(scene):
    job = scene.job()
    old = job.pod("w").start().exit(1).delete(11)
    new = job.pod("w", 12, annotations={"kubernetes.io/config.mirror": "static"}).start(13)
    nameless = {"uid": None, "restart": None}
    old.prints("old, late", at=14, container_id=old.container_id()[:20], **nameless)
    new.prints("new, by id", at=13, container_id=new.container_id(), **nameless)
    new.prints("new, static", at=15, uid="static")
    new.prints("a stranger", at=-500, container_id="f" * 64, **nameless)
    assert scene.logs(old.uid) == ["old, late"]
    assert scene.logs(new.uid) == ["new, by id", "new, static"]
    assert scene.logs("job/train") == [
        "[pod/w/main #1] new, by id",
        "[pod/w/main #0] old, late",
        "[pod/w/main #1] new, static",
    ]
    assert len(scene.why("w")["pods"]) == 3
    assert len(scene.logs("w")) == 4


def test_grep_sees_the_printed_text_and_takes_context_from_the_same_container(scene):
    texts = ["0", "1", '\x1b[31mKey\x1b[0mError: "lr"', "3", "4", "5", "6", 'KeyError: "lr"']
    scene.pod("a").start().prints(*texts, step=1)
    scene.pod("b", namespace="other").start().prints(*["noise"] * 9, at=2.5, step=1)
    found = scene.logs("--grep", 'keyerror: "lr"', "-i", "-C", 1, "--no-prefix")
    assert found == [*texts[1:4], "--", *texts[6:]]
    assert scene.logs("--grep", "^5") == ["[ml/pod/a/main] 5"]
    scene.ask("logs", "--grep", "main", status=1)
    assert "not a regular expression" in scene.ask("logs", "--grep", "(", status=2).stderr


def test_the_same_lines_in_two_archives_are_printed_once(scene, tmp_path):
    scene.pod().start().prints("same", "same", "other", step=0)
    scene.commit()
    copy = shutil.copytree(scene.root, tmp_path / "copy")
    assert scene.logs("train", "--archive", copy) == ["same", "same", "other"]
    assert scene.logs("train", "--archive", copy, "--tail", 2) == ["same", "other"]


def test_following_goes_across_rotation_compression_purge_and_new_pods(scene):
    job = scene.job()
    first = job.pod("train-a").start().prints("old", "1")
    scene.commit()
    with Background(scene.root, "logs", "job/train", "-f", "--tail", 1) as follower:
        follower.shows("] 1\n")
        scene.pod("bystander", owned_by=owner("TFJob", "x")).prints("no", workload="tfjob/x")
        first.prints("2", at=3)
        scene.commit()
        with scene.writer.commits_paused():
            for stream in list(scene.writer.open_files):
                scene.writer.close_file(stream)
        follower.shows("] 2\n")
        afterpod("purge", "--archive", scene.root, "-n", "ml", "tfjob/x")
        subprocess.run(["gzip", *scene.root.glob("ml/*.logs.jsonl")], check=True)
        second = job.pod("train-b", 4).start(4)
        of_the_pod, scene.batch = scene.batch, type(scene.batch)()
        second.prints("early", at=4)
        first.prints("3", at=5)
        scene.commit()
        follower.shows("] 3\n")
        scene.batch = of_the_pod
        scene.commit()
        follower.shows("] early\n")
        second.prints("50%", at=6, partial=True)
        scene.commit()
        follower.shows("] 50%")
        second.prints(" done", at=7)
        scene.commit()
        follower.shows("done\n")
        printed = [line.partition("] ")[2] for line in follower.out.splitlines()]
    assert printed == ["1", "2", "3", "early", "50% done"]


def test_a_closed_pipe_is_a_clean_exit(scene):
    scene.pod().start().prints(*["x" * 100] * 5000)
    scene.commit()
    argv = [*AFTERPOD, "logs", "train", "--archive", scene.root]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, env=environment(), **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_following_two_archives_prints_a_line_once_however_late_its_copy_is(scene, tmp_path):
    pod = scene.pod().start().prints("again", "again", step=0)
    copy = scene.batch
    scene.commit()
    with (
        Scene(tmp_path / "central") as central,
        Background(scene.root, "logs", "train", "-f", "--archive", central.root) as follower,
    ):
        follower.shows("again\nagain\n")
        scene.batch = copy
        pod.prints("last", at=3)
        central.batch, scene.batch = scene.batch, central.batch
        central.commit()
        follower.shows("last")
        assert follower.out.split() == ["again", "again", "last"]


def test_following_finds_a_workloads_new_pod_without_any_status(scene):
    lines("ml", ["first"], "train-a", scene.batch, workload="job/train")
    scene.commit()
    with Background(scene.root, "logs", "job/train", "-f") as follower:
        follower.shows("first")
        for name in "bc":
            lines("ml", [f"from {name}"], f"train-{name}", scene.batch, workload="job/train")
            scene.commit()
            follower.shows(f"from {name}")
        assert len(follower.out.splitlines()) == 3


def test_the_tail_has_a_run_that_began_after_the_last_status(scene):
    pod = scene.pod(restart_policy="Always").start().exit(1, is_final=False)
    pod.prints("restarted unseen", at=500, restart=1)
    assert scene.logs("train", "--tail", 1) == ["restarted unseen"]
