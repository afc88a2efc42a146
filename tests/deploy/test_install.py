"""The real image and chart on the real cluster, asked through the real `kubectl afterpod`.

The releases run side by side, and each must give the same answers about the same pods.
test_default_install.py has team access.
"""

import json
import os
import pty
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from support import REPO, manifests
from support.cluster import NODE, NODE_IP, signal_inside
from support.product import eventually, records
from support.release import (
    ACCESS,
    LINES,
    Release,
    a_job_is_watched,
    a_namespace_is_deleted,
    churn_during,
    is_registered,
    local_volume,
    wait_for_the_api,
)
from support.service import service_on_node

FLUENT = f"{NODE_IP}:24225"
TEAM = {"serviceAccount": {"create": False, "name": "reader"}, "rbac": {"create": False}}


def hand_over_to_a_team(cluster, release, watched):
    """Does the admin's part of docs/deploying.md. The installer has only the `edit` role."""
    own = release.namespace
    cluster.kubectl("create", "serviceaccount", "reader", "-n", own)
    reader = ["reader", "--clusterrole=view", f"--serviceaccount={own}:reader"]
    cluster.kubectl("create", "rolebinding", *reader, "-n", watched)
    cluster.kubectl("create", "rolebinding", "team", "--clusterrole=edit", "--user=team", "-n", own)
    release.installer = ["--kube-as-user=team"]


@pytest.fixture
def their_fluent(cluster, tmp_path):
    """For the input role, an afterpod with no key stands where the user's Fluent would."""
    flags = ["--no-cluster", "--listen", FLUENT, "--allow-unauthenticated"]
    with cluster.daemon(tmp_path / "fluent", *flags) as daemon:
        yield daemon


@pytest.fixture
def releases(cluster, image, namespace, tmp_path):
    shapes = {
        "central": {
            "storage": {"type": "hostPath", "hostPath": str(tmp_path / "central"), "node": NODE},
            "archiver": {"host": NODE_IP},
            "emit": {"to": FLUENT},
        },
        "host-disks": {"shape": "per-node", "namespaces": [namespace]},
        "shared": {"shape": "per-node", "namespaces": [namespace], "storage": {"shared": True}},
        "api": {"logs": "api", "namespaces": [namespace], **TEAM},
    }
    with ExitStack() as stack:
        made = {
            name: Release(cluster, tmp_path, values, stack.enter_context(cluster.namespace()))
            for name, values in shapes.items()
        }
        for name in ("host-disks", "shared", "api"):
            mode = "ReadWriteMany" if name == "shared" else "ReadWriteOnce"
            local_volume(cluster, tmp_path / name, made[name].namespace, mode)
        hand_over_to_a_team(cluster, made["api"], namespace)
        stack.enter_context(service_on_node(cluster, made["central"].namespace, "afterpod", 24224))
        for release in made.values():
            stack.callback(release.helm, "uninstall", "afterpod", "--ignore-not-found")
            stack.callback(release.tell_all)
            release.install()
        made["central"].hurry_node_readers()
        for release in made.values():
            release.wait_until_rolled_out()
        yield made


def in_each(releases, check):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(check, releases.values()))


@pytest.mark.timeout(1500)
def test_each_shape_explains_a_deleted_pod_and_loses_no_line_in_an_upgrade(
    cluster, namespace, their_fluent, releases, tmp_path
):
    installed = time.monotonic()
    check_an_oom_killed_job(cluster, namespace, releases)
    eventually(lambda: their_fluent.records(namespace, kind="end", cause="oom-killed"), 120)
    assert not their_fluent.records(kind="log")
    releases.pop("api").helm("uninstall", "afterpod")  # it is blind while it restarts
    check_the_plugins_manners(namespace, releases["central"], releases["host-disks"])
    of_a_lost_node = tmp_path / f"shared/nodes/{namespace}/2020-01-01.lost-node.0001.logs.jsonl"
    of_a_lost_node.touch()
    check_an_upgrade_during_churn(cluster, namespace, releases)
    eventually(lambda: not of_a_lost_node.exists(), 60, "the new reader to expire it")
    check_doctor_and_purge(namespace, releases, time.monotonic() - installed)
    check_that_uninstalling_keeps_the_data(cluster, namespace, releases, tmp_path)
    manifest = (REPO / "conf" / "afterpod.yaml").read_text()
    manifest = re.sub(r'namespace: "?afterpod"?\n', f"namespace: {namespace}\n", manifest)
    cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", input=manifest)


