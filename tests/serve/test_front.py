"""`afterpod front` before a real `serve`, with the keys of `afterpod keys`, on an imitated cluster.

tests/deploy/test_default_install.py has the real one, and the APIService.
"""

import base64
import ssl
import subprocess
from types import SimpleNamespace

import pytest
import urllib3

from afterpod.runtime.errors import AfterpodError
from afterpod.server.keys import write_keys
from afterpod.server.serve_settings import KeySettings
from afterpod.transport.kube_api import ApiError
from support.product import AFTERPOD, environment, free_port
from support.serving import Reviews, served

PODS = "/apis/archive.afterpod/v1/namespaces/ml/archivedpods"


class Secrets:
    """The API, as `write_keys` uses it. `rival` is applied by a faster pod."""

    namespace = "afterpod"

    def __init__(self, rival=None):
        self.data, self._rival = None, rival

    def find(self, path, shape):
        return self.data is not None and shape(self.data)

    def apply(self, path, secret, manager):
        self.data = self._rival or {k: base64.b64decode(v) for k, v in secret["data"].items()}
        if self._rival:
            raise ApiError(409, "conflict")


def test_a_pod_that_loses_the_race_takes_the_winners_key(tmp_path):
    settings = KeySettings(key_secret="key", key_dir=tmp_path)
    write_keys(Secrets(rival={"shared-key": b"first"}), settings)
    assert (tmp_path / "shared-key").read_bytes() == b"first"
    assert (tmp_path / "shared-key").stat().st_mode & 0o077 == 0
    with pytest.raises(AfterpodError, match="has no shared-key"):
        write_keys(Secrets(rival={"other": b"x"}), settings)


class WithAnArchiver(Reviews):
    def answer(self, request):
        if request.path.endswith("/pods"):
            pod = {"metadata": {}, "status": {"phase": "Running", "podIP": "127.0.0.1"}}
            return 200, {"items": [pod]}
        return super().answer(request)


@pytest.fixture
def front(server, tmp_path):
    secrets, reviews, port = Secrets(), WithAnArchiver(), free_port()
    reviews.rights["jürgen"], reviews.config_map = {"ml"}, server.reviews.config_map
    ours, theirs = tmp_path / "front", tmp_path / "archiver"
    for folder in (ours, theirs):
        folder.mkdir()
        write_keys(secrets, KeySettings(ca_secret="ca", tls_dir=folder, host=("127.0.0.1",)))
    tls = [f"--tls-cert={theirs}/tls.crt", f"--tls-key={theirs}/tls.key"]
    context = ssl.create_default_context(cafile=theirs / "ca.crt")
    context.load_cert_chain(server.folder / "aggregator.crt", server.folder / "aggregator.key")

    def get(path, **headers):
        pool = urllib3.PoolManager(ssl_context=context, retries=False, timeout=90)
        headers = {"X-Remote-User": "jürgen".encode(), **headers}
        url = f"https://127.0.0.1:{port}{path}"
        return pool.request("GET", url, headers=headers, preload_content=False)

    with served(
        tmp_path, server.archive, *tls, f"--front-ca={theirs}/ca.crt", reviews=reviews
    ) as s:
        flags = [f"--listen=127.0.0.1:{port}", f"--tls-dir={ours}", "--installed-as=a/b"]
        flags.append(f"--archiver-port={s.url.rpartition(':')[2]}")
        options = {"env": environment(KUBECONFIG=str(tmp_path / "kubeconfig")), "text": True}
        with subprocess.Popen([*AFTERPOD, "front", *flags], stderr=subprocess.PIPE, **options) as p:
            try:
                assert "serving on" in p.stderr.readline()
                yield SimpleNamespace(get=get, archiver=s)
            finally:
                p.kill()


def test_it_passes_on_the_whole_identity_and_outlives_the_archiver(front):
    identity = {"X-Remote-Group": "a", "X-Remote-Extra-Acme.com%2fscope": "read"}
    assert front.get(PODS, **identity).json()["items"]
    asked = front.archiver.reviews.asked[-1]
    assert (asked["user"], asked["groups"]) == ("jürgen", ["a"])
    assert asked["extra"] == {"acme.com/scope": ["read"]}
    assert front.get(PODS.replace("/ml/", "/rival/")).json()["code"] == 403

    followed = front.get(f"{PODS}/live/log?follow=true")
    assert followed.headers["x-accel-buffering"] == "no"
    assert followed.read(6) == b"first\n"
    front.archiver.stop()
    with pytest.raises(urllib3.exceptions.ProtocolError):  # and not a normal end
        followed.read()
    assert "archiver is restarting" in front.get(PODS).json()["message"]
    assert front.get("/apis/archive.afterpod/v1").json()["afterpod"]["release"] == "a/b"
