"""Diagnoses under `kubectl afterpod` where the logs stay on the nodes.

The plugin, the pod's server and both archives are real. A local process stands in for `kubectl
exec`, which test_install.py runs.
"""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from afterpod.diagnosis.sampling import WINDOW_LINES
from afterpod.query.model import Chunk, PodRef
from afterpod.query.service import QueryService
from support.kubectl import ImitatedCluster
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


def release_of(archives, folder):
    release = ImitatedCluster(folder)
    release.add_pod("archiver", archives / "archiver")
    release.add_pod("node-reader", archives / "node")
    return release


@pytest.fixture
def release(cluster, tmp_path):
    return release_of(cluster.folder, tmp_path)


@pytest.fixture
def plugin(release):
    return lambda *words: release.run(*words).stdout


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


def test_a_node_that_does_not_answer_is_named_and_the_others_are_read(release):
    release.add_pod("node-reader", "/nonexistent", "node-0")
    done = release.run("logs", "--grep", "KeyError", "--no-prefix", code=1)
    assert done.stdout == f"{TRACE[-1]}\n" * 2
    assert "the logs on node node-0 are left out" in done.stderr
    release.run("logs", "-f", code=2)


def test_a_suggested_command_names_the_plugin_and_not_the_copy(plugin):
    assert "Full log: kubectl afterpod logs n-2 -n ml\n" in plugin("why", "job/nightly-2")


def test_a_node_sends_only_the_end_of_a_log_for_a_listing(cluster):
    service = QueryService([cluster.folder / "node"], warn=pytest.fail)
    sent = service.export_ends([PodRef("node-1", "ml", "n-2", cluster.failed.uid)])
    [chunk] = [each for each in sent if isinstance(each, Chunk) and each.text]
    assert chunk.text.count("\n") == WINDOW_LINES + 1


@contextmanager
def following(folder, *words):
    """Yield a release, its running pod, and the plugin once that has caught up with both."""
    with Scene(folder / "archiver") as archiver:
        job = archiver.job()
        pod = job.pod("a").start()
        archiver.event(job.reference, "SuccessfulCreate", "Created pod: a", 1)
    with Scene(folder / "node") as pod.scene:
        pod.prints("one", "two", at=5, step=0).scene.commit()
        release = release_of(folder, folder)
        with release.start(*words) as plugin:
            try:
                assert plugin.stdout.readline().endswith(("one\n", "Created pod: a\n"))
                yield release, pod, plugin
            finally:
                plugin.terminate()


@pytest.mark.parametrize("words", [["logs", "-f"], ["wait"]])
def test_an_endless_answer_fails_once_its_copy_is_no_longer_filled(tmp_path, words):
    with following(tmp_path, *words, "job/train") as (release, _, plugin):
        release.set(refusal="No module named afterpod.cli.in_pod")  # as after a downgrade
        release.cut_off("archiver-node-1")
        said = plugin.communicate()[1]
    assert (plugin.returncode, "archiver-node-1" in said) == (2, True)


def test_a_followed_copy_outlasts_its_connections(tmp_path):
    with following(tmp_path, "logs", "-f", "job/train", "--no-prefix") as (release, pod, plugin):
        assert plugin.stdout.readline() == "two\n"
        release.cut_off("archiver-node-1")
        release.cut_off("node-reader-node-1")
        pod.prints("three", at=5).prints("late", at=2).scene.commit()
        assert {plugin.stdout.readline() for _ in range(2)} == {"late\n", "three\n"}
        pod.prints("last", at=6).scene.commit()
        assert plugin.stdout.readline() == "last\n"  # and no line came twice
