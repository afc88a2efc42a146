"""Chooses what a reading verb reads: a local archive, a server, or the cluster's API."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import click
from click.core import ParameterSource

from afterpod.query.service import QueryService
from afterpod.runtime.errors import UsageError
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


@dataclass(frozen=True)
class ContextSettings:
    """For the verbs that keep running, which `kubectl afterpod` need not start."""

    context: str | None = setting(
        None, "Read from the afterpod API of this kubeconfig context, through kubectl.", "NAME"
    )
    kubeconfig: Path | None = setting(None, "The kubeconfig, for the same.", "FILE", Path)


def open_service(roots: Iterable[Path]) -> QueryService:
    """Create a service for all namespaces that logs its warnings. File modes still limit it."""
    return QueryService(roots, specs=True, warn=log.warning)


def service_for(settings: SourceSettings) -> QueryService:
    """Open the source that the running command names, or the one that `kubectl afterpod` finds."""
    context = click.get_current_context()
    if connect := cast(Callable[[], QueryService] | None, context.obj):
        return connect()
    source_of = context.get_parameter_source
    if settings.server and settings.archive and source_of("server") is source_of("archive"):
        raise UsageError("give either --archive or --server")
    is_typed = source_of("server") is ParameterSource.COMMANDLINE
    if not settings.server or (settings.archive and not is_typed):  # a flag outranks a variable
        return (None if settings.archive else _default_cluster()) or open_service(settings.archive)
    # Imported late, so that a local lookup starts quickly.
    from afterpod.remote.sources import server_service

    return server_service(settings.server, settings.token_file, settings.server_ca)


def named_service(settings: ContextSettings, source: SourceSettings) -> tuple[QueryService, str]:
    """Choose what to read, and name it for the page's header. A flag outranks a variable."""
    context = click.get_current_context()

    def is_typed(*names: str) -> bool:
        return ParameterSource.COMMANDLINE in map(context.get_parameter_source, names)

    if is_typed("context", "kubeconfig") and is_typed("archive", "server"):
        raise UsageError("give only one of --archive, --server and --context")
    has_other = context.obj or source.archive or source.server
    if is_typed("context", "kubeconfig") or (settings.context and not has_other):
        from afterpod.remote.sources import api_service, kubectl_flags

        service = api_service(kubectl_flags(settings.context, settings.kubeconfig))
        return service, f"context {settings.context}" if settings.context else "the cluster"
    service = service_for(source)
    if type(service) is QueryService:
        return service, ", ".join(map(str, source.archive)) or "archive"
    return service, "the cluster" if context.obj else source.server or "the cluster"


def _default_cluster() -> QueryService | None:
    """Without an archive here, ask the cluster that kubectl would."""
    has_cluster = any(map(os.getenv, ("KUBECONFIG", "KUBERNETES_SERVICE_HOST")))
    has_cluster |= os.path.exists(os.path.expanduser("~/.kube/config"))
    if has_cluster and not os.path.exists("archive"):
        from afterpod.remote.sources import cluster_service

        return cluster_service([])
    return None
