import json
import shlex

import pytest

from afterpod.records import Reference
from support.replay import SCENARIOS
from support.scenes import Scene, ask, owner, replica, training
from support.writing import lines

CAUSES = [line.split("\t") for line in (SCENARIOS / "causes.tsv").read_text().splitlines()[1:]]


@pytest.mark.parametrize(("scenario", "target", "cause"), CAUSES)
def test_each_recording_gets_its_cause_on_the_first_line(recorded, scenario, target, cause):
    answer = json.loads(ask(recorded, "why", target, "-n", scenario, "-o", "json").stdout)
    assert answer["cause"] == cause
    text = ask(recorded, "why", target, "-n", scenario).stdout
    error = answer.get("diagnosis")
    lead = f"{error['line']}\n  " if error and cause == "error" else ""
    assert text.startswith(f"{target}: {cause}: {lead}{answer['message']}\n")
    assert cause == "succeeded" or f"\nNext\n  {answer['next_step']}" in text


@pytest.mark.parametrize(
    ("scenario", "wanted"),
    [
        (
            "oom-killed",
            [
                "(exit 137)",
                "limits memory=32Mi",
                "  loading dataset",
                "of container main above 32Mi",
            ],
        ),
        (
            "init-crashloop",
            ["within a second (x4 over 37s)", "setup, run 4, at", "fatal: cannot clone"],
        ),
        ("termination-message", ["error: loss is NaN at step 7\n"]),
        ("sidecar-classic", ["agent   stopped with the pod", "ValueError: bad shape"]),
        ("unschedulable", ["48s queued", "pending", "(x8 over 36s)", "none: no container ever"]),
        ("preemption", ["make room for pod urgent"]),
        ("image-pull", ["never started (ErrImagePull)", "27s pulling"]),
    ],
)
def test_the_text_has_what_the_owner_needs(recorded, scenario, wanted):
    text = ask(recorded, "why", "train", "-n", scenario).stdout
    assert [part for part in wanted if part not in text] == []


def test_the_timeline_has_the_events_of_the_node_while_the_pod_lived(recorded):
    assert "RemovingNode" in ask(recorded, "why", "job/train", "-n", "node-lost").stdout
    assert "RemovingNode" not in ask(recorded, "why", "job/train", "-n", "success").stdout


def test_a_name_covers_its_bearers_and_the_suggested_command_reads_just_one(recorded):
    answer = json.loads(ask(recorded, "why", "train-worker-0", "-o", "json").stdout)
    told = [(pod["attempt"], pod["containers"][0]["exit_code"]) for pod in answer["pods"]]
    assert told == [(0, 1), (1, 2), (2, 3)]
    assert answer["first_failure"] == answer["pods"][0]["uid"]
    assert ask(recorded, *shlex.split(answer["command"])[1:]).stdout == "attempt 1\n"


def test_the_first_of_64_failures_is_not_hidden(scene):
    pods = training(scene)
    answer = scene.why("pytorchjob/llm")
    assert (answer["cause"], answer["first_failure"]) == ("oom-killed", pods[37].uid)
    assert len(answer["pods"]) == 64
    text = scene.ask("why", "pytorchjob/llm").stdout.splitlines()
    assert "llm-worker-37 failed first" in text[0]
    assert ["llm-worker-37" in line for line in text if "<- failed first" in line] == [True]
    assert len(text) < 90


@pytest.mark.parametrize("first", [0, 1])
def test_a_tie_within_a_second_goes_by_the_order_seen(scene, first):
    job = scene.job()
    pods = [job.pod(f"train-{n}").start() for n in range(2)]
    pods[first].exit(1, 10)
    pods[1 - first].delete(10)
    job.report("Failed", 12, "BackoffLimitExceeded")
    assert scene.why("job/train")["first_failure"] == pods[first].uid


def test_a_job_that_succeeds_on_a_retry_is_unfinished_until_then(scene):
    job = scene.job()
    assert "it has no pod" in scene.why("job/train")["message"]
    failed = job.pod("train-a").start().exit(1)
    assert "cause" not in scene.why("job/train")
    job.pod("train-b", 20).start(21).exit(0, 30)
    job.report("Complete", 31)
    answer = scene.why("job/train")
    assert (answer["cause"], answer["first_failure"]) == ("succeeded", failed.uid)
    assert "on a retry, after 1 pod had failed" in answer["message"]


def test_a_pending_and_a_running_pod_have_no_cause(scene):
    pod = scene.pod(node=None).unschedulable(1)
    answer = scene.why("train")
    assert ("cause" in answer, answer["trouble"]) == (False, "unschedulable")
    assert answer["pods"][0]["cluster_load"]
    pod.event("TriggeredScaleUp", "pod triggered scale-up", 5).schedule(90)
    pod.event("Pulling", "Pulling image", 91).event("Pulled", "Pulled image", 121).start(122)
    text = scene.ask("why", "train").stdout
    assert text.startswith("pod/train: unfinished: pod train is Running")
    assert "1m30s queued; 30s pulling" in text
    assert "TriggeredScaleUp" in text


