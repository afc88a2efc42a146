"""A seeded random life of an archive, checked against a model after every step.

Each acknowledged line must be readable exactly once, or else be covered by a gap, a purge, plain
expiry or reported damage. No pod may be `complete` while it lacks a line.
"""

import contextlib
import copy
import json
import os
import random
import shutil
import time
from collections import Counter
from dataclasses import dataclass, field

import pytest

from afterpod.archive import disk, layout
from afterpod.archive.maintain import purger, retention, rewriter, verifier
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.write import open_file
from afterpod.archive.write.batch import Batch
from afterpod.archive.write.seen_chunks import chunk_key
from afterpod.archive.write.state import State
from afterpod.loglines import Line, Origin, checksum_of, encode_each
from afterpod.query.archives import Access, Archives
from afterpod.query.logs import completeness
from afterpod.query.logs.merge import Selection, in_order
from afterpod.query.model import Scope
from afterpod.query.record_set import RecordSet
from afterpod.records import End, Gap, Seal
from afterpod.runtime import times
from support.faults import PowerCut
from support.sender import IS_LONG
from support.writing import opened

SEEDS, STEPS = (range(40), 250) if IS_LONG else (range(1), 200)
DAY = 86400
MAX_AGE = 20 * DAY
# The state takes over half of this, so files are small and soon evicted.
LIMITS = {"max_size": 900_000, "max_age": MAX_AGE}
FAULT_POINTS = (os, "pwrite"), (os, "replace"), (os, "unlink"), (os, "fsync"), (State, "store")


@dataclass
class ModelLine:
    origin: Origin
    time: str
    written: float
    copies: int = 1  # how often it was sent under different chunk ids
    is_excused: bool = False  # it went missing for a reason that the user can see
    is_purged: bool = False


@dataclass
class Model:
    lines: dict[str, ModelLine] = field(default_factory=dict)  # by text
    pods: dict[Origin, list[str]] = field(default_factory=dict)
    live: list[Origin] = field(default_factory=list)


