"""Tells a writer's own records, which have come back, from those of a writer with the same id.

Copying an archive copies its writers' ids. So the id in a record's origin is not enough: the record
is our own only if we have the part of the file that it came from.
"""

import asyncio
import contextlib
import math
from collections.abc import Iterable

from afterpod.archive import layout
from afterpod.archive.layout import File, Stream
from afterpod.archive.output_cursor import file_id_of
from afterpod.archive.read.file_reader import DamagedFileError, FileReader
from afterpod.archive.read.purge_history import purges_or_unknown
from afterpod.archive.write.writer import Writer


class OwnFiles:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._lengths: dict[str, float] = {}  # by source, which is `writer:file`

    async def look_up(self, stream: Stream, sources: Iterable[str]) -> None:
        """Prepare `length_of` for these sources."""
        for source in sources:
            writer_id, _, file_id = source.partition(":")
            if writer_id == self._writer.id and source not in self._lengths:
                self._lengths[source] = await asyncio.to_thread(self._measure, stream, file_id)

    def length_of(self, source: str) -> float:
        """How much of that file's text is ours."""
        return self._lengths.get(source, 0)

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


def _length(reader: FileReader) -> int:
    return reader.indexed_length + sum(len(data) for _, data in reader.read_unindexed())
