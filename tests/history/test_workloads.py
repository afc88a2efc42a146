"""The workload table: a row of marks, as each system sets them, and what they must give."""

import json

import pytest

from afterpod.history.objects import JobObject, JobSpec, Metadata, ObjectReference, PodTemplate
from afterpod.history.workload_rules import Membership
from afterpod.history.workloads import Workloads, WorkloadSettings, parse_rule
from support import REPO
from support.product import afterpod, records

UID = "0b5e1c52-6f0e-4c59-9d0e-3a5f1a2b7c11"
TASK = "5d1f0c9a7b3e4f62a8c1d2e3f4a5b6c7"
TRIAL = f"12.{UID}"
KUBEFLOW = "training.kubeflow.org"
JOBSET = "jobset.sigs.k8s.io"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"


def reference(text, uid="owner"):
    api_version, kind, name = text.split()
    return ObjectReference(api_version=api_version, kind=kind, name=name, uid=uid)


def pod(name, owner=None, labels=None, annotations=None):
    owners = [reference(owner)] if owner else None
    return Metadata(
        name=name, uid="pod", owner_references=owners, labels=labels, annotations=annotations
    )


def jobset_pod(replicas, job_index):
    labels = {
        f"{JOBSET}/jobset-name": "llm",
        f"{JOBSET}/jobset-uid": UID,
        f"{JOBSET}/replicatedjob-name": "node",
        f"{JOBSET}/replicatedjob-replicas": replicas,
        f"{JOBSET}/job-index": job_index,
        f"{JOBSET}/restart-attempt": "1",
        "batch.kubernetes.io/job-name": "llm-node-0",
    }
    return pod("llm-node-0-3-abcde", "batch/v1 Job llm-node-0", labels, {COMPLETION_INDEX: "3"})