class World:
    def __init__(self, folder, seed, patch):
        self.root, self.copy = folder / "archive", folder / "copy"
        self.rng, self.model, self.backed_up = random.Random(seed), Model(), None
        self.seen = Counter()  # what happened, so that the test can show that it was not idle
        # Years before the files' real modification times, so that only their names date them.
        self.clock = self.printed_at = 1_000_000_000.0
        patch.setattr(time, "time", lambda: self.clock)
        patch.setattr(time, "time_ns", lambda: int(self.clock * 10**9))
        patch.setattr(disk, "sync", lambda descriptor: os.fsync(descriptor))
        for module in (index, open_file):
            patch.setattr(module, "BLOCK_BYTES", 8000)
        self.last_chunk = None
        self.start()

    def start(self):
        self.running = contextlib.ExitStack()
        self.writer = self.running.enter_context(opened(self.root, **LIMITS))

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
                    raise PowerCut
                return call(*args, **options)

            return wrapped

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in FAULT_POINTS:
                patch.setattr(owner, name, dying(getattr(owner, name), name))
            with contextlib.suppress(PowerCut):
                return action()
            patch.setattr(self.writer, "close", self.writer._state.close)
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
            origin = Origin(self.rng.choice("ab"), name, f"uid-{name}", container="main", restart=0)
            model.live.append(origin)
            model.pods[origin] = []
        origin = self.rng.choice(model.live)
        texts = [self.rng.randbytes(1000).hex() for _ in range(self.rng.randint(1, 12))]
        for text in texts:
            self.printed_at += 1
            printed = times.to_text(int(self.printed_at) * 10**9)
            model.lines[text] = ModelLine(origin, printed, self.clock)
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
                self.send_lines(origin, texts)

    def seal(self):
        for origin in self.model.live[:1]:
            self.model.live.remove(origin)
            stamps = [self.model.lines[text].time.encode() for text in self.model.pods[origin]]
            pod = {"namespace": origin.namespace, "pod": origin.pod, "uid": origin.uid}
            pod |= {"time": times.to_text(int(self.printed_at) * 10**9), "message": ""}
            proof = {"lines": len(stamps), "checksum": self.rng.choice([None, checksum_of(stamps)])}
            batch = Batch()
            end = End(**pod, phase="Failed", cause="error")
            batch.add_records([end, Seal(**pod, container="main", restart=0, **proof)])
            self.send(batch)

    def expire(self):
        def one_pass():
            plan, gaps = retention.prepare(self.writer)
            batch = Batch()
            batch.add_records(gaps)
            self.writer.commit([batch])
            retention.delete_files(self.writer, plan)

        self.perhaps_crashing(one_pass)

    def closed_logs(self):
        are_open = {target.file for target in self.writer.open_files.values()}
        return [f for f in layout.files(self.root) if f.family == "logs" and f not in are_open]

    def compress(self):
        def one_pass():
            for file in self.closed_logs():
                with contextlib.suppress(DamagedFileError):
                    rewriter.compress(self.writer, file)

        self.perhaps_crashing(one_pass)

    def purge(self):
        for origin in self.rng.sample(recent := list(self.model.pods)[-8:], min(len(recent), 1)):
            arguments = self.root, origin.namespace, purger.Subject(origin.pod, None), False
            removals = self.perhaps_crashing(lambda: list(purger.purge_subject(*arguments)))  # noqa: B023
            for text in self.model.pods[origin]:
                self.model.lines[text].is_excused = True
                self.model.lines[text].is_purged = not any(each.problem for each in removals)
            if origin in self.model.live:
                self.model.live.remove(origin)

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
            self.start()

    def restart(self):
        self.running.close()
        self.start()

    def jump_clock(self):
        self.clock += self.rng.choice([-2 * DAY, 3600, DAY, DAY, 3 * DAY, 100 * DAY])

    def damage(self):
        for file in self.rng.sample(files := self.closed_logs(), min(len(files), 1)):
            if verifier.verify(file, reindex=True).faults or file.other_form.path.exists():
                return
            with FileReader(file) as reader:
                text, blocks = b"".join(data for _, data in reader.read()), reader.blocks
            with file.path.open("r+b") as stream:
                if blocks and self.rng.random() < 0.5:
                    stream.truncate(self.rng.choice(blocks).at)
                else:
                    stream.seek(self.rng.randrange(reader.status.st_size - 16))
                    stream.write(b"\xff" * 16)
            assert verifier.verify(file, reindex=True).faults
            found = self.read()[0]
            for message in (json.loads(line).get("message") for line in text.splitlines()):
                if message in self.model.lines and not found[message]:
                    self.model.lines[message].is_excused = True
                    self.seen["damaged line"] += 1

    def read(self):
        archives = Archives(Scope(), Access((self.root,)), lambda _: None)
        texts = Counter(line.message for lines in in_order(Selection(archives)) for line in lines)
        return texts, archives

    def check(self):
        found, archives = self.read()
        stored = RecordSet(archives.records(archives.extents("events")))
        gaps = [r for r in stored.records if isinstance(r, Gap) and r.files == "logs"]
        for text, count in found.items():
            line = self.model.lines[text]
            assert count <= line.copies
            assert not line.is_purged
        for text, line in self.model.lines.items():
            if not (found[text] or line.is_excused):
                is_old = self.clock - line.written > MAX_AGE
                assert is_old or any(
                    line.origin.pod in (gap.pods or ()) and gap.from_ <= line.time <= gap.to
                    for gap in gaps
                ), f"a line of {line.origin.pod} is lost"
                line.is_excused = True
                self.seen["expired line" if is_old else "evicted line"] += 1
        printed = {origin.pod: texts for origin, texts in self.model.pods.items()}
        for pod, logs in completeness.check(archives, stored, stored.pods).items():
            is_whole = all(found[text] for text in printed[pod.name])
            assert (logs.status == "complete") == is_whole, (pod.name, logs)
            self.seen[logs.status] += 1


WEIGHTS = {
    World.write: 40,
    World.retry: 3,
    World.send_copies: 4,
    World.seal: 8,
    World.expire: 12,
    World.compress: 6,
    World.purge: 3,
    World.back_up: 4,
    World.restore: 2,
    World.restart: 2,
    World.jump_clock: 4,
    World.damage: 4,
}


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_line_is_lost_unexplained_and_no_pod_is_wrongly_complete(tmp_path, monkeypatch, seed):
    world = World(tmp_path, seed, monkeypatch)
    try:
        for number, step in enumerate(world.rng.choices([*WEIGHTS], [*WEIGHTS.values()], k=STEPS)):
            print(number, step.__name__)
            step(world)
            world.check()
    finally:
        world.running.close()
    print(dict(world.seen))
    assert seed or {"crash", "complete", "incomplete", "damaged line"} <= world.seen.keys()
