"""Lists and then watches one resource, as a blocking generator of updates.

The Python client's own `Watch` is not used, since it hangs on a half-open connection:
https://github.com/kubernetes-client/python/issues/1148
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from afterpod.history.objects import EventObject, JobObject, Metadata, PodObject, WatchedObject
from afterpod.history.pod_history import History
from afterpod.records import Record
from afterpod.runtime import metrics
from afterpod.runtime.tasks import Backoff
from afterpod.transport.kube_api import Api, ApiError, ApiStatus

T = TypeVar("T")

# Small pages bound the memory of a list, and the time that the loop spends on one.
PAGE_SIZE = 250
# Objects per update. A whole page would block the event loop, and so the sockets, for 60 ms.
OBJECTS_PER_UPDATE = 25
# A watch that ends sooner than this with no data has failed.
BRIEF_SECONDS = 1
# An Event watch from a stale resourceVersion ends that way, and not with 410 Gone:
# https://github.com/kubernetes/kubernetes/issues/104171
BRIEF_WATCHES_BEFORE_LISTING = 3
GONE = 410


class Resource(NamedTuple):
    name: str
    prefix: str
    type: type[WatchedObject]
    owner_kind: str | None = None  # GROUP/Kind, for a custom resource

    @property
    def group(self) -> str:
        return self.prefix.split("/")[2] if self.prefix.startswith("/apis/") else ""

    @property
    def full_name(self) -> str:
        """With its group if it is a custom resource, since Volcano also has `jobs`."""
        return f"{self.name}.{self.group}" if self.owner_kind else self.name


PODS = Resource("pods", "/api/v1", PodObject)
EVENTS = Resource("events", "/api/v1", EventObject)
JOBS = Resource("jobs", "/apis/batch/v1", JobObject)


@dataclass(frozen=True)
class Watch:
    resource: Resource
    namespace: str | None = None
    node: str | None = None

    @property
    def name(self) -> str:
        return "/".join(
            filter(None, (self.resource.full_name, self.namespace, self.node and f"@{self.node}"))
        )

    @property
    def path(self) -> str:
        scope = f"/namespaces/{self.namespace}" if self.namespace else ""
        return f"{self.resource.prefix}{scope}/{self.resource.name}"

    @property
    def query(self) -> dict[str, Any]:
        return {"fieldSelector": self.node and f"spec.nodeName={self.node}"}

    def rbac_fix(self, verb: str, own_namespace: str | None) -> str:
        """Tell the user which permission to grant when `verb` is forbidden."""
        group = f" (API group {self.resource.group})" if self.resource.group else ""
        where = (
            f"in namespace {self.namespace}"
            if self.namespace
            else "in all namespaces, or, if you have rights in only some, "
            f"pass -n {own_namespace or 'NAMESPACE'}"
        )
        return f"grant the verb `{verb}` on the resource `{self.resource.name}`{group} {where}"


def watches(namespaces: Iterable[str], node: str | None) -> list[Watch]:
    """List the watches needed for these namespaces (none means all), or for one node's pods."""
    return [
        Watch(resource, namespace, node)
        for namespace in dict.fromkeys(namespaces) or [None]
        for resource in ((PODS,) if node else (JOBS, PODS, EVENTS))
    ]


class Update(NamedTuple):
    objects: list[tuple[WatchedObject, bool]]  # each with whether it was deleted
    version: str | None = None  # to resume from, once these are committed
    listed: set[str] | None = None  # at the end of a list, all the uids in it
    failed: bool = False

    def records_for(self, history: History, watch: Watch) -> list[Record]:
        """Show the objects to the history, and return what is new."""
        records: list[Record] = []
        for seen, deleted in self.objects:
            try:
                records += history.observe(seen, time.time(), deleted)
            except ValueError as error:
                metrics.dropped("unreadable-object", f"skipped one of the {watch.name}: {error}")
        return records


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    continue_: str | None = msgspec.field(default=None, name="continue")


class _Page(msgspec.Struct):
    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None


class _WatchEvent(msgspec.Struct, Generic[T]):
    type: str
    object: T


class _MetadataOnly(msgspec.Struct):
    metadata: Metadata


