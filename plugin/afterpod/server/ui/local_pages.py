"""Makes the pages in this process, with a time limit on the visitor's regular expression."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable, Generator
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from afterpod.query.service import QueryService
from afterpod.remote.api_format import LimitError
from afterpod.server.ui.pages import Pages, StreamedPage, Visit
from afterpod.server.ui.urls import Parameters

T = TypeVar("T")

MAX_REGEX_CPU_SECONDS = 20.0  # for one page of a search, as in `serve`
_warnings: ContextVar[list[str]] = ContextVar("warnings")


class LocalPages(logging.Handler):
    """As a handler of the log, it puts the warnings of each query on that query's page."""

    def __init__(self, service: QueryService, source: str) -> None:
        super().__init__(logging.WARNING)
        self._pages, self._source = Pages(service), source

    def emit(self, record: logging.LogRecord) -> None:
        _warnings.get([]).append(record.getMessage())

    async def answer(self, request: Request, path: str) -> Response:
        visit = Visit(request.method, path, Parameters(request.query_params), self._source)
        _warnings.set(visit.warnings)
        page = await _step(visit, partial(self._pages.answer, visit))
        if isinstance(page, StreamedPage):
            return StreamingResponse(_streamed(visit, page.parts), headers=page.headers)
        return page


async def _streamed(visit: Visit, parts: Generator[str, None, None]) -> AsyncIterator[bytes]:
    """Close the source when the browser leaves: a server allows a user only a few queries."""
    with contextlib.closing(parts):
        while (part := await _step(visit, lambda: next(parts, None))) is not None:
            yield part.encode(errors="backslashreplace")


async def _step(visit: Visit, work: Callable[[], T]) -> T:
    """A pattern can backtrack without end, and only the main thread can be interrupted."""
    if not (visit.given["regex"] and visit.given.verbatim("q")):
        return await run_in_threadpool(work)
    await asyncio.sleep(0)
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_REGEX_CPU_SECONDS)
    try:
        return work()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _give_up(*_: object) -> None:
    raise LimitError(
        f"the search took more than {MAX_REGEX_CPU_SECONDS:g}s of CPU for one page: "
        "use a simpler pattern, without a repeat inside a repeat such as (a+)+"
    )
