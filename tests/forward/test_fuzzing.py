"""Mutated recordings go through the Forward and CRI parsers, under a memory cap."""

import json
import random
import resource
import subprocess
import sys

import pytest

from afterpod.forward.framing import Framer, ProtocolError, entry_slices, open_message
from afterpod.loglines import NO_REDACTION, Origin, encode
from afterpod.records import folder_of
from afterpod.runtime.times import normalized, now
from afterpod.sources.cri import CriParser
from afterpod.sources.forward.handler import decode_lines
from support import RECORDINGS, REPO
from support.product import environment
from support.sender import IS_LONG

ROUNDS = 1_000_000 if IS_LONG else 15_000
MEMORY_CAP = 512 << 20
# Headers that promise huge arrays, maps and strings, and bytes that mean something to the parsers.
TOKENS = [
    *(bytes([header]) + b"\x7f\xff\xff\xff" for header in (0xC6, 0xC9, 0xDB, 0xDD, 0xDF)),
    *(bytes([header]) + b"\x08\x00\x00\x00" for header in (0xDD, 0xDF)),
    *(
        b"\x91" * 600,
        b"\x81" * 600,
        b"\xc1",
        b"\xd7\x00",
        b"\xd6\xff",
        b"\xcb\x7f\xf8",
        b"\xed\xa0\x80",
    ),
    *(b"\n", b"\r", b" P ", b" F ", b"9", b"+", b"\0"),
]


def mutated(data, rng):
    data = bytearray(data[:3000])
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.choice(
            [rng.randbytes(1), rng.choice(TOKENS), b""]
        )
    return bytes(data)


def through_forward(data):
    try:
        for frame in Framer().feed(data):
            opened = open_message(frame)
            for entries, count in entry_slices(opened):
                yield from decode_lines(opened.tag, entries, count)
    except ProtocolError:
        return


def through_cri(data):
    parser = CriParser(now())
    return [(Origin("ns"), lines) for lines in (parser.feed(data + b"\n"), parser.flush()) if lines]


def fuzz(name):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    parse, pattern = {
        "forward": (through_forward, "forward/*.bin"),
        "cri": (through_cri, "cluster/*/logs/*/*/*"),
    }[name]
    samples = [data for path in sorted(RECORDINGS.glob(pattern)) if (data := path.read_bytes())]
    rng, records = random.Random(1), 0
    for _ in range(ROUNDS):
        data = mutated(rng.choice(samples), rng)
        try:
            for origin, lines in parse(data):
                for line in encode(origin, lines, NO_REDACTION).data.decode().split("\n")[:-1]:
                    record = json.loads(line)
                    assert record["kind"] == "log"
                    assert isinstance(record["message"], str)
                    assert normalized(record["time"]) == record["time"]
                    assert folder_of(record["namespace"]) == record["namespace"]
                    records += 1
        except BaseException:
            print("input:", data.hex(), file=sys.stderr)
            raise
    print(records)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
@pytest.mark.parametrize("parser", ["forward", "cri"])
def test_any_input_gives_valid_records_or_a_refusal(parser):
    env = environment(
        PYTHONPATH=f"{REPO}/plugin:{REPO}/tests", AFTERPOD_LONG_TESTS=str(int(IS_LONG))
    )
    done = subprocess.run(
        [sys.executable, __file__, parser], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > ROUNDS / 2


if __name__ == "__main__":
    fuzz(sys.argv[1])
