"""What Kubernetes' reasons and messages mean, as tables. The first match wins."""

import re

from afterpod.causes import OWN, TRANSIENT, UNCLEAR, Cause, Fault, Subcause
from afterpod.history.systems import SYSTEMS
from afterpod.history.systems.definitions import EventPattern, Meaning
from afterpod.records import Event, Pod

# Anyone in a namespace can write an Event of any length, and some patterns take quadratic time.
SEARCHED_CHARACTERS = 2000

_EVICTED = Meaning("evicted", "node-pressure")
_PREEMPTED = Meaning("preempted")
_DEADLINE = Meaning("deadline")
_SHUTDOWN = Meaning("node-lost", "node-shutdown")
_TAINTED = Meaning("evicted", "node-taint")
_NO_IMAGE = Meaning("image-pull")
_NO_START = Meaning("start-error")
_NO_VOLUME = Meaning("mount-failed")
_HOOK = Meaning("start-error", "post-start-hook")
EVICTION_API = Meaning("evicted", "eviction-api")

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
    "EvictionByEvictionAPI": EVICTION_API,
    "DeletionByTaintManager": _TAINTED,
    "DeletionByDeviceTaintManager": Meaning("evicted", "device-taint"),
    "PreemptionByScheduler": _PREEMPTED,
    "PreemptionByKubeScheduler": _PREEMPTED,
    "DeletionByPodGC": Meaning("node-lost"),
    "TerminationByKubelet": _EVICTED,
}
# These two come with the Failed phase, and need no deletion.
FINAL_DISRUPTIONS = frozenset({"DeletionByPodGC", "TerminationByKubelet"})
DISRUPTION_TYPES = ("DisruptionTarget", *(each.disruption for each in SYSTEMS if each.disruption))
_OTHER_DISRUPTIONS = [row for system in SYSTEMS for row in system.disruptions.items()]

# status.reason, and the Event's, when kubelet does not admit a pod.
REFUSALS = re.compile(
    r"UnexpectedAdmissionError|OutOf\S+|Node(Affinity|Ports|Name|SelectorMismatching)|MatchNodeSelector"
    r"|(TopologyAffinity|SMTAlignment)Error|TaintToleration|PodOSNotSupported|SysctlForbidden"
)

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
    "PostStartHookError": _HOOK,
}

# A terminated container's reason.
START_FAILURES = frozenset({"StartError", "ContainerCannotRun"})
STATUS_LOST = frozenset({"ContainerStatusUnknown", "Unknown"})
# Kubelet's reason for the containers that it removed for a RestartAllContainers rule:
# https://github.com/kubernetes/kubernetes/pull/136964
RESTARTING_ALL = "RestartingAllContainers"

# Events that name what stopped a pod, for clusters and schedulers that set no condition.
STOP_EVENTS = (
    # https://github.com/kubernetes-sigs/karpenter/blob/2266468104f36373ed002241afaee2d3bbc26078/pkg/controllers/node/termination/terminator/events/events.go
    EventPattern("Evicted", "^Evicted pod", Meaning("evicted", "karpenter")),
    EventPattern("Disrupted", "^Deleting the pod", Meaning("evicted", "karpenter")),
    EventPattern("ScaleDown", "^deleting pod", Meaning("evicted", "scale-down")),
    EventPattern("PodEviction", "node drain", Meaning("evicted", "drain")),  # AWS's handler
    EventPattern("EvictedByVPA", "", Meaning("evicted", "vertical-autoscaler")),
    # The descheduler's reason is the name of its strategy.
    EventPattern(None, "^pod evict.* by sigs.k8s.io/descheduler(?! failed)",
                 Meaning("evicted", "descheduler")),
    EventPattern("Evicted", "", _EVICTED),
    EventPattern("Preempting", "", _PREEMPTED),
    EventPattern("Preempted", "", _PREEMPTED),
    EventPattern("DeadlineExceeded", "", _DEADLINE),
    EventPattern("TaintManagerEviction", "^Marking for deletion", _TAINTED),
    *(pattern for system in SYSTEMS for pattern in system.pod_events),
)  # fmt: skip
# Those of them that call the eviction API, and all that can be part of a node's drain.
DRAINS: frozenset[Subcause] = frozenset({"eviction-api", "karpenter", "scale-down", "drain"})
EVICTION_CALLERS: frozenset[Subcause] = DRAINS | {"vertical-autoscaler", "descheduler"}
# `Reason: message` of an Event that shows that an announced stop did not happen.
CALLED_OFF = re.compile(r"TaintManagerEviction: Cancel|ScaleDownFailed:|Started:")

