import sys

import click

from afterpod.archive import layout
from afterpod.archive.maintain import verifier
from afterpod.cli.flags import takes
from afterpod.cli.scope import FileScope
from afterpod.render.terminal import printable


@click.command()
@takes(FileScope)
def command(scope: FileScope) -> None:
    """Check every line of the archive, and rebuild the index where it is wrong.

    It changes no data file, and exits 1 if one is damaged. It checks whole files, whatever -l says.
    """
    files = records = faults = reindexed = 0
    index_problem = None
    for file in layout.files(scope.archive, scope.folders()):
        try:
            found = verifier.verify(file, reindex=index_problem is None)
        except FileNotFoundError:
            continue  # it has expired meanwhile
        except OSError as error:
            found = verifier.Findings(faults=[f"{file.path}: {error.strerror}"])
        files, records, faults = files + 1, records + found.records, faults + len(found.faults)
        reindexed += found.was_reindexed
        index_problem = index_problem or found.index_problem
        for fault in found.faults:
            click.echo(printable(fault))
    if index_problem:
        click.echo(
            f"afterpod: cannot rebuild the index ({index_problem}); readers will scan", err=True
        )
    verdict = "DAMAGED" if faults else "ok"
    click.echo(
        f"{verdict}: {records:,} records in {files:,} files; rebuilt the index of {reindexed:,}"
    )
    sys.exit(1 if faults else 0)
