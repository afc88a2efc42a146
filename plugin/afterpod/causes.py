"""The causes of a pod's or workload's end, with the wording, advice, colour and blame of each.

To add a cause or a subcause, add its name and its row here. Then return it from a rule in
`history/pod_verdict.py`, or map a Kubernetes reason to it in `history/reasons.py`.
"""

from typing import Literal, NamedTuple

# Stored in records and shown to users: docs/causes.md lists them.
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
    "earlier-post-start-hook", "probe-inferred", "earlier-probe", "sandbox-changed",
    "restarted-in-place", "crash-loop",
    "empty-dir-limit", "disk-pressure", "karpenter", "scale-down", "drain", "spot-rebalance",
    "descheduler", "vertical-autoscaler", "kueue-preemption", "kueue-eviction",
    "queue-time-limit", "spot-reclaim", "cloud-termination", "node-reboot", "node-down",
    "node-deleted", "node-not-ready", "not-readmitted", "device-refused", "node-unfit",
    "no-gpu", "no-device", "no-claimed-device", "no-volume",
    "volume-in-use", "network", "device-driver", "gpu-runtime",
    "owner-deadline", "owner-backoff", "owner-suspended", "owner-restarted", "owner-aborted",
    "owner-succeeded", "group-recreated", "airflow-deletion",
    "step-timeout", "step-cancelled", "sidecar-running",
    "task-succeeded", "task-failed", "task-oom", "task-child-oom", "task-killed", "task-timed-out",
    "task-aborted", "task-unfinished", "task-unconfirmed", "task-oom-unconfirmed",
]  # fmt: skip

Tone = Literal["good", "live", "stopped", "bad"]
Blame = Literal["workload", "cluster", "cancelled", "unknown"]


class Fault(NamedTuple):
    blame: Blame
    retryable: bool | None = None  # whether the same run could well succeed, if the evidence says


OWN, TRANSIENT = Fault("workload", False), Fault("cluster", True)
CANCELLED, UNCLEAR = Fault("cancelled"), Fault("unknown")

# A subcause that is not here has its cause's fault, and a cause that is not here is UNCLEAR.
# `runs/faults.py` lets Kubernetes' message, or an error in the log, say more.
_BY_FAULT: dict[Fault, tuple[Cause | Subcause, ...]] = {
    OWN: ("oom-killed", "config-error", "storage-limit", "empty-dir-limit"),
    Fault("workload"): ("deadline", "probe-failed", "post-start-hook", "earlier-post-start-hook"),
    TRANSIENT: (
        "evicted", "preempted", "node-lost", "sandbox-changed", "not-readmitted", "device-refused",
        "node-unfit", "network", "device-driver",
    ),
    Fault("cluster"): ("gpu-runtime",),
    CANCELLED: ("deleted",),
    UNCLEAR: (
        "after-job-failure", "around-job-failure", "owner-backoff", "owner-restarted",
        "group-recreated", "airflow-deletion", "task-unfinished", "task-oom-unconfirmed",
        "kueue-eviction", "no-claimed-device", "volume-in-use",
    ),
}  # fmt: skip
FAULTS = {name: fault for fault, names in _BY_FAULT.items() for name in names}


class Wording(NamedTuple):
    """`history/messages.py` fills in the phrase, and `query/why/sentences.py` the advice."""

    phrase: str  # follows "the pod" or "container NAME"; if empty, that of the cause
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
        "Raise its time limit (activeDeadlineSeconds, or the one that the message names), or see "
        "in the timeline and the last lines where the time went.",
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

_FIX_HOOK = (
    "Fix the postStart hook of container {container}: kubelet kills the container whenever the "
    "hook fails. The hook's output is not in the log, so run it by hand with kubectl exec."
)
_SURVIVE_SPOT = (
    "No PodDisruptionBudget or priority can prevent that. Save checkpoints and let the Job retry "
    "(a podFailurePolicy can ignore disruptions), or run it on on-demand nodes."
)
_FIX_DEVICE_PLUGIN = (
    "Check that the device plugin (for GPUs, NVIDIA's or the GPU operator) and the driver are "
    "healthy on node {node}, and run it again. A Job would have replaced the pod by itself."
)

_ASK_OWNER = "Run `why` on its workload to see what set that off."