# Events that say why nothing has started, where the status does not. Kubelet's reasons:
# https://github.com/kubernetes/kubernetes/blob/008b3652959ca58af8be3fb5b6ecfe9ae7638282/pkg/kubelet/events/event.go
STUCK_EVENTS = (
    EventPattern("FailedMount", "", _NO_VOLUME),
    EventPattern("FailedAttachVolume", "", _NO_VOLUME),
    EventPattern("FailedMapVolume", "", _NO_VOLUME),
    EventPattern("FailedCreatePodSandBox", "", _NO_START),
    EventPattern("NetworkNotReady", "", Meaning("start-error", "network")),
    EventPattern("FailedPrepareDynamicResources", "", Meaning("start-error", "device-driver")),
    EventPattern("FailedResourceClaimCreation", "", Meaning("config-error", "no-claimed-device")),
    EventPattern("FailedCreatePodContainer", "", _NO_START),
    EventPattern("Failed", "^Failed to pull image", _NO_IMAGE),
    EventPattern("InspectFailed", "", _NO_IMAGE),
    EventPattern("ErrImageNeverPull", "", _NO_IMAGE),
    EventPattern("Failed", '^Error: (secret|configmap) "|^Error: couldn\'t find key',
              WAITING_REASONS["CreateContainerConfigError"]),
    EventPattern("Failed", "^Error: .*(OCI runtime|container create failed)", _NO_START),
)  # fmt: skip
# Messages that say only that a wait timed out, or that follow from a node that is not ready.
SYMPTOM = re.compile(
    r"^Unable to (attach or )?mount volumes.*(timed out|timeout expired|context (dead|cancel))"
    r"|failed to reserve sandbox name|desc = context deadline exceeded$"
    r"|object \S{1,400} not registered|failed to sync \w+ cache"
    r"|timed out waiting for external-attacher"
)
WAITS_FOR_GANG = re.compile("|".join(system.gang_wait for system in SYSTEMS if system.gang_wait))
VOLUME_NAME = re.compile(r'volume "[^"]+"')
ASSIGNED_NODE = re.compile(r" to (\S+)$")

# Events that show a run failing, for a pod that has no status.
FAILED_RUN_EVENTS = (
    EventPattern("Killing", "(?i)failed (liveness|startup) probe", Meaning("probe-failed")),
    EventPattern("FailedPostStartHook", "", _HOOK),
    EventPattern("BackOff", "^Back-off restarting", Meaning("error", "crash-loop")),
)

# Special cases that only Kubernetes' message tells apart: a meaning, a pattern, and the subcause.
_NO_NODE, _REFUSED = Meaning("unschedulable"), Meaning("not-admitted")
_REFINEMENTS: tuple[tuple[Meaning, str, Subcause], ...] = (
    # https://github.com/kubernetes/kubernetes/blob/0a2f5b122db7f5dab90e3b6384811a68dd030ca3/pkg/kubelet/eviction/eviction_manager.go
    (_EVICTED, "EmptyDir volume", "empty-dir-limit"),
    (_EVICTED, "low on resource: .?(ephemeral|nodefs|imagefs|inodes|DiskPress)", "disk-pressure"),
    (_EVICTED, "storage.* exceed|exceed.* storage", "storage-limit"),
    (_NO_NODE, r"Insufficient \S+/\S*(gpu|mig-)", "no-gpu"),
    (_NO_NODE, r"Insufficient \S+\.\S+/", "no-device"),
    (_NO_NODE, "allocate all claims|resource ?claim|device ?class", "no-claimed-device"),
    (_NO_NODE, "ReadWriteOncePod", "volume-in-use"),
    (_NO_NODE, "persistent ?volume|volume node affinity|volume zone", "no-volume"),
    (_REFUSED, r"Allocate failed|resource: \S+\.\S+/|Insufficient \S+\.\S+/", "device-refused"),
    (_REFUSED, "shutting down|had condition|low on resource", "node-unfit"),
    (_NO_VOLUME, r"Multi-Attach|already (\w+ )?(attached|used by)|VolumeInUse", "volume-in-use"),
    (_NO_START, r"set ?up (pod )?network|network (plugin|sandbox)|\bcni\b", "network"),
    (_NO_START, "nvidia-container|CDI dev|device driver|runtime for .+nvidia", "gpu-runtime"),
)  # fmt: skip

