"""What controllers' Events and statuses mean, as read from their current source."""

import json

import pytest

from support.owners import Owner, listed
from support.scenes import owner, replica

QUOTA = 'pods "train-1" is forbidden: exceeded quota: gpus'
DEACTIVATED = "The workload is deactivated"
MPI, TEKTON = "kubeflow.org/v2beta1", "tekton.dev/v1"


def test_an_event_ends_a_run_only_where_no_status_will(scene):
    job = Owner(scene, "Job", "batch.volcano.sh/v1alpha1").status(1, state={"phase": "Running"})
    pod = job.pod("train-w-0")
    job.event(5, "ExecuteAction", "Start to execute action AbortJob ")
    assert "cause" not in scene.why("vcjob/train")
    pod.delete(6)
    job.delete(7)
    assert "aborted" in scene.why("vcjob/train")["message"]


def test_the_start_of_a_policys_timer_is_no_ending_even_without_a_status(scene):
    job = owner("Job", "train", "batch.volcano.sh/v1alpha1")
    scene.pod("train-w-0", owned_by=job).start()
    scene.event(job, "ExecuteAction", "Execute action AbortJob after 10m0s", 1)
    assert "cause" not in scene.why("vcjob/train")


@pytest.mark.parametrize(
    ("kind", "api_version", "reason", "message"),
    [
        ("MPIJob", MPI, "MPIJobFailed", f"launcher pod created failed: {QUOTA}"),
        ("PyTorchJob", "kubeflow.org/v1", "FailedCreatePod", f"Error creating: {QUOTA}"),
        ("RayJob", "ray.io/v1", "FailedToCreateRayJobSubmitter", QUOTA),
        ("JobSet", "jobset.x-k8s.io/v1alpha2", "JobCreationFailed", QUOTA),
        ("TaskRun", TEKTON, "ExceededResourceQuota", QUOTA),
    ],
)
def test_a_refusal_is_trouble_although_other_pods_run(scene, kind, api_version, reason, message):
    job = Owner(scene, kind, api_version)
    job.pod("train-0")
    job.event(2, reason, message)
    answer = scene.why(f"{kind}/train")
    assert (answer.get("cause"), answer["trouble"]) == (None, "never-created")
    assert ("exceeded quota" in answer["message"], "keeps trying" in answer["next_step"]) == (1, 1)
    job.pod("train-1", 60)
    assert "trouble" not in scene.why(f"{kind}/train")


@pytest.mark.parametrize("error", ['jobs.batch "train-a-0" already exists', "request timed out"])
def test_a_passing_failure_to_create_is_no_trouble_for_a_running_job(scene, error):
    job = Owner(scene, "JobSet", "jobset.x-k8s.io/v1alpha2")
    job.pod("train-0")
    job.event(2, "JobCreationFailed", error)
    assert "trouble" not in scene.why("jobset/train")


def test_an_evicted_mpijob_has_not_ended_until_its_operator_says_so(scene):
    def failed(at, reason, **rest):
        condition = {"type": "Failed", "status": "True", "reason": reason}
        job.status(at, conditions=[condition | {"lastTransitionTime": scene.time(21)}], **rest)

    job = Owner(scene, "MPIJob", MPI).condition(1, "Running")
    job.pod("train-launcher", labels=replica("launcher", 0)).exit(137, 20)
    failed(21, "MPIJobEvicted")
    assert "cause" not in scene.why("mpijob/train")
    failed(90, "MPIJobEvicted", completionTime=scene.time(90))
    assert scene.why("mpijob/train")["cause"] == "killed"


def deactivate(scene, why, reason="Deactivated"):
    job = scene.job()
    queued = Owner(scene, "Workload", "kueue.x-k8s.io/v1beta2", "job-train-1a2b3", 0, job.reference)
    preempted = job.pod("train-a").start()
    scene.event(job.reference, "Stopped", "Preempted to accommodate a workload", 20)
    preempted.delete(20)
    queued.condition(50, "Admitted")
    last = job.pod("train-b", 51).start(52)
    queued.condition(200, "Evicted", reason, DEACTIVATED + why)
    scene.event(job.reference, "Stopped", DEACTIVATED + why, 200)
    job.report("Suspended", 200, "JobSuspended")
    last.delete(201)
    return queued


@pytest.mark.parametrize(
    ("why", "cause"),
    [
        (" due to exceeding the maximum execution time", "deadline"),
        (" due to exceeding the maximum number of re-queuing retries", "evicted"),
        (" due to Admission check(s): provision, were rejected", "never-created"),
        ("", "deleted"),
    ],
)
def test_a_job_that_kueue_deactivates_has_ended_until_it_is_reactivated(scene, why, cause):
    queued = deactivate(scene, why)
    answer = scene.why("job/train")
    assert (answer["cause"], DEACTIVATED + why in answer["message"]) == (cause, True)
    queued.condition(900, "Requeued", "Reactivated", "The workload was reactivated")
    assert "cause" not in scene.why("job/train")


