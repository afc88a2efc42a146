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


def test_a_climb_a_jump_and_a_large_file_are_told_apart(cluster, namespace, tmp_path):
    def why(name):
        asked = afterpod("why", name, "-o", "json", "--archive", daemon.archive)
        return json.loads(asked.stdout)

    def memory(name):
        return why(name)["pods"][0]["containers"][0]["memory"]

    leak = 'for (s = "x"; n < 20; n++) s = s s; for (;;) { a[n++] = s n; system("sleep 0.5") }'
    scripts = {
        "leak": f"exec awk 'BEGIN {{ {leak} }}'",
        "jump": f"sleep 14; {manifests.OUT_OF_MEMORY}",
        "file": "sleep 5; dd if=/dev/zero of=/big bs=64k count=320; sleep 10",
    }
    pods = [manifests.pod(name, script, memory="32Mi") for name, script in scripts.items()]
    flags = "--node-logs", "/var/log/pods", "-n", namespace
    with cluster.daemon(tmp_path / "archive", *flags) as daemon:
        cluster.apply(namespace, *pods, manifests.pod("quiet", "echo step 1; sleep 600"))
        eventually(lambda: len(daemon.records(namespace, kind="end")) == 3, 180)
    assert (memory("leak")["growth"], memory("jump")["growth"]) == ("climbed", "jumped")
    written = memory("file")
    assert written["working_set_bytes"] < 2 << 20 < 15 << 20 < written["cache_bytes"]
    assert written["suggested_limit"] == "32Mi"
    [line] = [
        record for record in daemon.records(namespace, kind="log") if record["pod"] == "quiet"
    ]
    assert why("quiet")["last_output"] == line["time"]
