"""The API server's audit log, the only source for refused pods and for who deleted a pod.

Only the fields declared here are read, so request and response bodies are never kept.
"""

import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import field

from afterpod.forward.framing import each_entry
from afterpod.forward.tolerant_decoder import open_entry, plain
from afterpod.history.identities import Identity
from afterpod.history.objects import Metadata, ObjectReference
from afterpod.history.pod_history import History
from afterpod.history.private_values import without_private_values
from afterpod.records import CLUSTER, Audit, Record, Reference
from afterpod.runtime import metrics, times
from afterpod.sources.cluster.tracker import Tracker

API_GROUP = "audit.k8s.io/"
# A refusal lists every fault of the spec. This holds about a hundred.
MAX_MESSAGE_CHARACTERS = 16_384
# A deletion's time on the pod is cut to the second, and the request takes a moment.
SAME_DELETION_SECONDS = 2

# Not a bare `audit`, under which people send their applications' and their hosts' own logs.
_TAG = re.compile(r"(kube|k8s|kubernetes|kube-apiserver)[-._]audit(\..*)?")
_KINDS = {("", "pods"): "Pod", ("batch", "jobs"): "Job"}
_DRY_RUN = re.compile(r"[?&]dryRun=")


class _CamelCase(msgspec.Struct, kw_only=True, rename="camel", gc=False):
    pass


class _User(_CamelCase, kw_only=True):
    username: str = ""


class _ObjectRef(_CamelCase, kw_only=True):
    api_group: str = ""
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""


class _Details(_CamelCase, kw_only=True):
    kind: str = ""
    name: str = ""
    uid: str | None = None


class _Response(_CamelCase, kw_only=True):
    code: int = 0
    reason: str | None = None
    message: str = ""
    details: _Details | None = None


class Request(_CamelCase, kw_only=True):
    """An audit event: one stage of one request to the API server."""

    audit_id: str = field(name="auditID")
    verb: str
    request_received_timestamp: str
    stage: str = "ResponseComplete"
    request_uri: str = field(default="", name="requestURI")
    user: _User = field(default_factory=_User)
    impersonated_user: _User | None = None
    object_ref: _ObjectRef = field(default_factory=_ObjectRef)
    response_status: _Response | None = None

    @property
    def key(self) -> str:
        """A key to find duplicates by. The audit id is not enough, since a client may choose it."""
        identity = f"{self.audit_id} {self.request_received_timestamp}"
        return blake2b(identity.encode(), digest_size=10).hexdigest()

    @property
    def is_eviction(self) -> bool:
        return (self.verb, self.object_ref.subresource) == ("create", "eviction")

    @property
    def is_relevant(self) -> bool:
        """Whether it is a refused creation or a successful deletion of a pod or Job."""
        target, response = self.object_ref, self.response_status
        if (
            (target.api_group, target.resource) not in _KINDS
            or (target.subresource and not self.is_eviction)
            or self.stage not in ("ResponseComplete", "Panic")
            or response is None
            or _DRY_RUN.search(self.request_uri)
        ):
            return False
        if self.verb == "create" and not self.is_eviction:
            return response.code >= 400
        return (
            (self.verb in ("delete", "deletecollection") or self.is_eviction)
            and 200 <= response.code < 300
            # Kubelet ends every graceful deletion with a request of its own.
            and not self.user.username.startswith("system:node:")
        )


def read_request(content: Any) -> Request:
    """Parse an audit event. Raises ValueError, which quotes none of the content."""
    request = msgspec.convert(content, Request)
    try:
        request.request_received_timestamp = times.normalized(request.request_received_timestamp)
    except ValueError:
        raise ValueError("its requestReceivedTimestamp is not a time") from None
    return request


