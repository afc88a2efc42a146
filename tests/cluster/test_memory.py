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
