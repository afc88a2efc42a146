"""Turns a log that was saved through the API, as plain text, into batches."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from hashlib import blake2b

import msgspec

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Columns, Encoded, Line, Origin, Redactor, as_text, encode
from afterpod.runtime import times
from afterpod.sources.imports.bundle_layouts import Stamps
from afterpod.sources.imports.overlaps import POSITIONS, EarlierCopies, Imported, digests
from afterpod.sources.imports.pod_snapshots import SnapshotRun

LINES_PER_BATCH = 10_000
# Lines with no time are a nanosecond apart, so any sort keeps their order. A status has whole
# seconds, so each of a pod's runs gets its own part of the second.
RUN_NANOSECONDS = 10_000_000

_ESTIMATED = {"time_estimated": True}
_KUBELET_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}(?:Z|[+-]\d\d:\d\d)\s")
_STAMP_WIDTH = len("2026-01-01T00:00:00.000000000Z")

# What kubectl or kubelet writes in place of a log.
_NO_LOG = re.compile(
    rb"(?:Create log request|Request log) error: "
    rb"|Error from server(?: \(\w+\))?: "
    rb"|unable to retrieve container logs for [a-z-]+://"
    rb'|failed to try resolving symlinks in path "/'
)


def reason_for_no_log(lines: list[bytes]) -> str | None:
    return as_text(lines[0]).strip() if len(lines) == 1 and _NO_LOG.match(lines[0]) else None


def _stamped(lines: list[bytes], time: str) -> Iterator[Line]:
    for line in lines:
        stamp, _, text = as_text(line[:-1]).partition(" ")
        with contextlib.suppress(ValueError):
            time = times.normalized(stamp)
            yield Line(time, text)
            continue
        yield Line(time, as_text(line[:-1]), fields=_ESTIMATED)


def _columns(stamps: list[bytes], texts: list[bytes]) -> Columns:
    """The lines have no stream, since kubelet merged them."""
    return Columns(stamps, [None] * len(texts), as_text(b"".join(texts)).split("\n")[:-1])


def _encode_stamped(origin: Origin, lines: list[bytes], time: str, redact: Redactor) -> Encoded:
    """Encode lines that begin with their time. One that does not gets that of the line before."""
    stamps = [line[:_STAMP_WIDTH] for line in lines]
    are_spaced = {line[_STAMP_WIDTH : _STAMP_WIDTH + 1] for line in lines} == {b" "}
    if are_spaced and times.are_normalized(b"\n".join(stamps), len(lines)):
        return encode(
            origin, _columns(stamps, [line[_STAMP_WIDTH + 1 :] for line in lines]), redact
        )
    return encode(origin, list(_stamped(lines, time)), redact)


def _encode_unstamped(origin: Origin, lines: list[bytes], time: int, redact: Redactor) -> Encoded:
    stamps: list[bytes] = []
    while left := len(lines) - len(stamps):  # once for each second
        seconds, start = divmod(max(time, 0) + len(stamps), times.SECOND)
        form = f"{times.second_text(seconds)}.%09dZ".encode()
        stamps += map(form.__mod__, range(start, min(start + left, times.SECOND)))
    columns = _columns(stamps, lines)
    columns.fields = [_ESTIMATED] * len(lines)
    return encode(origin, columns, redact)


def _new_parts(count: int, known: set[int]) -> Iterator[range]:
    """Split the numbers of the lines that are not known into runs of at most a batch."""
    for is_known, numbers in itertools.groupby(range(count), known.__contains__):
        run = [] if is_known else list(numbers)
        for at in range(0, len(run), LINES_PER_BATCH):
            yield range(run[at], min(run[at] + LINES_PER_BATCH, run[-1] + 1))


def batches(
    origin: Origin,
    run: SnapshotRun,
    stamps: Stamps,
    lines: list[bytes],
    imported: Mapping[str, bytes],
    redact: Redactor,
    on_doubt: Callable[[str, int], None],
) -> Iterator[Batch]:
    """Yield the log's new lines in batches.

    With no times, an overlap can be a repetition. `on_doubt` gets what was done, and a line count.
    """
    printed = list(filter(bytes.strip, lines))  # with times, a container's blank line has one
    has_stamps = stamps is Stamps.ALWAYS
    if stamps is Stamps.OPTIONAL and printed:
        has_stamps = all(map(_KUBELET_STAMP.match, printed))
    if not (lines := printed if has_stamps else lines):
        return
    named = origin.namespace, origin.pod, origin.uid, origin.container, origin.restart
    cluster = "" if origin.uid else origin.cluster or ""
    key = POSITIONS + blake2b(f"{cluster}{named!r}".encode(), digest_size=16).hexdigest()
    stored = msgspec.json.decode(imported.get(key, b"{}"), type=Imported)
    earlier, done = EarlierCopies(origin, imported, has_stamps), stored.lines_shared_with(lines)
    known, doubtful = earlier.compare(lines)
    known.update(range(done))
    if doubtful := doubtful - known:
        on_doubt("kept", len(doubtful))
    if len(known) > done and not has_stamps:
        on_doubt("skipped", len(known) - done)
    parts = list(_new_parts(len(lines), known))
    # A last line can be cut short, so a long log is also remembered as far as its other batches.
    beginnings = digests(lines, {part.stop for part in parts})
    first_time = run.time + min(run.rank * RUN_NANOSECONDS, times.SECOND - RUN_NANOSECONDS)
    last_time = times.to_text(first_time)
    # An older copy that is imported later has lines that go before all the others.
    older = min(known, default=0)
    stored.lines_before += older
    for part in parts:
        texts = lines[part.start : part.stop]
        if has_stamps:
            encoded = _encode_stamped(origin, texts, last_time, redact)
        else:
            place = part.start - stored.lines_before if part.start < older else stored.lines
            encoded = _encode_unstamped(origin, texts, first_time + place, redact)
        stored.lines += len(part)
        stored.beginnings.append((part.stop, beginnings[part.stop]))
        batch = Batch(positions={key: msgspec.json.encode(stored)})
        batch.add_lines(encoded)
        yield batch
        last_time = encoded.last
    yield Batch(positions=earlier.position())
