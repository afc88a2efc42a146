"""Five systems' own cases, from pods marked and deleted as each system does it to the answer."""

import functools
import json
import subprocess

import pytest
import yaml

from support import REPO, manifests, systems
from support.clearml import Clearml
from support.cluster import AUDIT_POLICY
from support.manifests import container, job, pod
from support.product import afterpod, eventually, records
from support.systems import create_owner, event, owned_pod
from support.together import together

WAIT = "exec sleep 600"
# It fails when the test says so, so that the order of failures is certain.
FAIL_ON_CUE = "until [ -e /tmp/cue ]; do sleep 0.1; done; exit {}"


def with_daemon(scenario):
    @functools.wraps(scenario)
    def play(cluster, namespace, folder):
        with cluster.daemon(folder / "archive", "--api-logs", "-n", namespace) as daemon:
            scenario(cluster, namespace, daemon.archive, daemon)

    return play


def ask(archive, *args):
    return afterpod(*args, "--archive", archive).stdout


def why(archive, *args):
    return json.loads(ask(archive, "why", *args, "-o", "json"))


def lines(archive, *args):
    return [
        json.loads(x)["message"] for x in ask(archive, "logs", *args, "-o", "json").splitlines()
    ]


def await_records(archive, count, **wanted):
    eventually(lambda: len(records(archive, **wanted)) >= count, 120, f"{count} of {wanted}")


def fail(cluster, namespace, name):
    cluster.kubectl("exec", "-n", namespace, name, "--", "touch", "/tmp/cue", check=False)
    cluster.wait_for_phase(namespace, name, "Failed")


def clearml_an_oom_kill_reaches_the_task_after_the_agent_deleted_its_pod(
    cluster, namespace, folder
):
    archive = folder / "archive"
    task = "5d1f0c9a7b3e4f62a8c1d2e3f4a5b6c7"
    labels = {"CLEARML": "agent-1a2b3c4d", "clearml-agent-queue": "gpu"}
    script = f"echo epoch 1; {manifests.OUT_OF_MEMORY}"
    with cluster.network():
        server = Clearml(task)
    options = "--api-logs", "--clearml", "-n", namespace
    with server, cluster.daemon(archive, *options, env=server.environment):
        manifest = pod(f"clearml-id-{task}", script, memory="32Mi", labels=labels)
        manifest["spec"]["initContainers"] = [container("true", "setup")]
        cluster.apply(namespace, manifest)
        cluster.delete_pods_as_they_end(namespace)
        [report] = eventually(lambda: server.logs[task], 120)

    assert "32Mi" in report["msg"]
    assert "container main: OOMKilled, exited with 137" in report["msg"]
    assert "init container setup: Completed, exited with 0" in report["msg"]
    assert why(archive, f"clearml/{task}")["cause"] == "oom-killed"
    assert lines(archive, f"clearml/{task}") == ["epoch 1"]


@with_daemon
def kubeflow_replicas_are_merged_and_the_first_to_fail_is_named(
    cluster, namespace, archive, daemon
):
    def replica(owner, role, index, script, prefix):
        labels = {f"{prefix}replica-type": role, f"{prefix}replica-index": str(index)}
        labels[f"{prefix}job-name"] = owner["name"]
        name = f"{owner['name']}-{role}-{index}"
        return owned_pod(owner, name, f"echo {role} {index}; {script}", labels)

    old = create_owner(cluster, namespace, "tfjob", "mnist")
    new = create_owner(cluster, namespace, "pytorchjob", "bert")
    jobset = create_owner(cluster, namespace, "jobset", "llm")
    marks = {"jobset-name": "llm", "jobset-uid": jobset["uid"], "replicatedjob-name": "node"}
    marks |= {"replicatedjob-replicas": "1", "job-index": "0", "restart-attempt": "0"}
    marks = {f"jobset.sigs.k8s.io/{key}": value for key, value in marks.items()}
    node = owned_pod(jobset, "llm-node-0", f"echo node $JOB_COMPLETION_INDEX; {WAIT}", marks)
    *_, culprit = cluster.apply(
        namespace,
        job(node, completionMode="Indexed", completions=2, parallelism=2),
        replica(new, "master", 0, WAIT, "training.kubeflow.org/"),
        replica(old, "ps", 0, WAIT, "tf-"),
        replica(old, "worker", 0, FAIL_ON_CUE.format(1), "tf-"),
        replica(old, "worker", 1, FAIL_ON_CUE.format(3), "tf-"),
    )
    await_records(archive, 6, kind="log")
    fail(cluster, namespace, "mnist-worker-1")
    fail(cluster, namespace, "mnist-worker-0")
    cluster.delete(namespace, "jobs,pods", "--all")  # cleanPodPolicy: All
    status = json.dumps({"status": {"conditions": [{"type": "Failed", "status": "True"}]}})
    cluster.kubectl("patch", "-n", namespace, "tfjob/mnist", "--type=merge", "-p", status)
    await_records(archive, 6, kind="end")
    await_records(archive, 1, kind="job", condition="Failed", workload="tfjob/mnist")

    assert sorted(lines(archive, "tfjob/mnist")) == ["ps 0", "worker 0", "worker 1"]
    assert lines(archive, "tfjob/mnist", "--role", "worker", "--index", 0) == ["worker 0"]
    answer = why(archive, "tfjob/mnist")
    assert (answer["cause"], answer["first_failure"]) == ("error", culprit)
    assert "mnist-worker-1" in answer["message"]
    assert lines(archive, "pytorchjob/bert", "--role", "master") == ["master 0"]
    assert lines(archive, "trainjob/llm", "--role", "node", "--index", 1) == ["node 1"]


