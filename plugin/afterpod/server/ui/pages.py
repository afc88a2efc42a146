"""The routes of `afterpod ui`, and the page for each kind of error."""

import asyncio
import contextlib
import logging
import re
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response, StreamingResponse
from starlette.routing import Route

from afterpod.query.model import NotFoundError
from afterpod.query.service import QueryService
from afterpod.remote.api_format import LimitError, status_of
from afterpod.render import why_phrases
from afterpod.render.why_html import TEMPLATES, as_html, overview_html, render
from afterpod.runtime.errors import AfterpodError
from afterpod.server.ui.found_runs import FoundRun, find_run, other_runs, run_to_explain
from afterpod.server.ui.guard import STATIC
from afterpod.server.ui.log_view import LogView
from afterpod.server.ui.pod_lists import list_values, report_values
from afterpod.server.ui.search_view import SearchView
from afterpod.server.ui.urls import Parameters, RunLinks, url

MAX_REGEX_CPU_SECONDS = 20.0  # for one page of a search, as in `serve`
MAX_MESSAGE_CHARACTERS = 2000
_STATIC_FILES = {
    "report.css": "text/css",
    "ui.css": "text/css",
    "ui.js": "text/javascript",
    "sign-in.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_HITS = "<!-- hits -->"  # their place in the page
# An error crosses the API as text alone. In it, each name that may have been meant is indented.
_SUGGESTION = re.compile(r"(?<=\n  )(\S+)(?= \(in )")
_warnings: ContextVar[list[str]] = ContextVar("warnings")


class WarningCollector(logging.Handler):
    """Puts the warnings of a query on its page, since they say that the answer is not whole."""

    def emit(self, record: logging.LogRecord) -> None:
        add_warning(record.getMessage())


def add_warning(text: str) -> None:
    _warnings.get([]).append(text)


@contextlib.contextmanager
def _regex_time_limit() -> Iterator[None]:
    """Interrupt a pattern that backtracks without end. Only the main thread can be interrupted."""

    def give_up(*_: object) -> None:
        raise LimitError(
            f"the search took more than {MAX_REGEX_CPU_SECONDS:g}s of CPU for one page: "
            "use a simpler pattern, without a repeat inside a repeat such as (a+)+"
        )

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_REGEX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _code_of(error: Exception | None) -> int:
    return status_of(error).code if isinstance(error, AfterpodError) else 500 if error else 200


def _has_regex(parameters: Parameters) -> bool:
    return bool(parameters["regex"] and parameters.verbatim("q"))


async def _streamed(parts: Iterator[str], has_regex: bool = False) -> AsyncIterator[bytes]:
    """Close the source when the browser leaves: a server allows a user only a few queries."""
    with contextlib.closing(parts):  # type: ignore[type-var]
        while True:
            if has_regex:
                await asyncio.sleep(0)
                with _regex_time_limit():
                    part = next(parts, None)
            else:
                part = await run_in_threadpool(next, parts, None)
            if part is None:
                return
            if part:
                yield part.encode(errors="backslashreplace")


class Pages:
    """`source` and `notices` are shown on every page."""

    def __init__(
        self,
        service: QueryService,
        source: str,
        notices: tuple[str, ...] = (),
        may_sign_out: bool = False,
        without_paths: Callable[[str], str] = str,
    ) -> None:
        self._service, self._source = service, source
        self._notices, self._may_sign_out = notices, may_sign_out
        self._without_paths = without_paths
        self._latest_run: FoundRun | None = None

    def application(self) -> Starlette:
        views = {
            "/": self._list,
            "/pods": self._list,
            "/report": self._report,
            "/why": self._why,
            "/logs": self._log,
            "/search": self._search,
            "/logs/download": self._download,
        }
        routes = [self._route(path, view) for path, view in views.items()]
        routes.append(Route(STATIC + "{name}", self._static))
        return Starlette(routes=routes, exception_handlers={404: self._no_such_page})

    def _route(self, path: str, view: Callable[[str, Parameters], Response]) -> Route:
        async def answer(request: Request) -> Response:
            parameters = Parameters(request.query_params)
            _warnings.set([*self._notices])
            try:
                if _has_regex(parameters):
                    with _regex_time_limit():
                        return view(path, parameters)
                return await run_in_threadpool(view, path, parameters)
            except (AfterpodError, OSError) as error:
                return self.error_page(path, parameters, error)

        return Route(path, answer)

    def _frame(self, path: str, parameters: Parameters) -> dict[str, object]:
        return {
            "frame": "ui_frame.html",
            "source": self._source,
            "may_sign_out": self._may_sign_out,
            "path": path,
            "given": parameters,
            "url": url,
            "warnings": _warnings.get([]),
        }

    def _problem(self, error: Exception | None) -> dict[str, object] | None:
        if error is None:
            return None
        message = why_phrases.cut(self._without_paths(str(error)), MAX_MESSAGE_CHARACTERS)
        return {"code": _code_of(error), "parts": _SUGGESTION.split(message)}

    def _page(
        self,
        template: str,
        path: str,
        parameters: Parameters,
        error: Exception | None = None,
        /,
        **values: object,
    ) -> Response:
        frame = self._frame(path, parameters)
        page = render(template, problem=self._problem(error), **frame, **values)
        return HTMLResponse(page, _code_of(error))

    def error_page(self, path: str, parameters: Parameters, error: Exception) -> Response:
        return self._page("ui_error.html", path, parameters, error)

    def _list(self, path: str, parameters: Parameters) -> Response:
        try:
            values = list_values(self._service, parameters, path)
        except AfterpodError as error:  # shown under the filters, where it can be corrected
            return self._page("ui_list.html", path, parameters, error, period="", namespaces=[])
        return self._page("ui_list.html", path, parameters, **values)

    def _report(self, path: str, parameters: Parameters) -> Response:
        try:
            values = report_values(self._service, parameters)
        except AfterpodError as error:
            return self._page("ui_report.html", path, parameters, error)
        return self._page("ui_report.html", path, parameters, **values)

    def _why(self, path: str, parameters: Parameters) -> Response:
        frame, target = self._frame(path, parameters), parameters.target
        if target.kind == "node":
            overview = self._service.overview(parameters.scope, target.name, only_failed=True)
            links = RunLinks(cluster=parameters["cluster"])
            return HTMLResponse(overview_html(overview, links=links, **frame))
        found = run_to_explain(self._service, parameters)
        frame |= {"links": found.links, **other_runs(self._service, parameters, found)}
        return HTMLResponse(as_html(found.report, False, False, "ui_workload.html", **frame))

    def _search(self, path: str, parameters: Parameters) -> Response:
        try:
            view = SearchView(self._service, parameters)
            hits = view.hits() if parameters.verbatim("q") else None
        except AfterpodError as error:
            return self._page("ui_search.html", path, parameters, error, view=None)
        if hits is None:
            return self._page("ui_search.html", path, parameters, view=view)

        def around_hits(error: Exception | None = None) -> list[str]:
            values = {"view": view, "stopped": self._problem(error), "problem": None}
            return render("ui_search.html", **values, **self._frame(path, parameters)).split(_HITS)

        def parts() -> Iterator[str]:
            yield around_hits()[0]
            try:
                yield from hits
            except (AfterpodError, OSError) as error:
                yield around_hits(error)[1]
            else:
                yield around_hits()[1]

        return StreamingResponse(_streamed(parts(), _has_regex(parameters)), media_type="text/html")

    def _log_view(self, parameters: Parameters) -> LogView:
        """Reuse the run while its log is scrolled: explaining it costs more than a page."""
        run, named = self._latest_run, parameters.only("target", "namespace", "cluster", "run")
        if not (run and run.links.parameters == named and parameters.only("before", "after")):
            run = self._latest_run = find_run(self._service, parameters)
        return LogView(self._service, parameters, run)

    def _log(self, path: str, parameters: Parameters) -> Response:
        view = self._log_view(parameters)
        try:
            values = view.page_values()
        except AfterpodError as error:
            return self._page("ui_log.html", path, parameters, error, view=view, lines=[])
        return self._page("ui_log.html", path, parameters, view=view, **values)

    def _download(self, _: str, parameters: Parameters) -> Response:
        name, text = self._log_view(parameters).download(_warnings.get())
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return StreamingResponse(_streamed(text), headers=headers, media_type="text/plain")

    async def _static(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in _STATIC_FILES:
            return Response(status_code=404)
        return FileResponse(TEMPLATES / name, media_type=_STATIC_FILES[name])

    async def _no_such_page(self, request: Request, _: Exception) -> Response:
        path = request.scope["path"]
        if path.startswith(STATIC):  # reached without the token, so it must not name the source
            return Response(status_code=404)
        return self.error_page(path, Parameters({}), NotFoundError(f"there is no page {path}"))
