"""The short texts that `why` shows alike in a terminal and in HTML."""

from afterpod.causes import blame_text
from afterpod.history.messages import plural
from afterpod.query.model import (
    Answer,
    Change,
    ContainerAnswer,
    DiagnosisAnswer,
    Entry,
    FailureGroup,
    LastSuccess,
    MemoryUse,
    PodAnswer,
    Row,
    is_explained_by_log,
)
from afterpod.render.tables import clock
from afterpod.runtime import times
from afterpod.runtime.settings import size_text
from afterpod.runtime.terminal_text import last_frame, without_escapes

MAX_LINE_CHARACTERS = 400
NOTABLE_WAIT_SECONDS = 5
# As many hex digits of a digest as `docker images` shows, after "sha256:".
_DIGEST_CHARACTERS = 19


def status_of(answer: Answer) -> str:
    if answer.cause:
        return answer.cause
    if answer.pods and not any(pod.phase for pod in answer.pods):
        return "no status"
    return f"unfinished ({answer.trouble})" if answer.trouble else "unfinished"


def pod_status(pod: PodAnswer) -> str:
    return pod.cause or pod.trouble or pod.phase or "no status"


def as_shown(line: str) -> str:
    """A line as a terminal shows it: no colour codes, and only a progress bar's last frame."""
    return without_escapes(last_frame(line) if "\r" in line else line)


def cut(text: str, length: int = MAX_LINE_CHARACTERS) -> str:
    more = len(text) - length
    return f"{text[:length]}… (+{more:,} characters)" if more > 0 else text


def leading_error(answer: Answer) -> DiagnosisAnswer | None:
    """The diagnosis, unless Kubernetes' cause explains more or the target is still running well."""
    cause = answer.cause or answer.trouble
    is_running = cause is None and any(pod.phase for pod in answer.pods)
    return answer.diagnosis if is_explained_by_log(cause) and not is_running else None


def headline(answer: Answer) -> str:
    """The one line that best says why."""
    error = leading_error(answer)
    return cut(error.line) if error else answer.message


def reason_of(row: Row) -> str:
    """The headline for a row of `ls`."""
    is_explained = is_explained_by_log(row.cause or row.trouble)
    return row.diagnosis.line if row.diagnosis and is_explained else row.message


def spread(answer: Answer) -> str | None:
    """How many pods failed, if there is more than one failure that is no mere consequence."""
    reasons = [group for group in answer.groups if not group.is_consequence]
    failed = sum(group.count for group in reasons)
    if failed < 2:
        return None
    why = f"for {len(reasons)} different reasons" if len(reasons) > 1 else "all in the same way"
    return f"{failed:,} of {plural(len(answer.pods), 'pod')} failed, {why}."


def history_of(answer: Answer) -> str | None:
    """How often a CronJob fails, and with what."""
    if not ((history := answer.history) and history.failed and history.runs > 1):
        return None
    count = history.top_error_runs
    which = "" if count == history.failed else f", {count:,} of them"
    error = cut(history.top_error or "")
    return f"{history.failed:,} of {plural(history.runs, 'run')} failed{which} with: {error}"


def context_of(answer: Answer) -> list[str]:
    """The lines under the headline."""
    blame = answer.blame and f"{blame_text(answer.blame, answer.retryable)}."
    lines = answer.message if leading_error(answer) else None, spread(answer), *answer.notes, blame
    return list(filter(None, (*lines, history_of(answer))))


def source_of(pod: str | None, container: str | None, restart: int | None) -> str:
    return (f"{pod}/{container}" if container else str(pod)) + (
        f", run {restart + 1}" if restart else ""
    )


def group_text(group: FailureGroup) -> str:
    if not group.is_consequence:
        return "for example: " * group.has_variants + group.message
    return "(only lost contact with a peer)" if group.signature else "(deleted after the failure)"


def success_text(success: LastSuccess) -> str:
    when = f", {clock(success.ended)} UTC" if success.ended else ""
    return f"pod {success.pod}{when}"


def nothing_changed(success: LastSuccess) -> str:
    if success.compared_specs:
        return "Not its spec, labels or node. Masked values, Secrets and data are not compared."
    return "Not its images, resources, labels or node. Commands and data are not compared."


def change_cells(change: Change, answer: Answer) -> tuple[str, str, str]:
    """Name a change, and give its values before and after."""
    names = {"label": f"label {change.key}", "digest": "image digest", "spec": change.key}
    name = names.get(change.field)
    name = name or " ".join(filter(None, (change.key, change.field)))
    if change.field == "container":
        name += f" {change.container}"
    elif change.container and any(len(pod.containers) > 1 for pod in answer.pods):
        name += f" of {change.container}"
    length = _DIGEST_CHARACTERS if change.field == "digest" else None
    values = change.before, change.after
    before, after = ("(none)" if x is None else cut(x[:length]) for x in values)
    return name, before, after


