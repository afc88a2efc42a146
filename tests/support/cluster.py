"""Drives tests/testcluster: a real one-node cluster in namespaces of its own.

Its network is private, so whatever talks to it runs inside (`run`, `daemon`) or opens its sockets
under `network`. Files under pytest's temporary folders are the same on both sides.
"""

import ctypes
import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from support import REPO, manifests
from support.product import AFTERPOD, Daemon, eventually

SCRIPT = REPO / "tests" / "testcluster"
TOOLS = Path(
    os.environ.get("TESTCLUSTER_TOOLS")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "testcluster")
)
NODE = "node-1"
NODE_IP = "10.244.0.1"
API_IP = "10.96.0.1"

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {
            "level": "Metadata",
            "verbs": ["create", "delete", "deletecollection"],
            "resources": [
                {"group": "", "resources": ["pods", "pods/eviction"]},
                {"group": "batch", "resources": ["jobs"]},
            ],
        }
    ],
}


def why_unavailable():
    if sys.platform != "linux":
        return "the test cluster needs Linux"
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if not Path("/sys/fs/cgroup/memory/tasks").exists():
        return "the test cluster needs cgroup v1 or hybrid"
    if not (TOOLS / "bin" / "etcd").exists():
        return "the test cluster's programs are missing: run tests/testcluster install"
    return None


