"""One timeline of a run's state changes and Events, with repeats folded."""

import re
from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from afterpod.history import reasons
from afterpod.history.causes import judge_run
from afterpod.history.messages import quoted
from afterpod.query.pods import ArchivedPod
from afterpod.query.workload_runs import WorkloadRun
from afterpod.records import Audit, Event, Exit, Gap, Job, Part, Pod, Record, Reference

# Up to this many, each pod has its own lines.
FEW_PODS = 3
# The random end of a name that a controller made up, which differs between tries.
_GENERATED = re.compile(r"-[bcdfghjklmnpqrstvwxz2456789]{5}\b")


_ROUTINE = re.compile(r"^Created container|already present on machine")


class Entry(Part, kw_only=True):
    time: str
    about: str  # kind/name
    uid: str | None = None  # of the pod
    reason: str
    message: str
    warning: bool = False
    count: int = 1
    last: str | None = None  # the time of the last repeat
    pods: int = 1  # how many pods it stands for


_Placed = tuple[Entry, Hashable, Record]  # with what its repeats share, and where it came from


def name_of(reference: Reference) -> str:
    """As a user would type it."""
    is_volcano = (reference.api_version or "").startswith("batch.volcano.sh/")
    return f"{'vcjob' if is_volcano else reference.kind.lower()}/{reference.name}"


def _events(events: Iterable[Event], uid: str | None = None) -> Iterator[_Placed]:
    latest: dict[str, Event] = {}
    firsts: dict[str, Event] = {}
    for event in events:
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
        yield entry, (event.container, _GENERATED.sub("", event.message)), first


def _changes(pod: ArchivedPod, state: Pod, before: Pod | None) -> Iterator[tuple[str, str, str]]:
    """The time, reason and message of what no Event reports."""
    told = {record.reason for record in pod.records if isinstance(record, Event)}
    if before is None:
        yield pod.created, "Pending", "the pod was created"
    if state.unscheduled and "FailedScheduling" not in told:
        yield state.time, state.unscheduled, state.unscheduled_message or "it has no node"
    if state.node and not (before and before.node) and "Scheduled" not in told:
        yield state.time, "Scheduled", f"it is on node {state.node}"
    earlier = {status.name: status for status in before.containers} if before else {}
    for status in state.containers:
        was = earlier.get(status.name)
        if status.started and not (was and was.id == status.id) and "Started" not in told:
            yield status.started, "Started", f"container {status.name} started"
        is_trouble = status.reason in reasons.WAITING_REASONS or status.reason == "CrashLoopBackOff"
        if (
            is_trouble
            and not (was and was.reason == status.reason)
            and not told & {"Failed", "BackOff"}
        ):
            yield (
                state.time,
                status.reason or "",
                f"container {status.name}{quoted(status.message)}",
            )
    if state.disruption and not (before and before.disruption):
        when = state.disruption_time or state.time
        yield when, "Disruption", state.disruption + quoted(state.disruption_message)
    if state.deleting and not (before and before.deleting) and not state.vanished:
        yield state.deletion_time or state.time, "Deleting", "its deletion was asked for"
    if state.phase in ("Succeeded", "Failed") and not (before and before.phase == state.phase):
        said = quoted(state.status_message or state.reason)
        yield state.time, state.phase, f"the pod's phase is {state.phase}{said}"
    if state.gone:
        yield state.time, "Gone", "it was found gone" if state.vanished else "the pod was removed"


def _of_pod(pod: ArchivedPod) -> Iterator[_Placed]:
    def entry(time: str, reason: str, message: str, warning: bool = False) -> Entry:
        about = f"pod/{pod.name}"
        return Entry(
            time=time, about=about, uid=pod.uid, reason=reason, message=message, warning=warning
        )

    yield from _events((r for r in pod.records if isinstance(r, Event)), pod.uid)
    for before, state in zip([None, *pod.states], pod.states, strict=False):
        for time, reason, message in _changes(pod, state, before):
            is_bad = reason in ("Disruption", "Unschedulable", *reasons.WAITING_REASONS)
            is_bad |= reason == "Failed" and pod.cause != "deleted"
            yield entry(time, reason, message, is_bad), message, state
    for record in pod.records:
        if isinstance(record, Exit):
            verdict = judge_run(pod.evidence, record) if pod.evidence else record
            is_bad = verdict.cause not in (None, "succeeded", "deleted")
            made = entry(record.finished or record.time, "Exited", verdict.message, is_bad)
            yield made, (record.container, record.exit_code, verdict.cause), record
        elif isinstance(record, Audit | Gap):
            made = entry(record.time, record.kind.title(), record.message, record.kind == "gap")
            yield made, record.message, record


