"""Imports files through the same history and commit as a live run."""

import heapq
import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import msgspec

from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import Committer
from afterpod.history.objects import PodObject, WatchedObject, version_of
from afterpod.history.pod_history import History
from afterpod.records import Record
from afterpod.sources import audit
from afterpod.sources.imports import bundle_layouts, cluster_dump
from afterpod.sources.imports.bundle_layouts import BundleLogName, Bundles
from afterpod.sources.imports.documents import Document, read_documents
from afterpod.sources.imports.import_result import ImportResult
from afterpod.sources.imports.input_formats import (
    ENCODING_ADVICE,
    BadInputError,
    FileType,
    Input,
    find_inputs,
    format_of,
    lines_in,
    read_blocks,
)
from afterpod.sources.imports.log_importer import LogImporter
from afterpod.sources.imports.packed_files import Unpacker
from afterpod.sources.imports.pod_snapshots import PodSnapshots

OBJECTS_PER_BATCH = 1000
# Smaller files are read whole, so that thousands of them need not be open together.
STREAMED_BYTES = 4 << 20
AUDIT_POSITIONS = "audit/"

_OBJECT_FORMATS = FileType.JSON, FileType.YAML
_HOW_TO_SAVE = "save `kubectl get pods,jobs,events -o json > FILE` instead"
_UNUSABLE = {
    FileType.UNKNOWN: "holds no Kubernetes object; if it is a container's log, name it POD.log",
    FileType.DESCRIPTION: f"`kubectl describe` leaves out the uid and exact times: {_HOW_TO_SAVE}",
    FileType.TABLE: f"a table from `kubectl get` has too few details: {_HOW_TO_SAVE}",
    FileType.TEXT_ABOVE_OBJECTS: f"text is above the JSON or YAML: remove it, or {_HOW_TO_SAVE}",
    FileType.OTHER_ENCODING: f"binary, or text whose encoding cannot be read: {ENCODING_ADVICE}",
}


class _Observation(NamedTuple):
    version: int
    location: str
    object: WatchedObject
    deleted: bool


def _format_in_bundle(each: Input) -> FileType:
    """A program's log is no list of objects, even if its lines are JSON. An audit log is."""
    file_format, name = format_of(each), each.name.rpartition("/")[2]
    is_program_log = name.endswith(".log") and "audit" not in name
    if file_format is FileType.PLAIN_LOG or (is_program_log and file_format in _OBJECT_FORMATS):
        return FileType.UNKNOWN
    return file_format


