"""What Kubernetes' reasons and messages mean, as tables. The first match wins."""

import re
from typing import NamedTuple

from afterpod.causes import Cause, Subcause
from afterpod.records import Event, Pod


class Meaning(NamedTuple):
    cause: Cause
    subcause: Subcause | None = None


_EVICTED = Meaning("evicted", "node-pressure")
_PREEMPTED = Meaning("preempted")
_DEADLINE = Meaning("deadline")
_SHUTDOWN = Meaning("node-lost", "node-shutdown")
_TAINTED = Meaning("evicted", "node-taint")
_NO_IMAGE = Meaning("image-pull")
_NO_START = Meaning("start-error")
_NO_VOLUME = Meaning("mount-failed")

# status.reason: kubelet, or a controller, ended the pod without deleting it.
STATUS_REASONS = {
    "Evicted": _EVICTED,
    "Preempting": _PREEMPTED,
    "DeadlineExceeded": _DEADLINE,
    "NodeLost": Meaning("node-lost"),
    "NodeShutdown": _SHUTDOWN,
    "Shutdown": _SHUTDOWN,
    "Terminated": _SHUTDOWN,
}

# The DisruptionTarget condition. It announces a deletion that may still be cancelled.
DISRUPTIONS = {
    "EvictionByEvictionAPI": Meaning("evicted", "eviction-api"),
    "DeletionByTaintManager": _TAINTED,
    "DeletionByDeviceTaintManager": Meaning("evicted", "device-taint"),
    "PreemptionByScheduler": _PREEMPTED,
    "PreemptionByKubeScheduler": _PREEMPTED,
    "DeletionByPodGC": Meaning("node-lost"),
    "TerminationByKubelet": _EVICTED,
}
# These two come with the Failed phase, and need no deletion.
FINAL_DISRUPTIONS = frozenset({"DeletionByPodGC", "TerminationByKubelet"})

# A waiting container's reason.
WAITING_REASONS = {
    "ErrImagePull": _NO_IMAGE,
    "ImagePullBackOff": _NO_IMAGE,
    "ErrImageNeverPull": _NO_IMAGE,
    "InvalidImageName": _NO_IMAGE,
    "ImageInspectError": _NO_IMAGE,
    "RegistryUnavailable": _NO_IMAGE,
    "SignatureValidationFailed": _NO_IMAGE,
    "CreateContainerConfigError": Meaning("config-error"),
    "CreateContainerError": _NO_START,
    "RunContainerError": _NO_START,
    "PreCreateHookError": _NO_START,
    "PreStartHookError": _NO_START,
    "PostStartHookError": _NO_START,
}

# A terminated container's reason.
START_FAILURES = frozenset({"StartError", "ContainerCannotRun"})
STATUS_LOST = frozenset({"ContainerStatusUnknown", "Unknown"})


class EventPattern(NamedTuple):
    reason: str
    message: str  # a regular expression to search for
    meaning: Meaning


# Events that name what stopped a pod, for clusters and schedulers that set no condition.
STOP_EVENTS = (
    EventPattern("Evicted", "", _EVICTED),
    EventPattern("Preempting", "", _PREEMPTED),
    EventPattern("Preempted", "", _PREEMPTED),
    EventPattern("DeadlineExceeded", "", _DEADLINE),
    EventPattern("TaintManagerEviction", "^Marking for deletion", _TAINTED),
    EventPattern("Evict", "preempt|reclaim", _PREEMPTED),  # Volcano's scheduler
    EventPattern("Evict", "", Meaning("evicted", "scheduler-eviction")),
)

# Events that say why nothing has started, where the status does not.
STUCK_EVENTS = (
    EventPattern("FailedMount", "", _NO_VOLUME),
    EventPattern("FailedAttachVolume", "", _NO_VOLUME),
    EventPattern("FailedMapVolume", "", _NO_VOLUME),
    EventPattern("FailedCreatePodSandBox", "", _NO_START),
    EventPattern("Failed", "^Failed to pull image", _NO_IMAGE),
    EventPattern("InspectFailed", "", _NO_IMAGE),
    EventPattern("ErrImageNeverPull", "", _NO_IMAGE),
    EventPattern("Failed", '^Error: (secret|configmap) "|^Error: couldn\'t find key',
              WAITING_REASONS["CreateContainerConfigError"]),
)  # fmt: skip

# Kubelet only gets this far once volumes and sandbox are ready.
PROGRESS_EVENTS = frozenset({"Pulling", "Pulled"})
FAILED_PROBE = re.compile(r"^(liveness|startup) probe failed|failed (liveness|startup) probe", re.I)
# https://github.com/kubernetes/kubernetes/blob/006d7620a8c10a652bfd9bd570ddd62fd98dc2c7/pkg/scheduler/framework/preemption/preemption.go
_PREEMPTOR = re.compile(r"Preempted by pod ([0-9a-f-]{36})")

_EVIDENCE = {pattern.reason for pattern in (*STOP_EVENTS, *STUCK_EVENTS)} | PROGRESS_EVENTS
_EVIDENCE |= {"Killing", "FailedScheduling", "FailedPostStartHook", "NodeNotReady"}


def meaning_of(event: Event, patterns: tuple[EventPattern, ...]) -> Meaning | None:
    for pattern in patterns:
        if pattern.reason == event.reason and re.search(pattern.message, event.message):
            return pattern.meaning
    return None


def refined(meaning: Meaning, message: str | None) -> Meaning:
    """Tells an eviction for a storage limit from one for node pressure: they share a reason.

    https://github.com/kubernetes/kubernetes/blob/0a2f5b122db7f5dab90e3b6384811a68dd030ca3/pkg/kubelet/eviction/eviction_manager.go
    """
    if meaning == _EVICTED and message and "exceed" in message and "storage" in message:
        return Meaning("evicted", "storage-limit")
    return meaning


def disruption_of(pod: Pod) -> Meaning | None:
    """What the pod's DisruptionTarget condition means."""
    # Kubelet gives one reason for evictions and for a graceful node shutdown:
    # https://github.com/kubernetes/kubernetes/blob/0239cd73842a07dedf025bc1c93e1b62002cd0aa/pkg/kubelet/nodeshutdown/nodeshutdown_manager_linux.go
    if pod.disruption == "TerminationByKubelet" and "shutdown" in (pod.disruption_message or ""):
        return _SHUTDOWN
    return DISRUPTIONS.get(pod.disruption or "")


def preemptor_uid(message: str | None) -> str | None:
    match = _PREEMPTOR.search(message or "")
    return match[1] if match else None


def is_rejection(pod: Pod) -> bool:
    """Whether the reason in a failed pod's status means that kubelet did not admit it."""
    is_explicit = (pod.status_message or "").startswith("Pod was rejected")
    return bool(pod.reason) and (is_explicit or pod.reason not in STATUS_REASONS)


def is_evidence(event: Event) -> bool:
    """Whether a verdict can depend on this Event."""
    if event.reason == "Unhealthy":
        return FAILED_PROBE.search(event.message) is not None
    return event.reason in _EVIDENCE


def is_stopped(pod: Pod) -> bool:
    """Whether the record shows that something outside the pod is stopping it."""
    if pod.deleting:
        return True
    return pod.phase in ("Failed", "Succeeded") and (
        pod.reason in STATUS_REASONS or pod.disruption in FINAL_DISRUPTIONS
    )


def is_over(pod: Pod) -> bool:
    return pod.gone or pod.phase in ("Succeeded", "Failed")
