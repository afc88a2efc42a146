"""The one entry point for reading an archive."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from msgspec import structs

from afterpod.archive.layout import Family
from afterpod.history.objects import Selector
from afterpod.query import event_listing, export, listing, names, overview, run_report
from afterpod.query.archives import Access, Archives
from afterpod.query.logs.paging import LogPage, PageRequest, read_page
from afterpod.query.logs.request import LogRequest, search_for
from afterpod.query.lookup import find
from afterpod.query.model import (
    Chunk,
    FailureGroup,
    ForbiddenError,
    ListOptions,
    LogOptions,
    LogResult,
    NotFoundError,
    OtherRun,
    Overview,
    PodRef,
    Report,
    ReportOptions,
    Row,
    RunReport,
    Scope,
    Target,
    WaitOptions,
    WaitUpdate,
)
from afterpod.query.report import build_report
from afterpod.query.run_listing import newest_runs
from afterpod.query.selections import Identities, to_purge
from afterpod.query.why.culprits import investigate
from afterpod.query.why.groups import grouped
from afterpod.records import CLUSTER, Event, Record, Spec
from afterpod.runs.table import RunTable
from afterpod.runs.workload_runs import still_active
from afterpod.runtime.errors import UsageError

_NO_FILTERS = Scope()
_EVERY_ROW = ListOptions()


def _refuse_node(target: Target | None) -> None:
    if target and target.kind == "node":
        raise UsageError(
            f"{target} is a node, and not a pod or a workload: "
            "`ls` and `report` take its name as the filter `node`"
        )


class QueryService:
    """Answers queries on some archives, and reads nothing outside the namespaces it is bound to.

    `namespaces` is an access limit, and None means all. A request's `Scope.namespace` is only a
    filter within it. With `node_events`, a bound service also reads the Events of nodes and the
    start records of log readers, which are kept in `_cluster`; nothing else there is readable.
    A bound service masks what messages say about other namespaces. It also hides the records from
    before the time that `created` gives for a namespace, or outside its `periods`, and those of
    any but this `cluster`. Given one ("" for the unnamed one), an unbound service does that too.
    No answer has anything from a `spec` record, unless `specs` is True or has its namespace.

    It prints nothing: `warn` is called once per request for each file that cannot be read. It
    keeps no state between requests, so it is cheap to create and safe to share between threads.
    """

    uses_default_namespace = True  # of a remote service: see `RemoteService`
    _tables: dict[tuple[Path, str], RunTable] | None = None

    def __init__(
        self,
        roots: Iterable[Path],
        namespaces: Iterable[str] | None = None,
        *,
        node_events: bool = False,
        created: Mapping[str, str] | None = None,
        periods: Mapping[str, Sequence[tuple[str, str]]] | None = None,
        cluster: str | None = None,
        specs: bool | tuple[str, ...] = False,
        warn: Callable[[str], None],
    ) -> None:
        bound = None if namespaces is None else frozenset(namespaces)
        self._access = Access(tuple(roots), bound, node_events, created, periods, cluster, specs)
        self._warn = warn

    def _open(self, scope: Scope, must_exist: bool = True) -> Archives:
        for namespace in scope.namespace:
            if not self._access.allows(namespace):
                raise ForbiddenError(f"you may not read namespace {namespace}")
        archives = Archives(scope, self._access, self._warn, must_exist)
        if self._tables is not None:
            archives.tables = self._tables
        return archives

    def for_one_page(self) -> Self:
        """A copy that opens each run table once, for a few requests in a row from one thread."""
        other = copy.copy(self)
        other._tables = {}
        return other

    def why(
        self, target: Target, scope: Scope, *, details: bool = False, lines: int | None = None
    ) -> Report:
        """Explain the target's newest run. `details` adds each pod's stages and last log lines.

        `lines` is the length of `last_lines`. For a node, call `overview`.
        """
        _refuse_node(target)
        archives = self._open(scope)
        runs = still_active(find(archives, target).runs, scope.since)
        if not runs:
            raise names.not_found(archives, target)
        return build_report(archives, runs[-1], runs[:-1], details, lines)

    def spec(self, target: Target, scope: Scope) -> Spec:
        """Give the kept spec of the pod to look at in the target's newest run."""
        archives = self._open(scope)
        run = names.require(archives, target)[-1]
        if not self._access.allows_specs(run.namespace):
            raise ForbiddenError("reading a spec also needs the verb `get` on the resource `pods`")
        focus = None if run.is_pod else investigate(archives, run).verdict.focus
        if (pod := focus or next(reversed(run.pods), None)) and pod.spec:
            return pod.spec
        raise NotFoundError(
            f"no spec of {target} was kept: that needs the annotation "
            'afterpod/keep-spec: "true" on its pod template'
        )

    def overview(
        self, scope: Scope, node: str | None = None, *, only_failed: bool = False
    ) -> Overview:
        """Group the failures of all pods in the scope, or of a node, with that node's Events.

        With `only_failed`, its `pods` need not have the others.
        """
        return overview.overview(self._open(scope), node, only_failed)

    def logs(
        self, target: Target | None, scope: Scope, options: LogOptions, resume: str | None = None
    ) -> LogResult:
        """Select log lines. A bad request raises here, and the lines are read as they are used.

        With `follow`, `resume` continues after the batch that had this cursor.
        """
        if resume and not options.follow:
            raise UsageError("only a followed log can be resumed")
        search = search_for(options)
        result = LogRequest(self._open(scope), target, options).result(search, resume)
        # A gap can list the pods of an earlier namespace, or of another cluster, with this one's.
        if self._access.created or self._access.cluster is not None:
            result.gaps = [structs.replace(gap, pods=None) for gap in result.gaps]
        return result

    def log_page(
        self, target: Target | None, scope: Scope, options: LogOptions, page: PageRequest
    ) -> LogPage:
        """Read the lines around one position of what `logs` selects."""
        if options.follow or options.tail is not None or options.context_lines:
            raise UsageError("a page cannot follow, or have a tail or context lines")
        search = search_for(options)
        return read_page(LogRequest(self._open(scope), target, options).selection, page, search)

    def events(
        self, target: Target | None, scope: Scope, *, only_warnings: bool = False
    ) -> list[Event]:
        """List Events, oldest first, each with its highest count in the period."""
        events = event_listing.events(self._open(scope), target)
        return [event for event in events if event.type == "Warning" or not only_warnings]

    def ls(
        self, target: Target | None, scope: Scope, options: ListOptions = _EVERY_ROW
    ) -> Iterator[Row]:
        """List pods, and runs that no pod stands for. They are read as they are used."""
        return listing.rows(self._open(scope), target, options)

    def runs(self, target: Target, scope: Scope, limit: int) -> list[OtherRun]:
        """List the newest runs of a name that began by `until`, newest first."""
        return newest_runs(self._open(scope), target, limit)

    def count_by_status(self, scope: Scope) -> dict[str, int]:
        """Count the rows of `ls` by their cause, their trouble, or as `unfinished`."""
        return dict(listing.count_by_status(self._open(scope)))

    def report(self, target: Target | None, scope: Scope, options: ReportOptions) -> RunReport:
        """Add up the runs that were active in the period, with all their hours."""
        _refuse_node(target)
        archives = self._open(scope)
        return run_report.report(archives, target and find(archives, target).target, options)

    @staticmethod
    def groups(rows: Iterable[Row]) -> list[tuple[FailureGroup, list[Row]]]:
        """Group the failed ones among the rows of `ls` by their error."""
        return grouped(overview.failures_among(rows))

    def wait(
        self,
        target: Target,
        scope: Scope,
        options: WaitOptions,
        *,
        until_archived: bool = False,
        details: bool = False,
    ) -> Iterator[WaitUpdate]:
        """Yield an update at each poll until the target ends, or its logs are proven complete."""
        from afterpod.query.waiter import Waiter  # imported late, so the other verbs start faster

        _refuse_node(target)
        archives = self._open(scope, must_exist=False)
        return Waiter(archives, target, options, until_archived).updates(details)

    def to_purge(self, folder: str, target: Target | None, selector: Selector) -> Identities:
        """Identify the pods and owners of a target's runs, or those that have these labels."""
        return to_purge(self._open(Scope(namespace=(folder,), selector=selector)), target)

    def namespaces(self) -> set[str]:
        """List the namespaces that have a folder in the archive."""
        archives = self._open(_NO_FILTERS)
        return {f for root in archives.roots for f in archives.folders(root) if (root / f).is_dir()}

    def target_names(self, scope: Scope) -> set[str]:
        """List the pod names and `kind/name` values that can be used as targets."""
        return set(names.known_names(self._open(scope)))

    def names_with_logs(self, namespaces: Iterable[str]) -> set[tuple[str, str]]:
        """List each pod name and uid that has log lines, after its namespace."""
        return set(names.names_with_logs(self._open(_NO_FILTERS), namespaces))

    def records(
        self, family: Family, since: str = "", writer: str | None = None
    ) -> Iterator[Record]:
        """Yield records in file order, from the files of the day of `since` on."""
        archives = self._open(_NO_FILTERS)
        extents = [
            e for e in archives.extents_since(family, since) if writer in (None, e.file.writer)
        ]
        return archives.records(extents)

    def export_history(
        self, target: Target | None, scope: Scope, follow: bool, only_failed: bool = False
    ) -> Iterator[Chunk | list[PodRef] | None]:
        """Yield the pods that a query concerns, then its records, then None once caught up."""
        return export.history(self._open(scope), target, follow, only_failed)

    def export_pods(
        self, pods: list[PodRef], follow: bool, resume: str | None = None
    ) -> Iterator[Chunk | None]:
        """Yield these pods' log lines and records, then None once caught up."""
        scope = Scope(namespace=tuple(pod.namespace for pod in pods))
        archives = self._open(scope)
        archives.scope = replace(scope, namespace=(CLUSTER, *scope.namespace))
        return export.pods(archives, pods, follow, resume)

    def export_ends(self, pods: list[PodRef]) -> Iterator[Chunk | None]:
        """Yield what a diagnosis of these pods needs, then None."""
        scope = Scope(namespace=tuple(pod.namespace for pod in pods))
        return export.ends_of_pods(self._open(scope), pods)

    def export_events(self, since: str) -> Iterator[Chunk | None]:
        """Yield the `events` files from the day of `since` on, then None."""
        return export.events(self._open(_NO_FILTERS), since)
