"""The input role and the filter on the real cluster, also through each configuration in conf/."""

import json
import sys
from contextlib import ExitStack

import pytest

from support import manifests
from support.fluent import Fluent, needs, shipped
from support.product import eventually
from support.receiver import StrictReceiver
from support.roles import Filter, printed_by, without
from support.sender import Sender, pod_tag

PRINTED = "héllo ✓"
HUNGRY_JOB = manifests.job(
    manifests.pod("train", f"sleep 2; echo '{PRINTED}'; {manifests.OUT_OF_MEMORY}", memory="32Mi"),
    completionMode="Indexed",
    completions=1,
)


def configurations(*names):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=needs(name.partition("/")[0])) for name in names]
    )


def run_shipped(name, stack, cluster, namespace, folder):
    """Starts Fluent, and beside it the very commands that the file's header names."""
    config = shipped(name).replace("/var/log/afterpod-", f"{folder}/")
    config = config.replace("/var/log/pods/*/", f"/var/log/pods/{namespace}_*/")
    config = config.replace("exec afterpod ", f"exec {sys.executable} -m afterpod ")
    for line in config.splitlines():
        if line.startswith("#   afterpod run "):
            stack.enter_context(cluster.daemon(folder / "own", *line.split()[3:], "-n", namespace))
        elif line.startswith("#   afterpod filter "):
            stack.enter_context(Filter(folder, *line.split()[3:], cluster=cluster))
    program, suffix = name.partition("/")[0], name[name.rindex(".") :]
    fluent = Fluent(program, config, folder, suffix=suffix, cluster=cluster)
    stack.enter_context(fluent)
    if "exec " in config:
        stack.callback(fluent.stop)  # which also ends the afterpod that it started
        eventually(lambda: any("ready" in log.read_text() for log in folder.glob("*.log")), 60)
    return fluent


def matching(found, **wanted):
    return [record for record in found if wanted.items() <= record.items()]


def check_the_ending(output, namespace):
    [end] = eventually(lambda: matching(output(), kind="end", namespace=namespace), 120)
    assert (end["cause"], end["workload"], end["phase"]) == ("oom-killed", "job/train", "Failed")
    assert matching(output(), kind="event", reason="Scheduled", uid=end["uid"])
    return end


def check_the_line(output, cluster, namespace):
    [line] = eventually(lambda: matching(output(), log=PRINTED), 120)
    [pod] = cluster.get(namespace, "pods")["items"]
    facts = line["afterpod"]
    assert (facts["uid"], facts["container"]) == (pod["metadata"]["uid"], "main")
    assert (facts["workload"], facts["index"]) == ("job/train", 0)
    assert line["stream"] == "stdout"
    assert not {"fluent_tag", "fluent_time"} & line.keys()


@configurations(
    "fluent-bit/input.conf",
    "fluent-bit/input.yaml",
    "fluentd/input.conf",
    "fluentd/input-exec.conf",
)
def test_an_oom_kill_comes_out_of_fluents_own_output(name, cluster, namespace, tmp_path):
    with ExitStack() as stack:
        fluent = run_shipped(name, stack, cluster, namespace, tmp_path)
        cluster.apply(namespace, HUNGRY_JOB)
        end = check_the_ending(lambda: printed_by(fluent), namespace)
        assert "fluent_tag" not in end


@configurations("fluent-bit/filter.conf", "fluent-bit/filter.yaml", "fluentd/filter.conf")
def test_lines_come_back_to_fluent_with_their_workload(name, cluster, namespace, tmp_path):
    with ExitStack() as stack:
        fluent = run_shipped(name, stack, cluster, namespace, tmp_path)
        cluster.apply(namespace, HUNGRY_JOB)
        check_the_line(lambda: printed_by(fluent), cluster, namespace)


@configurations("fluent-bit/files.conf", "fluentd/files.conf")
def test_fluent_writes_lines_and_endings_to_the_namespaces_file(name, cluster, namespace, tmp_path):
    def written():
        files = (tmp_path / "files").glob(f"{namespace}.*jsonl")
        return [json.loads(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]

    with ExitStack() as stack:
        run_shipped(name, stack, cluster, namespace, tmp_path)
        cluster.apply(namespace, HUNGRY_JOB)
        check_the_line(written, cluster, namespace)
        check_the_ending(written, namespace)


def test_the_filter_and_a_central_archive_know_a_pod_after_its_deletion(
    cluster, namespace, tmp_path
):
    central = tmp_path / "central.sock"
    with cluster.network():
        next_hop = StrictReceiver()
    with (
        next_hop,
        Filter(tmp_path, "-n", namespace, cluster=cluster) as pipe,
        cluster.daemon(
            tmp_path / "archive",
            *("-n", namespace, "--listen", f"unix:{central}", "--emit-to", next_hop.address),
        ) as daemon,
    ):
        cluster.apply(namespace, HUNGRY_JOB)
        end = check_the_ending(lambda: next_hop.records, namespace)
        cluster.delete(namespace, "job", "train", "--cascade=foreground")

        line = {"fluent_tag": pod_tag(namespace, end["pod"], end["uid"]), "log": "late"}
        eventually(lambda: {"deleted", "cause"} <= pipe.answer(line).get("afterpod", {}).keys())
        answer = pipe.answer(line)
        assert without("afterpod", [answer]) == [line]
        assert answer["afterpod"]["cause"] == "oom-killed"
        assert answer["afterpod"]["last_exit"]["exit_code"] == 137

        # As a node with no watch sends it, from a file that names only the container's id.
        bare = {
            **{key: end[key] for key in ("time", "namespace", "pod")},
            "kind": "log",
            "container_id": end["containers"][0]["id"],
            "message": "late",
            "origin": "aa:bb:0:100",
        }
        with Sender(str(central)) as node:
            assert node.deliver(f"afterpod.log.{namespace}", [bare])
        [kept] = daemon.records(namespace, kind="log")
        assert (kept["uid"], kept["workload"]) == (end["uid"], "job/train")
        assert (kept["container"], kept["restart"]) == ("main", 0)
