"""One pod's part of the answer to `why`."""

from afterpod.causes import Cause
from afterpod.history.messages import verdict_message
from afterpod.history.pod_verdict import judge_exit
from afterpod.query.logs import completeness
from afterpod.query.pods import ArchivedPod
from afterpod.records import Event, Exit, Part
from afterpod.runtime import times


class ContainerAnswer(Part, kw_only=True):
    name: str
    type: str
    state: str | None = None
    reason: str | None = None
    exit_code: int | None = None
    restarts: int = 0
    started: str | None = None
    finished: str | None = None
    image: str | None = None
    requests: dict[str, str] | None = None
    limits: dict[str, str] | None = None
    termination_message: str | None = None
    was_stopped: bool = False  # from outside, so its exit code is no failure of its own


class PodAnswer(Part, kw_only=True):
    pod: str
    uid: str | None = None
    cause: Cause | None = None
    trouble: Cause | None = None
    message: str
    logs: completeness.Status
    logs_detail: str
    phase: str | None = None
    node: str | None = None
    workload: str | None = None
    attempt: int | None = None
    role: str | None = None
    index: int | None = None
    created: str
    started: str | None = None
    failed: str | None = None
    ended: str | None = None
    queued_seconds: float | None = None
    pulling_seconds: float | None = None
    cluster_load: dict[str, int] | None = None
    deleted_by: str | None = None
    failed_first: bool = False  # within its attempt
    containers: list[ContainerAnswer] = []  # noqa: RUF012


def _was_stopped(pod: ArchivedPod, exited: Exit) -> bool:
    subcause = judge_exit(pod.evidence, exited).subcause if pod.evidence else None
    return subcause in ("stopped-with-pod", "sidecar-shutdown")


def _containers(pod: ArchivedPod) -> list[ContainerAnswer]:
    # Deletion rewrites the status of containers that never ran, so take theirs from before it.
    before = pod.evidence.until_stop[-1].containers if pod.evidence else pod.containers
    now = {c.name: c for c in before}
    now |= {c.name: c for state in pod.states[-1:] for c in state.containers if c.id}
    answers = []
    for spec in pod.containers:
        status = now.get(spec.name, spec)
        keys = sorted(key for key in pod.exits if key[0] == spec.name)
        last = pod.exits[keys[-1]] if keys and status.state != "running" else None
        answers.append(
            ContainerAnswer(
                name=spec.name,
                type=spec.type,
                state=status.state,
                reason=status.reason,
                exit_code=last.exit_code if last else status.exit_code,
                was_stopped=bool(last and _was_stopped(pod, last)),
                restarts=status.restart or 0,
                started=last.started if last else status.started,
                finished=last.finished if last else status.finished,
                image=spec.image,
                requests=spec.requests,
                limits=spec.limits,
                termination_message=last.termination_message if last else None,
            )
        )
    return answers


def _queued_seconds(pod: ArchivedPod, events: list[Event]) -> float | None:
    scheduled = [event.time for event in events if event.reason == "Scheduled"]
    if pod.first and not pod.first.node:
        scheduled += [state.time for state in pod.states if state.node][:1]
    if not scheduled and (pod.node or not pod.states):
        return None  # it was scheduled before it was first seen
    until = scheduled[0] if scheduled else pod.ended or times.now()
    return round(max(times.seconds_between(pod.created, until), 0), 3)


def _pulling_seconds(pod: ArchivedPod, events: list[Event]) -> float | None:
    seconds = []
    for container in {event.container for event in events if event.reason == "Pulling"}:
        own = [event for event in events if event.container == container]
        began = min(event.first_time or event.time for event in own if event.reason == "Pulling")
        done = [event.time for event in own if event.reason == "Pulled" and event.time >= began]
        done += [
            c.started for s in pod.states for c in s.containers if c.name == container and c.started
        ]
        seconds.append(times.seconds_between(began, min(done, default=pod.ended or times.now())))
    return round(max(sum(seconds), 0), 3) if seconds else None


def describe(pod: ArchivedPod, logs: completeness.Completeness, failed_first: bool) -> PodAnswer:
    events = [record for record in pod.records if isinstance(record, Event)]
    starts = [c.started for state in pod.states for c in state.containers if c.started]
    return PodAnswer(
        pod=pod.name,
        uid=pod.uid,
        cause=pod.cause,
        trouble=pod.trouble,
        message=verdict_message(pod.verdict),
        logs=logs.status,
        logs_detail=logs.detail,
        phase=pod.phase,
        node=pod.node,
        workload=pod.workload,
        attempt=pod.attempt,
        role=pod.role,
        index=pod.index,
        created=pod.created,
        started=min(starts, default=None),
        failed=pod.verdict.time if pod.has_failed else None,
        ended=pod.ended,
        queued_seconds=_queued_seconds(pod, events),
        pulling_seconds=_pulling_seconds(pod, events),
        cluster_load=next((s.cluster_load for s in pod.states if s.cluster_load), None),
        deleted_by=pod.deleted_by,
        failed_first=failed_first,
        containers=_containers(pod),
    )
