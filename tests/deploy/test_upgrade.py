"""The upgrade from the previous release, which is built from the repository's history."""

import subprocess

import pytest

from support import REPO, deploy
from support.cluster import NODE_IP
from support.release import Release, churn_during, local_volume, wait_for_the_api
from support.sender import IS_LONG
from support.service import service_on_node

PREVIOUS_COMMIT, PREVIOUS_VERSION = "5beeb01", "0.1.0"
TEAM_ACCESS = "--set=serve.enabled=true,serve.apiService.enabled=true"
ONE_ACCOUNT = "--set=serviceAccount.create=false,serviceAccount.name=default"

pytestmark = pytest.mark.skipif(not IS_LONG, reason="it builds a second image")


@pytest.fixture(scope="module")
def previous_chart(cluster, tmp_path_factory):
    source, folder = (tmp_path_factory.mktemp(name) for name in ("previous", "build"))
    files = subprocess.check_output(["git", "archive", PREVIOUS_COMMIT], cwd=REPO)
    subprocess.run(["tar", "-x"], input=files, cwd=source, check=True)
    tag = f"{deploy.REPOSITORY}:{PREVIOUS_VERSION}"
    cluster.import_image(deploy.build_image("Dockerfile", tag, folder, source=source))
    return source / "conf" / "chart"


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("before", "reuse"),
    [
        ([], "--reset-then-reuse-values"),
        ([TEAM_ACCESS], "--reuse-values"),
        ([TEAM_ACCESS, ONE_ACCOUNT], "--reset-then-reuse-values"),
    ],
)
def test_no_line_is_lost(cluster, image, previous_chart, namespace, tmp_path, before, reuse):
    with cluster.namespace() as home, service_on_node(cluster, home, "afterpod", 24224):
        release = Release(cluster, tmp_path, {"archiver": {"host": NODE_IP}}, home)
        local_volume(cluster, tmp_path / "archive", home, "ReadWriteOnce")

        def upgrade():
            release.replace_pods(lambda: release.helm("upgrade", "afterpod", deploy.CHART, reuse))

        try:
            release.install(*before, chart=previous_chart)
            release.wait_until_rolled_out()
            key = cluster.get(home, "secret", "afterpod-key")["data"]
            wanted = churn_during(cluster, namespace, upgrade)
            assert cluster.get(home, "secret", "afterpod-key")["data"] == key
            wait_for_the_api(cluster)
            release.user = cluster.admin_kubeconfig
            release.check_lines(namespace, wanted)
            account = cluster.get(home, "ds/afterpod-node")["spec"]["template"]["spec"]
            as_node = f"--as=system:serviceaccount:{home}:{account['serviceAccountName']}"
            rights = cluster.kubectl("auth", "can-i", "--list", "-n", home, as_node)
            assert "pods" in rights
            assert "secrets" not in rights
        finally:
            release.tell_all()
            release.helm("uninstall", "afterpod")
