"""The tables of pods and of containers in the text of `why`."""

from collections import Counter

from afterpod.query.model import Answer, PodAnswer
from afterpod.render.tables import Cell, Styled, colour_of, table
from afterpod.render.terminal import printable
from afterpod.render.why_phrases import (
    amounts,
    as_shown,
    by_place,
    cut,
    failure_time,
    has_attempts,
    limits_of,
    pod_status,
    remark_on,
    state_of,
)

# A longer table is cut to FEW_PODS, since the failure groups then say more.
MAX_PODS = 8
FEW_PODS = 5
MAX_MESSAGE_LINES = 5

LOGS_COLOURS = {"complete": "green", "incomplete": "red"}


def _pod_row(answer: Answer, pod: PodAnswer) -> list[Cell]:
    codes = [c.exit_code for c in pod.containers if c.exit_code is not None and c.type != "sidecar"]
    when = failure_time(pod) or pod.ended
    return [
        pod.attempt if has_attempts(answer) else None,
        pod.role,
        pod.index,
        pod.pod,
        Styled(pod_status(pod), colour_of(pod.cause or pod.trouble)),
        max(codes, default=None),
        when and when[11:19],
        pod.node,
        Styled(pod.logs, LOGS_COLOURS.get(pod.logs)),
        Styled(remark_on(pod, answer), "red" if pod.failed_first else "dim"),
    ]


def _most_relevant_first(answer: Answer) -> list[PodAnswer]:
    """Put failed pods before healthy ones, and take one of each kind of failure in turn."""
    group_of = {uid: number for number, group in enumerate(answer.groups) for uid in group.uids}
    turns: Counter[object] = Counter()
    ranks = {}
    for pod in sorted(answer.pods, key=lambda pod: (not pod.failed_first, pod.failed or "9")):
        kind = group_of.get(pod.uid or ""), pod_status(pod)
        turns[kind] += 1
        is_healthy = not pod.trouble and pod.cause in (None, "succeeded")
        ranks[id(pod)] = is_healthy, pod.uid != answer.focus, turns[kind], not pod.failed_first
    return sorted(answer.pods, key=lambda pod: ranks[id(pod)])


def pod_lines(answer: Answer, show_all: bool) -> list[str]:
    ranked = _most_relevant_first(answer)
    count = len(ranked) if show_all or len(ranked) <= MAX_PODS else FEW_PODS
    shown = set(map(id, ranked[:count]))
    pods = sorted((pod for pod in answer.pods if id(pod) in shown), key=by_place)
    header = "ATTEMPT", "ROLE", "INDEX", "POD", "CAUSE", "EXIT", "AT", "NODE", "LOGS", ""
    lines = table(header, [_pod_row(answer, pod) for pod in pods], blank="")
    if rest := Counter(map(pod_status, ranked[count:])):
        counts = ", ".join(f"{number:,} {status}" for status, number in rest.most_common())
        lines.append(printable(f"and {rest.total():,} more: {counts}"))
    return lines


def container_lines(pod: PodAnswer) -> list[str]:
    rows: list[list[Cell]] = [
        [
            container.name + ("" if container.type == "main" else f" ({container.type})"),
            state_of(container, pod),
            container.exit_code,
            container.restarts or None,
            amounts(container.requests),
            limits_of(container),
            container.image,
        ]
        for container in pod.containers
    ]
    header = "NAME", "STATE", "EXIT", "RESTARTS", "REQUESTS", "LIMITS", "IMAGE"
    return table(header, rows) if rows else []


def container_summary(pod: PodAnswer) -> str:
    """The table's content in one line, for a pod with one container."""
    container = pod.containers[0]
    code = "" if container.exit_code is None else f" (exit {container.exit_code})"
    parts = [
        f"{container.name}: {state_of(container, pod)}{code}",
        container.restarts and f"restarts {container.restarts}",
        container.image and f"image {container.image}",
        container.requests and f"requests {amounts(container.requests)}",
        ("limits " if container.limits else "") + limits_of(container),
    ]
    return "; ".join(part for part in parts if isinstance(part, str) and part)


def termination_lines(pod: PodAnswer, shown: list[str]) -> list[str]:
    """The termination messages, but for those that only repeat lines that are shown anyway."""
    lines = []
    known = {line.strip() for line in shown}
    for container in pod.containers:
        message = (container.termination_message or "").strip().split("\n")[-MAX_MESSAGE_LINES:]
        if any(message) and not known.issuperset(line.strip() for line in message):
            lines.append(printable(f"Termination message of {container.name}:"))
            lines += [f"  {printable(cut(as_shown(line)))}" for line in message]
    return lines
