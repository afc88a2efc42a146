"""Opens an archive that is elsewhere: behind a server, or the cluster's API."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from afterpod.query.service import QueryService
from afterpod.remote.api_client import RemoteService
from afterpod.remote.api_connections import DirectConnection, KubectlConnection
from afterpod.remote.api_format import UnavailableError
from afterpod.runtime.errors import AfterpodError

log = logging.getLogger("afterpod")


def server_service(url: str, token_file: Path | None, ca_file: Path | None) -> QueryService:
    return RemoteService(DirectConnection(url, token_file, ca_file), warn=log.warning)


def kubectl_flags(context: str | None, kubeconfig: Path | None) -> list[str]:
    given = {"context": context, "kubeconfig": kubeconfig}
    return [f"--{name}={value}" for name, value in given.items() if value]


def cluster_service(
    cluster_flags: Sequence[str],
    release: str | None = None,
    can_exec: bool = False,
    needs_logs: bool = False,
) -> QueryService | None:
    """Open the cluster's APIService, if it has a working one of this NAMESPACE[/NAME].

    With `can_exec`, also None if the query would get more for this user through `kubectl exec`.
    """
    if not (program := shutil.which("kubectl")):
        return None
    connection = KubectlConnection(program, cluster_flags)
    try:
        installation = connection.installation()
    except UnavailableError as error:
        log.warning("the cluster's afterpod API is registered, but does not answer: %s", error)
        return None
    except AfterpodError:  # the cluster cannot be reached, which the caller's next step reports
        return None
    if installation is None:
        return None
    namespace = (installation.release or "").partition("/")[0]
    if release and installation.release and release not in (namespace, installation.release):
        return None
    # Without a namespace, kubectl would ask about the user's own.
    if can_exec and namespace and connection.may("create", "exec", namespace):
        lacks_logs = installation.logs_on_nodes and needs_logs
        if lacks_logs or not connection.may("get", "log", None):
            return None
    return RemoteService(connection, warn=log.warning, page=installation.page)


def api_service(cluster_flags: Sequence[str], release: str | None = None) -> QueryService:
    """Open the cluster's API, for callers that make too many queries for `kubectl exec`."""
    if service := cluster_service(cluster_flags, release):
        return service
    raise AfterpodError(
        "kubectl finds no afterpod API in the cluster: an admin can see why with "
        "`kubectl afterpod doctor`. Or name an archive or a server."
    )
