"""The manual's retry example, on a Job that is drained and then fails by itself."""

import json
import re
import signal
import subprocess
import sys

from support import REPO, manifests
from support.cluster import signal_inside
from support.product import environment, eventually

EXAMPLE = re.findall(r"```python\n(.*?)```", (REPO / "docs/python.md").read_text(), re.DOTALL)[-1]
CALL = """
import sys
answer = run_job(afterpod.Archive(sys.argv[1]), json.loads(sys.argv[2]))
print(answer.blame, answer.diagnosis.line)
"""
# The first Job is drained while it waits. Only the second sees the annotation.
SCRIPT = "until grep -q ^go= /marks/all; do sleep 0.2; done; echo \"KeyError: 'label'\" >&2; exit 1"


def test_a_job_is_retried_only_after_a_failure_of_the_cluster(cluster, namespace, tmp_path):
    def running(other_than=None):
        pods = cluster.get(namespace, "pods", "--field-selector=status.phase=Running")["items"]
        names = {pod["metadata"]["name"] for pod in pods} - {other_than}
        return names.pop() if names else None

    items = [{"path": "all", "fieldRef": {"fieldPath": "metadata.annotations"}}]
    main = manifests.container(SCRIPT, volumeMounts=[{"name": "marks", "mountPath": "/marks"}])
    volumes = [{"name": "marks", "downwardAPI": {"items": items}}]
    job = manifests.job(manifests.pod("train", containers=[main], volumes=volumes), backoffLimit=0)
    job["metadata"] = {"generateName": "train-", "namespace": namespace}
    with cluster.daemon(tmp_path / "archive", "--api-logs", "-n", namespace) as daemon:
        command = [sys.executable, "-c", EXAMPLE + CALL, daemon.archive, json.dumps(job)]
        with subprocess.Popen(
            [*cluster.prefix, *command], stdout=subprocess.PIPE, text=True, env=environment()
        ) as script:
            try:
                first = eventually(running, 120)
                eviction = {
                    "apiVersion": "policy/v1",
                    "kind": "Eviction",
                    "metadata": {"name": first},
                }
                path = f"/api/v1/namespaces/{namespace}/pods/{first}/eviction"
                cluster.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))
                second = eventually(lambda: running(other_than=first), 120)
                cluster.kubectl("annotate", "-n", namespace, "pod", second, "go=1")
                printed, _ = script.communicate(timeout=180)
            finally:
                signal_inside(script, signal.SIGKILL)
    assert printed == "workload KeyError: 'label'\n"
    assert len(cluster.get(namespace, "jobs")["items"]) == 2