def test_evidence_that_came_after_the_end_record_counts(scene):
    job = scene.job()
    job.pod("train-a").start().delete(10)
    assert scene.why("train-a")["cause"] == "deleted"
    job.report("FailureTarget", 10, "DeadlineExceeded")
    assert scene.why("train-a")["cause"] == scene.why("job/train")["cause"] == "deadline"


def test_a_workload_name_means_its_newest_run(scene):
    old = scene.job()
    old.pod("train-a").start().exit(1).delete(12)
    old.report("Failed", 11).delete(12)
    scene.job(at=100).pod("train-b", 100).start(101)
    answer = scene.why("job/train")
    assert [pod["pod"] for pod in answer["pods"]] == ["train-b"]
    assert [(run["uid"], run["cause"]) for run in answer["other_runs"]] == [(old.uid, "error")]
    assert old.uid in scene.ask("why", "job/train").stdout
    assert scene.why(old.uid)["cause"] == "error"
    assert scene.why("job/train", "--until", scene.time(50))["cause"] == "error"


@pytest.mark.parametrize(
    "target", ["job/nightly-2", "jobs/nightly-2", "job.batch/nightly-2", "cj/nightly", "po/n-2"]
)
def test_owners_and_kubectls_spellings_are_targets(scene, target):
    cron = owner("CronJob", "nightly", "batch/v1")
    for night, code in ((1, 0), (2, 1)):
        job = scene.job(f"nightly-{night}", night * 100, owned_by=cron)
        job.pod(f"n-{night}", night * 100).start(night * 100).exit(code, night * 100 + 5)
        job.report("Failed" if code else "Complete", night * 100 + 6)
    answer = scene.why(target)
    assert (answer["cause"], [pod["pod"] for pod in answer["pods"]]) == ("error", ["n-2"])


def test_a_trainjob_covers_all_its_jobs_and_attempts(scene):
    jobset = owner("JobSet", "llm", "jobset.x-k8s.io/v1alpha2")
    for attempt, code in enumerate((1, 0)):
        at = attempt * 100
        marks = {"jobset-name": "llm", "jobset-uid": jobset["uid"], "restart-attempt": str(attempt)}
        labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in marks.items()}
        job = scene.job("llm-node-0", at, owned_by=jobset, labels=labels)
        job.pod(f"llm-node-0-{attempt}", at).start(at).exit(code, at + 5)
        job.report("Failed" if code else "Complete", at + 6).delete(at + 7)
    answer = scene.why("trainjob/llm")
    assert (answer["cause"], [pod["attempt"] for pod in answer["pods"]]) == ("succeeded", [0, 1])


def test_attempts_are_apart_and_have_the_owners_events(scene):
    job = owner("Job", "sh", "batch.volcano.sh/v1alpha1")
    group = owner("PodGroup", f"sh-{job['uid']}", "scheduling.volcano.sh/v1beta1")
    scene.event(group, "Unschedulable", "2/2 tasks in gang unschedulable", 0, "Warning")
    for attempt in range(2):
        at = attempt * 100
        pods = [scene.pod(f"sh-w-{n}", at, owned_by=job).start(at + 1) for n in range(2)]
        pods[attempt].prints(f"try {attempt}", at=at + 2).exit(3, at + 10)
        scene.event(job, "ExecuteAction", f"RestartJob {attempt}", at + 11)
        for pod in pods:
            pod.delete(at + 11)
    text = scene.ask("why", "vcjob/sh").stdout
    firsts = [line.split()[:3] for line in text.splitlines() if "<- failed first" in line]
    assert firsts == [["0", "0", "sh-w-0"], ["1", "1", "sh-w-1"]]
    assert "gang unschedulable" in text
    assert "RestartJob 1" in text
    assert "sh-w-1 failed first" in scene.why("vcjob/sh", "--attempt", 1)["message"]
    assert scene.logs("vcjob/sh", "--attempt", 1, "--index", 1) == ["try 1"]


def test_servers_that_are_cleared_away_after_a_success_are_no_failure(scene):
    job = owner("TFJob", "mnist")
    server = scene.pod("mnist-ps-0", owned_by=job, labels=replica("ps", 0)).start()
    scene.pod("mnist-worker-0", owned_by=job, labels=replica("worker", 0)).start().exit(0, 50)
    assert "cause" not in scene.why("tfjob/mnist")
    server.delete(51)
    answer = scene.why("tfjob/mnist")
    assert (answer["cause"], answer.get("first_failure")) == ("succeeded", None)


