"""The log view: pages of lines around a position, followed lines, and the download."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from afterpod.history.messages import plural
from afterpod.query.model import DiagnosisAnswer, LogOptions, LogPage, PageRequest, Target
from afterpod.query.service import QueryService
from afterpod.records import Log
from afterpod.render import why_phrases
from afterpod.render.log_lines import LineFormat, LineFormatter
from afterpod.render.tables import clock
from afterpod.runtime import times
from afterpod.server.ui.found_runs import FoundRun, find_pod
from afterpod.server.ui.shown_lines import ShownLine, TextSearch, checksum
from afterpod.server.ui.typed_times import time_in_log, typed_time
from afterpod.server.ui.urls import Parameters, url

PAGE_LINES = 500
MIN_FOLLOWED_TAIL = 5  # lines of each container
FOLLOWED_LINES = 2000  # after which an answer ends, and the browser asks again at once
SCANNED_LINES = 5000  # at a time, for one line among many of the same time


class LogView:
    """One run's log, narrowed by `pod`, `container` and the search `q`.

    Its position is `at` (a cursor, `start` or `end`), `time`, or the page `before` or `after` a
    cursor. With none it is the error, or else the end; a search begins at the start.
    """

    def __init__(self, service: QueryService, parameters: Parameters, run: FoundRun) -> None:
        self._service, self._parameters = service, parameters
        self.answer, self.links = run.report.answer, run.links
        self.pod = find_pod(self.answer, parameters["pod"])
        self.pods = [self.pod] if self.pod else self.answer.pods
        self._target = Target(self.pod.uid or self.pod.pod) if self.pod else run.target
        self._scope = self.links.scope
        self.choices = sorted(self.answer.pods, key=why_phrases.by_place)
        self.containers = sorted({each.name for pod in self.pods for each in pod.containers})
        self.container = parameters["container"] or None
        self.search = TextSearch(parameters)
        self.is_following = bool(parameters["follow"])
        self._selection = self.links.parameters | parameters.only("pod", "container")
        names = Counter(pod.pod for pod in self.pods)
        self._attempts = {pod.uid: pod.attempt for pod in self.pods if names[pod.pod] > 1}

    def href(self, **position: object) -> str:
        return url("/logs", **self._selection, **self.search.parameters, **position)

    def href_without_search(self, path: str = "/logs", **position: object) -> str:
        return url(path, **self._selection, **position)

    @property
    def error(self) -> DiagnosisAnswer | None:
        error = (self.pod or self.answer).diagnosis
        return error if error and self.container in (None, error.container) else None

    @property
    def loss(self) -> str | None:
        if not (pods := [pod for pod in self.pods if pod.logs == "incomplete"]):
            return None
        others = f" and {plural(len(pods) - 1, 'other pod')}" if pods[1:] else ""
        return f"Lines may be missing from {pods[0].pod}{others}: {pods[0].logs_detail}."

    def _parse_time(self, text: str) -> str:
        """`near` is the time of a line on the screen."""
        first = min((pod.created for pod in self.pods), default=times.now())
        last = max((pod.ended or times.now() for pod in self.pods), default=first)
        near = self._parameters.parsed("near", typed_time) or first
        return time_in_log(text, near, lambda time: first[:16] <= time[:16] <= last[:16])

    def _request(self) -> PageRequest:
        given, half = self._parameters, PAGE_LINES // 2
        if given["before"]:
            return PageRequest(cursor=given["before"], before=PAGE_LINES, after=0)
        if given["after"]:
            return PageRequest(cursor=given["after"], after=PAGE_LINES)
        if time := given.parsed("time", self._parse_time):
            cursor = given["line"] and self._find(time, lambda x: checksum(x) == given["line"])
            return PageRequest(cursor or None, time, before=half, after=half)
        at = given["at"] or ("start" if self.search.text else "")
        if at == "start":
            return PageRequest(after=PAGE_LINES)
        if at and at != "end":
            return PageRequest(cursor=at, before=half, after=half)
        if not at and self.error:
            return PageRequest(time=self.error.time, before=half, after=half)
        failures = (pod.failed for pod in self.pods if pod.uid == self.answer.focus)
        if not at and (time := next(failures, None)):
            return PageRequest(time=time, before=half, after=half)
        return PageRequest(at_end=True, before=PAGE_LINES, after=0)

    def _find(self, time: str, is_wanted: Callable[[Log], bool]) -> str | None:
        """Give the cursor of a line. Lines that were printed together can share their time."""
        scope, options = replace(self._scope, until=time), LogOptions(container=self.container)
        request = PageRequest(time=time, after=SCANNED_LINES)
        while True:
            page = self._service.log_page(self._target, scope, options, request)
            found = (at for x, at in zip(page.lines, page.cursors, strict=True) if is_wanted(x))
            if (cursor := next(found, None)) or not page.has_later:
                return cursor
            request = replace(request, cursor=page.end)

    def _has_time_of_error(self, line: Log) -> bool:
        error, own = self.error, (line.time, line.pod, line.container)
        return error is not None and own == (error.time, error.pod, error.container)

    def _is_error(self, line: Log) -> bool:
        if not (self.error and self._has_time_of_error(line)):
            return False
        return self.error.line[:80] in why_phrases.as_shown(line.message)

    def _source(self, line: Log) -> str:
        names_pods = len(self.pods) > 1 or (self.is_following and not self.pod)
        names = [line.pod] * names_pods
        names += [line.container] * (len(self.containers) > 1 and not self.container)
        attempt = self._attempts.get(line.uid)
        source = "/".join(filter(None, names)) + ("" if attempt is None else f" #{attempt}")
        return f"{source} run {line.restart + 1}" if line.restart else source

    def _shown(self, records: Sequence[Log], hrefs: list[str], anchor: int = -1) -> list[ShownLine]:
        errors = [at for at, record in enumerate(records) if self._is_error(record)]
        if not (errors or self.search.text or self._parameters.only("before", "after", "follow")):
            # The diagnosis can quote a line in other words, as when it masks a secret.
            errors = [at for at, record in enumerate(records) if self._has_time_of_error(record)]
            errors *= len(errors) == 1
        parts = self.search.parts
        return [
            ShownLine(x, parts(x.message), href, self._source(x), at in errors, at == anchor)
            for at, (x, href) in enumerate(zip(records, hrefs, strict=True))
        ]

    def _outside(self, time: str | None, page: LogPage) -> str | None:
        """Say so if the time that was asked for is not within the log."""
        if not (time and page.lines and self._parameters["time"]) or self.search.text:
            return None
        first, last = page.lines[0].time, page.lines[-1].time
        if not page.has_earlier and time[:19] < first[:19]:
            return f"{clock(time)} is before the first line, at {clock(first)} UTC."
        if not page.has_later and time > last:
            return f"{clock(time)} is after the last line, at {clock(last)} UTC."
        return None

    def page_values(self) -> dict[str, object]:
        """Read the page at the URL's position, as values for the templates."""
        if self.is_following:
            return self._followed_values()
        request, options = self._request(), self.search.options(self.container)
        read = partial(self._service.log_page, self._target, self._scope, options)
        page: LogPage = read(request)
        seeks_error = self.error and not self._parameters["time"]
        if seeks_error and request.time and page.has_later and page.lines[-1].time == request.time:
            page = read(replace(request, cursor=self._find(request.time, self._is_error)))
        is_chosen = bool(request.before and request.after and self._parameters.only("at", "time"))
        hrefs = [self.href_without_search(at=cursor) for cursor in page.cursors]
        lines = self._shown(page.lines, hrefs, page.anchor if is_chosen else -1)
        opens_at = "end" if not request.after else "start" if not request.before else page.anchor
        if not is_chosen and isinstance(opens_at, int):
            opens_at = next((at for at, line in enumerate(lines) if line.is_error), opens_at)
        return {
            "lines": lines,
            "page": page,
            "opens_at": "end" if opens_at == len(lines) else opens_at,
            "outside": self._outside(request.time, page),
        }

    def _followed_values(self) -> dict[str, object]:
        """Read the latest lines, or those after `resume`.

        The browser polls, since it has only six connections for all its tabs of a site.
        """
        tail = max(PAGE_LINES // max(len(self.pods), 1), MIN_FOLLOWED_TAIL)
        options = replace(self.search.options(self.container), follow=True)
        options = options if self.search.text else replace(options, tail=tail)
        resume, cursor = self._parameters["resume"] or None, None
        batches = self._service.logs(self._target, self._scope, options, resume).batches
        records: list[Log] = []
        with closing(batches):  # type: ignore[type-var]
            for batch in batches:
                records += filter(None, batch.lines)
                cursor = cursor if batch.cursor == "" else batch.cursor
                if cursor and (len(records) >= FOLLOWED_LINES or not (batch.lines or batch.cursor)):
                    break
        hrefs = [self.href_without_search(time=x.time, line=checksum(x)) for x in records]
        return {
            "lines": self._shown(records, hrefs),
            "page": None,
            "opens_at": "end",
            "resume": self.href(follow=1, resume=cursor),
            "is_behind": len(records) >= FOLLOWED_LINES,
        }

    def download(self, warnings: list[str]) -> tuple[str, Generator[str, None, None]]:
        """Give a file name, and the whole log as `afterpod logs` prints it.

        `warnings` can grow while the log is read. They end the file, which has no other place.
        """
        options = LogOptions(container=self.container)
        result = self._service.logs(self._target, self._scope, options)
        formatter = LineFormatter(
            LineFormat(), result, True, self._scope, options, is_for_file=True
        )
        warnings += filter(None, [self.loss])

        def text() -> Generator[str, None, None]:
            with closing(result.batches):  # type: ignore[type-var]
                yield from map(formatter.text, result.batches)
            yield formatter.ending()
            if notes := "".join(f"[afterpod] {each}\n" for each in dict.fromkeys(warnings)):
                yield f"\n[afterpod] This log may be incomplete.\n{notes}"

        names = self.pod.pod if self.pod else self.answer.target, self.container
        name = re.sub(r"[^A-Za-z0-9.-]", "-", "-".join(filter(None, names)))
        return f"{name}.incomplete.log" if warnings else f"{name}.log", text()
