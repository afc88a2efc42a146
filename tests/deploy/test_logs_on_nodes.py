"""Diagnoses under `kubectl afterpod` where the logs stay on the nodes.

The plugin, the pod's server and both archives are real. A local process stands in for `kubectl
exec`, which test_install.py runs.
"""

import json
import sys
from types import SimpleNamespace

import pytest

from afterpod.cli import kubectl
from afterpod.diagnosis.sampling import WINDOW_LINES
from afterpod.query.model import Chunk, LogOptions, PodRef, Scope, Target
from afterpod.query.service import QueryService
from afterpod.remote.exec_client import ExecClient
from afterpod.remote.local_copy import LocalCopy
from support.product import environment, eventually
from support.scenes import Scene, owner

TRACE = "Traceback (most recent call last):", '  File "a.py", line 1', "KeyError: 'lr'"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    cron = owner("CronJob", "nightly", "batch/v1")
    with Scene(folder / "archiver") as archiver, Scene(folder / "node") as node:
        for night, code in ((1, 0), (2, 1)):
            at = night * 100
            job = archiver.job(f"nightly-{night}", at, owned_by=cron, labels={"sha": str(night)})
            pod = job.pod(f"n-{night}", at).start(at).exit(code, at + 50)
            job.report("Failed" if code else "Complete", at + 51)
            pod.scene = node
            pod.prints(*map(str, range(7000)), *TRACE, at=at + 1, stream="stderr")
        archiver.event(archiver.job("refused").reference, "FailedCreate", "quota", 1, "Warning")
        archiver.event({"kind": "Node", "name": "node-1"}, "Rebooted", "rebooted", 5, "Warning")
    return SimpleNamespace(folder=folder, failed=pod)


def release_in(folder):
    def pod(name):
        archive = str(folder / name)
        return SimpleNamespace(name=name, node="node-1", archive=archive, is_running=True)

    def exec_in(pod, command, *_):
        words = [sys.executable if word == "python" else word for word in command]
        return ["env", f"AFTERPOD_ARCHIVE={pod.archive}", *words]

    return SimpleNamespace(
        logs_kept_on="nodes",
        archiver=pod("archiver"),
        node_readers=lambda _: {"node-1": pod("node")},
        readers_on=lambda _: [pod("node")],
        exec_in=exec_in,
        successor=lambda pod: pod,
    )


@pytest.fixture
def plugin(cluster, capfd, monkeypatch):
    release = release_in(cluster.folder)
    monkeypatch.setattr(kubectl, "cluster_service", lambda *_, **__: None)
    monkeypatch.setattr(kubectl, "find_release", lambda *_: release)
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("AFTERPOD_INVOKED_AS", "")  # so that it is restored

    def run(*words, code=0):
        with pytest.raises(SystemExit) as ended:
            kubectl._run(list(words))
        printed, run.said = capfd.readouterr()
        assert ended.value.code == code, run.said
        return printed

    run.release = release
    return run


def test_ls_has_the_error_and_the_job_without_pods(plugin):
    refused, failed = map(json.loads, plugin("ls", "--failed", "-o", "json").splitlines())
    assert (refused["workload"], failed["diagnosis"]["line"]) == ("job/refused", TRACE[-1])


def test_why_on_a_node_has_its_events_and_its_errors(plugin):
    text = plugin("why", "node/node-1")
    assert "1 of 2 pods failed" in text
    assert TRACE[-1] in text
    assert "Rebooted" in text


def test_why_has_the_error_and_what_changed_since_the_cronjobs_last_success(plugin):
    answer = json.loads(plugin("why", "job/nightly-2", "-o", "json"))
    assert answer["diagnosis"]["line"] == TRACE[-1]
    assert [change["key"] for change in answer["last_success"]["changes"]] == ["sha"]


def test_a_query_that_needs_no_logs_is_answered_by_the_archiver(plugin):
    assert "FailedCreate" in plugin("events", "job/refused")


def test_logs_without_a_target_come_from_each_node(plugin):
    assert plugin("logs", "--grep", "KeyError", "--no-prefix") == f"{TRACE[-1]}\n" * 2


def test_a_node_that_does_not_answer_is_named_and_the_others_are_read(plugin):
    [reader] = plugin.release.readers_on(None)
    lost = SimpleNamespace(**vars(reader) | {"node": "node-0", "archive": "/nonexistent"})
    plugin.release.readers_on = lambda _: [lost, reader]
    assert plugin("logs", "--grep", "KeyError", "--no-prefix", code=1) == f"{TRACE[-1]}\n" * 2
    assert "the logs on node node-0 are left out" in plugin.said
    plugin("logs", "-f", code=2)


def test_a_suggested_command_names_the_plugin_and_not_the_copy(plugin):
    assert "Full log: kubectl afterpod logs n-2 -n ml\n" in plugin("why", "job/nightly-2")


@pytest.mark.parametrize("words", [["logs", "-f", "job/nightly-2"], ["wait", "job/later"]])
def test_an_endless_answer_fails_once_its_copy_is_no_longer_filled(plugin, monkeypatch, words):
    def caught_up_and_cut_off(copy, export, copy_it=LocalCopy.from_archiver):
        copy_it(copy, export)
        copy._connections[0].close()

    monkeypatch.setattr(LocalCopy, "from_archiver", caught_up_and_cut_off)
    plugin(*words, code=2)
    assert "archiver" in plugin.said


def test_a_node_sends_only_the_end_of_a_log_for_a_listing(cluster):
    service = QueryService([cluster.folder / "node"], warn=pytest.fail)
    sent = service.export_ends([PodRef("node-1", "ml", "n-2", cluster.failed.uid)])
    [chunk] = [each for each in sent if isinstance(each, Chunk) and each.text]
    assert chunk.text.count("\n") == WINDOW_LINES + 1


def test_a_followed_copy_outlasts_its_connections(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    target, client = Target("train", "job"), ExecClient(release_in(tmp_path), "kubectl afterpod")
    with Scene(tmp_path / "archiver") as archiver:
        pod = archiver.job().pod("a").start()
    with Scene(tmp_path / "node") as pod.scene, LocalCopy(client, follow=True) as copy:
        pod.prints("one", "two", at=5, step=0).scene.commit()
        copy.from_archiver(lambda service: service.export_history(target, Scope(), True))
        for connection in copy._connections:
            connection._process.kill()
        pod.prints("three", at=5).prints("late", at=2).scene.commit()

        def copied():
            result = QueryService([copy.archive], warn=pytest.fail).logs(
                target, Scope(), LogOptions()
            )
            return [line.message for batch in result.batches for line in batch.lines]

        eventually(lambda: len(copied()) > 2)
        assert copied() == ["late", "one", "two", "three"]
