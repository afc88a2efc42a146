"""Verdicts under each batch system: recordings of its real controller, and other endings."""

import uuid

import pytest

from afterpod.history.workloads import parse_owner_kind
from support import REPO
from support.cases import cases_in, check_case
from support.owners import Owner, listed
from support.scenes import Background, owner, replica
from support.writing import bytes_read

RECORDED = cases_in(REPO / "tests/recordings/controllers")
MODELLED = cases_in(REPO / "tests/recordings/systems")
# The causes that `ls --failed` lists, where pods that did not succeed must be left out.
LISTED_AS_FAILED = {
    "airflow-xcom-succeeds": [],
    "clearml-exception": ["error"],
    "clearml-oom": ["oom-killed"],
    "clearml-succeeds-after-child-oom": [],
    "jobset-suspended": [],
    "spark-succeeds-after-executor-oom": ["oom-killed"],
    "tfjob-deadline": ["deadline"] * 3,
    "tfjob-ps-cleanup": [],
    "volcano-min-success": ["error"],
}
TASK = "5d1f0c9a7b3e4f62a8c1d2e3f4a5b6c7"
DONE = f"DONE: Running task '{TASK}'"
VOLCANO, RAY = "batch.volcano.sh/v1alpha1", "ray.io/v1"


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case.name)
def test_a_recorded_controller(case, tmp_path):
    answer = check_case(case, tmp_path)
    assert not answer.get("other_runs")
    if case.name in LISTED_AS_FAILED:
        causes = [row["cause"] for row in listed(tmp_path / "archive", "--failed")]
        assert causes == LISTED_AS_FAILED[case.name]


@pytest.mark.parametrize("case", MODELLED, ids=lambda case: case.name)
def test_a_case_that_is_modelled_on_a_systems_source(case, tmp_path):
    check_case(case, tmp_path)


def test_a_volcano_job_that_a_user_aborts_is_not_blamed_on_a_tolerated_failure(scene):
    job = Owner(scene, "Job", VOLCANO).status(1, state={"phase": "Running"})
    job.pod("train-w-0").exit(1, 5)
    survivor = job.pod("train-w-1")
    job.event(50, "CommandIssued", "Start to execute command AbortJob, and clean it up.")
    survivor.delete(50)
    job.status(51, state={"phase": "Aborted"})
    answer = scene.why("vcjob/train")
    assert (answer["cause"], answer.get("first_failure")) == ("deleted", None)
    assert "aborted at the request of a user" in answer["message"]

    job.status(90, state={"phase": "Pending"})  # it was resumed
    assert "cause" not in scene.why("vcjob/train")


def test_an_action_after_the_end_does_not_change_a_volcano_jobs_verdict(scene):
    job = Owner(scene, "Job", VOLCANO)
    job.pod("train-w-0").exit(0, 5)
    job.status(6, state={"phase": "Completed"})
    job.event(9, "ExecuteAction", "Start to execute action TerminateJob ")
    assert scene.why("vcjob/train")["cause"] == "succeeded"


@pytest.mark.parametrize("source", ["status", "events"])
def test_a_tfjobs_deadline_is_read_from_its_status_or_its_events(scene, source):
    message = "Job train has failed because it was active longer than specified deadline"
    reference = owner("TFJob", "train")
    if source == "status":
        reference = (job := Owner(scene, "TFJob", "kubeflow.org/v1")).reference
    scene.pod("train-worker-0", owned_by=reference, labels=replica("worker", 0)).start().delete(30)
    if source == "status":
        job.condition(38, "Failed", "JobFailed", message)
    else:
        scene.event(reference, "JobFailed", message, 38)
    assert scene.why("tfjob/train")["cause"] == scene.why("train-worker-0")["cause"] == "deadline"


def test_a_running_owner_keeps_its_run_open_between_attempts(scene):
    job = Owner(scene, "PyTorchJob", "kubeflow.org/v1").condition(1, "Running")
    job.pod("train-master-0", labels=replica("master", 0)).exit(137)
    assert "cause" not in scene.why("pytorchjob/train")
    job.delete(60)
    assert scene.why("pytorchjob/train")["cause"] == "killed"


