"""Turns one Kubernetes object into records. Times come from the object, so replays agree."""

import re
from collections.abc import Iterator
from typing import Any

from afterpod.history import reasons, resources, results
from afterpod.history.objects import (
    ContainerSpec,
    ContainerStatus,
    EventObject,
    EventSeries,
    EventSource,
    JobObject,
    Metadata,
    ObjectReference,
    PodObject,
    PodStatus,
    ProbeSpec,
    StateDetail,
)
from afterpod.history.private_values import without_commands, without_private_values
from afterpod.history.systems import SYSTEMS, reworded
from afterpod.history.workload_rules import Membership
from afterpod.history.workloads import Workloads, deployment_behind
from afterpod.records import (
    CLUSTER,
    DEFAULT_GRACE_SECONDS,
    DESTINATION_NAME,
    Container,
    Event,
    Exit,
    Job,
    Pod,
    Probe,
    Reference,
    RestartRule,
)
from afterpod.runtime import times
from afterpod.runtime.credentials import masked

# Every other annotation is dropped: last-applied-configuration, for one, holds the environment.
KEPT_ANNOTATIONS = re.compile(r"fluentbit\.io/exclude.*|kubectl\.kubernetes\.io/default-container")
NOTIFY_ANNOTATION = "afterpod/notify"
MAX_NOTIFIED = 10
# `finishedAt` is in whole seconds, and the runtime dates a line when it drains it from the pipe,
# which can be just after the exit. This much later an `exit` sorts after the run's last line.
EXIT_AFTER_FINISH_SECONDS = 1.25
# Kubelet's reason for a container that it cannot find. The exit code 137 with it is made up:
# https://github.com/kubernetes/kubernetes/blob/001a80e975bb880d0fe60b304d30950fe661f278/pkg/kubelet/kubelet_pods.go
STATUS_UNKNOWN = "ContainerStatusUnknown"
MADE_UP_EXITS = (STATUS_UNKNOWN, reasons.RESTARTING_ALL)

_EPOCH = times.to_text(0)
_WITH_STEPS = [system for system in SYSTEMS if system.step_results]
_CONTAINER_PATH = re.compile(r"spec\.\w*ontainers\{(.+)\}")


def _time(text: str | None) -> str | None:
    """Normalizes a time. 1970 means none: it is the start of a container that never started."""
    normalized = times.normalized(text) if text else None
    return None if normalized == _EPOCH else normalized


def latest_change(metadata: Metadata, *others: str | None) -> str:
    changes = [entry.time for entry in metadata.managed_fields or ()]
    known = {metadata.creation_timestamp, *changes, *others}
    return max((times.normalized(text) for text in known if text), default=_EPOCH)


def _deletion_time(metadata: Metadata) -> str | None:
    """When the deletion was requested. `deletionTimestamp` is when the grace period ends.

    https://github.com/kubernetes/kubernetes/blob/02a7741ebbc83077c05a2c109a9dc8bbd0a0a1dd/staging/src/k8s.io/apiserver/pkg/registry/rest/delete.go
    """
    if not metadata.deletion_timestamp:
        return None
    return times.shifted(
        metadata.deletion_timestamp, -(metadata.deletion_grace_period_seconds or 0)
    )


def _bare_id(container_id: str | None) -> str | None:
    return container_id.rpartition("://")[2] if container_id else None


def _digest(image_id: str | None) -> str | None:
    """Runtimes put a scheme or a repository before the digest, or neither."""
    return image_id.rpartition("://")[2].rpartition("@")[2] if image_id else None


def _reference(source: ObjectReference) -> Reference:
    return Reference(
        kind=source.kind, name=source.name, uid=source.uid or None, api_version=source.api_version
    )


def notified_by(*objects: Metadata) -> list[str] | None:
    """Read the names of destinations. Anything else is dropped, such as a URL with its token."""
    values = ((each.annotations or {}).get(NOTIFY_ANNOTATION, "") for each in objects)
    names = {name.strip().lower() for value in values for name in value.split(",")}
    return sorted(filter(DESTINATION_NAME.fullmatch, names))[:MAX_NOTIFIED] or None


