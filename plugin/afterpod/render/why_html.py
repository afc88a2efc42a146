"""The answer to `why` as HTML: one file with no script and nothing to fetch, or a page of `ui`.

Both come from the same templates. `ui` gives them its own `frame`, and `links` to its other pages.
"""

import functools
import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import jinja2

from afterpod import __version__
from afterpod.causes import tone_of
from afterpod.history.messages import plural
from afterpod.query.model import Entry, Interval, LogTail, Overview, PodAnswer, Report
from afterpod.render import run_report, why_phrases
from afterpod.render.tables import age, clock
from afterpod.render.terminal import printable
from afterpod.runtime import times
from afterpod.runtime.credentials import masked

TEMPLATES = Path(__file__).with_name("templates")
MAX_LINE_CHARACTERS = 2000
MAX_TICKS = 8
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)


class Axis:
    def __init__(self, moments: list[str]) -> None:
        self._start = times.from_text(min(moments)) // times.SECOND
        self._length = times.from_text(max(moments)) // times.SECOND - self._start + 1

    def at(self, time: str) -> float:
        """Give the position of a time on the axis, in per cent."""
        seconds = times.from_text(time) / times.SECOND - self._start
        return round(min(max(100 * seconds / self._length, 0), 100), 3)

    def ticks(self) -> list[tuple[float, str]]:
        least = self._length / MAX_TICKS
        step = next((s for s in _TICK_SECONDS if s >= least), math.ceil(least / 86400) * 86400)
        seconds = range(math.ceil(self._start / step) * step, self._start + self._length, step)
        shown = slice(5, 16) if self._length > 86400 else slice(11, 16 if step >= 60 else 19)
        marks = [times.to_text(second * times.SECOND) for second in seconds]
        return [(self.at(mark), clock(mark)[shown]) for mark in marks]


class ContainerLog(NamedTuple):
    name: str
    lines: list[tuple[str, str]]
    is_truncated: bool


class Lane(NamedTuple):
    number: int
    pod: PodAnswer
    intervals: list[Interval]
    marks: list[Entry]
    logs: list[ContainerLog]


def _container_log(log: LogTail) -> ContainerLog:
    texts = (masked(why_phrases.as_shown(line.message)) for line in log.lines)
    lines = [
        (line.time[11:23], why_phrases.cut(text, MAX_LINE_CHARACTERS))
        for line, text in zip(log.lines, texts, strict=True)
    ]
    return ContainerLog(log.container, lines, log.is_truncated)


def _as_text(value: object) -> object:
    """Escape control and text-direction characters, which HTML escaping lets through."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return printable(value, keep_newlines=True)
    return "" if value is None else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    shared = {"text": why_phrases, "tone_of": tone_of, "clock": clock, "age": age, "plural": plural}
    environment.globals.update(shared, totals=run_report, now=times.now, version=__version__)
    return environment


def render(template: str, **values: object) -> str:
    defaults = {"frame": "file_frame.html", "links": None}
    return _environment().get_template(template).render(defaults | values)


def overview_html(overview: Overview, **page: object) -> str:
    failed = [row for row in overview.pods if row.has_failed]
    return render("overview.html", overview=overview, failed=failed, **page)


def as_html(
    report: Report,
    show_all: bool = False,
    show_last_lines: bool = False,
    template: str = "report.html",
    **page: object,
) -> str:
    """Render a report that has its pods' details."""
    answer, entries, details = report.answer, report.timeline, report.details
    now = times.now()
    marks = defaultdict(list)
    for entry in answer.timeline:
        marks[entry.uid or entry.about].append(entry)
    lanes = [
        Lane(number, pod, own.intervals, marks[pod.uid or ""], [*map(_container_log, own.logs)])
        for number, (pod, own) in enumerate(zip(answer.pods, details, strict=True))
    ]
    lanes.sort(key=lambda lane: why_phrases.by_place(lane.pod))
    moments = [time for lane in lanes for s in lane.intervals for time in (s.start, s.end)]
    moments += [entry.last or entry.time for entry in answer.timeline]
    moments += [entry.time for entry in answer.timeline]
    return render(
        template,
        answer=answer,
        entries=entries,
        notable=[entry for entry in entries if not entry.routine],
        lanes=lanes,
        failed_first=sorted(
            lanes, key=lambda x: (not x.pod.failed_first, not (x.pod.failed or x.pod.trouble))
        ),
        show_all=show_all,
        show_last_lines=show_last_lines or show_all,
        owners={e.about: marks[e.about] for e in answer.timeline if e.uid is None},
        focus=next((lane for lane in lanes[::-1] if lane.pod.uid == answer.focus), None),
        counts=Counter(pod.cause or pod.trouble or pod.phase for pod in answer.pods).most_common(),
        axis=Axis(moments or [now]),
        **page,
    )
