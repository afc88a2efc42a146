"""What the tests of the input role, the filter and the handshake share."""

import json
import subprocess
from pathlib import Path

from support import RECORDINGS
from support.cluster import signal_inside
from support.product import AFTERPOD, Daemon, afterpod, eventually, records


def import_scenarios(archive, *names):
    """Fills the archive as the writer that `run` will be, and returns its records."""
    folders = [RECORDINGS / "cluster" / name for name in names]
    paths = [folder / part for folder in folders for part in ("watch.jsonl", "logs")]
    afterpod("import", "--archive", archive, "--writer", "main", *filter(Path.exists, paths))
    return records(archive)


def emitter(archive, address, *args, **options):
    return Daemon(archive, "--no-cluster", "--emit-to", address, *args, **options)


def without(keys, found):
    return [{k: v for k, v in record.items() if k not in keys.split()} for record in found]


def unordered(found):
    return sorted(json.dumps(record, sort_keys=True) for record in found)


def printed_by(fluent):
    """The JSON lines of its stdout output."""
    lines = fluent.log.split("\n")[:-1]
    return [json.loads(line) for line in lines if line.startswith('{"')]


class Filter(Daemon):
    """`afterpod filter` in the background, with pipes to its stdin and stdout."""

    def __init__(self, folder, *args, cluster=None):
        super().__init__(Path(folder) / "filter")
        self.argv = [*(cluster.prefix if cluster else []), *AFTERPOD, "filter", *map(str, args)]
        self._cluster = cluster

    def start(self, until="afterpod: ready"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(self.argv, stderr=log, env=self.env, **pipes)
        eventually(lambda: until in self.log or self.process.poll() is not None, 60, until)
        assert until in self.log, self.log
        return self

    def send_signal(self, number):
        (signal_inside if self._cluster else subprocess.Popen.send_signal)(self.process, number)

    def answer(self, record):
        self.process.stdin.write(json.dumps(record).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())