# Whose fault a cause is, where that depends on Kubernetes' message.
_OUTAGE = (
    r"i/o timeout|TLS handshake timeout|connection (refused|reset)|no route to host|is unreachable"
    r"|toomanyrequests|Too Many Requests|Service Unavailable|Bad Gateway|Gateway Time-?out"
    r"|Internal Server Error|server misbehaving|RegistryUnavailable"
)
_FAULTS: tuple[tuple[Cause, str, Fault], ...] = (
    ("image-pull", _OUTAGE, TRANSIENT),
    ("image-pull", r"not ?found|manifest unknown|denied|unauthorized|invalid ?(reference|image)"
                   r"|no match for platform|NeverPull|pull policy of Never", OWN),
    ("mount-failed", r'(configmap|secret) "[^"]*" not found|non-existent \w+ key', OWN),
    ("mount-failed", _OUTAGE, TRANSIENT),
    ("config-error", "failed to sync|context deadline", UNCLEAR),
    ("start-error", r'exec: "|executable file .*not found|chdir to cwd|no command specified', OWN),
    ("unschedulable", r'persistentvolumeclaim "[^"]*" not found', OWN),
    # Without a node where preemption was tried, the request may be larger than every node.
    ("unschedulable", "(Insufficient|Too many pods).*No preemption victims", Fault("cluster")),
    ("never-created", "failed calling webhook", TRANSIENT),
    ("never-created", 'serviceaccount "default" not found', TRANSIENT),  # a controller makes it
    ("never-created", r"is invalid|violates PodSecurity|denied the request|must specify|not found"
                      r"|no PriorityClass|(maximum|minimum) \S+ usage per", OWN),
)  # fmt: skip

# Kubelet only gets this far once volumes and sandbox are ready.
PROGRESS_EVENTS = frozenset({"Pulling", "Pulled"})
FAILED_PROBE = re.compile(
    r"^(liveness|startup) probe failed|failed (liveness|startup) probe|is unhealthy, it will be",
    re.I,
)
# Why kubelet restarts a healthy container.
PLANNED_RESTART = re.compile(r"definition changed|resize requires restart|spec hash changed")
# A hook fails like this when its container has already exited.
HOOK_WAS_TOO_LATE = re.compile(
    r"exited with 137|stopped|CONTAINER_EXITED|not (created or )?running"
)
# Events that only a working kubelet sends.
KUBELET_EVENTS = frozenset(
    {"Killing", "Pulling", "Pulled", "Unhealthy", "NetworkNotReady", "FailedMount",
     "FailedCreatePodSandBox"}
)  # fmt: skip
# https://github.com/kubernetes/kubernetes/blob/006d7620a8c10a652bfd9bd570ddd62fd98dc2c7/pkg/scheduler/framework/preemption/preemption.go
_PREEMPTOR = re.compile(r"Preempted by pod ([0-9a-f-]{36})")

_EVIDENCE = {pattern.reason for pattern in (*STOP_EVENTS, *STUCK_EVENTS)} | PROGRESS_EVENTS
_EVIDENCE |= {"Killing", "FailedScheduling", "FailedPostStartHook", "NodeNotReady"}
_EVIDENCE |= {"SuccessfulAttachVolume", "SandboxChanged"}


