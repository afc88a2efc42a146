import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

import click

from afterpod.cli import events
from afterpod.cli.query_flags import reading_verb, write
from afterpod.cli.why import rendered
from afterpod.query import names
from afterpod.query.archives import Archives
from afterpod.query.scope import Scope
from afterpod.query.targets import Target
from afterpod.query.waiter import Waiter
from afterpod.query.why.workload_verdict import judge_workload
from afterpod.records import Event
from afterpod.render.terminal import printable
from afterpod.runtime.settings import duration, setting

log = logging.getLogger("afterpod")

TIMED_OUT = 124  # as with timeout(1)


@dataclass(frozen=True)
class WaitSettings:
    timeout: float | None = setting(
        None, "Give up after this long; 0 looks once. [default: never]", "TIME", duration
    )
    settle: float = setting(
        15.0,
        "Where the owner's own state is not known, how long to allow for a retry. [default: 15s]",
        "TIME",
        duration,
    )


@contextlib.contextmanager
def _reader_may_be_gone(stream: TextIO) -> Iterator[None]:
    """The exit status is the answer, so a closed pipe must not end `wait` with 0."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@reading_verb(WaitSettings, needs_target=True, formats=("json", "html"))
@click.option(
    "--for",
    "goal",
    type=click.Choice(("ended", "archived")),
    default="ended",
    envvar="AFTERPOD_FOR",
    help="`archived` also waits until seals prove that the logs are whole.",
)
def command(settings: WaitSettings, scope: Scope, target: Target, output: str, goal: str) -> None:
    """Wait for a pod or a workload to end, printing its Events, and then say why.

    It exits with 0 on success, 1 on failure and 124 on timeout. With `--for archived`, 0 means
    that the logs are whole, however the target ended, and 1 that this can never be proven.
    """
    archives = Archives(scope, must_exist=False)

    def tell(event: Event) -> None:
        subject = f"{event.object.kind}/{event.object.name}"
        line = f"{events.seen(event)}  {event.type}  {event.reason}  {subject}: {event.message}"
        with _reader_may_be_gone(sys.stdout if output == "text" else sys.stderr):
            click.echo(printable(line), err=output != "text")

    waiter = Waiter(archives, target, goal == "archived", settings.settle)
    reason, run, others, detail = waiter.wait(settings.timeout, tell)
    if run:
        text = rendered(archives, run, others, output)
        with _reader_may_be_gone(sys.stdout):
            write("\n" * (output == "text" and waiter.has_told) + text)
    if reason == "timeout":
        if run is None:
            detail = str(names.no_match(archives, target)).replace("\n", " ")
        log.error("timed out waiting for %s%s", target, f": {detail}" if detail else "")
        sys.exit(TIMED_OUT)
    if reason == "never-archived":
        log.error("the logs of %s can never be proven whole: %s", target, detail)
        sys.exit(1)
    if reason == "ended" and run and judge_workload(run).cause != "succeeded":
        sys.exit(1)
