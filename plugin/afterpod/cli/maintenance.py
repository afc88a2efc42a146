"""`verify` and `purge`, the verbs that work on an archive's files directly."""

import sys
from dataclasses import dataclass
from pathlib import Path

import click
from click.core import ParameterSource

from afterpod.archive import layout
from afterpod.archive.maintain import purger, verifier
from afterpod.archive.read import catalog
from afterpod.cli.flags import takes
from afterpod.history.objects import Selector
from afterpod.query.model import Target, parse_time
from afterpod.render import maintenance_text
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
    files = layout.files(scope.archive, scope.folders())
    totals = verifier.verify_all(files, lambda fault: click.echo(printable(fault)))
    for folder in scope.folders():
        catalog.update(scope.archive, folder, afresh=True)
    sys.exit(maintenance_text.show_verification(totals))


@click.command()
@click.argument("target", required=False)
@click.option(
    "--dry-run", is_flag=True, envvar="AFTERPOD_DRY_RUN", help="Only list what would be removed."
)
@click.option("--until", metavar="WHEN", help="Only records up to this age (30d) or time.")
@takes(FileScope)
def purge(scope: FileScope, target: str | None, dry_run: bool, until: str | None) -> None:
    """Remove a namespace (-n), a TARGET or old records (--until) permanently.

    TARGET is a workload such as job/train, a pod name or a uid. All runs of that name are removed.
    """
    source = click.get_current_context().get_parameter_source
    # A namespace or time from a variable or a config file was meant for another verb, so only a
    # typed one counts. An empty TARGET is probably an unset shell variable.
    until = until if source("until") is ParameterSource.COMMANDLINE else None
    is_typed = ParameterSource.COMMANDLINE in (
        source("until"),
        source("namespace"),
        scope.selector and source("selector"),
    )
    is_empty = target is not None and not target.removeprefix("pod/")
    if is_empty or (source("selector") is ParameterSource.COMMANDLINE and not scope.selector):
        raise UsageError("TARGET and -l must not be empty")
    if not target and not is_typed:
        raise UsageError(
            "say what to purge: -n NAMESPACE, a TARGET such as job/train, "
            "-l LABELS, or --until WHEN"
        )
    try:
        named = Target.parse(target) if target else None
        until = None if until is None else parse_time(until)
    except ValueError as error:
        raise UsageError(str(error)) from None
    has_labels = scope.selector.matches if scope.selector else None
    subject = purger.Subject(
        str(named or ""), has_labels, named.name_part if named else None, until
    )
    removals = purger.purge(scope.archive, scope.folders(), subject, dry_run)
    sys.exit(maintenance_text.show_removals(removals, dry_run))
