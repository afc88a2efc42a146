"""The kubeconfig's `oidc` auth provider: renews the ID token, and saves the new tokens.

A refresh token often works only once, so kubectl needs the one that replaces it. The Python
client's own renewal is not used: by default it does not check the provider's certificate, and it
fails without a client secret. This follows
https://github.com/kubernetes/client-go/blob/7d6fe0ac8bc2/plugin/pkg/client/auth/oidc/oidc.go
"""

import base64
import fcntl
import os
import sys
import time
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote_plus, urlencode

import msgspec
import urllib3
import yaml

from afterpod.transport.http_pool import Tls, pool_for

# A token is renewed this long before it expires, as kubectl does.
EXPIRY_MARGIN_SECONDS = 10
REQUEST_SECONDS = 30

_STRING = "tag:yaml.org,2002:str"
_REDIRECTS_ONLY = urllib3.Retry(connect=0, read=0, other=0, redirect=3)


class OidcError(Exception):
    pass


class Provider(msgspec.Struct, rename="kebab"):
    """The provider's `config` in a kubeconfig."""

    idp_issuer_url: str = ""
    idp_certificate_authority: str = ""
    idp_certificate_authority_data: str = ""
    client_id: str = ""
    client_secret: str = ""
    id_token: str = ""
    refresh_token: str = ""

    @property
    def seconds_left(self) -> float:
        """The time until the ID token must be renewed."""
        try:
            _, payload, _ = self.id_token.split(".")
            claims = msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims)
        except ValueError:
            return 0
        return claims.exp - EXPIRY_MARGIN_SECONDS - time.time()


class _Claims(msgspec.Struct):
    exp: float


class _Discovery(msgspec.Struct):
    token_endpoint: str


class _Tokens(msgspec.Struct):
    id_token: str | None = None
    refresh_token: str | None = None
    error: str | None = None


def current(kubeconfig: Path, user: str) -> Provider:
    """Return the user's provider with an ID token that is valid. Raises OidcError."""
    with kubeconfig.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        provider = _provider(_read(file), user)
    if provider.seconds_left > 0:
        return provider
    if not provider.refresh_token:
        raise OidcError("its OIDC token has expired and it has no refresh-token: log in again")
    try:
        writable = kubeconfig.open("r+b")
    except OSError as error:
        raise OidcError(
            f"its OIDC token has expired, and a new one could not be saved ({error.strerror}): "
            "make the file writable, or renew the token with kubectl"
        ) from None
    with writable:
        fcntl.flock(writable, fcntl.LOCK_EX)  # another afterpod may be renewing it too
        provider = _provider(_read(writable), user)
        return provider if provider.seconds_left > 0 else _renew(provider, writable, user)


def _renew(provider: Provider, file: BinaryIO, user: str) -> Provider:
    tokens = _request_tokens(provider, Path(file.name).parent)
    document = _read(file)  # again, since the request took time
    config = _config_node(document, user)
    for key, value in (("id-token", tokens.id_token), ("refresh-token", tokens.refresh_token)):
        if value:
            config.value = [entry for entry in config.value if entry[0].value != key]
            config.value.append((_string(key), _string(value)))
    _overwrite(file, yaml.serialize(document, width=sys.maxsize, allow_unicode=True).encode())
    if not tokens.id_token:
        raise OidcError(f"{provider.idp_issuer_url} sent no id_token: log in again")
    return _provider(document, user)


def _request_tokens(provider: Provider, folder: Path) -> _Tokens:
    issuer, ca_file = provider.idp_issuer_url.rstrip("/"), provider.idp_certificate_authority
    ca_data = base64.b64decode(provider.idp_certificate_authority_data).decode()
    tls = Tls(ca_data=ca_data) if ca_data else Tls(str(folder / ca_file) if ca_file else None)
    form = {"grant_type": "refresh_token", "refresh_token": provider.refresh_token}
    client = {"client_id": provider.client_id, "client_secret": provider.client_secret}
    basic = urllib3.make_headers(basic_auth=":".join(map(quote_plus, client.values())))
    try:
        with pool_for(issuer, tls) as pool:
            url = f"{issuer}/.well-known/openid-configuration"
            found = pool.request("GET", url, timeout=REQUEST_SECONDS, retries=_REDIRECTS_ONLY)
            endpoint = msgspec.json.decode(found.data, type=_Discovery).token_endpoint
        with pool_for(endpoint, tls) as pool:
            # Some providers take the client's identity only in a header, others only in the form.
            for headers, fields in ((basic, form), ({}, form | client)):
                response = pool.request(
                    "POST",
                    endpoint,
                    body=urlencode({key: value for key, value in fields.items() if value}),
                    headers=headers | {"Content-Type": "application/x-www-form-urlencoded"},
                    timeout=REQUEST_SECONDS,
                    retries=False,
                )
                if response.status == 200:
                    break
        tokens = msgspec.json.decode(response.data, type=_Tokens)
    except urllib3.exceptions.HTTPError as error:
        raise OidcError(f"cannot renew its OIDC token at {issuer}: {error}") from None
    except msgspec.DecodeError:
        raise OidcError(f"{issuer} does not answer as an OIDC provider") from None
    if response.status != 200:
        reason = tokens.error or f"HTTP {response.status}"
        raise OidcError(f"{issuer} refused to renew its OIDC token ({reason}): log in again")
    return tokens


def _read(file: BinaryIO) -> yaml.Node:
    """Parse to nodes, not values, so that the rest of the file is written back as it was typed."""
    file.seek(0)
    document: yaml.Node | None = yaml.compose(file.read(), yaml.SafeLoader)
    if document is None:
        raise OidcError("it is empty")
    return document


def _overwrite(file: BinaryIO, content: bytes) -> None:
    """Write in place, as kubectl does, which keeps the file's owner, mode, links and mounts."""
    # Grow it with blank lines first, so that a full disk leaves a valid file.
    missing = len(content) - file.seek(0, os.SEEK_END)
    file.write(b"\n" * missing)
    file.flush()
    file.seek(0)
    file.write(content)
    file.truncate()
    os.fsync(file.fileno())


def _provider(document: yaml.Node, user: str) -> Provider:
    config = {key.value: value.value for key, value in _config_node(document, user).value}
    return msgspec.convert(config, Provider)


def _config_node(document: yaml.Node, user: str) -> yaml.Node:
    users = {_child(entry, "name").value: entry for entry in _child(document, "users").value}
    return _child(_child(_child(users[user], "user"), "auth-provider"), "config")


def _child(mapping: yaml.Node, name: str) -> yaml.Node:
    children: dict[str, yaml.Node] = {key.value: value for key, value in mapping.value}
    return children[name]


def _string(text: str) -> yaml.Node:
    return yaml.ScalarNode(_STRING, text, style='"')  # quoted, so that JSON stays JSON
