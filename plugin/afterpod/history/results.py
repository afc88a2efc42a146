"""Reads a job's result from its pod's log, for systems whose pods end alike whatever it did.

A `ResultRule` says which pods those are, and which lines mean what.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from afterpod.causes import Cause, Subcause
from afterpod.history.objects import Selector
from afterpod.history.systems import SYSTEMS, clearml, kubernetes
from afterpod.records import Container, Log, Outcome, Pod, ResultKind, ResultRule
from afterpod.runtime.settings import regular_expression
from afterpod.runtime.terminal_text import without_escapes

# How long after a pod's end its last lines may still be on their way to the archive.
LATE_LINES_SECONDS = 60
# Bounds the time that a pattern takes on a very long line.
SEARCHED_CHARACTERS = 4000

INCONCLUSIVE = ("unfinished", "unknown")
BUILT_IN = tuple(rule for system in SYSTEMS for rule in system.results)
# Linux's numbers, whatever system a sentence is made on. A status is minus the number.
SIGNALS = {4: "ILL", 6: "ABRT", 7: "BUS", 8: "FPE", 9: "KILL", 11: "SEGV", 15: "TERM"}
_KILLED = (-9, 137, 247)
_STATUS = re.compile(r"-?[0-9]{1,9}")


class TaskResult(NamedTuple):
    kind: ResultKind
    status: int | None = None
    quote: str | None = None
    line: Log | None = None  # None once the log has expired


def _levels(rule: ResultRule) -> list[dict[str, ResultKind]]:
    return rule.lines if isinstance(rule.lines, list) else [rule.lines]


def check(rule: ResultRule) -> None:
    """Raises ValueError with a message for the user."""
    selectors = [rule.workload, rule.pod, rule.container]
    if not (any(selectors) or rule.label):
        raise ValueError("it needs `workload`, `pod`, `label` or `container` to choose its pods")
    Selector.parse(rule.label or "")
    for pattern in filter(None, selectors):
        regular_expression(pattern)
    for pattern, kind in (each for level in _levels(rule) for each in level.items()):
        if "status" not in regular_expression(pattern).groupindex and kind == "status":
            raise ValueError(rf"{pattern!r} needs a group such as (?P<status>\d+)")


def containers_of(rule: ResultRule, containers: list[Container]) -> list[Container]:
    """Those whose logs are searched. The first does the work."""
    mains = [container for container in containers if container.type == "main"]
    if rule.container:
        return [each for each in mains if re.fullmatch(rule.container, each.name)]
    return [c for c in mains if not re.fullmatch(kubernetes.COMMON_HELPERS, c.name)][:1]


def first_rule(rules: Iterable[ResultRule], pod: Pod) -> ResultRule | None:
    """The first rule that chooses the pod, going by the pod's first record."""
    for rule in rules:
        if (
            (not rule.workload or re.fullmatch(rule.workload, pod.workload or ""))
            and (not rule.pod or re.fullmatch(rule.pod, pod.pod or ""))
            and (not rule.label or Selector.parse(rule.label).matches(pod.labels))
            and containers_of(rule, pod.containers)
        ):
            return rule
    return None


def rule_of(pod: Pod) -> ResultRule | None:
    """A user's rule travels in the pod's first record, since queries have no config file."""
    if pod.result_rule:
        try:
            check(pod.result_rule)
        except ValueError:  # the record was damaged, or sent by something else
            return None
    return first_rule([pod.result_rule] if pod.result_rule else BUILT_IN, pod)


def rule_of_workload(workload: str) -> ResultRule | None:
    """For a workload whose pods were not seen."""
    return next((r for r in BUILT_IN if r.workload and re.fullmatch(r.workload, workload)), None)


def _matches(
    level: dict[str, ResultKind], lines: Sequence[Log], workload: str
) -> Iterator[tuple[tuple[str, int, int], TaskResult]]:
    """Yields the results in one container's lines, each with a key that is highest for the last."""
    texts = [without_escapes(line.message[:SEARCHED_CHARACTERS]) for line in lines]
    text, ends = "\n".join(texts), list(accumulate(len(each) + 1 for each in texts))
    for order, (pattern, kind) in enumerate(level.items()):
        for match in re.finditer(pattern, text, re.MULTILINE):
            groups = match.groupdict()
            digits = groups.get("status") or ""
            status = int(digits) if _STATUS.fullmatch(digits) else None
            is_own = (groups.get("name") or "").lower() in workload
            if is_own and (kind != "status" or status is not None):
                at = bisect_right(ends, match.start())
                result = TaskResult(kind, status, match[0].strip(' -"'), lines[at])
                yield (lines[at].time, at, -order), result


def read_result(
    rule: ResultRule, containers: list[Container], workload: str | None, lines: Iterable[Log]
) -> TaskResult | None:
    """The last line that matches a pattern of the first level that any line matches."""
    names = {None, *(container.name for container in containers_of(rule, containers))}
    own = sorted((x for x in lines if x.container in names), key=lambda x: x.container or "")
    logs = [list(log) for _, log in groupby(own, lambda line: line.container)]
    for level in _levels(rule):
        if found := [each for log in logs for each in _matches(level, log, workload or "")]:
            return max(found, key=lambda each: each[0])[1]
    return None


def stored_results(outcome: Outcome) -> dict[str, TaskResult]:
    """The results by pod uid, which stand in for logs that have expired."""
    statuses = outcome.task_statuses
    # Earlier releases kept only ClearML's statuses.
    kinds: dict[str, ResultKind] = outcome.task_results or {
        uid: "deleted" if status in clearml.INTERRUPTED else "status"
        for uid, status in statuses.items()
    }
    return {uid: TaskResult(kind, statuses.get(uid)) for uid, kind in kinds.items()}


def ending_of(
    result: TaskResult | None, was_oom_killed: bool
) -> tuple[Cause, Subcause | None, str | None]:
    """The cause, the subcause and the quotation for a result, or for the lack of one."""
    kind, status, quote, _ = result or TaskResult("unknown")
    if status is not None:
        signal = SIGNALS.get(-status)
        quote = f"exit status {status}" + (f" (SIG{signal})" if signal else "")
    if kind == "succeeded" or (kind, status) == ("status", 0):
        return "succeeded", "child-oom-ignored" if was_oom_killed else None, None
    if kind == "deleted":
        return "deleted", "task-aborted", None
    if kind == "deadline":
        return "deadline", "task-timed-out", quote
    if kind in INCONCLUSIVE and was_oom_killed:
        return "oom-killed", "task-oom-unconfirmed", None
    if kind in INCONCLUSIVE:
        return "unknown", "task-unconfirmed", None
    if was_oom_killed:
        return "oom-killed", "task-oom" if status in _KILLED else "task-child-oom", quote
    if status in _KILLED:
        return "killed", "task-killed", quote
    return "error", "task-failed", quote