def owners_of(metadata: Metadata) -> list[Reference] | None:
    return [_reference(owner) for owner in metadata.owner_references or ()] or None


def _safe(message: str | None) -> str | None:
    return message and without_private_values(message)


def _reason_and_message(detail: StateDetail) -> tuple[str | None, str | None]:
    """Older kubelets put a whole error, with any command that it quotes, in the reason."""
    reason, message = detail.reason, detail.message
    if reason and " " in reason:
        name, _, rest = reason.partition(": ")
        if name.isalnum():
            reason, message = name, f"{rest}: {message}" if message else rest
    return _safe(reason), _safe(message)


def _probe(spec: ProbeSpec | None) -> Probe | None:
    if spec is None:
        return None
    return Probe(
        failure_threshold=spec.failure_threshold,
        period_seconds=spec.period_seconds,
        grace_seconds=spec.termination_grace_period_seconds,
    )


def _restart_rules(spec: ContainerSpec) -> list[RestartRule] | None:
    return [
        RestartRule(action=rule.action, operator=codes.operator, exit_codes=codes.values or [])
        for rule in spec.restart_policy_rules or ()
        if (codes := rule.exit_codes)
    ] or None


def _node_not_ready(status: PodStatus) -> str | None:
    """When the node controller marked the pod unready. Kubelet would have given its own reason."""
    ready = status.condition("Ready", "False")
    is_marked = ready and ready.reason in (None, "", "NodeNotReady") and not ready.message
    is_running = any(each.state.running for each in status.all_containers)
    return _time(ready.last_transition_time) if ready and is_marked and is_running else None


def _specs(pod: PodObject) -> Iterator[tuple[ContainerSpec, Container]]:
    for spec in pod.spec.init_containers or ():
        is_sidecar = spec.restart_policy == "Always"
        yield spec, Container(name=spec.name, type="sidecar" if is_sidecar else "init")
    for spec in pod.spec.containers or ():
        yield spec, Container(name=spec.name)
    for spec in pod.spec.ephemeral_containers or ():
        yield spec, Container(name=spec.name, type="ephemeral")


def _add_status(container: Container, status: ContainerStatus) -> None:
    container.id = _bare_id(status.container_id)
    container.restart = status.restart_count
    container.image_digest = _digest(status.image_id)
    for state in ("terminated", "running", "waiting"):
        if detail := getattr(status.state, state):
            container.state = state
            container.reason = detail.reason
            if state == "waiting":
                container.reason, container.message = _reason_and_message(detail)
            if detail.reason == reasons.RESTARTING_ALL:
                container.id = None  # it is that of the run before the one that the count names
            container.exit_code = None if detail.reason in MADE_UP_EXITS else detail.exit_code
            container.started = _time(detail.started_at)
            container.finished = _time(detail.finished_at)
            return


def pod_record(pod: PodObject, gone: bool) -> Pod:
    """The pod's state, with no `message` and nothing that only its first record has."""
    metadata, status = pod.metadata, pod.status
    statuses = {container.name: container for container in status.all_containers}
    containers = []
    for spec, container in _specs(pod):
        if reported := statuses.get(spec.name):
            _add_status(container, reported)
        resources.add_resources(container, spec.resources, reported.resources if reported else None)
        containers.append(container)
    deletion_time = _deletion_time(metadata)
    ips = [status.pod_ip, *(address.ip for address in status.pod_ips or ())]
    record = Pod(
        time=latest_change(
            metadata,
            deletion_time,
            *(condition.last_transition_time for condition in status.conditions or ()),
            *(container.finished or container.started for container in containers),
        ),
        namespace=metadata.namespace,
        pod=metadata.name,
        uid=metadata.uid,
        node=pod.spec.node_name or None,
        message="",
        phase=status.phase,
        reason=status.reason,
        status_message=_safe(status.message),
        node_not_ready=_node_not_ready(status),
        deleting=gone or deletion_time is not None,
        deletion_time=deletion_time,
        gone=gone,
        containers=containers,
        ips=list(dict.fromkeys(filter(None, ips))) or None,
    )
    resources.add_resources(record, pod.spec.resources, status.resources)
    if unscheduled := status.condition("PodScheduled", "False"):
        record.unscheduled = unscheduled.reason
        record.unscheduled_message = _safe(unscheduled.message)
    conditions = (status.condition(name, "True") for name in reasons.DISRUPTION_TYPES)
    if disruption := next(filter(None, conditions), None):
        record.disruption, record.disruption_message = disruption.reason, _safe(disruption.message)
        record.disruption_time = _time(disruption.last_transition_time)
    return record


