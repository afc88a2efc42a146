"""Keeps the stored run tables up to date, off the commit path."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from prometheus_client import Counter

from afterpod.archive import layout
from afterpod.archive.layout import Stream
from afterpod.archive.maintain.failed_logs import FailedPods
from afterpod.archive.write.committer import Committer
from afterpod.loglines import ID_PREFIX
from afterpod.query import selections
from afterpod.query.archives import Access, Archives
from afterpod.query.table_update import save_table
from afterpod.runs.scope import Scope
from afterpod.runs.table import remove_table
from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.tasks import in_daemon_thread

CPU_SECONDS = Counter("afterpod_run_table_cpu_seconds", "CPU time spent on updating the run tables")

# A reader judges for itself what has come since the last pass.
PASS_SECONDS = 10
# A start has enough to do, with its first list of the cluster and the senders' backlog.
FIRST_PASS_SECONDS = 30.0
# Lines, expiry, compression and other writers change little, so they wait for a full pass.
FULL_PASS_SECONDS = 300
# The share of the time that the passes may take, unless that would make them rarer than full ones.
BUSY_SHARE = 0.02
# A busy writer makes its full passes sooner, within this share of its CPU time.
CPU_SHARE = 0.03


def save_tables(root: Path, folders: Iterable[str], afresh: bool = False) -> list[str]:
    """Return the folders that failed. That is only a warning, since queries do without a table."""
    warn, failed = partial(metrics.warn, "run-table"), []
    for folder in folders:
        try:
            save_table(root, folder, afresh)
        except Exception as error:  # one run's odd records must not stop the archiving of all
            is_known = isinstance(error, OSError | sqlite3.Error | AfterpodError)
            reason = error if is_known else f"a bug in afterpod raised {type(error).__name__}"
            warn(f"cannot update the run table of {folder}, so its queries are slower: {reason}")
            failed.append(folder)
    return failed


def all_folders(root: Path) -> list[str]:
    """Those that have been deleted too, if their table is left."""
    tables = root.glob(str(layout.table_path(Path(), "*")))
    return sorted({*layout.folders(root), *(path.parent.name for path in tables)})


def forget_purged(root: Path, folders: Iterable[str]) -> None:
    """Build the tables afresh: SQLite can leave a deleted row's text in its file."""
    for folder in save_tables(root, folders, afresh=True):
        try:
            remove_table(root, folder)
        except OSError as error:
            problem = f"{error.filename} can still hold the purged pods' names and errors"
            raise AfterpodError(f"{problem}: delete it ({error.strerror})") from None


def failed_among(root: Path, folder: str, names: set[str]) -> FailedPods:
    """Tell retention whose lines to keep. Raises OSError if unread records could add to them."""
    save_tables(root, [folder])
    archives = Archives(Scope(namespace=(folder,)), Access((root,)), lambda _: None)
    uids, pod_names, container_ids = selections.failed_among(archives, names)
    if unreadable := [path for path in archives.unreadable if folder in path.parts[-2:]]:
        raise OSError(f"cannot read {unreadable[0]}")
    return FailedPods(pod_names, uids | {each[:ID_PREFIX] for each in container_ids})


async def keep_tables(committer: Committer, is_asked_often: bool) -> None:
    """Unless it `is_asked_often`, as a node's own archive is not, there are only full passes."""
    root, grown = committer.writer.root, set[str]()

    def note(streams: list[Stream]) -> None:
        grown.update(stream.folder for stream in streams if stream.family == "events")

    def save(folder: str) -> float:
        began = time.thread_time()
        save_tables(root, [folder])
        return time.thread_time() - began

    async def one_pass(folders: list[str]) -> float:
        """Rest after each folder, since the sources get little of the interpreter meanwhile."""
        spent, deadline = 0.0, time.monotonic() + FULL_PASS_SECONDS
        for folder in folders:
            grown.discard(folder)
            spent += (seconds := await in_daemon_thread(partial(save, folder)))
            CPU_SECONDS.inc(seconds)
            await asyncio.sleep(min(seconds / BUSY_SHARE, deadline - time.monotonic()))
        return spent

    if is_asked_often:
        committer.listeners.append(note)
    await asyncio.sleep(FIRST_PASS_SECONDS if is_asked_often else FULL_PASS_SECONDS)
    while True:
        began, cpu, spent = time.monotonic(), time.process_time(), 0.0
        with contextlib.suppress(OSError):  # retention reports an archive that cannot be listed
            spent = await one_pass(await in_daemon_thread(partial(all_folders, root)))
        while (left := began + FULL_PASS_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(PASS_SECONDS if is_asked_often else left)
            if (time.process_time() - cpu) * CPU_SHARE >= spent:
                break
            await one_pass(sorted(grown))
