"""The chart's `serve` values. The cluster test of team access runs what they render."""

from pathlib import Path

import pytest

from afterpod.cli import serve
from support.deploy import rendered, template

API = {"enabled": True, "apiService": {"enabled": True}}


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


@pytest.mark.parametrize(
    ("values", "archives", "logs_on_nodes"),
    [
        ({"clusterName": "east"}, ["/archive"], False),
        ({"shape": "per-node"}, ["/archive"], True),
        (
            {"shape": "per-node", "storage": {"shared": True}},
            ["/archive/cluster", "/archive/nodes"],
            False,
        ),
    ],
)
def test_each_shape_is_served_from_a_read_only_mount(values, archives, logs_on_nodes, monkeypatch):
    taken = []

    async def take(settings):
        taken.append(settings)

    monkeypatch.setattr("afterpod.server.listener.serve", take)
    monkeypatch.setattr(serve, "until_signalled", lambda job: job)
    objects = rendered({**values, "serve": API | {"inheritNamespaces": ["ci-*"]}})
    _, container = of_kind(objects, "Deployment")[0]["spec"]["template"]["spec"]["containers"]
    serve.command.main(container["args"][1:], standalone_mode=False)
    (settings,) = taken
    assert settings.archive == tuple(map(Path, archives))
    assert (settings.logs_on_nodes, settings.inherit_namespace) == (logs_on_nodes, ("ci-*",))
    assert settings.cluster == values.get("clusterName")
    assert {"name": "archive", "mountPath": "/archive", "readOnly": True} in container[
        "volumeMounts"
    ]
    (secret,) = (s for s in of_kind(objects, "Secret") if s.get("type") == "kubernetes.io/tls")
    assert of_kind(objects, "APIService")[0]["spec"]["caBundle"] == secret["data"]["ca.crt"]


def test_the_api_service_is_opt_in():
    values = {"serve": {"enabled": True, "tls": {"existingSecret": "ours"}}}
    assert "archive.afterpod" not in template(values).stdout
    assert "tokenreviews" not in template({}).stdout


def test_an_api_service_needs_the_ca_of_an_existing_certificate():
    values = {"serve": API | {"tls": {"existingSecret": "ours"}}}
    assert "serve.tls.caBundle" in template(values, check=False).stderr
