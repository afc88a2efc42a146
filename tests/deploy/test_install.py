"""The real image and chart on the real cluster, asked through the real `kubectl afterpod`.

It is one test, so that one worker builds the image once. The releases run side by side, and each
must give the same answers about the same pods.
"""

import json
import os
import pty
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from afterpod import __version__
from support import REPO, manifests
from support.cluster import NODE, NODE_IP, signal_inside
from support.deploy import CHART, REPOSITORY, build_image, program, run
from support.product import environment, eventually, records
from support.service import service_on_node

LINES = 200
FLUENT = f"{NODE_IP}:24225"
# What docs/deploying.md says that a user of the plugin needs.
ACCESS = [manifests.rule("pods", "get list"), manifests.rule("pods/exec", "get create")]
TEAM = {"serviceAccount": {"create": False, "name": "reader"}, "rbac": {"create": False}}


class Release:
    def __init__(self, cluster, folder, values, namespace):
        self.cluster, self.folder, self.namespace = cluster, folder, namespace
        self.values = {"image": {"repository": REPOSITORY, "pullPolicy": "Never"}, **values}
        self.user = self.kubeconfig(ACCESS)
        self.installer = []  # flags that name another user than the admin

    def helm(self, *args):
        command = [program("helm"), *args, "-n", self.namespace]
        return self.cluster.run(*command, input=json.dumps(self.values))

    def install(self, *flags):
        self.helm("upgrade", "--install", "afterpod", CHART, "-f", "-", *self.installer, *flags)

    def wait_until_rolled_out(self):
        for name in self.cluster.kubectl(
            "get", "deploy,ds", "-n", self.namespace, "-oname"
        ).split():
            self.cluster.kubectl("rollout", "status", name, "-n", self.namespace, "--timeout=180s")

    def pods(self):
        return {
            pod["metadata"]["name"] for pod in self.cluster.get(self.namespace, "pods")["items"]
        }

    def kubeconfig(self, rules):
        token = self.cluster.token(self.namespace, rules, cluster_wide=False)
        return self.cluster.kubeconfig(token=token)

    def command(self, *args, user=None):
        flags = ["--kubeconfig", user or self.user]
        return [*self.cluster.prefix, "kubectl", "afterpod", *args, *flags]

    @property
    def env(self):
        path = f"{self.folder}{os.pathsep}{os.environ['PATH']}"
        return environment(PATH=path, AFTERPOD_RELEASE=self.namespace, TERM="xterm-256color")

    def ask(self, *args, code=0, user=None):
        done = run(*self.command(*args, user=user), env=self.env, check=False, timeout=300)
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        assert "command terminated" not in done.stderr
        return done

    def processes(self):
        """The command lines in its archiver's container."""
        where = ["-n", self.namespace, "deploy/afterpod", "-c", "afterpod"]
        return self.cluster.kubectl("exec", *where, "--", "sh", "-c", "cat /proc/*/cmdline || :")

    def tell_all(self):
        print(self.cluster.kubectl("get", "pods,events", "-n", self.namespace))
        selector = ["-l", "app.kubernetes.io/name=afterpod", "--all-containers", "--prefix"]
        print(self.cluster.kubectl("logs", "-n", self.namespace, *selector, check=False))


def local_volume(cluster, folder, namespace, mode):
    """What a storage class would provide for the chart's claim: an empty folder of root's."""
    folder.mkdir()
    on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}
    spec = {
        "capacity": {"storage": "50Gi"},
        "accessModes": [mode],
        "claimRef": {"namespace": namespace, "name": "afterpod"},
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace}}
    cluster.apply(namespace, {**volume, "spec": spec})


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
def releases(cluster, namespace, tmp_path):
    (tmp_path / "build").mkdir()
    image = build_image("Dockerfile", f"{REPOSITORY}:{__version__}", tmp_path / "build")
    cluster.import_image(image)
    image.unlink()
    plugin = tmp_path / "kubectl-afterpod"
    plugin.write_text(f"#!{sys.executable}\nfrom afterpod.cli.kubectl import main\nmain()\n")
    plugin.chmod(0o755)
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
    check_team_access(cluster, namespace, releases["shared"], "churn-0", str(LINES))
    check_that_uninstalling_keeps_the_data(cluster, namespace, releases, tmp_path)
    manifest = (REPO / "conf" / "afterpod.yaml").read_text()
    manifest = manifest.replace('namespace: "afterpod"', f"namespace: {namespace}")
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
        release.ask("wait", "job/train", "-n", namespace, "--for", "archived", "--timeout", "3m")
        why = json.loads(release.ask("why", "job/train", "-n", namespace, "-o", "json").stdout)
        assert why["cause"] == "oom-killed"
        assert [pod["logs"] for pod in why["pods"]] == ["complete"]
        assert why["last_lines"]["lines"] == ["loading the model"]

    in_each(releases, check)


