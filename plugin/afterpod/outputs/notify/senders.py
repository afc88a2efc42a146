"""Sends one message to one URL: through Apprise, or as JSON to a webhook.

A URL is a secret, so no error here repeats any part of it.
"""

import contextlib
import logging
import re
import time
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
import urllib3

from afterpod import __version__
from afterpod.outputs.notify.notices import Notice, style_of
from afterpod.transport.http_pool import Tls, tls_context

CONNECT_SECONDS, ANSWER_SECONDS = 10, 30
# These are about the destination or the URL, whatever the message is.
_DOWN = frozenset({401, 404, 410, 429, 502, 503, 504})
_BAD_CONTENT = frozenset({400, 413, 415, 422})
# In Apprise's warnings. The rest of their text can quote the URL.
_HTTP_STATUS = re.compile(r"\berror=(\d{3})\b")


class Failure(NamedTuple):
    problem: str  # follows "the destination"
    is_outage: bool = False  # no other message would get through either
    is_unanswered: bool = False  # the message may have arrived
    blames_content: bool = False


_UNREACHABLE = Failure("cannot be reached, or refused it", is_outage=True)
_UNANSWERED = Failure("did not answer in time", is_unanswered=True)


def _refusal(statuses: Collection[int]) -> Failure:
    return Failure(
        f"answered HTTP {min(statuses)}",
        is_outage=_DOWN.issuperset(statuses),
        blames_content=not _BAD_CONTENT.isdisjoint(statuses),
    )


class AppriseSender:
    def __init__(self, url: str) -> None:
        """Raises ValueError for a URL that Apprise does not accept."""
        import apprise  # imported late: it takes a second, and 30 MB

        # Its messages quote hosts, recipients and URLs.
        log = logging.getLogger(apprise.LOGGER_NAME)
        log.handlers, log.propagate = [logging.NullHandler()], False
        asset = apprise.AppriseAsset(
            app_id="afterpod",
            app_desc="afterpod",
            app_url="",
            image_url_mask="",
            interpret_emojis=False,
            http_redirects=False,
            # Send in the caller's thread: a thread of Apprise's would delay the exit.
            async_mode=False,
            service_timeout=0,
        )
        service: Any = None
        with contextlib.suppress(Exception):  # its parsers raise many kinds, and quote the URL
            service = apprise.Apprise.instantiate(url, asset)
        if service is None:
            raise ValueError
        if "rto=" not in url:
            service.socket_read_timeout = ANSWER_SECONDS
        self._service, self._style = service, style_of(type(service).__name__)
        self._is_mail = type(service).__name__ == "NotifyEmail"
        self._apprise = apprise.Apprise([service], asset=asset)

    def send(self, notice: Notice, delivered: set[object]) -> Failure | None:
        """Send to those of the URL's channels that are not in `delivered`, and add to that."""
        failed: set[object] = set()
        first = None
        while True:
            failure, tried = self._attempt(notice, delivered | failed, delivered)
            first, newly_failed = first or failure, tried - delivered - failed
            failed |= newly_failed
            # Apprise's mail stops at the first recipient who is refused.
            if not (failure and self._is_mail and newly_failed and len(self._service) > 1):
                return first._replace(is_outage=False) if first and delivered else first

    def _attempt(
        self, notice: Notice, skipped: set[object], delivered: set[object]
    ) -> tuple[Failure | None, set[object]]:
        tried: set[object] = set()

        # Apprise calls these for each channel, and with a bare object for the whole message. It
        # keeps their answers only for its own retries.
        def is_delivered(key: object, **_: object) -> bool:
            tried.update([key] if type(key) is not object else [])
            return key in skipped

        def mark_delivered(key: object, **_: object) -> None:
            delivered.update([key] if type(key) is not object else [])

        self._service.is_delivered, self._service.mark_delivered = is_delivered, mark_delivered
        body, statuses, began = self._style.body(notice), [], time.monotonic()
        with (
            contextlib.suppress(Exception),  # a plugin's error can have the URL in its text
            self._apprise.notify(body, notice.title, notice.level, self._style.format) as result,
        ):
            if result:
                return None, tried
            statuses = _HTTP_STATUS.findall(" ".join(entry.message for entry in result.logs()))
        waited, service = time.monotonic() - began, self._service
        if statuses:
            return _refusal(list(map(int, statuses))), tried
        if not self._is_mail:
            return _UNANSWERED if waited >= service.socket_read_timeout else _UNREACHABLE, tried
        if not tried:  # it asks about a recipient only once it has logged in
            return _UNREACHABLE, tried
        is_late = waited >= service.socket_connect_timeout
        return _UNANSWERED if is_late else Failure("refused it"), tried


class WebhookSender:
    """Posts a notice's record as JSON."""

    def __init__(self, url: str) -> None:
        """Raises ValueError for a bad URL."""
        parts = urllib3.util.parse_url(url)
        if parts.scheme not in ("http", "https") or not parts.host:
            raise ValueError
        self._url = parts._replace(auth=None).url
        self._headers = urllib3.make_headers(
            user_agent=f"afterpod/{__version__}", basic_auth=parts.auth and unquote(parts.auth)
        )
        timeout = urllib3.Timeout(connect=CONNECT_SECONDS, read=ANSWER_SECONDS)
        # With no retries it follows no redirects either.
        self._pool = urllib3.PoolManager(
            timeout=timeout, retries=False, ssl_context=tls_context(Tls())
        )

    def send(self, notice: Notice, delivered: set[object]) -> Failure | None:
        own = {"Content-Type": "application/json", "Idempotency-Key": str(notice.record["id"])}
        body, headers = msgspec.json.encode(notice.record), self._headers | own
        try:
            # The answer's body is not read, since it could be endless.
            with self._pool.request(
                "POST", self._url, body=body, headers=headers, preload_content=False
            ) as response:
                return None if 200 <= response.status < 300 else _refusal([response.status])
        except urllib3.exceptions.ReadTimeoutError:
            return _UNANSWERED
        except (urllib3.exceptions.HTTPError, OSError):
            return _UNREACHABLE
        finally:
            self._pool.clear()
