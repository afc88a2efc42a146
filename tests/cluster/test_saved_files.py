"""What the real kubectl and kubelet save is imported under the right container runs."""

import shutil

from support import manifests
from support.product import afterpod, eventually, records

FAILS_ONCE = "[ -e /once/ran ] && echo second && sleep 600; touch /once/ran; echo first; exit 3"


def lines_of(archive):
    logs = sorted(records(archive, kind="log"), key=lambda line: line["time"])
    return {
        pod: [(x["container"], x["restart"], x["message"]) for x in logs if x["pod"] == pod]
        for pod in {line["pod"] for line in logs}
    }


def test_real_dumps_and_previous_logs(cluster, namespace, tmp_path):
    setup = manifests.container("echo ready") | {"name": "setup"}
    mounted = manifests.container(FAILS_ONCE) | {
        "volumeMounts": [{"name": "once", "mountPath": "/once"}]
    }
    cluster.apply(
        namespace,
        manifests.pod("failed", "echo z; echo; printf a; exit 1", initContainers=[setup]),
        manifests.pod(
            "restarted",
            containers=[mounted],
            restartPolicy="OnFailure",
            volumes=[{"name": "once", "emptyDir": {}}],
        ),
    )
    cluster.wait_for_phase(namespace, "failed", "Failed")

    def is_in_second_run():
        statuses = cluster.get(namespace, "pod", "restarted")["status"].get("containerStatuses", ())
        return any(each["restartCount"] and "running" in each["state"] for each in statuses)

    def log(*flags):
        return cluster.kubectl("logs", "-n", namespace, "restarted", "--timestamps", *flags)

    eventually(lambda: is_in_second_run() and "second" in log(), 120)
    dump = ["cluster-info", "dump", f"--namespaces={namespace}"]
    (tmp_path / "stream-json").write_text(cluster.kubectl(*dump))
    (tmp_path / "stream-yaml").write_text(cluster.kubectl(*dump, "-o", "yaml"))
    cluster.kubectl(*dump, f"--output-directory={tmp_path / 'folder'}")
    packed = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "folder")
    for number, saved in enumerate([tmp_path / "stream-json", tmp_path / "stream-yaml", packed]):
        afterpod("import", saved, "--archive", archive := tmp_path / f"archive-{number}")
        assert lines_of(archive) == {
            "failed": [("setup", 0, "ready"), ("main", 0, "z"), ("main", 0, ""), ("main", 0, "a")],
            "restarted": [("main", 1, "second")],
        }

    # The requests that `oc adm inspect` makes, saved where it saves them.
    gathered = tmp_path / "gathered" / "namespaces" / namespace / "pods" / "restarted"
    (logs := gathered / "main" / "main" / "logs").mkdir(parents=True)
    status = cluster.kubectl("get", "-n", namespace, "pod", "restarted", "-o", "yaml")
    (gathered / "restarted.yaml").write_text(status)
    (logs / "current.log").write_text(log())
    (logs / "previous.log").write_text(log("--previous"))
    afterpod("import", tmp_path / "gathered", "--archive", archive := tmp_path / "archive")
    assert lines_of(archive) == {"restarted": [("main", 0, "first"), ("main", 1, "second")]}
