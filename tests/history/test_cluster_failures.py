"""Failures of nodes, clouds, plugins and hooks: cases from public reports, and their variants.

All are imitations, written from those reports and from the components' sources.
"""

import json

import pytest

from support import RECORDINGS
from support.cases import cases_in, check_archive, check_case
from support.failures import NODE, Story, memory, running, terminated, waiting
from support.replay import kinds, replay
from support.scenes import ask


@pytest.mark.parametrize("case", cases_in(RECORDINGS / "reports"), ids=lambda case: case.name)
def test_a_reported_failure(case, tmp_path):
    check_case(case, tmp_path)


def up(container=None, **spec):
    return Story(container, **spec).status(1, running())


def pending():
    return Story().status(0, waiting())


def unready(story, second):
    story.condition(second, "Ready", status="False")
    return story.node("NodeNotReady", second).event("NodeNotReady", second, "Node is not ready")


def tainted(story, second, exit_code=None):
    story.condition(second, "DisruptionTarget", "DeletionByTaintManager", "Taint manager: deleting")
    return story.delete(second, exit_code)


def ended(story, code, second, reason=None, **fields):
    phase = "Failed" if code else "Succeeded"
    return story.status(second + 1, terminated(code, second, reason, **fields), phase=phase)


def probed(kind, count, first, last, **probe):
    story = up({f"{kind.lower()}Probe": probe})
    return story.event("Unhealthy", last, f"{kind} probe failed: EOF", "main", count, first)


def unschedulable(message):
    return Story(node=None).condition(0, "PodScheduled", "Unschedulable", message, "False")


def refused(story, reason, message):
    return story.status(500, phase="Failed", reason=reason, message=message)


def limited(amount="1Gi", **spec):
    story = Story({"resources": memory(amount)}, **spec)
    return story.status(1, running(resources=memory(amount)))


def only_events():
    return Story().event("Scheduled", 0, f"assigned p to {NODE}").event("Started", 1, "", "main")


def probe_loop(second_end):
    first, second = terminated(137, 130), terminated(137, second_end, started=140, restart=1)
    story = up(restartPolicy="Always").event("Killing", 100, "failed liveness probe", "main")
    return story.status(131, waiting(after=first)).status(second_end, waiting(after=second))