def meaning_of(event: Event, patterns: tuple[EventPattern, ...]) -> Meaning | None:
    head = event.message[:SEARCHED_CHARACTERS]
    for pattern in patterns:
        if pattern.reason in (None, event.reason) and re.search(pattern.message, head):
            return pattern.meaning
    return None


def refined(meaning: Meaning, message: str | None) -> Meaning:
    """The special case of a meaning that the message shows, if any."""
    head = (message or "")[:SEARCHED_CHARACTERS]
    for general, pattern, subcause in _REFINEMENTS:
        if general == meaning and re.search(pattern, head, re.IGNORECASE):
            return Meaning(meaning.cause, subcause)
    return meaning


def fault_in(cause: Cause, message: str | None) -> Fault | None:
    head = (message or "")[:SEARCHED_CHARACTERS]
    rows = (row for row in _FAULTS if row[0] == cause and re.search(row[1], head, re.IGNORECASE))
    return next((fault for _, _, fault in rows), None)


def disruption_of(pod: Pod) -> Meaning | None:
    """What the pod's DisruptionTarget condition means."""
    # Kubelet gives one reason for evictions and for a graceful node shutdown:
    # https://github.com/kubernetes/kubernetes/blob/0239cd73842a07dedf025bc1c93e1b62002cd0aa/pkg/kubelet/nodeshutdown/nodeshutdown_manager_linux.go
    if pod.disruption == "TerminationByKubelet" and "shutdown" in (pod.disruption_message or ""):
        return _SHUTDOWN
    text = f"{pod.disruption}: {pod.disruption_message}"[:SEARCHED_CHARACTERS]
    others = (meaning for pattern, meaning in _OTHER_DISRUPTIONS if re.match(pattern, text))
    return (DISRUPTIONS.get(pod.disruption) or next(others, None)) if pod.disruption else None


def preemptor_uid(message: str | None) -> str | None:
    match = _PREEMPTOR.search(message or "")
    return match[1] if match else None


def is_rejection(pod: Pod, had_started: bool = True) -> bool:
    """Whether kubelet did not admit it. Of a pod that never started, any unknown reason says so."""
    if pod.phase != "Failed":
        return False
    is_explicit = (pod.status_message or "").startswith("Pod was rejected")
    is_unknown = pod.reason and pod.reason not in STATUS_REASONS and not had_started
    return bool(is_explicit or is_unknown or REFUSALS.fullmatch(pod.reason or ""))


def is_evidence(event: Event) -> bool:
    """Whether a verdict can depend on this Event."""
    if event.reason == "Unhealthy":
        return FAILED_PROBE.search(event.message) is not None
    is_refusal = REFUSALS.fullmatch(event.reason or "")
    return event.reason in _EVIDENCE or bool(is_refusal or meaning_of(event, STOP_EVENTS))


def is_plain_killing(event: Event) -> bool:
    """Whether kubelet stops the container for good, and not to restart it."""
    return event.reason == "Killing" and event.message.startswith("Stopping container")


def _is_shutting_down(pod: Pod) -> bool:
    """Kubelet can lose power before it sets the phase, or leave it at Running.

    https://github.com/kubernetes/kubernetes/issues/104531
    """
    meanings = STATUS_REASONS.get(pod.reason or ""), disruption_of(pod)
    return _SHUTDOWN in meanings and any(c.state == "terminated" for c in pod.containers)


def first_stopped(pods: list[Pod]) -> int:
    """The position of the first state that shows a stop from outside, or else their number."""
    for at, pod in enumerate(pods):
        is_final = pod.reason in STATUS_REASONS or pod.disruption in FINAL_DISRUPTIONS
        if pod.deleting or (is_over(pod) and (is_final or is_rejection(pod))):
            return at
        starts = (c.started or "" for later in pods[at:] for c in later.containers)
        if _is_shutting_down(pod) and max(starts) <= pod.time:  # or the node came back
            return at
    return len(pods)


def is_over(pod: Pod) -> bool:
    return pod.gone or pod.phase in ("Succeeded", "Failed")
