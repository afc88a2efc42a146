"""Blame, the exit codes of `wait`, a CronJob's history and the report, on a few real pods."""

import json

import pytest

from afterpod.runtime import times
from support import manifests
from support.cluster import NODE
from support.product import eventually
from support.scenes import ask

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
# A Job's pod is named after it.
NIGHTLY = f"""sleep 2; case $HOSTNAME in
    ecc-*) echo '{ECC}'; exit 1;;
    bug-*) echo "KeyError: 'lr'"; exit 1;;
esac"""


@pytest.fixture
def gpus(cluster):
    """The node says that it has some, as it would for a device plugin."""

    def advertise(count):
        amounts = {"nvidia.com/gpu": count}
        patch = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
        cluster.kubectl("patch", "node", NODE, "--subresource=status", "--type=merge", "-p", patch)

    advertise("8")
    yield
    advertise(None)


def test_whose_failure_it_was_and_what_it_cost(cluster, namespace, gpus, tmp_path):
    def local(*args, status=0):
        return ask(daemon.archive, *args, "-n", namespace, status=status).stdout

    resources = {"requests": {"cpu": "50m"}, "limits": {"nvidia.com/gpu": "2"}}
    main = manifests.container(NIGHTLY, resources=resources)
    template = {"spec": manifests.job(manifests.pod("nightly", containers=[main]))["spec"]}
    cron = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "nightly"}}
    cron["spec"] = {"schedule": "0 0 1 1 *", "suspend": True, "jobTemplate": template}
    cron["spec"]["failedJobsHistoryLimit"] = 5
    missing = manifests.container("true", image="localhost/none:1", imagePullPolicy="Never")
    with cluster.daemon(tmp_path / "archive", "-n", namespace, "--api-logs") as daemon:
        cluster.apply(namespace, cron, manifests.job(manifests.pod("typo", containers=[missing])))
        for name in ("ecc", "bug"):
            cluster.kubectl("create", "job", name, "--from=cronjob/nightly", "-n", namespace)
        flags = "--fail-when-stuck=2s", "--retry-exit-code=75", "--timeout=180s"
        assert "Blame: workload" in local("wait", "job/typo", *flags, status=1)
        # So that the last run does not begin in the same second as the others.
        eventually(lambda: daemon.records(namespace, kind="exit"), 180)
        cluster.kubectl("create", "job", "fine", "--from=cronjob/nightly", "-n", namespace)
        eventually(lambda: len(daemon.records(namespace, kind="outcome")) == 3, 180)
        assert "Blame: cluster" in local("wait", "job/ecc", *flags, status=75)
    outcomes = {each["workload"]: each for each in daemon.records(namespace, kind="outcome")}
    assert (outcomes["job/bug"]["blame"], outcomes["job/bug"]["retryable"]) == ("workload", False)
    assert local("why", "cronjob/nightly").startswith("cronjob/nightly: 2 of 3 runs failed")
    assert "Error: " in local("logs", "cronjob/nightly", "--failed")
    assert "FailureTarget" in local("why", "job/bug", "--all")
    assert "FailureTarget" not in local("why", "job/bug")
    assert json.loads(local("ls", "--blame=cluster", "-o=json"))["workload"] == "job/ecc"
    assert json.loads(local("ls", "--state=pending", "-o=json"))["workload"] == "job/typo"

    nightly, typo = map(json.loads, local("report", "-o=json").splitlines())
    assert (nightly["runs"], nightly["failed_by_blame"]) == (3, {"cluster": 1, "workload": 1})
    assert (typo["key"], typo["pending"], typo["cpu_hours"]) == ("job/typo", 1, 0)
    pods = json.loads(cluster.kubectl("get", "pods", "-n", namespace, "-o=json"))["items"]
    states = (pod["status"]["containerStatuses"][0]["state"].get("terminated") for pod in pods)
    ran = [(times.seconds_between(s["startedAt"], s["finishedAt"]), s) for s in states if s]
    used, lost = sum(seconds for seconds, _ in ran), sum(t for t, s in ran if s["exitCode"])
    for kind, amount in (("cpu", 0.05), ("gpu", 2)):
        hours = nightly[f"{kind}_hours"], nightly[f"{kind}_hours_lost"]
        assert hours == pytest.approx((amount * used / 3600, amount * lost / 3600), abs=1e-6)
    (on_node, *_) = map(json.loads, local("report", "--by=node", "-o=json").splitlines())
    assert (on_node["key"], on_node["failed"]) == (NODE, 2)
    by_error = local("report", "--by=error")
    assert all(error in by_error for error in ("KeyError: 'lr'", "ECC error"))
