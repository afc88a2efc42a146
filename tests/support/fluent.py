"""Runs a real Fluent Bit or fluentd from PATH, inside the test cluster or outside."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from support import REPO
from support.cluster import signal_inside
from support.product import Background, environment, eventually

_READY = {"fluent-bit": "[sp] stream processor started", "fluentd": "worker is now running"}


def needs(program):
    """Skips also in CI: neither program is packaged by Debian or conda-forge."""
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def shipped(name, replacements=None):
    """The text of a file in conf/. Each replacement must apply, so none can go stale."""
    text = (REPO / "conf" / name).read_text()
    for old, new in (replacements or {}).items():
        assert old in text, f"{name} no longer has {old!r}"
        text = text.replace(old, str(new))
    return text


class Fluent(Background):
    """`program` is fluent-bit or fluentd, and `config` is text. Mark the test with `needs`.

    As a context manager it starts, and is always killed: `stop` lets it flush, which takes seconds.
    """

    def __init__(self, program, config, folder, *, suffix=".conf", cluster=None, env=None):
        self.folder = Path(tempfile.mkdtemp(prefix=f"{program}-", dir=folder))
        path = self.folder / f"main{suffix}"
        path.write_text(config)
        # Without its supervisor fluentd is one process, which a signal then reaches.
        options = ["--no-supervisor"] if program == "fluentd" else []
        self.argv = [*(cluster.prefix if cluster else []), program, *options, "-c", path]
        self.env = environment(**env or {})
        self.process = None
        self._ready = _READY[program]
        self._signal = signal_inside if cluster else subprocess.Popen.send_signal

    @property
    def log(self):
        """Its stdout and stderr."""
        return (self.folder / "log").read_text(errors="replace")

    def start(self):
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                self.argv, stdout=log, stderr=log, env=self.env, cwd=self.folder
            )
        try:
            eventually(lambda: self._ready in self.log or self.process.poll() is not None, 60)
            assert self.process.poll() is None
        except AssertionError:
            self.kill()
            pytest.fail(f"Fluent did not start:\n{self.log}")
        return self

    def send_signal(self, number):
        self._signal(self.process, number)

    def __exit__(self, failure, *_):
        if failure:
            print(self.log[-8000:])
        self.kill()


def helm_overlay():
    values = {
        '{{ required "set afterpod.host" .Values.afterpod.host }}': "127.0.0.1",
        "{{ .Values.afterpod.port }}": 24224,
    }
    overlay = yaml.safe_load(shipped("fluent-bit/helm-values.yaml", values))
    return overlay["config"]["extraFiles"]["afterpod.conf"]
