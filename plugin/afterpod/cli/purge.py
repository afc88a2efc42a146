import click
from click.core import ParameterSource

from afterpod.archive.maintain import purger
from afterpod.cli.flags import takes
from afterpod.cli.scope import FileScope
from afterpod.render.terminal import printable
from afterpod.runtime.errors import UsageError


@click.command()
@click.argument("target", required=False)
@click.option("--dry-run", is_flag=True, envvar="AFTERPOD_DRY_RUN", help="Only say what would go.")
@takes(FileScope)
def command(scope: FileScope, target: str | None, dry_run: bool) -> None:
    """Remove a namespace (-n) or a TARGET from the archive for good.

    TARGET is a workload such as job/train, a pod name or a uid. Every run of that name goes.
    """
    source = click.get_current_context().get_parameter_source
    # A namespace from a variable or a config file was meant for another verb. So was an empty
    # TARGET, as an unset shell variable gives.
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
    total = 0
    for folder in scope.folders():
        if target or scope.selector:
            subject = purger.Subject(target, scope.selector.matches if scope.selector else None)
            removals = purger.purge_subject(scope.archive, folder, subject, dry_run)
        else:
            removals = purger.purge_namespace(scope.archive, folder, dry_run)
        for file, count in removals:
            total += count
            click.echo(printable(f"{file.path}: {count:,} records"))
    done = "would remove" if dry_run else "removed"
    click.echo(f"{done} {total:,} records" if total else "nothing to remove")