def test_a_missing_local_queue_is_named_from_the_workloads_status(scene):
    job = scene.job().report("Suspended", 0, "JobSuspended")
    queued = Owner(scene, "Workload", "kueue.x-k8s.io/v1beta2", "job-train-1a2b3", 0, job.reference)
    queued.condition(1, "QuotaReserved", "Inadmissible", "LocalQueue gpu doesn't exist", "False")
    assert "LocalQueue gpu doesn't exist" in scene.why("job/train")["message"]
    assert "localqueues" in scene.why("job/train")["next_step"]
    [row] = listed(scene.root)
    assert (row["workload"], listed(scene.root, "--failed")) == ("job/train", [])
    job.delete(60)
    answer = scene.why("job/train")
    assert (answer["cause"], "LocalQueue gpu" in answer["message"]) == ("deleted", True)


def test_without_the_workload_its_events_say_why_a_job_is_queued(scene):
    scene.job().report("Suspended", 0, "JobSuspended")
    workload = owner("Workload", "job-train-1a2b3", "kueue.x-k8s.io/v1beta2")
    scene.event(workload, "Pending", "insufficient quota for cpu", 1, "Warning")
    assert "insufficient quota for cpu" in scene.why("job/train")["message"]


def test_a_plain_pod_that_kueue_holds_back_says_why(scene):
    pod = scene.pod(node=None)
    queued = Owner(scene, "Workload", "kueue.x-k8s.io/v1beta2", "pod-train-1a2b3", 0, pod.reference)
    queued.condition(1, "QuotaReserved", "Pending", "insufficient quota for cpu", "False")
    assert "insufficient quota for cpu" in scene.why("train")["message"]


def test_a_job_that_fails_after_a_preemption_is_blamed_on_the_failure(scene):
    job = scene.job()
    preempted = job.pod("train-a").start()
    scene.event(job.reference, "Stopped", "Preempted to accommodate a workload", 20)
    preempted.delete(20)
    failed = job.pod("train-b", 100).start(101).exit(1, 110)
    job.report("Failed", 111, "BackoffLimitExceeded")
    assert scene.why("job/train")["first_failure"] == failed.uid


def test_a_jobset_is_blamed_on_the_job_that_it_names(scene):
    jobset = Owner(scene, "JobSet", "jobset.x-k8s.io/v1alpha2")
    labels = {"jobset.sigs.k8s.io/jobset-name": "train"}  # an older JobSet gives no uid
    scene.job("train-a-0", owned_by=jobset.reference, labels=labels).pod("a").start().exit(1, 5)
    assert "cause" not in scene.why("jobset/train")
    fatal = scene.job("train-b-0", 10, owned_by=jobset.reference, labels=labels).pod("b", 10)
    fatal.start(11).exit(42, 20)
    jobset.condition(21, "Failed", "FailedJobs", "jobset failed (first failed job: train-b-0)")
    answer = scene.why("jobset/train")
    assert (answer["first_failure"], answer.get("other_runs")) == (fatal.uid, None)


def test_a_trainjob_without_a_runtime_is_not_mixed_up_with_an_earlier_one(scene):
    earlier = Owner(scene, "TrainJob", "trainer.kubeflow.org/v1alpha1")
    labels = {"jobset.sigs.k8s.io/jobset-name": "train", "jobset.sigs.k8s.io/jobset-uid": "u1"}
    scene.pod("train-node-0", 1, labels=labels).start(2).exit(0)
    earlier.condition(11, "Complete").delete(20)
    later = Owner(scene, "TrainJob", "trainer.kubeflow.org/v1alpha1", at=30)
    later.condition(31, "Failed", "TrainingRuntimeNotSupported", "unsupported runtime: torch")
    answer = scene.why("trainjob/train")
    assert [answer["cause"], answer["other_runs"][0]["cause"]] == ["never-created", "succeeded"]
    assert "unsupported runtime: torch" in answer["message"]


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ({"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}, "succeeded"),
        ({"jobDeploymentStatus": "Complete", "jobStatus": "FAILED"}, "error"),
        ({"jobDeploymentStatus": "Complete", "jobStatus": "STOPPED"}, "deleted"),
        ({"jobDeploymentStatus": "Failed", "reason": "AppFailed"}, "error"),
        ({"jobDeploymentStatus": "Failed", "reason": "DeadlineExceeded"}, "deadline"),
        ({"jobDeploymentStatus": "Suspended"}, None),
    ],
)
def test_a_rayjobs_status_explains_the_deletion_of_its_cluster(scene, status, cause):
    job, cluster = Owner(scene, "RayJob", RAY), owner("RayCluster", "train-x4k8n", RAY)
    head = scene.pod("head", owned_by=cluster, labels={"ray.io/node-type": "head"}).start()
    job.status(50, rayClusterName=cluster["name"], **status)
    head.delete(51)
    answer = scene.why("rayjob/train")
    assert (answer.get("cause"), len(answer["pods"])) == (cause, 1)
    assert bool(listed(scene.root, "--failed")) == (cause not in ("succeeded", None))
    assert len(scene.why("raycluster/train-x4k8n")["pods"]) == 1


