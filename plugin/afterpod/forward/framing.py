"""Splits a byte stream into Forward messages, and parses each up to its still encoded entries."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgpack
import msgspec

from afterpod.loglines import as_text
from afterpod.runtime.settings import size_text

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# fluentd's file buffer makes chunks of up to 256 MiB; Fluent Bit's reach 5 MB.
# https://github.com/fluent/fluentd/blob/v1.16.11/lib/fluent/plugin/buf_file.rb#L31
MAX_MESSAGE_BYTES = 300 << 20
MAX_TAG_BYTES = 4096
# Entries are decoded this much at a time, so that a large chunk costs little beyond its bytes.
SLICE_BYTES = 4 << 20
# A record can be twenty times the size of a short entry.
SLICE_ENTRIES = 1 << 15
# What msgpack's own parser allows.
MAX_NESTING = 1024

# Between two afterpods: see `blocks`. The offer ends a chunk id, which other receivers only echo.
BLOCKS_OFFER, BLOCKS_ACCEPTED, BLOCK_OPTION = (
    b"blocksv1",
    b"afterpod_takes_blocks",
    b"afterpod_block",
)

_LOGS = 0  # of Fluent Bit's `fluent_signal`; the others are metrics and traces
_ARRAY = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_NIL = 0xC0
_LONG_TEXT = (0xC6, 0xDB)  # bin 32 and str 32
_LONG_ARRAY = 0xDD
_PART_COUNTS = range(2, 5)
# Up to this size, a guess that the bytes are one whole message costs little when it is wrong.
_SMALL_BYTES = 8 << 10
# The size of the header of each kind of str and bin.
_TEXT_HEADER = dict.fromkeys(range(0xA0, 0xC0), 1) | {
    0xC4: 2, 0xC5: 3, 0xC6: 5, 0xD9: 2, 0xDA: 3, 0xDB: 5,
}  # fmt: skip

_pack_as_text = msgpack.Packer(use_bin_type=False).pack
_split_array = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode

Frame = list[memoryview]  # a message's parts, each still encoded


class ProtocolError(Exception):
    """The peer broke the protocol, so the connection must close. `reason` labels the metric."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def _too_large(what: str) -> ProtocolError:
    limit = size_text(MAX_MESSAGE_BYTES)
    return ProtocolError("message-too-large", f"{what} is over the limit of {limit}")


