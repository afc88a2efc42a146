"""Asks the API server who a caller is, and which namespaces they may read. A failure denies."""

import asyncio
import contextlib
import fnmatch
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from afterpod.archive.read.namespace_readers import Readers, load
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
MANY_NAMESPACES = 20
_NEVER = "9999"


class User(msgspec.Struct, frozen=True, kw_only=True):
    username: str = ""
    uid: str = ""
    groups: list[str] | None = None
    extra: dict[str, list[str]] | None = None


class Grant(NamedTuple):
    """What a request may read, as the arguments of a `QueryService`."""

    namespaces: tuple[str, ...] | None  # None for all
    created: dict[str, str]
    periods: dict[str, list[tuple[str, str]]]
    specs: bool | tuple[str, ...]


class Life(NamedTuple):
    """One namespace's time with a name, and the existing namespace whose readers may read it."""

    created: str
    deleted: str
    through: str


class _ReviewStatus(msgspec.Struct):
    authenticated: bool = False
    user: User = User()
    allowed: bool = False


class _Object(msgspec.Struct):
    metadata: Metadata | None = None
    items: "list[_Object]" = []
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

    def __init__(self, api: Api, inheriting: Iterable[str], roots: tuple[Path, ...]) -> None:
        self._api, self._roots = api, roots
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
        may_get_pods = partial(self.may_read, user, subresource="")  # which shows their specs
        if await self.may_read(user, None):
            specs = tuple([each for each in named if await may_get_pods(each)])
            return Grant(None, {}, {}, specs if named else await may_get_pods(None))
        if not named:
            raise ForbiddenError(f"{_refusal(user, 'all namespaces')}; name a namespace with -n")
        grant, readable = Grant(named, {}, {}, ()), await self.readable(user, named)
        with_specs = []
        for namespace in named:
            # An absent namespace gets the same refusal, which says nothing about what exists.
            if not (lives := readable.get(namespace)):
                raise ForbiddenError(_refusal(user, f"namespace {namespace}"))
            inherits = any(fnmatch.fnmatchcase(namespace, glob) for glob in self._inheriting)
            if not (inherits and lives[-1].deleted == _NEVER):
                grant.created[namespace] = lives[0].created
                if lives[0].deleted != _NEVER:
                    grant.periods[namespace] = [(each.created, each.deleted) for each in lives]
            if all([await may_get_pods(each.through) for each in lives]):
                with_specs.append(namespace)
        return grant._replace(specs=tuple(with_specs))

    async def readable(self, user: User, namespaces: Iterable[str]) -> dict[str, list[Life]]:
        """Find, for each of these names, the namespaces that had it and that the user may read."""
        names = list(filter(is_namespace, namespaces))
        existing = await self._existing() if len(names) > MANY_NAMESPACES else None
        reviewed: dict[str, Metadata | None] = {}

        async def if_readable(name: str) -> Metadata | None:
            if name not in reviewed:
                may = (existing is None or name in existing) and await self.may_read(user, name)
                reviewed[name] = await self._namespace(name) if may else None
            return reviewed[name]

        found: dict[str, list[Life]] = {}
        for name in names:  # in turn, to leave others their share
            for each in await self._rights.get(object(), partial(self._readers_of, name)):
                other = each.deleted and each.readers_uid and await if_readable(each.readers_from)
                if other and each.deleted and other.uid == each.readers_uid:
                    life = Life(each.created, each.deleted, each.readers_from)
                    found.setdefault(name, []).append(life)
            if own := await if_readable(name):
                created = times.normalized(own.creation_timestamp or "")
                found.setdefault(name, []).append(Life(created, _NEVER, name))
        return found

    def _readers_of(self, namespace: str) -> list[Readers]:
        try:
            return [each for root in self._roots for each in load(root, namespace)]
        except (OSError, ValueError) as error:
            metrics.warn("readers-from", f"cannot read the readers of {namespace}: {error}")
            return []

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

    async def _namespace(self, name: str) -> Metadata | None:
        """Never reused: a namespace and a right in it can both be new since the last request."""
        path = f"/api/v1/namespaces/{name}"
        found = await self._rights.get(object(), lambda: self._api.find(path, _Object))
        return found.metadata if found else None

    async def _existing(self) -> set[str] | None:
        """List the namespaces if that is allowed, to spare a review of each deleted one."""

        def names() -> set[str] | None:
            with contextlib.suppress(ApiError):
                if found := self._api.find("/api/v1/namespaces", _Object):
                    return {item.metadata.name for item in found.items if item.metadata}
            return None

        return await self._rights.get(object(), names)


def _refusal(user: User, where: str) -> str:
    return (
        f"{user.username} may not read the archive of {where}: "
        "that needs the verb `get` on the resource `pods/log` there"
    )
