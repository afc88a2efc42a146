"""Tells a writer's own records, which have come back, from those of a writer with the same id.

Copying an archive copies its writers' ids. So the id in a record's `origin` or `via` is not enough:
the record is our own only if we have the part of the file that it came from, or the record itself.
"""

import asyncio
import contextlib
import math
from typing import Any

import msgspec

from afterpod.archive import layout
from afterpod.archive.layout import File, Stream
from afterpod.archive.output_cursor import file_id_of
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.read.purge_history import purges_or_unknown
from afterpod.archive.write.writer import Writer
from afterpod.runtime import times


class _Mark(msgspec.Struct, frozen=True):
    """The fields by which a record is recognised. Another afterpod can fill in others."""

    time: str
    message: str
    pod: str | None = None
    via: tuple[str, ...] = ()


_decode_mark = msgspec.json.Decoder(_Mark).decode


class OwnFiles:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._lengths: dict[str, float] = {}  # by source, which is `writer:file`

    async def length_of(self, stream: Stream, source: str) -> float:
        """How much of the text of the file `source` is ours."""
        writer_id, _, file_id = source.partition(":")
        if writer_id == self._writer.id and source not in self._lengths:
            self._lengths[source] = await asyncio.to_thread(self._measure, stream, file_id)
        return self._lengths.get(source, 0)

    async def own_among(
        self, stream: Stream, records: list[Any], sources: list[str], starts: list[int]
    ) -> set[int]:
        """Give the `id` of each record that is ours, by its place in a file or by its `via`."""
        lengths = {source: await self.length_of(stream, source) for source in set(sources)}
        places = zip(records, sources, starts, strict=True) if any(lengths.values()) else ()
        in_our_files = {id(record) for record, source, start in places if start < lengths[source]}
        return in_our_files | await self._returned_among(stream, records)

    async def _returned_among(self, stream: Stream, records: list[Any]) -> set[int]:
        """Find those that went from here to another afterpod, and came back."""
        own = self._writer.id
        if not (suspects := [record for record in records if own in record.via]):
            return set()
        moments = [record.time for record in suspects]
        held = await asyncio.to_thread(self._marks, stream, min(moments), max(moments))
        return {
            id(record)
            for record in suspects
            # A record that is changed on its way is not recognised, and must not circle for ever.
            if record.via.count(own) > 1 or _mark_when_sent(record, own) in held
        }

    def _marks(self, stream: Stream, first: str, last: str) -> set[_Mark]:
        marks = set()
        for file in layout.files_in(self._writer.root, *stream):
            if file.writer != self._writer.name or file.day < times.shifted(first, -86400)[:10]:
                continue
            with contextlib.suppress(OSError, DamagedFileError), FileReader(file) as reader:
                for _, data in reader.read(lambda each: each.first <= last and each.last >= first):
                    for line in data.splitlines():
                        with contextlib.suppress(ValueError):
                            marks.add(_decode_mark(line))
        return marks

    def _measure(self, stream: Stream, file_id: str) -> float:
        files = layout.files_in(self._writer.root, *stream)
        for file in (each for each in reversed(files) if each.writer == self._writer.name):
            with contextlib.suppress(OSError, DamagedFileError), FileReader(file) as reader:
                if file_id_of(reader, len(purges_or_unknown(file))) == file_id:
                    return math.inf if self._is_open(file) else _length(reader)
        return 0

    def _is_open(self, file: File) -> bool:
        current = self._writer.open_files.get(file.stream)
        return current is not None and current.file == file


def _mark_when_sent(record: Any, writer_id: str) -> _Mark:
    via = tuple(record.via[: record.via.index(writer_id)])
    return _Mark(record.time, record.message, record.pod, via)


def _length(reader: FileReader) -> int:
    return reader.indexed_length + sum(len(data) for _, data in reader.read_unindexed())
