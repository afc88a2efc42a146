"""Whose failure it was, and whether to retry: `why`, `ls` and the stored run table agree."""

import json

import pytest

import afterpod
from afterpod.archive import layout
from afterpod.runtime import times
from afterpod.sources.table_upkeep import save_tables
from support.scenes import Scene, ask, owner, replica

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
LOST_PEER = "RuntimeError: NCCL error: remote process exited"


def fault(answer):
    return answer.get("blame"), answer.get("retryable")


def listed(root, *args):
    return [json.loads(line) for line in ask(root, "ls", "-o", "json", *args).stdout.splitlines()]


def test_the_error_in_the_log_decides_for_a_plain_exit(scene):
    expected = {
        "ecc": ("cluster", True),
        "bug": ("workload", False),
        "vague": ("unknown", None),
        "typo": ("workload", False),
        "hog": ("workload", False),
        "stopped": ("cancelled", None),
        "fine": (None, None),
        "busy": (None, None),
        "waits": ("cluster", None),
    }
    scene.pod("ecc").start().prints(ECC).exit(1)
    scene.pod("bug").start().prints("KeyError: 'lr'").exit(1)
    scene.pod("vague").start().prints("RuntimeError: it broke").exit(1)
    scene.pod("typo").start().exit(127)
    scene.pod("hog").start().prints(ECC).exit(137, reason="OOMKilled")
    scene.pod("stopped").start().delete(5)
    scene.pod("fine").start().prints(ECC).exit(0)
    scene.pod("busy").start()
    full = "0/1 nodes are available: 1 Insufficient cpu. preemption: 1 No preemption victims found"
    scene.pod("waits", node=None).unschedulable(1, full)
    assert {name: fault(scene.why(name)) for name in expected} == expected
    assert "  Blame: cluster; a retry could succeed.\n" in scene.ask("why", "ecc").stdout
    assert "Blame: workload; a retry will not help." in scene.ask("why", "bug", "-o=html").stdout
    assert "Blame" not in scene.ask("why", "fine").stdout

    def names(*args):
        return {row["pod"] for row in listed(scene.root, *args)}

    for _ in ("without a table", "with one"):
        assert {row["pod"]: fault(row) for row in listed(scene.root)} == expected
        assert names("--blame", "cluster") == {"ecc", "waits"}
        assert names("--blame", "unknown") == {"vague"}
        assert names("--blame", "workload", "--state", "error") == {"bug", "typo"}
        assert names("--state", "failed") == {"ecc", "bug", "vague", "typo", "hog"}
        assert names("--state", "Running") == {"busy"}
        assert names("--state", "pending") == {"waits"}
        assert names("--state", "cancelled") == {"stopped"}
        assert names("ecc", "--blame", "workload") == set()
        save_tables(scene.root, ["ml"])
    assert layout.table_path(scene.root, "ml").exists()
    assert "not one of workload, cluster" in scene.ask("ls", "--blame", "me", status=2).stderr


def test_a_job_has_the_blame_of_its_culprit_and_its_clean_up_is_no_cancellation(scene):
    job = owner("PyTorchJob", "llm")
    pods = [scene.pod(f"llm-{n}", owned_by=job, labels=replica("worker", n)) for n in range(3)]
    pods[0].start().prints(LOST_PEER, at=9).exit(1, 10)
    pods[1].start().prints(ECC, at=8).exit(1, 12)
    pods[2].start()
    scene.event(job, "PyTorchJobFailed", "PyTorchJob llm is failed", 13)
    pods[2].delete(14)
    answer = scene.why("pytorchjob/llm")
    assert fault(answer) == ("cluster", True)
    assert [pod["blame"] for pod in answer["pods"]] == ["unknown", "cluster", "unknown"]
    assert fault(answer["groups"][0]) == fault(scene.why("node/node-1")) == ("cluster", True)


