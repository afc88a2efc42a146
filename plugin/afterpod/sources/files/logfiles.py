"""Turns a saved CRI or Docker log file into batches, leaving out what an earlier import took."""

import itertools
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from pathlib import Path

import msgspec

from afterpod import times
from afterpod.archive.batch import Batch
from afterpod.loglines import Origin, Redactor, encode, origin_of_path
from afterpod.sources.cri import CriParser
from afterpod.sources.files.opening import BadInputError, Form

POSITIONS = "imported/"
BLOCK_BYTES = 256 << 10
# A position is only good between lines, so a batch waits for its pieces to end, up to this size.
LONGEST_BATCH_BYTES = 8 << 20


class _DockerLine(msgspec.Struct):
    log: str
    stream: str
    time: str


def origin_of_file(path: Path) -> Origin | None:
    """A link under /var/log/containers leads to a path that says more than its own."""
    found = [origin_of_path(each.as_posix()) for each in (path.absolute(), path.resolve())]
    return max(filter(None, found), key=lambda origin: origin.uid is not None, default=None)


def _as_cri(line: bytes) -> bytes:
    try:
        docker = msgspec.json.decode(line, type=_DockerLine)
    except (ValueError, RecursionError):
        return line
    *whole, rest = docker.log.split("\n")
    pieces = [("F", text) for text in whole] + [("P", rest)] * bool(rest)
    return "".join(
        f"{docker.time} {docker.stream} {mark} {text}\n" for mark, text in pieces
    ).encode()


def _blocks(lines: Iterator[bytes], skip: int) -> Iterator[bytes]:
    block = bytearray()
    try:
        for line in lines:
            block += line[skip:]
            skip = max(skip - len(line), 0)
            if len(block) >= BLOCK_BYTES:
                yield bytes(block)
                block.clear()
    except BadInputError:  # what came before the damage is still good
        yield bytes(block)
        raise
    yield bytes(block)


def batches(
    origin: Origin,
    form: Form,
    lines: Iterator[bytes],
    imported: Mapping[str, bytes],
    redact: Redactor,
) -> Iterator[Batch]:
    """A file is known by its container and first line, so it may be renamed, gzipped or longer."""
    lines = (line for line in lines if line.strip())
    if form is Form.DOCKER:
        lines = map(_as_cri, lines)
    first = next(lines)
    named = repr((origin.namespace, origin.pod, origin.container)).encode()
    key = POSITIONS + blake2b(named + first, digest_size=16).hexdigest()
    offset = committed = int(imported.get(key, b"0"))
    parser, batch = CriParser(times.now()), Batch()
    for block in itertools.chain(_blocks(itertools.chain([first], lines), offset), [None]):
        offset += len(block or b"")
        if block and (found := parser.feed(block)):
            batch.add_lines(encode(origin, found, redact))
        if block is not None and parser.has_unfinished and offset - committed < LONGEST_BATCH_BYTES:
            continue
        if unfinished := parser.flush():
            batch.add_lines(encode(origin, unfinished, redact))
        if offset > committed:
            batch.positions[key] = b"%d" % offset
            yield batch
            batch, committed = Batch(), offset
