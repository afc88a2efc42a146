"""Starts and stops the parts of `afterpod serve`."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from afterpod.remote.api_format import Installation
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import Address
from afterpod.runtime.tasks import until_first_ends
from afterpod.server.front_proxy import FrontProxy
from afterpod.server.reviews import Reviewer
from afterpod.server.routes import Routes
from afterpod.server.serve_settings import ServeSettings
from afterpod.server.worker_pool import WorkerPool
from afterpod.transport.kube_api import ClusterSettings, find_api
from afterpod.transport.security import describe

log = logging.getLogger("afterpod")

# Longer than kube-apiserver's 90 s, so that it never reuses a connection that is being closed.
IDLE_CONNECTION_SECONDS = 100
STOP_SECONDS = 1  # streams never end by themselves


class _Protocol(H11Protocol):
    """Passes the client's certificate to the application, which uvicorn does not do."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        certificate = transport.get_extra_info("peercert")
        self.app_state = {**self.app_state, "client_certificate": certificate}


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the caller handles them, as for every other verb


def _bound_socket(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    is_dual = address.host == "::" and socket.has_dualstack_ipv6()
    if address.host == "::" and not is_dual:  # a host with IPv6 turned off
        family, address = socket.AF_INET, Address("0.0.0.0", address.port)
    try:
        bound = socket.create_server(
            (address.host, address.port), family=family, dualstack_ipv6=is_dual
        )
    except OSError as error:
        raise AfterpodError(f"cannot listen on {address}: {describe(error)}") from None
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return bound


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
    config = uvicorn.Config(
        routes.application(),
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=STOP_SECONDS,
        ssl_context_factory=(lambda *_: proxy.tls_context()) if proxy else None,
    )
    # Its errors are about clients that leave, and answers that are cut off on purpose.
    logging.getLogger("uvicorn.error").addFilter(_is_a_fault)
    server = _Server(config)
    try:
        await pool.start()
        if proxy:
            await proxy.refresh()
        with _bound_socket(settings.listen) as bound:
            address = Address(settings.listen.host, bound.getsockname()[1])
            serving = asyncio.create_task(server.serve([bound]))
            log.info("serving on %s://%s", "https" if proxy else "http", address)
            try:
                others = [proxy.keep_fresh()] if proxy else []
                await until_first_ends([_finished(serving), *others])
            finally:
                server.should_exit = True
                await serving
    finally:
        pool.stop()


async def _finished(task: "asyncio.Task[None]") -> None:
    await asyncio.shield(task)


def _is_a_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return isinstance(error, Exception)
