"""Jobs whose result is only in their pod's log, and containers that only help the user's."""

import json

import pytest

from afterpod.history.workloads import parse_result_rule
from support import REPO
from support.owners import Owner, listed
from support.product import records
from support.scenes import ask, owner

RUN = "5a8be2c8-81ff-4658-9abd-546ed15b834b"
CLEARML = REPO / "tests/recordings/controllers/clearml-exception/input"


def causes(scene, *args):
    scene.commit()
    return [row["cause"] for row in listed(scene.root, *args)]


def test_no_record_says_succeeded_for_a_task_that_raised(tmp_path):
    ask(tmp_path, "import", CLEARML)
    said = {r["kind"]: r["cause"] for r in records(tmp_path) if "cause" in r}
    assert said == {"exit": "unknown", "end": "unknown", "outcome": "error"}


def test_without_its_log_a_task_has_not_succeeded(tmp_path):
    ask(tmp_path, "import", *(path for path in CLEARML.iterdir() if path.is_file()))
    [outcome] = records(tmp_path, kind="outcome")
    assert (outcome["cause"], outcome["is_unconfirmed"]) == ("unknown", True)
    ask(tmp_path, "wait", outcome["workload"], "--timeout", "0s", status=1)


@pytest.mark.parametrize(("statuses", "cause"), [(None, "unknown"), (3, "error"), (254, "deleted")])
@pytest.mark.parametrize("kinds", [("pod", "exit", "end", "outcome"), ("end", "outcome")])
def test_an_earlier_releases_succeeded_is_not_believed(tmp_path, kinds, statuses, cause):
    ask(tmp_path / "new", "import", CLEARML)
    old = [record for record in records(tmp_path / "new") if record["kind"] in kinds]
    for record in (record for record in old if "cause" in record):
        record["cause"] = "succeeded"
        if record.pop("task_results", None):
            record["task_statuses"] = {record["uid"]: statuses} if statuses else {}
    folder = tmp_path / "old" / old[0]["namespace"]
    folder.mkdir(parents=True)
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in old)
    (folder / "2026-01-01.main.0001.events.jsonl").write_text("".join(lines))
    answer = ask(tmp_path / "old", "why", old[-1]["workload"], "-o", "json")
    assert json.loads(answer.stdout)["cause"] == cause


def test_a_completed_job_proves_nothing_about_its_clearml_task(scene):
    scene.job("clearml-id-abc").report("Complete", 5)
    assert scene.why("clearml/abc")["cause"] == "unknown"


def stage(name, code):
    return f'{{"command_exit_code": {code}, "script": "/scripts-27-48213/{name}"}}'


@pytest.mark.parametrize(
    ("build", "helper", "deleted", "cause"),
    [
        ([stage("step_script", 0), stage("after_script", 1)], [], 20, "succeeded"),
        ([stage("step_script", 2), stage("after_script", 0)], [], 20, "error"),
        ([stage("step_script", 137)], [], 20, "killed"),
        ([stage("step_script", 143)], [], 20, "deleted"),
        ([stage("prepare_script", 0)], [stage("get_sources", 128)], 20, "error"),
        ([stage("step_script", 0)], [stage("upload_artifacts_on_success", 1)], 20, "error"),
        ([stage("step_script", 0)], [stage("archive_cache", 1)], 20, "succeeded"),
        (["$ make"], [stage("get_sources", 128), stage("get_sources", 0)], 20, "deleted"),
        (["$ make"], [stage("get_sources", 0)], 3598, "deadline"),
        ([stage("after_script", 0)], [stage("get_sources", 0)], 20, "unknown"),
        ([], [], 20, "unknown"),
    ],
)
def test_a_gitlab_job_ends_as_its_stages_say(scene, build, helper, deleted, cause):
    marks = {"job.runner.gitlab.com/id": "48213", "job.runner.gitlab.com/timeout": "1h0m0s"}
    pod = scene.pod(annotations=marks, containers=["build", "helper", "svc-0"]).start()
    pod.prints("Running", *build, container="build")
    pod.prints("Fetching", *helper, at=5, container="helper")
    if stage("step_script", 0) in build:  # a service that crashes does not fail the job
        pod.exit(1, 8, is_final=False, only="svc-0")
    pod.delete(deleted)
    assert scene.why("gitlab/48213")["cause"] == cause
    assert causes(scene) == [cause]


def test_what_after_script_prints_is_not_a_gitlab_jobs_error(scene):
    pod = scene.pod(annotations={"job.runner.gitlab.com/id": "1"}, containers=["build"]).start()
    failed = "fatal: not a git repository", stage("step_script", 128)
    pod.prints(*failed, "ERROR: cannot remove it", stage("after_script", 1), container="build")
    pod.delete(20)
    assert scene.why("gitlab/1")["diagnosis"]["line"] == failed[0]


