"""Turns a log that was saved through the API, as plain text, into batches."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from hashlib import blake2b

import msgspec

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Columns, Encoded, Line, Origin, Redactor, as_text, encode
from afterpod.runtime import times
from afterpod.sources.imports.bundle_layouts import Stamps
from afterpod.sources.imports.pod_snapshots import SavedRun
from afterpod.sources.imports.saved_logs import POSITIONS

LINES_PER_BATCH = 10_000
# Lines with no time are a nanosecond apart, so any sort keeps their order. A status has whole
# seconds, so each of a pod's runs gets its own part of the second.
RUN_NANOSECONDS = 10_000_000

_ESTIMATED = {"time_estimated": True}
_KUBELET_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}(?:Z|[+-]\d\d:\d\d)\s")
_STAMP_WIDTH = len("2026-01-01T00:00:00.000000000Z")
_USUAL_STAMPS = re.compile(rb"(?:2\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z )*+")
# What kubectl or kubelet writes in place of a log.
_NO_LOG = re.compile(
    rb"(?:Create log request|Request log) error: "
    rb"|unable to retrieve container logs for [a-z-]+://"
    rb'|failed to try resolving symlinks in path "/'
)


class _Imported(msgspec.Struct):
    """What the archive has of one container run. Stored in the writer's state."""

    lines: int = 0
    # The digests of the first so many lines of each saved copy.
    beginnings: list[tuple[int, str]] = []


def reason_for_no_log(lines: list[bytes]) -> str | None:
    return as_text(lines[0]).strip() if len(lines) == 1 and _NO_LOG.match(lines[0]) else None


def _digests(lines: list[bytes], counts: set[int]) -> dict[int, str]:
    """Hash the first so many lines, for each of the counts, in one pass."""
    digests, digest, done = {}, blake2b(digest_size=12), 0
    for count in sorted(count for count in counts if count <= len(lines)):
        digest.update(b"".join(lines[done:count]))
        digests[count], done = digest.hexdigest(), count
    return digests


def _stamped(lines: list[bytes], time: str) -> Iterator[Line]:
    for line in lines:
        stamp, _, text = as_text(line[:-1]).partition(" ")
        with contextlib.suppress(ValueError):
            time = times.normalized(stamp)
            yield Line(time, text)
            continue
        yield Line(time, as_text(line[:-1]), fields=_ESTIMATED)


def _in_bulk(origin: Origin, stamps: list[bytes], texts: list[bytes], redact: Redactor) -> Encoded:
    """Encode on the fast path, which needs a stream, and take that out: kubelet merged them."""
    messages = as_text(b"".join(texts)).split("\n")[:-1]
    encoded = encode(origin, Columns(stamps, ["stdout"] * len(messages), messages), redact)
    encoded.data = encoded.data.replace(b',"stream":"stdout"', b"")  # text has its quotes escaped
    return encoded


def _encode_stamped(origin: Origin, lines: list[bytes], time: str, redact: Redactor) -> Encoded:
    """Encode lines that begin with their time. One that does not gets that of the line before."""
    stamps = [line[:_STAMP_WIDTH] for line in lines]
    if _USUAL_STAMPS.fullmatch(b"".join([line[: _STAMP_WIDTH + 1] for line in lines])):
        with contextlib.suppress(ValueError):
            for second in {stamp[:19] for stamp in stamps}:
                times.from_text(f"{second.decode()}Z")
            return _in_bulk(origin, stamps, [line[_STAMP_WIDTH + 1 :] for line in lines], redact)
    return encode(origin, list(_stamped(lines, time)), redact)


def _encode_unstamped(origin: Origin, lines: list[bytes], time: int, redact: Redactor) -> Encoded:
    stamps = [times.to_text(each).encode() for each in range(time, time + len(lines))]
    encoded = _in_bulk(origin, stamps, lines, redact)
    fields = msgspec.json.encode(_ESTIMATED)
    encoded.data = encoded.data.replace(b"}\n", b',"fields":%b}\n' % fields)
    return encoded


def _has_stamps(lines: list[bytes], stamps: Stamps) -> bool:
    if stamps is Stamps.OPTIONAL:
        return all(_KUBELET_STAMP.match(line) for line in lines if line.strip()) and any(
            map(bytes.strip, lines)
        )
    return stamps is Stamps.ALWAYS


def batches(
    origin: Origin,
    run: SavedRun,
    stamps: Stamps,
    lines: list[bytes],
    imported: Mapping[str, bytes],
    redact: Redactor,
) -> Iterator[Batch]:
    """Yield the log's new lines in batches.

    Lines are skipped only if all of them, from the first on, equal those of an earlier copy.
    Collectors save the last so many lines, so two copies can begin alike and still differ.
    """
    if has_stamps := _has_stamps(lines, stamps):
        lines = [line for line in lines if line.strip()]  # a container's blank line has a time
    named = origin.namespace, origin.pod, origin.uid, origin.container, origin.restart
    key = POSITIONS + blake2b(repr(named).encode(), digest_size=16).hexdigest()
    known = msgspec.json.decode(imported.get(key, b"{}"), type=_Imported)
    earlier = _digests(lines, {count for count, _ in known.beginnings})
    done = max((n for n, digest in known.beginnings if earlier.get(n) == digest), default=0)
    ends = [*range(done + LINES_PER_BATCH, len(lines), LINES_PER_BATCH), len(lines)]
    # Also without the last line, which a later copy may have in full.
    digests = _digests(lines, {*ends, *(max(end - 1, 0) for end in ends)})
    first_time = run.time + min(run.rank * RUN_NANOSECONDS, times.SECOND - RUN_NANOSECONDS)
    last_time = times.to_text(first_time)
    for end in ends if done < len(lines) else ():
        part = lines[done:end]
        if has_stamps:
            encoded = _encode_stamped(origin, part, last_time, redact)
        else:
            encoded = _encode_unstamped(origin, part, first_time + known.lines, redact)
        known.lines += len(part)
        marks = [*known.beginnings, (end - 1, digests[end - 1]), (end, digests[end])]
        batch = Batch(positions={key: msgspec.json.encode(_Imported(known.lines, marks))})
        batch.add_lines(encoded)
        yield batch
        done, last_time = end, encoded.last
