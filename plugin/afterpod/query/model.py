"""The requests and answers of the query service. Callers import their types from here.

They also travel to remote clients, so each is a dataclass or a Struct: see `remote/api_format.py`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from msgspec import Struct

from afterpod.archive.layout import Family
from afterpod.causes import Blame, Cause
from afterpod.query.logs.paging import LogPage, PageRequest
from afterpod.query.logs.partial_lines import stream_of
from afterpod.query.why.answer import Answer, ContainerAnswer, OtherRun, PodAnswer
from afterpod.query.why.bad_nodes import SuspectNode
from afterpod.query.why.changes import Change, LastSuccess
from afterpod.query.why.diagnoses import is_explained_by_log
from afterpod.query.why.groups import FailureGroup
from afterpod.query.why.memory_use import MemoryUse
from afterpod.query.why.timeline import Entry
from afterpod.records import Event, Gap, Log, Part
from afterpod.runs.rows import DiagnosisAnswer, ListPosition, Row, State
from afterpod.runs.scope import Scope, count, parse_time
from afterpod.runs.targets import Target
from afterpod.runs.totals import RunReport, Totals
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import duration, one_of, setting

__all__ = [
    "Answer",
    "Change",
    "Chunk",
    "ContainerAnswer",
    "DiagnosisAnswer",
    "Endings",
    "Entry",
    "FailureGroup",
    "ForbiddenError",
    "Interval",
    "LastSuccess",
    "ListOptions",
    "ListPosition",
    "LogBatch",
    "LogOptions",
    "LogPage",
    "LogResult",
    "LogTail",
    "MemoryUse",
    "NotFoundError",
    "OtherRun",
    "Overview",
    "PageRequest",
    "PodAnswer",
    "PodDetail",
    "PodRef",
    "Report",
    "ReportOptions",
    "Row",
    "RunReport",
    "Scope",
    "SuspectNode",
    "Target",
    "Totals",
    "WaitOptions",
    "WaitReason",
    "WaitResult",
    "WaitUpdate",
    "count",
    "is_explained_by_log",
    "parse_time",
    "stream_of",
]


class NotFoundError(AfterpodError):
    """Nothing in the archive matches the target."""


class ForbiddenError(AfterpodError):
    """The request names a namespace that the service is not bound to."""


class Interval(Struct):
    """A stage of a pod's life."""

    state: Literal["queued", "starting", "running"]
    start: str
    end: str
    text: str


class LogTail(Struct):
    container: str
    lines: list[Log]
    is_truncated: bool


class PodDetail(Struct):
    intervals: list[Interval]
    logs: list[LogTail]


class Report(Struct):
    """The result of `why`."""

    answer: Answer
    timeline: list[Entry]  # the answer's, with what many pods did alike merged into one entry
    details: list[PodDetail]  # one for each of the answer's pods, if they were asked for


@dataclass(frozen=True)
class Endings:
    """The filters of `ls` and `report` that go by a verdict."""

    failed: bool = setting(False, "Only what did not succeed, or is stuck or failing now.")
    state: str | None = setting(
        None,
        f"Only what is {', '.join(get_args(State))}, or has this cause.",
        "STATE",
        one_of(*dict.fromkeys(get_args(State) + get_args(Cause))),
    )
    blame: str | None = setting(
        None, f"Only this blame: {', '.join(get_args(Blame))}.", "WHO", one_of(*get_args(Blame))
    )


def grouping(text: str) -> str:
    if not re.fullmatch(r"workload|namespace|node|error|label:[A-Za-z0-9][\w./-]*", text, re.ASCII):
        raise ValueError(f"{text!r} is not workload, namespace, node, error or label:KEY")
    return text


@dataclass(frozen=True)
class ReportOptions(Endings):
    by: str = setting(
        "workload",
        "A row for each workload, namespace, node, error or label:KEY.",
        "WHAT",
        grouping,
    )
    limit: int | None = setting(None, "Only the N rows with the most failures.", "N", count)

    def __post_init__(self) -> None:
        grouping(self.by)  # a remote client's has passed no parser


