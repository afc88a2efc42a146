"""Opens an archive for writing: takes the writer's lock, recovers, and runs the committer."""

import asyncio
import contextlib
import errno
import logging
import os
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from afterpod.archive.maintain import retention, saved_limits, state_purge
from afterpod.archive.write.committer import Committer, describe_failure, report_failure
from afterpod.archive.write.writer import Writer, claim
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.tasks import Backoff, until_first_ends

T = TypeVar("T")

log = logging.getLogger("afterpod")

LOCK_RETRY_SECONDS = 0.1
# Within Kubernetes' default grace period. What is left was never acknowledged.
DRAIN_SECONDS = 10
# A full or failing disk may recover. Anything else, such as a permission, needs the admin.
_TRANSIENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, None)


async def _retry_on_disk_error(step: Callable[[], T], make_room: Callable[[], object] | None) -> T:
    backoff = Backoff(longest=2)
    while True:
        try:
            result = step()
        except OSError as error:
            if error.errno not in _TRANSIENT_ERRORS or make_room is None:
                raise AfterpodError(describe_failure(error)) from None
            report_failure(error)
            try:
                make_room()
            except OSError as expiry_error:
                metrics.warn("retention", f"cannot expire files: {expiry_error}")
            await asyncio.sleep(backoff.next())
        else:
            metrics.working("archive")
            return result


async def with_archive(
    settings: WriterSettings,
    limits: RetentionSettings | None,
    work: Callable[[Committer], Coroutine[Any, Any, None]],
) -> None:
    """Run `work` with the archive open for writing.

    Without `limits` nothing expires, and a failing disk is an error instead of a wait.
    """
    lock = await _wait_for_lock(settings, waits_for_disk=limits is not None)
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, lock)
        limits = limits and saved_limits.in_force(settings.archive, settings.writer, limits)
        writer = Writer(settings, limits or RetentionSettings(max_size=0))
        await _retry_on_disk_error(
            writer.open, (lambda: retention.expire_unopened(writer)) if limits else None
        )
        opened.callback(writer.close)
        # Before any source loads its state.
        with contextlib.suppress(OSError):  # the upkeep tries again
            state_purge.answer_request(writer.root, writer.name, writer.edit_state)
        await _commit_during(writer, work, waits_for_disk=limits is not None)


async def _wait_for_lock(settings: WriterSettings, waits_for_disk: bool) -> int:
    make_room = (lambda: None) if waits_for_disk else None
    try_claim = partial(_retry_on_disk_error, partial(claim, settings), make_room)
    if (lock := await try_claim()) is None:
        log.warning(
            "another afterpod writes %s as %r: waiting for it to exit (see --writer)",
            settings.archive,
            settings.writer,
        )
    while lock is None:
        await asyncio.sleep(LOCK_RETRY_SECONDS)
        lock = await try_claim()
    return lock


async def _commit_during(
    writer: Writer, work: Callable[[Committer], Coroutine[Any, Any, None]], waits_for_disk: bool
) -> None:
    committer = Committer(writer, waits_for_disk)
    if writer.notices:
        committer.submit_records(writer.notices)
    # A separate task, so that it still commits while the work is being cancelled.
    committing = asyncio.create_task(committer.run())

    async def watch_committer() -> None:
        await asyncio.shield(committing)

    try:
        await until_first_ends([work(committer), watch_committer()])
    finally:
        try:
            drain = until_first_ends([committer.drained(), watch_committer()])
            await asyncio.wait_for(drain, DRAIN_SECONDS if waits_for_disk else 0.1)
        except Exception as error:
            log.warning("stopping with records uncommitted: none of them was acknowledged")
            if not isinstance(error, TimeoutError):
                raise
        finally:
            committing.cancel()
            await asyncio.wait([committing])
