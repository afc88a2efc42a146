"""Blocks: `log` records that one afterpod sends to another as they stand in its file.

A block is a Forward message whose entries are JSON lines, and whose options say where they are in
the sender's file. It is sent only on a connection whose receiver has said in an ack that it takes
them. docs/roles.md describes the exchange.
"""

import io
import re
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Annotated, NamedTuple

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

_REST = rb'std(?:out|err)","message":"[^\n]*+(?<="\})\n'
# Consecutive lines that differ only in their time, stream and message, or else any one line.
_LINES = re.compile(
    # The pod's fields are cached, so their size is limited. Real ones are a few hundred bytes.
    rb'\{"time":"[^\n]{30}(?>(","kind":"log",[^\n]{1,4096}?),"stream":")%b'
    rb'(?:\{"time":"[^\n]{30}\1,"stream":"%b)*+|[^\n]*+\n' % (_REST, _REST)
)
_time_of = itemgetter(TIME_PLACE)
_without_ending = itemgetter(slice(-len(b"}\n")))
_decode_texts = msgspec.json.Decoder(list[str]).decode
_decode_origin = msgspec.json.Decoder(Origin).decode

_Place = tuple[
    Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,32}:[0-9a-f]{1,32}\Z")],
    Annotated[int, msgspec.Meta(ge=0, lt=10**14)],
]


class RelayedBlock(NamedTuple):
    folder: str
    source: str  # `writer:file`, as in a record's `origin`
    offset: int
    data: bytes


class PlainLines(NamedTuple):
    """Valid records of one container run, with nothing but a time, a stream and a message each."""

    origin: Origin
    times: list[bytes]
    messages: list[str]
    lines: list[bytes]  # each without its closing brace

    def columns(self) -> Columns:
        at = TIME_PLACE.stop + len(shared_fields(self.origin)) + len(b',"stream":"')
        streams = [line[at : at + len("stdout")].decode() for line in self.lines]
        return Columns(self.times, streams, self.messages)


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
    try:
        source, offset = message.block
        source, offset = msgspec.convert((bytes.decode(source), offset), _Place)
    except (ValueError, TypeError):
        raise ProtocolError("bad-block", "a block does not name its place in a file") from None
    if kind != "log" or folder_of(folder) != folder:
        raise ProtocolError("bad-block", "a block's tag is not afterpod.log.NAMESPACE")
    if len(message.entries) > MAX_BLOCK_BYTES or bytes(message.entries[-1:]) != b"\n":
        raise ProtocolError("bad-block", "a block is not whole lines, or is over 4 MiB")
    return RelayedBlock(folder, source, offset, bytes(message.entries))


def parts(block: RelayedBlock) -> Iterator[tuple[RelayedBlock, PlainLines | None]]:
    """Split a block in order. A part that is not plain must be validated record by record."""
    done = 0
    for match in _LINES.finditer(block.data):
        if match[1] and (plain := _plain_lines(block.folder, match[1], data := match[0])):
            if done < match.start():
                yield _part(block, done, block.data[done : match.start()]), None
            yield _part(block, match.start(), data), plain
            done = match.end()
    if done < len(block.data):
        yield _part(block, done, block.data[done:]), None


def _part(block: RelayedBlock, start: int, data: bytes) -> RelayedBlock:
    return RelayedBlock(block.folder, block.source, block.offset + start, data)


def _plain_lines(folder: str, shared: bytes, data: bytes) -> PlainLines | None:
    """Check every byte that `_LINES` has not."""
    if not (origin := _origin(shared)):
        return None
    lines = list(map(_without_ending, io.BytesIO(data)))  # faster than `split`
    stamps = list(map(_time_of, lines))
    text_at = TIME_PLACE.stop + len(shared) + len(b',"stream":"stdout","message":')
    try:
        # A string cannot span the newline, so there are as many only if each line has just one.
        texts = b",\n".join(map(itemgetter(slice(text_at, None)), lines))
        messages = _decode_texts(b"[%b]" % texts)
    except ValueError:
        return None
    if (
        folder_of(origin.namespace) != folder
        or len(messages) != len(lines)
        or not times.are_normalized(b"\n".join(stamps), len(lines))
        or (len(texts) > MAX_LINE_CHARACTERS and max(map(len, messages)) > MAX_LINE_CHARACTERS)
    ):
        return None
    return PlainLines(origin, stamps, messages, lines)


@lru_cache(maxsize=8192)
def _origin(shared: bytes) -> Origin | None:
    """Decode the fields that a run's lines share, if they are just as we would write them."""
    try:
        origin = _decode_origin(b'{"time":"%b}' % shared)
    except (ValueError, RecursionError):
        return None
    return origin if shared_fields(origin) == shared and origin.tag is None else None