CASES = {
    "bare pod": (pod("debug", labels={"job-name": "x", "dag_id": "y"}), ()),
    "static pod": (pod("etcd-a", "v1 Node a"), ()),
    "clearml": (pod(f"clearml-id-{TASK}"), (f"clearml/{TASK}", "pod")),
    "clearml job mode": (
        pod(f"clearml-id-{TASK}-x7k2p", f"batch/v1 Job clearml-id-{TASK}"),
        (f"clearml/{TASK}", "owner"),
    ),
    "clearml own prefix": (
        pod(f"lab-{TASK}", labels={"CLEARML": "agent-1a2b3c4d"}),
        (f"clearml/{TASK}", "pod"),
    ),
    "clearml 4": (pod("any", labels={"clearml-task-id": TASK}), (f"clearml/{TASK}", "pod")),
    "dagster step": (
        pod(
            "step",
            f"batch/v1 Job dagster-step-{TASK}-2",
            {"dagster/run-id": UID, "dagster/op": "load"},
        ),
        (f"dagster/{UID}", UID, "load", None, 2),
    ),
    "prefect": (
        pod("a", "batch/v1 Job amber-fox-x7k2p", {"prefect.io/flow-run-name": "amber-fox"}),
        ("prefect/amber-fox", "owner"),
    ),
    "kubeflow 1.9": (
        pod(
            "bert-master-0",
            "kubeflow.org/v1 PyTorchJob bert",
            {f"{KUBEFLOW}/replica-type": "master", f"{KUBEFLOW}/replica-index": "0"},
        ),
        ("pytorchjob/bert", "owner", "master", 0),
    ),
    "kubeflow orphan": (
        pod(
            "p",
            None,
            {f"{KUBEFLOW}/job-name": "m", f"{KUBEFLOW}/operator-name": "tfjob-controller"},
        ),
        ("tfjob/m",),
    ),
    "tf-operator 1.1": (
        pod(
            "mnist-ps-1",
            "kubeflow.org/v1 TFJob mnist",
            {"job-name": "mnist", "replica-type": "ps", "replica-index": "1"},
        ),
        ("tfjob/mnist", "owner", "ps", 1),
    ),
    "tf-operator 0.2": (
        pod("p", None, {"tf_job_name": "mnist", "tf-replica-type": "ps", "tf-replica-index": "2"}),
        ("tfjob/mnist", None, "ps", 2),
    ),
    "trainer": (jobset_pod("1", "0"), ("jobset/llm", UID, "node", 3, 1)),
    "jobset of several jobs": (jobset_pod("2", "0"), ("jobset/llm", UID, "node", 0, 1)),
    "volcano": (
        pod(
            "sh-worker-1",
            "batch.volcano.sh/v1alpha1 Job sh",
            {"volcano.sh/task-spec": "worker", "volcano.sh/task-index": "1"},
            {"volcano.sh/job-retry-count": "2", "volcano.sh/job-version": "4"},
        ),
        ("vcjob/sh", "owner", "worker", 1, 2),
    ),
    "volcano 1.4": (
        pod(
            "sh-worker-1",
            "batch.volcano.sh/v1alpha1 Job sh",
            annotations={"volcano.sh/task-spec": "worker", "volcano.sh/job-version": "4"},
        ),
        ("vcjob/sh", "owner", "worker", 1, 4),
    ),
    "determined": (
        pod(
            "det-1a2b3c4d-exp-12-trial-40-attempt-2-x7k2p",
            "batch/v1 Job det-1a2b3c4d-exp-12-trial-40-attempt-2",
            {"determined.ai/task_id": TRIAL, "determined.ai/task_type": "TRIAL"},
        ),
        (f"determined/{TRIAL}", TRIAL, "TRIAL", None, 2),
    ),
    "determined before 0.34, by its name alone": (
        pod(f"exp-12-trial-40-3-{TRIAL}.2-brave-otter"),
        (f"determined/{TRIAL}", TRIAL, None, 3, 2),
    ),
    "argo": (
        pod(
            "wf-train-1",
            "argoproj.io/v1alpha1 Workflow wf",
            annotations={"workflows.argoproj.io/node-name": "wf[0].train(0:key=a.secret)(2)"},
        ),
        ("workflow/wf", "owner", "train", None, 2),
    ),
    "airflow": (
        pod(
            "p",
            labels={"kubernetes_executor": "True", "run_id": "manual__1", "try_number": "2"},
            annotations={"dag_id": "ETL", "task_id": "load", "map_index": "-1"},
        ),
        ("airflow/etl", "airflow/etl/manual__1", "load", None, 2),
    ),
    "spark": (
        pod(
            "pi-exec-7",
            "v1 Pod pi-driver",
            {
                "spark-app-selector": "spark-1f",
                "spark-app-name": "pi",
                "spark-role": "executor",
                "spark-exec-id": "7",
            },
        ),
        ("spark/pi", "spark-1f", "executor", 7),
    ),
    "ray": (
        pod("p", "ray.io/v1 RayCluster tune", {"ray.io/node-type": "head"}),
        ("raycluster/tune", "owner", "head"),
    ),
    "tekton pipeline": (
        pod(
            "ci-test-pod-retry1",
            "tekton.dev/v1 TaskRun ci-test",
            {
                "tekton.dev/pipelineRun": "ci",
                "tekton.dev/pipelineRunUID": UID,
                "tekton.dev/pipelineTask": "test",
            },
        ),
        ("pipelinerun/ci", UID, "test", None, 1),
    ),
    "tekton task": (pod("t-pod", "tekton.dev/v1 TaskRun t"), ("taskrun/t", "owner")),
    "gitlab": (pod("p", annotations={"job.runner.gitlab.com/id": "81"}), ("gitlab/81", "pod")),
    "indexed job": (
        pod("t-4-abcde", "batch/v1 Job t", annotations={COMPLETION_INDEX: "4"}),
        ("job/t", "owner", None, 4),
    ),
    "an index that is no number": (
        pod("t-abcde", "batch/v1 Job t", annotations={COMPLETION_INDEX: "9" * 5000}),
        ("job/t", "owner"),
    ),
    "deployment": (
        pod("p", "apps/v1 ReplicaSet my-web-5d8f7", {"pod-template-hash": "5d8f7"}),
        ("deployment/my-web",),
    ),
    "bare replica set": (pod("p", "apps/v1 ReplicaSet my-web"), ("replicaset/my-web", "owner")),
    "stateful set": (
        pod("db-2", "apps/v1 StatefulSet db", {"apps.kubernetes.io/pod-index": "2"}),
        ("statefulset/db", "owner", None, 2),
    ),
}