@pytest.mark.parametrize(
    ("result", "cause"),
    [("Succeeded", "succeeded"), ("Failed", "error"), ("Canceled", "deleted"), (None, "succeeded")],
)
def test_a_github_runner_ends_as_its_job_did(scene, result, cause):
    runner = owner("EphemeralRunner", "linux-x7", "actions.github.com/v1alpha1")
    pod = scene.pod("linux-x7", owned_by=runner, containers=["runner", "dind"]).start()
    scene.pod("linux-x7-workflow", 2, labels={"runner-pod": "linux-x7"}).start(3).delete(6)
    job = [f"2026-11-17 09:00:05Z: Job build completed with result: {result}"] if result else []
    pod.prints(*job, "Runner listener exit with 0 return code, stop", container="runner")
    pod.exit(0, is_final=False, only="runner")
    assert scene.why("github/linux-x7")["cause"] == cause
    assert bool(causes(scene, "--failed")) == (cause != "succeeded")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "succeeded"),
        (["Running job: build"], "deleted"),
        (["Running job: build", "Runner listener exit with 0 return code"], "deleted"),
        (["Running job: build", "Job build completed with result: Succeeded"], "succeeded"),
        (["Running job: build", "Job build completed with result: Failed"], "error"),
    ],
)
def test_a_github_runner_that_is_deleted_while_it_runs_ends_as_its_job_did(scene, lines, cause):
    runner = owner("EphemeralRunner", "linux-x7", "actions.github.com/v1alpha1")
    pod = scene.pod("linux-x7", owned_by=runner, containers=["runner", "dind"]).start()
    pod.prints("Listening for Jobs", *lines, container="runner").delete(20)
    assert scene.why("github/linux-x7")["cause"] == cause


def dagster_pod(scene, name, at, event, **labels):
    labels = {"dagster/run-id": RUN, **{key.replace("_", "/"): v for key, v in labels.items()}}
    labels["app.kubernetes.io/component"] = "step_worker" if "step" in name else "run_worker"
    job = scene.job(name, at, labels=labels)
    pod = job.pod(f"{name}-x7k2p", at).start(at + 1)
    line = f"2027-01-01 06:33:57 +0000 - dagster - DEBUG - etl - {RUN} - 22021 - {event} - Text."
    return lambda end: (pod.prints(line, at=end - 1).exit(0, end), job.report("Complete", end))[0]


@pytest.mark.parametrize(
    ("retry", "run", "cause"),
    [("STEP_SUCCESS", "RUN_SUCCESS", "succeeded"), ("STEP_FAILURE", "RUN_FAILURE", "error")],
)
def test_a_dagster_run_is_its_run_worker_and_its_steps(scene, retry, run, cause):
    end_run = dagster_pod(scene, f"dagster-run-{RUN}", 0, run)
    step = f"dagster-step-{'a' * 32}"
    dagster_pod(scene, step, 5, "load - STEP_UP_FOR_RETRY", dagster_op="load")(10)
    last = dagster_pod(scene, f"{step}-1", 15, f"load - {retry}", dagster_op="load")(20)
    assert "cause" not in scene.why(f"dagster/{RUN}")
    end_run(30)
    answer = scene.why(f"dagster/{RUN}")
    assert (answer["cause"], scene.why(f"job/dagster-run-{RUN}")["cause"]) == (cause, cause)
    assert (answer["first_failure"] == last.uid) == (cause == "error")


FLOW = "06:36:07.413 | INFO    | Flow run 'amber-fox' - Finished in state"
PROCESS = "Process for flow run 'amber-fox' exited with status code:"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([f"{FLOW} Failed(\"KeyError: 'currency'\")", f"{FLOW} Completed()"], "succeeded"),
        ([f"{FLOW} Completed()", f"{FLOW} Failed('1/1 states failed.')", f"{PROCESS} 1"], "error"),
        (
            [f"{FLOW} TimedOut('Flow run exceeded timeout', type=FAILED)", f"{PROCESS} 1"],
            "deadline",
        ),
        ([f"{FLOW} Skipped('nothing to do', type=COMPLETED)"], "succeeded"),
        ([f"{FLOW} Cancelled('stop')"], "deleted"),
        ([f"{FLOW} Completed()", f"{PROCESS} -9; This indicates"], "killed"),
        ([f"{FLOW} Completed()", "Process exited with status code: -9. It was"], "killed"),
        ([f"{PROCESS} 1"], "error"),
    ],
)
def test_a_prefect_flow_run_ends_in_its_last_state(scene, lines, cause):
    job = scene.job("amber-fox-x7k2p", labels={"prefect.io/flow-run-name": "amber-fox"})
    job.pod("a", containers=["prefect-job"]).start().prints(*lines, container="prefect-job").exit(0)
    job.report("Complete", 11)
    assert scene.why("prefect/amber-fox")["cause"] == cause


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("INFO - Marking task as FAILED. dag_id=etl", "error"),
        ("INFO - Marking task as SUCCESS. dag_id=etl", "succeeded"),
        ('{"event":"Workload finished","exit_code":0,"final_state":"failed"}', "error"),
        ('{"event":"Workload finished","exit_code":0,"final_state":"success"}', "succeeded"),
        ("Task finished \x1b[36mfinal_state\x1b[0m=\x1b[35msuccess\x1b[0m", "succeeded"),
    ],
)
def test_the_kubernetes_executors_pod_ends_as_its_task_did(scene, line, cause):
    labels = {"kubernetes_executor": "True", "dag_id": "etl", "run_id": "1", "task_id": "load"}
    scene.pod(labels=labels, containers=["base"]).start().prints(line, container="base").exit(0)
    assert scene.why("airflow/etl")["cause"] == cause


