"""Starts and stops the parts of `afterpod serve`."""

import asyncio
import logging
from pathlib import Path

from uvicorn.protocols.http.h11_impl import H11Protocol

from afterpod.remote.api_format import Installation
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address
from afterpod.runtime.tasks import until_first_ends
from afterpod.server.front_proxy import FrontProxy
from afterpod.server.http_server import bound_socket, run_application
from afterpod.server.reviews import Reviewer
from afterpod.server.routes import Routes
from afterpod.server.serve_settings import ServeSettings
from afterpod.server.worker_pool import WorkerPool
from afterpod.transport.kube_api import ClusterSettings, find_api

log = logging.getLogger("afterpod")

# Longer than kube-apiserver's 90 s, so that it never reuses a connection that is being closed.
IDLE_CONNECTION_SECONDS = 100


class _Protocol(H11Protocol):
    """Passes the client's certificate to the application, which uvicorn does not do."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        certificate = transport.get_extra_info("peercert")
        self.app_state = {**self.app_state, "client_certificate": certificate}


async def serve(settings: ServeSettings) -> None:
    """Serve until cancelled."""
    cluster = ClusterSettings(kubeconfig=settings.kubeconfig, context=settings.context)
    if not (api := find_api(cluster)):
        raise UsageError("serve needs a cluster to review its callers: give --kubeconfig")
    roots = tuple(root.absolute() for root in settings.archive or (Path("archive"),))
    for root in roots:
        if not root.is_dir():  # the writer may still be starting
            log.warning("there is no archive at %s yet", root)
    proxy = FrontProxy(api, settings.tls_cert, settings.tls_key) if settings.tls_cert else None
    pool = WorkerPool(settings.limits)
    routes = Routes(
        roots,
        settings.cluster,
        Installation(release=settings.installed_as, logs_on_nodes=settings.logs_on_nodes),
        Reviewer(api, settings.inherit_namespace),
        proxy,
        pool,
    )
    try:
        await pool.start()
        if proxy:
            await proxy.refresh()
        with bound_socket(settings.listen) as bound:
            address = Address(settings.listen.host, bound.getsockname()[1])
            serving = run_application(
                routes.application(),
                bound,
                http=_Protocol,
                timeout_keep_alive=IDLE_CONNECTION_SECONDS,
                ssl_context_factory=(lambda *_: proxy.tls_context()) if proxy else None,
            )
            log.info("serving on %s://%s", "https" if proxy else "http", address)
            await until_first_ends([serving, *([proxy.keep_fresh()] if proxy else [])])
    finally:
        pool.stop()
