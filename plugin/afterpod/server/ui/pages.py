"""The routes of `afterpod ui`, and the page for each kind of error."""

import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar

from starlette.applications import Starlette
from starlette.concurrency import iterate_in_threadpool, run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response, StreamingResponse
from starlette.routing import Route

from afterpod.query.model import NotFoundError
from afterpod.query.service import QueryService
from afterpod.remote.api_format import LimitError, status_of
from afterpod.render.why_html import TEMPLATES, as_html, overview_html, render
from afterpod.runtime.errors import AfterpodError
from afterpod.server.ui.guard import STATIC
from afterpod.server.ui.log_view import LogView
from afterpod.server.ui.pod_lists import list_values
from afterpod.server.ui.urls import FoundRun, Parameters, RunLinks, find_run, url

MAX_REGEX_CPU_SECONDS = 20.0  # for one page of a search, as in `serve`
_STATIC_FILES = {
    "report.css": "text/css",
    "ui.css": "text/css",
    "ui.js": "text/javascript",
    "sign-in.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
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


async def _streamed(parts: Iterator[str]) -> AsyncIterator[bytes]:
    """Close the source when the browser leaves: a server allows a user only a few streams."""
    with contextlib.closing(parts):  # type: ignore[type-var]
        async for part in iterate_in_threadpool(parts):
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
            "/why": self._why,
            "/logs": self._log,
            "/logs/follow": self._follow,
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
                if parameters["regex"] and parameters.verbatim("q"):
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

    def _page(
        self,
        template: str,
        path: str,
        parameters: Parameters,
        error: Exception | None = None,
        /,
        **values: object,
    ) -> Response:
        code = status_of(error).code if isinstance(error, AfterpodError) else 500 if error else 200
        problem = error and {"code": code, "message": self._without_paths(str(error))}
        page = render(template, problem=problem, **self._frame(path, parameters), **values)
        return HTMLResponse(page, code)

    def error_page(self, path: str, parameters: Parameters, error: Exception) -> Response:
        return self._page("ui_error.html", path, parameters, error)

    def _list(self, path: str, parameters: Parameters) -> Response:
        try:
            values = list_values(self._service, parameters, path)
        except AfterpodError as error:  # shown under the filters, where it can be corrected
            return self._page("ui_list.html", path, parameters, error, period="", namespaces=[])
        return self._page("ui_list.html", path, parameters, **values)

    def _why(self, path: str, parameters: Parameters) -> Response:
        frame, target = self._frame(path, parameters), parameters.target
        if target.kind == "node":
            overview = self._service.overview(parameters.scope, target.name)
            links = RunLinks(cluster=parameters["cluster"])
            return HTMLResponse(overview_html(overview, links=links, **frame))
        report, links, _ = find_run(self._service, parameters, details=True)
        return HTMLResponse(as_html(report, False, False, "ui_workload.html", links=links, **frame))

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

    def _follow(self, _: str, parameters: Parameters) -> Response:
        lines = self._log_view(parameters).followed()
        return StreamingResponse(_streamed(lines), media_type="application/x-ndjson")

    def _download(self, _: str, parameters: Parameters) -> Response:
        name, text = self._log_view(parameters).download()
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
