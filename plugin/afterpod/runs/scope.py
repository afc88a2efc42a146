"""The filters that every query takes."""

import contextlib
import re
from dataclasses import dataclass
from typing import NamedTuple

from afterpod.history.objects import Selector
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.rows import OPEN, Row
from afterpod.runtime import times
from afterpod.runtime.settings import duration, namespace_name, setting

_DAY = re.compile(r"\d{4}-\d\d-\d\d")


class TimeRange(NamedTuple):
    first: str = "0"
    last: str = OPEN

    def overlaps(self, first: str, last: str) -> bool:
        return first <= self.last and self.first <= last

    def including(self, first: str, last: str) -> "TimeRange":
        return TimeRange(min(first, self.first), max(last, self.last))

    def widened(self, seconds: float) -> "TimeRange":
        """A time that is no valid one, in a damaged record, leaves its side open."""
        first, last = TimeRange()
        with contextlib.suppress(ValueError):
            first = times.shifted(self.first, -seconds)
        with contextlib.suppress(ValueError):
            last = times.shifted(self.last, seconds)
        return TimeRange(first, last)


ALWAYS = TimeRange()


def parse_time(text: str) -> str:
    """Parse a time, a UTC day, or an age such as 24h."""
    try:
        if _DAY.match(text):
            return times.normalized(f"{text}T00:00:00Z" if _DAY.fullmatch(text) else text)
        return times.shifted(times.now(), -duration(text))
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is neither an age such as 24h nor a time such as 2026-01-31T08:00:00Z"
        ) from None


def count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise ValueError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


@dataclass(frozen=True)
class Scope:
    namespace: tuple[str, ...] = setting(
        (), "Only this namespace; can be repeated.", "NAME", namespace_name, short="-n"
    )
    selector: Selector = setting(
        Selector(), "Only pods with these labels.", "LABELS", Selector.parse, short="-l"
    )
    since: str | None = setting(None, "Only from this age (24h) or time on.", "WHEN", parse_time)
    until: str | None = setting(None, "Only up to this age or time.", "WHEN", parse_time)
    node: str | None = setting(None, "Only pods on this node.", "NAME")
    cluster: str | None = setting(None, "Only records with this `cluster`.", "NAME")
    role: str | None = setting(None, "Only replicas with this role, such as worker.", "ROLE")
    index: int | None = setting(None, "Only the replica with this index.", "N", count)
    attempt: int | None = setting(None, "Only this attempt, as `why` numbers them.", "N", count)

    @property
    def period(self) -> TimeRange:
        return TimeRange(self.since or ALWAYS.first, self.until or ALWAYS.last)

    @property
    def filters_rows(self) -> bool:
        """Whether a filter is set for which the run table has no column."""
        return bool(self.selector) or (self.role, self.index, self.attempt) != (None, None, None)

    @property
    def filters_pods(self) -> bool:
        """Whether a filter is set that only a pod's own records can answer."""
        return self.node is not None or self.filters_rows

    def selects(self, pod: ArchivedPod | Row) -> bool:
        return (
            self.selector.matches(pod.labels)
            and self.node in (None, pod.node)
            and self.index in (None, pod.index)
            and self.attempt in (None, pod.attempt or 0)
            and (self.role is None or self.role.lower() == (pod.role or "").lower())
        )
