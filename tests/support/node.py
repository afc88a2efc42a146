"""A plain folder that is written as containerd writes, and rotated and cleaned as kubelet does."""

import gzip
import itertools
import json
import os
import secrets
import shutil
import sys
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

from support.product import Daemon, eventually

# afterpod as in a pod without `hostPID`, where it sees no process of the container runtime.
IN_A_POD = [
    sys.executable,
    "-c",
    "import os, runpy; listdir = os.listdir;"
    "os.listdir = lambda path='.': [] if path == '/proc' else listdir(path);"
    "runpy.run_module('afterpod', run_name='__main__')",
]


def cri_line(text, stream="stdout", mark="F"):
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    clock = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S")
    data = text if isinstance(text, bytes) else text.encode()
    return f"{clock}.{nanoseconds:09d}Z {stream} {mark} ".encode() + data + b"\n"


def numbered(count, start=0, width=0):
    return [f"line {number}".ljust(width, ".") for number in range(start, start + count)]


def messages(daemon, namespace, **wanted):
    return [record["message"] for record in daemon.records(namespace, kind="log", **wanted)]


def verdicts(daemon, namespace, **wanted):
    """In order, "seal" for each seal and the reason of each gap, of container runs only."""
    found = daemon.records(namespace, **wanted)
    return [
        record.get("reason", "seal")
        for record in found
        if record["kind"] in ("seal", "gap") and "restart" in record
    ]


class Node:
    def __init__(self, folder):
        self.pods = Path(folder) / "log" / "pods"
        self.pods.mkdir(parents=True)
        self.archive = Path(folder) / "archive"
        self.hold = self.pods.with_name("afterpod-hold")
        self.docker = Path(folder) / "docker" / "containers"

    def daemon(self, *args, **options):
        return Daemon(self.archive, "--no-cluster", "--node-logs", self.pods, *args, **options)

    def start(self, pod="train", namespace="ml", container="main", restart=0, uid=None):
        uid = uid or str(uuid.uuid4())
        path = self.pods / f"{namespace}_{pod}_{uid}" / container / f"{restart}.log"
        return ContainerRun(self, path, namespace, uid, restart)

    def held(self):
        """Unlike `rglob` before Python 3.13, `os.walk` skips a folder that has just gone."""
        return [Path(folder, name) for folder, _, names in os.walk(self.hold) for name in names]


class ContainerRun:
    def __init__(self, node, path, namespace, uid, restart):
        self.node, self.path = node, path
        self.namespace, self.uid, self.restart = namespace, uid, restart
        self._rotations = itertools.count(1)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.reopen()

    def reopen(self):
        self.file = self.path.open("ab", buffering=0)

    def print(self, *lines, **options):
        self.file.write(b"".join(cri_line(line, **options) for line in lines))

    def wait_until_held(self):
        eventually(lambda: self.path.stat().st_nlink > 1, what="the link")

    def rotate(self, max_files=5):
        """Gives the file that the runtime wrote to before, still open."""
        rotated = sorted(self.path.parent.glob(f"{self.path.name}.*"))
        while len(rotated) > max_files - 2:
            rotated.pop(0).unlink()
        for plain in (path for path in rotated if path.suffix != ".gz"):
            temporary = plain.with_name(f"{plain.name}.tmp")
            temporary.write_bytes(gzip.compress(plain.read_bytes(), 1))
            temporary.rename(f"{plain}.gz")
            plain.unlink()
        self.path.rename(f"{self.path}.20260101-{next(self._rotations):06d}")
        before = self.file
        self.reopen()
        return before

    def exit(self):
        self.file.close()

    def remove(self):
        self.exit()
        for path in sorted(self.path.parent.glob(f"{self.path.name}*")):
            path.unlink()
        if not any(self.path.parent.iterdir()):
            shutil.rmtree(self.path.parent.parent)

    def messages(self, daemon):
        return messages(daemon, self.namespace, uid=self.uid, restart=self.restart)

    def verdicts(self, daemon):
        return verdicts(daemon, self.namespace, uid=self.uid, restart=self.restart)

    def wait_for(self, daemon, lines):
        eventually(lambda: len(self.messages(daemon)) >= len(lines), what="the lines")
        assert self.messages(daemon) == lines


class DockerRun(ContainerRun):
    """Written and rotated as Docker's json-file driver does, and linked as cri-dockerd does."""

    def __init__(self, node, pod="train", **log_options):
        self.node, self.namespace, self.uid, self.restart = node, "ml", str(uuid.uuid4()), 0
        self.options = {key.replace("_", "-"): str(value) for key, value in log_options.items()}
        container = secrets.token_hex(32)
        self.path = node.docker / container / f"{container}-json.log"
        self.path.parent.mkdir(parents=True)
        config = {"LogConfig": {"Type": "json-file", "Config": self.options}}
        self.path.with_name("hostconfig.json").write_text(json.dumps(config))
        self.link = node.pods / f"ml_{pod}_{self.uid}" / "main" / "0.log"
        self.reopen()

    def announce(self):
        """The link is made only after the container has started."""
        self.link.parent.mkdir(parents=True)
        self.link.symlink_to(self.path)
        return self

    def print(self, *lines, stream="stdout", end="\n"):
        for line in lines:
            entry = {"log": line + end, "stream": stream, "time": cri_line("").split()[0].decode()}
            self.file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")

    def rotate(self):
        self.file.close()
        files, suffix = int(self.options.get("max-file", 1)), ".gz" * ("compress" in self.options)
        older = [Path(f"{self.path}.{number}{suffix}") for number in range(files - 1, 0, -1)]
        for target, source in itertools.pairwise(older):
            if source.exists():
                source.rename(target)
        plain = self.path.rename(f"{self.path}.1") if older else self.path.unlink()
        self.reopen()
        if suffix:
            older[-1].write_bytes(gzip.compress(plain.read_bytes(), 1))
            plain.unlink()

    def remove(self):
        self.exit()
        self.link.unlink()
        shutil.rmtree(self.path.parent)
