"""One timeline of a run's state changes and Events, with repeats folded."""

import re
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from afterpod.history import reasons
from afterpod.history.messages import clause, quoted
from afterpod.history.owner_reports import created_pod_of
from afterpod.history.systems import KIND_ALIASES
from afterpod.query.why.causal_order import Step, causal_positions
from afterpod.records import Audit, Event, Exit, Gap, Job, Memory, Part, Pod, Record, Reference
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun

# Up to this many, each pod has its own lines.
FEW_PODS = 3
# With more than this many, those that succeeded without incident are left out.
MANY_PODS = 500
# The random end of a name that a controller generated, which differs between tries.
_GENERATED = re.compile(r"-[bcdfghjklmnpqrstvwxz2456789]{5}\b")
_DURATION = re.compile(r"\b\d[\d.]*m?[smh]\w*")
_OBJECT_NAME = re.compile(r"[\w.]+-[\w.-]+")
# Kubelet's Events that are left out where there are several pods.
_ROUTINE = re.compile(r"^Created container|^Container created|already present on machine")


class Entry(Part, kw_only=True):
    time: str
    about: str  # kind/name
    uid: str | None = None  # of the pod
    reason: str
    message: str
    warning: bool = False
    routine: bool = False  # it tells nothing about the ending, so a short answer leaves it out
    count: int = 1
    last: str | None = None  # the time of the last repeat
    pods: int = 1  # how many pods it stands for


class TimelineRow(NamedTuple):
    """An entry with the facts that it is folded by, so that folding never reads our wording."""

    entry: Entry
    record: Record  # where it came from
    facts: Hashable = None  # the typed values that its message states
    quote: str = ""  # what its message quotes from Kubernetes or the container
    repeat_key: Hashable = None  # what its repeats share, if not the facts and the quote


def name_of(reference: Reference) -> str:
    """KIND/NAME, as a user would type it."""
    kind, group = reference.kind.lower(), (reference.api_version or "").partition("/")[0]
    return f"{KIND_ALIASES.get(f'{kind}.{group}', kind)}/{reference.name}"


def _events(records: Iterable[Record], uid: str | None = None) -> Iterator[TimelineRow]:
    latest: dict[str, Event] = {}
    firsts: dict[str, Event] = {}
    for event in (record for record in records if isinstance(record, Event)):
        firsts.setdefault(event.event_uid, event)
        if event.count >= latest.get(event.event_uid, event).count:
            latest[event.event_uid] = event
    for event_uid, event in latest.items():
        first = firsts[event_uid]
        time = min(first.first_time or first.time, event.time)
        entry = Entry(
            time=time,
            about=name_of(event.object),
            uid=uid,
            reason=event.reason or "Event",
            message=event.message,
            warning=event.type == "Warning",
            count=event.count,
            last=event.time if event.time > time else None,
        )
        repeat_key = event.container, _GENERATED.sub("", event.message)
        yield TimelineRow(entry, first, None, event.message, repeat_key)


def _pod_entry(pod: ArchivedPod, time: str, reason: str, message: str, warning: bool) -> Entry:
    about = f"pod/{pod.name}"
    return Entry(
        time=time, about=about, uid=pod.uid, reason=reason, message=message, warning=warning
    )