def _of_owners(run: WorkloadRun, extra: list[Record]) -> Iterator[_Placed]:
    records = [*run.records, *extra]
    yield from _events(record for record in records if isinstance(record, Event))
    for record in records:
        time, about = record.time, run.title
        if isinstance(record, Job | Audit) and record.object:
            about = name_of(record.object)
        if isinstance(record, Job):
            reason, is_bad = record.condition, record.condition.startswith("Fail")
            if reason == "Deleted":  # the watch gives no time for it
                order = run.catalog.order_of
                time = max(r.time for r in run.records if order(r) <= order(record))
        elif isinstance(record, Audit | Gap):
            reason = record.kind.title()
            is_bad = isinstance(record, Gap) or (record.code or 0) >= 400
        else:
            continue
        entry = Entry(time=time, about=about, reason=reason, message=record.message, warning=is_bad)
        yield entry, _GENERATED.sub("", record.message), record


def _fold(entry: Entry, repeat: Entry) -> None:
    last = max(entry.last or entry.time, repeat.last or repeat.time)
    entry.last = last if last > entry.time else None


def timeline(run: WorkloadRun, node_events: list[Record]) -> list[Entry]:
    """Status times have whole seconds, so within a second the order seen decides."""
    order = run.catalog.order_of
    last_exits = {pod.uid: max(map(order, pod.exits.values()), default=0) for pod in run.pods}

    def place_of(entry: Entry, record: Record) -> float:
        # An `exit` is written just after the status that shows it, and goes before its new phase.
        if isinstance(record, Pod) and entry.reason in ("Succeeded", "Failed", "Gone"):
            return max(order(record), last_exits.get(record.uid, 0) + 0.5)
        return order(record)

    placed = [*(each for pod in run.pods for each in _of_pod(pod)), *_of_owners(run, node_events)]
    placed.sort(key=lambda each: (each[0].time[:19], place_of(each[0], each[2])))
    folded: dict[Hashable, Entry] = {}
    for entry, likeness, _ in placed:
        first = folded.setdefault((entry.about, entry.uid, entry.reason, likeness), entry)
        if first is not entry:
            first.count += entry.count
            _fold(first, entry)
    return list(folded.values())


def across_pods(entries: list[Entry], run: WorkloadRun, focus: str | None) -> list[Entry]:
    """What many pods of an attempt did alike becomes one entry. The pod in focus keeps its own."""
    if len(run.pods) > 1:
        entries = [entry for entry in entries if not _ROUTINE.search(entry.message)]
    if len(run.pods) <= FEW_PODS:
        return entries
    pods = {pod.uid: pod for pod in run.pods if pod.uid}
    folded: dict[Hashable, Entry] = {}
    for number, entry in enumerate(entries):
        pod = pods.get(entry.uid or "")
        key: Hashable = number
        if pod and pod.uid != focus:
            text = entry.message.replace(pod.name, "").replace(pod.node or pod.name, "")
            text = text.replace(entry.uid or "", "")
            key = pod.attempt, entry.reason, re.sub(r"\b\d[\d.]*m?[smh]\w*", "", text)
        elif not pod and not entry.warning:
            key = entry.about, entry.reason, re.sub(r"[\w.]+-[\w.-]+", "", entry.message)
        if key not in folded:
            folded[key] = replace(entry)
            continue
        first = folded[key]
        if pod:
            first.pods += 1
        else:
            first.count += entry.count
        _fold(first, entry)
    return list(folded.values())