def check_an_oom_killed_job(cluster, namespace, releases):
    # It starts before the job, so that the node to copy from is learned while it waits.
    nodes = releases["host-disks"]
    wait = nodes.command("wait", "job/train", "--for", "archived", "--timeout", "5m")
    with subprocess.Popen(wait, env=nodes.env, stdout=subprocess.PIPE, text=True) as waiting:
        script = f"echo loading the model; {manifests.OUT_OF_MEMORY}"
        cluster.apply(namespace, manifests.job(manifests.pod("train", script, memory="32Mi")))
        cluster.kubectl(
            "wait", "-n", namespace, "job/train", "--for=condition=Failed", "--timeout=3m"
        )
        cluster.delete(namespace, "job/train", "--cascade=foreground")
        assert "loading the model" in waiting.communicate()[0]
    assert waiting.returncode == 0

    def check(release):
        release.wait_until_archived("job/train", namespace)
        why = json.loads(release.ask("why", "job/train", "-n", namespace, "-o", "json").stdout)
        assert why["cause"] == "oom-killed"
        assert [pod["logs"] for pod in why["pods"]] == ["complete"]
        assert why["last_lines"]["lines"] == ["loading the model"]

    in_each(releases, check)


def check_the_plugins_manners(namespace, central, nodes):
    assert "job/train" in nodes.ask("why", "job/trian", code=1).stderr
    assert "loading the model" in nodes.ask("-n", namespace, "logs", "--grep", "the model").stdout
    assert "`pods/exec`" in nodes.ask("ls", code=1, user=nodes.kubeconfig(ACCESS[:1])).stderr

    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(central.command("why", "job/train"), env=central.env, **terminal) as why:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as screen:
            while data := screen.read(4096):
                shown += data
    assert why.returncode == 0, shown
    assert b"\x1b[" in shown

    follow = central.command("logs", "-f", "job/train", "--no-prefix")
    with subprocess.Popen(follow, env=central.env, stdout=subprocess.PIPE) as following:
        try:
            assert following.stdout.readline() == b"loading the model\n"
            assert "queries/logs" in central.processes()
        finally:
            signal_inside(following, 15)
    eventually(
        lambda: "queries/logs" not in central.processes(), 60, "the follower in the pod to end"
    )


def check_an_upgrade_during_churn(cluster, namespace, releases):
    def keys():
        secrets = cluster.get(releases["central"].namespace, "secret", "afterpod-key")
        return secrets["data"]

    def upgrade(release):
        labels = "--set=podLabels.upgraded=indeed"  # so that the fronts are replaced too
        release.replace_pods(lambda: release.install("--set=maxAge=30d,nodes.maxAge=2d", labels))

    key = keys()
    # test_default_install.py follows a Job through team access. This one goes by `kubectl exec`.
    with a_job_is_watched(cluster, namespace, [releases["host-disks"]]):
        wanted = churn_during(cluster, namespace, lambda: in_each(releases, upgrade))
    assert keys() == key
    in_each(releases, lambda release: release.check_lines(namespace, wanted))


def check_doctor_and_purge(namespace, releases, seconds):
    def check(release):
        # No further back, where other tests' pods ended.
        report = release.ask("doctor", "--last", f"{seconds:.0f}s").stdout
        assert "can be held in /var/log/afterpod-held" in report
        assert "may list and watch jobs, pods, events" in report
        assert namespace in release.ask("usage").stdout
        release.ask("purge", "job/train", "-n", namespace)
        release.ask("logs", "-n", namespace, "--grep", "the model", code=1)

    in_each(releases, check)
    assert (
        f"== node {NODE}" in releases["shared"].ask("doctor", "--node", NODE, "--skip=logs").stdout
    )


def check_that_uninstalling_keeps_the_data(cluster, namespace, releases, folder):
    wait_for_the_api(cluster)
    in_each(releases, lambda release: release.helm("uninstall", "afterpod"))
    with a_namespace_is_deleted(cluster):
        claim = cluster.get(releases["shared"].namespace, "pvc", "afterpod")
    assert not is_registered(cluster)
    assert "deletionTimestamp" not in claim["metadata"]
    for archive in (folder / "central", folder / "shared" / "nodes"):
        assert len(records(archive, namespace, kind="log", pod="churn-0")) == LINES
    assert {path.stat().st_uid for path in (folder / "central" / namespace).iterdir()} == {65532}
