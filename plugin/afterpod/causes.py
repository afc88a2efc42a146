"""The causes of a pod's or workload's end, with the wording, advice and colour of each.

To add a cause or a subcause, add its name and its row here. Then return it from a rule in
`history/pod_verdict.py`, or map a Kubernetes reason to it in `history/reasons.py`.
"""

from typing import Literal, NamedTuple

# Stored in records and shown to users: docs/format.md lists them.
Cause = Literal[
    "succeeded", "error", "oom-killed", "probe-failed", "killed", "start-error", "image-pull",
    "config-error", "mount-failed", "unschedulable", "not-admitted", "evicted", "preempted",
    "node-lost", "deadline", "deleted", "never-created", "unknown",
]  # fmt: skip

# A special case of a cause, with its own wording or advice. Never stored.
Subcause = Literal[
    "child-oom-ignored", "child-oom", "killed-by-kubelet", "post-start-hook", "stopped-with-pod",
    "sidecar-shutdown", "node-pressure", "storage-limit", "eviction-api", "node-taint",
    "device-taint", "scheduler-eviction", "node-shutdown", "job-deadline", "after-job-failure",
    "around-job-failure", "phase-only", "status-lost", "vanished", "no-status",
]  # fmt: skip

Tone = Literal["good", "live", "stopped", "bad"]


class Wording(NamedTuple):
    """`history/messages.py` fills in the phrase, and `query/why/sentences.py` the advice."""

    phrase: str  # follows "the pod" or "container NAME"
    advice: str | None = None  # a subcause without any gets that of its cause
    tone: Tone = "bad"


CAUSES: dict[Cause, Wording] = {
    "succeeded": Wording("finished{ending}", tone="good"),
    "error": Wording(
        "{exited}",
        "The program exited by itself, so start with what container {container} printed last.",
    ),
    "oom-killed": Wording(
        "{out_of_memory}{ending}",
        "Raise the memory limit of container {container} above {memory}, or make it use less "
        "(smaller batches, fewer workers).",
    ),
    "probe-failed": Wording(
        "was killed for failing a probe{ending}{quote}",
        "Check that the probe tests the right thing. If the program is only slow, raise the "
        "probe's timeoutSeconds or failureThreshold, or add a startupProbe.",
    ),
    "killed": Wording(
        "was killed{ending}, for an unknown reason",
        "Look in the kubelet and kernel logs of node {node} at that time. A failed liveness probe "
        "whose Event was dropped, or the node's own OOM killer, would look like this.",
    ),
    "start-error": Wording(
        "could not start{quote}",
        "Check the container's command, working directory, mounts and hooks against its image. "
        "If the sandbox failed, check the network plugin of node {node}.",
    ),
    "image-pull": Wording(
        "could not pull its image{quote}",
        "Check the name and tag of image {image}, the pod's imagePullSecrets, and that node "
        "{node} can reach the registry.",
    ),
    "config-error": Wording(
        "could not be configured{quote}",
        "Create the ConfigMap, Secret or key that the message names in namespace {namespace}, or "
        "fix the container's settings.",
    ),
    "mount-failed": Wording(
        "could not mount a volume{quote}",
        "Check that the volume's ConfigMap, Secret or claim exists in namespace {namespace}, and "
        "that it can be attached to node {node}.",
    ),
    "unschedulable": Wording(
        "could not be scheduled{quote}",
        "Compare the pod's requests ({requests}), selectors and tolerations with what the nodes "
        "offer: kubectl describe nodes",
    ),
    "not-admitted": Wording(
        "was rejected by kubelet on {node} ({reason}){quote}",
        "Node {node} could not run the pod. Lower its requests ({requests}), and if it sets "
        "nodeName, let the scheduler choose instead.",
    ),
    "evicted": Wording(
        "was evicted{quote}",
        "Run it again, with checkpoints if it is long. A PodDisruptionBudget protects it from "
        "drains, and a toleration from taints.",
    ),
    "preempted": Wording(
        "was preempted by a pod of higher priority{quote}",
        "Give it a higher priorityClassName, or have it save checkpoints and retry.",
    ),
    "node-lost": Wording(
        "was lost with its node{quote}",
        "Find out what happened to node {node} (a spot reclaim, scale-down or crash), and run it "
        "again. Its last lines may have been lost with the node.",
    ),
    "deadline": Wording(
        "ran past its activeDeadlineSeconds{quote}",
        "Raise activeDeadlineSeconds, or see in the timeline and the last lines where the time "
        "went.",
    ),
    "deleted": Wording(
        "was deleted",
        "Something outside the pod deleted it. If the API server's audit log is in the archive, "
        "`why` names who.",
        tone="stopped",
    ),
    "never-created": Wording(
        "could not be created{quote}",
        "Fix what the API server's message names (the spec, a quota, a service account or a "
        "policy), and submit it again.",
    ),
    "unknown": Wording(
        "failed, and no container's status says why{quote}",
        "afterpod did not see how it ended. Check its last lines, and run `afterpod doctor` to "
        "check the setup.",
    ),
}

SUBCAUSES: dict[Subcause, Wording] = {
    "child-oom-ignored": Wording("finished{ending}, but a process in it {out_of_memory}"),
    "child-oom": Wording("failed{ending}, and a process in it {out_of_memory}"),
    "killed-by-kubelet": Wording("was killed by kubelet{ending}, for an unknown reason"),
    "post-start-hook": Wording("was killed when its postStart hook failed{quote}"),
    "stopped-with-pod": Wording("ended{ending} when the pod {stop}"),
    "sidecar-shutdown": Wording("was stopped{ending}, since the main containers had ended"),
    "node-pressure": Wording(
        "was evicted by kubelet{quote}",
        "Node {node} ran low on resources. Request what the pod really uses, so that it is "
        "evicted last.",
    ),
    "storage-limit": Wording(
        "was evicted by kubelet{quote}",
        "Raise its ephemeral-storage limit and request, or write to a volume instead.",
    ),
    "eviction-api": Wording("was evicted through the API, as in a drain{quote}"),
    "node-taint": Wording("was evicted by a taint on its node{quote}"),
    "device-taint": Wording("was evicted by a taint on its device{quote}"),
    "scheduler-eviction": Wording("was evicted by its scheduler{quote}"),
    "node-shutdown": Wording("was stopped because its node shut down{quote}"),
    "job-deadline": Wording("was deleted because its Job ran past its activeDeadlineSeconds"),
    "after-job-failure": Wording("was deleted after its Job failed ({reason})"),
    "around-job-failure": Wording("was deleted at about the time that its Job failed ({reason})"),
    "phase-only": Wording("succeeded"),
    "status-lost": Wording("is gone, and the runtime has no record of how it ended"),
    "vanished": Wording("vanished while afterpod was not watching"),
    "no-status": Wording("has no status in the archive, so how or whether it ended is unknown"),
}


def tone_of(cause: Cause | None) -> Tone:
    """How a cause is coloured, in the terminal and in HTML."""
    return CAUSES[cause].tone if cause else "live"
