"""Each recording gets its cause, and so do endings made by changing one thing in a recording."""

import pytest

from afterpod.history.pod_verdict import judge
from afterpod.history.stops import evidence_of
from support.replay import CAUSES, edited, kinds, of_kind, replay, watch_lines


def ending(lines):
    return next(end for end in kinds(replay(lines), "end") if end.pod.startswith("train"))


def without(lines, text):
    kept = [line for line in lines if text not in str(line)]
    assert len(kept) < len(lines)
    return kept


@pytest.mark.parametrize("scenario", CAUSES)
def test_a_recording_gets_its_cause_from_the_writer_and_from_its_records(scenario):
    records = replay(watch_lines(scenario))
    ends = [end for end in kinds(records, "end") if end.pod.startswith("train")]
    assert {end.cause for end in ends} == {CAUSES[scenario]}
    for end in ends:
        verdict = judge(evidence_of(r for r in records if r.uid == end.uid or r.kind == "job"))
        assert verdict.cause == end.cause


@pytest.mark.parametrize("scenario", CAUSES)
@pytest.mark.parametrize("order", [("Event", "Job", "Pod"), ("Pod", "Event", "Job")])
def test_the_cause_does_not_depend_on_which_watch_is_ahead(scenario, order):
    lines = watch_lines(scenario)
    assert (
        ending([line for kind in order for line in of_kind(lines, kind)]).cause == CAUSES[scenario]
    )


@pytest.mark.parametrize("scenario", sorted(CAUSES.keys() - {"deadline-job", "event-rate-limit"}))
def test_the_last_status_with_the_events_is_enough(scenario):
    """As after `kubectl get pods,events`, or a list in place of a watch.

    The two left out then look just like a deletion.
    """
    lines = watch_lines(scenario)
    last = [
        line
        for line in of_kind(lines, "Pod")
        if line["object"]["metadata"]["name"].startswith("train")
    ][-1]
    assert ending([*of_kind(lines, "Event"), last]).cause == CAUSES[scenario]


def test_the_message_says_what_to_look_at():
    assert ending(watch_lines("oom-killed")).message == (
        "container main was killed for exceeding its 32Mi memory limit (exit 137) after 2s"
    )
    assert "a process in it was killed" in ending(watch_lines("oom-child-exit-0")).message
    assert (
        "earlier, container main was killed for exceeding"
        in ending(watch_lines("oom-restarted")).message
    )


@pytest.mark.parametrize(
    ("scenario", "replacements", "cause"),
    [
        (
            "delete-graceful",
            {'"exitCode": 143': '"exitCode": 0', '"Failed"': '"Succeeded"'},
            "deleted",
        ),
        ("delete-graceful", {'"exitCode": 143': '"exitCode": 1'}, "deleted"),
        ("oom-killed", {'"exitCode": 137': '"exitCode": 1'}, "oom-killed"),
        ("oom-killed", {"OOMKilled": "Error"}, "killed"),
        ("liveness-kill", {"Liveness": "Startup"}, "probe-failed"),
        ("liveness-kill", {"Liveness": "Readiness"}, "killed"),
        (
            "liveness-kill",
            {'"exitCode": 137': '"exitCode": 0', '"Failed"': '"Succeeded"'},
            "probe-failed",
        ),
        ("evict-api", {"EvictionByEvictionAPI": "DeletionByTaintManager"}, "evicted"),
        (
            "evict-api",
            {'"DisruptionTarget", "status": "True"': '"DisruptionTarget", "status": "False"'},
            "deleted",
        ),
        ("evict-ephemeral-storage", {"Evicted": "DeadlineExceeded"}, "deadline"),
        ("evict-ephemeral-storage", {'"exitCode": 143': '"exitCode": 0'}, "evicted"),
        ("evict-ephemeral-storage", {"Evicted": "Preempting"}, "preempted"),
        ("kubelet-rejects", {"OutOfcpu": "OutOfmemory"}, "not-admitted"),
        ("kubelet-rejects", {"OutOfcpu": "Evicted"}, "not-admitted"),
        (
            "missing-configmap-env",
            {"CreateContainerConfigError": "CreateContainerError"},
            "start-error",
        ),
        ("missing-configmap-volume", {"FailedMount": "FailedAttachVolume"}, "mount-failed"),
        ("missing-configmap-volume", {"FailedMount": "FailedCreatePodSandBox"}, "start-error"),
        ("missing-configmap-volume", {"FailedMount": "Harmless"}, "deleted"),
        ("deadline-job", {"DeadlineExceeded": "BackoffLimitExceeded"}, "deleted"),
        (
            "init-crashloop",
            {'"exitCode": 128, "reason": "Error"': '"exitCode": 137, "reason": "OOMKilled"'},
            "oom-killed",
        ),
        (
            "sidecar-classic",
            {'"exitCode": 2, "reason": "Error"': '"exitCode": 0, "reason": "Completed"'},
            "deleted",
        ),
        (
            "sidecar-native",
            {
                '"exitCode": 0, "reason": "Completed"': '"exitCode": 1, "reason": "Error"',
                "Succeeded": "Failed",
            },
            "error",
        ),
    ],
)
def test_a_changed_recording_gets_the_changed_cause(scenario, replacements, cause):
    assert ending(edited(watch_lines(scenario), replacements)).cause == cause


