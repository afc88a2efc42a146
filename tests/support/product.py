"""Runs afterpod as a user would, and reads an archive without afterpod's own code."""

import contextlib
import glob
import gzip
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from support import REPO

AFTERPOD = [sys.executable, "-m", "afterpod"]


def environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AFTERPOD_", "KUBE"))}
    return {
        **inherited,
        "PYTHONPATH": str(REPO / "plugin"),
        # Neither the developer's own cluster nor a nearly full disk may affect a test.
        "KUBECONFIG": "",
        "HOME": "/nonexistent",
        "AFTERPOD_MIN_FREE": "0",
        **extra,
    }


def afterpod(*args, check=True, env=None, **options):
    """Runs one verb to its end."""
    done = subprocess.run(
        [*AFTERPOD, *map(str, args)],
        capture_output=True,
        encoding="utf-8",
        env=environment(**env or {}),
        timeout=120,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def eventually(probe, timeout=30, what=None):
    """The first true result of `probe`."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or probe}"
        time.sleep(0.05)
    return result


def _ports():
    """This worker's own, and below those that the kernel gives to outgoing connections."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 25000 + worker % 15 * 500
    return itertools.cycle(random.SystemRandom().sample(range(first, first + 500), 500))


_PORTS = _ports()


def free_port():
    for port in itertools.islice(_PORTS, 500):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def matching(folder, pattern):
    """Like `Path.glob`, which before Python 3.13 fails on a folder that goes while it looks."""
    found = glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True)
    return [Path(folder, name) for name in sorted(found)]


def records(archive, namespace="*", **wanted):
    """The whole lines of an archive whose fields equal `wanted`, in file order."""
    found = []
    for path in matching(archive, f"{namespace}/[0-9]*.jsonl*"):
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            assert not path.is_symlink()
            return records(archive, namespace, **wanted)  # it was just compressed, or expired
        lines = (gzip.decompress(data) if path.suffix == ".gz" else data).split(b"\n")[:-1]
        found += [r for r in map(json.loads, lines) if wanted.items() <= r.items()]
    return found


class Background:
    """Needs `start`, `process` and `log`."""

    def send_signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.process.wait()

    def stop(self):
        self.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log
        assert "Traceback" not in self.log, self.log

    def __enter__(self):
        return self.start()


class Daemon(Background):
    """`afterpod run` in the background. As a context manager it starts, and always stops."""

    def __init__(self, archive, *args, env=None, command=AFTERPOD):
        self.archive = Path(archive)
        self.argv = [*command, "run", "--archive", str(archive), *map(str, args)]
        self.env = environment(**env or {})
        self.log_path = self.archive.with_name(f"{self.archive.name}.{id(self)}.stderr")
        self.process = None

    @property
    def log(self):
        return self.log_path.read_text()

    def start(self, until="afterpod: ready"):
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(self.argv, stderr=log, env=self.env)
        eventually(lambda: until in self.log or self.process.poll() is not None, 60, until)
        assert until in self.log, self.log
        return self

    def records(self, namespace="*", **wanted):
        return records(self.archive, namespace, **wanted)

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
        if self.process.poll() is None:
            self.kill() if failure else self.stop()