def _changes(
    pod: ArchivedPod, state: Pod, before: Pod | None, reported: set[str | None]
) -> Iterator[TimelineRow]:
    """The changes between two states of a pod that no Event reports."""

    def row(
        time: str, reason: str, text: str, fact: Hashable = None, quote: str = ""
    ) -> TimelineRow:
        warning = reason in ("Disruption", "Unschedulable", *reasons.WAITING_REASONS)
        warning |= reason == "Failed" and pod.cause != "deleted"
        return TimelineRow(_pod_entry(pod, time, reason, text + quote, warning), state, fact, quote)

    if before is None:
        yield row(pod.created, "Pending", "the pod was created")
    if state.unscheduled and "FailedScheduling" not in reported:
        quote = state.unscheduled_message or ""
        yield row(state.time, state.unscheduled, "" if quote else "it has no node", quote=quote)
    if state.node and not (before and before.node) and "Scheduled" not in reported:
        yield row(state.time, "Scheduled", f"it is on node {state.node}")
    earlier = {status.name: status for status in before.containers} if before else {}
    for status in state.containers:
        name, was = status.name, earlier.get(status.name)
        if status.started and not (was and was.id == status.id) and "Started" not in reported:
            yield row(status.started, "Started", f"container {name} started", name)
        is_stuck = status.reason in reasons.WAITING_REASONS or status.reason == "CrashLoopBackOff"
        is_new = not (was and was.reason == status.reason)
        if is_stuck and is_new and not reported & {"Failed", "BackOff"}:
            quote = quoted(status.message)
            yield row(state.time, status.reason or "", f"container {name}", name, quote)
    if state.disruption and not (before and before.disruption):
        quote = state.disruption + quoted(state.disruption_message)
        yield row(state.disruption_time or state.time, "Disruption", "", quote=quote)
    if state.deleting and not (before and before.deleting) and not state.vanished:
        yield row(state.deletion_time or state.time, "Deleting", "its deletion was requested")
    if state.phase in ("Succeeded", "Failed") and not (before and before.phase == state.phase):
        quote = quoted(state.status_message or state.reason)
        yield row(state.time, state.phase, f"the pod's phase is {state.phase}", quote=quote)
    if state.gone:
        message = "the pod no longer exists" if state.vanished else "the pod was removed"
        yield row(state.time, "Gone", message, state.vanished)


def _exit(pod: ArchivedPod, record: Exit) -> TimelineRow:
    cause, message, details = record.cause, record.message, None
    quote = (record.termination_message or "").strip().rpartition("\n")[2]
    if verdict := pod.verdict_of(record):
        cause, message, stop = verdict.cause, clause(verdict), verdict.stop
        if cause != "error":
            quote = verdict.quote or (stop and stop.quote) or ""
        details = verdict.subcause, verdict.memory, stop and (stop.subcause, stop.job_reason)
    warning = cause not in (None, "succeeded", "deleted")
    entry = _pod_entry(pod, record.finished or record.time, "Exited", message, warning)
    repeat_key = record.container, record.exit_code, cause, (record.limits or {}).get("memory")
    facts = repeat_key, details, record.started == record.finished
    return TimelineRow(entry, record, facts, quote, repeat_key)


def _stored(record: Job | Audit | Gap, about: str, uid: str | None = None) -> TimelineRow:
    """The row of a record whose stored message is shown as it is."""
    reason = record.condition if isinstance(record, Job) else record.kind.title()
    entry = Entry(time=record.time, about=about, uid=uid, reason=reason, message=record.message)
    if isinstance(record, Job):
        entry.warning = reason.startswith("Fail")
        return TimelineRow(entry, record, (record.status, record.reason))
    if isinstance(record, Gap):
        entry.warning = True
        facts = record.reason, record.container, record.restart, record.files
        return TimelineRow(entry, record, facts, repeat_key=(facts, record.from_, record.to))
    if (record.code or 0) < 400:
        return TimelineRow(entry, record, (record.verb, record.user, record.reason))
    entry.warning = uid is None
    # A refusal's message is the API server's own.
    return TimelineRow(
        entry, record, record.code, record.message, _GENERATED.sub("", record.message)
    )


def _of_pod(pod: ArchivedPod) -> Iterator[TimelineRow]:
    oom_killed: set[tuple[str, int]] = set()
    yield from _events(pod.events, pod.uid)
    reported = {event.reason for event in pod.events}
    for before, state in zip([None, *pod.states], pod.states, strict=False):
        yield from _changes(pod, state, before, reported)
    for record in (*pod.exits.values(), *pod.others):
        if isinstance(record, Exit):
            yield _exit(pod, record)
        elif isinstance(record, Memory) and record.oom_kills:
            # Later samples repeat the count, so only a run's first is an entry.
            if (run := (record.container, record.restart)) not in oom_killed:
                oom_killed.add(run)
                message = f"a process in container {record.container} was OOM-killed"
                entry = _pod_entry(pod, record.time, "OOMKill", message, warning=True)
                yield TimelineRow(entry, record, record.container, repeat_key=record.container)
        elif isinstance(record, Audit | Gap):
            yield _stored(record, f"pod/{pod.name}", pod.uid)


