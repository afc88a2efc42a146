"""Chooses what a reading verb reads: a local archive, a server, or the cluster's API."""

import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
from click.core import ParameterSource

from afterpod.query.service import QueryService
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import setting

log = logging.getLogger("afterpod")


@dataclass(frozen=True)
class SourceSettings:
    archive: tuple[Path, ...] = setting(
        (),
        "The archive's folder; repeat it to merge several. [default: archive, or else the cluster]",
        "DIR",
        Path,
    )
    server: str | None = setting(None, "Read from this `afterpod serve` instead.", "URL")
    token_file: Path | None = setting(
        None, "With --server: a Kubernetes token. [default: $AFTERPOD_TOKEN]", "FILE", Path
    )
    server_ca: Path | None = setting(
        None, "With --server: the CA of its certificate. [default: the system's]", "FILE", Path
    )


def _warn(text: str) -> None:
    log.warning("%s", text)


def open_service(roots: Iterable[Path]) -> QueryService:
    """Create a service for all namespaces that logs its warnings. File modes still limit it."""
    return QueryService(roots, specs=True, warn=_warn)


def service_for(settings: SourceSettings) -> QueryService:
    """Open the source that the running command names, or the one that `kubectl afterpod` found."""
    context = click.get_current_context()
    if isinstance(context.obj, QueryService):
        return context.obj
    source_of = context.get_parameter_source
    if settings.server and settings.archive and source_of("server") is source_of("archive"):
        raise UsageError("give either --archive or --server")
    is_typed = source_of("server") is ParameterSource.COMMANDLINE
    if not settings.server or (settings.archive and not is_typed):  # a flag outranks a variable
        return (None if settings.archive else _default_cluster()) or open_service(settings.archive)
    if settings.archive and source_of("archive") is ParameterSource.DEFAULT:  # --from has set it
        raise UsageError("give either --from or --server")
    # Imported late, so that a local lookup starts quickly.
    from afterpod.remote.api_client import RemoteService
    from afterpod.remote.api_connections import DirectConnection

    connection = DirectConnection(settings.server, settings.token_file, settings.server_ca)
    return RemoteService(connection, warn=_warn)


def _default_cluster() -> QueryService | None:
    """Without an archive here, ask the cluster that kubectl would."""
    has_cluster = any(map(os.getenv, ("KUBECONFIG", "KUBERNETES_SERVICE_HOST")))
    has_cluster |= os.path.exists(os.path.expanduser("~/.kube/config"))
    if has_cluster and not os.path.exists("archive"):
        return cluster_service([])
    return None


def cluster_service(
    kubectl_flags: Sequence[str], release: str | None = None, exec_verb: str | None = None
) -> QueryService | None:
    """Open the cluster's APIService, if it has a working one of this NAMESPACE[/NAME].

    With `exec_verb`, also None if that verb would get more for this user through `kubectl exec`.
    """
    from afterpod.remote.api_client import RemoteService
    from afterpod.remote.api_connections import KubectlConnection
    from afterpod.remote.api_format import UnavailableError

    if not (program := shutil.which("kubectl")):
        return None
    connection = KubectlConnection(program, kubectl_flags)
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
    if exec_verb and namespace and connection.may("create", "exec", namespace):
        lacks_logs = installation.logs_on_nodes and exec_verb not in ("events", "ls")
        if lacks_logs or not connection.may("get", "log", None):
            return None
    return RemoteService(connection, warn=_warn, page=installation.page)