STOPPING = "Stopping container main"
WITHOUT_UID = {"kind": "Pod", "name": "p", "namespace": "ml"}
SHUTDOWN = "Shutdown manager detected shutdown event"
TERMINATED = {"reason": "Terminated", "message": "Pod was terminated in response to node shutdown."}
DESCHEDULED = f"pod eviction from {NODE} node by sigs.k8s.io/descheduler"
MULTI_ATTACH = 'Multi-Attach error for volume "pvc-1" Volume is already exclusively attached'
TIMEOUT = "Unable to attach or mount volumes: unmounted volumes=[data]: timed out waiting"
HOOK = "Exec lifecycle hook ([x]) for Container \"main\" failed - error: command 'x' exited with "
RULE = {"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}}

# A story, its cause, a text of the verdict, and a text of the advice.
STORIES = {
    "autoscaler": (
        up().node("ScaleDown", 95).event("ScaleDown", 100, "deleting pod for node scale down")
        .evict(100), "evicted", "autoscaler", "safe-to-evict"),
    "autoscaler before disruption conditions": (
        up().event("ScaleDown", 100, "deleting pod for node scale down").delete(100, 143),
        "evicted", "scale down", "safe-to-evict"),
    "a scale-down that was given up": (
        up().node("ScaleDown", 50).node("ScaleDownFailed", 60).evict(100),
        "evicted", "through the API", "PodDisruptionBudget"),
    "Karpenter's drain, held up by a budget": (
        up().node("DisruptionTerminating", 100, "Disrupting Node: Drifted/Replace").evict(2000),
        "evicted", "Drifted", "do-not-disrupt"),
    "Karpenter, by the pod's Event alone": (
        up().event("Evicted", 100, "Evicted pod: Underutilized").evict(100),
        "evicted", "Karpenter", "do-not-disrupt"),
    "Karpenter's deletion when the node's time is up": (
        up().event("Disrupted", 100, "Deleting the pod to accommodate the terminationTime")
        .delete(100, 143), "evicted", "Karpenter", "forced"),
    "Karpenter only thought about it": (
        up().node("DisruptionBlocked", 99).node("SpotRebalanceRecommendation", 99).delete(100, 143),
        "deleted", "deleted", "audit"),
    "another node's reclaim": (
        up().node("SpotInterrupted", 99, name="other").evict(100), "evicted", "API", "Budget"),
    "descheduler": (
        up().evict(100).event("LowNodeUtilization", 100, DESCHEDULED),
        "evicted", "by the descheduler", "policy"),
    "AWS's termination handler": (
        up().node("SpotInterruption", 98, "Spot ITN received.").evict(100)
        .event("PodEviction", 100, "Pod evicted due to node drain (node x)"),
        "evicted", "spot", "on-demand"),
    "the termination handler's word that the node was launched": (
        up().node("SQSTermination", 90, "ASG Lifecycle Launch event received.").delete(100, 143),
        "deleted", "deleted", "audit"),
    "maintenance that the cloud called off": (
        up().node("ScheduledEvent", 50).node("Uncordon", 60).delete(100, 143),
        "deleted", "deleted", "audit"),
    "a reclaim on AKS with no drain": (
        unready(up().node("PreemptScheduled", 60), 130).node("RemovingNode", 200).delete(260),
        "node-lost", "spot", "on-demand"),
    "a reclaim that shuts the node down": (
        up().node("PreemptScheduled", 90).status(103, terminated(143, 102), phase="Failed",
                                                **TERMINATED), "node-lost", "spot", "on-demand"),
    "an error of its own during the notice": (
        ended(up().node("SpotInterrupted", 90), 1, 95).delete(100), "error", "exited with 1", ""),
    "maintenance by the cloud": (
        up().node("InstanceStopping", 99, "Instance is stopping").evict(100),
        "evicted", "Instance is stopping", "cloud"),
    "Kueue's timeout": (
        up().condition(100, "TerminationTarget", "WorkloadEvictedDueToPodsReadyTimeout", "Exceeded")
        .delete(100, 143), "evicted", "Kueue", "Workload"),
    "an older Kueue's preemption": (
        up().condition(100, "TerminationTarget", "StoppedByKueue", "Preempted to accommodate")
        .delete(100, 143), "preempted", "Kueue", "Priority"),
    "power loss, with no Events left": (
        tainted(up().condition(100, "Ready", status="False"), 400), "node-lost", NODE, "power"),
    "power loss, then a forced deletion": (
        unready(up(), 100).delete(200), "node-lost", "stopped responding", "power"),
    "a node that is down now": (unready(up(), 100), "node-lost", "not ready", NODE),
    "a node that came back, then a deletion": (
        unready(up(), 100).node("NodeReady", 130).delete(200), "deleted", "deleted", ""),
    "a node that came back unannounced": (
        unready(up(), 100).delete(200, 143), "deleted", "deleted", ""),
    "a taint on a healthy node": (tainted(up(), 100, 143), "evicted", "taint", "toleration"),
    "a deleted node": (
        up().node("RemovingNode", 100).delete(160), "node-lost", "was deleted", NODE),
    "a reboot under CRI-O": (
        ended(up().node("Rebooted", 102), 255, 100), "node-lost", "rebooted", NODE),
    "a reboot before the pod": (
        ended(up().node("Rebooted", -20), 255, 100, "Unknown"), "unknown", "no record", "runtime"),
    "an exit 255 before a reboot": (
        ended(up(), 255, 100).node("Rebooted", 200), "error", "255", ""),
    "a reboot that it recovered from": (
        up(restartPolicy="OnFailure").node("Rebooted", 102)
        .status(103, waiting(after=terminated(255, 100, "Unknown")))
        .status(200, terminated(0, 200, started=105, restart=1), phase="Succeeded"),
        "succeeded", "1 restart", ""),
    "a shutdown that it handled with exit 0": (
        ended(up().node("Shutdown", 100, SHUTDOWN).event("Killing", 100, "", "main"), 0, 102),
        "node-lost", "shut down", "spot"),
    "a shutdown that was called off": (
        ended(up().node("Shutdown", 50, SHUTDOWN).node("Shutdown", 55, "detected cancellation"),
              137, 100), "killed", "unknown reason", ""),
    "a shutdown that the pod outlived": (
        up(restartPolicy="Always").status(103, terminated(143, 102), **TERMINATED)
        .status(300, running(300, 1)).delete(5000), "deleted", "deleted", ""),
    "refused after a restart of kubelet alone": (
        refused(up(), "OutOfnvidia.com/gpu", "Pod Node lacks resource: nvidia.com/gpu"),
        "not-admitted", "nvidia.com/gpu", "device plugin"),
    "refused for its GPU from the start": (
        refused(pending(), "UnexpectedAdmissionError", "Pod was rejected: Allocate failed"),
        "not-admitted", "Allocate failed", "device plugin"),
    "refused after it had failed": (
        refused(ended(up(), 3, 100), "UnexpectedAdmissionError", "Pod was rejected: x"),
        "error", "exited with 3", ""),
    "refused by a node that is shutting down": (
        refused(pending(), "NodeShutdown", "Pod was rejected as the node is shutting down."),
        "not-admitted", "shutting down", "whatever their requests"),
    "a network that came up": (
        pending().event("NetworkNotReady", 5).event("Pulling", 9, container="main").delete(60),
        "deleted", "before any container", ""),
    "no network, on a node that is not ready": (
        pending().node("NodeNotReady", 2).event("NetworkNotReady", 50, "cni plugin not initialized")
        .event("FailedMount", 55, 'object "ml"/"ca" not registered').delete(60),
        "start-error", "cni", "network plugin"),
    "a volume that another node holds": (
        pending().event("FailedAttachVolume", 1, MULTI_ATTACH).event("FailedMount", 120, TIMEOUT),
        "mount-failed", "Multi-Attach", "ReadWriteOnce"),
    "a volume that was released": (
        pending().event("FailedAttachVolume", 1, MULTI_ATTACH)
        .event("SuccessfulAttachVolume", 30, 'Attach succeeded for volume "pvc-1"').delete(31),
        "deleted", "before any container", ""),
    "an HTTP hook": (
        up().status(3, waiting("PostStartHookError", 'HTTP lifecycle hook (/a) for Container "m"',
                               terminated(0, 2))), "start-error", "postStart", "hook"),
    "a hook whose container had crashed": (
        up().status(3, waiting("PostStartHookError", f"{HOOK}137: ", terminated(2, 1))),
        "error", "exited with 2", ""),
    "a hook in a crash loop, seen late": (
        Story(restartPolicy="Always").event("FailedPostStartHook", 200, "failed", "main", 6, 2)
        .status(900, waiting("CrashLoopBackOff", "", terminated(143, 900, started=898, restart=7))),
        "start-error", "earlier runs", "hook"),
    "a preStop hook is no cause": (
        up().event("FailedPreStopHook", 100, "failed", "main").delete(100, 137),
        "deleted", "deleted", ""),
    "a startup probe with no Killing Event": (
        ended(probed("Startup", 20, 10, 200, failureThreshold=20), 143, 201),
        "probe-failed", "Startup probe", "probe"),
    "a probe kill that the program handled": (
        ended(probed("Liveness", 3, 80, 100), 0, 101), "probe-failed", "Liveness", "probe"),
    "a probe below its threshold": (
        ended(probed("Liveness", 3, 80, 100, failureThreshold=5), 137, 130), "killed", "", ""),
    "a probe that failed long before": (
        ended(probed("Liveness", 3, 80, 100), 137, 900), "killed", "", ""),
    "a probe that failed now and then": (
        ended(probed("Liveness", 3, 10, 500), 1, 505), "error", "", ""),
    "a container that is not restarted in a pod that is": (
        ended(up({"restartPolicy": "Never"}, restartPolicy="Always"), 0, 50),
        "succeeded", "finished", ""),
    "a container that is restarted in a pod that is not": (
        up({"restartPolicy": "Always"}).status(51, waiting(after=terminated(0, 50))).delete(60),
        "deleted", "deleted", ""),
    "an exit that a restart rule does not cover": (
        ended(up({"restartPolicy": "Never", "restartPolicyRules": [RULE]})
              .status(51, waiting(after=terminated(42, 50))), 1, 90, started=52, restart=1),
        "error", "exited with 1", ""),
    "a restart for a resize": (
        up(restartPolicy="Always").event("Killing", 50, "main resize requires restart", "main")
        .status(52, waiting(after=terminated(143, 51))).delete(60), "deleted", "deleted", ""),
    "a resize that was never applied": (
        ended(limited().resize(50, "9Gi").condition(51, "PodResizePending", "Infeasible"),
              137, 90, "OOMKilled"), "oom-killed", "its 1Gi", "above 1Gi"),
    "a resize after the kill": (
        limited(restartPolicy="Always")
        .status(51, waiting(after=terminated(137, 50, "OOMKilled", resources=memory("1Gi"))))
        .resize(60, "2Gi")
        .status(61, waiting("CrashLoopBackOff", "", terminated(137, 50, "OOMKilled",
                                                               resources=memory("2Gi")))),
        "oom-killed", "its 1Gi", "above 1Gi"),
    "a limit that kubelet spells differently": (
        ended(limited("1G"), 137, 90, "OOMKilled", resources=memory("1000000000")),
        "oom-killed", "its 1G memory", "above 1G"),
    "a limit for the whole pod": (
        ended(up(resources=memory("3Gi")), 137, 90, "OOMKilled"),
        "oom-killed", "the pod's 3Gi", "spec.resources"),
    "a container's limit inside the pod's": (
        ended(limited(resources=memory("3Gi")), 137, 90, "OOMKilled"),
        "oom-killed", "its 1Gi memory limit (", "above 1Gi"),
    "a full disk on the node": (
        up().status(99, phase="Failed", reason="Evicted", message="The node was low on resource: "
                    "ephemeral-storage. Container main was using 9Gi, which exceeds its request"),
        "evicted", "low on resource", "disk of node"),
    "no AMD GPU": (unschedulable("3 Insufficient amd.com/gpu."), "unschedulable", "", "plugin"),
    "no device to claim": (
        unschedulable("2 cannot allocate all claims."), "unschedulable", "", "DRA"),
    "no template for its device's claim": (
        Story(node=None).event("FailedResourceClaimCreation", 1, 'template "gpu" not found')
        .delete(60), "config-error", "not found", "ResourceClaims"),
    "a ReadWriteOncePod volume": (
        unschedulable("1 node has pod using PersistentVolumeClaim with ReadWriteOncePod access"),
        "unschedulable", "", "another holds"),
    "no CPU": (unschedulable("2 Insufficient cpu."), "unschedulable", "", "Compare the pod's"),
    "kubectl drain": (
        up().node("NodeNotSchedulable", 98).evict(100), "evicted", "drain of its node", "Budget"),
    "an eviction after an uncordon": (
        up().node("NodeNotSchedulable", 50).node("NodeSchedulable", 60).evict(100),
        "evicted", "through the API", ""),
    "a probe loop whose later Events were dropped": (
        probe_loop(272), "probe-failed", "as earlier runs", "probe"),
    "a kill long after a probe's": (probe_loop(9000), "killed", "unknown reason", ""),
    "a sandbox that died": (
        ended(up().event("SandboxChanged", 100), 143, 101), "killed", "sandbox", "runtime"),
    "a SIGTERM from kubelet": (
        ended(up().event("Killing", 100, STOPPING, "main"), 143, 101), "killed", "by kubelet", ""),
    "a sandbox's later timeouts": (
        pending().event("FailedCreatePodSandBox", 5, "failed to setup network for sandbox")
        .event("FailedCreatePodSandBox", 90, "failed to reserve sandbox name").delete(99),
        "start-error", "setup network", "CNI"),
    "a held volume's later errors": (
        pending().event("FailedAttachVolume", 1, MULTI_ATTACH)
        .event("FailedMount", 90, 'WaitForAttach failed for volume "pvc-1"')
        .event("FailedMount", 95, "Unable to attach or mount volumes: context canceled").delete(99),
        "mount-failed", "Multi-Attach", "ReadWriteOnce"),
    "a resize that was still in progress": (
        ended(limited().resize(50, "9Gi").condition(51, "PodResizeInProgress"),
              137, 90, "OOMKilled"), "oom-killed", "its 1Gi", "above 1Gi"),
    "only Events: the taint manager's, which has no uid": (
        only_events().event("NodeNotReady", 100)
        .event("TaintManagerEviction", 400, "Marking for deletion", about=WITHOUT_UID),
        "node-lost", NODE, NODE),
    "only Events: a shutdown": (
        only_events().node("Shutdown", 100, SHUTDOWN).event("Killing", 100, STOPPING, "main"),
        "node-lost", "shut down", NODE),
    "only Events: a deleted node": (
        only_events().event("NodeNotReady", 100).node("RemovingNode", 130),
        "node-lost", "was deleted", NODE),
    "only Events: a node that may come back": (
        only_events().event("NodeNotReady", 100), None, "no status", ""),
    "only Events: a stop that nothing explains": (
        only_events().event("Killing", 100, STOPPING, "main"), None, "no status", ""),
    "only Events: a crash loop": (
        only_events().event("BackOff", 90, "Back-off restarting failed container", "main"),
        "error", "keeps exiting", "container main"),
    "only Events: a preemption": (
        Story().event("Preempted", 50, "Preempted by pod x"), "preempted", "only its Events", ""),
    "only Events: a lost node": (
        Story().event("NodeNotReady", 100)
        .event("TaintManagerEviction", 400, "Marking for deletion"),
        "node-lost", "only its Events", ""),
    "only Events: a refusal": (
        Story().event("OutOfcpu", 1, "Node didn't have enough resource: cpu"),
        "not-admitted", "enough resource", ""),
    "only Events: no image": (
        Story().event("Failed", 3, 'Failed to pull image "x"', "main"), "image-pull", "pull", ""),
    "only Events: a probe kill": (
        Story().event("Started", 1, container="main")
        .event("Killing", 50, "Container main failed liveness probe, will be restarted", "main")
        .event("BackOff", 90, "Back-off restarting failed container", "main"),
        "probe-failed", "liveness", "probe"),
    "only Events: scheduled after a wait": (
        Story().event("FailedScheduling", 0, "0/1").event("Scheduled", 9, f"assigned p to {NODE}"),
        None, "no status", ""),
    "only Events: an eviction that was called off": (
        Story().event("TaintManagerEviction", 5, "Marking for deletion")
        .event("TaintManagerEviction", 6, "Cancelling deletion"), None, "no status", ""),
}  # fmt: skip


@pytest.mark.parametrize("name", STORIES)
def test_a_variant(name, tmp_path):
    story, cause, verdict, advice = STORIES[name]
    expected = {"cause": cause, "verdict_has": [verdict], "advice_has": [advice]}
    why = check_archive(story.imported(tmp_path), story.target | expected)
    # The writer keeps less than the archive does, and must come to the same cause.
    for end in kinds(replay(story.lines), "end"):
        assert end.cause == why["cause"]


@pytest.mark.parametrize(
    ("of_pod", "of_job", "cause"),
    [
        (("Evicted", "The node was low on resource: memory."), "BackoffLimitExceeded", "evicted"),
        (("Killing", "Stopping container main"), "DeadlineExceeded", "deadline"),
        (("Failed", 'Failed to pull image "x"'), "DeadlineExceeded", ["deadline", "image-pull"]),
        (("Pulled", ""), "BackoffLimitExceeded", "unknown"),
        (("Killing", STOPPING), "Stopped", "evicted"),
        (("Pulled", ""), "Completed", "succeeded"),
    ],
)
def test_a_job_that_is_known_only_from_events(of_pod, of_job, cause, tmp_path):
    job = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "namespace": "ml", "uid": "ju"}
    story = Story().event("SuccessfulCreate", 0, "Created pod: p", about=job)
    story.event(of_pod[0], 50, of_pod[1], "main").event(of_job, 52, about=job)
    expected = {"target": "job/j", "namespace": "ml", "cause": cause, "pods": 1}
    check_archive(story.imported(tmp_path), expected)


