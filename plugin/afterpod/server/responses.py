"""Relays a worker's answer to the client, for as long as the client listens and has the right."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import NamedTuple

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from afterpod.remote.api_format import Frame, Status, status_of
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.tasks import until_first_ends
from afterpod.server import workers

JSON = "application/json"
JSON_LINES = "application/x-ndjson"
TEXT = "text/plain; charset=utf-8"
# Log text must never be taken for a page, or kept by a shared cache.
SAFE_HEADERS = {"x-content-type-options": "nosniff", "cache-control": "no-store"}
# Or nginx holds back a followed log: https://nginx.org/r/proxy_buffering
_UNBUFFERED = "x-accel-buffering", "no"

RECHECK_SECONDS = 10
# A client that reads nothing for this long loses its worker.
STALLED_SECONDS = 300
MAX_WARNING_HEADERS = 10


def status_response(status: Status) -> Response:
    headers = SAFE_HEADERS | ({"www-authenticate": "Bearer"} if status.code == 401 else {})
    return Response(msgspec.json.encode(status), status.code, headers, JSON)


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Reading(NamedTuple):
    messages: AsyncGenerator[tuple[bytes, bytes], None]  # the worker's
    recheck: Callable[[], Awaitable[None]]  # raises if the caller has lost the right
    on_start: Callable[[int], None]  # gets the HTTP code


class RelayedResponse(Response):
    """An error before the first data sets the HTTP code. A later one ends the stream visibly."""

    def __init__(
        self,
        reading: Reading,
        content_type: str = "",  # a page gives its own
        refusal: Callable[[Status], Response] = status_response,
    ) -> None:
        self._messages, self._recheck, self._on_start = reading
        self._content_type, self._refusal = content_type, refusal
        self._has_started = False
        self._is_between_lines = True
        self._warnings: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(TimeoutError):
            responding = self._respond(scope, receive, send)
            await until_first_ends([responding, until_disconnected(receive)])

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with contextlib.aclosing(self._messages):
                status = await self._relay(send)
        except AfterpodError as error:
            status = status_of(error)
        except asyncio.CancelledError:
            if not self._has_started:
                self._on_start(499)  # the client left first, as nginx logs it
            raise
        if status and not self._has_started:
            status.message = "\n".join([status.message, *self._warnings])
            self._on_start(status.code)
            await self._refusal(status)(scope, receive, send)
        elif status is None or (self._content_type == JSON_LINES and self._is_between_lines):
            await self._write(send, Frame(error=status).line() if status else b"", is_last=True)
        # Otherwise the body is left unfinished, which closes the connection: it has no other way.

    async def _relay(self, send: Send) -> Status | None:
        status, checked = None, time.monotonic()
        async for kind, body in self._messages:
            if time.monotonic() - checked > RECHECK_SECONDS:
                await self._recheck()
                checked = time.monotonic()
            if kind == workers.ERROR:
                status = msgspec.json.decode(body, type=Status)
            elif kind == workers.HEAD:
                code, headers = msgspec.json.decode(body)
                await self._start(send, code, headers.items())
            elif kind == workers.DATA:
                await self._write(send, body)
            else:
                self._warnings.append(body.decode())
        return status

    async def _write(self, send: Send, body: bytes, is_last: bool = False) -> None:
        headers = [*SAFE_HEADERS.items(), ("content-type", self._content_type), _UNBUFFERED]
        if self._content_type == JSON_LINES:
            body = b"".join(Frame(warning=text).line() for text in self._warnings) + body
        else:
            shown = self._warnings[:MAX_WARNING_HEADERS]
            headers += [("warning", f"299 - {json.dumps(text)}") for text in shown]
        self._warnings.clear()
        self._is_between_lines = body.endswith(b"\n")
        async with asyncio.timeout(STALLED_SECONDS):
            if not self._has_started:
                await self._start(send, 200, headers)
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def _start(self, send: Send, code: int, headers: Iterable[tuple[str, str]]) -> None:
        self._has_started = True
        self._on_start(code)
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        await send({"type": "http.response.start", "status": code, "headers": encoded})
