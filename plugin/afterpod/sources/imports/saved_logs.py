"""Turns a saved CRI or Docker log file into batches, skipping lines that were imported before."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import blake2b

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Origin, Redactor, as_text, encode, origin_of_path
from afterpod.runtime import times
from afterpod.sources.cri import CriParser, docker_as_cri
from afterpod.sources.imports.input_formats import BadInputError, FileType, until_damaged
from afterpod.sources.imports.overlaps import POSITIONS, EarlierCopies, fingerprints

BLOCK_BYTES = 256 << 10
# A position must be between whole lines, so a batch waits for partial lines, up to this size.
LONGEST_BATCH_BYTES = 8 << 20


def origin_of_file(places: Iterable[str]) -> Origin | None:
    """Read the container from the path, or from a symlink's target if that has the pod's uid."""
    found = map(origin_of_path, places)
    return max(filter(None, found), key=lambda origin: origin.uid is not None, default=None)


def _first_time(lines: list[bytes]) -> str:
    """The time for a damaged first line: that of the next line, so that it stays before it."""
    for line in lines:
        with contextlib.suppress(ValueError):
            return times.normalized(as_text(line.partition(b" ")[0]))
    return times.now()


def _blocks(
    lines: Iterator[bytes], imported_bytes: int, known: set[int]
) -> Iterator[tuple[bytes, int]]:
    """Yield the lines past `imported_bytes` in blocks, each with its end offset.

    A line that was cut short in the last import is yielded again, whole.
    """
    block, offset = bytearray(), 0
    for number, line in enumerate(lines):
        offset += len(line)
        block += line if offset > imported_bytes and number not in known else b""
        if len(block) >= BLOCK_BYTES:
            yield bytes(block), offset
            block.clear()
    yield bytes(block), offset


def batches(
    origin: Origin,
    file_format: FileType,
    lines: Iterator[bytes],
    read_again: Callable[[], Iterator[bytes]],
    imported: Mapping[str, bytes],
    redact: Redactor,
) -> Iterator[Batch]:
    """Yield the file's new lines in batches.

    A file is identified by its container and first line, so it may be renamed, gzipped or longer.
    """
    earlier = EarlierCopies(origin, True, imported)
    prints = fingerprints(filter(bytes.strip, until_damaged(read_again(), lambda _: None)))
    known = {number for overlap in earlier.overlaps(prints) for number in overlap.lines}
    lines = filter(bytes.strip, lines)
    if file_format is FileType.DOCKER:
        lines = map(docker_as_cri, lines)
    damage: list[BadInputError] = []
    lines = until_damaged(lines, damage.append)
    head = list(itertools.islice(lines, 2))
    named = repr((origin.namespace, origin.pod, origin.container)).encode()
    key = POSITIONS + blake2b(named + b"".join(head[:1]), digest_size=16).hexdigest()
    committed = int(imported.get(key, b"0"))
    parser, batch = CriParser(_first_time(head)), Batch()
    for block, offset in _blocks(itertools.chain(head, lines), committed, known):
        if block and (found := parser.feed(block)):
            batch.add_lines(encode(origin, found, redact))
        is_last = len(block) < BLOCK_BYTES
        if parser.has_unfinished and not is_last and offset - committed < LONGEST_BATCH_BYTES:
            continue
        if unfinished := parser.flush():
            batch.add_lines(encode(origin, unfinished, redact))
        if offset > committed:
            batch.positions[key] = b"%d" % offset
            yield batch
            batch, committed = Batch(), offset
    yield Batch(positions=earlier.position_with(prints))
    if damage:
        raise damage[0]