@with_daemon
def volcano_attempts_that_reuse_names_are_kept_apart(cluster, namespace, archive, daemon):
    owner = create_owner(cluster, namespace, "vcjob", "sh")
    group = create_owner(cluster, namespace, "podgroup", f"sh-{owner['uid']}")
    waiting = "2/2 tasks in gang unschedulable"
    cluster.apply(namespace, event(namespace, group, "Unschedulable", waiting, "volcano"))

    def task(attempt, index, script):
        marks = {"job-name": "sh", "task-spec": "worker", "task-index": str(index)}
        labels = {f"volcano.sh/{key}": value for key, value in marks.items()}
        annotations = {**labels, "volcano.sh/job-retry-count": str(attempt)}
        script = f"echo attempt {attempt} of worker {index}; {script}"
        return owned_pod(owner, f"sh-worker-{index}", script, labels, annotations)

    uids = []
    for attempt in (0, 1):
        failing = task(attempt, 1, FAIL_ON_CUE.format(7 + attempt))
        uids.append(cluster.apply(namespace, task(attempt, 0, WAIT), failing))
        await_records(archive, 2 * (attempt + 1), kind="log")
        fail(cluster, namespace, "sh-worker-1")
        restart = "Start to execute action RestartJob"
        if attempt == 0:
            said = event(
                namespace, owner, "ExecuteAction", restart, "vc-controller-manager", "Normal"
            )
            cluster.apply(namespace, said)
        cluster.delete(namespace, "pods", "--all")
    await_records(archive, 4, kind="end")

    answer = why(archive, "vcjob/sh")
    assert (answer["cause"], answer["first_failure"]) == ("error", uids[0][1])
    attempts = {each["uid"]: each["attempt"] for each in answer["pods"]}
    assert attempts == {uid: attempt for attempt, pair in enumerate(uids) for uid in pair}
    assert waiting in str(answer["timeline"])
    assert restart in str(answer["timeline"])
    second = sorted(lines(archive, "vcjob/sh", "--attempt", 1))
    assert second == ["attempt 1 of worker 0", "attempt 1 of worker 1"]
    about_owners = [r for r in daemon.records(kind="event") if "pod" not in r]
    assert {(r["workload"], r["workload_uid"]) for r in about_owners} == {
        ("vcjob/sh", owner["uid"])
    }