def add_initial_fields(record: Pod, pod: PodObject, workloads: Workloads) -> None:
    """Adds the fields that only a pod's first record has."""
    annotations, membership = pod.metadata.annotations or {}, workloads.of_pod(pod.metadata)
    record.workload, record.workload_uid, record.role, record.index, record.attempt = membership
    record.created = _time(pod.metadata.creation_timestamp)
    record.labels = pod.metadata.labels or None
    record.notify = notified_by(pod.metadata)
    record.result_rule = results.first_rule(workloads.result_rules, record)
    timeout = rule.timeout if (rule := results.rule_of(record)) else None
    record.annotations = {
        k: v for k, v in annotations.items() if k == timeout or KEPT_ANNOTATIONS.fullmatch(k)
    } or None
    record.owners = owners_of(pod.metadata)
    if record.owners and (deployment := deployment_behind(pod.metadata, record.workload)):
        record.owners.append(deployment)
    record.hostname = pod.spec.hostname if pod.spec.hostname != record.pod else None
    record.restart_policy = pod.spec.restart_policy
    record.deadline_seconds = pod.spec.active_deadline_seconds
    if pod.spec.termination_grace_period_seconds != DEFAULT_GRACE_SECONDS:
        record.grace_seconds = pod.spec.termination_grace_period_seconds
    # https://github.com/kubernetes/kubernetes/blob/0188fd66a1bdad06ea9ab80faa3c61ff2823018e/pkg/kubelet/pod/mirror_client.go
    record.static_uid = annotations.get("kubernetes.io/config.mirror")
    for container, (spec, _) in zip(record.containers, _specs(pod), strict=True):
        container.image = spec.image
        container.restart_policy = None if container.type == "sidecar" else spec.restart_policy
        container.restart_rules = _restart_rules(spec)
        container.liveness_probe = _probe(spec.liveness_probe)
        container.startup_probe = _probe(spec.startup_probe)


def subject_fields(state: Pod) -> dict[str, Any]:
    """The fields that say which pod a record is about."""
    names = "namespace", "pod", "uid", "node", "workload", "workload_uid"
    return {name: getattr(state, name) for name in names}


def exit_records(pod: PodObject, state: Pod) -> Iterator[Exit]:
    """Every container exit that the status shows, oldest first, not yet judged."""
    for status in pod.status.all_containers:
        # While a container waits, its count still names the run that has just ended.
        waiting = status.state.waiting
        previous = status.restart_count - (not waiting or waiting.reason == reasons.RESTARTING_ALL)
        runs = (
            (status.last_state.terminated, previous),
            (status.state.terminated, status.restart_count),
        )
        for detail, restart in runs:
            if detail and restart >= 0:
                yield _exit_record(status.name, restart, detail, state)


