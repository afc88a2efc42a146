"""What the Events about a node say happened to it.

Kubernetes' own come from kubelet, the node controller and the cloud's node controller:
https://github.com/kubernetes/kubernetes/blob/008b3652959ca58af8be3fb5b6ecfe9ae7638282/pkg/kubelet/events/event.go
https://github.com/kubernetes/kubernetes/blob/0b1dcaba0a3f1fdcfe5fbb6516d68ffc8e625d81/pkg/controller/nodelifecycle/node_lifecycle_controller.go
https://github.com/kubernetes/cloud-provider/blob/46666112f47d004d76fb91406104f94e6a504b2f/controllers/nodelifecycle/node_lifecycle_controller.go
"""

from collections.abc import Iterable

from afterpod.history.reasons import meaning_of
from afterpod.history.systems.definitions import EventPattern, Meaning
from afterpod.records import Event
from afterpod.runtime import times

# The longest that a cloud, a shutdown or a boot takes to act on a pod.
NOTICE_SECONDS = 600
# A drain can wait much longer than that for a PodDisruptionBudget.
DRAIN_SECONDS = 3600
# The component that reports on a node can do so just after it has acted.
LATE_SECONDS = 5

SPOT = Meaning("node-lost", "spot-reclaim")
_CLOUD = Meaning("node-lost", "cloud-termination")
SHUTDOWN = Meaning("node-lost", "node-shutdown")

# Events that announce the end of a node's pods. Where a node has several, the first row wins.
NOTICES = (
    # https://github.com/aws/karpenter-provider-aws/blob/1d927085dd81a9df9301e613f371dac5b4d16bfe/pkg/controllers/interruption/events/events.go
    EventPattern("SpotInterrupted", "", SPOT),
    # https://github.com/aws/aws-node-termination-handler/blob/62a8761d812b331620a0f006b55f70bcadb0462e/pkg/observability/k8s-events.go
    EventPattern("SpotInterruption", "", SPOT),
    EventPattern("SQSTermination", "^Spot Interruption", SPOT),
    # AKS: https://github.com/maksim-paskal/aks-node-termination-handler/issues/98
    EventPattern("PreemptScheduled", "", SPOT),
    EventPattern("VMEventScheduled", "Preempt ", SPOT),
    *(
        EventPattern(reason, "", _CLOUD)
        for reason in (
            "InstanceStopping", "InstanceTerminating", "InstanceUnhealthy",
            "CapacityReservationInstanceInterrupted", "TerminatingOnInterruption",  # Karpenter
            "ScheduledEvent", "ASGLifecycle", "StateChange",  # AWS's termination handler
            "RebootScheduled", "RedeployScheduled", "TerminateScheduled",  # AKS
        )
    ),
    EventPattern("SQSTermination", "^(?!Rebalance|ASG Lifecycle Launch)", _CLOUD),
    # https://github.com/kubernetes-sigs/karpenter/blob/2266468104f36373ed002241afaee2d3bbc26078/pkg/controllers/disruption/events/events.go
    EventPattern("DisruptionTerminating", "", Meaning("evicted", "karpenter")),
    EventPattern("DeprovisioningTerminating", "", Meaning("evicted", "karpenter")),
    EventPattern("ScaleDown", "", Meaning("evicted", "scale-down")),
    EventPattern("RebalanceRecommendation", "", Meaning("evicted", "spot-rebalance")),
    EventPattern("SQSTermination", "^Rebalance", Meaning("evicted", "spot-rebalance")),
    EventPattern("Shutdown", "detected shutdown event", SHUTDOWN),
    EventPattern("Drain", "", Meaning("evicted", "drain")),
    EventPattern("CordonAndDrain", "", Meaning("evicted", "drain")),
    EventPattern("NodeNotSchedulable", "", Meaning("evicted", "drain")),  # a cordon
)  # fmt: skip

# Events that call off a notice, by the notice's reason.
_CANCELLED_BY = {
    "ScaleDown": "ScaleDownFailed",
    "Shutdown": "Shutdown",
    "ScheduledEvent": "Uncordon",
    "NodeNotSchedulable": "NodeSchedulable",
}
_REMOVALS = ("DeletingNode", "RemovingNode")
_RELEVANT = frozenset(
    {pattern.reason for pattern in NOTICES}
    | {*_CANCELLED_BY.values(), *_REMOVALS, "NodeNotReady", "NodeReady", "Rebooted"}
)


def is_node_evidence(event: Event) -> bool:
    """Whether a pod's verdict can depend on this Event about a node."""
    return event.object.kind == "Node" and event.reason in _RELEVANT


def _began(event: Event) -> str:
    return event.first_time or event.time


class NodeEvents:
    def __init__(self, events: Iterable[Event]) -> None:
        self.events = sorted(events, key=lambda event: event.time[:19])

    def _between(self, start: str, end: str, *reasons: str) -> list[Event]:
        """Those that came in the period. Of a repeated Event, two times are known."""
        return [
            event
            for event in self.events
            if (not reasons or event.reason in reasons)
            and any(start <= time <= end for time in (_began(event), event.time))
        ]

    def notice(self, time: str, since: str, seconds: float) -> tuple[Event, Meaning] | None:
        """The best explanation for a pod being stopped at `time`, from the `seconds` before it."""
        if not self.events:
            return None
        end = times.shifted(time, LATE_SECONDS)
        recent = self._between(max(since, times.shifted(time, -seconds)), end)
        for pattern in NOTICES:
            for event in reversed(recent):
                if meaning_of(event, (pattern,)) and not self._is_void(event, time):
                    return event, pattern.meaning
        return None

    def _is_void(self, notice: Event, time: str) -> bool:
        """Whether the notice was called off, or the node has been through it and is back."""
        cancelling = _CANCELLED_BY.get(notice.reason or "", "Rebooted")
        later = self._between(notice.time, time, cancelling, "Rebooted")
        return any(not meaning_of(event, NOTICES) for event in later)

    def reboot(self, since: str, time: str) -> Event | None:
        """The reboot after `since` that was reported at about `time`."""
        if not self.events:
            return None
        start = max(since, times.shifted(time, -NOTICE_SECONDS))
        boots = self._between(start, times.shifted(time, NOTICE_SECONDS), "Rebooted")
        return next((event for event in boots if _began(event) > since or event.count > 1), None)

    def removal(self, since: str, time: str) -> Event | None:
        """The deletion of the Node object, shortly before `time`."""
        start = max(since, times.shifted(time, -NOTICE_SECONDS))
        return next(iter(self._between(start, times.shifted(time, LATE_SECONDS), *_REMOVALS)), None)

    def not_ready_times(self, since: str, time: str) -> list[str]:
        found = self._between(since, time, "NodeNotReady")
        return [event.time if event.time <= time else _began(event) for event in found]

    def was_ready(self, since: str, time: str) -> bool:
        """Whether the node became ready in the period."""
        return bool(self._between(since, time, "NodeReady"))