def test_a_rayjob_does_not_take_the_pods_of_a_cluster_that_it_borrows(scene):
    scene.pod("head", owned_by=owner("RayCluster", "shared", RAY)).start()
    job = Owner(scene, "RayJob", RAY, at=5)
    job.status(50, rayClusterName="shared", jobDeploymentStatus="Failed", reason="AppFailed")
    assert scene.why("rayjob/train")["pods"] == []
    assert [row["workload"] for row in listed(scene.root, "--failed")] == ["rayjob/train"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Stopped with strategy 'Terminate'", "deleted"),
        ("Step exceeded its deadline", "deadline"),
        ("child 'train-1' failed", "error"),
    ],
)
def test_argos_message_says_why_a_step_got_sigterm(scene, message, cause):
    workflow = Owner(scene, "Workflow", "argoproj.io/v1alpha1")
    workflow.pod("train-1").exit(143, 20)
    workflow.status(21, phase="Failed", message=message, nodes={"a": {"inputs": "hunter2"}})
    assert scene.why("workflow/train")["cause"] == cause
    assert "hunter2" not in "".join(path.read_text() for path in scene.root.glob("ml/*.jsonl"))


def test_an_argo_step_that_waits_for_a_quota_shows_the_refusal(scene):
    refusal = 'pods "train-fit-1" is forbidden: exceeded quota: gpus, requested: nvidia.com/gpu=8'
    step = {"type": "Pod", "phase": "Pending", "inputs": {"parameters": ["hunter2"]}}
    workflow = Owner(scene, "Workflow", "argoproj.io/v1alpha1")
    workflow.status(1, phase="Running", nodes={"a": step | {"message": refusal}})
    answer = scene.why("workflow/train")
    assert (answer.get("cause"), answer["trouble"]) == (None, "never-created")
    assert "exceeded quota: gpus" in answer["message"]
    workflow.pod("train-fit-1", 30)
    workflow.status(31, phase="Running", nodes={"a": step | {"phase": "Running"}})
    assert "trouble" not in scene.why("workflow/train")
    assert "hunter2" not in "".join(path.read_text() for path in scene.root.glob("ml/*.jsonl"))


def spark_pod(scene, role, at, selector="spark-1", **options):
    labels = {"spark-app-name": "train", "spark-app-selector": selector, "spark-role": role}
    return scene.pod(f"train-{role}-{at}", at, labels=labels, **options).start(at + 1)


def test_a_driver_that_fails_after_it_replaced_an_executor_is_to_blame(scene):
    driver = spark_pod(scene, "driver", 0)
    spark_pod(scene, "executor", 2).exit(137, 10, "OOMKilled")
    driver.prints("WARN Lost task 0.0: ExecutorLostFailure", "termination reason: OOMKilled", at=11)
    assert "cause" not in scene.why("spark/train")
    driver.prints("KeyError: 'CHF'", at=49).exit(1, 50)
    assert scene.why("spark/train")["first_failure"] == driver.uid


@pytest.mark.parametrize(
    ("error", "cause"),
    [("Python worker exited unexpectedly (crashed)", "oom-killed"), ("KeyError: 'CHF'", "error")],
)
def test_a_python_workers_oom_kill_counts_if_the_driver_gave_up_for_it(scene, error, cause):
    driver = spark_pod(scene, "driver", 0)
    spark_pod(scene, "executor", 2).exit(0, 48, "OOMKilled")
    driver.prints(f"Job aborted due to stage failure: Task 0 failed: {error}", at=49).exit(1, 50)
    assert scene.why("spark/train")["cause"] == cause


