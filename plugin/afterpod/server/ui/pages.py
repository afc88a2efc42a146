"""The pages of `afterpod ui`, and the page for each kind of error.

Making one is a plain blocking call, for a thread of the local server or a worker of `serve`.
"""

import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from starlette.responses import FileResponse, HTMLResponse, Response

from afterpod.query.model import NotFoundError
from afterpod.query.service import QueryService
from afterpod.remote.api_format import UnknownRouteError, status_of
from afterpod.render import why_phrases
from afterpod.render.why_html import TEMPLATES, as_html, overview_html, render
from afterpod.runtime.errors import AfterpodError
from afterpod.server.ui.found_runs import FoundRun, find_run, other_runs, run_to_explain
from afterpod.server.ui.log_view import LogView
from afterpod.server.ui.pod_lists import list_values, report_values
from afterpod.server.ui.search_view import SearchView
from afterpod.server.ui.urls import ROOT, STATIC, Parameters, RunLinks, url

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


class StreamedPage(NamedTuple):
    headers: dict[str, str]
    parts: Generator[str, None, None]


def static_file(path: str) -> Response:
    """It is served without credentials, so a wrong name gets no page that names the source."""
    if (name := path.removeprefix(STATIC)) not in _STATIC_FILES:
        return Response(status_code=404)
    return FileResponse(TEMPLATES / name, media_type=_STATIC_FILES[name])


def _code_of(error: Exception | None) -> int:
    return status_of(error).code if isinstance(error, AfterpodError) else 500 if error else 200


@dataclass(frozen=True)
class Visit:
    """A request for one page, and what the frame around that shows."""

    method: str
    path: str  # without `root`
    given: Parameters
    source: str
    may_sign_out: bool = False
    # The service's are added while the page is made, since they say that the answer is not whole.
    warnings: list[str] = field(default_factory=list)
    without_paths: Callable[[str], str] = str
    root: str = field(default_factory=ROOT.get)

    @property
    def frame(self) -> dict[str, object]:
        return {**vars(self), "frame": "ui_frame.html", "url": url}

    def problem(self, error: Exception | None) -> dict[str, object] | None:
        if error is None:
            return None
        message = why_phrases.cut(self.without_paths(str(error)), MAX_MESSAGE_CHARACTERS)
        return {"code": _code_of(error), "parts": _SUGGESTION.split(message)}

    def page(self, template: str, error: Exception | None = None, /, **values: object) -> Response:
        text = render(template, problem=self.problem(error), **self.frame, **values)
        return HTMLResponse(text, _code_of(error))

    def error_page(self, error: Exception) -> Response:
        return self.page("ui_error.html", error)

    def page_with_form(
        self, template: str, read: Callable[[], Mapping[str, object]], **defaults: object
    ) -> Response:
        """Show what `read` gives, or its error under the form, where that can be corrected."""
        try:
            return self.page(template, **{**defaults, **read()})
        except AfterpodError as error:
            return self.page(template, error, **defaults)


class Pages:
    def __init__(self, service: QueryService) -> None:
        self._service = service
        self._latest_run: FoundRun | None = None

    def answer(self, visit: Visit) -> Response | StreamedPage:
        views: dict[str, Callable[[Visit], Response | StreamedPage]] = {
            "/": self._list,
            "/pods": self._list,
            "/report": self._report,
            "/why": self._why,
            "/logs": self._log,
            "/search": self._search,
            "/logs/download": self._download,
        }
        visit = replace(visit, path=visit.path.rstrip("/") or "/")
        try:
            if visit.path not in views:
                raise NotFoundError(f"there is no page {visit.path}")
            if visit.method not in ("GET", "HEAD"):
                raise UnknownRouteError("the archive is read-only")
            return views[visit.path](visit)
        except (AfterpodError, OSError) as error:
            return visit.error_page(error)

    def _list(self, visit: Visit) -> Response:
        read = partial(list_values, self._service, visit.given, visit.path)
        return visit.page_with_form("ui_list.html", read, period="", namespaces=[])

    def _report(self, visit: Visit) -> Response:
        read = partial(report_values, self._service, visit.given)
        return visit.page_with_form("ui_report.html", read)

    def _why(self, visit: Visit) -> Response:
        frame, given = visit.frame, visit.given
        if given.target.kind == "node":
            overview = self._service.overview(given.scope, given.target.name, only_failed=True)
            links = RunLinks(cluster=given["cluster"])
            return HTMLResponse(overview_html(overview, links=links, **frame))
        found = run_to_explain(self._service, given)
        frame |= {"links": found.links, **other_runs(self._service, given, found)}
        return HTMLResponse(as_html(found.report, False, False, "ui_workload.html", **frame))

    def _search(self, visit: Visit) -> Response | StreamedPage:
        try:
            view = SearchView(self._service, visit.given)
            if not visit.given.verbatim("q"):
                return visit.page("ui_search.html", view=view)
            hits = view.hits()
        except AfterpodError as error:
            return visit.page("ui_search.html", error, view=None)

        def around_hits(error: Exception | None = None) -> list[str]:
            values = {"view": view, "stopped": visit.problem(error), "problem": None}
            return render("ui_search.html", **values, **visit.frame).split(_HITS)

        def parts() -> Generator[str, None, None]:
            yield around_hits()[0]
            try:
                yield from hits
            except (AfterpodError, OSError) as error:
                yield around_hits(error)[1]
            else:
                yield around_hits()[1]

        return StreamedPage({"content-type": "text/html; charset=utf-8"}, parts())

    def _log_view(self, given: Parameters) -> LogView:
        """Reuse the run while its log is scrolled: explaining it costs more than a page."""
        run, named = self._latest_run, given.only("target", "namespace", "cluster", "run")
        if not (run and run.links.parameters == named and given.only("before", "after")):
            run = self._latest_run = find_run(self._service, given)
        return LogView(self._service, given, run)

    def _log(self, visit: Visit) -> Response:
        view = self._log_view(visit.given)
        return visit.page_with_form("ui_log.html", view.page_values, view=view, lines=[])

    def _download(self, visit: Visit) -> StreamedPage:
        name, text = self._log_view(visit.given).download(visit.warnings)
        headers = {"content-disposition": f'attachment; filename="{name}"'}
        return StreamedPage(headers | {"content-type": "text/plain; charset=utf-8"}, text)