class Cluster:
    """As a context manager it starts, and always stops."""

    def __init__(self, folder):
        self.folder = Path(folder)
        state = self.folder / "state"
        self.var_log = state / "data" / "log"  # /var/log, as seen from outside
        self.ca = state / "data" / "pki" / "ca.crt"
        self.admin_kubeconfig = self.ca.with_name("admin.kubeconfig")
        self.audit_log = self.folder / "audit.jsonl"
        self.static_pods = self.folder / "static-pods"  # kubelet runs the manifests put here
        self._init_pid_file = state / "init.pid"
        self._script = ["env", f"TESTCLUSTER_STATE={state}", f"TESTCLUSTER_TOOLS={TOOLS}", SCRIPT]
        self._numbers = itertools.count(1)
        self.prefix = [*self._script, "exec"]  # put before a command to run it inside

    def __enter__(self):
        self.static_pods.mkdir()
        policy = self.folder / "audit-policy.json"
        policy.write_text(json.dumps(AUDIT_POLICY))
        kubelet = {
            "containerLogMaxSize": "1Mi",
            "containerLogMonitorInterval": "3s",  # the shortest that kubelet takes
            "staticPodPath": self.static_pods,
            "maxPods": 250,
        }
        settings = {
            "TESTCLUSTER_APISERVER_ARGS": (
                f"--audit-policy-file={policy} --audit-log-path={self.audit_log}"
            ),
            "TESTCLUSTER_KUBELET_CONFIG": "\n".join(f"{k}: {v}" for k, v in kubelet.items()),
        }
        # Its stdin closes however this process ends, so not even SIGKILL leaves a cluster behind.
        self._undertaker = subprocess.Popen(
            ["sh", "-c", 'read -r _; exec "$@" down', "sh", *self._script],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        _run([*self._script, "up"], env={**os.environ, **settings})
        return self

    def __exit__(self, *_):
        self._undertaker.stdin.close()
        assert self._undertaker.wait() == 0, f"the cluster in {self.folder} did not stop cleanly"

    # --- Running things inside ---

    def run(self, *command, **options):
        """Runs a command to its end, as the cluster's admin, and returns its output."""
        return _run([*self.prefix, *command], **options)

    def daemon(self, archive, *args, env=None, command=AFTERPOD):
        """`afterpod run` inside, as the admin unless `env` or a flag says otherwise."""
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        return _DaemonInside(archive, *args, command=[*self.prefix, "env", *variables, *command])

    @contextmanager
    def network(self):
        """Sockets that this thread opens meanwhile belong to the cluster's network for good."""
        init = self._init_pid_file.read_text().split()[0]
        with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{init}/ns/net") as theirs:
            _enter_namespace(theirs)
            try:
                yield
            finally:
                _enter_namespace(ours)

    def import_image(self, archive):
        _run([*self._script, "image-import", archive])

    # --- Objects ---

    def kubectl(self, *args, **options):
        return self.run("kubectl", *args, **options)

    def get(self, namespace, *args):
        return json.loads(self.kubectl("get", "-n", namespace, "-o", "json", *args))

    def apply(self, namespace, *objects):
        """Creates or updates the objects, and returns their uids."""
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        options = ["--server-side", "--validate=false", "-o", "jsonpath={..metadata.uid}"]
        return self.kubectl("apply", "-n", namespace, *options, "-f", "-", input=listed).split()

    def delete(self, namespace, *args):
        """Returns when the objects are gone, unless given --wait=false."""
        self.kubectl("delete", "-n", namespace, *args)

    def wait_for_phase(self, namespace, pod, phase):
        condition = f"--for=jsonpath={{.status.phase}}={phase}"
        self.kubectl("wait", "-n", namespace, f"pod/{pod}", condition, "--timeout=120s")

    def _pods_to_delete(self, namespace):
        """All but those with the label `stays`."""
        return self.kubectl("get", "pods", "-n", namespace, "-l=!stays", "-o=name").split()

    def delete_ended_pods(self, namespace):
        ended = "--field-selector=status.phase!=Pending,status.phase!=Running"
        self.delete(namespace, "pods", ended, "--wait=false")

    def delete_pods_as_they_end(self, namespace):
        """Acts as a batch controller does, until the namespace has no pod left."""

        def sweep():
            self.delete_ended_pods(namespace)
            return not self._pods_to_delete(namespace)

        eventually(sweep, 400, f"the pods in {namespace} to end")

    def churn(self, namespace, pods, at_once=8):
        """Runs the pods a few at a time, deletes each as it ends, and returns their uids.

        Started all together they would overload kubelet, and their log files would linger.
        """
        waiting, uids = list(pods), []

        def top_up():
            self.delete_ended_pods(namespace)
            room = at_once - len(self._pods_to_delete(namespace))
            if room > 0:
                uids.extend(self.apply(namespace, *waiting[:room]))
                del waiting[:room]
            return not waiting

        eventually(top_up, 400, "room for every pod")
        self.delete_pods_as_they_end(namespace)
        return uids

    @contextmanager
    def namespace(self):
        """A new namespace that is ready for pods. Its removal is not waited for."""
        name = f"test-{next(self._numbers)}"
        self.kubectl("create", "namespace", name)
        try:
            eventually(lambda: self.get(name, "serviceaccounts")["items"], 120, "its account")
            yield name
        finally:
            # A namespace takes seconds to begin emptying, and its pods would burden the next test.
            self.delete(name, "jobs,pods", "--all", "--wait=false")
            self.kubectl("delete", "namespace", name, "--wait=false")

    # --- Credentials ---

    def token(self, namespace, rules=manifests.WATCH_RULES, cluster_wide=True):
        """The token of a new service account that may do only what `rules` say."""
        name = f"account-{next(self._numbers)}"
        self.apply(namespace, *manifests.service_account(name, namespace, rules, cluster_wide))
        return self.kubectl("create", "token", name, "-n", namespace).strip()

    def kubeconfig(self, server=f"https://{API_IP}", **user):
        """The path of a new kubeconfig, as in `kubeconfig(token=cluster.token(namespace))`."""
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [
                {"name": "test", "cluster": {"server": server, "certificate-authority": self.ca}}
            ],
            "users": [{"name": "test", "user": user}],
        }
        path = self.folder / f"{next(self._numbers)}.kubeconfig"
        path.write_text(json.dumps(config, default=str))
        return path

    # --- Outages of kube-apiserver, kubelet, containerd and the other components ---

    @contextmanager
    def stopped(self, component):
        """Kills it, and starts it again afterwards. Containers run on meanwhile.

        Kubelet cannot start without containerd: to stop both, stop kubelet first.
        """
        _run([*self._script, "stop", component])
        try:
            yield
        finally:
            _run([*self._script, "start", component])

    @contextmanager
    def paused(self, component):
        """Freezes it, so that its connections stay open and silent."""
        self.run("sh", "-c", f"kill -STOP $(cat /run/{component}.pid)")
        try:
            yield
        finally:
            self.run("sh", "-c", f"kill -CONT $(cat /run/{component}.pid)")

    def restart_api_server(self):
        """It forgets its history: a pod or Job watch from an older version then gets 410."""
        with self.stopped("kube-apiserver"):
            pass


def pid_inside(process):
    """Of the command in a Popen of `Cluster.prefix`, or None if it has ended.

    The Popen itself is nsenter, which passes on its child's exit status but no signals.
    """
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it ended while we looked
            if int(stat.read_text().rpartition(")")[2].split()[1]) == process.pid:
                return int(stat.parent.name)
    return None


def signal_inside(process, number):
    if process.poll() is None and (pid := pid_inside(process)):
        os.kill(pid, number)
    if number == signal.SIGCONT:
        process.send_signal(number)  # nsenter stops when its child does


class _DaemonInside(Daemon):
    def send_signal(self, number):
        signal_inside(self.process, number)


def _run(command, check=True, **options):
    argv = list(map(str, command))
    done = subprocess.run(argv, capture_output=True, encoding="utf-8", **options)
    assert not check or done.returncode == 0, f"{' '.join(argv)}\n{done.stderr}"
    return done.stdout


def _enter_namespace(file):
    # os.setns came only with Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0) != 0:
        raise OSError(ctypes.get_errno(), f"cannot enter {file.name}")
