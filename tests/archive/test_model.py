"""A seeded random life of an archive, checked against a model after every step.

Each acknowledged line must be readable exactly once, or else be covered by a gap, a purge, plain
expiry or reported damage. No pod may be `complete` while it lacks a line. The relay must get
each line that is not covered by a gap, a purge or damage, and so must a query during a purge.
"""

import asyncio
import contextlib
import copy
import fcntl
import json
import os
import random
import shutil
import time
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from afterpod.archive import disk, layout
from afterpod.archive.maintain import failed_logs, purger, retention, rewriter, verifier
from afterpod.archive.output_cursor import OutputReader
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.write import clock, open_file
from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.seen_chunks import chunk_key
from afterpod.archive.write.writer_settings import NamespaceRule
from afterpod.loglines import Line, Origin, checksum_of, encode_each
from afterpod.query.logs import reader, spans
from afterpod.query.model import LogOptions, Scope, Target
from afterpod.query.service import QueryService
from afterpod.records import End, Gap, Seal
from afterpod.runtime import times
from support.faults import CHANGES, Database, PowerCut
from support.sender import IS_LONG
from support.writing import disk_use, expire, opened

SEEDS, STEPS = (range(40), 250) if IS_LONG else (range(1), 250)
DAY = 86400
MAX_AGE = 20 * DAY
# The state takes over half of this, so files are small and soon evicted.
LIMITS = {
    "max_size": 900_000,
    "max_age": MAX_AGE,
    "namespace_limits": (
        NamespaceRule("b*", max_age=3 * DAY, max_size=60_000),
        NamespaceRule("c", max_age=DAY, failed_max_age=5 * DAY),
    ),
}
# By namespace: how long a line must last, and how long if its pod has failed.
AGES = {"a": (MAX_AGE, MAX_AGE), "b": (3 * DAY, 3 * DAY), "c": (DAY, 5 * DAY)}
FAULT_POINTS = *CHANGES, (os, "fsync")


@dataclass
class ModelLine:
    origin: Origin
    time: str
    written: float  # by the monotonic clock, which is the true time here
    copies: int = 1  # how often it was sent under different chunk ids
    is_excused: bool = False  # it went missing for a reason that the user can see
    is_purged: bool = False


@dataclass
class Model:
    lines: dict[str, ModelLine] = field(default_factory=dict)  # by text
    pods: dict[Origin, list[str]] = field(default_factory=dict)
    live: list[Origin] = field(default_factory=list)
    ended: dict[Origin, str] = field(default_factory=dict)
    failed: set[Origin] = field(default_factory=set)
    damaged: dict[layout.File, set[str]] = field(default_factory=dict)  # with the texts it had


