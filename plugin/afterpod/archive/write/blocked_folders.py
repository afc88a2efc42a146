"""Holds back what belongs in a folder that cannot be written, so that other namespaces go on.

A source's position must never be committed ahead of records that it covers. So once a position is
held, its later values are held too. If the writer stops meanwhile, the source reads again from
before the held records.
"""

import asyncio
from typing import NamedTuple

from afterpod.archive.write.batch import Batch


class Submission(NamedTuple):
    batch: Batch
    done: asyncio.Future[None] | None  # of a batch that was split, only one part has it


class BlockedFolders:
    def __init__(self) -> None:
        self.folders: set[str] = set()
        self.held_bytes = 0  # as of the last `hold`
        self._held: list[Submission] = []
        self._held_keys: set[str] = set()

    def release(self) -> list[Submission]:
        """Unblock every folder, and return what was held, in order, for another attempt."""
        held, self._held = self._held, []
        self.folders, self._held_keys = set(), set()
        return held

    def divide(self, submissions: list[Submission]) -> tuple[list[Submission], list[Submission]]:
        """Return what can be committed, and what to `hold` once that has succeeded."""
        if not self.folders:
            return submissions, []
        ready, waiting = [], []
        held_keys = set(self._held_keys)
        for batch, done in submissions:
            must_wait = batch.is_for_any(self.folders)
            if must_wait and batch.chunk:  # its id must stand for all its lines or for none
                held, rest = batch, Batch()
            else:
                held, rest = self._split(batch, must_wait, held_keys)
            held_keys.update(held.positions)
            if must_wait or held.positions:
                waiting.append(Submission(held, done if must_wait else None))
            if not must_wait or rest.encoded or rest.positions:
                ready.append(Submission(rest, None if must_wait else done))
        return ready, waiting

    def _split(self, batch: Batch, must_wait: bool, held_keys: set[str]) -> tuple[Batch, Batch]:
        held, rest = Batch(folder=batch.folder), Batch(chunk=batch.chunk)
        for part in batch.encoded:
            (held if part.stream.folder in self.folders else rest).encoded.append(part)
        for key, value in batch.positions.items():
            folder = batch.position_folders.get(key)
            is_held = key in held_keys or (folder in self.folders if folder else must_wait)
            (held if is_held else rest).set_position(key, value, folder)
        return held, rest

    def hold(self, waiting: list[Submission]) -> None:
        if not self._held:
            self.held_bytes = 0
        for batch, done in waiting:
            self._held_keys.update(batch.positions)
            if done or not self._held:
                self._held.append(Submission(batch, done))
                self.held_bytes += batch.cost
            else:  # only positions, of which the newest value is enough
                self._held[-1].batch.positions |= batch.positions
                self._held[-1].batch.position_folders |= batch.position_folders