class Framer:
    """Buffers received bytes, and yields each complete message split into its parts."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._unscanned = 0  # bytes still to come of packed entries, which bypass the scanner
        self._scanner: Any = None
        self._start = 0  # the scanner's offset of the current message
        self._part_count = 0
        self._boundaries: list[int] = []  # where its header ends, and then each part
        self.buffered = 0

    def feed(self, data: bytes) -> Iterator[Frame]:
        if not self.buffered and (frame := _as_one_message(data)):
            yield frame
            return
        if self._unscanned:
            packed, data = data[: self._unscanned], data[self._unscanned :]
            self._add(packed)
            self._unscanned -= len(packed)
            if not self._unscanned and len(self._boundaries) > self._part_count:
                yield self._take()
            if not data:
                return
        if self._scanner is None:
            # A small first buffer: the default is 1 MiB, for each connection.
            self._scanner = msgpack.Unpacker(read_size=4096, max_buffer_size=2 * MAX_MESSAGE_BYTES)
        self._scanner.feed(data)
        start = 0
        while start < len(data):
            if not self.buffered:
                if data[start] == _NIL:  # a heartbeat
                    self._scanner.skip()
                    start += 1
                    continue
                if data[start] not in _ARRAY:
                    raise ProtocolError("not-forward", "what it sent is not the Forward protocol")
                self._start = self._scanner.tell()
            is_complete = self._scan()
            end = start + self._boundaries[-1] - self.buffered if is_complete else len(data)
            self._add(data[start:end])
            if not is_complete:
                self._use_declared_size()
                return
            start = end
            yield self._take()
        self._scanner = None  # its buffer never shrinks

    def _scan(self) -> bool:
        try:
            if not self._boundaries:
                self._part_count = self._scanner.read_array_header()
                self._boundaries.append(self._scanner.tell() - self._start)
            if self._part_count not in _PART_COUNTS:
                raise ProtocolError("not-forward", "a message does not have 2 to 4 parts")
            while len(self._boundaries) <= self._part_count:
                self._scanner.skip()
                self._boundaries.append(self._scanner.tell() - self._start)
        except msgpack.OutOfData:
            return False
        except msgpack.StackError:
            limit = f"a message is nested deeper than the limit of {MAX_NESTING}"
            raise ProtocolError("nested-too-deeply", limit) from None
        except ValueError:
            raise ProtocolError("not-forward", "what it sent is not msgpack") from None
        return True

    def _use_declared_size(self) -> None:
        """Read the size in the header of an unfinished long part, to refuse a message early.

        Packed entries are then skipped by their length. The scanner would keep a second copy.
        """
        at = self._boundaries[-1] if self._boundaries else self.buffered
        if self.buffered < at + 5 or self._buffer[at] not in (*_LONG_TEXT, _LONG_ARRAY):
            return
        end = at + 5 + int.from_bytes(self._buffer[at + 1 : at + 5])
        if end > MAX_MESSAGE_BYTES:
            raise _too_large("a message")
        if len(self._boundaries) == 2 and self._buffer[at] in _LONG_TEXT:
            self._boundaries.append(end)
            self._scanner, self._start, self._unscanned = None, -end, end - self.buffered

    def _take(self) -> Frame:
        message, boundaries = memoryview(self._buffer), self._boundaries
        self._buffer, self._boundaries, self.buffered = bytearray(), [], 0
        return [message[start:end] for start, end in pairwise(boundaries)]

    def _add(self, data: bytes) -> None:
        self._buffer += data
        self.buffered += len(data)
        if self.buffered > MAX_MESSAGE_BYTES:
            raise _too_large("a message")


def _as_one_message(data: bytes) -> Frame | None:
    """Parse `data` as exactly one message, as a small chunk usually is, without the scanner."""
    if len(data) > _SMALL_BYTES:
        return None
    try:
        parts = _split_array(data)
    except (msgspec.DecodeError, RecursionError):
        return None
    return [memoryview(part) for part in parts] if len(parts) in _PART_COUNTS else None


class Message(msgspec.Struct, gc=False):
    tag: str
    chunk: bytes | None  # the id that the sender wants acknowledged
    ack: bytes  # the encoded ack, empty if none was asked for
    is_logs: bool
    entries: memoryview  # one after the other, with no array header
    count_hint: int | None
    compression: bytes | None
    block: Any  # the unchecked value of BLOCK_OPTION


def _text_content(part: memoryview) -> memoryview | None:
    header = _TEXT_HEADER.get(part[0])
    return None if header is None else part[header:]


def _options(part: memoryview) -> dict[Any, Any]:
    try:
        options = msgpack.unpackb(part, raw=True, strict_map_key=False)
    except (ValueError, TypeError):
        options = False
    if options is not None and not isinstance(options, dict):
        raise ProtocolError("not-forward", "a message's options are not a map")
    return options or {}


def open_message(parts: Frame) -> Message:
    tag = _text_content(parts[0])
    if tag is None or bytes(tag) == b"PING":
        problem = "it expects a handshake" if tag else "a message does not start with a tag"
        raise ProtocolError("not-forward", problem)
    if len(tag) > MAX_TAG_BYTES:
        raise ProtocolError("tag-too-long", f"a tag is over the limit of {MAX_TAG_BYTES} bytes")

    second = parts[1]
    count: int | None = None
    options_at = 2
    if (entries := _text_content(parts[1])) is not None:  # PackedForward
        pass
    elif second[0] in _ARRAY and not _is_message_mode(parts):  # Forward
        header = {0xDC: 3, 0xDD: 5}.get(second[0], 1)
        count = int.from_bytes(second[1:header]) if header > 1 else second[0] & 0x0F
        entries = second[header:]
    elif len(parts) > 2:  # Message
        entries, count, options_at = memoryview(b"".join([b"\x92", second, parts[2]])), 1, 3
    else:
        raise ProtocolError("not-forward", "a message has no record")

    options = _options(parts[options_at]) if len(parts) > options_at else {}
    chunk, size, compression = map(options.get, (b"chunk", b"size", b"compressed"))
    is_compressed = count is None and isinstance(compression, bytes) and compression != b"text"
    return Message(
        tag=as_text(bytes(tag)),
        chunk=chunk if isinstance(chunk, bytes) else None,
        ack=b"" if chunk is None else _pack_as_text({"ack": chunk}),
        is_logs=options.get(b"fluent_signal", _LOGS) == _LOGS,
        entries=entries,
        count_hint=size if count is None and isinstance(size, int) else count,
        compression=compression if is_compressed else None,
        block=options.get(BLOCK_OPTION),
    )


def _is_message_mode(parts: Frame) -> bool:
    """Whether an array in second place is `[time, metadata]` rather than a list of entries."""
    second = parts[1]
    return len(parts) > 2 and second[0] == 0x92 and second[1] in (0xD7, 0xC7, 0xCE)


def _decompressed(message: Message) -> memoryview:
    if message.compression is None:
        return message.entries
    source = io.BytesIO(message.entries)
    if message.compression not in (b"gzip", b"zstd"):
        raise ProtocolError("bad-compression", "a chunk's compression is neither gzip nor zstd")
    plain = bytearray()
    try:
        # Both read concatenated members, which is how fluentd appends to a chunk.
        # https://github.com/fluent/fluentd/blob/v1.16.11/lib/fluent/plugin/buffer/chunk.rb#L187
        with gzip.open(source) if message.compression == b"gzip" else zstd.open(source) as stream:
            while block := stream.read(1 << 20):
                plain += block
                if len(plain) > MAX_MESSAGE_BYTES:
                    raise _too_large("a decompressed chunk")
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise ProtocolError("bad-compression", f"a chunk does not decompress: {error}") from None
    return memoryview(plain)


def entry_slices(message: Message) -> Iterator[tuple[memoryview, int]]:
    """Yield the entries in slices of about SLICE_BYTES, each with its expected entry count."""
    entries = _decompressed(message)
    most = min(len(entries), SLICE_ENTRIES)
    if len(entries) <= SLICE_BYTES and 0 < (message.count_hint or 0) <= most:
        yield entries, message.count_hint or 0
        return
    start = end = count = 0
    for entry in each_entry(entries):
        end, count = end + len(entry), count + 1
        if end - start >= SLICE_BYTES or count == SLICE_ENTRIES or end == len(entries):
            yield entries[start:end], count
            start, count = end, 0


def each_entry(entries: memoryview) -> Iterator[memoryview]:
    """Yield each msgpack object, and then any trailing bytes that are not one."""
    scanner = msgpack.Unpacker(read_size=4096, max_buffer_size=2 * MAX_MESSAGE_BYTES)
    start = fed = 0
    while start < len(entries):
        try:
            scanner.skip()
        except msgpack.OutOfData:
            if fed >= len(entries):
                break
            scanner.feed(entries[fed : fed + SLICE_BYTES])
            fed += SLICE_BYTES
            continue
        except ValueError:
            break
        yield entries[start : scanner.tell()]
        start = scanner.tell()
    if start < len(entries):
        yield entries[start:]