SUBCAUSES: dict[Subcause, Wording] = {
    "child-oom-ignored": Wording("finished{ending}, but a process in it {out_of_memory}"),
    "child-oom": Wording("failed{ending}, and a process in it {out_of_memory}"),
    "killed-by-kubelet": Wording("was killed by kubelet{ending}, for an unknown reason"),
    "post-start-hook": Wording("was killed when its postStart hook failed{quote}", _FIX_HOOK),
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
    "node-shutdown": Wording(
        "was stopped because its node shut down{quote}",
        "Find out why node {node} shut down: a spot or preemptible machine does so when it is "
        "reclaimed. Then run it again, with checkpoints if it is long.",
    ),
    "job-deadline": Wording("was deleted because its Job ran past its activeDeadlineSeconds"),
    "after-job-failure": Wording("was deleted after its Job failed ({reason})"),
    "around-job-failure": Wording("was deleted at about the time that its Job failed ({reason})"),
    "phase-only": Wording("succeeded"),
    "status-lost": Wording(
        "is gone, and the runtime has no record of how it ended",
        "Look for a restart of the container runtime or a crash of node {node} at that time, in "
        "the node's journal.",
    ),
    "vanished": Wording("vanished while afterpod was not watching"),
    "no-status": Wording("has no status in the archive, so how or whether it ended is unknown"),
    "earlier-post-start-hook": Wording(
        "was killed{ending}, as in the earlier runs whose postStart hook failed{quote}", _FIX_HOOK
    ),
    "probe-inferred": Wording(
        "ended{ending} just after failing a probe as often as allowed, so kubelet killed it, "
        "though no Killing Event says so{quote}"
    ),
    "earlier-probe": Wording(
        "was killed{ending}, probably for failing a probe as earlier runs were, though no Event "
        "about this run says so{quote}"
    ),
    "sandbox-changed": Wording(
        "was killed by kubelet{ending}, since the pod's sandbox had died or changed",
        "Look for a restart of the container runtime or the network plugin on node {node} at that "
        "time, and run it again.",
    ),
    "restarted-in-place": Wording("was restarted in place by kubelet{quote}"),
    "crash-loop": Wording(
        "keeps exiting, and no status says with what code",
        "See what container {container} printed last, and its last state in kubectl describe pod.",
    ),
    "empty-dir-limit": Wording(
        "was evicted by kubelet{quote}",
        "Raise the sizeLimit of that emptyDir volume, write less to it, or use a volume claim.",
    ),
    "disk-pressure": Wording(
        "was evicted by kubelet{quote}",
        "The disk of node {node} was nearly full. Request the ephemeral-storage that the pod "
        "really uses, or write large files to a volume.",
    ),
    "karpenter": Wording(
        "was evicted by Karpenter, which was draining its node{quote}",
        "To have Karpenter wait for the pod, annotate it with karpenter.sh/do-not-disrupt: "
        '"true". That does not hold off a forced termination, so save checkpoints too.',
    ),
    "scale-down": Wording(
        "was evicted by the cluster autoscaler, in a scale-down of its node{quote}",
        "To keep its node until it ends, annotate the pod with "
        'cluster-autoscaler.kubernetes.io/safe-to-evict: "false".',
    ),
    "drain": Wording("was evicted in a drain of its node{quote}"),
    "spot-rebalance": Wording(
        "was evicted because its spot node was at risk of being reclaimed{quote}",
        "Save checkpoints and let the Job retry, or run it on on-demand nodes.",
    ),
    "descheduler": Wording(
        "was evicted by the descheduler{quote}",
        "Exclude the pod in the descheduler's policy, or give it a PodDisruptionBudget.",
    ),
    "vertical-autoscaler": Wording(
        "was evicted by the Vertical Pod Autoscaler (VPA){quote}",
        "Set the VerticalPodAutoscaler's updateMode to Initial or Off, so that it leaves running "
        "pods alone.",
    ),
    "kueue-preemption": Wording(
        "was preempted by Kueue{quote}",
        "Give it a higher WorkloadPriorityClass or keep it within its queue's own quota, and have "
        "it save checkpoints.",
    ),
    "kueue-eviction": Wording(
        "was stopped by Kueue{quote}",
        "See why in the conditions of its Workload: kubectl describe workloads -n {namespace}",
    ),
    "queue-time-limit": Wording("was stopped at its queue's time limit{quote}"),
    "spot-reclaim": Wording(
        "was stopped because the cloud reclaimed its spot node{quote}", _SURVIVE_SPOT
    ),
    "cloud-termination": Wording(
        "was stopped because the cloud was about to stop its node{quote}",
        "Look up what the cloud did with the machine of node {node}. No PodDisruptionBudget can "
        "prevent that, so save checkpoints and let the Job retry.",
    ),
    "node-reboot": Wording(
        "was lost when node {node} rebooted{quote}",
        "Find out why node {node} rebooted (journalctl -b -1 there), and run it again. Its last "
        "lines may have been lost in the reboot.",
    ),
    "node-down": Wording(
        "was lost when node {node} stopped responding, and then deleted{quote}",
        "Find out why node {node} stopped responding (a power loss, crash, network fault or spot "
        "reclaim), and run it again. Its last lines may have been lost with the node.",
    ),
    "node-deleted": Wording("was lost when node {node} was deleted{quote}"),
    "node-not-ready": Wording(
        "is on node {node}, which is not ready, so its status may be out of date",
        "Check node {node}: kubectl describe node {node}",
    ),
    "not-readmitted": Wording(
        "had started, but kubelet on {node} then rejected it, as it can when it restarts{quote}",
        "After a restart kubelet admits its pods again, and can do so before a GPU's device "
        "plugin or the node's labels are back. Check those on node {node}, and run it again.",
    ),
    "device-refused": Wording("", _FIX_DEVICE_PLUGIN),
    "node-unfit": Wording(
        "",
        "Node {node} was taking no new pods, whatever their requests. Run it again, and if it "
        "sets nodeName, let the scheduler choose instead.",
    ),
    "no-gpu": Wording(
        "",
        "No node has enough free GPUs for its requests ({requests}). Either they are all in use, "
        "or the device plugin (or GPU operator) does not advertise them: compare Allocatable with "
        "Allocated resources in kubectl describe nodes",
    ),
    "no-device": Wording(
        "",
        "No node has enough free devices for its requests ({requests}). Either they are all in "
        "use, or their device plugin does not advertise them: kubectl describe nodes",
    ),
    "no-claimed-device": Wording(
        "",
        "Check the pod's ResourceClaims, and that the DRA driver offers a free device that "
        "matches: kubectl get resourceslices",
    ),
    "no-volume": Wording(
        "",
        "Check that its PersistentVolumeClaims exist and are bound, in a zone that has room for "
        "the pod: kubectl describe pvc -n {namespace}",
    ),
    "volume-in-use": Wording(
        "",
        "A ReadWriteOnce volume attaches to one node at a time, and another holds this one. Stop "
        "the pod that uses it first (a Deployment needs strategy Recreate), or use ReadWriteMany.",
    ),
    "network": Wording(
        "",
        "The pod got no network. Check the network plugin (CNI) on node {node}, and that it has "
        "free IP addresses.",
    ),
    "device-driver": Wording(
        "could not get its devices from their DRA driver{quote}",
        "Check the log of the DRA driver's kubelet plugin on node {node}, and the pod's "
        "ResourceClaims.",
    ),
    "gpu-runtime": Wording(
        "",
        "The runtime could not give the container its GPU. Check the GPU driver, the container "
        "toolkit and the RuntimeClass on node {node}.",
    ),
    "owner-deadline": Wording("was deleted because its job ran past its deadline"),
    "owner-backoff": Wording("was deleted when its job reached its backoff limit", _ASK_OWNER),
    "owner-suspended": Wording(
        "was deleted when its job was suspended",
        "The job gets new pods when it is resumed, by a user or by the queue that manages it.",
    ),
    "owner-restarted": Wording("was deleted at about the time that its job restarted", _ASK_OWNER),
    "owner-aborted": Wording("was deleted at about the time that its job was aborted", _ASK_OWNER),
    "owner-succeeded": Wording(
        "was deleted when its job had succeeded", "This was a routine clean-up: nothing failed."
    ),
    "group-recreated": Wording("was deleted to recreate its group", _ASK_OWNER),
    "airflow-deletion": Wording(
        "was deleted, perhaps by Airflow at a timeout",
        "Airflow deletes a running pod at the task's execution_timeout, and when the task is "
        "cleared or marked as failed. The task's log in Airflow says which.",
    ),
    "step-timeout": Wording("ran past its step's timeout{ending}"),
    "step-cancelled": Wording("was stopped{ending}, since its run was cancelled"),
    "sidecar-running": Wording(
        "is all that keeps the pod from ending: it is a sidecar, and the others have finished",
        "Make {container} a native sidecar (an init container with restartPolicy Always), or have "
        "the job stop it when its work is done.",
    ),
    "task-succeeded": Wording("{reports} its {task} succeeded"),
    "task-failed": Wording("{reports} its {task} failed{quote}"),
    "task-oom": Wording("{reports} its {task} {out_of_memory}{quote}"),
    "task-child-oom": Wording(
        "{reports} its {task} failed{quote}, and a process in it {out_of_memory}"
    ),
    "task-killed": Wording("{reports} its {task} was killed{quote}"),
    "task-timed-out": Wording("{reports} its {task} timed out{quote}"),
    "task-aborted": Wording(
        "{reports} its {task} was aborted: it was stopped, and did not fail",
        "The page of the {task} says who stopped it.",
    ),
    "task-unfinished": Wording(
        "was deleted before its {task} gave a result, as when it is cancelled or times out",
        "The page of the {task} says whether it was cancelled or timed out.",
    ),
    "task-unconfirmed": Wording(
        "ended{ending} as it does whatever its {task} did, so success is not confirmed: only a "
        "line of its log can tell",
        "The archive does not have that line, so check the {task} in its own system. If the whole "
        "log is missing, `afterpod doctor` says why.",
    ),
    "task-oom-unconfirmed": Wording(
        "finished{ending}, but a process in it {out_of_memory}: probably its {task}, whose result "
        "is not confirmed"
    ),
}


def blame_text(blame: Blame, retryable: bool | None) -> str:
    retry = {True: "; a retry could succeed", False: "; a retry will not help", None: ""}
    return f"Blame: {blame}{retry[retryable]}"


def tone_of(cause: Cause | None) -> Tone:
    """How a cause is coloured, in the terminal and in HTML."""
    return CAUSES[cause].tone if cause else "live"