def test_a_driver_that_is_deleted_without_ever_having_an_executor_is_not_to_blame(scene):
    driver = spark_pod(scene, "driver", 0)
    labels = {"spark-app-name": "train", "spark-app-selector": "spark-1", "spark-role": "executor"}
    executor = scene.pod("exec-1", 2, labels=labels, node=None)
    executor.event("FailedScheduling", "1 Insufficient memory", 3).delete(61)
    driver.delete(60)
    assert scene.why("spark/train")["cause"] == "unschedulable"


def test_a_failed_submission_is_no_ending_until_the_operator_gives_up(scene):
    app = Owner(scene, "SparkApplication", "sparkoperator.k8s.io/v1beta2")
    state = {"state": "SUBMISSION_FAILED", "errorMessage": "failed to run spark-submit: no jar"}
    app.status(1, applicationState=state).event(1, "SparkApplicationSubmissionFailed", "no jar")
    assert "cause" not in scene.why("sparkapplication/train")
    app.status(30, applicationState=state | {"state": "FAILED"})
    assert scene.why("sparkapplication/train")["cause"] == "never-created"


def test_a_gang_is_explained_by_the_pod_that_does_not_fit(scene):
    job = Owner(scene, "Job", VOLCANO).status(1, state={"phase": "Pending"})
    messages = "Pod ml/w-0 can possibly be assigned to a", "pod group is not ready", "fit failed"
    for index, message in enumerate(messages):
        pod = scene.pod(f"w-{index}", index, owned_by=job.reference, node=None)
        pod.event("FailedScheduling", message, 5)
    assert "fit failed" in scene.why("vcjob/train")["message"]


def test_a_spark_applications_submissions_are_one_run(scene):
    app = Owner(scene, "SparkApplication", "sparkoperator.k8s.io/v1beta2")
    spark_pod(scene, "driver", 1, owned_by=app.reference).exit(1, 10)
    app.status(11, applicationState={"state": "PENDING_RERUN"})
    assert "cause" not in scene.why("sparkapplication/train")
    spark_pod(scene, "driver", 20, "spark-2", owned_by=app.reference).exit(0, 30)
    app.status(31, applicationState={"state": "COMPLETED"})
    answer = scene.why("sparkapplication/train")
    assert (answer["cause"], len(answer["pods"])) == ("succeeded", 2)
    assert len(scene.why("spark-2")["pods"]) == 1


def test_a_spark_application_is_found_though_its_code_gives_it_another_name(scene):
    app = owner("SparkApplication", "nightly", "sparkoperator.k8s.io/v1beta2")
    driver = spark_pod(scene, "driver", 0, owned_by=app)
    spark_pod(scene, "executor", 2).delete(9)
    driver.exit(0, 10)
    answer = scene.why("sparkapplication/nightly")
    assert (answer["cause"], len(answer["pods"])) == ("succeeded", 2)


def test_a_sidecar_that_argo_kills_is_no_failure(scene):
    workflow = owner("Workflow", "train", "argoproj.io/v1alpha1")
    pod = scene.pod(owned_by=workflow, containers=["wait", "main", "database"]).start()
    pod.exit(0, codes={"database": 143})
    assert scene.why("workflow/train")["cause"] == "succeeded"


def test_a_job_that_is_known_only_by_events_has_its_pods_and_its_ending(scene):
    job, pod = owner("Job", "train", "batch/v1"), owner("Pod", "train-x7k2p", "v1")
    scene.event(job, "SuccessfulCreate", "Created pod: train-x7k2p", 0)
    scene.event(pod, "Started", "Started container main", 1)
    scene.event(job, "DeadlineExceeded", "Job was active longer than specified deadline", 60)
    answer = scene.why("job/train")
    assert (answer["cause"], [each["uid"] for each in answer["pods"]]) == ("deadline", [pod["uid"]])