def _of_owners(run: WorkloadRun, records: list[Record]) -> Iterator[TimelineRow]:
    yield from _events(records)
    order = run.record_set.order_of
    for record in records:
        if isinstance(record, Job | Audit | Gap):
            subject = None if isinstance(record, Gap) else record.object
            row = _stored(record, name_of(subject) if subject else run.title)
            if row.entry.reason == "Deleted":  # the watch gives no time for it
                row.entry.time = max(r.time for r in run.records if order(r) <= order(record))
            yield row


def _extend(entry: Entry, repeat: Entry) -> None:
    last = max(entry.last or entry.time, repeat.last or repeat.time)
    entry.last = last if last > entry.time else None


def _in_order(run: WorkloadRun, rows: list[TimelineRow]) -> list[TimelineRow]:
    pods = {pod.uid: pod for pod in run.pods if pod.uid}

    def step(row: TimelineRow) -> Step:
        entry, record = row.entry, row.record
        container = record.container if isinstance(record, Event | Exit) else None
        if isinstance(record, Pod) and isinstance(row.facts, str):
            container = row.facts
        order = run.record_set.order_of(record)
        return Step(entry.time, order, entry.reason, record, pods.get(entry.uid or ""), container)

    positions = causal_positions([step(row) for row in rows])
    for row, (second, *_) in zip(rows, positions, strict=True):
        # A status shows only that the pod had a node by then.
        if isinstance(row.record, Pod) and row.entry.reason == "Scheduled":
            row.entry.time = second + row.entry.time[19:]
    return [rows[number] for number in sorted(range(len(rows)), key=positions.__getitem__)]


def left_out_pods(run: WorkloadRun) -> set[ArchivedPod]:
    return {pod for pod in run.pods if len(run.pods) > MANY_PODS and pod.is_uneventful}


def rows_of(run: WorkloadRun, node_events: list[Event]) -> list[TimelineRow]:
    """The timeline in order, with each row's repeats folded into it."""
    left_out = left_out_pods(run)
    pods = [pod for pod in run.pods if pod not in left_out]
    names = {pod.name for pod in left_out} - {pod.name for pod in pods}
    of_owners = [record for record in run.records if created_pod_of(record) not in names]
    rows = [row for pod in pods for row in _of_pod(pod)]
    rows += _of_owners(run, [*of_owners, *node_events])
    folded: dict[Hashable, TimelineRow] = {}
    for row in _in_order(run, rows):
        entry = row.entry
        key = entry.about, entry.uid, entry.reason, row.repeat_key or (row.facts, row.quote)
        first = folded.setdefault(key, row).entry
        if first is not entry:
            first.count += entry.count
            _extend(first, entry)
    return list(folded.values())


def _without_specifics(quote: str, pod: ArchivedPod | None) -> str:
    """Drops the names and durations that differ between otherwise equal quotations."""
    if pod is None:
        return _OBJECT_NAME.sub("", quote)
    for name in filter(None, (pod.name, pod.node, pod.uid)):
        quote = quote.replace(name, "")
    return _DURATION.sub("", quote)


def fold_across_pods(rows: list[TimelineRow], run: WorkloadRun, focus: str | None) -> list[Entry]:
    """Makes one entry of what many pods of an attempt did alike. The pod in focus keeps its own."""
    if len(run.pods) > 1:
        rows = [r for r in rows if not (isinstance(r.record, Event) and _ROUTINE.search(r.quote))]
    if len(run.pods) <= FEW_PODS:
        return [row.entry for row in rows]
    pods = {pod.uid: pod for pod in run.pods if pod.uid}
    folded: dict[Hashable, Entry] = {}
    for number, (entry, _, facts, quote, _) in enumerate(rows):
        pod = pods.get(entry.uid or "")
        key: Hashable = number
        if pod.uid != focus if pod else not entry.warning:
            shared = facts, _without_specifics(quote, pod)
            key = pod.attempt if pod else entry.about, entry.reason, entry.routine, shared
        if key not in folded:
            folded[key] = replace(entry)
            continue
        first = folded[key]
        if pod:
            first.pods += 1
        else:
            first.count += entry.count
        _extend(first, entry)
    return list(folded.values())
