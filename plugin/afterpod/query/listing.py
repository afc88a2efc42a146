"""Lists the rows of the run tables, for `ls` and every other list."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from afterpod.archive.layout import FAMILIES, Stream
from afterpod.query import names
from afterpod.query.archives import Archives
from afterpod.query.loader import Loader
from afterpod.query.lookup import find, has_many_runs
from afterpod.query.model import ListOptions, Target
from afterpod.query.summaries import entries_of, units_of
from afterpod.query.table_update import ask_table
from afterpod.query.why.diagnoses import MAX_PODS, diagnose_pods, diagnosis_answer
from afterpod.records import folder_of
from afterpod.runs.faults import fault_of_error
from afterpod.runs.keys import Keys
from afterpod.runs.pods import TRAILING_SECONDS, ArchivedPod
from afterpod.runs.record_set import RecordSet
from afterpod.runs.rows import ListPosition, Row
from afterpod.runs.scope import TimeRange
from afterpod.runs.table import RunTable, decode_row
from afterpod.runs.workload_runs import WorkloadRun, has_replicas
from afterpod.runs.workload_verdict import judge_workload

ROWS_AT_ONCE = 4000
# Up to this many rows in the period, sorting them is faster than looking for them in order.
FEW_ROWS = 2000

_Listed = tuple[ListPosition, Row, bool]  # and whether its log has yet to be searched


def _conditions(
    archives: Archives, folder: str, options: ListOptions, beginning: str | None = None
) -> tuple[str, dict[str, Any]]:
    scope = archives.scope
    where, values = archives.row_filter(folder, beginning)
    for condition, value in {
        "created <= :until": scope.until,
        "last >= :since": scope.since,
        "node = :node": scope.node,
        "status = :status": options.status,
        "name = :name": options.name,
        # A log that has yet to be searched can change these.
        "(needs_log OR :state IN (state, status))": options.state,
        "(needs_log OR blame = :blame)": options.blame,
    }.items():
        if value is not None:
            where += f" AND {condition}"
            values[re.findall(r":(\w+)", condition)[0]] = value
    if options.series:
        values |= {f"series{number}": name for number, name in enumerate(options.series)}
        where += f" AND series IN ({', '.join(f':series{n}' for n in range(len(options.series)))})"
    return (
        where + " AND has_failed" * options.only_failed + " AND is_pod" * options.only_pods,
        values,
    )


def _is_shown(table: RunTable, row: Row) -> bool:
    """A service is always refused some pods. That is a row only if it has had none."""
    if row.pod or not has_replicas(row.workload):
        return True
    return not any(
        table.select("pods", "1", "series = :name AND is_pod", "LIMIT 1", name=row.series)
    )


def is_silent(archives: Archives, table: RunTable) -> bool:
    """Whether all its records are from before the period. Then none shows that a pod still runs."""
    if not archives.scope.since or len(archives.roots) > 1:
        return False
    streams = (table.stream(Stream(table.folder, family)) for family in FAMILIES)
    return all(file.last < archives.scope.since for s in streams for file in s.unchanged.values())


def _in_folder(
    archives: Archives, folder: str, options: ListOptions, size: int
) -> Iterator[_Listed]:
    """Read one table in parts, each from the last position on, so that no lock is held between."""
    where, values = _conditions(archives, folder, options)
    beyond, order = ("<", "DESC") if options.newest_first else (">", "")
    after = options.after

    def read(table: RunTable) -> tuple[list[_Listed], ListPosition | None]:
        if is_silent(archives, table):
            return [], None
        condition, created = where, "created"
        if after:
            values.update(zip(("at", "namespace", "after", "uid"), after, strict=True), own=folder)
            condition += f" AND created {beyond}= :at"
            condition += f" AND (created, :own, name, uid) {beyond} (:at, :namespace, :after, :uid)"
        if archives.scope.since:  # a `+` keeps SQLite from using that column's index
            rest = f"LIMIT 1 OFFSET {FEW_ROWS}"
            if any(table.select("pods", "1", "last >= :since", rest, **values)):
                condition = condition.replace("last >=", "+last >=")
            else:
                condition, created = condition.replace(" created", " +created"), "+created"
        rest = f"ORDER BY 1 {order}, 2 {order}, 3 {order} LIMIT {size}"
        found = table.select(
            "pods", f"{created}, name, uid, row, needs_log", condition, rest, **values
        )
        part = [
            ((at, folder, name, uid), decode_row(row), log) for at, name, uid, row, log in found
        ]
        shown = [each for each in part if each[1].pod or _is_shown(table, each[1])]
        return shown, part[-1][0] if len(part) == size else None

    while True:
        part, after = ask_table(archives, folder, read)
        yield from part
        if after is None:
            return


def _selected(archives: Archives, listed: Iterable[_Listed]) -> Iterator[_Listed]:
    scope, visibility = archives.scope, archives.visibility
    if not ((is_filtered := scope.filters_rows) or visibility):
        yield from listed
        return
    for position, row, needs_log in listed:
        if is_filtered and not (row.pod and scope.selects(row)):
            continue
        if shown := visibility.shown_row(position[1], row) if visibility else row:
            yield position, shown, needs_log


def _in_tables(archives: Archives, options: ListOptions) -> Iterator[_Listed]:
    folders = archives.all_folders()
    size = max(min(options.limit or ROWS_AT_ONCE, ROWS_AT_ONCE) * 2 // (len(folders) + 1), 50)
    each = [_in_folder(archives, folder, options, size) for folder in folders]
    return _selected(archives, heapq.merge(*each, reverse=options.newest_first))


def load_pods(archives: Archives, rows: list[Row]) -> tuple[RecordSet, list[ArchivedPod]]:
    """Load the records of the pods that these rows are of."""
    periods: dict[str, TimeRange] = {}
    for row in rows:
        life = TimeRange(row.created).widened(TRAILING_SECONDS)
        folder = folder_of(row.namespace)
        periods[folder] = periods.get(folder, life).including(*life)
    within = archives.with_scope(replace(archives.scope, namespace=tuple(periods)), warns=True)
    record_set = Loader(within, Keys(row.pod for row in rows), periods).load()
    attempts = {(row.namespace, row.pod, row.uid): row.attempt for row in rows}
    pods = record_set.by_creation(pod for pod in record_set.pods if pod.key in attempts)
    for pod in pods:
        pod.attempt = attempts[pod.key]
    return record_set, pods


def pods_in_scope(
    archives: Archives, only_failed: bool = False
) -> tuple[RecordSet, list[ArchivedPod]]:
    """Load the pods that the scope selects, for their lines or Events. Those can trail a pod."""
    since = archives.scope.since and TimeRange(archives.scope.since).widened(TRAILING_SECONDS).first
    earlier = archives.with_scope(replace(archives.scope, since=since), warns=True)
    listed = _in_tables(earlier, ListOptions(only_failed=only_failed))
    return load_pods(archives, [row for _, row, _ in listed if row.pod])


def _with_diagnoses(archives: Archives, listed: Iterator[_Listed]) -> Iterator[Row]:
    """Search the logs that no writer has, of at most MAX_PODS pods."""
    logs_left = MAX_PODS
    while part := list(islice(listed, ROWS_AT_ONCE)):
        unread = {(r.namespace, r.pod, r.uid): r for _, r, needs_log in part if needs_log}
        if unread and logs_left >= 0:
            record_set, pods = load_pods(archives, list(unread.values()))
            found = diagnose_pods(archives, record_set, pods[::-1], logs_left)
            for pod in pods:
                row = unread[pod.key]
                row.diagnosis = diagnosis_answer(found.get(pod))
                if fault := fault_of_error(row.cause or row.trouble, row.diagnosis):
                    row.blame, row.retryable = fault
            logs_left -= len(unread)
        yield from (row for _, row, _ in part)


def _of_runs(archives: Archives, runs: list[WorkloadRun], options: ListOptions) -> list[_Listed]:
    entries = [e for run in runs for e in entries_of(run, judge_workload(run), always=True)]
    # Only its whole run shows whether a pod was stopped as a matter of course.
    stopped = [
        pod
        for run in runs
        for pod in (run.pods if run.is_pod or run.is_narrowed else ())
        if pod.cause in ("deleted", "unschedulable")
    ]
    if stopped:
        namespaces = tuple({pod.namespace for pod in stopped})
        within = archives.with_scope(replace(archives.scope, namespace=namespaces))
        whole = units_of(Loader(within, Keys(pod.name for pod in stopped)).load())
        judged = {e.row.position: e for unit in whole for e in unit.unit(None).pods}
        entries = [judged.get(each.row.position, each) for each in entries]
    listed = [
        (each.row.position, each.row, each.needs_log)
        for each in entries
        if archives.scope.period.overlaps(each.created, each.last)
        and (each.has_failed or not options.only_failed)
    ]
    return sorted(listed, key=lambda each: each[0])


def _without_diagnoses(listed: Iterator[_Listed]) -> Iterator[Row]:
    for _, row, _ in listed:
        row.diagnosis = None
        yield row


def rows(archives: Archives, target: Target | None, options: ListOptions) -> Iterator[Row]:
    """List pods, and runs that no pod stands for. A bad request raises before the first row."""
    if target and not target.kind:
        target = find(archives, target).target
    if target and any(has_many_runs(archives, target, f) for f in archives.all_folders()):
        target, options = None, replace(options, series=(str(target),))
    listed: Iterator[_Listed]
    is_filtered = options.state or options.blame
    if target:
        listed = iter(_of_runs(archives, names.require(archives, target), options))
    else:
        listed = islice(_in_tables(archives, options), None if is_filtered else options.limit)
    if not is_filtered:
        return _with_diagnoses(archives, listed) if options.diagnose else _without_diagnoses(listed)
    chosen = (
        row
        for row in _with_diagnoses(archives, listed)
        if options.state in (None, row.state, row.status) and options.blame in (None, row.blame)
    )
    return islice(chosen, options.limit)


def count_by_status(archives: Archives) -> Counter[str]:
    access = archives.access
    if access.created or access.periods or archives.scope.filters_rows:
        return Counter(row.status for _, row, _ in _in_tables(archives, ListOptions()))
    counts: Counter[str] = Counter()
    for folder in archives.all_folders():
        where, values = _conditions(archives, folder, ListOptions(), beginning="created")

        def count(
            table: RunTable, where: str = where, values: dict[str, Any] = values
        ) -> list[Any]:
            if is_silent(archives, table):
                return []
            grouped = f"{where} AND is_pod GROUP BY +status"
            found = table.select("pods", "status, count(*)", grouped, **values).fetchall()
            others = table.select("pods", "row", f"{where} AND NOT is_pod", **values).fetchall()
            podless = (decode_row(row) for (row,) in others)
            return found + [(row.status, 1) for row in podless if _is_shown(table, row)]

        for status, number in ask_table(archives, folder, count):
            counts[status] += number
    return counts