@pytest.mark.parametrize(
    ("scenario", "left_out", "cause"),
    [
        ("liveness-kill", "'Killing'", "probe-failed"),
        ("liveness-kill", "involvedObject", "killed"),
        ("image-pull", "involvedObject", "image-pull"),
        ("unschedulable", "involvedObject", "unschedulable"),
        ("evict-ephemeral-storage", "involvedObject", "evicted"),
        ("deadline-job", "FailureTarget", "deleted"),
    ],
)
def test_it_claims_only_what_the_remaining_evidence_shows(scenario, left_out, cause):
    assert ending(without(watch_lines(scenario), left_out)).cause == cause


def test_a_mount_that_failed_at_first_does_not_doom_a_pod_that_ran():
    lines = watch_lines("delete-graceful")
    event = of_kind(lines, "Event")[1]
    event["object"] |= {"reason": "FailedMount", "type": "Warning"}
    event["object"]["metadata"]["uid"] = "another"
    del event["object"]["involvedObject"]["fieldPath"]
    assert ending([*lines, event]).cause == "deleted"


def test_a_disruption_that_was_never_carried_out_is_no_ending():
    lines = watch_lines("oom-killed")
    for line in lines:
        if conditions := line["object"].get("status", {}).get("conditions"):
            conditions.append(
                {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
            )
    assert ending(lines).cause == "oom-killed"


def test_a_pod_running_again_keeps_its_failure_if_its_job_gives_up():
    lines = watch_lines("oom-restarted")
    job = of_kind(watch_lines("job-backoff"), "Job")[-1]
    asked = next(r.deletion_time for r in kinds(replay(lines), "pod") if r.deleting)
    for condition in job["object"]["status"]["conditions"]:
        condition["lastTransitionTime"] = asked
    owner = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "name": "train",
        "uid": job["object"]["metadata"]["uid"],
    }
    for line in lines:
        line["object"]["metadata"]["ownerReferences"] = [owner]
    assert ending([*lines, job]).cause == "oom-killed"


def test_a_job_that_fails_in_the_second_of_a_deletion_is_not_said_to_come_first():
    lines = edited(watch_lines("deadline-job"), {"DeadlineExceeded": "BackoffLimitExceeded"})
    assert "deleted at about the time that its Job failed" in ending(lines).message


def test_exits_are_judged_one_by_one_and_made_up_ones_are_left_out():
    def exits(scenario):
        return [
            (r.container, r.restart, r.exit_code, r.cause)
            for r in kinds(replay(watch_lines(scenario)), "exit")
        ]

    assert exits("oom-restarted") == [("main", 0, 137, "oom-killed"), ("main", 1, 143, "deleted")]
    assert exits("init-crashloop") == [("setup", run, 128, "error") for run in range(4)]
    assert exits("sidecar-native") == [("main", 0, 0, "succeeded"), ("proxy", 0, 137, None)]
    assert exits("image-pull") == []