def test_one_replicas_success_does_not_make_up_for_anothers_failure(scene):
    job = owner("TFJob", "mnist")
    scene.pod("mnist-worker-1", owned_by=job, labels=replica("worker", 1)).start().exit(1)
    scene.pod("mnist-worker-0", 20, owned_by=job, labels=replica("worker", 0)).start(21).exit(0, 50)
    assert scene.why("tfjob/mnist")["cause"] == "error"
    assert scene.why("tfjob/mnist", "--role", "Worker", "--index", 0)["cause"] == "succeeded"


def test_a_new_run_that_only_its_owners_events_tell_of(scene):
    scene.pod("mnist-0", owned_by=owner("TFJob", "mnist")).start().exit(0).delete(11)
    scene.event(owner("TFJob", "mnist"), "FailedCreatePod", "exceeded quota", 100, "Warning")
    answer = scene.why("tfjob/mnist")
    assert (answer["cause"], answer["pods"], answer["other_run_count"]) == ("never-created", [], 1)


def test_a_job_that_is_still_refused_is_unfinished(scene):
    scene.event(scene.job().reference, "FailedCreate", "exceeded quota", 1, "Warning")
    answer = scene.why("job/train")
    assert ("cause" in answer, answer["trouble"]) == (False, "never-created")


def test_the_audit_log_tells_of_refusals_and_of_who_deleted(scene):
    name = "det-0a1b2c3d-exp-7-trial-9-attempt-1"
    about = {"object": Reference(kind="Job", name=name), "workload": f"job/{name}"}
    scene.audit("create", 422, "volumeMounts[0].name: Not found", 0, **about)
    for target in ("experiment/7", f"job/{name}"):
        assert scene.why(target)["cause"] == "never-created"
        assert "Not found" in scene.why(target)["message"]
    scene.ask("why", "experiment/70", status=1)
    for at, user in ((0, "alice"), (11, "bob")):
        scene.pod(at=at).start(at + 1).delete(at + 9)
        scene.audit("delete", 200, "deleted", at + 9.5, pod="train", user=user)
        scene.audit("delete", 200, "deleted", at + 11.2, pod="train", user="system:node:node-1")
    scene.audit("create", 409, "already exists", 12, pod="train")
    answer = scene.why("train")
    assert [pod["deleted_by"] for pod in answer["pods"]] == ["alice", "bob"]
    assert "alice deleted it" in answer["message"]


def test_clusters_are_never_mixed(scene):
    scene.pod().start().exit(1)
    with Scene(scene.root, "east", cluster="east") as east:
        east.pod(at=5).start(6).prints("in the east", at=7).exit(0)
    answer = scene.why("train")
    assert (answer["cluster"], len(answer["pods"]), answer["other_run_count"]) == ("east", 1, 1)
    assert "other_runs" not in scene.why("train", "--cluster", "east")
    assert scene.logs("--cluster", "east") == ["[ml/pod/train/main] in the east"]
    assert "clusters east" in scene.ask("why", "train", "--cluster", "west", status=1).stderr


def test_a_pod_with_nothing_but_lines_gets_no_verdict(scene):
    scene.batch = lines("ml", ["hello"])
    answer = scene.why("uid-of-train")
    assert ("cause" in answer, answer["pods"][0]["logs"]) == (False, "unverified")
    assert answer["last_lines"]["lines"] == ["hello"]


def test_refusals_before_and_after_a_run_are_runs_of_their_own(scene):
    about = {"object": Reference(kind="Job", name="train"), "workload": "job/train"}
    scene.audit("create", 422, "first mistake", -100, **about)
    job = scene.job()
    job.pod("train-a").start().exit(0).delete(12)
    job.report("Complete", 11)
    scene.audit("create", 409, "already exists", 11, **about)
    job.delete(12)
    assert scene.why("job/train")["cause"] == "succeeded"
    scene.audit("create", 422, "second mistake", 100, **about)
    answer = scene.why("job/train")
    assert (answer["cause"], answer["message"]) == ("never-created", "second mistake")
    assert [run["cause"] for run in answer["other_runs"]] == ["succeeded", "never-created"]


def test_events_with_no_workload_uid_go_to_the_run_that_they_preceded(scene):
    for at in (0, 1000):
        group = owner("PodGroup", "sh", "scheduling.volcano.sh/v1beta1")
        scene.event(group, "Unschedulable", f"waiting at {at}", at, "Warning")
        job = owner("Job", "sh", "batch.volcano.sh/v1alpha1")
        scene.pod("sh-w-0", at + 100, owned_by=job).start(at + 101).exit(1, at + 110)
    answer = scene.why("vcjob/sh")
    told = [entry["message"] for entry in answer["timeline"] if entry["reason"] == "Unschedulable"]
    assert (told, answer["other_run_count"]) == (["waiting at 1000"], 1)


def test_under_the_kubectl_plugin_the_suggested_command_is_the_plugins(recorded):
    text = ask(recorded, "why", "train", "-n", "oom-killed", env={"AFTERPOD_INVOKED_AS": "k pod"})
    assert ": k pod logs train -n oom-killed\n" in text.stdout
