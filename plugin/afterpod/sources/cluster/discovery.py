"""Finds which kinds of owner the API server serves, and at which paths."""

from collections.abc import Collection

import msgspec

from afterpod.history.objects import OwnerObject
from afterpod.sources.cluster.list_watch import Resource
from afterpod.transport.kube_api import Api


class _Version(msgspec.Struct, rename="camel"):
    group_version: str


class _Group(msgspec.Struct):
    name: str
    versions: list[_Version] = []  # the preferred one first


class _Groups(msgspec.Struct):
    groups: list[_Group] = []


class _Resource(msgspec.Struct):
    name: str
    kind: str
    namespaced: bool = False


class _Resources(msgspec.Struct):
    resources: list[_Resource] = []


def discover(api: Api, kinds: Collection[str]) -> dict[str, Resource]:
    """Maps each GROUP/Kind that is served to its best version. Raises ApiError."""
    wanted = {kind.partition("/")[0] for kind in kinds}
    found: dict[str, Resource] = {}
    for group in (api.find("/apis", _Groups) or _Groups()).groups:
        # The kinds of one group can differ in their versions, as Kubeflow's MPIJob does.
        for version in group.versions if group.name in wanted else ():
            prefix = f"/apis/{version.group_version}"
            served = api.find(prefix, _Resources)  # unless it was removed a moment ago
            for each in served.resources if served else ():
                kind = f"{group.name}/{each.kind}"
                if kind in kinds and each.namespaced and "/" not in each.name:
                    found.setdefault(kind, Resource(each.name, prefix, OwnerObject, kind))
    return found
