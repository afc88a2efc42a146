"""Imports files through the same history and commit as a live run."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import Committer
from afterpod.history.objects import TYPES, Object, version_of
from afterpod.history.pod_history import History
from afterpod.loglines import Origin, unplaced
from afterpod.records import Record
from afterpod.sources import audit
from afterpod.sources.imports import saved_logs
from afterpod.sources.imports.documents import Document, read_documents
from afterpod.sources.imports.input_formats import (
    BadInputError,
    Format,
    Input,
    find_inputs,
    format_of,
    read_lines,
)

OBJECTS_PER_BATCH = 1000
# Smaller files are read whole, so that thousands of them need not be open together.
STREAMED_BYTES = 4 << 20
AUDIT_POSITIONS = "audit/"


@dataclass
class ImportResult:
    added: Counter[str] = field(default_factory=Counter)  # records by kind
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    other_kinds: Counter[str] = field(default_factory=Counter)
    usable_files: int = 0


class _Observation(NamedTuple):
    version: int
    location: str
    object: Object
    deleted: bool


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

    async def run(self, paths: Iterable[Path]) -> None:
        formats: dict[Input, Format] = {}
        for each in find_inputs(paths, self.result.errors.append):
            try:
                formats[each] = format_of(each.path)
            except BadInputError as error:
                self.result.errors.append(str(error))
        self._total = sum(
            each.size for each, file_format in formats.items() if file_format is not Format.UNKNOWN
        )
        # Objects first, so that deletions and lines find their pods.
        await self._import_objects(
            {i: f for i, f in formats.items() if f in (Format.JSON, Format.YAML)}
        )
        await self._import_requests()
        imported = self._committer.writer.positions(saved_logs.POSITIONS)
        for each, file_format in formats.items():
            if file_format in (Format.CRI, Format.DOCKER):
                await self._import_log(each, file_format, imported)
            elif file_format is Format.UNKNOWN:
                self._skip(
                    each,
                    "not a watch stream, kubectl output, or an audit, CRI or Docker log "
                    "(in UTF-8, or in UTF-16 with a BOM)",
                )
            elif file_format is Format.EMPTY and each.was_named:
                self.result.notes.append(f"{each.path}: empty")
        await self._committer.drained()

    def _skip(self, each: Input, why: str) -> None:
        if each.was_named:
            self.result.errors.append(f"{each.path}: {why}")
        else:
            self.result.notes.append(f"skipped {each.path}: {why}")

    def _lines(self, each: Input) -> Iterator[bytes]:
        return read_lines(each.path, lambda count: self._progress(count, self._total))

    def _objects(self, each: Input, file_format: Format) -> Iterator[_Observation]:
        errors_before, has_objects = len(self.result.errors), False
        try:
            for document in read_documents(
                str(each.path), file_format, self._lines(each), self.result.errors.append
            ):
                has_objects = True
                if document.api_version.startswith(audit.API_GROUP) and document.kind == "Event":
                    self._collect_request(document)
                    continue
                if not (kind := TYPES.get((document.api_version, document.kind))):
                    self.result.other_kinds[f"{document.kind} ({document.api_version})"] += (
                        document.kind != "List"
                    )
                    continue
                try:
                    seen = msgspec.convert(document.content, kind)
                except msgspec.ValidationError as error:
                    self.result.errors.append(
                        f"{document.location}: not a valid {document.kind}: {error}"
                    )
                    continue
                if not self._namespaces or seen.metadata.namespace in self._namespaces:
                    yield _Observation(
                        version_of(seen.metadata), document.location, seen, document.deleted
                    )
        except BadInputError as error:
            self.result.errors.append(str(error))
        self.result.usable_files += has_objects
        if not has_objects and len(self.result.errors) == errors_before:
            self._skip(each, "holds no Kubernetes object")

    async def _import_objects(self, formats: dict[Input, Format]) -> None:
        """Import all files' objects in order of resourceVersion, which is the order of events."""
        streams: list[Iterable[_Observation]] = []
        for each, file_format in formats.items():
            objects = self._objects(each, file_format)
            streams.append(
                objects
                if each.size > STREAMED_BYTES
                else sorted(objects, key=lambda seen: seen.version)
            )
        records: list[Record] = []
        for count, seen in enumerate(heapq.merge(*streams, key=lambda seen: seen.version), 1):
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

    def _origin(self, each: Input) -> Origin | None:
        """Find the container of a log file, or None if -n or -l excludes it."""
        named = saved_logs.origin_of_file(each.path) or unplaced(
            str(each.path).encode(errors="backslashreplace").decode()
        )
        origin = replace(named, cluster=self._history.policy.cluster)
        origin = self._history.identities.complete(origin) or origin
        pod = self._history.identities.by_uid.get(origin.uid or "")
        if self._namespaces and origin.namespace not in self._namespaces:
            return None
        return None if self._history.policy.selector and (not pod or pod.ignored) else origin

    async def _import_log(
        self, each: Input, file_format: Format, imported: dict[str, bytes]
    ) -> None:
        self.result.usable_files += 1
        if not (origin := self._origin(each)):
            return
        if not origin.pod:
            self.result.notes.append(
                f"{each.path}: its path names no pod, as NAMESPACE_POD_UID/CONTAINER/0.log would, "
                "so its lines are under _other"
            )
        try:
            for batch in saved_logs.batches(
                origin, file_format, self._lines(each), imported, self._history.policy.redact
            ):
                await self._committer.room()
                self._committer.submit(batch)
                imported |= {key: value for key, value in batch.positions.items() if value}
                self.result.added["log"] += sum(each.records for each in batch.encoded)
        except BadInputError as error:
            self.result.errors.append(str(error))
