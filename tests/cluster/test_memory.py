import json

from support import manifests
from support.product import afterpod, eventually


def test_a_childs_oom_kill_is_named_while_its_container_lives_on(cluster, namespace, tmp_path):
    def why():
        asked = afterpod("why", "hog", "-n", namespace, "-o", "json", "--archive", daemon.archive)
        return json.loads(asked.stdout)

    with cluster.daemon(
        tmp_path / "archive", "--node-logs", "/var/log/pods", "-n", namespace
    ) as daemon:
        script = "dd if=/dev/zero of=/dev/null bs=200M count=1; sleep 600"
        cluster.apply(namespace, manifests.pod("hog", script, memory="32Mi"))
        [record] = eventually(lambda: daemon.records(namespace, kind="memory"), 120)
        assert record["oom_kills"] == 1
        assert 30 << 20 < record["peak_bytes"] < 34 << 20
        alive = why()
        cluster.delete(namespace, "pod", "hog")
        eventually(lambda: daemon.records(namespace, kind="end"), 120)
        gone = why()
    assert (alive.get("cause"), gone["cause"]) == (None, "deleted")
    assert alive["pods"][0]["containers"][0]["peak_memory_bytes"] == record["peak_bytes"]
    for answer in (alive, gone):
        assert "a process in container main was OOM-killed (memory limit 32Mi)" in answer["message"]


def sweep(limit):
    """One container writes a large file, and the other needs 40 MiB."""
    writes = "sleep 5; dd if=/dev/zero of=/big bs=64k count=320 status=none; echo written; sleep 10"
    holds = "echo loading; sleep 2; dd if=/dev/zero bs=40M count=1 status=none | sleep 13"
    containers = [
        manifests.container(writes, "file", memory="32Mi"),
        manifests.container(holds, "model", memory=limit),
    ]
    return manifests.job(manifests.pod("sweep", containers=containers))


def test_memory_is_explained_and_silence_is_dated(cluster, namespace, tmp_path):
    def ask(*words):
        return afterpod(*words, "--archive", daemon.archive).stdout

    def memory(name, container=0):
        containers = json.loads(ask("why", name, "-o=json"))["pods"][0]["containers"]
        return containers[container].get("memory", {})

    def outcome(**wanted):
        eventually(lambda: daemon.records(namespace, kind="outcome", **wanted), 180)

    def sampled_success():
        """A busy kubelet can report a start too late for that."""
        (uid,) = cluster.apply(namespace, sweep("128Mi"))
        outcome(workload_uid=uid, cause="succeeded")
        cluster.delete(namespace, "job/sweep")
        file, model = memory(uid, 0), memory(uid, 1)
        return "suggested_limit" in file and "suggested_limit" in model and file

    leak = 'for (s = "x"; n < 20; n++) s = s s; for (;;) { a[n++] = s n; system("sleep 0.5") }'
    scripts = {
        "leak": f"exec awk 'BEGIN {{ {leak} }}'",
        "jump": f"sleep 14; {manifests.OUT_OF_MEMORY}",
        "quiet": "echo step 1; sleep 600",
    }
    pods = [manifests.pod(name, script, memory="32Mi") for name, script in scripts.items()]
    flags = "--node-logs", "/var/log/pods", "-n", namespace
    with cluster.daemon(tmp_path / "archive", *flags) as daemon:
        cluster.apply(namespace, *pods)
        written = eventually(sampled_success, 300, "a run that is sampled from its start")
        printed = ask("logs", "job", "sweep", "--all-containers", "--no-prefix")
        assert sorted(printed.split()) == ["loading", "written"]
        too_small = sweep("32Mi")
        file, model = too_small["spec"]["template"]["spec"]["containers"]
        file["command"], model["command"][-1] = ["true"], f"sleep 2; {manifests.OUT_OF_MEMORY}"
        cluster.apply(namespace, too_small)
        for wanted in ({"pod": "leak"}, {"pod": "jump"}, {"workload": "job/sweep"}):
            outcome(cause="oom-killed", **wanted)
        eventually(lambda: "last output" in ask("why", "quiet"), 120, "30 s of silence")
    assert (memory("leak")["growth"], memory("jump")["growth"]) == ("climbed", "jumped")
    assert "<polyline" in ask("why", "leak", "-o=html")
    assert written["working_set_bytes"] < 2 << 20 < 15 << 20 < written["cache_bytes"]
    assert written["suggested_limit"] == "32Mi"
    assert "try 64Mi for model" in ask("why", "job/sweep")
    [line] = daemon.records(namespace, kind="log", pod="quiet")
    assert json.loads(ask("why", "quiet", "-o=json"))["last_output"] == line["time"]
