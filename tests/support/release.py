"""A release of the real chart on the test cluster, and the real `kubectl afterpod`."""

import json
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support import manifests
from support.cluster import NODE
from support.deploy import CHART, REPOSITORY, program, run
from support.product import environment, eventually

LINES = 200
API_SERVICE = "apiservice/v1.archive.afterpod"
# What docs/deploying.md says that a user of `kubectl exec` needs.
ACCESS = [manifests.rule("pods", "get list"), manifests.rule("pods/exec", "get create")]


class Release:
    def __init__(self, cluster, folder, values, namespace):
        self.cluster, self.folder, self.namespace = cluster, folder, namespace
        self.values = {"image": {"repository": REPOSITORY, "pullPolicy": "Never"}, **values}
        self.user = self.kubeconfig(ACCESS)
        self.installer = []  # flags that name another user than the admin
        plugin = folder / "kubectl-afterpod"
        plugin.write_text(f"#!{sys.executable}\nfrom afterpod.cli.kubectl import main\nmain()\n")
        plugin.chmod(0o755)

    def helm(self, *args):
        command = [program("helm"), *args, "-n", self.namespace]
        return self.cluster.run(*command, input=json.dumps(self.values))

    def install(self, *flags, chart=CHART):
        self.helm("upgrade", "--install", "afterpod", chart, "-f", "-", *self.installer, *flags)

    def wait_until_rolled_out(self):
        for name in self.cluster.kubectl(
            "get", "deploy,ds", "-n", self.namespace, "-oname"
        ).split():
            self.cluster.kubectl("rollout", "status", name, "-n", self.namespace, "--timeout=180s")

    def pods(self):
        return {
            pod["metadata"]["name"] for pod in self.cluster.get(self.namespace, "pods")["items"]
        }

    def replace_pods(self, upgrade):
        old_pods = self.pods()
        upgrade()
        self.wait_until_rolled_out()
        eventually(lambda: not old_pods & self.pods(), 300, "the old pods to go")

    def check_lines(self, namespace, wanted):
        def archived():
            lines = self.ask("logs", "-n", namespace, "-l", "a=churn", "-o", "json").stdout
            found = Counter((r["pod"], r["message"]) for r in map(json.loads, lines.splitlines()))
            return found if found.keys() >= wanted.keys() else None

        assert eventually(archived, 120, f"every line in {self.values}") == wanted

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

    def wait_until_archived(self, target, namespace, user=None):
        """Just after an install, the archiver may not have heard from a node reader yet."""
        words = "wait", target, "-n", namespace, "--for=archived", "--timeout=3m"

        def knows_of_a_reader():
            done = run(*self.command(*words, user=user), env=self.env, check=False, timeout=300)
            return "has written here" not in done.stderr and done

        done = eventually(knows_of_a_reader, 120, "a node reader's first records")
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        assert "command terminated" not in done.stderr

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


def churn_during(cluster, namespace, work):
    """Creates and deletes pods until `work` returns, and gives the lines that they printed."""
    names = []
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        while not working.done() or not names:
            more = [f"churn-{len(names) + number}" for number in range(4)]
            # Some go at once, and some are halfway when their reader is replaced.
            pods = [
                manifests.pod(name, f"seq 99; sleep {at}; seq 100 {LINES}", labels={"a": "churn"})
                for at, name in enumerate(more)
            ]
            cluster.churn(namespace, pods)
            names += more
        working.result()
    print(f"{len(names)} pods came and went")
    return Counter((name, str(number + 1)) for name in names for number in range(LINES))


def is_registered(cluster):
    return bool(cluster.kubectl("get", API_SERVICE, "--ignore-not-found", "-oname"))


def wait_for_the_api(cluster):
    discovery = ["get", "--raw", "/apis/archive.afterpod/v1"]
    eventually(lambda: cluster.kubectl(*discovery, check=False), 180, "the API")


@contextmanager
def a_namespace_is_deleted(cluster):
    """Its deletion begins now and must finish. That takes seconds, which the block can use."""
    with cluster.namespace() as name:
        pass
    yield
    cluster.kubectl("wait", "--for=delete", f"namespace/{name}", "--timeout=120s")
