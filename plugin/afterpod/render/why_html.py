"""The answer to `why` as one HTML file, with no script and nothing to fetch."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import jinja2

from afterpod import __version__
from afterpod.query.archives import Archives
from afterpod.query.logs.merge import Selection
from afterpod.query.logs.partial_lines import tail
from afterpod.query.pods import ArchivedPod
from afterpod.query.why.answer import Answer
from afterpod.query.why.pod_summary import PodAnswer
from afterpod.query.why.timeline import Entry
from afterpod.query.workload_runs import WorkloadRun
from afterpod.render import why_text
from afterpod.render.tables import clock
from afterpod.render.terminal import printable
from afterpod.runtime import times

# Of each container. The file has to stay small enough to attach to a bug report.
LINES_IN_FOCUS = 2000
LINES_OF_OTHERS = 200
MAX_LINES_OF_OTHERS = 20_000  # in all
MAX_LINE_CHARACTERS = 2000
MAX_TICKS = 8
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)


class Axis:
    def __init__(self, moments: list[str]) -> None:
        self._start = times.from_text(min(moments)) // times.SECOND
        self._length = times.from_text(max(moments)) // times.SECOND - self._start + 1

    def at(self, time: str) -> float:
        """In per cent."""
        seconds = times.from_text(time) / times.SECOND - self._start
        return round(min(max(100 * seconds / self._length, 0), 100), 3)

    def ticks(self) -> list[tuple[float, str]]:
        least = self._length / MAX_TICKS
        step = next((s for s in _TICK_SECONDS if s >= least), math.ceil(least / 86400) * 86400)
        seconds = range(math.ceil(self._start / step) * step, self._start + self._length, step)
        shown = slice(5, 16) if self._length > 86400 else slice(11, 16 if step >= 60 else 19)
        marks = [times.to_text(second * times.SECOND) for second in seconds]
        return [(self.at(mark), clock(mark)[shown]) for mark in marks]


class Stretch(NamedTuple):
    style: str
    start: str
    end: str
    text: str


class ContainerLog(NamedTuple):
    name: str
    lines: list[tuple[str, str]]
    is_cut: bool


class Lane(NamedTuple):
    number: int
    pod: PodAnswer
    stretches: list[Stretch]
    marks: list[Entry]
    logs: list[ContainerLog]


def tone_of(cause: str | None) -> str:
    return {"succeeded": "good", None: "live", "deleted": "stopped"}.get(cause, "bad")


def _stretches(pod: ArchivedPod, told: PodAnswer, now: str) -> list[Stretch]:
    end = pod.last_active or now
    if not pod.is_watched:
        return [Stretch("queued", pod.created, end, "has lines, but no status")]
    placed = times.shifted(pod.created, told.queued_seconds or 0)
    stretches = [
        Stretch("starting", placed, end, "on its node"),
        Stretch("queued", pod.created, placed, "waiting for a node"),
    ]
    runs = {
        (c.name, c.restart or 0): c.started for s in pod.states for c in s.containers if c.started
    }
    runs |= {run: exited.started for run, exited in pod.exits.items() if exited.started}
    for run, started in runs.items():
        exited = pod.exits.get(run)
        text = exited.message if exited else f"container {run[0]} running"
        stretches.append(Stretch("running", started, (exited and exited.finished) or end, text))
    return stretches


def _logs(
    archives: Archives, run: WorkloadRun, focus: str | None
) -> dict[object, list[ContainerLog]]:
    others = [pod for pod in run.pods if pod.uid != focus]
    share = MAX_LINES_OF_OTHERS // max(sum(len(pod.containers) or 1 for pod in others), 1)
    logs: dict[object, list[ContainerLog]] = defaultdict(list)
    for pods, count in (
        ([pod for pod in run.pods if pod.uid == focus], LINES_IN_FOCUS),
        (others, min(share, LINES_OF_OTHERS)),
    ):
        lines = defaultdict(list)
        for line in tail(Selection(archives, run.catalog, pods), count + 1):
            text = why_text.cut(why_text.as_shown(line.message), MAX_LINE_CHARACTERS)
            lines[line.pod, line.uid, line.container or ""].append((line.time[11:23], text))
        for (name, uid, container), its in lines.items():
            is_cut = len(its) > count
            logs[name, uid].append(ContainerLog(container, its[is_cut:], is_cut))
    return logs


def _as_text(value: object) -> object:
    """Escaping keeps markup out. This keeps out the marks that reorder text."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return printable(value, keep_newlines=True)
    return "" if value is None else value


def as_html(archives: Archives, run: WorkloadRun, answer: Answer, entries: list[Entry]) -> str:
    now = times.now()
    logs = _logs(archives, run, answer.focus)
    marks = defaultdict(list)
    for entry in answer.timeline:
        marks[entry.uid or entry.about].append(entry)
    lanes = [
        Lane(
            number, told, _stretches(pod, told, now), marks[pod.uid or ""], logs[pod.name, pod.uid]
        )
        for number, (pod, told) in enumerate(zip(run.pods, answer.pods, strict=True))
    ]
    lanes.sort(key=lambda lane: why_text.by_place(lane.pod))
    moments = [time for lane in lanes for s in lane.stretches for time in (s.start, s.end)]
    moments += [entry.last or entry.time for entry in answer.timeline]
    moments += [entry.time for entry in answer.timeline]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("report.html").render(
        answer=answer,
        entries=entries,
        lanes=lanes,
        owners={e.about: marks[e.about] for e in answer.timeline if e.uid is None},
        focus=next((lane for lane in lanes[::-1] if lane.pod.uid == answer.focus), None),
        counts=Counter(pod.cause or pod.trouble or pod.phase for pod in answer.pods).most_common(),
        axis=Axis(moments or [now]),
        text=why_text,
        tone_of=tone_of,
        clock=clock,
        now=now,
        version=__version__,
    )