def test_ls_reads_the_nodes_events_too(tmp_path):
    archive = STORIES["a reclaim on AKS with no drain"][0].imported(tmp_path)
    assert "spot" in ask(archive, "ls", "-o", "json").stdout


def test_a_reader_without_the_nodes_events_gets_the_writers_verdict(tmp_path):
    archive = STORIES["a reboot under CRI-O"][0].imported(tmp_path)
    for path in (archive / "_cluster").iterdir():
        path.unlink()
    check_archive(archive, Story.target | {"cause": "node-lost", "verdict_has": ["rebooted"]})


def test_a_resize_is_one_record_and_shows_in_the_containers_limits(tmp_path):
    story = limited().resize(50, "2Gi").status(52, running(resources=memory("2Gi"))).status(60)
    limits = [state.containers[0].limits for state in kinds(replay(story.lines), "pod")]
    assert limits == [{"memory": "1Gi"}, {"memory": "2Gi"}]
    why = check_archive(story.imported(tmp_path), story.target)
    assert why["pods"][0]["containers"][0]["limits"] == {"memory": "2Gi"}


@pytest.mark.parametrize("skew", [0, 3])
def test_a_timeline_is_causal_in_any_order_of_arrival(skew, tmp_path):
    story = Story().event("Killing", 9, container="main").event("Preempted", 9)
    story.node("Drain", 9)
    for reason in ("Started", "Created", "Pulled", "Pulling"):
        story.event(reason, 1 - skew, container="main")
    story.event("Scheduled", 1).status(1, running(1 - skew)).delete(9)
    why = json.loads(ask(story.imported(tmp_path), "why", "p", "-o", "json").stdout)
    assert [entry["reason"] for entry in why["timeline"]] == [
        *("Pending", "Scheduled", "Pulling", "Pulled", "Created", "Started"),
        *("Drain", "Preempted", "Deleting", "Killing", "Gone"),
    ]
