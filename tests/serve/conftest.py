import json
import os
import ssl
from types import SimpleNamespace

import pytest
import urllib3
from click.testing import CliRunner

from afterpod.cli.main import afterpod
from support.credentials import make_certificate
from support.scenes import Scene, training
from support.serving import Reviews, served


def _stage(scene):
    scene.reader_started()
    training(scene, workers=4, culprit=1)
    job = scene.job("etl", labels={"app": "etl"})
    pod = job.pod("etl-x").start()
    pod.prints("reading", "a" * 60 + "!", "50%\r100%", "Traceback (most recent call last):")
    pod.prints('  File "etl.py", line 3, in <module>', "KeyError: 'prix €'", at=3).exit(1).seal(6)
    job.report("Failed", 11, "BackoffLimitExceeded")
    for at in (0, 40):
        scene.pod("again", at).start(at + 1).prints(f"at {at}", at=at + 2).delete(at + 5)
    scene.pod("done").start().prints("fine").exit(0).seal(1)
    scene.pod("live").start().prints("first")
    scene.pod("etl-secret", namespace="rival").start().prints("secret line").exit(1)
    scene.event({"kind": "Node", "name": "node-1", "namespace": None}, "Rebooted", "up", 3)
    scene.commit()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Serves `ml` and `rival` over TLS. `ann` may read `ml`; tests add users of their own."""
    folder = tmp_path_factory.mktemp("serve")
    for name, ca in [
        ("ca", None),
        ("server", "ca"),
        ("root", None),
        ("proxy-ca", "root"),  # an intermediate, whose root the cluster does not publish
        ("aggregator", "proxy-ca"),
        ("bystander", "proxy-ca"),
    ]:
        make_certificate(folder, name, ca, is_ca=name == "proxy-ca")
    reviews = Reviews()
    reviews.rights["ann"] = {"ml"}
    reviews.config_map = {
        "requestheader-client-ca-file": (folder / "proxy-ca.crt").read_text(),
        "requestheader-allowed-names": '["aggregator"]',
        "requestheader-username-headers": '["X-Remote-User"]',
        "requestheader-group-headers": '["X-Remote-Group"]',
        "requestheader-extra-headers-prefix": '["X-Remote-Extra-"]',
    }
    flags = [f"--tls-cert={folder}/server.crt", f"--tls-key={folder}/server.key"]
    flags += ["--max-query-cpu=2s", "--inherit-namespace=ri*"]
    flags += ["--page-url=https://afterpod.test", "--session-time=1h"]
    with Scene(folder / "archive") as scene:
        _stage(scene)
        with served(folder, scene.root, *flags, reviews=reviews) as running:
            running.folder, running.scene = folder, scene
            yield running


@pytest.fixture
def remote(server):
    """Runs a verb on the server, in this process."""

    def run(user, *args):
        variables = {name: None for name in os.environ if name.startswith("AFTERPOD_")}
        flags = ["--server", server.url, "--server-ca", str(server.folder / "ca.crt")]
        variables["AFTERPOD_TOKEN"] = f"token-of-{user}"
        return CliRunner().invoke(afterpod, [*args, *flags], env=variables, catch_exceptions=False)

    return run


@pytest.fixture
def get(server):
    """Sends one request. A relative path is under the API's group and version."""

    def send(path, user=None, headers=(), certificate=None, method="GET", stream=False):
        context = ssl.create_default_context(cafile=server.folder / "ca.crt")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if certificate:
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        headers = urllib3.HTTPHeaderDict(headers)
        if user:
            headers["Authorization"] = f"Bearer token-of-{user}"
        url = server.url + (path if path[0] == "/" else f"/apis/archive.afterpod/v1/{path}")
        response = urllib3.PoolManager(ssl_context=context).request(
            method, url, headers=headers, retries=False, preload_content=not stream, timeout=90
        )
        if stream:
            return response
        is_json = response.headers["content-type"] == "application/json"
        body = json.loads(response.data) if is_json else response.data.decode()
        return SimpleNamespace(code=response.status, body=body)

    return send
