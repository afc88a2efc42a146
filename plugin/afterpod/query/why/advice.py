"""The next step that fits each cause."""

import os
import shlex

from afterpod.query.pods import ArchivedPod
from afterpod.query.why.workload_verdict import WorkloadVerdict
from afterpod.query.workload_runs import WorkloadRun
from afterpod.records import Cause, Exit

_BY_CAUSE: dict[Cause, str] = {
    "error": "The program exited by itself, so start with what container {container} printed last.",
    "oom-killed": "Raise the memory limit of container {container} above {memory}, or make it use "
    "less (smaller batches, fewer workers).",
    "probe-failed": "Check that the probe tests the right thing. If the program is only slow, "
    "raise the probe's timeoutSeconds or failureThreshold, or add a startupProbe.",
    "killed": "Look in the kubelet and kernel logs of node {node} at that time. A failed liveness "
    "probe whose Event was dropped, or the node's own OOM killer, would leave just this.",
    "start-error": "Check the container's command, working directory, mounts and hooks against its "
    "image. If the sandbox failed, check the network plugin of node {node}.",
    "image-pull": "Check the name and tag of image {image}, the pod's imagePullSecrets, and that "
    "node {node} can reach the registry.",
    "config-error": "Create the ConfigMap, Secret or key that the message names in namespace "
    "{namespace}, or mend the container's settings.",
    "mount-failed": "Check that the volume's ConfigMap, Secret or claim exists in namespace "
    "{namespace}, and that it can be attached to node {node}.",
    "unschedulable": "Compare the pod's requests ({requests}), selectors and tolerations with what "
    "the nodes offer: kubectl describe nodes",
    "not-admitted": "Node {node} could not take the pod. Lower its requests ({requests}), and if "
    "it sets nodeName, let the scheduler choose instead.",
    "evicted": "Run it again, with checkpoints if it is long. A PodDisruptionBudget holds off "
    "drains, and a toleration holds off taints.",
    "preempted": "Give it a higher priorityClassName, or have it save checkpoints and retry.",
    "node-lost": "Find out what happened to node {node} (a spot reclaim, scale-down or crash), and "
    "run it again. Its last lines may have been lost with the node.",
    "deadline": "Raise activeDeadlineSeconds, or see in the timeline and the last lines where the "
    "time went.",
    "deleted": "Something outside the pod ended it. With the API server's audit log in the "
    "archive, `why` names who.",
    "never-created": "Mend what the API server's message names (the spec, a quota, a service "
    "account or a policy), and submit it again.",
    "unknown": "afterpod did not see how it ended. Its last lines may tell; `afterpod doctor` "
    "checks the setup.",
}
_NO_MEMORY_LIMIT = (
    "Node {node} or the pod as a whole ran out of memory. Give container {container} a memory "
    "request that covers its peak."
)
_OVER_STORAGE = "Raise its ephemeral-storage limit and request, or write to a volume instead."
_UNDER_PRESSURE = "Node {node} ran short. Request what the pod really uses, so that it goes last."
_CHILD_KILLED = "Check its results, since a process in it was killed for lack of memory."
# By the shell's conventions. A program is free to mean something else.
_BY_EXIT_CODE: dict[int | None, str] = {
    126: "Exit 126 usually means that a command is not executable: check its mode and its #! line.",
    127: "Exit 127 usually means that a command was not found: check that image {image} has it.",
    135: "SIGBUS often means that /dev/shm is full: mount an emptyDir with medium Memory there.",
    139: "A segmentation fault usually lies in native code: check the libraries and drivers.",
}
_KNOWN_DELETER = "{user} deleted it. If that is a controller, look at what it was reacting to."


def _template(cause: Cause, pod: ArchivedPod | None, has_memory_limit: bool) -> str | None:
    run = pod.telling_record if pod else None
    if cause == "error" and isinstance(run, Exit) and run.exit_code in _BY_EXIT_CODE:
        return _BY_EXIT_CODE[run.exit_code]
    if cause == "succeeded" and pod and any(e.reason == "OOMKilled" for e in pod.exits.values()):
        return _CHILD_KILLED
    message = pod.verdict.message if pod else ""
    if cause == "oom-killed" and not has_memory_limit:
        return _NO_MEMORY_LIMIT
    if cause == "evicted" and "by kubelet" in message:
        return _OVER_STORAGE if "exceed" in message and "storage" in message else _UNDER_PRESSURE
    if cause == "deleted" and pod and pod.deleted_by:
        return _KNOWN_DELETER
    return _BY_CAUSE.get(cause)


def next_step(run: WorkloadRun, outcome: WorkloadVerdict) -> str | None:
    cause, pod = outcome.cause or outcome.trouble, outcome.focus
    if cause is None:
        return None
    containers = pod.containers if pod else []
    named = [c for c in containers if pod and c.name == pod.verdict.container]
    container = next(iter(named or [c for c in containers if c.type == "main"]), None)
    memory = (container.limits or {}).get("memory") if container else None
    requests = [f"{k}={v}" for c in containers for k, v in (c.requests or {}).items()]
    template = _template(cause, pod, memory is not None)
    return template and template.format(
        container=container.name if container else "?",
        image=container.image if container else "?",
        memory=memory,
        requests=", ".join(requests) or "none",
        node=(pod and pod.node) or "?",
        namespace=run.namespace,
        user=pod and pod.deleted_by,
    )


def command(verb: str, run: WorkloadRun, pod: ArchivedPod | None, roots: list[str]) -> str:
    """One that can be pasted."""
    has_namesakes = pod and sum(each.name == pod.name for each in run.catalog.pods) > 1
    target = ((has_namesakes and pod.uid) or pod.name) if pod else run.title
    words = [verb, target, "-n", run.namespace]
    # The kubectl plugin finds the archive by itself, and its path means nothing to the user.
    if plugin := os.environ.get("AFTERPOD_INVOKED_AS"):
        return f"{plugin} {shlex.join(words)}"
    return shlex.join(["afterpod", *words, *(w for root in roots for w in ("--archive", root))])
