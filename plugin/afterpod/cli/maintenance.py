"""`verify` and `purge`, the verbs that work on an archive's files directly."""

import sys
from dataclasses import dataclass
from pathlib import Path

import click
from click.core import ParameterSource

from afterpod.archive import layout
from afterpod.archive.maintain import purger, verifier
from afterpod.cli.flags import takes
from afterpod.history.objects import Selector
from afterpod.query.model import Target
from afterpod.render.terminal import printable
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import namespace_name, setting


@dataclass(frozen=True)
class FileScope:
    archive: Path = setting(Path("archive"), "The archive's folder.", "DIR", Path)
    namespace: tuple[str, ...] = setting(
        (), "Only this namespace; can be repeated.", "NAME", namespace_name, short="-n"
    )
    selector: Selector = setting(
        Selector(), "Only pods and Jobs with these labels.", "LABELS", Selector.parse, short="-l"
    )

    def folders(self) -> list[str]:
        if not self.archive.is_dir():
            raise AfterpodError(f"there is no archive at {self.archive}: name it with --archive")
        layout.check_format(self.archive)
        return list(dict.fromkeys(self.namespace)) or layout.folders(self.archive)


@click.command()
@takes(FileScope)
def verify(scope: FileScope) -> None:
    """Check every line of the archive, and rebuild the index where it is wrong.

    It changes no data file, and exits 1 if one is damaged. It checks whole files and ignores -l.
    """
    files = records = faults = reindexed = 0
    index_problem = None
    for file in layout.files(scope.archive, scope.folders()):
        try:
            found = verifier.verify(file, reindex=index_problem is None)
        except FileNotFoundError:
            continue  # it expired after it was listed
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


@click.command()
@click.argument("target", required=False)
@click.option(
    "--dry-run", is_flag=True, envvar="AFTERPOD_DRY_RUN", help="Only list what would be removed."
)
@takes(FileScope)
def purge(scope: FileScope, target: str | None, dry_run: bool) -> None:
    """Remove a namespace (-n) or a TARGET from the archive permanently.

    TARGET is a workload such as job/train, a pod name or a uid. All runs of that name are removed.
    """
    source = click.get_current_context().get_parameter_source
    # A namespace from a variable or a config file was meant for another verb, so only a typed
    # one counts. An empty TARGET is probably an unset shell variable.
    is_typed = ParameterSource.COMMANDLINE in (
        source("namespace"),
        scope.selector and source("selector"),
    )
    is_empty = target is not None and not target.removeprefix("pod/")
    if is_empty or (source("selector") is ParameterSource.COMMANDLINE and not scope.selector):
        raise UsageError("TARGET and -l must not be empty")
    if not target and not is_typed:
        raise UsageError(
            "say what to purge: -n NAMESPACE, a TARGET such as job/train, or -l LABELS"
        )
    try:
        named = Target.parse(target) if target else None
    except ValueError as error:
        raise UsageError(str(error)) from None
    total = problems = 0
    for folder in scope.folders():
        if target or scope.selector:
            has_labels = scope.selector.matches if scope.selector else None
            subject = purger.Subject(
                str(named or ""), has_labels, named.name_part if named else None
            )
            removals = purger.purge_subject(scope.archive, folder, subject, dry_run)
        else:
            removals = purger.purge_namespace(scope.archive, folder, dry_run)
        for file, count, problem in removals:
            total += count
            if count or not problem:
                click.echo(printable(f"{file.path}: {count:,} records"))
            if problem:
                problems += 1
                click.echo(printable(f"afterpod: {problem}"), err=True)
    done = "would remove" if dry_run else "removed"
    click.echo(f"{done} {total:,} records" if total else "nothing to remove")
    sys.exit(1 if problems else 0)
