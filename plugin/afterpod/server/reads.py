"""Finds out who is asking, and starts their read within their rights. Every route uses it."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from starlette.requests import Request

from afterpod.query.model import ForbiddenError
from afterpod.query.service import QueryService
from afterpod.remote.api_format import INVOKED_AS, UnauthorizedError
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError
from afterpod.server.front_proxy import FrontProxy, address_of
from afterpod.server.responses import Reading
from afterpod.server.reviews import Reviewer, User
from afterpod.server.worker_pool import WorkerPool
from afterpod.server.workers import Answer, Task, without_paths

log = logging.getLogger("afterpod")

MAX_LOGGED_CHARACTERS = 1000


@dataclass(frozen=True)
class Reads:
    roots: tuple[Path, ...]
    cluster: str | None
    all_clusters: bool
    reviewer: Reviewer
    front_proxy: FrontProxy | None
    pool: WorkerPool

    async def user_of(self, request: Request) -> User:
        if self.front_proxy and (user := self.front_proxy.user_of(request)):
            return user
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise UnauthorizedError("the request needs a bearer token that the cluster accepts")
        return await self.reviewer.user_of(token.strip())

    async def namespaces(self, user: User) -> list[str]:
        """List the archive's namespaces that the user may read."""
        service = QueryService(self.roots, warn=log.warning)
        try:
            found = sorted(await asyncio.to_thread(service.namespaces))
        except AfterpodError as error:
            raise AfterpodError(without_paths(str(error), self.roots)) from None
        if await self.reviewer.may_read(user, None):
            return found
        return list(await self.reviewer.readable(user, found))

    async def start(
        self,
        request: Request,
        user: User,
        namespaces: Sequence[str],
        answer: Answer,
        is_stream: bool,
    ) -> Reading:
        """Answer from a service that is bound to these namespaces, if the user may read them."""
        grant = await self.reviewer.grant(user, namespaces)

        async def recheck() -> None:
            if await self.reviewer.grant(user, namespaces) != grant:
                # Reviews expire one by one, so a removed binding can first show as any change.
                raise ForbiddenError(
                    "your rights or the namespace have changed: ask again, "
                    "which needs the verb `get` on the resource `pods/log`"
                )

        invoked_as = request.query_params.get(INVOKED_AS, "").replace("\0", "")
        cluster = None if grant.namespaces is None and self.all_clusters else self.cluster or ""
        access = {**grant._asdict(), "cluster": cluster}
        task = Task(answer, self.roots, access, invoked_as or "kubectl afterpod")
        messages = self.pool.run(user.username, task, is_stream)
        return Reading(messages, recheck, functools.partial(log_request, request, user))


def log_request(request: Request, user: User | None, code: int) -> None:
    """Log one line of JSON, in which no text of the caller's can pose as another entry."""
    given = request.query_params.items()
    entry = {
        "time": times.now(),
        "user": user.username if user else None,
        "code": code,
        "path": request.scope["path"][:MAX_LOGGED_CHARACTERS],
        "parameters": {k: v[:MAX_LOGGED_CHARACTERS] for k, v in given if user and k != INVOKED_AS},
        "from": address_of(request),
    }
    log.info("read %s", msgspec.json.encode(entry).decode())
