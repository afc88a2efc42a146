"""The answer to `why` as text."""

from collections import Counter
from collections.abc import Iterator

from afterpod.history.messages import plural
from afterpod.query.model import Answer, ContainerAnswer, Entry, PodAnswer, without_escapes
from afterpod.render.tables import Cell, Styled, clock, colour_of, paint, table
from afterpod.render.terminal import printable
from afterpod.runtime import times

# What fits on a few screens. JSON and HTML have it all.
MAX_PODS_OF_AN_ATTEMPT = 12
MAX_TIMELINE_ROWS = 60
MAX_LINE_CHARACTERS = 400
MAX_MESSAGE_LINES = 5

_LOGS_COLOURS = {"complete": "green", "incomplete": "red"}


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
    return without_escapes(line).rstrip("\r").rpartition("\r")[2]


def cut(text: str, length: int = MAX_LINE_CHARACTERS) -> str:
    more = len(text) - length
    return f"{text[:length]}… (+{more:,} characters)" if more > 0 else text


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", paint(title, "bold"), *(f"  {line}" for line in lines)] if lines else []


def amounts(resources: dict[str, str] | None) -> str:
    return ",".join(f"{name}={amount}" for name, amount in (resources or {}).items())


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
        if seconds is not None and (seconds >= 1 or (what == "queued" and pod.cluster_load))
    ]
    if load := pod.cluster_load:
        counts = ", ".join(f"{count:,} {phase}" for phase, count in load.items())
        parts.append(f"watched pods while it waited: {counts}")
    return "; ".join(parts)


def facts(answer: Answer, pod: PodAnswer | None) -> list[tuple[str, str]]:
    rows: list[tuple[str, str | None]] = [("Namespace", answer.namespace)]
    rows.append(("Cluster", answer.cluster))
    if pod:
        life = f"{clock(pod.created)} UTC"
        if pod.ended:
            lasted = times.duration_text(times.seconds_between(pod.created, pod.ended))
            life += f", ended {lasted} later"
        rows += [
            ("Pod", pod.pod + (f" (uid {pod.uid})" if pod.uid else "")),
            ("Workload", pod.workload if pod.workload != answer.target else None),
            ("Node", pod.node),
            ("Created" if pod.phase else "First seen", life),
            ("Waited", waits_of(pod)),
            ("Deleted by", pod.deleted_by),
        ]
    return [(name, value) for name, value in rows if value]


def _pod_row(answer: Answer, pod: PodAnswer) -> list[Cell]:
    is_first = pod.failed_first and sum(p.attempt == pod.attempt for p in answer.pods) > 1
    codes = [c.exit_code for c in pod.containers if c.exit_code is not None and c.type != "sidecar"]
    when = pod.failed or pod.ended
    return [
        pod.attempt,
        pod.role,
        pod.index,
        pod.pod,
        Styled(pod_status(pod), colour_of(pod.cause or pod.trouble)),
        max(codes, default=None),
        when and when[11:19],
        pod.node,
        Styled(pod.logs, _LOGS_COLOURS.get(pod.logs)),
        Styled("<- failed first" if is_first else "", "red"),
    ]


def by_place(pod: PodAnswer) -> tuple[int, str, int]:
    return pod.attempt or 0, pod.role or "", pod.index or 0


def _most_relevant_first(pods: list[PodAnswer], focus: str | None) -> list[PodAnswer]:
    """Takes the earliest pod of each cause in turn, so a common cause cannot hide a rare one."""
    turns: Counter[str] = Counter()
    ranks = {}
    for pod in sorted(pods, key=lambda pod: pod.failed or "9"):
        turns[pod_status(pod)] += 1
        ranks[id(pod)] = 0 if pod.failed_first or pod.uid == focus else turns[pod_status(pod)]
    return sorted(pods, key=lambda pod: ranks[id(pod)])


def _pods(answer: Answer) -> list[str]:
    shown: list[PodAnswer] = []
    left_out = []
    for attempt in sorted({pod.attempt or 0 for pod in answer.pods}):
        pods = [pod for pod in answer.pods if (pod.attempt or 0) == attempt]
        pods = _most_relevant_first(pods, answer.focus)
        shown += pods[:MAX_PODS_OF_AN_ATTEMPT]
        if rest := Counter(pod_status(p) for p in pods[MAX_PODS_OF_AN_ATTEMPT:]):
            where = f" in attempt {attempt}" if pods[0].attempt is not None else ""
            counts = ", ".join(f"{count} {cause}" for cause, count in rest.most_common())
            left_out.append(printable(f"and {rest.total()} more{where}: {counts}"))
    order = {id(pod): number for number, pod in enumerate(answer.pods)}
    shown.sort(key=lambda pod: (by_place(pod), order[id(pod)]))
    header = "ATTEMPT", "ROLE", "INDEX", "POD", "CAUSE", "EXIT", "AT", "NODE", "LOGS", ""
    rows = table(header, [_pod_row(answer, pod) for pod in shown], blank="")
    return [
        *rows,
        *left_out,
        *([f"All of them: `ls {printable(answer.target)}`, or -o html"] * bool(left_out)),
    ]


