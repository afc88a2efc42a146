"""The two calls that afterpod makes to a ClearML API server. Both block."""

import re
from typing import Any

import msgspec
import urllib3
from msgspec import field

from afterpod import __version__
from afterpod.history.messages import quoted
from afterpod.outputs.clearml.options import Account

TIMEOUT = urllib3.Timeout(connect=10, read=30)
# The server's default is 30 days, which is long for a token that costs one call.
TOKEN_SECONDS = 3600
# The server's words for a task that it lacks, that is published, or that these keys may not write.
_NO_SUCH_TASK = "invalid task id"
# What a header can carry.
_TOKEN = re.compile(r"[!-~]+")


class ServerError(Exception):
    """Worth trying again."""


class UnknownTaskError(Exception):
    pass


class _Meta(msgspec.Struct):
    result_msg: str | None = None


class _Data(msgspec.Struct):
    token: str = ""
    added: int = 0
    errors_info: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    meta: _Meta = field(default_factory=_Meta)
    data: _Data = field(default_factory=_Data)


class Server:
    def __init__(self, account: Account) -> None:
        self._account = account
        # No retries also means no redirects, so the keys go to this host alone.
        self._pool = urllib3.PoolManager(timeout=TIMEOUT, retries=False)
        self._token: str | None = None

    def append(self, task: str, text: str, milliseconds: int) -> None:
        """As one log event, which the server adds whole or not at all."""
        event = {
            "type": "log",
            "task": task,
            "level": "error",
            "worker": "afterpod",
            "msg": text,
            "timestamp": milliseconds,
        }
        had_token = self._token is not None
        status, reply = self._add(event)
        if status == 401 and had_token:
            status, reply = self._add(event)
        if status == 200 and reply.data.added == 1:
            return
        said = ", ".join(reply.data.errors_info or ()) or reply.meta.result_msg or ""
        if status in (200, 400) and _NO_SUCH_TASK in said.lower():
            raise UnknownTaskError(task)
        raise ServerError(f"{self._account.host} added nothing (HTTP {status}){quoted(said)}")

    def _add(self, event: dict[str, Any]) -> tuple[int, _Reply]:
        self._token = self._token or self._log_in()
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json-lines",
        }
        status, reply = self._call("POST", "events.add_batch", headers, msgspec.json.encode(event))
        if status == 401:
            self._token = None
        return status, reply

    def _log_in(self) -> str:
        keys = f"{self._account.access_key}:{self._account.secret_key}"
        headers = urllib3.make_headers(basic_auth=keys, basic_auth_encoding="utf-8")
        status, reply = self._call("GET", f"auth.login?expiration_sec={TOKEN_SECONDS}", headers)
        if status == 401:
            raise ServerError(
                f"{self._account.host} does not accept CLEARML_API_ACCESS_KEY and "
                "CLEARML_API_SECRET_KEY"
            )
        if status != 200 or not _TOKEN.fullmatch(reply.data.token):
            raise ServerError(
                f"{self._account.host} gave no token (HTTP {status}): CLEARML_API_HOST must name "
                "the API server, not the web page"
            )
        return reply.data.token

    def _call(
        self, method: str, endpoint: str, headers: dict[str, str], body: bytes | None = None
    ) -> tuple[int, _Reply]:
        url = f"{self._account.host}/{endpoint}"
        headers = {**headers, "User-Agent": f"afterpod/{__version__}"}
        try:
            response = self._pool.request(method, url, body=body, headers=headers)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ServerError(f"no answer from {self._account.host}: {error}") from None
        try:
            return response.status, msgspec.json.decode(response.data, type=_Reply)
        except ValueError:  # a proxy's error page
            return response.status, _Reply()
