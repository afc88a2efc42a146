import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

import click

from afterpod.cli.query_flags import format_report, reading_verb, write
from afterpod.query.model import Scope, Target, WaitOptions, WaitResult
from afterpod.query.service import QueryService
from afterpod.render.lists import event_line

log = logging.getLogger("afterpod")

TIMED_OUT = 124  # as with timeout(1)


@contextlib.contextmanager
def _ignoring_closed_pipe(stream: TextIO) -> Iterator[None]:
    """Carry on if the pipe is closed. The exit code is the answer, so it must not become 0."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _exit_code(target: Target, result: WaitResult, retry_code: int) -> int:
    reason, answer = result.reason, result.report.answer if result.report else None
    if problem := result.problem(target):
        log.error("%s", problem)
    if answer and reason in ("ended", "stuck"):
        return 0 if answer.cause == "succeeded" else retry_code if answer.retryable else 1
    return TIMED_OUT if reason == "timeout" else int(reason != "archived")


@reading_verb(WaitOptions, needs_target=True, formats=("json", "html"))
@click.option(
    "--for",
    "goal",
    type=click.Choice(("ended", "archived")),
    default="ended",
    envvar="AFTERPOD_FOR",
    help="`archived` also waits until the logs are proven complete.",
)
@click.option(
    "--retry-exit-code",
    type=click.IntRange(1, 255),
    default=1,
    metavar="N",
    envvar="AFTERPOD_RETRY_EXIT_CODE",
    help="Exit with this in place of 1, if the same run could well succeed.",
)
def command(
    service: QueryService,
    options: WaitOptions,
    scope: Scope,
    target: Target,
    output: str,
    goal: str,
    retry_exit_code: int,
) -> None:
    """Wait for a pod or a workload to end, printing its Events, and then say why.

    It exits with 0 on success, 1 on failure, 124 on timeout, and 3 if it could not get an answer.
    With `--for archived`, 0 means that the logs are complete, however the target ended, and 1 that
    this can never be proven.
    """
    is_text, separator = output == "text", ""
    for update in service.wait(
        target, scope, options, until_archived=goal == "archived", details=output == "html"
    ):
        result = update.result
        for event in update.events:
            separator = "\n" if is_text else ""
            with _ignoring_closed_pipe(sys.stdout if is_text else sys.stderr):
                click.echo(event_line(event), err=not is_text)
        if result and result.report:
            with _ignoring_closed_pipe(sys.stdout):
                write(separator + format_report(result.report, output))
        if result:
            sys.exit(_exit_code(target, result, retry_exit_code))
