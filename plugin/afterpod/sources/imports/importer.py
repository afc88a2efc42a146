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
    Form,
    Input,
    find_inputs,
    form_of,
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


class _Seen(NamedTuple):
    version: int
    place: str
    object: Object
    deleted: bool


class Importer:
    """`progress` gets the bytes just read, and the total."""

    def __init__(
        self,
        committer: Committer,
        history: History,
        namespaces: tuple[str, ...],
        progress: Callable[[int, int], None],
        outcome: ImportResult,
    ) -> None:
        self.outcome = outcome
        self._committer, self._history, self._namespaces = committer, history, namespaces
        self._progress, self._total = progress, 0
        self._requests: dict[str, audit.Request] = {}  # from audit logs, by position key

    async def run(self, paths: Iterable[Path]) -> None:
        forms: dict[Input, Form] = {}
        for each in find_inputs(paths, self.outcome.errors.append):
            try:
                forms[each] = form_of(each.path)
            except BadInputError as error:
                self.outcome.errors.append(str(error))
        self._total = sum(each.size for each, form in forms.items() if form is not Form.UNKNOWN)
        # Objects first, so that deletions and lines find their pods.
        await self._import_objects({i: f for i, f in forms.items() if f in (Form.JSON, Form.YAML)})
        await self._import_requests()
        imported = self._committer.writer.positions(saved_logs.POSITIONS)
        for each, form in forms.items():
            if form in (Form.CRI, Form.DOCKER):
                await self._import_log(each, form, imported)
            elif form is Form.UNKNOWN:
                self._pass_over(
                    each, "not a watch stream, kubectl output, or an audit, CRI or Docker log"
                )
            elif form is Form.EMPTY and each.was_named:
                self.outcome.notes.append(f"{each.path}: empty")
        await self._committer.drained()

    def _pass_over(self, each: Input, why: str) -> None:
        if each.was_named:
            self.outcome.errors.append(f"{each.path}: {why}")
        else:
            self.outcome.notes.append(f"skipped {each.path}: {why}")

    def _lines(self, each: Input) -> Iterator[bytes]:
        return read_lines(each.path, lambda count: self._progress(count, self._total))

    def _objects(self, each: Input, form: Form) -> Iterator[_Seen]:
        errors_before, has_objects = len(self.outcome.errors), False
        try:
            for document in read_documents(
                str(each.path), form, self._lines(each), self.outcome.errors.append
            ):
                has_objects = True
                if document.api_version.startswith(audit.API_GROUP) and document.kind == "Event":
                    self._note_request(document)
                    continue
                if not (kind := TYPES.get((document.api_version, document.kind))):
                    self.outcome.other_kinds[f"{document.kind} ({document.api_version})"] += (
                        document.kind != "List"
                    )
                    continue
                try:
                    seen = msgspec.convert(document.content, kind)
                except msgspec.ValidationError as error:
                    self.outcome.errors.append(
                        f"{document.place}: not a valid {document.kind}: {error}"
                    )
                    continue
                if not self._namespaces or seen.metadata.namespace in self._namespaces:
                    yield _Seen(version_of(seen.metadata), document.place, seen, document.deleted)
        except BadInputError as error:
            self.outcome.errors.append(str(error))
        self.outcome.usable_files += has_objects
        if not has_objects and len(self.outcome.errors) == errors_before:
            self._pass_over(each, "holds no Kubernetes object")

    async def _import_objects(self, forms: dict[Input, Form]) -> None:
        """In order of resourceVersion, which is the order that it all happened in."""
        streams: list[Iterable[_Seen]] = []
        for each, form in forms.items():
            objects = self._objects(each, form)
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
                self.outcome.errors.append(f"{seen.place}: {error}")
            if count % OBJECTS_PER_BATCH == 0:
                await self._submit_records(records)
                records = []
        # Only now, since evidence for an ending can be anywhere in any of the files.
        await self._submit_records(records + self._history.settle(math.inf))

    def _note_request(self, document: Document) -> None:
        try:
            request = audit.read_request(document.content)
        except ValueError as error:
            self.outcome.errors.append(f"{document.place}: not a valid audit event: {error}")
            return
        is_wanted = not self._namespaces or request.object_ref.namespace in self._namespaces
        if is_wanted and request.matters:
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
        self.outcome.added.update(record.kind for record in records)
        await self._committer.room()
        self._committer.submit(batch)

    def _origin(self, each: Input) -> Origin | None:
        """None if its lines are not wanted."""
        named = saved_logs.origin_of_file(each.path) or unplaced(
            str(each.path).encode(errors="backslashreplace").decode()
        )
        origin = replace(named, cluster=self._history.policy.cluster)
        origin = self._history.identities.complete(origin) or origin
        pod = self._history.identities.by_uid.get(origin.uid or "")
        if self._namespaces and origin.namespace not in self._namespaces:
            return None
        return None if self._history.policy.selector and (not pod or pod.ignored) else origin

    async def _import_log(self, each: Input, form: Form, imported: dict[str, bytes]) -> None:
        self.outcome.usable_files += 1
        if not (origin := self._origin(each)):
            return
        if not origin.pod:
            self.outcome.notes.append(
                f"{each.path}: its path names no pod, as NAMESPACE_POD_UID/CONTAINER/0.log would, "
                "so its lines are under _other"
            )
        try:
            for batch in saved_logs.batches(
                origin, form, self._lines(each), imported, self._history.policy.redact
            ):
                await self._committer.room()
                self._committer.submit(batch)
                imported |= {key: value for key, value in batch.positions.items() if value}
                self.outcome.added["log"] += sum(piece.records for piece in batch.pieces)
        except BadInputError as error:
            self.outcome.errors.append(str(error))