@pytest.mark.parametrize(("marks", "expected"), CASES.values(), ids=CASES)
def test_a_pod_gets_its_workload(marks, expected):
    assert Workloads().of_pod(marks) == Membership(*expected)


@pytest.mark.parametrize("case", ["clearml job mode", "trainer", "determined", "indexed job"])
def test_a_job_has_the_workload_of_its_pods(case):
    marks, expected = CASES[case]
    job = JobObject(
        metadata=Metadata(name=marks.owner.name, uid="owner"),
        spec=JobSpec(template=PodTemplate(metadata=Metadata(labels=marks.labels))),
    )
    assert Workloads().of_job(job) == Membership(*expected[:2])


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ("batch.volcano.sh/v1alpha1 Job sh", ("vcjob/sh", "owner")),
        (f"scheduling.volcano.sh/v1beta1 PodGroup sh-1-{UID}", ("vcjob/sh-1", UID)),
        ("scheduling.volcano.sh/v1beta1 PodGroup sh-1", ("vcjob/sh-1",)),
        (
            f"scheduling.volcano.sh/v1beta1 PodGroup podgroup-{UID}",
            (f"podgroup/podgroup-{UID}", "owner"),
        ),
        ("kubeflow.org/v1 TFJob mnist", ("tfjob/mnist", "owner")),
        ("trainer.kubeflow.org/v1alpha1 TrainJob llm", ("jobset/llm",)),
        ("apps/v1 Deployment web", ("deployment/web",)),
        ("apps/v1 ReplicaSet web-5d8f7c6b94", ("deployment/web",)),
    ],
)
def test_an_event_about_an_owner_gets_the_workload_of_its_pods(subject, expected):
    assert Workloads().of_object(reference(subject)) == Membership(*expected)


def test_a_users_rule_comes_before_the_built_in_ones():
    rule = {
        "kind": "sweep",
        "name": "label:sweep",
        "run": "label:seed",
        "index": r"pod-name ~ t-(\d+)-.*",
    }
    workloads = Workloads(WorkloadSettings((parse_rule(json.dumps(rule)),)))
    marked = pod("t-4-abcde", "batch/v1 Job t", {"sweep": "LR", "seed": "7"})
    assert workloads.of_pod(marked) == Membership("sweep/lr", "sweep/lr/7", None, 4)
    assert workloads.of_pod(pod("t-abcde", "batch/v1 Job t")).workload == "job/t"


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("sweep", "is not a workload rule"),
        ('{"kind": "a"}', "missing required field `name`"),
        ('{"kind": "a", "name": "pod-name", "roles": "label:r"}', "did you mean role"),
        ('{"kind": "a", "name": "sweep"}', "`name` has 'sweep', which is not one of label:KEY"),
        ('{"kind": "a", "name": "pod-name ~ ("}', "is not a regular expression"),
        (
            '{"kind": "a", "name": {"label": "x"}}',
            r"Expected `str \| array`, got `object` - at `\$.name`",
        ),
        (
            '{"kind": "a", "name": "pod-name", "owner": ["x"]}',
            r"Expected `str \| null`, got `array` - at `\$.owner`",
        ),
        ('{"kind": "a", "name": "pod-name", "uid": "annotation:x"}', "only name, role"),
    ],
)
def test_a_bad_rule_is_refused_with_its_fault(rule, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_rule(rule)


def test_the_config_file_in_the_manual_extends_the_table(tmp_path):
    manual = (REPO / "docs" / "systems.md").read_text()
    (tmp_path / "config.yaml").write_text(manual.partition("```yaml")[2].partition("```")[0])
    labels = {"example.com/sweep": "lr", "example.com/launch": "2", "example.com/role": "fit"}
    metadata = {"name": "lr-trial-5", "namespace": "ml", "uid": UID, "labels": labels}
    seen = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
    (tmp_path / "pod.json").write_text(json.dumps(seen))
    afterpod("import", "--config", "config.yaml", "pod.json", cwd=tmp_path)
    [record] = records(tmp_path / "archive", kind="pod")
    expected = {"workload": "sweep/lr", "workload_uid": "sweep/lr/2", "role": "fit", "index": 5}
    assert expected.items() <= record.items()