def kernelci_two_clusters_share_an_archive_and_a_timeout_shows_the_queue(
    cluster, namespace, folder
):
    """Two namespaces of the one test cluster stand in for the two clusters."""
    archive = folder / "archive"
    name = "kci-65f1c0de-kbuild-gcc-12-x86-a1b2c3d4"
    config = yaml.safe_load(cluster.admin_kubeconfig.read_text())
    config["contexts"] = [{**config["contexts"][0], "name": each} for each in ("gke", "aks")]
    (kubeconfig := cluster.folder / "kernelci.kubeconfig").write_text(json.dumps(config))

    def follow(context, its_namespace):
        names = "--context", context, "--cluster", context, "--writer", context
        options = "--api-logs", "--kubeconfig", kubeconfig, "-n", its_namespace
        return cluster.daemon(archive, *options, *names)

    def build(script, **spec):
        return pod(name, containers=[container(script, "kernelci")], **spec)

    with cluster.namespace() as other, follow("gke", namespace), follow("aks", other):
        cluster.apply(other, job(build("echo make; sleep 2; exit 2"), ttlSecondsAfterFinished=0))
        cluster.apply(namespace, pod("busy", WAIT))
        await_records(archive, 1, kind="pod", pod="busy", phase="Running")
        cluster.apply(namespace, job(build("true", nodeSelector={"size": "huge"})))
        [queued, *_] = eventually(lambda: records(archive, reason="FailedScheduling"), 120)
        refusal = "pod didn't trigger scale-up: 1 max node group size reached"
        subject = {"kind": "Pod", "name": queued["pod"], "uid": queued["uid"]}
        said = event(
            namespace, subject, "NotTriggerScaleUp", refusal, "cluster-autoscaler", "Normal"
        )
        cluster.apply(namespace, said)
        timeout = json.dumps({"spec": {"activeDeadlineSeconds": 3, "ttlSecondsAfterFinished": 0}})
        cluster.kubectl("patch", "-n", namespace, f"job/{name}", "-p", timeout)
        await_records(archive, 2, kind="end")
        await_records(archive, 2, kind="job", condition="Deleted")
        await_records(archive, 1, kind="seal")

    failed = why(archive, f"job/{name}", "--cluster", "aks")
    assert (failed["cause"], failed["pods"][0]["logs"]) == ("error", "complete")
    assert lines(archive, "--cluster", "aks") == ["make"]
    starved = why(archive, f"job/{name}", "--cluster", "gke")
    [waiter] = starved["pods"]
    assert (starved["cause"], waiter["logs"]) == ("unschedulable", "none")
    assert waiter["cluster_load"]["running"] == 1
    assert waiter["queued_seconds"] > 0
    assert refusal in ask(archive, "why", f"job/{name}", "--cluster", "gke")


@with_daemon
def determined_a_refused_spec_and_a_deletion_are_explained(cluster, namespace, archive, daemon):
    task = "12.0b5e1c52-6f0e-4c59-9d0e-3a5f1a2b7c11"
    labels = {"determined.ai/task_id": task, "determined.ai/task_type": "TRIAL"}
    labels["determined"] = labels["determined.ai/allocation_id"] = f"{task}.1"
    broken = container(
        "true",
        "determined-container",
        volumeMounts=[{"name": "data", "mountPath": "/data"}],
        env=[{"name": "TOKEN=hunter2"}],
    )
    old_task = task.replace("12.", "7.")
    old = pod(f"exp-7-trial-9-0-{old_task}.1-brave-otter", containers=[broken])
    new = job(pod("det-1a2b3c4d-exp-8-trial-10-attempt-1", containers=[broken]))
    for manifest in (old, new):
        create = [*map(str, cluster.prefix), "kubectl", "create", "-n", namespace, "-f", "-"]
        done = subprocess.run(create, input=json.dumps(manifest), text=True, capture_output=True)
        assert "hunter2" in done.stderr  # the server does quote it
    cluster.apply(
        namespace, job(pod("det-1a2b3c4d-exp-12-trial-40-attempt-1", WAIT, labels=labels))
    )
    [running, *_] = eventually(lambda: daemon.records(kind="pod", phase="Running"), 120)
    cluster.delete(namespace, f"pod/{running['pod']}")
    await_records(archive, 1, kind="end")
    afterpod("import", "--archive", archive, "-n", namespace, cluster.audit_log)

    for target in ("experiment/7", f"determined/{old_task}", "experiment/8"):
        answer = why(archive, target)
        assert answer["cause"] == "never-created"
        assert 'volumeMounts[0].name: Not found: "data"' in answer["message"]
    for target in ("experiment/12", f"determined/{task}"):
        answer = why(archive, target)
        assert (answer["cause"], answer["pods"][0]["deleted_by"]) == ("deleted", "admin")
    assert "hunter2" not in str(records(archive))
    assert yaml.safe_load((REPO / "conf/kubernetes/audit-policy.yaml").read_text()) == AUDIT_POLICY


CASES = [
    kubeflow_replicas_are_merged_and_the_first_to_fail_is_named,
    volcano_attempts_that_reuse_names_are_kept_apart,
    kernelci_two_clusters_share_an_archive_and_a_timeout_shows_the_queue,
    clearml_an_oom_kill_reaches_the_task_after_the_agent_deleted_its_pod,
    determined_a_refused_spec_and_a_deletion_are_explained,
]


@pytest.fixture(scope="module")
def outcomes(cluster, tmp_path_factory):
    systems.define_kinds(cluster)
    with together(cluster, tmp_path_factory, CASES) as futures:
        yield futures


@pytest.mark.parametrize("case", CASES)
def test_a_systems_own_case(case, outcomes):
    outcomes[case].result()
