"""The documents by which kube-apiserver and kubectl learn of the API."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from afterpod.remote.api_format import BASE_PATH, GROUP, VERSION, Installation
from afterpod.server.responses import JSON
from afterpod.server.serve_settings import ListenerSettings

PATHS = ("/apis", f"/apis/{GROUP}", BASE_PATH)

_GROUP_VERSION = {"groupVersion": f"{GROUP}/{VERSION}", "version": VERSION}
_API_GROUP = {"name": GROUP, "versions": [_GROUP_VERSION], "preferredVersion": _GROUP_VERSION}
# Without `delete` and `watch`, so that the namespace controller and the garbage collector never
# ask for these.
_RESOURCES = [
    {"name": name, "singularName": singular, "namespaced": True, "kind": "ArchivedPod", "verbs": v}
    for name, singular, v in (
        ("archivedpods", "archivedpod", ["get", "list"]),
        ("archivedpods/log", "", ["get"]),
    )
]


def document(path: str, settings: ListenerSettings) -> Response:
    installation = Installation(
        release=settings.installed_as, logs_on_nodes=settings.logs_on_nodes, page=settings.page_url
    )
    resources = {**_GROUP_VERSION, "resources": _RESOURCES, "afterpod": installation}
    documents: tuple[Mapping[str, object], ...] = (
        {"kind": "APIGroupList", "groups": [_API_GROUP]},
        {"kind": "APIGroup", **_API_GROUP},
        {"kind": "APIResourceList", **resources},
    )
    body = msgspec.json.encode({"apiVersion": "v1", **documents[PATHS.index(path)]})
    return Response(body, media_type=JSON)
