"""The chart's `serve` values. test_default_install.py runs what they render."""

import re
from pathlib import Path

import pytest

from afterpod.server.serve_settings import FrontSettings, ServeSettings
from support.deploy import rendered, settings_from, template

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
def test_each_shape_is_served_from_a_read_only_mount(values, archives, logs_on_nodes):
    objects = rendered(
        {**values, "serve": API | {"inheritNamespaces": ["ci-*"], "allClusters": True}}
    )
    _, container = of_kind(objects, "Deployment")[0]["spec"]["template"]["spec"]["containers"]
    settings = settings_from(ServeSettings, container["args"][1:])
    assert settings.archive == tuple(map(Path, archives))
    assert (settings.logs_on_nodes, settings.inherit_namespace) == (logs_on_nodes, ("ci-*",))
    assert (settings.cluster, settings.all_clusters) == (values.get("clusterName"), True)
    assert {"name": "archive", "mountPath": "/archive", "readOnly": True} in container[
        "volumeMounts"
    ]


@pytest.mark.parametrize(
    "values", [{"namespaces": ["team"]}, {"rbac": {"create": False}}, {"serve": {"enabled": False}}]
)
def test_a_release_with_limited_rights_serves_only_on_request(values):
    assert not re.search("archive.afterpod|tokenreviews|front", template(values).stdout)


def test_the_api_service_can_be_turned_off_alone():
    text = template({"serve": {"apiService": {"enabled": False}}}).stdout
    assert "tokenreviews" in text
    assert "archive.afterpod" not in text


def test_without_rbac_helm_makes_what_the_pods_may_not():
    objects = rendered({"serve": API, "rbac": {"create": False}})
    key, tls = sorted(of_kind(objects, "Secret"), key=lambda each: "type" in each)
    assert key["data"].keys() == {"shared-key"}
    assert of_kind(objects, "APIService")[0]["spec"]["caBundle"] == tls["data"]["ca.crt"]
    assert not re.search(r"'keys'|front", str(objects))


def test_the_front_registers_an_existing_certificates_ca():
    objects = rendered({"serve": {"tls": {"existingSecret": "ours", "caBundle": "PEM"}}})
    (front,) = of_kind(objects, "Deployment")[1]["spec"]["template"]["spec"]["containers"]
    settings = settings_from(FrontSettings, front["args"][1:])
    assert settings.api_service["spec"]["caBundle"] == "UEVN"
    assert settings.tls_cert.parent == Path(front["volumeMounts"][1]["mountPath"])


def test_an_api_service_needs_the_ca_of_an_existing_certificate():
    values = {"serve": API | {"tls": {"existingSecret": "ours"}}}
    assert "serve.tls.caBundle" in template(values, check=False).stderr
