"""`import`, with its progress display."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import click
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from afterpod import pipeline
from afterpod.archive.write.writer_settings import IMPORT_WRITER, WriterSettings
from afterpod.cli.flags import takes
from afterpod.history.workloads import WorkloadSettings
from afterpod.render.terminal import printable
from afterpod.runtime.errors import AfterpodError
from afterpod.runtime.settings import size_text
from afterpod.sources.cluster.tracker import ScopeSettings

# How often progress is printed when stderr is not a terminal, and so cannot show a bar.
PROGRESS_LINE_SECONDS = 2


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    if sys.stderr.isatty():
        columns = *Progress.get_default_columns(), DownloadColumn(binary_units=True)
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("importing", total=None)
            yield lambda count, total: bar.update(task, advance=count, total=total)
        return
    done, printed_at = 0, time.monotonic()

    def report(count: int, total: int) -> None:
        nonlocal done, printed_at
        done += count
        if time.monotonic() - printed_at > PROGRESS_LINE_SECONDS:
            printed_at = time.monotonic()
            click.echo(f"afterpod: read {size_text(done)} of {size_text(total)}", err=True)

    yield report


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()) if count)


def import_for_reading(paths: tuple[Path, ...], archive: Path) -> list[str]:
    """Import for --from, and return the pods' names if the files are only plain logs.

    Problems are printed, and are fatal only if nothing could be read.
    """
    writer = WriterSettings(archive, IMPORT_WRITER)
    with _progress() as progress:
        result = asyncio.run(
            pipeline.import_files(
                paths, writer, ScopeSettings(), WorkloadSettings(), progress, judge=False
            )
        )
    # A bundle has many files and containers that are of no use, and `import` names them.
    for message in result.errors if result.added.total() else (*result.notes, *result.errors):
        click.echo(f"afterpod: {printable(message)}", err=True)
    if not result.added.total():
        raise AfterpodError(f"found no pods, Events or logs in {', '.join(map(str, paths))}")
    return sorted(result.plain_logs) if result.added.total() == result.added["log"] else []


@click.command()
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@takes(WriterSettings(writer=IMPORT_WRITER), ScopeSettings, WorkloadSettings)
def command(
    writer: WriterSettings,
    scope: ScopeSettings,
    workloads: WorkloadSettings,
    paths: tuple[Path, ...],
) -> None:
    """Archive saved kubectl output, support bundles, watch streams and log files.

    A PATH is a file, a folder, or a tar or zip file, of: `kubectl cluster-info dump`, OpenShift's
    must-gather or a troubleshoot.sh bundle; `kubectl get -o json` or `-o yaml` output; watch
    streams; the output of `kubectl logs`; CRI or Docker log files. Any may be gzipped. Records from
    an earlier import are not added again.
    """
    with _progress() as progress:
        result = asyncio.run(pipeline.import_files(paths, writer, scope, workloads, progress))
    if others := counts_text(result.other_kinds):
        result.notes.append(f"skipped objects that are not pods, Events or Jobs: {others}")
    if result.extra_files:
        result.notes.append(f"skipped {len(result.extra_files):,} other file(s) of the bundle")
    for message in (*result.notes, *result.errors):
        click.echo(f"afterpod: {printable(message)}", err=True)
    if not result.usable_files and not result.errors and not all(map(Path.is_file, paths)):
        raise AfterpodError("found nothing to import")
    added = counts_text(result.added)
    click.echo(printable(f"added to {writer.archive}: {added}" if added else "nothing new to add"))
    if result.errors:
        sys.exit(1)