class World:
    def __init__(self, folder, seed, patch):
        self.root, self.copy = folder / "archive", folder / "copy"
        self.rng, self.model, self.backed_up = random.Random(seed), Model(), None
        self.seen = Counter()  # what happened, so that the test can show that it was not idle
        # Years before the real time, so that `date_files` can tell which files have changed.
        self.clock = self.printed_at = 1_000_000_000.0
        self.elapsed = 0.0
        patch.setattr(
            clock, "time", SimpleNamespace(time=lambda: self.clock, monotonic=lambda: self.elapsed)
        )
        patch.setattr(time, "time", lambda: self.clock)
        patch.setattr(time, "time_ns", lambda: int(self.clock * 10**9))
        patch.setattr(disk, "sync", lambda descriptor: os.fsync(descriptor))
        for module in (index, open_file):
            patch.setattr(module, "BLOCK_BYTES", 8000)
        # So that a query comes back to files that it has closed.
        patch.setattr(spans, "MAX_OPEN_FILES", 1)
        patch.setattr(reader, "BLOCKS_PER_READ", 1)
        patch.setattr(reader, "BATCH_LINES", 30)
        Database.install(patch)
        self.service = QueryService([self.root], warn=lambda _: None)
        self.relayed = {}  # texts, by the file id and offset by which a receiver drops repeats
        self.last_chunk = None
        self.start()

    def start(self):
        self.running = contextlib.ExitStack()
        self.writer = self.running.enter_context(opened(self.root, **LIMITS))
        self.writer.clock.observe()
        self.writer.outputs[retention.RELAY] = ("logs",)

    def date_files(self):
        """Date the files that have changed by this world's clock, as the kernel would."""
        for path in self.root.glob("*/*.jsonl*"):
            if path.stat().st_mtime > 1_700_000_000:
                os.utime(path, (self.clock, self.clock))

    def perhaps_crashing(self, action):
        """Run the action. If the process dies in it, start another and run it again."""
        calls_left = self.rng.randrange(8) if self.rng.random() < 0.25 else float("inf")

        def dying(call, name):
            def wrapped(*args, **options):
                nonlocal calls_left
                calls_left -= 1
                if calls_left == -1 and name == "pwrite":
                    call(args[0], args[1][: len(args[1]) // 2], args[2])
                if calls_left < 0:
                    if name == "commit":
                        args[0].rollback()  # as the death of a process does
                    raise PowerCut
                return call(*args, **options)

            return wrapped

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in FAULT_POINTS:
                patch.setattr(owner, name, dying(getattr(owner, name), name))
            with contextlib.suppress(PowerCut):
                return action()
            # Without its lock, the writer changes nothing more as it closes.
            patch.setattr(fcntl, "flock", dying(fcntl.flock, "flock"))
            with contextlib.suppress(PowerCut):
                self.running.close()
        self.seen["crash"] += 1
        self.start()
        return action()

    def send(self, batch):
        def commit():
            if batch.chunk not in self.writer.seen_chunks:
                self.writer.commit([batch])
                self.writer.seen_chunks.add(batch.chunk)

        batch.chunk = batch.chunk or chunk_key("tag", self.rng.randbytes(8))
        self.perhaps_crashing(commit)
        self.last_chunk = batch

    def send_lines(self, origin, texts):
        batch = Batch()
        batch.add_lines(encode_each(origin, [Line(self.model.lines[t].time, t) for t in texts]))
        self.send(batch)

    def write(self):
        model = self.model
        if len(model.live) < 3:
            name = f"pod-{self.rng.randbytes(4).hex()}"
            origin = Origin(
                self.rng.choice("abc"), name, f"uid-{name}", container="main", restart=0
            )
            model.live.append(origin)
            model.pods[origin] = []
        origin = self.rng.choice(model.live)
        texts = [self.rng.randbytes(1000).hex() for _ in range(self.rng.randint(1, 12))]
        for text in texts:
            self.printed_at += 1
            printed = times.to_text(int(self.printed_at) * 10**9)
            model.lines[text] = ModelLine(origin, printed, self.elapsed)
        model.pods[origin] += texts
        self.send_lines(origin, texts)

    def retry(self):
        if self.last_chunk:
            self.send(self.last_chunk)

    def send_copies(self):
        for origin in self.model.live[:1]:
            if texts := self.model.pods[origin][-self.rng.randint(1, 5) :]:
                for text in texts:
                    self.model.lines[text].copies += 1
                    self.model.lines[text].is_purged = False  # it arrives after any purge
                self.send_lines(origin, texts)

    def seal(self):
        for origin in self.model.live[:1]:
            self.model.live.remove(origin)
            stamps = [self.model.lines[text].time.encode() for text in self.model.pods[origin]]
            pod = {"namespace": origin.namespace, "pod": origin.pod, "uid": origin.uid}
            pod |= {"time": times.to_text(int(self.printed_at) * 10**9), "message": ""}
            self.model.ended[origin] = pod["time"]
            proof = {"lines": len(stamps), "checksum": self.rng.choice([None, checksum_of(stamps)])}
            batch = Batch()
            end = End(**pod, phase="Succeeded", cause="succeeded")
            if self.rng.random() < 0.6:
                end = End(**pod, phase="Failed", cause="error")
                self.model.failed.add(origin)
            batch.add_records([end, Seal(**pod, container="main", restart=0, **proof)])
            self.send(batch)

    def expire(self):
        used = disk_use(self.root / "b") + disk_use(layout.index_folder(self.root, "b"))
        is_over_own_limit = used > 0.9 * LIMITS["namespace_limits"][0].max_size
        gaps = self.perhaps_crashing(lambda: expire(self.writer))
        if is_over_own_limit and any((g.namespace, g.reason) == ("b", "max-size") for g in gaps):
            self.seen["file over the limit of b"] += 1
        if any(map(failed_logs.is_copy, layout.files(self.root))):
            self.seen["copy of failed logs"] += 1

    def closed_logs(self):
        are_open = {target.file for target in self.writer.open_files.values()}
        return [f for f in layout.files(self.root) if f.family == "logs" and f not in are_open]

    def compress(self):
        def one_pass():
            for file in self.closed_logs():
                with contextlib.suppress(DamagedFileError):
                    rewriter.compress(self.writer, file)

        self.perhaps_crashing(one_pass)

    def relay(self, portions=None):
        """Send some of the backlog, or all of it. Now and then an acknowledgement is lost."""

        async def send():
            committer = Committer(self.writer)
            committing = asyncio.create_task(committer.run())
            reader = OutputReader(committer, retention.RELAY, ["logs"])
            for _ in range(portions or 10**6):
                if not (portion := await reader.next(0)):
                    break
                offset = portion.offset
                for line in portion.data.splitlines(keepends=True):
                    with contextlib.suppress(ValueError):  # damage
                        text = json.loads(line).get("message")
                        self.relayed.setdefault((portion.file_id, offset), text)
                    offset += len(line)
                if self.rng.random() < 0.9:
                    await reader.advance(portion)
            committing.cancel()

        asyncio.run(send())

    def relay_some(self):
        self.relay(self.rng.randint(1, 4))

    def relay_all(self):
        self.relay()
        relayed, lines = set(self.relayed.values()), self.model.lines
        skipped = [t for t in self.read() if t not in relayed and not lines[t].is_excused]
        assert not skipped, f"the relay skipped a line of {lines[skipped[0]].origin.pod}"
        self.seen["relayed line"] = len(relayed)

    def delete_index(self):
        # Only the index shows that a file was cut short, but seals still count its lines.
        shutil.rmtree(self.root / layout.HIDDEN / "index", ignore_errors=True)
        self.seen["deleted index"] += 1

    def query_during_changes(self):
        before, batches = self.read(), self.batches()
        found = Counter(line.message for line in next(batches, ()))
        changes = World.purge, World.purge_until, World.compress, World.delete_index
        for change in self.rng.sample(changes, 2):
            change(self)
        found.update(line.message for lines in batches for line in lines)
        after = self.read()
        assert found <= before
        # Without its index, more of a damaged file can become readable meanwhile.
        assert (after - found).keys() <= set().union(*self.model.damaged.values())
        self.seen["query during a purge"] += after != before

    def run_purge(self, selection):
        return self.perhaps_crashing(lambda: list(purger.purge(self.root, selection, False)))

    def purge(self):
        for origin in self.rng.sample(recent := list(self.model.pods)[-8:], min(len(recent), 1)):
            removals = self.run_purge(purger.PurgeSelection(origin.namespace, {origin.pod}))
            for text in self.model.pods[origin]:
                self.model.lines[text].is_excused = True
                self.model.lines[text].is_purged = not any(each.problem for each in removals)
            if origin in self.model.live:
                self.model.live.remove(origin)

    def purge_until(self):
        namespace = self.rng.choice("abc")
        until = times.to_text(int(self.printed_at - self.rng.randrange(60)) * 10**9)
        removals = self.run_purge(purger.PurgeSelection(namespace, is_every_pod=True, until=until))
        for line in self.model.lines.values():
            if line.origin.namespace == namespace and line.time <= until:
                self.seen["line purged by time"] += not line.is_excused
                line.is_excused = True
                line.is_purged |= not any(each.problem for each in removals)
        # A pod whose ending was purged is not known to have failed.
        for origin in [o for o, at in self.model.ended.items() if at <= until]:
            if origin.namespace == namespace:
                self.model.failed.discard(origin)

    def back_up(self):
        shutil.copytree(self.root, self.copy, dirs_exist_ok=True)
        self.backed_up = copy.deepcopy(self.model)

    def restore(self):
        if self.backed_up:
            self.running.close()
            shutil.rmtree(self.root)
            shutil.copytree(self.copy, self.root)
            self.model, self.last_chunk = copy.deepcopy(self.backed_up), None
            for line in self.model.lines.values():
                line.is_purged = False  # an earlier backup can have left its file in the copy
            # Or its index, and bit rot affects `complete` only once `verify` has seen it.
            verifier.verify_all(self.model.damaged, print)
            self.start()

    def restart(self):
        self.running.close()
        self.start()

    def wait(self):
        seconds = self.rng.choice([3600, DAY, DAY, 2 * DAY, 4 * DAY])
        self.clock += seconds
        self.elapsed += seconds
        self.writer.clock.observe()

    def jump_clock(self):
        """Set the clock wrong or right again, under the writer or while it is stopped."""
        error = self.clock - self.elapsed - 1_000_000_000
        is_set_right = error and self.rng.random() < 0.6
        self.clock += -error if is_set_right else self.rng.choice([-100, -2, 3, 100]) * DAY
        if self.rng.random() < 0.3:
            self.restart()
        self.writer.clock.observe()
        self.expire()

    def damage(self):
        for file in self.rng.sample(files := self.closed_logs(), min(len(files), 1)):
            if verifier.verify_all([file], print).faults or file.other_form.path.exists():
                return
            if not file.path.stat().st_size:  # cut short, and its index was deleted since
                return
            with FileReader(file) as reader:
                text, blocks = b"".join(data for _, data in reader.read()), reader.blocks
            with file.path.open("r+b") as stream:
                if blocks and self.rng.random() < 0.5:
                    stream.truncate(self.rng.choice(blocks).at)
                else:
                    stream.seek(self.rng.randrange(reader.status.st_size - 16))
                    stream.write(b"\xff" * 16)
            # As with bit rot. A new date would leave only its name to tell its age.
            os.utime(file.path, ns=(reader.status.st_atime_ns, reader.status.st_mtime_ns))
            assert verifier.verify_all([file], print).faults
            found = self.read()
            self.model.damaged[file] = {json.loads(x).get("message") for x in text.splitlines()}
            for message in self.model.damaged[file]:
                if message in self.model.lines and not found[message]:
                    self.model.lines[message].is_excused = True
                    self.seen["damaged line"] += 1

    def batches(self):
        batches = self.service.logs(None, Scope(), LogOptions()).batches
        # Damage to a key can leave a line's text, but not the run that it is of.
        whole = ([x for x in b.lines if (x.container, x.restart) == ("main", 0)] for b in batches)
        return filter(None, whole)

    def read(self):
        return Counter(line.message for lines in self.batches() for line in lines)

    def check(self):
        found, stored = self.read(), list(self.service.records("events"))
        gaps = [r for r in stored if isinstance(r, Gap) and r.files == "logs"]
        relayed = set(self.relayed.values())
        for text, count in found.items():
            line = self.model.lines[text]
            assert count <= line.copies
            assert not line.is_purged
        for text, line in self.model.lines.items():
            if not (found[text] or line.is_excused):
                age, if_failed = AGES[line.origin.namespace]
                if line.origin in self.model.failed:
                    age = if_failed
                is_old = self.elapsed - line.written > age and text in relayed
                assert is_old or any(
                    line.origin.pod in (gap.pods or ()) and gap.from_ <= line.time <= gap.to
                    for gap in gaps
                ), f"a line of {line.origin.pod} is lost"
                line.is_excused = True
                self.seen["expired line" if is_old else "evicted line"] += 1
        printed = {origin.pod: texts for origin, texts in self.model.pods.items()}
        for pod in sorted({record.pod for record in stored if record.pod}):
            (answer,) = self.service.why(Target(pod), Scope()).answer.pods
            is_whole = all(found[text] for text in printed[pod])
            assert (answer.logs == "complete") == is_whole, answer
            self.seen[answer.logs] += 1


WEIGHTS = {
    World.write: 60,
    World.retry: 3,
    World.send_copies: 4,
    World.seal: 10,
    World.expire: 15,
    World.compress: 6,
    World.purge: 2,
    World.purge_until: 2,
    World.wait: 6,
    World.back_up: 4,
    World.restore: 2,
    World.restart: 2,
    World.jump_clock: 4,
    World.damage: 4,
    World.relay_some: 8,
    World.relay_all: 5,
    World.delete_index: 3,
    World.query_during_changes: 2,
}


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_line_is_lost_unexplained_and_no_pod_is_wrongly_complete(tmp_path, monkeypatch, seed):
    world = World(tmp_path, seed, monkeypatch)
    try:
        for number, step in enumerate(world.rng.choices([*WEIGHTS], [*WEIGHTS.values()], k=STEPS)):
            print(number, step.__name__)
            step(world)
            world.date_files()
            world.check()
    finally:
        world.running.close()
    print(dict(world.seen))
    expected = {"crash", "complete", "incomplete", "damaged line", "expired line", "evicted line"}
    expected |= {"line purged by time", "copy of failed logs", "file over the limit of b"}
    expected |= {"relayed line", "deleted index", "query during a purge"}
    assert seed or expected <= (+world.seen).keys()