def check_the_plugins_manners(namespace, central, nodes):
    assert "job/train" in nodes.ask("why", "job/trian", code=1).stderr
    assert "loading the model" in nodes.ask("-n", namespace, "logs", "--grep", "the model").stdout
    assert "`pods/exec`" in central.ask("ls", code=1, user=central.kubeconfig(ACCESS[:1])).stderr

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
            assert "job/train" in central.processes()
        finally:
            signal_inside(following, 15)
    eventually(lambda: "job/train" not in central.processes(), 60, "the follower in the pod to end")


def check_an_upgrade_during_churn(cluster, namespace, releases):
    def keys():
        secrets = cluster.get(releases["central"].namespace, "secret", "afterpod-key")
        return secrets["data"]

    def upgrade(release):
        old_pods = release.pods()
        release.install("--set", "maxAge=30d,nodes.maxAge=2d")
        release.wait_until_rolled_out()
        eventually(lambda: not old_pods & release.pods(), 300, "the old pods to go")

    key, names = keys(), []
    with ThreadPoolExecutor() as pool:
        upgraded = pool.submit(in_each, releases, upgrade)
        while not upgraded.done() or not names:
            more = [f"churn-{len(names) + number}" for number in range(4)]
            # Some go at once, and some are halfway when their reader is replaced.
            pods = [
                manifests.pod(name, f"seq 99; sleep {at}; seq 100 {LINES}", labels={"a": "churn"})
                for at, name in enumerate(more)
            ]
            cluster.churn(namespace, pods)
            names += more
        upgraded.result()
    assert keys() == key
    wanted = Counter((name, str(number + 1)) for name in names for number in range(LINES))
    print(f"{len(names)} pods came and went during the upgrade")

    def check(release):
        def archived():
            lines = release.ask("logs", "-n", namespace, "-l", "a=churn", "-o", "json").stdout
            found = Counter((r["pod"], r["message"]) for r in map(json.loads, lines.splitlines()))
            return found if found.keys() >= wanted.keys() else None

        assert eventually(archived, 120, f"every line in {release.values}") == wanted

    in_each(releases, check)


def check_doctor_and_purge(namespace, releases, seconds):
    def check(release):
        # No further back, where other tests' pods ended.
        report = release.ask("doctor", "--last", f"{seconds:.0f}s").stdout
        assert "can be held in /var/log/afterpod-held" in report
        assert "may list and watch jobs, pods, events" in report
        release.ask("purge", "job/train", "-n", namespace)
        release.ask("logs", "-n", namespace, "--grep", "the model", code=1)

    in_each(releases, check)


def check_team_access(cluster, namespace, release, pod, last_line):
    """The server's own container. tests/cluster/test_team_access.py has the rest."""

    def certificate():
        return cluster.get(release.namespace, "secret", "afterpod-api-tls")["data"]

    release.values["serve"] = {"enabled": True, "apiService": {"enabled": True}}
    release.install()
    installed = certificate()
    release.install()
    assert certificate() == installed
    release.wait_until_rolled_out()
    available = ["apiservice/v1.archive.afterpod", "--for=condition=Available", "--timeout=3m"]
    cluster.kubectl("wait", *available)
    cluster.kubectl(
        "create", "rolebinding", "ann", "--clusterrole=view", "--user=ann", "-n", namespace
    )
    as_ann = ["logs", pod, "-n", namespace, "--tail=1", "--as=ann"]
    assert release.ask(*as_ann, user=cluster.admin_kubeconfig).stdout == f"{last_line}\n"


def check_that_uninstalling_keeps_the_data(cluster, namespace, releases, folder):
    in_each(releases, lambda release: release.helm("uninstall", "afterpod"))
    claim = cluster.get(releases["shared"].namespace, "pvc", "afterpod")
    assert "deletionTimestamp" not in claim["metadata"]
    for archive in (folder / "central", folder / "shared" / "nodes"):
        assert len(records(archive, namespace, kind="log", pod="churn-0")) == LINES
    assert {path.stat().st_uid for path in (folder / "central" / namespace).iterdir()} == {65532}