@dataclass(frozen=True)
class ListOptions:
    only_failed: bool = False
    diagnose: bool = True  # which can mean reading logs
    state: str | None = None  # see `Endings`
    blame: str | None = None
    # The rest applies only without a target.
    only_pods: bool = False
    status: str | None = None  # a cause, or `unfinished`
    name: str | None = None
    series: tuple[str, ...] = ()  # see `Row.series`
    newest_first: bool = False
    after: ListPosition | None = None  # the `position` of the last row of the page before
    limit: int | None = None


class Overview(Part, kw_only=True):
    """The result of `why` for a node or a selector."""

    target: str
    node: str | None = None
    cause: Cause | None = None  # of the first group
    blame: Blame | None = None
    retryable: bool | None = None
    message: str
    diagnosis: DiagnosisAnswer | None = None  # of the first group's example
    groups: list[FailureGroup]
    suspect_nodes: list[SuspectNode] = []  # noqa: RUF012
    pods: list[Row]
    events: list[Event] = []  # noqa: RUF012
    notes: list[str] = []  # noqa: RUF012
    next_step: str | None = None


def _tail_count(text: str) -> int | None:
    return None if text == "-1" else count(text)  # as in kubectl, -1 means all lines


@dataclass(frozen=True)
class LogOptions:
    container: str | None = setting(None, "Only this container.", "NAME", short="-c")
    follow: bool = setting(False, "Keep printing new lines, also of new pods.", short="-f")
    previous: bool = setting(False, "Only each container's run before its last.", short="-p")
    failed: bool = setting(False, "Only pods that did not succeed, or are stuck or failing now.")
    tail: int | None = setting(None, "Only the last N lines of each container.", "N", _tail_count)
    grep: str | None = setting(None, "Only lines that match this regular expression.", "PATTERN")
    ignore_case: bool = setting(False, "With --grep: ignore case.", short="-i")
    context_lines: int = setting(0, "With --grep: N lines around each match.", "N", count, "-C")


class LogBatch(Struct):
    lines: Sequence[Log | None]  # None separates two matches whose contexts do not touch
    # Each after its pod's name and uid, where pods share a name.
    attempts: list[tuple[tuple[str | None, str | None], int]]
    # When following: what `resume` takes to continue after these lines. It is empty if it has not
    # changed, and None if only a later batch can say.
    cursor: str | None = ""


class LogResult(Struct):
    """The result of `logs`. All but `batches` describe the moment of the request."""

    batches: Iterator[LogBatch]  # when following: endless, with one at each poll, even if empty
    is_pod: bool  # the target names a pod, not a workload
    namespace: str  # of the target's newest run
    other_run_count: int  # older runs of the workload, which are left out
    pod_namespaces: set[str]
    pod_count: int
    container_count: int  # of those that have run or still can, where 2 means several
    gaps: list[Gap]  # that may have cost some of these lines


@dataclass(frozen=True)
class WaitOptions:
    timeout: float | None = setting(
        None, "Give up after this long; 0 checks once. [default: never]", "TIME", duration
    )
    settle: float = setting(
        15.0,
        "How long to allow for a retry when the owner's state is unknown. [default: 15s]",
        "TIME",
        duration,
    )
    fail_when_stuck: float | None = setting(
        None, "Fail once it has been unable to start or finish for this long.", "TIME", duration
    )


WaitReason = Literal["ended", "stuck", "archived", "never-archived", "timeout"]


class WaitResult(Struct):
    reason: WaitReason
    report: Report | None  # None if the target never appeared
    detail: str  # what is still missing

    def problem(self, target: Target) -> str | None:
        """Say why the wait did not reach its goal."""
        if self.reason == "timeout":
            return f"timed out waiting for {target}{f': {self.detail}' if self.detail else ''}"
        if self.reason == "stuck":
            return f"{target} has been stuck for {self.detail}"
        if self.reason == "never-archived":
            return f"the logs of {target} can never be proven complete: {self.detail}"
        return None


class WaitUpdate(Struct):
    events: list[Event]  # new since the previous update
    result: WaitResult | None = None  # only in the last update


class PodRef(Struct, frozen=True, array_like=True):
    node: str
    namespace: str
    name: str
    uid: str


class Chunk(Struct):
    """Whole lines in the archive's format, for a copy of it elsewhere."""

    folder: str
    family: Family
    text: str
    cursor: str | None = ""  # as in a `LogBatch`
