"""What `kubectl afterpod` does before it reaches a pod. test_install.py has the rest."""

import gzip
import json
import os
import subprocess
import sys
from urllib.parse import unquote

import pytest

from afterpod.remote.exec_client import inflated_lines
from support import REPO
from support.kubectl import PLUGIN, ImitatedCluster
from support.product import afterpod, environment


def plugin(*args, **env):
    """With no kubectl on its PATH."""
    options = {"capture_output": True, "text": True, "env": environment(PATH="", **env)}
    return subprocess.run([*PLUGIN, *map(str, args)], **options)


@pytest.mark.parametrize(
    ("typed", "for_kubectl", "asked"),
    [
        ("why job/a --context=x -o json", "--context=x", 'target={"name":"a","kind":"job"}'),
        ("--context logs -n why ls", "--context=logs", "/namespaces/why/queries/ls/"),
        ("logs --grep --context --release a/b", "", '"grep":"--context"'),
        ("logs -f --as me -- --as", "--as=me", 'target={"name":"--as"'),
        ("why a --cluster east", "", '"cluster":"east"'),
        ("why a --release c/d", "", "app.kubernetes.io/instance=d"),
    ],
)
def test_each_word_goes_where_it_belongs(tmp_path, typed, for_kubectl, asked):
    cluster = ImitatedCluster(tmp_path, {"release": "a/b"}, may_exec=False)
    cluster.run(*typed.split(), code=1)
    *_, last = cluster.calls().values()
    assert last[: last.index("get")] == for_kubectl.split()
    assert asked in unquote(" ".join(last))


def test_with_a_local_archive_it_is_plain_afterpod(tmp_path):
    afterpod("import", "--archive", tmp_path, REPO / "plugin/afterpod/demo/oom-killed")
    for done in (
        plugin("why", "train", "-o", "json", "--archive", tmp_path),
        plugin("why", "train", "-o", "json", AFTERPOD_ARCHIVE=str(tmp_path)),
    ):
        assert json.loads(done.stdout)["cause"] == "oom-killed"
    assert plugin("why", "other", f"--archive={tmp_path}").returncode == 1


@pytest.mark.parametrize(
    ("typed", "code", "said"),
    [
        ("--help", 0, "--release"),
        ("why --help", 0, "kubectl afterpod why"),
        ("why", 2, "TARGET"),
        ("why a --release", 2, "--release needs a value"),
        ("why a", 1, "kubectl is not on PATH"),
        ("wait a", 3, "kubectl is not on PATH"),
    ],
)
def test_help_and_mistakes_need_no_cluster(typed, code, said):
    done = plugin(*typed.split())
    assert done.returncode == code
    assert said in done.stdout + done.stderr


def test_a_pod_refuses_a_plugin_with_another_protocol():
    command = [sys.executable, "-m", "afterpod.cli.in_pod", "1", "verb", "usage"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as pod:
        assert "same release" in pod.stderr.read()
        assert pod.wait() == 2


@pytest.mark.timeout(60)
def test_a_followed_answer_arrives_whole_while_its_pod_sends_no_more():
    sent = [b"a long line " * 3000 + b"\n", b"caught up\n"]
    ours, theirs = os.pipe()
    with open(ours, "rb", 0) as pipe, open(theirs, "wb") as end, gzip.open(end, "wb") as pod:
        pod.writelines(sent)
        pod.flush()
        lines = inflated_lines(pipe)
        assert [next(lines), next(lines)] == sent
