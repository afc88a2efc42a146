"""Removes the text of purged records from the writers' states.

A state keeps copies of the records that verdicts depend on, and they hold termination messages and
Events. Only their text goes: without the rest, a pod that still exists would be archived again.
Only the holder of a writer's lock may open its state, so a purge leaves a request for the writer.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from afterpod.archive import disk, layout
from afterpod.archive.maintain.purger import PurgeSelection, SelectedFields
from afterpod.archive.write.state import Edit, State
from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.records import folder_of
from afterpod.runtime.errors import AfterpodError

# How often a running writer looks for a request, and how long a purge waits for that.
POLL_SECONDS, WAIT_SECONDS = 0.25, 5


def request_path(root: Path, writer: str) -> Path:
    return layout.writer_path(root, writer, "purge")


def _is_text(name: object, value: object) -> bool:
    """Records have messages, an owner has `shown`, and released ClearML notes have the others."""
    is_note = name in ("exits", "warnings") and isinstance(value, dict)
    return is_note or name == "shown" or (str(name).endswith("message") and isinstance(value, str))


def _without_text(value: Any, is_purged: Callable[[SelectedFields], bool], goes: bool) -> Any:
    """Blank the text of the purged records in a value. `goes` says whether it is part of one."""
    if isinstance(value, list):
        return [_without_text(item, is_purged, goes) for item in value]
    if not isinstance(value, dict):
        return value
    with contextlib.suppress(ValueError):  # text outside a record goes only with the whole object
        subject = value["created"] if isinstance(value.get("created"), dict) else value
        if "namespace" in subject:
            fields = {**subject, "time": value.get("time", "9")}
            goes = is_purged(msgspec.convert(fields, SelectedFields))
    return {
        name: type(item)()
        if goes and _is_text(name, item)
        else _without_text(item, is_purged, goes)
        for name, item in value.items()
    }


def _edit_for(selections: Sequence[PurgeSelection]) -> Edit:
    def edit(key: str, encoded: bytes) -> bytes:
        uid = key.rpartition("/")[2]

        def is_purged(record: SelectedFields) -> bool:
            record.uid = record.uid or uid  # a pod's Events are kept without it
            folder = folder_of(record.namespace)
            return any(each.folder == folder and each.has(record) for each in selections)

        try:
            value = msgspec.msgpack.decode(encoded)
        except ValueError:  # a position in another encoding, which holds no text
            return encoded
        edited = _without_text(value, is_purged, goes=False)
        return encoded if edited == value else msgspec.msgpack.encode(edited)

    return edit


def _requested(path: Path) -> list[PurgeSelection]:
    selections = []
    with contextlib.suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                selections.append(msgspec.json.decode(line, type=PurgeSelection))
    return selections


def answer_request(root: Path, writer: str, edit_state: Callable[[Edit], object]) -> None:
    """Carry out the writer's request, if it has one. The caller holds the writer's lock."""
    path = request_path(root, writer)
    while path.exists():
        selections = _requested(path)
        edit_state(_edit_for(selections))
        with disk.locked(layout.writer_path(root, writer, "commit")):
            if _requested(path) == selections:
                path.unlink()


def _request(root: Path, writer: str, selections: Sequence[PurgeSelection]) -> None:
    """Leave the request, and answer it here if the writer is stopped and its state is at hand."""
    path = request_path(root, writer)
    with disk.locked(layout.writer_path(root, writer, "commit")):
        lines = msgspec.json.Encoder().encode_lines([*_requested(path), *selections])
        disk.replace_atomically(path, lines)
    state_path = WriterSettings(root, writer).state_folder / "state.db"
    if not os.access(state_path, os.W_OK):
        return
    if (lock := disk.try_lock(layout.writer_path(root, writer, "lock"))) is not None:
        try:
            with contextlib.closing(State(state_path)) as state:
                answer_request(root, writer, state.edit)
        finally:
            os.close(lock)


def purge_states(root: Path, selections: Sequence[PurgeSelection]) -> Iterator[tuple[str, bool]]:
    """Yield a message about each state that still holds the text, and whether it is an error."""
    asked = []
    for writer in sorted(path.stem for path in (root / layout.HIDDEN).glob("*.lock")):
        try:
            _request(root, writer, selections)
            asked.append(writer)
        except (OSError, AfterpodError) as error:
            yield f"cannot purge the state of writer {writer}: {error}", True
    deadline = time.monotonic() + WAIT_SECONDS
    for writer in asked:
        path = request_path(root, writer)
        while path.exists() and disk.is_running(root, writer) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
        if path.exists():
            when = "as soon as it can" if disk.is_running(root, writer) else "at its next start"
            yield f"writer {writer} will remove the records' text from its state {when}", False
