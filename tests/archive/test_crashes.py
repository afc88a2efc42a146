"""kill -9, and state that is lost, damaged or old."""

import itertools
import json
import random
import shutil
import subprocess
import threading
import time
from collections import Counter

import pytest

from afterpod.archive.write.seen_chunks import KEY_BYTES, REMEMBERED_CHUNKS, SeenChunks
from support.product import eventually
from support.sender import IS_LONG, Receiver, Sender, pod_tag
from support.writing import lines, opened

KILLS = 200 if IS_LONG else 12


class RetryingSender(threading.Thread):
    def __init__(self, number, port):
        super().__init__(daemon=True)
        self.number, self.port = number, port
        self.acknowledged, self.retries, self.is_last = [], 0, False

    def run(self):
        rng = random.Random(self.number)
        for chunk in itertools.count():
            texts = [f"{self.number}-{chunk}-{line}" for line in range(rng.choice([1, 10, 300]))]
            while not self.try_once(texts, str(chunk)):
                self.retries += 1
                time.sleep(0.02)
            self.acknowledged += texts
            if self.is_last:
                return

    def try_once(self, texts, chunk):
        try:
            with Sender(self.port) as sender:
                return sender.deliver(
                    pod_tag(f"ns-{self.number % 3}", f"p{self.number}"), texts, chunk
                )
        except OSError:
            return False


@pytest.mark.timeout(3000)
def test_kills_at_random_moments_leave_each_line_exactly_once(tmp_path):
    rng = random.Random(5)
    receiver = Receiver(tmp_path / "archive")
    senders = [RetryingSender(number, receiver.port) for number in range(6)]
    for sender in senders:
        sender.start()
    for kill in range(KILLS):
        receiver.start(until="" if kill % 6 == 5 else "afterpod: ready")  # some die in recovery
        time.sleep(rng.uniform(0.02, 0.3))
        receiver.kill()
    with receiver:
        for sender in senders:
            sender.is_last = True
        for sender in senders:
            sender.join(120)
    sent = Counter(text for sender in senders for text in sender.acknowledged)
    print(f"{KILLS} kills, {len(sent)} lines")
    assert Counter(receiver.messages()) == sent
    assert all(sender.retries for sender in senders)


def test_a_chunk_is_known_again_after_a_kill(tmp_path):
    receiver = Receiver(tmp_path / "archive")
    for _ in range(2):
        receiver.start().deliver(pod_tag(), ["once"], chunk="the-id\n")
        receiver.kill()
    assert receiver.messages() == ["once"]


def test_a_million_chunks_are_remembered():
    keys = random.Random(1).randbytes(2 * REMEMBERED_CHUNKS * KEY_BYTES)
    seen = SeenChunks()
    seen.add(keys)
    oldest_promised = len(keys) // 2
    assert all(
        keys[at : at + KEY_BYTES] in seen
        for at in range(oldest_promised, oldest_promised + 10**6, KEY_BYTES)
    )
    assert keys[:KEY_BYTES] not in seen


@pytest.mark.parametrize("fate", ["lost", "damaged", "older", "all lost"])
def test_bad_state_costs_no_whole_line(tmp_path, fate):
    root = tmp_path / "archive"
    state = root / ".afterpod" / "state"
    with opened(root) as writer:
        writer.commit([lines("team", ["one"])])
        shutil.copytree(state, tmp_path / "backup")  # with that commit's intent still in it
        writer.commit([lines("team", ["two"])])
    (file,) = root.glob("team/*")
    with file.open("a") as torn:
        torn.write('{"time":"2026-')
    shutil.rmtree(state.parent if fate == "all lost" else state)
    if fate in ("older", "damaged"):
        shutil.copytree(tmp_path / "backup", state)
    if fate == "damaged":
        for path in state.glob("main/*"):
            path.write_bytes(b"not a database" * 500)
    with Receiver(root) as receiver:
        receiver.deliver(pod_tag(), ["three"])
    assert receiver.messages() == ["one", "two", "three"]
    assert len(receiver.records("_cluster", reason="state-lost")) == 1


def test_a_flipped_byte_anywhere_in_the_state_is_noticed_or_harmless(tmp_path):
    positions = {f"key/{number}": b"value" * 20 for number in range(100)}
    with opened(tmp_path) as writer:
        batch = lines("team", ["one"])
        batch.positions, batch.chunk = dict(positions), bytes(KEY_BYTES)
        writer.commit([batch])
    path, rng, noticed = tmp_path / ".afterpod/state/main/state.db", random.Random(1), 0
    good = path.read_bytes()
    for at in rng.sample([at for at in range(100, len(good)) if good[at]], 150):
        path.write_bytes(good[:at] + bytes([good[at] ^ rng.randrange(1, 256)]) + good[at + 1 :])
        with opened(tmp_path) as writer:
            assert writer.positions("key/") == ({} if writer.notices else positions)
            noticed += len(writer.notices)
    assert noticed > 100


def test_a_file_removed_under_the_writer_costs_only_its_own_lines(tmp_path):
    with Receiver(tmp_path / "archive") as receiver:
        receiver.deliver(pod_tag(), ["removed"])
        shutil.rmtree(receiver.archive / "team")
        receiver.deliver(pod_tag(), ["kept"])
    assert receiver.messages() == ["kept"]


def test_a_second_writer_of_one_name_says_so_and_waits(tmp_path):
    with Receiver(tmp_path / "archive") as first, Receiver(first.archive, "--writer", "b") as other:
        second = Receiver(first.archive).start(until="waiting for it to exit")
        try:
            first.deliver(pod_tag(), ["first"])
            other.deliver(pod_tag(), ["other"])
            assert (second.get("/readyz")[0], second.get("/healthz")[0]) == (503, 200)
            first.stop()
            eventually(lambda: second.get("/readyz")[0] == 200)
            second.deliver(pod_tag(), ["second"])
        finally:
            second.stop()
    assert first.messages() == ["other", "first", "second"]


def test_jq_and_grep_read_odd_text(tmp_path):
    texts = ["naïve 日本語", 'a "quote"\n{"kind":"end"}', "\x00\x1b[31m\u2028"]
    with Receiver(tmp_path / "archive") as receiver:
        receiver.deliver(pod_tag(), texts)
    (file,) = receiver.archive.glob("team/*")
    assert "naïve 日本語".encode() in file.read_bytes()
    if not shutil.which("jq"):
        pytest.skip("jq is not installed")
    assert json.loads(subprocess.check_output(["jq", "-s", "map(.message)", file])) == texts
