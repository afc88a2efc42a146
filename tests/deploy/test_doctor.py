"""`afterpod doctor`: each thing that it checks, when well and when broken."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest

from afterpod.runtime import times
from support import manifests
from support.node import Node
from support.product import AFTERPOD, Daemon, afterpod, environment, eventually, free_port


def report_of(text):
    """Lines such as `FAIL disk ...`, each with its advice."""
    lines = re.sub(r"\n +Fix:", " Fix:", text).splitlines()
    assert all("Fix: " in line for line in lines if line.startswith(("FAIL", "warn")))
    return [" ".join(line.split()) for line in lines]


def doctor(archive, *args, code=0):
    done = afterpod("doctor", "--archive", archive, "--max-size", "4Mi", *args, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return report_of(done.stdout)


def line(report, start):
    found = [each for each in report if each.startswith(start)]
    assert len(found) == 1, "\n".join(report)
    return found[0]


def test_a_sound_setup_passes_and_is_left_as_it_was(tmp_path):
    node = Node(tmp_path)
    node.start().exit()
    before = sorted(tmp_path.rglob("*"))
    report = doctor(node.archive, "--no-cluster", "--node-logs", node.pods)
    assert {each.split()[1] for each in report if each.startswith("ok")} == {
        "archive",
        "disk",
        "holding",
        "logs",
    }
    assert sorted(tmp_path.rglob("*")) == before


def test_every_failure_is_reported_and_not_only_the_first(tmp_path):
    (tmp_path / "file").touch()
    report = doctor(tmp_path / "file", "--node-logs", tmp_path / "none", code=1)
    assert "--kubeconfig" in line(report, "FAIL cluster")
    assert "is not a folder" in line(report, "FAIL archive")
    assert "/var/log/pods" in line(report, "FAIL holding")


def test_a_server_that_does_not_answer_is_named(tmp_path):
    server = f"https://127.0.0.1:{free_port()}"
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    report = doctor(tmp_path / "archive", "--kubeconfig", tmp_path / "config", code=1)
    assert server in line(report, "FAIL cluster")
    assert line(report, "skip permissions")


def test_a_disk_under_its_floor_fails_and_a_budget_beyond_the_disk_warns(tmp_path):
    assert "--min-free" in line(doctor(tmp_path, "--min-free", "9000T", code=1), "FAIL disk")
    assert "lower --max-size" in line(
        doctor(tmp_path, "--no-cluster", "--max-size", "9000T"), "warn disk"
    )


def test_a_hold_folder_that_cannot_work_is_reported(tmp_path):
    node = Node(tmp_path)
    node.start().exit()
    flags = ["--no-cluster", "--node-logs", node.pods, "--hold-dir"]
    inside = doctor(node.archive, *flags, node.pods / "held", code=1)
    assert "kubelet would delete" in line(inside, "FAIL holding")
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        assert "the same mount" in line(
            doctor(node.archive, *flags, elsewhere, code=1), "FAIL hold"
        )


def test_the_troubles_of_a_running_writer_are_passed_on(tmp_path):
    node = Node(tmp_path)
    flags = ["--metrics", f"127.0.0.1:{free_port()}", "--emit-to", f"127.0.0.1:{free_port()}"]
    with node.daemon(*flags) as daemon:
        eventually(lambda: "cannot send" in daemon.log)
        report = doctor(node.archive, "--no-cluster", *flags, code=1)
    assert "shared key" in line(report, "FAIL process cannot send to")
    with Daemon(tmp_path / "other", "--no-cluster", *flags[:2], "--listen", flags[3]) as daemon:
        assert line(doctor(daemon.archive, "--no-cluster", *flags[:2]), "ok process")


def write(archive, family, *records):
    path = Path(archive, "ml", f"{times.now()[:10]}.main.0001.{family}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(each, separators=(",", ":")) + "\n" for each in records)


def record(kind, pod, ago=600, **fields):
    when = times.shifted(times.now(), -ago)
    common = {"time": when, "kind": kind, "namespace": "ml", "pod": pod, "uid": f"uid-{pod}"}
    return {**common, "node": "gpu-7", "message": "", "container": "main", "restart": 0, **fields}


def test_pods_that_ran_and_left_no_log_are_named_with_their_node(tmp_path):
    ran = [record("exit", pod) for pod in ("logged", "lost", "before-the-install", "expired")]
    write(tmp_path, "logs", record("log", "logged"))
    write(
        tmp_path,
        "events",
        *ran,
        record("exit", "just-now", ago=1),
        record("exit", "long-ago", ago=90_000),
        record("pod", "before-the-install", phase="Failed", created=times.now()),
        record("gap", None, reason="max-size", pods=["expired"]),
    )
    # With Fluent it may just have been silent.
    found = line(doctor(tmp_path, "--no-cluster"), "warn logs")
    assert "1 of the 3 pods" in found
    assert "1 on gpu-7, such as ml/lost" in found

    quiet = [record("exit", "quiet"), record("seal", "quiet", lines=0)]
    excluded = [record("exit", "excluded"), record("gap", "excluded", reason="excluded")]
    write(tmp_path, "events", *quiet, *excluded, record("gap", "lost", reason="run-missed"))
    report = doctor(tmp_path, "--no-cluster", code=1)
    assert "1 of the 5 pods" in line(report, "FAIL logs")
    assert "`run-missed`" in line(report, "warn logs")

    write(tmp_path / "_nodes", "logs", record("log", "lost"))
    assert line(doctor(tmp_path, "--no-cluster", "--logs-in", tmp_path / "_nodes"), "ok logs")


@pytest.mark.parametrize(
    ("annotations", "level"),
    [
        ({"fluentbit.io/exclude": "true"}, "ok"),
        ({"fluentbit.io/exclude-main": "On"}, "ok"),
        ({"fluentbit.io/exclude_stdout": "true"}, "warn"),
        ({"fluentbit.io/exclude": "true", "fluentbit.io/exclude-main": "false"}, "warn"),
    ],
)
def test_excluded_containers_are_those_that_the_readers_exclude(tmp_path, annotations, level):
    pod = record("pod", "p", phase="Running", annotations=annotations)
    write(tmp_path, "events", pod, record("exit", "p"))
    report = doctor(tmp_path, "--no-cluster")
    assert [each.split()[0] for each in report if each.split()[1] == "logs"] == [level]


def test_each_missing_permission_is_named(cluster, namespace, tmp_path):
    def ask(token, *flags):
        args = ["--archive", tmp_path, "--kubeconfig", cluster.kubeconfig(token=token), *flags]
        return report_of(cluster.run(*AFTERPOD, "doctor", *args, env=environment(), check=False))

    def refused(report):
        failures = "\n".join(each for each in report if each.startswith("FAIL permissions"))
        return set(re.findall(r"grant the verb `(\w+)` on the resource `(\S+)`", failures))

    rules = [manifests.rule("pods"), manifests.rule("events", "list")]
    token = cluster.token(namespace, rules, cluster_wide=False)
    assert refused(ask(token, "-n", namespace, "--api-logs")) == {
        ("watch", "events"),
        ("list", "jobs"),
        ("watch", "jobs"),
        ("get", "pods/log"),
    }
    assert line(ask(token, "-n", namespace, "--node", "node-1"), "ok permissions")
    assert "no pod is on" in line(ask(cluster.token(namespace), "--node", "typo"), "warn perm")
    assert "renew" in line(ask("expired"), "FAIL cluster")
