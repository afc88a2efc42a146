"""`afterpod keys`: gives a pod its keys, from Secrets that the first pod to ask creates.

A chart that generated them would differ at each render, and so at each sync of Argo CD.
"""

import base64
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from afterpod.runtime.errors import AfterpodError
from afterpod.server.serve_settings import KeySettings
from afterpod.transport.certificates import Authority
from afterpod.transport.kube_api import Api, ApiError

SHARED_KEY, CA_SEED, CA = "shared-key", "ca-seed", "ca.crt"
CONFLICT = 409


class _Secret(msgspec.Struct):
    data: dict[str, bytes] = {}


def _new_key() -> bytes:
    return secrets.token_hex(24).encode()


def _new_authority() -> dict[str, bytes]:
    seed = _new_key()
    return {CA_SEED: seed, CA: Authority.derived_from(seed).certificate()}


def _secret(api: Api, name: str, make: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    path, new = f"/api/v1/namespaces/{api.namespace}/secrets/{name}", make()
    try:
        if not (found := api.find(path, _Secret)):
            secret = {
                "apiVersion": "v1",
                "kind": "Secret",
                # Without the instance label, by which Argo CD would take it for one to prune.
                "metadata": {"name": name, "labels": {"app.kubernetes.io/name": "afterpod"}},
                "immutable": True,  # so that the right to create it is no right to change it
                "data": {key: base64.b64encode(value).decode() for key, value in new.items()},
            }
            # As a manager of its own, so that it conflicts with a pod that was faster.
            api.apply(path, secret, f"afterpod-{secrets.token_hex(4)}")
            return new
    except ApiError as error:
        if error.status != CONFLICT:
            raise AfterpodError(f"cannot get or create the Secret {name}: {error}") from None
        return _secret(api, name, make)
    if missing := [key for key in new if not found.data.get(key)]:
        raise AfterpodError(f"the Secret {name} has no {missing[0]}: delete it, to have one made")
    return found.data


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).touch(0o600)
        (folder / name).write_bytes(data)


def write_keys(api: Api, settings: KeySettings) -> None:
    if name := settings.key_secret:
        data = _secret(api, name, lambda: {SHARED_KEY: _new_key()})
        _write(settings.key_dir, {SHARED_KEY: data[SHARED_KEY]})
    if name := settings.ca_secret:
        data = _secret(api, name, _new_authority)
        certificate, key = Authority.derived_from(data[CA_SEED]).issue(settings.host)
        _write(settings.tls_dir, {CA: data[CA], "tls.crt": certificate, "tls.key": key})
