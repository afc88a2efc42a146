"""conf/afterpod.yaml, applied and deleted as its header says."""

import pytest

from support import REPO, manifests
from support.cluster import NODE_IP
from support.deploy import REPOSITORY
from support.release import (
    Release,
    a_namespace_is_deleted,
    is_registered,
    local_volume,
    wait_for_the_api,
)
from support.sender import IS_LONG
from support.service import service_on_node

pytestmark = pytest.mark.skipif(not IS_LONG, reason="it takes two installs of its own")


@pytest.mark.timeout(1500)
def test_deleting_it_keeps_the_archive_and_blocks_no_deletion(cluster, image, namespace, tmp_path):
    manifest = (REPO / "conf" / "afterpod.yaml").read_text()
    manifest = manifest.replace("registry.invalid/afterpod", REPOSITORY)
    manifest = manifest.replace("afterpod.afterpod.svc:", f"{NODE_IP}:")  # for lack of DNS
    cluster.kubectl("apply", "-f", REPO / "conf" / "afterpod-storage.yaml")
    local_volume(cluster, tmp_path / "archive", "afterpod", "ReadWriteOnce")
    release = Release(cluster, tmp_path, {}, "afterpod")
    release.user = cluster.admin_kubeconfig

    def run_pod_and_delete_afterpod(name):
        cluster.kubectl("apply", "-f", "-", input=manifest)
        try:
            wait_for_the_api(cluster)
            release.wait_until_rolled_out()
            cluster.apply(namespace, manifests.pod(name, f"echo {name}"))
            release.wait_until_archived(name, namespace)
            cluster.delete(namespace, f"pod/{name}")
            return release.ask("logs", "-n", namespace, "--no-prefix").stdout
        finally:
            release.tell_all()
            cluster.kubectl("delete", "-f", "-", input=manifest)

    with service_on_node(cluster, "afterpod", "afterpod", 24224):
        assert run_pod_and_delete_afterpod("first") == "first\n"
        with a_namespace_is_deleted(cluster):
            cluster.kubectl("wait", "--for=delete", "pods", "--all", "-n", "afterpod")
        assert not is_registered(cluster)
        assert "deletionTimestamp" not in cluster.get("afterpod", "pvc/afterpod")["metadata"]
        assert run_pod_and_delete_afterpod("second") == "first\nsecond\n"
    cluster.kubectl("delete", "namespace", "afterpod", "--timeout=180s")
