"""Loads a kubeconfig or a pod's service account, and reads it as kubectl would.

The Python client finds the server, the certificates and the token. This module adds what the
client ignores, or does differently from one version to the next.
"""

import logging
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import urllib3

from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.log_capture import captured
from afterpod.transport.http_pool import Tls, pool_for

# The client renews only some kinds of credential by itself, so all are reloaded this often:
# https://github.com/kubernetes-client/python-base/pull/250
RELOAD_SECONDS = 60

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class _Impersonation(msgspec.Struct, rename="kebab"):
    user: str | None = msgspec.field(default=None, name="as")
    as_uid: str | None = None
    as_groups: list[str] | None = None
    as_user_extra: dict[str, list[str]] | None = None

    def headers(self) -> list[tuple[str, str]]:
        pairs = [("Impersonate-User", self.user), ("Impersonate-Uid", self.as_uid)]
        pairs += [("Impersonate-Group", group) for group in self.as_groups or ()]
        for key, values in (self.as_user_extra or {}).items():
            pairs += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
        # http.client encodes headers as Latin-1, and the server reads UTF-8.
        return [(name, value.encode().decode("latin-1")) for name, value in pairs if value]


@dataclass
class _Context:
    """What the client's `Configuration` leaves out."""

    namespace: str | None = None
    proxy: str | None = None
    headers: list[tuple[str, str]] = field(default_factory=list)
    seconds_left: float = math.inf


def describe(kubeconfig: str | None) -> str:
    return f"the kubeconfig {kubeconfig}" if kubeconfig else "the pod's service account"


class Session:
    """The connections and credentials for one API server, until `expires`. Raises AfterpodError."""

    def __init__(self, kubeconfig: str | None, context_name: str | None) -> None:
        # It takes most of a second to import, which `--no-cluster` need not pay.
        from kubernetes.client import Configuration

        self._client = client = Configuration()
        # The client only logs the failure of an exec plugin, and continues without credentials. See
        # `_load_from_exec_plugin` in
        # https://github.com/kubernetes-client/python/blob/master/kubernetes/base/config/kube_config.py
        try:
            with captured(logging.getLogger(), logging.ERROR) as logged:
                self._context = context = (
                    _load_kubeconfig(kubeconfig, context_name, client)
                    if kubeconfig
                    else _load_service_account(client)
                )
                tls = Tls(
                    ca_file=client.ssl_ca_cert,
                    cert_file=client.cert_file,
                    key_file=client.key_file,
                    server_name=client.tls_server_name,
                    verify=client.verify_ssl,
                )
                self.pool = pool_for(client.host, tls, context.proxy)
        except Exception as error:  # malformed files raise many types
            raise AfterpodError(f"cannot use {describe(kubeconfig)}: {_summary(error)}") from None
        if logged:
            raise AfterpodError(f"cannot use {describe(kubeconfig)}: {logged[0].strip()}")
        self.host: str = client.host
        self.namespace = context.namespace
        self.expires = time.monotonic() + min(RELOAD_SECONDS, context.seconds_left)

    def headers(self) -> urllib3.HTTPHeaderDict:
        """Return the headers that say who is asking."""
        headers = urllib3.HTTPHeaderDict(self._context.headers)
        # Not `auth_settings`: in version 36.0.0 it looks for the token under the wrong key, and
        # in a token's last five minutes it runs the exec plugin for every request.
        for token in self._client.api_key.values():
            headers["Authorization"] = token.strip()
        return headers


def _load_service_account(client: Any) -> _Context:
    from kubernetes.config import load_incluster_config

    load_incluster_config(client)
    return _Context(_POD_NAMESPACE.read_text().strip() if _POD_NAMESPACE.exists() else None)


def _load_kubeconfig(paths: str, context_name: str | None, client: Any) -> _Context:
    from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

    merger = KubeConfigMerger(paths)
    # Of several files, kubectl takes the first that has a current context, and the client the last.
    names = [context_name, *(file.get("current-context") for file in merger.config_files.values())]
    loader = KubeConfigLoader(merger.config, next(filter(None, names), None), config_base_path=None)
    chosen = loader.current_context["context"]
    cluster = merger.config["clusters"].get_with_name(chosen["cluster"]).value["cluster"]
    context = _Context(chosen.get("namespace"), cluster.get("proxy-url"))
    if entry := merger.config["users"].get_with_name(chosen.get("user"), safe=True):
        user = entry.value["user"]
        context.headers = msgspec.convert(user, _Impersonation).headers()
        if (user.get("auth-provider") or {}).get("name") == "oidc":
            from afterpod.transport import oidc

            provider = oidc.current(Path(entry.path), chosen["user"])
            del user["auth-provider"]  # in memory only, so that the client does not renew it
            user["token"], context.seconds_left = provider.id_token, provider.seconds_left
    loader.load_and_set(client)
    if expiry := getattr(loader, "expiry", None):  # of an exec plugin's credential
        context.seconds_left = expiry.timestamp() - time.time()
    return context


def _summary(error: Exception) -> str:
    """Describe a kubeconfig error without quoting the file, which may hold a token."""
    import yaml  # late, as the client is

    from afterpod.runtime.yaml_checks import not_valid

    if isinstance(error, yaml.YAMLError):
        return f"it is {not_valid(error)}"
    if isinstance(error, TypeError | AttributeError | KeyError):
        return "it does not have the form of a kubeconfig"
    return str(error).partition("{")[0].strip()
