"""Makes one page of `afterpod ui` in a worker, within the same rights and limits as a query."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from starlette.types import Message, Scope

from afterpod.query.service import QueryService
from afterpod.server.ui.pages import Pages, add_warning
from afterpod.server.ui.urls import ROOT


class Head(msgspec.Struct):
    """The first part of a page's answer."""

    status: int
    headers: list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class PageAnswer:
    request: Scope  # its path is without `root`
    root: str
    username: str
    may_sign_out: bool
    notices: tuple[str, ...]

    warn = staticmethod(add_warning)

    def write(
        self,
        service: QueryService,
        write_part: Callable[[bytes], None],
        without_paths: Callable[[str], str],
    ) -> None:
        async def receive() -> Message:
            return await asyncio.Future()  # the server ends this process if the browser leaves

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                write_part(msgspec.json.encode(Head(message["status"], message["headers"])))
            else:
                write_part(message.get("body", b""))

        ROOT.set(self.root)
        pages = Pages(service, self.username, self.notices, self.may_sign_out, without_paths)
        asyncio.run(pages.application()(self.request, receive, send))
