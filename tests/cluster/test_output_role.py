"""The stanzas in conf/ for the output role, run by the real Fluent Bit and fluentd."""

from collections import defaultdict
from contextlib import suppress

import pytest

from support import manifests
from support.fluent import Fluent, helm_overlay, needs, shipped
from support.product import eventually

# A user's own pipeline in the same process, which prints what it reads.
OTHER_CLASSIC = """
[INPUT]
    Name tail
    Path {path}
    Tag kube.*
    Refresh_Interval 1
    Mem_Buf_Limit 5MB
[OUTPUT]
    Name stdout
    Match kube.*
"""
OTHER_FLUENTD = """
<source>
  @type tail
  path {path}
  tag kube.*
  refresh_interval 1
  <parse>
    @type none
  </parse>
</source>
<match kube.**>
  @type stdout
</match>
"""


def classic(path):
    return shipped("fluent-bit/output.conf") + OTHER_CLASSIC.format(path=path)


def in_yaml(path):
    other_input = f"{{name: tail, path: '{path}', tag: kube.*, refresh_interval: 1}}"
    return shipped(
        "fluent-bit/output.yaml",
        {
            "  inputs:\n": f"  inputs:\n    - {other_input}\n",
            "  outputs:\n": "  outputs:\n    - {name: stdout, match: kube.*}\n",
        },
    )


def in_helm_overlay(path):
    return helm_overlay() + OTHER_CLASSIC.format(path=path)


def for_fluentd(path):
    return shipped("fluentd/output.conf") + OTHER_FLUENTD.format(path=path)


def fluent(program, config, cluster, namespace, folder, suffix=".conf"):
    """Keeps its state in `folder`, and leaves the pods of earlier tests alone."""
    config = config.replace("/var/log/afterpod-", f"{folder}/state-")
    config = config.replace("/var/log/pods/*/", f"/var/log/pods/{namespace}_*/")
    return Fluent(program, config, folder, suffix=suffix, cluster=cluster)


def lines_by_pod(daemon, namespace):
    """Chunks can arrive out of order, and fluentd can end one in the middle of a line."""
    text = defaultdict(str)
    for record in sorted(daemon.records(namespace, kind="log"), key=lambda record: record["time"]):
        text[record["uid"]] += record["message"] + ("" if record.get("partial") else "\n")
    return {uid: printed.splitlines() for uid, printed in text.items()}


@needs("fluent-bit")
def test_100_pods_that_fail_and_are_deleted_at_once_arrive_whole(cluster, namespace, tmp_path):
    config = shipped("fluent-bit/output.conf")
    with (
        cluster.daemon(tmp_path / "archive", "-n", namespace) as daemon,
        fluent("fluent-bit", config, cluster, namespace, tmp_path),
    ):
        pods = [manifests.pod(f"short-{n}", "seq 200; exit 1") for n in range(100)]
        uids = cluster.churn(namespace, pods)
        eventually(lambda: len(daemon.records(namespace, kind="log")) >= 100 * 200)
        eventually(lambda: len(daemon.records(namespace, kind="end")) >= 100)

    printed = [str(n) for n in range(1, 201)]
    assert lines_by_pod(daemon, namespace) == dict.fromkeys(uids, printed)
    assert len(daemon.records(namespace, kind="end", cause="error")) == 100


@pytest.mark.parametrize(
    ("program", "configure", "suffix"),
    [
        pytest.param("fluent-bit", classic, ".conf", marks=needs("fluent-bit")),
        pytest.param("fluent-bit", in_yaml, ".yaml", marks=needs("fluent-bit")),
        pytest.param("fluent-bit", in_helm_overlay, ".conf", marks=needs("fluent-bit")),
        pytest.param("fluentd", for_fluentd, ".conf", marks=needs("fluentd")),
    ],
)
def test_while_afterpod_is_down_other_outputs_go_on_and_lines_wait_on_disk(
    program, configure, suffix, cluster, namespace, tmp_path
):
    def buffered(text):
        files = (path for path in tmp_path.glob("state-*/*/*") if path.is_file())
        with suppress(FileNotFoundError):  # fluentd renames a chunk when it queues it
            return any(text in path.read_bytes() for path in files)

    own_log = tmp_path / "own.log"
    own_log.touch()
    script = "echo first; echo; echo 'héllo ✓'; printf '%0100000d\\n' 0; echo the-last-line; exit 1"
    with fluent(program, configure(own_log), cluster, namespace, tmp_path, suffix) as sender:
        [uid] = cluster.apply(namespace, manifests.pod("train.v1", script))
        cluster.delete_pods_as_they_end(namespace)
        eventually(lambda: buffered(b"the-last-line") and "retry" in sender.log)
        with own_log.open("a") as log:
            log.write("still flowing\n")
        eventually(lambda: "still flowing" in sender.log)

        sender.kill()
        with cluster.daemon(tmp_path / "archive", "--no-cluster") as daemon:
            sender.start()
            eventually(lambda: daemon.records(namespace, message="the-last-line"))
            printed = ["first", "", "héllo ✓", "0" * 100_000, "the-last-line"]
            eventually(lambda: lines_by_pod(daemon, namespace) == {uid: printed})

    for record in daemon.records(namespace):
        assert (record["pod"], record["container"], record["restart"]) == ("train.v1", "main", 0)
        assert record["stream"] == "stdout"
        assert "fields" not in record
