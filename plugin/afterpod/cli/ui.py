"""`ui`: serves the web pages on loopback, and opens them in a browser."""

import asyncio
import contextlib
import logging
import os
import sys
import threading
import webbrowser
from dataclasses import dataclass

import click

from afterpod.cli.flags import takes
from afterpod.cli.query_source import ContextSettings, SourceSettings, named_service
from afterpod.history.objects import Selector
from afterpod.query.model import ForbiddenError
from afterpod.query.service import QueryService
from afterpod.remote.api_client import RemoteService
from afterpod.runtime.errors import UsageError
from afterpod.runtime.process import until_signalled
from afterpod.runtime.settings import Address, namespace_name, setting


def _selector_text(text: str) -> str:
    Selector.parse(text)  # reports a mistake here, and not only on the page
    return text


@dataclass(frozen=True)
class UiSettings:
    listen: Address = setting(
        Address("127.0.0.1", 0),
        "Where to listen, on loopback. [default: 127.0.0.1 and a free port]",
        "HOST:PORT",
        Address.parse,
    )
    no_browser: bool = setting(False, "Only print the URL.")
    namespace: str | None = setting(None, "Open on this namespace.", "NAME", namespace_name, "-n")
    selector: str | None = setting(None, "Open on these labels.", "LABELS", _selector_text, "-l")

    def __post_init__(self) -> None:
        if self.listen.path is not None or not self.listen.is_local:
            raise UsageError(
                f"ui shows all that you may read, so it listens only on loopback, not on "
                f"{self.listen}: use `ssh -L` from another machine, or `afterpod serve` for a team"
            )


def _has_desktop() -> bool:
    """Without one, `webbrowser` would start a text browser in this terminal."""
    return sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _sign_in(service: RemoteService, settings: UiSettings) -> None:
    from afterpod.server.ui.urls import url  # imported late, so that --help starts faster

    filters = {"namespace": settings.namespace, "selector": settings.selector}
    address = url(f"{(service.page or '').rstrip('/')}/sign-in", **filters)
    # In the fragment, which reaches no server's log.
    address += f"#code={service.sign_in_code(settings.namespace)}"
    click.echo(address)
    click.echo("afterpod: that URL signs one browser in as you, within a minute", err=True)
    if not settings.no_browser and _has_desktop():
        webbrowser.open(address)


async def _serve(service: QueryService, name: str, settings: UiSettings) -> None:
    # Imported late, so that --help starts faster.
    from afterpod.server.http_server import bound_socket, run_application
    from afterpod.server.ui.guard import Guard
    from afterpod.server.ui.local_pages import LocalPages
    from afterpod.server.ui.urls import url

    logging.getLogger("afterpod").addHandler(pages := LocalPages(service, name))
    with bound_socket(settings.listen) as bound:
        address = Address(settings.listen.host, bound.getsockname()[1])
        guard = Guard(pages)
        home = f"http://{address}/"
        filters = {"namespace": settings.namespace, "selector": settings.selector}
        click.echo(url(home, **filters, token=guard.token))
        click.echo("afterpod: open that URL in a browser; Ctrl-C stops the page", err=True)
        if not settings.no_browser and _has_desktop():
            once = url(home, **filters, token=guard.single_use_token())
            threading.Thread(target=webbrowser.open, args=[once], daemon=True).start()
        await run_application(guard, bound)


@click.command()
@takes(UiSettings, ContextSettings, SourceSettings)
def command(settings: UiSettings, context: ContextSettings, source: SourceSettings) -> None:
    """Browse failures, workloads and logs in a web page.

    It listens on loopback, and prints its URL, which holds a random token. If the cluster has a
    shared page, it signs your browser in to that instead, unless you give --listen.
    """
    service, name = named_service(context, source)
    has_listen = click.get_current_context().params["listen"] is not None
    if isinstance(service, RemoteService) and service.page and not has_listen:
        _sign_in(service, settings)
        return
    # A wrong path or token is reported here. A missing right is not: a page can name a namespace.
    with contextlib.suppress(ForbiddenError):
        service.namespaces()
    asyncio.run(until_signalled(_serve(service, name, settings)))