@pytest.mark.parametrize(
    ("reason", "message", "expected"),
    [
        ("Failed", 'Failed to pull image "a:v9": a:v9: not found', ("workload", False)),
        ("Failed", 'Failed to pull image "a": 503 Service Unavailable', ("cluster", True)),
        ("Failed", 'Failed to pull image "a.tst/b": lookup a.tst: no such host', ("unknown", None)),
        ("FailedMount", 'volume "c" : configmap "c" not found', ("workload", False)),
        ("FailedCreatePodSandBox", "failed to setup network for sandbox", ("cluster", True)),
    ],
)
def test_the_message_decides_for_a_pod_that_cannot_start(scene, reason, message, expected):
    scene.pod().event(reason, message, 1, "Warning")
    assert fault(scene.why("train")) == expected


def test_the_recorded_failures(recorded):
    found = {}
    for row in listed(recorded, "--failed"):
        found.setdefault(row.get("cause") or row["trouble"], set()).add(fault(row))
    assert found["preempted"] == found["node-lost"] == {("cluster", True)}
    assert found["config-error"] == {("workload", False)}
    assert found["deadline"] == {("workload", None)}
    assert found["evicted"] == {("cluster", True), ("workload", False)}  # its own storage limit
    assert found["unschedulable"] == {("unknown", None)}  # it asks for more than any node has


def test_a_long_list_of_failures_leaves_its_summary_in_sight(scene):
    for number in range(30):
        scene.pod(f"bad-{number:02}", number).start(number).exit(127, 40)
    lines = scene.ask("ls", "--failed", "-n", "ml").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:21]] == [f"bad-{n}" for n in range(10, 30)]
    assert lines[21] == "and 10 earlier, which --all lists too"
    assert lines[-2:] == ["By blame: 30 workload", "30 failed: 30 error"]
    assert scene.ask("ls", "--failed", "--all").stdout.count("bad-") == 30


def test_wait_has_an_exit_code_for_a_failure_that_is_worth_a_retry(scene):
    scene.pod("ecc").start().prints(ECC).exit(1)
    scene.pod("bug").start().prints("KeyError: 'lr'").exit(1)
    scene.pod("fine").start().exit(0)
    for name, status in (("ecc", 75), ("bug", 1), ("fine", 0)):
        scene.ask("wait", name, "--timeout=0", "--retry-exit-code=75", status=status)
    scene.ask("wait", "ecc", "--timeout=0", status=1)
    scene.ask("wait", "ecc", "--retry-exit-code=0", status=2)


def test_wait_gives_up_on_a_run_once_it_has_been_stuck_for_long_enough(tmp_path):
    with Scene(tmp_path / "archive", start=times.shifted(times.now(), -600)) as scene:
        pod = scene.job("typo").pod("typo-x")
        pod.event("Failed", 'Failed to pull image "a:v9": not found', 0, "Warning")
        scene.pod("outage").event("Failed", 'Failed to pull image "a": i/o timeout', 0, "Warning")
        scene.pod("busy").start()
        refused = scene.job("refused")
        scene.event(refused.reference, "FailedCreate", "exceeded quota", 0, "Warning")
        flags = "--fail-when-stuck=5m", "--retry-exit-code=75", "--timeout=0"
        for target, status in (("job/refused", 1), ("outage", 75), ("busy", 124), ("job/typo", 1)):
            result = scene.ask("wait", target, *flags, status=status)
        assert "job/typo has been stuck for 10m" in result.stderr
        scene.ask("wait", "job/typo", "--fail-when-stuck=1h", "--timeout=0", status=124)
        # The limit passes during the wait, with no new record.
        limit = times.seconds_between(scene.start, times.now()) + 1
        archive = afterpod.Archive(scene.root)
        assert archive.wait("job/typo", fail_when_stuck=limit, timeout=60).trouble == "image-pull"
        assert times.seconds_between(scene.start, times.now()) < limit + 50
        with pytest.raises(afterpod.AfterpodError, match="stuck"):
            archive.wait("job/typo", goal="archived", fail_when_stuck=0)