class Importer:
    """Runs one import. `progress` gets the bytes just read, and the total."""

    def __init__(
        self,
        committer: Committer,
        history: History,
        namespaces: tuple[str, ...],
        progress: Callable[[int, int], None],
        result: ImportResult,
    ) -> None:
        self.result = result
        self._committer, self._history, self._namespaces = committer, history, namespaces
        self._progress, self._total = progress, 0
        self._requests: dict[str, audit.Request] = {}  # from audit logs, by position key
        self._snapshots = PodSnapshots()
        self._logs = LogImporter(committer, history, namespaces, self._snapshots, result)
        self._dumps: set[Input] = set()  # the files of objects that have logs too

    async def run(self, paths: Iterable[Path]) -> None:
        with tempfile.TemporaryDirectory(prefix="afterpod-") as folder:
            await self._import(self._files(paths, Path(folder)))
        await self._committer.drained()

    def _files(self, paths: Iterable[Path], folder: Path) -> list[Input]:
        """List the files to read, with the members of packed files unpacked into `folder`."""
        unpacker = Unpacker(folder, self.result.errors.append)
        found = find_inputs(paths, self.result.errors.append)
        files = [member for each in found for member in unpacker.files_in(each)]
        bundles = Bundles(each.place for each in files)
        return [
            each._replace(is_extra=not each.was_named and bundles.is_extra(each.place))
            for each in files
            if each.was_named or not bundles.is_unwanted(each.place)
        ]

    async def _import(self, files: list[Input]) -> None:
        formats: dict[Input, FileType] = {}
        text_logs: dict[Input, BundleLogName] = {}
        for each in files:
            try:
                # The path decides first, since a container can print anything.
                if name := bundle_layouts.log_name(each.place):
                    text_logs[each] = name
                else:
                    formats[each] = _format_in_bundle(each) if each.is_extra else format_of(each)
            except BadInputError as error:
                self.result.errors.append(str(error))
        usable = (each for each, file_format in formats.items() if file_format not in _UNUSABLE)
        self._total = sum(each.size for each in (*usable, *text_logs))
        # Objects first, so that deletions and lines find their pods.
        await self._import_objects(formats)
        await self._import_requests()
        await self._import_logs(formats, text_logs)

    async def _import_logs(
        self, formats: dict[Input, FileType], text_logs: dict[Input, BundleLogName]
    ) -> None:
        for each, file_format in formats.items():
            if file_format in (FileType.CRI, FileType.DOCKER):
                await self._logs.node_log(each, file_format, self._lines(each))
            elif file_format is FileType.PLAIN_LOG:
                await self._logs.plain_log(each, self._lines(each))
            elif file_format is FileType.DUMPED_LOGS:
                await self._logs.dump(each, self._lines(each))
            elif each in self._dumps:  # reading its objects has reported any damage
                await self._logs.dump(each, lines_in(read_blocks(each, lambda _: None)))
            elif name := self._logs.collector_log_name(each):
                text_logs[each] = name
                self.result.extra_files.discard(each.name)
                self._total += each.size
            elif file_format in _UNUSABLE:
                self.result.skip(each, _UNUSABLE[file_format])
            elif file_format is FileType.EMPTY and each.was_named:
                self.result.notes.append(f"{each.name}: empty")
        for each, name in sorted(
            text_logs.items(), key=lambda log: not self._logs.is_previous(*log)
        ):
            await self._logs.bundle_log(each, name, self._lines(each))

    def _blocks(self, each: Input, faults: list[str]) -> Iterator[bytes]:
        return read_blocks(
            each, lambda error: faults.append(str(error)), lambda n: self._progress(n, self._total)
        )

    def _lines(self, each: Input) -> Iterator[bytes]:
        return lines_in(self._blocks(each, self.result.errors))

    def _objects(self, each: Input, file_format: FileType) -> Iterator[_Observation]:
        faults: list[str] = []
        has_objects = False
        blocks = cluster_dump.without_logs(
            self._blocks(each, faults), lambda: self._dumps.add(each)
        )
        implied_kind = bundle_layouts.implied_kind(each.place)
        try:
            for document in read_documents(
                each.name, file_format, blocks, faults.append, implied_kind
            ):
                has_objects = True
                if document.api_version.startswith(audit.API_GROUP) and document.kind == "Event":
                    self._collect_request(document)
                    continue
                try:
                    seen = self._history.policy.workloads.convert(
                        document.api_version, document.kind, document.content
                    )
                except msgspec.ValidationError as error:
                    faults.append(f"{document.location}: not a valid {document.kind}: {error}")
                    continue
                if seen is None:
                    self.result.other_kinds[f"{document.kind} ({document.api_version})"] += (
                        document.kind != "List"
                    )
                    continue
                if isinstance(seen, PodObject) and not seen.metadata.name:
                    faults.append(f"{document.location}: a Pod has no metadata.name")
                    continue
                if not self._namespaces or seen.metadata.namespace in self._namespaces:
                    if isinstance(seen, PodObject):
                        self._snapshots.add(each.place, seen, version_of(seen.metadata))
                    yield _Observation(
                        version_of(seen.metadata), document.location, seen, document.deleted
                    )
        except BadInputError as error:
            faults.append(str(error))
            # The logs after bad YAML are still good. Reading on finds out if there are any.
            deque(blocks, maxlen=0)
        self.result.usable_files += has_objects
        if faults and (has_objects or not each.is_extra):
            self.result.errors += faults
        elif not has_objects:
            self.result.skip(each, _UNUSABLE[FileType.UNKNOWN])

    async def _import_objects(self, formats: dict[Input, FileType]) -> None:
        """Import all files' objects in order of resourceVersion, which is the order of events."""
        streams: list[Iterable[_Observation]] = []
        by_version = attrgetter("version")
        for each, file_format in formats.items():
            if file_format in _OBJECT_FORMATS:
                objects = self._objects(each, file_format)
                is_streamed = each.size > STREAMED_BYTES
                streams.append(objects if is_streamed else sorted(objects, key=by_version))
        records: list[Record] = []
        for count, seen in enumerate(heapq.merge(*streams, key=by_version), 1):
            try:
                records += self._history.observe(seen.object, 0, seen.deleted)
            except ValueError as error:
                self.result.errors.append(f"{seen.location}: {error}")
            if count % OBJECTS_PER_BATCH == 0:
                await self._submit_records(records)
                records = []
        # Only now, since evidence for an ending can be anywhere in any of the files.
        await self._submit_records(records + self._history.settle(math.inf))

    def _collect_request(self, document: Document) -> None:
        try:
            request = audit.read_request(document.content)
        except ValueError as error:
            self.result.errors.append(f"{document.location}: not a valid audit event: {error}")
            return
        is_wanted = not self._namespaces or request.object_ref.namespace in self._namespaces
        if is_wanted and request.is_relevant:
            self._requests[AUDIT_POSITIONS + request.key] = request

    async def _import_requests(self) -> None:
        imported = self._committer.writer.positions(AUDIT_POSITIONS)
        new = [key for key in self._requests if key not in imported]
        for start in range(0, len(new), OBJECTS_PER_BATCH):
            records = {
                key: record
                for key in new[start : start + OBJECTS_PER_BATCH]
                if (record := audit.record_of(self._requests[key], self._history))
            }
            await self._submit_records(list(records.values()), marks=records)

    async def _submit_records(self, records: list[Record], marks: Iterable[str] = ()) -> None:
        batch = Batch(positions={**self._history.take_changes(), **dict.fromkeys(marks, b"1")})
        batch.add_records(records)
        self.result.added.update(record.kind for record in records)
        await self._committer.room()
        self._committer.submit(batch)
