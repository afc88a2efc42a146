"""What a bare `afterpod run` leaves in a namespace's file, read with jq."""

import json
import subprocess

import pytest

from support import manifests
from support.cluster import NODE
from support.product import eventually


@pytest.fixture
def daemon(cluster, tmp_path):
    with cluster.daemon(tmp_path / "archive") as running:
        yield running


def story(daemon, namespace, condition):
    """Stops the daemon, and has jq parse each line by itself and select from them."""
    daemon.stop()
    files = sorted((daemon.archive / namespace).glob("*.events.jsonl"))
    jq = ["jq", "--raw-input", "--compact-output", f"fromjson | select({condition})", *files]
    done = subprocess.run(jq, capture_output=True, check=True, stdin=subprocess.DEVNULL)
    assert not done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def of_kind(records, kind):
    return [record for record in records if record["kind"] == kind]


def test_a_pod_that_is_oom_killed_and_deleted_at_once(cluster, namespace, daemon):
    pod = manifests.pod("train", manifests.OUT_OF_MEMORY, memory="32Mi", labels={"team": "ml"})
    [uid] = cluster.apply(namespace, pod)
    cluster.delete_pods_as_they_end(namespace)
    eventually(lambda: daemon.records(namespace, kind="end"))

    records = story(daemon, namespace, f'.uid == "{uid}"')
    reasons = {event["reason"] for event in of_kind(records, "event")}
    assert reasons >= {"Scheduled", "Created", "Started"}
    [exit_] = of_kind(records, "exit")
    assert (exit_["container"], exit_["exit_code"], exit_["reason"]) == ("main", 137, "OOMKilled")
    [end] = of_kind(records, "end")
    assert (end["pod"], end["node"], end["cause"]) == ("train", NODE, "oom-killed")
    assert end["labels"] == {"team": "ml"}
    assert "32Mi" in end["message"]


def test_a_pod_that_never_schedules(cluster, namespace, daemon):
    [uid] = cluster.apply(namespace, manifests.pod("train", memory="9000Gi"))
    eventually(lambda: daemon.records(namespace, reason="FailedScheduling"))
    cluster.delete(namespace, "pod/train")
    eventually(lambda: daemon.records(namespace, kind="end"))

    records = story(daemon, namespace, f'.uid == "{uid}"')
    assert "Insufficient memory" in of_kind(records, "event")[0]["message"]
    assert not of_kind(records, "exit")
    [end] = of_kind(records, "end")
    assert (end["phase"], end["cause"]) == ("Pending", "unschedulable")
    assert "Insufficient memory" in end["message"]


def test_a_job_whose_pods_are_refused(cluster, namespace, daemon):
    job = manifests.job(manifests.pod("train", serviceAccountName="absent"))
    [uid] = cluster.apply(namespace, job)
    eventually(lambda: daemon.records(namespace, reason="FailedCreate"))
    cluster.delete(namespace, "job/train")
    eventually(lambda: daemon.records(namespace, kind="job", condition="Deleted"))

    records = story(daemon, namespace, '.workload == "job/train"')
    assert {record["workload_uid"] for record in records} == {uid}
    assert [record["condition"] for record in of_kind(records, "job")] == ["Created", "Deleted"]
    assert 'serviceaccount "absent" not found' in of_kind(records, "event")[0]["message"]
    assert not of_kind(records, "pod")