def _containers(pod: PodAnswer) -> list[str]:
    rows: list[list[Cell]] = [
        [
            container.name + ("" if container.type == "main" else f" ({container.type})"),
            state_of(container, pod),
            container.exit_code,
            container.restarts or None,
            amounts(container.requests),
            amounts(container.limits),
            container.image,
        ]
        for container in pod.containers
    ]
    if not rows:
        return []
    lines = table(("NAME", "STATE", "EXIT", "RESTARTS", "REQUESTS", "LIMITS", "IMAGE"), rows)
    for container in pod.containers:
        message = (container.termination_message or "").strip().split("\n")[-MAX_MESSAGE_LINES:]
        if any(message):
            lines.append(printable(f"Termination message of {container.name}:"))
            lines += [f"  {printable(cut(as_shown(line)))}" for line in message]
    return lines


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
    return entry.about + ("" if attempt is None else f" #{attempt}")


def _timeline(answer: Answer, entries: list[Entry]) -> list[str]:
    hidden = len(entries) - MAX_TIMELINE_ROWS
    if hidden > 0:
        ranked = sorted(entries, key=lambda e: (e.uid != answer.focus, not e.warning))
        kept = set(map(id, ranked[:MAX_TIMELINE_ROWS]))
        entries = [entry for entry in entries if id(entry) in kept]
    has_subjects = len({(entry.about, entry.uid) for entry in entries}) > 1
    rows: list[list[Cell]] = [
        [
            Styled(time_of(entry, entries), "dim"),
            subject_of(entry, answer) if has_subjects else None,
            Styled(entry.reason, "red" if entry.warning else None),
            cut(entry.message) + repeats_of(entry),
        ]
        for entry in entries
    ]
    more = [f"and {hidden} more: see `events`, or -o html"] if hidden > 0 else []
    return [*table(("",) * 4, rows), *more]


def _logs(answer: Answer) -> Iterator[str]:
    statuses = Counter(pod.logs for pod in answer.pods)
    for status, count in statuses.most_common():
        pod = next(pod for pod in answer.pods if pod.logs == status)
        which = "" if len(answer.pods) == 1 else f" for {plural(count, 'pod')}"
        is_shared = len({each.logs_detail for each in answer.pods if each.logs == status}) == 1
        if status == "complete" and count > 1:
            detail = "every container's log was read to its end"
        else:
            detail = pod.logs_detail if is_shared else f"{pod.pod}: {pod.logs_detail}"
        yield paint(status, _LOGS_COLOURS.get(status)) + printable(f"{which}: {detail}")


def other_runs(answer: Answer) -> list[str]:
    rows: list[list[Cell]] = [
        [clock(run.began), run.cluster, run.namespace, run.cause or "unfinished", run.uid]
        for run in answer.other_runs
    ]
    more = answer.other_run_count - len(rows)
    lines = table(("BEGAN", "CLUSTER", "NAMESPACE", "CAUSE", "UID"), rows) if rows else []
    return [*lines, *([f"and {more} more"] if more else [])]


def as_text(answer: Answer, entries: list[Entry]) -> str:
    """`entries` is the timeline, folded across pods."""
    focus = next((pod for pod in answer.pods[::-1] if pod.uid == answer.focus), None)
    status = paint(status_of(answer), colour_of(answer.cause or answer.trouble))
    lines = [f"{paint(answer.target, 'bold')}: {status}: {printable(answer.message)}", ""]
    lines += table(("", ""), [(Styled(f"{n}:", "bold"), v) for n, v in facts(answer, focus)])
    if len(answer.pods) > 1 or (answer.pods and not answer.target.startswith("pod/")):
        lines += _section("Pods", _pods(answer))
    if focus:
        whose = f" of {focus.pod}" if len(answer.pods) > 1 else ""
        lines += _section(f"Containers{whose}", _containers(focus))
    lines += _section("Timeline (UTC)", _timeline(answer, entries))
    if last := answer.last_lines:
        run = f", run {last.restart + 1}" if last.restart else ""
        title = f"Last lines of {last.pod}/{last.container or '?'}{run}"
        lines += _section(title, [printable(cut(as_shown(line))) for line in last.lines])
    logs = list(_logs(answer))
    if focus and focus.logs != "none" and not answer.last_lines:
        logs.append(printable(f"The archive has no line of {focus.pod} to show."))
    lines += _section("Logs", logs)
    lines += _section("Notes", [printable(cut(note)) for note in answer.notes])
    lines += _section(
        "Other runs of this name (select one by its uid, or with -n)", other_runs(answer)
    )
    steps = [answer.next_step, answer.command and f"Full log: {answer.command}"]
    lines += _section("Next", [printable(step) for step in steps if step])
    return "\n".join(lines) + "\n"
