"""Turns a saved CRI or Docker log file into batches, skipping lines that were imported before."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b

import msgspec

from afterpod.archive.write.batch import Batch
from afterpod.forward.container_names import origin_of_path
from afterpod.loglines import Columns, Line, Origin, Redactor, as_text, encode
from afterpod.runtime import times
from afterpod.sources.cri import CriParser, docker_as_cri
from afterpod.sources.imports.input_formats import FileType
from afterpod.sources.imports.overlaps import POSITIONS, EarlierCopies, Imported, digests

# A file is read, compared and committed in parts of so many lines.
PART_LINES = 10_000
# The parser is fastest on less than a MiB at a time.
BLOCK_LINES = 1000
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


def _after(lines: Iterator[bytes], skipped_bytes: int) -> Iterator[bytes]:
    for line in lines if skipped_bytes else ():
        if (skipped_bytes := skipped_bytes - len(line)) < 0:
            return itertools.chain([line], lines)
    return lines


def batches(
    origin: Origin,
    file_format: FileType,
    lines: Iterator[bytes],
    imported: Mapping[str, bytes],
    redact: Redactor,
) -> Iterator[Batch]:
    """Yield the file's new lines in batches.

    A file is recognised by its container and its lines, so it may be renamed, gzipped or longer.
    """
    lines = filter(bytes.strip, lines)
    if file_format is FileType.DOCKER:
        lines = map(docker_as_cri, lines)
    head = list(itertools.islice(lines, 2))
    named = repr((origin.namespace, origin.pod, origin.container)).encode()
    file_key = POSITIONS + blake2b(named + b"".join(head[:1]), digest_size=16).hexdigest()
    # Earlier releases stored only a count of bytes.
    lines = _after(itertools.chain(head, lines), int(imported.get(file_key, 0)))
    earlier = EarlierCopies(origin, imported, has_times=True)
    parser, batch = CriParser(_first_time(head)), Batch()

    def add(found: Columns | list[Line]) -> None:
        if found:
            batch.add_lines(encode(origin, found, redact))

    for number, part in enumerate(iter(lambda: list(itertools.islice(lines, PART_LINES)), [])):
        key, known = f"{file_key}/{number}", earlier.compare(part)[0]
        stored = msgspec.json.decode(imported.get(key, b"{}"), type=Imported)
        known.update(range(stored.lines_shared_with(part)))
        new = [line for at, line in enumerate(part) if at not in known] if known else part
        for at in range(0, len(new), BLOCK_LINES):
            add(parser.feed(b"".join(new[at : at + BLOCK_LINES])))
        if new:  # its last line may have been cut short
            stored.beginnings += digests(part, {len(part) - 1, len(part)}).items()
            batch.positions[key] = msgspec.json.encode(stored)
        if not parser.has_unfinished or batch.cost > LONGEST_BATCH_BYTES:
            add(parser.flush())
            yield batch
            batch = Batch()
    add(parser.flush())
    batch.positions |= earlier.position()
    yield batch
