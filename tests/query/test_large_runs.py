"""A pod that simply succeeded takes a short cut, which must lose nothing that its records show."""

import json
import re

import pytest

from afterpod.records import Memory
from afterpod.runs.pods import ArchivedPod
from support.scenes import ask


def sampled_oom_kill(scene, pod):
    about = {"namespace": "ml", "pod": pod.name, "uid": pod.uid, "container": "main", "restart": 0}
    scene.add(Memory(time=scene.time(8), message="sampled", oom_kills=1, **about))


def test_a_large_runs_timeline_has_only_the_pods_that_something_happened_to(scene):
    job = scene.job()
    pods = [job.pod(f"train-{number}").start() for number in range(501)]
    for pod in pods:
        scene.event(job.reference, "SuccessfulCreate", f"Created pod: {pod.name}", 0)
        if pod is pods[4]:
            pod.disrupted("PreemptionByScheduler", "preempting")
        elif pod is pods[5]:
            pod.exit(1, 2, is_final=False).start(3, restart=1)
        pod.exit(int(pod is pods[0]), reason="OOMKilled" if pod is pods[6] else None)
    pods[1].event("FailedMount", "timed out", 0, "Warning")
    sampled_oom_kill(scene, pods[2])
    pods[3].gap("rotated")
    answer = scene.why("job/train")
    assert {entry.get("uid") for entry in answer["timeline"]} == {None, *(p.uid for p in pods[:7])}
    assert sum(entry["reason"] == "SuccessfulCreate" for entry in answer["timeline"]) == 7
    assert [pod["cause"] for pod in answer["pods"]] == ["error", *["succeeded"] * 500]
    assert answer["notes"][-1] == "The timeline leaves out 494 pods that simply succeeded."
    assert answer["pods"][-1]["message"] == "container main finished (exit 0) after 9s"
    assert "Exited" in {entry["reason"] for entry in scene.why("train-500")["timeline"]}


@pytest.mark.parametrize(
    ("late", "cause", "said"),
    [
        (sampled_oom_kill, "succeeded", "was OOM-killed"),
        (
            lambda _, pod: pod.event("Evicted", "The node was low on memory", 5, "Warning"),
            "evicted",
            "low on memory",
        ),
        (
            lambda _, pod: pod.event("Killing", "Container main failed liveness probe", 5),
            "probe-failed",
            "liveness probe",
        ),
    ],
)
def test_evidence_that_comes_after_a_success_still_counts(scene, late, cause, said):
    pod = scene.pod().start().exit(0)
    assert scene.why("train")["cause"] == "succeeded"
    late(scene, pod)
    answer = scene.why("train")
    assert (answer["cause"], said in answer["message"]) == (cause, True)


def test_a_late_event_that_is_no_warning_changes_a_success_as_an_early_one_does(scene):
    def end(pod):
        pod.exit(0, 10).delete(10)

    def announce(pod):
        pod.event("Evicted", "The node was low on memory", 5)

    for name, steps in (("early", (announce, end)), ("late", (end, announce))):
        pod = scene.pod(name).start()
        for step in steps:
            step(pod)
            scene.commit()
    assert scene.why("late")["cause"] == scene.why("early")["cause"] == "evicted"


def test_a_success_of_two_containers_is_not_told_as_that_of_one(scene):
    scene.pod(containers=["main", "second"]).start().exit(0)
    assert "second" in scene.why("train")["message"]


def test_the_short_cut_agrees_with_the_full_judge_on_every_recording(recorded, monkeypatch):
    def answers():
        rows = ask(recorded, "ls", "-o", "json").stdout.splitlines()
        succeeded = [row for row in map(json.loads, rows) if row.get("cause") == "succeeded"]
        return [ask(recorded, "why", row["uid"], "-o", "json").stdout for row in succeeded]

    short = answers()
    monkeypatch.setattr(ArchivedPod, "is_uneventful", False)
    assert short
    assert answers() == short


def test_a_success_is_worded_from_its_facts_and_not_from_the_stored_message(scene):
    scene.pod().start().exit(0)
    before = scene.why("train")
    [path] = scene.root.glob("ml/*.events.jsonl")
    path.write_text(re.sub(r"finished \(exit 0\)", "ended in the past", path.read_text()))
    assert json.loads(ask(scene.root, "why", "train", "-o", "json").stdout) == before
