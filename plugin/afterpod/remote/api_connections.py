"""The two ways to `afterpod serve`: directly with a token, or through kube-apiserver."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

import msgspec

from afterpod.query.model import ForbiddenError, NotFoundError
from afterpod.remote.api_format import (
    BASE_PATH,
    GROUP,
    Installation,
    Status,
    UnauthorizedError,
    UnavailableError,
    error_of,
)
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import Address
from afterpod.runtime.user_files import secret_in

CONNECT_SECONDS = 10
# A query that follows sends something several times a second. Others can take a while.
SILENT_SECONDS = 300
_TOKEN = re.compile(r"[!-~]+")
# How kubectl prints the Status that a server answered with.
_KUBECTL_STATUS = re.compile(r"^Error from server(?: \((\w+)\))?: (.*)", re.MULTILINE | re.DOTALL)


class ApiConnection(Protocol):
    invoked_as: str  # the command that comes here again, with {} if the verb is not last

    def lines(self, path: str) -> Iterator[bytes]:
        """GET a path, and yield the body's lines as they arrive. Raises the server's error."""

    def default_namespace(self) -> str | None:
        """The namespace for a user who names none, and may not read all."""
        return None


class DirectConnection(ApiConnection):
    """Sends a bearer token, only over TLS or loopback, and follows no redirect."""

    def __init__(self, url: str, token_file: Path | None, ca_file: Path | None) -> None:
        from afterpod.transport.http_pool import Tls, pool_for  # imported late: slow to load

        try:
            parts = urlsplit(url)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url or parts.username or parts.query or parts.fragment:
            raise UsageError("--server needs a URL such as https://afterpod.example.com:8443")
        if parts.scheme == "http" and not Address(parts.hostname or "").is_local:
            raise UsageError(f"the token would be sent to {url} in the clear: use https")
        self._url, self._token_file = parts.geturl().rstrip("/"), token_file
        self._token()
        try:
            self._pool = pool_for(self._url, Tls(ca_file=str(ca_file) if ca_file else None))
        except (OSError, ValueError) as error:
            raise AfterpodError(f"cannot use {ca_file or url}: {error}") from None
        flags = {"--server": url, "--token-file": token_file, "--server-ca": ca_file}
        words = (str(word) for pair in flags.items() if pair[1] for word in pair)
        self.invoked_as = f"afterpod {{}} {shlex.join(words)}"

    def _token(self) -> str:
        """Read the token for each request, since a projected one is replaced within the hour."""
        if self._token_file:
            token = secret_in(self._token_file)
        elif not (token := os.environ.get("AFTERPOD_TOKEN", "").strip()):
            raise UnauthorizedError(
                "--server needs a token that the cluster accepts: give --token-file, or set "
                "AFTERPOD_TOKEN (`kubectl create token ACCOUNT` makes one)"
            )
        if not _TOKEN.fullmatch(token):
            source = self._token_file or "AFTERPOD_TOKEN"
            raise UsageError(f"{source} must hold the token alone, on one line")
        return token

    def lines(self, path: str) -> Iterator[bytes]:
        import urllib3

        try:
            response = self._pool.request(
                "GET",
                self._url + path,
                headers={"Authorization": f"Bearer {self._token()}"},
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=SILENT_SECONDS),
                retries=False,
                redirect=False,
                preload_content=False,
            )
            try:
                if response.status != 200:
                    raise self._error(response.status, response.read())
                yield from response
            finally:
                response.close()
                response.release_conn()
        except urllib3.exceptions.SSLError as error:
            hint = "if its certificate is from a private CA, name that with --server-ca"
            raise UnavailableError(f"no TLS connection to {self._url}: {error}; {hint}") from None
        except urllib3.exceptions.HTTPError as error:
            reason = error.__cause__ or error
            raise UnavailableError(f"no answer from {self._url}: {reason}") from None

    def _error(self, code: int, body: bytes) -> AfterpodError:
        try:
            status = msgspec.json.decode(body, type=Status)
        except ValueError:
            return AfterpodError(f"{self._url} answered with HTTP {code}: is it `afterpod serve`?")
        return error_of(status.reason, status.message)


class _DiscoveryDocument(msgspec.Struct):
    afterpod: Installation


class KubectlConnection(ApiConnection):
    """Goes through `kubectl get --raw`, so that every kubeconfig and login method works."""

    def __init__(self, program: str, cluster_flags: Sequence[str]) -> None:
        self._kubectl = [program, *cluster_flags]
        self.invoked_as = shlex.join(["kubectl", "afterpod", *cluster_flags])

    def installation(self) -> Installation | None:
        """Ask whether the cluster serves the API. Raises UnavailableError if it is down."""
        try:
            return msgspec.json.decode(
                b"".join(self.lines(BASE_PATH)), type=_DiscoveryDocument
            ).afterpod
        except (NotFoundError, ForbiddenError, ValueError):
            return None

    def may(self, verb: str, subresource: str, namespace: str | None) -> bool:
        """Ask about a subresource of the pods in one namespace, or in all."""
        where = f"--namespace={namespace}" if namespace else "--all-namespaces"
        question = [verb, "pods", f"--subresource={subresource}", where]
        done = subprocess.run([*self._kubectl, "auth", "can-i", *question], capture_output=True)
        return done.returncode == 0

    def default_namespace(self) -> str:
        command = [*self._kubectl, "config", "view", "--minify", "-o=jsonpath={..namespace}"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "default"

    def lines(self, path: str) -> Iterator[bytes]:
        command = [*self._kubectl, "get", "--raw", path]
        with (
            tempfile.TemporaryFile() as stderr,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as process,
        ):
            assert process.stdout
            try:
                has_begun = bool(process.stdout.peek(1))  # type: ignore[attr-defined]
                yield from process.stdout
                process.wait()
            finally:
                process.terminate()
            if process.returncode:
                stderr.seek(0)
                error = _kubectl_error(stderr.read().decode(errors="replace").strip())
                raise UnavailableError(str(error)) if has_begun else error


def _kubectl_error(text: str) -> AfterpodError:
    if not (status := _KUBECTL_STATUS.search(text)):
        return AfterpodError(f"kubectl failed: {text.rpartition(chr(10))[2]}")
    reason, message = status[1] or "", status[2]
    if reason == "Forbidden" and f'in API group "{GROUP}"' in message:  # kube-apiserver's own
        message += (
            "\nReading the archive needs that right and `get` on `pods/log`. "
            "The ClusterRole `view` has both."
        )
    return error_of(reason, message)
