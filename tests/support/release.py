"""A release of the real chart on the test cluster, and the real `kubectl afterpod`."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from support import manifests
from support.cluster import NODE, signal_inside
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

    def hurry_node_readers(self):
        """Kubelet retries the mount of their key ever more rarely, and a new pod's at once."""
        key = ["get", "secret/afterpod-key", "-n", self.namespace, "--ignore-not-found"]
        eventually(lambda: self.cluster.kubectl(*key), 180, "the key")
        waiting = (
            "-l=app.kubernetes.io/component=node-reader",
            "--field-selector=status.phase=Pending",
        )
        self.cluster.delete(self.namespace, "pods", *waiting)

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
        self.ask("wait", target, "-n", namespace, "--for=archived", "--timeout=4m", user=user)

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


@contextmanager
def a_job_is_watched(cluster, namespace, releases, user=None):
    """`wait` and `logs -f` follow a Job that prints throughout the block, which must cut their
    connections. They must miss nothing, and repeat nothing."""
    script = "until [ -e /tmp/done ]; do i=$((i+1)); echo $i; sleep 0.2; done; echo end $i"
    cluster.apply(
        namespace, manifests.job(manifests.pod("steady", script, labels={"stays": "yes"}))
    )
    with ExitStack() as stack:

        def start(release, *words):
            command = release.command(*words, "job/steady", "-n", namespace, user=user)
            said = release.folder / f"{release.namespace}.{words[0]}.stderr"
            pipes = {"stdout": subprocess.PIPE, "stderr": stack.enter_context(said.open("w"))}
            process = subprocess.Popen(command, env=release.env, text=True, **pipes)
            process.said = said.read_text
            stack.enter_context(process)
            stack.callback(lambda: print(command, process.said()))
            stack.callback(signal_inside, process, 15)
            return process

        waits = [start(release, "wait", "--timeout=20m") for release in releases]
        assert all(any("Started container" in line for line in wait.stdout) for wait in waits)
        follows = [start(release, "logs", "-f", "--no-prefix") for release in releases]
        assert [follow.stdout.readline() for follow in follows] == ["1\n"] * len(follows)
        yield
        cluster.kubectl("exec", "-n", namespace, "job/steady", "--", "touch", "/tmp/done")
        for wait, follow in zip(waits, follows, strict=True):
            events, _, answer = wait.stdout.read().partition("\njob/steady: ")
            assert (wait.wait(), "Started container" in events) == (0, False), events
            assert answer.startswith("succeeded")
            last = 1
            while (text := follow.stdout.readline()) != f"end {last}\n":
                last += 1
                assert text == f"{last}\n"
            assert all("reconnecting" in each.said() for each in (wait, follow))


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
