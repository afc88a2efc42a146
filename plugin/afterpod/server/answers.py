"""The bodies of responses. These functions run in a worker, on a service bound to the caller."""

import base64
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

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
from afterpod.remote.api_format import GROUP, QUERIES, VERSION, Frame
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError, UsageError

_API_VERSION = f"{GROUP}/{VERSION}"
_WHERE_LOGS_ARE = (
    "this installation keeps logs on the nodes' own disks, which the server cannot read. "
    "`kubectl afterpod logs` gets them for a user who may `create` `pods/exec` in afterpod's "
    "namespace, and `kubectl logs` while the pod exists"
)
# Each column's name, its priority (1 is shown only with `-o wide`), and the row's field.
_COLUMNS = (
    ("Phase", 0, "phase"),
    ("Cause", 0, "cause"),
    ("Restarts", 0, "restarts"),
    ("Workload", 0, "workload"),
    ("Node", 1, "node"),
    ("Message", 1, "message"),
)


def query(
    name: str, arguments: dict[str, Any], logs_on_nodes: bool, service: QueryService
) -> Iterator[bytes]:
    if logs_on_nodes and (name in ("logs", "log_page") or arguments.get("until_archived")):
        raise _logs_elsewhere(service, arguments["target"], arguments["scope"])
    for frame in QUERIES[name].frames(service, arguments):
        yield frame.line()
    if logs_on_nodes and name.startswith(("why", "wait")):
        yield Frame(warning=f"this answer has no log lines: {_WHERE_LOGS_ARE}").line()
    yield Frame(end=True).line()


def _logs_elsewhere(service: QueryService, target: Target | None, scope: Scope) -> AfterpodError:
    nodes = sorted({row.node for row in service.ls(target, scope) if row.node}) if target else []
    where = f"the logs of {target} are on {', '.join(nodes[:5])}{', ...' * (len(nodes) > 5)}: "
    return AfterpodError(where * bool(nodes) + _WHERE_LOGS_ARE)


class Listing(NamedTuple):
    """The parameters of a list or a get."""

    scope: Scope
    name: str | None
    as_table: bool
    limit: int = 0
    after: str = ""  # the `continue` token


def pod_list(listing: Listing, service: QueryService) -> Iterator[bytes]:
    after = None
    if listing.after:
        try:
            after = msgspec.json.decode(base64.urlsafe_b64decode(listing.after), type=ListPosition)
        except ValueError:
            raise UsageError("the continue token is not one that this list gave") from None
    limit = listing.limit + 1 if listing.limit > 0 else None
    options = ListOptions(only_pods=True, name=listing.name, after=after, limit=limit)
    rows, metadata = list(service.ls(None, listing.scope, options)), {}
    if len(rows) == limit:
        rows.pop()
        token = base64.urlsafe_b64encode(msgspec.json.encode(rows[-1].position))
        metadata["continue"] = token.decode()
    items = {
        "apiVersion": _API_VERSION,
        "kind": "ArchivedPodList",
    }
    body = _table(rows) if listing.as_table else {**items, "items": list(map(_object, rows))}
    yield msgspec.json.encode({**body, "metadata": metadata})


def _newest_named(service: QueryService, name: str, scope: Scope) -> Row:
    if rows := [row for row in service.ls(Target(name), scope) if name in (row.pod, row.uid)]:
        return rows[-1]
    raise NotFoundError(f"no pod has the name or uid {name}")


def pod(listing: Listing, service: QueryService) -> Iterator[bytes]:
    row = _newest_named(service, listing.name or "", listing.scope)
    yield msgspec.json.encode(_table([row]) if listing.as_table else _object(row))


def pod_log(
    name: str,
    scope: Scope,
    options: LogOptions,
    timestamps: bool,
    logs_on_nodes: bool,
    service: QueryService,
) -> Iterator[bytes]:
    if logs_on_nodes:
        raise _logs_elsewhere(service, Target(name), scope)
    is_continued = False
    for batch in service.logs(Target(name), scope, options).batches:
        parts = []
        for line in filter(None, batch.lines):
            stamp = f"{line.time} " if timestamps and not is_continued else ""
            parts += [stamp, line.message, "" if line.partial else "\n"]
            is_continued = line.partial
        yield "".join(parts).encode(errors="backslashreplace")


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
        shown = msgspec.structs.replace(row, cause=row.cause or row.trouble)
        values = (getattr(shown, field) for *_, field in _COLUMNS)
        age = times.duration_text(times.seconds_between(row.created, now))
        return [row.pod, *("<none>" if value is None else str(value) for value in values), age]

    columns = [("Name", 0), *(column[:2] for column in _COLUMNS), ("Age", 0)]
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