def record_of(request: Request, history: History) -> Audit | None:
    """Make the record of a relevant request, or None if its pod is outside the selector."""
    target, response = request.object_ref, request.response_status or _Response()
    details, kind = response.details or _Details(), _KINDS[target.api_group, target.resource]
    if details.kind not in ("", kind, target.resource):  # such as the namespace that is missing
        details = _Details()
    name = target.name or details.name  # a generated name is only in the reply
    is_refusal = response.code >= 400
    record = Audit(
        time=request.request_received_timestamp,
        namespace=target.namespace or CLUSTER,
        pod=name if kind == "Pod" and name else None,
        cluster=history.policy.cluster,
        message=history.policy.redact.text(
            _refusal(response, kind) if is_refusal else _deletion(request, kind, name)
        )[:MAX_MESSAGE_CHARACTERS],
        object=Reference(kind=kind, name=name, uid=details.uid) if name else None,
        verb="delete" if request.is_eviction else request.verb,
        user=request.user.username or None,
        code=response.code,
        reason="Eviction" if request.is_eviction else response.reason,
        audit_id=request.audit_id,
    )
    workloads = history.policy.workloads
    if not is_refusal and (pod := _deleted_pod(record, history)):
        record.uid, record.node = pod.uid, pod.node
        record.workload, record.workload_uid = pod.workload, pod.workload_uid
        return None if pod.ignored else record
    if record.pod:
        record.workload, record.workload_uid, *_ = workloads.of_pod(Metadata(name=name))
    elif name:
        job = ObjectReference(api_version="batch/v1", kind=kind, name=name, uid=details.uid)
        record.workload, record.workload_uid, *_ = workloads.of_object(job)
    return record


def _refusal(response: _Response, kind: str) -> str:
    # At level Metadata, older servers log the code and the reason but not always the message.
    message = without_private_values(response.message[: 2 * MAX_MESSAGE_CHARACTERS])
    return message or f"the {kind} was refused with HTTP {response.code} ({response.reason or '?'})"


def _deletion(request: Request, kind: str, name: str) -> str:
    who = request.user.username or "an unnamed user"
    if request.impersonated_user:
        who += f" acting as {request.impersonated_user.username}"
    noun = "pod" if kind == "Pod" else kind
    if not name:
        return f"{noun}s of this namespace were deleted in one request by {who}"
    return f"{noun} {name} was {'evicted' if request.is_eviction else 'deleted'} by {who}"


def _deleted_pod(record: Audit, history: History) -> Identity | None:
    """Find the deleted pod by its name and deletion time, since the audit log has no uid."""
    pod = history.identities.named(record.namespace, record.pod or "", record.time)
    deleted_at = pod and history.pods[pod.uid].last.deletion_time
    is_same = (
        deleted_at and abs(times.seconds_between(deleted_at, record.time)) <= SAME_DELETION_SECONDS
    )
    return pod if is_same else None


def is_audit_tag(tag: str) -> bool:
    return _TAG.fullmatch(tag) is not None


def _contents(entry: memoryview) -> Iterator[Any]:
    """Yield an entry's audit events. Fluent sends a raw line, a parsed one or a webhook's list."""
    time, _, pairs = open_entry(entry)
    if time is None:
        return
    content = plain(pairs)
    line = content.get("log") or content.get("message")
    if "auditID" not in content and isinstance(line, str):
        content = msgspec.json.decode(line)
    items = content.get("items") if isinstance(content, dict) else None
    yield from items if isinstance(items, list) else [content]


def audit_records(entries: memoryview, tracker: Tracker) -> list[Record]:
    """Turn Forward entries into records.

    An unreadable entry is counted and dropped, since it could be part of a request body.
    """
    requests: dict[str, Request] = {}
    for entry in each_entry(entries):
        try:
            contents = list(_contents(entry))
        except (ValueError, TypeError, RecursionError) as error:
            _count_unreadable(error)
            continue
        for content in contents:
            try:
                if (request := read_request(content)).is_relevant:
                    requests[request.key] = request
            except ValueError as error:
                _count_unreadable(error)
    records = (record_of(request, tracker.history) for request in requests.values())
    return [record for record in records if record]


def _count_unreadable(error: Exception) -> None:
    metrics.dropped("unreadable-audit", f"skipped an entry that is not an audit event: {error}")
