"""The per-node shape on two nodes. The cluster has one kubelet, so the test plays two others."""

import json
from contextlib import ExitStack

from afterpod.runtime import times
from support import manifests
from support.node import Node, numbered
from support.product import afterpod, eventually, free_port, records

NODES = ("gpu-1.example", "gpu-2.example")


def set_state(cluster, namespace, pod, phase, state):
    container = {"name": "main", "containerID": f"containerd://{pod['metadata']['uid']}"}
    container |= {"image": "i", "imageID": "i", "ready": False, "restartCount": 0, "state": state}
    status = json.dumps({"status": {"phase": phase, "containerStatuses": [container]}})
    where = ["-n", namespace, "pod", pod["metadata"]["name"], "--subresource=status"]
    cluster.kubectl("patch", *where, "--type=merge", "-p", status)


def second():
    return f"{times.now()[:19]}Z"


def run_a_job_on_both(cluster, namespace, nodes):
    template = manifests.pod("train", memory="32Mi", schedulerName="none")
    cluster.apply(
        namespace, manifests.job(template, parallelism=2, completions=2, completionMode="Indexed")
    )
    pods = eventually(lambda: len(p := cluster.get(namespace, "pods")["items"]) == 2 and p, 120)
    started, runs = second(), []
    for pod, name in zip(pods, NODES, strict=True):
        metadata = {"name": pod["metadata"]["name"]}
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata}
        binding["target"] = {"kind": "Node", "name": name}
        cluster.kubectl("create", "-n", namespace, "-f", "-", input=json.dumps(binding))
        runs.append(nodes[name].start(metadata["name"], namespace, uid=pod["metadata"]["uid"]))
        set_state(cluster, namespace, pod, "Running", {"running": {"startedAt": started}})
    for line in numbered(100):
        for run in runs:
            run.print(line)
    for pod, run, code, reason in zip(
        pods, runs, (0, 137), ("Completed", "OOMKilled"), strict=True
    ):
        run.print(reason)
        run.exit()
        ended = {"exitCode": code, "reason": reason, "startedAt": started, "finishedAt": second()}
        state = {"running": None, "terminated": ended}
        set_state(cluster, namespace, pod, "Failed" if code else "Succeeded", state)
    cluster.kubectl("wait", "-n", namespace, "job/train", "--for=condition=Failed", "--timeout=2m")


def test_two_node_writers_and_a_cluster_writer_answer_as_one_writer(cluster, namespace, tmp_path):
    nodes = {name: Node(tmp_path / name) for name in NODES}
    volume, single = tmp_path / "volume", tmp_path / "single"
    address = f"127.0.0.1:{free_port()}"

    def start(archive, *flags):
        stack.enter_context(cluster.daemon(archive, "-n", namespace, *flags))

    with ExitStack() as stack:
        for name in NODES:
            cluster.apply(
                namespace, {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}
            )
            stack.callback(cluster.delete, namespace, "node", name)
        stack.callback(cluster.delete, namespace, "jobs,pods", "--all", "--force", "--wait=false")
        start(volume, "--listen", "127.0.0.1:0")
        start(single, "--listen", address)
        for name, node in nodes.items():
            reader = ["--node", name, "--writer-from-node", "--node-logs", node.pods]
            start(volume, *reader, "--state-dir", tmp_path / name / "state")
            # The one writer is the central shape's, fed by readers of its own.
            start(node.archive, *reader, "--emit-to", address, "--emit-kinds", "all")
        run_a_job_on_both(cluster, namespace, nodes)
        for archive in (volume, single):
            afterpod("wait", "job/train", "--for=archived", "--timeout=100s", "--archive", archive)

    def ask(*args):
        merged, alone = (afterpod(*args, "--archive", each).stdout for each in (volume, single))
        return merged, alone

    def verdict(text):
        why = json.loads(text)
        facts = ("pod", "uid", "node", "cause", "message", "logs", "logs_detail", "containers")
        pods = [{fact: pod[fact] for fact in facts} for pod in why["pods"]]
        return why["cause"], why["message"], why["first_failure"], why["last_lines"], pods

    merged, alone = map(verdict, ask("why", "job/train", "-o", "json"))
    assert merged == alone
    assert merged[0] == "oom-killed"
    assert {(pod["node"], pod["logs"]) for pod in merged[-1]} == {(n, "complete") for n in NODES}
    merged, alone = ask("logs", "job/train", "--timestamps")
    assert merged == alone
    assert len(merged.splitlines()) == 202
    assert len({path.name.split(".")[1] for path in (volume / namespace).iterdir()}) == 3
    assert len(records(volume, kind="end")) == 2
