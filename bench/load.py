"""The input that every program gets: numbered lines, as Forward chunks or as a node's files."""

import hashlib
import random
import struct
import time
import uuid
from dataclasses import dataclass
from functools import cached_property

import msgpack

START = 1_767_225_600
NANOSECONDS_A_LINE = 2_345_670
LABELS = {f"example.com/label-{number}": f"value-{number}" for number in range(10)}


@dataclass(frozen=True)
class Pod:
    number: int
    namespaces: int = 5

    @cached_property
    def name(self):
        return f"train-{self.number}"

    @cached_property
    def namespace(self):
        return f"team-{self.number % self.namespaces}"

    @cached_property
    def container_id(self):
        return hashlib.sha256(self.name.encode()).hexdigest()

    @cached_property
    def uid(self):
        return str(uuid.UUID(self.container_id[:32]))

    @property
    def log_path(self):
        return f"pods/{self.namespace}_{self.name}_{self.uid}/main/0.log"

    @property
    def link_path(self):
        return f"containers/{self.name}_{self.namespace}_main-{self.container_id}.log"

    @cached_property
    def kubernetes_map(self):
        return {
            "pod_name": self.name,
            "namespace_name": self.namespace,
            "pod_id": self.uid,
            "labels": LABELS,
            "host": "node-1",
            "container_name": "main",
            "docker_id": self.container_id,
            "container_image": "example.com/train:1",
        }


@dataclass(frozen=True)
class Load:
    lines: int = 1_000_000
    pods: int = 50
    namespaces: int = 5
    chunk_lines: int = 1000
    with_map: bool = False
    dirty: bool = False  # 1% of lines have bad UTF-8, and 1% are split in two pieces
    is_merged: bool = False  # with the keys that Fluent Bit's Merge_Log takes from a JSON line

    def each_pod(self):
        return [Pod(number, self.namespaces) for number in range(self.pods)]

    def _runs(self):
        """Each chunk's pod and lines. The pods take turns."""
        rng, pods = random.Random(1), self.each_pod()
        for first in range(0, self.lines, self.chunk_lines):
            numbers = range(first, min(first + self.chunk_lines, self.lines))
            yield pods[first // self.chunk_lines % self.pods], [self._line(n, rng) for n in numbers]

    def _line(self, number, rng):
        seconds, fraction = divmod(number * NANOSECONDS_A_LINE + rng.randrange(1000), 10**9)
        clock = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(START + seconds))
        stamp = f"{clock}.{fraction:09d}".rstrip("0").rstrip(".") + "Z"
        text = (
            f'INFO trainer line={number:09d} loss={rng.random():.6f} lr=3e-4 msg="batch done" '
            f"shard=/data/shards/{rng.getrandbits(64):016x}.tar "
            f"tokens_per_second={number % 99991} status=ok"
        ).encode()
        if self.dirty and number % 100 == 7:
            text += b"\xff\xfe"
        return START + seconds, fraction, stamp, text, self.dirty and number % 100 == 57

    def chunks(self, salt=""):
        """Build chunks as Fluent Bit sends them, with split lines already joined."""
        packer = msgpack.Packer(unicode_errors="surrogateescape")
        for number, (pod, lines) in enumerate(self._runs()):
            extra = {"kubernetes": pod.kubernetes_map} if self.with_map else {}
            entries = [
                [
                    msgpack.ExtType(0, struct.pack(">II", seconds, fraction)),
                    {"time": stamp, "stream": "stdout", "_p": "P" if is_split else "F"}
                    | {"log": text.decode(errors="surrogateescape")}
                    | ({"level": "info", "step": fraction, "loss": 0.25} if self.is_merged else {})
                    | extra,
                ]
                for seconds, fraction, stamp, text, is_split in lines
            ]
            tag = "kube.var.log." + (pod.link_path if self.with_map else pod.log_path)
            options = {"chunk": f"{salt}{number:020d}", "size": len(entries)}
            yield packer.pack([tag.replace("/", "."), entries, options])

    def write_files(self, var_log):
        (var_log / "containers").mkdir(parents=True)
        for pod in self.each_pod():
            (var_log / pod.log_path).parent.mkdir(parents=True)
            (var_log / pod.log_path).touch()
            (var_log / pod.link_path).symlink_to(f"../{pod.log_path}")
        for pod, lines in self.file_lines():
            with (var_log / pod.log_path).open("ab") as file:
                file.write(lines)

    def file_lines(self):
        """Yield each chunk's pod, and its lines as the runtime writes them."""
        for pod, lines in self._runs():
            written = [
                b"%b stdout %b %b\n" % (stamp.encode(), mark, piece)
                for _, _, stamp, text, is_split in lines
                for mark, piece in (
                    [(b"P", text[:80]), (b"F", text[80:])] if is_split else [(b"F", text)]
                )
            ]
            yield pod, b"".join(written)
