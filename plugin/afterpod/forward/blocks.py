"""Blocks: `log` records that one afterpod sends to another as they stand in its file.

A block is a Forward message whose entries are JSON lines, and whose options say where they are in
the sender's file. It is sent only on a connection whose receiver has said in an ack that it takes
them. sources/README.md describes the exchange.
"""

import io
import re
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

import msgpack
import msgspec

from afterpod.forward.framing import (
    BLOCK_OPTION,
    BLOCKS_ACCEPTED,
    SLICE_BYTES,
    Message,
    ProtocolError,
)
from afterpod.forward.record_encoder import TAG_PREFIX, chunk_id, kind_and_folder
from afterpod.loglines import MAX_LINE_CHARACTERS, TIME_PLACE, Columns, Origin, shared_fields
from afterpod.records import folder_of
from afterpod.runtime import times

MAX_BLOCK_BYTES = SLICE_BYTES
# Lines that come in smaller blocks than this cost less than the commit that stores them.
TRICKLE_BYTES = 64 << 10

_REST = rb'std(?:out|err)","message":"[^\n]*+(?<="\})\n'
# Consecutive lines that differ only in their time, stream and message, or else any one line.
_LINES = re.compile(
    # Skipping from comma to comma is several times faster than a lazy match.
    rb'\{"time":"[^\n]{30}(?>","kind":"log",((?:[^,]++,){0,16}?[^,]++),"stream":")%b'
    rb'(?>(?:\{"time":"[^\n]{30}","kind":"log",\1,"stream":"%b)*)|[^\n]*+\n' % (_REST, _REST)
)
_time_of = itemgetter(TIME_PLACE)
_without_ending = itemgetter(slice(-len(b"}\n")))
_decode_texts = msgspec.json.Decoder(list[str]).decode
_decode_origins = msgspec.json.Decoder(Origin).decode_lines
_encode_origins = msgspec.json.Encoder().encode_lines
# Where a line's text starts, apart from the length of the pod's fields.
_TEXT_AT = TIME_PLACE.stop + len('","kind":"log",,"stream":"stdout","message":')

_SOURCE = re.compile(rb"[0-9a-f]{1,32}:[0-9a-f]{1,32}")
_MAX_OFFSET = 10**14


class RelayedBlock(NamedTuple):
    folder: str
    source: str  # `writer:file`, as in a record's `origin`
    offset: int
    data: bytes


class PlainLines(NamedTuple):
    """Valid records with nothing but an origin, a time, a stream and a message each."""

    origins: list[Origin]
    runs: list[slice]  # the lines of each origin
    times: list[bytes]
    messages: list[str]
    lines: list[bytes]  # each without its closing brace

    def columns(self, origin: Origin, run: slice) -> Columns:
        at = TIME_PLACE.stop + len(shared_fields(origin)) + len(b',"stream":"')
        streams = [line[at : at + len("stdout")].decode() for line in self.lines[run]]
        return Columns(self.times[run], streams, self.messages[run])


def is_trickle(data: bytes) -> bool:
    return len(data) < TRICKLE_BYTES


def message_of_block(block: RelayedBlock) -> tuple[str, bytes]:
    """Return a chunk id and the message."""
    chunk = chunk_id(block.source, block.offset, len(block.data))
    options = {"chunk": chunk, BLOCK_OPTION.decode(): (block.source, block.offset)}
    return chunk, msgspec.msgpack.encode((f"{TAG_PREFIX}.log.{block.folder}", block.data, options))


def accepting_ack(chunk: bytes) -> bytes:
    """The ack that accepts an offer of blocks."""
    return bytes(msgpack.packb({"ack": chunk, BLOCKS_ACCEPTED: 1}, use_bin_type=False))


def block_of(message: Message) -> RelayedBlock:
    """Raises ProtocolError, so that the message is not acknowledged."""
    kind, folder = kind_and_folder(message.tag) or ("", "")
    place = message.block
    source, offset = place if type(place) is list and len(place) == 2 else (b"", 0)
    is_named = isinstance(source, bytes) and _SOURCE.fullmatch(source)
    if not (is_named and type(offset) is int and 0 <= offset < _MAX_OFFSET):
        raise ProtocolError("bad-block", "a block does not name its place in a file")
    if kind != "log" or folder_of(folder) != folder:
        raise ProtocolError("bad-block", "a block's tag is not afterpod.log.NAMESPACE")
    if len(message.entries) > MAX_BLOCK_BYTES or bytes(message.entries[-1:]) != b"\n":
        raise ProtocolError("bad-block", "a block is not whole lines, or is over 4 MiB")
    return RelayedBlock(folder, source.decode(), offset, bytes(message.entries))


def parts(block: RelayedBlock) -> Iterator[tuple[RelayedBlock, PlainLines | None]]:
    """Split a block in order. A part that is not plain must be validated record by record."""
    for is_plain, group in groupby(_LINES.finditer(block.data), attrgetter("lastindex")):
        matches = list(group)
        start, end = matches[0].start(), matches[-1].end()
        part = RelayedBlock(block.folder, block.source, block.offset + start, block.data[start:end])
        yield part, _plain_lines(block.folder, matches) if is_plain else None


def _plain_lines(folder: str, matches: list[re.Match[bytes]]) -> PlainLines | None:
    """Check every byte that `_LINES` has not, for all the container runs at once."""
    lines: list[bytes] = []
    texts: list[bytes] = []
    runs = []
    for match in matches:
        own = list(map(_without_ending, io.BytesIO(match[0])))  # faster than `split`
        runs.append(slice(len(lines), len(lines) + len(own)))
        lines += own
        texts += map(itemgetter(slice(_TEXT_AT + len(match[1]), None)), own)
    stamps = list(map(_time_of, lines))
    shared = b"{%b}\n" % b"}\n{".join(map(itemgetter(1), matches))
    try:
        origins = _decode_origins(shared)
        # A string cannot span the newline, so there are as many only if each line has just one.
        messages = _decode_texts(array := b"[%b]" % b",\n".join(texts))
    except (ValueError, RecursionError):
        return None
    places = set(map(attrgetter("namespace", "tag"), origins))
    if (
        _encode_origins(origins) != shared  # they must be just as we would write them
        or len(origins) != len(runs)
        or places != {(folder, None)}
        or len(messages) != len(lines)
        or not times.are_normalized(b"\n".join(stamps), len(lines))
        or (len(array) > MAX_LINE_CHARACTERS and max(map(len, messages)) > MAX_LINE_CHARACTERS)
    ):
        return None
    return PlainLines(origins, runs, stamps, messages, lines)
