"""Whether the API server answers, and grants what `run` will ask of it."""

from collections.abc import Iterator

import msgspec

from afterpod.doctor.findings import Finding, failure, ok, skipped, warning
from afterpod.pipeline import RunSettings
from afterpod.runtime.errors import AfterpodError
from afterpod.sources.cluster.list_watch import EVENTS, JOBS, PODS, Watch
from afterpod.transport.kube_api import CONNECT_SECONDS, Api, ApiError, find_api

UNAUTHORIZED, FORBIDDEN, NOT_FOUND = 401, 403, 404

_NAME_A_CLUSTER = "name a working kubeconfig with --kubeconfig, or pass --no-cluster"
_REACH_IT = "check the server's address, and any proxy, firewall or NetworkPolicy on the way"


class _Version(msgspec.Struct, rename="camel"):
    git_version: str


class _Page(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


class Access:
    """Permissions are tried only once the connection has been shown to work."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._api: Api | None = None

    def connection(self) -> Iterator[Finding]:
        if self._settings.cluster.no_cluster:
            yield skipped("--no-cluster is set")
            return
        try:
            api = find_api(self._settings.cluster)
        except AfterpodError as error:
            yield failure(str(error), _NAME_A_CLUSTER)
            return
        if api is None:
            problem = "no kubeconfig was found, so there would be no Events or endings"
            yield failure(problem, _NAME_A_CLUSTER)
            return
        try:
            version = msgspec.json.decode(api.get("/version", {}, CONNECT_SECONDS), type=_Version)
        except ApiError as error:
            is_refused = error.status in (UNAUTHORIZED, FORBIDDEN)
            yield failure(str(error), f"renew {api.credentials}" if is_refused else _REACH_IT)
        except ValueError:
            yield failure(f"{api.host} does not answer as a Kubernetes API server", _REACH_IT)
        else:
            self._api = api
            yield ok(f"Kubernetes {version.git_version} at {api.host}, by {api.credentials}")

    def permissions(self) -> Iterator[Finding]:
        if not (api := self._api):
            yield skipped("there is no connection to try them on")
            return
        node, namespaces = self._settings.cluster.node, self._settings.scope.namespace
        resources = (PODS,) if node else (PODS, EVENTS, JOBS)
        problems: list[Finding] = []
        for namespace in dict.fromkeys(namespaces) or [None]:
            for resource in resources:
                problems += _try_watch(api, Watch(resource, namespace, node))
            if self._settings.api_logs.api_logs:
                problems += _try_logs(api, namespace)
        yield from problems
        if not any(problem.level == "FAIL" for problem in problems):
            names = ", ".join(resource.name for resource in resources)
            yield ok(f"may list and watch {names} in {', '.join(namespaces) or 'all namespaces'}")


def _try_watch(api: Api, watch: Watch) -> Iterator[Finding]:
    """The requests themselves, since asking for a review would need the verb `create`."""
    for verb, query in (("list", {"limit": 1}), ("watch", {"watch": "true", "timeoutSeconds": 1})):
        try:
            with api.stream(watch.path, watch.query | query, CONNECT_SECONDS) as body:
                page = b"".join(body) if verb == "list" else None
        except ApiError as error:
            mend = watch.advice(verb) if error.status == FORBIDDEN else _REACH_IT
            yield failure(f"cannot {verb} {watch.name}: {error}", mend)
            continue
        is_all_of_a_node = watch.node and not watch.namespace
        if is_all_of_a_node and page and not msgspec.json.decode(page, type=_Page).items:
            yield warning(
                f"no pod is on a node named {watch.node}",
                "give --node the name that `kubectl get nodes` shows",
            )


def _try_logs(api: Api, namespace: str | None) -> Iterator[Finding]:
    """Permission is checked before existence, so the pod need not exist."""
    path = f"/api/v1/namespaces/{namespace or 'default'}/pods/afterpod-doctor/log"
    try:
        api.get(path, {"limitBytes": 1}, CONNECT_SECONDS)
    except ApiError as error:
        if error.status != NOT_FOUND:
            where = f"namespace {namespace}" if namespace else "all namespaces"
            grant = f"grant the verb `get` on the resource `pods/log` in {where}"
            mend = grant if error.status == FORBIDDEN else _REACH_IT
            yield failure(f"cannot get logs for --api-logs: {error}", mend)
