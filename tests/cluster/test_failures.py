"""Failures that depend on what kubelet and the runtime really write."""

import json

from support import manifests
from support.cases import check_archive
from support.product import eventually

SECRET = "canary-81f3c2"
GROW = "until [ $(cat /sys/fs/cgroup/memory/memory.limit_in_bytes) -gt 40000000 ]; do sleep 1; done"


def with_container(name, script="sleep 600", **fields):
    return manifests.pod(name, containers=[manifests.container(script, **fields)])


def test_hooks_probes_and_limits(cluster, namespace, tmp_path):
    hook = {"exec": {"command": ["sh", "-c", f"echo refused {SECRET}; exit 3"]}}
    url = {"httpGet": {"port": 9, "path": f"/join?key={SECRET}"}}
    slow = {"exec": {"command": ["sh", "-c", f"sleep 9 # {SECRET}"]}, "failureThreshold": 1}
    looping = {"restartPolicy": "Always"}
    pods = [
        with_container("exec-hook", lifecycle={"postStart": hook}),
        with_container("http-hook", lifecycle={"postStart": url}),
        with_container("probe", livenessProbe=slow | {"periodSeconds": 1}),
        with_container("command", command=[f"/bin/train --key {SECRET}"]),
        with_container("nul", env=[{"name": "KEY", "value": f"{SECRET}\0"}]),
        manifests.pod("whole", manifests.OUT_OF_MEMORY, resources={"limits": {"memory": "32Mi"}}),
        manifests.pod("resized", f"{GROW}; {manifests.OUT_OF_MEMORY}", memory="32Mi"),
    ]
    for pod in pods[:2]:  # only a container that waits to restart has the hook in its status
        pod["spec"] |= looping
    expected = {
        "exec-hook": ("start-error", "postStart"),
        "http-hook": ("start-error", "postStart"),
        "probe": ("probe-failed", "timed out"),
        "command": ("start-error", "/bin/train"),
        "nul": ("start-error", "environment variable"),
        "whole": ("oom-killed", "the pod's 32Mi"),
        "resized": ("oom-killed", "its 48Mi"),
    }
    with cluster.daemon(tmp_path / "archive") as daemon:
        cluster.apply(namespace, *pods)
        cluster.wait_for_phase(namespace, "resized", "Running")
        amounts = {"limits": {"memory": "48Mi"}, "requests": {"memory": "48Mi"}}
        patch = json.dumps({"spec": {"containers": [{"name": "main", "resources": amounts}]}})
        cluster.kubectl(
            "-n", namespace, "patch", "pod/resized", "--subresource=resize", "-p", patch
        )
        eventually(
            lambda: {r["pod"] for r in daemon.records(namespace, kind="exit")} == {*expected}
        )
        eventually(lambda: len(daemon.records(namespace, kind="end")) == len(pods) - 2)
    for name, (cause, text) in expected.items():
        wanted = {"cause": cause, "verdict_has": [text], "archive_lacks": [SECRET]}
        check_archive(daemon.archive, {"target": name, "namespace": namespace} | wanted)
