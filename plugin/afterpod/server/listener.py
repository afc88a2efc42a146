"""Starts and stops the parts of `afterpod serve`."""

import logging
from pathlib import Path

from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import Address
from afterpod.server.front_proxy import FrontProxy
from afterpod.server.http_server import bound_socket, run_application
from afterpod.server.reads import Reads
from afterpod.server.reviews import Reviewer
from afterpod.server.routes import Routes
from afterpod.server.serve_settings import ServeSettings
from afterpod.server.shared_page import SharedPage
from afterpod.server.worker_pool import WorkerPool
from afterpod.transport.kube_api import ClusterSettings, find_api

log = logging.getLogger("afterpod")


async def serve(settings: ServeSettings) -> None:
    """Serve until cancelled."""
    cluster = ClusterSettings(kubeconfig=settings.kubeconfig, context=settings.context)
    if not (api := find_api(cluster)):
        raise UsageError("serve needs a cluster to review its callers: give --kubeconfig")
    roots = tuple(root.absolute() for root in settings.archive or (Path("archive"),))
    for root in roots:
        if not root.is_dir():  # the writer may still be starting
            log.warning("there is no archive at %s yet", root)
    proxy = None
    if settings.tls_cert:
        proxy = FrontProxy(api, settings.tls_cert, settings.tls_key, settings.front_ca)
    pool = WorkerPool(settings.limits)
    reviewer = Reviewer(api, settings.inherit_namespace, roots)
    reads = Reads(roots, settings.cluster, settings.all_clusters, reviewer, proxy, pool)
    routes = Routes(settings, reads, SharedPage(settings, reads) if settings.page_url else None)
    try:
        await pool.start()
        if proxy:
            await proxy.refresh()
        with bound_socket(settings.listen) as bound:
            address = Address(settings.listen.host, bound.getsockname()[1])
            log.info("serving on %s://%s", "https" if proxy else "http", address)
            await (proxy.serve if proxy else run_application)(routes.application(), bound)
    finally:
        pool.stop()
