"""`afterpod ui` as a process, and the pods that its tests look at."""

import html
import re
import subprocess
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import urllib3

from afterpod.loglines import Columns, Origin, encode_columns
from support.product import AFTERPOD, Background, environment, eventually
from support.scenes import owner, replica

ERROR = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
MARKUP = '"></span><img src=x onerror=alert(1)><script>alert(1)</script>{{ 7*7 }}'


def text_of(response):
    """The words of a page's main part."""
    main = re.sub(r"</?mark>", "", response.data.decode().partition("<main")[2])
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def line(page, text):
    return page.locator("#log").get_by_text(text, exact=True)


class Ui(Background):
    def __init__(self, folder, *args, command=AFTERPOD, env=None):
        self.argv = [*command, "ui", *map(str, args)]
        self._env = environment(
            **{"DISPLAY": "", "WAYLAND_DISPLAY": "", "BROWSER": ""} | (env or {})
        )
        self._log_path = Path(folder, f"ui.{id(self)}.output")

    @property
    def log(self):
        return self._log_path.read_text()

    def start(self):
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(self.argv, stdout=log, stderr=log, env=self._env)
        eventually(lambda: "Ctrl-C" in self.log or self.process.poll() is not None, 120)
        assert "Ctrl-C" in self.log, self.log
        self.url = next(word for word in self.log.split() if word.startswith("http://"))
        parts = urlsplit(self.url)
        self.origin, (self.token,) = f"http://{parts.netloc}", parse_qs(parts.query)["token"]
        self.root = ""
        cookie = self.get(f"/nothing?token={self.token}", {}).headers["Set-Cookie"]
        self.cookie = {"Cookie": cookie.partition(";")[0]}
        self.root = re.search(r"Path=(.*?)/;", cookie)[1]
        return self

    def get(self, path, headers=None, **options):
        """Sends the session's cookie, unless `headers` are given."""
        headers = self.cookie if headers is None else headers
        url = self.origin + self.root + path.removeprefix(self.root)
        options = {"retries": False, "timeout": 120, **options}
        return urllib3.request("GET", url, headers=headers, **options)

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
        self.stop()


def crashed_training(scene, workers=64, culprit=37):
    """A PyTorchJob in which one worker's error is buried, and the others lose contact with it."""
    job, pods = owner("PyTorchJob", "llm"), []
    for index in range(workers):
        name = f"llm-worker-{index}"
        pod = scene.pod(name, owned_by=job, node=None, labels=replica("worker", index))
        pods.append(pod.schedule(2 + index // 8, f"gpu-{index // 8}").start(30 + index % 9))
        pod.prints(*(f"step {n} loss {1 / (n + 1):.3f}" for n in range(30)), at=110, step=9)
    trace = ["Traceback (most recent call last):", '  File "/app/train.py", line 88, in step']
    pods[culprit].prints(*trace, "    loss.backward()", ERROR, at=395, stream="stderr")
    pods[culprit].prints(*(f"wandb: uploading file {n}" for n in range(80)), at=396).exit(1, 398)
    for index, pod in enumerate(pods):
        if index != culprit:
            lost = "RuntimeError: NCCL error: remote process exited or there was a network error"
            pod.prints(lost, at=399.9).exit(1, 400 + index % 20)
    scene.event(job, "PyTorchJobFailed", "PyTorchJob llm is failed", 421, "Warning")
    for pod in pods:
        pod.delete(430)


def long_log(scene, name, thousands):
    """A pod that prints `line N`, a thousand in each second, and then fails."""
    pod = scene.pod(name).start()
    origin = Origin(pod.namespace, name, pod.uid, container="main", restart=0)
    fractions = [b".%03d000000Z" % n for n in range(1000)]
    for at in range(thousands):
        second = scene.time(2 + at)[:19].encode()
        texts = [f"line {n}" for n in range(at * 1000, at * 1000 + 1000)]
        columns = Columns([second + each for each in fractions], ["stdout"] * 1000, texts)
        scene.batch.add_lines(encode_columns(origin, columns))
        if at % 100 == 99:
            scene.commit()
    pod.prints("ValueError: the last shard is empty", at=thousands + 2).exit(1, thousands + 3)