def has_attempts(answer: Answer) -> bool:
    return any(pod.attempt for pod in answer.pods)


def failure_time(pod: PodAnswer) -> str | None:
    """When a pod went wrong. Exit hooks can keep it alive long after its error."""
    error = pod.diagnosis if is_explained_by_log(pod.cause or pod.trouble) else None
    return error.time if error else pod.failed


def remark_on(pod: PodAnswer, answer: Answer) -> str:
    """What sets a pod apart in the table of a workload's pods."""
    if pod.failed_first and sum(each.attempt == pod.attempt for each in answer.pods) > 1:
        return "<- failed first"
    return "lost a peer" if pod.diagnosis and pod.diagnosis.blames_peer else ""


def amounts(resources: dict[str, str] | None) -> str:
    return ",".join(f"{name}={amount}" for name, amount in (resources or {}).items())


def limits_of(container: ContainerAnswer) -> str:
    """The limits, with the memory use beside them. It is sampled, so it is a lower bound."""
    text, use = amounts(container.limits), container.memory
    if use:
        fits = f"; suggested limit {use.suggested_limit}" if use.suggested_limit else ""
        text += f" (working set at least {size_text(use.working_set_bytes)}{fits})"
    elif peak := container.peak_memory_bytes:
        text += f" (peak with the page cache {size_text(peak)})"
    return text.strip()


def curve_caption(name: str, use: MemoryUse) -> str:
    until = times.duration_text(use.curve[-1][0] if use.killed_at is None else use.killed_at)
    return (
        f"Working set of {name} over {until}, up to {size_text(use.working_set_bytes)}"
        + ("" if use.killed_at is None else ", until the OOM kill")
        + (f". Dashed: the limit, {size_text(use.limit_bytes)}." if use.limit_bytes else ".")
    )


def state_of(container: ContainerAnswer, pod: PodAnswer) -> str:
    if container.state == "running" and pod.ended:
        return "running when last seen"
    if container.state != "terminated" and pod.ended and not container.started:
        return "never started" + (f" ({container.reason})" if container.reason else "")
    if container.was_stopped:
        return "stopped with the pod"
    return container.reason or container.state or "not started"


def waits_of(pod: PodAnswer) -> str:
    parts = [
        f"{times.duration_text(seconds)} {what}"
        for seconds, what in ((pod.queued_seconds, "queued"), (pod.pulling_seconds, "pulling"))
        if seconds is not None
        and (seconds >= NOTABLE_WAIT_SECONDS or (what == "queued" and pod.cluster_load))
    ]
    if load := pod.cluster_load:
        counts = ", ".join(f"{count:,} {phase}" for phase, count in load.items())
        parts.append(f"watched pods while it waited: {counts}")
    return "; ".join(parts)


def facts(answer: Answer, pod: PodAnswer | None) -> list[tuple[str, str]]:
    rows: list[tuple[str, str | None]] = [("Cluster", answer.cluster)]
    rows.append(("Namespace", None if pod else answer.namespace))
    if pod:
        life = f"{clock(pod.created)} UTC"
        if pod.ended:
            lasted = times.duration_text(times.seconds_between(pod.created, pod.ended))
            life += f", ended {lasted} later"
        node = f" on node {pod.node}" if pod.node else ""
        rows += [
            (
                "Pod",
                f"{answer.namespace}/{pod.pod}{node}" + (f", uid {pod.uid}" if pod.uid else ""),
            ),
            ("Workload", pod.workload if pod.workload != answer.target else None),
            ("Created" if pod.phase else "First seen", life),
            ("Waited", waits_of(pod)),
            ("Deleted by", pod.deleted_by),
        ]
    return [(name, value) for name, value in rows if value]


def by_place(pod: PodAnswer) -> tuple[int, str, int]:
    return pod.attempt or 0, pod.role or "", pod.index or 0


def repeats_of(entry: Entry) -> str:
    if entry.count == 1 and entry.pods == 1:
        return ""
    seconds = times.seconds_between(entry.time, entry.last or entry.time)
    counted = f"x{entry.count}" if entry.pods == 1 else f"and {plural(entry.pods - 1, 'more pod')}"
    return f" ({counted}" + (f" over {times.duration_text(seconds)})" if seconds >= 1 else ")")


def time_of(entry: Entry, entries: list[Entry]) -> str:
    is_one_day = entries[0].time[:10] == entries[-1].time[:10]
    return entry.time[11:19] if is_one_day else clock(entry.time)


def subject_of(entry: Entry, answer: Answer) -> str:
    attempt = next((pod.attempt for pod in answer.pods if entry.uid and pod.uid == entry.uid), None)
    return entry.about + ("" if attempt is None or not has_attempts(answer) else f" #{attempt}")