@pytest.mark.parametrize(("status", "cause"), [("SUCCEEDED", "succeeded"), ("FAILED", "error")])
def test_a_rayjobs_status_stands_in_for_its_submitters_log(scene, status, cause):
    ray = Owner(scene, "RayJob", "ray.io/v1")
    job = scene.job(owned_by=ray.reference)
    job.pod("train-x7k2p", containers=["ray-job-submitter"]).start().exit(0)
    job.report("Complete", 11)
    message = f"last logs: {'reading a shard ' * 50}KeyError: 'currency'"
    ray.status(12, jobDeploymentStatus="Complete", jobStatus=status, message=message)
    answer = scene.why("rayjob/train")
    assert (answer["cause"], answer["pods"][0]["cause"]) == (cause, cause)
    assert ("KeyError" in answer["message"]) == (cause == "error")


@pytest.mark.parametrize("has_submitter", [True, False])
def test_the_log_in_a_rayjobs_status_is_diagnosed(scene, has_submitter):
    ray = Owner(scene, "RayJob", "ray.io/v1")
    head = scene.pod("head", owned_by=owner("RayCluster", "train-abc", "ray.io/v1")).start()
    if has_submitter:
        job = scene.job(owned_by=ray.reference)
        job.pod("train-x7k2p", containers=["ray-job-submitter"]).start().exit(0)
    message = "Job entrypoint command failed, last available logs:\nreading\nKeyError: 'currency'"
    failed = {"jobDeploymentStatus": "Failed", "jobStatus": "FAILED", "reason": "AppFailed"}
    ray.status(12, **failed, rayClusterName="train-abc", message=message)
    head.delete(20)
    assert scene.why("rayjob/train")["diagnosis"]["line"] == "KeyError: 'currency'"


def test_a_users_rule_reaches_queries_through_the_archive(tmp_path):
    case = REPO / "tests/recordings/systems/dagster-exits-0/input"
    lines = {"parent process exiting": "deadline"}
    rule = json.dumps({"pod": "dagster-run-.*", "name": "nightly load", "lines": lines})
    ask(tmp_path, "import", case, "--results", rule)
    [row] = listed(tmp_path)
    assert row["cause"] == "deadline"
    assert "its nightly load timed out" in ask(tmp_path, "why", row["pod"]).stdout


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"lines": {"a": "error"}}, "to choose its pods"),
        ({"pod": "a"}, "missing required field `lines`"),
        ({"pod": "a", "lines": {"a": "fine"}}, "'fine'"),
        ({"pod": "a", "lines": {"a": "status"}}, "needs a group"),
        ({"pod": "a", "lines": [{"(": "error"}]}, "regular expression"),
        ({"pod": "a", "lines": {}, "tails": 1}, "unknown field `tails`"),
        ({"label": "a=(", "lines": {}}, "not a selector"),
    ],
)
def test_a_bad_result_rule_is_explained(row, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_result_rule(json.dumps(row))


def test_a_proxy_that_fails_first_does_not_outrank_the_users_container(scene):
    pod = scene.pod(containers=["istio-proxy", "main"]).start()
    pod.exit(1, 5, is_final=False, only="istio-proxy").exit(3, 10, only="main")
    assert scene.why("train")["message"].startswith("container main exited with 3")


def test_a_sidecar_that_keeps_a_job_from_ending_is_named(scene):
    job = scene.job()
    pod = job.pod("train-a", containers=["istio-proxy", "main"]).start()
    assert "trouble" not in scene.why("job/train")
    pod.exit(0, is_final=False, only="main")
    answer = scene.why("job/train")
    assert "istio-proxy is all that keeps the pod from ending" in answer["message"]
    assert ("cause" not in answer, "native sidecar" in answer["next_step"]) == (True, True)

    job.report("Failed", 600, "DeadlineExceeded")
    pod.delete(600)
    answer = scene.why("job/train")
    assert (answer["cause"], "only its sidecar istio-proxy" in answer["message"]) == ("deadline", 1)
    assert "native sidecar" in answer["next_step"]
