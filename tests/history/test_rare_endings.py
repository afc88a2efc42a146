"""Histories that no recording has, made up from how kubelet and the controllers act."""

import pytest

from support.replay import kinds, replay


def at(second):
    return f"2026-01-01T10:{second // 60:02d}:{second % 60:02d}Z"


def container(name="main", code=None, finished=0, reason="Error"):
    times = {"startedAt": at(0), "finishedAt": at(finished)}
    ended = {"terminated": {"exitCode": code, "reason": reason if code else "Completed", **times}}
    state = {"running": {"startedAt": at(0)}} if code is None else ended
    return {"name": name, "containerID": f"containerd://{name}", "state": state}


def pod(phase, *containers, sidecar=None, deleted=None, grace=30, disruption=None, **status):
    metadata = {"name": "p", "namespace": "n", "uid": "u", "creationTimestamp": at(0)}
    spec = {"nodeName": "x", "restartPolicy": "Never", "containers": containers}
    status |= {"phase": phase, "containerStatuses": containers}
    if sidecar:
        spec["initContainers"] = [{"name": sidecar["name"], "restartPolicy": "Always"}]
        status["initContainerStatuses"] = [sidecar]
    if deleted:
        metadata |= {"deletionTimestamp": at(deleted + grace), "deletionGracePeriodSeconds": grace}
    if disruption:
        reason, second, message = disruption
        said = {"reason": reason, "message": message, "lastTransitionTime": at(second)}
        status["conditions"] = [{"type": "DisruptionTarget", "status": "True", **said}]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def event(reason, second, message="", name="main", count=1, first=None):
    about = {"kind": "Pod", "name": "p", "uid": "u", "fieldPath": f"spec.containers{{{name}}}"}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"uid": reason, "namespace": "n"},
        "involvedObject": about,
        "type": "Warning",
        "reason": reason,
        "message": message,
        "count": count,
        "firstTimestamp": at(first or second),
        "lastTimestamp": at(second),
    }


def told(*objects):
    return replay([{"type": "MODIFIED", "object": each} for each in objects])


RUNNING = pod("Running", container())
SAVED_AND_LEFT = container(code=0, finished=101)
TERMINATED = container(code=143, finished=101)
OOM_KILLED = container(code=137, finished=50, reason="OOMKilled")
OLD_BLIP = event("Unhealthy", 10, "Liveness probe failed: timeout")

HISTORIES = {
    "node pressure, exit 0": (
        "evicted",
        [pod("Succeeded", SAVED_AND_LEFT, disruption=("TerminationByKubelet", 101, "low memory"))],
    ),
    "storage limit, exit 0": ("evicted", [event("Evicted", 100), pod("Succeeded", SAVED_AND_LEFT)]),
    "node shutdown": (
        "node-lost",
        [pod("Failed", TERMINATED, disruption=("TerminationByKubelet", 100, "node shutdown"))],
    ),
    "a deadline Event that repeats after the exit": (
        "deadline",
        [
            pod("Running", TERMINATED),
            event("DeadlineExceeded", 132, count=3, first=100),
            pod("Failed", TERMINATED, reason="DeadlineExceeded"),
        ],
    ),
    "an old failed probe, then a deletion by a skewed clock": (
        "deleted",
        [OLD_BLIP, event("Killing", 99), pod("Succeeded", SAVED_AND_LEFT, deleted=100)],
    ),
    "a deletion seen only at its end": (
        "deleted",
        [pod("Failed", TERMINATED, deleted=102, grace=0)],
    ),
    "a preemption seen only at its end": (
        "preempted",
        [
            pod(
                "Succeeded",
                SAVED_AND_LEFT,
                deleted=102,
                grace=0,
                disruption=("PreemptionByScheduler", 100, ""),
            )
        ],
    ),
    "an OOM kill long before the node went": (
        "oom-killed",
        [
            pod("Running", OOM_KILLED, container("agent")),
            pod("Failed", OOM_KILLED, container("agent"), disruption=("DeletionByPodGC", 3000, "")),
        ],
    ),
    "an exit that kubelet reported only after the deletion": (
        "error",
        [
            pod("Running", container(), deleted=51),
            pod("Failed", container(code=1, finished=50), deleted=51),
        ],
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_the_first_thing_that_doomed_it_is_the_cause(name):
    cause, history = HISTORIES[name]
    assert [end.cause for end in kinds(told(RUNNING, *history), "end")] == [cause]


def test_an_old_failed_probe_is_not_why_a_sidecar_was_stopped():
    records = told(
        pod("Running", container(), sidecar=container("proxy")),
        event("Unhealthy", 10, "Liveness probe failed: timeout", "proxy"),
        event("Killing", 101, "Stopping container proxy", "proxy"),
        pod("Succeeded", SAVED_AND_LEFT, sidecar=container("proxy", 0, 102)),
    )
    assert {run.container: run.cause for run in kinds(records, "exit")} == {
        "main": "succeeded",
        "proxy": None,
    }


@pytest.mark.parametrize(
    "message",
    [
        'Liveness probe failed: command timed out: "redis-cli -a hunter2 ping" timed out after 1s',
        'Liveness probe failed: command "sh -c \\"x hunter2\\"" timed out',
        "Exec lifecycle hook ([sh -c hunter2]) failed - error: command 'sh -c hunter2' exited",
    ],
)
def test_a_command_that_kubelet_quotes_is_not_kept(message):
    (kept,) = kinds(told(RUNNING, event("Unhealthy", 10, message)), "event")
    assert "hunter2" not in kept.message
    assert "[redacted]" in kept.message
