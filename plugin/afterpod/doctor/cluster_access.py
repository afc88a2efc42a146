"""Checks that the API server answers, and allows the requests that `run` makes."""

from collections.abc import Iterator

import msgspec

from afterpod.doctor.findings import Finding, failure, ok, skipped, warning
from afterpod.history.workloads import Workloads
from afterpod.pipeline import RunSettings
from afterpod.runtime.errors import AfterpodError
from afterpod.sources.apilogs.log_stream import check_log_access
from afterpod.sources.cluster.discovery import discover
from afterpod.sources.cluster.list_watch import Watch, watches
from afterpod.transport.kube_api import CONNECT_SECONDS, Api, ApiError, find_api

UNAUTHORIZED, FORBIDDEN = 401, 403

_FIX_KUBECONFIG = "name a working kubeconfig with --kubeconfig, or pass --no-cluster"
_FIX_NETWORK = "check the server's address, and any proxy, firewall or NetworkPolicy on the way"


class _Version(msgspec.Struct, rename="camel"):
    git_version: str


class _Page(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


class ClusterAccess:
    """The two cluster checks. Permissions are checked only if the connection check passed."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._api: Api | None = None

    def check_connection(self) -> Iterator[Finding]:
        if self._settings.cluster.no_cluster:
            yield skipped("--no-cluster is set")
            return
        try:
            api = find_api(self._settings.cluster)
        except AfterpodError as error:
            yield failure(str(error), _FIX_KUBECONFIG)
            return
        if api is None:
            problem = "no kubeconfig was found, so there would be no Events or endings"
            yield failure(problem, _FIX_KUBECONFIG)
            return
        try:
            version = api.decode(api.get("/version", {}, CONNECT_SECONDS), _Version)
        except ApiError as error:
            is_refused = error.status in (UNAUTHORIZED, FORBIDDEN)
            yield failure(str(error), f"renew {api.credentials}" if is_refused else _FIX_NETWORK)
        else:
            self._api = api
            yield ok(f"Kubernetes {version.git_version} at {api.host}, using {api.credentials}")

    def check_permissions(self) -> Iterator[Finding]:
        if not (api := self._api):
            yield skipped("there is no connection to the cluster")
            return
        node, namespaces = self._settings.cluster.node, self._settings.scope.namespace
        needed = watches(namespaces, node)
        problems = [problem for watch in needed for problem in _try_watch(api, watch)]
        if self._settings.api_logs.api_logs:
            for namespace in dict.fromkeys(watch.namespace for watch in needed):
                problems += _try_logs(api, namespace)
        yield from problems
        if not any(problem.level == "FAIL" for problem in problems):
            names = ", ".join(dict.fromkeys(watch.resource.name for watch in needed))
            yield ok(f"may list and watch {names} in {', '.join(namespaces) or 'all namespaces'}")
        if not node:
            yield from self._check_owners(api)

    def _check_owners(self, api: Api) -> Iterator[Finding]:
        """Check the custom resources that own pods. `run` also works without them."""
        try:
            resources = discover(api, Workloads(self._settings.workloads).owner_kinds).values()
        except ApiError as error:
            yield warning(f"cannot look for the kinds that own pods: {error}", _FIX_NETWORK)
            return
        allowed = []
        for resource in resources:
            needed = (Watch(resource, each) for each in self._settings.scope.namespace or [None])
            if problem := next((p for watch in needed for p in _try_watch(api, watch)), None):
                yield warning(
                    f"cannot watch {resource.full_name}, so their workloads are judged only by "
                    "their Events and pods",
                    problem.fix or _FIX_NETWORK,
                )
            else:
                allowed.append(resource.full_name)
        if allowed:
            yield ok(f"may list and watch {', '.join(allowed)}")


def _try_watch(api: Api, watch: Watch) -> Iterator[Finding]:
    """Make the real requests, since a SelfSubjectAccessReview would need the verb `create`."""
    for verb, query in (("list", {"limit": 1}), ("watch", {"watch": "true", "timeoutSeconds": 1})):
        try:
            with api.stream(watch.path, watch.query | query, CONNECT_SECONDS) as body:
                page = b"".join(body) if verb == "list" else None
        except ApiError as error:
            fix = watch.rbac_fix(verb, api.namespace) if error.status == FORBIDDEN else _FIX_NETWORK
            yield failure(f"cannot {verb} {watch.name}: {error}", fix)
            continue
        covers_whole_node = watch.node and not watch.namespace
        if covers_whole_node and page and not msgspec.json.decode(page, type=_Page).items:
            yield warning(
                f"no pod is on a node named {watch.node}",
                "give --node the name that `kubectl get nodes` shows",
            )


def _try_logs(api: Api, namespace: str | None) -> Iterator[Finding]:
    try:
        check_log_access(api, namespace or "default")
    except ApiError as error:
        where = f"namespace {namespace}" if namespace else "all namespaces"
        grant = f"grant the verb `get` on the resource `pods/log` in {where}"
        fix = grant if error.status == FORBIDDEN else _FIX_NETWORK
        yield failure(f"cannot get logs for --api-logs: {error}", fix)