def test_each_index_of_a_mapped_airflow_task_is_judged_by_its_last_try(scene):
    def try_(index, number, code):
        labels = {"kubernetes_pod_operator": "True", "dag_id": "etl", "run_id": "1"}
        labels |= {"task_id": "load", "map_index": str(index), "try_number": str(number)}
        at = 20 * number + index
        return scene.pod(uuid.uuid4().hex, at, labels=labels).start(at + 1).exit(code, at + 5)

    try_(0, 1, 1)
    stays_failed = try_(1, 1, 1)
    try_(0, 2, 0)
    assert scene.why("airflow/etl")["first_failure"] == stays_failed.uid
    try_(1, 2, 0)
    assert scene.why("airflow/etl")["cause"] == "succeeded"


@pytest.mark.parametrize(("code", "cause"), [(0, "succeeded"), (3, "error")])
def test_an_airflow_task_ends_with_base_although_istio_keeps_its_pod_running(scene, code, cause):
    labels = {"kubernetes_pod_operator": "True", "dag_id": "etl", "run_id": "1", "task_id": "load"}
    pod = scene.pod(labels=labels, containers=["base", "istio-proxy"]).start()
    assert "cause" not in scene.why("airflow/etl")
    pod.exit(code, is_final=False, only="base")
    assert scene.why("airflow/etl")["cause"] == cause


def clearml_pod(scene):
    return scene.pod(f"clearml-id-{TASK}", labels={"CLEARML": "agent-1a2b3c4d"}).start()


@pytest.mark.parametrize(
    ("lines", "reason", "cause", "text"),
    [
        ([f"{DONE} (user aborted)"], None, "deleted", "aborted"),
        ([f"{DONE}, exit status 254"], None, "deleted", "aborted"),
        ([f"{DONE}, exit status -9"], None, "killed", "-9"),
        ([f"{DONE}, exit status -11"], None, "error", "-11 (SIGSEGV)"),
        ([f"{DONE}, exit status 1"], "OOMKilled", "oom-killed", "status 1, and a process in it"),
        ([f"{DONE}, exit status 0", "DONE: Running task 'other', exit status 1"], None,
         "succeeded", "finished"),
        (["Process failed, exit code 3"], None, "error", "status 3"),
        (["Process failed, exit code 3", "more output"], None, "unknown", "not confirmed"),
        (["python3: No module named clearml_agent"], None, "error", "No module named"),
        (["loading"], "OOMKilled", "oom-killed", "probably"),
    ],
)  # fmt: skip
def test_a_clearml_task_ends_as_its_agent_says(scene, lines, reason, cause, text):
    clearml_pod(scene).prints(*lines).exit(0, reason=reason)
    answer = scene.why(f"clearml/{TASK}")
    assert (answer["cause"], text in answer["message"]) == (cause, True), answer["message"]
    assert bool(listed(scene.root, "--failed")) == (cause not in ("succeeded", "deleted"))


def test_wait_holds_on_for_the_agents_line_that_comes_after_the_end(scene):
    pod = clearml_pod(scene).event("Started", "Started container main", 1)
    scene.commit()
    with Background(scene.root, "wait", f"clearml/{TASK}") as waiting:
        waiting.shows("Started container main")
        pod.exit(0).event("Late", "the pod has ended", 11)
        scene.commit()
        waiting.shows("the pod has ended")
        pod.prints(f"{DONE}, exit status 1", at=9)
        scene.commit()
        assert waiting.status() == 1


def test_ls_reads_the_log_of_no_pod_but_clearmls(scene):
    clearml_pod(scene).prints(f"{DONE}, exit status 0").exit(0)
    scene.pod("other", namespace="web").start().prints(*["fine " * 200] * 2000).exit(0)
    scene.commit()
    assert scene.ask("ls").stdout.count("succeeded") == 2
    size = next(scene.root.glob("web/*.logs.jsonl")).stat().st_size
    assert bytes_read(lambda: scene.ask("ls")) < size / 2


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("[", "is not an owner"),
        ('{"kind": "Sweep"}', r"\$.kind"),
        ('{"kind": "a.b/Sweep", "states": {"Done": "fine"}}', "'fine'"),
        ('{"kind": "a.b/Sweep", "phases": "x"}', "unknown field `phases`"),
        ('{"kind": "a.b/Sweep", "states": {"(": "failed"}}', "regular expression"),
    ],
)
def test_a_bad_row_for_an_owner_is_explained(row, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_owner_kind(row)
