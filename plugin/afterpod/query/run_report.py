"""Adds up the runs of the run tables, for `report` and for a CronJob's history."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

from afterpod.query.archives import Archives
from afterpod.query.listing import is_silent
from afterpod.query.model import ReportOptions, Target
from afterpod.query.names import hidden_uids
from afterpod.query.table_update import ask_table
from afterpod.runs.requested_time import RequestedTime
from afterpod.runs.table import RunTable
from afterpod.runs.totals import RunReport, Totals
from afterpod.runtime import times
from afterpod.runtime.errors import UsageError

NO_KEY = "(none)"
HOUR, DAY = 3600, 86400
# Failures over a longer time are counted by the day.
MAX_HOURS = 72
_KEYS = {"workload": "series", "namespace": ":folder", "node": "node", "error": "signature"}
_FAILED_HOUR = "CASE state WHEN 'failed' THEN substr(min(last, :now), 1, 13) END"
_decode_by_node = msgspec.json.Decoder(dict[str, RequestedTime]).decode


class _Runs(NamedTuple):
    """Runs that are alike in all but their hours."""

    key: str | None
    state: str | None
    blame: str | None
    signature: str | None
    hour: str | None  # in which they failed
    node: str | None
    by_node: str | None
    labels: str | None
    error: str | None
    number: int
    gpu_hours: float
    cpu_hours: float


class _Tally:
    def __init__(self) -> None:
        self.rows: dict[tuple[str, str | None], Totals] = {}
        self._errors: dict[object, Counter[str | None]] = defaultdict(Counter)
        self._lines: dict[str | None, str | None] = {}

    def add(self, runs: _Runs, key: str, namespace: str | None = None, counts: bool = True) -> None:
        """Unless it `counts`, a failure is another row's, and only its hours are lost here."""
        if (row := self.rows.get((key, namespace))) is None:
            row = self.rows[key, namespace] = Totals(key=key, namespace=namespace)
        row.runs += runs.number
        row.gpu_hours += runs.gpu_hours
        row.cpu_hours += runs.cpu_hours
        if runs.state and counts:
            setattr(row, runs.state, getattr(row, runs.state) + runs.number)
        if runs.state == "failed":
            row.gpu_hours_lost += runs.gpu_hours
            row.cpu_hours_lost += runs.cpu_hours
        if runs.state == "failed" and counts:
            blame = runs.blame or "unknown"
            row.failed_by_blame[blame] = row.failed_by_blame.get(blame, 0) + runs.number
            self._errors[key, namespace][runs.signature] += runs.number
            self._lines[runs.signature] = runs.error

    def finished(self, row: Totals) -> Totals:
        if ended := row.failed + row.succeeded:
            row.failure_rate = round(row.failed / ended, 4)
        if row.failed:
            errors = self._errors[row.key, row.namespace].items()
            signature, row.top_error_runs = min(errors, key=lambda each: (-each[1], each[0]))
            row.top_error = self._lines[signature]
        for name in ("gpu_hours", "gpu_hours_lost", "cpu_hours", "cpu_hours_lost"):
            setattr(row, name, round(max(getattr(row, name), 0.0), 6))
        return row


def _conditions(
    archives: Archives, table: RunTable, target: Target | None, options: ReportOptions
) -> tuple[str, dict[str, Any]]:
    scope, hidden = archives.scope, hidden_uids(archives, table, archives.scope.since)
    where, values = archives.row_filter(table.folder, "began")
    is_series = target and target.kind == "cronjob"
    given = {
        "since": (scope.since, "last >= :since"),
        "until": (scope.until, "began <= :until"),
        "node": (scope.node, "(node = :node OR instr(by_node, :node))"),
        "target": (target, "series = :target" if is_series else ":target IN (name, series, uid)"),
        "state": (options.state, ":state IN (state, cause, trouble)"),
        "blame": (options.blame, "blame = :blame"),
        "failed": (options.failed, "blame IS NOT NULL"),
        "errors": (options.by == "error", "state = 'failed'"),
        "hidden": (
            hidden and json.dumps(list(hidden)),
            "ifnull(uid, '') NOT IN (SELECT value FROM json_each(:hidden))",
        ),
    }
    where += "".join(f" AND {condition}" for value, condition in given.values() if value)
    values |= {name: str(value) for name, (value, _) in given.items()}
    return f"{where} AND (pods OR state IS NOT NULL)", values


