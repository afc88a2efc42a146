"""Runs an ASGI application under uvicorn, for `serve` and `ui`."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import Address
from afterpod.transport.security import describe

STOP_SECONDS = 1  # streams never end by themselves
# The cursor of a followed log, which is in the URL, takes about 8 bytes for each pod.
MAX_REQUEST_HEAD_BYTES = 256 << 10


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the caller handles them, as for every other verb


def bound_socket(address: Address) -> socket.socket:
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


async def run_application(application: ASGIApp, bound: socket.socket, **options: Any) -> None:
    """Answer requests on the socket until cancelled. `options` are uvicorn's."""
    config = uvicorn.Config(
        application,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        h11_max_incomplete_event_size=MAX_REQUEST_HEAD_BYTES,
        timeout_graceful_shutdown=STOP_SECONDS,
        **options,
    )
    # Its errors are about clients that leave, and answers that are cut off on purpose.
    logging.getLogger("uvicorn.error").addFilter(_is_a_fault)
    server = _Server(config)
    serving = asyncio.create_task(server.serve([bound]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await serving


def _is_a_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return isinstance(error, Exception)
