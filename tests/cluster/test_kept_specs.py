"""A dead Job is run again from its kept spec, by those who may read it."""

import json
import sys

from support import manifests
from support.cluster import signal_inside
from support.product import AFTERPOD, afterpod, eventually
from support.receiver import StrictReceiver
from support.serving import Server

PLUGIN = [sys.executable, "-c", "from afterpod.cli.kubectl import main; main()"]
LOGS = manifests.rule("pods/log", "get")


class ServerInside(Server):
    def send_signal(self, number):
        signal_inside(self.process, number)


def job(rate):
    env = [{"name": "HF_TOKEN", "value": "hunter2"}, {"name": "YES", "value": "y"}]
    main = manifests.container('[ "$1" = 0.1 ]', args=["--lr", rate], env=env)
    made = manifests.job(manifests.pod("train", containers=[main]))
    made["metadata"]["annotations"] = {"afterpod/keep-spec": "true"}
    del made["spec"]["template"]["spec"]["automountServiceAccountToken"]
    return made


def test_a_kept_spec_is_compared_guarded_run_again_and_purged(cluster, namespace, tmp_path):
    def local(*args):
        return afterpod(*args, "-n", namespace, "--archive", daemon.archive)

    def remote(rules, *args):
        token = f"AFTERPOD_TOKEN={cluster.token(namespace, rules, cluster_wide=False)}"
        command = ["env", token, *PLUGIN, *args, "-n", namespace, "--server", server.url]
        return cluster.run("sh", "-c", '"$@" 2>&1; true', "-", *command)

    cluster.apply(
        namespace, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
    )
    with cluster.network():
        fluent = StrictReceiver()
    flags = ["-n", namespace, "--emit-to", fluent.address]
    with fluent, cluster.daemon(tmp_path / "archive", *flags) as daemon:
        private = manifests.unschedulable_pod("private")
        private["spec"]["containers"][0]["args"] = ["not-opted-in"]
        cluster.apply(namespace, private)
        for count, rate in enumerate(("0.1", "1e-3"), 1):
            cluster.apply(namespace, job(rate))
            eventually(lambda n=count: len(daemon.records(namespace, kind="outcome")) == n, 120)
            cluster.delete(namespace, "job", "train")
        eventually(lambda: sum(e.record["kind"] == "outcome" for e in fluent.entries) >= 2)
    assert "--lr" not in repr([entry.record for entry in fluent.entries])
    stored = "".join(path.read_text() for path in daemon.archive.glob(f"{namespace}/*"))
    assert "hunter2" not in stored
    assert "not-opted-in" not in stored

    changes = json.loads(local("why", "job", "train", "-A", "-o=json").stdout)["last_success"]
    assert [(c["key"], c["before"], c["after"]) for c in changes["changes"]] == [
        ("containers[main].args", "--lr 0.1", "--lr 1e-3")
    ]
    printed = local("spec", "train")
    assert "env[HF_TOKEN].value" in printed.stderr
    again = json.loads(cluster.kubectl("create", "-f", "-", "-o=json", input=printed.stdout))
    assert again["spec"]["containers"][0]["args"] == ["--lr", "1e-3"]
    assert len(again["spec"]["volumes"]) == 1  # its own token
    cluster.wait_for_phase(namespace, again["metadata"]["name"], "Failed")

    flags = [f"--archive={daemon.archive}", "--listen=127.0.0.1:0"]
    with ServerInside(tmp_path, *flags, command=[*cluster.prefix, *AFTERPOD]) as server:
        assert printed.stdout in remote([LOGS, manifests.rule("pods", "get")], "spec", "job/train")
        assert "needs the verb `get` on the resource `pods`" in remote([LOGS], "spec", "job/train")
        why = remote([LOGS], "why", "job/train", "-o", "yaml")
        assert "last_success:" in why
        assert "--lr" not in why

    local("purge", "job/train", "--yes")
    assert not any(b"--lr" in p.read_bytes() for p in daemon.archive.rglob("*") if p.is_file())
