"""`afterpod serve` as a process, and an imitation of the reviews that it asks a cluster for.

The imitation lets tests choose times and failures. tests/deploy/ uses the real
API server.
"""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support.api_server import http_server, write_kubeconfig
from support.product import AFTERPOD, Background, environment, eventually

EVERYWHERE = None


class Server(Background):
    def __init__(self, folder, *args, command=AFTERPOD):
        self.argv = [*command, "serve", *map(str, args)]
        self._log_path = Path(folder, f"serve.{id(self)}.stderr")

    @property
    def log(self):
        return self._log_path.read_text()

    def reads(self):
        """The entries of its access log."""
        return [json.loads(entry) for entry in re.findall(r"^afterpod: read (.*)", self.log, re.M)]

    def start(self):
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(self.argv, stderr=log, env=environment())
        eventually(lambda: "serving on" in self.log or self.process.poll() is not None, 120)
        assert "serving on" in self.log, self.log
        self.url = re.search(r"serving on (\S+)", self.log)[1]
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
        self.stop()


class Reviews:
    """A user's token is `token-of-` and their name. `rights` has the namespaces of each."""

    def __init__(self):
        self.rights = {"admin": {EVERYWHERE}}
        self.created = {}  # by namespace, if it is not old
        self.config_map = {}
        self.failing = ()  # paths that contain one of these get a 500
        self.asked = []

    def answer(self, request):
        if any(part in request.path for part in self.failing):
            return 500, {"message": "etcd is down"}
        if "configmaps" in request.path:
            return 200, {"data": self.config_map}
        if not request.body:
            name = request.path.rpartition("/")[2]
            created = self.created.get(name, "2001-01-01T00:00:00Z")
            metadata = {"creationTimestamp": created, "uid": f"uid-of-{name}"}
            return (200, {"metadata": metadata}) if created else (404, {})
        spec = json.loads(request.body)["spec"]
        if "token" in spec:
            name = spec["token"].removeprefix("token-of-")
            user = {"authenticated": True, "user": {"username": name}}
            return 201, {"status": user if name != spec["token"] else {"user": {}}}
        self.asked.append(spec)
        right = spec["resourceAttributes"]
        assert (right["verb"], right["resource"]) == ("get", "pods")
        assert right["subresource"] in ("log", "")
        own = self.rights.get(spec["user"], ())
        return 201, {"status": {"allowed": EVERYWHERE in own or right["namespace"] in own}}


@contextmanager
def served(folder, archive, *args, reviews=None):
    reviews = reviews or Reviews()
    with http_server(reviews.answer) as api:
        kubeconfig = write_kubeconfig(Path(folder, "kubeconfig"), api.url)
        flags = ["--archive", archive, "--listen=127.0.0.1:0", "--kubeconfig", kubeconfig]
        with Server(folder, *flags, *args) as server:
            server.reviews, server.archive = reviews, archive
            yield server