def updates(api: Api, watch: Watch, version: str | None, timeout: float) -> Iterator[Update]:
    """Yield for ever. Only the watch of a custom resource, which may be gone, raises ApiError."""
    backoff = Backoff()
    brief_watches = 0
    may_be_another_cluster = True
    while True:
        verb = "list"
        try:
            if version and may_be_another_cluster and _is_ahead(api, watch, version, timeout):
                version = None
            may_be_another_cluster = False
            if not version:
                for update in _list(api, watch, timeout):
                    yield update
                    version = update.version
            verb = "watch"
            started, resumed_from = time.monotonic(), version
            for update in _watch(api, watch, version, timeout):
                yield update
                version = update.version or version
            has_lasted = time.monotonic() - started >= min(BRIEF_SECONDS, timeout / 2)
            if version != resumed_from or has_lasted:
                brief_watches = 0
                backoff.reset()
                yield Update([], version)
                continue
            brief_watches += 1
            if brief_watches % BRIEF_WATCHES_BEFORE_LISTING == 0:
                version = None
        except ApiError as error:
            if error.status == GONE:
                version = None
            elif watch.resource.owner_kind:
                raise
            else:
                may_be_another_cluster = True
                problem = (
                    watch.rbac_fix(verb, api.namespace) if error.status == 403 else "trying again"
                )
                metrics.failing(
                    f"the watch of {watch.name}", f"cannot {verb} {watch.name}: {error}; {problem}"
                )
                yield Update([], failed=True)
        time.sleep(backoff.next())


def _page(api: Api, watch: Watch, limit: int, after: str | None, timeout: float) -> _Page:
    query = watch.query | {"limit": limit, "continue": after}
    return api.decode(api.get(watch.path, query, _read_timeout(timeout)), _Page)


def _read_timeout(timeout: float) -> float:
    return timeout + max(timeout / 4, 2)


def _is_ahead(api: Api, watch: Watch, version: str, timeout: float) -> bool:
    """Whether our resourceVersion is newer than the cluster's, as after a restore of etcd.

    The server accepts such a watch and then sends nothing:
    https://github.com/kubernetes/kubernetes/issues/107457
    """
    return is_before(current_version(api, watch, timeout), version)


def current_version(api: Api, watch: Watch, timeout: float) -> str:
    return _page(api, watch, 1, None, timeout).metadata.resource_version


def is_before(version: str, other: str) -> bool:
    return version.isdecimal() and other.isdecimal() and int(version) < int(other)


def _list(api: Api, watch: Watch, timeout: float) -> Iterator[Update]:
    listed: set[str] = set()
    after = None
    while True:
        page = _page(api, watch, PAGE_SIZE, after, timeout)
        items = page.items or []
        for start in range(0, len(items), OBJECTS_PER_UPDATE):
            objects = [_decode(watch, item) for item in items[start : start + OBJECTS_PER_UPDATE]]
            listed.update(seen.metadata.uid for seen in objects if seen)
            if any(objects):
                yield Update([(seen, False) for seen in objects if seen])
        if not (after := page.metadata.continue_):
            yield Update([], page.metadata.resource_version, listed)
            return


def _watch(api: Api, watch: Watch, version: str | None, timeout: float) -> Iterator[Update]:
    query = watch.query | {
        "watch": "true",
        "resourceVersion": version,
        "allowWatchBookmarks": "true",
        "timeoutSeconds": max(round(timeout), 1),
    }
    decode_line = msgspec.json.Decoder(_WatchEvent[msgspec.Raw]).decode
    with api.stream(watch.path, query, _read_timeout(timeout)) as body:
        metrics.working(f"the watch of {watch.name}")
        yield Update([])
        for lines in _whole_lines(body):
            objects: list[tuple[WatchedObject, bool]] = []
            for text in lines:
                try:
                    line = decode_line(text)
                except ValueError:
                    raise ApiError(0, f"{api.host} sent a watch line that is not JSON") from None
                # Errors, 410 Gone included, arrive inside an HTTP 200 response:
                # https://github.com/kubernetes/kubernetes/issues/35068
                if line.type == "ERROR":
                    status = msgspec.json.decode(line.object, type=ApiStatus)
                    yield Update(objects, version if objects else None)
                    raise ApiError(status.code, status.message)
                seen = _decode(watch, line.object)
                with contextlib.suppress(ValueError):
                    version = (
                        seen or msgspec.json.decode(line.object, type=_MetadataOnly)
                    ).metadata.resource_version
                if seen and line.type != "BOOKMARK":
                    objects.append((seen, line.type == "DELETED"))
            yield Update(objects, version)


def _whole_lines(body: Iterable[bytes]) -> Iterator[list[bytes]]:
    rest = b""
    for data in body:
        *lines, rest = (rest + data).split(b"\n")
        if lines:
            yield lines


def _decode(watch: Watch, raw: msgspec.Raw) -> WatchedObject | None:
    try:
        seen: WatchedObject = msgspec.json.decode(raw, type=watch.resource.type)
    except ValueError as error:
        metrics.dropped("unreadable-object", f"skipped one of the {watch.resource.name}: {error}")
        return None
    if isinstance(seen, PodObject):
        seen.source = raw
    return seen
