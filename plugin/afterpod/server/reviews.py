"""Asks the API server who a caller is, and which namespaces they may read. A failure denies."""

import asyncio
import fnmatch
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import msgspec

from afterpod.history.objects import Metadata
from afterpod.query.model import ForbiddenError
from afterpod.records import is_namespace
from afterpod.remote.api_format import UnauthorizedError, UnavailableError
from afterpod.runtime import metrics, times
from afterpod.transport.kube_api import Api, ApiError

T = TypeVar("T")

# How long a review is reused, and so how long a removed right can still work.
REVIEW_SECONDS = 10
MAX_REMEMBERED = 10_000
REVIEWS_AT_ONCE = 8


class User(msgspec.Struct, frozen=True, kw_only=True):
    username: str = ""
    uid: str = ""
    groups: list[str] | None = None
    extra: dict[str, list[str]] | None = None


class Grant(NamedTuple):
    """What a request may read, as the arguments of a `QueryService`."""

    namespaces: tuple[str, ...] | None  # None for all
    created: dict[str, str]
    specs: bool | tuple[str, ...]


class _ReviewStatus(msgspec.Struct):
    authenticated: bool = False
    user: User = User()
    allowed: bool = False


class _Object(msgspec.Struct):
    metadata: Metadata | None = None
    status: _ReviewStatus = msgspec.field(default_factory=_ReviewStatus)


class _RecentAnswers:
    """Runs blocking calls in threads of its own, and shares each result for a short time."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(REVIEWS_AT_ONCE)
        self._answers: OrderedDict[Hashable, tuple[float, asyncio.Future[Any]]] = OrderedDict()

    async def get(self, key: Hashable, call: Callable[[], T]) -> T:
        answers, now = self._answers, time.monotonic()
        while answers and (
            len(answers) >= MAX_REMEMBERED or next(iter(answers.values()))[0] + REVIEW_SECONDS < now
        ):
            answers.popitem(last=False)
        if key not in answers:
            answers[key] = now, asyncio.get_running_loop().run_in_executor(self._threads, call)
        try:
            result: T = await asyncio.shield(answers[key][1])
        except (ApiError, ValueError) as error:
            answers.pop(key, None)
            metrics.warn("review", f"cannot review a request, so it is refused: {error}")
            raise UnavailableError(
                "access is denied, since the cluster could not review it; "
                "the log of `afterpod serve` says why"
            ) from None
        return result


class Reviewer:
    """`inheriting` has globs of the namespaces that may read records from before their creation."""

    def __init__(self, api: Api, inheriting: Iterable[str]) -> None:
        self._api = api
        self._inheriting = list(inheriting)
        # Apart, so that a flood of bad tokens does not delay the users who are already known.
        self._tokens, self._rights = _RecentAnswers(), _RecentAnswers()

    async def user_of(self, token: str) -> User:
        key = hashlib.sha256(token.encode()).digest()
        status = await self._tokens.get(
            key, lambda: self._review("authentication", "TokenReview", {"token": token})
        )
        if not (status.authenticated and status.user.username):
            raise UnauthorizedError("the cluster does not accept this token; it may have expired")
        return status.user

    async def grant(self, user: User, namespaces: Iterable[str]) -> Grant:
        """Apply the rule to each namespace, or to the whole cluster if none is given."""
        named = tuple(sorted(set(namespaces)))
        if await self.may_read(user, None):
            return Grant(None, {}, await self._specs(user, named))
        if not named:
            raise ForbiddenError(f"{_refusal(user, 'all namespaces')}; name a namespace with -n")
        created = {}
        for namespace in named:
            # An absent namespace gets the same refusal, which says nothing about what exists.
            since = await self.may_read(user, namespace) and await self._creation_of(namespace)
            if not since:
                raise ForbiddenError(_refusal(user, f"namespace {namespace}"))
            if not any(fnmatch.fnmatchcase(namespace, glob) for glob in self._inheriting):
                created[namespace] = since
        return Grant(named, created, await self._specs(user, named))

    async def _specs(self, user: User, named: tuple[str, ...]) -> bool | tuple[str, ...]:
        """Where the user may see a live pod's spec, and so a kept one."""
        if not named:
            return await self.may_read(user, None, subresource="")
        return tuple([each for each in named if await self.may_read(user, each, subresource="")])

    async def readable(self, user: User, namespaces: Iterable[str]) -> list[str]:
        found = []
        for namespace in filter(is_namespace, namespaces):  # in turn, to leave others their share
            if await self.may_read(user, namespace) and await self._creation_of(namespace):
                found.append(namespace)
        return found

    async def may_read(self, user: User, namespace: str | None, subresource: str = "log") -> bool:
        right = {
            "verb": "get",
            "resource": "pods",
            "subresource": subresource,
            "namespace": namespace,
        }
        spec = {
            "user": user.username,
            "uid": user.uid,
            "groups": user.groups,
            "extra": user.extra,
            "resourceAttributes": right,
        }
        status = await self._rights.get(
            msgspec.json.encode(spec),
            lambda: self._review("authorization", "SubjectAccessReview", spec),
        )
        return status.allowed

    def _review(self, group: str, kind: str, spec: dict[str, Any]) -> _ReviewStatus:
        version = f"{group}.k8s.io/v1"
        review = msgspec.json.encode({"apiVersion": version, "kind": kind, "spec": spec})
        body = self._api.ask(f"/apis/{version}/{kind.lower()}s", "POST", review)
        return msgspec.json.decode(body, type=_Object).status

    async def _creation_of(self, namespace: str) -> str | None:
        """Never reused: a namespace and a right in it can both be new since the last request."""

        def ask() -> str | None:
            if not (found := self._api.find(f"/api/v1/namespaces/{namespace}", _Object)):
                return None
            return times.normalized((found.metadata and found.metadata.creation_timestamp) or "")

        return await self._rights.get(object(), ask)


def _refusal(user: User, where: str) -> str:
    return (
        f"{user.username} may not read the archive of {where}: "
        "that needs the verb `get` on the resource `pods/log` there"
    )