def _exit_record(container: str, restart: int, detail: StateDetail, state: Pod) -> Exit:
    finished = _time(detail.finished_at)
    is_known = detail.reason not in MADE_UP_EXITS
    # Otherwise the message is the program's own, like a line of its log.
    message = _safe(detail.message) if detail.reason in reasons.START_FAILURES else detail.message
    reason = detail.reason
    for system in (each for each in _WITH_STEPS if re.fullmatch(each.steps, container)):
        if step := re.match(system.step_results, message or ""):
            reason, message = reason if reason == "OOMKilled" else step[1] or reason, None
    limits = next((c.limits for c in state.containers if c.name == container), None)
    return Exit(
        time=times.shifted(finished or state.time, EXIT_AFTER_FINISH_SECONDS),
        **subject_fields(state),
        message="",
        container=container,
        restart=restart,
        container_id=_bare_id(detail.container_id),
        exit_code=detail.exit_code if is_known else None,
        reason=reason,
        termination_message=message and masked(message) if is_known else None,
        limits=None if state.created else limits,
        started=_time(detail.started_at),
        finished=finished,
    )


def subject_of(event: EventObject) -> ObjectReference:
    return event.involved_object or event.regarding or ObjectReference()


def event_record(event: EventObject) -> Event:
    subject = subject_of(event)
    series = event.series or EventSeries()
    source = event.source or event.deprecated_source or EventSource()
    first = _time(event.first_timestamp or event.deprecated_first_timestamp or event.event_time)
    last = series.last_observed_time or event.last_timestamp or event.deprecated_last_timestamp
    time = _time(last) or first or latest_change(event.metadata)
    container = _CONTAINER_PATH.fullmatch(subject.field_path or "")
    message = reworded(event.reason, (event.message or event.note or event.reason or "").strip())
    is_pod, is_node = subject.kind == "Pod", subject.kind == "Node"
    # An Event about something outside any namespace is itself stored in `default`.
    is_namespaced = not is_node and (
        is_pod or subject.namespace or event.metadata.namespace != "default"
    )
    return Event(
        time=time,
        namespace=(subject.namespace or event.metadata.namespace) if is_namespaced else CLUSTER,
        pod=subject.name if is_pod else None,
        uid=subject.uid or None if is_pod else None,
        node=subject.name if is_node else source.host or None,
        message=(without_commands if event.type == "Normal" else without_private_values)(message),
        object=_reference(subject),
        container=container[1] if container else None,
        type=event.type or None,
        reason=event.reason or None,
        count=series.count or event.count or event.deprecated_count or 1,
        first_time=None if first == time else first,
        source=source.component or event.reporting_component or event.reporting_controller or None,
        event_uid=event.metadata.uid,
    )


def job_records(job: JobObject, membership: Membership, gone: bool) -> Iterator[Job]:
    """A record for the Job's creation, each of its conditions, and its deletion."""
    metadata = job.metadata

    def record(time: str | None, condition: str, message: str) -> Job:
        return Job(
            time=_time(time) or latest_change(metadata),
            namespace=metadata.namespace,
            workload=membership.workload,
            workload_uid=membership.workload_uid,
            message=f"Job {metadata.name} {message}",
            object=Reference(kind="Job", name=metadata.name, uid=metadata.uid),
            owners=owners_of(metadata),
            condition=condition,
        )

    created = record(metadata.creation_timestamp, "Created", "was created")
    created.labels = metadata.labels or None
    created.notify = notified_by(metadata, job.spec.template.metadata)
    created.deadline_seconds = job.spec.active_deadline_seconds
    yield created
    for condition in job.status.conditions or ():
        holds = condition.status == "True"
        verb = f"reports {condition.type}" if holds else f"no longer reports {condition.type}"
        detail = _safe(condition.message) or condition.reason
        change = record(condition.last_transition_time, condition.type, verb)
        change.message += f": {detail}" if detail else ""
        change.status, change.reason = None if holds else condition.status, condition.reason
        if condition.reason == "DeadlineExceeded":  # it can have been changed meanwhile
            change.deadline_seconds = job.spec.active_deadline_seconds
        yield change
    if gone:
        changes = (condition.last_transition_time for condition in job.status.conditions or ())
        yield record(
            latest_change(metadata, _deletion_time(metadata), *changes), "Deleted", "was deleted"
        )
