"""Follows the archive, so a ClearML server that is down delays only its own reports."""

import asyncio
import os

from prometheus_client import Counter

from afterpod.archive.output_cursor import OutputReader
from afterpod.archive.write.committer import Committer
from afterpod.outputs.clearml.options import Account
from afterpod.outputs.clearml.reports import WORKLOAD_PREFIX, Report, Reports
from afterpod.outputs.clearml.server import Server, ServerError, UnknownTaskError
from afterpod.records import decode_line
from afterpod.runtime import metrics
from afterpod.runtime.tasks import Backoff, in_daemon_thread

NAME = "clearml"
LONGEST_PAUSE_SECONDS = 60
REPORTS = Counter("afterpod_clearml_reports", "Endings appended to a ClearML task's log")

_MARK = f'"workload":"{WORKLOAD_PREFIX}'.encode()


async def report_to_clearml(committer: Committer) -> None:
    server = Server(Account.from_environment(os.environ))
    follower = OutputReader(committer, NAME, ["events"])
    reports = Reports(committer.writer.positions)
    while True:
        portion = await follower.next()
        unread = len(portion.data)
        for line in portion.data.split(b"\n")[:-1]:
            unread -= len(line) + 1
            if _MARK in line and (report := _report_from(line, reports)):
                await _deliver(server, report)
                # At once, since the server would take the same report twice.
                await asyncio.shield(follower.advance(portion, reports.take_changes(), unread))
        await asyncio.shield(follower.advance(portion, reports.take_changes()))


def _report_from(line: bytes, reports: Reports) -> Report | None:
    try:
        return reports.observe(decode_line(line))
    except ValueError as error:
        metrics.dropped("clearml-unreadable", f"ClearML output: skipped a damaged record: {error}")
        return None


async def _deliver(server: Server, report: Report) -> None:
    backoff = Backoff(0.5, LONGEST_PAUSE_SECONDS)
    while True:
        try:
            await in_daemon_thread(lambda: server.append(*report))
            REPORTS.inc()
            break
        except UnknownTaskError:
            metrics.dropped(
                "clearml-unknown-task",
                f"ClearML has no task {report.task!r} that these keys may write to: skipped it",
            )
            break
        except ServerError as error:
            metrics.failing(NAME, f"cannot report to ClearML: {error}; trying again")
            await asyncio.sleep(backoff.next())
    metrics.working(NAME)
