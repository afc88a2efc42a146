"""The log view: pages of lines around a position, followed lines, and the download."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from afterpod.query.model import (
    Answer,
    DiagnosisAnswer,
    LogBatch,
    LogOptions,
    LogPage,
    NotFoundError,
    PageRequest,
    PodAnswer,
    Target,
    parse_time,
)
from afterpod.query.service import QueryService
from afterpod.records import Log
from afterpod.render import why_phrases
from afterpod.render.log_lines import LineFormat, LineFormatter
from afterpod.render.terminal import as_json
from afterpod.render.why_html import render
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import regular_expression
from afterpod.server.ui.urls import FoundRun, Parameters, url

PAGE_LINES = 500
MAX_LINE_CHARACTERS = 10_000  # a browser is slow to wrap more; the download has all
MAX_HIGHLIGHTS = 50  # in a line
MIN_FOLLOWED_TAIL = 5  # lines of each container


class ShownLine(NamedTuple):
    record: Log
    parts: list[tuple[str, bool]]  # its text, and whether the search matched that part
    href: str  # opens the log at this line, without the search
    is_error: bool
    is_anchor: bool


class LogView:
    """One run's log, narrowed by `pod`, `container` and the search `q`.

    Its position is `at` (a cursor, `start` or `end`), `time`, or the page `before` or `after` a
    cursor. With none it is the error, or else the end; a search begins at the start.
    """

    def __init__(self, service: QueryService, parameters: Parameters, run: FoundRun) -> None:
        self._service, self._parameters = service, parameters
        report, self.links, self._target = run
        self.answer = report.answer
        self.pod = _find_pod(self.answer, parameters["pod"])
        self.pods = [self.pod] if self.pod else self.answer.pods
        if self.pod:
            self._target = Target(self.pod.uid or self.pod.pod)
        self._scope = replace(parameters.scope, namespace=(self.answer.namespace,))
        self.choices = sorted(self.answer.pods, key=why_phrases.by_place)
        self.containers = sorted({each.name for pod in self.pods for each in pod.containers})
        self.container = parameters["container"] or None
        self.query = parameters.verbatim("q")
        self.is_following = bool(parameters["follow"])
        self._selection = self.links.parameters | parameters.only("pod", "container")
        self._search = {"q": self.query, **parameters.only("regex", "case")} if self.query else {}

    def href(self, path: str = "/logs", **position: object) -> str:
        return url(path, **self._selection, **self._search, **position)

    def href_without_search(self, path: str = "/logs", **position: object) -> str:
        return url(path, **self._selection, **position)

    @property
    def error(self) -> DiagnosisAnswer | None:
        error = (self.pod or self.answer).diagnosis
        return error if error and self.container in (None, error.container) else None

    @property
    def names_pods(self) -> bool:
        return len(self.pods) > 1 or (self.is_following and not self.pod)

    @property
    def names_containers(self) -> bool:
        return len(self.containers) > 1 and not self.container

    def _options(self) -> LogOptions:
        if not self.query:
            return LogOptions(container=self.container)
        return LogOptions(
            container=self.container,
            grep=self.query if self._parameters["regex"] else re.escape(self.query),
            ignore_case=not self._parameters["case"],
        )

    def _pattern(self) -> re.Pattern[str] | None:
        options = self._options()
        flags = re.IGNORECASE if options.ignore_case else 0
        try:
            return regular_expression(options.grep, flags) if options.grep else None
        except ValueError as error:
            raise UsageError(str(error)) from None

    def _parse_time(self, text: str) -> str:
        """Also take times as the page shows them: in UTC, with or without the day."""
        if re.fullmatch(r"\d\d:\d\d(:\d\d(\.\d+)?)?", text):
            day = min((pod.created for pod in self.pods), default="1970-01-01")[:10]
            text = f"{self._parameters['day'] or day} {text}"
        if shown := re.fullmatch(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)?", text):
            text += "Z" if shown[1] else ":00Z"
        return parse_time(text)

    def _request(self) -> PageRequest:
        given, half = self._parameters, PAGE_LINES // 2
        if given["before"]:
            return PageRequest(cursor=given["before"], before=PAGE_LINES, after=0)
        if given["after"]:
            return PageRequest(cursor=given["after"], after=PAGE_LINES)
        if time := given.parsed("time", self._parse_time):
            return PageRequest(time=time, before=half, after=half)
        at = given["at"] or ("start" if self.query else "")
        if at == "start":
            return PageRequest(after=PAGE_LINES)
        if at and at != "end":
            return PageRequest(cursor=at, before=half, after=half)
        if not at and (time := self._failure_time()):
            return PageRequest(time=time, before=half, after=half)
        return PageRequest(at_end=True, before=PAGE_LINES, after=0)

    def _failure_time(self) -> str | None:
        if self.error:
            return self.error.time
        return next((pod.failed for pod in self.pods if pod.uid == self.answer.focus), None)

    def _is_error(self, line: Log) -> bool:
        error = self.error
        if not (error and (line.time, line.container) == (error.time, error.container)):
            return False
        return line.pod == error.pod

    def _shown(self, records: Sequence[Log], hrefs: list[str], anchor: int = -1) -> list[ShownLine]:
        pattern = self._pattern()
        errors = [at for at, record in enumerate(records) if self._is_error(record)]
        # Lines that were printed together can share their time.
        quoted = self.error.line[:80] if self.error else ""
        errors = [
            at for at in errors if quoted in why_phrases.as_shown(records[at].message)
        ] or errors
        return [
            ShownLine(
                record, _highlighted(record.message, pattern), href, at in errors, at == anchor
            )
            for at, (record, href) in enumerate(zip(records, hrefs, strict=True))
        ]

    def page_values(self) -> dict[str, object]:
        """Read the page at the URL's position, as values for the templates."""
        if self.is_following:
            self._check_followed_search()
            return {"lines": [], "page": None, "opens_at": "end"}
        request = self._request()
        page: LogPage = self._service.log_page(self._target, self._scope, self._options(), request)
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
        }

    def _check_followed_search(self) -> None:
        # A stream is read in a thread, where a pattern that never ends could not be interrupted.
        if self.query and self._parameters["regex"]:
            raise UsageError("a followed log can be searched for text, but not for a regex")

    def followed(self) -> Iterator[str]:
        """Yield a JSON line at each poll, with the HTML of the latest and then of the new lines."""
        self._check_followed_search()
        tail = max(PAGE_LINES // max(len(self.pods), 1), MIN_FOLLOWED_TAIL)
        options = replace(self._options(), follow=True, tail=tail)
        return self._followed(self._service.logs(self._target, self._scope, options).batches)

    def _followed(self, batches: Iterator[LogBatch]) -> Iterator[str]:
        try:
            with closing(batches):  # type: ignore[type-var]
                for batch in batches:
                    records = list(filter(None, batch.lines))
                    for start in range(0, len(records) or 1, PAGE_LINES):
                        yield as_json({"html": self._html_of(records[start : start + PAGE_LINES])})
        except AfterpodError as error:
            yield as_json({"error": str(error)})

    def _html_of(self, records: list[Log]) -> str:
        if not records:
            return ""
        hrefs = [self.href_without_search(time=record.time) for record in records]
        lines = self._shown(records, hrefs)
        return render("ui_lines.html", view=self, lines=lines, page=None, opens_at=None)

    def download(self) -> tuple[str, Iterator[str]]:
        """Give a file name, and the whole log as `afterpod logs` prints it."""
        options = LogOptions(container=self.container)
        result = self._service.logs(self._target, self._scope, options)
        formatter = LineFormatter(
            LineFormat(), result, True, self._scope, options, is_for_file=True
        )

        def text() -> Iterator[str]:
            with closing(result.batches):  # type: ignore[type-var]
                yield from map(formatter.text, result.batches)
            yield formatter.ending()

        name = "-".join(
            filter(None, [self.pod.pod if self.pod else self.answer.target, self.container])
        )
        return re.sub(r"[^A-Za-z0-9.-]", "-", name) + ".log", text()


def _find_pod(answer: Answer, name_or_uid: str) -> PodAnswer | None:
    if not name_or_uid:
        return None
    for pod in reversed(answer.pods):
        if name_or_uid in (pod.uid, pod.pod):
            return pod
    raise NotFoundError(f"this run of {answer.target} has no pod {name_or_uid}")


def _highlighted(message: str, pattern: re.Pattern[str] | None) -> list[tuple[str, bool]]:
    text = why_phrases.cut(why_phrases.as_shown(message), MAX_LINE_CHARACTERS)
    parts, done = [], 0
    for match in islice(pattern.finditer(text), MAX_HIGHLIGHTS) if pattern else ():
        if match[0]:
            parts += [(text[done : match.start()], False), (match[0], True)]
            done = match.end()
    return [*parts, (text[done:], False)]
