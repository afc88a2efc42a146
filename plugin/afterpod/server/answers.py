"""The bodies of responses. These functions run in a worker, on a service bound to the caller."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import msgspec

from afterpod.history.objects import Selector
from afterpod.query.model import (
    ListOptions,
    ListPosition,
    LogOptions,
    NotFoundError,
    Row,
    Scope,
    Target,
)
from afterpod.query.service import QueryService
from afterpod.remote.api_format import GROUP, QUERIES, VERSION, Frame, UnknownRouteError
from afterpod.render.log_lines import LineFormat, LineFormatter
from afterpod.render.tables import age
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError, UsageError, parsed

T = TypeVar("T")

_API_VERSION = f"{GROUP}/{VERSION}"
_WHERE_LOGS_ARE = (
    "this installation keeps logs on the nodes' own disks, which the server cannot read. "
    "`kubectl afterpod logs` gets them for a user who may `create` `pods/exec` in afterpod's "
    "namespace, and `kubectl logs` while the pod exists"
)
_COLUMNS = ("Name", "Phase", "Cause", "Restarts", "Workload", "Node", "Message", "Age")
_WIDE_COLUMNS = ("Node", "Message")


def query(
    name: str, arguments: dict[str, Any], logs_on_nodes: bool, service: QueryService
) -> Iterator[bytes]:
    if logs_on_nodes and (name in ("logs", "log_page") or arguments.get("until_archived")):
        raise _logs_elsewhere(service, arguments["target"], arguments["scope"])
    for frame in QUERIES[name].frames(service, arguments):
        yield frame.line()
    lists_failures = getattr(arguments.get("options"), "only_failed", False)
    if logs_on_nodes and (name in ("why", "wait", "overview", "report") or lists_failures):
        yield Frame(warning=f"this answer has no log lines: {_WHERE_LOGS_ARE}").line()
    yield Frame(end=True).line()


def _logs_elsewhere(service: QueryService, target: Target | None, scope: Scope) -> AfterpodError:
    nodes = sorted({row.node for row in service.ls(target, scope) if row.node}) if target else []
    where = f"the logs of {target} are on {', '.join(nodes[:5])}{', ...' * (len(nodes) > 5)}: "
    return AfterpodError(where * bool(nodes) + _WHERE_LOGS_ARE)


class PodsRequest(NamedTuple):
    """A request for `archivedpods`, whose parameters are those of Kubernetes' `pods`."""

    scope: Scope
    given: dict[str, str]
    name: str = ""
    as_table: bool = False
    logs_on_nodes: bool = False

    def is_set(self, parameter: str) -> bool:
        return self.given.get(parameter, "0").lower() not in ("false", "0")  # as in kube-apiserver

    def read(self, parameter: str, parse: Callable[[str], T], default: str) -> T:
        return parsed(parse, self.given.get(parameter, default), parameter)


def pod_list(request: PodsRequest, service: QueryService) -> Iterator[bytes]:
    if request.is_set("watch"):
        raise UnknownRouteError("archivedpods cannot be watched: use `kubectl afterpod wait`")
    field, _, name = request.given.get("fieldSelector", "").replace("==", "=").partition("=")
    if field not in ("", "metadata.name") or "," in name:
        raise UsageError("the only field selector is metadata.name=NAME")
    after = None
    if token := request.given.get("continue"):
        try:
            after = msgspec.json.decode(base64.urlsafe_b64decode(token), type=ListPosition)
        except ValueError:
            raise UsageError("the continue token is not one that this list gave") from None
    limit = wanted + 1 if (wanted := request.read("limit", int, "0")) > 0 else None
    scope = replace(request.scope, selector=request.read("labelSelector", Selector.parse, ""))
    options = ListOptions(only_pods=True, name=name or None, after=after, limit=limit)
    rows, metadata = list(service.ls(None, scope, options)), {}
    if len(rows) == limit:
        rows.pop()
        position = msgspec.json.encode(rows[-1].position)
        metadata["continue"] = base64.urlsafe_b64encode(position).decode()
    items = {"apiVersion": _API_VERSION, "kind": "ArchivedPodList"}
    body = _table(rows) if request.as_table else {**items, "items": list(map(_object, rows))}
    yield msgspec.json.encode({**body, "metadata": metadata})


def pod(request: PodsRequest, service: QueryService) -> Iterator[bytes]:
    rows = service.ls(Target(request.name), request.scope)
    if not (named := [row for row in rows if request.name in (row.pod, row.uid)]):
        raise NotFoundError(f"no pod has the name or uid {request.name}")
    yield msgspec.json.encode(_table(named[-1:]) if request.as_table else _object(named[-1]))


def pod_log(request: PodsRequest, service: QueryService) -> Iterator[bytes]:
    target, scope = Target(request.name), request.scope
    if request.logs_on_nodes:
        raise _logs_elsewhere(service, target, scope)
    if "sinceTime" in request.given:
        scope = replace(scope, since=request.read("sinceTime", times.normalized, ""))
    elif "sinceSeconds" in request.given:
        seconds = request.read("sinceSeconds", int, "")
        scope = replace(scope, since=times.shifted(times.now(), -seconds))
    options = LogOptions(
        container=request.given.get("container") or None,
        follow=request.is_set("follow"),
        previous=request.is_set("previous"),
        tail=tail if (tail := request.read("tailLines", int, "-1")) >= 0 else None,
    )
    result = service.logs(target, scope, options)
    style = LineFormat(timestamps=request.is_set("timestamps"), no_prefix=True)
    formatter = LineFormatter(style, result, True, scope, options, is_for_file=True)
    for batch in result.batches:
        yield formatter.text(batch).encode(errors="backslashreplace")


def _metadata(row: Row) -> dict[str, object]:
    created = f"{row.created[:19]}Z"
    fields = {"name": row.pod, "namespace": row.namespace, "creationTimestamp": created}
    return {
        name: value
        for name, value in {**fields, "uid": row.uid, "labels": row.labels}.items()
        if value
    }


def _object(row: Row) -> dict[str, Any]:
    metadata = _metadata(row)
    return {"apiVersion": _API_VERSION, "kind": "ArchivedPod", "metadata": metadata, "status": row}


def _table(rows: list[Row]) -> dict[str, Any]:
    now = times.now()

    def cells(row: Row) -> list[str | None]:
        status = row.phase, row.cause or row.trouble, row.restarts
        values = *status, row.workload, row.node, row.message, age(row.created, now)
        return [row.pod, *("<none>" if value is None else str(value) for value in values)]

    columns = [(name, int(name in _WIDE_COLUMNS)) for name in _COLUMNS]
    partial = {"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata"}
    return {
        "apiVersion": "meta.k8s.io/v1",
        "kind": "Table",
        "columnDefinitions": [
            {"name": name, "type": "string", "format": "name" * (name == "Name"), "priority": rank}
            for name, rank in columns
        ],
        "rows": [
            {"cells": cells(row), "object": {**partial, "metadata": _metadata(row)}} for row in rows
        ],
    }
