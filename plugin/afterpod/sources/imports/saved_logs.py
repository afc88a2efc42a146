"""Turns a saved CRI or Docker log file into batches, skipping lines that were imported before."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import blake2b

import msgspec

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Origin, Redactor, as_text, encode, origin_of_path
from afterpod.runtime import times
from afterpod.sources.cri import CriParser, docker_as_cri
from afterpod.sources.imports.input_formats import BadInputError, FileType, until_damaged
from afterpod.sources.imports.overlaps import POSITIONS, PRINT_BYTES, EarlierCopies, fingerprints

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


class _Beginning(msgspec.Struct, array_like=True):
    """How much of a file with a certain first line is imported. Its last line may have been cut."""

    lines: int = 0
    checksum: int = 0  # of the fingerprints of all but the last
    last: bytes = b""

    def lines_shared_with(self, prints: bytes) -> int:
        end = (self.lines - 1) * PRINT_BYTES
        if not self.lines or zlib.crc32(prints[:end]) != self.checksum:
            return 0
        return self.lines - (not prints.startswith(self.last, end))

    def extended(self, prints: bytes, lines: int) -> "_Beginning":
        start, end = (max(count - 1, 0) * PRINT_BYTES for count in (self.lines, lines))
        checksum = zlib.crc32(prints[start:end], self.checksum)
        return _Beginning(lines, checksum, prints[end : end + PRINT_BYTES])


def _blocks(
    lines: Iterator[bytes], unwanted: list[range], imported_bytes: int
) -> Iterator[tuple[bytes, int]]:
    """Yield the wanted lines past `imported_bytes` in blocks, each with the count of lines read."""
    block, offset, count = bytearray(), 0, 0
    is_wanted = bytearray(b"\1") * max((each.stop for each in unwanted), default=0)
    for each in unwanted:
        is_wanted[each.start : each.stop] = bytes(len(each))
    for count, line in enumerate(lines, 1):
        offset += len(line)
        if offset > imported_bytes and (count > len(is_wanted) or is_wanted[count - 1]):
            block += line
        if len(block) >= BLOCK_BYTES:
            yield bytes(block), count
            block.clear()
    yield bytes(block), count


def batches(
    origin: Origin,
    file_format: FileType,
    lines: Iterator[bytes],
    read_again: Callable[[], Iterator[bytes]],
    imported: Mapping[str, bytes],
    redact: Redactor,
) -> Iterator[Batch]:
    """Yield the file's new lines in batches.

    A file is recognised by its container and its lines, so it may be renamed, gzipped or longer.
    """
    damage: list[BadInputError] = []
    prints = fingerprints(filter(bytes.strip, until_damaged(read_again(), damage.append)))
    earlier = EarlierCopies(origin, imported, prints)
    # The file can grow meanwhile. Lines that have no fingerprint are left to the next import.
    wanted = itertools.chain(itertools.repeat(1, len(prints) // PRINT_BYTES), itertools.repeat(0))
    lines = itertools.compress(filter(bytes.strip, until_damaged(lines, damage.append)), wanted)
    if file_format is FileType.DOCKER:
        lines = map(docker_as_cri, lines)
    head = list(itertools.islice(lines, 2))
    named = repr((origin.namespace, origin.pod, origin.container)).encode()
    digest = blake2b(named + b"".join(head[:1]), digest_size=16).hexdigest()
    key = f"{POSITIONS}beginning/{digest}"
    stored = msgspec.msgpack.decode(imported.get(key, b"\x90"), type=_Beginning)
    known = [range(stored.lines_shared_with(prints)), *(x.lines for x in earlier.overlaps())]
    imported_bytes = int(imported.get(POSITIONS + digest, 0))  # all that earlier releases stored
    parser, batch, beginning, size = CriParser(_first_time(head)), Batch(), _Beginning(), 0
    for block, count in _blocks(itertools.chain(head, lines), known, imported_bytes):
        if block and (found := parser.feed(block)):
            batch.add_lines(encode(origin, found, redact))
        size += len(block)
        if parser.has_unfinished and len(block) >= BLOCK_BYTES and size < LONGEST_BATCH_BYTES:
            continue
        if unfinished := parser.flush():
            batch.add_lines(encode(origin, unfinished, redact))
        if (beginning := beginning.extended(prints, count)).lines >= stored.lines:
            batch.positions[key] = msgspec.msgpack.encode(beginning)
        yield batch
        batch, size = Batch(), 0
    yield Batch(positions=earlier.position())
    if damage:
        raise damage[0]
