"""`verify` and `purge`, the verbs that work on an archive's files directly."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
from click.core import ParameterSource

from afterpod.archive import layout
from afterpod.archive.maintain import purger, state_purge, verifier
from afterpod.cli.flags import takes
from afterpod.history.objects import Selector
from afterpod.loglines import ID_PREFIX
from afterpod.query.model import Target, parse_time
from afterpod.query.service import QueryService
from afterpod.render import maintenance_text
from afterpod.render.terminal import printable
from afterpod.runtime.errors import AfterpodError, UsageError, parsed
from afterpod.runtime.settings import age_limit, namespace_name, setting
from afterpod.sources.table_upkeep import forget_purged, save_tables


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
    save_tables(scope.archive, scope.folders(), afresh=True)
    sys.exit(maintenance_text.show_verification(totals))


def _time_limit(text: str) -> str:
    time = parse_time(text)
    if text.endswith("m"):
        age_limit(text)
    return time


@dataclass(frozen=True)
class PurgeLimits:
    until: str | None = setting(
        None, "Only records up to this age (30d) or time.", "WHEN", _time_limit
    )
    cluster: str | None = setting(None, "Leave the records of other clusters.", "NAME")
    dry_run: bool = setting(False, "Only list what would be removed.")


def _check_intent(target: str | None) -> None:
    """Require a typed subject. A limit that was set elsewhere only narrows it, and is shown."""
    context = click.get_current_context()
    sources = {
        name: context.get_parameter_source(name)
        for name in ("namespace", "selector", "until", "cluster")
    }
    typed = {name for name, source in sources.items() if source is ParameterSource.COMMANDLINE}
    # An empty value is probably an unset shell variable.
    is_empty = target is not None and not target.removeprefix("pod/")
    if is_empty or any(not context.params[name] for name in typed):
        raise UsageError("TARGET, -l and --cluster must not be empty")
    if not (target or typed - {"cluster"}):
        raise UsageError(
            "say what to purge: -n NAMESPACE, a TARGET such as job/train, "
            "-l LABELS, or --until WHEN"
        )
    for name, source in sources.items():
        if context.params[name] and name not in typed:
            is_variable = source is ParameterSource.ENVIRONMENT
            origin = f"AFTERPOD_{name.upper()}" if is_variable else f"`{name}` in the config file"
            click.echo(f"afterpod: {origin} limits this purge", err=True)


def _selections(scope: FileScope, target: str | None) -> list[purger.PurgeSelection]:
    if not (target or scope.selector):
        return [purger.PurgeSelection(folder, is_every_pod=True) for folder in scope.folders()]
    named = parsed(Target.parse, target) if target else None
    service, selections = QueryService([scope.archive], warn=lambda _: None), []
    for folder in scope.folders():  # the purge itself reports what cannot be read
        keys, names, ids = service.to_purge(folder, named, scope.selector)
        selections.append(purger.PurgeSelection(folder, keys, names, {x[:ID_PREFIX] for x in ids}))
    return selections


def _refuse_ambiguity(found: list[purger.Removal], may_span_namespaces: bool) -> None:
    namespaces = sorted({each.file.folder for each in found if each.records})
    if len(namespaces) > 1 and not may_span_namespaces:
        raise UsageError(
            f"that matches in the namespaces {', '.join(namespaces)}, so nothing was removed: "
            "choose with -n, or give --all-namespaces"
        )
    if len(clusters := sorted({cluster for each in found for cluster in each.clusters})) > 1:
        raise UsageError(
            f"that matches in the clusters {', '.join(clusters)}, so nothing was removed: "
            "choose with --cluster"
        )


@click.command()
@click.argument("target", required=False)
@click.option("-A", "--all-namespaces", is_flag=True, help="Let TARGET or -l match in several.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first, even on a terminal.")
@takes(FileScope, PurgeLimits)
def purge(
    scope: FileScope, limits: PurgeLimits, target: str | None, all_namespaces: bool, yes: bool
) -> None:
    """Remove a namespace (-n), a TARGET or old records (--until) permanently.

    TARGET is a workload such as job/train, a pod name or a uid. All runs of that name are removed.
    On a terminal it first lists what it will remove, and asks.
    """
    _check_intent(target)
    selections = _selections(scope, target)
    for selection in selections:
        selection.until, selection.cluster = limits.until, limits.cluster

    def removals(dry_run: bool) -> Iterator[purger.Removal]:
        for selection in selections:
            yield from purger.purge(scope.archive, selection, dry_run)

    asks, is_named = sys.stdin.isatty() and not yes, bool(target or scope.selector)
    found = list(removals(dry_run=True)) if asks or is_named or limits.dry_run else []
    if is_named:
        _refuse_ambiguity(found, all_namespaces or bool(scope.namespace))
    if limits.dry_run:
        sys.exit(maintenance_text.show_removals(found, dry_run=True))
    if asks and found:
        maintenance_text.show_removals(found, dry_run=True, err=True)
        if not click.confirm("Remove them permanently?", err=True):
            raise UsageError("nothing was removed")
    try:
        code = maintenance_text.show_removals(removals(dry_run=False), dry_run=False)
    finally:
        forget_purged(scope.archive, [s.folder for s in selections if s.keys or s.is_every_pod])
    for message, is_error in state_purge.purge_states(scope.archive, selections):
        click.echo(printable(f"afterpod: {message}"), err=True)
        code |= is_error
    sys.exit(code)