def _selected(
    archives: Archives, target: Target | None, options: ReportOptions, now: str, table: RunTable
) -> list[_Runs]:
    scope, (by, _, label) = archives.scope, options.by.partition(":")
    where, values = _conditions(archives, table, target, options)
    if is_silent(archives, table):
        return []
    columns = [
        _KEYS.get(by, "json_extract(labels, :label)"),
        f"state, blame, signature, {_FAILED_HOUR}",
        "node, by_node" if by == "node" or scope.node else "NULL, NULL",
        "labels" if scope.selector else "NULL",
        "min(error), count(*)",
        # As in `RequestedTime.at`.
        *(f"total({unit}_seconds + {unit}s * :second) / {HOUR}" for unit in ("gpu", "cpu")),
    ]
    values |= {"folder": table.folder, "label": f'$."{label}"', "now": now}
    values["second"] = times.from_text(now) / times.SECOND
    found = table.select("runs", ", ".join(columns), f"{where} GROUP BY 1,2,3,4,5,6,7,8", **values)
    runs = map(_Runs._make, found)
    return [r for r in runs if not r.labels or scope.selector.matches(json.loads(r.labels))]


def _shares(runs: _Runs, now: str) -> Iterator[tuple[str | None, _Runs, bool]]:
    """Yield each node, its hours, and whether the state counts there: a failure has one node."""
    if not runs.by_node:
        yield runs.node, runs, True
        return
    for node, requested in _decode_by_node(runs.by_node).items():
        gpu, cpu = (seconds * runs.number / HOUR for seconds in requested.at(now))
        share = runs._replace(key=node, gpu_hours=gpu, cpu_hours=cpu)
        yield node, share, runs.state != "failed" or node == runs.node


def _periods(failures: list[tuple[_Runs, bool]]) -> tuple[list[Totals], int]:
    hours = {runs.hour: times.from_text(f"{runs.hour}:00:00Z") for runs, _ in failures}
    length = (max(hours.values(), default=0) - min(hours.values(), default=0)) // times.SECOND
    seconds, tally = DAY if length > MAX_HOURS * HOUR else HOUR, _Tally()
    starts = {hour: times.to_text(at - at % (seconds * times.SECOND)) for hour, at in hours.items()}
    for runs, counts in failures:
        tally.add(runs, starts[runs.hour], counts=counts)
    return [tally.finished(row) for _, row in sorted(tally.rows.items())], seconds


def report(archives: Archives, target: Target | None, options: ReportOptions) -> RunReport:
    scope, now = archives.scope, times.now()
    if (scope.role, scope.index, scope.attempt) != (None, None, None):
        raise UsageError("a report counts whole runs, so it takes no --role, --index or --attempt")
    tally, total, failures = _Tally(), _Tally(), []
    archives.expect_changes()  # an earlier question has not searched the new failures' logs
    question = partial(_selected, archives, target, options, now)
    for folder in archives.all_folders():
        namespace = folder if options.by == "workload" else None
        for runs in ask_table(archives, folder, question, reads_logs=True):
            whole, counts = runs, True
            if scope.node:
                if not (own := [each for each in _shares(runs, now) if each[0] == scope.node]):
                    continue
                _, whole, counts = own[0]
            total.add(whole, "total", counts=counts)
            if runs.hour:
                failures.append((whole, counts))
            if options.by != "node":
                tally.add(whole, runs.key or NO_KEY, namespace, counts)
                continue
            for node, share, counts in _shares(runs, now):
                if scope.node in (None, node):
                    tally.add(share, node or NO_KEY, counts=counts)
    rows = sorted(tally.rows.values(), key=lambda r: (-r.failed, -r.gpu_hours_lost, -r.runs, r.key))
    shown = list(map(tally.finished, rows[: options.limit]))
    for row in shown if options.by == "error" else ():
        row.key = row.top_error or row.key
    summed = total.finished(total.rows.get(("total", None)) or Totals(key="total"))
    return RunReport(options.by, shown, len(rows), summed, *_periods(failures))


def last_failed_run(archives: Archives, target: Target, folder: str) -> str | None:
    """The uid of a CronJob's last Job that failed."""

    def ask(table: RunTable) -> list[tuple[str, str]]:
        where, values = _conditions(archives, table, target, ReportOptions(state="failed"))
        rest = "ORDER BY began DESC LIMIT 1"
        return table.select("runs", "uid, began", f"{where} AND pods", rest, **values).fetchall()

    return next((uid for uid, _ in ask_table(archives, folder, ask)), None)
