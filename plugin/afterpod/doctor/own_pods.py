"""Checks the chart's own pods from outside, and says why one does not start."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Self, TypeVar

import msgspec

from afterpod.doctor.findings import Finding, failure, ok, skipped
from afterpod.history.objects import EventObject, PodObject, PodStatus

T = TypeVar("T")

MAX_PODS_SHOWN = 5
_COMPONENT = "app.kubernetes.io/component"
# These only say that something else has to happen first.
_NO_REASONS = ("PodInitializing", "ContainerCreating", "Completed")
# The first row whose text is in Kubernetes' message gives the fix.
_FIXES = (
    (
        "PersistentVolumeClaim",
        "set storage.storageClass, or storage.type=hostPath and storage.node",
    ),
    ("Image", "push the image, and check image.repository, image.tag and image.pullSecrets"),
    ("Insufficient", "make room on a node, or lower the chart's `resources`"),
    ("PodSecurity", "label the namespace pod-security.kubernetes.io/enforce=privileged"),
    ("Unschedulable", "check the chart's nodeSelector, tolerations and affinity"),
    ("", "docs/troubleshooting.md lists the usual causes"),
)


class _List(msgspec.Struct, Generic[T]):
    items: list[T]


def items_in(listing: bytes, kind: type[T]) -> list[T]:
    return msgspec.json.decode(listing, type=_List[kind]).items  # type: ignore[valid-type]


def obstacle_of(status: PodStatus) -> str | None:
    """Give Kubernetes' reason why a pod does not run, if its status has one."""
    if unscheduled := status.condition("PodScheduled", "False"):
        return f"{unscheduled.reason}: {unscheduled.message}"
    for container in status.all_containers:
        if (state := container.state.waiting or container.state.terminated) and (
            state.reason not in _NO_REASONS
        ):
            # In a crash loop, the last run's own words say more than the wait for the next.
            message = (container.last_state.terminated or state).message or ""
            return f"{state.reason} in {container.name}: {message.strip()[-500:]}"
    return status.message


def _failure(subject: str, *reasons: str | None) -> Finding:
    text = "; ".join(filter(None, reasons)) or "it is still starting"
    return failure(f"{subject}: {text}", next(fix for word, fix in _FIXES if word in text))


class OwnObjects(NamedTuple):
    pods: list[PodObject]
    events: list[EventObject]  # of their namespace, oldest first; none without the right

    @classmethod
    def read(cls, kubectl_get: Callable[..., bytes | None], instance: str) -> Self:
        labels = f"app.kubernetes.io/name=afterpod,app.kubernetes.io/instance={instance}"
        pods, events = (
            kubectl_get(*args, "--output=json") or b'{"items":[]}'
            for args in (["pods", "-l", labels], ["events", "--sort-by=.lastTimestamp"])
        )
        return cls(items_in(pods, PodObject), items_in(events, EventObject))

    def _last_message(self, kind: str, name: str | None = None) -> str | None:
        for event in reversed(self.events):
            about = event.involved_object
            if about and about.kind == kind and name in (None, about.name):
                is_told = event.type == "Warning" or event.reason == "FailedBinding"
                return f"{kind} {about.name}: {event.message}" if is_told else None
        return None

    def check_pods(self, node: str | None) -> Iterator[Finding]:
        pods = [pod for pod in self.pods if node in (None, pod.spec.node_name)]
        pods = [pod for pod in pods if not pod.metadata.deletion_timestamp]
        broken = [p for p in pods if p.status.phase == "Pending" or obstacle_of(p.status)]
        for pod in broken[:MAX_PODS_SHOWN]:
            name = pod.metadata.name
            reason = obstacle_of(pod.status) or self._last_message("Pod", name)
            awaits_claim = "PersistentVolumeClaim" in (reason or "")
            claim = self._last_message("PersistentVolumeClaim") if awaits_claim else None
            yield _failure(f"{name} is {pod.status.phase}", reason, claim)
        if not self._of("node-reader", "fluent-bit") and (why := self._last_message("DaemonSet")):
            yield _failure("no pod reads the nodes' logs", why)
        elif not broken:
            yield ok(f"all {len(pods)} are running")

    def _of(self, *components: str) -> list[PodObject]:
        return [p for p in self.pods if (p.metadata.labels or {}).get(_COMPONENT) in components]

    def check_team_access(self, is_served: bool) -> Iterator[Finding]:
        fronts = [p for p in self._of("front") if "afterpod/api" in (p.metadata.annotations or {})]
        if is_served:
            yield ok("the cluster serves an afterpod API")
        elif fronts:
            front = fronts[0].metadata
            fix = f"`kubectl logs -n {front.namespace} {front.name}` says why, if it is running"
            yield failure("the cluster does not serve afterpod's API", fix)
        else:
            yield skipped("it is off: see the chart's serve.enabled and serve.apiService.enabled")
