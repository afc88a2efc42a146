"""What Kubernetes' reasons mean: the tables that `causes` judges by. The first match wins."""

import re
from typing import NamedTuple

from afterpod.records import Cause, Event, Pod


class Meaning(NamedTuple):
    cause: Cause
    phrase: str


_EVICTED = Meaning("evicted", "was evicted by kubelet")
_PREEMPTED = Meaning("preempted", "was preempted by a pod of higher priority")
_DEADLINE = Meaning("deadline", "ran past its activeDeadlineSeconds")
_SHUTDOWN = Meaning("node-lost", "was stopped because its node shut down")
_TAINTED = Meaning("evicted", "was evicted by a taint on its node")
_NO_IMAGE = Meaning("image-pull", "could not get its image")
_NO_START = Meaning("start-error", "could not start")
_NO_VOLUME = Meaning("mount-failed", "could not mount a volume")

# status.reason: kubelet, or a controller, ended the pod without deleting it.
STATUS_REASONS = {
    "Evicted": _EVICTED,
    "Preempting": _PREEMPTED,
    "DeadlineExceeded": _DEADLINE,
    "NodeLost": Meaning("node-lost", "was lost with its node"),
    "NodeShutdown": _SHUTDOWN,
    "Shutdown": _SHUTDOWN,
    "Terminated": _SHUTDOWN,
}

# The DisruptionTarget condition. It announces a deletion that may yet be called off.
DISRUPTIONS = {
    "EvictionByEvictionAPI": Meaning("evicted", "was evicted through the API, as in a drain"),
    "DeletionByTaintManager": _TAINTED,
    "DeletionByDeviceTaintManager": Meaning("evicted", "was evicted by a taint on its device"),
    "PreemptionByScheduler": _PREEMPTED,
    "PreemptionByKubeScheduler": _PREEMPTED,
    "DeletionByPodGC": Meaning("node-lost", "was lost with its node"),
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
    "CreateContainerConfigError": Meaning("config-error", "could not be configured"),
    "CreateContainerError": _NO_START,
    "RunContainerError": _NO_START,
    "PreCreateHookError": _NO_START,
    "PreStartHookError": _NO_START,
    "PostStartHookError": _NO_START,
}

# A terminated container's reason.
START_FAILURES = frozenset({"StartError", "ContainerCannotRun"})
LOST_TRACK = frozenset({"ContainerStatusUnknown", "Unknown"})


class EventSign(NamedTuple):
    reason: str
    message: str  # a pattern that it must contain
    meaning: Meaning


# Events that name what stopped a pod, for clusters and schedulers that set no condition.
STOP_EVENTS = (
    EventSign("Evicted", "", _EVICTED),
    EventSign("Preempting", "", _PREEMPTED),
    EventSign("Preempted", "", _PREEMPTED),
    EventSign("DeadlineExceeded", "", _DEADLINE),
    EventSign("TaintManagerEviction", "^Marking for deletion", _TAINTED),
    EventSign("Evict", "preempt|reclaim", _PREEMPTED),  # Volcano's scheduler
    EventSign("Evict", "", Meaning("evicted", "was evicted by its scheduler")),
)

# Events that say why nothing has started, where the status does not.
STUCK_EVENTS = (
    EventSign("FailedMount", "", _NO_VOLUME),
    EventSign("FailedAttachVolume", "", _NO_VOLUME),
    EventSign("FailedMapVolume", "", _NO_VOLUME),
    EventSign("FailedCreatePodSandBox", "", _NO_START),
    EventSign("Failed", "^Failed to pull image", _NO_IMAGE),
    EventSign("InspectFailed", "", _NO_IMAGE),
    EventSign("ErrImageNeverPull", "", _NO_IMAGE),
    EventSign("Failed", '^Error: (secret|configmap) "|^Error: couldn\'t find key',
              WAITING_REASONS["CreateContainerConfigError"]),
)  # fmt: skip

# Kubelet only gets this far once volumes and sandbox are ready.
PROGRESS_EVENTS = frozenset({"Pulling", "Pulled"})
FAILED_PROBE = re.compile(r"^(liveness|startup) probe failed|failed (liveness|startup) probe", re.I)

_EVIDENCE = {sign.reason for sign in (*STOP_EVENTS, *STUCK_EVENTS)} | PROGRESS_EVENTS
_EVIDENCE |= {"Killing", "FailedScheduling", "FailedPostStartHook", "NodeNotReady"}


def meaning_of(event: Event, signs: tuple[EventSign, ...]) -> Meaning | None:
    for sign in signs:
        if sign.reason == event.reason and re.search(sign.message, event.message):
            return sign.meaning
    return None


def is_evidence(event: Event) -> bool:
    """Whether `causes` could make use of it."""
    if event.reason == "Unhealthy":
        return FAILED_PROBE.search(event.message) is not None
    return event.reason in _EVIDENCE


def is_stopped(pod: Pod) -> bool:
    """Whether the record shows that something outside the pod has set out to end it."""
    if pod.deleting:
        return True
    return pod.phase in ("Failed", "Succeeded") and (
        pod.reason in STATUS_REASONS or pod.disruption in FINAL_DISRUPTIONS
    )


def is_over(pod: Pod) -> bool:
    return pod.gone or pod.phase in ("Succeeded", "Failed")
