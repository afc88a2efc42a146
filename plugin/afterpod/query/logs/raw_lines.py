"""Decodes merged lines, and keeps those that the reader may see and has selected, once each."""

from collections import Counter
from functools import cached_property
from itertools import compress
from operator import attrgetter

from afterpod.archive.layout import File
from afterpod.query.logs.selection import DuplicateFilter, Selection, container_of
from afterpod.query.logs.spans import LOG_DECODER, Spans
from afterpod.records import Log

_time, _source = attrgetter("time"), attrgetter("root", "writer")


class RawLines:
    """Some lines of several files, as bytes. Equal lines are told apart by their `id`."""

    def __init__(
        self, selection: Selection, spans: Spans, by_file: dict[File, list[bytes]]
    ) -> None:
        self._selection, self._spans, self.by_file = selection, spans, by_file
        self.batch: list[bytes] = []  # the latest, without the lines that are not records
        self.decoded: list[Log] = []  # one for each of those

    @cached_property
    def _file_of(self) -> dict[int, File]:
        return {id(line): file for file, lines in self.by_file.items() for line in lines}

    def _files(self) -> dict[int, File]:
        """By decoded line. Most batches never need it."""
        pairs = zip(self.batch, self.decoded, strict=True)
        return {id(line): self._file_of[id(raw)] for raw, line in pairs}

    def selected(self, batch: list[bytes]) -> list[Log]:
        """Decode a batch, which has either all the lines of a time or none."""
        self._decode(batch)
        selection, archives = self._selection, self._selection.archives
        if archives.visibility and len({file.folder for file in self.by_file}) > 1:
            files = self._files()
            lines = [x for x in self.decoded if archives.shown_lines(files[id(x)], [x])]
        else:
            lines = archives.shown_lines(next(iter(self.by_file)), self.decoded)
        lines = selection.keep(lines)
        may_repeat = len(self.by_file) > 1 and len(set(map(_time, lines))) < len(lines)
        return self._without_duplicates(lines) if may_repeat or selection.duplicates else lines

    def _decode(self, batch: list[bytes]) -> None:
        try:
            self.batch, self.decoded = batch, LOG_DECODER.decode_lines(b"".join(batch))
        except ValueError:
            self.decoded = []
        if len(self.decoded) != len(batch):
            records = [self._spans.decoded(self._file_of[id(raw)], raw) for raw in batch]
            self.batch, self.decoded = list(compress(batch, records)), list(filter(None, records))

    def _without_duplicates(self, lines: list[Log]) -> list[Log]:
        counts, duplicates = Counter(map(_time, lines)), self._selection.duplicates
        files = self._files()
        if self._spans.has_successive_files:
            self._warn_of_repeats([(files[id(x)], x) for x in lines if counts[x.time] > 1])
        is_new = (duplicates or DuplicateFilter(len(lines))).is_new
        return [
            line
            for line in lines
            if not (duplicates or counts[line.time] > 1) or is_new(_source(files[id(line)]), line)
        ]

    def _warn_of_repeats(self, tied: list[tuple[File, Log]]) -> None:
        """Warn of a line that is in two files of one writer, as after it lost its state."""
        first_files: dict[object, File] = {}
        for file, line in tied:
            key = _source(file), container_of(line), line.restart, line.time, line.stream
            if first_files.setdefault((key, line.message), file) != file:
                self._spans.warn(
                    "some lines appear twice, with the same time: they were archived again, as "
                    "happens after a writer or its sender has lost its state"
                )
                return
