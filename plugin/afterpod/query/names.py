"""Lists the names in an archive, for shell completion and for "did you mean" suggestions."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from afterpod.archive.read.file_reader import FileReader
from afterpod.history.systems import hint_for
from afterpod.query.archives import Archives
from afterpod.query.lookup import find
from afterpod.query.model import NotFoundError, Scope, Target
from afterpod.query.table_update import ask_table
from afterpod.runs.table import RunTable, TableName
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runtime.errors import AfterpodError

MAX_SUGGESTIONS = 5
# A suggestion begins with what was typed, or is among about this many of the newest names.
MAX_COMPARED = 4000
# The tables, each with its indexed column of names.
_NAMED: dict[TableName, str] = {"pods": "name", "runs": "series"}
_COLUMNS = "name, series, uid, last"


def names_with_logs(archives: Archives, folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each pod name and uid that has log lines, after its namespace."""
    for file in archives.files("logs", set(folders)):
        with archives.skipping_errors(file.path), FileReader(file) as reader:
            yield from ((file.folder, key) for b in reader.all_blocks() for key in b.each_key())


def hidden_uids(archives: Archives, table: RunTable, since: str | None = None) -> set[str]:
    """What a limited reader may not see, among the rows that `row_filter` lets through."""
    if not (visibility := archives.visibility):
        return set()
    where = "NOT is_watched" + (" AND last >= :since" if since else "")
    unwatched = table.select("pods", "uid", where, since=since).fetchall()
    undated = {uid for (uid,) in unwatched if visibility.is_undated(table.folder, uid)}
    return undated | visibility.earlier_uids(table.folder)


def _names_in(archives: Archives, near: Target | None, limit: int, table: RunTable) -> set[str]:
    rows: list[tuple[str, ...]] = []
    for kind, column in _NAMED.items():
        where, values = archives.row_filter(table.folder, "created" if kind == "pods" else "began")
        queries = {where: f"ORDER BY last DESC LIMIT {limit}" if near else ""}
        if near:
            begins = f"{where} AND {column} BETWEEN :near AND :near || '~'"
            queries[begins] = f"ORDER BY {column} LIMIT {limit}"
        for condition, rest in queries.items():
            rows += table.select(kind, _COLUMNS, condition, rest, near=str(near), **values)
    hidden = hidden_uids(archives, table)
    return {name for *both, uid, _ in rows if uid not in hidden for name in both}


def known_names(archives: Archives, near: Target | None = None) -> dict[str, set[str]]:
    """Map each pod name and `kind/name` to the namespaces that have it.

    With `near`, only those that are worth comparing with it, so that history adds no cost.
    """
    names, folders = defaultdict(set), list(archives.all_folders())
    names_in = partial(_names_in, archives, near, MAX_COMPARED // 2 // max(len(folders), 1) + 10)
    for folder in folders:
        with archives.skipping_errors(archives.roots[0] / folder):
            for name in sorted(ask_table(archives, folder, names_in)):
                names[name].add(folder)
    return names


def _short_list(items: list[str]) -> str:
    more = len(items) - MAX_SUGGESTIONS
    return ", ".join(items[:MAX_SUGGESTIONS]) + (f" and {more} more" if more > 0 else "")


def _similar_names(target: Target, names: dict[str, set[str]]) -> list[str]:
    text = str(target)
    alike = [name for name in names if name.rpartition("/")[2] == target.name]
    longer = sorted((name for name in names if target.name in name), key=lambda n: (len(n), n))
    close = difflib.get_close_matches(text, names, MAX_SUGGESTIONS, 0.7)
    found = [name for name in dict.fromkeys([*alike, *close, *longer]) if name != text]
    return [f"{name} (in {_short_list(sorted(names[name]))})" for name in found[:MAX_SUGGESTIONS]]


def _filter_values(runs: list[WorkloadRun]) -> str:
    pods = runs[-1].pods
    by_filter: dict[str, set[object]] = {
        "clusters": {run.cluster for run in runs},
        "attempts": {pod.attempt for pod in pods},
        "roles": {pod.role for pod in pods},
        "indexes": {pod.index for pod in pods},
        "nodes": {pod.node for pod in pods},
    }
    parts = [
        f"{name} {_short_list(sorted(map(str, values - {None}), key=lambda v: (len(v), v)))}"
        for name, values in by_filter.items()
        if values - {None}
    ]
    return "; ".join([f"it began at {runs[-1].began[:19]}Z", *parts])


def not_found(archives: Archives, target: Target) -> NotFoundError:
    """Build the error for a target that matches nothing, with a hint at what was meant."""
    scope = archives.scope
    unfiltered = Scope(namespace=scope.namespace)
    if unfiltered != scope and (runs := find(archives.with_scope(unfiltered), target).runs):
        return NotFoundError(
            f"{target} is in the archive, but these flags exclude all of it: "
            + _filter_values(runs)
        )
    try:
        names = known_names(archives.with_scope(Scope()), target)
    except AfterpodError:  # the root cannot be listed
        names = known_names(archives, target)
    where = f" in namespace {', '.join(scope.namespace)}" if scope.namespace else ""
    lines = [f"nothing matches {target}{where} in {', '.join(map(str, archives.roots))}"]
    if elsewhere := sorted(names.get(str(target), set()) - set(scope.namespace)):
        lines.append(f"It is in namespace {_short_list(elsewhere)}.")
    elif hint := hint_for(str(target)):
        lines.append(hint)
    elif similar := _similar_names(target, names):
        lines += ["Did you mean:", *(f"  {name}" for name in similar)]
    return NotFoundError("\n".join(lines))


def require(archives: Archives, target: Target) -> list[WorkloadRun]:
    if runs := find(archives, target).runs:
        return runs
    raise not_found(archives, target)