def task_run(scene, pipeline, name, at=0, has_uid=True, **options):
    task = Owner(scene, "TaskRun", TEKTON, f"ci-{name}", at, pipeline.reference)
    labels = {"tekton.dev/pipelineRun": "ci", "tekton.dev/pipelineTask": name}
    labels |= {"tekton.dev/pipelineRunUID": pipeline.reference["uid"]} if has_uid else {}
    return task, task.pod(f"ci-{name}-pod", at, labels=labels, **options)


@pytest.mark.parametrize("has_uid", [True, False])
@pytest.mark.parametrize(
    ("of_task", "reason", "message", "cause"),
    [
        ("has timed out", "PipelineRunTimeout", '"ci" failed to finish within "1h"', "deadline"),
        ("has been cancelled", "Cancelled", 'PipelineRun "ci" was cancelled', "deleted"),
    ],
)
def test_a_pipeline_run_outranks_its_task_runs(scene, of_task, reason, message, cause, has_uid):
    pipeline = Owner(scene, "PipelineRun", TEKTON, "ci")
    task, pod = task_run(scene, pipeline, "build", has_uid=has_uid)
    pod.exit(0)
    task.condition(11, "Succeeded", "Succeeded")
    assert "cause" not in scene.why("pipelinerun/ci")
    assert scene.why("taskrun/ci-build")["cause"] == "succeeded"
    task, pod = task_run(scene, pipeline, "test", 20, has_uid)
    pod.delete(60)
    text = f'TaskRun "ci-test" was cancelled. … as the PipelineRun it belongs to {of_task}.'
    task.condition(60, "Succeeded", "TaskRunCancelled", text, "False")
    pipeline.condition(60, "Succeeded", reason, message, "False")
    answer = scene.why("pipelinerun/ci")
    assert (answer["cause"], len(answer["pods"]), answer.get("other_runs")) == (cause, 2, None)


def test_a_task_run_whose_pod_is_refused_explains_its_pipeline_run(scene):
    pipeline = Owner(scene, "PipelineRun", TEKTON, "ci")
    task = Owner(scene, "TaskRun", TEKTON, "ci-build", 0, pipeline.reference)
    task.condition(1, "Succeeded", "PodAdmissionFailed", "violates PodSecurity", "False")
    pipeline.condition(2, "Succeeded", "Failed", "Tasks Completed: 1 (Failed: 1)", "False")
    answer = scene.why("pipelinerun/ci")
    assert (answer["cause"], "PodSecurity" in answer["message"]) == ("never-created", True)


@pytest.mark.parametrize(("reason", "cause"), [(None, "error"), ("TimeoutExceeded", "deadline")])
def test_the_first_step_to_fail_is_the_whole_verdict(scene, reason, cause):
    def results(reason):
        found = [{"key": "StartedAt", "value": "2026-01-01T00:00:02Z", "type": 3}]
        found += [{"key": "Reason", "value": reason, "type": 3}] if reason else []
        return json.dumps(found, separators=(",", ":"))

    task = Owner(scene, "TaskRun", TEKTON)
    pod = task.pod("train-pod", containers=["step-test", "step-push", "sidecar-db"])
    pod.exit(1, 9, message=results("Skipped"), is_final=False, only="step-push")
    pod.exit(1, 10, message=results(reason), is_final=False, only="step-test")
    pod.exit(137, 12, only="sidecar-db")
    task.condition(11, "Succeeded", "Failed", '"step-test" exited with code 1', "False")
    answer = scene.why("taskrun/train")
    assert (answer["cause"], "step-push" in answer["message"]) == (cause, False)
    assert "sidecar-db" not in answer["message"]
    assert "StartedAt" not in scene.ask("why", "taskrun/train").stdout


def test_an_inference_service_is_a_service_that_its_deployment_still_names(scene):
    labels = {"serving.kserve.io/inferenceservice": "llm", "pod-template-hash": "5d9c7b8f6d"}
    replicas = owner("ReplicaSet", "llm-predictor-5d9c7b8f6d", "apps/v1")
    scene.pod("old", labels=labels, owned_by=replicas).start().delete(10)
    scene.pod("new", 11, labels=labels, owned_by=replicas).start(12)
    assert len(scene.why("isvc/llm")["pods"]) == 2
    assert len(scene.why("deployment/llm-predictor")["pods"]) == 2
    assert listed(scene.root, "--failed") == []
